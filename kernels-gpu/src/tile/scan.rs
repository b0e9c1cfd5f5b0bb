//! Prefix sums over a block. They saturate.

use crate::prelude::*;

/// The sum of some terms.
pub fn sum(terms: impl IntoIterator<Item = u32>) -> u32 {
    terms.into_iter().fold(0, u32::saturating_add)
}

/// The sum of the earlier threads' values, and that of all.
///
/// # Safety
///
/// Collective over a block of so many `WARPS`, and nothing else uses its first word of shared memory for each.
pub unsafe fn scan_block<const WARPS: usize>(value: u32) -> [u32; 2] {
    let (lane, own_warp, mut through) = (warp::lane_id(), thread::thread_idx_x() / LANES, value);
    let from_below = |value: u32, distance: u32| {
        let other = warp::shuffle(value, lane.saturating_sub(distance));
        if lane >= distance { other } else { 0 }
    };
    for bit in 0..LANES.ilog2() {
        through = through.saturating_add(from_below(through, 1 << bit));
    }
    if lane == LANES - 1 {
        (Shared::base() + 4 * own_warp).store(through);
    }
    let in_warp = from_below(through, 1);
    thread::sync_threads();
    let by_warp: [u32; WARPS] = array::from_fn(|other| (Shared::base() + 4 * other as u32).load());
    // The next call writes the same words.
    thread::sync_threads();
    let earlier = (0..WARPS as u32).map(|other| if other < own_warp { by_warp[other as usize] } else { 0 });
    [in_warp.saturating_add(sum(earlier)), sum(by_warp)]
}

//! Exchanges among the lanes of a warp. All but [`lane_id`] are collective over a whole warp.

use bytemuck::Pod;
use warpweft_kernels::instr::warp as instr;
pub use warpweft_kernels::instr::warp::LANES;

/// The thread's index in its warp.
pub fn lane_id() -> u32 {
    crate::block::thread_rank() % LANES
}

/// Waits for the other lanes. Each then sees what all wrote before.
#[track_caller]
pub fn sync_warp() {
    // SAFETY: the launch's contract.
    unsafe { instr::sync_warp() }
}

/// Each lane's `vote`, lane 0 in the lowest bit.
#[track_caller]
pub fn ballot(vote: bool) -> u32 {
    // SAFETY: the launch's contract.
    unsafe { instr::ballot(vote) }
}

/// The `value` of lane `source % 32`.
#[track_caller]
pub fn shuffle<T: Pod>(value: T, source: u32) -> T {
    exchange::<T, false>(value, source)
}

/// The `value` of the lane whose index differs from this one's in the bits of `mask % 32`.
#[track_caller]
pub fn shuffle_xor<T: Pod>(value: T, mask: u32) -> T {
    exchange::<T, true>(value, mask)
}

/// The `value` of the lane that is `delta` before this one or, if there is none, this one's.
#[track_caller]
pub fn shuffle_up<T: Pod>(value: T, delta: u32) -> T {
    shuffle(value, lane_id().checked_sub(delta).unwrap_or(lane_id()))
}

/// The `value` of the lane that is `delta` after this one or, if there is none, this one's.
#[track_caller]
pub fn shuffle_down<T: Pod>(value: T, delta: u32) -> T {
    shuffle(value, if delta < LANES - lane_id() { lane_id() + delta } else { lane_id() })
}

/// Combines the lanes' values in a fixed order. If `combine` is commutative, every lane gets the same bits.
#[track_caller]
pub fn reduce<T: Pod>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    for bit in 0..LANES.ilog2() {
        value = combine(value, shuffle_xor(value, 1 << bit));
    }
    value
}

/// Shuffles a value of any size, a word at a time.
#[track_caller]
fn exchange<T: Pod, const IS_XOR: bool>(mut value: T, lane: u32) -> T {
    for bytes in bytemuck::bytes_of_mut(&mut value).chunks_mut(4) {
        let mut word = [0; 4];
        word[..bytes.len()].copy_from_slice(bytes);
        let word = u32::from_ne_bytes(word);
        // SAFETY: the launch's contract.
        let word = unsafe { if IS_XOR { instr::shuffle_xor(word, lane) } else { instr::shuffle(word, lane) } };
        bytes.copy_from_slice(&word.to_ne_bytes()[..bytes.len()]);
    }
    value
}

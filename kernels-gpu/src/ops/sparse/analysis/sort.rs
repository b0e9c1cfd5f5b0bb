//! One pass of a stable radix sort, from the least significant digit up.
//!
//! A first launch counts each block's keys by digit. Once those counts have been [scanned](super::scan), a second one
//! moves the keys to their places. A warp takes neighbouring keys, 32 at a time, and ranks them in shared memory.

use core::any::TypeId;

use super::{THREADS, WARPS};
use crate::prelude::*;

/// The most bits in a digit. A block has a thread for each digit.
pub const DIGIT_BITS: u32 = THREADS.ilog2();
const KEYS_A_THREAD: usize = 8;
/// The keys of a block.
pub const TILE: u32 = THREADS * KEYS_A_THREAD as u32;
/// The shared memory of a block: a bin for each warp and digit.
pub const SHARED_BYTES: u32 = 8 * WARPS * THREADS;

/// The kernel, and its argument. The grid has a block for each [`TILE`] keys.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SortPass {
    /// The keys, and each one's index before the first pass. In that pass the second is null.
    pub from: [Global<u32>; 2],
    /// The same in order of the digit, or null in the launch that counts.
    pub to: [Global<u32>; 2],
    /// The keys in each digit × block, which the second launch needs as prefix sums.
    pub counts: Global<u32>,
    /// The number of keys, which is under 2³².
    pub len: u64,
    /// The digit's lowest bit.
    pub shift: u32,
    /// The number of digits, a power of two.
    pub digits: u32,
}

/// Two words: a warp's keys with this digit so far, and the lanes whose present key has it.
fn bin(warp: u32, digit: u32) -> Shared {
    Shared::base() + 8 * (warp * THREADS + digit)
}

impl Kernel for SortPass {
    type Params = Self;
    type Spec = TypeId;
    const SPEC: TypeId = TypeId::of::<Self>();
    const THREADS: u32 = THREADS;

    unsafe fn run(p: Arguments<'_, Self>) {
        let (thread, block, lane) = (thread::thread_idx_x(), thread::block_idx_x(), warp::lane_id());
        let first = u64::from(block) * u64::from(TILE) + u64::from((thread - lane) * KEYS_A_THREAD as u32 + lane);
        let index = |i: usize| first + u64::from(LANES) * i as u64;
        let keys: [u32; KEYS_A_THREAD] = array::from_fn(|i| p.from[0].offset(index(i)).load_if(index(i) < p.len));
        let bin_of = |i: usize| bin(thread / LANES, (keys[i] >> p.shift) & (p.digits - 1));
        let count = p.counts.offset(u64::from(thread) * u64::from(thread::grid_dim_x()) + u64::from(block));
        (0..WARPS).for_each(|other| bin(other, thread).store([0u32; 2]));
        thread::sync_threads();

        if p.to[0].is_null() {
            for i in 0..KEYS_A_THREAD {
                if index(i) < p.len {
                    bin_of(i).atomic_add(1);
                }
            }
            thread::sync_threads();
            return count.store_if(thread < p.digits, (0..WARPS).map(|other| bin(other, thread).load::<u32>()).sum());
        }

        let ranks: [u32; KEYS_A_THREAD] = array::from_fn(|i| rank(bin_of(i), index(i) < p.len));
        thread::sync_threads();
        let mut place = count.load_if(thread < p.digits);
        for other in 0..WARPS {
            let of_warp: u32 = bin(other, thread).load();
            bin(other, thread).store(place);
            place += of_warp;
        }
        thread::sync_threads();
        for i in 0..KEYS_A_THREAD {
            if index(i) < p.len {
                let place = u64::from(bin_of(i).load::<u32>() + ranks[i]);
                let origin = if p.from[1].is_null() { index(i) as u32 } else { p.from[1].offset(index(i)).load() };
                p.to[0].offset(place).store(keys[i]);
                p.to[1].offset(place).store(origin);
            }
        }
    }
}

/// Counts a key in its `bin` if it `exists`, and returns the number of the warp's keys there that come before it.
///
/// # Safety
///
/// Collective over the warp, whose bins have no lanes.
unsafe fn rank(bin: Shared, exists: bool) -> u32 {
    let own = 1 << warp::lane_id();
    if exists {
        (bin + 4).atomic_add(own);
    }
    warp::sync_warp();
    let [before, lanes]: [u32; 2] = bin.load();
    let lower = (lanes & (own - 1)).count_ones();
    warp::sync_warp();
    if exists && lower == 0 {
        bin.store([before + lanes.count_ones(), 0]);
    }
    warp::sync_warp();
    before + lower
}

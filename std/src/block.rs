//! A block's threads as one sequence, whatever its shape, and reductions over them.

use bytemuck::Pod;

use crate::warp::{self, LANES};
use crate::{shared_array, thread};

/// The most warps in a block.
const MAX_WARPS: usize = 32;

/// The threads of the block.
pub fn threads() -> u32 {
    thread::block_dim_x() * thread::block_dim_y() * thread::block_dim_z()
}

/// The thread's number in its block, counted along x, then y, then z. Each 32 in a row are a warp.
pub fn thread_rank() -> u32 {
    thread::number(thread::thread_idx(), thread::block_dim())
}

/// Combines all threads' values in a fixed order, and gives each thread the same result. Collective over the block.
///
/// It passes two barriers, and has a static shared array of 32 values.
///
/// # Panics
///
/// If the block's threads are no multiple of 32.
#[track_caller]
pub fn reduce<T: Pod>(value: T, combine: impl Fn(T, T) -> T) -> T {
    assert!(threads().is_multiple_of(LANES), "block::reduce needs a multiple of 32 threads");
    let (mut by_warp, own) = (shared_array![T; MAX_WARPS], warp::reduce(value, &combine));
    if warp::lane_id() == 0 {
        by_warp[(thread_rank() / LANES) as usize] = own;
    }
    thread::sync_threads();
    let mut all = by_warp[0];
    for warp in 1..threads() / LANES {
        all = combine(all, by_warp[warp as usize]);
    }
    // The next call writes the same array.
    thread::sync_threads();
    all
}

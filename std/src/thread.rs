//! A thread's place in the grid, and the block's barrier.

use warpweft_kernels::instr::thread as instr;
pub use warpweft_kernels::instr::thread::{
    block_dim_x, block_dim_y, block_dim_z, block_idx_x, block_idx_y, block_idx_z, grid_dim_x, grid_dim_y, grid_dim_z,
    thread_idx_x, thread_idx_y, thread_idx_z,
};

/// An index or a size along each axis of a grid or a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3 {
    /// The axis along which neighbours are in the same warp.
    pub x: u32,
    /// The second axis.
    pub y: u32,
    /// The third axis.
    pub z: u32,
}

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self { x, y, z }
    }
}

/// The thread's index in its block.
pub fn thread_idx() -> Dim3 {
    Dim3 { x: thread_idx_x(), y: thread_idx_y(), z: thread_idx_z() }
}

/// The block's index in the grid.
pub fn block_idx() -> Dim3 {
    Dim3 { x: block_idx_x(), y: block_idx_y(), z: block_idx_z() }
}

/// The threads of a block.
pub fn block_dim() -> Dim3 {
    Dim3 { x: block_dim_x(), y: block_dim_y(), z: block_dim_z() }
}

/// The blocks of the grid.
pub fn grid_dim() -> Dim3 {
    Dim3 { x: grid_dim_x(), y: grid_dim_y(), z: grid_dim_z() }
}

/// The thread's index in the grid along x, which may have up to 2³² threads.
pub fn index_1d() -> u32 {
    block_idx_x() * block_dim_x() + thread_idx_x()
}

/// The thread's index in the grid along x and y, with 0 as `z`.
pub fn index_2d() -> Dim3 {
    Dim3 { z: 0, ..index_3d() }
}

/// The thread's index in the grid along each axis.
pub fn index_3d() -> Dim3 {
    let (y, z) = (block_idx_y() * block_dim_y() + thread_idx_y(), block_idx_z() * block_dim_z() + thread_idx_z());
    Dim3 { x: index_1d(), y, z }
}

/// The thread's number in a grid of any shape and up to 2³² threads. Those of a block are consecutive.
pub fn index() -> u32 {
    number(block_idx(), grid_dim()) * crate::block::threads() + crate::block::thread_rank()
}

/// Whether this is the first thread of the first block.
pub fn first() -> bool {
    block_idx() == Dim3 { x: 0, y: 0, z: 0 } && crate::block::thread_rank() == 0
}

/// The threads of a warp.
pub const fn warp_size() -> u32 {
    crate::warp::LANES
}

/// Waits for every thread of the block that has not returned. Each then sees what all wrote before. Collective over the block.
#[track_caller]
pub fn sync_threads() {
    // SAFETY: the launch's contract.
    unsafe { instr::sync_threads() }
}

/// Counts along x, then y, then z.
pub(crate) fn number(index: Dim3, size: Dim3) -> u32 {
    (index.z * size.y + index.y) * size.x + index.x
}

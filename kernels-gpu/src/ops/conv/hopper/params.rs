//! The kernel's argument.

use super::planes::Planes;
use crate::gemm::epilogue::destination::Destination;
use crate::gemm::epilogue::statistics::Statistics;
use crate::gemm::mainloop::wgmma::SharedLayout;
use crate::gemm::{scheduler::Schedule, split_k::Partials, split_k::cluster::Clusters};
use crate::instr::tma::TensorMap;
use crate::ops::conv::window::Window;
use crate::prelude::*;

/// The argument of [`Hopper`](super::Hopper).
///
/// The grid has no more blocks than there are tiles, each with the shared memory of `layout`. Fewer than 2³¹ k-tiles
/// fall to one block.
///
/// # Maps
///
/// A tensor with channels innermost has an im2col map, whose bounding box has each of [`Operands::positions`]. An
/// MN-major operand's map copies one box, and a K-major one's a whole A tile or B tile.
///
/// In fprop and dgrad, K runs over chunks of channels and, within each, taps by depth, height and width. So each pixel is
/// read again soon, from L2. A is MN-major only if the GEMM is pointwise, and its map is then tiled, as pixels × groups
/// × channels × images. The filter's is tiled, as channels × taps × columns × groups or, if MN-major, with columns and
/// channels exchanged.
///
/// In wgrad, K runs over positions, in *segments* that each start a k-tile. A K-major operand has a tiled map, as
/// pixels × segments × channels × images. If that is A, the GEMM is pointwise.
///
/// A gathered operand has no map, and any window. It is an MN-major A in fprop and dgrad. In wgrad, both operands are
/// gathered or neither is, and they are K-major, of 16 bits and in one segment. The layout has a warp
/// that prepares k-tiles, unless a gathered A goes through registers.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// A's map.
    pub a: TensorMap,
    /// B's map.
    pub b: TensorMap,
    /// A and B, where threads gather them. TF32 always needs them, with the axes merged that their maps have merged.
    pub planes: [Planes; 2],
    /// The result.
    pub destination: Destination,
    /// Where split-K partials go instead.
    pub partials: Partials,
    /// The clusters that reduce the splits instead, if the kernel has any. With those, a block has one tile in one phase,
    /// whose accumulators fit before the layout's barriers.
    pub clusters: Clusters,
    /// The pixels and taps of each position.
    pub window: Window,
    /// What the maps hold.
    pub operands: Operands,
    /// The k-tiles of a tile.
    pub k_loop: KLoop,
    /// Which block computes which tile.
    pub schedule: Schedule,
    /// The layout of shared memory. An MN-major B tile is whole boxes.
    pub layout: SharedLayout,
    /// The rows of a tile.
    pub tile_rows: u32,
    /// The blocks of the grid. Unlike the special register, an argument can be read again for free.
    pub blocks: u32,
    /// The most A tiles that cooperative consumers have yet to issue when the epilogue starts loading.
    pub prefetch_a_tiles: u32,
    /// The producer's warps that load.
    pub loading_warps: u32,
    /// Unless it is 0, each of a block's tiles is the one before, moved down by so many rows. There is then one phase and
    /// one split. The kernels of 8-bit operands use it in place of the schedule.
    pub row_step: u32,
    /// Fills the size up to the alignment.
    pub unused: [u32; 2],
    /// For a kernel that has statistics. The blocks are whole periods of those.
    pub statistics: Statistics,
}

impl Params {
    /// Whether threads gather A.
    pub(super) fn is_gathered(&self) -> bool {
        self.planes[0].copy_bytes != 0
    }
}

/// The two operands, as their maps hold them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Operands {
    /// Nonzero if K runs over positions.
    pub is_wgrad: u32,
    /// Nonzero if A is MN-major, and if B is.
    pub mn_major: [u32; 2],
    /// For each map that has all groups along its channels, the channels from one group to the next.
    pub group_channels: [u32; 2],
    /// The spatial axes of the im2col maps.
    pub rank: u32,
    /// The length of a line of positions, the height and the depth.
    pub positions: [Divisor; 3],
    /// The taps along the width that one copy of A serves: 1, or all.
    pub shared_taps: Divisor,
    /// The copies that cover the window along each axis, if there is one phase.
    pub copies: [Divisor; 3],
    /// The positions from one segment to the next.
    pub segment_positions: u32,
    /// The segments of an image, for the tiled maps.
    pub image_segments: Divisor,
    /// The bytes that one copy of A moves.
    pub copy_bytes: u32,
    /// The bytes from one such copy to the next within an A tile, a multiple of 1024.
    pub copy_pitch: u32,
    /// Nonzero if a block's tiles all have the same B tiles, which are then loaded once.
    pub is_b_resident: u32,
}

/// The division of K. A *chunk* is 128 bytes' worth of channels, with all their taps, or of positions.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct KLoop {
    /// The chunks of all of K.
    pub chunks: u32,
    /// The A tiles of a chunk, if there is one phase.
    pub chunk_a_tiles: u32,
    /// The k-tiles that an A tile serves.
    pub k_tiles_per_a_tile: u32,
    /// The splits of K.
    pub splits: Divisor,
    /// The A tiles of a segment or, without segments, any more than there are.
    pub segment_a_tiles: Divisor,
    /// The index of the last chunk of a segment, or of all.
    pub last_chunk: u32,
    /// The k-blocks of that chunk that hold anything. With an MN-major 16-bit A, the others must be zeros.
    pub last_k_blocks: u32,
}

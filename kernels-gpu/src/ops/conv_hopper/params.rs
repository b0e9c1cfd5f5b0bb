//! The kernel's argument, and the division of work that both roles derive from it.

use bytemuck::{Pod, Zeroable};

use crate::instr::{cluster, thread, tma::TensorMap};
use crate::pipeline::destination::{Column, Destination, Partials};
use crate::tile::divisor::Divisor;

/// The argument of [`Hopper`](super::Hopper).
///
/// The grid is whole clusters, no more of them than there are items, with the shared memory that `buffers` lays out.
/// Fewer than 2³¹ steps fall to one block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// An im2col map of the input that copies one strip. Its bounding box has a position for each row of the product.
    pub input: TensorMap,
    /// A tiled map of the filter, as channels × taps × output channels, that copies one block's share of a panel.
    pub filter: TensorMap,
    /// The output. It is not plain if there are partial sums.
    pub destination: Destination,
    /// Where the parts of a split reduction go instead.
    pub partials: Partials,
    /// Where strips start.
    pub window: Window,
    /// The strips of a tile.
    pub reduction: Reduction,
    /// Which block computes which tile.
    pub schedule: Schedule,
    /// The layout of shared memory.
    pub buffers: Buffers,
    /// Fills the size up to the maps' alignment.
    pub unused: [u32; 2],
}

/// The geometry along the width, height and depth.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    /// The spatial axes of the input's map.
    pub rank: u32,
    /// The zeros before the input.
    pub padding: [u32; 3],
    /// The step from one pixel's window to the next.
    pub stride: [u32; 3],
    /// The step from one tap to the next.
    pub dilation: [u32; 3],
    /// The strips that a channel needs along the width, and along the height.
    pub strips: [Divisor; 2],
}

/// A tile's strips: by depth, height, width and, innermost, block of channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Reduction {
    /// The strips of a whole reduction.
    pub strips: u32,
    /// The strips of each part of it but the last.
    pub part_strips: u32,
    /// The steps that a strip serves: 1, or the filter's width.
    pub strip_steps: u32,
    /// The input channels in a group.
    pub group_inputs: u32,
    /// The blocks that cover them.
    pub channel_blocks: Divisor,
    /// The slices of the last block that hold any.
    pub last_slices: u32,
}

/// The items of work, one for a cluster at a time: by part, pixels, group and, innermost, output channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    /// Their number.
    pub items: u32,
    /// The tiles across one group's output channels.
    pub column_tiles: Divisor,
    /// The groups.
    pub groups: Divisor,
    /// The items down all rows.
    pub row_items: Divisor,
    /// The rows of a tile.
    pub tile_rows: u32,
    /// The blocks in a cluster: 1 or 2.
    pub cluster: u32,
    /// Nonzero if each tile is one consumer's.
    pub take_turns: u32,
}

/// Shared memory. Strips come first, and other fields that are not counts or sizes are offsets.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Buffers {
    /// The depth of the ring.
    pub stages: Divisor,
    /// The slots for strips: at least `(stages - 1) / strip_steps`, rounded up, plus one.
    pub strip_slots: Divisor,
    /// The slots for panels: one for each stage or, if they are resident, for each step of a tile.
    pub panel_slots: Divisor,
    /// Nonzero if a block's tiles all have the same panels, and they are loaded once.
    pub resident: u32,
    /// The size of a strip.
    pub strip_bytes: u32,
    /// The size of its slot, a multiple of 1024.
    pub strip_slot_bytes: u32,
    /// The first panel.
    pub panels: u32,
    /// The first draining warp's patch.
    pub patches: u32,
    /// The ring's barriers.
    pub barriers: u32,
}

/// One block's share of an item.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub row: u32,
    pub column: Column,
    pub part: u32,
    pub first_strip: u32,
    pub strips: u32,
}

/// The items of this block's cluster.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    item: u32,
    clusters: u32,
    /// This block's index in its cluster.
    pub rank: u32,
}

impl Tiles {
    /// # Safety
    ///
    /// Called from a running kernel.
    #[inline(always)]
    pub unsafe fn new(p: &Params) -> Self {
        let shift = p.schedule.cluster - 1;
        Self {
            item: thread::block_idx_x() >> shift,
            clusters: thread::grid_dim_x() >> shift,
            rank: cluster::block_rank(),
        }
    }

    #[inline(always)]
    pub fn are_left(&self, p: &Params) -> bool {
        self.item < p.schedule.items
    }

    /// The next tile of `columns` channels. Some must be left.
    #[inline(always)]
    pub fn take(&mut self, p: &Params, columns: u32) -> Tile {
        let (schedule, reduction) = (&p.schedule, &p.reduction);
        let (rest, column_tile) = schedule.column_tiles.div_rem(self.item);
        let (rest, group) = schedule.groups.div_rem(rest);
        let (part, row_item) = schedule.row_items.div_rem(rest);
        self.item += self.clusters;
        let first_strip = part * reduction.part_strips;
        Tile {
            row: (row_item * schedule.cluster + self.rank) * schedule.tile_rows,
            column: Column { group, index: column_tile * columns },
            part,
            first_strip,
            strips: (reduction.strips - first_strip).min(reduction.part_strips),
        }
    }
}

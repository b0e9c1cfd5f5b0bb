//! The kernel's argument, and the division of work that both roles derive from it.

use bytemuck::{Pod, Zeroable};

use crate::instr::{thread, tma::TensorMap};
use crate::pipeline::destination::{Column, Destination, Partials};
use crate::tile::divisor::Divisor;

/// The argument of [`Hopper`](super::Hopper).
///
/// The grid has no more blocks than there are tiles, with the shared memory that `buffers` lays out.
/// Fewer than 2³¹ steps fall to one block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// An im2col map of the input that copies one strip. Its bounding box has a position for each row of the product.
    pub input: TensorMap,
    /// A tiled map of the filter, as channels × taps × output channels, that suits the [`Panel`](super::Panel).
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
    pub unused: u32,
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
    /// The strips that a block of channels needs along each axis.
    pub strips: [Divisor; 3],
}

/// A tile's strips: by block of channels, depth, height and, innermost, width. So each pixel is read again soon, from
/// L2.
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
    /// The first strip of the last block of channels.
    pub first_of_last_block: u32,
    /// The slices of that block that hold any channels.
    pub last_slices: u32,
    /// The index of the window's last tap.
    pub last_tap: u32,
}

/// The tiles, which blocks take in turn: by part, pixels, group and, innermost, output channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    /// Their number.
    pub tiles: u32,
    /// The tiles across one group's output channels.
    pub column_tiles: Divisor,
    /// The groups.
    pub groups: Divisor,
    /// The tiles down all rows.
    pub row_tiles: Divisor,
    /// The rows of a tile.
    pub tile_rows: u32,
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

/// One part of the reduction, for some rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub row: u32,
    pub column: Column,
    pub part: u32,
    pub first_strip: u32,
    pub strips: u32,
}

/// The tiles of this block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    next: u32,
}

impl Tiles {
    #[inline(always)]
    pub fn new() -> Self {
        Self { next: thread::block_idx_x() }
    }

    #[inline(always)]
    pub fn are_left(&self, p: &Params) -> bool {
        self.next < p.schedule.tiles
    }

    /// The next tile of `columns` channels. Some must be left.
    #[inline(always)]
    pub fn take(&mut self, p: &Params, columns: u32) -> Tile {
        let (schedule, reduction) = (&p.schedule, &p.reduction);
        let (rest, column_tile) = schedule.column_tiles.div_rem(self.next);
        let (rest, group) = schedule.groups.div_rem(rest);
        let (part, row_tile) = schedule.row_tiles.div_rem(rest);
        self.next += thread::grid_dim_x();
        let first_strip = part * reduction.part_strips;
        Tile {
            row: row_tile * schedule.tile_rows,
            column: Column { group, index: column_tile * columns },
            part,
            first_strip,
            strips: (reduction.strips - first_strip).min(reduction.part_strips),
        }
    }
}

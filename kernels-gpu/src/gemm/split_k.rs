//! Split-K: each split's accumulators, stored as the tensor cores hold them, and their [`reduce`].
//!
//! They go to a second launch through global memory, as [`Partials`], or stay in the shared memory of a [`cluster`].

pub mod cluster;
pub mod item;
pub mod reduce;

use crate::gemm::epilogue::destination::Column;
use crate::prelude::*;

/// The rows of a fragment.
pub const FRAGMENT_ROWS: u32 = 16;
/// The columns of a fragment.
pub const FRAGMENT_COLUMNS: u32 = 8;
/// The size of a fragment.
pub const FRAGMENT_BYTES: u32 = LANES * size_of::<[f32; 4]>() as u32;
/// A group's columns are padded to a multiple of this.
pub const PADDED_COLUMNS: u32 = 32;

/// Fragments of f32, by split, rows, group and, innermost, columns.
///
/// A fragment is the four accumulators of each lane of a warp, as [`mma`](crate::instr::mma::multiply_add) lays them
/// out. So it is written in one instruction, straight from registers. Dropped rows and columns need not be written.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Partials {
    /// The workspace, or null if the GEMM goes straight to its destination.
    pub data: Global<[f32; 4]>,
    /// The fragments of one split.
    pub split_fragments: u32,
    /// The rows that a split holds, a multiple of [`FRAGMENT_ROWS`].
    pub rows: u32,
    /// The fragments across all groups.
    pub row_fragments: u32,
    /// The fragments across one group.
    pub group_fragments: u32,
}

impl Partials {
    /// Whether a split holds the fragment that starts at `row` and `column`.
    pub fn holds(&self, row: u32, column: Column) -> bool {
        row < self.rows && column.index < self.group_fragments * FRAGMENT_COLUMNS
    }

    /// A lane's accumulators in the fragment that holds `row` and `column`. Those of the next columns are [`LANES`]
    /// further on.
    pub fn address(&self, split: u32, row: u32, column: Column, lane: u32) -> Global<[f32; 4]> {
        let in_row = column.group * self.group_fragments + column.index / FRAGMENT_COLUMNS;
        let in_split = row / FRAGMENT_ROWS * self.row_fragments + in_row;
        let fragment = u64::from(split) * u64::from(self.split_fragments) + u64::from(in_split);
        self.data.offset(fragment * u64::from(LANES) + u64::from(lane))
    }
}

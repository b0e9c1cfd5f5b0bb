//! The choice among a kernel's forms for different tiers, and the grid of the chosen one.

use warpweft_kernels::table::{Entry, Row};

use crate::Tier;
use crate::device::arch::Target;
use crate::plan::launch::Grid;

/// The row of the highest tier that the device admits, among those that suit. One of them runs anywhere.
pub(crate) fn newest<S>(rows: &'static [Row<S>], target: &Target, suits: impl Fn(&S) -> bool) -> &'static Entry {
    let admitted = rows.iter().filter(|row| suits(&row.spec) && target.admit(row.entry.tier).is_ok());
    &admitted.max_by_key(|row| row.entry.tier).expect("each type has a row for every GPU").entry
}

/// The grid of a kernel whose Hopper form overlaps the launch before it.
pub(crate) fn grid_of(entry: &Entry, blocks: u64) -> Grid {
    Grid { overlaps_predecessor: entry.tier == Tier::Sm90a, ..Grid::of(blocks.min(Grid::MAX_BLOCKS.into()) as u32) }
}

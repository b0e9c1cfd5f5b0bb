//! The loop over a warp's accumulators that all epilogues share.

use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::kernel::Tier;
use crate::tile::custom::Custom;

/// A warp's share of a tile, in fragments of 16 × 8.
///
/// The warps that have the same columns form a *team*, and take turns at 16 rows each. So row block `b` of the team's
/// warp `w` starts at row `16 * (b * TEAM_WARPS + w)`. That is how `wgmma` divides rows among a warpgroup.
pub trait Accumulators {
    /// What a [store](super::store) applies in place of the long activations.
    type Function: Custom;
    /// The warps of a team: 1 or, for a [store](super::store), 2 or 4.
    const TEAM_WARPS: u32;
    /// The fragments down the warp's share.
    const ROW_BLOCKS: u32;
    /// Its columns, a multiple of 16.
    const COLUMNS: u32;
    /// The kernel's tier, whose instructions the epilogue may use.
    const TIER: Tier;
    /// The registers that the epilogue may fill with its inputs.
    const INPUT_REGISTERS: u32 = 16;
    /// The registers that the mainloop too leaves free for the epilogue's inputs: 0, or at least 16.
    const PREFETCH_REGISTERS: u32 = 0;
    /// Whether a store has only the code for [statistics](super::statistics::WithStatistics).
    const HAS_STATISTICS: bool = false;
    /// The rows of one row block, over the whole team.
    const TEAM_ROWS: u32 = Self::TEAM_WARPS * FRAGMENT_ROWS;

    /// This lane's part of fragment number `index` of a row `block`. Both are constants once loops are unrolled.
    fn fragment(&self, block: u32, index: u32) -> [f32; 4];
}

/// Some columns of one row block.
#[derive(Clone, Copy, Debug)]
pub struct Subtile {
    /// The row block.
    pub block: u32,
    /// The first column, among the warp's.
    pub column: u32,
}

/// What an epilogue does with each subtile.
pub trait Visitor {
    /// The columns of a subtile.
    const COLUMNS: u32;

    /// Writes two neighbouring fragments, which start at this `column` of the subtile, to the staging buffer.
    ///
    /// # Safety
    ///
    /// Collective over the warp, within [`Self::visit`].
    unsafe fn stage(&self, column: u32, fragments: [[f32; 4]; 2]);

    /// Handles a subtile, whose accumulators `stage` hands to [`Self::stage`].
    ///
    /// # Safety
    ///
    /// Collective over the team, for each subtile in order.
    unsafe fn visit(&mut self, subtile: Subtile, stage: impl FnOnce(&Self));
}

/// Visits the subtiles that cover the first so many `columns`, row block by row block.
///
/// If `columns` is [opaque](crate::instr::hint::opaque), the loop stays rolled, and the visitor's code is there once. As
/// registers cannot be indexed, each subtile has just its own few stores to the staging buffer.
///
/// # Safety
///
/// Collective over the team, with the same `columns`, from 1 to `A::COLUMNS`. Nothing else is using the staging buffer,
/// the visitor's output has room for these subtiles, and no other team stores them.
pub unsafe fn visit_subtiles<A: Accumulators, V: Visitor>(acc: &A, columns: u32, visitor: &mut V) {
    let (across, mut block, mut column) = (A::COLUMNS.div_ceil(V::COLUMNS), 0, 0);
    while block < A::ROW_BLOCKS {
        visitor.visit(Subtile { block, column }, |visitor| {
            for index in 0..A::ROW_BLOCKS * across {
                if block * across + column / V::COLUMNS == index {
                    let (block, first) = (index / across, index % across * V::COLUMNS);
                    for pair in 0..V::COLUMNS / (2 * FRAGMENT_COLUMNS) {
                        // A short subtile repeats its last pair, so that visitors may read all of it.
                        let left = (first / FRAGMENT_COLUMNS + 2 * pair).min(A::COLUMNS / FRAGMENT_COLUMNS - 2);
                        visitor.stage(
                            2 * pair * FRAGMENT_COLUMNS,
                            [acc.fragment(block, left), acc.fragment(block, left + 1)],
                        );
                    }
                }
            }
        });
        (block, column) = if column + V::COLUMNS < columns { (block, column + V::COLUMNS) } else { (block + 1, 0) };
    }
}

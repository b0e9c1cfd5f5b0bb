//! Counts a pattern's entries by square cells, and by tiles made of those. Empty cells cost nothing.

pub(crate) use warpweft_kernels::ops::sparse::analysis::census::{CELL, Count};
use warpweft_kernels::ops::sparse::analysis::census::{ListCells, Tally};

use super::analysis::Analysis;
use super::scratch;
use crate::Pattern;
use crate::prelude::*;

/// A cell with fewer entries than this, one in 256, is never worth multiplying whole.
pub(crate) const SPARSEST_CELL: u32 = CELL * CELL / 256;

/// There may be a million cells, so `Debug` leaves them out.
#[derive(derive_more::Debug)]
#[debug("Census {{ cells: {}, .. }}", cells.len())]
pub(crate) struct Census {
    /// The cells that hold entries, in order.
    cells: Vec<Count>,
    /// Whether three quarters of the entries are in cells too sparse for any tile. Those cells are then left out.
    pub is_scattered: bool,
}

impl Census {
    /// That of a pattern, which keeps it. The first call waits for the device.
    pub fn of(pattern: &Pattern) -> Result<&Self> {
        if let Some(census) = pattern.known.census.get() {
            return Ok(census);
        }
        let (lists, entries) = (pattern.lists()?, pattern.len() as u64);
        let census = pattern.home.analyse(|analysis| {
            let all_cells: u64 = pattern.shape().iter().map(|side| side.div_ceil(CELL as usize) as u64).product();
            let len = (2 * all_cells.min(entries)).min(u32::MAX.into());
            let buckets = analysis.zeros("buckets of cells", 2 * len)?.address();
            let tally = Tally { entries: analysis.entries(lists, pattern.len()), buckets, len };
            // SAFETY: there is a bucket for each cell that has an entry.
            unsafe { analysis.run(&tally) }?;

            let mut cells = list(analysis, tally, [SPARSEST_CELL, u32::MAX], entries / u64::from(SPARSEST_CELL))?;
            let dense: u64 = cells.iter().map(|cell| u64::from(cell.entries)).sum();
            let is_scattered = dense < entries.div_ceil(4);
            if !is_scattered && dense < entries {
                let sparse = list(analysis, tally, [1, SPARSEST_CELL - 1], entries - dense)?;
                scratch::reserve(&mut cells, sparse.len())?;
                cells.extend(sparse);
            }
            cells.sort_unstable();
            Ok(Self { cells, is_scattered })
        })?;
        Ok(pattern.known.census.get_or_init(|| census))
    }

    /// The tiles of so many rows and columns that hold at `least` so many entries, in order.
    pub fn tiles(&self, [rows, columns]: [u32; 2], least: u32) -> Result<Vec<Count>> {
        let in_tile =
            |cell: &Count| Count { row: cell.row / (rows / CELL), column: cell.column / (columns / CELL), ..*cell };
        let mut tiles = scratch::collect(self.cells.len(), self.cells.iter().map(in_tile))?;
        tiles.chunk_by_mut(|a, b| a.row == b.row).for_each(<[_]>::sort_unstable);
        tiles.dedup_by(|later, first| {
            let is_same = (later.row, later.column) == (first.row, first.column);
            first.entries += if is_same { later.entries } else { 0 };
            is_same
        });
        tiles.retain(|tile| tile.entries >= least);
        Ok(tiles)
    }
}

/// The cells of a full `tally` whose counts are in a `range`, of which there are at `most` so many.
fn list(analysis: &mut Analysis, tally: Tally, range: [u32; 2], most: u64) -> Result<Vec<Count>> {
    let cells = analysis.table("cells", most.min(tally.len) * (size_of::<Count>() / 4) as u64)?;
    let listed = analysis.zeros("number of cells", 1)?;
    // SAFETY: there is room for each of them.
    unsafe { analysis.run(&ListCells { tally, cells: cells.address(), listed: listed.address(), range }) }?;
    analysis.download(&cells, analysis.word(&listed, 0)? as usize)
}

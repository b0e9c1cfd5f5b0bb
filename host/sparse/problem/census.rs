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
            // The order is `Count`'s own, but a single key compares without branches.
            cells.sort_unstable_by_key(|cell| u64::from(cell.row) << 32 | u64::from(cell.column));
            Ok(Self { cells, is_scattered })
        })?;
        Ok(pattern.known.census.get_or_init(|| census))
    }

    /// The tiles of a `shape` that hold at `least` so many entries, in order.
    ///
    /// A search asks for about ten shapes, so this merges the rows of cells in one pass, and sorts nothing.
    pub fn tiles(&self, shape: [u32; 2], least: u32) -> Result<Vec<Count>> {
        let [height, width] = shape.map(|side| side / CELL);
        let (mut cells, mut rows, mut tiles) = (self.cells.as_slice(), Vec::new(), Vec::new());
        scratch::reserve(&mut tiles, cells.len())?;
        while let Some(first) = cells.first() {
            let row = first.row / height;
            rows.clear();
            rows.extend(split_while(&mut cells, |cell| cell.row < (row + 1) * height).chunk_by(|a, b| a.row == b.row));
            while let Some(leftmost) = rows.iter().filter_map(|cells| Some(cells.first()?.column)).min() {
                let column = leftmost / width;
                let is_in_tile = |cell: &Count| cell.column < (column + 1) * width;
                let in_tile = rows.iter_mut().flat_map(|cells| split_while(cells, is_in_tile));
                let entries = in_tile.map(|cell| cell.entries).sum();
                if entries >= least {
                    tiles.push(Count { row, column, entries });
                }
            }
        }
        Ok(tiles)
    }
}

/// Removes the leading `cells` that pass a `test`, and returns them.
fn split_while<'a>(cells: &mut &'a [Count], test: impl Fn(&Count) -> bool) -> &'a [Count] {
    let (leading, rest) = cells.split_at(cells.iter().take_while(|cell| test(cell)).count());
    *cells = rest;
    leading
}

/// The cells of a full `tally` whose counts are in a `range`, of which there are at `most` so many.
fn list(analysis: &mut Analysis, tally: Tally, range: [u32; 2], most: u64) -> Result<Vec<Count>> {
    let cells = analysis.table("cells", most.min(tally.len) * (size_of::<Count>() / 4) as u64)?;
    let listed = analysis.zeros("number of cells", 1)?;
    // SAFETY: there is room for each of them.
    unsafe { analysis.run(&ListCells { tally, cells: cells.address(), listed: listed.address(), range }) }?;
    analysis.download(&cells, analysis.word(&listed, 0)? as usize)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The `counts` added up in groups of a `shape`, in order.
    fn summed(counts: impl IntoIterator<Item = Count>, [height, width]: [u32; 2]) -> Vec<Count> {
        let mut sums = BTreeMap::new();
        for Count { row, column, entries } in counts {
            *sums.entry((row / height, column / width)).or_default() += entries;
        }
        sums.into_iter().map(|((row, column), entries)| Count { row, column, entries }).collect()
    }

    #[test]
    fn a_tile_has_the_entries_of_its_cells() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            // The places start at either end of the largest matrix.
            let first = random.choice([0, i32::MAX as u32 / CELL - 11]).unwrap();
            let (places, len) = (first..first + 12, random.usize(..150));
            let cell = |_| Count {
                row: random.u32(places.clone()),
                column: random.u32(places.clone()),
                entries: random.u32(1..50),
            };
            let census = Census { cells: summed((0..len).map(cell), [1, 1]), is_scattered: false };

            let (shape, least) = ([random.u32(1..=4), random.u32(1..=4)], random.u32(1..200));
            let mut expected = summed(census.cells.clone(), shape);
            expected.retain(|tile| tile.entries >= least);
            assert_eq!(census.tiles(shape.map(|cells| cells * CELL), least).unwrap(), expected);
        }
    }
}

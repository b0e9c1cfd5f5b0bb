//! Counts a pattern's entries by square cells, and by tiles made of those. Empty cells cost nothing.

use std::ops::Range;

use crate::prelude::*;
use crate::sparse::problem::grouping::Grouping;
use crate::sparse::problem::pattern::Entries;
use crate::sparse::problem::scratch;

/// The side of a cell, which divides those of all tiles.
pub(crate) const CELL: u32 = 64;

/// A cell or a tile that holds entries, by its row and column in the grid of cells or tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Count {
    pub row: u32,
    pub column: u32,
    pub entries: u32,
}

/// Every candidate holds it, and it may have millions of entries, so `Debug` leaves those out.
#[derive(derive_more::Debug)]
#[debug("Census {{ cells: {}, .. }}", cells.len())]
pub(crate) struct Census {
    pub entries: Entries,
    /// The entries, grouped by their row of cells.
    by_cell_row: Grouping,
    /// The cells that hold entries, from the top down.
    cells: Vec<Count>,
    /// The pattern's columns.
    pub width: u32,
}

impl Census {
    pub fn new(entries: Entries, [height, width]: [usize; 2]) -> Result<Self> {
        let by_cell_row = Grouping::new(&entries.rows, height.div_ceil(CELL as usize), |row| row / CELL)?;
        let (mut tally, mut cells) = (Tally::new(width as u32, CELL)?, Vec::new());
        for cell_row in 0..by_cell_row.len() {
            by_cell_row
                .for_each(cell_row..cell_row + 1, |position| tally.add(entries.columns[position as usize] / CELL, 1));
            tally.flush(cell_row as u32, &mut cells)?;
        }
        Ok(Self { entries, by_cell_row, cells, width: width as u32 })
    }

    /// The entries in cells that have at least `least`.
    pub fn entries_in_cells_of(&self, least: u32) -> u64 {
        self.cells.iter().filter(|cell| cell.entries >= least).map(|cell| u64::from(cell.entries)).sum()
    }

    /// The tiles of so many rows and columns that hold entries, from the top down.
    pub fn tiles(&self, [rows, columns]: [u32; 2]) -> Result<Vec<Count>> {
        let (mut tally, mut tiles) = (Tally::new(self.width, columns)?, Vec::new());
        let (cell_rows, cell_columns) = (rows / CELL, columns / CELL);
        for cells in self.cells.chunk_by(|a, b| a.row / cell_rows == b.row / cell_rows) {
            cells.iter().for_each(|cell| tally.add(cell.column / cell_columns, cell.entries));
            tally.flush(cells[0].row / cell_rows, &mut tiles)?;
        }
        Ok(tiles)
    }

    /// Visits the position of each entry in these rows, whose ends are multiples of [`CELL`].
    pub fn for_each_in(&self, rows: Range<u32>, visit: impl FnMut(u32)) {
        let cell_row = |row: u32| ((row / CELL) as usize).min(self.by_cell_row.len());
        self.by_cell_row.for_each(cell_row(rows.start)..cell_row(rows.end), visit);
    }
}

/// Counts the entries in each column of one row of cells or tiles. It is cleared in the time that it took to fill.
struct Tally {
    counts: Vec<u32>,
    touched: Vec<u32>,
}

impl Tally {
    fn new(width: u32, columns: u32) -> Result<Self> {
        let (len, mut touched) = (width.div_ceil(columns) as usize, Vec::new());
        scratch::reserve(&mut touched, len)?;
        Ok(Self { counts: scratch::zeros(len)?, touched })
    }

    fn add(&mut self, column: u32, entries: u32) {
        let count = &mut self.counts[column as usize];
        if *count == 0 {
            self.touched.push(column);
        }
        *count += entries;
    }

    fn flush(&mut self, row: u32, into: &mut Vec<Count>) -> Result<()> {
        scratch::reserve(into, self.touched.len())?;
        let take = |column: u32| Count { row, column, entries: std::mem::take(&mut self.counts[column as usize]) };
        into.extend(self.touched.drain(..).map(take));
        Ok(())
    }
}

//! How an image is divided among blocks and threads.
//!
//! An image is a table of vectors, in which the channel of an element depends only on its column. A *cell* is a part of
//! a vector that has a partial of its own, and a channel is a *run* of neighbouring cells.
//!
//! | Layout | A column is | A row is | A cell is | A run is |
//! |---|---|---|---|---|
//! | Channels last | A vector of channels | A pixel, or a few to make whole vectors | An element | One cell |
//! | Channels first | A channel | A vector of its plane | A vector | One cell |
//! | The same, if planes are not whole vectors | Any vector of an image | An image of the batch | An element | A plane |
//!
//! A block has a tile of columns, and one *split* of the rows. Each thread keeps to one column, so that its channels'
//! coefficients and partials stay in registers. The threads of a column, its *ranks*, and then the splits take rows in
//! turn, so that the whole grid moves through memory together.

use super::cursor::{AXES, Axis};
use crate::prelude::*;

/// The division. The grid is image × tile × split, and a tile has no more channels than a block has threads.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tiling {
    /// The axes that index the rows, innermost first, without the outermost. Vectors of several elements use the first
    /// alone, even if its size is 1.
    pub axes: [Axis; AXES - 1],
    /// How many of those are in use, for vectors of one element.
    pub inner_axes: u32,
    /// The columns. Their cells are under 2³¹.
    pub columns: u32,
    /// The columns of a tile.
    pub width: Divisor,
    /// The threads of a column in a block. Times `width`, they fit it.
    pub ranks: Divisor,
    /// Whether neighbouring threads are ranks of a column. Otherwise they have neighbouring columns.
    pub ranks_innermost: u32,
    /// The logarithm of the cells in a vector, which has one, or one for each element.
    pub cells_log2: u32,
    /// The cells of a channel.
    pub run: Divisor,
    /// The cells of a tile.
    pub tile_cells: Divisor,
    /// The tiles of an image.
    pub tiles: Divisor,
    /// The splits of the rows. Times `ranks`, they are under 2³¹.
    pub splits: Divisor,
    /// The partials that a split has of a channel: the most tiles that share a run, or else the pixels in a row.
    pub pieces: u32,
    /// The rows of every thread.
    pub thread_rows: u32,
    /// The rows that are left over, one each for the first ranks of the first splits.
    pub spare_rows: u32,
    /// Unused.
    pub padding: u32,
}

/// A block's tile, and a thread's place in it.
pub(super) struct Tile<'a> {
    pub tiling: &'a Tiling,
    pub image: u32,
    pub split: u32,
    index: u32,
    /// The cells of the tile are `start..end`.
    start: u32,
    end: u32,
    /// The tile's first run, and the number that it touches.
    pub first_run: u32,
    pub runs: u32,
    /// The thread's column in the image. An idle thread has the tile's first.
    pub column: u32,
    first_row: u32,
    /// The thread's rows.
    pub rows: u32,
}

impl<'a> Tile<'a> {
    pub fn new(tiling: &'a Tiling, block: u32) -> Self {
        let (rest, split) = tiling.splits.div_rem(block);
        let (image, index) = tiling.tiles.div_rem(rest);
        let (start, left) = (index * tiling.tile_cells.get(), index * tiling.width.get());
        let end = (start + tiling.tile_cells.get()).min(tiling.columns << tiling.cells_log2);
        let first_run = tiling.run.div_rem(start).0;
        let runs = tiling.run.div_rem(end - 1).0 + 1 - first_run;

        let ranks_innermost = tiling.ranks_innermost != 0;
        let (far, near) =
            Divisor::select(ranks_innermost, &tiling.ranks, &tiling.width).div_rem(thread::thread_idx_x());
        let (column, rank) = if ranks_innermost { (far, near) } else { (near, far) };
        let is_busy = column < tiling.width.get() && left + column < tiling.columns && rank < tiling.ranks.get();
        let first_row = split * tiling.ranks.get() + rank;
        let rows = if is_busy { tiling.thread_rows + u32::from(first_row < tiling.spare_rows) } else { 0 };
        let column = left + if is_busy { column } else { 0 };
        Self { tiling, image, split, index, start, end, first_run, runs, column, first_row, rows }
    }

    /// The run of each element of the thread's vectors, counted from the tile's first.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn runs_of_elements<const V: usize>(&self) -> [u32; V] {
        let Tiling { cells_log2, run, .. } = self.tiling;
        // The shuffle changes nothing, but keeps ptxas from holding one call's results in registers until the next.
        let first_cell = warp::shuffle(self.column, warp::lane_id()) << cells_log2;
        array::from_fn(|i| run.div_rem(first_cell + if *cells_log2 == 0 { 0 } else { i as u32 }).0 - self.first_run)
    }

    /// The first of the tile's cells that are of its `run`, counted from the tile's start, and their number.
    pub fn cells_of(&self, run: u32) -> (u32, u32) {
        let run_start = (self.first_run + run) * self.tiling.run.get();
        let start = run_start.max(self.start);
        (start - self.start, (run_start + self.tiling.run.get()).min(self.end) - start)
    }

    /// The thread that has this `rank` in this `column` of the tile.
    pub fn thread_at(&self, column: u32, rank: u32) -> u32 {
        let Tiling { ranks, width, ranks_innermost, .. } = self.tiling;
        if *ranks_innermost != 0 { column * ranks.get() + rank } else { rank * width.get() + column }
    }

    /// The channel of one of the tile's runs, among so many `channels`, and which piece of that channel the tile has.
    pub fn piece_of(&self, run: u32, channels: &Divisor) -> (u32, u32) {
        let (pixel, channel) = channels.div_rem(self.first_run + run);
        let first_tile = self.tiling.tile_cells.div_rem((self.first_run + run) * self.tiling.run.get()).0;
        (channel, pixel + self.index - first_tile)
    }

    /// Whether one of its runs has several cells, and the last of them is in this tile.
    pub fn ends(&self, run: u32) -> bool {
        self.tiling.run.get() > 1 && (self.first_run + run + 1) * self.tiling.run.get() <= self.end
    }

    /// The row of the image that is one of the thread's.
    pub fn image_row(&self, row: u32) -> u64 {
        u64::from(self.first_row) + u64::from(row) * u64::from(self.tiling.splits.get() * self.tiling.ranks.get())
    }
}

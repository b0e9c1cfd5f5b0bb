//! The divisions of a view among blocks and threads that are worth an estimate.

use std::iter::successors;

use warpweft_kernels::gemm::split_k::cluster::MAX_SPLITS;
use warpweft_kernels::ops::norm::THREADS;
use warpweft_kernels::ops::norm::tile::Tiling;

use super::view::View;
use crate::norm::problem::Problem;
use crate::prelude::*;

/// The most rows of a thread, whose sums have one level.
const MAX_THREAD_ROWS: u64 = 4096;
/// A thread is given so many rows, if there are that many, to pay for setting up and for merging.
const LEAST_THREAD_ROWS: u64 = 4;
/// The waves of blocks that separate launches may have.
const WAVES: [u64; 3] = [1, 2, 4];

#[derive(Clone, Copy, Debug)]
pub(super) struct Division<'a> {
    pub view: &'a View,
    pub images: u64,
    /// The columns of a tile.
    pub width: u64,
    /// The threads of a column in a block.
    pub ranks: u64,
    pub splits: u64,
}

impl<'a> Division<'a> {
    /// Those whose tiles have whole groups, and whose splits fit a cluster.
    pub fn of_whole_groups(problem: &Problem, view: &'a View, has_clusters: bool) -> Vec<Self> {
        let group_cells = problem.group_channels() * view.run;
        let least_width = group_cells >> group_cells.trailing_zeros().min(view.cells.ilog2());
        let widths = Self::widths(view, least_width).filter(|_| view.pixels == 1);
        let most_splits = if has_clusters { MAX_SPLITS.into() } else { 1 };
        let divisions = widths.map(|width| Self::unsplit(problem, view, width)).flat_map(|unsplit| {
            let splits = doubling(1).take_while(move |&splits| splits <= most_splits.min(unsplit.most_splits()));
            splits.map(move |splits| Self { splits, ..unsplit })
        });
        divisions.filter(|division| division.thread_rows() <= MAX_THREAD_ROWS && division.fits()).collect()
    }

    /// Those that fill a device which holds so many `blocks`, whatever the groups.
    pub fn filling(problem: &Problem, view: &'a View, blocks: u64) -> Vec<Self> {
        let columns = view.columns.size;
        // As many tiles, but equally wide. An even number of vectors is whole sectors.
        let evened = |width: u64| columns.div_ceil(columns.div_ceil(width)).next_multiple_of(2).min(width);
        let mut divisions = Vec::new();
        for unsplit in Self::widths(view, 1).map(|width| Self::unsplit(problem, view, evened(width))) {
            let least_splits = unsplit.thread_rows().div_ceil(MAX_THREAD_ROWS);
            let splits = |waves: u64| (waves * blocks / unsplit.blocks()).clamp(least_splits, unsplit.most_splits());
            divisions.extend(WAVES.map(|waves| Self { splits: splits(waves), ..unsplit }));
        }
        divisions.dedup_by_key(|division| (division.width, division.splits));
        divisions.retain(|division| {
            let terms = division.parts().saturating_mul(problem.group_channels().max(division.images));
            division.fits() && terms <= Divisor::MAX.into()
        });
        divisions
    }

    /// The `least` width and its doubles, up to the whole row or a block's threads.
    fn widths(view: &View, least: u64) -> impl Iterator<Item = u64> {
        let columns = view.columns.size;
        let widths = successors(Some(least), move |&width| (width < columns).then(|| (2 * width).min(columns)));
        widths.take_while(|&width| width <= THREADS.into())
    }

    fn unsplit(problem: &Problem, view: &'a View, width: u64) -> Self {
        let (most, rows) = (u64::from(THREADS) / width, view.row_count());
        // Neighbouring ranks read one stretch of memory, which should be whole cache lines or sectors.
        let unit = [8, 2].into_iter().find(|unit| view.ranks_innermost && most >= 2 * unit).unwrap_or(1);
        Self { view, images: problem.images(), width, ranks: (most / unit * unit).min(rows), splits: 1 }
    }

    fn most_splits(&self) -> u64 {
        (self.view.row_count() / (self.ranks * LEAST_THREAD_ROWS)).max(1)
    }

    /// Whether the kernel can count its blocks and its ranks, and has a thread for each run of a tile.
    fn fits(&self) -> bool {
        self.blocks().max(self.step()) <= Grid::MAX_BLOCKS.into()
            && most_touched(self.tile_cells(), self.view.run) <= THREADS.into()
    }

    fn tile_cells(&self) -> u64 {
        self.width * self.view.cells
    }

    pub fn tiles(&self) -> u64 {
        self.view.columns.size.div_ceil(self.width)
    }

    pub fn blocks(&self) -> u64 {
        (self.images * self.tiles()).saturating_mul(self.splits)
    }

    /// The rows from one of a thread's to the next.
    pub fn step(&self) -> u64 {
        self.splits.saturating_mul(self.ranks)
    }

    /// The most rows that a thread has.
    pub fn thread_rows(&self) -> u64 {
        self.view.row_count().div_ceil(self.step())
    }

    /// The partials of a channel in one split.
    fn pieces(&self) -> u64 {
        self.view.pixels * most_touched(self.view.run, self.tile_cells()).min(self.tiles())
    }

    /// The partials of a channel of an image.
    pub fn parts(&self) -> u64 {
        self.splits * self.pieces()
    }

    pub fn for_kernel(&self) -> Tiling {
        let (view, divisor) = (self.view, |value: u64| Divisor::new(value as u32));
        let (rows, step) = (view.row_count(), self.step());
        Tiling {
            axes: view.axes(step).0,
            inner_axes: view.inner_axes().len() as u32,
            columns: view.columns.size as u32,
            width: divisor(self.width),
            ranks: divisor(self.ranks),
            ranks_innermost: view.ranks_innermost.into(),
            cells_log2: view.cells.ilog2(),
            run: divisor(view.run),
            tile_cells: divisor(self.tile_cells()),
            tiles: divisor(self.tiles()),
            splits: divisor(self.splits),
            pieces: self.pieces() as u32,
            thread_rows: (rows / step) as u32,
            spare_rows: (rows % step) as u32,
            padding: 0,
        }
    }
}

fn doubling(first: u64) -> impl Iterator<Item = u64> {
    successors(Some(first), |value| value.checked_mul(2))
}

/// If a line is cut into stretches of a `length`, and also into those of an `other`, the most of the second kind that one of
/// the first touches.
fn most_touched(length: u64, other: u64) -> u64 {
    let nests = length.is_multiple_of(other) || other.is_multiple_of(length);
    if nests { length.div_ceil(other) } else { (length - 1).div_ceil(other) + 1 }
}

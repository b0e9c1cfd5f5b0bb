//! The launches of SpMM's kernels, whose second also adds up the partial sums of attention's gradients.

use warpweft_kernels::ops::sparse::segments::Segment;
use warpweft_kernels::ops::sparse::spmm::{Params, Role};
use warpweft_kernels::table::spmm::ROWS;

use crate::prelude::*;
use crate::sparse::problem::storage::Matrices;
use crate::sparse::problem::tables::Table;

/// About three waves. With fewer, the last threads hold a launch up. With more, each has too few segments to load ahead.
const THREADS_A_MULTIPROCESSOR: u64 = 3 << 10;
/// The fewest segments that a launch works on side by side, however long the rows of its output are.
const LEAST_SEGMENTS_APART: u64 = 8;

/// A launch in which a thread sums one vector of an output over some segments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowSums<P = Params> {
    pub entry: &'static Entry,
    /// All but the operands and the factors.
    pub params: P,
    pub grid: Grid,
}

impl RowSums {
    /// The product of these `segments`' entries with a dense operand, in vectors of so many `elements`.
    pub fn of_entries(
        segments: &Table,
        output: &Matrices,
        dtype: DType,
        elements: u64,
        target: &Target,
    ) -> Result<Self> {
        Self::new(segments, output, (dtype, elements), Role::Gather, target)
    }

    /// The sum of the partials of these `cut_rows`, which lie as slot × batch × depth.
    pub fn of_partials(cut_rows: &Table, output: &Matrices, dtype: DType, target: &Target) -> Result<Self> {
        Self::new(cut_rows, output, (dtype, 1), Role::AddPartials(1), target)
    }

    /// The same for two outputs whose rows were cut alike, in one launch.
    pub fn of_both_partials(
        cut_rows: &Table,
        outputs: &[Matrices; 2],
        dtype: DType,
        target: &Target,
    ) -> Result<RowSums<[Params; 2]>> {
        let alone = |side: usize| Self::new(cut_rows, &outputs[side], (dtype, 1), Role::AddPartials(2), target);
        let (first, second) = (alone(0)?, alone(1)?);
        let grid = Grid::capped(2 * u64::from(first.grid.blocks.max(second.grid.blocks)));
        Ok(RowSums { entry: first.entry, params: [first.params, second.params], grid })
    }

    fn new(
        segments: &Table,
        output: &Matrices,
        (dtype, elements): (DType, u64),
        role: Role,
        target: &Target,
    ) -> Result<Self> {
        let entry = entry_for(ROWS, |spec| {
            spec.vector.dtype == dtype && u64::from(spec.vector.elements) == elements && spec.role == role
        });
        let ([batches, _, depth], segment_count) = (output.sizes, segments.count::<Segment>());
        let wanted = THREADS_A_MULTIPROCESSOR * u64::from(target.multiprocessors) * elements / (batches * depth).max(1);
        let segments_apart = wanted.max(LEAST_SEGMENTS_APART).min(segment_count);
        // No memory holds the results of more blocks than a grid has.
        let blocks = (row_elements(output, segments_apart)? / elements).div_ceil(entry.threads.into());
        let params = Params {
            segments: segments.address(),
            vectors: WideDivisor::new(depth / elements),
            batches: WideDivisor::new(batches.max(1)),
            segment_count,
            segments_apart,
            stores_vectors: output.is_in_vectors().into(),
            ..Params::zeroed()
        };
        Ok(Self { entry, params, grid: Grid::capped(blocks) })
    }
}

impl<P: Pod> RowSums<P> {
    /// The kernel, unless there are no items.
    pub fn kernel(&self) -> Option<&'static Entry> {
        (self.grid.blocks > 0).then_some(self.entry)
    }

    /// Enqueues it, unless there are no items.
    ///
    /// # Safety
    ///
    /// `params` are its own with the rest filled in by the kernel's contract, and all that they point to lives until it
    /// has run.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, params: &P) -> Result<()> {
        // SAFETY: the caller's contract.
        self.kernel().map_or(Ok(()), |entry| unsafe { queue.launch(entry, self.grid, params) })
    }
}

/// The elements in one row of every batch of an output, times `count`.
pub(crate) fn row_elements(output: &Matrices, count: u64) -> Result<u64> {
    let [batches, _, depth] = output.sizes;
    let elements = count.saturating_mul(batches * depth);
    require!(elements <= WideDivisor::MAX, "the product is too large: its partial sums overflow 63 bits");
    Ok(elements)
}

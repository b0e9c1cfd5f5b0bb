//! The launches of SpMM's kernels, whose second also adds up the partial sums of attention's gradients.

use warpweft_kernels::ops::sparse::segments::Segment;
use warpweft_kernels::ops::sparse::spmm::{Params, Role};
use warpweft_kernels::table::spmm::ROWS;

use crate::prelude::*;
use crate::sparse::problem::storage::Matrices;
use crate::sparse::problem::tables::Table;

/// A launch in which a thread sums one vector of an output over one segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowSums {
    pub entry: &'static Entry,
    /// All but the operands and the factors.
    pub params: Params,
}

impl RowSums {
    /// The product of these `segments`' entries with a dense operand, in vectors of so many `elements`.
    pub fn of_entries(segments: &Table, output: &Matrices, dtype: DType, elements: u64) -> Result<Self> {
        Self::new(segments, output, dtype, elements, Role::Gather)
    }

    /// The sum of the partials of these `cut_rows`, which lie as slot × batch × depth.
    pub fn of_partials(cut_rows: &Table, output: &Matrices, dtype: DType) -> Result<Self> {
        Self::new(cut_rows, output, dtype, 1, Role::AddPartials)
    }

    fn new(segments: &Table, output: &Matrices, dtype: DType, elements: u64, role: Role) -> Result<Self> {
        let entry = entry_for(ROWS, |spec| {
            spec.vector.dtype == dtype && u64::from(spec.vector.elements) == elements && spec.role == role
        });
        let [batches, _, depth] = output.sizes;
        let params = Params {
            segments: segments.address(),
            vectors: WideDivisor::new(depth / elements),
            batches: WideDivisor::new(batches.max(1)),
            items: row_elements(output, segments.count::<Segment>())? / elements,
            stores_vectors: output.is_in_vectors().into(),
            ..Params::zeroed()
        };
        Ok(Self { entry, params })
    }

    /// The kernel, unless there are no items.
    pub fn kernel(&self) -> Option<&'static Entry> {
        (self.params.items > 0).then_some(self.entry)
    }

    /// Enqueues it, unless there are no items.
    ///
    /// # Safety
    ///
    /// `params` are its own with the rest filled in by the kernel's contract, and all that they point to lives until it
    /// has run.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, params: &Params) -> Result<()> {
        let grid = Grid::capped(params.items.div_ceil(self.entry.threads.into()));
        // SAFETY: the caller's contract.
        self.kernel().map_or(Ok(()), |entry| unsafe { queue.launch(entry, grid, params) })
    }
}

/// The elements in one row of every batch of an output, times `count`.
pub(crate) fn row_elements(output: &Matrices, count: u64) -> Result<u64> {
    let [batches, _, depth] = output.sizes;
    let elements = count.saturating_mul(batches * depth);
    require!(elements <= WideDivisor::MAX, "the product is too large: its partial sums overflow 63 bits");
    Ok(elements)
}

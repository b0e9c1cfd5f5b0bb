//! A recipe around another, which takes matrices in the workspace in place of one or two of a run's tensors.

use crate::conv::families::prelude::*;

/// The index of the result among a run's operands, after its input and its filter.
pub(super) const RESULT: usize = 2;

/// The launch that makes a matrix from a tensor that a run reads, or the result from a matrix.
#[derive(Clone)]
pub(super) struct Transfer {
    entry: &'static Entry,
    /// The index of its tensor among a run's operands.
    pub operand: usize,
    /// Its workspace is the matrix.
    pub cost: Cost,
    launch: Arc<Launch>,
}

type Launch = dyn Fn(&Queue<'_>, [u64; 2], &ConvOperands) -> Result<()> + Send + Sync;

impl Transfer {
    /// `params` makes the kernel's argument from the addresses of a source and of the matrix, and the run's
    /// operands. Where the tensor is the result, the source is 0, and the launch has the run's epilogue.
    pub fn new<P: Pod>(
        entry: &'static Entry,
        threads: u32,
        operand: usize,
        cost: Cost,
        params: impl Fn([u64; 2], &ConvOperands) -> P + Send + Sync + 'static,
    ) -> Self {
        let grid = Grid::of(threads.div_ceil(entry.threads));
        // SAFETY: only `wrap` calls this, with a run's operands and a matrix that is written before it is read.
        let launch =
            move |queue: &Queue<'_>, at, run: &ConvOperands| unsafe { queue.launch(entry, grid, &params(at, run)) };
        Self { entry, operand, cost: Cost { bytes: memory::aligned(cost.bytes), ..cost }, launch: Arc::new(launch) }
    }
}

/// The recipe around a `gemm`. The matrices of the `transfers` come first in the workspace.
///
/// If `is_swapped`, the GEMM takes a run's `input` and `filter` the other way round.
pub(super) fn wrap(gemm: Arc<Recipe>, transfers: Vec<Transfer>, is_swapped: bool, name: String) -> Recipe {
    let kernels: Vec<_> = transfers.iter().map(|transfer| transfer.entry).chain(gemm.kernels.clone()).collect();
    let bytes = transfers.iter().map(|transfer| transfer.cost.bytes).sum::<u64>() + gemm.workspace_bytes;
    let finisher = gemm.finisher.filter(|_| transfers.iter().all(|transfer| transfer.operand != RESULT));
    let statistics_parts = gemm.statistics_parts;
    Recipe::new(Algorithm::ImplicitGemm, name, kernels, bytes, move |queue, operands| {
        let mut addresses = [operands.input, operands.filter, operands.output];
        let (mut workspace, mut last) = (operands.workspace, None);
        for transfer in &transfers {
            match transfer.operand {
                RESULT => last = Some(transfer),
                source => (transfer.launch)(queue, [addresses[source], workspace], operands)?,
            }
            (addresses[transfer.operand], workspace) = (workspace, workspace + transfer.cost.bytes);
        }
        if is_swapped {
            addresses.swap(0, 1);
        }

        let [input, filter, output] = addresses;
        let around = if last.is_some() { ConvOperands::new(input, filter, output) } else { *operands };
        // SAFETY: the caller vouches for the operands and the workspace, and each launch writes what a later one reads.
        unsafe { gemm.enqueue(queue, &ConvOperands { input, filter, workspace, ..around }) }?;
        last.map_or(Ok(()), |last| (last.launch)(queue, [0, output], operands))
    })
    .finished_by(finisher)
    .leaving(statistics_parts)
}

//! The path from a GEMM's accumulators to the result: straight, or through the workspace and a second launch.

use warpweft_kernels::gemm::epilogue::destination::{Destination, Vectors};
use warpweft_kernels::gemm::epilogue::fusion::Epilogue;
use warpweft_kernels::gemm::split_k::{FRAGMENT_ROWS, Partials};

use super::destination::destination;
use super::interleave::Interleave;
use super::split_k::SplitK;
use crate::conv::families::prelude::*;

/// Where a main launch's accumulators go. It prints as a clause that names the second launch, if there is one.
#[derive(Clone, Copy, Debug)]
pub(in crate::conv) struct OutputPath {
    /// Where a main launch writes without split-K, but for its operands.
    pub destination: Destination,
    dtype: DType,
    then: Then,
}

#[derive(Clone, Copy, Debug)]
enum Then {
    Nothing,
    Reduce(SplitK),
    ReducePacked(SplitK),
    Interleave(Interleave),
}

impl OutputPath {
    /// For a kernel with rows as in [`Gemm::rows`], in tiles of `tile_rows`, and so many `splits` of K.
    ///
    /// A kernel writes only its operands' type, so a wider result goes through partials even with one split. So does a
    /// wgrad whose taps are closest in memory, which the reducer writes in whole sectors. A wgrad's `line` and all tiles
    /// are whole fragments. None if a count passes 32 bits, a filter's taps have three strides, or an interleaved GEMM
    /// has splits.
    pub fn new(gemm: &Gemm, line: u64, tile_rows: u32, splits: u32, target: &Target) -> Option<Self> {
        let straight = destination(gemm, line, tile_rows)?;
        let (then, destination) = if gemm.is_interleaved {
            let (interleave, matrix) = Interleave::new(gemm, &straight, target).filter(|_| splits == 1)?;
            (Then::Interleave(interleave), matrix)
        } else if gemm.has_partials(splits.into()) || gemm.has_taps_closest() {
            (Then::Reduce(SplitK::fragments(gemm, straight, splits, target)?), straight)
        } else {
            (Then::Nothing, straight)
        };
        Some(Self { destination, dtype: gemm.result_dtype, then })
    }

    /// For a kernel as in [`Self::new`] that reduces its splits by itself. None if the result needs a second launch anyway.
    pub fn straight(gemm: &Gemm, line: u64, tile_rows: u32) -> Option<Self> {
        let destination = destination(gemm, line, tile_rows).filter(|_| Self::can_be_straight(gemm))?;
        Some(Self { destination, dtype: gemm.result_dtype, then: Then::Nothing })
    }

    /// Whether the GEMM has a [straight](Self::straight) path.
    pub fn can_be_straight(gemm: &Gemm) -> bool {
        !gemm.is_interleaved && !gemm.has_partials(1)
    }

    /// The path of one split in the smallest tiles, from which every tiling's cost takes only a few operations to find.
    /// None where [`Self::new`] fails for every tiling.
    pub fn simplest(gemm: &Gemm, line: u64, target: &Target) -> Option<Self> {
        Self::new(gemm, line, FRAGMENT_ROWS, 1, target)
    }

    /// Whether the main launch writes fragments of partials.
    pub fn is_split(&self) -> bool {
        matches!(self.then, Then::Reduce(_))
    }

    /// Whether the main launch applies the epilogue.
    pub(super) fn is_finished_by_main(&self) -> bool {
        matches!(self.then, Then::Nothing | Then::Interleave(_))
    }

    /// Given the [simplest](Self::simplest) path, the cost of the one that [`Self::new`] gives for these arguments, if any.
    pub fn output_cost(&self, gemm: &Gemm, tile_rows: u32, splits: u32, target: &Target) -> Option<OutputCost> {
        let pixels = &self.destination.pixels;
        let phase_rows = || {
            Some(pixels.rows.next_multiple_of(tile_rows)).filter(|&rows| u64::from(rows) * gemm.phases() <= MAX_COUNT)
        };
        let (is_split, cost) = match (&self.then, splits) {
            (Then::Nothing, 1) => (false, Cost::default()),
            (Then::Interleave(interleave), 1) => {
                (false, interleave.cost(f64::from(phase_rows()?) / f64::from(pixels.phase_rows.get()), target))
            }
            (Then::Interleave(_), _) => return None,
            _ if gemm.is_quantized() => return None,
            _ => (true, SplitK::fragments_cost(gemm, [pixels.rows, phase_rows()?], splits, target)),
        };
        Some(OutputCost { is_split, cost })
    }

    /// For a kernel that addresses the result by itself or, if there is a `reducer`, writes packed partials. It takes
    /// only the epilogue from its destination.
    pub fn packed(gemm: &Gemm, reducer: Option<SplitK>) -> Self {
        let then = reducer.map_or(Then::Nothing, Then::ReducePacked);
        Self { destination: Destination::zeroed(), dtype: gemm.result_dtype, then }
    }

    /// The kernel of the second launch, if there is one, and the bytes that the main launch leaves for it.
    pub(super) fn second_launch(&self) -> (Option<&'static Entry>, u64) {
        match &self.then {
            Then::Nothing => (None, 0),
            Then::Reduce(split_k) | Then::ReducePacked(split_k) => (Some(split_k.entry), split_k.workspace_bytes),
            Then::Interleave(interleave) => (Some(interleave.entry), interleave.workspace_bytes),
        }
    }

    /// Enqueues the `main` launch, given where it writes, and those around it.
    ///
    /// # Safety
    ///
    /// The operands are the run's, and `workspace` has room for [`Self::second_launch`]. `main` writes all that it gets.
    pub(super) unsafe fn enqueue(
        &self,
        queue: &Queue<'_>,
        operands: &ConvOperands,
        workspace: u64,
        main: impl Fn(Destination, Partials) -> Result<()>,
    ) -> Result<()> {
        let destination = |operands: &ConvOperands| Destination {
            epilogue: operands.epilogue(self.dtype),
            plain: operands.is_plain().into(),
            ..self.destination
        };
        // SAFETY: the caller's contract, and each launch writes what the next reads.
        unsafe {
            match &self.then {
                Then::Nothing => main(destination(operands), Partials::zeroed()),
                Then::Reduce(split_k) => {
                    // The main launch only prefetches the residual for the reducer.
                    let prefetching = Destination { plain: 1, vectors: Vectors::NONE, ..destination(operands) };
                    main(prefetching, split_k.partials(workspace))?;
                    split_k.enqueue(queue, operands, workspace)
                }
                Then::ReducePacked(split_k) => {
                    let epilogue = Epilogue { output: Global::new(workspace), ..Epilogue::zeroed() };
                    main(Destination { epilogue, plain: 1, ..self.destination }, Partials::zeroed())?;
                    split_k.enqueue(queue, operands, workspace)
                }
                // The matrix has room for one output.
                Then::Interleave(interleave) => operands.one_output_at_a_time().try_for_each(|operands| {
                    if operands.reads_residual() {
                        interleave.enqueue(queue, workspace, &operands, true)?;
                    }
                    main(destination(&interleave.in_matrix(workspace, &operands)), Partials::zeroed())?;
                    interleave.enqueue(queue, workspace, &operands, false)
                }),
            }
        }
    }
}

impl fmt::Display for OutputPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.then {
            Then::Nothing => Ok(()),
            Then::Reduce(split_k) if split_k.splits == 1 => f.write_str(", stored afterwards"),
            Then::Reduce(split_k) | Then::ReducePacked(split_k) => write!(f, ", {split_k}"),
            Then::Interleave(_) => f.write_str(", phases interleaved"),
        }
    }
}

/// What a cost model needs of an [`OutputPath`].
#[derive(Clone, Copy, Default)]
pub(in crate::conv) struct OutputCost {
    /// Whether the main launch writes partials.
    pub is_split: bool,
    /// The cost of the second launch. Its workspace is what the main launch writes instead of the result.
    pub cost: Cost,
}

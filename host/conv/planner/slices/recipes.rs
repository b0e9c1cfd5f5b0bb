//! The launches of a problem in slices.

use super::cut::{Dimension, Slice};
use crate::conv::families::gemm::{SplitK, View};
use crate::conv::families::recipe::Recipe;
use crate::conv::problem::{OUTER, Problem, Tensor, axes_of};
use crate::families::search::Cost;
use crate::prelude::*;
use crate::{Activation, Algorithm, ConvOperands, Layout};

/// A tensor at the start of the workspace, in which slices add up if they cannot in the result, as when it has 16 bits.
#[derive(Clone, Copy, Debug)]
pub(super) struct RunningSum {
    /// The last launch, which applies the epilogue to it and stores the result.
    store: SplitK,
    pub cost: Cost,
}

impl RunningSum {
    /// Also returns the problem whose result it is. None if it has too many elements.
    pub fn new(problem: &Problem, target: &Target) -> Option<(Self, Problem)> {
        let result = problem.operands()[2];
        let is_channels_last = View::of(result, OUTER, 1, 1).is_channels_last();
        let layout = if is_channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let (store, cost) = SplitK::of_result(problem, axes_of(layout), target)?;
        let cost = Cost { bytes: memory::aligned(cost.bytes), ..cost };
        let mut widened = Problem { result_dtype: sum_type(problem.dtype), epilogue: None, ..problem.clone() };
        *widened.ordinary_tensors_mut()[problem.ordinary_places()[2]] = Tensor::packed(result.sizes, layout);
        Some((Self { store, cost }, widened))
    }
}

/// Where slices add up that all have the same result. The first covers all of it.
#[derive(Clone)]
pub(super) enum Sum {
    InWorkspace(Box<RunningSum>),
    /// That leaves no room for a residual after the activation. A run with one that the description did not name takes this
    /// recipe for the whole problem instead. A filter gradient needs none.
    InResult(Option<Arc<Recipe>>),
}

/// The recipe for `slices` along a `dimension`, given one for each kind of slice, on operands of `dtype`.
pub(super) fn sliced(
    dimension: Dimension,
    recipes: Vec<Arc<Recipe>>,
    slices: Arc<[Slice]>,
    sum: Option<Sum>,
    dtype: DType,
) -> Recipe {
    let (is_summed, running_sum, unsliced) = match sum {
        None => (false, None, None),
        Some(Sum::InWorkspace(running_sum)) => (true, Some(*running_sum), None),
        Some(Sum::InResult(unsliced)) => (true, None, unsliced),
    };
    let name = match dimension {
        Dimension::Groups => "groups",
        Dimension::InputChannels | Dimension::OutputChannels => "channels",
        Dimension::Images => "batch",
        Dimension::Pixels(i) => ["width", "height", "depth"][i],
        Dimension::Edges(i) => {
            ["width's interior and edges", "height's interior and edges", "depth's interior and edges"][i]
        }
        Dimension::Taps(_) => "taps",
    };
    let description = format!("{}, {name} in {} slices", recipes[0], slices.len());
    // Winograd's errors have a bound of their own, so one such slice decides.
    let blurs = recipes.iter().any(|recipe| recipe.algorithm == Algorithm::Winograd);
    let algorithm = if blurs { Algorithm::Winograd } else { recipes[0].algorithm };
    let kernels = recipes.iter().chain(&unsliced).flat_map(|recipe| recipe.kernels.clone());
    let kernels: Vec<_> = kernels.chain(running_sum.map(|it| it.store.entry)).collect();
    let running_sum_bytes = running_sum.map_or(0, |it| it.cost.bytes);
    let bytes = running_sum_bytes + recipes.iter().map(|recipe| recipe.workspace_bytes).max().unwrap_or(0);
    let is_general = recipes.iter().all(|recipe| recipe.is_general);

    let mut recipe = Recipe::new(algorithm, description, kernels, bytes, move |queue, operands| {
        if let Some(unsliced) = unsliced.as_ref().filter(|_| operands.is_residual_last) {
            // SAFETY: the caller's contract. That recipe has no workspace.
            return unsafe { unsliced.enqueue(queue, operands) };
        }
        let whole = match running_sum {
            Some(_) => ConvOperands::new(operands.input, operands.filter, operands.workspace),
            None => *operands,
        };
        for (index, &Slice { kind, offsets: [input, filter, output], first }) in slices.iter().enumerate() {
            let mut slice = ConvOperands {
                input: whole.input + input,
                filter: whole.filter + filter,
                workspace: operands.workspace + running_sum_bytes,
                ..whole.of_part(output, first, dtype)
            };
            // The first slice of a sum adds the residual and the bias, and the last applies the activation. Each is scaled.
            if is_summed && index > 0 {
                (slice.residual, slice.beta, slice.bias) = (slice.output, 1.0, 0);
            }
            if is_summed && index + 1 < slices.len() {
                (slice.activation, slice.pre_activation) = (Activation::Identity, 0);
            }
            // SAFETY: the slice lies within the caller's operands, with the alignment that it was planned for.
            unsafe { recipes[kind].enqueue(queue, &slice) }?;
        }
        // SAFETY: the slices have written all of the running sum.
        running_sum
            .map_or(Ok(()), |running_sum| unsafe { running_sum.store.enqueue(queue, operands, operands.workspace) })
    });
    (recipe.is_sliced, recipe.is_general) = (true, is_general);
    recipe
}

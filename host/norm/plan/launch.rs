//! The launches of a run.

use warpweft_kernels::gemm::epilogue::activation::Function;
use warpweft_kernels::ops::norm::cursor::Tensor;
use warpweft_kernels::ops::norm::layer::{Layer, Vector};
use warpweft_kernels::ops::norm::merge;
use warpweft_kernels::ops::norm::tiled::{Extra, Params};

use super::operands::NormOperands;
use crate::NormOperand;
use crate::norm::families::{Recipe, Sweep};
use crate::norm::problem::{Argument, Problem};
use crate::prelude::*;

/// # Safety
///
/// The operands have passed [`NormOperands::regions`], and meet the contract of
/// [`NormPlan::run_raw`](crate::NormPlan::run_raw).
pub(super) unsafe fn enqueue(
    queue: &Queue<'_>,
    problem: &Problem,
    recipe: &Recipe,
    operands: &NormOperands,
) -> Result<()> {
    let has_parameter_gradients = operands.weight_gradient != 0 || operands.bias_gradient != 0;
    let has_summaries = recipe.second.is_some() && !problem.is_inference;
    let merge = recipe.merge.filter(|_| has_summaries || has_parameter_gradients);
    let first = recipe.first.filter(|sweep| sweep.applies || merge.is_some() || problem.has_residual_gradient());
    let layer = Layer {
        partials: Global::new(if merge.is_some() { operands.workspace } else { 0 }),
        summaries: Global::new(if has_summaries { operands.workspace + recipe.summaries_offset } else { 0 }),
        parts: Divisor::new(recipe.parts),
        ..layer(problem, operands)
    };
    // SAFETY: the parameters describe the problem, whose operands the caller vouches for.
    let launch = |sweep: Sweep| unsafe {
        queue.launch(sweep.entry, sweep.grid, &params(problem, recipe, &sweep, &layer, *operands))
    };

    first.map_or(Ok(()), launch)?;
    if let Some(merge) = merge {
        // SAFETY: the first launch wrote every partial, and the workspace has room for the summaries.
        unsafe { queue.launch(merge.entry, Grid::of(merge.blocks), &merge::Params { layer, ..merge.params }) }?;
    }
    recipe.second.map_or(Ok(()), launch)
}

/// Without the workspace.
fn layer(problem: &Problem, operands: &NormOperands) -> Layer {
    let [dtype, parameter_dtype] = problem.dtypes;
    let vector = |address, is_narrow: bool| Vector { data: Global::new(address), is_narrow: is_narrow.into() };
    let parameter = |address| vector(address, parameter_dtype == dtype);
    let inverse = |count: u64| Scalar::new(if count > 0 { (count as f64).recip() } else { 0.0 }, dtype);
    Layer {
        weight: parameter(operands.weight),
        bias: parameter(operands.bias),
        weight_gradient: parameter(operands.weight_gradient),
        bias_gradient: parameter(operands.bias_gradient),
        running: [operands.running_mean, operands.running_variance].map(parameter),
        saved: [operands.mean, operands.inverse_deviation].map(|address| vector(address, operands.rounds_statistics)),
        epsilon: Scalar::new(operands.epsilon, dtype),
        momentum: Scalar::new(operands.momentum, dtype),
        inverse_count: inverse(problem.group_values()),
        inverse_degrees: inverse(problem.group_values().saturating_sub(1)),
        groups: WideDivisor::new(problem.groups.max(1)),
        channels: Divisor::new(problem.channels().max(1) as u32),
        group_channels: Divisor::new(problem.group_channels() as u32),
        is_batch: problem.is_batch.into(),
        is_inference: problem.is_inference.into(),
        ..Layer::zeroed()
    }
}

fn params(problem: &Problem, recipe: &Recipe, sweep: &Sweep, layer: &Layer, mut operands: NormOperands) -> Params {
    let at = |operand: NormOperand, address| Tensor { data: Global::new(address), ..recipe.tensors[operand as usize] };
    let mut params = Params {
        residual_gradient: at(NormOperand::InputGradient, operands.residual_gradient),
        layer: *layer,
        tiling: recipe.tiling,
        activation: Function::new(problem.activation, operands.slope, problem.dtypes[0]),
        ring_rows: Divisor::new(sweep.ring_rows),
        used_inputs: sweep.inputs,
        reduces: sweep.reduces.into(),
        applies: sweep.applies.into(),
        ..Params::zeroed()
    };
    let mut tensor = |operand| at(operand, *operands.address(Argument::Tensor(operand)));
    let inputs = &problem.inputs()[..sweep.inputs as usize];
    params.inputs.iter_mut().zip(inputs).for_each(|(input, &operand)| *input = tensor(operand));
    params.result = tensor(problem.result());
    params.extra = match inputs.last() {
        Some(NormOperand::Residual) if problem.is_residual_last => Extra::LateResidual,
        Some(NormOperand::Residual) => Extra::Residual,
        Some(NormOperand::Output) => Extra::Output,
        _ => Extra::Absent,
    } as u32;
    if problem.is_backward() && inputs.len() < problem.inputs().len() {
        // The first launch has taken the gradient through the activation.
        (params.inputs[1], params.activation) = (params.residual_gradient, Function::zeroed());
    }
    params
}

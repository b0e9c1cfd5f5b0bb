//! The checks of a raw run, and its launches.

use warpweft_kernels::ops::conv::causal::{Params, TAPS, Tensor};

use super::operands::CausalOperands;
use crate::conv::causal::families::{Recipe, Scope};
use crate::conv::causal::problem::{Argument, Problem};
use crate::prelude::*;
use crate::problem::expectation::{Regions, checked_regions};
use crate::{CausalPass, ConvOperands};

/// The memory that a run touches, if its operands are as the `problem` expects.
pub(super) fn regions(problem: &Problem, mut operands: CausalOperands, workspace_bytes: usize) -> Result<Regions> {
    let CausalOperands { initial_state, final_state, initial_slots, final_slots, workspace, .. } = operands;
    let given = operands.each().map(|(argument, address)| (argument, *address));
    let mut expected = given.map(|(argument, _)| problem.expectation(argument));
    for (expected, (argument, address)) in expected.iter_mut().zip(given) {
        let needs = problem.needs(argument);
        if let Err(reason) = needs {
            require!(address == 0, "the {} is given, but {reason}", expected.name);
        }
        let is_final_state = argument == Argument::InitialState && address == final_state;
        *expected = expected.only_if(needs == Ok(true) || (address != 0 && !is_final_state));
    }
    let (slots, sequences) = (problem.state.sizes[0], problem.sequences);
    for (name, state, list) in [("initial", initial_state, initial_slots), ("final", final_state, final_slots)] {
        require!(
            state == 0 || list != 0 || slots >= sequences,
            "the {name} state has {slots} slots for {sequences} sequences, so it needs a list of slots"
        );
    }
    checked_regions(expected, given.map(|(_, address)| address), None, (workspace, workspace_bytes))
}

/// # Safety
///
/// The operands have passed [`regions`], and meet the contract of [`CausalPlan::run_raw`](crate::CausalPlan::run_raw).
pub(super) unsafe fn enqueue(
    queue: &Queue<'_>,
    problem: &Problem,
    recipe: &Recipe,
    operands: &CausalOperands,
) -> Result<()> {
    let (params, channels) = (params(problem, operands), problem.channels());
    let bias_partials = operands.workspace + recipe.reducers.map_or(0, |[filter, _]| filter.workspace_bytes);
    let has_ends = recipe.launches.iter().any(|launch| launch.scope == Scope::Ends);
    let mut splits = 0;
    for launch in &recipe.launches {
        let mut params =
            Params { map: launch.map, sequence_splits: launch.sequence_splits, splits_ends: has_ends.into(), ..params };
        // The backward vector kernels read the offsets, to leave the ends out of their sums.
        if launch.scope == Scope::Rows && !(has_ends && launch.splits > 0) {
            [params.initial_state, params.final_state, params.initial_state_gradient] = Zeroable::zeroed();
            [params.offsets, params.initial_slots, params.final_slots] = Zeroable::zeroed();
            (params.sequences, params.splits_ends) = (problem.input.sizes[0], 0);
        }
        if recipe.reducers.is_some() {
            let dtype = sum_type(problem.dtypes[0]);
            let partials = |address: u64, taps: u64| Tensor {
                data: Global::new(address + splits * taps * channels * dtype.size() as u64),
                strides: [taps * channels, 1, channels],
            };
            (params.filter_sums, params.sums_dtype) = (partials(operands.workspace, problem.width()), dtype as u32);
            if operands.bias_gradient != 0 {
                params.bias_sums = partials(bias_partials, 1);
            }
        }
        // SAFETY: the parameters describe the problem, whose operands the caller vouches for.
        unsafe { queue.launch(launch.entry, Grid::capped(launch.blocks()), &params) }?;
        splits += launch.splits;
    }
    let reductions = [(operands.filter_gradient, operands.workspace), (operands.bias_gradient, bias_partials)];
    for (reducer, (result, partials)) in recipe.reducers.iter().flatten().zip(reductions).filter(|(_, it)| it.0 != 0) {
        // SAFETY: the launches above wrote every split of a result that is wanted.
        unsafe { reducer.enqueue(queue, &ConvOperands::new(0, 0, result), partials) }?;
    }
    Ok(())
}

/// The argument of a launch that sees every operand, and whose sums are the gradients themselves.
fn params(problem: &Problem, operands: &CausalOperands) -> Params {
    let at = |address, strides| Tensor { data: Global::new(address), strides };
    let [channel_stride, _, tap_stride] = problem.filter.used_strides();
    let (filter, bias, state) = ([0, channel_stride, tap_stride], [0, 1, 0], problem.state.used_strides());
    let (output, final_state) = match problem.pass {
        CausalPass::Forward => (operands.output, operands.final_state),
        CausalPass::Backward => (operands.output_gradient, operands.final_state_gradient),
    };
    Params {
        input: at(operands.input, problem.input.used_strides()),
        output: at(output, problem.output.used_strides()),
        input_gradient: at(operands.input_gradient, problem.input_gradient.used_strides()),
        filter: at(operands.filter, filter),
        bias: at(operands.bias, bias),
        initial_state: at(operands.initial_state, state),
        final_state: at(final_state, state),
        initial_state_gradient: at(operands.initial_state_gradient, state),
        filter_sums: at(operands.filter_gradient, filter),
        bias_sums: at(operands.bias_gradient, bias),
        offsets: Global::new(operands.offsets),
        initial_slots: Global::new(operands.initial_slots),
        final_slots: Global::new(operands.final_slots),
        sequences: problem.sequences,
        slots: problem.state.sizes[0],
        length: problem.length(),
        width: problem.width(),
        dilation: problem.dilation,
        history: problem.history(),
        tap_batches: WideDivisor::new(problem.width().div_ceil(TAPS as u64)),
        filter_dtype: problem.dtypes[1] as u32,
        sums_dtype: problem.dtypes[1] as u32,
        silu: problem.silu.into(),
        ..Params::zeroed()
    }
}

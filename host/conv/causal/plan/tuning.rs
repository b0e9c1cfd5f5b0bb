//! What tuning runs: a pass with every tensor that it can take. Packed sequences have equal lengths.

use crate::conv::causal::problem::{Argument, Problem};
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::{CausalOperands, CausalPlan, Untyped};

impl Problem {
    /// Whether tuning gives an operand random values.
    fn has_stand_in(&self, argument: Argument) -> bool {
        let is_state = matches!(argument, Argument::InitialState | Argument::FinalState);
        self.needs(argument).is_ok()
            && !matches!(argument, Argument::Offsets | Argument::InitialSlots | Argument::FinalSlots)
            && (!is_state || self.state.sizes[0] >= self.sequences)
    }
}

impl Tunable for Problem {
    /// With its offsets.
    type Plan = (CausalPlan<Untyped>, Option<Buffer<i32>>);

    fn cache_key(&self) -> Result<String> {
        // Stored results are found by this text, so it is written out and not derived.
        let Self {
            pass,
            dtypes: [dtype, filter_dtype],
            alignment,
            dilation,
            silu,
            sequences,
            is_packed,
            has_states,
            ..
        } = self;
        let tensors = [self.input, self.filter, self.output, self.state, self.input_gradient];
        let tensors = tensors.map(|tensor| format!("{:?} by {:?}", tensor.sizes, tensor.strides)).join(", ");
        Ok(format!(
            "causal convolution {pass:?} of {dtype} and {filter_dtype}, tensors {tensors}, alignment {alignment}, \
             dilation {dilation}, SiLU {silu}, sequences {sequences}, packed {is_packed}, states {has_states}"
        ))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let problem = &*choice.planner.problem;
        let arguments = CausalOperands::default().each().map(|(argument, _)| argument);
        let expected = arguments.into_iter().filter(|&it| problem.has_stand_in(it)).map(|it| problem.expectation(it));
        let dtype_of = |size| problem.dtypes[usize::from(size != problem.dtypes[0].size() as u64)];
        expected.map(|expected| (dtype_of(expected.size), expected.elements)).collect()
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        let (problem, plan) = (&*choice.planner.problem, CausalPlan::new(choice.clone())?);
        if !problem.is_packed {
            return Ok((plan, None));
        }
        let offset = |sequence| (sequence * problem.length() / problem.sequences.max(1)) as i32;
        let stream = plan.device().stream()?;
        let offsets = stream.upload(&(0..=problem.sequences).map(offset).collect::<Vec<_>>())?;
        stream.synchronize().map(|()| (plan, Some(offsets)))
    }

    unsafe fn run((plan, offsets): &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let offsets = offsets.as_ref().map_or(0, Buffer::address);
        let mut operands = CausalOperands { offsets, workspace, ..CausalOperands::default() };
        let places = operands.each().into_iter().filter(|(argument, _)| plan.problem().has_stand_in(*argument));
        places.zip(tensors).for_each(|((_, place), &address)| *place = address);
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan and its offsets.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

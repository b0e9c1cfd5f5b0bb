//! What tuning runs: a pass with the operands that it needs, and with the gradients of the parameters.

use crate::norm::problem::{Argument, Problem};
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::{NormOperands, NormPlan, Untyped};

impl Problem {
    /// The operands that tuning gives random values.
    fn stand_ins(&self) -> impl Iterator<Item = Argument> {
        let arguments = NormOperands::default().each().map(|(argument, _)| argument);
        arguments.into_iter().filter(|&argument| {
            let is_gradient = matches!(argument, Argument::WeightGradient | Argument::BiasGradient);
            self.needs(argument).is_ok_and(|is_needed| is_needed || is_gradient)
        })
    }
}

impl NormPlan<Untyped> {
    /// The operands of a timed run, given the addresses of its [`Tunable::tensors`].
    pub(crate) fn stand_ins(&self, tensors: &[u64], workspace: u64) -> NormOperands {
        let mut operands = NormOperands { workspace, ..NormOperands::default() };
        self.problem().stand_ins().zip(tensors).for_each(|(argument, &address)| *operands.address(argument) = address);
        operands
    }
}

impl Tunable for Problem {
    type Plan = NormPlan<Untyped>;

    fn cache_key(&self) -> Result<String> {
        // Stored results are found by this text, so it is written out and not derived.
        let Self { pass, dtypes: [dtype, parameter_dtype], shape, groups, activation, alignment, .. } = self;
        let strides: Vec<_> = self.tensors.iter().map(|tensor| &tensor.strides).collect();
        Ok(format!(
            "normalisation {pass:?} of {dtype} and {parameter_dtype}, {shape:?} by {strides:?}, alignment {alignment}, \
             groups {groups}, batch {}, inference {}, activation {activation:?}, residual {}, last {}",
            self.is_batch, self.is_inference, self.has_residual, self.is_residual_last
        ))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let problem = &*choice.planner.problem;
        problem.stand_ins().map(|it| (problem.dtype_of(it), problem.expectation(it).elements)).collect()
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        NormPlan::new(choice.clone())
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        // SAFETY: the caller vouches for distinct buffers of the planned lengths.
        unsafe { plan.run_raw(stream, &plan.stand_ins(tensors, workspace)) }
    }
}

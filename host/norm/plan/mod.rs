//! A planned normalisation, and its runs.

pub(super) mod extras;
mod launch;
pub(super) mod operands;
mod tuning;

use std::marker::PhantomData;

use super::problem::Problem;
use crate::plan::{impl_typed, with_workspace};
use crate::planner::candidate::Choice;
use crate::prelude::*;
use crate::problem::expectation::Regions;
use crate::{Element, Norm, NormCandidate, NormExtras, NormOperand, NormOperands, NormPass, Untyped, View, ViewMut};

/// A pass of a normalisation with its kernels chosen and loaded. The weight, the bias, their gradients and the running
/// statistics are of `V`, and the tensors of the input's shape of `T`.
///
/// It holds no device memory, may run on several streams at once, and gives the same bits every time. It prints as its
/// kernels' names, in a form that may change.
#[derive(Clone, Debug)]
pub struct NormPlan<T, V = T> {
    choice: Choice<Problem>,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(NormPlan { choice }, ["is for an input of", "is for parameters of"]);

impl Norm {
    /// Plans the forward pass, and loads its kernels.
    ///
    /// # Errors
    ///
    /// If the description is illegal, or the driver fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<NormPlan<T>> {
        self.plan_untyped(NormPass::Forward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans the backward pass, which computes all gradients together.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn backward<T: Element>(&self, device: &Device) -> Result<NormPlan<T>> {
        self.plan_untyped(NormPass::Backward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans either pass, for types that are known only at run time. That of the parameters and the running statistics is
    /// the input's or, if that has 16 bits, may be f32.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn plan_untyped(
        &self,
        pass: NormPass,
        dtype: DType,
        parameter_dtype: DType,
        device: &Device,
    ) -> Result<NormPlan<Untyped>> {
        NormPlan::new(self.planner(pass, [dtype, parameter_dtype], device)?.choose()?)
    }
}

impl NormCandidate {
    /// Loads its kernels. [`NormPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn plan(&self) -> Result<NormPlan<Untyped>> {
        NormPlan::new(self.0.clone())
    }
}

impl NormPlan<Untyped> {
    fn new(choice: Choice<Problem>) -> Result<Self> {
        choice.planner.device.backend().load(&choice.recipe.kernels())?;
        Ok(Self { dtypes: choice.planner.problem.dtypes, choice, types: PhantomData })
    }
}

impl<T: Element, V: Element> NormPlan<T, V> {
    /// Enqueues the forward pass. The output's old contents are not read.
    ///
    /// # Errors
    ///
    /// If an operand is missing, too short, less aligned than planned, on another device, or not one of this plan's.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        extras: NormExtras<'a, T, V>,
    ) -> Result<()> {
        let all = extras.reading(NormOperand::Input, input).writing(NormOperand::Output, output);
        self.run_pass(stream, NormPass::Forward, all)
    }

    /// Enqueues the backward pass. The gradients' old contents are not read. The `extras` must have the forward pass's
    /// weight, bias, slope and statistics and, in inference, its epsilon.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_backward<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        output_gradient: impl Into<View<'a, T>>,
        input_gradient: impl Into<ViewMut<'a, T>>,
        extras: NormExtras<'a, T, V>,
    ) -> Result<()> {
        let inputs = extras.reading(NormOperand::Input, input).reading(NormOperand::OutputGradient, output_gradient);
        self.run_pass(stream, NormPass::Backward, inputs.writing(NormOperand::InputGradient, input_gradient))
    }

    fn run_pass(&self, stream: &Stream, pass: NormPass, all: NormExtras<'_, T, V>) -> Result<()> {
        let planned = self.problem().pass;
        require!(planned == pass, "the plan is of the {planned} pass, but the call is for the {pass} one");
        let operands = self.lend(stream, all)?;
        // SAFETY: the operands are long enough, and the borrows keep those that are written apart from the others. Each
        // buffer knows of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &NormOperands { workspace, ..operands })
        })
    }
}

impl<T, V> NormPlan<T, V> {
    /// Enqueues its pass on a caller's memory and stream. It can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null, one is less aligned than planned or not of this plan, or a launch fails.
    ///
    /// # Safety
    ///
    /// The stream is live and belongs to the plan's device. The operands and the workspace lie in that device's memory,
    /// and have the sizes that the description gives them. Those that are written overlap no other. All stay valid until
    /// the run has ended, and meanwhile nothing else writes any, or reads those that are written.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &NormOperands) -> Result<()> {
        let regions = self.regions(operands)?;
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;
        // SAFETY: the caller's contract, and the operands were just checked.
        unsafe { launch::enqueue(queue, self.problem(), &self.choice.recipe, operands) }
    }

    /// The elements that a buffer for an operand must have, gaps included.
    pub fn len_of(&self, operand: NormOperand) -> usize {
        self.problem().tensors[operand as usize].span as usize
    }

    /// Whether a run reads or writes an operand.
    pub fn uses(&self, operand: NormOperand) -> bool {
        self.problem().uses(operand)
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.choice.planner.device
    }

    /// The addresses of `all` operands, which the `stream` may then use.
    pub(crate) fn lend<A: Element, B>(&self, stream: &Stream, all: NormExtras<'_, A, B>) -> Result<NormOperands> {
        stream.device().require_same(self.device(), "plan")?;
        all.lend(self.problem(), stream)
    }

    /// The memory that a run touches, if the `operands` are as planned.
    pub(crate) fn regions(&self, operands: &NormOperands) -> Result<Regions> {
        operands.regions(self.problem(), self.workspace_bytes())
    }

    fn problem(&self) -> &Problem {
        &self.choice.planner.problem
    }
}

impl<T, V> fmt::Display for NormPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.choice.recipe.to_string())
    }
}

//! A planned causal convolution, and its runs.

mod launch;
pub(super) mod operands;
mod tuning;

use std::marker::PhantomData;

use self::operands::Borrower;
use super::problem::{Argument, Problem};
use crate::plan::{impl_typed, with_workspace};
use crate::planner::candidate::Choice;
use crate::prelude::*;
use crate::{
    CausalCandidate, CausalConv, CausalExtras, CausalOperand, CausalOperands, CausalPass, Element, Untyped, View,
    ViewMut,
};

/// A pass of a causal convolution with its kernels chosen and loaded. The filter, the bias and their gradients are of
/// `V`, and all other tensors of `T`.
///
/// It holds no device memory, may run on several streams at once, and gives the same bits every time unless two sequences
/// share a slot or the offsets decrease. It prints as its kernels' names, in a form that may change.
#[derive(Clone, Debug)]
pub struct CausalPlan<T, V = T> {
    choice: Choice<Problem>,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(CausalPlan { choice }, ["is for an input of", "is for a filter of"]);

impl CausalConv {
    /// Plans the forward pass, and loads its kernels.
    ///
    /// # Errors
    ///
    /// If the description is illegal, or the driver fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<CausalPlan<T>> {
        self.plan_untyped(CausalPass::Forward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans the backward pass, which computes all gradients together.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn backward<T: Element>(&self, device: &Device) -> Result<CausalPlan<T>> {
        self.plan_untyped(CausalPass::Backward, T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// Plans either pass, for types that are known only at run time. The filter's is the input's or, if that has 16
    /// bits, may be f32.
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn plan_untyped(
        &self,
        pass: CausalPass,
        dtype: DType,
        filter_dtype: DType,
        device: &Device,
    ) -> Result<CausalPlan<Untyped>> {
        CausalPlan::new(self.planner(pass, [dtype, filter_dtype], device)?.choose()?)
    }
}

impl CausalCandidate {
    /// Loads its kernels. [`CausalPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn plan(&self) -> Result<CausalPlan<Untyped>> {
        CausalPlan::new(self.0.clone())
    }
}

impl CausalPlan<Untyped> {
    fn new(choice: Choice<Problem>) -> Result<Self> {
        choice.planner.device.backend().load(&choice.recipe.kernels())?;
        Ok(Self { dtypes: choice.planner.problem.dtypes, choice, types: PhantomData })
    }
}

impl<T: Element, V: Element> CausalPlan<T, V> {
    /// Enqueues the forward pass. The output's old contents are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short, less aligned than planned, on another device, or not one of this plan's.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, V>>,
        output: impl Into<ViewMut<'a, T>>,
        extras: CausalExtras<'a, T, V>,
    ) -> Result<()> {
        let run = self.borrower(stream, CausalPass::Forward)?;
        let output = run.write(Argument::Output, Some(output.into()))?;
        let operands = CausalOperands { output, ..extras.lend(run, input.into(), filter.into())? };
        // SAFETY: every address is of a view that was lent just now.
        unsafe { self.run_lent(stream, operands) }
    }

    /// Enqueues the backward pass, which writes the `gradients` of the input and of the filter. Their old contents are
    /// not read. The `extras` must have the forward pass's bias, offsets and initial state.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_backward<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, V>>,
        output_gradient: impl Into<View<'a, T>>,
        gradients: (impl Into<ViewMut<'a, T>>, impl Into<ViewMut<'a, V>>),
        extras: CausalExtras<'a, T, V>,
    ) -> Result<()> {
        let run = self.borrower(stream, CausalPass::Backward)?;
        let operands = CausalOperands {
            output_gradient: run.read(Argument::OutputGradient, Some(output_gradient.into()))?,
            input_gradient: run.write(Argument::InputGradient, Some(gradients.0.into()))?,
            filter_gradient: run.write(Argument::FilterGradient, Some(gradients.1.into()))?,
            ..extras.lend(run, input.into(), filter.into())?
        };
        // SAFETY: every address is of a view that was lent just now.
        unsafe { self.run_lent(stream, operands) }
    }

    fn borrower<'a>(&'a self, stream: &'a Stream, pass: CausalPass) -> Result<Borrower<'a>> {
        stream.device().require_same(self.device(), "plan")?;
        let planned = self.problem().pass;
        require!(planned == pass, "the plan is of the {planned} pass, but the call is for the {pass} one");
        Ok(Borrower(self.problem(), stream))
    }

    /// # Safety
    ///
    /// Each address comes from this plan's [`Borrower`] for the `stream`, and its view is still borrowed.
    unsafe fn run_lent(&self, stream: &Stream, operands: CausalOperands) -> Result<()> {
        // SAFETY: the operands are long enough, and the borrows keep those that are written apart from the others. Each
        // buffer knows of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &CausalOperands { workspace, ..operands })
        })
    }
}

impl<T, V> CausalPlan<T, V> {
    /// Enqueues its pass on a caller's memory and stream. It can be captured in a CUDA graph, whose launches read the
    /// offsets and the slots anew.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null, one is less aligned than planned or not of this plan, or a launch fails.
    ///
    /// # Safety
    ///
    /// The stream is live and belongs to the plan's device. The operands and the workspace lie in that device's memory,
    /// and have the sizes that the description gives them. Those that are written overlap no other, except that the final
    /// state may be the initial one. All stay valid until the run has ended, and meanwhile nothing else writes any, or
    /// reads those that are written. The offsets and the slots may hold any values.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &CausalOperands) -> Result<()> {
        let regions = launch::regions(self.problem(), *operands, self.workspace_bytes())?;
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;
        // SAFETY: the caller's contract, and the operands were just checked.
        unsafe { launch::enqueue(queue, self.problem(), &self.choice.recipe, operands) }
    }

    /// The elements that a buffer for an operand, or for its gradient, must have, gaps included.
    pub fn len_of(&self, operand: CausalOperand) -> usize {
        let Problem { input, filter, output, state, input_gradient, .. } = self.problem();
        [input, filter, output, state, input_gradient][operand as usize].span as usize
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    /// Says so if it is far slower than its problem deserves, and says what would help: [`CausalCandidate::warning`].
    pub fn warning(&self) -> Option<String> {
        self.choice.warning()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.choice.planner.device
    }

    fn problem(&self) -> &Problem {
        &self.choice.planner.problem
    }
}

impl<T, V> fmt::Display for CausalPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.choice.recipe.to_string())
    }
}

//! A planned convolution with a normalisation, and its runs.

use std::marker::PhantomData;

use super::planner::Recipe;
use super::problem::Problem;
use crate::plan::{impl_typed, with_workspace};
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::{Activation, ConvEpilogue, ConvNorm, ConvNormCandidate, ConvOperands, ConvPlan, Element, NormExtras};
use crate::{NormOperand, NormOperands, NormPlan, Untyped, View, ViewMut, conv, norm};

/// A [`ConvNorm`] with its kernels chosen and loaded. The normalisation's parameters are of `V`, and all else of `T`.
///
/// It holds no device memory, may run on several streams at once, and gives the same bits every time. It prints as its
/// candidate does.
#[derive(Clone, Debug)]
pub struct ConvNormPlan<T, V = T> {
    conv: ConvPlan<Untyped>,
    norm: NormPlan<Untyped>,
    has_statistics: bool,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(ConvNormPlan { conv, norm, has_statistics }, ["is for tensors of", "is for parameters of"]);

impl ConvNorm {
    /// Plans it with the kernels that are expected to be fastest, and loads them.
    ///
    /// # Errors
    ///
    /// As [`Self::rank`], or if the driver fails.
    pub fn forward<T: Element>(&self, device: &Device) -> Result<ConvNormPlan<T>> {
        self.plan_untyped(T::DTYPE, T::DTYPE, device)?.typed()
    }

    /// As [`Self::forward`], with types as for [`Norm::plan_untyped`](crate::Norm::plan_untyped).
    ///
    /// # Errors
    ///
    /// As [`Self::forward`].
    pub fn plan_untyped(&self, dtype: DType, parameter_dtype: DType, device: &Device) -> Result<ConvNormPlan<Untyped>> {
        Problem::plan(&self.planner([dtype, parameter_dtype], device)?.choose()?)
    }
}

impl ConvNormCandidate {
    /// Loads its kernels. [`ConvNormPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn plan(&self) -> Result<ConvNormPlan<Untyped>> {
        Problem::plan(&self.0)
    }
}

impl<T: Element, V: Element> ConvNormPlan<T, V> {
    /// Enqueues the convolution into `convolved`, and the normalisation of that into `output`. The convolution's epilogue
    /// may have α, a residual, and a bias of `T` for each channel.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run_fused`] and [`NormPlan::run`], or if the epilogue has any other term.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        input: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        (convolved, epilogue): (impl Into<ViewMut<'a, T>>, ConvEpilogue<'a, T>),
        (output, extras): (impl Into<ViewMut<'a, T>>, NormExtras<'a, T, V>),
    ) -> Result<()> {
        let conv = self.conv.lend(stream, (input.into(), filter.into()), (convolved.into(), None, None), epilogue)?;
        let norm =
            NormOperands { input: conv.output, ..self.norm.lend(stream, extras.writing(NormOperand::Output, output))? };
        // SAFETY: the operands are long enough, and the borrows keep those that are written apart from the others. Each
        // buffer knows of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &ConvOperands { workspace, ..conv }, &NormOperands { workspace, ..norm })
        })
    }
}

impl<T, V> ConvNormPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream. It can be captured in a CUDA graph. The normalisation's input is the
    /// convolution's output, and both have the same workspace, of [`Self::workspace_bytes`].
    ///
    /// # Errors
    ///
    /// As [`Self::run`], [`ConvPlan::run_raw`] and [`NormPlan::run_raw`], or if those addresses differ.
    ///
    /// # Safety
    ///
    /// As [`ConvPlan::run_raw`] and [`NormPlan::run_raw`].
    pub unsafe fn run_raw(&self, stream: RawStream, conv: &ConvOperands, norm: &NormOperands) -> Result<()> {
        require!(norm.input == conv.output, "the normalisation's input must be the convolution's output");
        require!(
            norm.workspace == conv.workspace,
            "the convolution and the normalisation must have the same workspace"
        );
        let is_bias_plain = !conv.is_bias_per_image && conv.bias_dtype.is_none_or(|dtype| dtype == self.dtypes[0]);
        require!(
            conv.activation == Activation::Identity
                && [conv.scale, conv.pre_activation] == [0; 2]
                && (conv.bias == 0 || is_bias_plain),
            "before a normalisation, the epilogue may have only α, a residual, and a bias of the output's type for each channel"
        );
        self.norm.regions(norm)?;
        let mut conv = *conv;
        conv.statistics.partials = if self.has_statistics { conv.workspace } else { 0 };
        // SAFETY: the caller's contract, and the convolution writes what the normalisation reads.
        unsafe { self.conv.run_raw(stream, &conv).and_then(|()| self.norm.run_raw(stream, norm)) }
    }

    /// The elements that the buffers for the input, the filter, the convolution's result and the output must have.
    pub fn lens(&self) -> [usize; 4] {
        [self.conv.input_len(), self.conv.filter_len(), self.conv.output_len(), self.norm.len_of(NormOperand::Output)]
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.conv.workspace_bytes().max(self.norm.workspace_bytes())
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.conv.device()
    }

    /// As [`ConvPlan::warning`].
    pub fn warning(&self) -> Option<String> {
        if self.has_statistics { None } else { self.conv.warning() }
    }
}

impl<T, V> fmt::Display for ConvNormPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}; then {}", self.conv, self.norm))
    }
}

impl Tunable for Problem {
    type Plan = ConvNormPlan<Untyped>;

    fn cache_key(&self) -> Result<String> {
        Ok(format!("{}, then {}", self.conv.cache_key()?, self.norm.cache_key()?))
    }

    /// The convolution's, and then the normalisation's.
    fn tensors(Choice { recipe: Recipe { conv, norm }, .. }: &Choice<Self>) -> Vec<(DType, u64)> {
        [conv::Problem::tensors(conv), norm::Problem::tensors(norm)].concat()
    }

    fn plan(Choice { recipe: Recipe { conv, norm }, .. }: &Choice<Self>) -> Result<Self::Plan> {
        Ok(ConvNormPlan {
            conv: conv::Problem::plan(conv)?,
            norm: norm::Problem::plan(norm)?,
            has_statistics: conv.recipe.statistics_parts > 0,
            dtypes: norm.planner.problem.dtypes,
            types: PhantomData,
        })
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let (conv, rest) = plan.conv.stand_ins(tensors, workspace);
        let norm = NormOperands { input: conv.output, ..plan.norm.stand_ins(rest, workspace) };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths.
        unsafe { plan.run_raw(stream, &conv, &norm) }
    }
}

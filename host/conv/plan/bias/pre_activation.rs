//! A data gradient that goes on through the activation of the layer before, and yields that layer's bias's gradient.

use std::marker::PhantomData;
use std::time::Duration;

use warpweft_kernels::gemm::epilogue::activation::Function;

use super::activation::{ActivationOperands, ActivationPlan, Derivative};
use super::{BiasOperands, BiasPlan};
use crate::conv::problem::epilogue::Carried;
use crate::conv::problem::operands::Statistics;
use crate::conv::problem::{CHANNEL, Problem, Tensor};
use crate::plan::{impl_typed, with_workspace};
use crate::planner::{Planner, candidate::Choice};
use crate::prelude::*;
use crate::{
    Activation, Algorithm, Conv, ConvCandidate, ConvOperands, ConvPlan, Element, EpilogueKind, Layout, Pass, Untyped,
};
use crate::{View, ViewMut};

/// The planned gradient of a convolution's input, where that is an activation's output: with respect to the activation's own
/// input. It also sums each channel of that into the gradient of the bias before the activation, of `V`.
///
/// That is a data gradient followed by an [`ActivationPlan`] on the input's shape. Where it is faster, the first kernel's
/// epilogue does the work of the second, and the plan prints as "with the derivative". It holds no device memory, may run
/// on several streams at once, and gives the same bits every time.
#[derive(Clone, Debug)]
pub struct PreActivationPlan<T, V = T> {
    activation: Activation,
    data_gradient: ConvPlan<Untyped>,
    /// It checks every run, and follows a data gradient that does not carry it.
    pass: ActivationPlan<Untyped>,
    /// If that does: the sums of its partials, which start the workspace.
    partial_sums: Option<BiasPlan<Untyped>>,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(PreActivationPlan { activation, data_gradient, pass, partial_sums }, ["is for", "writes"]);

/// The time of the derivative in a pass of its own, which reads two tensors and writes one.
fn pass_us(problem: &Problem, device: &Device) -> f64 {
    problem.pass_over_result_us(3.0, &device.target)
}

impl PreActivationPlan<Untyped> {
    pub(in crate::conv) fn new(
        conv: &Conv,
        activation: Activation,
        dtypes: [DType; 2],
        device: &Device,
    ) -> Result<Self> {
        let problem = Problem::new(conv, Pass::Data, [dtypes[0]; 2])?;
        let problem = Problem { epilogue: None, has_transformed_filter: false, ..problem };
        let (result, limit) = (*problem.operands()[2], conv.constraints.workspace_limit as u64);
        let pass = ActivationPlan::of_tensor(&result, "input's gradient", dtypes, limit, device)?;

        let plain = Planner::new(problem.clone(), conv.constraints, device).choose()?;
        let separate_us = plain.estimate_us + pass_us(&problem, device);
        let epilogue = Some(EpilogueKind::new().residual());
        let carrying =
            Planner::new(Problem { carried: Some(Carried::Derivative), epilogue, ..problem }, conv.constraints, device);
        let can_carry = Function::new(activation, None, dtypes[0]).is_piecewise_linear();
        let carrying = if can_carry { carrying.choose_quickly()? } else { None };
        let choice = carrying.filter(|choice| choice.estimate_us < separate_us).unwrap_or(plain);

        let partial_sums = (choice.recipe.statistics_parts > 0).then(|| {
            let sizes = [1, result.sizes[CHANNEL], choice.recipe.statistics_parts.into(), 1, 1];
            let partials = Tensor::packed(sizes, Layout::ChannelsFirst);
            // So few terms take one launch, without workspace.
            BiasPlan::of_tensor(&partials, "workspace", [DType::F32, dtypes[1]], 0, device)
        });
        let (partial_sums, data_gradient) = (partial_sums.transpose()?, ConvCandidate(choice).plan()?);
        Ok(Self { activation, data_gradient, pass, partial_sums, dtypes, types: PhantomData })
    }
}

impl<T: Element, V: Element> PreActivationPlan<T, V> {
    /// Enqueues `result = data_gradient(gradient, filter) · derivative` and, if there is a `bias`, the sum of each channel
    /// of that. The old contents of neither are read. The derivative's tensor has the input's strides and alignment.
    ///
    /// # Errors
    ///
    /// As [`ActivationPlan::run`], or if the derivative is of another activation than was planned.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        gradient: impl Into<View<'a, T>>,
        filter: impl Into<View<'a, T>>,
        derivative: Derivative<'a, T>,
        result: impl Into<ViewMut<'a, T>>,
        bias: Option<ViewMut<'a, V>>,
    ) -> Result<()> {
        let mut operands = self.pass.lend(stream, derivative, result.into(), bias)?;
        let [gradient, filter] = self.data_gradient.lend_sources(stream, (gradient.into(), filter.into()))?;
        with_workspace(stream, self.workspace_bytes(), |workspace| {
            (operands.sums.gradient, operands.sums.workspace) = (gradient, workspace);
            // SAFETY: the operands are long enough and the borrows keep them apart. Each buffer knows of this stream, so
            // conflicting uses and its release come after the run.
            unsafe { self.run_raw(stream.as_raw(), filter, &operands) }
        })
    }
}

impl<T, V> PreActivationPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream. It can be captured in a CUDA graph. Among the `operands`, the
    /// gradient is that of the convolution's output, and the workspace is needed with or without a bias.
    ///
    /// # Errors
    ///
    /// As [`Self::run`] and [`ConvPlan::run_raw`].
    ///
    /// # Safety
    ///
    /// As [`ActivationPlan::run_raw`], also for the `filter`, except that the result overlaps nothing.
    pub unsafe fn run_raw(&self, stream: RawStream, filter: u64, operands: &ActivationOperands) -> Result<()> {
        let &ActivationOperands { activation, slope, saved, result, sums, .. } = operands;
        let planned = self.activation;
        require!(activation == planned, "the activation is {activation:?}, but the plan is for {planned:?}");
        let in_place = ActivationOperands { sums: BiasOperands { gradient: result, ..sums }, ..*operands };
        self.pass.regions(&in_place)?;

        let mut data = ConvOperands { workspace: sums.workspace, ..ConvOperands::new(sums.gradient, filter, result) };
        if self.partial_sums.is_some() {
            let partials = if sums.bias == 0 { 0 } else { sums.workspace };
            (data.residual, data.beta) = (saved, 1.0);
            data.statistics = Statistics { partials, derivative: activation, slope };
        }
        // SAFETY: the caller's contract, and the first launch writes what the second reads.
        unsafe {
            self.data_gradient.run_raw(stream, &data)?;
            match &self.partial_sums {
                None => self.pass.run_raw(stream, &in_place),
                Some(_) if sums.bias == 0 => Ok(()),
                Some(plan) => plan.run_raw(stream, &BiasOperands { gradient: sums.workspace, workspace: 0, ..sums }),
            }
        }
    }

    /// The elements that a buffer for the output's gradient must have.
    pub fn gradient_len(&self) -> usize {
        self.data_gradient.input_len()
    }

    /// The elements that a buffer for the filter must have.
    pub fn filter_len(&self) -> usize {
        self.data_gradient.filter_len()
    }

    /// The elements that the buffers for the result and for the derivative's tensor must have.
    pub fn result_len(&self) -> usize {
        self.data_gradient.output_len()
    }

    /// The elements of the bias's gradient, one for each input channel.
    pub fn bias_len(&self) -> usize {
        self.pass.bias_len()
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.data_gradient.workspace_bytes().max(self.pass.workspace_bytes())
    }

    /// The algorithm of its data gradient.
    pub fn algorithm(&self) -> Algorithm {
        self.data_gradient.candidate().algorithm()
    }

    /// The time that the planner expects on a real GPU of this kind.
    pub fn estimated_time(&self) -> Duration {
        let Choice { planner, estimate_us, .. } = &self.data_gradient.candidate().0;
        let pass_us = if self.partial_sums.is_some() { 0.0 } else { pass_us(&planner.problem, &planner.device) };
        Duration::try_from_secs_f64((estimate_us + pass_us) / 1e6).unwrap_or(Duration::MAX)
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.data_gradient.device()
    }

    /// As [`ConvPlan::warning`].
    pub fn warning(&self) -> Option<String> {
        if self.partial_sums.is_some() { None } else { self.data_gradient.warning() }
    }
}

impl<T, V> fmt::Display for PreActivationPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = if self.partial_sums.is_some() {
            "with the derivative"
        } else {
            "then the derivative in a pass of its own"
        };
        f.pad(&format!("{}, {how}", self.data_gradient))
    }
}

//! The backward pass of a fused activation, which the first launch of the bias gradient carries.

use std::marker::PhantomData;

use warpweft_kernels::gemm::epilogue::activation::{Function, follows_from_output};
use warpweft_kernels::ops::conv::channel_sum::Backward;

use super::{BiasOperands, BiasPlan, checked_dtypes, kernel};
use crate::conv::problem::operands::check_slope;
use crate::conv::problem::{Problem, Tensor};
use crate::plan::{impl_typed, with_workspace};
use crate::prelude::*;
use crate::problem::expectation::{Expectation, Regions, checked_regions};
use crate::{Activation, Conv, Element, Pass, Untyped, View, ViewMut};

/// The planned backward pass of a fused activation. In one pass over memory it takes the gradient of the activation's output
/// to that of its input, both of `T`, and sums each channel of that into the bias's gradient, of `V`.
///
/// All tensors but the bias's gradient have the output's strides and alignment. It holds no device memory, may run on
/// several streams at once, and gives the same bits every time.
#[derive(Clone, Debug)]
pub struct ActivationPlan<T, V = T> {
    sums: BiasPlan<Untyped>,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

impl_typed!(ActivationPlan { sums }, ["is for", "writes"]);

/// An activation, with the tensor of the forward pass from which its derivative follows.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Derivative<'a, T> {
    activation: Activation,
    slope: Option<f64>,
    saved: View<'a, T>,
    is_output_saved: bool,
}

impl<'a, T> Derivative<'a, T> {
    /// At the activation's input, which [`ConvPlan::run_saving`](crate::ConvPlan::run_saving) stores.
    pub fn at_input(activation: Activation, input: impl Into<View<'a, T>>) -> Self {
        Self { activation, slope: None, saved: input.into(), is_output_saved: false }
    }

    /// At its output, so that the forward pass need store nothing more. A run refuses SiLU, both forms of GELU, hardswish
    /// and a negative slope, as their outputs do not tell the derivative.
    pub fn at_output(activation: Activation, output: impl Into<View<'a, T>>) -> Self {
        Self { is_output_saved: true, ..Self::at_input(activation, output) }
    }

    /// As [`ConvEpilogue::slope`](crate::ConvEpilogue::slope).
    pub fn slope(self, slope: f64) -> Self {
        Self { slope: Some(slope), ..self }
    }
}

/// The device addresses and factors of one run, for [`ActivationPlan::run_raw`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ActivationOperands {
    /// The function.
    pub activation: Activation,
    /// The slope just below zero of leaky ReLU or ELU, unless it is the default.
    pub slope: Option<f64>,
    /// The first element of the activation's input or output.
    pub saved: u64,
    /// Whether that is the output, as in [`Derivative::at_output`].
    pub is_output_saved: bool,
    /// The first element of the gradient of the activation's input. It may be that of its output.
    pub result: u64,
    /// The output's gradient, the workspace, and the bias's gradient with its factors. A bias of 0 stands for none, and
    /// the run then needs no workspace.
    pub sums: BiasOperands,
}

impl ActivationOperands {
    /// From an activation's `input` and its output's `gradient` to the `result`, without a bias. Set the other fields as
    /// needed.
    pub fn new(activation: Activation, input: u64, gradient: u64, result: u64) -> Self {
        Self {
            activation,
            slope: None,
            saved: input,
            is_output_saved: false,
            result,
            sums: BiasOperands::new(gradient, 0),
        }
    }
}

impl ActivationPlan<Untyped> {
    pub(in crate::conv) fn new(conv: &Conv, dtypes: [DType; 2], device: &Device) -> Result<Self> {
        // The result has the strides of a forward pass's, and so their rule.
        let result = *Problem::new(conv, Pass::Forward, [dtypes[0]; 2])?.operands()[2];
        Self::of_tensor(&result, "output's gradient", dtypes, conv.constraints.workspace_limit as u64, device)
    }

    /// As [`BiasPlan::of_tensor`], for one that does not overlap itself.
    pub(super) fn of_tensor(
        gradient: &Tensor,
        name: &'static str,
        dtypes: [DType; 2],
        limit: u64,
        device: &Device,
    ) -> Result<Self> {
        let sums = BiasPlan::of_tensor(gradient, name, checked_dtypes(dtypes)?, limit, device)?;
        device.backend().load(&[kernel(true)])?;
        Ok(Self { sums, dtypes, types: PhantomData })
    }
}

impl<T: Element, V: Element> ActivationPlan<T, V> {
    /// Enqueues `result = gradient · derivative` and, if there is a `bias`, the sum of each channel of that. The old
    /// contents of neither are read.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run`](crate::ConvPlan::run), or if the derivative does not follow from what was saved.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        derivative: Derivative<'a, T>,
        gradient: impl Into<View<'a, T>>,
        result: impl Into<ViewMut<'a, T>>,
        bias: Option<ViewMut<'a, V>>,
    ) -> Result<()> {
        let mut operands = self.lend(stream, derivative, result.into(), bias)?;
        operands.sums.gradient = self.expected()[3].read(gradient.into(), stream)?;
        with_workspace(stream, if operands.sums.bias == 0 { 0 } else { self.workspace_bytes() }, |workspace| {
            operands.sums.workspace = workspace;
            // SAFETY: the operands are long enough and the borrows keep them apart. Each buffer knows of this stream, so
            // conflicting uses and its release come after the run.
            unsafe { self.run_raw(stream.as_raw(), &operands) }
        })
    }
}

impl<T, V> ActivationPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream. It can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// As [`ConvPlan::run_raw`](crate::ConvPlan::run_raw), or if the derivative does not follow from what was saved.
    ///
    /// # Safety
    ///
    /// The stream is live and belongs to the plan's device. The operands and the workspace lie in that device's memory, have
    /// the sizes that the plan states, and stay valid until the run has ended. Meanwhile nothing else writes any of them, or
    /// reads those that the run writes. Those overlap no other, except that the result may be exactly the gradient.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &ActivationOperands) -> Result<()> {
        let &ActivationOperands { activation, slope, saved, is_output_saved, result, ref sums } = operands;
        let regions = self.regions(operands)?;
        let backward = Backward {
            function: Function::new(activation, slope, self.dtypes[0]),
            saved_offset: saved.wrapping_sub(sums.gradient),
            result_offset: result.wrapping_sub(sums.gradient),
            has_outputs: is_output_saved.into(),
        };
        // SAFETY: the caller's contract, and the alignments were just checked.
        unsafe { self.sums.enqueue(&Queue::new(self.device().backend(), stream, &regions)?, sums, Some(backward)) }
    }

    /// The elements that each buffer but the bias's gradient must have.
    pub fn gradient_len(&self) -> usize {
        self.sums.gradient_len()
    }

    /// The elements of the bias's gradient, one for each output channel.
    pub fn bias_len(&self) -> usize {
        self.sums.bias_len()
    }

    /// The scratch memory that a run with a bias needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.sums.workspace_bytes()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.sums.device()
    }

    /// The operands but for the gradient and the workspace, which the `stream` may then use.
    pub(super) fn lend<A, B>(
        &self,
        stream: &Stream,
        Derivative { activation, slope, saved, is_output_saved }: Derivative<'_, A>,
        result: ViewMut<'_, A>,
        bias: Option<ViewMut<'_, B>>,
    ) -> Result<ActivationOperands> {
        stream.device().require_same(self.device(), "plan")?;
        let [for_result, for_bias, for_saved, _] = self.expected();
        let (saved, result) = (for_saved.read(saved, stream)?, for_result.write(result, stream)?);
        let sums = BiasOperands::new(0, bias.map_or(Ok(0), |view| for_bias.write(view, stream))?);
        Ok(ActivationOperands { activation, slope, saved, is_output_saved, result, sums })
    }

    /// The memory that a run touches, if the `operands` are as planned.
    pub(super) fn regions(&self, operands: &ActivationOperands) -> Result<Regions> {
        let &ActivationOperands { activation, slope, saved, is_output_saved, result, ref sums } = operands;
        check_slope(activation, slope)?;
        require!(
            !is_output_saved || follows_from_output(activation, slope),
            "the derivative of {activation:?}{} does not follow from its output: save its input in the forward pass",
            if slope.is_some() { " with a negative slope" } else { "" }
        );
        let ([for_result, for_bias, for_saved, for_gradient], has_bias) = (self.expected(), sums.bias != 0);
        checked_regions(
            [for_result, for_bias.only_if(has_bias), for_saved, for_gradient],
            [result, sums.bias, saved, sums.gradient],
            Some("output's gradient"),
            (sums.workspace, if has_bias { self.workspace_bytes() } else { 0 }),
        )
    }

    /// What the result, the bias's gradient, the saved tensor and the output's gradient must be.
    fn expected(&self) -> [Expectation; 4] {
        let [gradient, bias] = self.sums.expected;
        let result = Expectation { name: "pre-activation's gradient", writable: true, ..gradient };
        [result, bias, Expectation { name: "saved tensor", ..gradient }, gradient]
    }
}

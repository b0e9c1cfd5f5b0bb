//! What a run fuses into its output, for safe calls and for raw ones.

use warpweft_kernels::gemm::epilogue::activation::Function;
use warpweft_kernels::gemm::epilogue::fusion as kernel;

use crate::prelude::*;
use crate::{Activation, View};

/// Turns a run into `output = activation(α · convolution + β · residual + bias)`, at no extra pass over memory.
///
/// ```
/// # use warpweft::{Activation, Conv, Device, ConvEpilogue};
/// # let device = Device::best()?;
/// # let stream = device.stream()?;
/// let plan = Conv::new([1, 1, 3], [1, 1, 2]).forward::<f32>(&device)?;
/// let (x, w, bias) = (stream.upload(&[1.0, 2.0, 3.0])?, stream.upload(&[1.0, 1.0])?, stream.upload(&[-4.0])?);
/// let mut y = stream.zeros(plan.output_len())?;
/// plan.run_fused(&stream, &x, &w, &mut y, ConvEpilogue::new().bias(&bias).activation(Activation::Relu))?;
/// assert_eq!(stream.download(&y)?, [0.0, 1.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConvEpilogue<'a, T> {
    pub(in crate::conv) alpha: f64,
    pub(in crate::conv) beta: f64,
    /// None stands for the output itself.
    pub(in crate::conv) residual: Option<View<'a, T>>,
    pub(in crate::conv) bias: Option<View<'a, T>>,
    pub(in crate::conv) activation: Activation,
}

impl<T> Default for ConvEpilogue<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T> ConvEpilogue<'a, T> {
    /// The plain convolution.
    pub fn new() -> Self {
        Self { alpha: 1.0, beta: 0.0, residual: None, bias: None, activation: Activation::Identity }
    }

    /// Scales the convolution.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta` times a tensor with the output's strides. If `beta` is 0 it is not read.
    pub fn residual(self, beta: f64, residual: impl Into<View<'a, T>>) -> Self {
        Self { beta, residual: Some(residual.into()), ..self }
    }

    /// Makes the output its own residual: adds `beta` times what it held. If `beta` is 0 it is not read.
    pub fn accumulate(self, beta: f64) -> Self {
        Self { beta, residual: None, ..self }
    }

    /// Adds one element for each output channel. The view may start anywhere, whatever alignment the plan has.
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Sets the function that is applied last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// The device addresses and factors of one run, for [`ConvPlan::run_raw`](crate::ConvPlan::run_raw).
///
/// On an emulated device, addresses are the host's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvOperands {
    /// The input's first element.
    pub input: u64,
    /// The filter's first element.
    pub filter: u64,
    /// The output's first element.
    pub output: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](crate::ConvPlan::workspace_bytes), aligned to 16. It may hold
    /// garbage.
    pub workspace: u64,
    /// A tensor with the output's strides, which may be the output itself. It is read only if `beta` is not 0.
    pub residual: u64,
    /// One element for each output channel, or 0 for none. It needs only the alignment of its elements.
    pub bias: u64,
    /// The factor of the convolution.
    pub alpha: f64,
    /// The factor of the residual.
    pub beta: f64,
    /// The function that is applied last.
    pub activation: Activation,
}

impl ConvOperands {
    /// A plain convolution without workspace. Set the other fields as needed.
    pub fn new(input: u64, filter: u64, output: u64) -> Self {
        let activation = Activation::Identity;
        Self { input, filter, output, workspace: 0, residual: 0, bias: 0, alpha: 1.0, beta: 0.0, activation }
    }

    /// The addresses of the ordinary pass's A and B, given whether the problem swaps the operands.
    pub(in crate::conv) fn sources(&self, is_swapped: bool) -> [u64; 2] {
        if is_swapped { [self.filter, self.input] } else { [self.input, self.filter] }
    }

    pub(in crate::conv) fn reads_residual(&self) -> bool {
        self.beta != 0.0
    }

    /// Whether the output is the convolution itself.
    pub(in crate::conv) fn is_plain(&self) -> bool {
        self.alpha == 1.0 && !self.reads_residual() && self.bias == 0 && self.activation == Activation::Identity
    }

    /// The epilogue as kernels take it.
    pub(in crate::conv) fn epilogue(&self, dtype: DType) -> kernel::Epilogue {
        kernel::Epilogue {
            output: Global::new(self.output),
            residual: Global::new(if self.reads_residual() { self.residual } else { 0 }),
            bias: Global::new(self.bias),
            alpha: Scalar::new(self.alpha, dtype),
            beta: Scalar::new(self.beta, dtype),
            activation: Function::new(self.activation, None, dtype),
            padding: 0,
        }
    }
}

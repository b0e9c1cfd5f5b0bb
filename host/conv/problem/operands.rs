//! What a run fuses into its output, for safe calls and for raw ones.

use warpweft_kernels::gemm::epilogue::activation::{Function, default_slope};
use warpweft_kernels::gemm::epilogue::affine::{self, Affine, Images};
use warpweft_kernels::gemm::epilogue::destination::Destination;
use warpweft_kernels::gemm::epilogue::quantized::{Quantization, Quantized};
use warpweft_kernels::gemm::epilogue::store::quantized::Shortcuts;
use warpweft_kernels::gemm::epilogue::{fusion as kernel, statistics};

use crate::prelude::*;
use crate::{Activation, Element, View};

/// Turns a run into `output = activation(α · scale · convolution + β · residual + bias)`, at no extra pass over memory.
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
    pub(in crate::conv) is_residual_last: bool,
    pub(in crate::conv) scale: Option<Term<'a, T>>,
    pub(in crate::conv) bias: Option<Term<'a, T>>,
    pub(in crate::conv) is_bias_per_image: bool,
    pub(in crate::conv) activation: Activation,
    pub(in crate::conv) slope: Option<f64>,
    pub(in crate::conv) parameters: Option<View<'a, f32>>,
    pub(in crate::conv) output_scale: f64,
    /// Their bytes, and their type.
    pub(in crate::conv) filter_zero_points: Option<(View<'a, u8>, DType)>,
}

/// A scale or a bias.
#[derive(Clone, Copy, Debug)]
pub(in crate::conv) enum Term<'a, T> {
    LikeOutput(View<'a, T>),
    F32(View<'a, f32>),
    I32(View<'a, i32>),
}

impl<T> Default for ConvEpilogue<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T> ConvEpilogue<'a, T> {
    /// The plain convolution.
    pub fn new() -> Self {
        Self {
            alpha: 1.0,
            beta: 0.0,
            residual: None,
            is_residual_last: false,
            scale: None,
            bias: None,
            is_bias_per_image: false,
            activation: Activation::Identity,
            slope: None,
            parameters: None,
            output_scale: 1.0,
            filter_zero_points: None,
        }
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

    /// Adds the residual after the activation: `activation(α · scale · convolution + bias) + β · residual`.
    pub fn residual_last(self) -> Self {
        Self { is_residual_last: true, ..self }
    }

    /// Multiplies the convolution by one element for each output channel. The view may start anywhere.
    pub fn scale(self, scale: impl Into<View<'a, T>>) -> Self {
        Self { scale: Some(Term::LikeOutput(scale.into())), ..self }
    }

    /// As [`Self::scale`], in f32 although the output may have fewer bits.
    pub fn scale_f32(self, scale: impl Into<View<'a, f32>>) -> Self {
        Self { scale: Some(Term::F32(scale.into())), ..self }
    }

    /// Adds one element for each output channel. The view may start anywhere, whatever alignment the plan has.
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(Term::LikeOutput(bias.into())), ..self }
    }

    /// As [`Self::bias`], in f32 although the output may have fewer bits.
    pub fn bias_f32(self, bias: impl Into<View<'a, f32>>) -> Self {
        Self { bias: Some(Term::F32(bias.into())), ..self }
    }

    /// Adds one integer for each output channel to the sums of 8-bit integers, before α and the scale, as ONNX's
    /// `QLinearConv` does. That addition wraps.
    pub fn bias_i32(self, bias: impl Into<View<'a, i32>>) -> Self {
        Self { bias: Some(Term::I32(bias.into())), ..self }
    }

    /// Makes the bias a packed matrix of images × output channels.
    pub fn bias_per_image(self) -> Self {
        Self { is_bias_per_image: true, ..self }
    }

    /// Sets the function that is applied to the sum.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the slope just below zero of [`Activation::LeakyRelu`] or [`Activation::Elu`]. A run refuses it for any other.
    pub fn slope(self, slope: f64) -> Self {
        Self { slope: Some(slope), ..self }
    }

    /// Sets the parameters of [a user's function](crate::Conv::forward_with): a packed matrix of output channels × parameters.
    pub fn parameters(self, parameters: impl Into<View<'a, f32>>) -> Self {
        Self { parameters: Some(parameters.into()), ..self }
    }

    /// Sets what one unit of the output stands for, if the operands have 8 bits. Results are multiplied by the nearest f32 to
    /// its reciprocal, after the activation and before they are rounded. The default is 1.
    pub fn output_scale(self, output_scale: f64) -> Self {
        Self { output_scale, ..self }
    }

    /// Gives a filter's zero point for each output channel, in the filter's type, if the description
    /// [has those](crate::Conv::filter_zero_points).
    pub fn filter_zero_points<W: Element>(self, zero_points: impl Into<View<'a, W>>) -> Self {
        Self { filter_zero_points: Some((zero_points.into().as_bytes(), W::DTYPE)), ..self }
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
    /// The function that is applied to the sum.
    pub activation: Activation,
    /// The slope just below zero of leaky ReLU or ELU, unless it is the default.
    pub slope: Option<f64>,
    /// A factor of the convolution for each output channel, or 0 for none. It needs only the alignment of its elements.
    pub scale: u64,
    /// The scale's type, unless it is the output's: f32, if that has 16 bits or fewer.
    pub scale_dtype: Option<DType>,
    /// The bias's type, likewise, or i32 for operands of 8-bit integers.
    pub bias_dtype: Option<DType>,
    /// Whether the bias is a packed matrix of images × output channels.
    pub is_bias_per_image: bool,
    /// Whether the residual is added after the activation.
    pub is_residual_last: bool,
    /// A second output with the output's type, strides and alignment, for the activation's input, or 0 for none.
    pub pre_activation: u64,
    /// The f32 parameters of a user's function, as for [`ConvEpilogue::parameters`], or 0 for none.
    pub parameters: u64,
    /// What one unit of the output stands for, as for [`ConvEpilogue::output_scale`].
    pub output_scale: f64,
    /// An f32 that is raised to the results' largest magnitude, as for
    /// [`ConvPlan::run_quantized`](crate::ConvPlan::run_quantized), or 0 for none.
    pub amax: u64,
    /// The filter's zero point for each output channel, as for [`ConvEpilogue::filter_zero_points`], or 0 for none.
    pub filter_zero_points: u64,
    /// What kernels need to know of 8-bit operands. A plan fills it in.
    pub(crate) quantization: Option<Quantization>,
    /// How kernels find each element's image, if the bias needs that. A plan fills it in.
    pub(crate) images: Option<ImageAxis>,
    /// For a problem that [carries](super::epilogue::Carried) something. The plan around it fills it in.
    pub(crate) statistics: Statistics,
}

/// What a run asks of a kernel that has statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Statistics {
    /// The start of the workspace, or 0 if no partials are wanted. They are sums if there is a derivative, and else moments.
    pub partials: u64,
    /// The activation whose derivative at the residual multiplies the result, in place of adding that.
    pub derivative: Activation,
    pub slope: Option<f64>,
}

impl Statistics {
    /// The kernel's form of it, for a grid of so many `blocks`, of which those a `period` apart have the same columns.
    pub(in crate::conv) fn for_kernel(&self, blocks: u32, period: Divisor) -> statistics::Statistics {
        statistics::Statistics {
            partials: Global::new(self.partials),
            derivative: Function::new(self.derivative, self.slope, DType::F32),
            period,
            parts: period.div_rem(blocks).0,
            has_moments: (self.derivative == Activation::Identity).into(),
            padding: 0,
        }
    }
}

/// The images of a result: that of the element at an offset is `offset % period / stride`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ImageAxis {
    pub period: u64,
    pub stride: u64,
    pub count: u64,
    /// The elements from one image's bias to the next.
    pub channels: u64,
}

/// Refuses a slope that is not finite, or that the activation has no use for.
pub(crate) fn check_slope(activation: Activation, slope: Option<f64>) -> Result<()> {
    let Some(slope) = slope else { return Ok(()) };
    require!(
        default_slope(activation).is_some(),
        "the slope is {slope}, but the activation is {activation:?}, and only LeakyRelu and Elu have one"
    );
    require!(slope.is_finite(), "the slope is {slope}, but must be finite");
    Ok(())
}

// Recipes get operands that a plan has normalised: the type of a scale or a bias is set only if it is not that of the
// input and the filter, which for 8-bit ones is always, and the residual is last only if that makes a difference.
impl ConvOperands {
    /// A plain convolution without workspace. Set the other fields as needed.
    pub fn new(input: u64, filter: u64, output: u64) -> Self {
        Self {
            input,
            filter,
            output,
            workspace: 0,
            residual: 0,
            bias: 0,
            alpha: 1.0,
            beta: 0.0,
            activation: Activation::Identity,
            slope: None,
            scale: 0,
            scale_dtype: None,
            bias_dtype: None,
            is_bias_per_image: false,
            is_residual_last: false,
            pre_activation: 0,
            parameters: 0,
            output_scale: 1.0,
            amax: 0,
            filter_zero_points: 0,
            quantization: None,
            images: None,
            statistics: Statistics::default(),
        }
    }

    /// The addresses of the ordinary pass's A and B, given whether the problem swaps the operands.
    pub(in crate::conv) fn sources(&self, is_swapped: bool) -> [u64; 2] {
        if is_swapped { [self.filter, self.input] } else { [self.input, self.filter] }
    }

    pub(in crate::conv) fn reads_residual(&self) -> bool {
        self.beta != 0.0
    }

    /// Whether the output is the convolution itself, and the only one.
    pub(in crate::conv) fn is_plain(&self) -> bool {
        let has_tensors = self.reads_residual() || [self.bias, self.scale, self.pre_activation] != [0; 3];
        self.alpha == 1.0 && !has_tensors && self.activation == Activation::Identity
    }

    /// Those of a part of the result that starts so many `bytes` on, at this `image` and `channel`. The input and the
    /// filter hold `dtype`.
    pub(in crate::conv) fn of_part(&self, bytes: u64, [image, channel]: [u64; 2], dtype: DType) -> Self {
        let moved = |address: u64, bytes: u64| if address == 0 { 0 } else { address.wrapping_add(bytes) };
        let size = |own: Option<DType>| own.unwrap_or(dtype).size() as u64;
        let first_bias = channel + self.images.map_or(0, |images| image * images.channels);
        Self {
            output: self.output + bytes,
            residual: moved(self.residual, bytes),
            pre_activation: moved(self.pre_activation, bytes),
            scale: moved(self.scale, channel * size(self.scale_dtype)),
            bias: moved(self.bias, first_bias * size(self.bias_dtype)),
            filter_zero_points: moved(self.filter_zero_points, channel),
            images: self.images.map(|images| ImageAxis { count: images.count - image, ..images }),
            ..*self
        }
    }

    /// Runs with one output each that together do the same, in this order.
    pub(in crate::conv) fn one_output_at_a_time(&self) -> impl Iterator<Item = Self> {
        let last = Self { pre_activation: 0, ..*self };
        let (output, beta) = (self.pre_activation, if self.is_residual_last { 0.0 } else { self.beta });
        let first = Self { output, beta, activation: Activation::Identity, is_residual_last: false, ..last };
        (output != 0).then_some(first).into_iter().chain([last])
    }

    /// A kernel's argument, with what 8-bit operands add to it.
    pub(in crate::conv) fn quantized<P>(&self, params: P) -> Quantized<P> {
        let mut quantization = self.quantization.expect("the plan has normalised the operands");
        quantization.zero_points.channels = Global::new(self.filter_zero_points);
        Quantized::new(params, quantization)
    }

    /// The same, for a kernel that stores the tensor cores' sums to a `destination`.
    pub(in crate::conv) fn quantized_to<P>(&self, params: P, destination: &Destination) -> Quantized<P> {
        let quantization =
            self.quantization.map(|it| Quantization { shortcuts: Shortcuts::new(destination, &it), ..it });
        Self { quantization, ..*self }.quantized(params)
    }

    /// The epilogue as kernels take it, for an output of `dtype`.
    pub(in crate::conv) fn epilogue(&self, dtype: DType) -> kernel::Epilogue {
        let activation = Function::new(self.activation, self.slope, dtype);
        let activation =
            if self.parameters == 0 { activation } else { activation.with_parameters(Global::new(self.parameters)) };
        let common = kernel::Epilogue {
            output: Global::new(self.output),
            residual: Global::new(if self.reads_residual() { self.residual } else { 0 }),
            bias: Global::new(self.bias),
            alpha: Scalar::new(self.alpha, dtype),
            beta: Scalar::new(self.beta, dtype),
            activation,
            pre_activation: Global::new(self.pre_activation),
            is_residual_last: self.is_residual_last.into(),
            is_short: (activation.is_short() && self.pre_activation == 0 && !self.is_residual_last).into(),
            dtype: dtype as u64,
            affine: Affine::zeroed(),
        };
        let has_common_bias = self.bias == 0 || (self.bias_dtype.is_none() && self.images.is_none());
        if self.scale == 0 && has_common_bias && self.quantization.is_none() {
            return common;
        }
        let term =
            |address, own: Option<DType>| affine::Term { data: Global::new(address), is_wide: own.is_some().into() };
        let affine = Affine {
            is_active: 1,
            has_images: self.images.is_some().into(),
            alpha: common.alpha,
            scale: term(self.scale, self.scale_dtype),
            bias: term(self.bias, self.bias_dtype),
            images: self.images.map_or(Images::zeroed(), |ImageAxis { period, stride, count, channels }| Images {
                period: WideDivisor::new(period),
                stride: WideDivisor::new(stride),
                last: count - 1,
                channels,
            }),
        };
        kernel::Epilogue { alpha: Scalar::new(1.0, dtype), bias: Global::new(0), affine, ..common }
    }
}

//! Batch and group normalisation.
//!
//! An operation has at most three operands and one result, all of one type. So several tensors lie end to end in one, and
//! each saved statistic takes as many of its elements as hold the type of sums.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Shape, Tensor, bail};
use warpweft::{Activation, Layout, Norm, NormOperands, NormPass, NormPlan, RawStream, Untyped};

use crate::operation::{Call, Operation, alignment, apply};
use crate::plans::Plans;

static PLANS: Plans<(Norm, NormPass), NormPlan<Untyped>> = Plans::new(1024);

/// The options of a normalisation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct NormConfig {
    epsilon: f64,
    activation: Activation,
    slope: Option<f64>,
    is_residual_last: bool,
}

impl Default for NormConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl NormConfig {
    /// An epsilon of 1e-5, and no activation.
    pub fn new() -> Self {
        Self { epsilon: 1e-5, activation: Activation::Identity, slope: None, is_residual_last: false }
    }

    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the function of the normalised values.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the slope of leaky ReLU or ELU.
    pub fn slope(self, slope: f64) -> Self {
        Self { slope: Some(slope), ..self }
    }

    /// Adds any residual after the activation, and not before it.
    pub fn residual_last(self) -> Self {
        Self { is_residual_last: true, ..self }
    }
}

/// Normalises each image of batch × channels × any spatial axes in so many `groups` of channels, scales and shifts each
/// channel, adds any `residual`, and applies the activation. A channels-last input gives a channels-last result.
///
/// # Errors
///
/// If the shapes, the types or the devices do not agree.
pub fn group_norm(
    input: &Tensor,
    groups: usize,
    weight: &Tensor,
    bias: &Tensor,
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<Tensor> {
    Ok(normalize(Kind::Group(groups), input, &[weight, bias], residual, config)?.0)
}

/// As [`group_norm`], by the batch's own statistics of each channel. It also returns those, without gradients: the mean,
/// and the unbiased variance that running statistics are updated with.
///
/// # Errors
///
/// As [`group_norm`], or if a channel has under two values.
pub fn batch_norm_training(
    input: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<(Tensor, Tensor, Tensor)> {
    let (output, all) = normalize(Kind::Training, input, &[weight, bias], residual, config)?;
    if input.elem_count() == 0 {
        bail!("the input is {:?}, which has no values and so no statistics", input.shape());
    }
    // These are copies, so that a caller who keeps them does not keep the output's memory.
    let channels = weight.elem_count();
    let last = |count: usize| all.narrow(0, all.elem_count() - count * channels, channels)?.force_contiguous();
    Ok((output, last(2)?, last(1)?))
}

/// As [`group_norm`], by the `running` mean and variance of each channel, which get no gradients.
///
/// # Errors
///
/// As [`group_norm`].
pub fn batch_norm_inference(
    input: &Tensor,
    running: [&Tensor; 2],
    weight: &Tensor,
    bias: &Tensor,
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<Tensor> {
    let [mean, variance] = &running.map(Tensor::detach);
    Ok(normalize(Kind::Inference, input, &[weight, bias, mean, variance], residual, config)?.0)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Training,
    Inference,
    Group(usize),
}

/// The output, and the forward pass's whole result without its history.
fn normalize(
    kind: Kind,
    input: &Tensor,
    parameters: &[&Tensor],
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<(Tensor, Tensor)> {
    let (shape, channels) = (input.dims(), input.dim(1)?);
    let expected = parameters.iter().map(|&it| (it, &shape[1..2])).chain(residual.map(|it| (it, shape)));
    if let Some((tensor, expected)) = expected.into_iter().find(|(tensor, expected)| tensor.dims() != *expected) {
        bail!("an operand is {:?}, but must be {expected:?} beside an input of {shape:?}", tensor.shape());
    }
    let (norm, means) = match kind {
        Kind::Training => (Norm::batch(shape), channels),
        Kind::Inference => (Norm::batch(shape).inference(), 0),
        Kind::Group(groups) => (Norm::group(shape, groups), shape[0] * groups.min(channels)),
    };
    let (mut inward, mut outward): (Vec<_>, Vec<_>) = (0..shape.len()).map(|axis| (axis, axis)).unzip();
    let is_last = !input.is_contiguous() && input.stride()[1] == 1;
    inward[1..].rotate_left(usize::from(is_last));
    outward[1..].rotate_right(usize::from(is_last));
    let norm =
        norm.activation(config.activation).layout(if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst });
    let norm = match residual {
        None => norm,
        Some(_) if config.is_residual_last => norm.residual_last(),
        Some(_) => norm.residual(),
    };

    let packed = |tensor: &Tensor| tensor.permute(&inward[..])?.contiguous();
    let (input, residual, parameters) =
        (packed(input)?, residual.map(packed).transpose()?, Tensor::cat(parameters, 0)?);
    let saved = means * 4usize.div_ceil(input.dtype().size_in_bytes());
    let (elements, kept) = (input.elem_count(), Arc::new(OnceLock::new()));
    let sizes = Sizes { elements, channels, saved };
    let len = sizes.saved_start() + 2 * saved + if kind == Kind::Training { 2 * channels } else { 0 };
    let forward = Pass { norm, kind, config: *config, sizes, shape: len.into(), kept: Some(kept.clone()) };
    let all = apply(forward, &[&input, &parameters].into_iter().chain(&residual).collect::<Vec<_>>())?;
    let output = all.narrow(0, 0, elements)?.reshape(input.shape())?.permute(outward)?;
    Ok((output, kept.get_or_init(|| all.detach()).clone()))
}

/// In elements of the tensors' type.
#[derive(Clone, Copy)]
struct Sizes {
    elements: usize,
    channels: usize,
    /// Each of the two saved statistics.
    saved: usize,
}

impl Sizes {
    /// Where those start in the forward pass's result, aligned for their own type.
    fn saved_start(self) -> usize {
        if self.saved == 0 { self.elements } else { self.elements.next_multiple_of(2) }
    }
}

/// | Pass | Operands | Result |
/// |---|---|---|
/// | Forward | The input; the parameters; any residual | The output, the saved statistics, and in training the batch's |
/// | Backward | The input, and any output or residual; the saved statistics and the parameters; the output's gradient | The gradients of the input, any residual, the weight and the bias |
///
/// The parameters are the weight, the bias, and in inference the running statistics.
struct Pass {
    norm: Norm,
    kind: Kind,
    config: NormConfig,
    sizes: Sizes,
    shape: Shape,
    /// Only a forward pass has this: its own result, for the backward one.
    kept: Option<Arc<OnceLock<Tensor>>>,
}

impl Pass {
    fn operands(&self, call: &Call<'_>) -> NormOperands {
        let Sizes { elements, channels, saved } = self.sizes;
        let after = |address: u64, count: usize| address + (count * call.dtype.size()) as u64;
        let pair = |first: u64, count: usize| [first, after(first, count)];
        let (mut to, [input, mut parameters]) = (NormOperands::default(), [0, 1].map(|i| call.operands[i].0));
        let (third, statistics) = (call.operands.get(2).map_or(0, |operand| operand.0), parameters);
        (to.input, to.epsilon, to.slope) = (input, self.config.epsilon, self.config.slope);
        let statistics = if self.kept.is_some() {
            let statistics = after(call.result, self.sizes.saved_start());
            (to.output, to.residual, to.momentum) = (call.result, third, 1.0);
            if self.kind == Kind::Training {
                [to.running_mean, to.running_variance] = pair(after(statistics, 2 * saved), channels);
            }
            statistics
        } else {
            let tensors = call.operands[0].1.shape().elem_count();
            (to.output_gradient, to.input_gradient, parameters) = (third, call.result, after(statistics, 2 * saved));
            [to.weight_gradient, to.bias_gradient] = pair(after(call.result, tensors), channels);
            if tensors > elements {
                to.residual_gradient = after(call.result, elements);
                let is_relu = self.config.activation == Activation::Relu;
                *if is_relu { &mut to.output } else { &mut to.residual } = after(input, elements);
            }
            statistics
        };
        [to.weight, to.bias] = pair(parameters, channels);
        match self.kind {
            Kind::Inference => [to.running_mean, to.running_variance] = pair(after(parameters, 2 * channels), channels),
            _ => [to.mean, to.inverse_deviation] = pair(statistics, saved),
        }
        to
    }
}

impl Operation for Pass {
    const NAME: &str = "warpweft-norm";
    type Plan = NormPlan<Untyped>;

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let (at, pass) =
            (self.operands(call), if self.kept.is_some() { NormPass::Forward } else { NormPass::Backward });
        let addresses =
            at.input | at.output | at.residual | at.output_gradient | at.input_gradient | at.residual_gradient;
        let make = |(norm, pass): &(Norm, _)| norm.plan_untyped(*pass, call.dtype, call.dtype, &call.device);
        let plan = PLANS.get((self.norm.clone().alignment(alignment(addresses)), pass), call, make)?;
        Ok((plan.clone(), plan.workspace_bytes()))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut operands = self.operands(call);
        operands.workspace = workspace;
        // SAFETY: the caller's contract, and all that is written lies in the result without overlap.
        unsafe { plan.run_raw(stream, &operands) }
    }

    fn gradients(&self, operands: &[&Tensor], of_result: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let Some(result) = self.kept.as_ref().and_then(|kept| kept.get()) else {
            return Err(candle_core::Error::BackwardNotSupported { op: Self::NAME });
        };
        let (Sizes { elements, channels, saved }, input, parameters) = (self.sizes, operands[0], operands[1]);
        let extra = match operands.get(2).filter(|_| !self.config.is_residual_last).zip(Some(self.config.activation)) {
            None | Some((_, Activation::Identity)) => None,
            Some((_, Activation::Relu)) => Some(result.narrow(0, 0, elements)?),
            Some((residual, _)) => Some(residual.flatten_all()?),
        };
        let tensors = Tensor::cat(&[input.flatten_all()?].into_iter().chain(extra).collect::<Vec<_>>(), 0)?;
        let small = Tensor::cat(&[&result.narrow(0, self.sizes.saved_start(), 2 * saved)?, parameters], 0)?;
        let (of_output, len) = (of_result.narrow(0, 0, elements)?.contiguous()?, tensors.elem_count());
        let backward = Self { norm: self.norm.clone(), shape: (len + 2 * channels).into(), kept: None, ..*self };
        let all = apply(backward, &[&tensors, &small, &of_output])?;

        let of_parameters =
            all.narrow(0, len, 2 * channels)?.pad_with_zeros(0, 0, parameters.elem_count() - 2 * channels)?;
        let of_residual = if len > elements { all.narrow(0, elements, elements)? } else { of_output };
        let of_input = all.narrow(0, 0, elements)?.reshape(input.shape())?;
        Ok([of_input, of_parameters, of_residual.reshape(input.shape())?].map(Some).into())
    }
}

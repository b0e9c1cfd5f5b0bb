//! Batch and group normalisation.

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use warpweft::{Activation, Layout, Norm, NormOperands, NormPass, NormPlan, RawStream, Untyped};

use crate::layout::{in_logical_order, layout_of, packed};
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment, apply_each, apply_saving, sum_type};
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
    Ok(normalize(Kind::Group(groups), input, [weight, bias], residual, config)?.0)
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
    with_batch_statistics(normalize(Kind::Training, input, [weight, bias], residual, config)?)
}

/// The output, the mean and the variance, among the results of a forward pass in training.
pub(crate) fn with_batch_statistics((output, statistics): (Tensor, Vec<Tensor>)) -> Result<(Tensor, Tensor, Tensor)> {
    if output.elem_count() == 0 {
        bail!("the input is {:?}, which has no values and so no statistics", output.shape());
    }
    Ok((output, statistics[2].clone(), statistics[3].clone()))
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
    Ok(normalize(Kind::Inference, input, [weight, bias, mean, variance], residual, config)?.0)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Training,
    Inference,
    Group(usize),
}

/// The output, and the forward pass's further results. The `parameters` are the weight, the bias and any running statistics.
fn normalize<const N: usize>(
    kind: Kind,
    input: &Tensor,
    parameters: [&Tensor; N],
    residual: Option<&Tensor>,
    config: &NormConfig,
) -> Result<(Tensor, Vec<Tensor>)> {
    let layout = input.dim(1).map(|_| layout_of(input))?;
    let (forward, others) =
        Normalization::forward(kind, (input.dims(), layout, input.dtype()), parameters, residual, config)?;
    let (output, statistics) =
        apply_saving(forward, [Some(&packed(input, layout)?)].into_iter().chain(others.iter()).collect::<Operands>())?;
    Ok((in_logical_order(&output, layout)?, statistics))
}

// The indices of the operands, all of which are contiguous in the order of memory.
const INPUT: usize = 0;
const RESIDUAL: usize = 1;
const WEIGHT: usize = 2;
const BIAS: usize = 3;
/// In inference, the running mean and variance. Otherwise the saved mean and inverse deviation, for the backward pass.
const STATISTICS: [usize; 2] = [4, 5];
const OUTPUT: usize = 6;
const OUTPUT_GRADIENT: usize = 7;
/// How many there are.
pub(crate) const OPERANDS: usize = OUTPUT_GRADIENT + 1;

/// | Pass | Results |
/// |---|---|
/// | Forward | The output; unless in inference, the two saved statistics; in training, the batch's mean and variance |
/// | Backward | The gradients of the input, the weight, the bias, and a residual that an activation follows |
#[derive(Clone)]
pub(crate) struct Normalization {
    norm: Norm,
    pass: NormPass,
    kind: Kind,
    config: NormConfig,
    /// The length of each saved statistic.
    means: usize,
}

impl Normalization {
    /// The forward pass over an input of at least two axes, and its operands after that input.
    pub fn forward<const N: usize>(
        kind: Kind,
        (shape, layout, dtype): (&[usize], Layout, DType),
        parameters: [&Tensor; N],
        residual: Option<&Tensor>,
        config: &NormConfig,
    ) -> Result<(Self, Operands)> {
        let channels = shape[1];
        let expected = parameters.iter().map(|&it| (it, &shape[1..2])).chain(residual.map(|it| (it, shape)));
        if let Some((tensor, expected)) = expected.into_iter().find(|(tensor, expected)| tensor.dims() != *expected) {
            bail!("an operand is {:?}, but must be {expected:?} beside an input of {shape:?}", tensor.shape());
        }
        if let Some(other) = parameters.iter().find(|parameter| parameter.dtype() != dtype) {
            return Err(Error::DTypeMismatchBinaryOp { lhs: dtype, rhs: other.dtype(), op: Self::NAME });
        }
        let (norm, means) = match kind {
            Kind::Training => (Norm::batch(shape), channels),
            Kind::Inference => (Norm::batch(shape).inference(), 0),
            Kind::Group(groups) => (Norm::group(shape, groups), shape[0] * groups.min(channels)),
        };
        let norm = norm.activation(config.activation).layout(layout);
        let norm = match residual {
            None => norm,
            Some(_) if config.is_residual_last => norm.residual_last(),
            Some(_) => norm.residual(),
        };

        let residual = residual.map(|it| packed(it, layout)).transpose()?;
        let parameters = parameters.into_iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        let operands = [residual.as_ref()].into_iter().chain(parameters.iter().map(Some)).collect();
        Ok((Self { norm, pass: NormPass::Forward, kind, config: *config, means }, operands))
    }

    fn activation_follows_residual(&self, operands: &Operands) -> bool {
        let NormConfig { activation, is_residual_last, .. } = self.config;
        operands.get(RESIDUAL).is_some() && !is_residual_last && activation != Activation::Identity
    }

    /// Its description, for tensors whose `addresses` have these bits between them.
    pub fn aligned(&self, addresses: u64) -> Norm {
        self.norm.clone().alignment(alignment(addresses))
    }

    pub fn addresses(&self, call: &Call<'_>) -> NormOperands {
        let (mut to, statistics) = (NormOperands::default(), STATISTICS.map(|index| call.operand(index)));
        [to.input, to.weight, to.bias] = [INPUT, WEIGHT, BIAS].map(|index| call.operand(index));
        (to.epsilon, to.slope) = (self.config.epsilon, self.config.slope);
        if self.pass == NormPass::Forward {
            let results = self.results(call.operands).len();
            [to.output, to.mean, to.inverse_deviation, to.running_mean, to.running_variance] =
                std::array::from_fn(|index| if index < results { call.result(index) } else { 0 });
            // The "running" statistics then become the batch's own, whatever they held.
            (to.residual, to.momentum) = (call.operand(RESIDUAL), 1.0);
        } else {
            [to.input_gradient, to.weight_gradient, to.bias_gradient, to.residual_gradient] =
                std::array::from_fn(|index| call.result(index));
            to.output_gradient = call.operand(OUTPUT_GRADIENT);
            match self.config.activation {
                _ if !self.activation_follows_residual(call.operands) => {}
                Activation::Relu => to.output = call.operand(OUTPUT),
                _ => to.residual = call.operand(RESIDUAL),
            }
        }
        match (self.kind, self.pass) {
            (Kind::Inference, _) => [to.running_mean, to.running_variance] = statistics,
            (_, NormPass::Backward) => [to.mean, to.inverse_deviation] = statistics,
            _ => {}
        }
        to
    }
}

impl Operation for Normalization {
    const NAME: &str = "warpweft-norm";
    const WIDE_OPERANDS: &[usize] = &STATISTICS;
    type Plan = NormPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        let saved = vec![(self.means.into(), sum_type(operands.dtype())); 2];
        match (self.pass, self.kind) {
            (NormPass::Forward, Kind::Inference) => operands.like([INPUT]),
            (NormPass::Forward, Kind::Group(_)) => [operands.like([INPUT]), saved].concat(),
            (NormPass::Forward, Kind::Training) => [operands.like([INPUT]), saved, operands.like([WEIGHT; 2])].concat(),
            _ if self.activation_follows_residual(operands) => operands.like([INPUT, WEIGHT, BIAS, RESIDUAL]),
            _ => operands.like([INPUT, WEIGHT, BIAS]),
        }
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let at = self.addresses(call);
        let addresses =
            at.input | at.output | at.residual | at.output_gradient | at.input_gradient | at.residual_gradient;
        let make = |(norm, pass): &(Norm, _)| norm.plan_untyped(*pass, call.dtype, call.dtype, &call.device);
        let plan = PLANS.get((self.aligned(addresses), self.pass), call, make)?;
        Ok((plan.clone(), plan.workspace_bytes()))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut operands = self.addresses(call);
        operands.workspace = workspace;
        // SAFETY: the caller's contract. The shapes of all operands were checked against the input's.
        unsafe { plan.run_raw(stream, &operands) }
    }

    fn gradients(&self, &Backward { operands, result, gradient, saved }: &Backward<'_>) -> Result<Gradients> {
        if self.pass == NormPass::Backward {
            return Err(Error::BackwardNotSupported { op: "a gradient of warpweft-norm" });
        }
        let statistics = [0, 1].map(|index| saved.get(index).or(operands.get(STATISTICS[index])));
        let (forward, gradient) = (operands.iter().take(BIAS + 1), gradient.contiguous()?);
        let operands: Operands = forward.chain(statistics).chain([Some(result), Some(&gradient)]).collect();
        let results = apply_each(Self { pass: NormPass::Backward, ..self.clone() }, operands)?;
        let of_residual = results.get(3).unwrap_or(&gradient);
        Ok([&results[0], of_residual, &results[1], &results[2]].map(|gradient| Some(gradient.clone())).into())
    }
}

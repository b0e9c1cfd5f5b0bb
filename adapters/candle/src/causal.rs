//! Causal convolution.

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use warpweft::{
    Activation, CausalConv, CausalOperand, CausalOperands, CausalPass, CausalPlan, Layout, RawStream, Untyped,
};

use crate::layout::{in_logical_order, shape_in_memory};
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment, apply, apply_each};
use crate::plans::Plans;

static PLANS: Plans<(CausalConv, CausalPass), CausalPlan<Untyped>> = Plans::new(1024);

/// The options of [`causal_conv1d`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct CausalConfig {
    dilation: usize,
    activation: Activation,
}

impl Default for CausalConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl CausalConfig {
    /// No dilation and no activation.
    pub fn new() -> Self {
        Self { dilation: 1, activation: Activation::Identity }
    }

    /// Sets the positions from one tap to the next.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Applies SiLU last.
    pub fn silu(self) -> Self {
        Self { activation: Activation::Silu, ..self }
    }
}

/// A depthwise convolution of batch × channels × length, in which an output depends on no later input.
///
/// The filter is channels × width, or channels × 1 × width. A channels-last input gives a channels-last result.
///
/// # Errors
///
/// If the shapes, the types or the devices do not agree.
pub fn causal_conv1d(input: &Tensor, filter: &Tensor, bias: Option<&Tensor>, config: &CausalConfig) -> Result<Tensor> {
    let ((batch, channels, length), filter) =
        (input.dims3()?, if filter.rank() == 3 { &filter.squeeze(1)? } else { filter });
    if filter.dims2()?.0 != channels || bias.is_some_and(|bias| bias.dims() != [channels]) {
        let (filter, bias) = (filter.shape(), bias.map(Tensor::shape));
        bail!("the filter is {filter:?} and the bias {bias:?}, but both must have the input's {channels} channels");
    }
    let is_last = length > 1 && input.stride()[1] < input.stride()[2];
    let layout = if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
    let conv = CausalConv::new([batch, channels, length], filter.dim(1)?);
    let conv = conv.dilation(config.dilation).activation(config.activation).layout(layout);
    let (forward, bias) =
        (Causal { conv, pass: CausalPass::Forward, layout }, bias.map(Tensor::contiguous).transpose()?);
    in_logical_order(&apply(forward, [Some(input), Some(filter), bias.as_ref()])?, layout)
}

/// [`causal_conv1d`] that goes on from a `state`, and returns the output and the next state.
///
/// A state is the last (width − 1) · dilation inputs, as batch × channels × those. The call copies it and the input
/// into one tensor. Both results are contiguous.
///
/// # Errors
///
/// As [`causal_conv1d`].
pub fn causal_conv1d_with_state(
    input: &Tensor,
    state: &Tensor,
    filter: &Tensor,
    bias: Option<&Tensor>,
    config: &CausalConfig,
) -> Result<(Tensor, Tensor)> {
    let (length, history, width) = (input.dims3()?.2, state.dims3()?.2, filter.dim(candle_core::D::Minus1)?);
    if Some(history) != width.saturating_sub(1).checked_mul(config.dilation) {
        bail!("the state has {history} positions, but must have ({width} - 1) * {}", config.dilation);
    }
    let extended = Tensor::cat(&[state, input], 2)?;
    let output = causal_conv1d(&extended, filter, bias, config)?.narrow(2, history, length)?;
    Ok((output.contiguous()?, extended.narrow(2, length, history)?.contiguous()?))
}

/// The forward pass takes the input, the filter and any bias. The backward pass takes the output's gradient after those,
/// and gives their gradients. The first result of either is in the order of the layout's memory.
struct Causal {
    conv: CausalConv,
    pass: CausalPass,
    layout: Layout,
}

impl Operation for Causal {
    const NAME: &str = "warpweft-causal-conv";
    type Plan = CausalPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        let mut results = operands.like(if self.pass == CausalPass::Forward { 0..1 } else { 0..3 });
        results[0].0 = shape_in_memory(operands[0].dims(), self.layout);
        results
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let (input, filter) = (call.operands[0].stride(), call.operands[1].stride());
        let conv = self.conv.memory_strides(CausalOperand::InputGradient, self.conv.strides_of(CausalOperand::Output)?);
        let conv = conv.memory_strides(CausalOperand::Input, [input[0], input[1], input[2]]);
        let conv = conv.memory_strides(CausalOperand::Filter, [filter[0], 0, filter[1]]);
        let conv = conv.alignment(alignment(call.operand(0) | call.operand(3) | call.result(0)));
        let make = |&(conv, pass): &(CausalConv, _)| conv.plan_untyped(pass, call.dtype, call.dtype, &call.device);
        PLANS.get((conv, self.pass), call, make).map(|plan| (plan.clone(), plan.workspace_bytes()))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut raw = CausalOperands::default();
        [raw.input, raw.filter, raw.bias, raw.output_gradient] = std::array::from_fn(|index| call.operand(index));
        raw.workspace = workspace;
        if self.pass == CausalPass::Forward {
            raw.output = call.result(0);
        } else {
            [raw.input_gradient, raw.filter_gradient, raw.bias_gradient] =
                std::array::from_fn(|index| call.result(index));
        }
        // SAFETY: the caller's contract. In a backward pass the filter is contiguous, as is its gradient, which has its strides.
        unsafe { plan.run_raw(stream, &raw) }
    }

    fn gradients(&self, &Backward { operands, gradient, .. }: &Backward<'_>) -> Result<Gradients> {
        if self.pass == CausalPass::Backward {
            return Err(Error::BackwardNotSupported { op: "a gradient of warpweft-causal-conv" });
        }
        let (filter, gradient) = (operands[1].force_contiguous()?, gradient.contiguous()?);
        let operands = [operands.get(0), Some(&filter), operands.get(2), Some(&gradient)];
        let mut gradients = apply_each(Self { pass: CausalPass::Backward, ..*self }, operands)?;
        gradients[0] = in_logical_order(&gradients[0], self.layout)?;
        Ok(gradients.into_iter().map(Some).collect())
    }
}

//! Causal convolution.

use candle_core::{Result, Shape, Tensor, bail};
use warpweft::{
    Activation, CausalConv, CausalOperand, CausalOperands, CausalPass, CausalPlan, Layout, RawStream, Untyped,
};

use crate::operation::{Call, Operation, alignment, apply};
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
    let conv = CausalConv::new([batch, channels, length], filter.dim(1)?)
        .dilation(config.dilation)
        .activation(config.activation)
        .layout(if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst });
    let shape = if is_last { (batch, length, channels) } else { (batch, channels, length) }.into();
    let bias = bias.map(Tensor::contiguous).transpose()?;
    let operands: Vec<_> = [input, filter].into_iter().chain(&bias).collect();
    let output = apply(Causal { conv, pass: CausalPass::Forward, is_last, shape }, &operands)?;
    if is_last { output.transpose(1, 2) } else { Ok(output) }
}

/// [`causal_conv1d`] that goes on from a `state`, and returns the output and the next state.
///
/// A state is the last (width − 1) · dilation inputs, as batch × channels × those. The call copies it and the input
/// into one tensor.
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
    Ok((output, extended.narrow(2, length, history)?.contiguous()?))
}

/// The forward pass takes the input, the filter and any bias.
///
/// An operation has at most three operands and one result. So the backward pass takes the input, the filter and the bias
/// end to end, and the output's gradient. It gives the three gradients end to end.
struct Causal {
    conv: CausalConv,
    pass: CausalPass,
    is_last: bool,
    shape: Shape,
}

impl Operation for Causal {
    const NAME: &str = "warpweft-causal-conv";
    type Plan = CausalPlan<Untyped>;

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let strides = |operand: usize| std::array::from_fn(|axis| call.operands[operand].1.stride()[axis]);
        let conv = self.conv.memory_strides(CausalOperand::InputGradient, self.conv.strides_of(CausalOperand::Output)?);
        let (conv, addresses) =
            (conv.memory_strides(CausalOperand::Input, strides(0)), call.operands[0].0 | call.result);
        let conv = if self.pass == CausalPass::Forward {
            let filter = call.operands[1].1.stride();
            conv.memory_strides(CausalOperand::Filter, [filter[0], 0, filter[1]]).alignment(alignment(addresses))
        } else {
            conv.memory_strides(CausalOperand::Output, strides(2)).alignment(alignment(addresses | call.operands[2].0))
        };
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
        let (mut operands, third) = (CausalOperands::default(), call.operands.get(2).map_or(0, |operand| operand.0));
        (operands.input, operands.filter, operands.workspace) = (call.operands[0].0, call.operands[1].0, workspace);
        if self.pass == CausalPass::Forward {
            (operands.bias, operands.output) = (third, call.result);
        } else {
            let bytes = |operand| (plan.len_of(operand) * call.dtype.size()) as u64;
            (operands.bias, operands.output_gradient) = (operands.filter + bytes(CausalOperand::Filter), third);
            operands.input_gradient = call.result;
            operands.filter_gradient = call.result + bytes(CausalOperand::InputGradient);
            operands.bias_gradient = operands.filter_gradient + bytes(CausalOperand::Filter);
        }
        // SAFETY: the caller's contract, and the three gradients fill the result without overlap.
        unsafe { plan.run_raw(stream, &operands) }
    }

    fn gradients(&self, operands: &[&Tensor], of_result: &Tensor) -> Result<Vec<Option<Tensor>>> {
        if self.pass == CausalPass::Backward {
            return Err(candle_core::Error::BackwardNotSupported { op: Self::NAME });
        }
        let logical = |tensor: Tensor| if self.is_last { tensor.transpose(1, 2) } else { Ok(tensor) };
        let (input, filter, channels) = (operands[0], operands[1], operands[1].dim(0)?);
        let no_bias = || Tensor::zeros(channels, filter.dtype(), filter.device());
        let bias = operands.get(2).map_or_else(no_bias, |&bias| Ok(bias.clone()))?;
        let weights = Tensor::cat(&[filter.flatten_all()?, bias], 0)?.contiguous()?;
        let (inputs, taps) = (input.elem_count(), filter.elem_count());
        let backward = Self { pass: CausalPass::Backward, shape: (inputs + taps + channels).into(), ..*self };
        let all = apply(backward, &[input, &weights, &logical(of_result.contiguous()?)?])?;
        let of_input = logical(all.narrow(0, 0, inputs)?.reshape(&self.shape)?)?;
        let of_filter = all.narrow(0, inputs, taps)?.reshape(filter.shape())?;
        Ok([of_input, of_filter, all.narrow(0, inputs + taps, channels)?].map(Some).into())
    }
}

//! One pass of a convolution, as an operation.

use candle_core::{DType, Error, Result, Shape};
use warpweft::{Activation, Conv, ConvOperands, ConvPlan, EpilogueKind, Layout, Operand, Pass, RawStream, Untyped};

use super::ConvConfig;
use super::gradients::require_history;
use crate::layout::shape_in_memory;
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment, element_type};

// The indices of the epilogue's operands, which only a forward pass has.
pub(super) const SCALE: usize = 2;
pub(super) const BIAS: usize = 3;
pub(super) const RESIDUAL: usize = 4;

/// Its first two operands are those that [`Pass::operands`] names, in logical order and with any strides. The others are
/// contiguous. The residual and the result are in the order of memory.
///
/// A second result is the pre-activation, if the backward pass will need it.
#[derive(Clone)]
pub(super) struct Convolution {
    pub conv: Conv,
    pub config: ConvConfig,
    pub pass: Pass,
    /// That of the result.
    pub layout: Layout,
    pub shape: Shape,
    pub activation: Activation,
    pub slope: Option<f64>,
    /// Whether there is a residual, and it is added after the activation.
    pub is_residual_last: bool,
}

impl Convolution {
    /// A pass without an activation.
    pub fn new(conv: Conv, config: ConvConfig, pass: Pass, layout: Layout) -> Result<Self> {
        let shape = shape_in_memory(&conv.shape_of(pass.operands()[2]).map_err(Error::wrap)?, layout);
        let (conv, activation) = (conv.layout(layout), Activation::Identity);
        Ok(Self { conv, config, pass, layout, shape, activation, slope: None, is_residual_last: false })
    }

    /// How many of the operands the activation's input depends on.
    pub fn inner_operands(&self) -> usize {
        if self.is_residual_last { RESIDUAL } else { RESIDUAL + 1 }
    }

    /// Whether a backward pass must go through the activation.
    pub fn differentiates_activation(&self, operands: &Operands) -> bool {
        self.activation != Activation::Identity && (0..self.inner_operands()).any(|it| operands.needs_gradient(it))
    }

    /// Whether the activation's derivative follows from the output, so that the pre-activation need not be stored.
    pub fn output_tells_derivative(&self) -> bool {
        match self.activation {
            _ if self.is_residual_last => false,
            Activation::Relu | Activation::Relu6 | Activation::Sigmoid | Activation::Tanh => true,
            Activation::LeakyRelu | Activation::Elu => self.slope.is_none_or(|slope| slope >= 0.0),
            _ => false,
        }
    }

    fn saves_pre_activation(&self, operands: &Operands) -> bool {
        self.differentiates_activation(operands) && !self.output_tells_derivative()
    }

    fn epilogue_kind(&self, operands: &Operands) -> EpilogueKind {
        let kind = EpilogueKind::new().activation(self.activation);
        let kind = if operands.get(SCALE).is_some() { kind.scale() } else { kind };
        let kind = if operands.get(BIAS).is_some() { kind.bias() } else { kind };
        let kind = if has_bias_per_image(operands) { kind.bias_per_image() } else { kind };
        let kind = if operands.get(RESIDUAL).is_some() { kind.residual() } else { kind };
        let kind = if self.is_residual_last { kind.residual_last() } else { kind };
        if self.saves_pre_activation(operands) { kind.pre_activation() } else { kind }
    }
}

pub(super) fn has_bias_per_image(operands: &Operands) -> bool {
    operands.get(BIAS).is_some_and(|bias| bias.rank() == 2)
}

/// The description, with one of its tensors lying as the call's operand at `index` does.
pub(super) fn placed(conv: Conv, tensor: Operand, call: &Call<'_>, index: usize) -> Conv {
    conv.memory_strides(tensor, call.operands[index].stride()).alignment(tensor, alignment(call.operand(index)))
}

impl Operation for Convolution {
    const NAME: &str = "warpweft-conv";
    const WIDE_OPERANDS: &[usize] = &[SCALE, BIAS];
    type Plan = ConvPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        vec![(self.shape.clone(), operands.dtype()); 1 + usize::from(self.saves_pre_activation(operands))]
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        let [first, second, result] = self.pass.operands();
        let conv = placed(placed(self.conv.clone(), first, call, 0), second, call, 1);
        let conv = conv.alignment(result, alignment(call.result(0) | call.result(1) | call.operand(RESIDUAL)));
        // A plain run stays unnamed, so that it shares its tuning results with the library's default.
        let kind = self.epilogue_kind(call.operands);
        let conv = if kind == EpilogueKind::new() { conv } else { conv.epilogue(kind) };
        let plan = self.config.tuning.plan(conv, self.pass, call)?;
        let bytes = plan.workspace_bytes();
        Ok((plan, bytes))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut raw = ConvOperands::new(call.operand(0), call.operand(1), call.result(0));
        [raw.scale, raw.bias, raw.residual] = [SCALE, BIAS, RESIDUAL].map(|index| call.operand(index));
        [raw.scale_dtype, raw.bias_dtype] =
            [SCALE, BIAS].map(|index| call.operands.get(index).map(|term| element_type(term.dtype())));
        raw.beta = if call.operands.get(RESIDUAL).is_some() { 1.0 } else { 0.0 };
        (raw.is_bias_per_image, raw.is_residual_last) = (has_bias_per_image(call.operands), self.is_residual_last);
        (raw.activation, raw.slope) = (self.activation, self.slope);
        (raw.pre_activation, raw.workspace) = (call.result(1), workspace);
        // SAFETY: the caller's contract. The epilogue's terms were checked against the output's shape.
        unsafe { plan.run_raw(stream, &raw) }
    }

    fn gradients(&self, backward: &Backward<'_>) -> Result<Gradients> {
        if self.pass != Pass::Forward {
            require_history()?;
        }
        self.epilogue_gradients(backward)
    }
}

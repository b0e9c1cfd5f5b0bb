//! The backward pass of a fused activation, and its own derivative.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{DType, Result, Shape, Tensor, bail};
use candle_nn::ops::sigmoid;
use warpweft::{Activation, ActivationOperands, ActivationPlan, Conv, Operand, RawStream, Untyped};

use super::CACHED_PLANS;
use super::bias::spread;
use super::gradients::require_history;
use super::pass::{BIAS, Convolution, SCALE};
use crate::layout::{in_logical_order, packed};
use crate::operation::{
    Backward, Call, Gradients, Operands, Operation, alignment, apply, apply_each, element_type, sum_type,
};
use crate::plans::Plans;

/// The index of the first of the forward pass's operands.
const FORWARD: usize = 2;

/// Takes the gradient of the activation's output to that of its input, and may sum that into the bias's gradient.
///
/// Its operands are the output's gradient and the saved output or pre-activation, both contiguous in the order of memory.
/// Unless the activation is piecewise linear, the forward pass's operands follow. The run does not read those, but a
/// second derivative goes to them.
pub(super) struct ActivationGradient {
    pub forward: Convolution,
    /// The second result, if there is one.
    pub bias: Option<(Shape, DType)>,
}

impl ActivationGradient {
    /// Its results, given the `forward` pass's operands.
    pub fn apply(self, gradient: &Tensor, saved: &Tensor, forward: &Operands) -> Result<Vec<Tensor>> {
        let is_linear = matches!(self.forward.activation, Activation::Relu | Activation::Relu6 | Activation::LeakyRelu);
        let gradient = gradient.contiguous()?;
        let forward = forward.iter().take(if is_linear { 0 } else { self.forward.inner_operands() });
        apply_each(self, [Some(&gradient), Some(saved)].into_iter().chain(forward).collect::<Operands>())
    }
}

impl Operation for ActivationGradient {
    const NAME: &str = "warpweft-activation-gradient";
    const WIDE_OPERANDS: &[usize] = &[FORWARD + SCALE, FORWARD + BIAS];
    type Plan = ActivationPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        operands.like([0]).into_iter().chain(self.bias.clone()).collect()
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        static PLANS: Plans<(Conv, warpweft::DType), ActivationPlan<Untyped>> = Plans::new(CACHED_PLANS);
        let addresses = call.operand(0) | call.operand(1) | call.result(0);
        let conv = self.forward.conv.clone().alignment(Operand::Output, alignment(addresses));
        let sums = self.bias.as_ref().map_or(call.dtype, |&(_, dtype)| element_type(dtype));
        let plan = PLANS
            .get((conv, sums), call, |(conv, _)| conv.activation_gradient_untyped(call.dtype, sums, &call.device))?;
        let bytes = if self.bias.is_some() { plan.workspace_bytes() } else { 0 };
        Ok((plan, bytes))
    }

    unsafe fn run(
        &self,
        plan: &Self::Plan,
        call: &Call<'_>,
        workspace: u64,
        stream: RawStream,
    ) -> warpweft::Result<()> {
        let mut raw =
            ActivationOperands::new(self.forward.activation, call.operand(1), call.operand(0), call.result(0));
        (raw.slope, raw.is_output_saved) = (self.forward.slope, self.forward.output_tells_derivative());
        (raw.sums.bias, raw.sums.workspace) = (call.result(1), workspace);
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(stream, &raw) }
    }

    /// The first result is `dy · f′(z)`. So a gradient `g` of it gives `dy` the gradient `g · f′(z)`, and the pre-activation
    /// `z` the gradient `g · dy · f″(z)`.
    fn gradients(&self, &Backward { operands, gradient, .. }: &Backward<'_>) -> Result<Gradients> {
        require_history()?;
        let (forward, of_output) = (&self.forward, &operands[0]);
        let gradient = &match gradient.rank() {
            // It is that of the second result, which sums the first.
            1 => packed(&spread(gradient, &in_logical_order(of_output, forward.layout)?)?, forward.layout)?,
            _ => gradient.clone(),
        };
        let inner: Operands = operands.iter().skip(FORWARD).collect();
        let again = Self { forward: forward.clone(), bias: None };
        let mut gradients =
            vec![operands.if_needed(0, || Ok(again.apply(gradient, &operands[1], &inner)?.remove(0)))?, None];
        if inner.iter().flatten().any(Tensor::track_op) {
            // The pre-activation is computed again, as any that was saved has no history.
            let linear = Convolution::new(forward.conv.clone(), forward.config.clone(), forward.pass, forward.layout)?;
            let wide = |tensor: &Tensor| tensor.to_dtype(sum_type(operands.dtype()));
            let curvature =
                second_derivative(forward.activation, forward.slope, &wide(&apply(linear, inner.clone())?)?)?;
            let of_inner = (curvature * wide(gradient)? * wide(of_output)?)?.to_dtype(operands.dtype())?;
            gradients.extend(forward.inner_gradients(&inner, &of_inner, None)?);
        }
        Ok(gradients)
    }
}

/// That of an activation which is not piecewise linear, at each `z`.
fn second_derivative(activation: Activation, slope: Option<f64>, z: &Tensor) -> Result<Tensor> {
    /// GELU's tanh form is `z σ(LINEAR z + CUBIC z³)`, where `LINEAR` is 2 √(2 / π).
    const LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
    const CUBIC: f64 = 0.044_715 * LINEAR;
    /// 1 / √(2π).
    const NORMAL_PEAK: f64 = LINEAR / 4.0;
    match activation {
        Activation::Elu => (z.minimum(0.0)?.exp()? * z.le(0.0)?.to_dtype(z.dtype())?)? * slope.unwrap_or(1.0),
        Activation::Hardswish => z.abs()?.lt(3.0)?.to_dtype(z.dtype())? / 3.0,
        Activation::Sigmoid => Ok(sigmoid_derivatives(z)?.1),
        Activation::Tanh => sigmoid_derivatives(&(z * 2.0)?)?.1 * 8.0,
        Activation::Silu => gated_second_derivative(z, 1.0, 0.0),
        Activation::GeluTanh => gated_second_derivative(z, LINEAR, CUBIC),
        Activation::Gelu => (z.sqr()? * -0.5)?.exp()? * z.sqr()?.affine(-NORMAL_PEAK, 2.0 * NORMAL_PEAK)?,
        other => bail!("the activation {other:?} has no second derivative in warpweft-candle"),
    }
}

/// The first and the second.
fn sigmoid_derivatives(z: &Tensor) -> Result<(Tensor, Tensor)> {
    let (rising, falling) = (sigmoid(z)?, sigmoid(&z.neg()?)?);
    let first = (&rising * &falling)?;
    Ok((first.clone(), (first * (falling - rising)?)?))
}

/// That of `z σ(u)` with `u = linear z + cubic z³`, which is `σ′(u) (2 u′ + z u″) + σ″(u) z u′²`.
fn gated_second_derivative(z: &Tensor, linear: f64, cubic: f64) -> Result<Tensor> {
    let square = z.sqr()?;
    let (first, second) = sigmoid_derivatives(&(z * square.affine(cubic, linear)?)?)?;
    let rate = square.affine(3.0 * cubic, linear)?;
    (first * square.affine(12.0 * cubic, 2.0 * linear)?)? + (second * z * &rate * &rate)?
}

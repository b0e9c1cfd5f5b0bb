//! The gradient of a bias for each channel.

use candle_core::{DType, Result, Shape, Tensor};
use warpweft::{BiasOperands, BiasPlan, Conv, Operand, RawStream, Untyped};

use super::CACHED_PLANS;
use super::pass::placed;
use crate::operation::{Backward, Call, Gradients, Operands, Operation, element_type};
use crate::plans::Plans;

/// Sums each channel of its operand, which is the output's gradient in logical order.
pub(super) struct BiasGradient {
    pub conv: Conv,
    /// That of the bias.
    pub dtype: DType,
}

/// The gradient of a `tensor` in logical order, given that of the sums of its channels.
pub(super) fn spread(of_sums: &Tensor, tensor: &Tensor) -> Result<Tensor> {
    let mut shape = vec![1; tensor.rank()];
    shape[1] = of_sums.elem_count();
    of_sums.to_dtype(tensor.dtype())?.reshape(shape)?.broadcast_as(tensor.shape())
}

impl Operation for BiasGradient {
    const NAME: &str = "warpweft-bias-gradient";
    type Plan = BiasPlan<Untyped>;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        vec![(operands[0].dims()[1].into(), self.dtype)]
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Self::Plan, usize)> {
        static PLANS: Plans<(Conv, DType), BiasPlan<Untyped>> = Plans::new(CACHED_PLANS);
        let plan =
            PLANS.get((placed(self.conv.clone(), Operand::Output, call, 0), self.dtype), call, |(conv, sums)| {
                conv.bias_gradient_untyped(call.dtype, element_type(*sums), &call.device)
            })?;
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
        let mut raw = BiasOperands::new(call.operand(0), call.result(0));
        raw.workspace = workspace;
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(stream, &raw) }
    }

    fn gradients(&self, backward: &Backward<'_>) -> Result<Gradients> {
        Ok(vec![Some(spread(backward.gradient, &backward.operands[0])?)])
    }
}

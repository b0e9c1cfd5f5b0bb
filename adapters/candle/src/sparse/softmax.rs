//! Softmax over a pattern's rows.

use std::sync::Arc;

use candle_core::{DType, Error, Result, Shape, Tensor};
use warpweft::{RawStream, SoftmaxOperands, SoftmaxPlan, Untyped};

use super::Pattern;
use crate::operation::{Backward, Call, Gradients, Operands, Operation, apply};

pub(super) type Plan = Arc<SoftmaxPlan<Untyped>>;

impl Pattern {
    /// The softmax of `scores` within each row. Their last axis has one for each entry.
    ///
    /// A score of −∞ has the weight 0, even if all of its row's are.
    ///
    /// # Errors
    ///
    /// If the shape does not fit the pattern, or the tensor is not of a floating-point type on its device.
    pub fn softmax(&self, scores: &Tensor) -> Result<Tensor> {
        let batch = &scores.dims()[..scores.rank().saturating_sub(1)];
        self.require("the tensor of scores", scores, &[batch, &[self.len()]].concat())?;
        let softmax = Softmax { pattern: self.clone(), batches: batch.iter().product() };
        apply(softmax, [&scores.contiguous()?])
    }
}

/// The forward pass takes the scores, and the backward pass the weights and their gradient. All are contiguous.
///
/// The backward pass also names the scores, which it does not read, so that candle knows that it depends on them.
#[derive(Clone)]
struct Softmax {
    pattern: Pattern,
    batches: usize,
}

impl Operation for Softmax {
    const NAME: &str = "warpweft-softmax";
    type Plan = Plan;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        operands.like([0])
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Plan, usize)> {
        let shared = &self.pattern.0;
        let plan = shared.softmax.get(self.batches, call, |&batches| {
            warpweft::Softmax::new(&shared.pattern)
                .batches(batches)
                .plan_untyped(call.dtype, &call.device)
                .map(Arc::new)
        })?;
        Ok((plan.clone(), plan.workspace_bytes()))
    }

    unsafe fn run(&self, plan: &Plan, call: &Call<'_>, workspace: u64, stream: RawStream) -> warpweft::Result<()> {
        let mut operands = SoftmaxOperands::new(call.operand(0), call.result(0));
        (operands.gradient, operands.workspace) = (call.operand(1), workspace);
        // SAFETY: the caller's contract. The pattern keeps the plan's tables for the run.
        unsafe { self.pattern.0.pattern.track_raw(stream, plan, || plan.run_raw(stream, &operands)) }
    }

    fn gradients(&self, &Backward { operands, result, gradient, .. }: &Backward<'_>) -> Result<Gradients> {
        if operands.get(1).is_some() {
            return Err(Error::BackwardNotSupported { op: "a gradient of warpweft-softmax" });
        }
        Ok(vec![Some(apply(self.clone(), [result, &gradient.contiguous()?, &operands[0]])?)])
    }
}

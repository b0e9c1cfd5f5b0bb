//! SDDMM and the sparse-times-dense product, each of which is the other's gradient.

use std::sync::Arc;

use candle_core::{DType, Result, Shape};
use warpweft::{RawStream, Sddmm, SddmmOperands, SddmmPlan, Spmm, SpmmOperands, SpmmPlan, Storage, Untyped};

use super::{Pattern, Shared};
use crate::operation::{Backward, Call, Gradients, Operands, Operation, alignment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Sampled,
    Dense { transposed: bool },
}

/// All that a plan depends on, besides its pattern and its type.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Description {
    kind: Kind,
    batches: usize,
    depth: usize,
    /// Those of the two operands along batches, rows and depth. Values have one row.
    strides: [[usize; 3]; 2],
    /// Those of the two operands and the result.
    alignments: [usize; 3],
}

#[derive(Clone, Debug)]
pub(super) enum Plan {
    Sampled(Arc<SddmmPlan<Untyped>>),
    Dense(Arc<SpmmPlan<Untyped>>),
}

pub(super) struct Product {
    pub pattern: Pattern,
    pub kind: Kind,
    pub shape: Shape,
}

impl Description {
    fn new(kind: Kind, call: &Call<'_>) -> Self {
        let [first_layout, layout] = [0, 1].map(|index| call.operands[index].layout());
        let (dims, has_batch) = (layout.dims(), layout.dims().len() == 3);
        let strides = [first_layout, layout].map(|layout| {
            let (batch, within) = layout.stride().split_at(has_batch.into());
            [batch.first().copied().unwrap_or(0), within[0], within[within.len() - 1]]
        });
        let alignments = [call.operand(0), call.operand(1), call.result(0)].map(alignment);
        Self { kind, batches: if has_batch { dims[0] } else { 1 }, depth: dims[dims.len() - 1], strides, alignments }
    }

    fn plan(&self, pattern: &warpweft::Pattern, dtype: warpweft::DType) -> warpweft::Result<Plan> {
        let (&Self { kind, batches, depth, strides, alignments }, device) = (self, pattern.device());
        let storage = |operand: usize| Storage::strided(strides[operand]).alignment(alignments[operand]);
        Ok(match kind {
            Kind::Sampled => {
                let sddmm = Sddmm::new(pattern, depth).batches(batches).a(storage(0)).b(storage(1));
                Plan::Sampled(sddmm.plan_untyped(dtype, dtype, device)?.into())
            }
            Kind::Dense { transposed } => {
                let spmm = Spmm::new(pattern, depth).batches(batches).value_strides([strides[0][0], strides[0][2]]);
                let spmm = spmm.dense(storage(1)).output(Storage::row_major().alignment(alignments[2]));
                Plan::Dense(
                    if transposed { spmm.transposed() } else { spmm }.plan_untyped(dtype, dtype, device)?.into(),
                )
            }
        })
    }
}

impl Operation for Product {
    const NAME: &str = "warpweft-sparse";
    type Plan = Plan;

    fn results(&self, operands: &Operands) -> Vec<(Shape, DType)> {
        vec![(self.shape.clone(), operands.dtype())]
    }

    fn plan(&self, call: &Call<'_>) -> warpweft::Result<(Plan, usize)> {
        let Shared { pattern, plans, .. } = &*self.pattern.0;
        let plan =
            plans.get(Description::new(self.kind, call), call, |description| description.plan(pattern, call.dtype))?;
        let bytes = match &plan {
            Plan::Sampled(plan) => plan.workspace_bytes(),
            Plan::Dense(plan) => plan.workspace_bytes(),
        };
        Ok((plan, bytes))
    }

    unsafe fn run(&self, plan: &Plan, call: &Call<'_>, workspace: u64, stream: RawStream) -> warpweft::Result<()> {
        let (first, second, result) = (call.operand(0), call.operand(1), call.result(0));
        let (mut sampled, mut dense) =
            (SddmmOperands::new(first, second, result), SpmmOperands::new(first, second, result));
        (sampled.workspace, dense.workspace) = (workspace, workspace);
        // SAFETY: the caller's contract. The pattern keeps the plan's tables for the run.
        unsafe {
            self.pattern.0.pattern.track_raw(stream, plan, || match plan {
                Plan::Sampled(plan) => plan.run_raw(stream, &sampled),
                Plan::Dense(plan) => plan.run_raw(stream, &dense),
            })
        }
    }

    fn gradients(&self, &Backward { operands, gradient, .. }: &Backward<'_>) -> Result<Gradients> {
        let of = |index: usize| {
            let (pattern, other) = (&self.pattern, &operands[1 - index]);
            match (self.kind, index) {
                (Kind::Sampled, _) => pattern.multiply(gradient, other, index == 1),
                (Kind::Dense { transposed: false }, 0) => pattern.sddmm(gradient, other),
                (Kind::Dense { transposed: true }, 0) => pattern.sddmm(other, gradient),
                (Kind::Dense { transposed }, _) => pattern.multiply(other, gradient, !transposed),
            }
        };
        (0..2).map(|index| operands.if_needed(index, || of(index))).collect()
    }
}

//! A product or a softmax on a pattern: all that its plan depends on, and the plan.

use std::sync::Arc;

use warpweft::{
    DType, Precision, RawStream, Sddmm, SddmmOperands, SddmmPlan, Softmax, SoftmaxOperands, SoftmaxPlan, Spmm,
    SpmmOperands, SpmmPlan, Storage, Untyped,
};

use crate::error::Result;
use crate::stats::{Tally, by_axis};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Product {
    Sddmm {
        a: Storage,
        b: Storage,
        precision: Precision,
    },
    Spmm {
        value_strides: [usize; 2],
        dense: Storage,
        transposed: bool,
        precision: Precision,
    },
    /// Either pass, whose second operand is the gradient or none. It has no depth.
    Softmax {
        value_strides: [usize; 2],
    },
}

/// A product whose result is packed.
#[derive(PartialEq, Eq, Hash)]
pub struct Problem {
    pub product: Product,
    pub dtype: DType,
    pub batches: usize,
    pub depth: usize,
}

enum Kernels {
    Sddmm(Box<SddmmPlan<Untyped>>),
    Spmm(Box<SpmmPlan<Untyped>>),
    Softmax(Box<SoftmaxPlan<Untyped>>),
}

pub struct Plan {
    kernels: Kernels,
    pub workspace_bytes: usize,
    tally: Arc<Tally>,
}

impl Plan {
    pub fn new(&Problem { product, dtype, batches, depth }: &Problem, pattern: &warpweft::Pattern) -> Result<Self> {
        let (name, description, workspace_bytes, kernels) = match product {
            Product::Sddmm { a, b, precision } => {
                let sddmm = Sddmm::new(pattern, depth).batches(batches).a(a).b(b).precision(precision);
                let plan = sddmm.plan_untyped(dtype, dtype, pattern.device())?;
                let name = if precision == Precision::Tf32 { "TF32 SDDMM" } else { "SDDMM" };
                (name, plan.to_string(), plan.workspace_bytes(), Kernels::Sddmm(Box::new(plan)))
            }
            Product::Spmm { value_strides, dense, transposed, precision } => {
                let spmm = Spmm::new(pattern, depth)
                    .batches(batches)
                    .value_strides(value_strides)
                    .dense(dense)
                    .precision(precision);
                let (name, spmm) = if transposed { ("transposed SpMM", spmm.transposed()) } else { ("SpMM", spmm) };
                let plan = spmm.plan_untyped(dtype, dtype, pattern.device())?;
                (name, plan.to_string(), plan.workspace_bytes(), Kernels::Spmm(Box::new(plan)))
            }
            Product::Softmax { value_strides } => {
                let softmax = Softmax::new(pattern).batches(batches).value_strides(value_strides);
                let plan = softmax.plan_untyped(dtype, pattern.device())?;
                ("softmax", plan.to_string(), plan.workspace_bytes(), Kernels::Softmax(Box::new(plan)))
            }
        };
        let (shape, entries) = (by_axis(&pattern.shape()), pattern.len());
        let depth = if matches!(product, Product::Softmax { .. }) { String::new() } else { format!(", depth {depth}") };
        let layer = format!("{name} of {dtype} {shape}, {entries} entries{depth}, batch {batches}");
        Ok(Self { kernels, workspace_bytes, tally: Tally::new(layer, description) })
    }

    /// Enqueues the product, given the addresses of its two operands, its result and its workspace.
    ///
    /// # Safety
    ///
    /// The stream and the memory are the pattern's device's. The tensors are as planned, and the last two overlap
    /// nothing. All four, and the plan, live until the run has ended, and no other work writes them meanwhile.
    pub unsafe fn run(&self, stream: RawStream, [first, second, result, workspace]: [u64; 4]) -> Result<()> {
        let (mut sddmm, mut spmm) =
            (SddmmOperands::new(first, second, result), SpmmOperands::new(first, second, result));
        let mut softmax = SoftmaxOperands::new(first, result);
        (sddmm.workspace, spmm.workspace, softmax.workspace, softmax.gradient) =
            (workspace, workspace, workspace, second);
        // SAFETY: the caller's contract.
        unsafe {
            match &self.kernels {
                Kernels::Sddmm(plan) => plan.run_raw(stream, &sddmm),
                Kernels::Spmm(plan) => plan.run_raw(stream, &spmm),
                Kernels::Softmax(plan) => plan.run_raw(stream, &softmax),
            }
        }?;
        self.tally.count_run();
        Ok(())
    }
}

//! A dense matrix product as a pointwise layer: A is the filter, and B's rows are the input's channels.

use crate::conv::families::recipe::Recipe;
use crate::conv::problem::Problem;
use crate::families::matmul::{Matmul, MatmulRecipe, PlansMatmul};
use crate::families::search::Cost;
use crate::planner::Planner;
use crate::prelude::*;
use crate::{Algorithm, Conv, ConvOperands, Operand, Pass};

impl PlansMatmul for Device {
    fn plan_matmul(&self, matmul: &Matmul, limit_bytes: u64) -> Result<(Cost, Arc<dyn MatmulRecipe>)> {
        let [outputs, inputs, pixels] = matmul.sizes.map(|size| size as usize);
        let [a, b, c] = matmul.strides.map(|strides| strides.map(|stride| stride as usize));
        let mut conv = Conv::new([1, inputs, pixels], [outputs, inputs, 1]).precision(matmul.precision);
        let operands =
            [(Operand::Filter, [a[0], a[1], 0]), (Operand::Input, [0, b[0], b[1]]), (Operand::Output, [0, c[0], c[1]])];
        for ((operand, strides), alignment) in operands.into_iter().zip(matmul.alignments) {
            conv = conv.memory_strides(operand, strides).alignment(operand, alignment as usize);
        }
        let conv = conv.algorithm(Algorithm::ImplicitGemm).workspace_limit(limit_bytes as usize);
        let problem = Problem::new(&conv, Pass::Forward, [matmul.dtype; 2])?;
        let choice = Planner::new(problem, conv.constraints, self).choose()?;
        Ok((Cost { us: choice.estimate_us, bytes: choice.workspace_bytes as u64 }, choice.recipe))
    }
}

impl MatmulRecipe for Recipe {
    fn kernels(&self) -> &[&'static Entry] {
        &self.kernels
    }

    unsafe fn launch(&self, queue: &Queue<'_>, [a, b, c]: [u64; 3], workspace: u64, alpha: f64) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.enqueue(queue, &ConvOperands { workspace, alpha, ..ConvOperands::new(b, a, c) }) }
    }
}

//! The gradients: α·G·B for A and α·Gᵀ·A for B, where G is the values' gradient.

use anyhow::Result;
use warpweft::reference::Expected;
use warpweft::{Element, Sddmm, SpmmPlan};

use super::flags::Pass;
use super::job::Job;
use crate::operand::{Operand, Source};
use crate::pattern::ByRow;
use crate::tensor::Tensor;
use crate::trial::{Outcome, Output, Trial};
use crate::{memory, report, require};

/// `other` is the operand whose gradient is not wanted. A dry run has no outcome.
pub fn run<T: Element>(
    job: &Job<'_>,
    other: Operand,
    notes: &mut Vec<String>,
) -> Result<(report::Plan, Option<Outcome<T>>)> {
    let Job { flags, problem, device, .. } = *job;
    let output = &problem.output;
    let grad = Operand::open("gradient", flags.grad.as_ref().unwrap_or(&Source::Random(output.clone())))?;
    require!(grad.shape == *output, "--grad has the shape {}, but must have the values', {output}", grad.shape);

    let product = if flags.pass == Pass::A { Sddmm::gradient_of_a } else { Sddmm::gradient_of_b };
    let rank = |sddmm: &Sddmm| product(sddmm).rank(T::DTYPE, T::DTYPE, device);
    let (explained, plan) = job.plan(T::DTYPE, notes, rank, |best| best.plan()?.typed::<T>())?;
    let Some(plan) = plan else { return Ok((explained, None)) };
    memory::admit(device, problem.bytes(), plan.workspace_bytes() + plan.table_bytes())?;

    let gradient = Gradient { job, grad: grad.load(notes)?, other: other.load(notes)? };
    Ok((explained, Some(gradient.execute(&plan)?)))
}

/// The pass, with its operands in memory.
struct Gradient<'a, T> {
    job: &'a Job<'a>,
    grad: Tensor<T>,
    other: Tensor<T>,
}

impl<T: Element> Gradient<'_, T> {
    fn execute(&self, plan: &SpmmPlan<T>) -> Result<Outcome<T>> {
        let Job { flags, problem, device, .. } = *self.job;
        let stream = device.stream()?;
        let (grad, other) = (stream.upload(&self.grad.values)?, stream.upload(&self.other.values)?);

        let ((reference, reference_cost), shape) = (self.reference(), problem.result());
        let output = Output::new(&stream, shape, &shape.packed_strides(), reference_cost, reference)?;
        let trial = Trial { stream: &stream, work: problem.work() };
        trial.run(output, (), |output, ()| plan.run_scaled(&stream, &grad, &other, output, [flags.alpha, 0.0]))
    }

    /// The right result at each logical index, and what that costs in products.
    fn reference(&self) -> (impl Fn(usize) -> Expected + Sync, usize) {
        let Job { flags, problem, matrix, .. } = *self.job;
        let (rows, own, others) = match flags.pass {
            Pass::A => (matrix.rows, &matrix.row_indices, &matrix.column_indices),
            _ => (matrix.columns, &matrix.column_indices, &matrix.row_indices),
        };
        let by_row = ByRow::new(own);
        let cost = by_row.cost(rows);
        let reference = move |index: usize| {
            let ([batch, row], at) = (problem.locate(index / problem.depth, rows), index % problem.depth);
            let pairs = by_row.entries_of(row).map(|entry| {
                let grad = self.grad.values[problem.index_of([batch, entry], [problem.batches, own.len()])];
                (grad.to_f64(), problem.row_of(&self.other, batch, others[entry] as usize)[at].to_f64())
            });
            Expected::dot(T::DTYPE, flags.options.precision(), pairs.filter(|_| flags.alpha != 0.0)).scaled(flags.alpha)
        };
        (reference, cost)
    }
}

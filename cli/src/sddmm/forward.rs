//! The forward pass: A·Bᵀ at the pattern's entries.

use anyhow::Result;
use warpweft::reference::Expected;
use warpweft::{Element, SddmmEpilogue, SddmmPlan};

use super::flags::Flags;
use super::job::Job;
use crate::formats::sparse::Need;
use crate::operand::{self, Operand};
use crate::tensor::Tensor;
use crate::trial::{Outcome, Output, Trial};
use crate::{memory, report, transfer};

/// A dry run has no outcome.
pub fn run<T: Element>(
    job: &Job<'_>,
    [a, b]: [Operand; 2],
    notes: &mut Vec<String>,
) -> Result<(report::Plan, Option<Outcome<T>>)> {
    let rank = |sddmm: &warpweft::Sddmm| sddmm.rank(T::DTYPE, T::DTYPE, job.device);
    let (explained, plan) = job.plan(T::DTYPE, notes, rank, |best| best.plan()?.typed::<T>())?;
    let Some(plan) = plan else { return Ok((explained, None)) };
    let values = if job.flags.request().need == Need::Values { &job.matrix.values[..] } else { &[] };
    let values = operand::round_all("pattern", values, notes)?;
    memory::admit(job.device, job.problem.bytes(), plan.workspace_bytes() + plan.table_bytes())?;

    let forward = Forward { job, values, a: a.load(notes)?, b: b.load(notes)? };
    Ok((explained, Some(forward.execute(&plan)?)))
}

/// The pass, with its operands in memory.
struct Forward<'a, T> {
    job: &'a Job<'a>,
    /// The file's values, or none if they are not used.
    values: Vec<T>,
    a: Tensor<T>,
    b: Tensor<T>,
}

impl<T: Element> Forward<'_, T> {
    fn execute(&self, plan: &SddmmPlan<T>) -> Result<Outcome<T>> {
        let Job { flags: &Flags { alpha, beta, scale_by_values, .. }, problem, device, .. } = *self.job;
        let (stream, len) = (device.stream()?, plan.values_len());
        let (a, b) = (stream.upload(&self.a.values)?, stream.upload(&self.b.values)?);
        let value_at = |index| self.values[problem.locate(index, self.values.len())[1]];
        let factors = scale_by_values.then(|| transfer::fill(&stream, len, (0..len).map(value_at))).transpose()?;
        let epilogue = SddmmEpilogue::new().alpha(alpha).accumulate(beta);
        let epilogue = factors.as_ref().map_or(epilogue, |factors| epilogue.factors(factors));

        let shape = problem.result();
        let mut output = Output::new(&stream, shape, &shape.packed_strides(), problem.depth, |at| self.reference(at))?;
        if beta != 0.0 {
            transfer::overwrite(&stream, &mut output.buffer, (0..len).map(value_at))?;
        }
        let trial = Trial { stream: &stream, work: problem.work() };
        trial.run(output, (), |output, ()| plan.run_fused(&stream, &a, &b, output, epilogue))
    }

    fn reference(&self, index: usize) -> Expected {
        let Job { flags, problem, matrix, .. } = *self.job;
        let [batch, entry] = problem.locate(index, matrix.row_indices.len());
        let a = problem.row_of(&self.a, batch, matrix.row_indices[entry] as usize);
        let b = problem.row_of(&self.b, batch, matrix.column_indices[entry] as usize);
        let pairs = a.iter().zip(b).map(|(a, b)| (a.to_f64(), b.to_f64()));
        let value = || self.values[entry].to_f64();
        let factor = if flags.scale_by_values { value() } else { 1.0 };
        let term = if flags.beta == 0.0 { 0.0 } else { flags.beta * value() };
        Expected::dot(T::DTYPE, flags.options.precision(), pairs).scaled(flags.alpha).scaled(factor).plus(term)
    }
}

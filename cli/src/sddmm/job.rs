//! What the passes share: the way from a pattern to a plan.

use std::time::Instant;

use anyhow::Result;
use warpweft::{Algorithm, Candidate, DType, Device, Pattern, Ranking, Sddmm};

use super::flags::Flags;
use super::problem::Problem;
use crate::formats::sparse::Matrix;
use crate::progress::Progress;
use crate::report::{self, Planning, microseconds};
use crate::{memory, tuning};

/// What an entry may cost while a pattern is validated and analysed: its lists, a copy of them, and a plan's tables.
const PLANNING_BYTES_AN_ENTRY: usize = 40;
/// The same for a row or a column.
const PLANNING_BYTES_A_ROW: usize = 8;

pub struct Job<'a> {
    pub flags: &'a Flags,
    pub problem: &'a Problem,
    pub matrix: &'a Matrix,
    pub device: &'a Device,
}

impl Job<'_> {
    /// Puts the pattern on the device, has `rank` analyse it, and unless this is a dry run has `build` make a plan.
    pub fn plan<C: Candidate, P>(
        &self,
        dtype: DType,
        notes: &mut Vec<String>,
        rank: impl FnOnce(&Sddmm) -> warpweft::Result<Ranking<C>>,
        build: impl FnOnce(&C) -> warpweft::Result<P>,
    ) -> Result<(report::Plan, Option<P>)> {
        let Self { flags, problem, matrix, device } = *self;
        let (Matrix { rows, columns, row_indices, column_indices, .. }, options) = (matrix, &flags.options);
        // Where a GPU refuses an allocation, the host may grant it and kill the process.
        let bytes = rows.max(columns) * PLANNING_BYTES_A_ROW + row_indices.len() * PLANNING_BYTES_AN_ENTRY;
        memory::admit_on_host(bytes, "the pattern's copies and tables")?;
        let stream = device.stream()?;
        let (pattern, validation_us) =
            timed("Validating the pattern", || Pattern::coo(&stream, [*rows, *columns], row_indices, column_indices))?;
        let sddmm = problem.describe(&pattern).precision(options.precision()).workspace_limit(options.workspace_limit);

        // The analysis takes time for every row, so tensors that cannot fit are refused before it.
        if !options.dry_run
            && let Err(shortage) = memory::admit(device, problem.bytes(), 0)
        {
            // Illegal sizes are the better reason. Gathering finds them without an analysis.
            sddmm.algorithm(Algorithm::Gather).rank(dtype, dtype, device)?;
            return Err(shortage);
        }
        let sddmm = flags.algorithm().into_iter().fold(sddmm, Sddmm::algorithm);
        let (mut ranking, analysis_us) = timed("Analysing the pattern", || rank(&sddmm))?;
        ranking.best()?;
        let mut built = None;
        if !options.dry_run {
            tuning::tune(&mut ranking, options, device, problem.bytes(), notes)?;
            built = Some(timed("Planning", || build(ranking.best()?))?);
        }
        let (plan, building_us) = built.unzip();
        Ok((report::Plan::new(&ranking, Some(Planning { validation_us, analysis_us, building_us })), plan))
    }
}

/// The result of a step, and the microseconds that it took.
fn timed<R>(label: &str, step: impl FnOnce() -> warpweft::Result<R>) -> Result<(R, f64)> {
    let (_progress, start) = (Progress::spinner(label), Instant::now());
    Ok((step()?, microseconds(start.elapsed())))
}

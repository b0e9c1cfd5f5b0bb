//! What the passes share: the way from a pattern to a plan.

use anyhow::Result;
use warpweft::{Algorithm, Candidate, DType, Device, Ranking, Sddmm};

use super::flags::Flags;
use super::problem::Problem;
use crate::formats::sparse::Matrix;
use crate::pattern::Validated;
use crate::{memory, report};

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
        let (validated, options) = (Validated::new(matrix, device)?, &flags.options);
        let sddmm = problem.describe(&validated.pattern).precision(options.precision());
        let sddmm = sddmm.workspace_limit(options.workspace_limit);
        // Illegal sizes are a better reason than a lack of memory. Gathering finds them without an analysis.
        if !options.dry_run && memory::admit(device, problem.bytes(), 0).is_err() {
            sddmm.clone().algorithm(Algorithm::Gather).rank(dtype, dtype, device)?;
        }
        let sddmm = flags.algorithm.forced().into_iter().fold(sddmm, Sddmm::algorithm);
        validated.plan(options, problem.bytes(), notes, || rank(&sddmm), build)
    }
}

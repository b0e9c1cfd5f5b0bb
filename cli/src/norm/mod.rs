//! `warpweft norm`.

mod flags;
mod job;
mod problem;

use anyhow::Result;
use warpweft::Element;

pub use self::flags::Flags;
use self::job::Opened;
use self::problem::Problem;
use crate::formats::npy;
use crate::operand::Operand;
use crate::options::with_element;
use crate::output::OutFile;
use crate::report::{Plan, Report};
use crate::trial::Outcome;
use crate::{memory, require, tuning};

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (options, mut notes) = (&flags.options, Vec::new());
    let (out, input) = (OutFile::requested(options, &["npy"])?, Operand::open("input", &flags.input)?);
    let (problem, device) = (Problem::new(flags, &input.shape), options.open_device()?);
    let mut ranking = problem.norm.rank(problem.pass(), T::DTYPE, T::Sum::DTYPE, &device)?;
    require!(input.shape.elements() > 0, "--input is {}, which has no values and so no statistics", input.shape);
    let (opened, limit) = (Opened::new(flags, &problem, input)?, options.workspace_limit);
    let least = ranking.candidates().iter().map(|it| it.workspace_bytes()).min().unwrap_or(0);
    require!(least <= limit, "--workspace-limit is {limit} bytes, but this normalisation needs {least}");
    ranking.retain(|candidate| candidate.workspace_bytes() <= limit);
    if options.dry_run {
        return Report::planned(&device, problem, Plan::new(&ranking, None), notes).conclude(options.json);
    }

    // A backward pass also needs room for the forward one.
    let bytes = (problem.work(&ranking.best()?.plan()?).bytes * 5.0 / 3.0) as usize;
    memory::admit(&device, bytes, ranking.best()?.workspace_bytes())?;
    tuning::tune(&mut ranking, options, &device, bytes, &mut notes)?;
    let (plan, loaded) = (ranking.best()?.plan()?.typed_mixed()?, opened.load::<T>(&mut notes)?);
    let Outcome { result, verdict, other_verdicts: other_checks, speed } = job::run(&plan, &problem, &loaded)?;

    let planned = Report::planned(&device, problem, Plan::new(&ranking, None), notes);
    let report = Report { check: Some(verdict), other_checks, speed, ..planned };
    let out = out.filter(|_| report.require_passed().is_ok()).map(|out| out.replace(|file| npy::write(file, &result)));
    Report { out: out.transpose()?, ..report }.conclude(options.json)
}

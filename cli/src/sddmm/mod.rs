//! `warpweft sddmm`.

mod flags;
mod forward;
mod gradient;
mod job;
mod problem;

use anyhow::{Context, Result};
use warpweft::Element;

pub use self::flags::Flags;
use self::flags::Pass;
use self::job::Job;
use self::problem::Problem;
use crate::formats::sparse::{self, Matrix};
use crate::formats::{mtx, npy};
use crate::operand::{Operand, Source};
use crate::options::with_element;
use crate::output::OutFile;
use crate::report::Report;
use crate::require;
use crate::trial::Outcome;

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any dense tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (options, mut notes) = (&flags.options, Vec::new());
    let out = OutFile::requested(options, if flags.pass == Pass::Forward { &["npy", "mtx"] } else { &["npy"] })?;
    let matrix = read_pattern(flags, &mut notes)?;
    let [a, b] = flags.sources([matrix.rows, matrix.columns]);
    let (a, b) = (Operand::open("matrix A", &a)?, Operand::open("matrix B", &b)?);
    let problem = Problem::new(flags, &matrix, &a.shape, &b.shape, T::DTYPE)?;
    let writes_mtx = out.as_ref().is_some_and(|out| out.has_extension("mtx"));
    require!(
        !writes_mtx || problem.batches == 1,
        "the result has {} batches, but a .mtx file holds one matrix: end --out in .npy",
        problem.batches
    );

    let device = options.open_device()?;
    let job = Job { flags, problem: &problem, matrix: &matrix, device: &device };
    let (plan, outcome) = match flags.pass {
        Pass::Forward => forward::run::<T>(&job, [a, b], &mut notes),
        Pass::A => gradient::run(&job, b, &mut notes),
        Pass::B => gradient::run(&job, a, &mut notes),
    }?;
    let planned = Report::planned(&device, problem, plan, notes);
    let Some(Outcome { result, verdict, speed, .. }) = outcome else { return planned.conclude(options.json) };
    let out = out.filter(|_| verdict.passed()).map(|out| {
        out.replace(
            |file| if writes_mtx { mtx::write(file, &matrix, &result.values) } else { npy::write(file, &result) },
        )
    });
    Report { check: Some(verdict), speed, out: out.transpose()?, ..planned }.conclude(options.json)
}

/// `--pattern` is a file or, unless a file has that very name, a tensor that is named as an operand is.
fn read_pattern(flags: &Flags, notes: &mut Vec<String>) -> Result<Matrix> {
    let path = &flags.pattern;
    let named = path.to_str().and_then(Source::named).filter(|_| !path.exists());
    let matrix = match named.map(|source| Operand::open("pattern", &source)).transpose()?.and_then(Operand::into_stored)
    {
        Some(tensor) => sparse::read_tensor(tensor, flags.request(), notes),
        None => sparse::read(path, flags.request(), notes),
    };
    matrix.with_context(|| format!("cannot read the pattern from {}", path.display()))
}

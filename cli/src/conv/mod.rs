//! `warpweft conv`.

mod dtypes;
mod flags;
mod job;
pub mod layer;
mod operands;
mod problem;

use anyhow::Result;
use serde::Serialize;
use warpweft::Element;

pub use self::dtypes::Dtypes;
pub use self::flags::{Flags, Layout, Method, Pass, Passes};
pub use self::job::Job;
pub use self::operands::Operands;
pub use self::problem::Problem;
use crate::expect::Theirs;
use crate::formats::npy;
use crate::memory;
use crate::operand::Operand;
use crate::options::with_element;
use crate::output::OutFile;
use crate::report::{Facts, Report, Rows};

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    with_element!(flags.options.dtype, run_on(flags))
}

fn run_on<T: Element>(flags: &Flags) -> Result<()> {
    let dtypes = flags.dtypes.resolve(T::DTYPE)?;
    if dtypes.result == T::DTYPE { run_as::<T, T>(flags, dtypes) } else { run_as::<T, T::Sum>(flags, dtypes) }
}

/// All that can be refused is refused before any tensor is allocated.
fn run_as<T: Element, V: Element>(flags: &Flags, dtypes: Dtypes) -> Result<()> {
    let (options, method) = (&flags.options, &flags.method);
    let out = OutFile::requested(options, &["npy"])?;
    let (input, filter) = (Operand::open("input", &flags.input)?, Operand::open("filter", &flags.filter)?);
    let layer = flags.layer(&input.shape, &filter.shape);
    let operands = Operands::open(flags, [input, filter], &layer.output()?)?;
    let layer = layer::Layer { bias_per_image: operands.has_bias_per_image(), ..layer };
    let problems = method.pass.each().iter().map(|&pass| Problem::new(&layer, pass, method, options, dtypes));
    let problems = problems.map(|problem| problem?.through(flags.through)).collect::<Result<Vec<_>>>()?;
    let theirs = flags.expect.as_ref().map(|file| Theirs::open(file, &problems[0].result())).transpose()?;

    let device = options.open_device()?;
    let jobs = problems.into_iter().map(|problem| Job::<T, V>::plan(problem, options, &device));
    let jobs = jobs.collect::<Result<Vec<_>>>()?;
    if options.dry_run {
        return conclude(jobs.into_iter().map(Job::into_report).collect(), flags);
    }
    if let [.., last] = &jobs[1..] {
        // The host keeps all three operands beside each pass's result.
        memory::admit_on_host(last.problem().bytes().saturating_mul(2), "the tensors of all passes")?;
    }

    let mut notes = Vec::new();
    // A derivative reads the input, as the filter's gradient does.
    let readers = if flags.through.is_some() { &[Pass::Data, Pass::Filter] } else { method.pass.each() };
    let tensors = operands.load(readers, dtypes, &mut notes)?;
    let theirs = theirs.map(Theirs::load).transpose()?;
    let mut reports = Vec::new();
    for job in jobs {
        let (mut report, result) = job.run(&tensors, theirs.as_ref())?;
        report.notes.append(&mut notes);
        if let Some(out) = out.as_ref().filter(|_| report.require_passed().is_ok()) {
            report.out = Some(out.replace(|file| npy::write(file, &result))?);
        }
        reports.push(report);
    }
    conclude(reports, flags)
}

/// Prints the reports, and fails if a result was wrong.
fn conclude(passes: Vec<Report<Problem>>, flags: &Flags) -> Result<()> {
    if flags.method.pass != Passes::All {
        return passes[0].conclude(flags.options.json);
    }
    let all = AllPasses { passes };
    all.print(flags.options.json)?;
    all.passes.iter().try_for_each(Report::require_passed)
}

#[derive(Serialize)]
struct AllPasses {
    passes: Vec<Report<Problem>>,
}

impl Facts for AllPasses {
    fn add_to(&self, rows: &mut Rows) {
        for (index, report) in self.passes.iter().enumerate() {
            if index > 0 {
                rows.add_block("");
            }
            report.add_to(rows);
        }
    }
}

//! `warpweft conv`.

mod dtypes;
mod flags;
mod job;
pub mod layer;
mod operands;
mod problem;

use anyhow::Result;
use serde::Serialize;
use warpweft::{DType, Element, F8E4M3, F8E5M2, bf16, f16};

pub use self::dtypes::Dtypes;
pub use self::flags::{Flags, Layout, Method, Pass, Passes};
pub use self::job::Job;
pub use self::operands::Operands;
pub use self::problem::Problem;
use crate::expect::Theirs;
use crate::formats::npy;
use crate::operand::Operand;
use crate::options::{Precision, with_element};
use crate::output::OutFile;
use crate::report::{Facts, Report, Rows};
use crate::{memory, require};

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    match flags.options.dtype {
        Precision::E4m3 => run_quantized::<F8E4M3, F8E5M2>(flags),
        Precision::E5m2 => run_quantized::<F8E5M2, F8E4M3>(flags),
        Precision::I8 => run_quantized::<i8, u8>(flags),
        Precision::U8 => run_quantized::<u8, i8>(flags),
        other => with_element!(other, run_on(flags)),
    }
}

fn run_on<T: Element>(flags: &Flags) -> Result<()> {
    let dtypes = flags.dtypes.resolve(T::DTYPE)?;
    if dtypes.result == T::DTYPE { run_as::<T, T, T>(flags, dtypes) } else { run_as::<T, T::Sum, T>(flags, dtypes) }
}

/// For an input of `T`, which has 8 bits. `Twin` is the other such type of its kind.
fn run_quantized<T: Element, Twin: Element>(flags: &Flags) -> Result<()> {
    fn with_filter<T: Element, Twin: Element, W: Element>(flags: &Flags, dtypes: Dtypes) -> Result<()> {
        match dtypes.result {
            result if result == T::DTYPE => run_as::<T, T, W>(flags, dtypes),
            result if result == Twin::DTYPE => run_as::<T, Twin, W>(flags, dtypes),
            DType::Bf16 => run_as::<T, bf16, W>(flags, dtypes),
            DType::F16 => run_as::<T, f16, W>(flags, dtypes),
            DType::F32 => run_as::<T, f32, W>(flags, dtypes),
            _ => run_as::<T, T::Sum, W>(flags, dtypes),
        }
    }

    let dtypes = flags.dtypes.resolve(T::DTYPE)?;
    require!(flags.method.pass == Passes::One(Pass::Forward), "--dtype is {}, which only --pass forward has", T::DTYPE);
    let has_floats = flags.scale.is_some() || flags.residual.is_some() || flags.activation.is_some();
    require!(
        dtypes.result != DType::I32 || !has_floats,
        "the result is i32, which takes no scale, residual or activation: name another with --out-dtype"
    );
    if dtypes.filter == T::DTYPE {
        with_filter::<T, Twin, T>(flags, dtypes)
    } else {
        with_filter::<T, Twin, Twin>(flags, dtypes)
    }
}

/// All that can be refused is refused before any tensor is allocated. The filter is of `W`.
fn run_as<T: Element, V: Element, W: Element>(flags: &Flags, dtypes: Dtypes) -> Result<()> {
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
    let tensors = operands.load::<T, V, W>(readers, dtypes, &mut notes)?;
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

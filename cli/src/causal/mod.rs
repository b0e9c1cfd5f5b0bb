//! `warpweft causal`.

mod flags;
mod job;
mod problem;

use anyhow::{Context, Result};
use serde::Serialize;
use warpweft::{CausalOperand, CausalPass, Element};

pub use self::flags::Flags;
use self::problem::Problem;
use crate::formats::npy;
use crate::operand::Operand;
use crate::options::with_element;
use crate::output::OutFile;
use crate::report::{self, Facts, Report, Rows};
use crate::trial::Outcome;
use crate::{memory, tuning};

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (options, mut notes) = (&flags.options, Vec::new());
    let out = OutFile::requested(options, &["npy"])?;
    let (input, filter) = (Operand::open("input", &flags.input)?, Operand::open("filter", &flags.filter)?);
    let problem = Problem::new(flags, &input.shape, &filter.shape)?;
    let optional = job::open_optional(flags, &problem)?;

    let (device, bytes) = (options.open_device()?, problem.work(size_of::<T>()).bytes);
    // Planning refuses a result that overlaps itself. The input is filled with distinct values, so it must not either.
    let as_result = problem.conv.memory_strides(CausalOperand::Output, problem.conv.strides_of(CausalOperand::Input)?);
    let mut ranking = problem.conv.rank(problem.pass(), T::DTYPE, T::DTYPE, &device)?;
    as_result.rank(CausalPass::Forward, T::DTYPE, T::DTYPE, &device).context("--input-strides overlap")?;
    if options.dry_run {
        return Report::planned(&device, problem, report::Plan::new(&ranking, None), notes).conclude(options.json);
    }
    let strided_bytes = ranking.best()?.plan()?.len_of(CausalOperand::Input) * size_of::<T>();
    let tensor_bytes = (bytes as usize).saturating_add(strided_bytes);
    memory::admit(&device, tensor_bytes, ranking.best()?.workspace_bytes())?;
    tuning::tune(&mut ranking, options, &device, tensor_bytes, &mut notes)?;

    let (tensors, mut loaded) = ([input.load(&mut notes)?, filter.load(&mut notes)?], [const { None }; 4]);
    for (tensor, operand) in loaded.iter_mut().zip(optional) {
        *tensor = operand.map(|operand| operand.load(&mut notes)).transpose()?;
    }
    let plan = ranking.best()?.plan()?.typed::<T>()?;
    let Outcome { result, verdict, other_verdicts, speed } =
        job::run(&plan, &problem, &tensors, &loaded, &flags.offsets)?;
    let bandwidth_share = speed.as_ref().map(|speed| 1e6 * bytes / speed.time_us / device.peak_bandwidth());
    let planned = Report::planned(&device, problem, report::Plan::new(&ranking, None), notes);
    let mut report = Report { check: Some(verdict), other_checks: other_verdicts, speed, ..planned };
    if let Some(out) = out.filter(|_| report.require_passed().is_ok()) {
        report.out = Some(out.replace(|file| npy::write(file, &result))?);
    }
    let whole = WithBandwidth { report, bandwidth_share };
    whole.print(options.json)?;
    whole.report.require_passed()
}

#[derive(Serialize)]
struct WithBandwidth {
    #[serde(flatten)]
    report: Report<Problem>,
    /// The speed, as a fraction of the peak bandwidth of the device's memory.
    bandwidth_share: Option<f64>,
}

impl Facts for WithBandwidth {
    fn add_to(&self, rows: &mut Rows) {
        self.report.add_to(rows);
        rows.add_each("bandwidth", self.bandwidth_share.map(|share| format!("{:.1}% of the peak", 100.0 * share)));
    }
}

//! What the command prints: labelled rows for people, or the same facts as JSON.

use std::fmt::{self, Display, Write as _};
use std::io::{self, ErrorKind, Write as _};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::Serialize;
use warpweft::Device;

use crate::expect::Comparison;
use crate::judge::Verdict;
use crate::timing::Speed;
use crate::trial::Verdicts;

/// Facts that print both ways.
pub trait Facts: Serialize {
    fn add_to(&self, rows: &mut Rows);

    /// Prints them on standard output.
    fn print(&self, json: bool) -> Result<()> {
        let mut rows = Rows(String::new());
        self.add_to(&mut rows);
        let text = if json { serde_json::to_string_pretty(self)? + "\n" } else { rows.0 };
        match io::stdout().write_all(text.as_bytes()) {
            // A reader such as `head` has seen all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot print the report"),
        }
    }
}

pub struct Rows(String);

impl Rows {
    /// Adds a value, of one line or more.
    pub fn add(&mut self, label: &str, value: impl Display) {
        self.add_each(label, value.to_string().lines());
    }

    /// Adds as much of a list as a reader will take in.
    fn add_first(&mut self, label: &str, values: &[impl Display]) {
        const SHOWN: usize = 12;
        self.add_each(label, values.iter().take(SHOWN));
        if values.len() > SHOWN {
            self.add("", format_args!("and {} more, which --json lists", values.len() - SHOWN));
        }
    }

    /// Adds lines that have no label, and take the whole width.
    pub fn add_block(&mut self, text: impl Display) {
        writeln!(self.0, "{text}").expect("a string takes any write");
    }

    /// Adds a line for each value, and labels the first.
    pub fn add_each(&mut self, mut label: &str, values: impl IntoIterator<Item = impl Display>) {
        for value in values {
            writeln!(self.0, "{:11}{value}", std::mem::take(&mut label)).expect("a string takes any write");
        }
    }
}

/// The report of one operation, whose problem `P` describes.
#[derive(Serialize)]
pub struct Report<P> {
    pub device: DeviceFacts,
    pub problem: P,
    pub plan: Plan,
    pub check: Option<Verdict>,
    /// Those of the results besides the main one.
    pub other_checks: Verdicts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expect: Option<Comparison>,
    pub speed: Option<Speed>,
    /// The file that was written.
    pub out: Option<String>,
    pub notes: Vec<String>,
}

impl<P: Facts> Report<P> {
    /// The report of a dry run.
    pub fn planned(device: &Device, problem: P, plan: Plan, notes: Vec<String>) -> Self {
        Self {
            device: device.into(),
            problem,
            plan,
            check: None,
            other_checks: Verdicts::new(),
            expect: None,
            speed: None,
            out: None,
            notes,
        }
    }

    /// Prints it, and fails if the result was wrong.
    pub fn conclude(&self, json: bool) -> Result<()> {
        self.print(json)?;
        self.require_passed()
    }

    pub fn require_passed(&self) -> Result<()> {
        self.check.as_ref().map_or(Ok(()), Verdict::require_passed)?;
        self.other_checks.iter().try_for_each(|(name, verdict)| verdict.require_passed().context(*name))?;
        self.expect.as_ref().map_or(Ok(()), Comparison::require_passed)
    }
}

impl<P: Facts> Facts for Report<P> {
    fn add_to(&self, rows: &mut Rows) {
        let Plan { chosen, reason, warning, candidates, refusals, planning } = &self.plan;
        rows.add("device", &self.device);
        self.problem.add_to(rows);
        rows.add("kernel", format_args!("{}\n{}, chosen as {reason}", chosen.kernel, chosen.algorithm));
        rows.add_each("warning", warning);
        rows.add("workspace", ByteSize(chosen.workspace_bytes as u64));
        rows.add_each("planning", planning);
        if self.check.is_none() || chosen.measured_us.is_some() {
            rows.add_first("candidates", candidates);
            rows.add_first("refusals", refusals);
        }
        if let Some(verdict) = &self.check {
            rows.add("check", verdict);
        }
        for (name, verdict) in &self.other_checks {
            rows.add("also", format_args!("{name} {verdict}"));
        }
        rows.add_each("expect", &self.expect);
        rows.add_each("speed", &self.speed);
        rows.add_each("wrote", &self.out);
        rows.add_each("note", &self.notes);
    }
}

#[derive(Serialize)]
pub struct DeviceFacts {
    /// What `--device` calls it.
    id: String,
    pub name: String,
    emulated: bool,
    arch: String,
    tier: String,
    multiprocessors: u32,
    l2_bytes: usize,
    memory_bytes: Option<usize>,
    /// The CUDA version that the driver supports.
    pub driver: Option<String>,
    /// What that driver rules out.
    limitations: Vec<String>,
}

impl From<&Device> for DeviceFacts {
    fn from(device: &Device) -> Self {
        Self {
            id: device.to_string(),
            name: device.name().into(),
            emulated: device.ordinal().is_none(),
            arch: device.arch().to_string(),
            tier: device.tier().to_string(),
            multiprocessors: device.multiprocessors(),
            l2_bytes: device.l2_bytes(),
            memory_bytes: device.memory_bytes(),
            driver: device.driver_version().map(|(major, minor)| format!("{major}.{minor}")),
            limitations: device.limitations().into(),
        }
    }
}

impl Display for DeviceFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, name, arch, tier, multiprocessors, .. } = self;
        match self.memory_bytes {
            Some(bytes) => write!(f, "{id}, {name} ({arch}, {})", ByteSize(bytes as u64))?,
            None => write!(f, "{id}, on the CPU")?,
        }
        write!(f, ", {multiprocessors} multiprocessors, kernels up to {tier}")?;
        self.limitations.iter().try_for_each(|limitation| write!(f, "\n  {limitation}"))
    }
}

/// What the planner chose, and from what.
#[derive(Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub chosen: Candidate,
    reason: String,
    /// Why it is far slower than its problem deserves, and what would help.
    pub warning: Option<String>,
    candidates: Vec<Candidate>,
    refusals: Vec<Refusal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    planning: Option<Planning>,
}

impl Plan {
    /// The first of the candidates was chosen.
    pub fn new(ranking: &warpweft::Ranking<impl warpweft::Candidate>, planning: Option<Planning>) -> Self {
        let candidates = ranking.candidates().iter().map(|candidate| Candidate {
            kernel: candidate.to_string(),
            algorithm: candidate.algorithm().to_string(),
            workspace_bytes: candidate.workspace_bytes(),
            estimated_us: microseconds(candidate.estimated_time()),
            measured_us: candidate.measured_time().map(microseconds),
        });
        let refusals = ranking.refusals().iter().map(Refusal::from).collect();
        Self { refusals, planning, ..Self::among(candidates.collect()) }
    }

    /// The first of the `candidates` was chosen, and nothing declined.
    pub fn among(candidates: Vec<Candidate>) -> Self {
        let timed = candidates.iter().filter(|candidate| candidate.measured_us.is_some()).count();
        let reason = match (candidates.len(), timed) {
            (1, _) => "the only candidate".into(),
            (count, 0) => format!("the best estimate of {count} candidates"),
            (count, _) => format!("the fastest of {timed} timed, out of {count} candidates"),
        };
        Self { chosen: candidates[0].clone(), reason, warning: None, candidates, refusals: Vec::new(), planning: None }
    }

    pub fn with_warning(self, warning: Option<String>) -> Self {
        Self { warning, ..self }
    }
}

/// The time on the host's clock that each step from a sparse pattern to its plan took.
#[derive(Serialize)]
pub struct Planning {
    pub validation_us: f64,
    pub analysis_us: f64,
    /// Of the tables, and of loading the kernels. A dry run does neither.
    pub building_us: Option<f64>,
}

impl Display for Planning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [validation, analysis] = [self.validation_us, self.analysis_us].map(|time| time / 1e3);
        write!(f, "{validation:.2} ms to validate the pattern, {analysis:.2} ms to analyse it")?;
        self.building_us.map_or(Ok(()), |time| write!(f, ", {:.2} ms to build the plan", time / 1e3))
    }
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[derive(Clone, Serialize)]
pub struct Candidate {
    pub kernel: String,
    pub algorithm: String,
    pub workspace_bytes: usize,
    pub estimated_us: f64,
    pub measured_us: Option<f64>,
}

impl Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.kernel)?;
        if let Some(time) = self.measured_us {
            write!(f, "measured {time:.1} µs, ")?;
        }
        write!(f, "estimated {:.1} µs, workspace {}", self.estimated_us, ByteSize(self.workspace_bytes as u64))
    }
}

#[derive(Serialize)]
struct Refusal {
    kernel: String,
    reason: String,
}

impl From<&warpweft::Refusal> for Refusal {
    fn from(refusal: &warpweft::Refusal) -> Self {
        Self { kernel: refusal.kernel.clone(), reason: refusal.reason.clone() }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kernel, self.reason)
    }
}

//! `warpweft norm`.

mod flags;
mod job;
mod problem;
mod producer;

use anyhow::Result;
use warpweft::{Candidate, ConvNorm, ConvNormCandidate, Device, Element, NormCandidate, Ranking};

pub use self::flags::Flags;
use self::job::Opened;
use self::problem::Problem;
use self::producer::Producer;
use crate::operand::Operand;
use crate::options::with_element;
use crate::output::OutFile;
use crate::report::{Plan, Report};
use crate::{memory, require, tuning};

pub fn run(flags: &Flags) -> Result<()> {
    flags.refuse_unsupported()?;
    with_element!(flags.options.dtype, run_as(flags))
}

/// All that can be refused is refused before any tensor is allocated.
fn run_as<T: Element>(flags: &Flags) -> Result<()> {
    let (out, input) = (OutFile::requested(&flags.options, &["npy"])?, Operand::open("input", &flags.input)?);
    let filter = flags.filter.as_ref().map(|source| Operand::open("filter", source)).transpose()?;
    let producer = filter.as_ref().map(|filter| Producer::new(flags, &input.shape, &filter.shape)).transpose()?;
    let (problem, device) = (Problem::new(flags, &input.shape, producer), flags.options.open_device()?);
    let ranking = problem.norm.rank(problem.pass(), T::DTYPE, T::Sum::DTYPE, &device)?;
    require!(input.shape.elements() > 0, "--input is {}, which has no values and so no statistics", input.shape);
    let alone = ranking.best()?.clone();
    let request = Request { flags, opened: Opened::new(flags, &problem, input, filter)?, problem, device, out };
    match &request.problem.convolution {
        None => request.run::<T, _>(ranking, |best| (best, None)),
        Some(producer) => {
            let both = ConvNorm::new(producer.conv.clone(), request.problem.norm.clone());
            let ranking = both.rank(T::DTYPE, T::Sum::DTYPE, &request.device)?;
            request.run::<T, _>(ranking, |best| (alone.clone(), Some(best)))
        }
    }
}

struct Request<'a> {
    flags: &'a Flags,
    problem: Problem,
    opened: Opened,
    device: Device,
    out: Option<OutFile>,
}

impl Request<'_> {
    /// `parts` turns a candidate into one of the normalisation alone, and any with the convolution, which runs instead.
    fn run<T: Element, C: Candidate>(
        self,
        mut ranking: Ranking<C>,
        parts: impl Fn(C) -> (NormCandidate, Option<ConvNormCandidate>),
    ) -> Result<()> {
        let Self { flags: Flags { options, .. }, problem, opened, device, out } = self;
        let (mut notes, limit) = (Vec::new(), options.workspace_limit);
        let least = ranking.candidates().iter().map(|it| it.workspace_bytes()).min().unwrap_or(0);
        require!(least <= limit, "--workspace-limit is {limit} bytes, but this normalisation needs {least}");
        ranking.retain(|candidate| candidate.workspace_bytes() <= limit);
        if options.dry_run {
            return Report::planned(&device, problem, Plan::new(&ranking, None), notes).conclude(options.json);
        }

        // A backward pass, or the first run of a convolution, also needs room for a forward pass.
        let bytes = (problem.work(&parts(ranking.best()?.clone()).0.plan()?).bytes * 5.0 / 3.0) as usize;
        memory::admit(&device, bytes, ranking.best()?.workspace_bytes())?;
        tuning::tune(&mut ranking, options, &device, bytes, &mut notes)?;
        let ((alone, joined), loaded) = (parts(ranking.best()?.clone()), opened.load::<T>(&mut notes)?);
        let outcome = job::run(&alone.plan()?.typed_mixed()?, joined.as_ref(), &problem, &loaded)?;
        outcome.conclude(Report::planned(&device, problem, Plan::new(&ranking, None), notes), out, options.json)
    }
}

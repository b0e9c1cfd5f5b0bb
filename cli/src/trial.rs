//! What every pass does alike once its operands are on the device: it runs, and its results are judged and timed.

use std::collections::BTreeMap;

use anyhow::Result;
use warpweft::reference::Expected;
use warpweft::{Buffer, Element, Stream};

use crate::formats::npy;
use crate::judge::{self, Verdict};
use crate::output::OutFile;
use crate::report::{Facts, Report};
use crate::tensor::{Shape, Tensor};
use crate::timing::{self, Speed, Work};
use crate::transfer;

/// A tensor that a pass writes, and what it should then hold.
pub struct Output<'a, T> {
    pub buffer: Buffer<T>,
    shape: Shape,
    strides: Vec<usize>,
    reference: Box<dyn Fn(usize) -> Expected + Sync + 'a>,
    reference_cost: usize,
}

impl<'a, T: Element> Output<'a, T> {
    /// It starts as NaN, and is packed on the device with these `strides`.
    ///
    /// The `reference` takes a logical index, and costs as much as summing `reference_cost` products.
    pub fn new(
        stream: &Stream,
        shape: &Shape,
        strides: &[usize],
        reference_cost: usize,
        reference: impl Fn(usize) -> Expected + Sync + 'a,
    ) -> Result<Self> {
        let buffer = transfer::poisoned(stream, shape.elements())?;
        Ok(Self {
            buffer,
            shape: shape.clone(),
            strides: strides.into(),
            reference: Box::new(reference),
            reference_cost,
        })
    }

    fn check(&self, stream: &Stream) -> Result<(Tensor<T>, Verdict)> {
        let result = transfer::download(stream, &self.buffer, self.shape.clone(), &self.strides)?;
        let verdict = judge::judge(&result, self.reference_cost, &self.reference);
        Ok((result, verdict))
    }
}

/// Verdicts, by the names of their results.
pub type Verdicts = BTreeMap<&'static str, Verdict>;

/// The results of a pass besides its main one: `()`, a [`Named`] one, or an option, an array or a pair of such.
pub trait Others {
    fn check(&self, stream: &Stream, verdicts: &mut Verdicts) -> Result<()>;
}

/// A result, and its key in the report.
pub struct Named<'a, T>(pub &'static str, pub Output<'a, T>);

impl<T> Named<'_, T> {
    pub fn buffer(&mut self) -> &mut Buffer<T> {
        &mut self.1.buffer
    }
}

impl<T: Element> Others for Named<'_, T> {
    fn check(&self, stream: &Stream, verdicts: &mut Verdicts) -> Result<()> {
        verdicts.insert(self.0, self.1.check(stream)?.1);
        Ok(())
    }
}

impl Others for () {
    fn check(&self, _: &Stream, _: &mut Verdicts) -> Result<()> {
        Ok(())
    }
}

impl<O: Others> Others for Option<O> {
    fn check(&self, stream: &Stream, verdicts: &mut Verdicts) -> Result<()> {
        self.iter().try_for_each(|other| other.check(stream, verdicts))
    }
}

impl<O: Others, const N: usize> Others for [O; N] {
    fn check(&self, stream: &Stream, verdicts: &mut Verdicts) -> Result<()> {
        self.iter().try_for_each(|other| other.check(stream, verdicts))
    }
}

impl<A: Others, B: Others> Others for (A, B) {
    fn check(&self, stream: &Stream, verdicts: &mut Verdicts) -> Result<()> {
        self.0.check(stream, verdicts)?;
        self.1.check(stream, verdicts)
    }
}

/// A pass that is ready to run.
pub struct Trial<'a> {
    pub stream: &'a Stream,
    pub work: Work,
}

/// The results of a pass's first run, and on a GPU the speed of later ones.
pub struct Outcome<T> {
    /// The main result.
    pub result: Tensor<T>,
    pub verdict: Verdict,
    pub other_verdicts: Verdicts,
    pub speed: Option<Speed>,
}

impl<T: Element> Outcome<T> {
    /// Adds itself to the report of its plan, writes the main result to `out` if all were right, and prints the report.
    pub fn conclude<P: Facts>(self, planned: Report<P>, out: Option<OutFile>, json: bool) -> Result<()> {
        let Self { result, verdict, other_verdicts, speed } = self;
        let report = Report { check: Some(verdict), other_checks: other_verdicts, speed, ..planned };
        let out =
            out.filter(|_| report.require_passed().is_ok()).map(|out| out.replace(|file| npy::write(file, &result)));
        Report { out: out.transpose()?, ..report }.conclude(json)
    }
}

impl Trial<'_> {
    /// `run` writes the `main` result and the `others`, which may differ in type.
    pub fn run<T: Element, O: Others>(
        &self,
        mut main: Output<T>,
        mut others: O,
        run: impl Fn(&mut Buffer<T>, &mut O) -> warpweft::Result<()>,
    ) -> Result<Outcome<T>> {
        timing::run_once(self.stream, || run(&mut main.buffer, &mut others))?;
        let ((result, verdict), mut other_verdicts) = (main.check(self.stream)?, Verdicts::new());
        others.check(self.stream, &mut other_verdicts)?;
        let speed = timing::measure(self.stream, self.work, || run(&mut main.buffer, &mut others))?;
        Ok(Outcome { result, verdict, other_verdicts, speed })
    }
}

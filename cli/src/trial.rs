//! What every pass does alike once its operands are on the device: it runs, and its result is fetched, timed and judged.

use anyhow::Result;
use warpweft::reference::Expected;
use warpweft::{Buffer, Element, Stream};

use crate::judge::{self, Verdict};
use crate::tensor::{Shape, Tensor};
use crate::timing::{self, Speed, Work};
use crate::transfer;

/// A pass that is ready to run.
pub struct Trial<'a> {
    pub stream: &'a Stream,
    /// The result's shape.
    pub shape: &'a Shape,
    /// The result's strides on the device, where it is packed.
    pub strides: &'a [usize],
    pub work: Work,
    /// What the reference spends on one element of the result, in products.
    pub reference_cost: usize,
}

/// The result of a pass's first run, and on a GPU the speed of later ones.
pub struct Outcome<T> {
    pub result: Tensor<T>,
    pub verdict: Verdict,
    pub speed: Option<Speed>,
}

impl Trial<'_> {
    /// `run` writes the result, over any `start` that it adds to. The `reference` takes a logical index.
    pub fn run<T: Element>(
        &self,
        start: Option<Buffer<T>>,
        run: impl Fn(&mut Buffer<T>) -> warpweft::Result<()>,
        reference: impl Fn(usize) -> Expected,
    ) -> Result<Outcome<T>> {
        let &Self { stream, shape, strides, work, reference_cost } = self;
        let mut buffer = start.map_or_else(|| transfer::poisoned(stream, shape.elements()), Ok)?;
        timing::run_once(stream, || run(&mut buffer))?;
        let result = transfer::download(stream, &buffer, shape.clone(), strides)?;
        let speed = timing::measure(stream, work, || run(&mut buffer))?;
        Ok(Outcome { verdict: judge::judge(&result, reference_cost, reference), result, speed })
    }
}

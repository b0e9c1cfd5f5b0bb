//! `--expect`: comparing a result with another library's, element by element.

use std::fmt;

use anyhow::{Result, bail};
use serde::Serialize;
use warpweft::reference::{Expected, norm_tolerance};
use warpweft::{DType, Element};

use crate::operand::{Operand, Source};
use crate::tensor::{Shape, Tensor};
use crate::{memory, require};

/// How many norm tolerances of the operands' type two elements may differ by, relative to their size and the typical one. The
/// other library may have started from operands that were not rounded to that type, which the reference knows nothing of.
const TOLERANCES: f64 = 10.0;

/// The fewest elements that show their typical size.
const LEAST_SLICE: usize = 64;

/// The other library's result, opened or loaded.
pub struct Theirs<V = Vec<f64>> {
    name: String,
    values: V,
}

impl Theirs<Operand> {
    pub fn open(source: &Source, shape: &Shape) -> Result<Self> {
        let values = Operand::open("expected result", source)?;
        require!(
            values.shape == *shape,
            "--expect has the shape {}, but must have the result's, {shape}",
            values.shape
        );
        Ok(Self { name: source.to_string(), values })
    }

    pub fn load(self) -> Result<Theirs> {
        memory::admit_on_host(self.values.shape.elements().saturating_mul(size_of::<f64>()), "the expected values")?;
        Ok(Theirs { name: self.name, values: self.values.load(&mut Vec::new())?.values })
    }
}

impl Theirs {
    /// Elements that are not close may still agree, if they are no further apart than two right results can be.
    pub fn compare<T: Element>(
        &self,
        result: &Tensor<T>,
        operands: DType,
        reference: impl Fn(usize) -> Expected,
    ) -> Comparison {
        let pairs = || result.values.iter().map(|ours| ours.to_f64()).zip(self.values.iter().copied());
        let (mut norm, mut difference_norm, mut largest_difference) = (0.0f64, 0.0f64, 0.0f64);
        for (ours, theirs) in pairs().filter(|(ours, theirs)| (ours - theirs).is_finite()) {
            (norm, difference_norm) = (norm.hypot(theirs), difference_norm.hypot(ours - theirs));
            largest_difference = largest_difference.max((ours - theirs).abs());
        }
        let (tolerance, len) = (TOLERANCES * norm_tolerance(operands), self.values.len());
        // One loud image must not hide the errors of a quiet one.
        let slice_len = Some(len / result.shape[0].max(1)).filter(|&each| each >= LEAST_SLICE).unwrap_or(len.max(1));
        let typical: Vec<_> = self.values.chunks(slice_len).map(root_mean_square).collect();

        let first_different = pairs().enumerate().find_map(|(index, (result, theirs))| {
            let difference = (result - theirs).abs();
            let is_within = |bound: f64| difference.is_finite() && difference <= bound;
            let is_same = result == T::from_f64(theirs).to_f64() || (result.is_nan() && theirs.is_nan());
            let exact = (!is_same && !is_within(tolerance * (theirs.abs() + typical[index / slice_len])))
                .then(|| reference(index))?;
            (!is_within(2.0 * exact.bound())).then(|| (index, result, theirs, exact.value()))
        });
        let first_different = first_different.map(|(index, ours, theirs, reference)| Difference {
            position: result.shape.position(index),
            result: ours,
            theirs,
            reference,
        });
        let norm_difference = if difference_norm == 0.0 { 0.0 } else { difference_norm / norm };
        let (file, passed) = (self.name.clone(), first_different.is_none());
        Comparison { file, passed, norm_difference, largest_difference, first_different }
    }
}

fn root_mean_square(values: &[f64]) -> f64 {
    values.iter().filter(|value| value.is_finite()).fold(0.0, |norm, &value| value.hypot(norm))
        / (values.len() as f64).sqrt()
}

#[derive(Serialize)]
pub struct Comparison {
    file: String,
    passed: bool,
    /// ‖ours − theirs‖ / ‖theirs‖, over the elements that are finite in both.
    norm_difference: f64,
    largest_difference: f64,
    first_different: Option<Difference>,
}

#[derive(Serialize)]
struct Difference {
    position: Vec<usize>,
    result: f64,
    theirs: f64,
    reference: f64,
}

impl Comparison {
    /// An error that names the first element that differs, if there is one.
    pub fn require_passed(&self) -> Result<()> {
        let Some(Difference { position, result, theirs, reference }) = &self.first_different else { return Ok(()) };
        bail!(
            "the result differs from {}: at {position:?} it is {result:e}, the file has {theirs:e}, and the f64 \
             reference gives {reference:e}",
            self.file
        )
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, norm_difference, largest_difference, .. } = self;
        let outcome = if self.passed { "agrees with" } else { "DIFFERS from" };
        write!(f, "{outcome} {file}: norm difference {norm_difference:.2e}, largest {largest_difference:.2e}")
    }
}

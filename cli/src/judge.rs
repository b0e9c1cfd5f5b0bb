//! Comparing a result with the reference, element by element.

use std::fmt;

use anyhow::{Result, bail};
use rayon::prelude::*;
use serde::Serialize;
use warpweft::Element;
use warpweft::reference::Expected;

use crate::progress::Progress;
use crate::tensor::{Shape, Tensor};

/// The products that the reference may sum, which takes one core about a second.
const BUDGET: usize = 1 << 28;
/// The bounds on a sample's size, whatever an element costs.
const SAMPLE: (usize, usize) = (1 << 9, 1 << 20);

#[derive(Clone, Default, Serialize)]
pub struct Verdict {
    passed: bool,
    elements: usize,
    checked: usize,
    wrong: usize,
    /// The checked elements that are NaN only because a kernel may spread one, and so say nothing of it.
    spread_nans: usize,
    /// ‖result − reference‖ / ‖reference‖, over the checked elements that are finite.
    norm_error: f64,
    /// The largest error among those, as a fraction of its element's bound.
    worst_of_bound: f64,
    first_wrong: Option<Mismatch>,
}

#[derive(Clone, Serialize)]
struct Mismatch {
    position: Vec<usize>,
    result: f64,
    expected: f64,
    bound: f64,
}

/// Judges every element, or a sample if that would take long.
///
/// `reference` takes a logical index, and costs as much as summing `cost` products.
pub fn judge<T: Element>(result: &Tensor<T>, cost: usize, reference: impl Fn(usize) -> Expected + Sync) -> Verdict {
    let (elements, affordable) = (result.values.len(), (BUDGET / cost.max(1)).clamp(SAMPLE.0, SAMPLE.1));
    let indices = if elements <= affordable { (0..elements).collect() } else { sample(result, affordable) };

    let progress = Progress::bar("Checking", indices.len());
    let expected: Vec<_> = indices.par_iter().map(|&index| reference(index)).inspect(|_| progress.advance(1)).collect();
    let mut verdict = Verdict { elements, checked: indices.len(), ..Verdict::default() };
    let (mut error_norm, mut reference_norm) = (0.0f64, 0.0f64);
    for (index, expected) in indices.into_iter().zip(expected) {
        let actual = result.values[index].to_f64();
        let (value, bound) = (expected.saturated().value(), expected.saturated().bound());
        if !expected.admits(actual) {
            verdict.wrong += 1;
            let mismatch =
                || Mismatch { position: result.shape.position(index), result: actual, expected: value, bound };
            verdict.first_wrong.get_or_insert_with(mismatch);
        }
        verdict.spread_nans += usize::from(actual.is_nan() && value.is_finite() && expected.admits(actual));
        let error = (actual - value).abs();
        if error.is_finite() {
            // Squares of f64 data could overflow or vanish.
            (error_norm, reference_norm) = (error_norm.hypot(error), reference_norm.hypot(value));
            verdict.worst_of_bound = verdict.worst_of_bound.max(error / bound);
        }
    }
    let norm_error = if error_norm == 0.0 { 0.0 } else { error_norm / reference_norm };
    Verdict { passed: verdict.wrong == 0, norm_error, ..verdict }
}

/// About `count` distinct indices, in order. They favour the places where kernels go wrong: padding, partial tiles and
/// channel tails all lie at the ends of some axis.
fn sample<T: Element>(result: &Tensor<T>, count: usize) -> Vec<usize> {
    let Tensor { shape, values } = result;
    let (rank, mut random) = (shape.len(), fastrand::Rng::with_seed(0));
    let mut indices = edges(shape, count / 4);
    for face in (0..2 * rank).cycle().take(count / 4) {
        indices.push(
            shape.index(|axis, size| if axis == face / 2 { face % 2 * (size - 1) } else { random.usize(..size) }),
        );
    }
    indices.extend((0..count / 2).map(|_| random.usize(..values.len())));
    // An element that was never written is NaN, wherever it lies.
    indices.extend((0..values.len()).filter(|&index| !values[index].to_f64().is_finite()).take(count / 4));
    indices.sort_unstable();
    indices.dedup();
    indices
}

/// Every corner, and the lines that join them, thinned evenly to about `count` points.
fn edges(shape: &Shape, count: usize) -> Vec<usize> {
    let corners = 1usize << shape.len();
    let step = (shape.iter().sum::<usize>() * corners / 2).div_ceil(count);
    let mut indices = Vec::new();
    for corner in 0..corners {
        let end = |axis: usize, size: usize| (corner >> axis & 1) * (size - 1);
        indices.push(shape.index(end));
        for along in (0..shape.len()).filter(|axis| corner >> axis & 1 == 0) {
            let point = |at| shape.index(|axis, size| if axis == along { at } else { end(axis, size) });
            indices.extend((0..shape[along]).step_by(step).map(point));
        }
    }
    indices
}

impl Verdict {
    pub fn passed(&self) -> bool {
        self.passed
    }

    /// An error that names the first wrong element, if there is one.
    pub fn require_passed(&self) -> Result<()> {
        let Some(Mismatch { position, result, expected, bound }) = &self.first_wrong else { return Ok(()) };
        bail!(
            "the result is out of tolerance in {} of the {} elements checked: the one at {position:?} is {result:e}, \
             but should be within {bound:.1e} of {expected:e}",
            self.wrong,
            self.checked
        )
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { elements, checked, wrong, norm_error, worst_of_bound, .. } = self;
        let outcome = if self.passed { "passed".into() } else { format!("FAILED, with {wrong} wrong") };
        let extent = if checked == elements { "all".into() } else { format!("a sample of {checked} of the") };
        writeln!(f, "{outcome}, on {extent} {elements} elements")?;
        write!(f, "norm error {norm_error:.2e}; the worst element is at {worst_of_bound:.2} of its bound")?;
        match self.spread_nans {
            0 => Ok(()),
            count => write!(f, "\n{count} are NaN only as the kernel spreads an operand's, which --strict limits"),
        }
    }
}

#[cfg(test)]
mod tests {
    use warpweft::{Conv, reference::Convolution};

    use super::*;

    const SHAPE: [usize; 4] = [3, 5, 40, 30];
    /// A cost that leaves room for a sample of 4096.
    const COSTLY: usize = BUDGET >> 12;

    /// Judges a convolution that copies an input of ones, after setting the given elements of its result to `value`.
    fn judge_copy(cost: usize, spoiled: &[[usize; 4]], value: f32) -> Verdict {
        let shape = Shape(SHAPE.into());
        let (ones, conv) = (vec![1.0f32; shape.elements()], Conv::new(SHAPE, [5, 1, 1, 1]).groups(5));
        let reference = Convolution::new(&conv, warpweft::Pass::Forward, [&ones, &ones[..5]]).unwrap();
        let mut result = Tensor { shape, values: ones.clone() };
        for position in spoiled {
            result.values[result.shape.index(|axis, _| position[axis])] = value;
        }
        judge(&result, cost, |index| reference.at(index))
    }

    #[test]
    fn one_wrong_element_fails_although_the_norm_hides_it() {
        assert!(judge_copy(1, &[], 0.0).require_passed().is_ok());
        let verdict = judge_copy(1, &[[1, 2, 3, 4]], 1.001);
        assert!(!verdict.passed() && verdict.checked == verdict.elements);
        assert!((7e-6..8e-6).contains(&verdict.norm_error), "{}", verdict.norm_error);
        assert!(verdict.require_passed().unwrap_err().to_string().contains("the one at [1, 2, 3, 4] is 1.001"));
    }

    #[test]
    fn a_sample_holds_the_whole_border_of_the_last_plane() {
        let plane = (0..40).flat_map(|row| (0..30).map(move |column| [2, 4, row, column]));
        let border: Vec<_> = plane.filter(|[.., row, column]| row % 39 == 0 || column % 29 == 0).collect();
        let verdict = judge_copy(COSTLY, &border, 0.0);
        assert!(verdict.checked <= 4096);
        assert_eq!(verdict.wrong, border.len());
    }

    #[test]
    fn the_smallest_sample_holds_every_corner_and_any_unwritten_element() {
        let corners: Vec<_> = (0..16).map(|bits| [0, 1, 2, 3].map(|i| (bits >> i & 1) * (SHAPE[i] - 1))).collect();
        assert_eq!(judge_copy(usize::MAX, &corners, 0.0).wrong, 16);
        assert_eq!(judge_copy(usize::MAX, &[[1, 2, 17, 11]], f32::NAN).wrong, 1);
    }
}

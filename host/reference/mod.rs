//! The right answers, from plain f64 loops that share no index arithmetic with the kernels.
//!
//! ```
//! use warpweft::{Pass, Conv, reference::Convolution};
//!
//! let (x, w) = ([1.0f32, 2.0, 3.0], [1.0, -1.0]);
//! let reference = Convolution::new(&Conv::new([1, 1, 3], [1, 1, 2]), Pass::Forward, [&x, &w])?;
//! assert_eq!(reference.at(1).value(), -1.0);
//! assert!(reference.at(1).admits(-1.000_000_1) && !reference.at(1).admits(-1.001));
//! # Ok::<(), warpweft::Error>(())
//! ```

mod activation;
mod attention;
mod causal;
mod conv;
mod norm;
mod places;

use warpweft_kernels::gemm::mainloop::wgmma::fp8::PROMOTION_TERMS;

pub use self::attention::{SparseAttention, softmax, softmax_gradient};
pub use self::causal::CausalConvolution;
pub use self::conv::Convolution;
pub use self::norm::Normalization;
use crate::prelude::{MAX_CHAIN_TERMS, sum_type};
use crate::{DType, Precision};

/// The most that ‖result − reference‖ / ‖reference‖ may be, for random operands and a few hundred outputs or more.
///
/// For FP8 it is that of a result of the type. For integers it is 0, against a reference that is rounded as they are.
pub fn norm_tolerance(dtype: DType) -> f64 {
    Limits::of(dtype).norm
}

/// As [`norm_tolerance`], for f32 operands that may be rounded to TF32.
pub const TF32_NORM_TOLERANCE: f64 = 1e-3;

/// As [`norm_tolerance`], for the sums of FP8 operands, before they are rounded to a result of fewer bits than f32.
pub const FP8_NORM_TOLERANCE: f64 = 1e-3;

struct Limits {
    norm: f64,
    /// The relative error of rounding to the type.
    rounding: f64,
    /// The absolute error of rounding near zero, where results may be flushed.
    underflow: f64,
    largest: f64,
    /// The least and the greatest result, if the type saturates there.
    range: Option<[f64; 2]>,
    /// The error of sums, relative to the sum of their terms' magnitudes.
    arithmetic: f64,
}

impl Limits {
    fn of(dtype: DType) -> Self {
        let single = f64::from(f32::MIN_POSITIVE);
        let (norm, significand_bits, underflow, largest, arithmetic) = match dtype {
            DType::Bf16 => (2.5e-3, 8, single, crate::bf16::MAX.into(), 1e-5),
            DType::F16 => (3e-4, 11, 0.5f64.powi(25), crate::f16::MAX.into(), 1e-5),
            DType::F32 => (1e-5, 24, single, f32::MAX.into(), 1e-5),
            DType::F64 => (1e-13, 53, f64::MIN_POSITIVE, f64::MAX, 1e-13),
            DType::E4m3 => (3.2e-2, 4, 0.5f64.powi(10), 448.0, 1e-5),
            DType::E5m2 => (6.4e-2, 3, 0.5f64.powi(17), 57344.0, 1e-5),
            DType::I8 => (0.0, i32::MAX, 0.5, i8::MAX.into(), 1e-6),
            DType::U8 => (0.0, i32::MAX, 0.5, u8::MAX.into(), 1e-6),
            DType::I32 => (0.0, i32::MAX, 0.0, i32::MAX.into(), 0.0),
            other => unreachable!("{other} has no tolerance"),
        };
        let range = match dtype {
            DType::E4m3 | DType::E5m2 => Some([-largest, largest]),
            DType::I8 | DType::U8 => Some([largest - 255.0, largest]),
            _ => None,
        };
        Self { norm, rounding: 0.5f64.powi(significand_bits), underflow, largest, range, arithmetic }
    }
}

/// One exact output, and how far a right result may lie from it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expected {
    dtype: DType,
    value: f64,
    /// What the arithmetic may lose, before the result is rounded to its type.
    slack: f64,
    /// Whether a kernel may multiply an infinity or a NaN by a zero that is no term of the sum, and so give NaN.
    may_be_spoiled: bool,
}

impl Expected {
    /// A sum of products of `dtype`.
    fn sum(dtype: DType, precision: Precision, total: &Total) -> Self {
        let Total { magnitude, terms, underflows, largest_operand, operand_growth, may_be_spoiled, .. } = *total;
        if dtype.size() == 1 {
            return Self::quantized_sum(dtype, total);
        }
        let rounds = dtype == DType::F32 && precision == Precision::Tf32;
        let arithmetic = if rounds { TF32_NORM_TOLERANCE } else { Limits::of(dtype).arithmetic };
        // Tensor cores truncate as they add, by up to 3/4 of the running sum's last place for each term. That mounts up
        // if the terms have one sign. Otherwise the running sum is far below the magnitude, and the losses cancel.
        let of_one_sign = 0.75 * total.value().abs();
        let running = match dtype.size() {
            2 => of_one_sign.max(magnitude / 16.0),
            _ if rounds => of_one_sign,
            _ => 0.0,
        };
        let drift = terms.min(MAX_CHAIN_TERMS as usize) as f64 * f64::from(f32::EPSILON) * running;
        // A product may underflow, which matters if the sum is then scaled up.
        let least = if sum_type(dtype) == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        // An operand near zero may lose its last bits, which matters if the other one is large. 3xTF32 drops 4 of
        // f32's 23, and TF32 drops 13. These are the exponents of that error, relative to the least normal number.
        let quantum = match dtype {
            _ if precision == Precision::Strict => None,
            DType::F64 => Some(-52),
            DType::F32 if !rounds => Some(4 - 23),
            _ => Some(13 - 23),
        };
        let operand_error = quantum.map_or(0.0, |exponent| least * 2f64.powi(exponent) * (1.0 + operand_growth));
        let near_zero = least * (terms as f64 + underflows) + operand_error * largest_operand * terms as f64;
        Self { dtype, value: total.value(), slack: arithmetic * magnitude + drift + near_zero, may_be_spoiled }
    }

    /// A sum of products of 8-bit operands, in the type of their sums.
    fn quantized_sum(dtype: DType, total: &Total) -> Self {
        /// What Hopper may drop of each product, relative to the largest term since the last promotion, or to their sum.
        const TRUNCATION: f64 = 1.0 / (1 << 13) as f64;
        /// A subnormal operand is aligned as if it were at most this large.
        const LEAST_NORMAL: f64 = 1.0 / 64.0;
        let Total { magnitude, terms, largest_operand, may_be_spoiled, .. } = *total;
        // Each instruction truncates its sum too.
        let chain = terms.min(PROMOTION_TERMS as usize) as f64 * (1.0 + 1.0 / 16.0);
        let lost = TRUNCATION * (chain * magnitude + terms as f64 * LEAST_NORMAL * largest_operand);
        let dtype = sum_type(dtype);
        Self { dtype, value: total.value(), slack: if dtype == DType::I32 { 0.0 } else { lost }, may_be_spoiled }
    }

    /// The sum of the products of these pairs, which are values of `dtype`: an entry of an SDDMM, or an element of a
    /// sparse-times-dense product.
    pub fn dot(dtype: DType, precision: Precision, pairs: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let mut total = Total::default();
        pairs.into_iter().for_each(|(a, b)| total.add(a, b));
        Self::sum(dtype, precision, &total)
    }

    /// The same value, for a result that is stored in another type than its operands.
    pub fn stored_as(self, dtype: DType) -> Self {
        // An exact sum passes through an f32 on its way to any other type.
        let is_converted = self.dtype == DType::I32 && dtype != DType::I32;
        Self { dtype, slack: self.slack + if is_converted { 1e-6 * self.value.abs() } else { 0.0 }, ..self }
    }

    /// This, brought within the range of its type if that saturates, as 8-bit types do. [`Self::admits`] does so by itself.
    pub fn saturated(self) -> Self {
        let range = Limits::of(self.dtype).range;
        Self { value: range.map_or(self.value, |[least, most]| self.value.clamp(least, most)), ..self }
    }

    /// The exact value.
    pub fn value(self) -> f64 {
        self.value
    }

    /// This times `factor`.
    pub fn scaled(self, factor: f64) -> Self {
        Self { value: self.value * factor, slack: self.slack * factor.abs(), ..self }
    }

    /// This plus a bias or a scaled residual.
    pub fn plus(self, term: f64) -> Self {
        Self { value: self.value + term, slack: self.slack + Limits::of(self.dtype).arithmetic * term.abs(), ..self }
    }

    /// The largest error of a right result: the rounding of its type, plus the arithmetic's tolerance times the sum of
    /// its terms' magnitudes.
    pub fn bound(self) -> f64 {
        let limits = Limits::of(self.dtype);
        self.slack + limits.rounding * (self.value.abs() + self.slack) + limits.underflow
    }

    /// Whether `result` is right.
    pub fn admits(self, result: f64) -> bool {
        let limits = Limits::of(self.dtype);
        let largest_sum = if sum_type(self.dtype) == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let summed_in_range = self.slack <= largest_sum * limits.arithmetic;
        if result.is_nan() && self.may_be_spoiled {
            return true;
        }
        if !summed_in_range && limits.range.is_some() && self.value.is_infinite() {
            return result == self.saturated().value;
        }
        if !summed_in_range {
            // The order of summation, and whether padding is multiplied, decide between a number, infinity and NaN.
            return self.value.is_finite() || !result.is_finite() || self.value.is_infinite() && result == 0.0;
        }
        if result.is_infinite() {
            return self.value * result.signum() + self.bound() > limits.largest;
        }
        (result - self.saturated().value).abs() <= self.saturated().bound()
    }
}

/// A sum with Neumaier's compensation, so that f64 kernels are judged by something better than themselves.
#[derive(Default)]
struct Total {
    sum: f64,
    lost: f64,
    magnitude: f64,
    terms: usize,
    /// The losses to underflow, beyond one for each term.
    underflows: f64,
    largest_operand: f64,
    /// By how much a kernel may scale its operands down, and their errors near zero up.
    operand_growth: f64,
    may_be_spoiled: bool,
}

impl Total {
    /// Adds a product whose second factor is none where it is padding. A kernel may skip that, or multiply by zero.
    fn add_padded(&mut self, a: f64, b: Option<f64>) {
        match b {
            None if !a.is_finite() => self.may_be_spoiled = true,
            _ => self.add(a, b.unwrap_or(0.0)),
        }
    }

    fn add(&mut self, a: f64, b: f64) {
        let term = a * b;
        self.largest_operand = self.largest_operand.max(a.abs()).max(b.abs());
        let sum = self.sum + term;
        self.lost += if self.sum.abs() >= term.abs() { (self.sum - sum) + term } else { (term - sum) + self.sum };
        (self.sum, self.magnitude, self.terms) = (sum, self.magnitude + term.abs(), self.terms + 1);
    }

    /// Takes the error to be relative to this magnitude, and to be magnified as Winograd's transforms do.
    fn widen_for_winograd(&mut self, magnitude: f64) {
        const MAGNIFICATION: f64 = 4.0;
        /// The transforms scale their values down against overflow, so they underflow that much sooner.
        const SCALING: f64 = (1 << 20) as f64;
        (self.magnitude, self.underflows) = (MAGNIFICATION * magnitude, SCALING * self.terms as f64);
        self.operand_growth = SCALING;
    }

    fn value(&self) -> f64 {
        if self.sum.is_finite() { self.sum + self.lost } else { self.sum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_follows_the_terms_and_not_their_sum() {
        let cancelled = Expected::dot(DType::F32, Precision::Full, [(1e6, 1.0), (1e6, -1.0)]);
        assert!(cancelled.admits(0.125) && !cancelled.admits(100.0) && !cancelled.admits(f64::NAN));
    }

    #[test]
    fn products_that_underflow_may_be_lost_before_a_large_factor() {
        let scaled = Expected::dot(DType::F32, Precision::Full, [(1e-25, 1e-25); 4]).scaled(1e30);
        assert!(scaled.admits(0.0) && !scaled.admits(1e-6));
    }

    #[test]
    fn overflow_is_right_only_past_the_largest_value() {
        let expected = |value: f64| Expected::dot(DType::F16, Precision::Full, [(value, 1.0)]);
        assert!(expected(7e4).admits(f64::INFINITY) && !expected(7e4).admits(f64::NEG_INFINITY));
        assert!(!expected(6e4).admits(f64::INFINITY));
        assert!(expected(f64::NAN).admits(f64::NAN) && !expected(f64::NAN).admits(0.0));
    }
}

//! The two types that arithmetic is done in, with the few functions that kernels need of them.

use core::ops::{Add, Mul, Neg, Sub};

use bytemuck::{Pod, Zeroable};

use super::element::{DType, sum_type};
use crate::instr::{float, warp};

/// f32 or f64.
pub trait Real:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Neg<Output = Self>
{
    /// Zero.
    const ZERO: Self;

    /// The nearest value to a constant.
    fn of(constant: f64) -> Self;
    /// The nearest value to a count.
    fn of_count(count: u32) -> Self;
    /// The value that the host passed.
    fn from_scalar(scalar: Scalar) -> Self;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
    /// The greater of the two, or the other if one is NaN.
    fn greater(self, other: Self) -> Self;
    /// `1 / self`, within one unit in the last place. A subnormal result may be zero.
    fn reciprocal(self) -> Self;
    /// The nearest value to the square root.
    fn square_root(self) -> Self;
    /// e to the power of `self`, which must not be positive. A subnormal result may be zero.
    fn exp_of_negative(self) -> Self;

    /// The value of the lane whose index differs from this one's in the bits of `mask % 32`.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn shuffle_xor(self, mask: u32) -> Self {
        let mut value = [self];
        for word in bytemuck::cast_slice_mut(&mut value) {
            *word = warp::shuffle_xor(*word, mask);
        }
        value[0]
    }

    /// The polynomial with these coefficients, from the highest power down, at `self`.
    fn polynomial<const N: usize>(self, coefficients: [f64; N]) -> Self {
        let mut value = Self::of(coefficients[0]);
        for i in 1..N {
            value = value.fma(self, Self::of(coefficients[i]));
        }
        value
    }
}

/// A factor in a kernel's parameters, already rounded to the type that the kernel accumulates in.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct Scalar(u64);

impl Scalar {
    /// `value`, for a kernel over elements of `dtype`.
    pub fn new(value: f64, dtype: DType) -> Self {
        Self(if sum_type(dtype) == DType::F64 { value.to_bits() } else { (value as f32).to_bits().into() })
    }
}

impl Real for f32 {
    const ZERO: Self = 0.0;

    fn of(constant: f64) -> Self {
        constant as f32
    }

    fn of_count(count: u32) -> Self {
        count as f32
    }

    fn from_scalar(scalar: Scalar) -> Self {
        Self::from_bits(scalar.0 as u32)
    }

    fn fma(self, factor: Self, addend: Self) -> Self {
        float::fma_f32(self, factor, addend)
    }

    fn greater(self, other: Self) -> Self {
        self.max(other)
    }

    fn reciprocal(self) -> Self {
        float::reciprocal_approx(self)
    }

    fn square_root(self) -> Self {
        float::sqrt_f32(self)
    }

    fn exp_of_negative(self) -> Self {
        float::exp2_approx(self * core::f32::consts::LOG2_E)
    }
}

impl Real for f64 {
    const ZERO: Self = 0.0;

    fn of(constant: f64) -> Self {
        constant
    }

    fn of_count(count: u32) -> Self {
        count.into()
    }

    fn from_scalar(scalar: Scalar) -> Self {
        Self::from_bits(scalar.0)
    }

    fn fma(self, factor: Self, addend: Self) -> Self {
        float::fma_f64(self, factor, addend)
    }

    fn greater(self, other: Self) -> Self {
        self.max(other)
    }

    fn reciprocal(self) -> Self {
        1.0 / self
    }

    fn square_root(self) -> Self {
        float::sqrt_f64(self)
    }

    /// Splits the argument as `n ln 2 + r`, with `|r| ≤ ln 2 / 2`, and sums the Taylor series of `e^r`.
    fn exp_of_negative(self) -> Self {
        use core::f64::consts::{LN_2, LOG2_E};
        /// What `LN_2` lacks of ln 2.
        const LN_2_REST: f64 = 2.319_046_813_846_299_6e-17;
        /// Adding this rounds to an integer, and leaves it in the low bits.
        const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
        const LEAST_NORMAL_ARGUMENT: f64 = -708.0;
        const TAYLOR: [f64; 14] = {
            let (mut terms, mut power) = ([1.0; 14], 1);
            while power < terms.len() {
                terms[terms.len() - 1 - power] = terms[terms.len() - power] / power as f64;
                power += 1;
            }
            terms
        };

        let rounded = self.fma(LOG2_E, ROUNDER);
        let n = rounded - ROUNDER;
        let r = n.fma(-LN_2_REST, n.fma(-LN_2, self));
        let two_to_n = Self::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
        if self < LEAST_NORMAL_ARGUMENT { 0.0 } else { r.polynomial(TAYLOR) * two_to_n }
    }
}

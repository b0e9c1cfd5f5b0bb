//! The adder of the tensor cores, which is not IEEE's.
//!
//! It takes the accumulator and a block of exact products, aligns them all to the largest exponent among them, drops
//! the bits below its guard bits, and truncates their sum to an f32. So a long sum of terms of one sign drifts towards
//! zero. The parameters are from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores" (arXiv:2512.07004).
//!
//! For FP8, Hopper keeps only 13 bits after the point, both as it aligns and in the sum. That is as in Microsoft's
//! simulator MMA-Sim. Integers are added exactly, and wrap.

use std::array;

use crate::isa::Format;

/// The most values along K that one instruction takes, but for 8-bit formats, which have twice as many.
const MAX_DEPTH: usize = 16;
/// The bits of an f32 after the binary point.
const FRACTION_BITS: i16 = 23;
/// The bits of an f32 that a sum of FP8 products lacks.
const FP8_LOST_BITS: i16 = 10;
/// The bias of an f32's exponent.
const BIAS: i16 = 127;
/// Terms are aligned to no smaller exponent.
const LEAST_ALIGNMENT: i16 = -133;
/// The exponent of zero: so small that a product with it never decides the alignment.
const ZERO: i16 = -1000;
/// The exponent of an infinity or a NaN: so large that a product with it shows, even beside [`ZERO`].
const NOT_FINITE: i16 = 4000;

/// A row of A or a column of B, as far as one instruction reads it, split into significands and exponents. A row of
/// an 8-bit format takes two, and an integer is its own significand.
#[derive(Clone, Copy)]
pub(crate) struct Factors {
    significands: [f32; MAX_DEPTH],
    exponents: [i16; MAX_DEPTH],
}

impl Factors {
    /// Takes `value(k)` for each `k` of the format's depth.
    pub fn new(format: Format, value: impl Fn(usize) -> f32) -> Self {
        let least = match format {
            Format::I8 | Format::U8 => return Self { significands: array::from_fn(value), exponents: [0; MAX_DEPTH] },
            Format::E4m3 => -6,
            Format::E5m2 | Format::F16 => -14,
            Format::Bf16 | Format::Tf32 => 1 - BIAS,
        };
        let parts: [_; MAX_DEPTH] = array::from_fn(|k| split(if k < format.depth() { value(k) } else { 0.0 }, least));
        Self { significands: parts.map(|part| part.0), exponents: parts.map(|part| part.1) }
    }

    /// Those of a row whose elements are `value(k)`: one or, for an 8-bit format, two.
    pub fn of_row(format: Format, value: impl Fn(usize) -> f32) -> impl Iterator<Item = Self> {
        (0..format.depth()).step_by(MAX_DEPTH).map(move |first| Self::new(format, |k| value(first + k)))
    }
}

/// How one GPU sums the products of one format.
#[derive(Clone, Copy)]
pub(crate) struct Adder {
    /// The products of one instruction.
    depth: usize,
    /// The products that are added at once.
    block: usize,
    /// The bits that aligned terms keep below an f32's last.
    guard_bits: i16,
    is_integer: bool,
}

impl Adder {
    pub fn of(capability: u32, format: Format) -> Self {
        let depth = format.depth();
        let (block, guard_bits) = if capability < 90 { (depth / 2, 1) } else { (depth, 2) };
        let guard_bits = if depth > MAX_DEPTH { -FP8_LOST_BITS } else { guard_bits };
        Self { depth, block, guard_bits, is_integer: format.is_integer() }
    }

    /// The same adder, for an instruction with only so many products.
    pub fn with_depth(self, depth: usize) -> Self {
        Self { depth, block: self.block.min(depth), ..self }
    }

    /// `acc` plus the dot product of two of the [rows](Factors::of_row) of `a` and `b`.
    #[inline]
    pub fn dot_of_rows(self, acc: f32, [a, b]: [&[Factors]; 2], (row, column): (usize, usize)) -> f32 {
        if self.depth <= MAX_DEPTH {
            return self.dot(acc, &a[row], &b[column]);
        }
        let (mut significands, mut exponents) = ([0.0; 2 * MAX_DEPTH], [0; 2 * MAX_DEPTH]);
        for half in 0..2 {
            let (a, b) = (&a[2 * row + half], &b[2 * column + half]);
            for k in 0..MAX_DEPTH {
                significands[half * MAX_DEPTH + k] = a.significands[k] * b.significands[k];
                exponents[half * MAX_DEPTH + k] = a.exponents[k] + b.exponents[k];
            }
        }
        if self.is_integer {
            // What nothing has written is NaN, and must show in an integer too.
            let sum: f32 = significands.iter().sum();
            return f32::from_bits(acc.to_bits().wrapping_add_signed(if sum.is_nan() { i32::MAX } else { sum as i32 }));
        }
        let sum = self.add(acc, significands, exponents);
        if sum.is_finite() { f32::from_bits(sum.to_bits() >> FP8_LOST_BITS << FP8_LOST_BITS) } else { sum }
    }

    /// `acc` plus the dot product of `a` and `b`.
    #[inline]
    pub fn dot(self, acc: f32, a: &Factors, b: &Factors) -> f32 {
        match self.block {
            4 => self.in_blocks::<4>(acc, a, b),
            8 => self.in_blocks::<8>(acc, a, b),
            _ => self.in_blocks::<16>(acc, a, b),
        }
    }

    /// With a constant length, a block's terms are worked on in the host's vectors.
    fn in_blocks<const BLOCK: usize>(self, mut acc: f32, a: &Factors, b: &Factors) -> f32 {
        for first in (0..MAX_DEPTH).step_by(BLOCK).take_while(|&first| first < self.depth) {
            let significands: [f32; BLOCK] = array::from_fn(|k| a.significands[first + k] * b.significands[first + k]);
            let exponents: [i16; BLOCK] = array::from_fn(|k| a.exponents[first + k] + b.exponents[first + k]);
            acc = self.add(acc, significands, exponents);
        }
        acc
    }

    /// Adds one block of products. They are not normalised, so a finite significand is below 4.
    #[inline]
    fn add<const BLOCK: usize>(self, acc: f32, significands: [f32; BLOCK], exponents: [i16; BLOCK]) -> f32 {
        let largest = exponents.into_iter().fold(i16::MIN, i16::max);
        // Most of a small problem's tiles is padding, whose products are all zero.
        if largest <= ZERO + BIAS {
            return acc + 0.0;
        }
        let (acc_significand, acc_exponent) = split(acc, 1 - BIAS);
        let largest = largest.max(acc_exponent).max(LEAST_ALIGNMENT);
        if largest > 2 * BIAS {
            return significands.into_iter().fold(acc_significand, |sum, term| sum + term);
        }
        let unit = largest - FRACTION_BITS - self.guard_bits;
        let in_units = |significand: f32, exponent: i16| -> i32 {
            let aligned = significand * power_of_two((exponent - unit).max(-BIAS));
            // SAFETY: it is finite and below 4 × 2^25. Unlike `as`, this conversion is vectorised.
            unsafe { aligned.to_int_unchecked() }
        };
        // Sixteen products stay below 2^31, but the accumulator may carry them past it.
        let products: i32 = (0..BLOCK).map(|k| in_units(significands[k], exponents[k])).sum();
        let units = f64::from(products) + f64::from(in_units(acc_significand, acc_exponent));
        truncated(units * f64::from_bits(((i64::from(unit) + 1023) as u64) << 52))
    }
}

/// The significand and the exponent of `value`, in a format whose numbers are subnormal below 2^`least`.
#[inline]
fn split(value: f32, least: i16) -> (f32, i16) {
    if value == 0.0 {
        (0.0, ZERO)
    } else if value.is_finite() {
        let exponent = ((value.abs().to_bits() >> FRACTION_BITS) as i16 - BIAS).max(least);
        (value / power_of_two(exponent), exponent)
    } else {
        (value, NOT_FINITE)
    }
}

/// 2^`exponent` for the exponent of a normal f32, and zero for the one below them.
#[inline]
fn power_of_two(exponent: i16) -> f32 {
    f32::from_bits(((exponent + BIAS) as u32) << FRACTION_BITS)
}

/// Rounds towards zero, except that what is past f32's exponents becomes infinite.
#[inline]
fn truncated(exact: f64) -> f32 {
    let nearest = exact as f32;
    let is_rounded_up = f64::from(nearest).abs() > exact.abs() && exact.abs() < 2.0 * f64::from(power_of_two(BIAS));
    f32::from_bits(nearest.to_bits() - u32::from(is_rounded_up))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ULP: f32 = f32::EPSILON;

    /// On Ampere and on Hopper. The factors that are left out are zero.
    fn dot(format: Format, acc: f32, pairs: &[(f32, f32)]) -> [f32; 2] {
        let pair = |k: usize| pairs.get(k).copied().unwrap_or_default();
        let (a, b) = (Factors::new(format, |k| pair(k).0), Factors::new(format, |k| pair(k).1));
        [80, 90].map(|capability| Adder::of(capability, format).dot(acc, &a, &b))
    }

    #[test]
    fn hopper_keeps_two_guard_bits_and_ampere_one() {
        let add_eight = |term: f32| dot(Format::Bf16, 1.0, &[(term, 1.0); 8]);
        assert_eq!(add_eight(ULP / 2.0), [1.0 + 4.0 * ULP; 2]);
        assert_eq!(add_eight(ULP / 4.0), [1.0, 1.0 + 2.0 * ULP]);
        assert_eq!(add_eight(ULP / 8.0), [1.0; 2]);
    }

    #[test]
    fn ampere_truncates_twice_in_an_instruction() {
        for format in [Format::Bf16, Format::Tf32] {
            let mut pairs = vec![(0.0, 0.0); format.depth() / 2 - 1];
            pairs.extend([(ULP / 2.0, 1.0); 2]);
            assert_eq!(dot(format, 1.0, &pairs), [1.0, 1.0 + ULP]);
        }
    }

    #[test]
    fn a_sum_is_rounded_towards_zero() {
        for sign in [1.0, -1.0] {
            assert_eq!(dot(Format::Bf16, sign, &[(1.5 * ULP, sign)]), [sign * (1.0 + ULP); 2]);
        }
    }

    #[test]
    fn a_product_is_aligned_before_it_is_normalised() {
        // Both first products are 2.25, but the factors of one have exponents of zero.
        let beside = |first| dot(Format::Bf16, 0.0, &[&[first][..], &[(ULP / 2.0, 1.0); 4]].concat())[0];
        assert_eq!([beside((1.5, 1.5)), beside((2.25, 1.0))], [2.25 + 2.0 * ULP, 2.25]);
    }

    #[test]
    fn the_ends_of_the_range_are_kept() {
        let (least, largest) = (f32::from_bits(1), 2.0 - 1.0 / 1024.0);
        assert_eq!(dot(Format::Tf32, least, &[(f32::MIN_POSITIVE, 0.5)]), [least + f32::MIN_POSITIVE / 2.0; 2]);
        assert_eq!(dot(Format::Tf32, f32::MAX, &[(1.0, 1.0)]), [f32::MAX; 2]);
        assert_eq!(dot(Format::Tf32, 0.0, &[(power_of_two(127), 2.0)]), [f32::INFINITY; 2]);
        assert_eq!(dot(Format::F16, 1.5, &[(largest, largest); 16])[1], 1.5 + 16.0 * largest * largest);
    }

    #[test]
    fn products_of_zero_change_only_the_sign_of_zero() {
        let add_zeros = |acc| dot(Format::Bf16, acc, &[(0.0, power_of_two(BIAS)), (-1.0, 0.0)]).map(f32::to_bits);
        for acc in [-1.0 - ULP, f32::from_bits(1), f32::MAX, f32::INFINITY] {
            assert_eq!(add_zeros(acc), [acc.to_bits(); 2]);
        }
        assert_eq!(add_zeros(-0.0), [0; 2]);
    }

    #[test]
    fn infinities_and_nan_follow_ieee() {
        let infinity = f32::INFINITY;
        assert_eq!(dot(Format::F16, 1.0, &[(infinity, -2.0)]), [-infinity; 2]);
        for (acc, pair) in [(1.0, (infinity, 0.0)), (infinity, (infinity, -1.0)), (f32::NAN, (0.0, 0.0))] {
            assert!(dot(Format::F16, acc, &[pair]).iter().all(|sum| sum.is_nan()));
        }
    }
}

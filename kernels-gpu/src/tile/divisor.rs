//! Division by a value that the host knows, as a multiplication and a shift. The GPU has no integer divider.
//!
//! For a `b`-bit dividend and `s = ⌈log₂ d⌉`, the multiplier `⌈2^(b+s) / d⌉` fits `b + 1` bits and gives the exact
//! quotient (Granlund and Montgomery, 1994). Dividends leave the word's top bit free, so that the multiplier fits it.

use bytemuck::{Pod, Zeroable};

use crate::instr::integer::shifted_high_product;

macro_rules! divisor {
    ($(#[$doc:meta])* $name:ident: $word:ty, $double:ty, $shifted_high_product:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            value: $word,
            multiplier: $word,
            shift: $word,
        }

        impl $name {
            /// The largest dividend and the largest divisor.
            pub const MAX: $word = <$word>::MAX >> 1;

            /// Prepares division by `value`.
            ///
            /// # Panics
            ///
            /// If `value` is zero or above [`Self::MAX`].
            pub const fn new(value: $word) -> Self {
                assert!(value >= 1 && value <= Self::MAX, "divisor out of range");
                let shift = value.next_power_of_two().ilog2();
                let multiplier = ((1 as $double) << (<$word>::BITS - 1 + shift)).div_ceil(value as $double);
                Self { value, multiplier: multiplier as $word, shift: shift as $word }
            }

            /// The divisor.
            pub const fn get(self) -> $word {
                self.value
            }

            /// `if first { a } else { b }`, word by word. Choosing a whole struct would put both in local memory.
            pub fn select(first: bool, a: &Self, b: &Self) -> Self {
                let word = |a: $word, b: $word| if first { a } else { b };
                Self {
                    value: word(a.value, b.value),
                    multiplier: word(a.multiplier, b.multiplier),
                    shift: word(a.shift, b.shift),
                }
            }

            /// The quotient and the remainder of a `dividend` up to [`Self::MAX`].
            ///
            /// It borrows, as LLVM may leave a copy of a kernel's argument in local memory.
            pub fn div_rem(&self, dividend: $word) -> ($word, $word) {
                debug_assert!(dividend <= Self::MAX);
                let quotient = $shifted_high_product(dividend << 1, self.multiplier, self.shift);
                (quotient, dividend - quotient * self.value)
            }
        }
    };
}

divisor! {
    /// A divisor of numbers under 2³¹.
    Divisor: u32, u64, shifted_high_product
}

divisor! {
    /// A divisor of numbers under 2⁶³.
    WideDivisor: u64, u128, |a, b, shift: u64| ((u128::from(a) * u128::from(b)) >> 64) as u64 >> shift
}

/// The position of element number `index` along axes of these `extents`, innermost first, and along one more.
pub fn digits(extents: &[Divisor; 3], index: u32) -> [u32; 4] {
    let (rest, first) = extents[0].div_rem(index);
    let (rest, second) = extents[1].div_rem(rest);
    let (fourth, third) = extents[2].div_rem(rest);
    [first, second, third, fourth]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbers of every magnitude under 2^`bits`, many of them beside a power of two.
    fn any(random: &mut fastrand::Rng, bits: u32) -> u64 {
        let top = 1 << random.u32(1..=bits);
        [top - 1, top / 2, (top / 2 + 1).min(top - 1), random.u64(1..top)][random.usize(..4)]
    }

    #[test]
    fn division_is_exact_at_every_magnitude() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let (n, d) = (any(&mut random, 63), any(&mut random, 63));
            for n in [0, n, (n / d * d).saturating_sub(1)] {
                assert_eq!(WideDivisor::new(d).div_rem(n), (n / d, n % d), "{n} / {d}");
            }
            let (n, d) = (any(&mut random, 31) as u32, any(&mut random, 31) as u32);
            for n in [0, n, (n / d * d).saturating_sub(1)] {
                assert_eq!(Divisor::new(d).div_rem(n), (n / d, n % d), "{n} / {d}");
            }
        }
    }
}

//! The types that tensors hold, and their conversions to and from the types of accumulators.

use core::fmt;

use bytemuck::Pod;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};

use super::real::Real;
use crate::instr::float;
use crate::kernel::{Tier, is_before_ampere};

/// Calls the macro `$then` with `[$arguments]` and the table of element types: each one's [`DType`], name and Rust
/// type, and the [`DType`] of its accumulators. A type comes before the one that it is accumulated in. Those after the
/// `|` are only for quantized convolution, whose kernels tell them apart at run time.
#[macro_export]
macro_rules! element_types {
    ($($then:ident)::+ [$($arguments:tt)*]) => {
        $($then)::+! { [$($arguments)*]
            /// bfloat16, summed in f32.
            Bf16, "bf16", $crate::tile::element::bf16, F32;
            /// IEEE half precision, summed in f32.
            F16, "f16", $crate::tile::element::f16, F32;
            /// IEEE single precision.
            F32, "f32", f32, F32;
            /// IEEE double precision.
            F64, "f64", f64, F64;
            |
            /// FP8 with 4 bits of exponent and 3 of fraction, summed in f32. It reaches 448, and has no infinity.
            E4m3, "e4m3", $crate::tile::element::F8E4M3, F32;
            /// FP8 with 5 bits of exponent and 2 of fraction, summed in f32. It reaches 57,344.
            E5m2, "e5m2", $crate::tile::element::F8E5M2, F32;
            /// A signed byte, summed in i32.
            I8, "i8", i8, I32;
            /// An unsigned byte, summed in i32.
            U8, "u8", u8, I32;
            /// The exact sums of 8-bit integers' products.
            I32, "i32", i32, I32;
        }
    };
}

macro_rules! dtypes {
    ([] $($($(#[$doc:meta])* $variant:ident, $name:literal, $ty:ty, $acc:ident;)+)|+) => {
        /// An element type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($($(#[$doc])* $variant,)+)+
        }

        /// Each type's name, size and accumulator type.
        const DTYPES: &[(&str, usize, DType)] = &[$($(($name, size_of::<$ty>(), DType::$acc),)+)+];
    };
}
element_types!(dtypes[]);

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        DTYPES[self as usize].1
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(DTYPES[*self as usize].0)
    }
}

/// The type in which products of `dtype` are accumulated.
pub const fn sum_type(dtype: DType) -> DType {
    DTYPES[dtype as usize].2
}

/// A type that tensors hold. Its conversions work on every tier.
pub trait Element: Pod {
    /// This type, as a value.
    const DTYPE: DType;
    /// The type that products are accumulated in.
    type Acc: Real;

    /// The same value, exactly.
    fn widen(self) -> Self::Acc;
    /// The nearest value, ties to even.
    fn narrow(acc: Self::Acc) -> Self;

    /// The nearest value, ties to even, by the instructions of `sm_80`.
    fn narrow_natively(acc: Self::Acc) -> Self {
        Self::narrow(acc)
    }

    /// The nearest values, ties to even.
    fn narrow_each<const N: usize>(acc: [Self::Acc; N]) -> [Self; N] {
        core::array::from_fn(|i| Self::narrow(acc[i]))
    }
}

/// An element that the tensor cores' accumulators are stored as, in whole words.
pub trait Packed: Element<Acc = f32> {
    /// Word number `index` of `acc` as they are stored (`sm_80`).
    fn word(acc: &[f32], index: usize) -> u32;
    /// The same word, by instructions that every GPU has.
    fn word_portably(acc: &[f32], index: usize) -> u32 {
        Self::word(acc, index)
    }
    /// The same word, by the best instructions of a constant `tier`.
    fn word_on(tier: Tier, acc: &[f32], index: usize) -> u32 {
        if is_before_ampere(tier) { Self::word_portably(acc, index) } else { Self::word(acc, index) }
    }
    /// Element number `index` of those that are stored in `words`.
    fn element(words: &[u32], index: usize) -> f32 {
        match size_of::<Self>() {
            2 => bytemuck::cast::<u16, Self>((words[index / 2] >> (index % 2 * 16)) as u16).widen(),
            _ => f32::from_bits(words[index]),
        }
    }
}

impl Packed for f32 {
    fn word(acc: &[f32], index: usize) -> u32 {
        acc[index].to_bits()
    }
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;
    type Acc = f32;

    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn narrow(acc: f32) -> Self {
        // In integers, as `sm_70` has no such conversion.
        bf16::from_f32_const(acc)
    }

    fn narrow_natively(acc: f32) -> Self {
        bf16::from_bits(float::pack_bf16(acc, 0.0) as u16)
    }

    // In pairs, as `narrow` has branches on which lanes diverge.
    fn narrow_each<const N: usize>(acc: [f32; N]) -> [Self; N] {
        let word = |i: usize| Self::word_portably(&[acc[i & !1], acc[(i | 1).min(N - 1)]], 0);
        core::array::from_fn(|i| Self::from_bits((word(i) >> (i % 2 * 16)) as u16))
    }
}

impl Packed for bf16 {
    fn word(acc: &[f32], index: usize) -> u32 {
        float::pack_bf16(acc[2 * index], acc[2 * index + 1])
    }

    fn word_portably(acc: &[f32], index: usize) -> u32 {
        // Rounds in the upper half. Two of `narrow` would compile to branches, on which lanes diverge.
        let rounded = |value: f32| {
            let bits = value.to_bits();
            if value.is_nan() { i32::MAX as u32 } else { bits + 0x7fff + (bits >> 16 & 1) }
        };
        rounded(acc[2 * index]) >> 16 | rounded(acc[2 * index + 1]) & 0xffff_0000
    }
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;
    type Acc = f32;

    fn widen(self) -> f32 {
        float::f16_to_f32(self.to_bits())
    }

    fn narrow(acc: f32) -> Self {
        f16::from_bits(float::f32_to_f16(acc))
    }
}

impl Packed for f16 {
    fn word(acc: &[f32], index: usize) -> u32 {
        float::pack_f16(acc[2 * index], acc[2 * index + 1])
    }

    fn word_portably(acc: &[f32], index: usize) -> u32 {
        let half = |i: usize| u32::from(float::f32_to_f16(acc[i]));
        half(2 * index) | half(2 * index + 1) << 16
    }
}

macro_rules! summed_as_itself {
    ($($ty:ty: $dtype:ident),*) => {$(
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
            type Acc = Self;

            fn widen(self) -> Self {
                self
            }

            fn narrow(acc: Self) -> Self {
                acc
            }
        }
    )*};
}
summed_as_itself!(f32: F32, f64: F64);

/// Evaluates `$body` with `$T` standing for the [`Element`] that is accumulated in `$R`, and whose [`DType`] has this
/// `$code`. `$R` itself takes any other code, which saves its comparison.
macro_rules! with_summed_element {
    ([$R:ty, $code:expr, $T:ident, $body:expr] $($(#[$doc:meta])* $variant:ident, $name:literal, $ty:ty, $acc:ident;)*
        | $($quantized:tt)*) => {{
        use $crate::tile::element::DType;
        $(if const { DType::$acc.size() == size_of::<$R>() }
            && (matches!(DType::$variant, DType::$acc) || $code == DType::$variant as u32)
        {
            type $T = $ty;
            $body
        } else)* {
            unreachable!()
        }
    }};
    ($R:ty, $code:expr, $T:ident => $body:expr) => {
        $crate::element_types!(crate::tile::element::with_summed_element[$R, $code, $T, $body])
    };
}
pub(crate) use with_summed_element;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_portable_word_of_bf16_rounds_as_single_values_do() {
        for upper in 0..=0xffff {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                let [low, high] = bytemuck::cast::<u32, [bf16; 2]>(bf16::word_portably(&[value, -value], 0));
                let expected = [value, -value].map(|value| bf16::narrow(value).to_bits());
                let is_right = if value.is_nan() {
                    low.is_nan() && high.is_nan()
                } else {
                    [low, high].map(bf16::to_bits) == expected
                };
                assert!(is_right, "{:#x} became {low} and {high}", value.to_bits());
            }
        }
    }
}

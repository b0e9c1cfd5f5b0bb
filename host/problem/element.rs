//! The types that tensors hold, as the host sees them.

use std::fmt::Debug;

use crate::error::require;
use crate::{DType, F8E4M3, F8E5M2, Result, bf16, f16};

/// A type that tensors hold: [`bf16`], [`struct@f16`], [`f32`] or [`f64`].
///
/// A convolution's forward pass also takes [`F8E4M3`], [`F8E5M2`], [`i8`] and [`u8`], and may give [`i32`].
pub trait Element: bytemuck::Pod + Debug + Send + Sync + sealed::Sealed {
    /// This type, as a value.
    const DTYPE: DType;
    /// The type that its sums are kept in: `f64` for itself, `i32` for integers, and otherwise `f32`.
    type Sum: Element;

    /// The nearest value, ties to even. Integers and FP8 saturate.
    fn from_f64(value: f64) -> Self;
    /// The same value, exactly.
    fn to_f64(self) -> f64;
}

/// How products may be computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// In any way that meets the type's tolerance, such as Winograd's, or three TF32 products for each of f32.
    #[default]
    Full,
    /// Only as the sum of the products themselves, in the type's own arithmetic. A convolution also multiplies no pixel
    /// by a zero that stands for a missing weight, so a NaN reaches only the windows that hold it.
    Strict,
    /// As [`Self::Full`], or with f32 operands rounded to TF32's 11 bits.
    Tf32,
}

/// Stands for an element type that is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Untyped {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($ty:ty: $dtype:ident, $sum:ty, $narrow:expr;)*) => {$(
        impl sealed::Sealed for $ty {}

        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
            type Sum = $sum;

            #[inline]
            fn from_f64(value: f64) -> Self {
                $narrow(value)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}

elements! {
    bf16: Bf16, f32, |value| bf16::from_f64(round_to_odd(value));
    f16: F16, f32, |value| f16::from_f64(round_to_odd(value));
    f32: F32, f32, |value| value as f32;
    f64: F64, f64, std::convert::identity;
    F8E4M3: E4m3, f32, F8E4M3::from_f64;
    F8E5M2: E5m2, f32, F8E5M2::from_f64;
    i8: I8, i32, |value: f64| value.round_ties_even() as i8;
    u8: U8, i32, |value: f64| value.round_ties_even() as u8;
    i32: I32, i32, |value: f64| value.round_ties_even() as i32;
}

/// Refuses the types that only a quantized convolution has. The `operation` is named with its article.
pub(crate) fn require_unquantized(operation: &str, dtype: DType) -> Result<()> {
    require!(
        dtype.size() > 1 && dtype != DType::I32,
        "the type is {dtype}, but {operation} takes bf16, f16, f32 or f64: only a convolution's forward pass has 8-bit types"
    );
    Ok(())
}

/// Folds the low word into one sticky bit. `half` ignores that word, and so would take a value just past a tie for one.
fn round_to_odd(value: f64) -> f64 {
    let bits = value.to_bits();
    f64::from_bits((bits >> 32 | u64::from(bits as u32 != 0)) << 32)
}

/// Evaluates `$body` with `$T` standing for the [`Element`] that a [`DType`] names.
macro_rules! with_element {
    ([$dtype:expr, $T:ident, $body:expr] $($($(#[$doc:meta])* $variant:ident, $name:literal, $ty:ty, $acc:ident;)+)|+) => {
        match $dtype {
            $($($crate::DType::$variant => {
                type $T = $ty;
                $body
            })+)+
            other => unreachable!("{other} has no element type"),
        }
    };
    ($dtype:expr, $T:ident => $body:expr) => {
        warpweft_kernels::element_types!(crate::problem::element::with_element[$dtype, $T, $body])
    };
}
pub(crate) use with_element;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_just_past_a_tie_rounds_away_from_it() {
        fn around_the_tie<T: Element>(step: f64) -> [f64; 3] {
            let tie = 1.0 + step / 2.0;
            [tie.next_down(), tie, tie.next_up()].map(|value| (T::from_f64(value).to_f64() - 1.0) / step)
        }
        assert_eq!(around_the_tie::<bf16>(bf16::EPSILON.into()), [0.0, 0.0, 1.0]);
        assert_eq!(around_the_tie::<f16>(f16::EPSILON.into()), [0.0, 0.0, 1.0]);
    }
}

//! The arithmetic with which a GEMM kernel multiplies its operands.

use core::marker::PhantomData;

use half::{bf16, f16};

use super::custom::{BuiltIn, Custom};
use super::element::Packed;
use crate::instr::mma::{Format, Operand, Tf32};
use crate::kernel::Tier;

/// A [`Math`], as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// 16-bit operands on tensor cores, whose products are exact.
    Half,
    /// f32 operands rounded to TF32, on tensor cores.
    Tf32,
    /// f32 operands on tensor cores, each as two TF32 halves. Three of their four products matter.
    Tf32x3,
    /// f32 operands on the FMA units.
    Fma,
    /// 8-bit integers on tensor cores, whose sums are exact. Accumulators hold the bits of an i32.
    Int8,
    /// FP8 operands on tensor cores, whose products are exact.
    Fp8,
}

/// An element type, and how it is multiplied.
pub trait Math {
    /// What the operands hold.
    type Element: Packed;
    /// What the tensor cores see, if they are used.
    type Operand: Operand;
    /// What a convolution has in place of the long activations.
    type Function: Custom;
    /// This arithmetic, as a value.
    const ARITHMETIC: Arithmetic;
    /// The tier of the kernels that multiply it with `mma.sync`.
    const MMA_TIER: Tier = Tier::Sm80;
    /// Whether those use Ada's instructions for FP8, which belong to no tier. Otherwise they widen FP8 to f16.
    const HAS_FP8_MMA: bool = false;
    /// Whether a convolution's epilogue also finds each channel's statistics.
    const HAS_STATISTICS: bool = false;
}

/// Names f16 on Turing's tensor cores.
#[derive(Clone, Copy, Debug)]
pub struct TuringF16;

impl Math for TuringF16 {
    type Element = f16;
    type Operand = f16;
    type Function = BuiltIn;
    const ARITHMETIC: Arithmetic = Arithmetic::Half;
    const MMA_TIER: Tier = Tier::Sm75;
}

/// Names [`Arithmetic::Tf32x3`].
#[derive(Clone, Copy, Debug)]
pub struct Tf32x3;

macro_rules! maths {
    ($($name:ty: $element:ty, $operand:ty, $arithmetic:ident;)*) => {$(
        impl Math for $name {
            type Element = $element;
            type Operand = $operand;
            type Function = BuiltIn;
            const ARITHMETIC: Arithmetic = Arithmetic::$arithmetic;
        }
    )*};
}

maths! {
    bf16: bf16, bf16, Half;
    f16: f16, f16, Half;
    Tf32: f32, Tf32, Tf32;
    Tf32x3: f32, Tf32, Tf32x3;
    f32: f32, Tf32, Fma;
}

macro_rules! byte_maths {
    ($($(#[$doc:meta])* $name:ident: $arithmetic:ident, $tier:ident, $has_fp8_mma:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl Math for $name {
            type Element = u8;
            type Operand = Pair<Self, false, false>;
            type Function = BuiltIn;
            const ARITHMETIC: Arithmetic = Arithmetic::$arithmetic;
            const MMA_TIER: Tier = Tier::$tier;
            const HAS_FP8_MMA: bool = $has_fp8_mma;
        }
    )*};
}

byte_maths! {
    /// Names [`Arithmetic::Int8`]. Its kernels choose a [`Pair`] at run time.
    Int8: Int8, Sm80, false;
    /// The same on Turing's tensor cores.
    TuringInt8: Int8, Sm75, false;
    /// Names [`Arithmetic::Fp8`]. Its kernels choose a [`Pair`] at run time.
    Fp8: Fp8, Sm80, false;
    /// The same with the `mma.sync` of Ada and everything later.
    AdaFp8: Fp8, Sm80, true;
}

/// The 8-bit arithmetic `M`, with the formats of its operands. `A` and `B` say which of them have the second of its two:
/// u8 and not i8, or E5M2 and not E4M3.
pub struct Pair<M, const A: bool, const B: bool>(PhantomData<M>);

const fn byte_format(arithmetic: Arithmetic, is_second: bool) -> Format {
    let formats =
        if matches!(arithmetic, Arithmetic::Int8) { [Format::I8, Format::U8] } else { [Format::E4m3, Format::E5m2] };
    formats[is_second as usize]
}

impl<M: Math, const A: bool, const B: bool> Operand for Pair<M, A, B> {
    const FORMAT: Format = byte_format(M::ARITHMETIC, A);
    const B_FORMAT: Format = byte_format(M::ARITHMETIC, B);
}

impl<M: Math, const A: bool, const B: bool> Math for Pair<M, A, B> {
    type Element = u8;
    type Operand = Self;
    type Function = BuiltIn;
    const ARITHMETIC: Arithmetic = M::ARITHMETIC;
    const MMA_TIER: Tier = M::MMA_TIER;
    const HAS_FP8_MMA: bool = M::HAS_FP8_MMA;
}

/// Calls a function of `Self` with the [`Pair`] of `$M` that two flags name.
#[allow(unused_macros, reason = "few families have 8-bit operands")]
macro_rules! with_pair {
    ($M:ty, $flags:expr, Self::$function:ident $arguments:tt) => {{
        use $crate::tile::math::Pair;
        match $flags {
            [false, false] => Self::$function::<Pair<$M, false, false>> $arguments,
            [true, false] => Self::$function::<Pair<$M, true, false>> $arguments,
            [false, true] => Self::$function::<Pair<$M, false, true>> $arguments,
            [true, true] => Self::$function::<Pair<$M, true, true>> $arguments,
        }
    }};
}
#[allow(unused_imports, reason = "few families have 8-bit operands")]
pub(crate) use with_pair;

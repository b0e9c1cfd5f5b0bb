//! The arithmetic with which a GEMM kernel multiplies its operands.

use half::{bf16, f16};

use super::custom::{BuiltIn, Custom};
use super::element::Packed;
use crate::instr::mma::{Operand, Tf32};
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

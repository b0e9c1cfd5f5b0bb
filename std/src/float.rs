//! The functions of floats that `core` lacks, and conversions of 16-bit floats.

use half::{bf16, f16};
use libm::Libm;
use warpweft_kernels::instr::float::f32_to_bf16_or;
use warpweft_kernels::tile::{element::Element, real::Real};

use crate::handle::Sealed;

/// A type that is stored as it is and computed with in f32. For f16, these are far faster than `half`'s own conversions.
pub trait Float: bytemuck::Pod + Sealed {
    /// The same value, exactly.
    fn widen(self) -> f32;
    /// The nearest value, ties to even.
    fn narrow(value: f32) -> Self;
}

macro_rules! floats {
    ($($float:ty: $narrow:path),*) => {$(
        impl Float for $float {
            fn widen(self) -> f32 {
                Element::widen(self)
            }

            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
        }
    )*};
}
floats!(bf16: narrow_bf16, f16: Element::narrow, f32: Element::narrow);

/// One instruction on Ampere and later, and about eight before. In cust, the kernel's `arch` decides, and not the GPU.
fn narrow_bf16(value: f32) -> bf16 {
    // Unlike `Element::narrow`, this has no branch.
    let [portable]: [bf16; 1] = Element::narrow_each([value]);
    bf16::from_bits(f32_to_bf16_or(value, portable.to_bits()))
}

/// Stamps [`GpuFloat`] from its methods, whose bodies suit f32 and f64.
macro_rules! gpu_float {
    ($(fn $name:ident($x:ident $(, $argument:ident: $ty:ty)*) -> $result:ty = $body:expr;)*) => {
        /// `std`'s methods of f32 and f64, about as accurate as there. [`fast`] has the hardware's approximations.
        pub trait GpuFloat: Copy + Sealed {
            $(
                #[doc = concat!("`", stringify!($name), "`, as in `std` or else in C.")]
                fn $name(self $(, $argument: $ty)*) -> $result;
            )*
        }

        impl GpuFloat for f32 {
            $(fn $name(self $(, $argument: $ty)*) -> $result { let $x = self; $body })*
        }

        impl GpuFloat for f64 {
            $(fn $name(self $(, $argument: $ty)*) -> $result { let $x = self; $body })*
        }
    };
}

gpu_float! {
    fn floor(x) -> Self = Libm::<Self>::floor(x);
    fn ceil(x) -> Self = Libm::<Self>::ceil(x);
    fn round(x) -> Self = Libm::<Self>::round(x);
    fn trunc(x) -> Self = Libm::<Self>::trunc(x);
    fn fract(x) -> Self = x - Libm::<Self>::trunc(x);
    fn mul_add(x, a: Self, b: Self) -> Self = x.fma(a, b);
    fn sqrt(x) -> Self = x.square_root();
    fn rsqrt(x) -> Self = 1.0 / x.square_root();
    fn cbrt(x) -> Self = Libm::<Self>::cbrt(x);
    fn hypot(x, other: Self) -> Self = Libm::<Self>::hypot(x, other);
    fn powi(x, n: i32) -> Self = power(x, n);
    fn powf(x, n: Self) -> Self = Libm::<Self>::pow(x, n);
    fn exp(x) -> Self = Libm::<Self>::exp(x);
    fn exp2(x) -> Self = Libm::<Self>::exp2(x);
    fn exp_m1(x) -> Self = Libm::<Self>::expm1(x);
    fn ln(x) -> Self = Libm::<Self>::log(x);
    fn ln_1p(x) -> Self = Libm::<Self>::log1p(x);
    fn log(x, base: Self) -> Self = Libm::<Self>::log(x) / Libm::<Self>::log(base);
    fn log2(x) -> Self = Libm::<Self>::log2(x);
    fn log10(x) -> Self = Libm::<Self>::log10(x);
    fn sin(x) -> Self = Libm::<Self>::sin(x);
    fn cos(x) -> Self = Libm::<Self>::cos(x);
    fn sin_cos(x) -> (Self, Self) = Libm::<Self>::sincos(x);
    fn tan(x) -> Self = Libm::<Self>::tan(x);
    fn asin(x) -> Self = Libm::<Self>::asin(x);
    fn acos(x) -> Self = Libm::<Self>::acos(x);
    fn atan(x) -> Self = Libm::<Self>::atan(x);
    fn atan2(x, other: Self) -> Self = Libm::<Self>::atan2(x, other);
    fn sinh(x) -> Self = Libm::<Self>::sinh(x);
    fn cosh(x) -> Self = Libm::<Self>::cosh(x);
    fn tanh(x) -> Self = Libm::<Self>::tanh(x);
    fn asinh(x) -> Self = Libm::<Self>::asinh(x);
    fn acosh(x) -> Self = Libm::<Self>::acosh(x);
    fn atanh(x) -> Self = Libm::<Self>::atanh(x);
}

/// By repeated squaring, so that a constant `n` leaves only its multiplications.
fn power<R: Real + core::ops::Div<Output = R>>(mut x: R, n: i32) -> R {
    let (mut product, mut bits) = (R::of(1.0), n.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            product = product * x;
        }
        (x, bits) = (x * x, bits >> 1);
    }
    if n < 0 { R::of(1.0) / product } else { product }
}

/// The hardware's approximations of f32 functions, like CUDA's `__expf`: one to five instructions each.
///
/// The emulator's are more accurate than a GPU's.
pub mod fast {
    use core::f32::consts::{LN_2, LOG2_E};

    pub use warpweft_kernels::instr::float::{
        cos_approx as cos, exp2_approx as exp2, log2_approx as log2, reciprocal_approx as recip, rsqrt_approx as rsqrt,
        sin_approx as sin,
    };

    /// e<sup>x</sup>, within about 2 + 1.2 |x| units in the last place. Subnormal results are zero.
    pub fn exp(x: f32) -> f32 {
        exp2(x * LOG2_E)
    }

    /// ln x, with the error of [`log2`].
    pub fn ln(x: f32) -> f32 {
        log2(x) * LN_2
    }

    /// tanh x, within 2⁻²⁰. That is absolute, so a result near zero has few right digits.
    pub fn tanh(x: f32) -> f32 {
        1.0 - 2.0 * recip(exp2(x * (2.0 * LOG2_E)) + 1.0)
    }
}

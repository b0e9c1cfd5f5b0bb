//! Floating-point arithmetic and formats.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::machine::require_capability;

/// The bits of an f32 that a tf32 keeps.
const TF32_BITS: u32 = !0x1fff;

/// A type that tensor cores multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// An f32 whose low 13 bits are ignored.
    Tf32,
    /// FP8 with 4 bits of exponent and 3 of fraction.
    E4m3,
    /// FP8 with 5 bits of exponent and 2 of fraction.
    E5m2,
    /// A signed byte. Its accumulators hold the bits of an i32.
    I8,
    /// An unsigned byte, likewise.
    U8,
}

impl Format {
    /// The size along K of what one instruction takes: a k-block.
    pub(super) const DEPTH_BYTES: usize = 32;

    /// The size of an element.
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Tf32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4m3 | Self::E5m2 | Self::I8 | Self::U8 => 1,
        }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::U8)
    }

    /// The values along K that one instruction takes.
    pub(crate) fn depth(self) -> usize {
        Self::DEPTH_BYTES / self.bytes()
    }

    /// The value of element `index` of little-endian `data`.
    #[inline]
    pub(super) fn element(self, data: &[u8], index: usize) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes(data.as_chunks().0[index]).to_f32(),
            Self::F16 => f16::from_le_bytes(data.as_chunks().0[index]).to_f32(),
            Self::Tf32 => f32::from_bits(u32::from_le_bytes(data.as_chunks().0[index]) & TF32_BITS),
            Self::E4m3 => F8E4M3::from_bits(data[index]).to_f32(),
            Self::E5m2 => F8E5M2::from_bits(data[index]).to_f32(),
            Self::I8 => data[index].cast_signed().into(),
            Self::U8 => data[index].into(),
        }
    }
}

/// `sqrt.rn.f64`. Rounded to f32, it is also `sqrt.rn.f32`.
#[inline]
pub fn sqrt_f64(x: f64) -> f64 {
    x.sqrt()
}

/// `fma.rn.f32`.
#[inline]
pub fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

/// `fma.rn.f64`.
#[inline]
pub fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
    a.mul_add(b, c)
}

/// `ex2.approx.ftz.f32`. The last bits may differ from the hardware's.
pub fn exp2_approx(x: f32) -> f32 {
    flushed(x.exp2())
}

/// `lg2.approx.ftz.f32`. The last bits may differ from the hardware's.
pub fn log2_approx(x: f32) -> f32 {
    flushed(x).log2()
}

/// `rcp.approx.ftz.f32`. The last bit may differ from the hardware's.
pub fn reciprocal_approx(x: f32) -> f32 {
    flushed(flushed(x).recip())
}

/// `rsqrt.approx.ftz.f32`. The last bits may differ from the hardware's.
pub fn rsqrt_approx(x: f32) -> f32 {
    flushed(x).sqrt().recip()
}

/// `sin.approx.ftz.f32`. The hardware's is far less accurate.
pub fn sin_approx(x: f32) -> f32 {
    flushed(x).sin()
}

/// `cos.approx.ftz.f32`. The hardware's is far less accurate.
pub fn cos_approx(x: f32) -> f32 {
    flushed(x).cos()
}

/// `cvt.rn.f16x2.f32`.
pub fn pack_f16(low: f32, high: f32) -> u32 {
    require_capability("cvt.f16x2", 80);
    u32::from(f16::from_f32(high).to_bits()) << 16 | u32::from(f16::from_f32(low).to_bits())
}

/// `cvt.rn.bf16x2.f32`.
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    require_capability("cvt.bf16x2", 80);
    u32::from(bf16::from_f32(high).to_bits()) << 16 | u32::from(bf16::from_f32(low).to_bits())
}

fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

//! Instructions on the bytes of a word.

use float8::{F8E4M3, F8E5M2};
use half::f16;

use super::Format;
use crate::machine::{require_capability, require_fp8};

/// `prmt.b32`, without its mode that replicates signs.
#[inline]
pub fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[selector as usize >> shift & 0xf]))
}

/// `dp4a`.
pub fn dp4a(formats: [Format; 2], a: u32, b: u32, acc: i32) -> i32 {
    let product = |k| formats[0].element(&a.to_le_bytes(), k) * formats[1].element(&b.to_le_bytes(), k);
    acc.wrapping_add((0..4).map(product).sum::<f32>() as i32)
}

/// `cvt.rni.s32.f32`.
pub fn round_to_i32(x: f32) -> i32 {
    x.round_ties_even() as i32
}

/// `cvt.pack.sat.s8.s32.b32`, or `.u8`.
pub fn pack_saturated(format: Format, low: i32, high: i32, rest: u32) -> u32 {
    require_capability("cvt.pack", 72);
    let byte = |x: i32| u32::from(if format == Format::U8 { x.clamp(0, 255) } else { x.clamp(-128, 127) } as u8);
    rest << 16 | byte(high) << 8 | byte(low)
}

/// `cvt.rn.satfinite.e4m3x2.f32`, or `.e5m2x2`.
pub fn pack_fp8(format: Format, low: f32, high: f32) -> u16 {
    require_fp8("cvt to FP8");
    u16::from_le_bytes([low, high].map(|x| match format {
        _ if x.is_nan() => 0x7f,
        Format::E5m2 => F8E5M2::from_f32(x).to_bits(),
        _ => F8E4M3::from_f32(x).to_bits(),
    }))
}

/// `cvt.rn.f16x2.e4m3x2`, or `.e5m2x2`.
pub fn widen_fp8(format: Format, pair: u16) -> u32 {
    require_fp8("cvt from FP8");
    bytemuck::cast([0, 1].map(|index| f16::from_f32(format.element(&pair.to_le_bytes(), index))))
}

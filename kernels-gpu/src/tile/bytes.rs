//! Conversions between f32 and words of four 8-bit elements.

use super::element::{DType, Element, Packed};
use super::math::Math;
use crate::instr::bytes::{pack_fp8, permute, widen_fp8};
use crate::instr::float::f16_to_f32;
use crate::kernel::Tier;

/// The top bit of each byte. Flipping it adds 128 to an i8, and makes it a u8.
pub const SIGNS: u32 = 0x8080_8080;

/// 1.5 × 2²³. Adding it rounds a small value to an integer, ties to even, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The values of i8 or u8 elements, less a zero point.
pub fn integer_values(is_unsigned: bool, zero_point: f32, word: u32) -> [f32; 4] {
    let (signs, origin) = if is_unsigned { (0, ROUNDER + zero_point) } else { (SIGNS, ROUNDER + zero_point + 128.0) };
    core::array::from_fn(|i| f32::from_bits(permute(word ^ signs, ROUNDER.to_bits(), 0x7650 + i as u32)) - origin)
}

/// Rounds each value to an integer, ties to even, adds a zero point, and saturates to i8 or u8.
pub fn integer_word(is_unsigned: bool, zero_point: f32, values: [f32; 4]) -> u32 {
    let least = if is_unsigned { 0.0 } else { -128.0 } - zero_point;
    let byte = |i: usize| (values[i].max(least).min(least + 255.0) + ROUNDER + zero_point).to_bits();
    permute(permute(byte(0), byte(1), 0x40), permute(byte(2), byte(3), 0x40), 0x5410)
}

/// The even and the odd elements of a word of FP8, as pairs of f16. E4M3 comes out [`E4M3_SHRINKAGE`] times too small.
pub fn fp8_as_f16(is_e5m2: bool, word: u32) -> [u32; 2] {
    const HIGH_BYTES: u32 = 0xff00_ff00;
    if is_e5m2 {
        return [word << 8 & HIGH_BYTES, word & HIGH_BYTES];
    }
    // The exponent gains a fifth bit, which is set only for the NaN, whose other bits are all ones.
    let magnitudes = word & !SIGNS | ((word & !SIGNS) + 0x0101_0101) & SIGNS;
    let pair = |magnitudes: u32, signs: u32| magnitudes & HIGH_BYTES >> 1 | signs & SIGNS & HIGH_BYTES;
    [pair(magnitudes << 7, word << 8), pair(magnitudes >> 1, word)]
}

/// The ratio that the biases of E4M3's and f16's exponents make.
pub const E4M3_SHRINKAGE: f32 = 256.0;

/// Whether a kernel of `M` and of this `tier` has instructions that convert FP8.
pub fn converts_fp8<M: Math>(tier: Tier) -> bool {
    M::HAS_FP8_MMA || tier == Tier::Sm90a
}

/// The values of E4M3 or E5M2 elements. `is_native` is a constant, from [`converts_fp8`].
pub fn fp8_values(is_native: bool, is_e5m2: bool, word: u32) -> [f32; 4] {
    let half = |pair: u32, i: usize| f16_to_f32((pair >> (16 * i)) as u16);
    if is_native {
        return core::array::from_fn(|i| half(widen_fp8(is_e5m2, (word >> (i / 2 * 16)) as u16), i % 2));
    }
    let pairs = fp8_as_f16(is_e5m2, word);
    core::array::from_fn(|i| half(pairs[i % 2], i / 2) * if is_e5m2 { 1.0 } else { E4M3_SHRINKAGE })
}

/// The nearest E4M3 or E5M2 to each value, ties to even and saturating. `is_native` is as for [`fp8_values`].
pub fn fp8_word(is_native: bool, is_e5m2: bool, values: [f32; 4]) -> u32 {
    if is_native {
        return pack_fp8(is_e5m2, values);
    }
    let (fraction_bits, least_normal, largest) =
        if is_e5m2 { (2, 1.0 / 16384.0, 57344.0) } else { (3, 1.0 / 64.0, 448.0) };
    let byte = |i: usize| {
        let (magnitude, dropped) = (values[i].abs().min(largest), 23 - fraction_bits);
        let binade = magnitude.max(least_normal).to_bits() & f32::INFINITY.to_bits();
        // The last place of this number is that of the FP8, so adding it rounds, and counts such places.
        let rounder = binade + (dropped << 23);
        let places = (magnitude + f32::from_bits(rounder)).to_bits() - rounder;
        let bits = places + ((binade - f32::to_bits(least_normal)) >> dropped);
        if values[i].is_nan() { 0x7f } else { bits | values[i].to_bits() >> 24 & 0x80 }
    };
    byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24
}

/// It also stands for any 8-bit operand, where only the size matters.
impl Element for u8 {
    const DTYPE: DType = DType::U8;
    type Acc = f32;

    fn widen(self) -> f32 {
        self.into()
    }

    fn narrow(acc: f32) -> Self {
        integer_word(true, 0.0, [acc; 4]) as u8
    }
}

impl Packed for u8 {
    fn word(acc: &[f32], index: usize) -> u32 {
        integer_word(true, 0.0, core::array::from_fn(|i| acc[4 * index + i]))
    }

    fn element(words: &[u32], index: usize) -> f32 {
        integer_values(true, 0.0, words[index / 4])[index % 4]
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use float8::{F8E4M3, F8E5M2};

    use super::*;

    fn is_same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn every_fp8_widens_to_its_value_in_every_place() {
        for (bits, place) in (0..=255).flat_map(|bits| (0..4).map(move |place| (bits, place))) {
            let mut bytes = [0x7f, 0xff, 0x7f, 0xff];
            bytes[place] = bits;
            let value = |is_e5m2| fp8_values(false, is_e5m2, u32::from_le_bytes(bytes))[place];
            assert!(is_same(value(false), F8E4M3::from_bits(bits).to_f32()), "E4M3 {bits:#x}");
            assert!(is_same(value(true), F8E5M2::from_bits(bits).to_f32()), "E5M2 {bits:#x}");
        }
    }

    #[test]
    fn rounding_to_fp8_is_the_same_on_every_tier() {
        for upper in 0..=0xffff {
            let values = [0, 1, 0x8000, 0xffff].map(|lower| f32::from_bits(upper << 16 | lower));
            for is_e5m2 in [false, true] {
                assert_eq!(fp8_word(false, is_e5m2, values), fp8_word(true, is_e5m2, values), "{values:?}");
            }
        }
    }

    #[test]
    fn an_integer_is_rounded_to_even_before_its_zero_point_is_added() {
        let values = [0.5, -1.5, 1e30, f32::NEG_INFINITY];
        assert_eq!(integer_word(true, 3.0, values).to_le_bytes(), [3, 1, 255, 0]);
        assert_eq!(integer_word(false, -7.0, values).to_le_bytes().map(u8::cast_signed), [-7, -9, 127, -128]);
        assert_eq!(integer_values(true, 3.0, 0x00ff_0103), [0.0, -2.0, 252.0, -3.0]);
        assert_eq!(integer_values(false, -7.0, 0x807f_f7f9), [0.0, -2.0, 134.0, -121.0]);
    }
}

//! The ways in which files store one real number.

use std::fmt;

use warpweft::{F8E4M3, F8E5M2, bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Bool,
    Signed {
        bytes: usize,
    },
    Unsigned {
        bytes: usize,
    },
    E4m3,
    E5m2,
    Bf16,
    F16,
    F32,
    F64,
    /// The x87's 80 bits, padded to 128.
    Extended,
    /// IEEE binary128.
    Quadruple,
}

impl Number {
    pub fn bytes(self) -> usize {
        match self {
            Self::Signed { bytes } | Self::Unsigned { bytes } => bytes,
            Self::Bool | Self::E4m3 | Self::E5m2 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Extended | Self::Quadruple => 16,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Signed { .. } | Self::Unsigned { .. })
    }

    /// The value of one element, from its bytes in little-endian order.
    #[inline]
    pub fn decode(self, element: &[u8]) -> f64 {
        let bits = element.iter().rfold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
        match self {
            Self::Bool => f64::from(bits != 0),
            Self::Signed { bytes } => ((bits as i64) << (64 - 8 * bytes) >> (64 - 8 * bytes)) as f64,
            Self::Unsigned { .. } => bits as u64 as f64,
            Self::E4m3 => F8E4M3::from_bits(bits as u8).to_f64(),
            Self::E5m2 => F8E5M2::from_bits(bits as u8).to_f64(),
            Self::Bf16 => bf16::from_bits(bits as u16).into(),
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits as u64),
            Self::Extended => long_double((bits >> 64) as u16, bits as u64),
            // The leading one is implied. It is wrong for zeros and subnormals, but those underflow an f64 anyway.
            Self::Quadruple => long_double((bits >> 112) as u16, 1 << 63 | (bits >> 49) as u64),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = 8 * self.bytes();
        match self {
            Self::Bool => f.write_str("bool"),
            Self::Signed { .. } => write!(f, "i{bits}"),
            Self::Unsigned { .. } => write!(f, "u{bits}"),
            Self::E4m3 => f.write_str("e4m3"),
            Self::E5m2 => f.write_str("e5m2"),
            Self::Bf16 => f.write_str("bf16"),
            Self::F16 | Self::F32 | Self::F64 => write!(f, "f{bits}"),
            Self::Extended | Self::Quadruple => f.write_str("longdouble"),
        }
    }
}

/// A number with a sign, 15 bits of exponent, and a significand whose point follows its top bit.
fn long_double(sign_and_exponent: u16, significand: u64) -> f64 {
    const BIAS: i32 = 0x3fff;
    let magnitude = match sign_and_exponent & 0x7fff {
        0x7fff if significand << 1 == 0 => f64::INFINITY,
        0x7fff => f64::NAN,
        exponent => libm::ldexp(significand as f64, i32::from(exponent) - BIAS - 63),
    };
    if sign_and_exponent >> 15 == 1 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_long_doubles_decode() {
        let extended = |bits: u128| Number::Extended.decode(&(0xdead << 80 | bits).to_le_bytes());
        assert_eq!([0xc000_a000 << 48, 0, 0x7fff_8000 << 48].map(extended), [-2.5, 0.0, f64::INFINITY]);
        let quadruple = |bits: u128| Number::Quadruple.decode(&bits.to_le_bytes());
        assert_eq!([0xc000_4000 << 96, 0, 0x7fff << 112].map(quadruple), [-2.5, 0.0, f64::INFINITY]);
        assert!(extended(0x7fff_c000 << 48).is_nan() && quadruple(0x7fff_8000 << 96).is_nan());
    }

    #[test]
    fn integers_keep_their_sign_at_every_width() {
        for bytes in [1, 2, 4, 8] {
            let top_bit = &(1u64 << 63).to_le_bytes()[8 - bytes..];
            let magnitude = 2f64.powi(8 * bytes as i32 - 1);
            assert_eq!(Number::Signed { bytes }.decode(top_bit), -magnitude);
            assert_eq!(Number::Unsigned { bytes }.decode(top_bit), magnitude);
        }
    }
}

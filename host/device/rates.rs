//! How fast each card multiplies. The driver does not report it, and cards of one compute capability differ.

use std::ops::RangeInclusive;

use warpweft_kernels::tile::math::Arithmetic;

use crate::{Arch, DType};

/// The multiply-adds that one multiprocessor completes in a cycle, or 0 where it lacks the unit.
///
/// Each is NVIDIA's dense peak in FLOPS, over twice the multiprocessors and their boost clock. The tensor cores' are
/// those of `mma.sync`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rates {
    pub fma_f32: f64,
    pub fma_f64: f64,
    /// With f32 accumulators.
    pub tensor_16_bit: f64,
    pub tensor_tf32: f64,
    pub tensor_f64: f64,
    pub tensor_int8: f64,
    /// With f32 accumulators. It is the 16-bit rate where FP8 is widened to f16.
    pub tensor_fp8: f64,
}

const fn rates([fma_f32, fma_f64]: [f64; 2], [tensor_16_bit, tensor_tf32, tensor_f64]: [f64; 3]) -> Rates {
    Rates {
        fma_f32,
        fma_f64,
        tensor_16_bit,
        tensor_tf32,
        tensor_f64,
        tensor_int8: 2.0 * tensor_16_bit,
        tensor_fp8: tensor_16_bit,
    }
}

/// The same rates on a card that accumulates in f32 at half speed, which its integers do not.
const fn with_full_int8(rates: Rates) -> Rates {
    Rates { tensor_int8: 2.0 * rates.tensor_int8, ..rates }
}

/// Words in the names of the cards with a TU116 or a TU117.
const TURING_WITHOUT_TENSOR_CORES: &[&str] =
    &["GTX", "MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000", "30HX"];

/// Compute capabilities, the words of which a card's name must have one if there are any, and the rates. The first row
/// that matches counts.
const TABLE: &[(RangeInclusive<u32>, &[&str], Rates)] = &[
    // V100.
    (70..=74, &[], rates([64.0, 32.0], [512.0, 0.0, 0.0])),
    // They run `mma.sync` at no published rate, and this one keeps plans away from it.
    (75..=79, TURING_WITHOUT_TENSOR_CORES, rates([64.0, 2.0], [16.0, 0.0, 0.0])),
    // RTX 20. Every GeForce card accumulates in f32 at half the rate of its professional twin.
    (75..=79, &["GeForce"], with_full_int8(rates([64.0, 2.0], [256.0, 0.0, 0.0]))),
    // T4, Quadro RTX.
    (75..=79, &[], rates([64.0, 2.0], [512.0, 0.0, 0.0])),
    // A100, A30.
    (80..=80, &[], rates([64.0, 32.0], [1024.0, 512.0, 64.0])),
    // Orin.
    (87..=87, &[], rates([128.0, 2.0], [1024.0, 512.0, 0.0])),
    // H100, H200.
    (90..=90, &[], Rates::HOPPER),
    // B200. Its published peak needs `tcgen05`, so `mma.sync` is taken to be as fast as on Hopper.
    (100..=100, &[], Rates { tensor_f64: 64.0, ..Rates::HOPPER }),
    // B300.
    (101..=109, &[], Rates { fma_f64: 2.0, tensor_f64: 0.0, ..Rates::HOPPER }),
    // RTX 30, 40 and 50, and the two cards for servers that have their rates.
    (81..=u32::MAX, &["GeForce", "A10G", "L40"], with_full_int8(rates([128.0, 2.0], [256.0, 128.0, 0.0]))),
    // A10, A40, L4, L40S, the RTX cards for workstations, and whatever is newer than this table.
    (81..=u32::MAX, &[], rates([128.0, 2.0], [512.0, 256.0, 0.0])),
];

impl Rates {
    /// Those of the card that the cost models were fitted on. Only `wgmma` reaches its tensor cores' peak of 2048 and
    /// 1024: `mma.sync` was measured at two thirds of that.
    pub const HOPPER: Self = rates([128.0, 64.0], [1365.0, 682.5, 128.0]);

    /// Those of the card that the driver calls `name`.
    pub fn of(arch: Arch, name: &str) -> Self {
        let is_in_name = |word: &&str| name.split([' ', '-']).any(|part| part.eq_ignore_ascii_case(word));
        let row = TABLE.iter().find(|(capabilities, words, _)| {
            capabilities.contains(&arch.number()) && (words.is_empty() || words.iter().any(is_in_name))
        });
        let rates = row.expect("every compute capability has a row for any name").2;
        // The other GPUs that have an `mma.sync` of FP8 widen its operands themselves.
        let multiplies_fp8 = matches!(arch.number(), 89 | 120..);
        Self { tensor_fp8: if multiplies_fp8 { 2.0 } else { 1.0 } * rates.tensor_16_bit, ..rates }
    }

    /// The rate of the FMA units, when they sum products of `dtype`.
    pub fn fmas_per_cycle(&self, dtype: DType) -> f64 {
        if dtype == DType::F64 { self.fma_f64 } else { self.fma_f32 }
    }

    /// The rate of `mma.sync`, where an operation is one byte of K on one accumulator. 3xTF32 has three for each.
    pub fn mma_operations_per_cycle(&self, arithmetic: Arithmetic) -> f64 {
        match arithmetic {
            Arithmetic::Int8 => self.tensor_int8,
            Arithmetic::Fp8 if self.tensor_fp8 > self.tensor_16_bit => self.tensor_fp8,
            // Widening takes about as long as multiplying.
            Arithmetic::Fp8 => self.tensor_fp8 / 2.0,
            Arithmetic::Half => 2.0 * self.tensor_16_bit,
            _ => 4.0 * self.tensor_tf32,
        }
    }

    /// The fewest cycles that a multiprocessor spends on one product of `dtype`, without `wgmma`.
    pub fn product_cycles(&self, arithmetic: Arithmetic, dtype: DType) -> f64 {
        match arithmetic {
            Arithmetic::Fma => 1.0 / self.fmas_per_cycle(dtype),
            Arithmetic::Int8 => 1.0 / self.tensor_int8,
            Arithmetic::Fp8 => 1.0 / self.tensor_fp8,
            Arithmetic::Half => 1.0 / self.tensor_16_bit,
            Arithmetic::Tf32 => 1.0 / self.tensor_tf32,
            Arithmetic::Tf32x3 => 3.0 / self.tensor_tf32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_known_by_its_name_and_its_compute_capability() {
        for (arch, name, tensor_16_bit) in [
            ("sm_75", "Tesla T4", 512.0),
            ("sm_75", "GeForce RTX 2080 Ti", 256.0),
            ("sm_75", "NVIDIA GeForce GTX 1660 SUPER", 16.0),
            ("sm_75", "NVIDIA T1200 Laptop GPU", 16.0),
            ("sm_80", "NVIDIA A100-SXM4-80GB MIG 3g.40gb", 1024.0),
            ("sm_86", "NVIDIA A10", 512.0),
            ("sm_86", "NVIDIA A10G", 256.0),
            ("sm_86", "NVIDIA RTX A6000", 512.0),
            ("sm_86", "NVIDIA GeForce RTX 3060 Laptop GPU", 256.0),
            ("sm_89", "NVIDIA L4", 512.0),
            ("sm_89", "NVIDIA L40-24Q", 256.0),
            ("sm_89", "NVIDIA L40S", 512.0),
            ("sm_90", "NVIDIA H200", 1365.0),
            ("sm_130", "NVIDIA GeForce RTX 6090", 256.0),
            ("sm_130", "", 512.0),
        ] {
            assert_eq!(Rates::of(arch.parse().unwrap(), name).tensor_16_bit, tensor_16_bit, "{name}");
        }
    }
}

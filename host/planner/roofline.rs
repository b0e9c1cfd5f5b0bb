//! The two sides of a device's roofline, which no plan passes for long.

use crate::device::capabilities::Capabilities;
use crate::{Arch, DType, Device, Precision};

/// The multiply-adds of `wgmma` for each multiprocessor and cycle, in 16 bits and in TF32.
const WGMMA_RATES: [f64; 2] = [2048.0, 1024.0];

impl Device {
    /// The most floating-point operations a second on `dtype`, two for each product, at the card's peak clock.
    ///
    /// It is the rate of the fastest unit that `precision` allows. Past Hopper it is that of `mma.sync`.
    pub fn peak_flops(&self, dtype: DType, precision: Precision) -> f64 {
        let (rates, has_wgmma) = (&self.target.rates, Capabilities::of(self.arch()).contains(Capabilities::WGMMA));
        let [half, tf32] = if has_wgmma { WGMMA_RATES } else { [rates.tensor_16_bit, rates.tensor_tf32] };
        let tensor = match (dtype, precision) {
            (DType::F64, _) => rates.tensor_f64,
            (DType::F32, Precision::Strict) => 0.0,
            (DType::F32, Precision::Tf32) => tf32,
            (DType::F32, _) => tf32 / 3.0,
            // bf16 came with TF32, and FP8 can be multiplied as f16 from then on.
            (DType::Bf16 | DType::E4m3 | DType::E5m2, _) if tf32 == 0.0 => 0.0,
            (DType::I8 | DType::U8, _) if self.arch() < Arch::Sm75 => 0.0,
            (DType::I8 | DType::U8, _) if !has_wgmma => rates.tensor_int8,
            (DType::E4m3 | DType::E5m2, _) if !has_wgmma => rates.tensor_fp8,
            _ if dtype.size() == 1 => 2.0 * half,
            _ => half,
        };
        2e6 * self.target.device_cycles_per_us() * tensor.max(rates.fmas_per_cycle(dtype))
    }

    /// The peak bandwidth of the device's memory, in bytes a second.
    pub fn peak_bandwidth(&self) -> f64 {
        1e6 * self.target.bytes_per_us
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;

    #[test]
    fn an_a100_has_its_published_peaks() {
        let device = Device::emulated_card("a100".parse().unwrap());
        let kinds = [(DType::Bf16, Precision::Full), (DType::F32, Precision::Tf32), (DType::F32, Precision::Strict)];
        assert_eq!(
            kinds.map(|(dtype, precision)| (device.peak_flops(dtype, precision) / 1e12).round()),
            [312.0, 156.0, 19.0]
        );
        assert_eq!((device.peak_flops(DType::F64, Precision::Full) / 1e11).round(), 195.0);
    }
}

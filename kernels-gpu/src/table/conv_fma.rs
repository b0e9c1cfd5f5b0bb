//! The implicit GEMM on FMA units, by type, the tile's M, N and K, and each thread's rows and columns.
//!
//! The `dmma` rows run on the f64 tensor cores, and start with the rows of their `mma.sync` in place of a type. A k-tile of 16
//! takes whole cache lines, which suits a channels-first wgrad that memory bounds. The rows that end in `x16` are for that.

use crate::gemm::mainloop::fma::dmma::Dmma;
use crate::gemm::mainloop::fma::{Fma, Shape};
use crate::ops::conv::fma::Conv;

rows! { Shape;
    conv_fma_{f32,bf16,f16}_128x128 = Conv<Fma<T, 128, 128, 8, 8, 8>>;
    conv_fma_{f32,bf16,f16,f64}_128x64 = Conv<Fma<T, 128, 64, 8, 8, 8>>;
    conv_fma_{f32,f64}_64x64 = Conv<Fma<T, 64, 64, 8, 4, 8>>;
    conv_fma_{f32,bf16,f16}_128x32 = Conv<Fma<T, 128, 32, 8, 8, 4>>;
    conv_fma_f64_64x32 = Conv<Fma<f64, 64, 32, 8, 4, 4>>;

    conv_fma_dmma8_128x128 = Conv<Dmma<8, 128, 128, 16, 8, 8>>;
    conv_fma_dmma8_128x64 = Conv<Dmma<8, 128, 64, 8, 8, 8>>;
    conv_fma_dmma8_64x64 = Conv<Dmma<8, 64, 64, 8, 4, 8>>;
    conv_fma_dmma8_128x32 = Conv<Dmma<8, 128, 32, 8, 8, 4>>;
    conv_fma_dmma8_32x64 = Conv<Dmma<8, 32, 64, 8, 4, 8>>;
    conv_fma_dmma16_128x128 = Conv<Dmma<16, 128, 128, 16, 8, 8>>;
    conv_fma_dmma16_128x64 = Conv<Dmma<16, 128, 64, 8, 8, 8>>;
    conv_fma_dmma16_64x64 = Conv<Dmma<16, 64, 64, 8, 4, 8>>;
    conv_fma_dmma16_128x32 = Conv<Dmma<16, 128, 32, 8, 8, 4>>;
    conv_fma_dmma16_32x64 = Conv<Dmma<16, 32, 64, 8, 4, 8>>;
    conv_fma_dmma16_128x64x16 = Conv<Dmma<16, 128, 64, 16, 8, 8>>;
    conv_fma_dmma16_64x128x16 = Conv<Dmma<16, 64, 128, 16, 8, 8>>;
}

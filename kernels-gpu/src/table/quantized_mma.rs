//! The implicit GEMM of 8-bit operands on `mma.sync`, by arithmetic, the tile's M, N and K, and the warps along M and N.

use crate::gemm::mainloop::mma::Mma;
use crate::ops::conv::ampere::{Spec, quantized::Fprop};
use crate::tile::math::{AdaFp8, Fp8, Int8, TuringInt8};

rows! { Spec;
    quantized_mma_int8_128x128x128 = Fprop<Mma<Int8, 128, 128, 128, 2, 2>>;
    quantized_mma_int8_256x64x64 = Fprop<Mma<Int8, 256, 64, 64, 4, 1>>;
    quantized_mma_int8_64x64x128 = Fprop<Mma<Int8, 64, 64, 128, 2, 2>>;
    quantized_mma_int8_128x32x64 = Fprop<Mma<Int8, 128, 32, 64, 4, 1>>;

    quantized_mma_fp8_128x64x64 = Fprop<Mma<Fp8, 128, 64, 64, 4, 1>>;
    quantized_mma_fp8_128x32x64 = Fprop<Mma<Fp8, 128, 32, 64, 4, 1>>;

    quantized_mma_ada_fp8_64x64x128 = Fprop<Mma<AdaFp8, 64, 64, 128, 2, 2>>;
    quantized_mma_ada_fp8_128x64x64 = Fprop<Mma<AdaFp8, 128, 64, 64, 4, 1>>;
    quantized_mma_ada_fp8_128x32x64 = Fprop<Mma<AdaFp8, 128, 32, 64, 4, 1>>;

    quantized_mma_turing_int8_128x64x64 = Fprop<Mma<TuringInt8, 128, 64, 64, 2, 2>>;
    quantized_mma_turing_int8_128x32x64 = Fprop<Mma<TuringInt8, 128, 32, 64, 4, 1>>;
}

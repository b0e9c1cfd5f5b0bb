//! Hopper's implicit GEMM on 8-bit operands, by arithmetic, consumers, and each consumer's rows and columns. FP8's first
//! is for short sums. The others are smaller, as they keep totals beside their accumulators.

use crate::instr::wgmma::Columns;
use crate::ops::conv::hopper::{Spec, quantized::Hopper};
use crate::tile::math::{Fp8, Int8};

rows! { Spec;
    quantized_hopper_int8_2x64x256 = Hopper<Int8, Columns<256>, 1, 2>;
    quantized_hopper_int8_2x64x160 = Hopper<Int8, Columns<160>, 1, 2>;
    quantized_hopper_int8_2x128x128 = Hopper<Int8, Columns<128>, 2, 2>;
    quantized_hopper_int8_3x64x128 = Hopper<Int8, Columns<128>, 1, 3>;
    quantized_hopper_int8_2x128x96 = Hopper<Int8, Columns<96>, 2, 2>;
    quantized_hopper_int8_2x192x64 = Hopper<Int8, Columns<64>, 3, 2>;
    quantized_hopper_int8_3x128x64 = Hopper<Int8, Columns<64>, 2, 3>;
    quantized_hopper_int8_2x64x64 = Hopper<Int8, Columns<64>, 1, 2>;
    quantized_hopper_int8_2x256x32 = Hopper<Int8, Columns<32>, 4, 2>;

    quantized_hopper_fp8_2x128x128 = Hopper<Fp8, Columns<128>, 2, 2>;
    quantized_hopper_fp8_2x64x192 = Hopper<Fp8, Columns<192>, 1, 2>;
    quantized_hopper_fp8_2x64x160 = Hopper<Fp8, Columns<160>, 1, 2>;
    quantized_hopper_fp8_3x64x128 = Hopper<Fp8, Columns<128>, 1, 3>;
    quantized_hopper_fp8_2x64x128 = Hopper<Fp8, Columns<128>, 1, 2>;
    quantized_hopper_fp8_2x128x96 = Hopper<Fp8, Columns<96>, 2, 2>;
    quantized_hopper_fp8_2x192x64 = Hopper<Fp8, Columns<64>, 3, 2>;
    quantized_hopper_fp8_2x64x64 = Hopper<Fp8, Columns<64>, 1, 2>;
    quantized_hopper_fp8_2x256x32 = Hopper<Fp8, Columns<32>, 4, 2>;
}

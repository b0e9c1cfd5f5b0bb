//! Thin layers of 8-bit operands, by arithmetic, and a warp's rows and columns.

use crate::ops::conv::quantized_thin::{Spec, Thin};
use crate::tile::math::{AdaFp8, Fp8, Int8, TuringInt8};

rows! { Spec;
    quantized_thin_int8_32x64 = Thin<Int8, 2, 8>;
    quantized_thin_int8_64x32 = Thin<Int8, 4, 4>;
    quantized_thin_fp8_32x64 = Thin<Fp8, 2, 8>;
    quantized_thin_ada_fp8_32x64 = Thin<AdaFp8, 2, 8>;
    quantized_thin_ada_fp8_64x32 = Thin<AdaFp8, 4, 4>;
    quantized_thin_turing_int8_32x64 = Thin<TuringInt8, 2, 8>;
}

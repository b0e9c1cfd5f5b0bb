//! The general fprop and dgrad of 8-bit operands, by arithmetic, and the sums that zero points need.

use crate::ops::conv::direct::{quantized::Fprop, window_sums::WindowSums};
use crate::tile::math::{Arithmetic, Fp8, Int8};

rows! { Option<Arithmetic>;
    quantized_direct_int8 = Fprop<Int8>;
    quantized_direct_fp8 = Fprop<Fp8>;
    quantized_window_sums = WindowSums;
}

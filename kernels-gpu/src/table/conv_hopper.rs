//! Hopper's implicit GEMM, by type, consumers, and each consumer's rows and columns.

pub use crate::gemm::epilogue::statistics::WithStatistics;
pub use crate::instr::wgmma::Columns;
pub use crate::ops::conv::hopper::{Hopper, Spec};

/// Hands the rows that take any epilogue, and any `$more`, to [`rows!`](crate::rows): for this family or for a user's function.
#[doc(hidden)]
#[macro_export]
macro_rules! conv_hopper_rows {
    ($head:tt $(; $($more:tt)*)?) => {
        $crate::rows! { $head;
            conv_hopper_{bf16,f16,tf32}_2x64x256 = Hopper<T, Columns<256>, 1, 2>;
            conv_hopper_{bf16,f16,tf32}_3x64x192 = Hopper<T, Columns<192>, 1, 3>;
            conv_hopper_{bf16,f16,tf32}_2x128x160 = Hopper<T, Columns<160>, 2, 2>;
            conv_hopper_{bf16,f16,tf32}_2x64x160 = Hopper<T, Columns<160>, 1, 2>;
            conv_hopper_{bf16,f16,tf32}_2x128x128 = Hopper<T, Columns<128>, 2, 2>;
            conv_hopper_{bf16,f16,tf32}_3x64x128 = Hopper<T, Columns<128>, 1, 3>;
            conv_hopper_tf32_2x64x128 = Hopper<tf32, Columns<128>, 1, 2>;
            conv_hopper_{bf16,f16,tf32}_3x128x96 = Hopper<T, Columns<96>, 2, 3>;
            conv_hopper_{bf16,f16,tf32}_2x128x96 = Hopper<T, Columns<96>, 2, 2>;
            conv_hopper_{bf16,f16,tf32}_2x256x64 = Hopper<T, Columns<64>, 4, 2>;
            conv_hopper_{bf16,f16,tf32}_3x192x64 = Hopper<T, Columns<64>, 3, 3>;
            conv_hopper_{bf16,f16,tf32}_2x128x64 = Hopper<T, Columns<64>, 2, 2>;
            conv_hopper_{bf16,f16,tf32}_2x64x64 = Hopper<T, Columns<64>, 1, 2>;
            conv_hopper_{bf16,f16,tf32}_2x256x32 = Hopper<T, Columns<32>, 4, 2>;

            conv_hopper_tf32x3_2x64x160 = Hopper<Tf32x3, Columns<160>, 1, 2>;
            conv_hopper_tf32x3_2x64x128 = Hopper<Tf32x3, Columns<128>, 1, 2>;
            conv_hopper_tf32x3_3x64x96 = Hopper<Tf32x3, Columns<96>, 1, 3>;
            conv_hopper_tf32x3_2x128x64 = Hopper<Tf32x3, Columns<64>, 2, 2>;
            conv_hopper_tf32x3_3x64x64 = Hopper<Tf32x3, Columns<64>, 1, 3>;
            conv_hopper_tf32x3_2x64x64 = Hopper<Tf32x3, Columns<64>, 1, 2>;
            conv_hopper_tf32x3_3x128x32 = Hopper<Tf32x3, Columns<32>, 2, 3>;
            $($($more)*)?
        }
    };
}

#[cfg(not(custom_epilogues))]
conv_hopper_rows! { Spec;
    conv_hopper_stats_{bf16,f16,tf32}_2x64x256 = Hopper<WithStatistics<T>, Columns<256>, 1, 2>;
    conv_hopper_stats_{bf16,f16}_2x128x128 = Hopper<WithStatistics<T>, Columns<128>, 2, 2>;
    conv_hopper_stats_{bf16,f16}_3x64x128 = Hopper<WithStatistics<T>, Columns<128>, 1, 3>;
    conv_hopper_stats_{bf16,f16}_2x128x96 = Hopper<WithStatistics<T>, Columns<96>, 2, 2>;
    conv_hopper_stats_{bf16,f16}_2x256x64 = Hopper<WithStatistics<T>, Columns<64>, 4, 2>;
    conv_hopper_stats_tf32_2x64x128 = Hopper<WithStatistics<tf32>, Columns<128>, 1, 2>;
    conv_hopper_stats_tf32_2x128x64 = Hopper<WithStatistics<tf32>, Columns<64>, 2, 2>;
}

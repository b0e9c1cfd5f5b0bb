//! The implicit GEMM from Ampere on, by type, the tile's M, N and K, and the warps along M and N.

pub use crate::gemm::mainloop::mma::Mma;
pub use crate::ops::conv::ampere::{Fprop, Spec, Wgrad};

/// Hands the rows to [`rows!`](crate::rows), for this family or for a user's epilogue.
#[doc(hidden)]
#[macro_export]
macro_rules! conv_ampere_rows {
    ($head:tt) => {
        $crate::rows! { $head;
            conv_ampere_{bf16,f16}_128x128x64 = Fprop<Mma<T, 128, 128, 64, 2, 2>>;
            conv_ampere_{bf16,f16}_192x128x64 = Fprop<Mma<T, 192, 128, 64, 4, 2>>;
            conv_ampere_{bf16,f16}_192x160x64 = Fprop<Mma<T, 192, 160, 64, 4, 2>>;
            conv_ampere_{bf16,f16}_128x96x64 = Fprop<Mma<T, 128, 96, 64, 2, 2>>;
            conv_ampere_{bf16,f16}_256x64x32 = Fprop<Mma<T, 256, 64, 32, 4, 1>>;
            conv_ampere_{bf16,f16}_64x64x64 = Fprop<Mma<T, 64, 64, 64, 2, 2>>;
            conv_ampere_{bf16,f16}_128x32x64 = Fprop<Mma<T, 128, 32, 64, 4, 1>>;

            conv_ampere_tf32_128x128x32 = Fprop<Mma<Tf32, 128, 128, 32, 4, 2>>;
            conv_ampere_tf32_192x128x32 = Fprop<Mma<Tf32, 192, 128, 32, 4, 2>>;
            conv_ampere_tf32_128x96x32 = Fprop<Mma<Tf32, 128, 96, 32, 2, 2>>;
            conv_ampere_tf32_128x64x32 = Fprop<Mma<Tf32, 128, 64, 32, 4, 1>>;
            conv_ampere_tf32_64x64x32 = Fprop<Mma<Tf32, 64, 64, 32, 2, 2>>;
            conv_ampere_tf32_128x32x32 = Fprop<Mma<Tf32, 128, 32, 32, 4, 1>>;

            conv_ampere_tf32x3_64x64x32 = Fprop<Mma<Tf32x3, 64, 64, 32, 2, 2>>;

            conv_ampere_wgrad_{bf16,f16}_128x128x64 = Wgrad<Mma<T, 128, 128, 64, 2, 2>>;
            conv_ampere_wgrad_{bf16,f16}_192x128x64 = Wgrad<Mma<T, 192, 128, 64, 4, 2>>;
            conv_ampere_wgrad_{bf16,f16}_192x160x64 = Wgrad<Mma<T, 192, 160, 64, 4, 2>>;
            conv_ampere_wgrad_{bf16,f16}_128x96x64 = Wgrad<Mma<T, 128, 96, 64, 2, 2>>;
            conv_ampere_wgrad_{bf16,f16}_192x64x64 = Wgrad<Mma<T, 192, 64, 64, 4, 1>>;
            conv_ampere_wgrad_{bf16,f16}_64x64x64 = Wgrad<Mma<T, 64, 64, 64, 2, 2>>;

            conv_ampere_wgrad_tf32_128x128x32 = Wgrad<Mma<Tf32, 128, 128, 32, 2, 2>>;
            conv_ampere_wgrad_tf32_192x128x32 = Wgrad<Mma<Tf32, 192, 128, 32, 4, 2>>;
            conv_ampere_wgrad_tf32_192x64x32 = Wgrad<Mma<Tf32, 192, 64, 32, 4, 1>>;
            conv_ampere_wgrad_tf32_64x64x32 = Wgrad<Mma<Tf32, 64, 64, 32, 2, 2>>;

            conv_ampere_wgrad_tf32x3_64x64x32 = Wgrad<Mma<Tf32x3, 64, 64, 32, 2, 2>>;
        }
    };
}

#[cfg(not(custom_epilogues))]
conv_ampere_rows!(Spec);

//! The implicit GEMM on Turing, by the tile's M, N and K, and the warps along M and N.
//!
//! Two stages of each fill at most half of Turing's shared memory, so one block multiplies while another waits.

pub use crate::gemm::mainloop::mma::Mma;
pub use crate::ops::conv::ampere::{Fprop, Spec, Wgrad};
pub use crate::tile::math::TuringF16;

/// Hands the rows to [`rows!`](crate::rows), for this family or for a user's epilogue.
#[doc(hidden)]
#[macro_export]
macro_rules! conv_turing_rows {
    ($head:tt) => {
        $crate::rows! { $head;
            conv_turing_f16_128x128x32 = Fprop<Mma<TuringF16, 128, 128, 32, 2, 2>>;
            conv_turing_f16_128x64x32 = Fprop<Mma<TuringF16, 128, 64, 32, 2, 2>>;
            conv_turing_f16_64x64x64 = Fprop<Mma<TuringF16, 64, 64, 64, 2, 2>>;
            conv_turing_f16_128x32x32 = Fprop<Mma<TuringF16, 128, 32, 32, 4, 1>>;

            conv_turing_wgrad_f16_128x128x32 = Wgrad<Mma<TuringF16, 128, 128, 32, 2, 2>>;
            conv_turing_wgrad_f16_128x64x32 = Wgrad<Mma<TuringF16, 128, 64, 32, 2, 2>>;
            conv_turing_wgrad_f16_64x64x64 = Wgrad<Mma<TuringF16, 64, 64, 64, 2, 2>>;
        }
    };
}

#[cfg(not(custom_epilogues))]
conv_turing_rows!(Spec);

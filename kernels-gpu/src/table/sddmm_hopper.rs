//! Hopper's SDDMM, by type, each consumer's rows and columns, and the k-tiles after which accumulators are promoted.

use crate::instr::wgmma::Columns;
use crate::ops::sparse::sddmm_hopper::Hopper;
use crate::gemm::epilogue::sample::TileSpec;

rows! { TileSpec;
    sddmm_hopper_{bf16,f16}_64x64 = Hopper<T, Columns<64>, 1, 0>;
    sddmm_hopper_{bf16,f16}_64x128 = Hopper<T, Columns<128>, 1, 0>;
    sddmm_hopper_{bf16,f16}_64x192 = Hopper<T, Columns<192>, 1, 0>;
    sddmm_hopper_{bf16,f16}_64x256 = Hopper<T, Columns<256>, 1, 0>;
    sddmm_hopper_{bf16,f16}_128x128 = Hopper<T, Columns<128>, 2, 0>;
    sddmm_hopper_{bf16,f16}_64x128_deep = Hopper<T, Columns<128>, 1, 64>;

    sddmm_hopper_tf32_64x64 = Hopper<Tf32, Columns<64>, 1, 64>;
    sddmm_hopper_tf32_64x128 = Hopper<Tf32, Columns<128>, 1, 64>;
    sddmm_hopper_tf32_64x256 = Hopper<Tf32, Columns<256>, 1, 0>;
    sddmm_hopper_tf32x3_64x64 = Hopper<Tf32x3, Columns<64>, 1, 1>;
    sddmm_hopper_tf32x3_64x128 = Hopper<Tf32x3, Columns<128>, 1, 1>;
    sddmm_hopper_tf32x3_128x64 = Hopper<Tf32x3, Columns<64>, 2, 1>;
}

//! SDDMM's tiles before Hopper, by type, the tile's M, N and K, and the warps along M and N or a thread's rows and
//! columns.

use crate::gemm::epilogue::sample::TileSpec;
use crate::gemm::mainloop::{fma::Fma, mma::Mma};
use crate::ops::sparse::sddmm_tiles::{FmaTiles, MmaTiles, staged::StagedTiles};
use crate::tile::math::TuringF16;

rows! { TileSpec;
    sddmm_mma_{bf16,f16}_64 = MmaTiles<Mma<T, 64, 64, 64, 2, 1>>;
    sddmm_mma_{bf16,f16}_128 = MmaTiles<Mma<T, 128, 128, 64, 4, 2>>;
    sddmm_mma_tf32_64 = MmaTiles<Mma<Tf32, 64, 64, 32, 2, 1>>;
    sddmm_mma_tf32_128 = MmaTiles<Mma<Tf32, 128, 128, 32, 4, 2>>;
    // A warp has half as many rows, as the corrections have accumulators of their own.
    sddmm_mma_tf32x3_64 = MmaTiles<Mma<Tf32x3, 64, 64, 32, 4, 1>>;
    sddmm_turing_f16_64 = MmaTiles<Mma<TuringF16, 64, 64, 32, 2, 1>>;
    sddmm_turing_f16_128 = MmaTiles<Mma<TuringF16, 128, 128, 64, 4, 2>>;
    sddmm_fma_f32_64 = FmaTiles<Fma<f32, 64, 64, 16, 8, 8>>;
    sddmm_fma_f32_128 = FmaTiles<Fma<f32, 128, 128, 16, 8, 8>>;
    sddmm_staged_f32_64x64 = StagedTiles<64, 2>;
    sddmm_staged_f32_64x256 = StagedTiles<64, 8>;
}

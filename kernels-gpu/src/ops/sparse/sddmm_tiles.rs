//! SDDMM before Hopper: multiplies whole tiles on the [`mma`] or the [`fma`] mainloop, and
//! [samples](crate::gemm::epilogue::sample) the accumulators.
//!
//! A block has one tile, and each warp one or two subtiles of it. The staging buffers reuse the stages. A third
//! kernel, [`staged::StagedTiles`], multiplies only a tile's entries.

mod loader;
pub mod staged;

use self::loader::DenseLoader;
use crate::gemm::epilogue::sample::{
    Corner, K_TILE_BYTES, SUBTILE_COLUMNS, SUBTILE_ROWS, Sample, TileSpec, Tiles, WARP_BYTES, staged,
};
use crate::gemm::epilogue::values::Results;
use crate::gemm::epilogue::visitor::{Subtile, Visitor};
use crate::gemm::mainloop::mma::{ThreadIndex, WarpTile};
use crate::gemm::mainloop::{fma, mma};
use crate::ops::sparse::dense::Dense;
use crate::prelude::*;

/// The k-tiles after which the accumulators are added to a second level, as long chains of additions lose accuracy.
const CHAIN_K_TILES: u32 = 64;

/// The argument of all three kernels. The grid has a block for each item, with [`shared_bytes`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// A and B, whose rows suit [vectors](Dense::vector) of 16 bytes.
    pub operands: [Dense; 2],
    /// The output.
    pub results: Results,
    /// The work.
    pub tiles: Tiles,
    /// The index of the last row of each operand.
    pub last_rows: [u32; 2],
    /// The 16-byte vectors in a row.
    pub vectors: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The stages that a kernel of this tier has room for.
const fn stages(tier: Tier) -> u32 {
    if matches!(tier, Tier::Sm75) { mma::MIN_STAGES } else { 3 }
}

/// The size of one row's k-tile on the `mma.sync` mainloop. On Turing it passes through registers, and the few threads
/// of a small tile hold only half the usual.
const fn mma_k_tile_bytes(spec: &TileSpec, tier: Tier) -> u32 {
    if matches!(tier, Tier::Sm75) && spec.rows < 128 { K_TILE_BYTES / 2 } else { K_TILE_BYTES }
}

/// The shared memory of a block.
pub const fn shared_bytes(spec: &TileSpec, tier: Tier) -> u32 {
    if spec.skips_zeros {
        return staged::shared_bytes(spec);
    }
    // An FMA stage has half as long a k-tile, and its padding takes less than a further one.
    let k_tile_bytes =
        if matches!(spec.arithmetic, Arithmetic::Fma) { K_TILE_BYTES / 2 } else { mma_k_tile_bytes(spec, tier) };
    stages(tier) * (spec.rows + spec.columns) * k_tile_bytes
}

/// The kernel on the `mma.sync` mainloop `C`.
pub struct MmaTiles<C>(PhantomData<C>);

impl<C: mma::Config> Kernel for MmaTiles<C> {
    type Params = Params;
    type Spec = TileSpec;
    const SPEC: TileSpec = TileSpec::new::<C::Math>(C::SHAPE.tile[0], C::SHAPE.tile[1], CHAIN_K_TILES);
    const TIER: Tier = C::SHAPE.tier;
    const THREADS: u32 = C::SHAPE.warp_count() * LANES;
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        const { assert!(C::SHAPE.warp_tile()[1] == SUBTILE_COLUMNS) };
        const { assert!(C::SHAPE.k_tile_bytes() == mma_k_tile_bytes(&Self::SPEC, Self::TIER)) };
        let ((mut sample, batch, corner), thread) = (begin::<Self, mma::Element<C>, true>(&p), ThreadIndex::current());
        sample.load_bitmaps::<WarpTile<C>>(corner, C::SHAPE.tile[1], thread.warp_origin(&C::SHAPE));
        let mut acc = WarpTile::<C>::ZEROS;
        for_each_chain::<C>(&p, batch, corner, C::SHAPE.k_tile_vectors(), |loader| {
            mma::prologue(loader, const { stages(Self::TIER) }, thread);
            acc.add(&mma::mainloop(loader, const { stages(Self::TIER) }, thread));
        });
        sample.run(&acc);
    }
}

/// The kernel on the FMA mainloop `C`.
pub struct FmaTiles<C>(PhantomData<C>);

impl<C: fma::Config<Element = f32>> Kernel for FmaTiles<C> {
    type Params = Params;
    type Spec = TileSpec;
    const SPEC: TileSpec = TileSpec::new::<f32>(C::SHAPE.tile[0], C::SHAPE.tile[1], CHAIN_K_TILES);
    const THREADS: u32 = C::SHAPE.thread_count();
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        const {
            assert!(
                matches!(C::SHAPE.thread_tile, [8, 8])
                    && C::SHAPE.pipeline_bytes() <= shared_bytes(&Self::SPEC, Self::TIER)
            )
        };
        let (mut sample, batch, corner) = begin::<Self, f32, false>(&p);
        let ([row, column], [row_stride, column_stride]) = (C::SHAPE.thread_origin(), C::SHAPE.vector_strides());
        for block in 0..2 {
            sample.load_bitmap(block, corner, C::SHAPE.tile[1], [row + block * row_stride, column]);
        }
        let mut acc = [[0.0; 8]; 8];
        for_each_chain::<C>(&p, batch, corner, DenseLoader::<C>::ROW_VECTORS, |loader| {
            let chain = fma::mainloop(loader);
            for i in 0..64 {
                acc[i / 8][i % 8] += chain[i / 8][i % 8];
            }
        });

        // These accumulators are no fragments. In each subtile, a thread has four rows of two vectors.
        let stage = |first_row: usize| {
            for i in 0..8 {
                let vector = bytemuck::cast::<_, [[f32; 4]; 2]>(acc[first_row + i as usize / 2])[i as usize % 2];
                staged(staging(), row % SUBTILE_ROWS + i / 2, column % SUBTILE_COLUMNS + i % 2 * column_stride)
                    .store(vector);
            }
        };
        // The shuffle hides the count, so that the loop stays rolled.
        for block in 0..warp::shuffle(2, 0) {
            sample.visit(Subtile { block, column: 0 }, |_| if block == 0 { stage(0) } else { stage(4) });
        }
    }
}

/// This warp's staging buffer.
fn staging() -> Shared {
    Shared::base() + thread::thread_idx_x() / LANES * WARP_BYTES
}

/// Waits for the kernel before, and returns the warp's epilogue with the block's batch and tile.
///
/// # Safety
///
/// Collective over the block, whose index is that of one of the items. The tiles and their bitmaps are live.
unsafe fn begin<K: Kernel<Spec = TileSpec>, T: Element<Acc = f32>, const NATIVE: bool>(
    p: &Params,
) -> (Sample<'_, T, NATIVE>, u32, Corner) {
    const { assert!(K::THREADS / LANES * WARP_BYTES <= shared_bytes(&K::SPEC, K::TIER)) };
    thread::launch_dependents_and_wait();
    let (batch, corner) = p.tiles.item(thread::block_idx_x());
    (Sample::new(&p.tiles, &p.results, batch, staging()), batch, corner)
}

/// Calls `multiply` with the loader of each chain of k-tiles, which have so many `vectors`.
fn for_each_chain<C>(
    p: &Params,
    batch: u32,
    corner: Corner,
    vectors: u32,
    mut multiply: impl FnMut(&DenseLoader<'_, C>),
) {
    let (origin, length) = ([corner.row, corner.column], CHAIN_K_TILES * vectors);
    for chain in 0..p.vectors.div_ceil(length) {
        let k_range = [chain * length, p.vectors.min((chain + 1) * length)];
        multiply(&DenseLoader { p, batch, origin, k_range, config: PhantomData });
    }
}

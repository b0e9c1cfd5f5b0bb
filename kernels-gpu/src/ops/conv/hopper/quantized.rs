//! Fprop and dgrad of 8-bit operands, on the same loader and mainloop.
//!
//! Both operands are K-major, as `wgmma` transposes no bytes, and TMA copies them. Only the smallest tiles split K, in
//! clusters. The operands' formats are run-time values, each pair with its own few `wgmma`s.
//!
//! A tile with a short K takes as long as its warps' instructions do. So what depends only on the columns is done once for
//! all tiles that lie [below one another](Params::row_step).

use core::mem::offset_of;

use super::tiles::{Work, WorkQueue};
use super::{ConvLoader, MAINLOOP_END_BARRIER, Params, Spec};
use crate::gemm::epilogue::quantized::{Quantization, Quantized, add_bits, is_integer};
use crate::gemm::epilogue::staging;
use crate::gemm::epilogue::store::{Team, quantized::QuantizedStore};
use crate::gemm::mainloop::wgmma::consumer::{Mainloop, Registers, TileAccumulators};
use crate::gemm::mainloop::wgmma::fp8::{PromotedA, has_totals};
use crate::gemm::mainloop::wgmma::operands::{KMajor, KMajorA, Major, OperandA};
use crate::gemm::mainloop::wgmma::ping_pong::Turns;
use crate::gemm::mainloop::wgmma::{self, Cursor, Loader, ROW_BYTES, WARPGROUP_WARPS, WGMMA_ROWS};
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::instr::mma::Operand;
use crate::instr::tma::TensorMapRef;
use crate::instr::wgmma::{WARPGROUP, Width};
use crate::prelude::*;
use crate::tile::math::with_pair;

/// The named barrier after which all consumers may read the columns' terms.
const TERMS_BARRIER: u32 = 8;
/// The width of the kernels that have clusters. Wider ones lack the registers to load several splits at once.
const CLUSTER_COLUMNS: u32 = 64;

/// The kernel whose `CONSUMERS` warpgroups each accumulate `ROW_BLOCKS` × 64 rows by `W` columns. The layout's staging
/// buffers are followed by room for those columns' terms.
pub struct Hopper<M, W, const ROW_BLOCKS: usize, const CONSUMERS: u32>(PhantomData<(M, W)>);

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Kernel for Hopper<M, W, ROW_BLOCKS, CONSUMERS> {
    type Params = Quantized<Params>;
    type Spec = Spec;
    const SPEC: Spec = Spec {
        format: M::Operand::FORMAT,
        arithmetic: M::ARITHMETIC,
        columns: W::COLUMNS,
        consumer_rows: ROW_BLOCKS as u32 * WGMMA_ROWS,
        consumers: CONSUMERS,
        prefetches: true,
        has_clusters: CONSUMERS == 2 && ROW_BLOCKS == 1 && W::COLUMNS == CLUSTER_COLUMNS,
        has_statistics: false,
        lacks_totals: !is_integer::<M>() && !has_totals::<M, W, ROW_BLOCKS>(),
    };
    const TIER: Tier = Tier::Sm90a;
    const PDL: bool = true;
    const THREADS: u32 = (CONSUMERS + 1) * WARPGROUP;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        let (p, quantization) = arguments.parts();
        let maps = [arguments.tensor_map(offset_of!(Params, a)), arguments.tensor_map(offset_of!(Params, b))];
        let loader = MappedLoader(ConvLoader {
            p,
            maps,
            row_elements: ROW_BYTES,
            columns: W::COLUMNS,
            has_wgrad: false,
            has_splits: Self::SPEC.has_clusters,
        });
        wgmma::run::<M, W, CONSUMERS>(&p.layout, &loader, |warp| Self::consume(p, quantization, warp));
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Hopper<M, W, ROW_BLOCKS, CONSUMERS> {
    /// Computes and stores this consumer's share of the block's tiles.
    ///
    /// # Safety
    ///
    /// Collective over the consumers, once the pipeline is ready. `warp` is the caller's index in the block.
    unsafe fn consume(p: &Params, quantization: &Quantization, warp: u32) {
        let buffers = Shared::base() + p.layout.staging;
        let staging = buffers + warp / WARPGROUP_WARPS * WARPGROUP_WARPS * staging::WARP_BYTES;
        let team = Team { staging, barrier: 0, warp: warp % WARPGROUP_WARPS };
        let mut turns = Turns::<CONSUMERS>::new(&p.layout, warp);
        let first_row = turns.above() * Self::SPEC.consumer_rows;
        let (mut queue, mut a_tiles_before, mut amax) = (WorkQueue::new(p, W::COLUMNS), 0, 0.0f32);

        let keeps_columns = p.row_step != 0;
        let terms = buffers + if keeps_columns { CONSUMERS * WARPGROUP_WARPS } else { warp } * staging::WARP_BYTES;
        let store_of = |work: &Work| {
            let row = work.tile.row + first_row;
            QuantizedStore::<M, _>::new((&p.destination, quantization), team, row, work.tile.column)
                .with_terms_at(terms)
        };

        while let Some(first) = queue.take() {
            if a_tiles_before == 0 {
                thread::wait_for_predecessor();
            }
            let stages_terms = if keeps_columns { warp == 0 } else { turns.is_mine() };
            if stages_terms {
                store_of(&first).prepare();
            }
            if keeps_columns {
                thread::barrier_sync(TERMS_BARRIER, CONSUMERS * WARPGROUP);
            }
            let mut next = Some(first);
            while let Some(work) = next {
                if turns.is_mine() {
                    let store = store_of(&work);
                    // A short mainloop would not hide the latency, so it is for the consumer's next tile if that is known.
                    store.prefetch(p.row_step * if p.layout.is_ping_pong != 0 { CONSUMERS } else { 1 });
                    let cursor = p.layout.cursor(a_tiles_before, a_tiles_before * p.k_loop.k_tiles_per_a_tile);
                    let mut mainloop = Mainloop::new(cursor, turns.stagger(W::COLUMNS), work.a_tiles == 0);
                    let turn = turns.current(queue.is_empty());
                    turn.wait();
                    if work.a_tiles > 0 {
                        with_pair!(M, quantization.pair(), Self::multiply(p, &work, &mut mainloop, turns.above()));
                    }
                    turn.pass();
                    let mut acc = mainloop.finish::<CONSUMERS>();
                    let is_in_cluster = Self::SPEC.has_clusters && p.clusters.reduce_splits();
                    if !is_in_cluster
                        || Self::reduce(p, &mut acc, [first_row + team.warp * FRAGMENT_ROWS, work.tile.split])
                    {
                        amax = amax.max(store.run(&acc));
                    }
                }
                turns.advance();
                a_tiles_before += work.a_tiles;
                next = queue.take_below(&work);
            }
        }
        quantization.record_amax(amax);
    }

    /// Sums a warp's accumulators over the cluster, given its first row in the tile and the block's rank. Returns whether
    /// this block has the sums.
    ///
    /// # Safety
    ///
    /// Collective over the cluster's consumers that have multiplied, in a kernel that has clusters.
    unsafe fn reduce(p: &Params, acc: &mut TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS>, place: [u32; 2]) -> bool {
        const FRAGMENTS: usize = (CLUSTER_COLUMNS / FRAGMENT_COLUMNS) as usize;
        thread::barrier_sync(MAINLOOP_END_BARRIER, p.tile_rows / Self::SPEC.consumer_rows * WARPGROUP);
        let add = |sum, term| if is_integer::<M>() { add_bits(sum, term) } else { sum + term };
        let Some(sums) = p.clusters.reduce_by_warp::<_, FRAGMENTS>(acc, place, add) else { return false };
        for i in 0..4 * FRAGMENTS.min((W::COLUMNS / FRAGMENT_COLUMNS) as usize) {
            acc.0[0][i] = sums[i / 4][i % 4];
        }
        true
    }

    /// Runs the mainloop on the formats of the pair `P`, in the consumer that has so many others `above` it in the tile.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, which has the turn. The work has an A tile.
    unsafe fn multiply<P: Math>(p: &Params, work: &Work, mainloop: &mut Mainloop<M, W, ROW_BLOCKS>, above: u32) {
        let (a, k_tiles) = (KMajorA::new(above * Self::SPEC.consumer_rows), &mut work.k_tiles(p));
        if const { has_totals::<M, W, ROW_BLOCKS>() } {
            mainloop.run::<_, KMajor>(As(PromotedA::new(a, above), PhantomData::<P>), work.a_tiles, k_tiles);
        } else {
            mainloop.run::<_, KMajor>(As(a, PhantomData::<P>), work.a_tiles, k_tiles);
        }
    }
}

/// A K-major A, multiplied as `P` and not as the mainloop's arithmetic.
struct As<A, P>(A, PhantomData<P>);

impl<A: OperandA<W, ROW_BLOCKS>, P: Math, W: Width, const ROW_BLOCKS: usize> OperandA<W, ROW_BLOCKS> for As<A, P> {
    const IS_REUSABLE: bool = true;

    unsafe fn multiply<M: Math, B: Major, const USED: u32>(
        &self,
        registers: &mut Registers<W, ROW_BLOCKS>,
        a_tile: u32,
        b_tile: u32,
        keep: bool,
    ) {
        self.0.multiply::<P, B, USED>(registers, a_tile, b_tile, keep);
    }
}

/// The loader of fprop and dgrad through TMA alone.
struct MappedLoader<'a>(ConvLoader<'a>);

impl Loader for MappedLoader<'_> {
    fn maps(&self) -> [Option<TensorMapRef>; 2] {
        self.0.maps.map(Some)
    }

    fn warps(&self) -> u32 {
        self.0.warps()
    }

    fn k_tiles(&self) -> u32 {
        self.0.k_tiles()
    }

    unsafe fn load(&self, cursor: Cursor, warp: u32, warps: u32) {
        self.0.load_fprop::<false>(cursor, warp, warps);
    }
}

//! Fprop, dgrad and wgrad on Hopper, as implicit GEMMs on the [`wgmma` mainloop](crate::gemm::mainloop::wgmma).
//!
//! A is the tensor that the window slides over, which TMA's im2col mode gathers, or else [threads](planes). In
//! fprop and dgrad, K runs over channels and taps. In wgrad it runs over positions.
//!
//! At stride 1, the next tap along the width sees the same pixels, moved up by the dilation. So one copy of A can be a
//! few rows longer and serve all of those taps, which divides the input's traffic by the filter's width. For that, each
//! line of positions is longer than the output's by the padding, which it shares with the next line.
//!
//! A filter that fits stays resident in shared memory for all of a block's tiles.

mod fprop_loader;
mod im2col;
mod params;
pub mod planes;
#[cfg(any(not(one_family), family = "quantized_hopper"))]
pub mod quantized;
mod repair;
mod tiles;
mod wgrad_loader;

use core::mem::offset_of;

pub use self::params::{KLoop, Operands, Params};
use self::tiles::{Work, WorkQueue};
use crate::gemm::epilogue::staging;
use crate::gemm::epilogue::statistics::ColumnMoments;
use crate::gemm::epilogue::store::{Store, Team};
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::mainloop::wgmma::consumer::{KTiles, Mainloop, TileAccumulators};
use crate::gemm::mainloop::wgmma::fragments::{KMajorFragments, MnMajorFragments};
use crate::gemm::mainloop::wgmma::operands::{KMajor, KMajorA, MnMajor, MnMajorA};
use crate::gemm::mainloop::wgmma::ping_pong::{Turn, Turns};
use crate::gemm::mainloop::wgmma::tf32x3::Tf32x3A;
use crate::gemm::mainloop::wgmma::{
    self, Cursor, Loader, ROW_BYTES, WARPGROUP_WARPS, WGMMA_ROWS, is_tf32x3, row_elements,
};
use crate::gemm::split_k::{FRAGMENT_ROWS, cluster::Clusters};
use crate::instr::mma::{Format, Operand};
use crate::instr::tma::TensorMapRef;
use crate::instr::wgmma::{WARPGROUP, Width};
use crate::prelude::*;
use crate::tile::custom::{Custom, Customizable, Then};

/// The first consumer's named barrier for its epilogue. 0 is the block's, and 1 to 3 pass the consumers' turns.
const FIRST_TEAM_BARRIER: u32 = 8;
/// The named barrier at which consumers learn that none of them reads k-tiles any more.
const MAINLOOP_END_BARRIER: u32 = 7;

/// What the planner knows of a [`Hopper`] kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// What it multiplies.
    pub format: Format,
    /// How.
    pub arithmetic: Arithmetic,
    /// The columns of a tile.
    pub columns: u32,
    /// The rows that one consumer accumulates.
    pub consumer_rows: u32,
    /// The warpgroups that multiply.
    pub consumers: u32,
    /// Whether they have registers to load a residual into before the mainloop ends.
    pub prefetches: bool,
    /// Whether it can reduce splits in [`Clusters`]. Three consumers, and taller tiles, have no registers to spare.
    pub has_clusters: bool,
    /// Whether it has [statistics](crate::gemm::epilogue::statistics::WithStatistics), and so their limits.
    pub has_statistics: bool,
    /// Whether it multiplies FP8 without [promotion](crate::gemm::mainloop::wgmma::fp8), and so only short sums.
    pub lacks_totals: bool,
}

/// The kernel whose `CONSUMERS` warpgroups each accumulate `ROW_BLOCKS` × 64 rows by `W` columns.
pub struct Hopper<M, W, const ROW_BLOCKS: usize, const CONSUMERS: u32>(PhantomData<(M, W)>);

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Kernel for Hopper<M, W, ROW_BLOCKS, CONSUMERS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec {
        format: M::Operand::FORMAT,
        arithmetic: M::ARITHMETIC,
        columns: W::COLUMNS,
        consumer_rows: ROW_BLOCKS as u32 * WGMMA_ROWS,
        consumers: CONSUMERS,
        prefetches: TileAccumulators::<M, W, ROW_BLOCKS, CONSUMERS>::PREFETCH_REGISTERS > 0,
        has_clusters: CONSUMERS == 2 && ROW_BLOCKS <= 2 && !M::Function::EXISTS && !M::HAS_STATISTICS,
        has_statistics: M::HAS_STATISTICS,
        lacks_totals: false,
    };
    const TIER: Tier = Tier::Sm90a;
    const PDL: bool = true;
    const THREADS: u32 = (CONSUMERS + 1) * WARPGROUP;

    unsafe fn run(p: Arguments<'_, Params>) {
        let maps = [p.tensor_map(offset_of!(Params, a)), p.tensor_map(offset_of!(Params, b))];
        let loader = ConvLoader {
            p: &p,
            maps,
            row_elements: row_elements::<M>(),
            columns: W::COLUMNS,
            has_wgrad: !M::HAS_STATISTICS,
            has_splits: true,
        };
        wgmma::run::<M, W, CONSUMERS>(&p.layout, &loader, |warp| Self::consume(&loader, warp));
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Hopper<M, W, ROW_BLOCKS, CONSUMERS> {
    /// Computes and stores this consumer's share of the block's tiles.
    ///
    /// # Safety
    ///
    /// Collective over the consumers, once the pipeline is ready. `warp` is the caller's index in the block.
    unsafe fn consume(loader: &ConvLoader<'_>, warp: u32) {
        let (p, consumer, warps) = (loader.p, warp / WARPGROUP_WARPS, CONSUMERS * WARPGROUP_WARPS);
        let staging = Shared::base() + p.layout.staging + consumer * WARPGROUP_WARPS * staging::WARP_BYTES;
        let team = Team { staging, barrier: FIRST_TEAM_BARRIER + consumer, warp: warp % WARPGROUP_WARPS };
        let mut turns = Turns::<CONSUMERS>::new(&p.layout, warp);
        let first_row = turns.above() * Self::SPEC.consumer_rows;
        let (mut queue, mut a_tiles_before) = (WorkQueue::new(p, W::COLUMNS), 0);
        let is_in_cluster = Self::SPEC.has_clusters && p.clusters.reduce_splits();
        let mut moments = ColumnMoments::new(&p.statistics);

        while let Some(work) = queue.take() {
            if a_tiles_before == 0 {
                thread::wait_for_predecessor();
            }
            if turns.is_mine() {
                let mut store =
                    Store::<M::Element, _>::new(&p.destination, team, work.tile.row + first_row, work.tile.column);
                let cursor = p.layout.cursor(a_tiles_before, a_tiles_before * p.k_loop.k_tiles_per_a_tile);
                let mut mainloop = Mainloop::new(cursor, turns.stagger(W::COLUMNS), work.a_tiles == 0);
                let mut k_tiles = work.k_tiles(p);
                // With a repair, a new index leaves the last one's register free.
                let warp = if M::ARITHMETIC == Arithmetic::Tf32 { warp::warp_id() } else { warp };
                let multiply =
                    |a_tiles| Self::multiply(p, &work, &mut mainloop, (a_tiles, &mut k_tiles), [first_row, warp]);
                Self::in_turn(p, work.a_tiles, turns.current(queue.is_empty()), multiply, || store.prefetch());
                let mut acc = mainloop.finish::<CONSUMERS>();
                acc.repair(|[row, column], sums| {
                    let above = Turns::<CONSUMERS>::new(&p.layout, warp::warp_id()).above() * Self::SPEC.consumer_rows;
                    loader.multiply_again(|| queue.last_taken(), [above + row, column], sums);
                });
                if M::HAS_STATISTICS {
                    store.run_with_statistics(&acc, &mut moments);
                } else if is_in_cluster {
                    thread::barrier_sync(MAINLOOP_END_BARRIER, p.tile_rows / Self::SPEC.consumer_rows * WARPGROUP);
                    Clusters::share(&acc, first_row + team.warp * FRAGMENT_ROWS);
                } else {
                    store.run(&acc, &p.partials, work.tile.split);
                }
            }
            if is_in_cluster {
                return p.clusters.reduce::<M::Element>(&p.destination, &work.tile, [p.tile_rows, W::COLUMNS], warps);
            }
            turns.advance();
            a_tiles_before += work.a_tiles;
        }
        if M::HAS_STATISTICS {
            let first = p.schedule.tile(thread::block_idx_x(), [p.tile_rows, W::COLUMNS], &p.destination.pixels, false);
            moments.store::<M::Element>(&p.destination, (first.column, W::COLUMNS), warps, MAINLOOP_END_BARRIER);
        }
    }

    /// Takes the `turn` to `multiply` so many `a_tiles`, and has the epilogue `prefetch` where that costs least.
    ///
    /// In ping-pong that is before the turn, when a consumer is idle. Otherwise it is between two stretches of the
    /// mainloop, under the k-tiles in flight. The loop keeps both closures' code from being there twice.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, for its tiles in order.
    unsafe fn in_turn(p: &Params, a_tiles: u32, turn: Turn, mut multiply: impl FnMut(u32), mut prefetch: impl FnMut()) {
        // With 96 accumulators and fragments of A, three consumers have no register for the state of two stretches.
        let accumulators = ROW_BLOCKS as u32 * W::COLUMNS / if is_tf32x3::<M>() { 1 } else { 2 };
        let has_one_stretch = size_of::<M::Element>() == 4 && CONSUMERS == 3 && accumulators >= 96;
        let late = match p.layout.is_ping_pong {
            _ if has_one_stretch => 0,
            0 => p.prefetch_a_tiles.min(a_tiles.saturating_sub(1)),
            _ => a_tiles,
        };
        let (mut left, mut stretch, mut has_prefetched) = (a_tiles, a_tiles - late, has_one_stretch);
        if has_one_stretch {
            prefetch();
        }
        loop {
            if left == a_tiles && (stretch > 0 || left == 0) {
                turn.wait();
            }
            if stretch > 0 {
                multiply(stretch);
            }
            left -= stretch;
            if left == 0 {
                turn.pass();
            }
            if !has_prefetched {
                prefetch();
            }
            if left == 0 {
                return;
            }
            (stretch, has_prefetched) = (left, true);
        }
    }

    /// Runs the mainloop over so many `a_tiles`, in the way that suits the operands' layouts. The consumer's rows start
    /// at `first_row` of the tile.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, which has the turn. The work has that many A tiles left, at least one.
    unsafe fn multiply(
        p: &Params,
        work: &Work,
        mainloop: &mut Mainloop<M, W, ROW_BLOCKS>,
        (a_tiles, k_tiles): (u32, &mut impl KTiles),
        [first_row, warp]: [u32; 2],
    ) {
        // Where an MN-major A tile has the box of a row. Taps that share a copy are the same box, shifted.
        let box_offset = |row: u32| {
            let (taps, top) = (p.operands.shared_taps, work.tile.row_in_phase);
            let (copy, tap) = taps.div_rem((top + first_row + row) / row_elements::<M>());
            let first_copy = taps.div_rem(top / row_elements::<M>()).0;
            (copy - first_copy) * p.operands.copy_pitch + tap * p.window.axes[0].dilation * ROW_BYTES
        };
        let is_16_bit = size_of::<M::Element>() == 2;
        let fragments = || MnMajorFragments::<ROW_BLOCKS>::new(box_offset, warp, p.is_gathered());
        match (p.operands.mn_major[0] != 0, p.operands.mn_major[1] != 0 && is_16_bit) {
            (false, _) if is_tf32x3::<M>() => {
                mainloop.run::<_, KMajor>(Tf32x3A(KMajorFragments::new(first_row, warp)), a_tiles, k_tiles)
            }
            (true, _) if is_tf32x3::<M>() => mainloop.run::<_, KMajor>(Tf32x3A(fragments()), a_tiles, k_tiles),
            (false, false) => mainloop.run::<_, KMajor>(KMajorA::new(first_row), a_tiles, k_tiles),
            (false, true) => mainloop.run::<_, MnMajor>(KMajorA::new(first_row), a_tiles, k_tiles),
            (true, false) if is_16_bit => mainloop.run::<_, KMajor>(MnMajorA::new(box_offset), a_tiles, k_tiles),
            (true, true) => mainloop.run::<_, MnMajor>(MnMajorA::new(box_offset), a_tiles, k_tiles),
            (true, false) => mainloop.run::<_, KMajor>(fragments(), a_tiles, k_tiles),
        }
    }
}

/// The loader of any pass.
struct ConvLoader<'a> {
    p: &'a Params,
    maps: [TensorMapRef; 2],
    /// The elements in 128 bytes: the length of a k-tile, and the width of an MN-major box.
    row_elements: u32,
    /// The columns of a tile.
    columns: u32,
    /// Whether the kernel has code for wgrad.
    has_wgrad: bool,
    /// Whether it has code for tiles that start partway along K.
    has_splits: bool,
}

impl ConvLoader<'_> {
    /// Whether the operands have 8 bits. Those are always K-major, and only their kernels use [`Params::row_step`].
    fn is_quantized(&self) -> bool {
        self.row_elements == ROW_BYTES
    }

    fn is_wgrad(&self) -> bool {
        self.has_wgrad && self.p.operands.is_wgrad != 0
    }
}

impl Loader for ConvLoader<'_> {
    fn maps(&self) -> [Option<TensorMapRef>; 2] {
        let map = |i: usize| (self.p.planes[i].copy_bytes == 0).then_some(self.maps[i]);
        [map(0), map(1)]
    }

    fn warps(&self) -> u32 {
        self.p.loading_warps
    }

    fn k_tiles(&self) -> u32 {
        let (mut queue, mut a_tiles) = (WorkQueue::new(self.p, self.columns), 0);
        while let Some(work) = queue.take() {
            a_tiles += work.a_tiles;
        }
        a_tiles * self.p.k_loop.k_tiles_per_a_tile
    }

    unsafe fn load(&self, cursor: Cursor, warp: u32, warps: u32) {
        let is_16_bit = self.row_elements == ROW_BYTES / 2;
        match (self.is_wgrad(), self.p.is_gathered()) {
            (true, true) if is_16_bit => self.gather_wgrad(cursor, warp, warps),
            (true, _) => self.load_wgrad(cursor, warp, warps),
            (false, true) => self.load_fprop::<true>(cursor, warp, warps),
            (false, false) => self.load_fprop::<false>(cursor, warp, warps),
        }
        // A warp outlives its copies.
        cp_async::commit();
        cp_async::wait::<0>();
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Customizable
    for Hopper<M, W, ROW_BLOCKS, CONSUMERS>
{
    const DTYPE: Option<DType> = Some(M::Element::DTYPE);
    type With<F: Custom> = Hopper<Then<M, F>, W, ROW_BLOCKS, CONSUMERS>;
}

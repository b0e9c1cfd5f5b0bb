//! SDDMM on Hopper: multiplies whole tiles on the [`wgmma` mainloop](crate::gemm::mainloop::wgmma), and
//! [samples](crate::gemm::epilogue::sample) the accumulators. Both operands are K-major.

use core::mem::offset_of;

use super::dense::Dense;
use crate::gemm::epilogue::sample::{self, Sample, TileSpec, Tiles};
use crate::gemm::epilogue::values::Results;
use crate::gemm::mainloop::wgmma::consumer::{Mainloop, TileAccumulators, accumulate};
use crate::gemm::mainloop::wgmma::fragments::KMajorFragments;
use crate::gemm::mainloop::wgmma::operands::{KMajor, KMajorA};
use crate::gemm::mainloop::wgmma::ping_pong::Turns;
use crate::gemm::mainloop::wgmma::repair::{SECOND_ROW, Sums};
use crate::gemm::mainloop::wgmma::tf32x3::Tf32x3A;
use crate::gemm::mainloop::wgmma::{
    self, Cursor, Loader, ROW_BYTES, SharedLayout, WARPGROUP_WARPS, WGMMA_ROWS, is_tf32x3, row_elements,
};
use crate::instr::tma::{TensorMap, TensorMapRef};
use crate::instr::wgmma::{WARPGROUP, Width};
use crate::prelude::*;

/// The warpgroups that multiply.
pub const CONSUMERS: u32 = 2;

/// The argument of [`Hopper`].
///
/// The grid has no more blocks than there are items, each with the shared memory of `layout`. Fewer than 2³¹ k-tiles
/// fall to one block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// A tiled map of A, as depth × rows × batches, that copies one A tile. For TF32, it rounds.
    pub a: TensorMap,
    /// The same of B.
    pub b: TensorMap,
    /// The output.
    pub results: Results,
    /// The work.
    pub tiles: Tiles,
    /// What [`layout`] returns.
    pub layout: SharedLayout,
    /// For A and B: 1, or 0 if all batches share the operand.
    pub batched: [u32; 2],
    /// The k-tiles that cover the depth, at least one.
    pub k_tiles: u32,
    /// The depth.
    pub depth: u32,
    /// What the maps hold, which TF32 may need to read again.
    pub operands: [Dense; 2],
    /// The index of the last row of each.
    pub last_rows: [u32; 2],
    /// Fills the size up to the maps' alignment.
    pub unused: [u32; 2],
}

/// The shared memory of a kernel with so many `stages`, whose tiles have the `rows` of one consumer or of both.
pub fn layout(spec: &TileSpec, rows: u32, stages: u32) -> SharedLayout {
    let [a, b] = [rows, spec.columns].map(|rows| [stages, rows * ROW_BYTES]);
    let staging_bytes = CONSUMERS * WARPGROUP_WARPS * sample::WARP_BYTES;
    SharedLayout::new(stages, a, b, staging_bytes, spec.arithmetic == Arithmetic::Tf32x3, rows == spec.rows)
}

/// The kernel whose consumers each accumulate `ROW_BLOCKS` × 64 rows by `W` columns. Unless `CHAIN` is 0, they promote
/// the tensor cores' accumulators to a second level every so many k-tiles. 3xTF32 does that by itself.
pub struct Hopper<M, W, const ROW_BLOCKS: usize, const CHAIN: u32>(PhantomData<(M, W)>);

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CHAIN: u32> Kernel for Hopper<M, W, ROW_BLOCKS, CHAIN> {
    type Params = Params;
    type Spec = TileSpec;
    const SPEC: TileSpec = TileSpec::new::<M>(ROW_BLOCKS as u32 * WGMMA_ROWS, W::COLUMNS, CHAIN);
    const TIER: Tier = Tier::Sm90a;
    const PDL: bool = true;
    const THREADS: u32 = (CONSUMERS + 1) * WARPGROUP;

    unsafe fn run(p: Arguments<'_, Params>) {
        let maps = [p.tensor_map(offset_of!(Params, a)), p.tensor_map(offset_of!(Params, b))];
        let loader = TileLoader { p: &p, maps, k_tile_elements: row_elements::<M>() };
        wgmma::run::<M, W, CONSUMERS>(&p.layout, &loader, |warp| Self::consume(&p, warp));
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CHAIN: u32> Hopper<M, W, ROW_BLOCKS, CHAIN> {
    /// Computes and samples this consumer's share of the block's tiles.
    ///
    /// # Safety
    ///
    /// Collective over the consumers, once the pipeline is ready. `warp` is the caller's index in the block.
    unsafe fn consume(p: &Params, warp: u32) {
        let staging = Shared::base() + p.layout.staging + warp * sample::WARP_BYTES;
        let mut turns = Turns::<CONSUMERS>::new(&p.layout, warp);
        let first_row = turns.above() * Self::SPEC.rows;
        let (mut item, mut k_tiles_before) = (thread::block_idx_x(), 0);

        thread::wait_for_predecessor();
        while item < p.tiles.items {
            let next = item + thread::grid_dim_x();
            if turns.is_mine() {
                let (batch, corner) = p.tiles.item(item);
                let start = [first_row + warp % WARPGROUP_WARPS * sample::SUBTILE_ROWS, 0];
                let mut sample = Sample::<M::Element>::new(&p.tiles, &p.results, batch, staging);
                sample.load_bitmaps::<TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS>>(corner, W::COLUMNS, start);
                let mut acc = Self::multiply(p, k_tiles_before, (&turns, next >= p.tiles.items), [first_row, warp]);
                acc.repair(|[row, column], sums| multiply_again(p, item, [first_row + row, column], sums));
                sample.run(&acc);
            }
            turns.advance();
            (item, k_tiles_before) = (next, k_tiles_before + p.k_tiles);
        }
    }

    /// The accumulators of a consumer whose rows start at `first_row` of the tile.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, for its tiles in order. So many k-tiles of the block come `before` this tile's.
    unsafe fn multiply(
        p: &Params,
        before: u32,
        (turns, is_last): (&Turns<CONSUMERS>, bool),
        [first_row, warp]: [u32; 2],
    ) -> TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS> {
        let (turn, stagger) = (turns.current(is_last), turns.stagger(W::COLUMNS));
        let start = |done: u32| Mainloop::new(p.layout.cursor(before + done, before + done), stagger, false);
        turn.wait();
        if is_tf32x3::<M>() {
            // One consumer cannot keep the tensor cores busy with 3xTF32. So it passes the turn as soon as fewer k-tiles
            // are left than there are stages, which is when the next consumer can no longer mistake a stage's parity.
            let (mut mainloop, early) = (start(0), (p.k_tiles + 1).saturating_sub(p.layout.stages.count()));
            for k_tile in 0..p.k_tiles {
                if k_tile == early {
                    turn.pass();
                }
                mainloop.run::<_, KMajor>(Tf32x3A(KMajorFragments::new(first_row, warp)), 1, &mut ());
            }
            return mainloop.finish();
        }
        let chain = |done: u32, k_tiles: u32| {
            let mut mainloop = start(done);
            mainloop.run::<_, KMajor>(KMajorA::new(first_row), k_tiles, &mut ());
            if done + k_tiles == p.k_tiles {
                turn.pass();
            }
            mainloop.finish()
        };
        if CHAIN == 0 {
            return chain(0, p.k_tiles);
        }
        let (mut totals, mut done) = (TileAccumulators::zeros(), 0);
        while done < p.k_tiles {
            let terms = chain(done, (p.k_tiles - done).min(CHAIN));
            for block in 0..ROW_BLOCKS {
                accumulate::<W>(&mut totals.0[block], &terms.0[block], |total, term| total + term);
            }
            done += CHAIN;
        }
        totals
    }
}

/// Adds all terms to the `sums` of a lane that starts at this `row` and `column` of an `item`'s tile.
///
/// # Safety
///
/// Collective over the warp. The item exists, the operands hold f32, and the kernel may access them.
unsafe fn multiply_again(p: &Params, item: u32, [row, column]: [u32; 2], sums: &mut Sums) {
    let (batch, corner) = p.tiles.item(item);
    let start = |operand: usize, row: u32| p.operands[operand].row::<f32>(batch.into(), row.min(p.last_rows[operand]));
    let a = [start(0, corner.row + row), start(0, corner.row + row + SECOND_ROW)];
    let b = [start(1, corner.column + column), start(1, corner.column + column + 1)];
    for k in 0..p.depth {
        let load = |rows: [Global<f32>; 2]| [rows[0].offset(k.into()).load(), rows[1].offset(k.into()).load()];
        if !sums.add(load(a), load(b)) {
            return;
        }
    }
}

/// The loader of the rows of A and B under each of the pattern's tiles.
struct TileLoader<'a> {
    p: &'a Params,
    maps: [TensorMapRef; 2],
    k_tile_elements: u32,
}

impl Loader for TileLoader<'_> {
    fn maps(&self) -> [Option<TensorMapRef>; 2] {
        self.maps.map(Some)
    }

    fn k_tiles(&self) -> u32 {
        (self.p.tiles.items - thread::block_idx_x()).div_ceil(thread::grid_dim_x()) * self.p.k_tiles
    }

    unsafe fn load(&self, mut cursor: Cursor, _: u32, _: u32) {
        let (p, [a, b], mut item) = (self.p, self.maps, thread::block_idx_x());
        thread::wait_for_predecessor();
        let mut next = p.tiles.item(item);
        while item < p.tiles.items {
            // The shuffles tell ptxas that all lanes loaded the same. The next tile's load passes under these copies.
            let (batch, row, column) = (next.0, warp::shuffle(next.1.row, 0), warp::shuffle(next.1.column, 0));
            item += thread::grid_dim_x();
            next = p.tiles.item(item.min(p.tiles.items - 1));
            for k_tile in 0..p.k_tiles {
                cursor.stage.wait_empty();
                if warp::elect_one() {
                    let (done, k) = (cursor.landing().full(), (k_tile * self.k_tile_elements) as i32);
                    done.arrive_expecting(p.layout.a_slots.size() + p.layout.b_bytes);
                    a.load(Shared::base() + cursor.a(), done, [k, row as i32, (batch * p.batched[0]) as i32]);
                    b.load(Shared::base() + cursor.b(), done, [k, column as i32, (batch * p.batched[1]) as i32]);
                }
                cursor.next_a_tile();
                cursor.next_k_tile();
            }
        }
    }
}

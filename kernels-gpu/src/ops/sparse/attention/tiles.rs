//! Attention over a pattern's [dense tiles](crate::ops::sparse::tile) on the tensor cores, as in FlashAttention-2.
//!
//! A block has one head. Each warp has 16 own rows, as A fragments. The gathered operands' rows pass through two stages
//! of shared memory, a tile at a time, with one barrier for each. A tile's mask has a word for each thread, with a bit
//! for each of its accumulators. An [`Engine`] has the copies and the products of one tier.
//!
//! Shared memory holds the stages' `mbarrier`s and statistics, and then their operands.
//!
//! This is no GEMM of `gemm::mainloop`, as a tile's first product is an operand of its second.

pub mod ampere;
pub mod hopper;
pub mod passes;

use crate::instr::mbarrier::Mbarrier;
use crate::instr::mma::Operand;
use crate::instr::tma::TensorMap;
use crate::ops::sparse::dense::Dense;
use crate::ops::sparse::segments::Segment;
use crate::ops::sparse::tile::{Acc, MASK_WORDS, SIDE, STEP, TileWork};
use crate::prelude::*;

const STATISTICS_BYTES: u32 = SIDE * size_of::<[f32; 2]>() as u32;
/// Where the operands start. TMA's swizzle repeats every 1024 bytes.
const OPERANDS_START: u32 = 2 * (STATISTICS_BYTES + Mbarrier::BYTES).next_multiple_of(512);

fn statistics(stage: u32) -> Shared {
    Shared::base() + stage * STATISTICS_BYTES
}

fn barrier(stage: u32) -> Mbarrier {
    Mbarrier(statistics(2) + stage * Mbarrier::BYTES)
}

/// The size of shared memory with so many `stages` of both operands, whose rows have so many `steps`.
const fn shared_bytes(stages: u32, steps: usize) -> u32 {
    OPERANDS_START + stages * 2 * SIDE * 2 * STEP * steps as u32
}

/// Where a stage has the operand on this `side` of a pair.
fn operand<const STEPS: usize>(stage: u32, side: usize) -> Shared {
    Shared::base() + shared_bytes(stage, STEPS) + side as u32 * SIDE * 2 * STEP * STEPS as u32
}

/// A warp's rows of an own operand, as A fragments.
pub type Own<const STEPS: usize> = [[u32; 4]; STEPS];

/// A warp's weights of `16 N` gathered rows.
#[derive(Clone, Copy)]
pub struct Weights<const N: usize> {
    /// As A fragments.
    fragments: [[u32; 4]; N],
    /// The side of the pair that those rows are on.
    side: usize,
}

impl<const N: usize> Weights<N> {
    fn rounded<T: Packed>(weights: &Acc<N>, side: usize) -> Self {
        Self { fragments: array::from_fn(|n| array::from_fn(|i| T::word(&weights[n][i / 2], i % 2))), side }
    }
}

/// How one tier copies and multiplies tiles whose rows have up to `16 STEPS` elements of `T`.
pub trait Engine<T, const STEPS: usize> {
    /// The hardware that it needs.
    const TIER: Tier;
    /// The blocks that share a multiprocessor, in a kernel with no gradient, with one and with two.
    const RESIDENT_BLOCKS: [u32; 3];
    /// Whether it needs [`Self::stage_own`], and a third stage for that.
    const STAGES_OWN: bool = false;

    /// Sets the stages up. It touches no global memory.
    ///
    /// # Safety
    ///
    /// Collective over the block, once. The contract of [`Params`] holds, as every other method also needs.
    unsafe fn new(p: &Arguments<'_, Params>) -> Self;

    /// Keeps the own rows in shared memory.
    ///
    /// # Safety
    ///
    /// Collective over the block, before the first tile.
    unsafe fn stage_own(_own: &[Own<STEPS>; 2]) {}

    /// Starts copying both gathered operands into a stage, for a head and a column of tiles. Any `cp.async` is left open.
    ///
    /// # Safety
    ///
    /// Collective over the block, and nothing is reading the stage.
    unsafe fn start_copy(&self, p: &Params, stage: u32, head_and_column: [u32; 2]);

    /// Waits for whatever of that copy is no `cp.async`.
    ///
    /// # Safety
    ///
    /// Collective over the block, once after each copy.
    unsafe fn await_copy(&mut self, _stage: u32) {}

    /// For the first `SIDES` of the pairs, the dot products of the `own` rows with `16 N` rows from step `first` on.
    /// Those of the first pair go through `weigh`, while the others may still be under way.
    ///
    /// # Safety
    ///
    /// Collective over the block, and the stage has landed.
    unsafe fn dots<const N: usize, const SIDES: usize>(
        own: &[Own<STEPS>; SIDES],
        stage: u32,
        first: usize,
        weigh: impl Fn(&mut Acc<N>),
    ) -> [Acc<N>; SIDES];

    /// Adds such rows to each of `acc`, times its `weights`.
    ///
    /// # Safety
    ///
    /// As [`Self::dots`].
    unsafe fn add_rows<const N: usize, const SIDES: usize>(
        acc: &mut [Acc<STEPS>; SIDES],
        weights: [Weights<N>; SIDES],
        stage: u32,
        first: usize,
    );
}

/// The argument of the tile kernels. The grid has a block for each segment in each head, and the shared memory of its
/// [`Spec`](super::Spec).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// On Hopper, tiled maps of the gathered operands as depth × rows × heads, that copy 64 × 64 elements. An operand
    /// that all heads share has one.
    pub maps: [TensorMap; 2],
    /// That of the gather kernel for the other entries, with rows in vectors, dot products, and no bias, dropout or
    /// result by entry.
    pub common: super::Params,
    /// The tiles.
    pub work: TileWork,
    /// Their masks. None has a bit outside the pattern.
    pub masks: Global<u32>,
}

/// A thread's part in its block's segment, for rows of up to `16 STEPS` elements.
struct Block<'a, T, const STEPS: usize> {
    p: &'a Params,
    segment: Segment,
    head: u32,
    element: PhantomData<T>,
}

impl<'a, T: Packed + Operand, const STEPS: usize> Block<'a, T, STEPS> {
    /// # Safety
    ///
    /// The contract of [`Params`] holds, as every other method also needs, and the kernel before has ended.
    unsafe fn new(p: &'a Params) -> Self {
        let (head, segment) = p.work.count.div_rem(thread::block_idx_x());
        Self { p, segment: p.work.segments.offset(segment.into()).load(), head, element: PhantomData }
    }

    /// One of the two rows of which this lane has accumulators, and whether the pattern has it.
    fn row(&self, h: usize) -> (u32, bool) {
        self.p.work.row(&self.segment, h)
    }

    /// The warp's rows of an operand on this `side` of a pair, as A fragments, with zeros for what does not exist.
    ///
    /// # Safety
    ///
    /// The operand has a row for each own one.
    unsafe fn own_rows(&self, dense: &Dense, side: usize) -> Own<STEPS> {
        let word = |step: usize, i: usize| {
            let ((row, exists), first) = (self.row(i % 2), STEP * step as u32 + 8 * (i as u32 / 2));
            let from = dense.row::<T>(self.head.into(), row).offset((2 * (warp::lane_id() % 4)).into());
            from.offset(first.into()).cast::<u32>().load_if(exists & (first < self.p.common.depths[side]))
        };
        array::from_fn(|step| array::from_fn(|i| word(step, i)))
    }

    /// Visits each tile's stage and mask, with the gathered operands of a `head`, and their `statistics` if there are any.
    ///
    /// # Safety
    ///
    /// Collective over the block. Any statistics are those of row 0, with a stride of so many.
    unsafe fn each_tile(
        &self,
        engine: &mut impl Engine<T, STEPS>,
        head: u32,
        statistics: Option<(Global<[f32; 2]>, u32)>,
        mut visit: impl FnMut(u32, u32),
    ) {
        let (p, thread, Segment { start: mut index, end, .. }) = (self.p, thread::thread_idx_x(), self.segment);
        let start_copy = |engine: &_, [column, mask]: [u32; 2], stage: u32| {
            Engine::<T, STEPS>::start_copy(engine, p, stage, [head, column]);
            if let Some((top, stride)) = statistics
                && thread < SIDE
            {
                let (row, to) = (column * SIDE + thread, self::statistics(stage) + 8 * thread);
                cp_async::copy(
                    to,
                    top.offset(u64::from(row) * u64::from(stride)),
                    if row < p.work.sides[1] { 8 } else { 0 },
                );
            }
            cp_async::commit();
            p.masks.offset(u64::from(mask) * MASK_WORDS as u64 + u64::from(thread)).load()
        };
        let tile = |index: u32| p.work.tiles.offset(index.into()).load_if(index < end);
        let (mut stage, mut next) = (0, tile(index + 1));
        let mut next_mask = start_copy(&*engine, tile(index), stage);
        while index < end {
            // This tile's `cp.async` have landed, and every warp is done with the other stage.
            cp_async::wait::<0>();
            thread::sync_threads();
            let (current, mask) = (stage, next_mask);
            (index, stage) = (index + 1, 1 - stage);
            if index < end {
                next_mask = start_copy(&*engine, next, stage);
                next = tile(index + 1);
            }
            engine.await_copy(current);
            visit(current, mask);
        }
    }

    /// Turns the dot products with `16 N` of a tile's columns, from step `first` on, into scores. Those outside its mask
    /// are −∞.
    fn score<const N: usize>(&self, dots: &mut Acc<N>, mask: u32, first: usize) {
        each(dots, |score, _| *score *= self.p.common.scale);
        if mask != u32::MAX {
            let mask = mask >> (8 * first);
            each(dots, |score, i| {
                if mask & 1 << i == 0 {
                    *score = f32::NEG_INFINITY;
                }
            });
        }
    }

    /// Stores the lane's part of its row `h` of a result, times a `factor`: in the matrix, or in a `slot` of the partials.
    ///
    /// # Safety
    ///
    /// The row exists, and has that [slot](TileWork::slot).
    unsafe fn store(&self, (dense, side): (&Dense, usize), acc: &Acc<STEPS>, h: usize, slot: u32, factor: f32) {
        let (common, column) = (&self.p.common, u64::from(2 * (warp::lane_id() % 4)));
        let to = dense.row::<T>(self.head.into(), self.row(h).0).offset(column);
        let partials = common.work.index(slot, self.head) * u64::from(common.depths[side]) + column;
        for i in 0..2 * STEPS {
            let pair: [f32; 2] = array::from_fn(|e| acc[i / 2][i % 2][2 * h + e] * factor);
            let (first, exists) = (8 * i as u64, 8 * (i as u32) < common.depths[side]);
            to.offset(first).cast().store_if(exists & (slot == Segment::WHOLE), T::word(&pair, 0));
            common.partials[side].offset(partials + first).cast().store_if(exists & (slot != Segment::WHOLE), pair);
        }
    }
}

/// Visits each accumulator and its index `i`. It lies in the lane's row `i / 2 % 2`.
fn each<const N: usize>(acc: &mut Acc<N>, mut visit: impl FnMut(&mut f32, usize)) {
    for i in 0..8 * N {
        visit(&mut acc[i / 8][i / 4 % 2][i % 4], i);
    }
}

/// Combines a value over the four lanes that share a row.
///
/// # Safety
///
/// Collective over the warp.
unsafe fn across_row(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let value = combine(value, value.shuffle_xor(1));
    combine(value, value.shuffle_xor(2))
}

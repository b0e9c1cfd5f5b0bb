//! Attention over a pattern's [dense tiles](crate::ops::sparse::tile) on the tensor cores, as in FlashAttention-2 (`sm_80`).
//!
//! A block has one head. Each warp keeps its 16 own rows in registers, as A fragments. The gathered operands' rows pass
//! through two stages of shared memory, a tile at a time, with one barrier for each. A tile's mask has a word for each
//! thread, with a bit for each of its accumulators.
//!
//! This is no GEMM of `gemm::mainloop`, as a tile's first product is an operand of its second.

pub mod passes;

use crate::instr::mma::Operand;
use crate::ops::sparse::dense::Dense;
use crate::ops::sparse::segments::Segment;
use crate::ops::sparse::tile::{Acc, MASK_WORDS, SIDE, STEP, Staged, TileWork};
use crate::prelude::*;

const STATISTICS_BYTES: u32 = SIDE * size_of::<[f32; 2]>() as u32;

/// The shared memory of a kernel for rows of up to `depth` elements.
pub const fn shared_bytes(depth: u32) -> u32 {
    2 * (2 * SIDE * 2 * depth + STATISTICS_BYTES)
}

/// The argument of the tile kernels. The grid has a block for each segment in each head, and [`shared_bytes`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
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
    const OPERAND_BYTES: u32 = Staged::<T, STEPS>::BYTES;
    const STAGE_BYTES: u32 = shared_bytes(STEP * STEPS as u32) / 2;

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
    unsafe fn own_rows(&self, dense: &Dense, side: usize) -> [[u32; 4]; STEPS] {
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
        head: u32,
        statistics: Option<(Global<[f32; 2]>, u32)>,
        mut visit: impl FnMut(Shared, u32),
    ) {
        let (p, thread, Segment { start: mut index, end, .. }) = (self.p, thread::thread_idx_x(), self.segment);
        let start_copy = |[column, mask]: [u32; 2], stage: Shared| {
            for side in 0..2 {
                let (to, sizes) = (stage + side as u32 * Self::OPERAND_BYTES, [p.work.sides[1], p.common.depths[side]]);
                Staged::<T, STEPS>::copy(to, (&p.common.gathered[side], head), column * SIDE, sizes);
            }
            if let Some((top, stride)) = statistics
                && thread < SIDE
            {
                let (row, to) = (column * SIDE + thread, stage + 2 * Self::OPERAND_BYTES + 8 * thread);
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
        let mut next_mask = start_copy(tile(index), Shared::base());
        while index < end {
            // This tile has landed, and every warp is done with the other stage.
            cp_async::wait::<0>();
            thread::sync_threads();
            let (current, mask) = (Shared::base() + stage, next_mask);
            (index, stage) = (index + 1, Self::STAGE_BYTES - stage);
            if index < end {
                next_mask = start_copy(next, Shared::base() + stage);
                next = tile(index + 1);
            }
            visit(current, mask);
        }
    }

    /// Adds `16 N` rows of a staged operand to `acc`, from step `first` on, times `weights` that it rounds to `T`.
    ///
    /// # Safety
    ///
    /// As [`Staged::dots`].
    unsafe fn add_rows<const N: usize>(acc: &mut Acc<STEPS>, weights: &Acc<N>, operand: Shared, first: usize) {
        let fragment = |n: usize| array::from_fn(|i| T::word(&weights[n][i / 2], i % 2));
        Staged::<T, STEPS>::add_rows::<N>(acc, fragment, operand, first);
    }

    /// The scores of `16 N` of a tile's columns from step `first` on, which are −∞ outside its mask.
    ///
    /// # Safety
    ///
    /// As [`Staged::dots`].
    unsafe fn scores<const N: usize>(&self, own: &[[u32; 4]; STEPS], stage: Shared, mask: u32, first: usize) -> Acc<N> {
        let mut scores = Staged::<T, STEPS>::dots::<N>(own, stage, first);
        each(&mut scores, |score, _| *score *= self.p.common.scale);
        if mask != u32::MAX {
            let mask = mask >> (8 * first);
            each(&mut scores, |score, i| {
                if mask & 1 << i == 0 {
                    *score = f32::NEG_INFINITY;
                }
            });
        }
        scores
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

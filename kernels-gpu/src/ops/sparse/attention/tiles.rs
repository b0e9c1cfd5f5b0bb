//! Attention over a pattern's dense tiles on the tensor cores, as in FlashAttention-2 (`sm_80`).
//!
//! A block takes a segment of one row of tiles in one head. Each of its four warps keeps 16 own rows in registers, as A
//! fragments. The gathered operands' rows pass through two stages of shared memory, a tile at a time, with one barrier
//! for each. A tile's mask has a word for each thread, with a bit for each of its accumulators.
//!
//! The entries that no tile has go to the gather kernels, and a row that has both kinds leaves partials. This is no GEMM
//! of `gemm::mainloop`, as a tile's first product is an operand of its second.

pub mod passes;

use super::THREADS;
use crate::instr::mma::{Operand, multiply_add};
use crate::ops::sparse::dense::Dense;
use crate::ops::sparse::segments::Segment;
use crate::prelude::*;

/// The rows, and the columns, of a tile.
pub const SIDE: u32 = 64;
/// The words in a tile's mask.
pub const MASK_WORDS: usize = THREADS as usize;
/// The side of an A fragment, and so what one step of a product covers.
const STEP: u32 = 16;
const STATISTICS_BYTES: u32 = SIDE * size_of::<[f32; 2]>() as u32;

/// The word of a tile's mask that has the entry at this row and column in it, and the entry's bit.
pub const fn mask_bit(row: u32, column: u32) -> (usize, u32) {
    let word = row / STEP * LANES + row % 8 * 4 + column % 8 / 2;
    (word as usize, 1 << (column / 8 * 4 + row % STEP / 8 * 2 + column % 2))
}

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
    /// Runs of tiles, none of them empty. `row` counts rows of tiles, and `slot` the segments before it in that row.
    pub segments: Global<Segment>,
    /// Each tile's column among the tiles, and the index of its mask.
    pub tiles: Global<[u32; 2]>,
    /// The masks. None has a bit outside the pattern.
    pub masks: Global<u32>,
    /// Each row's first slot, or [`Segment::WHOLE`]. Its segments of tiles come before those of entries.
    pub first_slots: Global<u32>,
    /// The number of segments.
    pub count: Divisor,
    /// The rows of the own operands, and of the gathered ones.
    pub sides: [u32; 2],
    /// Unused.
    pub padding: u32,
}

/// A warp's accumulators for 16 rows and `16 N` columns. Element `[step][half][2 h + e]` is in this lane's row `h`.
type Acc<const N: usize> = [[[f32; 4]; 2]; N];

/// A thread's part in its block's segment, for rows of up to `16 STEPS` elements.
struct Block<'a, T, const STEPS: usize> {
    p: &'a Params,
    segment: Segment,
    head: u32,
    element: PhantomData<T>,
}

impl<'a, T: Packed + Operand, const STEPS: usize> Block<'a, T, STEPS> {
    const ROW_BYTES: u32 = 2 * STEP * STEPS as u32;
    const OPERAND_BYTES: u32 = SIDE * Self::ROW_BYTES;
    const STAGE_BYTES: u32 = shared_bytes(STEP * STEPS as u32) / 2;

    /// # Safety
    ///
    /// The contract of [`Params`] holds, as every other method also needs, and the kernel before has ended.
    unsafe fn new(p: &'a Params) -> Self {
        let (head, segment) = p.count.div_rem(thread::block_idx_x());
        Self { p, segment: p.segments.offset(segment.into()).load(), head, element: PhantomData }
    }

    /// One of the two rows of which this lane has accumulators, and whether the pattern has it.
    fn row(&self, h: usize) -> (u32, bool) {
        let row = self.segment.row * SIDE + thread::thread_idx_x() / LANES * STEP + warp::lane_id() / 4 + 8 * h as u32;
        (row, row < self.p.sides[0])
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
                self.copy(stage + side as u32 * Self::OPERAND_BYTES, side, head, column * SIDE);
            }
            if let Some((top, stride)) = statistics
                && thread < SIDE
            {
                let (row, to) = (column * SIDE + thread, stage + 2 * Self::OPERAND_BYTES + 8 * thread);
                cp_async::copy(
                    to,
                    top.offset(u64::from(row) * u64::from(stride)),
                    if row < p.sides[1] { 8 } else { 0 },
                );
            }
            cp_async::commit();
            p.masks.offset(u64::from(mask) * MASK_WORDS as u64 + u64::from(thread)).load()
        };
        let tile = |index: u32| p.tiles.offset(index.into()).load_if(index < end);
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

    /// Starts copying a tile's rows of a gathered operand, from the `first` on, with zeros for what does not exist.
    ///
    /// # Safety
    ///
    /// Nothing is reading the destination.
    unsafe fn copy(&self, to: Shared, side: usize, head: u32, first: u32) {
        let (dense, vectors) = (&self.p.common.gathered[side], Self::ROW_BYTES / 16);
        let (row, vector) = (thread::thread_idx_x() / vectors, thread::thread_idx_x() % vectors);
        let (top, row_bytes) = (dense.vector::<T, 8>(head.into(), vector), 2 * dense.row_stride as i32);
        let end = if 8 * vector < self.p.common.depths[side] { self.p.sides[1] } else { 0 };
        for i in 0..STEPS as u32 {
            let (later, to) = (i * THREADS / vectors, to + Self::swizzled(row, vector));
            let (to, row) = (to + later * Self::ROW_BYTES, first + row + later);
            cp_async::copy(to, top.strided(row as i32, row_bytes), if row < end { 16 } else { 0 });
        }
    }

    /// Where a vector lies in an operand's stage. Those of eight neighbouring rows are in different banks.
    fn swizzled(row: u32, vector: u32) -> u32 {
        row * Self::ROW_BYTES + 16 * (vector ^ (row % 8))
    }

    /// The lane's address for the 16 × 16 elements that are so many steps of `rows` and of `depth` from those of `corner`.
    ///
    /// Stages are aligned to a row, so the swizzle can go on the address. An offset for each step would hold a register.
    fn fragment(corner: Shared, rows: usize, depth: usize) -> Shared {
        Shared(corner.0 ^ (32 * depth as u32)) + rows as u32 * STEP * Self::ROW_BYTES
    }

    /// The dot products of the `own` rows with `16 N` rows of a staged operand, from step `first` on.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the operand has landed.
    unsafe fn dots<const N: usize>(own: &[[u32; 4]; STEPS], operand: Shared, first: usize) -> Acc<N> {
        let (lane, mut acc) = (warp::lane_id(), [[[0.0; 4]; 2]; N]);
        let corner = operand + Self::swizzled(STEP * first as u32 + lane / 16 * 8 + lane % 8, lane / 8 % 2);
        for step in 0..STEPS {
            for n in 0..N {
                let from = Self::fragment(corner, n, step);
                Self::multiply(&mut acc[n], own[step], from.load_matrices());
            }
        }
        acc
    }

    /// Adds those same rows of a staged operand to `acc`, times `weights` that it rounds to `T`.
    ///
    /// # Safety
    ///
    /// As [`Self::dots`].
    unsafe fn add_rows<const N: usize>(acc: &mut Acc<STEPS>, weights: &Acc<N>, operand: Shared, first: usize) {
        let corner = operand + Self::swizzled(STEP * first as u32 + warp::lane_id() % 16, warp::lane_id() / 16);
        for n in 0..N {
            let a = array::from_fn(|i| T::word(&weights[n][i / 2], i % 2));
            for step in 0..STEPS {
                let from = Self::fragment(corner, n, step);
                Self::multiply(&mut acc[step], a, from.load_matrices_transposed());
            }
        }
    }

    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn multiply(acc: &mut [[f32; 4]; 2], a: [u32; 4], b: [u32; 4]) {
        for half in 0..2 {
            multiply_add::<T>(&mut acc[half], a, [b[2 * half], b[2 * half + 1]]);
        }
    }

    /// The scores of `16 N` of a tile's columns from step `first` on, which are −∞ outside its mask.
    ///
    /// # Safety
    ///
    /// As [`Self::dots`].
    unsafe fn scores<const N: usize>(&self, own: &[[u32; 4]; STEPS], stage: Shared, mask: u32, first: usize) -> Acc<N> {
        let mut scores = Self::dots::<N>(own, stage, first);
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

    /// The slot of this segment's partials in one of the lane's rows, or [`Segment::WHOLE`].
    ///
    /// # Safety
    ///
    /// The row exists.
    unsafe fn slot(&self, row: u32) -> u32 {
        self.p.first_slots.offset(row.into()).load().saturating_add(self.segment.slot)
    }

    /// Stores the lane's part of its row `h` of a result, times a `factor`: in the matrix, or in a `slot` of the partials.
    ///
    /// # Safety
    ///
    /// The row exists, and has that [slot](Self::slot).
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

//! SpMM over a pattern's [dense tiles](crate::ops::sparse::tile) on the tensor cores (`sm_80`).
//!
//! A block has one slice of the depth. For each tile it spreads the values out in shared memory, with zeros between them,
//! while the dense operand's rows arrive. There is one stage and two barriers, as several blocks share a multiprocessor.
//! The bitmaps are SDDMM's, and serve the transposed product too, whose A fragments are loaded transposed.
//!
//! Those zeros would turn an infinity or a NaN of the dense operand into NaN in rows that have no entry for it. So a lane
//! that ends with a sum that is not finite works its row out again, entry by entry.

use super::{Item, Role, Spec};
use crate::gemm::epilogue::sample::{WORD_COLUMNS, Word};
use crate::instr::mma::Operand;
use crate::ops::sparse::dense::{Dense, VectorSpec};
use crate::ops::sparse::segments::Segment;
use crate::ops::sparse::tile::{Acc, MASK_WORDS, SIDE, STEP, Staged, THREADS, TILE_STEPS, TileWork};
use crate::prelude::*;

/// Stands for the ordinal, or the position, of an entry that the pattern lacks.
const ABSENT: u32 = u32::MAX;
const ROW_WORDS: u32 = SIDE / WORD_COLUMNS;

/// The shared memory of a kernel for slices of so many elements.
pub const fn shared_bytes(slice: u32) -> u32 {
    2 * SIDE * (slice + SIDE)
}

/// The argument. The grid has a block for each batch × segment × slice, and [`shared_bytes`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The operands, with vectors of two elements. The values have the dense operand's type and lie under 4 GiB apart, and
    /// its rows suit [`Staged::copy`]. The positions are those of the bitmaps' ordinals, or null if they hold positions.
    pub common: super::Params,
    /// The tiles.
    pub work: TileWork,
    /// The bitmaps of the pattern's own tiles, row by row.
    pub words: Global<Word>,
    /// The slices that cover the depth.
    pub slices: Divisor,
    /// Nonzero if the work is that of the pattern's transpose.
    pub is_transposed: u32,
}

/// The kernel, for slices of `16 STEPS` elements.
pub struct Tiles<T, const STEPS: usize>(PhantomData<T>);

impl<T: Packed + Operand, const STEPS: usize> Kernel for Tiles<T, STEPS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { vector: VectorSpec { dtype: T::DTYPE, elements: Self::SLICE }, role: Role::Tiles };
    const TIER: Tier = Tier::Sm80;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = if STEPS == 4 { 4 } else { 3 };

    unsafe fn run(p: Arguments<'_, Params>) {
        let (rest, slice) = p.slices.div_rem(thread::block_idx_x());
        let (batch, segment) = p.work.count.div_rem(rest);
        thread::launch_dependents_and_wait();
        let (segment, first) = (p.work.segments.offset(segment.into()).load(), slice * Self::SLICE);
        let dense = Dense { data: p.common.dense.data.offset(2 * u64::from(first)), ..p.common.dense };
        let block = Block::<T, STEPS> { p: &p, segment, batch, dense, first, element: PhantomData };

        // With α = 0 the product is left out, as it might be NaN.
        let acc = if f32::from_scalar(p.common.alpha) == 0.0 { [[[0.0; 4]; 2]; STEPS] } else { block.multiply() };
        for h in 0..2 {
            let (row, exists) = p.work.row(&segment, h);
            if exists {
                let sums: Sums<STEPS> = array::from_fn(|step| acc[step].map(|half| [half[2 * h], half[2 * h + 1]]));
                let is_finite =
                    sums.as_flattened().as_flattened().iter().fold(0.0, |zero, sum| sum.fma(0.0, zero)) == 0.0;
                block.store(row, if is_finite { sums } else { block.sum_by_entry(row) });
            }
        }
    }
}

impl<T, const STEPS: usize> Tiles<T, STEPS> {
    const SLICE: u32 = STEP * STEPS as u32;
}

/// A lane's part of one row: a pair of neighbours in each half of each step.
type Sums<const STEPS: usize> = [[[f32; 2]; 2]; STEPS];

/// A thread's part in its block's work. Each unsafe method needs the contract of [`Params`] to hold.
struct Block<'a, T, const STEPS: usize> {
    p: &'a Params,
    segment: Segment,
    batch: u32,
    /// The dense operand from the slice on, which starts at element `first` of a row.
    dense: Dense,
    first: u32,
    element: PhantomData<T>,
}

impl<T: Packed + Operand, const STEPS: usize> Block<'_, T, STEPS> {
    /// The elements of a row from the slice's first on.
    fn depth(&self) -> u32 {
        2 * self.p.common.vectors.get() as u32 - self.first
    }

    /// The first element of a pair in [`Sums`], within the slice.
    fn column(step: usize, half: usize) -> u32 {
        STEP * step as u32 + 8 * half as u32 + 2 * (warp::lane_id() % 4)
    }

    /// The warp's sums over the segment.
    ///
    /// # Safety
    ///
    /// Collective over the block.
    unsafe fn multiply(&self) -> Acc<STEPS> {
        let (p, Segment { start: mut index, end, .. }) = (self.p, self.segment);
        let (rows, values, mut acc) =
            (Shared::base(), Shared::base() + Staged::<T, STEPS>::BYTES, [[[0.0; 4]; 2]; STEPS]);
        let tile = |index: u32| p.work.tiles.offset(index.into()).load_if(index < end);
        // A tile past the segment's end reads as zeros, so its word comes from the first bitmap and goes unused.
        let word = |[_, bitmap]: [u32; 2]| self.word(bitmap, thread::thread_idx_x());
        let (mut current, mut next) = (tile(index), tile(index + 1));
        let mut own_word = word(current);
        while index < end {
            Staged::<T, STEPS>::copy(
                rows,
                (&self.dense, self.batch),
                current[0] * SIDE,
                [p.work.sides[1], self.depth()],
            );
            cp_async::commit();
            let spread = own_word;
            (own_word, current, next, index) = (word(next), next, tile(index + 2), index + 1);
            self.spread(spread, values);
            cp_async::wait::<0>();
            thread::sync_threads();
            Staged::<T, STEPS>::add_rows::<TILE_STEPS>(&mut acc, |step| self.fragment(values, step), rows, 0);
            // Every warp is done with this tile.
            thread::sync_threads();
        }
        acc
    }

    /// # Safety
    ///
    /// There is such a bitmap, and it has such a word.
    unsafe fn word(&self, bitmap: u32, index: u32) -> Word {
        self.p.words.offset(u64::from(bitmap) * MASK_WORDS as u64 + u64::from(index)).load()
    }

    /// The values of the entries with these `ordinals`, all in flight together, and zero for those that are absent.
    ///
    /// # Safety
    ///
    /// The others exist.
    unsafe fn values<const N: usize>(&self, mut ordinals: [u32; N]) -> [T; N] {
        let super::Params { values, positions, .. } = self.p.common;
        if !positions.is_null() {
            for ordinal in &mut ordinals {
                let position = positions.offset((*ordinal).into()).load_if(*ordinal != ABSENT);
                *ordinal = if *ordinal == ABSENT { ABSENT } else { position };
            }
        }
        // A stride of 32 bits, in bytes, makes each address one multiplication.
        let (first, stride) =
            (values.data.offset(2 * values.index(self.batch.into(), 0)), opaque(2 * values.entry_stride as u32));
        array::from_fn(|i| {
            first.offset(u64::from(ordinals[i]) * u64::from(stride)).cast().load_if(ordinals[i] != ABSENT)
        })
    }

    /// Writes the values of the warp's 16 rows of a bitmap, of which each lane brings one `word`. A lane has two columns
    /// of each row, so the warp reads neighbouring values.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and nothing is reading the destination.
    unsafe fn spread(&self, word: Word, to: Shared) {
        const ROWS: usize = STEP as usize;
        let (lane, top) = (warp::lane_id(), thread::thread_idx_x() / LANES * STEP);
        let (mut ordinals, column) = ([ABSENT; 2 * ROWS], 2 * lane);
        for row in 0..ROWS {
            let owner = ROW_WORDS * row as u32 + column / WORD_COLUMNS;
            let word = Word { mask: warp::shuffle(word.mask, owner), first: warp::shuffle(word.first, owner) };
            [ordinals[2 * row], ordinals[2 * row + 1]] = ordinals_of_pair(word, column);
        }
        let values = self.values(ordinals);
        for row in 0..ROWS {
            let place = Staged::<T, TILE_STEPS>::swizzled(top + row as u32, lane / 4) + 4 * (lane % 4);
            (to + place).store([values[2 * row], values[2 * row + 1]]);
        }
    }

    /// The warp's A fragment for a `step` of the spread `values`.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and they have been written.
    unsafe fn fragment(&self, values: Shared, step: usize) -> [u32; 4] {
        let (lane, own) = (warp::lane_id(), thread::thread_idx_x() / LANES);
        let (swizzled, fragment) = (Staged::<T, TILE_STEPS>::swizzled, Staged::<T, TILE_STEPS>::fragment);
        if self.p.is_transposed != 0 {
            let corner = values + swizzled(lane / 16 * 8 + lane % 8, 2 * own + lane / 8 % 2);
            fragment(corner, step, 0).load_matrices_transposed()
        } else {
            fragment(values + swizzled(STEP * own + lane % 16, lane / 16), 0, step).load_matrices()
        }
    }

    /// The lane's sums in a `row`, from its entries alone.
    ///
    /// # Safety
    ///
    /// The row is one of the segment's.
    unsafe fn sum_by_entry(&self, row: u32) -> Sums<STEPS> {
        let mut sums: Sums<STEPS> = Zeroable::zeroed();
        for index in self.segment.start..self.segment.end {
            let [tile_column, bitmap] = self.p.work.tiles.offset(index.into()).load();
            for column in 0..opaque(SIDE) {
                let [y, x] = if self.p.is_transposed != 0 { [column, row % SIDE] } else { [row % SIDE, column] };
                let [even, odd] = ordinals_of_pair(self.word(bitmap, ROW_WORDS * y + x / WORD_COLUMNS), x & !1);
                let entry = if x % 2 == 0 { even } else { odd };
                if entry == ABSENT {
                    continue;
                }
                let ([value], source) =
                    (self.values([entry]), self.dense.row::<T>(self.batch.into(), tile_column * SIDE + column));
                for i in 0..2 * STEPS {
                    let first = Self::column(i / 2, i % 2);
                    let pair: [T; 2] = source.offset(first.into()).cast().load_if(first < self.depth());
                    (0..2).for_each(|e| {
                        sums[i / 2][i % 2][e] = value.widen().fma(pair[e].widen(), sums[i / 2][i % 2][e])
                    });
                }
            }
        }
        sums
    }

    /// Finishes the lane's `sums` in a `row`, or leaves them in the row's slot.
    ///
    /// # Safety
    ///
    /// The row is one of the segment's.
    unsafe fn store(&self, row: u32, sums: Sums<STEPS>) {
        let (common, slot) = (&self.p.common, self.p.work.slot(&self.segment, row));
        for i in 0..2 * STEPS {
            let (column, pair) = (Self::column(i / 2, i % 2), sums[i / 2][i % 2]);
            let item = Item {
                segment: Segment { row, ..self.segment },
                batch: self.batch.into(),
                vector: (self.first + column) / 2,
            };
            if column < self.depth() && slot == Segment::WHOLE {
                common.finish::<T, 2>(pair, &item);
            } else if column < self.depth() {
                common.partial::<f32, 2>(slot, &item).cast().store(pair);
            }
        }
    }
}

/// Those of the entries in an even `column` of a row's `word` and in the next, or [`ABSENT`].
fn ordinals_of_pair(word: Word, column: u32) -> [u32; 2] {
    let bit = 1 << (column % WORD_COLUMNS);
    let (first, has) =
        (word.first + (word.mask & (bit - 1)).count_ones(), [bit, 2 * bit].map(|bit| word.mask & bit != 0));
    [if has[0] { first } else { ABSENT }, if has[1] { first + u32::from(has[0]) } else { ABSENT }]
}

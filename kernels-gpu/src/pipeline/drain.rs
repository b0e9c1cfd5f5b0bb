//! Moves `wgmma` accumulators to global memory (`sm_90a`).
//!
//! A lane holds pairs of columns, and global memory wants 16 bytes a lane. So each warp turns its 16 rows of an
//! accumulator around in its own patch of shared memory, a chunk of columns at a time. Warps never wait for each other.

use core::marker::PhantomData;

use super::destination::{Column, Destination, Partials, RowOffset};
use super::epilogue::{Addends, VECTOR};
use crate::instr::warp::{self, LANES};
use crate::instr::wgmma::{Accumulator, Width};
use crate::instr::{global::Global, shared::Shared};
use crate::tile::element::Half;

/// The rows of an accumulator that one warp holds.
pub const WARP_ROWS: u32 = 16;
/// The rows of an accumulator.
pub const BLOCK_ROWS: u32 = 64;
const LINE_BYTES: u32 = 128;
/// The shared memory that each draining warp needs.
pub const PATCH_BYTES: u32 = WARP_ROWS * LINE_BYTES;

/// A warp's share of `BLOCKS` accumulators that lie one below another in a product.
#[derive(Debug)]
pub struct Drain<'a, T, W, const BLOCKS: usize> {
    destination: &'a Destination,
    patch: Shared,
    row: u32,
    column: Column,
    types: PhantomData<(T, W)>,
}

impl<'a, T: Half, W: Width, const BLOCKS: usize> Drain<'a, T, W, BLOCKS> {
    /// `row` and `column` are where the warp's share of the first accumulator starts.
    #[inline(always)]
    pub fn new(destination: &'a Destination, patch: Shared, row: u32, column: Column) -> Self {
        Self { destination, patch, row, column, types: PhantomData }
    }

    /// Starts fetching the residual, if there is one, so that [`Self::run`] finds it in L2.
    ///
    /// # Safety
    ///
    /// The destination's operands hold `T`.
    #[inline(always)]
    pub unsafe fn prefetch_residual(&self) {
        const LINE_COLUMNS: u32 = LINE_BYTES / 2;
        let Destination { epilogue, vectors, .. } = self.destination;
        if epilogue.residual.is_null() || *vectors == 0 {
            return;
        }
        for block in 0..BLOCKS as u32 {
            let row = self.offset_of_lanes_row(block);
            let mut skip = warp::lane_id() / WARP_ROWS * LINE_COLUMNS;
            while row.is_kept() && self.has_column(skip) {
                epilogue.residual.cast::<T>().offset(row.0 + self.destination.channel(self.column_at(skip))).prefetch();
                skip += 2 * LINE_COLUMNS;
            }
        }
    }

    /// Stores the sums: as `part` of `partials` if there are any, else through the epilogue.
    ///
    /// # Safety
    ///
    /// Collective over the warp, which has waited for its products and alone uses the patch. The destination's operands
    /// hold `T`, and no other warp drains these rows and columns of this part.
    #[inline(always)]
    pub unsafe fn run(&self, sums: &mut [Accumulator<W>; BLOCKS], partials: &Partials, part: u32) {
        // The shuffle keeps addresses in the patch from being worked out early, and held in registers over the main
        // loop.
        let lane = warp::shuffle(warp::lane_id(), warp::lane_id());
        if self.destination.plain != 0 {
            for block in 0..BLOCKS {
                self.store_rounded(sums[block].read(), block as u32, lane);
            }
        } else {
            self.store_through_epilogue(sums, partials, part, lane);
        }
    }

    /// Rounds first, which halves the traffic through the patch, and stores lines of 64 columns.
    ///
    /// # Safety
    ///
    /// As [`Self::run`], and the destination is plain.
    #[inline(always)]
    unsafe fn store_rounded(&self, sums: &W::Registers, block: u32, lane: u32) {
        const COLUMNS: u32 = 64;
        const ROWS_AT_ONCE: u32 = LANES / 8;
        let cell = |row: u32, cell: u32| self.patch + row * LINE_BYTES + (cell ^ (row % 8)) * 16;
        let (lane_row, lane_cell) = (lane / 8, lane % 8);
        // Each lane works out one row's address, and fetches those of the four rows that it stores to.
        let (offset, output) = (self.offset_of_lanes_row(block), self.destination.epilogue.output.cast::<T>());
        let own = if offset.is_kept() {
            output.offset(offset.0 + self.destination.channel(self.column)).address()
        } else {
            0
        };
        let mut rows = [Global::<[u32; 4]>::new(0); 4];
        for i in 0..4 {
            let source = lane_row + i as u32 * ROWS_AT_ONCE;
            let (low, high) = (warp::shuffle(own as u32, source), warp::shuffle((own >> 32) as u32, source));
            rows[i] = Global::new(u64::from(high) << 32 | u64::from(low));
        }

        for chunk in 0..W::COLUMNS.div_ceil(COLUMNS) {
            let skip = chunk * COLUMNS;
            for pair in 0..(W::COLUMNS - skip).min(COLUMNS) / 16 {
                let mut words = [0; 4];
                for i in 0..4 {
                    let first = (skip / 2 + 8 * pair) as usize + 2 * i;
                    words[i] = T::pack(sums[first], sums[first + 1]);
                }
                cell(lane % WARP_ROWS, 2 * pair + lane / WARP_ROWS).store_matrices(words);
            }
            warp::sync_warp();
            if self.has_column(skip + lane_cell * VECTOR as u32) {
                let mut vectors = [[0u32; 4]; 4];
                for i in 0..4 {
                    vectors[i] = cell(lane_row + i as u32 * ROWS_AT_ONCE, lane_cell).load();
                }
                for i in 0..4 {
                    if !rows[i].is_null() {
                        rows[i].offset(lane_cell.into()).offset(u64::from(skip) / VECTOR as u64).store(vectors[i]);
                    }
                }
            }
            warp::sync_warp();
        }
    }

    /// Passes f32 through the patch, 32 columns at a time. The epilogue's code is there only once.
    ///
    /// # Safety
    ///
    /// As [`Self::run`].
    #[inline(always)]
    unsafe fn store_through_epilogue(
        &self,
        sums: &mut [Accumulator<W>; BLOCKS],
        partials: &Partials,
        part: u32,
        lane: u32,
    ) {
        const COLUMNS: u32 = 32;
        // Spreads both four rows of pairs (the writes) and two rows of alternate cells (the reads) over all banks.
        let cell = |row: u32, cell: u32| self.patch + row * LINE_BYTES + (cell ^ (((row % 4) << 1) | (row % 2))) * 16;
        let chunks = W::COLUMNS / COLUMNS;
        let (lane_row, quad) = (lane / 4, lane % 4);
        let split = !partials.sums.is_null();

        // The shuffle hides the count, so that the loop stays rolled.
        for turn in 0..warp::shuffle(BLOCKS as u32 * chunks * 2, 0) {
            let (block, chunk, half) = (turn / 2 / chunks, turn / 2 % chunks, turn % 2);
            let skip = chunk * COLUMNS + quad * VECTOR as u32;
            let row = self.row + block * BLOCK_ROWS + half * 8 + lane_row;
            let (offset, column) = (self.destination.row_offset(row), self.column_at(skip));
            let kept = offset.is_kept() && self.has_column(skip);
            let addends =
                if kept && !split { self.destination.addends::<T>(offset, column) } else { Addends::default() };

            // Registers can only be named by constants, so every chunk has its own few stores.
            for b in 0..BLOCKS {
                for c in 0..chunks {
                    if turn == (b as u32 * chunks + c) * 2 {
                        let sums = sums[b].read();
                        warp::sync_warp();
                        for i in 0..8 {
                            let first = (c * COLUMNS / 2 + 2 * i) as usize;
                            let at = cell(lane_row + i % 2 * 8, i / 2 * 2 + quad / 2) + quad % 2 * 8;
                            at.store([sums[first], sums[first + 1]]);
                        }
                        warp::sync_warp();
                    }
                }
            }
            if kept {
                let load = |i| cell(lane_row + half * 8, 2 * quad + i).load::<[f32; 4]>();
                let vector = [load(0), load(1)];
                if split {
                    let to = partials.vector(part, partials.index(row, column));
                    to.store(vector[0]);
                    to.offset(1).store(vector[1]);
                } else {
                    self.destination.finish::<T>(bytemuck::cast(vector), addends, offset, column);
                }
            }
        }
    }

    /// Lane `l` gets the offset of row `l % 16` of the warp's share of an accumulator.
    #[inline(always)]
    fn offset_of_lanes_row(&self, block: u32) -> RowOffset {
        self.destination.row_offset(self.row + block * BLOCK_ROWS + warp::lane_id() % WARP_ROWS)
    }

    #[inline(always)]
    fn column_at(&self, skip: u32) -> Column {
        Column { index: self.column.index + skip, ..self.column }
    }

    /// Whether the column `skip` after the first lies in both the accumulator and the group.
    #[inline(always)]
    fn has_column(&self, skip: u32) -> bool {
        skip < W::COLUMNS && self.column.index + skip < self.destination.group_outputs
    }
}

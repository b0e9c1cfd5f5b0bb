//! What attention's and SpMM's tile kernels share (`sm_80`): their work, and the rows of a tile in shared memory.
//!
//! A block takes a segment of one row of square tiles. Each of its four warps has the accumulators of 16 rows. The entries
//! that no tile has go to a gather kernel, and a row that has both kinds leaves partials.

use super::dense::Dense;
use super::segments::Segment;
use crate::instr::mma::{Operand, multiply_add};
use crate::prelude::*;

/// The rows, and the columns, of a tile.
pub const SIDE: u32 = 64;
/// The side of an A fragment, and so what one step of a product covers.
pub const STEP: u32 = 16;
/// The steps along a tile's side.
pub const TILE_STEPS: usize = (SIDE / STEP) as usize;
/// The threads of a block.
pub const THREADS: u32 = SIDE / STEP * LANES;
/// The words in a tile's bitmap or mask: one for each thread.
pub const MASK_WORDS: usize = THREADS as usize;

/// The row and the column that a `bit` of a `word` stands for in one of attention's masks, which is the place of that
/// thread's accumulator.
pub const fn mask_place(word: u32, bit: u32) -> [u32; 2] {
    [word / LANES * STEP + bit / 2 % 2 * 8 + word % LANES / 4, bit / 4 * 8 + word % 4 * 2 + bit % 2]
}

/// A warp's accumulators for 16 rows and `16 N` columns. Element `[step][half][2 h + e]` is in this lane's row `h`.
pub type Acc<const N: usize> = [[[f32; 4]; 2]; N];

/// The tiles of a launch.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TileWork {
    /// Runs of tiles, none of them empty. `row` counts rows of tiles, and `slot` the segments before it in that row.
    pub segments: Global<Segment>,
    /// Each tile's column among the tiles, and the index of its bitmap or mask.
    pub tiles: Global<[u32; 2]>,
    /// Each row's first slot, or [`Segment::WHOLE`]. Its segments of tiles come before those of entries.
    pub first_slots: Global<u32>,
    /// The number of segments.
    pub count: Divisor,
    /// The rows of the result, and of the gathered operands.
    pub sides: [u32; 2],
    /// Unused.
    pub padding: u32,
}

impl TileWork {
    /// One of the two rows of a `segment` of which this lane has accumulators, and whether the pattern has it.
    pub fn row(&self, segment: &Segment, h: usize) -> (u32, bool) {
        let row = segment.row * SIDE + thread::thread_idx_x() / LANES * STEP + warp::lane_id() / 4 + 8 * h as u32;
        (row, row < self.sides[0])
    }

    /// The slot of a `segment`'s partials in one of its rows, or [`Segment::WHOLE`].
    ///
    /// # Safety
    ///
    /// The row exists.
    pub unsafe fn slot(&self, segment: &Segment, row: u32) -> u32 {
        self.first_slots.offset(row.into()).load().saturating_add(segment.slot)
    }
}

/// [`SIDE`] rows of `16 STEPS` elements in shared memory, from an address that is a multiple of a row's size.
pub struct Staged<T, const STEPS: usize>(PhantomData<T>);

impl<T: Packed + Operand, const STEPS: usize> Staged<T, STEPS> {
    /// The size of a row.
    pub const ROW_BYTES: u32 = 2 * STEP * STEPS as u32;
    /// The size of all.
    pub const BYTES: u32 = SIDE * Self::ROW_BYTES;

    /// Starts copying a batch of a `dense` operand from row `first` on, with zeros past so many `rows` and this `depth`.
    ///
    /// # Safety
    ///
    /// Collective over the block, and nothing is reading the destination. The operand has those sizes, and its rows are
    /// in vectors and under 2 GiB apart.
    pub unsafe fn copy(to: Shared, (dense, batch): (&Dense, u32), first: u32, [rows, depth]: [u32; 2]) {
        let vectors = Self::ROW_BYTES / 16;
        let (row, vector) = (thread::thread_idx_x() / vectors, thread::thread_idx_x() % vectors);
        let (top, row_bytes) = (dense.vector::<T, 8>(batch.into(), vector), 2 * dense.row_stride as i32);
        let end = if 8 * vector < depth { rows } else { 0 };
        for i in 0..STEPS as u32 {
            let (later, to) = (i * THREADS / vectors, to + Self::swizzled(row, vector));
            let (to, row) = (to + later * Self::ROW_BYTES, first + row + later);
            cp_async::copy(to, top.strided(row as i32, row_bytes), if row < end { 16 } else { 0 });
        }
    }

    /// Where a vector of a row lies. Those of eight neighbouring rows are in different banks.
    pub fn swizzled(row: u32, vector: u32) -> u32 {
        row * Self::ROW_BYTES + 16 * (vector ^ (row % 8))
    }

    /// The lane's address for the 16 × 16 elements that are so many steps of `rows` and of `depth` from those of `corner`.
    ///
    /// The swizzle can go on the address, as that is aligned. An offset for each step would hold a register.
    pub fn fragment(corner: Shared, rows: usize, depth: usize) -> Shared {
        Shared(corner.0 ^ (32 * depth as u32)) + rows as u32 * STEP * Self::ROW_BYTES
    }

    /// The dot products of a warp's `own` rows, as A fragments, with `16 N` rows of an `operand` from step `first` on.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the operand has landed.
    pub unsafe fn dots<const N: usize>(own: &[[u32; 4]; STEPS], operand: Shared, first: usize) -> Acc<N> {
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

    /// Adds those same rows to `acc`, times the A fragment of `weights` for each step.
    ///
    /// # Safety
    ///
    /// As [`Self::dots`].
    pub unsafe fn add_rows<const N: usize>(
        acc: &mut Acc<STEPS>,
        weights: impl Fn(usize) -> [u32; 4],
        operand: Shared,
        first: usize,
    ) {
        let corner = operand + Self::swizzled(STEP * first as u32 + warp::lane_id() % 16, warp::lane_id() / 16);
        for n in 0..N {
            let a = weights(n);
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
}

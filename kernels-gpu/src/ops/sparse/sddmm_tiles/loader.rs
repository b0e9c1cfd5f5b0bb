//! The loader of all its mainloops. A and B are K-major, and what lies beyond their rows or their depth is zeros.

use super::Params;
use crate::gemm::mainloop::mma::layout::{Major, TileCopy, VECTOR_BYTES, Vector, count_if};
use crate::gemm::mainloop::{fma, mma};
use crate::prelude::*;

/// The most vectors of an operand that a thread of the FMA mainloop loads in a k-tile.
const MAX_LOADS: usize = 4;

/// The operands of one tile, over a range of the depth.
pub(super) struct DenseLoader<'a, C> {
    pub p: &'a Params,
    pub batch: u32,
    /// The tile's first row of A and of B.
    pub origin: [u32; 2],
    /// The start and the end of the range, in vectors.
    pub k_range: [u32; 2],
    pub config: PhantomData<C>,
}

impl<C> DenseLoader<'_, C> {
    /// Given a thread's first `row` of an operand's tile and its `vector` of the depth, yields the address of that
    /// vector so many rows further on, and whether it exists.
    pub fn rows<T: Element>(&self, operand: usize, row: u32, vector: u32) -> impl Fn(u32) -> (Global<Vector>, bool) {
        let (dense, row) = (&self.p.operands[operand], self.origin[operand] + row);
        let top = dense.row::<T>(self.batch.into(), row).cast::<Vector>().offset(vector.into()).cast::<[T; 2]>();
        let rows = count_if(vector < self.k_range[1], row, self.p.last_rows[operand] + 1);
        move |skip| (dense.in_row(top, skip).cast(), (skip as i32) < rows)
    }

    pub fn k_tiles_of(&self, vectors: u32) -> u32 {
        (self.k_range[1] - self.k_range[0]).div_ceil(vectors)
    }
}

impl<C: mma::Config> DenseLoader<'_, C> {
    /// # Safety
    ///
    /// Nothing is accessing the destination.
    unsafe fn copy(&self, operand: usize, first_vector: u32, to: TileCopy) {
        const { assert!(<Self as mma::Loader>::LAYOUTS[0].vector_iterations() == 1) };
        let (row, vector) = (to.layout.first_row(to.thread), first_vector + to.layout.lane_vector(to.thread.lane, 0));
        let (from, exists) = self.rows::<mma::Element<C>>(operand, row, vector)(to.skipped_rows());
        to.start(0, from, exists);
    }
}

impl<C: mma::Config> mma::Loader for DenseLoader<'_, C> {
    type Config = C;
    /// Its first vector.
    type KTile = u32;
    const MAJORS: [Major; 2] = [Major::K; 2];

    fn k_tiles(&self) -> u32 {
        self.k_tiles_of(C::SHAPE.k_tile_vectors())
    }

    fn k_tile(&self, index: u32) -> u32 {
        self.k_range[0] + index * C::SHAPE.k_tile_vectors()
    }

    unsafe fn copy_a(&self, first_vector: &u32, to: TileCopy) {
        self.copy(0, *first_vector, to);
    }

    unsafe fn copy_b(&self, first_vector: &u32, to: TileCopy) {
        self.copy(1, *first_vector, to);
    }
}

impl<C: fma::Config<Element = f32>> DenseLoader<'_, C> {
    /// The vectors in one row's k-tile, each of which has a thread.
    pub const ROW_VECTORS: u32 = C::SHAPE.k_tile * size_of::<f32>() as u32 / VECTOR_BYTES;
    const ROWS_AT_ONCE: u32 = C::SHAPE.thread_count() / Self::ROW_VECTORS;

    fn row_and_vector() -> (u32, u32) {
        (thread::thread_idx_x() / Self::ROW_VECTORS, thread::thread_idx_x() % Self::ROW_VECTORS)
    }
}

impl<C: fma::Config<Element = f32>> fma::Loader for DenseLoader<'_, C> {
    type Config = C;
    type Registers = [[Vector; MAX_LOADS]; 2];

    fn k_tiles(&self) -> u32 {
        self.k_tiles_of(Self::ROW_VECTORS)
    }

    unsafe fn load(&self, k_tile: u32) -> Self::Registers {
        let ((row, vector), mut loaded) = (Self::row_and_vector(), [[[0; 4]; MAX_LOADS]; 2]);
        for operand in 0..2 {
            let rows = self.rows::<f32>(operand, row, self.k_range[0] + k_tile * Self::ROW_VECTORS + vector);
            for i in 0..C::SHAPE.tile[operand] / Self::ROWS_AT_ONCE {
                let (from, exists) = rows(i * Self::ROWS_AT_ONCE);
                from.load_words_if(exists.into(), 1, &mut loaded[operand][i as usize]);
            }
        }
        loaded
    }

    unsafe fn store(&self, stage: Shared, loaded: &Self::Registers) {
        let (row, vector) = Self::row_and_vector();
        for operand in 0..2 {
            for i in 0..C::SHAPE.tile[operand] / Self::ROWS_AT_ONCE {
                for k in 0..4 {
                    let to = stage + C::SHAPE.offset(operand, 4 * vector + k, row + i * Self::ROWS_AT_ONCE);
                    to.store(loaded[operand][i as usize][k as usize]);
                }
            }
        }
    }
}

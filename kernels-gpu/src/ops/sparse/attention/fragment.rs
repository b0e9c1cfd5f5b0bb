//! A lane's part of a row: `LOADS` vectors of `N` elements, at which the lanes of a subwarp take turns.
//!
//! Whatever does not exist, past the depth or past a segment's end, is never read and counts as zeros.

use super::Params;
use crate::ops::sparse::dense::Dense;
use crate::ops::sparse::segments::{Item, Segment};
use crate::prelude::*;

/// A lane's part of a row as it was loaded, which takes half the registers if `T` has 16 bits.
#[derive(Clone, Copy)]
pub(super) struct Fragment<T, const N: usize, const LOADS: usize>([[u32; 4]; LOADS], PhantomData<T>);

/// A lane's part of a row, in f32.
#[derive(Clone, Copy)]
pub(super) struct Sums<const N: usize, const LOADS: usize>(pub [[f32; N]; LOADS]);

impl<T: Packed, const N: usize, const LOADS: usize> Fragment<T, N, LOADS> {
    pub fn widen(&self) -> Sums<N, LOADS> {
        Sums(array::from_fn(|load| array::from_fn(|i| T::element(&self.0[load], i))))
    }

    /// The first element, which is all that an additive score's operand has.
    pub fn scalar(&self) -> f32 {
        T::element(&self.0[0], 0)
    }
}

impl<const N: usize, const LOADS: usize> Sums<N, LOADS> {
    pub const ZERO: Self = Self([[0.0; N]; LOADS]);

    /// This lane's share of a dot product.
    pub fn dot(&self, other: Self) -> f32 {
        let mut dot = self.0[0][0] * other.0[0][0];
        for i in 1..N * LOADS {
            dot = self.0[i / N][i % N].fma(other.0[i / N][i % N], dot);
        }
        dot
    }

    /// Adds `factor` times a row.
    pub fn add(&mut self, factor: f32, row: Self) {
        for i in 0..N * LOADS {
            self.0[i / N][i % N] = factor.fma(row.0[i / N][i % N], self.0[i / N][i % N]);
        }
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self(array::from_fn(|load| array::from_fn(|i| self.0[load][i] * factor)))
    }
}

/// A lane's view of one head of a matrix.
pub(super) struct Matrix<'a, T, const N: usize, const LOADS: usize> {
    dense: &'a Dense,
    /// The lane's first vector in row 0.
    top: Global<[T; N]>,
    lane: u32,
    lanes: u32,
    depth: u32,
    /// Whether a row is an additive score's single element, which every lane reads.
    is_scalar: bool,
}

impl<'a, T: Packed, const N: usize, const LOADS: usize> Matrix<'a, T, N, LOADS> {
    /// `SIDE` is the matrix's place in a pair.
    pub fn new<const SIDE: usize>(p: &Params, dense: &'a Dense, head: u32, &Item { lane, lanes, .. }: &Item) -> Self {
        let is_scalar = SIDE == 0 && p.additive != 0;
        let top = dense.vector::<T, N>(head.into(), if is_scalar { 0 } else { lane });
        Self { dense, top, lane, lanes, depth: p.depths[SIDE], is_scalar }
    }

    /// The lane's part of each of the first `count` of some `rows`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and those rows exist.
    pub unsafe fn gather<const B: usize>(&self, rows: [u32; B], count: u32) -> [Fragment<T, N, LOADS>; B] {
        let mut fragments = [Fragment([[0; 4]; LOADS], PhantomData); B];
        if self.is_scalar {
            for i in 0..B {
                self.vector(rows[i], 0).load_words_if(((i as u32) < count).into(), 1, &mut fragments[i].0[0]);
            }
            return fragments;
        }
        for load in 0..LOADS {
            let count = if self.has(load) { count } else { 0 };
            for i in 0..B {
                self.vector(rows[i], load).load_words_if(((i as u32) < count).into(), N, &mut fragments[i].0[load]);
            }
        }
        fragments
    }

    /// The lane's part of the row of an item's segment.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the matrix has a row for each segment's.
    pub unsafe fn own_row(&self, item: &Item) -> Sums<N, LOADS> {
        self.gather([item.segment.row], item.exists.into())[0].widen()
    }

    /// Stores an item's result: in its row if the segment is all of that, and else among the `partials`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, the item exists, and this is the matrix of its results in its head.
    pub unsafe fn store(&self, p: &Params, item: &Item, partials: Global<f32>, sums: Sums<N, LOADS>) {
        let Segment { row, slot, .. } = item.segment;
        let partials = partials.offset(p.work.index(slot, item.head) * u64::from(self.depth));
        if self.is_scalar {
            self.vector(row, 0).store_if(self.lane == 0 && slot == Segment::WHOLE, T::narrow(sums.0[0][0]));
            return partials.store_if(self.lane == 0 && slot != Segment::WHOLE, sums.0[0][0]);
        }
        for load in 0..LOADS {
            let (sums, has) = (&sums.0[load], self.has(load));
            if slot != Segment::WHOLE {
                for i in 0..N.div_ceil(4) {
                    let to = partials.offset((self.first_element(load) + 4 * i as u32).into());
                    to.store_words_if(has, N.min(4), array::from_fn(|k| sums[(4 * i + k) % N].to_bits()));
                }
            } else if N == 1 {
                self.vector(row, load).store_if(has, T::narrow(sums[0]));
            } else {
                self.vector(row, load).store_words_if(has, N, array::from_fn(|i| T::word_portably(sums, i)));
            }
        }
    }

    fn first_element(&self, load: usize) -> u32 {
        (self.lane + load as u32 * self.lanes) * N as u32
    }

    fn has(&self, load: usize) -> bool {
        self.first_element(load) < self.depth
    }

    fn vector(&self, row: u32, load: usize) -> Global<T> {
        let step = u64::from(self.lanes) * if N == 1 { self.dense.depth_stride } else { N as u64 };
        let row_bytes = (self.dense.row_stride * size_of::<T>() as u64) as i32;
        let first = if N == 1 { self.dense.in_row(self.top, row) } else { self.top.strided(row as i32, row_bytes) };
        first.cast::<T>().offset(load as u64 * step)
    }
}

//! The shared memory through which a block's threads exchange coefficients and partials.

use super::tile::Tile;
use super::{Pass, THREADS, gather, scatter};
use crate::instr::cluster;
use crate::prelude::*;

/// Its layout, for the pass `P` over vectors of `V` elements of `T`. The pipeline's ring follows it.
pub(super) struct Scratch<T, P, const V: usize>(PhantomData<(T, P)>);

impl<T: Element, P: Pass<T>, const V: usize> Scratch<T, P, V> {
    const NUMBER: u32 = size_of::<T::Acc>() as u32;
    const PARTIAL: u32 = size_of::<P::Partial>() as u32;
    /// The partials from a thread's cell to its next. The extra one spreads a vector's cells over the banks.
    const CELL_PITCH: u32 = THREADS + 1;

    // The coefficients of each run come first, and are all that a launch needs if it does not reduce.
    const SUMMARIES: u32 = P::COEFFICIENTS * THREADS * Self::NUMBER;
    const RUNS: u32 = Self::SUMMARIES + 2 * THREADS * Self::NUMBER;
    const CELLS: u32 = Self::RUNS + THREADS * Self::PARTIAL;
    const END: u32 = (Self::CELLS + V as u32 * Self::CELL_PITCH * Self::PARTIAL).next_multiple_of(128);

    /// Its size in a launch that `reduces`, or in one that does not.
    pub const fn bytes(reduces: bool) -> u32 {
        if reduces { Self::END } else { Self::SUMMARIES }
    }

    /// Given the `coefficients` of the run whose index is this thread's, those of each element of its vectors.
    ///
    /// # Safety
    ///
    /// Collective over the block, whose threads have passed a barrier since they last read any.
    pub unsafe fn broadcast<const N: usize>(tile: &Tile<'_>, coefficients: [T::Acc; N]) -> [[T::Acc; V]; N] {
        const { assert!(N as u32 <= P::COEFFICIENTS) };
        for i in 0..N {
            Self::coefficient(i, thread::thread_idx_x()).store(coefficients[i]);
        }
        thread::sync_threads();
        let runs = tile.runs_of_elements::<V>();
        array::from_fn(|i| array::from_fn(|element| Self::coefficient(i, runs[element]).load()))
    }

    /// Reads the last broadcast's coefficient of this `index` again, for each element of the thread's vectors.
    ///
    /// # Safety
    ///
    /// Collective over the warp. That broadcast had so many.
    pub unsafe fn coefficients(tile: &Tile<'_>, index: usize) -> [T::Acc; V] {
        let runs = tile.runs_of_elements::<V>();
        array::from_fn(|element| Self::coefficient(index, runs[element]).load())
    }

    fn coefficient(index: usize, run: u32) -> Shared {
        Shared::base() + (index as u32 * THREADS + run) * Self::NUMBER
    }

    /// The partial of a `cell` of a `thread`'s vectors.
    pub fn cell(thread: u32, cell: u32) -> Slot<T::Acc, P::Partial> {
        Slot::at(Self::CELLS + (cell * Self::CELL_PITCH + thread) * Self::PARTIAL)
    }

    /// The block's partial of one of its tile's runs.
    pub fn run(run: u32) -> Slot<T::Acc, P::Partial> {
        Slot::at(Self::RUNS + run * Self::PARTIAL)
    }

    /// The summary of one of the tile's groups.
    pub fn summary(group: u32) -> Slot<T::Acc, [T::Acc; 2]> {
        Slot::at(Self::SUMMARIES + group * 2 * Self::NUMBER)
    }
}

/// The place of an array `A` of numbers `R`.
pub(super) struct Slot<R, A>(Shared, PhantomData<(R, A)>);

impl<R: Real, A: Pod + AsRef<[R]> + AsMut<[R]>> Slot<R, A> {
    fn at(offset: u32) -> Self {
        Self(Shared::base() + offset, PhantomData)
    }

    fn number(&self, index: u32) -> Shared {
        self.0 + index * size_of::<R>() as u32
    }

    /// # Safety
    ///
    /// The launch reduces, and nothing else is accessing the slot.
    pub unsafe fn store(self, value: A) {
        scatter(value, |i, number| self.number(i).store(number));
    }

    /// # Safety
    ///
    /// A barrier orders a store before this.
    pub unsafe fn load(self) -> A {
        gather(|i| self.number(i).load())
    }

    /// Reads the same slot in another block of the cluster (`sm_90`).
    ///
    /// # Safety
    ///
    /// A barrier orders that block's store before this, and the block has not exited.
    pub unsafe fn load_from_block(self, rank: u32) -> A {
        gather(|i| cluster::load_from_block(rank, self.number(i)))
    }
}

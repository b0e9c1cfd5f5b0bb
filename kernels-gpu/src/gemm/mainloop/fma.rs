//! The mainloop of fused multiply-adds, generic over a [`Loader`]. They run on the FMA units of any GPU or, in f64, on the
//! [tensor cores](dmma), which round in the same way.
//!
//! Operands pass through registers, where the loader may widen or transpose them, into two stages of shared memory. One
//! is filled while the other is multiplied, so a k-tile has one barrier. Both operands are MN-major there, in the
//! accumulators' type. For each k, a thread reads a few vectors of each and adds their outer product.

pub mod dmma;

use crate::prelude::*;

/// What one access to shared memory moves.
const VECTOR_BYTES: u32 = 16;
/// The lanes of a warp along M and N, on the FMA units.
const WARP_LANES: [u32; 2] = [4, 8];
/// The most rows, and the most columns, of a thread.
const MAX_SIDE: usize = 8;

/// The type that a configuration accumulates in.
pub type Acc<C> = <<C as Config>::Element as Element>::Acc;
/// A thread's accumulators, by rows. Those beyond its tile are unused, and take no registers.
pub type ThreadTile<C> = [[Acc<C>; MAX_SIDE]; MAX_SIDE];

/// A [`Config`], as a value. Pairs are along M and N, or for A and B.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The operands' type.
    pub dtype: DType,
    /// The rows and columns of a block.
    pub tile: [u32; 2],
    /// The elements along K in a stage.
    pub k_tile: u32,
    /// The rows and columns of a thread. They come in vectors, at [`Self::vector_strides`].
    pub thread_tile: [u32; 2],
    /// The rows of the `mma.sync` that multiplies, or none if the FMA units do.
    pub dmma_rows: Option<u32>,
}

impl Shape {
    /// The lanes of a warp along M and N.
    const fn warp_lanes(&self) -> [u32; 2] {
        if self.dmma_rows.is_some() { dmma::WARP_LANES } else { WARP_LANES }
    }

    /// Itself. It fails to compile unless the mainloop takes it.
    const fn checked(self) -> Self {
        assert!(matches!(self.thread_tile, [4 | 8, 4 | 8]), "a thread has 4 or 8 rows and columns");
        let (lanes, threads) = (self.warp_lanes(), self.threads());
        assert!(threads[0].is_multiple_of(lanes[0]) && threads[1].is_multiple_of(lanes[1]), "whole warps");
        self
    }

    /// The threads along M and N.
    pub const fn threads(&self) -> [u32; 2] {
        [self.tile[0] / self.thread_tile[0], self.tile[1] / self.thread_tile[1]]
    }

    /// The threads of a block.
    pub const fn thread_count(&self) -> u32 {
        self.threads()[0] * self.threads()[1]
    }

    /// The size of an accumulator.
    pub const fn acc_bytes(&self) -> u32 {
        if self.dtype.size() == 8 { 8 } else { 4 }
    }

    /// The accumulators in a vector.
    pub const fn vector_elements(&self) -> u32 {
        VECTOR_BYTES / self.acc_bytes()
    }

    /// The rows, and the columns, from one of a thread's vectors to the next. So warps interleave along M, and each has
    /// consecutive columns, as in the other mainloops.
    pub const fn vector_strides(&self) -> [u32; 2] {
        [self.threads()[0] * self.vector_elements(), self.warp_lanes()[1] * self.vector_elements()]
    }

    /// The bytes from the start of a stage to row `index` of A (`operand` 0), or column `index` of B (1), at some `k`.
    /// Each k is padded with a vector, which spreads the elements of one row or column over the banks.
    pub const fn offset(&self, operand: usize, k: u32, index: u32) -> u32 {
        let pitches = [self.tile[0] * self.acc_bytes() + VECTOR_BYTES, self.tile[1] * self.acc_bytes() + VECTOR_BYTES];
        operand as u32 * self.k_tile * pitches[0] + k * pitches[operand] + index * self.acc_bytes()
    }

    /// The size of all stages, which lie at the start of shared memory.
    pub const fn pipeline_bytes(&self) -> u32 {
        self.offset(1, self.k_tile, 0) * if self.dmma_rows.is_some() { dmma::STAGES } else { 2 }
    }

    /// This thread's first row and first column in the tile.
    pub fn thread_origin(&self) -> [u32; 2] {
        if self.dmma_rows.is_some() {
            return dmma::thread_origin(self);
        }
        // Shared memory serves 16 lanes' vectors at once if each lane wants the same as the next, or the next but one.
        let (thread, warps_n) = (thread::thread_idx_x(), self.threads()[1] / WARP_LANES[1]);
        let (lane_m, lane_n) = (thread / 16 % 2 * 2 + thread / 2 % 2, thread / 4 % 4 * 2 + thread % 2);
        let (warp_m, warp_n) = (thread / LANES / warps_n, thread / LANES % warps_n);
        let row = (warp_m * WARP_LANES[0] + lane_m) * self.vector_elements();
        [row, warp_n * WARP_LANES[1] * self.thread_tile[1] + lane_n * self.vector_elements()]
    }
}

/// The compile-time parameters of the mainloop.
pub trait Config {
    /// The operands' type.
    type Element: Element;
    /// The sizes.
    const SHAPE: Shape;
    /// The hardware that it needs.
    const TIER: Tier;

    /// Multiplies a tile. Afterwards the stages are free.
    ///
    /// # Safety
    ///
    /// Collective over the block, and nothing is accessing the stages.
    unsafe fn mainloop(loader: &impl AsyncLoader<Config = Self>) -> ThreadTile<Self>;
}

/// The [`Config`] for the FMA units: `M` × `N` tiles, k-tiles of `K`, and `THREAD_M` × `THREAD_N` accumulators a thread.
pub struct Fma<T, const M: u32, const N: u32, const K: u32, const THREAD_M: u32, const THREAD_N: u32>(PhantomData<T>);

impl<T: Element, const M: u32, const N: u32, const K: u32, const THREAD_M: u32, const THREAD_N: u32> Config
    for Fma<T, M, N, K, THREAD_M, THREAD_N>
{
    type Element = T;
    const SHAPE: Shape =
        Shape { dtype: T::DTYPE, tile: [M, N], k_tile: K, thread_tile: [THREAD_M, THREAD_N], dmma_rows: None }
            .checked();
    const TIER: Tier = Tier::Sm70;

    unsafe fn mainloop(loader: &impl AsyncLoader<Config = Self>) -> ThreadTile<Self> {
        mainloop(loader)
    }
}

/// Brings the operands of one tile into the stages.
pub trait Loader {
    /// The mainloop that it loads for.
    type Config: Config;
    /// A thread's share of a k-tile, on its way to a stage.
    type Registers;

    /// The number of k-tiles.
    fn k_tiles(&self) -> u32;

    /// Starts loading a k-tile. The mainloop also asks for the one past the last, which it does not multiply.
    ///
    /// # Safety
    ///
    /// Collective over the block, for each k-tile in order, with a barrier between two calls.
    unsafe fn load(&self, k_tile: u32) -> Self::Registers;

    /// Writes what was loaded to its [offsets](Shape::offset) in a stage.
    ///
    /// # Safety
    ///
    /// Nothing is reading the stage.
    unsafe fn store(&self, stage: Shared, loaded: &Self::Registers);
}

/// A [`Loader`] that can also bypass the registers, with `cp.async`.
pub trait AsyncLoader: Loader {
    /// Does all that a k-tile's copies need a branch for, so that they can go between the MMAs of another.
    ///
    /// # Safety
    ///
    /// That of [`Loader::load`].
    unsafe fn prepare(&self, k_tile: u32);

    /// Starts copying one `part` of so many `parts` of a k-tile to its [offsets](Shape::offset) in a stage.
    ///
    /// # Safety
    ///
    /// That k-tile is the last that was prepared. The operands are f64, and nothing is accessing the stage.
    unsafe fn copy(&self, stage: Shared, k_tile: u32, part: u32, parts: u32);
}

/// Multiplies a tile on the FMA units. Afterwards both stages are free.
///
/// # Safety
///
/// Collective over the block, and nothing is accessing the stages.
pub unsafe fn mainloop<L: Loader>(loader: &L) -> ThreadTile<L::Config> {
    let (shape, mut acc) = (L::Config::SHAPE, ThreadTile::<L::Config>::zeroed());
    let stage = |k_tile: u32| Shared::base() + k_tile % 2 * (shape.pipeline_bytes() / 2);
    loader.store(stage(0), &loader.load(0));
    thread::sync_threads();
    for k_tile in 0..loader.k_tiles() {
        let next = loader.load(k_tile + 1);
        for k in 0..shape.k_tile {
            let (a, b) = (read::<L::Config>(stage(k_tile), 0, k), read::<L::Config>(stage(k_tile), 1, k));
            outer_product(&mut acc, a, b, shape.thread_tile);
        }
        loader.store(stage(k_tile + 1), &next);
        thread::sync_threads();
    }
    acc
}

/// This thread's elements of an operand at some `k`.
///
/// # Safety
///
/// The stage is full.
unsafe fn read<C: Config>(stage: Shared, operand: usize, k: u32) -> [Acc<C>; MAX_SIDE] {
    let (shape, mut elements) = (C::SHAPE, [Acc::<C>::ZERO; MAX_SIDE]);
    let first = stage + shape.thread_origin()[operand] * shape.acc_bytes();
    for i in 0..shape.thread_tile[operand] / shape.vector_elements() {
        let vector: [u32; 4] = (first + shape.offset(operand, k, i * shape.vector_strides()[operand])).load();
        bytemuck::cast_slice_mut(&mut elements)[i as usize] = vector;
    }
    elements
}

/// Adds `a[i] × b[j]` to `acc[i][j]`, in the first `rows` and `columns`.
pub fn outer_product<R: Real, const M: usize, const N: usize>(
    acc: &mut [[R; N]; M],
    a: [R; M],
    b: [R; N],
    [rows, columns]: [u32; 2],
) {
    for i in 0..rows as usize {
        for j in 0..columns as usize {
            // In serpentine order, each FMA shares an operand's register with the one before.
            let j = if i % 2 == 0 { j } else { columns as usize - 1 - j };
            acc[i][j] = a[i].fma(b[j], acc[i][j]);
        }
    }
}

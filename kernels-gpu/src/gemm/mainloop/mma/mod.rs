//! The multistage mainloop on `mma.sync`, generic over a [`Loader`].
//!
//! Every warp both copies, with `cp.async`, and multiplies. While it multiplies one k-block, the next one's fragments
//! load, and a later k-tile is copied into the stage of the k-tile before. A k-tile has one barrier, ahead of its last
//! k-block, whose fragments are in registers by then. So the barrier says both that this stage is free and that the
//! next has landed, and the tensor cores have work right behind it.
//!
//! Turing has no `cp.async`, so there a k-tile passes through registers, and there are two stages. It is loaded after one
//! barrier and stored before the next, and the MMAs between hide the latency. Turing's MMA takes half as long a k-block,
//! whose smaller fragments leave the registers for that.

pub mod accumulators;
pub mod layout;
mod registers;

use self::accumulators::Accumulators;
use self::layout::{LDMATRIX_SPAN, Major, TileCopy, TileLayout};
use self::registers::Fetched;
use crate::gemm::epilogue::visitor;
use crate::instr::mma::{Format, Operand};
use crate::prelude::*;

/// The fewest stages.
pub const MIN_STAGES: u32 = 2;
/// The most stages.
const MAX_STAGES: u32 = 4;
/// The most rows, and the most columns, of a warp, in [`LDMATRIX_SPAN`]s.
const MAX_FRAGMENTS: usize = 6;

/// The type that a configuration's operands hold.
pub type Element<C> = <<C as Config>::Math as Math>::Element;

/// A [`Config`], as a value. Pairs are along M and N.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The instructions that it uses.
    pub tier: Tier,
    /// What the tensor cores multiply.
    pub format: Format,
    /// How they multiply it.
    pub arithmetic: Arithmetic,
    /// See [`Math::HAS_FP8_MMA`].
    pub has_fp8_mma: bool,
    /// The rows and columns of a block.
    pub tile: [u32; 2],
    /// The elements along K in a stage.
    pub k_tile: u32,
    /// The warps. They interleave along M, 16 rows at a time, as those of `wgmma` do. Their columns are consecutive.
    pub warps: [u32; 2],
}

impl Shape {
    /// Whether it copies through registers, and multiplies with `m16n8k8`.
    pub const fn is_turing(&self) -> bool {
        is_before_ampere(self.tier)
    }

    /// The most stages that it can use.
    pub const fn max_stages(&self) -> u32 {
        if self.is_turing() { MIN_STAGES } else { MAX_STAGES }
    }

    /// The bytes along K that one MMA takes.
    pub const fn k_block_bytes(&self) -> u32 {
        if self.is_turing() { 16 } else { 32 }
    }

    /// The rows and columns of a warp.
    pub const fn warp_tile(&self) -> [u32; 2] {
        [self.tile[0] / self.warps[0], self.tile[1] / self.warps[1]]
    }

    /// The warps of a block.
    pub const fn warp_count(&self) -> u32 {
        self.warps[0] * self.warps[1]
    }

    /// The size of an operand's element.
    pub const fn element_bytes(&self) -> u32 {
        self.format.bytes()
    }

    /// The elements that one copy moves.
    pub const fn vector_elements(&self) -> u32 {
        layout::VECTOR_BYTES / self.element_bytes()
    }

    /// The vectors in one row's k-tile.
    pub const fn k_tile_vectors(&self) -> u32 {
        self.k_tile / self.vector_elements()
    }

    /// The size of one row's k-tile.
    pub const fn k_tile_bytes(&self) -> u32 {
        self.k_tile * self.element_bytes()
    }

    /// The size of a stage: the A tile and then the B tile.
    pub const fn stage_bytes(&self) -> u32 {
        (self.tile[0] + self.tile[1]) * self.k_tile_bytes()
    }
}

/// The compile-time parameters of the mainloop.
pub trait Config {
    /// The element type, and how it is multiplied.
    type Math: Math;
    /// The sizes.
    const SHAPE: Shape;
}

/// The [`Config`] for `M` × `N` tiles, with k-tiles of `K` elements, on `WARPS_M` × `WARPS_N` warps.
pub struct Mma<T, const M: u32, const N: u32, const K: u32, const WARPS_M: u32, const WARPS_N: u32>(PhantomData<T>);

impl<T: Math, const M: u32, const N: u32, const K: u32, const WARPS_M: u32, const WARPS_N: u32> Config
    for Mma<T, M, N, K, WARPS_M, WARPS_N>
{
    type Math = T;
    const SHAPE: Shape = Shape {
        tier: T::MMA_TIER,
        format: T::Operand::FORMAT,
        arithmetic: T::ARITHMETIC,
        has_fp8_mma: T::HAS_FP8_MMA,
        tile: [M, N],
        k_tile: K,
        warps: [WARPS_M, WARPS_N],
    };
}

/// Says where in global memory the operands of one tile lie.
pub trait Loader {
    /// The mainloop that it loads for.
    type Config: Config;
    /// What all copies of one k-tile share.
    type KTile;
    /// The direction in which the vectors of A, and of B, lie.
    const MAJORS: [Major; 2];
    /// The layouts of the A tile and the B tile.
    const LAYOUTS: [TileLayout; 2] = TileLayout::of_stage(&Self::Config::SHAPE, Self::MAJORS);

    /// The number of k-tiles.
    fn k_tiles(&self) -> u32;

    /// Prepares a k-tile's copies. The mainloop also asks for a few past the last, which must read nothing.
    fn k_tile(&self, index: u32) -> Self::KTile;

    /// Starts this lane's copies into the rows of the A tile that `to` names.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and nothing is accessing those rows.
    unsafe fn copy_a(&self, k_tile: &Self::KTile, to: TileCopy);

    /// Starts this lane's copies into the rows of the B tile that `to` names.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and nothing is accessing those rows.
    unsafe fn copy_b(&self, k_tile: &Self::KTile, to: TileCopy);
}

/// A thread's warp in its block, and its lane.
#[derive(Clone, Copy, Debug)]
pub struct ThreadIndex {
    /// The warp.
    pub warp: u32,
    /// The lane.
    pub lane: u32,
    /// The start of shared memory. Fetched at each use, it would take a uniform register for each.
    pub shared: Shared,
}

impl ThreadIndex {
    /// This thread's. Both pass through shuffles, so that the compiler cannot hoist what is derived from them out of a
    /// loop over tiles, and hold the epilogue's addresses in registers throughout the mainloop.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn current() -> Self {
        let index = warp::shuffle(thread::thread_idx_x(), thread::thread_idx_x());
        Self { warp: warp::shuffle(index / LANES, 0), lane: index % LANES, shared: Shared::base() }
    }

    /// The warp's index along M and along N.
    pub fn warp_index(self, shape: &Shape) -> [u32; 2] {
        [self.warp / shape.warps[1], self.warp % shape.warps[1]]
    }

    /// The first row and the first column that the warp has in a tile.
    pub fn warp_origin(self, shape: &Shape) -> [u32; 2] {
        let [m, n] = self.warp_index(shape);
        [m * LDMATRIX_SPAN, n * shape.warp_tile()[1]]
    }
}

/// A lane's accumulators, by 16 rows and by 8 columns. Those beyond the warp tile are unused, and take no registers.
#[derive(Debug)]
pub struct WarpTile<C>([[[f32; 4]; 2 * MAX_FRAGMENTS]; MAX_FRAGMENTS], PhantomData<C>);

impl<C: Config> WarpTile<C> {
    /// All zeros.
    pub const ZEROS: Self = Self([[[0.0; 4]; _]; _], PhantomData);

    /// The same accumulators, as those of another configuration of the same shape.
    pub fn cast<D>(self) -> WarpTile<D> {
        WarpTile(self.0, PhantomData)
    }

    /// Adds each of another's accumulators.
    pub fn add(&mut self, other: &Self) {
        let [rows, columns] = C::SHAPE.warp_tile();
        for i in 0..(rows / LDMATRIX_SPAN) as usize {
            for j in 0..columns as usize / 2 {
                self.0[i][j / 4][j % 4] += other.0[i][j / 4][j % 4];
            }
        }
    }
}

impl<C: Config> visitor::Accumulators for WarpTile<C> {
    type Function = <C::Math as Math>::Function;
    const TEAM_WARPS: u32 = C::SHAPE.warps[0];
    const ROW_BLOCKS: u32 = C::SHAPE.warp_tile()[0] / LDMATRIX_SPAN;
    const COLUMNS: u32 = C::SHAPE.warp_tile()[1];
    const TIER: Tier = C::SHAPE.tier;

    fn fragment(&self, block: u32, index: u32) -> [f32; 4] {
        self.0[block as usize][index as usize]
    }
}

/// Starts copying a tile's first k-tiles, into all `stages` but the last. They lie at the start of shared memory.
///
/// # Safety
///
/// Collective over the warp. Shared memory holds so many stages, from [`MIN_STAGES`] to [`Shape::max_stages`], and
/// nothing is accessing any but the last.
pub unsafe fn prologue<L: Loader>(loader: &L, stages: u32, thread: ThreadIndex) {
    if const { L::Config::SHAPE.is_turing() } {
        return Fetched::load(loader, &loader.k_tile(0), thread).store(thread.shared, thread);
    }
    for index in 0..if loader.k_tiles() == 0 { 0 } else { stages - 1 } {
        copy(loader, &loader.k_tile(index), thread.shared + index * L::Config::SHAPE.stage_bytes(), thread, [0, 1]);
    }
}

/// Multiplies a tile. Afterwards all stages are free.
///
/// # Safety
///
/// Collective over the block, after the [`prologue`] with the same arguments. This warp has finished with the last stage.
pub unsafe fn mainloop<L: Loader>(loader: &L, stages: u32, thread: ThreadIndex) -> WarpTile<L::Config> {
    let (shape, mut acc) = (L::Config::SHAPE, Accumulators::ZEROS);
    let (k_tiles, k_blocks, stage_bytes) =
        (loader.k_tiles(), shape.k_tile_bytes() / shape.k_block_bytes(), shape.stage_bytes());
    if k_tiles == 0 {
        return WarpTile::ZEROS;
    }
    let is_turing = const { L::Config::SHAPE.is_turing() };
    let stages = if is_turing { MIN_STAGES } else { stages };
    let (first, last) = (thread.shared, thread.shared + (stages - 1) * stage_bytes);
    let (mut read_stage, mut write_stage) = (first, last);
    let mut to_copy = loader.k_tile(stages - 1);
    let mut fetched = if is_turing { Some(Fetched::load(loader, &to_copy, thread)) } else { None };
    wait_for_oldest::<L>(stages);
    let mut k_block = KBlock::<L>::load(read_stage, thread, 0);
    for k_tile in 0..k_tiles {
        for index in 1..k_blocks {
            let next = KBlock::load(read_stage, thread, index);
            if !is_turing {
                copy(loader, &to_copy, write_stage, thread, [index - 1, k_blocks - 1]);
            }
            k_block.multiply(&mut acc);
            k_block = next;
        }
        if is_turing && let Some(fetched) = &fetched {
            fetched.store(write_stage, thread);
        }
        wait_for_oldest::<L>(stages);
        (read_stage, write_stage) = (if read_stage == last { first } else { read_stage + stage_bytes }, read_stage);
        let next = KBlock::load(read_stage, thread, 0);
        to_copy = loader.k_tile(k_tile + stages);
        if is_turing {
            fetched = Some(Fetched::load(loader, &to_copy, thread));
        }
        k_block.multiply(&mut acc);
        k_block = next;
    }
    if !is_turing {
        cp_async::wait::<0>();
    }
    thread::sync_threads();
    WarpTile(acc.totals(), PhantomData)
}

/// Starts one of so many `shares` of a k-tile's copies, which spreads them among the MMAs. The last share commits them.
///
/// # Safety
///
/// Collective over the warp, and nothing is accessing the stage.
unsafe fn copy<L: Loader>(
    loader: &L,
    k_tile: &L::KTile,
    stage: Shared,
    thread: ThreadIndex,
    [share, shares]: [u32; 2],
) {
    let [a, b] = L::LAYOUTS;
    for iteration in 0..a.row_iterations() {
        if iteration * shares / a.row_iterations() == share {
            loader.copy_a(k_tile, TileCopy { layout: a, stage, thread, iteration, registers: None });
        }
    }
    for iteration in 0..b.row_iterations() {
        if iteration * shares / b.row_iterations() == share {
            loader.copy_b(k_tile, TileCopy { layout: b, stage, thread, iteration, registers: None });
        }
    }
    if share == shares - 1 {
        cp_async::commit();
    }
}

/// Waits until the oldest of the `stages − 1` k-tiles that are being copied has landed.
///
/// # Safety
///
/// Collective over the block.
unsafe fn wait_for_oldest<L: Loader>(stages: u32) {
    const { assert!(MIN_STAGES == 2 && MAX_STAGES == 4) };
    if const { L::Config::SHAPE.is_turing() } {
        return thread::sync_threads();
    }
    cp_async::wait::<2>();
    if stages < 4 {
        cp_async::wait::<1>();
    }
    if stages < 3 {
        cp_async::wait::<0>();
    }
    thread::sync_threads();
}

/// A warp's fragments of A and of B for one k-block. On Turing, each four words hold two [`LDMATRIX_SPAN`]s.
struct KBlock<L>([[[u32; 4]; MAX_FRAGMENTS]; 2], PhantomData<L>);

impl<L: Loader> KBlock<L> {
    const COUNTS: [usize; 2] = {
        let [rows, columns] = L::Config::SHAPE.warp_tile();
        [(rows / LDMATRIX_SPAN) as usize, (columns / LDMATRIX_SPAN) as usize]
    };

    /// # Safety
    ///
    /// Collective over the warp, and the stage has landed.
    unsafe fn load(stage: Shared, thread: ThreadIndex, index: u32) -> Self {
        let ([row, column], [mut a, mut b]) = (thread.warp_origin(&L::Config::SHAPE), [[[0; 4]; MAX_FRAGMENTS]; 2]);
        if const { L::Config::SHAPE.is_turing() } {
            let pitch = L::Config::SHAPE.warps[0] * LDMATRIX_SPAN;
            for i in 0..Self::COUNTS[0] / 2 {
                a[i] = L::LAYOUTS[0].fragments_k8(stage, thread.lane, [row, 2 * i as u32 * pitch, pitch], index);
            }
            for i in 0..Self::COUNTS[1] / 2 {
                let skip = 2 * i as u32 * LDMATRIX_SPAN;
                b[i] = L::LAYOUTS[1].fragments_k8(stage, thread.lane, [column, skip, LDMATRIX_SPAN], index);
            }
            return Self([a, b], PhantomData);
        }
        for i in 0..Self::COUNTS[0] {
            let skip = i as u32 * L::Config::SHAPE.warps[0] * LDMATRIX_SPAN;
            a[i] = L::LAYOUTS[0].fragment(stage, thread.lane, [row, skip], index, |word| [word % 2, word / 2]);
        }
        for i in 0..Self::COUNTS[1] {
            let skip = i as u32 * LDMATRIX_SPAN;
            b[i] = L::LAYOUTS[1].fragment(stage, thread.lane, [column, skip], index, |word| [word / 2, word % 2]);
        }
        Self([a, b], PhantomData)
    }

    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn multiply(
        self,
        acc: &mut Accumulators<<L::Config as Config>::Math, MAX_FRAGMENTS, { 2 * MAX_FRAGMENTS }>,
    ) {
        let ([mut a, mut b], [rows, columns]) = (self.0, Self::COUNTS);
        if L::Config::SHAPE.arithmetic == Arithmetic::Tf32 {
            round_to_tf32(&mut a, rows);
            round_to_tf32(&mut b, columns);
        }
        for j in 0..2 * columns {
            for i in 0..rows {
                // In serpentine order, each MMA shares an operand's registers with the one before.
                let i = if j % 2 == 0 { i } else { rows - 1 - i };
                if const { L::Config::SHAPE.is_turing() } {
                    acc.add_k8([i, j], [a[i / 2][i % 2 * 2], a[i / 2][i % 2 * 2 + 1]], b[j / 4][j % 4]);
                } else {
                    acc.add([i, j], a[i], [b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]]);
                }
            }
        }
    }
}

fn round_to_tf32(fragments: &mut [[u32; 4]; MAX_FRAGMENTS], count: usize) {
    for i in 0..4 * count {
        fragments[i / 4][i % 4] = float::round_tf32(f32::from_bits(fragments[i / 4][i % 4]));
    }
}

//! SDDMM on tiles that are staged in shared memory, but not multiplied whole: only their entries are.
//!
//! Each row's entries in the tile form *quads*, which share their loads of A, and each thread takes a few of those. Shared
//! memory bounds it, at a fifth of the FMA units' rate, so it beats their dense product up to about that density.

use super::loader::DenseLoader;
use super::{CHAIN_K_TILES, Params, for_each_chain};
use crate::gemm::epilogue::sample::{
    Corner, K_TILE_BYTES, SUBTILE_COLUMNS, SUBTILE_ROWS, TileSpec, WORD_COLUMNS, Word,
};
use crate::gemm::mainloop::mma::layout::VECTOR_BYTES;
use crate::prelude::*;
use crate::tile::scan::scan_block;

/// The entries of a whole quad.
pub const QUAD: usize = 4;
const WARPS: usize = 8;
const THREADS: u32 = WARPS as u32 * LANES;
const ROW_VECTORS: u32 = K_TILE_BYTES / VECTOR_BYTES;
/// The vectors of each row that a thread loads together.
const BATCH: u32 = 2;
const STAGES: u32 = 2;
/// The most quads that a thread has at a time. A tile with more is staged again for them.
const QUADS: usize = 3;
/// The quads that a block has at a time.
pub const BLOCK_QUADS: u32 = QUADS as u32 * THREADS;
/// Stands for the ordinal of an entry that a row's last quad lacks.
const NO_ENTRY: u32 = u32::MAX;
/// Shared memory holds the scan's words, then the number of each row's first quad, and then the stages.
const FIRST_QUADS: u32 = 4 * WARPS as u32;

/// The offset of a stage, which has the k-tiles of A's rows and then of B's.
const fn stage_offset(spec: &TileSpec, stage: u32) -> u32 {
    (FIRST_QUADS + 4 * spec.rows).next_multiple_of(K_TILE_BYTES) + stage * (spec.rows + spec.columns) * K_TILE_BYTES
}

/// The shared memory of a block.
pub(super) const fn shared_bytes(spec: &TileSpec) -> u32 {
    stage_offset(spec, STAGES)
}

/// Up to four entries of one row.
#[derive(Clone, Copy)]
struct Quad {
    /// Where in a stage this lane starts on the row of A. Each of eight neighbours starts at another vector, so that they
    /// read different banks whatever their rows.
    a: u32,
    /// The same for each row of B.
    b: [u32; QUAD],
    ordinals: [u32; QUAD],
}

/// The kernel, for f32 in tiles of so many `ROWS`, each of so many [`Word`]s.
pub struct StagedTiles<const ROWS: u32, const WORDS: usize>;

impl<const ROWS: u32, const WORDS: usize> Kernel for StagedTiles<ROWS, WORDS> {
    type Params = Params;
    type Spec = TileSpec;
    const SPEC: TileSpec =
        TileSpec { skips_zeros: true, ..TileSpec::new::<f32>(ROWS, WORDS as u32 * WORD_COLUMNS, CHAIN_K_TILES) };
    const TIER: Tier = Tier::Sm80;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 2;
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let ((batch, corner), thread) = (p.tiles.item(thread::block_idx_x()), thread::thread_idx_x());
        let total = Self::number_quads(&p, corner);
        for round in 0..total.div_ceil(BLOCK_QUADS) {
            let mut quads = [Quad::EMPTY; QUADS];
            for i in 0..QUADS {
                let number = round * BLOCK_QUADS + i as u32 * THREADS + thread;
                if number < total {
                    quads[i] = Self::quad(&p, corner, number);
                }
            }
            let mut sums = [[0.0; QUAD]; QUADS];
            for_each_chain::<Self>(&p, batch, corner, ROW_VECTORS, |loader| {
                let chain = Self::multiply(loader, &quads);
                for i in 0..QUADS * QUAD {
                    sums[i / QUAD][i % QUAD] += chain[i / QUAD][i % QUAD];
                }
            });
            for i in 0..QUADS {
                quads[i].finish(&p, batch, sums[i]);
            }
        }
    }
}

impl<const ROWS: u32, const WORDS: usize> StagedTiles<ROWS, WORDS> {
    fn first_quad(row: u32) -> Shared {
        Shared::base() + FIRST_QUADS + 4 * row
    }

    /// # Safety
    ///
    /// `corner` is one of the tiles, and has that row.
    unsafe fn words(p: &Params, corner: Corner, row: u32) -> [Word; WORDS] {
        let first = row / SUBTILE_ROWS * (Self::SPEC.columns / SUBTILE_COLUMNS) * LANES + row % SUBTILE_ROWS * 2;
        let top = p.tiles.words.offset(corner.words + u64::from(first));
        array::from_fn(|i| top.offset(i as u64 / 2 * u64::from(LANES) + i as u64 % 2).load())
    }

    /// Stores the number of each row's first quad, and returns how many the tile has.
    ///
    /// # Safety
    ///
    /// Collective over the block, whose tile has this `corner`.
    unsafe fn number_quads(p: &Params, corner: Corner) -> u32 {
        let (row, mut entries) = (thread::thread_idx_x(), 0);
        if row < ROWS {
            entries = Self::words(p, corner, row).iter().map(|word| word.mask.count_ones()).sum();
        }
        let [before, total] = scan_block::<WARPS>(entries.div_ceil(QUAD as u32));
        if row < ROWS {
            Self::first_quad(row).store(before);
        }
        thread::sync_threads();
        total
    }

    /// The quad with this `number`.
    ///
    /// # Safety
    ///
    /// The quads of the tile with this `corner` have been numbered, and it is one of them.
    unsafe fn quad(p: &Params, corner: Corner, number: u32) -> Quad {
        let (mut row, mut first) = (0, 0);
        for bit in (0..ROWS.ilog2()).rev() {
            let later = Self::first_quad(row + (1 << bit)).load();
            (row, first) = if later <= number { (row + (1 << bit), later) } else { (row, first) };
        }
        let start = |row: u32| row * K_TILE_BYTES + warp::lane_id() % ROW_VECTORS * VECTOR_BYTES;
        let (words, mut quad) = (Self::words(p, corner, row), Quad { a: start(row), ..Quad::EMPTY });
        for i in 0..QUAD {
            let (column, ordinal) = nth_entry(words, (number - first) * QUAD as u32 + i as u32);
            (quad.b[i], quad.ordinals[i]) = (start(ROWS + column), ordinal);
        }
        quad
    }

    /// The quads' products over the loader's range of the depth. Afterwards the stages are free.
    ///
    /// # Safety
    ///
    /// Collective over the block, and nothing is accessing the stages.
    unsafe fn multiply(loader: &DenseLoader<'_, Self>, quads: &[Quad; QUADS]) -> [[f32; QUAD]; QUADS] {
        let stage = |k_tile: u32| Shared::base() + stage_offset(&Self::SPEC, k_tile % STAGES);
        let (k_tiles, mut sums) = (loader.k_tiles_of(ROW_VECTORS), [[0.0; QUAD]; QUADS]);
        Self::copy(loader, 0, stage(0));
        for k_tile in 0..k_tiles {
            cp_async::wait::<0>();
            thread::sync_threads();
            if k_tile + 1 < k_tiles {
                Self::copy(loader, k_tile + 1, stage(k_tile + 1));
            }
            // The shuffle hides the count, so that the loop stays rolled and its loads fit the registers.
            for batch in 0..warp::shuffle(ROW_VECTORS / BATCH, 0) {
                for i in 0..QUADS {
                    quads[i].multiply(stage(k_tile), batch * BATCH, &mut sums[i]);
                }
            }
        }
        thread::sync_threads();
        sums
    }

    /// Starts copying a k-tile, with a thread for each vector of a row.
    ///
    /// # Safety
    ///
    /// Nothing is accessing the stage.
    unsafe fn copy(loader: &DenseLoader<'_, Self>, k_tile: u32, stage: Shared) {
        let (thread, at_once) = (thread::thread_idx_x(), THREADS / ROW_VECTORS);
        let vector = loader.k_range[0] + k_tile * ROW_VECTORS + thread % ROW_VECTORS;
        for operand in 0..2 {
            let (first, count) = if operand == 0 { (0, ROWS) } else { (ROWS, Self::SPEC.columns) };
            let rows = loader.rows::<f32>(operand, thread / ROW_VECTORS, vector);
            for i in 0..count / at_once {
                let ((from, exists), row) = (rows(i * at_once), first + i * at_once);
                let to = stage + row * K_TILE_BYTES + thread * VECTOR_BYTES;
                cp_async::copy(to, from, if exists { VECTOR_BYTES } else { 0 });
            }
        }
        cp_async::commit();
    }
}

impl Quad {
    const EMPTY: Self = Self { a: 0, b: [0; QUAD], ordinals: [NO_ENTRY; QUAD] };

    /// # Safety
    ///
    /// No other thread has its entries in this batch.
    unsafe fn finish(&self, p: &Params, batch: u32, sums: [f32; QUAD]) {
        for i in 0..QUAD {
            if self.ordinals[i] != NO_ENTRY {
                p.results.finish::<f32>(sums[i], batch.into(), p.tiles.position(self.ordinals[i]));
            }
        }
    }

    /// Adds the products of a [`BATCH`] of steps through a k-tile, from the `first` on.
    ///
    /// # Safety
    ///
    /// The stage is full.
    unsafe fn multiply(&self, stage: Shared, first: u32, sums: &mut [f32; QUAD]) {
        if self.ordinals[0] == NO_ENTRY {
            return;
        }
        for step in 0..BATCH {
            let read = |start: u32| (stage + (start ^ ((first + step) * VECTOR_BYTES))).load::<[f32; 4]>();
            let a = read(self.a);
            for i in 0..QUAD {
                let b = read(self.b[i]);
                for k in 0..4 {
                    sums[i] = a[k].fma(b[k], sums[i]);
                }
            }
        }
    }
}

/// The column and the ordinal of a row's entry number `nth`. Without one, they are any of its columns, and [`NO_ENTRY`].
fn nth_entry<const WORDS: usize>(words: [Word; WORDS], mut nth: u32) -> (u32, u32) {
    let (mut word, mut column) = (words[0], 0);
    for i in 1..WORDS {
        let count = word.mask.count_ones();
        if nth >= count {
            (word, column, nth) = (words[i], i as u32 * WORD_COLUMNS, nth - count);
        }
    }
    let ordinal = if nth < word.mask.count_ones() { word.first + nth } else { NO_ENTRY };
    let mut bit = 0;
    for step in (0..WORD_COLUMNS.ilog2()).rev() {
        let later = bit + (1 << step);
        bit = if (word.mask & ((1 << later) - 1)).count_ones() <= nth { later } else { bit };
    }
    (column + bit, ordinal)
}

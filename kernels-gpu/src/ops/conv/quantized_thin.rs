//! Fprop of 8-bit operands with a few input channels, such as a network's first layer, on `mma.sync`.
//!
//! An implicit GEMM would fill each tap up to 16 bytes. Here a *word* of four channels is the unit along K, which is also
//! what a lane holds of an MMA's operand. So a lane loads each word of A from wherever its tap lies, and the kernel has a
//! loop of its own.
//!
//! A block keeps its columns of the filter in shared memory, and takes tiles of consecutive positions in turn. For each it
//! copies a halo tile: the range of the *padded input* that their windows span, with its pixels numbered along the width,
//! height, depth and images. It reads bytes, so any strides and alignment do.

use crate::gemm::epilogue::destination::{Column, Destination};
use crate::gemm::epilogue::quantized::Quantized;
use crate::gemm::epilogue::staging::WARP_BYTES;
use crate::gemm::epilogue::store::Team;
use crate::gemm::epilogue::store::quantized::{COLUMN_TERM_BYTES, QuantizedStore};
use crate::gemm::epilogue::visitor;
use crate::gemm::mainloop::mma::accumulators::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;
use crate::tile::custom::BuiltIn;
use crate::tile::math::with_pair;

/// The warps of a block.
pub const WARPS: u32 = 4;
/// The words in a k-block.
pub const K_BLOCK_WORDS: u32 = 8;
/// The channels in a word.
pub const WORD_CHANNELS: u32 = 4;
const THREADS: u32 = WARPS * LANES;

/// The argument of [`Thin`]. The grid has a multiple of the column tiles, each block with [`Spec::shared_bytes`].
///
/// There is one group, and the padded input has under 2³¹ pixels. Arrays go along the width, height, depth, and then the
/// images and the channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result. Its rows are the positions, in one phase.
    pub destination: Destination,
    /// The input.
    pub input: Global<u8>,
    /// The filter.
    pub filter: Global<u8>,
    /// The input's strides.
    pub input_strides: [u64; 5],
    /// The filter's, with its output channels for images.
    pub filter_strides: [u64; 5],
    /// The padded input's sizes.
    pub padded: [Divisor; 3],
    /// The filter's sizes.
    pub taps: [Divisor; 3],
    /// The padding before the input.
    pub padding: [u32; 3],
    /// The input's sizes.
    pub sizes: [u32; 3],
    /// The padded pixels from one position to the next.
    pub position_steps: [u32; 4],
    /// The padded pixels from one tap to the next.
    pub tap_steps: [u32; 3],
    /// The padded pixels from a window's first tap to its last, inclusive.
    pub window_pixels: u32,
    /// The input's channels.
    pub channels: u32,
    /// The words that hold them.
    pub channel_words: u32,
    /// The k-blocks that hold those of all taps.
    pub k_blocks: u32,
    /// The most pixels in a halo tile.
    pub halo_pixels: u32,
    /// The rows of a tile, a multiple of a warp's.
    pub tile_rows: u32,
    /// The tiles across the columns.
    pub column_tiles: Divisor,
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// How it multiplies.
    pub arithmetic: Arithmetic,
    /// See [`Math::HAS_FP8_MMA`].
    pub has_fp8_mma: bool,
    /// The rows that a warp accumulates at once.
    pub warp_rows: u32,
    /// The columns of a tile.
    pub columns: u32,
}

impl Spec {
    /// The offsets in shared memory of the filter, of each word's place in a window, and of the halo tile. The warps'
    /// staging buffers and the columns' terms come before them.
    const fn layout(&self, k_blocks: u32) -> [u32; 3] {
        let (filter, k_bytes) = (WARPS * WARP_BYTES + self.columns * COLUMN_TERM_BYTES, k_blocks * K_BLOCK_WORDS * 4);
        [filter, filter + self.columns * k_bytes, filter + (self.columns + 1) * k_bytes]
    }

    /// The shared memory of a block, given the words of a halo tile.
    pub const fn shared_bytes(&self, k_blocks: u32, halo_words: u32) -> u32 {
        self.layout(k_blocks)[2] + 4 * halo_words
    }
}

/// The kernel whose warps each accumulate `ROW_BLOCKS` × `FRAGMENTS` fragments.
pub struct Thin<M, const ROW_BLOCKS: usize, const FRAGMENTS: usize>(
    [[[f32; 4]; FRAGMENTS]; ROW_BLOCKS],
    PhantomData<M>,
);

impl<M: Math, const ROW_BLOCKS: usize, const FRAGMENTS: usize> visitor::Accumulators
    for Thin<M, ROW_BLOCKS, FRAGMENTS>
{
    type Function = BuiltIn;
    const TEAM_WARPS: u32 = 1;
    const ROW_BLOCKS: u32 = ROW_BLOCKS as u32;
    const COLUMNS: u32 = Self::SPEC.columns;
    const TIER: Tier = M::MMA_TIER;

    fn fragment(&self, block: u32, index: u32) -> [f32; 4] {
        self.0[block as usize][index as usize]
    }
}

impl<M: Math, const ROW_BLOCKS: usize, const FRAGMENTS: usize> Kernel for Thin<M, ROW_BLOCKS, FRAGMENTS> {
    type Params = Quantized<Params>;
    type Spec = Spec;
    const SPEC: Spec = Spec {
        arithmetic: M::ARITHMETIC,
        has_fp8_mma: M::HAS_FP8_MMA,
        warp_rows: ROW_BLOCKS as u32 * FRAGMENT_ROWS,
        columns: FRAGMENTS as u32 * FRAGMENT_COLUMNS,
    };
    const TIER: Tier = M::MMA_TIER;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 3;
    const PDL: bool = true;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        let ((p, quantization), warp) = (arguments.parts(), warp::warp_id());
        let (first_tile, column_tile) = p.column_tiles.div_rem(thread::block_idx_x());
        let (column, rows) = (Column { group: 0, index: column_tile * Self::SPEC.columns }, p.destination.pixels.rows);
        let team = Team { staging: Shared::base() + warp * WARP_BYTES, barrier: 0, warp: 0 };
        Self::list_words(p);
        thread::launch_dependents_and_wait();
        Self::copy_filter(p, column.index);

        let terms = Shared::base() + WARPS * WARP_BYTES;
        let store_at = |row| {
            QuantizedStore::<M, Self>::new((&p.destination, quantization), team, row, column).with_terms_at(terms)
        };
        if warp == 0 {
            store_at(0).prepare();
        }
        let (mut top, mut amax) = (first_tile * p.tile_rows, 0.0f32);
        while top < rows {
            let end = rows.min(top + p.tile_rows);
            let origin = corner(p, top);
            Self::copy_halo_tile(p, origin, corner(p, end - 1) - origin + p.window_pixels);
            thread::sync_threads();
            let mut row = top + warp * Self::SPEC.warp_rows;
            while row < end {
                let acc = with_pair!(M, quantization.pair(), Self::multiply(p, &Self::windows(p, row, origin)));
                amax = amax.max(store_at(row).run(&acc));
                row += WARPS * Self::SPEC.warp_rows;
            }
            thread::sync_threads();
            top += p.column_tiles.div_rem(thread::grid_dim_x()).0 * p.tile_rows;
        }
        quantization.record_amax(amax);
    }
}

impl<M: Math, const ROW_BLOCKS: usize, const FRAGMENTS: usize> Thin<M, ROW_BLOCKS, FRAGMENTS> {
    /// The filter, the list of words, and the halo tile.
    fn shared(p: &Params) -> [Shared; 3] {
        Self::SPEC.layout(p.k_blocks).map(|offset| Shared::base() + offset)
    }

    /// Lists the bytes from a window's corner to each word along K. Those after the last have the first's place.
    ///
    /// # Safety
    ///
    /// Nothing reads the list before the block's next barrier.
    unsafe fn list_words(p: &Params) {
        let mut index = thread::thread_idx_x();
        while index < p.k_blocks * K_BLOCK_WORDS {
            let [x, y, z, word] = digits(&p.taps, index);
            let pixel = x * p.tap_steps[0] + y * p.tap_steps[1] + z * p.tap_steps[2];
            (Self::shared(p)[1] + 4 * index).store(if word < p.channel_words {
                4 * (word * p.halo_pixels + pixel)
            } else {
                0
            });
            index += THREADS;
        }
    }

    /// Copies the filter from this `first` column on. By k-block, pair of fragments and lane, it has a vector with the
    /// lane's registers of B. An MMA adds a k-block in any order, so a lane has two neighbouring words of it.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and nothing reads the copy before the block's next barrier.
    unsafe fn copy_filter(p: &Params, first: u32) {
        let (pairs, mut index) = (FRAGMENTS as u32 / 2, thread::thread_idx_x());
        while index < p.k_blocks * pairs * LANES {
            let (k_block, pair, lane) = (index / LANES / pairs, index / LANES % pairs, index % LANES);
            let vector: [u32; 4] = array::from_fn(|i| {
                let column = first + (2 * pair + i as u32 / 2) * FRAGMENT_COLUMNS + lane / 4;
                let [x, y, z, word] = digits(&p.taps, k_block * K_BLOCK_WORDS + lane % 4 * 2 + i as u32 % 2);
                load_word(
                    p,
                    (p.filter, &p.filter_strides),
                    [x, y, z, column, word],
                    column < p.destination.group_outputs,
                )
            });
            (Self::shared(p)[0] + 16 * index).store(vector);
            index += THREADS;
        }
    }

    /// Copies so many `pixels` of the padded input from `origin` on, with a plane for each word of channels.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and nothing reads the halo tile before the block's next barrier.
    unsafe fn copy_halo_tile(p: &Params, origin: u32, pixels: u32) {
        /// The words whose loads a thread has in flight.
        const BATCH: usize = 8;
        for word in 0..p.channel_words {
            let (plane, mut first) = (Self::shared(p)[2] + 4 * word * p.halo_pixels, thread::thread_idx_x());
            while first < pixels {
                let words: [u32; BATCH] = array::from_fn(|i| {
                    let index = first + i as u32 * THREADS;
                    let ([x, y, z, image], mut exists) = (digits(&p.padded, origin + index), index < pixels);
                    let mut place = [x, y, z, image, word];
                    for axis in 0..3 {
                        // A pixel before the input wraps, so one comparison finds both sides.
                        place[axis] = place[axis].wrapping_sub(p.padding[axis]);
                        exists &= place[axis] < p.sizes[axis];
                    }
                    load_word(p, (p.input, &p.input_strides), place, exists)
                });
                for i in 0..BATCH as u32 {
                    if first + i * THREADS < pixels {
                        (plane + 4 * (first + i * THREADS)).store(words[i as usize]);
                    }
                }
                first += BATCH as u32 * THREADS;
            }
        }
    }

    /// Where the windows of the lane's two rows in each row block start in the halo tile from `origin` on, for the warp
    /// whose first row is `top`. Rows after the last have its window.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn windows(p: &Params, top: u32, origin: u32) -> [[Shared; 2]; ROW_BLOCKS] {
        let (lane, mut windows) = (warp::lane_id(), [[Shared::base(); 2]; ROW_BLOCKS]);
        for pair in 0..ROW_BLOCKS / 2 {
            let own = corner(p, (top + pair as u32 * LANES + lane).min(p.destination.pixels.rows - 1)) - origin;
            for i in 0..4 {
                windows[2 * pair + i / 2][i % 2] = Self::shared(p)[2] + 4 * warp::shuffle(own, 8 * i as u32 + lane / 4);
            }
        }
        windows
    }

    /// Multiplies these `windows` by the filter, in the formats of the pair `P`.
    ///
    /// # Safety
    ///
    /// Collective over the warp, after the barrier that follows all copies.
    unsafe fn multiply<P: Math>(p: &Params, windows: &[[Shared; 2]; ROW_BLOCKS]) -> Self {
        let ([filter, list, _], lane) = (Self::shared(p), warp::lane_id());
        let mut acc = Accumulators::<P, ROW_BLOCKS, FRAGMENTS>::ZEROS;
        for k_block in 0..p.k_blocks {
            let words: [u32; 2] = (list + 4 * (k_block * K_BLOCK_WORDS + lane % 4 * 2)).load();
            let mut b = [[0; 2]; FRAGMENTS];
            for pair in 0..FRAGMENTS / 2 {
                let vector = (k_block * FRAGMENTS as u32 / 2 + pair as u32) * LANES + lane;
                [b[2 * pair], b[2 * pair + 1]] = (filter + 16 * vector).load::<[[u32; 2]; 2]>();
            }
            for block in 0..ROW_BLOCKS {
                acc.add_row(block, array::from_fn(|i| (windows[block][i % 2] + words[i / 2]).load()), &b);
            }
        }
        Self(acc.totals(), PhantomData)
    }
}

/// The padded pixel at which a row's window starts.
fn corner(p: &Params, row: u32) -> u32 {
    let [x, y, z, image] = p.destination.pixels.position(row);
    x * p.position_steps[0] + y * p.position_steps[1] + z * p.position_steps[2] + image * p.position_steps[3]
}

/// A word of channels of the input or the filter, with zeros for those that it lacks. `place` ends with the word's index.
///
/// # Safety
///
/// If it `exists`, the tensor has that place along its first four axes.
unsafe fn load_word(
    p: &Params,
    (mut from, strides): (Global<u8>, &[u64; 5]),
    mut place: [u32; 5],
    exists: bool,
) -> u32 {
    place[4] *= WORD_CHANNELS;
    for axis in 0..5 {
        from = from.offset(u64::from(place[axis]).wrapping_mul(strides[axis]));
    }
    let mut word = 0;
    for i in 0..WORD_CHANNELS {
        let mut byte = [0; 4];
        from.load_words_if((exists & (place[4] + i < p.channels)).into(), 1, &mut byte);
        (word, from) = (word | byte[0] << (8 * i), from.offset(strides[4]));
    }
    word
}

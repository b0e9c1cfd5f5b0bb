//! wgrad, as split-K: it writes partials, which the next launch reduces. A single split is stored as the result.
//!
//! A block has a range of channels, a few filter tiles, and one split of the thread tiles, which its threads share out.
//! In the end they reduce their accumulators, first within each warp and then in shared memory, in a fixed order.

use super::thread_map::ThreadMap;
use super::vectors::VectorArray;
use super::{Spec, THREADS};
use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::prelude::*;

/// The argument of [`Wgrad`]. The grid has [`Spec::shared_bytes`].
///
/// A *row* of the filter is the taps that leave one remainder modulo [`ThreadMap::tap_spacing`] along the first axis,
/// at one tap of the other two. A block has one filter tile of each of a few rows. Blocks go by splits, a group's input
/// channels, taps along the third axis, sets of rows, the filter tiles of a row and, innermost, ranges of channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The input.
    pub a: Global<u8>,
    /// The output's gradient.
    pub gradient: Global<u8>,
    /// Split × input channel of a group × taps along the third, second and first axis × output channel. It is null if
    /// there is one split, which goes through the epilogue.
    pub partials: Global<f32>,
    /// The result, which has the operands' type.
    pub epilogue: Epilogue,
    /// Its strides in elements: along output channels, the taps of each axis, and a group's input channels.
    pub result_strides: [u64; 5],
    /// The input's strides in elements: along images, groups, and a group's channels.
    pub a_strides: [u64; 3],
    /// The gradient's strides in elements: along images and channels.
    pub gradient_strides: [u64; 2],
    /// The thread tiles.
    pub map: ThreadMap,
    /// The radices of a block's index, innermost first.
    pub radices: [Divisor; 5],
    /// The remainders that have taps.
    pub tap_remainders: Divisor,
    /// The output channels in a group.
    pub group_outputs: Divisor,
    /// The logarithm of the vectors in a range of channels, which are at most a warp's lanes.
    pub lane_bits: u32,
    /// The output channels in all.
    pub channels: u32,
    /// The thread tiles of one channel, over all images. There are fewer than 2³⁰.
    pub tiles: u32,
    /// The thread tiles in a split.
    pub split_tiles: u32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

impl Spec {
    /// The shared memory of a block of wgrad.
    pub const fn shared_bytes(&self) -> u32 {
        self.taps * self.channels * THREADS * size_of::<f32>() as u32
    }
}

/// The kernel for thread tiles of `V` channels and `POSITIONS`, and a filter tile of `TAPS` in each of `ROWS`.
pub struct Wgrad<T, const V: usize, const POSITIONS: usize, const TAPS: usize, const ROWS: usize>(PhantomData<T>);

/// What a block accumulates.
struct Block {
    split: u32,
    /// The input channel, within a group.
    input: u32,
    /// The tap along the third axis.
    plane: u32,
    first_row: u32,
    /// The first tap of the filter tile with remainder 0.
    first_tap: u32,
    first_channel: u32,
}

impl Block {
    /// The first tap of a row's filter tile, along the first and the second axis. Either may be past the last.
    fn taps(&self, p: &Params, row: usize) -> [u32; 2] {
        let (second, remainder) = p.tap_remainders.div_rem(self.first_row + row as u32);
        [self.first_tap + remainder, second]
    }
}

impl<T: Packed, const V: usize, const POSITIONS: usize, const TAPS: usize, const ROWS: usize> Kernel
    for Wgrad<T, V, POSITIONS, TAPS, ROWS>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec {
        dtype: T::DTYPE,
        channels: V as u32,
        positions: POSITIONS as u32,
        taps: TAPS as u32,
        filter_tiles: ROWS as u32,
        is_two_level: false,
        is_stand_in: false,
    };
    const TIER: Tier = Self::SPEC.tier();
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = Self::SPEC.resident_blocks();

    unsafe fn run(p: Arguments<'_, Params>) {
        let (mut split, mut digits) = (thread::block_idx_x(), [0; 5]);
        for i in 0..5 {
            (split, digits[i]) = p.radices[i].div_rem(split);
        }
        let [range, filter_tile, rows, plane, input] = digits;
        let (first_row, first_tap) = (rows * ROWS as u32, filter_tile * TAPS as u32 * p.map.tap_spacing);
        let first_channel = (range << p.lane_bits) * V as u32;
        let block = Block { split, input, plane, first_row, first_tap, first_channel };

        let mut acc = [[[0.0; V]; TAPS]; ROWS];
        let channel = first_channel + (thread::thread_idx_x() & ((1 << p.lane_bits) - 1)) * V as u32;
        let group = if V == 1 { p.group_outputs.div_rem(channel).0 } else { channel };
        let a = u64::from(group) * p.a_strides[1] + u64::from(input) * p.a_strides[2];
        let gradient = u64::from(channel) * p.gradient_strides[1];
        let operands = [p.a.cast::<T>().offset(a), p.gradient.cast::<T>().offset(gradient)];
        let mut tile = split * p.split_tiles + (thread::thread_idx_x() >> p.lane_bits);
        let end = if channel < p.channels { p.tiles.min((split + 1) * p.split_tiles) } else { 0 };
        thread::launch_dependents_and_wait();
        while tile < end {
            Self::accumulate(&p, &block, operands, tile, &mut acc);
            tile += THREADS >> p.lane_bits;
        }
        Self::reduce_and_store(&p, &block, acc);
    }
}

impl<T: Packed, const V: usize, const POSITIONS: usize, const TAPS: usize, const ROWS: usize>
    Wgrad<T, V, POSITIONS, TAPS, ROWS>
{
    /// Adds the products of one thread tile.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, the tile exists, and the addresses are this thread's channels in image 0.
    unsafe fn accumulate(
        p: &Params,
        block: &Block,
        [a, gradient]: [Global<T>; 2],
        tile: u32,
        acc: &mut [[[f32; V]; TAPS]; ROWS],
    ) {
        let (map, axes, mut gradients) = (&p.map, &p.map.axes, VectorArray::<T, V>::ZEROS);
        let (start, image) = map.locate(tile, POSITIONS);
        let pixel = |i: usize, tap: u32| axes[i].window.corner(start[i]) + (tap * axes[i].dilation.get()) as i32;
        let is_inside = |i: usize, tap: u32| tap < axes[i].window.taps && (pixel(i, tap) as u32) < axes[i].pixels;
        if !is_inside(2, block.plane) {
            return;
        }
        let gradient = gradient.offset(u64::from(image) * p.gradient_strides[0] + map.offset(start));
        let positions = map.positions_from(start[0]);
        gradients.load(POSITIONS, gradient, map.position_stride, |i| (i < positions).into());

        let plane = a.offset(u64::from(image) * p.a_strides[0]).strided(pixel(2, block.plane), axes[2].pixel_stride);
        for row in 0..ROWS {
            let [first, second] = block.taps(p, row);
            if !is_inside(1, second) {
                continue;
            }
            let a =
                plane.strided(pixel(0, first), axes[0].pixel_stride).strided(pixel(1, second), axes[1].pixel_stride);
            let (mask, mut pixels) = (map.pixel_mask(pixel(0, first)), VectorArray::<T, V>::ZEROS);
            pixels.load(POSITIONS + TAPS - 1, a, map.pixel_stride, |pixel| mask & 1 << pixel);
            for i in 0..POSITIONS {
                for tap in 0..TAPS {
                    for c in 0..V {
                        acc[row][tap][c] = pixels.get(i + tap, c).fma(gradients.get(i, c), acc[row][tap][c]);
                    }
                }
            }
        }
    }

    /// Reduces the accumulators of the threads that share each channel, and stores those of the taps that exist.
    ///
    /// # Safety
    ///
    /// Collective over the block, and the contract of [`Params`] holds.
    unsafe fn reduce_and_store(p: &Params, block: &Block, mut acc: [[[f32; V]; TAPS]; ROWS]) {
        let staged = |index: u32, thread: u32| Shared::base() + (index * THREADS + thread) * size_of::<f32>() as u32;
        let taps = |i: usize| p.map.axes[i].window.taps;
        // Shifting the rows down keeps them in registers, with one copy of this code.
        for row in 0..ROWS.min((p.tap_remainders.get() * taps(1) - block.first_row) as usize) {
            let (own, mut bit) = (acc[0].as_flattened_mut(), 1 << p.lane_bits);
            while bit < LANES {
                for i in 0..TAPS * V {
                    own[i] += own[i].shuffle_xor(bit);
                }
                bit *= 2;
            }
            for i in 0..TAPS * V {
                staged(i as u32, thread::thread_idx_x()).store(own[i]);
            }
            thread::sync_threads();

            let ([first, second], mut index) = (block.taps(p, row), thread::thread_idx_x());
            while index < ((TAPS * V) as u32) << p.lane_bits {
                let (c, rest) = (index % V as u32, index / V as u32);
                let (tap, lane, mut total) = (rest >> p.lane_bits, rest & ((1 << p.lane_bits) - 1), 0.0);
                for warp in 0..THREADS / LANES {
                    total += staged(tap * V as u32 + c, warp * LANES + lane).load::<f32>();
                }
                let (tap, channel) = (first + tap * p.map.tap_spacing, block.first_channel + lane * V as u32 + c);
                if tap < taps(0) && channel < p.channels {
                    Self::store(p, block.split, [channel, tap, second, block.plane, block.input], total);
                }
                index += THREADS;
            }
            thread::sync_threads();
            for later in 1..ROWS {
                acc[later - 1] = acc[later];
            }
        }
    }

    /// Stores a `split`'s `total` for the weight that is `at` this index along each of [`Params::result_strides`].
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, the weight exists, and no other thread stores it for this split.
    unsafe fn store(p: &Params, split: u32, at: [u32; 5], total: f32) {
        let (mut offset, mut index) = (0, split * p.radices[4].get() + at[4]);
        if p.partials.is_null() {
            for i in 0..5 {
                offset += u64::from(at[i]) * p.result_strides[i];
            }
            return p.epilogue.of_filter_gradient().finish::<T>(total, Place { offset, channel: at[0].into() });
        }
        for i in (0..3).rev() {
            index = index * p.map.axes[i].window.taps + at[1 + i];
        }
        p.partials.offset((index * p.channels + at[0]).into()).store(total);
    }
}

//! fprop and dgrad. A thread computes the same tile of a few images, one after another.

use super::thread_map::ThreadMap;
use super::vectors::VectorArray;
use super::{Spec, THREADS};
use crate::gemm::epilogue::fusion::{Epilogue, Place, load_unaligned, store_vector_on};
use crate::instr::hint::opaque_copy;
use crate::ops::conv::tap_range::{Axis, TapRange};
use crate::prelude::*;

/// The argument of [`Fprop`]. The grid has [`Self::threads`], in whole blocks.
///
/// Threads go by sets of images, by ranges of channels, by the thread map and, innermost, by a range's vectors.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// The operand that the window slides over.
    pub a: Global<u8>,
    /// The window's first tap in the filter.
    pub filter: Global<u8>,
    /// A's strides in elements: along images, groups, and a group's channels.
    pub a_strides: [u64; 3],
    /// The filter's strides in bytes: along groups, a group's result channels, and its channels of A.
    pub filter_strides: [u32; 3],
    /// Nonzero if the epilogue only rounds to the operands' type and stores.
    pub plain: u32,
    /// The result's strides in elements: along images and channels.
    pub result_strides: [u64; 2],
    /// The thread tiles.
    pub map: ThreadMap,
    /// The vectors in a range of channels, which neighbouring lanes take.
    pub lanes: Divisor,
    /// The ranges that cover the result's channels.
    pub channel_ranges: Divisor,
    /// The result's channels in a group.
    pub group_outputs: Divisor,
    /// A's channels in a group.
    pub group_inputs: u32,
    /// The result's channels in all.
    pub channels: u32,
    /// The images in all.
    pub images: u32,
    /// The images that one thread computes.
    pub thread_images: u32,
    /// The threads, fewer than 2³¹.
    pub threads: u32,
}

/// The kernel for thread tiles of `SIZE` results, in vectors of `V` channels, and filter tiles of `TAPS`.
pub struct Fprop<
    T,
    const V: usize,
    const SIZE: usize,
    const TAPS: usize,
    const TWO_LEVEL: bool = false,
    const STAND_IN: bool = false,
>(PhantomData<T>);

/// The bf16 kernel for GPUs before Ampere.
pub type StandIn<const V: usize, const SIZE: usize, const TAPS: usize> = Fprop<half::bf16, V, SIZE, TAPS, false, true>;

impl<T: Packed, const V: usize, const SIZE: usize, const TAPS: usize, const TWO_LEVEL: bool, const STAND_IN: bool>
    Kernel for Fprop<T, V, SIZE, TAPS, TWO_LEVEL, STAND_IN>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec {
        dtype: T::DTYPE,
        channels: V as u32,
        positions: Self::POSITIONS as u32,
        taps: TAPS as u32,
        filter_tiles: 0,
        is_two_level: TWO_LEVEL,
        is_stand_in: STAND_IN,
    };
    const TIER: Tier = Self::SPEC.tier();
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = Self::SPEC.resident_blocks();

    unsafe fn run(p: Arguments<'_, Params>) {
        const { assert!(SIZE.is_multiple_of(V), "a thread tile is whole vectors") };
        const { assert!(V == 1 || !TWO_LEVEL, "two levels of accumulators have registers for one channel") };
        let (index, map) = (thread::block_idx_x() * THREADS + thread::thread_idx_x(), &p.map);
        let (rest, lane) = p.lanes.div_rem(index);
        let (start, rest) = map.locate(rest, Self::POSITIONS);
        let (image_set, range) = p.channel_ranges.div_rem(rest);
        let (channel, positions) = ((range * p.lanes.get() + lane) * V as u32, map.positions_from(start[0]));
        if index >= p.threads || channel >= p.channels || positions == 0 {
            return;
        }

        let ([first, second, third], has_phases) = (&map.axes, map.has_phases != 0);
        let mut taps = [
            first.taps_at(start[0], has_phases),
            second.clip(second.taps_at(start[1], has_phases)),
            third.clip(third.taps_at(start[2], has_phases)),
        ];
        let (group, column) = if V == 1 { p.group_outputs.div_rem(channel) } else { (channel, 0) };
        let filter = ((group * p.filter_strides[0] + column * p.filter_strides[1]) as i32)
            .wrapping_add(taps[0].filter_offset)
            .wrapping_add(taps[1].filter_offset)
            .wrapping_add(taps[2].filter_offset);
        // LLVM would keep each term of these in a register of its own, and add them up again in the loops.
        let filter = opaque(filter as u32) as i32;
        taps[0].pixel = opaque(taps[0].pixel as u32) as i32;
        (taps[1].count, taps[2].count) = (opaque(taps[1].count), opaque(taps[2].count));

        let image = u64::from(image_set * p.thread_images);
        let a = p.a.cast::<T>().offset(image * p.a_strides[0] + u64::from(group) * p.a_strides[1]);
        let mut a = a.strided(taps[1].pixel, second.pixel_stride).strided(taps[2].pixel, third.pixel_stride);
        let mut offset = image * p.result_strides[0] + u64::from(channel) * p.result_strides[1] + map.offset(start);
        let mut images = p.thread_images.min(p.images - image as u32);
        thread::launch_dependents_and_wait();
        while images > 0 {
            images -= 1;
            let acc = Self::mainloop(&p, &taps, a, filter);
            Self::epilogue(&p, acc, Place { offset, channel: channel.into() }, positions);
            (a, offset) = (a.offset(p.a_strides[0]), offset + p.result_strides[0]);
        }
    }
}

impl<T: Packed, const V: usize, const SIZE: usize, const TAPS: usize, const TWO_LEVEL: bool, const STAND_IN: bool>
    Fprop<T, V, SIZE, TAPS, TWO_LEVEL, STAND_IN>
{
    const POSITIONS: usize = SIZE / V;

    /// Accumulates a thread tile. `filter` is the byte offset of the first of its `taps`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the taps along the second and third axis are clipped. `a` lies under the
    /// first of those, at pixel 0 along the tile.
    unsafe fn mainloop(p: &Params, taps: &[TapRange; 3], a: Global<T>, filter: i32) -> [f32; SIZE] {
        let (map, axis, mut acc, mut two_level) = (&p.map, &p.map.axes[0], [0.0; SIZE], TwoLevelAcc::ZERO);
        let (mut remainder, mut tap) = (0, 0);
        while tap < taps[0].count {
            let pixel = taps[0].pixel + (tap * axis.dilation.get()) as i32;
            let tile = FilterTile {
                pixel_mask: map.pixel_mask(pixel),
                taps_left: taps[0].count - tap,
                a: a.strided(pixel, axis.pixel_stride),
                filter: filter.wrapping_add(axis.filter_stride().wrapping_mul(tap as i32)),
            };
            if (tile.pixel_mask != 0) & (taps[1].count != 0) & (taps[2].count != 0) {
                Self::accumulate(p, [taps[1].count, taps[2].count], tile, &mut acc, &mut two_level);
            }
            tap += TAPS as u32 * map.tap_spacing;
            if tap >= taps[0].count && remainder + 1 < map.tap_spacing {
                (remainder, tap) = (remainder + 1, remainder + 1);
            }
        }
        if TWO_LEVEL { two_level.total() } else { acc }
    }

    /// Adds a filter tile's products at so many taps of each other axis, and for every channel of the group. They all
    /// have the same padding, so it is zeroed only once. If `TWO_LEVEL`, they pass through `acc` to `two_level`.
    ///
    /// # Safety
    ///
    /// Neither count is 0. At each of those taps and channels, the tile's taps and masked pixels lie in the operands.
    unsafe fn accumulate(
        p: &Params,
        counts: [u32; 2],
        mut tile: FilterTile<T>,
        acc: &mut [f32; SIZE],
        two_level: &mut TwoLevelAcc<f32, SIZE>,
    ) {
        let (map, mut pixels, mut weights) = (&p.map, VectorArray::<T, V>::ZEROS, VectorArray::<T, V>::ZEROS);
        let FilterTile { pixel_mask, taps_left, .. } = tile;
        let tap_stride = map.axes[0].filter_stride().wrapping_mul(map.tap_spacing as i32);
        let has_tap = |tap: u32| tap == 0 || tap * map.tap_spacing < taps_left;
        let (mut left, mut channels) = (counts, if V == 1 { p.group_inputs } else { 1 });
        loop {
            pixels.load(Self::POSITIONS + TAPS - 1, tile.a, map.pixel_stride, |pixel| pixel_mask & 1 << pixel);
            weights.load(TAPS, p.filter.cast().strided(1, tile.filter), tap_stride, |tap| has_tap(tap).into());
            for tap in 0..TAPS {
                // A tap that is not there is skipped, as zero times an infinity is NaN.
                if !has_tap(tap as u32) {
                    break;
                }
                *acc = Self::each(|i, c| pixels.get(i + tap, c).fma(weights.get(tap, c), acc[i * V + c]));
            }
            if TWO_LEVEL {
                two_level.add(1.0, core::mem::replace(acc, [0.0; SIZE]));
            }

            // An odometer takes fewer registers than nested loops.
            tile.advance(&map.axes[1], 1);
            left[0] -= 1;
            if left[0] > 0 {
                continue;
            }
            tile.advance(&map.axes[1], -(counts[0] as i32));
            tile.advance(&map.axes[2], 1);
            left = [counts[0], left[1] - 1];
            if left[1] > 0 {
                continue;
            }
            (left, channels) = (counts, channels - 1);
            if channels == 0 {
                return;
            }
            tile.advance(&map.axes[2], -(counts[1] as i32));
            tile.a = tile.a.offset(p.a_strides[2]);
            tile.filter = tile.filter.wrapping_add_unsigned(p.filter_strides[2]);
        }
    }

    /// Finishes and stores a thread tile, as far as it has `positions`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds. The tile starts at `first`, and no other thread has it.
    unsafe fn epilogue(p: &Params, mut acc: [f32; SIZE], first: Place, positions: u32) {
        let epilogue = &p.epilogue;
        if p.plain == 0 {
            // Hidden, or LLVM would count through the images for each type, in plain runs too.
            let first = Place { offset: opaque_copy(first.offset), channel: opaque_copy(first.channel) };
            // Given the same comparisons as the last store, ptxas would save their results, in plain runs too.
            let mask = (1 << positions.min(Self::POSITIONS as u32)) - 1;
            let (is_wide, tile) = (epilogue.is_wider_than::<T>(), (first.offset, |i: u32| mask & 1 << i));
            // The input tile's registers are free now, so all of the residual's loads can be in flight together.
            let load = |from| if is_wide { Self::load::<f32>(p, from, tile) } else { Self::load::<T>(p, from, tile) };
            let store = |to, values| match is_wide {
                true => Self::store::<f32>(p, to, tile, values),
                false => Self::store::<T>(p, to, tile, values),
            };
            let bias = || {
                let vector = load_unaligned::<T, V>(epilogue.bias.cast::<T>().offset(first.channel));
                Self::each(|_, c| vector[c])
            };
            acc = Self::affine(p, acc, first, positions);
            for round in 0..opaque(1 + epilogue.is_residual_last) {
                acc = epilogue.round(opaque(round) != 0).apply(acc, load, bias, store);
            }
            if is_wide {
                return store(epilogue.output, acc);
            }
        }
        Self::store::<T>(p, epilogue.output, (first.offset, |i| (i < positions).into()), acc);
    }

    /// The affine stage of the thread tile that starts at `first`, as far as it has `positions`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds.
    unsafe fn affine(p: &Params, acc: [f32; SIZE], first: Place, positions: u32) -> [f32; SIZE] {
        let (affine, dtype) = (&p.epilogue.affine, T::DTYPE as u32);
        let place =
            |position: u64, c: usize| Place { offset: first.offset + position, channel: first.channel + c as u64 };
        let size = if p.epilogue.is_wider_than::<T>() { size_of::<f32>() } else { size_of::<T>() };
        let stride = u64::from(p.map.position_stride as u32 / size as u32);
        // Where images count as the depth, or their pixels as one line, a tile may run through several.
        let last = || place(u64::from(positions.min(Self::POSITIONS as u32) - 1) * stride, 0);
        if affine.has_images == 0 || affine.images.of(first.offset) == affine.images.of(last().offset) {
            return affine.apply::<f32, SIZE, V>(dtype, acc, |c| place(0, c));
        }
        affine.apply_in_batches::<f32, SIZE, V>(dtype, acc, |first, c| place(u64::from(first / V as u32) * stride, c))
    }

    /// Reads the thread tile of a `tensor` with the result's strides, given its offset and, nonzero, which positions it `has`.
    ///
    /// # Safety
    ///
    /// The tensor holds `E`, and no other thread is writing the tile.
    unsafe fn load<E: Packed>(
        p: &Params,
        tensor: Global<u8>,
        (offset, has): (u64, impl Fn(u32) -> u32),
    ) -> [f32; SIZE] {
        let mut vectors = VectorArray::<E, V>::ZEROS;
        vectors.load(Self::POSITIONS, tensor.cast().offset(offset), p.map.position_stride, has);
        Self::each(|i, c| vectors.get(i, c))
    }

    /// Rounds and stores such a tile.
    ///
    /// # Safety
    ///
    /// The tensor holds `E`, and no other thread has the tile.
    unsafe fn store<E: Packed>(
        p: &Params,
        tensor: Global<u8>,
        (offset, has): (u64, impl Fn(u32) -> u32),
        values: [f32; SIZE],
    ) {
        for i in 0..Self::POSITIONS {
            let to = tensor.cast::<E>().offset(offset).strided(i as i32, p.map.position_stride);
            store_vector_on::<E, V>(Self::TIER, to, has(i as u32) != 0, &values[i * V..]);
        }
    }

    /// The `value` at each position and channel of a thread tile, channels innermost.
    fn each(value: impl Fn(usize, usize) -> f32) -> [f32; SIZE] {
        array::from_fn(|i| value(i / V, i % V))
    }
}

/// Where a filter tile lies, and the input tile under it.
#[derive(Clone, Copy)]
struct FilterTile<T> {
    /// The pixels that are no padding.
    pixel_mask: u32,
    /// The taps from its first to the filter's end, those of other tiles included.
    taps_left: u32,
    /// The first pixel.
    a: Global<T>,
    /// The bytes from the window's first tap to its own first.
    filter: i32,
}

impl<T: Pod> FilterTile<T> {
    /// Moves it by so many taps along an axis.
    fn advance(&mut self, axis: &Axis, taps: i32) {
        self.a = self.a.strided(taps * axis.dilation.get() as i32, axis.pixel_stride);
        self.filter = self.filter.wrapping_add(taps.wrapping_mul(axis.filter_stride()));
    }
}

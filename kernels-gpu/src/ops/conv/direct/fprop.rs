//! fprop and dgrad. An item is `CHANNELS` output channels of one pixel, which one thread accumulates.
//!
//! In dgrad a tap meets a pixel only where the stride divides the distance between them. With borders, a pixel
//! adds up the gradients of all the positions that hold it.

use super::{Axis, Params, Spec};
use crate::gemm::epilogue::batches::rotated;
use crate::gemm::epilogue::fusion::Place;
use crate::ops::border::{Border, for_each_copy};
use crate::prelude::*;

/// The kernel.
pub struct Fprop<T, const CHANNELS: usize, const BORDERS: bool>(PhantomData<T>);

impl<T: Element, const CHANNELS: usize, const BORDERS: bool> Kernel for Fprop<T, CHANNELS, BORDERS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec =
        Spec { is_wgrad: false, dtype: T::DTYPE, result: T::DTYPE, channels: CHANNELS as u32, has_borders: BORDERS };
    const THREADS: u32 = 128;

    unsafe fn run(p: Arguments<'_, Params>) {
        let threads = u64::from(Self::THREADS);
        let mut item = u64::from(thread::block_idx_x()) * threads + u64::from(thread::thread_idx_x());
        while item < p.items {
            Self::compute(&p, item);
            item += u64::from(thread::grid_dim_x()) * threads;
        }
    }
}

impl<T: Element, const CHANNELS: usize, const BORDERS: bool> Fprop<T, CHANNELS, BORDERS> {
    /// Computes and stores one item.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and no other thread has this `item`.
    unsafe fn compute(p: &Params, item: u64) {
        let Item { channel, count, corner, image, offset, first_input, filters } = Item::<T, CHANNELS>::new(p, item);
        let offset = |channel| offset + image * p.output_strides[0] + channel * p.output_strides[1];
        let is_wide = p.epilogue.is_wider_than::<T>();
        if !p.epilogue.residual.is_null() {
            for i in 0..CHANNELS {
                let offset = offset(channel + i.min(count - 1) as u64);
                p.epilogue.residual.cast::<T>().offset(offset << u32::from(is_wide)).prefetch();
            }
        }
        let input = p.a.cast::<T>().offset(first_input);
        let mut acc = if BORDERS && p.is_dgrad != 0 {
            Self::accumulate_copies(p, input, filters, corner)
        } else {
            Self::accumulate(p, input, filters, corner)
        };

        if p.plain != 0 {
            let results = T::narrow_each(acc);
            for i in 0..CHANNELS {
                p.epilogue.output.cast::<T>().offset(offset(channel + i as u64)).store_if(i < count, results[i]);
            }
            return;
        }
        // Rotating the accumulators keeps them in registers, with one copy of the epilogue's code.
        let dtype = if is_wide { DType::F32 } else { T::DTYPE };
        for channel in channel..channel + if CHANNELS == 1 { 1 } else { opaque(count as u32).into() } {
            p.epilogue.finish_as(dtype as u32, acc[0], Place { offset: offset(channel), channel });
            acc = rotated(acc, 1);
        }
    }

    /// In dgrad, accumulates the windows of each position that holds the pixel whose own window is at `corner`.
    ///
    /// # Safety
    ///
    /// As [`Self::accumulate`].
    unsafe fn accumulate_copies(
        p: &Params,
        input: Global<T>,
        filters: [Global<T>; CHANNELS],
        corner: [u64; 3],
    ) -> [T::Acc; CHANNELS] {
        let mut sums = TwoLevelAcc::<T::Acc, CHANNELS>::ZERO;
        let pixel = array::from_fn(|i| (corner[i] - p.axes[i].padding_before) as i64);
        for_each_copy(&p.borders, pixel, |position| {
            let corner = array::from_fn(|i| p.axes[i].padding_before.wrapping_add_signed(position[i]));
            sums.add(T::Acc::of(1.0), Self::accumulate(p, input, filters, corner));
        });
        sums.total()
    }

    /// Accumulates the taps of the window at `corner`, skipping those on zeros.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds. `input` is the first channel of a group in an image, and `filters` are
    /// output channels of that group.
    unsafe fn accumulate(
        p: &Params,
        input: Global<T>,
        filters: [Global<T>; CHANNELS],
        corner: [u64; 3],
    ) -> [T::Acc; CHANNELS] {
        let mut acc = TwoLevelAcc::<T::Acc, CHANNELS>::ZERO;
        for_each_tap(p, BORDERS, corner, |mut tap| {
            for _ in 0..p.group_inputs {
                let weights = array::from_fn(|i| filters[i].offset(tap.filter).load_constant().widen());
                acc.add(input.offset(tap.input).load_constant().widen(), weights);
                tap.input += p.input_strides[1];
                tap.filter += p.filter_strides[1];
            }
        });
        acc.total()
    }
}

/// Where an item of `T` lies.
pub(super) struct Item<T, const CHANNELS: usize> {
    /// Its first output channel, and how many it has.
    pub channel: u64,
    pub count: usize,
    /// Where its window starts.
    pub corner: [u64; 3],
    pub image: u64,
    /// Its pixel's offset within an image of the output.
    pub offset: u64,
    /// The offset of its group's first channel in its image of the input.
    pub first_input: u64,
    /// The start of each output channel's filter.
    pub filters: [Global<T>; CHANNELS],
}

impl<T: Pod, const CHANNELS: usize> Item<T, CHANNELS> {
    pub fn new(p: &Params, item: u64) -> Self {
        let (outer, inner) = p.radices[0].div_rem(item);
        let (mut pixel, set) = if p.channels_innermost != 0 { (outer, inner) } else { (inner, outer) };
        let (group, set) = p.radices[1].div_rem(set);
        let channel = group * p.group_outputs + set * CHANNELS as u64;
        let count = (p.group_outputs - set * CHANNELS as u64).min(CHANNELS as u64) as usize;

        let (mut corner, mut offset) = ([0; 3], 0);
        for i in 0..3 {
            let axis = &p.axes[i];
            let (rest, position) = axis.output.div_rem(pixel);
            pixel = rest;
            corner[i] = corner_of(p, axis, position);
            offset += position * axis.output_stride;
        }
        let image = pixel;

        let first_input = image * p.input_strides[0] + group * p.group_inputs * p.input_strides[1];
        let mut filters = [p.b.cast::<T>().offset(group * p.filter_strides[2]); CHANNELS];
        for i in 0..CHANNELS {
            // A short set repeats its last channel, which keeps the inner loop free of branches.
            filters[i] = filters[i].offset((set * CHANNELS as u64 + i.min(count - 1) as u64) * p.filter_strides[0]);
        }
        Self { channel, count, corner, image, offset, first_input, filters }
    }
}

/// Where the window of a `position` of the output starts along an `axis`.
pub(super) fn corner_of(p: &Params, axis: &Axis, position: u64) -> u64 {
    if p.is_dgrad != 0 {
        position + axis.padding_before
    } else {
        (position * axis.stride.get()).wrapping_sub(axis.padding_before)
    }
}

/// Visits the taps of the window at `corner`, skipping those on zeros. Unless it `has_borders`, it ignores them.
pub(super) fn for_each_tap(p: &Params, has_borders: bool, corner: [u64; 3], mut visit: impl FnMut(Tap)) {
    let [width, height, depth] = &p.axes;
    let border = |axis: usize| has_borders.then_some(&p.borders[axis]);
    let origin = Tap { input: 0, filter: 0 };
    for t in 0..depth.taps.get() {
        let Some(plane) = origin.along(p, depth, border(2), corner[2], t) else { continue };
        for r in 0..height.taps.get() {
            let Some(row) = plane.along(p, height, border(1), corner[1], r) else { continue };
            for s in 0..width.taps.get() {
                let Some(tap) = row.along(p, width, border(0), corner[0], s) else { continue };
                visit(tap);
            }
        }
    }
}

/// The offsets of a weight and of the input that it meets.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    pub input: u64,
    pub filter: u64,
}

impl Tap {
    /// Tap `index` along `axis` of a window that starts at `corner`, unless it falls on a zero.
    fn along(self, p: &Params, axis: &Axis, border: Option<&Border<i64>>, corner: u64, index: u64) -> Option<Self> {
        // A position before the input has wrapped, so one comparison finds both sides.
        let position = if p.is_dgrad == 0 {
            let position = corner.wrapping_add(index * axis.dilation);
            border.map_or(position, |border| border.source(position as i64) as u64)
        } else {
            let (position, off_stride) = axis.stride.div_rem(corner.checked_sub(index * axis.dilation)?);
            (off_stride == 0).then_some(position)?
        };
        (position < axis.input).then(|| Self {
            input: self.input + position * axis.input_stride,
            filter: self.filter + index * axis.filter_stride,
        })
    }
}

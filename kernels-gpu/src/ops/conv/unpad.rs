//! The gradient of reflect, replicate and circular padding: the second launch of a dgrad with such padding.
//!
//! The first launch leaves the gradient of the padded input, in the accumulators' type. A thread gathers the positions
//! that hold one pixel, in a fixed order, and runs the epilogue. It takes several channels, which share that search.

use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::ops::border::{Border, for_each_copy};
use crate::prelude::*;

/// The size of a thread's accumulators, which is also what it has in flight.
pub const THREAD_BYTES: usize = 64;
/// The most positions that may hold one pixel, as they are added in one chain.
pub const MAX_COPIES: u64 = 512;

type Vector = [u32; 4];

/// The argument of [`Unpad`]. The grid has a thread for each of the [`Self::items`], in whole blocks.
///
/// Strides are in elements, and go along images, channels, width, height and depth.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// Where position 0 of every axis lies in the padded gradient, which need hold only the copies of the result's pixels.
    pub padded: Global<u8>,
    /// The padded gradient's strides.
    pub padded_strides: [u64; 5],
    /// The result's strides.
    pub result_strides: [u64; 5],
    /// The padding along the width, height and depth.
    pub borders: [Border<i32>; 3],
    /// Along each of those, the first of the result's pixels that the padding does not repeat, and their count. Indices wrap.
    pub interiors: [[u32; 2]; 3],
    /// The result's width, height and depth.
    pub sizes: [Divisor; 3],
    /// The sets of channels that threads go through before the pixels, and after. One of the two counts is 1.
    pub thread_sets: [Divisor; 2],
    /// The result's channels.
    pub channels: u32,
    /// The sets of channels of all pixels, fewer than 2³¹.
    pub items: u32,
    /// Whether the channels are contiguous, in whole and aligned vectors of 16 bytes: in the padded gradient, and in the result.
    pub has_vectors: [u32; 2],
}

/// The kernel for a result of `T`, which is its [`Kernel::Spec`]. A thread takes a set of `N` channels.
pub struct Unpad<T, const N: usize>(PhantomData<T>);

impl<T: Element, const N: usize> Kernel for Unpad<T, N> {
    type Params = Params;
    type Spec = DType;
    const SPEC: DType = T::DTYPE;
    const PDL: bool = true;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = 5;

    unsafe fn run(p: Arguments<'_, Params>) {
        const { assert!(size_of::<[T::Acc; N]>() == THREAD_BYTES) };
        // Backwards, as what the first launch wrote last is still in L2.
        let item = (thread::grid_dim_x() - 1 - thread::block_idx_x()) * Self::THREADS + thread::thread_idx_x();
        let (rest, before) = p.thread_sets[0].div_rem(item);
        let [x, y, z, rest] = digits(&p.sizes, rest);
        let (image, after) = p.thread_sets[1].div_rem(rest);
        let channel = (before + after) * N as u32;
        let offset = |strides: &[u64; 5], [x, y, z]: [i32; 3]| {
            let along = |axis: usize, position: i32| strides[axis].wrapping_mul(i64::from(position) as u64);
            let pixel = along(2, x).wrapping_add(along(3, y)).wrapping_add(along(4, z));
            pixel.wrapping_add(u64::from(image) * strides[0] + u64::from(channel) * strides[1])
        };
        thread::launch_dependents_and_wait();
        if item >= p.items {
            return;
        }

        let (pixel, count) = ([x as i32, y as i32, z as i32], p.channels - channel);
        let in_padded = Set::<N> { count, stride: p.padded_strides[1], is_vector: p.has_vectors[0] != 0 };
        let load = |position| in_padded.load(p.padded.cast::<T::Acc>().offset(offset(&p.padded_strides, position)));
        let mut sums = load(array::from_fn(|i| pixel[i] + p.borders[i].origin));
        // Most pixels have no other copy, and the search would cost them more than their bytes do.
        let is_interior = |i: usize| (pixel[i] as u32).wrapping_sub(p.interiors[i][0]) < p.interiors[i][1];
        if !(is_interior(0) & is_interior(1) & is_interior(2)) {
            let mut is_own = true;
            for_each_copy(&p.borders, pixel, |position| {
                if !core::mem::take(&mut is_own) {
                    let values = load(position);
                    sums = array::from_fn(|i| sums[i] + values[i]);
                }
            });
        }

        let in_result = Set::<N> { count, stride: p.result_strides[1], is_vector: p.has_vectors[1] != 0 };
        let (in_bias, place) = (Set::<N> { count, stride: 1, is_vector: false }, offset(&p.result_strides, pixel));
        let widened = |set: Set<N>, tensor: Global<u8>, offset: u64| {
            let values = set.load(tensor.cast::<T>().offset(offset));
            array::from_fn(|i| values[i].widen())
        };
        let store =
            |tensor: Global<u8>, values| in_result.store(tensor.cast::<T>().offset(place), T::narrow_each(values));
        let (epilogue, load) = (&p.epilogue, |tensor| widened(in_result, tensor, place));
        let sums = epilogue.affine.apply_in_batches::<_, N, 4>(T::DTYPE as u32, sums, |first, i| Place {
            offset: place,
            channel: (channel + first + i as u32).min(p.channels - 1).into(),
        });
        store(epilogue.output, epilogue.apply(sums, load, || widened(in_bias, epilogue.bias, channel.into()), store));
    }
}

/// How a set of `N` channels lies in a tensor.
#[derive(Clone, Copy)]
struct Set<const N: usize> {
    /// The channels from its first on, which are fewer than `N` only in the last set.
    count: u32,
    stride: u64,
    is_vector: bool,
}

impl<const N: usize> Set<N> {
    /// Whether it has this `vector` of elements `E`.
    fn has<E>(self, vector: usize) -> bool {
        ((vector * size_of::<Vector>() / size_of::<E>()) as u32) < self.count
    }

    /// Its values, with zeros for the channels that it lacks.
    ///
    /// # Safety
    ///
    /// It describes the set at `first`, in an operand of the launch.
    unsafe fn load<E: Pod>(self, first: Global<E>) -> [E; N] {
        let mut values = [E::zeroed(); N];
        if self.is_vector {
            for i in 0..size_of::<[E; N]>() / size_of::<Vector>() {
                let mut vector = [0; 4];
                first.cast::<Vector>().offset(i as u64).cast::<u32>().load_words_if(
                    self.has::<E>(i).into(),
                    4,
                    &mut vector,
                );
                values.as_mut_ptr().cast::<Vector>().add(i).write_unaligned(vector);
            }
        } else {
            let mut from = first;
            for i in 0..N {
                (values[i], from) = (from.load_if((i as u32) < self.count), from.offset(self.stride));
            }
        }
        values
    }

    /// # Safety
    ///
    /// It describes the set at `first`, in the result, and no other thread has that set.
    unsafe fn store<E: Pod>(self, first: Global<E>, values: [E; N]) {
        if self.is_vector {
            for i in 0..size_of::<[E; N]>() / size_of::<Vector>() {
                let vector = values.as_ptr().cast::<Vector>().add(i).read_unaligned();
                first.cast::<Vector>().offset(i as u64).cast::<u32>().store_words_if(self.has::<E>(i), 4, vector);
            }
        } else {
            let mut to = first;
            for i in 0..N {
                to.store_if((i as u32) < self.count, values[i]);
                to = to.offset(self.stride);
            }
        }
    }
}

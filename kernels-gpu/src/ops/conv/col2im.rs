//! col2im, or overlap-add: the second launch of a pass that is computed as a plain GEMM.
//!
//! The GEMM's result has a row for each window of the tensor, and a column for each element of a window. A thread
//! gathers the values that land on one element of the tensor, in a fixed order, and runs the epilogue.

use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::ops::conv::tap_range::Axis;
use crate::prelude::*;

/// The loads that a thread has in flight.
pub const BATCH: u32 = 4;

/// The argument of [`Col2im`]. The grid has a thread for each of the result's [`Self::elements`], in whole blocks.
///
/// Arrays of three go along the width, height and depth. The matrix's columns go by *inner* channels, by taps and,
/// outermost, by *outer* channels, so that they can follow a filter of either layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// The column of the first tap of [`Self::axes`]. The matrix spans under 2 GiB.
    pub matrix: Global<u8>,
    /// The result's strides in elements along images and channels.
    pub result_strides: [u64; 2],
    /// The rows that reach a pixel of the result, as a window: its pixels are the rows, and its taps the columns.
    pub axes: [Axis; 3],
    /// The result's sizes.
    pub sizes: [Divisor; 3],
    /// The result's channels that threads go through before its pixels, and after. One of the two counts is 1.
    pub thread_channels: [Divisor; 2],
    /// The number of inner channels.
    pub inner_channels: Divisor,
    /// The matrix's strides in bytes along images, inner channels and outer channels.
    pub matrix_strides: [u32; 3],
    /// The result's elements, fewer than 2³¹.
    pub elements: u32,
    /// Nonzero if the epilogue only rounds and stores.
    pub plain: u32,
    /// The spatial axes up to the last that has more than one pixel, position or tap.
    pub rank: u32,
    /// Nonzero if some axis has several phases.
    pub has_phases: u32,
}

/// The kernel for a matrix of `R`, whose size is its [`Kernel::Spec`].
pub struct Col2im<R>(PhantomData<R>);

impl<R: Real> Kernel for Col2im<R> {
    type Params = Params;
    type Spec = usize;
    const SPEC: usize = size_of::<R>();
    const PDL: bool = true;
    const THREADS: u32 = 256;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        // Backwards, as what the GEMM wrote last is still in L2.
        let element = (thread::grid_dim_x() - 1 - thread::block_idx_x()) * Self::THREADS + thread::thread_idx_x();
        thread::launch_dependents();
        if element >= p.elements {
            return;
        }
        let (rest, before) = p.thread_channels[0].div_rem(element);
        let pixel = digits(&p.sizes, rest);
        let (image, after) = p.thread_channels[1].div_rem(pixel[3]);
        let channel = before + after;

        let (outer, inner) = p.inner_channels.div_rem(channel);
        let mut first =
            (image * p.matrix_strides[0] + inner * p.matrix_strides[1] + outer * p.matrix_strides[2]) as i32;
        let mut offset = u64::from(image) * p.result_strides[0] + u64::from(channel) * p.result_strides[1];
        let (mut counts, mut strides) = ([1; 3], [0; 3]);
        for i in 0..3 {
            let axis = &p.axes[i];
            if i == 0 || (i as u32) < p.rank {
                let taps = axis.clip(axis.taps_at(pixel[i], p.has_phases != 0));
                first = first.wrapping_add(taps.pixel.wrapping_mul(axis.pixel_stride)).wrapping_add(taps.filter_offset);
                offset += u64::from(pixel[i]) * u64::from(axis.stride);
                counts[i] = taps.count;
                strides[i] =
                    (axis.dilation.get() as i32).wrapping_mul(axis.pixel_stride).wrapping_add(axis.filter_stride());
            }
        }

        let dtype = p.epilogue.dtype as u32;
        thread::wait_for_predecessor();
        if !p.epilogue.residual.is_null() {
            with_summed_element!(R, dtype, T => p.epilogue.residual.cast::<T>().offset(offset).prefetch());
        }
        let sum = Self::sum(p.matrix.cast().strided(1, first), counts, strides);
        if p.plain != 0 {
            let output = p.epilogue.output;
            return with_summed_element!(R, dtype, T => {
                output.cast::<T>().offset(offset).store(T::narrow(bytemuck::cast(sum)));
            });
        }
        p.epilogue.finish_as(dtype, sum, Place { offset, channel: channel.into() });
    }
}

impl<R: Real> Col2im<R> {
    /// The sum of a 3-D array of values that has these `counts` along its axes, and these `strides` in bytes.
    ///
    /// # Safety
    ///
    /// Each of those values lies in the matrix.
    unsafe fn sum(first: Global<R>, counts: [u32; 3], strides: [i32; 3]) -> R {
        let mut sum = TwoLevelAcc::<R, 1>::ZERO;
        for plane in 0..counts[2] {
            for line in 0..counts[1] {
                let (start, mut tap) = (first.strided(plane as i32, strides[2]).strided(line as i32, strides[1]), 0);
                while tap < counts[0] {
                    let mut batch = R::ZERO;
                    for _ in 0..BATCH {
                        batch = batch + start.strided(tap as i32, strides[0]).load_if(tap < counts[0]);
                        tap += 1;
                    }
                    sum.add(R::of(1.0), [batch]);
                }
            }
        }
        sum.total()[0]
    }
}

//! The [corrections](crate::gemm::epilogue::quantized::zero_points) for zero points: sums of the input, or of the filter,
//! over the taps of a window that meet the input.
//!
//! An item is one sum: that of a class and an output channel for the filter, and that of a pixel and a group for the
//! input. A few neighbouring lanes share out its channels.

use super::fprop::{corner_of, for_each_tap};
use crate::gemm::epilogue::quantized::zero_points::Classes;
use crate::instr::bytes::dot;
use crate::prelude::*;
use crate::tile::bytes::SIGNS;

/// The argument of [`WindowSums`]. The grid has `lanes` threads for each item.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The convolution, without borders. Its items are the sums, of which there are under 2³¹, and its first radix is the
    /// output channels or the groups. Its second is a group's output channels. For the filter, its outputs are classes.
    pub conv: super::Params,
    /// Where the sums go, in the order of the items.
    pub sums: Global<i32>,
    /// The classes along the width, height and depth.
    pub classes: [Classes; 3],
    /// Nonzero if it sums the filter.
    pub is_filter: u32,
    /// Nonzero if what it sums is u8.
    pub is_unsigned: u32,
    /// Nonzero if a group's channels are whole, aligned vectors of 16 bytes.
    pub has_vectors: u32,
    /// The logarithm of the lanes that share an item, at most a warp.
    pub lane_bits: u32,
    /// The input's zero point.
    pub zero_point: i32,
    /// Fills the size up to the alignment.
    pub unused: u32,
}

/// The kernel. Its [`Kernel::Spec`] says that it multiplies nothing.
pub struct WindowSums;

impl Kernel for WindowSums {
    type Params = Params;
    type Spec = Option<Arithmetic>;
    const SPEC: Self::Spec = None;
    const THREADS: u32 = 128;
    const PDL: bool = true;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (conv, is_filter, lanes) = (&p.conv, p.is_filter != 0, 1 << p.lane_bits);
        let thread = u64::from(thread::block_idx_x()) * u64::from(Self::THREADS) + u64::from(thread::thread_idx_x());
        let (item, lane) = (thread >> p.lane_bits, thread as u32 & (lanes - 1));
        let ((mut pixel, index), mut corner) = (conv.radices[0].div_rem(item.min(conv.items - 1)), [0; 3]);
        for i in 0..3 {
            let (rest, position) = conv.axes[i].output.div_rem(pixel);
            let position = if is_filter { p.classes[i].position(position as u32).into() } else { position };
            (pixel, corner[i]) = (rest, corner_of(conv, &conv.axes[i], position));
        }
        let (group, output) = conv.radices[1].div_rem(index);
        let (first, stride) = if is_filter {
            (conv.b.offset(group * conv.filter_strides[2] + output * conv.filter_strides[0]), conv.filter_strides[1])
        } else {
            let offset = pixel * conv.input_strides[0] + index * conv.group_inputs * conv.input_strides[1];
            (conv.a.offset(offset), conv.input_strides[1])
        };

        // It adds bytes as u8, which an i8 becomes by adding 128.
        let (signs, origin) = if p.is_unsigned != 0 { (0, 0) } else { (SIGNS, 128) };
        let (origin, mut sum) = (origin + if is_filter { 0 } else { p.zero_point }, 0i32);
        thread::launch_dependents_and_wait();
        for_each_tap(conv, false, corner, |tap| {
            let (first, mut channel) = (first.offset(if is_filter { tap.filter } else { tap.input }), lane);
            while p.has_vectors != 0 && channel < conv.group_inputs as u32 / 16 {
                let vector = first.cast::<[u32; 4]>().offset(channel.into()).load();
                for i in 0..4 {
                    sum = dot(true, vector[i] ^ signs, 0x0101_0101, sum);
                }
                (sum, channel) = (sum.wrapping_sub(16 * origin), channel + lanes);
            }
            while p.has_vectors == 0 && channel < conv.group_inputs as u32 {
                let byte = first.offset(u64::from(channel) * stride).load_byte() ^ signs as u8;
                (sum, channel) = (sum.wrapping_add(i32::from(byte) - origin), channel + lanes);
            }
        });
        for bit in 0..p.lane_bits {
            sum = sum.wrapping_add_unsigned(warp::shuffle_xor(sum as u32, 1 << bit));
        }
        p.sums
            .offset(item)
            .store_if((lane == 0) & (item < conv.items), sum.wrapping_mul(if is_filter { p.zero_point } else { 1 }));
    }
}

//! wgrad. An item is one weight, whose gradient a warp accumulates over all pixels and reduces in a fixed order.

use super::{Params, Spec};
use crate::gemm::epilogue::fusion::Place;
use crate::prelude::*;

/// The kernel that reads `T` and writes `V`.
pub struct Wgrad<T, V, const BORDERS: bool>(PhantomData<(T, V)>);

impl<T: Element, V: Element<Acc = T::Acc>, const BORDERS: bool> Kernel for Wgrad<T, V, BORDERS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { is_wgrad: true, dtype: T::DTYPE, result: V::DTYPE, channels: 1, has_borders: BORDERS };
    const THREADS: u32 = 128;

    unsafe fn run(p: Arguments<'_, Params>) {
        let warps = u64::from(Self::THREADS / LANES);
        let mut weight = u64::from(thread::block_idx_x()) * warps + u64::from(warp::warp_id());
        while weight < p.items {
            let (mut rest, mut taps, mut offset) = (weight, [0; 3], 0);
            for i in 0..3 {
                (rest, taps[i]) = p.axes[i].taps.div_rem(rest);
                offset += taps[i] * p.axes[i].filter_stride;
            }
            let (output_channel, channel) = p.radices[0].div_rem(rest);
            offset += output_channel * p.filter_strides[0] + channel * p.filter_strides[1];
            let input_channel = p.radices[1].div_rem(output_channel).0 * p.group_inputs + channel;

            let mut acc = Self::accumulate(&p, input_channel, output_channel, taps);
            for bit in 0..LANES.ilog2() {
                acc = acc + acc.shuffle_xor(1 << bit);
            }
            if warp::lane_id() == 0 {
                p.epilogue.of_filter_gradient().finish::<V>(acc, Place { offset, channel });
            }
            weight += u64::from(thread::grid_dim_x()) * warps;
        }
    }
}

impl<T: Element, V, const BORDERS: bool> Wgrad<T, V, BORDERS> {
    /// This lane's share of one weight's gradient, skipping the pixels at which it meets a zero.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the weight exists.
    unsafe fn accumulate(p: &Params, input_channel: u64, output_channel: u64, taps: [u64; 3]) -> T::Acc {
        let mut acc = TwoLevelAcc::<T::Acc, 1>::ZERO;
        let mut pixel = u64::from(warp::lane_id());
        while pixel < p.pixels {
            let (mut from_input, mut from_output) =
                (input_channel * p.input_strides[1], output_channel * p.output_strides[1]);
            let (mut image, mut inside) = (pixel, true);
            for i in 0..3 {
                let axis = &p.axes[i];
                let (rest, position) = axis.output.div_rem(image);
                image = rest;
                // A position before the input wraps, so one comparison finds both sides.
                let source = (position * axis.stride.get() + taps[i] * axis.dilation).wrapping_sub(axis.padding_before);
                let source = if BORDERS { p.borders[i].source(source as i64) as u64 } else { source };
                inside &= source < axis.input;
                from_input = from_input.wrapping_add(source.wrapping_mul(axis.input_stride));
                from_output += position * axis.output_stride;
            }
            if inside {
                let load = |tensor: Global<u8>, offset: u64| tensor.cast::<T>().offset(offset).load_constant().widen();
                let value = load(p.a, from_input + image * p.input_strides[0]);
                acc.add(value, [load(p.b, from_output + image * p.output_strides[0])]);
            }
            pixel += u64::from(LANES);
        }
        acc.total()[0]
    }
}

//! fprop and dgrad of 8-bit operands, with any padding in fprop. An item is four output channels of one pixel.
//!
//! It subtracts zero points from the operands as it reads them, and so needs no corrections.

use super::Params;
use super::fprop::{Item, for_each_tap};
use crate::gemm::epilogue::destination::{RowOffset, Vectors};
use crate::gemm::epilogue::quantized::block::{Block, CHANNELS};
use crate::gemm::epilogue::quantized::zero_points::integer;
use crate::gemm::epilogue::quantized::{Quantization, Quantized, is_integer};
use crate::prelude::*;
use crate::tile::bytes::fp8_values;

/// The kernel. Its [`Kernel::Spec`] is its arithmetic.
pub struct Fprop<M>(PhantomData<M>);

impl<M: Math> Kernel for Fprop<M> {
    type Params = Quantized<Params>;
    type Spec = Option<Arithmetic>;
    const SPEC: Self::Spec = Some(M::ARITHMETIC);
    const THREADS: u32 = 128;

    unsafe fn run(arguments: Arguments<'_, Self::Params>) {
        let ((p, quantization), threads) = (arguments.parts(), u64::from(Self::THREADS));
        let (mut index, mut amax) =
            (u64::from(thread::block_idx_x()) * threads + u64::from(thread::thread_idx_x()), 0.0f32);
        while index < p.items {
            let item = Item::new(p, index);
            let block = Block {
                rows: [RowOffset(item.offset + item.image * p.output_strides[0])],
                channel: item.channel,
                channels: item.count as u32,
                channel_stride: p.output_strides[1],
                vectors: Vectors::NONE,
            };
            let acc =
                if is_integer::<M>() { sum_integers(p, quantization, &item) } else { sum_fp8(p, quantization, &item) };
            amax = amax.max(block.finish::<M, CHANNELS>(Self::TIER, (&p.epilogue, quantization), acc));
            index += u64::from(thread::grid_dim_x()) * threads;
        }
        quantization.record_amax(amax);
    }
}

/// Visits each element of the input in an item's window, with its weights.
///
/// # Safety
///
/// The contract of [`Params`] holds.
unsafe fn for_each_term(p: &Params, item: &Item<u8, CHANNELS>, mut visit: impl FnMut(u8, [u8; CHANNELS])) {
    for_each_tap(p, true, item.corner, |mut tap| {
        for _ in 0..p.group_inputs {
            let weights = array::from_fn(|i| item.filters[i].offset(tap.filter).load_byte());
            visit(p.a.offset(item.first_input + tap.input).load_byte(), weights);
            tap.input += p.input_strides[1];
            tap.filter += p.filter_strides[1];
        }
    });
}

/// # Safety
///
/// The contract of [`Params`] holds.
unsafe fn sum_integers(p: &Params, quantization: &Quantization, item: &Item<u8, CHANNELS>) -> [f32; CHANNELS] {
    let ([a, b], zero_points, mut acc) = (quantization.pair(), &quantization.zero_points, [0i32; CHANNELS]);
    let of_filter: [_; CHANNELS] =
        array::from_fn(|i| zero_points.of_filter(b, item.channel + i.min(item.count - 1) as u64));
    for_each_term(p, item, |value, weights| {
        for i in 0..CHANNELS {
            acc[i] += (integer(a, value) - zero_points.input) * (integer(b, weights[i]) - of_filter[i]);
        }
    });
    bytemuck::cast(acc)
}

/// # Safety
///
/// The contract of [`Params`] holds.
unsafe fn sum_fp8(p: &Params, quantization: &Quantization, item: &Item<u8, CHANNELS>) -> [f32; CHANNELS] {
    let ([a, b], mut acc) = (quantization.pair(), TwoLevelAcc::<f32, CHANNELS>::ZERO);
    for_each_term(p, item, |value, weights| {
        acc.add(fp8_values(false, a, value.into())[0], fp8_values(false, b, u32::from_le_bytes(weights)));
    });
    acc.total()
}

//! The reduction of partials that are packed tensors.
//!
//! A wgrad may have a tiny result and a thousand splits. So a block may take only a few elements, and its threads then
//! share the splits.

use super::{Layout, Spec, THREADS};
use crate::gemm::epilogue::destination::Channels;
use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::gemm::split_k::reduce::Splits;
use crate::prelude::*;

/// The splits that a thread has in flight.
pub const BATCH: usize = 8;

/// The argument of [`ReducePacked`]. The grid has a block for each `block_elements`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result.
    pub epilogue: Epilogue,
    /// The accumulators, split × element. There are fewer than 2³¹.
    pub partials: Global<u8>,
    /// The result's strides along the axes of a partial, innermost first.
    pub strides: [u64; 5],
    /// The sizes of those axes.
    pub sizes: [Divisor; 5],
    /// The channel of each index along `channel_axis`.
    pub channels: Channels,
    /// The elements of a block, a power of two up to [`THREADS`].
    pub block_elements: Divisor,
    /// The elements of the result.
    pub elements: u32,
    /// The number of splits.
    pub splits: u32,
    /// The threads that share the splits of an element: [`THREADS`] over `block_elements`.
    pub element_threads: u32,
    /// The axis along which a bias goes.
    pub channel_axis: u32,
}

/// The kernel for a result of `T`.
pub struct ReducePacked<T>(PhantomData<T>);

impl<T: Element> Kernel for ReducePacked<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = (Layout::Packed, T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (first, in_block) = p.block_elements.div_rem(thread::thread_idx_x());
        let element = thread::block_idx_x() * p.block_elements.get() + in_block;
        let exists = element < p.elements;
        let splits = Splits { first, stride: p.element_threads, end: if exists { p.splits } else { 0 } };
        let (mut rest, mut offset, mut channel) = (element, 0u64, 0);
        for axis in 0..5 {
            let (outer, index) = p.sizes[axis].div_rem(rest);
            (rest, offset) = (outer, offset + u64::from(index) * p.strides[axis]);
            channel = if axis as u32 == p.channel_axis { index } else { channel };
        }

        thread::launch_dependents_and_wait();
        let load = |tensor: Global<u8>, index: u64| {
            tensor.cast::<T>().offset(index).load_if(exists & (first == 0) & !tensor.is_null())
        };
        let channel = if exists { p.channels.of(channel).into() } else { 0 };
        let (residual, bias) = (load(p.epilogue.residual, offset), load(p.epilogue.bias, channel));
        let partial = |split: u32| p.partials.cast().offset((split * p.elements + element).into()).load();
        let acc = splits.long_sum::<T::Acc, BATCH>(partial);
        if let Some(acc) = splits.sum_across_threads([acc], p.block_elements.get()) {
            let store = |tensor: Global<u8>, [value]: [T::Acc; 1]| {
                tensor.cast::<T>().offset(offset).store_if(exists, T::narrow(value));
            };
            let acc = p.epilogue.affine.apply::<_, 1, 1>(T::DTYPE as u32, acc, |_| Place { offset, channel });
            store(p.epilogue.output, p.epilogue.apply(acc, |_| [residual.widen()], || [bias.widen()], store));
        }
    }
}

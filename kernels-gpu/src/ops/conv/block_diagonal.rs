//! Copies between a grouped filter and the block-diagonal filter of merged groups.
//!
//! The merged filter is packed and channels last, and a thread has one of its elements.

use crate::gemm::epilogue::fusion::{Epilogue, Place};
use crate::prelude::*;

/// The argument of [`BlockDiagonal`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// In wgrad, the grouped gradient, which is taken from the merged one, in f32. Otherwise its output is null.
    pub epilogue: Epilogue,
    /// In fprop and dgrad, the grouped filter, from which the merged one is made.
    pub filter: Global<u8>,
    /// The merged filter or its gradient.
    pub merged: Global<u8>,
    /// The grouped filter's strides: output channels, input channels, width, height and depth.
    pub strides: [u64; 5],
    /// The taps along the width, height and depth.
    pub taps: [Divisor; 3],
    /// The input and output channels of a group before merging.
    pub group_channels: [Divisor; 2],
    /// The groups that are merged into one.
    pub groups: Divisor,
    /// The merged filter's elements, fewer than 2³¹.
    pub elements: u32,
    /// The grouped filter's [`DType`], which is not f64. The kernel for bytes ignores it.
    pub dtype: u32,
}

/// The kernel for a filter of 8 bits if `BYTES`, which is its [`Kernel::Spec`], and otherwise for any other.
pub struct BlockDiagonal<const BYTES: bool>;

impl<const BYTES: bool> Kernel for BlockDiagonal<BYTES> {
    type Params = Params;
    type Spec = bool;
    const SPEC: bool = BYTES;
    const PDL: bool = true;
    const THREADS: u32 = 256;

    unsafe fn run(p: Arguments<'_, Params>) {
        let index = thread::block_idx_x() * Self::THREADS + thread::thread_idx_x();
        let (rest, input) = p.group_channels[0].div_rem(index);
        let (rest, group) = p.groups.div_rem(rest);
        let [x, y, z, output] = digits(&p.taps, rest);
        let is_weight = p.groups.div_rem(p.group_channels[1].div_rem(output).0).1 == group;
        let (coordinates, mut offset) = ([output, input, x, y, z], 0u64);
        for i in 0..5 {
            offset = offset.wrapping_add(u64::from(coordinates[i]).wrapping_mul(p.strides[i]));
        }

        thread::launch_dependents_and_wait();
        if index >= p.elements {
            return;
        }
        if BYTES {
            let mut weight = [0; 4];
            p.filter.offset(offset).load_words_if(is_weight.into(), 1, &mut weight);
            p.merged.offset(index.into()).store_words_if(true, 1, weight);
        } else if !p.epilogue.output.is_null() {
            if is_weight {
                let sum = p.merged.cast::<f32>().offset(index.into()).load();
                p.epilogue.of_filter_gradient().finish_as(p.dtype, sum, Place { offset, channel: 0 });
            }
        } else if p.dtype == DType::F32 as u32 {
            p.merged.cast().offset(index.into()).store(p.filter.cast::<u32>().offset(offset).load_if(is_weight));
        } else {
            p.merged.cast().offset(index.into()).store(p.filter.cast::<u16>().offset(offset).load_if(is_weight));
        }
    }
}

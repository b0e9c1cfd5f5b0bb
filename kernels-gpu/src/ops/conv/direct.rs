//! Direct convolution of any legal problem: any strides, alignment, geometry and size, on any GPU, with no workspace.
//!
//! Threads read through the caches, and blocks share nothing. [`fprop`] also computes dgrad, where the *input* and the
//! *output* are what the kernel reads and writes: the gradients of the convolution's output and input.

pub mod fprop;
#[cfg(any(not(one_family), family = "quantized_direct"))]
pub mod quantized;
pub mod wgrad;
#[cfg(any(not(one_family), family = "quantized_direct"))]
pub mod window_sums;

use crate::gemm::epilogue::fusion::Epilogue;
use crate::ops::border::Border;
use crate::prelude::*;

/// One spatial axis. The tensors' strides are in elements.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "the names of the field's vocabulary")]
pub struct Axis {
    pub output: WideDivisor,
    pub input: u64,
    pub taps: WideDivisor,
    pub stride: WideDivisor,
    pub dilation: u64,
    pub padding_before: u64,
    pub input_stride: u64,
    pub filter_stride: u64,
    pub output_stride: u64,
}

/// The argument of both kernels. Any grid works, as they loop over their items.
///
/// The operands hold every element that the sizes and strides reach, and results have distinct addresses.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The input.
    pub a: Global<u8>,
    /// The filter or, in wgrad, the output's gradient.
    pub b: Global<u8>,
    /// The result, and what is fused into it.
    pub epilogue: Epilogue,
    /// Nonzero if the epilogue only rounds to the operands' type and stores.
    pub plain: u64,
    /// Width, height and depth.
    pub axes: [Axis; 3],
    /// The input's strides along images and channels.
    pub input_strides: [u64; 2],
    /// The filter's strides along output channels, input channels and groups.
    pub filter_strides: [u64; 3],
    /// The output's strides along images and channels.
    pub output_strides: [u64; 2],
    /// Input channels in a group.
    pub group_inputs: u64,
    /// Output channels in a group.
    pub group_outputs: u64,
    /// The output's pixels, over all images.
    pub pixels: u64,
    /// The number of items.
    pub items: u64,
    /// What an item's index is divided by. In fprop: the count of whichever is innermost, pixels or sets of channels,
    /// and the sets in a group. In wgrad: a group's input channels and its output channels.
    pub radices: [WideDivisor; 2],
    /// Nonzero if the sets of channels are innermost, as suits a channels-last output.
    pub channels_innermost: u32,
    /// Nonzero in dgrad.
    pub is_dgrad: u32,
    /// The padding of the convolution's input along each axis, for the kernels with [`Spec::has_borders`].
    pub borders: [Border<i64>; 3],
}

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// Whether it computes wgrad, or else fprop and dgrad.
    pub is_wgrad: bool,
    /// The operands' type.
    pub dtype: DType,
    /// The result's type.
    pub result: DType,
    /// The output channels that a thread accumulates, sharing each load of the input.
    pub channels: u32,
    /// Whether it takes reflect, replicate and circular padding. The others spare their loops the search for its elements.
    pub has_borders: bool,
}

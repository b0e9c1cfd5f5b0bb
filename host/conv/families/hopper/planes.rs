//! What the producer's threads can gather, where TMA cannot copy.

use warpweft_kernels::ops::conv::hopper::planes::Planes;

use crate::conv::families::prelude::*;

/// The most bytes that one copy of A (0) or of wgrad's B (1) can move, if threads can gather that operand and its pixels
/// lie closer together than its channels.
pub(super) fn copy_bytes(gemm: &Gemm, operand: usize) -> Option<u32> {
    let view = [&gemm.a, &gemm.b][operand];
    (!view.is_channels_last() && is_addressable(view)).then_some(())?;

    let has_lines = view.strides[WIDTH] == 1 && (operand == 1 || gemm.dims[0].is_pointwise());
    let strides = (0..5).filter(|&axis| axis != WIDTH).map(|axis| view.strides[axis]).chain([view.group_stride]);
    let fits = |&bytes: &u32| {
        let elements = u64::from(bytes) / view.element_bytes;
        let mut counts = strides.clone().chain([view.sizes[WIDTH]]);
        (has_lines || elements == 1)
            && view.alignment >= bytes.into()
            && counts.all(|count| count.is_multiple_of(elements))
    };
    [16, 8, 4].into_iter().find(fits)
}

/// Whether its strides fit [the kernel's form](for_kernel).
pub(super) fn is_addressable(view: &View) -> bool {
    SPATIAL.into_iter().chain([CHANNEL]).all(|axis| view.strides[axis] * view.element_bytes <= i32::MAX as u64)
}

/// The kernel's form of an operand without its address, for the `copy_bytes` that it allows.
pub(super) fn for_kernel(view: &View, copy_bytes: u32) -> Planes {
    let bytes = |stride: u64| stride * view.element_bytes;
    Planes {
        data: Global::new(0),
        image_stride: bytes(view.strides[OUTER]),
        group_stride: bytes(view.group_stride),
        pixel_strides: SPATIAL.map(|axis| bytes(view.strides[axis]) as i32),
        channel_stride: bytes(view.strides[CHANNEL]) as i32,
        sizes: [WIDTH, WIDTH + 1, WIDTH + 2, OUTER].map(|axis| view.sizes[axis] as u32),
        channels: view.sizes[CHANNEL] as u32,
        copy_bytes,
    }
}

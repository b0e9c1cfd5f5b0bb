//! What the host works out once about a result, so that the store need not for each tile.

use crate::gemm::epilogue::activation::Activation;
use crate::gemm::epilogue::destination::{Destination, Vectors};
use crate::gemm::epilogue::quantized::Quantization;
use crate::prelude::*;

/// The work that a [`QuantizedStore`](super::QuantizedStore) can skip. All zeros skip none.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Shortcuts {
    /// Nonzero if the result has 8 bits and vectors along N, and the epilogue only its common terms.
    pub(super) stores_bytes: u32,
    /// The vectors from each row to the next, or 0 if that varies.
    pub(super) row_vectors: u32,
    /// Nonzero if there is a ReLU that the saturation to u8 does not make needless.
    pub(super) has_relu: u32,
    unused: u32,
}

impl Shortcuts {
    /// Those that a `destination` allows.
    pub fn new(destination: &Destination, quantization: &Quantization) -> Self {
        let Destination { epilogue, vectors, .. } = destination;
        let has_common_terms = epilogue.is_short != 0 && epilogue.affine.has_images == 0;
        let saturates_at_zero = epilogue.dtype == DType::U8 as u64
            && quantization.output_zero_point == 0.0
            && quantization.output_factor > 0.0
            && quantization.amax.is_null();
        let row_vectors = row_stride(destination).and_then(|bytes| (bytes / size_of::<u128>() as u64).try_into().ok());
        Self {
            stores_bytes: (quantization.output_bytes == 1 && *vectors == Vectors::OF_COLUMNS && has_common_terms)
                .into(),
            row_vectors: row_vectors.unwrap_or(0),
            has_relu: (epilogue.activation.is(Activation::Relu) && !saturates_at_zero).into(),
            unused: 0,
        }
    }
}

/// The elements from each row's pixel to the next one's, if that is the same for all, and only rows after the last are dropped.
fn row_stride(Destination { pixels, pixel_strides, .. }: &Destination) -> Option<u64> {
    let (mut stride, mut rows_inside) = (None, 1);
    for axis in 0..4 {
        let count = pixels.extents.get(axis).map_or(pixels.rows / rows_inside, |extent| extent.get());
        if axis < 3 && (pixels.phases[axis].get(), pixels.sizes[axis]) != (1, count) {
            return None;
        }
        if count > 1
            && stride.get_or_insert(pixel_strides[axis]).checked_mul(rows_inside.into())? != pixel_strides[axis]
        {
            return None;
        }
        rows_inside *= count;
    }
    stride
}

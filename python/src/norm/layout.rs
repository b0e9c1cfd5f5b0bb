//! The strides of results, and which operands are read where they lie.

use crate::torch::tensor::{Tensor, VECTOR_BYTES};

/// The axes of a tensor, innermost first.
pub struct Order(Vec<usize>);

impl Order {
    pub fn packed(rank: usize, is_channels_last: bool) -> Self {
        if is_channels_last { Self::channels_last(rank) } else { Self::channels_first(rank) }
    }

    pub fn channels_first(rank: usize) -> Self {
        Self((0..rank).rev().collect())
    }

    pub fn channels_last(rank: usize) -> Self {
        let mut order = Self::channels_first(rank);
        order.0[..rank.saturating_sub(1)].rotate_right(usize::from(rank > 1));
        order
    }

    /// That of a tensor's own strides, as `empty_like` keeps it. An expanded tensor has none.
    pub fn of(tensor: &Tensor) -> Self {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        let mut order = Self::channels_first(shape.len());
        if !strides.contains(&0) {
            order.0.sort_by_key(|&axis| (strides[axis], shape[axis]));
        }
        order
    }

    pub fn packed_strides(&self, shape: &[usize]) -> Vec<usize> {
        let (mut strides, mut stride) = (vec![0; shape.len()], 1);
        for &axis in &self.0 {
            (strides[axis], stride) = (stride, stride * shape[axis].max(1));
        }
        strides
    }

    /// Whether the fast kernels can read a tensor beside packed ones: it is packed too, or is some of the channels of one
    /// that is, as a concatenation's gradient is. Any other takes longer to read than to copy.
    pub fn suits(&self, tensor: &Tensor, element_bytes: usize) -> bool {
        let (shape, strides, mut next, mut follows_channels) = (tensor.shape(), tensor.strides(), 1, false);
        let fits = |&axis: &usize| {
            let is_gap = follows_channels && (strides[axis] * element_bytes).is_multiple_of(VECTOR_BYTES);
            let fits = strides[axis] == next || is_gap;
            (next, follows_channels) = (strides[axis] * shape[axis], axis == 1);
            fits
        };
        tensor.alignment() == VECTOR_BYTES && self.0.iter().filter(|&&axis| shape[axis] > 1).all(fits)
    }
}

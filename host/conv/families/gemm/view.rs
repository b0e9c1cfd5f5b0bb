//! An operand as a GEMM sees it: one group's share, and the stride to the next group's.

use crate::conv::problem::{CHANNEL, OUTER, Tensor, WIDTH};
use crate::device::arch::{SECTOR_BYTES, VECTOR_BYTES};

/// The axes of a view's pixels or taps.
pub(in crate::conv) const SPATIAL: [usize; 3] = [WIDTH, WIDTH + 1, WIDTH + 2];

/// One group of a tensor that is not empty. Its axes are a [`Tensor`]'s, and a stride that is never taken is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::conv) struct View {
    pub sizes: [u64; 5],
    /// In elements.
    pub strides: [u64; 5],
    /// The elements from one group to the next.
    pub group_stride: u64,
    pub element_bytes: u64,
    /// The least alignment of the first group's address, in bytes.
    pub alignment: u64,
}

impl View {
    /// One of the `groups` that divide a tensor along `axis`.
    pub fn of(tensor: &Tensor, axis: usize, groups: u64, element_bytes: u64) -> Self {
        let mut sizes = tensor.sizes;
        sizes[axis] /= groups;
        Self {
            sizes,
            strides: std::array::from_fn(|i| if sizes[i] > 1 { tensor.strides[i] } else { 0 }),
            group_stride: if groups > 1 { sizes[axis] * tensor.strides[axis] } else { 0 },
            element_bytes,
            alignment: tensor.alignment,
        }
    }

    /// The stride along an axis that goes on from one group into the next.
    pub fn stride_across_groups(&self, axis: usize) -> u64 {
        if self.sizes[axis] > 1 { self.strides[axis] } else { self.group_stride }
    }

    /// The elements from the first of the first group to the last of the last, inclusive.
    pub fn span(&self, groups: u64) -> u64 {
        let last: u64 = self.sizes.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        last + (groups - 1) * self.group_stride + 1
    }

    /// Whether the channels of all groups are contiguous, and each pixel's start at a multiple of `count` elements.
    pub fn has_channel_vectors(&self, count: u64) -> bool {
        let mut strides = SPATIAL.into_iter().chain([OUTER]).map(|axis| self.strides[axis]);
        self.stride_across_groups(CHANNEL) == 1
            && self.alignment >= count * self.element_bytes
            && strides.all(|stride| stride.is_multiple_of(count))
    }

    /// Whether channels lie closer together than pixels do.
    pub fn is_channels_last(&self) -> bool {
        let stride = self.stride_across_groups(CHANNEL);
        stride > 0 && SPATIAL.iter().all(|&axis| self.sizes[axis] == 1 || stride < self.strides[axis])
    }

    pub fn elements(&self) -> u64 {
        self.sizes.iter().product()
    }

    /// The bytes that memory moves for this many groups' elements, with the gaps between them within a sector.
    pub fn bytes(&self, groups: u64) -> f64 {
        let closest = self.strides.into_iter().chain([self.group_stride]).filter(|&stride| stride > 0).min();
        let each = closest.unwrap_or(1).saturating_mul(self.element_bytes).min(SECTOR_BYTES);
        (groups * self.elements()) as f64 * each as f64
    }

    /// Whether it is contiguous along `axis`, and each such row of each group starts at a multiple of [`VECTOR_BYTES`].
    pub fn has_vectors_along(&self, axis: usize) -> bool {
        let mut others = (0..5).filter(|&i| i != axis).map(|i| self.strides[i]).chain([self.group_stride]);
        (self.sizes[axis] == 1 || self.strides[axis] == 1)
            && self.alignment >= VECTOR_BYTES
            && others.all(|stride| (stride * self.element_bytes).is_multiple_of(VECTOR_BYTES))
    }

    /// The same elements with these axes, innermost first, merged into the first, if one stride walks them all.
    pub fn merged(&self, axes: &[usize]) -> Option<Self> {
        let (mut view, mut size, mut stride) = (*self, 1, 0);
        for &axis in axes.iter().filter(|&&axis| self.sizes[axis] > 1) {
            if size == 1 {
                stride = self.strides[axis];
            } else if size * stride != self.strides[axis] {
                return None;
            }
            size *= self.sizes[axis];
            (view.sizes[axis], view.strides[axis]) = (1, 0);
        }
        (view.sizes[axes[0]], view.strides[axes[0]]) = (size, stride);
        Some(view)
    }

    /// The same, with all of an image's pixels, or a filter's taps, along the width.
    pub fn flattened(&self) -> Option<Self> {
        self.merged(&SPATIAL)
    }

    /// The same elements, with two axes exchanged.
    pub(super) fn exchanged(mut self, a: usize, b: usize) -> Self {
        self.sizes.swap(a, b);
        self.strides.swap(a, b);
        self
    }
}

//! Layouts, and the memory that a strided tensor covers.

/// The order of a packed tensor's axes in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// The logical order: NCHW, with the filter K×C/groups×spatial.
    #[default]
    ChannelsFirst,
    /// Channels innermost: NHWC, with the filter K×spatial×C/groups.
    ChannelsLast,
}

/// Whether the bytes of a tensor's elements fit an `i64`. Empty axes count as one, so that no product of some of the
/// sizes can overflow either.
pub(crate) fn count_fits(sizes: &[u64], element_bytes: usize) -> bool {
    fits(sizes.iter().try_fold(1, |product, &size| size.max(1).checked_mul(product)), element_bytes)
}

/// Whether so many elements were counted without overflow, and their bytes fit an `i64`.
pub(crate) fn fits(elements: Option<u64>, element_bytes: usize) -> bool {
    elements.is_some_and(|count| count <= i64::MAX as u64 / element_bytes as u64)
}

/// The elements from a tensor's first to its last, inclusive, unless that overflows.
pub(crate) fn span(sizes: &[u64], strides: &[u64]) -> Option<u64> {
    if sizes.contains(&0) {
        return Some(0);
    }
    sizes.iter().zip(strides).try_fold(1, |span, (size, &stride)| (size - 1).checked_mul(stride)?.checked_add(span))
}

/// False if each stride steps over all axes with smaller ones. The span must not overflow.
pub(crate) fn may_overlap(sizes: &[u64], strides: &[u64]) -> bool {
    let mut axes: Vec<_> = strides.iter().zip(sizes).filter(|&(_, &size)| size > 1).collect();
    axes.sort_unstable();
    let apart = |inner_span, (&stride, &size)| (stride >= inner_span).then(|| inner_span + stride * (size - 1));
    !sizes.contains(&0) && axes.into_iter().try_fold(1u64, apart).is_none()
}

//! The memory that a strided tensor covers.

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

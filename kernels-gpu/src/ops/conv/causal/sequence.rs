//! Where a sequence and its states lie, given offsets and slots that nothing has checked.

use super::{Params, Tensor};
use crate::prelude::*;

/// A sequence's place in the batch.
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    index: u64,
    may_have_state: bool,
    row: u64,
    start: u64,
    pub length: i64,
}

impl Sequence {
    /// A whole row of the batch or, unless that `exists`, an empty sequence.
    pub fn row(p: &Params, index: u64, exists: bool) -> Self {
        Self { index, may_have_state: exists, row: index, start: 0, length: if exists { p.length as i64 } else { 0 } }
    }

    /// One that does not `exist` is empty. Any other lies in its row, whatever the offsets hold.
    ///
    /// # Safety
    ///
    /// If it exists, `index` is that of a sequence or a margin.
    pub unsafe fn new(p: &Params, index: u64, exists: bool) -> Self {
        let row @ Self { length, .. } = Self::row(p, index, exists);
        if p.offsets.is_null() {
            return row;
        }
        let offset = |index: u64, wanted: bool| i64::from(p.offsets.offset(index).load_if(exists & wanted));
        let is_leading = index > p.sequences;
        let start = offset(index, !is_leading).max(0).min(length);
        let next = offset(if is_leading { 0 } else { index + 1 }, index != p.sequences);
        let end = if index == p.sequences { length } else { next.max(start).min(length) };
        Self { index, may_have_state: exists & (index < p.sequences), row: 0, start: start as u64, length: end - start }
    }

    /// Its part of a channel of the input, the output or a gradient of theirs.
    pub fn line<T: Pod>(&self, tensor: &Tensor, channel: u64) -> Line<T> {
        Line { exists: true, start: tensor.at(self.row, channel, self.start), stride: tensor.strides[2] }
    }

    /// A channel of its state, which exists only if the `tensor` does and has its slot.
    ///
    /// # Safety
    ///
    /// `slots` is null, or has an element for each sequence.
    pub unsafe fn state<T: Pod>(&self, p: &Params, tensor: &Tensor, slots: Global<i32>, channel: u64) -> Line<T> {
        let listed = slots.offset(self.index).load_if(self.may_have_state & !slots.is_null());
        let slot = if slots.is_null() { self.index } else { i64::from(listed) as u64 };
        let exists = self.may_have_state & tensor.exists() & (slot < p.slots);
        Line { exists, start: tensor.at(slot, channel, 0), stride: tensor.strides[2] }
    }
}

/// Evenly spaced elements.
pub(super) struct Line<T> {
    pub exists: bool,
    start: Global<T>,
    stride: u64,
}

impl<T: Pod> Line<T> {
    pub fn at(&self, index: i64) -> Global<T> {
        self.start.offset((index as u64).wrapping_mul(self.stride))
    }
}

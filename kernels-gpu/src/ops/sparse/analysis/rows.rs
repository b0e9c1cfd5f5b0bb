//! The steps that group entries by row, around a [sort](super::sort).

use core::ops::Range;

use super::{Measure, Step, partition_point};
use crate::prelude::*;

/// Is 1 if some key is less than the one before or, with minor keys, if some pair of keys is no greater than the one before.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct IsUnsorted {
    /// The keys.
    pub keys: Global<u32>,
    /// As many minor keys, or null.
    pub minor_keys: Global<u32>,
    /// Their number.
    pub len: u64,
    /// The result.
    pub result: Global<u32>,
}

impl Measure for IsUnsorted {
    fn count(&self) -> u64 {
        self.len.saturating_sub(1)
    }

    fn result(&self) -> Global<u32> {
        self.result
    }

    unsafe fn at(&self, index: u64) -> u32 {
        let has_minor = !self.minor_keys.is_null();
        let [before, after] =
            [index, index + 1].map(|at| (self.keys.offset(at).load(), self.minor_keys.offset(at).load_if(has_minor)));
        (after < before || (has_minor && after == before)).into()
    }
}

/// Finds where each key starts among sorted ones. Even if they are not sorted, the starts never fall.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FindStarts {
    /// The keys.
    pub keys: Global<u32>,
    /// For each possible key and one more, the number of keys below it.
    pub starts: Global<u32>,
    /// The number of keys.
    pub len: u32,
    /// What all keys are below.
    pub bound: u32,
}

impl Step for FindStarts {
    fn count(&self) -> u64 {
        u64::from(self.bound) + 1
    }

    unsafe fn run(&self, key: u64) {
        let is_below = |index: u32| self.keys.offset(index.into()).load() < key as u32;
        self.starts.offset(key).store(partition_point(self.len, is_below));
    }
}

/// Sets `to[i] = from[order[i]]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Permute {
    /// The elements.
    pub from: Global<u32>,
    /// Their indices in the new order.
    pub order: Global<u32>,
    /// The elements in that order.
    pub to: Global<u32>,
    /// Their number.
    pub len: u64,
}

impl Step for Permute {
    fn count(&self) -> u64 {
        self.len
    }

    unsafe fn run(&self, index: u64) {
        self.to.offset(index).store(self.from.offset(self.order.offset(index).load().into()).load());
    }
}

/// The terms of each row of a matrix, which may be made of blocks.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Spans {
    /// The first block of each row of blocks, and the one after its last.
    pub bounds: [Global<u32>; 2],
    /// The rows of a block.
    pub block_rows: Divisor,
    /// The terms that a block has in each of them.
    pub block_terms: u32,
}

impl Spans {
    /// # Safety
    ///
    /// The matrix has that row.
    pub(super) unsafe fn of(&self, row: u32) -> Range<u32> {
        let bound = |side: usize| self.bounds[side].offset(self.block_rows.div_rem(row).0.into()).load();
        bound(0) * self.block_terms..bound(1) * self.block_terms
    }
}

/// Is the number of terms in the longest row.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Longest {
    /// The rows.
    pub spans: Spans,
    /// Their number.
    pub rows: u64,
    /// The result.
    pub result: Global<u32>,
}

impl Measure for Longest {
    fn count(&self) -> u64 {
        self.rows
    }

    fn result(&self) -> Global<u32> {
        self.result
    }

    unsafe fn at(&self, row: u64) -> u32 {
        self.spans.of(row as u32).len() as u32
    }
}

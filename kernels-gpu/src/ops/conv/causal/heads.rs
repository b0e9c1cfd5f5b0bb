//! The *heads* of the sequences in a row: their first positions, whose taps reach back before their starts.

use super::Params;

/// A thread's cursor in the offsets, which only moves on. It stays within them whatever they hold.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    /// Where a sequence starts, or `i32::MAX` after the last.
    start: i32,
    /// The index of the next offset.
    next: u32,
}

impl Heads {
    /// A cursor for the positions from `first` on. It finds no head unless another launch takes them.
    ///
    /// # Safety
    ///
    /// The launch meets the contract of [`Params`].
    pub unsafe fn new(p: &Params, first: i32) -> Self {
        let (mut heads, mut end) = (Self { start: if p.splits_ends != 0 { 0 } else { i32::MAX }, next: 0 }, count(p));
        while heads.next < end {
            let middle = heads.next + (end - heads.next) / 2;
            let start = start(p, middle);
            if start <= first { heads = Self { start, next: middle + 1 } } else { end = middle }
        }
        heads
    }

    /// A bit for each of the `positions` from `first` on, which is set in a head. There are at most 16.
    ///
    /// # Safety
    ///
    /// As [`Self::new`].
    pub unsafe fn mask(&mut self, p: &Params, first: i32, positions: i32) -> u32 {
        let (history, mut mask) = (p.history as i32, 0);
        while self.start <= first - history {
            self.step(p);
        }
        let mut ahead = *self;
        while ahead.start < first + positions {
            let end = (ahead.start + history - first).max(0);
            mask |= ((1u32 << history) - 1) << end >> history;
            ahead.step(p);
        }
        mask
    }

    /// # Safety
    ///
    /// As [`Self::new`].
    unsafe fn step(&mut self, p: &Params) {
        self.start = if self.next < count(p) { start(p, self.next) } else { i32::MAX };
        self.next += 1;
    }
}

/// Offset number `index`. A negative one counts as 0, as it does in the launch that takes the heads.
///
/// # Safety
///
/// The launch meets the contract of [`Params`], and `index` is under [`count`].
unsafe fn start(p: &Params, index: u32) -> i32 {
    p.offsets.offset(index.into()).load().max(0)
}

fn count(p: &Params) -> u32 {
    if p.offsets.is_null() { 0 } else { p.sequences as u32 + 1 }
}

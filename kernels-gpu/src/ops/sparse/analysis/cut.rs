//! The steps that cut rows into [segments](crate::ops::sparse::segments).
//!
//! Each row's segments are counted, and the counts [scanned](super::scan). A thread then finds the row of its segment by
//! bisection, so a hub's pieces are written in parallel. Tables may be longer than needed, and end in padding.

use core::ops::Range;

use super::rows::Spans;
use super::{Step, partition_point};
use crate::ops::sparse::segments::Segment;
use crate::prelude::*;

/// Segments whose lengths round up to the same multiple of this take the same number of loop iterations.
pub const LENGTH_GRAIN: u32 = 4;

/// What is counted for each row.
#[derive(Clone, Copy, Debug)]
pub enum Counted {
    /// Its own segments. An empty row that has no earlier ones gets one, which writes its zeros.
    Segments,
    /// Its slots: none, unless it has several segments of either kind.
    Slots,
    /// 1 if it has slots.
    CutRows,
}

/// Rows, and how they are cut. As a step, it writes the counts.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cutter {
    /// The rows' own terms.
    pub own: Spans,
    /// Those of another launch, whose segments take a row's first slots. The bounds are null if there is none.
    pub earlier: Spans,
    /// A list of `rows + 1` for each kind that is [`Counted`]. The other steps need them as prefix sums.
    pub counts: Global<u32>,
    /// The number of rows, which is under 2³¹.
    pub rows: u64,
    /// The most terms in an own segment, and in an earlier one.
    pub lengths: [u32; 2],
}

impl Step for Cutter {
    fn count(&self) -> u64 {
        self.rows
    }

    unsafe fn run(&self, row: u64) {
        let (row, earlier) = (row as u32, self.earlier_segments(row as u32));
        let own = (self.own.of(row).len() as u32).div_ceil(self.lengths[0]).max((earlier == 0).into());
        let is_cut = own + earlier > 1;
        self.counter(Counted::Segments, row).store(own);
        self.counter(Counted::Slots, row).store(if is_cut { own + earlier } else { 0 });
        self.counter(Counted::CutRows, row).store(is_cut.into());
    }
}

/// # Safety
///
/// For each unsafe method: the arrays are as the fields describe them, and a row exists.
#[expect(clippy::missing_safety_doc, reason = "the block states one contract for all")]
impl Cutter {
    fn counter(&self, kind: Counted, row: u32) -> Global<u32> {
        self.counts.offset(kind as u64 * (self.rows + 1) + u64::from(row))
    }

    unsafe fn earlier_segments(&self, row: u32) -> u32 {
        if self.earlier.bounds[0].is_null() { 0 } else { (self.earlier.of(row).len() as u32).div_ceil(self.lengths[1]) }
    }

    unsafe fn slots(&self, row: u32) -> Range<u32> {
        self.counter(Counted::Slots, row).load()..self.counter(Counted::Slots, row + 1).load()
    }

    /// The row that has the thing of this `kind` with this `index`, and its index within the row. None past the last.
    unsafe fn find(&self, kind: Counted, index: u32) -> Option<(u32, u32)> {
        let row = partition_point(self.rows as u32, |row| self.counter(kind, row + 1).load() <= index);
        (row < self.rows as u32).then(|| (row, index - self.counter(kind, row).load()))
    }

    /// A row's own segment number `piece`.
    unsafe fn segment(&self, row: u32, piece: u32, slot: u32) -> Segment {
        let (terms, length) = (self.own.of(row), self.lengths[0]);
        let start = terms.start + piece * length;
        Segment { row, start, end: start + length.min(terms.end - start), slot }
    }
}

/// Gives each segment, in order of row, the key to sort it by.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RankSegments {
    /// The rows.
    pub cutter: Cutter,
    /// The keys.
    pub keys: Global<u32>,
    /// Their number.
    pub len: u32,
    /// If 0, a key is the segment's index in its row. Otherwise it is this minus the segment's length in grains.
    pub most_grains: u32,
}

impl Step for RankSegments {
    fn count(&self) -> u64 {
        self.len.into()
    }

    unsafe fn run(&self, index: u64) {
        let key = self.cutter.find(Counted::Segments, index as u32).map_or(self.most_grains, |(row, piece)| {
            let Segment { start, end, .. } = self.cutter.segment(row, piece, Segment::WHOLE);
            if self.most_grains == 0 { piece } else { self.most_grains - (end - start).div_ceil(LENGTH_GRAIN) }
        });
        self.keys.offset(index).store(key);
    }
}

/// Writes segments in a given order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListSegments {
    /// The rows.
    pub cutter: Cutter,
    /// Each one's index in order of row.
    pub order: Global<u32>,
    /// The segments.
    pub segments: Global<Segment>,
    /// Their number.
    pub len: u32,
    /// If 0, the pieces of a row get no slots.
    pub has_slots: u32,
}

impl Step for ListSegments {
    fn count(&self) -> u64 {
        self.len.into()
    }

    unsafe fn run(&self, index: u64) {
        let cutter = &self.cutter;
        let segment = cutter.find(Counted::Segments, self.order.offset(index).load()).map(|(row, piece)| {
            let slots = cutter.slots(row);
            let is_whole = slots.is_empty() || self.has_slots == 0;
            let slot = if is_whole { Segment::WHOLE } else { slots.start + cutter.earlier_segments(row) + piece };
            cutter.segment(row, piece, slot)
        });
        self.segments.offset(index).store(segment.unwrap_or(Segment::PADDING));
    }
}

/// Writes the tables of the rows that are cut.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListPieces {
    /// The rows.
    pub cutter: Cutter,
    /// The segment of each slot, which is empty for an earlier one.
    pub pieces: Global<Segment>,
    /// The slots of each such row.
    pub cut_rows: Global<Segment>,
    /// The lengths of those two.
    pub lens: [u32; 2],
}

impl Step for ListPieces {
    fn count(&self) -> u64 {
        self.lens[0].max(self.lens[1]).into()
    }

    unsafe fn run(&self, index: u64) {
        let (cutter, slot) = (&self.cutter, index as u32);
        if slot < self.lens[0] {
            let piece = cutter.find(Counted::Slots, slot).map(|(row, piece)| {
                let earlier = Segment { row, start: 0, end: 0, slot };
                piece.checked_sub(cutter.earlier_segments(row)).map_or(earlier, |own| cutter.segment(row, own, slot))
            });
            self.pieces.offset(index).store(piece.unwrap_or(Segment::PADDING));
        }
        if slot < self.lens[1] {
            let cut_row = cutter.find(Counted::CutRows, slot).map(|(row, _)| {
                let Range { start, end } = cutter.slots(row);
                Segment { row, start, end, slot: Segment::WHOLE }
            });
            self.cut_rows.offset(index).store(cut_row.unwrap_or(Segment::PADDING));
        }
    }
}

/// Writes each row's first slot, or [`Segment::WHOLE`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListFirstSlots {
    /// The rows.
    pub cutter: Cutter,
    /// An element for each.
    pub first_slots: Global<u32>,
}

impl Step for ListFirstSlots {
    fn count(&self) -> u64 {
        self.cutter.rows
    }

    unsafe fn run(&self, row: u64) {
        let slots = self.cutter.slots(row as u32);
        self.first_slots.offset(row).store(if slots.is_empty() { Segment::WHOLE } else { slots.start });
    }
}

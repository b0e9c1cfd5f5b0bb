//! Cuts a sparse matrix's rows into segments of bounded length, on the device.

use warpweft_kernels::ops::sparse::analysis::cut::{
    Counted, Cutter, LENGTH_GRAIN, ListFirstSlots, ListPieces, ListSegments, RankSegments,
};
use warpweft_kernels::ops::sparse::analysis::rows::{self, Longest};
use warpweft_kernels::ops::sparse::segments::Segment;

use super::analysis::Analysis;
use super::sort::Sorted;
use super::tables::Table;
use crate::prelude::*;

/// The most segments or slots, so that no index of one is [`Segment::WHOLE`].
const MOST_SEGMENTS: u64 = u32::MAX as u64 - 1;

/// The terms of each row of a matrix.
#[derive(Clone, Debug)]
pub(super) struct Spans {
    pub rows: u32,
    /// The first block of each row of blocks, and then from index `ends` on the block after the last of each.
    pub bounds: Table,
    pub ends: u64,
    /// The rows of a block, and its terms in each.
    pub block: [u32; 2],
}

impl Spans {
    /// Row `i` has the terms `starts[i]..starts[i + 1]`.
    pub fn new(starts: Table) -> Self {
        Self { rows: starts.count::<u32>() as u32 - 1, bounds: starts, ends: 1, block: [1, 1] }
    }

    /// The terms of the longest row. Waits for the stream.
    pub fn longest(&self, analysis: &mut Analysis) -> Result<u32> {
        let (spans, rows) = (self.read(analysis), self.rows.into());
        // SAFETY: the table has the bounds of each row.
        unsafe { analysis.maximum(|result| Longest { spans, rows, result }) }
    }

    fn read(&self, analysis: &mut Analysis) -> rows::Spans {
        let (first, [block_rows, block_terms]) = (analysis.read(&self.bounds), self.block);
        rows::Spans { bounds: [first, first.offset(self.ends)], block_rows: Divisor::new(block_rows), block_terms }
    }
}

/// The lengths of a [`Cut`]'s tables.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    segments: u64,
    pub slots: u64,
    cut_rows: u64,
}

impl Sizes {
    /// Those that suffice for so many `rows` with so many `terms` in all, wherever they lie, in segments of a `length`.
    pub fn at_most(rows: u32, terms: u64, length: u32) -> Self {
        let (rows, length) = (u64::from(rows), u64::from(length));
        let (extra, cut_rows) = (terms.saturating_sub(1) / length, rows.min(terms / (length + 1)));
        Self { segments: rows + extra, slots: extra + cut_rows, cut_rows }
    }
}

/// Rows in segments. Each table may end in [padding](Segment::PADDING).
#[derive(Debug)]
pub(crate) struct Cut {
    /// What the first launch sums: longest first, and in order of row among equals.
    pub segments: Table,
    /// Those of the rows that were cut, by slot.
    pub pieces: Table,
    /// What the second launch adds up: the partials of each row that was cut.
    pub cut_rows: Table,
}

/// Rows whose segments have been counted.
pub(super) struct Counts<'a> {
    analysis: &'a mut Analysis,
    cutter: Cutter,
    counts: Table,
}

impl<'a> Counts<'a> {
    /// Cuts the `own` terms to a length. Another launch may have `earlier` segments of the same rows, which take their
    /// first slots.
    pub fn new(analysis: &'a mut Analysis, own: (&Spans, u32), earlier: Option<(&Spans, u32)>) -> Result<Self> {
        const LISTS: u32 = Counted::CutRows as u32 + 1;
        let rows = u64::from(own.0.rows);
        let counts = analysis.table("counts of segments", u64::from(LISTS) * (rows + 1))?;
        let cutter = Cutter {
            own: own.0.read(analysis),
            earlier: earlier.map_or(rows::Spans::zeroed(), |(spans, _)| spans.read(analysis)),
            counts: counts.address(),
            rows,
            lengths: [own.1, earlier.map_or(0, |(_, length)| length)],
        };
        // SAFETY: the spans have each row, and the table has its three counts.
        unsafe { analysis.run(&cutter) }?;
        analysis.scan(&counts, LISTS).map(|()| Self { analysis, cutter, counts })
    }

    /// The exact sizes, which saturate at `u32::MAX`. Waits for the stream.
    pub fn sizes(&self) -> Result<Sizes> {
        let total =
            |kind| self.analysis.word(&self.counts, (kind as u64 + 1) * (self.cutter.rows + 1) - 1).map(u64::from);
        Ok(Sizes {
            segments: total(Counted::Segments)?,
            slots: total(Counted::Slots)?,
            cut_rows: total(Counted::CutRows)?,
        })
    }

    /// The tables, in `sizes` that suffice.
    pub fn cut(&mut self, sizes: Sizes) -> Result<Cut> {
        let most_grains = self.cutter.lengths[0].div_ceil(LENGTH_GRAIN);
        let sorted = self.sort(sizes, most_grains, most_grains)?;
        let segments = self.segments(sorted.order.address(), sizes.segments as u32, true)?;
        let (pieces, cut_rows) = (self.table("pieces", sizes.slots)?, self.table("cut rows", sizes.cut_rows)?);
        let (cutter, lens) = (self.cutter, [sizes.slots as u32, sizes.cut_rows as u32]);
        // SAFETY: the counts have been scanned, and both tables have those lengths.
        unsafe {
            self.analysis.run(&ListPieces { cutter, pieces: pieces.address(), cut_rows: cut_rows.address(), lens })
        }?;
        Ok(Cut { segments, pieces, cut_rows })
    }

    /// Segments without slots, for so many `rounds` of launches that each add one more segment of each long row to the
    /// output. Waits for the stream.
    pub fn rounds(&mut self, rounds: u32) -> Result<Vec<Table>> {
        let sizes = self.sizes()?;
        let sorted = self.sort(sizes, 0, rounds - 1)?;
        let starts = self.analysis.starts(&sorted.keys, sizes.segments as u32, rounds)?;
        let (starts, order) = (self.analysis.download::<u32>(&starts, rounds as usize + 1)?, sorted.order.address());
        starts
            .windows(2)
            .map(|round| self.segments(order.offset(round[0].into()), round[1] - round[0], false))
            .collect()
    }

    /// Each row's first slot, or [`Segment::WHOLE`].
    pub fn first_slots(&mut self) -> Result<Table> {
        let table = self.analysis.table("first slots", self.cutter.rows)?;
        // SAFETY: the counts have been scanned, and the table has an element for each row.
        unsafe { self.analysis.run(&ListFirstSlots { cutter: self.cutter, first_slots: table.address() }) }
            .map(|()| table)
    }

    /// Sorts the segments by [their keys](RankSegments), none of which is over `most`.
    fn sort(&mut self, Sizes { segments, slots, .. }: Sizes, most_grains: u32, most: u32) -> Result<Sorted> {
        require!(segments.max(slots) <= MOST_SEGMENTS, "the problem is too large: its rows have over 2³² − 2 segments");
        let (keys, len) = (self.analysis.table("keys of segments", segments)?, segments as u32);
        // SAFETY: the counts have been scanned, and the table has that length.
        unsafe { self.analysis.run(&RankSegments { cutter: self.cutter, keys: keys.address(), len, most_grains }) }?;
        self.analysis.sort(&keys, len, most)
    }

    /// The table of the segments that `len` indices of a sort's `order` stand for.
    fn segments(&mut self, order: Global<u32>, len: u32, has_slots: bool) -> Result<Table> {
        let (table, cutter, has_slots) = (self.table("segments", len.into())?, self.cutter, has_slots.into());
        // SAFETY: the counts have been scanned, and both arrays have that length.
        unsafe { self.analysis.run(&ListSegments { cutter, order, segments: table.address(), len, has_slots }) }?;
        Ok(table)
    }

    fn table(&mut self, name: &'static str, segments: u64) -> Result<Table> {
        self.analysis.table(name, segments * (size_of::<Segment>() / 4) as u64)
    }
}

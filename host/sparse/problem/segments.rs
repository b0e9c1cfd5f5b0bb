//! Cuts a sparse matrix's rows into segments of bounded length.

use std::ops::Range;

use warpweft_kernels::ops::sparse::segments::Segment;

use crate::Result;
use crate::sparse::problem::grouping::Grouping;
use crate::sparse::problem::scratch;

/// Segments whose lengths round up to the same multiple of this take the same number of loop iterations.
const LENGTH_GRAIN: u32 = 4;

/// The terms of each row of a matrix.
pub(crate) trait Spans {
    /// The number of rows.
    fn height(&self) -> u32;

    fn span(&self, row: u32) -> Range<u32>;
}

/// Row `i` has the terms `self[i]..self[i + 1]`.
impl Spans for Vec<u32> {
    fn height(&self) -> u32 {
        self.len() as u32 - 1
    }

    fn span(&self, row: u32) -> Range<u32> {
        self[row as usize]..self[row as usize + 1]
    }
}

pub(crate) struct Segments {
    /// What the first launch sums: longest first, and in order of row among equals.
    pub segments: Vec<Segment>,
    /// Those of the rows that were cut, by slot.
    pub pieces: Vec<Segment>,
    /// What the second launch adds up: the partials of each row that was cut.
    pub cut_rows: Vec<Segment>,
}

impl Segments {
    /// No segment is longer than `longest`, which is at least 2.
    pub fn new(rows: &impl Spans, longest: u32) -> Result<Self> {
        Self::after(rows, longest, |_| 0)
    }

    /// As [`Self::new`], where another launch has so many `earlier` segments of each row, which take its first slots.
    pub fn after(rows: &impl Spans, longest: u32, earlier: impl Fn(u32) -> u32 + Copy) -> Result<Self> {
        let (mut segments, mut pieces, mut cut_rows) = (Vec::new(), Vec::new(), Vec::new());
        scratch::reserve(&mut segments, cut(rows, longest).map(|row| row.len()).sum())?;
        scratch::reserve(&mut pieces, Self::slots(rows, longest, earlier) as usize)?;
        for (row, of_row) in (0..).zip(cut(rows, longest)) {
            let (earlier, start) = (earlier(row), pieces.len() as u32);
            let own = of_row.take(own_count(rows, longest, row, earlier) as usize);
            if earlier as usize + own.len() == 1 {
                segments.extend(own);
                continue;
            }
            pieces.extend((start..start + earlier).map(|slot| Segment { row, start: 0, end: 0, slot }));
            pieces.extend(own.zip(start + earlier..).map(|(segment, slot)| Segment { slot, ..segment }));
            segments.extend(&pieces[(start + earlier) as usize..]);
            scratch::reserve(&mut cut_rows, 1)?;
            cut_rows.push(Segment { row, start, end: pieces.len() as u32, slot: Segment::WHOLE });
        }
        Ok(Self { segments: longest_first(segments, longest)?, pieces, cut_rows })
    }

    /// The slots for partials that [`Self::after`] uses.
    pub fn slots(rows: &impl Spans, longest: u32, earlier: impl Fn(u32) -> u32) -> u64 {
        let counts = (0..rows.height()).map(|row| earlier(row) + own_count(rows, longest, row, earlier(row)));
        counts.filter(|&count| count > 1).map(u64::from).sum()
    }
}

/// The segments of a row besides its `earlier` ones. An empty row that has none of those gets one, which writes its zeros.
fn own_count(rows: &impl Spans, longest: u32, row: u32, earlier: u32) -> u32 {
    (rows.span(row).len() as u32).div_ceil(longest).max((earlier == 0).into())
}

/// Segments without slots, for launches that each add one more segment of each long row to the output.
pub(crate) fn in_rounds(rows: &impl Spans, longest: u32) -> Result<Vec<Vec<Segment>>> {
    let mut rounds: Vec<Vec<Segment>> = Vec::new();
    for (round, segment) in cut(rows, longest).flat_map(Iterator::enumerate) {
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        scratch::reserve(&mut rounds[round], 1)?;
        rounds[round].push(segment);
    }
    Ok(rounds)
}

/// The segments of each row, without slots. An empty row has one.
fn cut(rows: &impl Spans, longest: u32) -> impl Iterator<Item = impl ExactSizeIterator<Item = Segment>> + Clone {
    (0..rows.height()).map(move |row| {
        let Range { start: first, end } = rows.span(row);
        let starts = (0..(end - first).div_ceil(longest).max(1)).map(move |index| first + index * longest);
        starts.map(move |start| Segment { row, start, end: start + longest.min(end - start), slot: Segment::WHOLE })
    })
}

fn longest_first(segments: Vec<Segment>, longest: u32) -> Result<Vec<Segment>> {
    let classes = longest.div_ceil(LENGTH_GRAIN);
    let shortness = |segment: Segment| classes - (segment.end - segment.start).div_ceil(LENGTH_GRAIN);
    match Grouping::new(&segments, classes as usize + 1, shortness)?.order {
        Some(order) => scratch::collect(order.len(), order.iter().map(|&index| segments[index as usize])),
        None => Ok(segments),
    }
}

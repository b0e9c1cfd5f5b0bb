//! Cuts a sparse matrix's rows into segments of bounded length.

use warpweft_kernels::ops::sparse::segments::Segment;

use crate::Result;
use crate::sparse::problem::grouping::Grouping;
use crate::sparse::problem::scratch;

/// Segments whose lengths round up to the same multiple of this take the same number of loop iterations.
const LENGTH_GRAIN: u32 = 4;

pub(crate) struct Segments {
    /// What the first launch sums: longest first, and in order of row among equals.
    pub segments: Vec<Segment>,
    /// Those of the rows that were cut, by slot.
    pub pieces: Vec<Segment>,
    /// What the second launch adds up: the partials of each row that was cut.
    pub cut_rows: Vec<Segment>,
}

impl Segments {
    /// Row `i` has the entries `starts[i]..starts[i + 1]`. No segment is longer than `longest`, which is at least 2.
    pub fn new(starts: &[u32], longest: u32) -> Result<Self> {
        let (mut segments, mut cut_rows, mut slots) = (Vec::new(), Vec::new(), 0u32);
        let counts = cut(starts, longest).map(|row| row.len());
        scratch::reserve(&mut segments, counts.clone().sum())?;
        scratch::reserve(&mut cut_rows, counts.filter(|&count| count > 1).count())?;
        for (row, of_row) in (0..).zip(cut(starts, longest)) {
            if of_row.len() == 1 {
                segments.extend(of_row);
            } else {
                let (start, end) = (slots, slots + of_row.len() as u32);
                segments.extend(of_row.zip(start..).map(|(segment, slot)| Segment { slot, ..segment }));
                cut_rows.push(Segment { row, start, end, slot: Segment::WHOLE });
                slots = end;
            }
        }
        let pieces = scratch::collect(slots as usize, segments.iter().copied().filter(|it| it.slot != Segment::WHOLE))?;
        Ok(Self { segments: longest_first(segments, longest)?, pieces, cut_rows })
    }

    /// The slots for partials that [`Self::new`] uses.
    pub fn slots(starts: &[u32], longest: u32) -> u64 {
        cut(starts, longest).map(|row| row.len() as u64).filter(|&count| count > 1).sum()
    }
}

/// Segments without slots, for launches that each add one more segment of each long row to the output.
pub(crate) fn in_rounds(starts: &[u32], longest: u32) -> Result<Vec<Vec<Segment>>> {
    let mut rounds: Vec<Vec<Segment>> = Vec::new();
    for (round, segment) in cut(starts, longest).flat_map(Iterator::enumerate) {
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        scratch::reserve(&mut rounds[round], 1)?;
        rounds[round].push(segment);
    }
    Ok(rounds)
}

/// The segments of each row, without slots. An empty row has one.
fn cut(starts: &[u32], longest: u32) -> impl Iterator<Item = impl ExactSizeIterator<Item = Segment>> + Clone {
    (0..).zip(starts.array_windows()).map(move |(row, &[first, end])| {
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

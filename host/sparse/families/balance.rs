//! Spreading a pattern's rows evenly over the device: where to cut them, and how subwarps take the segments.

use warpweft_kernels::ops::sparse::segments::{Segment, Subwarps};

use crate::prelude::*;
use crate::sparse::problem::rows::Rows;
use crate::sparse::problem::tables::Table;

/// The most terms that a thread adds in one chain, where the result is as precise as the sum.
pub(crate) const MAX_CHAIN: u32 = 1 << 12;
/// The shortest length that rows are cut to.
pub(crate) const MIN_SEGMENT: u32 = 8;
/// The entries that a thread sums in the time of a second launch.
pub(crate) const SECOND_LAUNCH_ENTRIES: f64 = 28.0;

/// The length to cut rows to, of which the longest has so many entries. A segment much longer than a thread's `share` of
/// entries holds the launch up at its end, and shorter ones leave more partials.
pub(crate) fn balanced_length(longest_row: u32, share: f64) -> u32 {
    /// Starting a segment and storing its partials take about as long as so many entries.
    const OVERHEAD_ENTRIES: f64 = 5.0;
    const LONGEST: u32 = 512;
    let length = ((share + OVERHEAD_ENTRIES) as u32).clamp(MIN_SEGMENT, LONGEST).next_multiple_of(4);
    let stays_whole = f64::from(longest_row) <= (2.0 * share + SECOND_LAUNCH_ENTRIES).min(LONGEST.into());
    if stays_whole { longest_row.max(length) } else { length }
}

/// The same where one thread merges all partials of a row, which for the longest should take no longer than a segment.
pub(crate) fn length_for_serial_merge(rows: &Rows, share: f64) -> u32 {
    /// The partials that a thread adds in the time of one entry, as it has that many times the loads in flight.
    const PARTIALS_AN_ENTRY: u32 = 4;
    let for_longest = rows.known_longest().map_or(0, |longest| (longest / PARTIALS_AN_ENTRY).isqrt().min(MAX_CHAIN));
    balanced_length(rows.longest, share).max(for_longest.next_multiple_of(4))
}

/// Doubles a `length` of segments until their number of slots `fits`, as none always does. Returns both.
pub(crate) fn fitting_length(rows: &Rows, length: u32, fits: impl Fn(u64) -> bool) -> Result<(u32, u64)> {
    let mut length = length.max(rows.least_length());
    loop {
        match rows.slots(length)? {
            slots if slots == 0 || fits(slots) => return Ok((length.min(rows.longest.max(MIN_SEGMENT)), slots)),
            _ => length = length.saturating_mul(2),
        }
    }
}

/// How the subwarps of a launch take segments and heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spread {
    heads: u32,
    heads_together: u32,
    lanes: u32,
}

impl Spread {
    /// The heads take a segment together until they fill a warp, which then reads each index once and never diverges.
    /// Other heads follow later, so that the cache holds the operands of fewer at a time.
    pub fn new(heads: u32, lanes: u32) -> Self {
        let fills_a_warp = LANES.div_ceil(lanes)..=2 * LANES;
        let divisor = fills_a_warp.into_iter().find(|&count| heads.is_multiple_of(count));
        Self { heads, heads_together: divisor.unwrap_or(heads), lanes }
    }

    /// The same, with one head after another.
    pub fn head_by_head(self) -> Self {
        Self { heads_together: 1, ..self }
    }

    /// A launch of this kernel over a table of `segments`.
    pub fn over(self, segments: &Table, entry: &'static Entry) -> Result<Launch> {
        let (count, Self { heads, lanes, .. }) = (segments.count::<Segment>(), self);
        let most_items = u64::from(Divisor::MAX - entry.threads);
        let together = if count * u64::from(self.heads_together) <= most_items { self.heads_together } else { 1 };
        let group_items = count * u64::from(together);
        let group_blocks = (group_items * u64::from(lanes)).div_ceil(entry.threads.into());
        let blocks = group_blocks * u64::from(heads / together);
        require!(
            group_items <= most_items && blocks.max(group_blocks) <= Grid::MAX_BLOCKS.into(),
            "the problem is too large: {count} segments of rows in {heads} heads do not fit in one launch"
        );
        let work = Subwarps {
            segments: segments.address(),
            heads_together: Divisor::new(together),
            group_blocks: Divisor::new(group_blocks.max(1) as u32),
            group_items: group_items as u32,
            lane_bits: lanes.ilog2(),
            heads,
            padding: 0,
        };
        Ok(Launch { entry, work, blocks: blocks as u32 })
    }
}

/// A kernel, and the items of its subwarps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub entry: &'static Entry,
    pub work: Subwarps,
    blocks: u32,
}

impl Launch {
    /// The kernel, unless there are no items.
    pub fn kernel(&self) -> Option<&'static Entry> {
        (self.blocks > 0).then_some(self.entry)
    }

    /// Enqueues it, unless there are no items.
    ///
    /// # Safety
    ///
    /// `params` have its work and meet its kernel's contract, and all that they point to lives until it has run.
    pub unsafe fn enqueue<P: Pod>(&self, queue: &Queue<'_>, params: &P) -> Result<()> {
        // SAFETY: the caller's contract, and the grid has a subwarp for each item.
        self.kernel().map_or(Ok(()), |entry| unsafe { queue.launch(entry, Grid::of(self.blocks), params) })
    }
}

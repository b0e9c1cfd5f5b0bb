//! The loop of every pass: it gathers two rows for each entry of a segment, and computes the entry's score.

use super::Params;
use super::fragment::{Fragment, Matrix, Sums};
use super::indexing::Indexing;
use crate::ops::sparse::segments::{Item, Segment, Terms};
use crate::prelude::*;

/// `B` entries whose loads were in flight together. Every lane of the subwarp has the same numbers.
pub(super) struct Entries<T, const N: usize, const LOADS: usize, const B: usize> {
    /// Their positions in the pattern, if anything depends on those.
    positions: [u32; B],
    /// Only so many lie before the segment's end.
    count: u32,
    /// The lane's part of each one's row in the two gathered operands.
    pub rows: [[Fragment<T, N, LOADS>; B]; 2],
    /// −∞ past the segment's end.
    pub scores: [f32; B],
    /// The derivative of each score by its bias.
    pub slopes: [f32; B],
    /// The factor by which dropout multiplies each weight.
    pub kept: [f32; B],
}

/// The heads that one pass over a segment reads.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    /// That of the scores.
    pub query: u32,
    /// That of the gathered operands.
    pub gathered: u32,
}

/// The start of a pass over a segment: the sources of its first `B` entries, whose loads may still be in flight.
pub(super) struct Start<I, const B: usize> {
    indexing: I,
    sources: [u32; B],
}

impl<I: Indexing, const B: usize> Start<I, B> {
    /// # Safety
    ///
    /// The contract of [`Params`] holds.
    pub unsafe fn new(p: &Params, item: &Item) -> Self {
        let indexing = I::new(p, item);
        Self { sources: indexing.sources(p, Terms::until(item.segment.start, item.segment.end)), indexing }
    }
}

impl<T: Packed, const N: usize, const LOADS: usize, const B: usize> Entries<T, N, LOADS, B> {
    /// Visits the entries of an item's segment in order. `own` is its row of Q or K.
    ///
    /// `also_gather` is given the entries' rows in the gathered operands and their count, and `visit` gets what it has loaded.
    ///
    /// # Safety
    ///
    /// Collective over the warp, which makes as many visits as its longest segment needs. The contract of [`Params`]
    /// holds, and the start is the item's.
    pub unsafe fn each<I: Indexing, X>(
        p: &Params,
        item: &Item,
        Start { indexing, mut sources }: Start<I, B>,
        heads: Heads,
        own: &Sums<N, LOADS>,
        also_gather: impl Fn([u32; B], u32) -> X,
        mut visit: impl FnMut(&Self, X),
    ) {
        let scored = Matrix::<T, N, LOADS>::new::<0>(p, &p.gathered[0], heads.gathered, item);
        let weighted = Matrix::<T, N, LOADS>::new::<1>(p, &p.gathered[1], heads.gathered, item);
        let (dropout, Segment { start: mut first, end, .. }) =
            (p.dropout.in_head(p.first_head + heads.query), item.segment);
        while warp::ballot(first < end) != 0 {
            let (positions, count) = (indexing.positions(p, Terms::until(first, end)), end - first);
            let rows = [scored.gather(sources, count), weighted.gather(sources, count)];
            let others = also_gather(sources, count);
            // The next indices arrive with these rows, so an iteration waits for memory once.
            first = end.min(first + B as u32);
            sources = indexing.sources(p, Terms::until(first, end));

            let (scores, slopes) = Self::scores(p, item, heads.query, own, &rows[0], (positions, count));
            visit(&Self { positions, count, rows, scores, slopes, kept: dropout(positions) }, others);
        }
    }

    /// The scores, and their derivatives by the bias.
    ///
    /// # Safety
    ///
    /// As [`Self::each`].
    unsafe fn scores(
        p: &Params,
        item: &Item,
        head: u32,
        own: &Sums<N, LOADS>,
        rows: &[Fragment<T, N, LOADS>; B],
        (positions, count): ([u32; B], u32),
    ) -> ([f32; B], [f32; B]) {
        let (mut scores, mut slopes) = ([0.0; B], [1.0; B]);
        if !p.bias.data.is_null() {
            scores = p.bias.load_each::<T, B>(head, positions, count);
        }
        if p.additive != 0 {
            for i in 0..B {
                let sum = p.scale.fma(own.0[0][0] + rows[i].scalar(), scores[i]);
                // A bias of −∞ masks its entry whatever the slope.
                slopes[i] = if (f32::MIN..=0.0).contains(&sum) { p.negative_slope } else { 1.0 };
                scores[i] = sum * slopes[i];
            }
        } else {
            let dots = item.all_reduce::<f32, B>(array::from_fn(|i| own.dot(rows[i].widen())), |a, b| a + b);
            scores = array::from_fn(|i| p.scale.fma(dots[i], scores[i]));
        }
        (array::from_fn(|i| if (i as u32) < count { scores[i] } else { f32::NEG_INFINITY }), slopes)
    }

    /// Has the subwarp's first lane store a value for each entry, as `V` or as its accumulator, if those are wanted.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and no other subwarp has these entries in this head.
    pub unsafe fn store<V: Packed>(&self, p: &Params, item: &Item, values: [f32; B]) {
        if !p.by_entry.data.is_null() {
            let count = if item.lane == 0 { self.count } else { 0 };
            p.by_entry.store_each::<V, B>(item.head, self.positions, count, values);
        }
    }
}

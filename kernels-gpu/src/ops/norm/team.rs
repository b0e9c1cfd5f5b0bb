//! Merging many partials into one, in a fixed order.

use super::{Pass, THREADS, gather};
use crate::prelude::*;

/// Neighbouring lanes of a warp that merge one total. Their number is a power of two.
pub(super) struct Team {
    /// Its index in the block.
    pub index: u32,
    lane: u32,
    lanes: u32,
}

impl Team {
    /// This thread's, where each has 2 to this power of lanes.
    pub fn of_size(lanes_log2: u32) -> Self {
        let (thread, lanes) = (thread::thread_idx_x(), 1 << lanes_log2);
        Self { index: thread >> lanes_log2, lane: thread & (lanes - 1), lanes }
    }

    /// This thread's, in a block that merges so many `totals`, at most one a thread, of up to so many `terms` each.
    pub fn for_totals(totals: u32, terms: u32) -> Self {
        let log2_up = |count: u32| u32::BITS - (count - 1).leading_zeros();
        Self::of_size((THREADS.ilog2() - log2_up(totals)).min(log2_up(terms)).min(LANES.ilog2()))
    }

    /// The total of the team's `terms`, for its first lane, unless the team is not `wanted`. A lane has `BATCH` of them
    /// in flight.
    ///
    /// # Safety
    ///
    /// Collective over the warp. There are under 2³¹ terms.
    pub unsafe fn merge<T: Element, P: Pass<T>, const BATCH: usize>(
        &self,
        wanted: bool,
        terms: u32,
        term: impl Fn(u32) -> P::Partial,
    ) -> Option<P::Partial> {
        let (mut total, mut next) = (P::Partial::zeroed(), if wanted { self.lane } else { terms });
        while next < terms {
            let mut batch = [total; BATCH];
            for i in 0..BATCH {
                batch[i] = term((next + i as u32 * self.lanes).min(terms - 1));
            }
            for i in 0..BATCH {
                if next < terms {
                    total = P::merge(total, batch[i]);
                }
                next += self.lanes;
            }
        }
        let mut distance = 1;
        while distance < self.lanes {
            total = P::merge(total, gather(|i| total.as_ref()[i as usize].shuffle_xor(distance)));
            distance *= 2;
        }
        (wanted && self.lane == 0).then_some(total)
    }
}

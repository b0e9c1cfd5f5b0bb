//! Finds two threads of a block that access the same byte, one of them to write it, with no barrier in between.
//!
//! It reports no race that is not one. To that end, any barrier or `mbarrier` of the block counts as ordering all of its
//! threads, though it may order only some. A warp's own barrier orders its lanes.

use std::collections::HashMap;

use super::{Access, LANES, Machine, shared::pieces};
use crate::fault::fault;
use crate::source::{self, Line};

/// The memory that an address is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Global,
    Shared,
}

/// A block's accesses since its last barrier: the reads and the writes of each chunk.
pub(super) type Accesses = HashMap<(Space, u64), [Vec<Record>; 2]>;

/// One access to a chunk.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Record {
    thread: usize,
    /// The barriers that its warp had passed.
    warp_syncs: u64,
    /// A bit for each byte.
    mask: u16,
    line: Line,
}

impl Record {
    fn races_with(&self, other: &Self) -> bool {
        let is_ordered = self.thread / LANES == other.thread / LANES && self.warp_syncs != other.warp_syncs;
        self.mask & other.mask != 0 && self.thread != other.thread && !is_ordered
    }
}

impl Machine {
    /// Whether the launch [is thorough](crate::Launch::is_thorough).
    #[inline]
    pub(super) fn is_thorough(&self) -> bool {
        self.blocks[self.rank].accesses.is_some()
    }

    /// Faults if the running thread's access races with an earlier one. In shared memory, `address` is an offset.
    #[inline]
    pub fn check_for_race(&mut self, space: Space, address: u64, bytes: u32, access: Access) {
        if self.is_thorough() {
            pieces(address, bytes).for_each(|(start, mask)| self.record(space, start, mask, access));
        }
    }

    fn record(&mut self, space: Space, address: u64, mask: u16, access: Access) {
        let (thread, warp_syncs) = (self.thread_in_block() as usize, self.warp().syncs);
        let own = Record { thread, warp_syncs, mask, line: source::line() };
        let Some(accesses) = &mut self.block().accesses else { return };
        let [reads, writes] = accesses.entry((space, address / u64::from(super::CHUNK_BYTES))).or_default();
        let rival = |records: &[Record], verb| records.iter().find(|it| it.races_with(&own)).map(|&it| (it, verb));
        let (verb, rival, records) = match access {
            Access::Read => ("reads", rival(writes, "wrote"), reads),
            Access::Write => ("writes", rival(writes, "wrote").or(rival(reads, "read")), writes),
        };
        if let Some((Record { thread, line, .. }, did)) = rival {
            let place = match space {
                Space::Global => self.global.describe(address),
                Space::Shared => format!("shared byte {address}"),
            };
            let line = source::at(line);
            fault!(Race, "{verb} {place}, which thread {thread} {did}{line}, with no barrier in between");
        }
        if records.last() != Some(&own) {
            records.push(own);
        }
    }

    /// Orders the accesses so far of block `rank` before all that follow.
    pub(super) fn order_accesses(&mut self, rank: usize) {
        if let Some(accesses) = &mut self.blocks[rank].accesses {
            accesses.clear();
        }
    }
}

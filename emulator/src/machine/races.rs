//! Finds two threads of a block that access the same byte, one of them to write it, with no barrier in between.
//!
//! To avoid false reports, any barrier or `mbarrier` of the block counts as ordering all of its
//! threads, though it may order only some. A warp's own barrier orders its lanes.

use std::collections::HashMap;

use super::{Access, CHUNK_BYTES, LANES, Machine, shared::pieces};
use crate::fault::fault;
use crate::source::{self, Line};

/// The memory that an address is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Global,
    Shared,
}

/// What an access does. Two that are atomic do not race.
#[derive(Clone, Copy)]
pub(crate) struct Touch {
    pub access: Access,
    pub is_atomic: bool,
}

impl Touch {
    pub const READ: Self = Self { access: Access::Read, is_atomic: false };
    pub const WRITE: Self = Self { access: Access::Write, is_atomic: false };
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
    is_atomic: bool,
    line: Line,
}

impl Record {
    fn races_with(&self, other: &Self) -> bool {
        let is_ordered = self.thread / LANES == other.thread / LANES && self.warp_syncs != other.warp_syncs;
        self.mask & other.mask != 0
            && self.thread != other.thread
            && !is_ordered
            && !(self.is_atomic && other.is_atomic)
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
    pub fn check_for_race(&mut self, space: Space, address: u64, bytes: u32, touch: Touch) {
        if self.is_thorough() {
            pieces(address, bytes).for_each(|piece| self.record(space, piece, bytes, touch));
        }
    }

    /// Checks and records one chunk's piece of an access of so many `bytes`.
    fn record(&mut self, space: Space, (address, mask): (u64, u16), bytes: u32, Touch { access, is_atomic }: Touch) {
        let (thread, warp_syncs) = (self.thread_in_block() as usize, self.warp().syncs);
        let own = Record { thread, warp_syncs, mask, is_atomic, line: source::line() };
        let Some(accesses) = &mut self.block().accesses else { return };
        let [reads, writes] = accesses.entry((space, address / u64::from(CHUNK_BYTES))).or_default();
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
            let hint = match (access, did) {
                _ if bytes > CHUNK_BYTES => ". Indexing borrows a whole element, so index a flat array",
                (Access::Write, "wrote") => ". Should the two have different indices?",
                _ => "",
            };
            fault!(Race, "{verb} {place}, which thread {thread} {did}{line}, with no barrier in between{hint}");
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

//! Barriers in shared memory, which count arrivals and bytes. A barrier is named by its block's rank and its offset.

use std::fmt;

use super::{Machine, Wait};
use crate::fault::{fault, require};

/// The most that either count can hold.
const MAX_COUNT: u32 = (1 << 20) - 1;
const BYTES: u32 = 8;

pub(super) struct Mbarrier {
    offset: u32,
    arrivals: u32,
    phase: u64,
    missing_arrivals: u32,
    /// Negative while bytes have come that nobody has announced yet.
    missing_bytes: i64,
    /// Whether a thread waits for the current phase.
    pub awaited: bool,
    /// The thread that initialised it, until that thread runs a fence.
    unpublished_by: Option<usize>,
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { phase, missing_arrivals, arrivals, missing_bytes, .. } = self;
        write!(f, "phase {phase} lacks {missing_arrivals} of {arrivals} arrivals and {missing_bytes} bytes")
    }
}

impl Machine {
    /// The offset of the running block's barrier at `address`.
    pub fn mbarrier_offset(&mut self, address: u32) -> u32 {
        self.block().shared.offset(address, BYTES, BYTES)
    }

    pub fn init_mbarrier(&mut self, offset: u32, arrivals: u32) {
        require!((1..=MAX_COUNT).contains(&arrivals), InvalidOperand, "an mbarrier cannot count {arrivals} arrivals");
        let unpublished_by = Some(self.current);
        let block = self.block();
        block.shared.reserve(offset, BYTES);
        block.mbarriers.retain(|barrier| barrier.offset != offset);
        block.mbarriers.push(Mbarrier {
            offset,
            arrivals,
            phase: 0,
            missing_arrivals: arrivals,
            missing_bytes: 0,
            awaited: false,
            unpublished_by,
        });
    }

    /// Lets other blocks and the copy engine use the barriers that the running thread has initialised.
    pub fn publish_mbarriers(&mut self) {
        let current = self.current;
        for barrier in &mut self.block().mbarriers {
            barrier.unpublished_by.take_if(|thread| *thread == current);
        }
    }

    pub fn require_published(&self, rank: usize, offset: u32) {
        let published = self.mbarrier(rank, offset).unpublished_by.is_none();
        require!(
            published,
            MissingFence,
            "no fence follows the initialisation of the mbarrier at shared byte {offset}"
        );
    }

    /// Arrives once, and announces `bytes`.
    pub fn arrive_at_mbarrier(&mut self, rank: usize, offset: u32, bytes: u32) {
        require!(bytes <= MAX_COUNT, InvalidOperand, "an mbarrier cannot expect {bytes} bytes");
        let barrier = self.mbarrier_mut(rank, offset);
        let room = barrier.missing_arrivals > 0;
        require!(room, InvalidOperand, "one arrival too many at the mbarrier at shared byte {offset} ({barrier})");
        barrier.missing_arrivals -= 1;
        self.add_missing_bytes(rank, offset, bytes.into());
    }

    /// Changes the count of bytes, and ends the phase if it lacks nothing.
    pub(super) fn add_missing_bytes(&mut self, rank: usize, offset: u32, bytes: i64) {
        let barrier = self.mbarrier_mut(rank, offset);
        barrier.missing_bytes += bytes;
        if barrier.missing_arrivals == 0 && barrier.missing_bytes == 0 {
            barrier.phase += 1;
            barrier.missing_arrivals = barrier.arrivals;
            if std::mem::take(&mut barrier.awaited) {
                self.wake(rank, Wait::Mbarrier(offset));
            }
            self.order_accesses(rank);
        }
    }

    /// Whether the running block's barrier has left the phase with this parity. If not, it counts as awaited.
    pub fn try_wait_at_mbarrier(&mut self, offset: u32, parity: u32) -> bool {
        require!(parity < 2, InvalidOperand, "waits for parity {parity}, which is neither 0 nor 1");
        let barrier = self.mbarrier_mut(self.rank, offset);
        let passed = barrier.phase % 2 != parity.into();
        barrier.awaited |= !passed;
        passed
    }

    pub(super) fn mbarrier(&self, rank: usize, offset: u32) -> &Mbarrier {
        let barriers = &self.blocks[rank].mbarriers;
        barriers.iter().find(|barrier| barrier.offset == offset).unwrap_or_else(|| uninitialised(rank, offset))
    }

    fn mbarrier_mut(&mut self, rank: usize, offset: u32) -> &mut Mbarrier {
        let barriers = &mut self.blocks[rank].mbarriers;
        barriers.iter_mut().find(|barrier| barrier.offset == offset).unwrap_or_else(|| uninitialised(rank, offset))
    }
}

fn uninitialised(rank: usize, offset: u32) -> ! {
    fault!(Unwritten, "uses an mbarrier at shared byte {offset} of rank {rank}, where none is initialised")
}

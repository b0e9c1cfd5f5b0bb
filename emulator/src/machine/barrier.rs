//! The barriers of a block, and the cluster's. They count warps.

use super::{LANES, Machine, Wait};
use crate::fault::{fault, require};
use crate::source::{self, Line};

#[derive(Default)]
pub(super) struct Barrier {
    arrived: u32,
    /// The threads that the arrivals so far have named. `None` stands for all that have not exited.
    threads: Option<u32>,
    /// Where the warps that have arrived are.
    line: Line,
    /// How often it has opened.
    round: u64,
}

impl Barrier {
    /// Opens if enough warps have arrived, and says whether it did.
    fn open(&mut self, live_warps: u32) -> bool {
        let opens = self.arrived > 0 && self.arrived == self.threads.map_or(live_warps, |count| count / LANES as u32);
        if opens {
            self.arrived = 0;
            self.round += 1;
        }
        opens
    }
}

impl Machine {
    /// Counts the running warp at a barrier of its block, and returns the round that it joined.
    pub fn arrive_at_barrier(&mut self, id: u32, threads: Option<u32>) -> u64 {
        require!(id < 16, InvalidOperand, "uses barrier {id}, but a block has 16");
        if let Some(count) = threads {
            let legal = count > 0 && count.is_multiple_of(LANES as u32);
            require!(legal, InvalidOperand, "gives barrier {id} {count} threads, which is not a number of warps");
        }
        let is_for_one_line = self.is_thorough() && threads.is_none();
        let barrier = &mut self.block().barriers[id as usize];
        let other = std::mem::replace(&mut barrier.line, source::line());
        if is_for_one_line && barrier.arrived > 0 && other != barrier.line {
            fault!(
                Divergence,
                "waits at this barrier while other warps wait{}: all must reach the same one",
                source::at(other)
            );
        }
        let agrees = barrier.arrived == 0 || barrier.threads == threads;
        require!(agrees, InvalidOperand, "gives barrier {id} another thread count than the warps already there");
        barrier.threads = threads;
        barrier.arrived += 1;
        let round = barrier.round;
        self.release_barrier(id);
        round
    }

    pub fn barrier_round(&mut self, id: u32) -> u64 {
        self.block().barriers[id as usize].round
    }

    pub(super) fn release_barrier(&mut self, id: u32) {
        let block = self.block();
        if block.barriers[id as usize].open(block.live_warps) {
            self.order_accesses(self.rank);
            self.wake(self.rank, Wait::Barrier(id));
        }
    }

    /// Counts the running warp at the cluster's barrier, and returns the round that it joined.
    pub fn arrive_at_cluster_barrier(&mut self) -> u64 {
        let round = self.cluster_barrier.round;
        self.cluster_barrier.arrived += 1;
        self.release_cluster_barrier();
        round
    }

    pub fn cluster_barrier_round(&self) -> u64 {
        self.cluster_barrier.round
    }

    pub(super) fn release_cluster_barrier(&mut self) {
        if self.cluster_barrier.open(self.blocks.iter().map(|block| block.live_warps).sum()) {
            for rank in 0..self.blocks.len() {
                self.order_accesses(rank);
                self.wake(rank, Wait::ClusterBarrier);
            }
        }
    }
}

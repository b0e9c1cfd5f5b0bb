//! Chooses what runs next: a warp until it must wait, then another, and asynchronous work only when no warp can.

use std::{fmt, mem, ops::Range};

use super::{LANES, Machine, WARPGROUP, threads::suspend, with};
use crate::{fault::fault, source};

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The rest of its warp, at this instruction.
    Lanes(&'static str),
    Barrier(u32),
    ClusterBarrier,
    /// The end of a phase of the `mbarrier` at this offset.
    Mbarrier(u32),
    Registers,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lanes(instruction) => write!(f, "the rest of the warp at {instruction}"),
            Self::Barrier(id) => write!(f, "barrier {id}"),
            Self::ClusterBarrier => write!(f, "the cluster's barrier"),
            Self::Mbarrier(offset) => write!(f, "the mbarrier at shared byte {offset}"),
            Self::Registers => write!(f, "registers"),
        }
    }
}

/// Suspends the running thread until `done`, which is asked again each time that `wait` is woken.
pub(crate) fn wait_until(wait: Wait, mut done: impl FnMut(&mut Machine) -> bool) {
    while !with(&mut done) {
        with(|machine| machine.park(Some(wait)));
        suspend();
    }
}

/// Suspends the running thread until no other can run, so that what it waits for completes as late as is legal.
pub(crate) fn linger() {
    with(|machine| {
        machine.park(None);
        machine.warp().lingering |= 1 << machine.lane();
    });
    suspend();
}

impl Machine {
    /// Takes the running thread off the schedule.
    pub(super) fn park(&mut self, wait: Option<Wait>) {
        self.thread().wait = wait;
        self.warp().ready &= !(1 << self.lane());
    }

    /// Readies the threads of block `rank` that wait for `wait`.
    pub fn wake(&mut self, rank: usize, wait: Wait) {
        for thread in self.threads_of(rank) {
            if self.threads[thread].wait.take_if(|found| *found == wait).is_some() {
                self.warps[thread / LANES].ready |= 1 << (thread % LANES);
            }
        }
    }

    /// Switches to a thread that can run, unless all have exited.
    pub(super) fn next_thread(&mut self) -> Option<usize> {
        let mut warp = self.current / LANES;
        // Nothing has run before the first call, so thread 0 has no claim to go first.
        if self.warps[warp].ready == 0 || self.thread().yielder.is_null() {
            warp = self.next_warp()?;
        }
        let turns = self.warps[warp].ready.rotate_right(self.first_lane);
        let turn = if self.lanes_descend { turns.ilog2() } else { turns.trailing_zeros() };
        self.switch_to(warp * LANES + (self.first_lane + turn) as usize % LANES);
        Some(self.current)
    }

    fn next_warp(&mut self) -> Option<usize> {
        loop {
            if let Some(warp) = self.draw(0..self.warps.len(), |machine, warp| machine.warps[warp].ready != 0) {
                return Some(warp);
            }
            if !self.complete_something() {
                self.check_for_deadlock();
                return None;
            }
        }
    }

    /// Completes one piece of asynchronous work that a thread waits for, if there is any.
    fn complete_something(&mut self) -> bool {
        let warps = self.warps.len();
        let awaited = |machine: &Self, index: usize| match index.checked_sub(warps) {
            Some(load) => machine.is_awaited(&machine.loads[load]),
            None => machine.warps[index].lingering != 0,
        };
        let Some(index) = self.draw(0..warps + self.loads.len(), awaited) else { return false };
        if let Some(warp) = self.warps.get_mut(index) {
            warp.ready |= mem::take(&mut warp.lingering);
        } else {
            let load = self.loads.swap_remove(index - warps);
            self.land(&load);
        }
        true
    }

    /// One of the eligible candidates, all being equally likely.
    fn draw(&mut self, candidates: Range<usize>, eligible: impl Fn(&Self, usize) -> bool) -> Option<usize> {
        let count = candidates.clone().filter(|&index| eligible(self, index)).count();
        let choice = self.random.usize(..count.max(1));
        candidates.filter(|&index| eligible(self, index)).nth(choice)
    }

    /// Faults if a thread still waits, listing each run of threads that wait for the same thing at the same line.
    fn check_for_deadlock(&mut self) {
        let Some(first) = self.threads.iter().position(|thread| thread.wait.is_some()) else { return };
        self.switch_to(first);
        let mut waits = Vec::new();
        for rank in 0..self.blocks.len() {
            let (block, mut start) = (self.first_block as usize + rank, 0);
            for run in self.threads[self.threads_of(rank)].chunk_by(|a, b| (a.wait, a.line) == (b.wait, b.line)) {
                if let Some(wait) = run[0].wait {
                    let state = match wait {
                        Wait::Mbarrier(offset) => format!(" ({})", self.mbarrier(rank, offset)),
                        _ => String::new(),
                    };
                    let (end, line) = (start + run.len(), source::at(run[0].line));
                    waits.push(format!("block {block}, threads {start}..{end} for {wait}{state}{line}"));
                }
                start += run.len();
            }
        }
        fault!(Deadlock, "deadlock, as every thread waits: {}", waits.join("; "))
    }

    /// Ends the running thread. Barriers and collectives no longer wait for it.
    pub(super) fn exit_thread(&mut self) {
        self.park(None);
        self.warp().live &= !(1 << self.lane());
        if self.warp().live != 0 {
            return self.release_lanes();
        }
        self.block().live_warps -= 1;
        self.release_barrier(0);
        self.release_cluster_barrier();
        if self.block().live_warps == 0 {
            self.check_block_exit();
        }
    }

    fn check_block_exit(&mut self) {
        if let Some(load) = self.loads.iter().find(|load| load.rank == self.rank) {
            let rank = self.rank;
            self.switch_to(load.issuer);
            fault!(MissingWait, "rank {rank} exits while this thread's tensor load or cp.async into it is in flight");
        }
        if let Some(thread) = self.threads_of(self.rank).find(|&thread| !self.threads[thread].stores.is_empty()) {
            self.switch_to(thread);
            fault!(MissingWait, "the block exits while this thread's tensor store still reads its shared memory");
        }
        let warps = self.warps_of(self.rank);
        let steps = |warp: usize| self.warps[warp].warpgroup_steps;
        let leader = |warp: usize| warp - (warp - warps.start) % WARPGROUP;
        if let Some(warp) = warps.clone().find(|&warp| steps(warp) != steps(leader(warp))) {
            let (own, first) = (steps(warp), steps(leader(warp)));
            self.switch_to(warp * LANES);
            fault!(Divergence, "its warp ran {own} warpgroup instructions, but the group's first warp ran {first}");
        }
    }
}

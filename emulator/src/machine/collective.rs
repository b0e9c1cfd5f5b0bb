//! Instructions that the lanes of a warp run together.

use std::{array, mem};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::{LANES, Machine, Wait, threads::suspend, with};
use crate::fault::{fault, require};
use crate::source::{self, Line};

/// Where lanes leave their operands and find their results.
#[derive(Default)]
pub(super) struct Exchange {
    instruction: &'static str,
    line: Line,
    /// Lanes that wait at the instruction.
    gathered: u32,
    /// Whether all have come, and the first to resume has yet to run it.
    due: bool,
    slots: [[u64; 7]; LANES],
}

impl Exchange {
    fn get<T: Pod>(&self, lane: usize) -> T {
        pod_read_unaligned(&bytes_of(&self.slots[lane])[..size_of::<T>()])
    }

    fn set<T: Pod>(&mut self, lane: usize, value: &T) {
        bytemuck::bytes_of_mut(&mut self.slots[lane])[..size_of::<T>()].copy_from_slice(bytes_of(value));
    }
}

/// Waits for the warp's other live lanes, and has one of them `run` the instruction for all.
///
/// The operands of lanes that have exited mean nothing.
pub(crate) fn collective<I: Pod, O: Pod>(
    instruction: &'static str,
    operand: I,
    run: impl FnOnce(&mut Machine, [I; LANES]) -> [O; LANES],
) -> O {
    with(|machine| {
        let (lane, is_thorough, own_line) = (machine.lane(), machine.is_thorough(), source::line());
        let exchange = &mut machine.warp().exchange;
        let (other, line) =
            (mem::replace(&mut exchange.instruction, instruction), mem::replace(&mut exchange.line, own_line));
        if exchange.gathered != 0 && (other != instruction || (is_thorough && line != own_line)) {
            fault!(Divergence, "runs {instruction} while other lanes of its warp run {other}{}", source::at(line));
        }
        exchange.set(lane, &operand);
        exchange.gathered |= 1 << lane;
        machine.park(Some(Wait::Lanes(instruction)));
        machine.release_lanes();
    });
    suspend();
    with(|machine| {
        machine.thread().wait = None;
        let exchange = &mut machine.warp().exchange;
        if mem::take(&mut exchange.due) {
            let operands = array::from_fn(|lane| exchange.get(lane));
            for (lane, result) in run(machine, operands).iter().enumerate() {
                machine.warp().exchange.set(lane, result);
            }
        }
        let lane = machine.lane();
        machine.warp().exchange.get(lane)
    })
}

/// A [`collective`] whose operand must be the same in all lanes, and whose result is.
pub(crate) fn uniform<I: Pod + PartialEq, O: Pod>(
    instruction: &'static str,
    operand: I,
    run: impl FnOnce(&mut Machine) -> O,
) -> O {
    collective(instruction, operand, |machine, operands| {
        let live = machine.warp().live;
        for (lane, other) in operands.into_iter().enumerate() {
            let agrees = live >> lane & 1 == 0 || other == operand;
            require!(agrees, Divergence, "gives {instruction} other operands than lane {lane} does");
        }
        [run(machine); LANES]
    })
}

impl Machine {
    /// Readies the running warp if all its live lanes have reached their collective.
    pub(super) fn release_lanes(&mut self) {
        let warp = self.warp();
        if warp.exchange.gathered == warp.live {
            warp.ready = mem::take(&mut warp.exchange.gathered);
            warp.exchange.due = true;
        }
    }

    /// Faults unless all 32 lanes of the running warp take part.
    pub fn require_whole_warp(&mut self, instruction: &str) {
        let lanes = self.warp().live.count_ones();
        require!(lanes == LANES as u32, Divergence, "runs {instruction} in a warp with only {lanes} live lanes");
    }

    /// Counts an instruction that only whole warpgroups of `sm_90a` may run.
    pub fn warpgroup_step(&mut self, instruction: &str) {
        let capability = self.capability;
        require!(capability == 90, Unsupported, "{instruction} needs sm_90a, but this is sm_{capability}");
        self.require_target(instruction, 90);
        self.require_whole_warp(instruction);
        let group = self.thread_in_block() as usize / LANES / super::WARPGROUP;
        let whole = group < self.warps_per_block / super::WARPGROUP;
        require!(whole, Divergence, "runs {instruction} in a warpgroup of fewer than four warps");
        self.warp().warpgroup_steps += 1;
    }
}

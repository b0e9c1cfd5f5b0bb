//! The expected time of a tiling.
//!
//! Each term is a limit of the hardware. The constants are fitted on an H100, to the times of many candidates over a
//! wide range of layers (`compare.py --candidates`), weighting the order of the fastest ones above their absolute
//! times. So they are effective values, which hold only together.

use warpweft_kernels::ops::conv_hopper::{CHANNELS, ROW_BYTES, SLICE_CHANNELS};
use warpweft_kernels::pipeline::drain::BLOCK_ROWS;

use super::lowering::Lowering;
use super::tiling::{Panels, Tiling};
use crate::overlap::soft_max;

const LAUNCH_US: f64 = 1.88;
const CYCLES_PER_US: f64 = 2050.0;

/// What a `wgmma` spends reading its 64 rows of a strip, which narrow tiles cannot hide.
const STRIP_READ_CYCLES: f64 = 14.5;
/// What TMA brings one multiprocessor.
const COPY_BYTES_PER_CYCLE: f64 = 59.0;
/// The least time of a step, however small.
const STEP_CYCLES: f64 = 233.0;
/// The latency of a copy, which the stages that are not being multiplied must cover.
const COPY_LATENCY_CYCLES: f64 = 1400.0;
/// The extra cost of copying pixels whose channels are not whole cache lines.
const RAGGED_COPY_COST: f64 = 0.599;
/// What all blocks together lose to each other for every hundred bytes that each copies.
const CONTENTION_CYCLES: f64 = 0.393;
/// The time until the first step has landed, in copies of a step.
const FILL_STEPS: f64 = 2.56;

/// What one consumer stores.
const DRAINED_SUMS_PER_CYCLE: f64 = 19.8;
/// How much longer partial sums take to drain than rounded ones.
const PARTIAL_DRAIN_FACTOR: f64 = 7.8;
/// What a consumer spends on a tile besides multiplying and draining, when consumers take turns.
const TURN_CYCLES: f64 = 400.0;
/// The gap on the tensor cores between two consumers' turns.
const HANDOVER_CYCLES: f64 = 509.0;
/// The extra cost of products when consumers share a tile, and so stall together.
const LOCKSTEP_COST: f64 = 0.0849;
/// The gap between shared tiles, besides the drain.
const SHARED_GAP_CYCLES: f64 = 1020.0;

const READ_BYTES_PER_US: f64 = 3.91e6;
const WRITTEN_BYTES_PER_US: f64 = 3.62e6;
/// The extra cost of writes when neighbouring tiles share cache lines.
const SHARED_LINE_COST: f64 = 0.204;
/// The extra cost of memory for every 256 rows of a tile, as tall tiles come and go in bursts.
const BURST_COST: f64 = 0.192;
/// How sharply the slower of memory and the multiprocessors hides the other.
const OVERLAP: f64 = 1.68;

const SECOND_LAUNCH_US: f64 = 0.359;
const PART_US: f64 = 0.0593;
const PARTIAL_BYTES_PER_US: f64 = 3.33e6;

pub(super) fn estimate_us(tiling: &Tiling, lowering: &Lowering, multiprocessors: u32) -> f64 {
    let problem = &lowering.problem;
    let block = Block { tiling, lowering, multiprocessors };
    let written = (problem.output.elements() * problem.element_bytes()) as f64;
    let shares_lines =
        tiling.schedule.column_tiles.get() > 1 && !problem.group_outputs().is_multiple_of(CHANNELS.into());
    let write_cost = if shares_lines { 1.0 + SHARED_LINE_COST } else { 1.0 };
    let memory_us = (problem.bytes_read() / READ_BYTES_PER_US + written * write_cost / WRITTEN_BYTES_PER_US)
        * (1.0 + BURST_COST * f64::from(tiling.schedule.tile_rows) / 256.0);
    let parts = f64::from(tiling.parts);
    let sum_us =
        if parts > 1.0 { SECOND_LAUNCH_US + parts * (PART_US + 2.0 * written / PARTIAL_BYTES_PER_US) } else { 0.0 };
    let ends = FILL_STEPS * (block.strip_bytes() + block.panel_bytes()) / COPY_BYTES_PER_CYCLE + block.drain_cycles();
    LAUNCH_US + soft_max(OVERLAP, [block.cycles() / CYCLES_PER_US, memory_us]) + ends / CYCLES_PER_US + sum_us
}

/// The busiest block.
struct Block<'a> {
    tiling: &'a Tiling,
    lowering: &'a Lowering,
    multiprocessors: u32,
}

impl Block<'_> {
    /// From its first product to its last.
    fn cycles(&self) -> f64 {
        let first = self.main_loop_cycles(self.panel_bytes());
        let later = if self.tiling.panels == Panels::Resident { self.main_loop_cycles(0.0) } else { first };
        let period = if self.tiling.schedule.take_turns != 0 {
            let round = later + self.drain_cycles() + TURN_CYCLES;
            (later + HANDOVER_CYCLES).max(round / f64::from(self.tiling.spec.consumers))
        } else {
            later + self.drain_cycles() + SHARED_GAP_CYCLES
        };
        first + (self.tiles() - 1.0) * period
    }

    fn tiles(&self) -> f64 {
        self.tiling.schedule.tiles.div_ceil(self.tiling.blocks).into()
    }

    fn main_loop_cycles(&self, panel_bytes: f64) -> f64 {
        const SHARPNESS: f64 = 8.0;
        let Self { tiling, lowering, .. } = self;
        let columns = f64::from(tiling.spec.columns);
        let slices = lowering.problem.group_inputs().div_ceil(SLICE_CHANNELS.into()) as f64;
        let products =
            f64::from(tiling.schedule.tile_rows / BLOCK_ROWS) * slices / f64::from(lowering.channel_blocks());
        // A product takes the tensor cores a cycle for two columns, and shared memory a cycle for four.
        let lockstep = if tiling.schedule.take_turns == 0 { 1.0 + LOCKSTEP_COST } else { 1.0 };
        let multiply = products * lockstep * soft_max(SHARPNESS, [columns / 2.0, STRIP_READ_CYCLES + columns / 4.0]);
        let ragged =
            if lowering.problem.group_inputs().is_multiple_of(CHANNELS.into()) { 1.0 } else { 1.0 + RAGGED_COPY_COST };
        let copied = ragged * (self.strip_bytes() / f64::from(lowering.strip_steps) + panel_bytes);
        let latency = COPY_LATENCY_CYCLES / f64::from(tiling.buffers.stages.get() - 2);
        let busy = f64::from(tiling.schedule.tiles) / self.tiles() / f64::from(self.multiprocessors);
        let step = soft_max(SHARPNESS, [multiply, copied / COPY_BYTES_PER_CYCLE, STEP_CYCLES, latency]);
        f64::from(tiling.part_strips * lowering.strip_steps) * (step + CONTENTION_CYCLES * busy * copied / 100.0)
    }

    fn drain_cycles(&self) -> f64 {
        let Tiling { spec, schedule, parts, .. } = self.tiling;
        let columns = self.lowering.problem.group_outputs() as f64 / f64::from(schedule.column_tiles.get());
        let rivals = if schedule.take_turns != 0 { 1.0 } else { f64::from(spec.consumers).sqrt() };
        let factor = if *parts > 1 { PARTIAL_DRAIN_FACTOR } else { 1.0 };
        f64::from(spec.consumer_rows) * columns * rivals * factor / DRAINED_SUMS_PER_CYCLE
    }

    fn strip_bytes(&self) -> f64 {
        self.tiling.buffers.strip_bytes.into()
    }

    fn panel_bytes(&self) -> f64 {
        (self.tiling.spec.columns * ROW_BYTES).into()
    }
}

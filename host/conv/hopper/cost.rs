//! The expected time of a tiling.
//!
//! Each term is a limit of the hardware. The constants are fitted on an H100, to the times of many candidates over a
//! wide range of layers (`compare.py --candidates`), weighting the order of the fastest ones above their absolute
//! times. So they are effective values, which hold only together.

use warpweft_kernels::ops::conv_hopper::ROW_BYTES;
use warpweft_kernels::pipeline::destination::{Destination, Vectors};
use warpweft_kernels::pipeline::drain::BLOCK_ROWS;
use warpweft_kernels::tile::product::Arithmetic;

use super::lowering::Lowering;
use super::tiling::{Panels, Tiling, strip_copies};
use crate::arch::Target;
use crate::conv::gemm::Sink;
use crate::overlap::soft_max;

const SECTOR_BYTES: u64 = 32;

const LAUNCH_US: f64 = 1.93;
const CYCLES_PER_US: f64 = 2010.0;

/// What a `wgmma` spends reading its 64 rows of a strip, which narrow tiles cannot hide.
const STRIP_READ_CYCLES: f64 = 18.5;
/// What TMA brings one multiprocessor.
const COPY_BYTES_PER_CYCLE: f64 = 47.0;
/// The least time of a step, however small, when it sums over taps and when over positions.
const STEP_CYCLES: [f64; 2] = [334.0, 474.0];
/// What each of a step's copies adds to that.
const ISSUE_CYCLES: f64 = 23.6;
/// The latency of a copy, which the stages that are not being multiplied must cover.
const COPY_LATENCY_CYCLES: f64 = 1730.0;
/// The extra cost of copying strips, and panels, whose lines straddle cache lines.
const RAGGED_COPY_COSTS: [f64; 2] = [0.728, 0.211];
/// What all blocks together lose to each other for every hundred bytes that each copies.
const CONTENTION_CYCLES: f64 = 0.386;
/// The time until the first step has landed, in copies of a step.
const FILL_STEPS: f64 = 5.27;

/// What one consumer stores, by [`Drain`].
const DRAINED_BYTES_PER_CYCLE: [f64; 5] = [59.9, 42.8, 10.2, 16.7, 0.45];
/// What each element of a gap between single elements adds to the time of storing them.
const SPACED_DRAIN_COST: f64 = 0.521;
/// The extra cost of products whose rows pass through registers, when consumers share a tile and when they take turns.
const FRAGMENT_COSTS: [f64; 2] = [0.0801, 1.32];
/// What the three products of a split slice take for each column.
const SPLIT_COLUMN_CYCLES: f64 = 1.6;
/// What loading and splitting its rows adds, when they lie along the reduction and when across it.
const SPLIT_FRAGMENT_CYCLES: [f64; 2] = [30.0, 40.0];
/// What splitting a column of a panel adds to a step.
const SPLIT_PANEL_CYCLES: f64 = 2.9;
/// The waits of one consumer in a step, which the others partly fill.
const SPLIT_STEP_CYCLES: f64 = 300.0;
/// What a consumer spends on a tile besides multiplying and draining, when consumers take turns.
const TURN_CYCLES: f64 = 317.0;
/// The gap on the tensor cores between two consumers' turns.
const HANDOVER_CYCLES: f64 = 1170.0;
/// The extra cost of products when consumers share a tile, and so stall together.
const LOCKSTEP_COST: f64 = 0.0962;
/// The gap between shared tiles, besides the drain.
const SHARED_GAP_CYCLES: f64 = 2030.0;

const READ_BYTES_PER_US: f64 = 3.91e6;
/// The extra cost of reads in a filter's gradient, whose blocks stream apart from each other.
const POSITIONS_READ_COST: f64 = 0.19;
const WRITTEN_BYTES_PER_US: f64 = 3.45e6;
/// The extra cost of writes when neighbouring tiles share cache lines.
const SHARED_LINE_COST: f64 = 0.199;
/// The extra cost of writing single elements.
const ELEMENT_COST: f64 = 0.462;
/// What each further element of a gap between them adds.
const SCATTER_COST: f64 = 3.48;
/// The cost of writing partial sums, which mostly stay in L2, against that of a result.
const PARTIAL_SHARE: f64 = 0.403;
/// The extra cost of memory for every 256 rows of a tile, as tall tiles come and go in bursts.
const BURST_COST: f64 = 0.485;
/// How sharply the slower of memory and the multiprocessors hides the other.
const OVERLAP: f64 = 2.63;

/// The way in which sums leave the kernel.
#[derive(Clone, Copy, Debug)]
enum Drain {
    ByRows,
    ColumnVectors,
    ColumnElements,
    Partial,
    Fused,
}

/// What the busiest block does, and what all of them move. A *turn* is one phase of one part of a tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    turns: f64,
    turn_steps: f64,
    /// The `wgmma`s of a step.
    products: f64,
    columns: f64,
    consumers: f64,
    stages: f64,
    takes_turns: bool,
    resident: bool,
    through_registers: bool,
    is_split: bool,
    /// The size of a strip, and the steps that it serves.
    strip: [f64; 2],
    panel_bytes: f64,
    /// Whether the lines of strips, and of panels, straddle cache lines.
    ragged: [bool; 2],
    /// The copies that a step issues.
    copies: f64,
    sums_positions: bool,
    /// How long a phase is on average, against the longest, where blocks take them one by one.
    evenness: f64,
    /// What one consumer stores in a turn.
    drained_bytes: f64,
    drain: Drain,
    /// The share of the multiprocessors that are at work, on average.
    busy: f64,
    read_bytes: f64,
    written_bytes: f64,
    /// Whether neighbouring tiles write the same cache lines.
    shares_lines: bool,
    /// The elements of other phases between two that are stored, within a sector.
    gap: f64,
    tile_rows: f64,
}

impl Work {
    pub fn new(tiling: &Tiling, lowering: &Lowering, sink: &Sink, target: &Target) -> Self {
        let (Tiling { spec, schedule, buffers, parts, .. }, product) = (tiling, &lowering.product);
        let drain = match sink.destination.vectors {
            _ if sink.is_split() => Drain::Partial,
            Vectors::OF_COLUMNS => Drain::ByRows,
            _ if sink.destination.channel_step <= 1 => Drain::Fused,
            Vectors::OF_ROWS => Drain::ColumnVectors,
            _ => Drain::ColumnElements,
        };
        let tiles = schedule.tiles.div_ceil(schedule.blocks);
        let tile_steps = if schedule.run_phases > 1 { lowering.steps() } else { lowering.phase_steps() };
        let tile_strips = (tile_steps / lowering.strip_steps()).div_ceil(*parts);
        let (tile_kinds, copies) =
            strip_copies(lowering, schedule.tile_rows).fold((0, 0), |(kinds, sum), copies| (kinds + 1, sum + copies));
        let sum_bytes = if sink.is_split() { size_of::<f32>() as u64 } else { product.result.element_bytes };
        let kept_columns = product.columns() as f64 / f64::from(schedule.column_tiles.get());
        let [read_bytes, result_bytes] = product.bytes_read_and_written();
        let whole_lines = |count: u64| (count * product.windowed.element_bytes).is_multiple_of(ROW_BYTES.into());
        let Destination { pixel_steps, pixels, .. } = sink.destination;
        let spacing = pixel_steps[0].saturating_mul(pixels.phases[0].get().into()).clamp(1, SECTOR_BYTES / sum_bytes);
        Self {
            turns: f64::from(tiles) * f64::from(schedule.run_phases),
            turn_steps: f64::from(tile_strips * lowering.strip_steps()) / f64::from(schedule.run_phases),
            products: f64::from(schedule.tile_rows / BLOCK_ROWS) * lowering.mean_slices(),
            columns: spec.columns.into(),
            consumers: spec.consumers.into(),
            stages: buffers.stages.count().into(),
            takes_turns: schedule.take_turns != 0,
            resident: tiling.panels == Panels::Resident,
            through_registers: lowering.transposed[0] && product.windowed.element_bytes > 2,
            is_split: spec.arithmetic == Arithmetic::SplitTf32,
            strip: [f64::from(copies * buffers.copy_bytes) / f64::from(tile_kinds), lowering.strip_steps().into()],
            panel_bytes: buffers.panel_bytes.into(),
            ragged: [product.windowed, product.dense]
                .map(|view| !view.strides.into_iter().filter(|&stride| stride > 1).all(whole_lines)),
            copies: f64::from(copies) / f64::from(tile_kinds * lowering.strip_steps())
                + if lowering.transposed[1] { spec.columns.div_ceil(lowering.step()).into() } else { 1.0 },
            sums_positions: lowering.sums_positions(),
            evenness: (f64::from(lowering.steps()) / f64::from(schedule.phase_runs.get() * tile_steps)).min(1.0),
            drained_bytes: f64::from(spec.consumer_rows) * kept_columns * sum_bytes as f64,
            drain,
            busy: f64::from(schedule.tiles) / f64::from(tiles) / f64::from(target.multiprocessors),
            read_bytes,
            written_bytes: if sink.workspace_bytes() > 0 { sink.workspace_bytes() as f64 } else { result_bytes },
            shares_lines: schedule.column_tiles.get() > 1 && !whole_lines(product.columns()),
            gap: if matches!(drain, Drain::ColumnElements) { (spacing - 1) as f64 } else { 0.0 },
            tile_rows: schedule.tile_rows.into(),
        }
    }

    pub fn estimate_us(&self) -> f64 {
        let (read_factor, burst) = match self.sums_positions {
            true => (1.0 + POSITIONS_READ_COST, 1.0),
            false => (1.0, 1.0 + BURST_COST * self.tile_rows / 256.0),
        };
        let read_us = self.read_bytes * read_factor / READ_BYTES_PER_US;
        let memory_us = burst * (read_us + self.written_bytes * self.write_factor() / WRITTEN_BYTES_PER_US);
        let ends = FILL_STEPS * (self.strip[0] + self.panel_bytes) / COPY_BYTES_PER_CYCLE + self.drain_cycles();
        LAUNCH_US + soft_max(OVERLAP, [self.cycles() / CYCLES_PER_US, memory_us]) + ends / CYCLES_PER_US
    }

    /// From the block's first product to its last.
    fn cycles(&self) -> f64 {
        let first = self.main_loop_cycles(self.panel_bytes);
        let later = if self.resident { self.main_loop_cycles(0.0) } else { first };
        let period = if self.takes_turns {
            (later + HANDOVER_CYCLES).max((later + self.drain_cycles() + TURN_CYCLES) / self.consumers)
        } else {
            later + self.drain_cycles() + SHARED_GAP_CYCLES
        };
        (first + (self.turns - 1.0) * period) * if self.turns > 1.0 { self.evenness } else { 1.0 }
    }

    fn main_loop_cycles(&self, panel_bytes: f64) -> f64 {
        const SHARPNESS: f64 = 8.0;
        let lockstep = if self.takes_turns { 1.0 } else { 1.0 + LOCKSTEP_COST };
        let fragments = if self.through_registers { 1.0 + FRAGMENT_COSTS[usize::from(self.takes_turns)] } else { 1.0 };
        // A product takes the tensor cores a cycle for two columns, and shared memory a cycle for four.
        let product = soft_max(SHARPNESS, [self.columns / 2.0, STRIP_READ_CYCLES + self.columns / 4.0]);
        let multiply = if self.is_split { self.split_cycles() } else { self.products * lockstep * fragments * product };
        let ragged = [0, 1].map(|i| if self.ragged[i] { 1.0 + RAGGED_COPY_COSTS[i] } else { 1.0 });
        let copied = ragged[0] * self.strip[0] / self.strip[1] + ragged[1] * panel_bytes;
        let issue = STEP_CYCLES[usize::from(self.sums_positions)] + ISSUE_CYCLES * self.copies;
        let latency = COPY_LATENCY_CYCLES / (self.stages - 2.0);
        let step = soft_max(SHARPNESS, [multiply, copied / COPY_BYTES_PER_CYCLE, issue, latency]);
        self.turn_steps * (step + CONTENTION_CYCLES * self.busy * copied / 100.0)
    }

    /// What a step of split products takes, given its operands.
    fn split_cycles(&self) -> f64 {
        let fragment = SPLIT_FRAGMENT_CYCLES[usize::from(self.through_registers)];
        let busy = self.products * (SPLIT_COLUMN_CYCLES * self.columns + fragment);
        busy + SPLIT_STEP_CYCLES / self.consumers + SPLIT_PANEL_CYCLES * self.columns
    }

    fn drain_cycles(&self) -> f64 {
        let rivals = if self.takes_turns { 1.0 } else { self.consumers.sqrt() };
        self.drained_bytes * rivals * (1.0 + SPACED_DRAIN_COST * self.gap)
            / DRAINED_BYTES_PER_CYCLE[self.drain as usize]
    }

    /// The cost of a written byte, against one in whole cache lines.
    fn write_factor(&self) -> f64 {
        match self.drain {
            Drain::ByRows if self.shares_lines => 1.0 + SHARED_LINE_COST,
            Drain::ColumnElements => 1.0 + ELEMENT_COST + SCATTER_COST * self.gap,
            Drain::Partial => PARTIAL_SHARE,
            _ => 1.0,
        }
    }
}

//! The expected time of a tiling.
//!
//! Blocks that share a multiprocessor take as long as their steps occupy it or, if that is longer, as one of them takes
//! alone. Each term is a limit of the hardware. The constants are fitted on an H100, as those of Hopper's kernels are,
//! so they are effective values, which hold only together.

use warpweft_kernels::pipeline::destination::Vectors;

use super::lowering::Lowering;
use super::tiling::Tiling;
use crate::arch::{Arch, Target};
use crate::conv::gemm::Sink;
use crate::overlap::soft_max;

const LAUNCH_US: f64 = 1.76;
const CYCLES_PER_US: f64 = 1750.0;

/// What a multiprocessor's shared memory moves beside the products, counting copies in and fragments out.
const SHARED_BYTES_PER_CYCLE: f64 = 427.0;
/// What L2 brings one multiprocessor.
const COPY_BYTES_PER_CYCLE: f64 = 40.1;
/// How sharply the slowest of those and the tensor cores hides the others.
const STEP_OVERLAP: f64 = 3.5;
/// The extra cost of a step when all multiprocessors are busy, and share L2 and the card's power.
const CONTENTION_COST: f64 = 0.0535;
/// What a filter gradient's warps spend in each step on finding their positions.
const POSITION_CYCLES: f64 = 84.2;
/// The latency of a copy, which the stages that are not being multiplied must cover.
const COPY_LATENCY_CYCLES: f64 = 797.0;

/// What a block spends on a tile besides its steps and its stores.
const TILE_CYCLES: f64 = 1850.0;
/// What it spends on starting the copies into one more stage.
const FILL_CYCLES: f64 = 142.0;
/// The start of a block, and the wait for its first copies.
const BLOCK_CYCLES: f64 = 1210.0;
/// What one warp stores as partial sums.
const PARTIAL_BYTES_PER_CYCLE: f64 = 22.9;
/// What it stores as vectors.
const VECTOR_BYTES_PER_CYCLE: f64 = 48.1;
/// What it stores one by one.
const ELEMENT_BYTES_PER_CYCLE: f64 = 2.1;
/// How sharply blocks hide each other's waits.
const BLOCK_OVERLAP: f64 = 4.0;

const READ_BYTES_PER_US: f64 = 4.06e6;
const WRITTEN_BYTES_PER_US: f64 = 2.01e6;
/// How sharply the slower of memory and the multiprocessors hides the other.
const MEMORY_OVERLAP: f64 = 1.7;

pub(super) fn estimate_us(tiling: &Tiling, lowering: &Lowering, sink: &Sink, target: &Target) -> f64 {
    let Tiling { spec, schedule, stages, parts, resident, blocks } = tiling;
    let steps = (lowering.mean_sum() / f64::from(spec.step_elements()) / f64::from(*parts)).ceil();
    let turns = schedule.tiles.div_ceil(target.multiprocessors);
    let busy = f64::from(schedule.tiles) / f64::from(turns) / f64::from(target.multiprocessors);
    let step = step_cycles(tiling, target.arch) * (1.0 + CONTENTION_COST * busy);

    let positions = if spec.sums_positions { POSITION_CYCLES } else { 0.0 };
    let lone_step = (step + positions).max(COPY_LATENCY_CYCLES / f64::from(stages - 1));
    let alone = TILE_CYCLES + FILL_CYCLES * f64::from(stages - 1) + steps * lone_step + store_cycles(tiling, sink);
    let together = |blocks: u32, alone: f64| soft_max(BLOCK_OVERLAP, [f64::from(blocks) * steps * step, alone]);
    let cycles = if tiling.is_persistent() {
        BLOCK_CYCLES + f64::from(schedule.tiles.div_ceil(*blocks)) * together(*resident, alone)
    } else {
        let (alone, last) = (alone + BLOCK_CYCLES, turns % resident);
        f64::from(turns / resident) * together(*resident, alone) + if last > 0 { together(last, alone) } else { 0.0 }
    };

    let [read, result] = lowering.product.bytes_read_and_written();
    let written = if sink.workspace_bytes() > 0 { sink.workspace_bytes() as f64 } else { result };
    let memory_us = read / READ_BYTES_PER_US + written / WRITTEN_BYTES_PER_US;
    LAUNCH_US + soft_max(MEMORY_OVERLAP, [cycles / CYCLES_PER_US, memory_us])
}

/// How long one block's step occupies a multiprocessor.
fn step_cycles(Tiling { spec, .. }: &Tiling, arch: Arch) -> f64 {
    // A product of TF32 takes as long as two of 16 bits, so a byte of depth is always one operation on each sum.
    let operations = f64::from(spec.rows() * spec.columns() * spec.step_bytes);
    let copied = f64::from(spec.stage_bytes());
    let loaded = f64::from(spec.warp_count() * (spec.warp_tile[0] + spec.warp_tile[1]) * spec.step_bytes);
    let multiply = operations / operations_per_cycle(arch);
    soft_max(STEP_OVERLAP, [multiply, (copied + loaded) / SHARED_BYTES_PER_CYCLE, copied / COPY_BYTES_PER_CYCLE])
}

/// What a multiprocessor does with `mma.sync` on 16-bit operands. Only Hopper's rate is measured.
fn operations_per_cycle(arch: Arch) -> f64 {
    match arch.capability() {
        (8, 0) => 2048.0,
        (9 | 10, _) => 2700.0,
        _ => 1024.0,
    }
}

fn store_cycles(Tiling { spec, .. }: &Tiling, sink: &Sink) -> f64 {
    let sums = f64::from(spec.warp_tile[0] * spec.warp_tile[1]);
    if sink.is_split() {
        return sums * size_of::<f32>() as f64 / PARTIAL_BYTES_PER_CYCLE;
    }
    let rate = if sink.destination.vectors == Vectors::NONE { ELEMENT_BYTES_PER_CYCLE } else { VECTOR_BYTES_PER_CYCLE };
    sums * f64::from(spec.element_bytes()) / rate
}

//! The expected time of a tiling.
//!
//! Blocks that share a multiprocessor take as long as their steps occupy it or, if that is longer, as one of them takes
//! alone. Each term is a limit of the hardware. The constants are fitted on an H100, as those of Hopper's kernels are,
//! so they are effective values, which hold only together.

use warpweft_kernels::pipeline::destination::Vectors;
use warpweft_kernels::tile::product::Arithmetic;

use super::lowering::Lowering;
use super::tiling::Tiling;
use crate::arch::{Arch, Target};
use crate::conv::gemm::{Product, RUN_BYTES, Sink};
use crate::overlap::{in_waves, soft_max};

const LINE_BYTES: u64 = 128;
const SECTOR_BYTES: u64 = 32;

const LAUNCH_US: f64 = 1.75;
const CYCLES_PER_US: f64 = 1750.0;

/// The products that a split one is as long as: three, and the work of splitting and adding.
const SPLIT_PRODUCTS: f64 = 5.6;
/// What a multiprocessor's shared memory moves beside the products, counting copies in and fragments out.
const SHARED_BYTES_PER_CYCLE: f64 = 430.0;
/// What L2 brings one multiprocessor.
const COPY_BYTES_PER_CYCLE: f64 = 40.7;
/// The extra cost of copying the windowed operand, for each further cache line that a line's worth of it touches.
const SCATTERED_COPY_COST: f64 = 0.0666;
/// How sharply the slowest of those and the tensor cores hides the others.
const STEP_OVERLAP: f64 = 3.3;
/// The extra cost of a step when all multiprocessors are busy, and share L2 and the card's power.
const CONTENTION_COST: f64 = 0.0554;
/// What a filter gradient's warps spend in each step on finding their positions.
const POSITION_CYCLES: f64 = 80.8;
/// The latency of a copy, which the stages that are not being multiplied must cover.
const COPY_LATENCY_CYCLES: f64 = 787.0;

/// What a block spends on a tile besides its steps and its stores.
const TILE_CYCLES: f64 = 1770.0;
/// What it spends on starting the copies into one more stage.
const FILL_CYCLES: f64 = 157.0;
/// The start of a block, and the wait for its first copies.
const BLOCK_CYCLES: f64 = 1330.0;
/// What one warp stores as partial sums.
const PARTIAL_BYTES_PER_CYCLE: f64 = 23.5;
/// What it stores as vectors.
const VECTOR_BYTES_PER_CYCLE: f64 = 47.1;
/// What it stores one by one.
const ELEMENT_BYTES_PER_CYCLE: f64 = 1.3;
/// How sharply blocks hide each other's waits.
const BLOCK_OVERLAP: f64 = 4.03;

const READ_BYTES_PER_US: f64 = 3.2e6;
const WRITTEN_BYTES_PER_US: f64 = 1.99e6;
/// The extra cost of writes when neighbouring groups share cache lines, and when they even share sectors.
const SHARED_LINE_COSTS: [(u64, f64); 2] = [(LINE_BYTES, 1.79), (SECTOR_BYTES, 2.3)];
/// The extra cost of writing single elements between those of other phases.
const INTERLEAVED_PHASES_COST: f64 = 3.3;
/// How sharply the slower of memory and the multiprocessors hides the other.
const MEMORY_OVERLAP: f64 = 1.74;

pub(super) fn estimate_us(tiling: &Tiling, lowering: &Lowering, sink: &Sink, target: &Target) -> f64 {
    let Tiling { spec, schedule, stages, parts, resident, blocks } = tiling;
    let steps = (lowering.gathering.mean_sum / f64::from(spec.step_elements()) / f64::from(*parts)).ceil();
    let turns = schedule.tiles.div_ceil(target.multiprocessors);
    let busy = f64::from(schedule.tiles) / f64::from(turns) / f64::from(target.multiprocessors);
    let step = step_cycles(tiling, lowering, target.arch) * (1.0 + CONTENTION_COST * busy);

    let positions = if spec.sums_positions { POSITION_CYCLES } else { 0.0 };
    let lone_step = (step + positions).max(COPY_LATENCY_CYCLES / f64::from(stages - 1));
    let alone = TILE_CYCLES + FILL_CYCLES * f64::from(stages - 1) + steps * lone_step + store_cycles(tiling, sink);
    let together = |blocks: u32, alone: f64| soft_max(BLOCK_OVERLAP, [f64::from(blocks) * steps * step, alone]);
    let cycles = if tiling.is_persistent() {
        BLOCK_CYCLES + f64::from(schedule.tiles.div_ceil(*blocks)) * together(*resident, alone)
    } else {
        in_waves(turns, *resident, |blocks| together(blocks, alone + BLOCK_CYCLES))
    };

    let [read, result] = lowering.product.bytes_read_and_written();
    let written = match sink.workspace_bytes() {
        0 => result * write_factor(&lowering.product, sink),
        bytes => bytes as f64,
    };
    let memory_us = read / READ_BYTES_PER_US + written / WRITTEN_BYTES_PER_US;
    LAUNCH_US + soft_max(MEMORY_OVERLAP, [cycles / CYCLES_PER_US, memory_us])
}

/// How long one block's step occupies a multiprocessor.
fn step_cycles(Tiling { spec, .. }: &Tiling, lowering: &Lowering, arch: Arch) -> f64 {
    // A product of TF32 takes as long as two of 16 bits, so a byte of depth is always one operation on each sum.
    let operations = f64::from(spec.rows() * spec.columns() * spec.step_bytes);
    let copied = f64::from(spec.stage_bytes());
    let loaded = f64::from(spec.warp_count() * (spec.warp_tile[0] + spec.warp_tile[1]) * spec.step_bytes);
    let products = if spec.arithmetic == Arithmetic::SplitTf32 { SPLIT_PRODUCTS } else { 1.0 };
    let multiply = products * operations / arch.mma_operations_per_cycle();
    let scatter = SCATTERED_COPY_COST * further_lines(lowering) * f64::from(spec.rows() * spec.step_bytes);
    let (shared, copy) = ((copied + loaded) / SHARED_BYTES_PER_CYCLE, (copied + scatter) / COPY_BYTES_PER_CYCLE);
    soft_max(STEP_OVERLAP, [multiply, shared, copy])
}

/// About how many cache lines beyond one a line's worth of terms lies in.
fn further_lines(lowering: &Lowering) -> f64 {
    match u64::from(lowering.gathering.windowed.runs) * RUN_BYTES {
        tap_bytes @ ..LINE_BYTES => (LINE_BYTES >> tap_bytes.trailing_zeros()) as f64 - 1.0,
        tap_bytes if tap_bytes.is_multiple_of(LINE_BYTES) => 0.0,
        _ => 0.5,
    }
}

/// How much more than its bytes a result costs to write.
fn write_factor(product: &Product, sink: &Sink) -> f64 {
    let interleaved = product.groups > 1 && sink.destination.channel_step == 1;
    let shares = |bytes| interleaved && !(product.columns() * product.result.element_bytes).is_multiple_of(bytes);
    let shared: f64 = SHARED_LINE_COSTS.iter().filter(|&&(bytes, _)| shares(bytes)).map(|(_, cost)| cost).sum();
    let alternates = product.slides[0].phases > 1 && sink.destination.pixel_steps[0] == 1;
    1.0 + shared + if alternates { INTERLEAVED_PHASES_COST } else { 0.0 }
}

fn store_cycles(Tiling { spec, .. }: &Tiling, sink: &Sink) -> f64 {
    let sums = f64::from(spec.warp_tile[0] * spec.warp_tile[1]);
    if sink.is_split() {
        return sums * size_of::<f32>() as f64 / PARTIAL_BYTES_PER_CYCLE;
    }
    let rate = if sink.destination.vectors == Vectors::NONE { ELEMENT_BYTES_PER_CYCLE } else { VECTOR_BYTES_PER_CYCLE };
    sums * f64::from(spec.element_bytes()) / rate
}

//! The expected time of a tiling.
//!
//! Blocks that share a multiprocessor take as long as their k-tiles occupy it or, if that is longer, as one of them
//! takes alone. Each term is a limit of the hardware.

use warpweft_kernels::gemm::epilogue::destination::{Destination, Vectors};
use warpweft_kernels::gemm::mainloop::mma::Shape;

use super::lowering::Lowering;
use super::tiling::Tiling;
use crate::conv::families::gemm::OutputCost;
use crate::conv::families::prelude::*;

/// How sharply blocks hide each other's waits. [`soft_max`] is quick for this power, so it is not fitted.
const BLOCK_SHARPNESS: f64 = 4.0;

/// A time that no tiling of a GEMM beats, if no tile has fewer than `narrowest` columns.
pub(super) fn floor_us(gemm: &Gemm, arithmetic: Arithmetic, narrowest: u32, target: &Target) -> f64 {
    let fit = &target.calibration.ampere;
    let window_bytes =
        (gemm.channels() * gemm.a.element_bytes).next_multiple_of(VECTOR_BYTES) as f64 * gemm.taps() as f64;
    let accumulators = gemm.positions() as f64 * (gemm.groups * gemm.columns().max(narrowest.into())) as f64;
    let cycles =
        mma_factor(arithmetic, fit) * accumulators * window_bytes / target.rates.mma_operations_per_cycle(arithmetic);
    overall_us(fit.block_cycles + cycles / f64::from(target.multiprocessors), bytes_of(gemm, fit), target)
}

/// The bytes that are read, and the cost of those that are written.
fn bytes_of(gemm: &Gemm, fit: &calibration::Ampere) -> [f64; 2] {
    let ([read, written], share) = (gemm.bytes_read_and_written(), gemm.share_of_phases_with_taps());
    [read, written * (share + (1.0 - share) * fit.write_share / fit.zeros_share)]
}

/// The time of a product, in MMAs. No fit makes 3xTF32 quicker than its three.
fn mma_factor(arithmetic: Arithmetic, fit: &calibration::Ampere) -> f64 {
    if arithmetic == Arithmetic::Tf32x3 { fit.tf32x3_factor.max(3.0) } else { 1.0 }
}

/// The time of a launch, given the cycles of the busiest multiprocessor, and the cost of the bytes read and written.
fn overall_us(cycles: f64, [read, written]: [f64; 2], target: &Target) -> f64 {
    let fit = &target.calibration.ampere;
    let memory_us = (read / fit.read_share + written / fit.write_share) / target.bytes_per_us;
    fit.launch_us + soft_max(fit.sharpness, [cycles / (fit.clock_share * target.cycles_per_us), memory_us])
}

/// What the time of all tilings for one kernel depends on.
pub(super) struct Profile<'a> {
    destination: &'a Destination,
    target: &'a Target,
    /// The k-tiles of a tile, on average over the phases.
    k_tiles: f64,
    /// Those of the longest phase.
    most_k_tiles: f64,
    k_tile_cycles: f64,
    /// The cost of the bytes that are read, and of those of the result.
    bytes: [f64; 2],
}

impl<'a> Profile<'a> {
    pub fn new(shape: &Shape, lowering: &Lowering, destination: &'a Destination, target: &'a Target) -> Self {
        let fit = &target.calibration.ampere;
        let [read, result] = bytes_of(&lowering.gemm, fit);
        Self {
            destination,
            target,
            k_tiles: lowering.gathering.mean_k / f64::from(shape.k_tile),
            most_k_tiles: lowering.gathering.max_k as f64 / f64::from(shape.k_tile),
            k_tile_cycles: k_tile_cycles(shape, lowering, target),
            bytes: [read, result * write_factor(&lowering.gemm, destination, fit)],
        }
    }

    /// A cost that no tiling beats, with its reduction. `whole` and `halves` are the output paths of one split and two.
    pub fn floor(&self, tiles: u64, [whole, halves]: [Option<OutputCost>; 2]) -> Cost {
        let fit = &self.target.calibration.ampere;
        let tile = self.k_tiles.ceil() * self.k_tile_cycles;
        let us = |tiles_each: f64, own_cycles: f64, output_path: Option<OutputCost>| {
            let Some(output_path) = output_path else { return f64::INFINITY };
            let alone = fit.block_cycles + fit.tile_cycles + fit.fill_cycles + own_cycles;
            self.overall_us(soft_max(BLOCK_SHARPNESS, [tiles_each * tile, alone]), output_path) + output_path.cost.us
        };
        // Only split-K can share the work out evenly, and shorten a block's mainloop.
        let tiles_each = tiles as f64 / f64::from(self.target.multiprocessors);
        Cost {
            us: us(tiles_each.ceil(), tile, whole).min(us(tiles_each, 0.0, halves)),
            bytes: whole.map_or(0, |output_path| output_path.cost.bytes),
        }
    }

    pub fn estimate_us(&self, tiling: &Tiling, output_path: OutputCost) -> f64 {
        let fit = &self.target.calibration.ampere;
        let (&Tiling { row, stages, splits, tiles, blocks, resident }, target) = (tiling, self.target);
        let (k_tiles, tiles_each) = ((self.k_tiles / f64::from(splits)).ceil(), tiles.div_ceil(target.multiprocessors));
        let busy = f64::from(tiles) / f64::from(tiles_each) / f64::from(target.multiprocessors);
        let k_tile = self.k_tile_cycles * (1.0 + fit.contention_penalty * busy);

        let positions = if row.spec.is_wgrad { fit.wgrad_position_cycles } else { 0.0 };
        let lone_k_tile = (k_tile + positions).max(fit.copy_latency_cycles / f64::from(stages - 1));
        let stores = store_cycles(&row.spec.shape, self.destination, output_path, fit);
        let alone = fit.tile_cycles + fit.fill_cycles * f64::from(stages - 1) + k_tiles * lone_k_tile + stores;
        let together =
            |blocks: u32, alone: f64| soft_max(BLOCK_SHARPNESS, [f64::from(blocks) * k_tiles * k_tile, alone]);
        let cycles = if tiling.is_persistent() {
            fit.block_cycles + f64::from(tiles.div_ceil(blocks)) * together(resident, alone)
        } else {
            in_waves(tiles_each, resident, |blocks| together(blocks, alone + fit.block_cycles))
        };
        // However few the tiles, the launch lasts as long as one of the longest phase.
        let further_k_tiles = (self.most_k_tiles / f64::from(splits)).ceil() - k_tiles;
        self.overall_us(cycles.max(fit.block_cycles + alone + further_k_tiles * lone_k_tile), output_path)
    }

    /// The main launch's time, given the cycles of the busiest multiprocessor.
    fn overall_us(&self, cycles: f64, output_path: OutputCost) -> f64 {
        let written = if output_path.cost.bytes > 0 { output_path.cost.bytes as f64 } else { self.bytes[1] };
        overall_us(cycles, [self.bytes[0], written], self.target)
    }
}

/// How long one block's k-tile occupies a multiprocessor.
fn k_tile_cycles(shape: &Shape, lowering: &Lowering, target: &Target) -> f64 {
    let fit = &target.calibration.ampere;
    let ([rows, columns], [warp_rows, warp_columns], k_bytes) = (shape.tile, shape.warp_tile(), shape.k_tile_bytes());
    // A TF32 product takes as long as two of 16 bits, so a byte of K is always one operation on each accumulator.
    let operations = f64::from(rows * columns * k_bytes);
    let copied = f64::from(shape.stage_bytes());
    let loaded = f64::from(shape.warp_count() * (warp_rows + warp_columns) * k_bytes);
    let multiply =
        mma_factor(shape.arithmetic, fit) * operations / target.rates.mma_operations_per_cycle(shape.arithmetic);
    let scatter = fit.scattered_copy_penalty * further_lines(lowering) * f64::from(rows * k_bytes);
    let (shared, copy) =
        ((copied + loaded) / fit.shared_bytes_per_cycle, (copied + scatter) / fit.copy_bytes_per_cycle);
    soft_max(fit.k_tile_sharpness, [multiply, shared, copy])
}

/// The further cache lines that 128 bytes of a row of A touch when they span taps, on average.
fn further_lines(lowering: &Lowering) -> f64 {
    match u64::from(lowering.gathering.a.channel_vectors) * VECTOR_BYTES {
        tap_bytes @ ..LINE_BYTES => (LINE_BYTES >> tap_bytes.trailing_zeros()) as f64 - 1.0,
        tap_bytes if tap_bytes.is_multiple_of(LINE_BYTES) => 0.0,
        _ => 0.5,
    }
}

/// How much more than its bytes a result costs to write.
fn write_factor(gemm: &Gemm, destination: &Destination, fit: &calibration::Ampere) -> f64 {
    let interleaved = gemm.groups > 1 && destination.channel_stride == 1;
    let shares = |bytes| interleaved && !(gemm.columns() * gemm.result.element_bytes).is_multiple_of(bytes);
    let penalties = [LINE_BYTES, SECTOR_BYTES].into_iter().zip(fit.shared_line_penalty);
    let shared: f64 = penalties.filter(|&(bytes, _)| shares(bytes)).map(|(_, penalty)| penalty).sum();
    let alternates = gemm.dims[0].phases > 1 && destination.pixel_strides[0] == 1;
    1.0 + shared + if alternates { fit.phase_write_penalty } else { 0.0 }
}

/// What a warp takes to store its accumulators.
fn store_cycles(shape: &Shape, destination: &Destination, output_path: OutputCost, fit: &calibration::Ampere) -> f64 {
    let accumulators = f64::from(shape.warp_tile()[0] * shape.warp_tile()[1]);
    if output_path.is_split {
        return accumulators * size_of::<f32>() as f64 / fit.partial_bytes_per_cycle;
    }
    let rate =
        if destination.vectors == Vectors::NONE { fit.element_bytes_per_cycle } else { fit.vector_bytes_per_cycle };
    accumulators * f64::from(shape.element_bytes()) / rate
}

//! The expected time of a tiling. Each term is a limit of the hardware.

mod rough;

use warpweft_kernels::gemm::epilogue::destination::{Destination, Vectors};
use warpweft_kernels::gemm::mainloop::wgmma::fp8::PROMOTION_TERMS;
use warpweft_kernels::gemm::mainloop::wgmma::prepare::TRANSPOSED_COLUMNS;
use warpweft_kernels::gemm::mainloop::wgmma::{K_BLOCK_BYTES, ROW_BYTES, WARPGROUP_WARPS, WGMMA_ROWS};
use warpweft_kernels::gemm::split_k::FRAGMENT_ROWS;
use warpweft_kernels::gemm::split_k::cluster::{self, ITEM_COLUMNS};
use warpweft_kernels::instr::wgmma::WARPGROUP;
use warpweft_kernels::ops::conv::hopper::Spec;
use warpweft_kernels::ops::conv::hopper::planes::{SLAB_BYTES, SLAB_CHANNELS};

pub(super) use self::rough::floor_us;
use super::lowering::Lowering;
use super::shared_memory::BTiles;
use super::tiling::Tiling;
use crate::conv::families::gemm::{OutputCost, OutputPath};
use crate::conv::families::prelude::*;

/// How sharply the slowest limit of a k-tile hides the others. [`soft_max`] is quick for this power, so it is not fitted.
const K_TILE_SHARPNESS: f64 = 8.0;
/// What statistics add to the time of an accumulator, in fused epilogues: without a residual, and with one, whose loads they delay.
const STATISTICS_FACTORS: [f64; 2] = [1.5, 4.5];

/// About how long the tensor cores idle while a warpgroup waits for its last `wgmma` and issues the next. It is not fitted.
const DRAIN_CYCLES: f64 = 100.0;
/// What the kernels of 8-bit operands have of the fitted gaps between tiles, as they step from one to the next, and of the
/// penalty for ragged rows. Both were fitted to their candidates' times on an H200.
const QUANTIZED_SHARES: [f64; 2] = [0.6, 0.5];
/// The cycles that those kernels take for each further [batch](cluster::BATCH) of a cluster's splits.
const QUANTIZED_BATCH_CYCLES: f64 = 2400.0;

/// How the epilogue stores. It indexes [`calibration::Hopper::store_bytes_per_cycle`].
#[derive(Clone, Copy, Debug)]
enum Store {
    VectorsAlongN,
    VectorsAlongM,
    ElementsAlongM,
    Partials,
    ElementsAlongN,
}

/// The time of one `wgmma`. It takes the tensor cores a cycle for two columns, and shared memory a cycle for four.
fn wgmma_cycles(columns: f64, fit: &calibration::Hopper) -> f64 {
    soft_max(K_TILE_SHARPNESS, [columns / 2.0, fit.a_read_cycles + columns / 4.0])
}

/// What the time of all tilings of one lowering depends on.
pub(super) struct Profile {
    fit: &'static calibration::Hopper,
    /// The k-blocks of a k-tile, on average.
    k_blocks: f64,
    /// Whether `wgmma` takes A from registers.
    through_registers: bool,
    /// The cost of a copied byte of A, and of B, against one in whole cache lines.
    copy_factors: [f64; 2],
    /// How the result is stored without split-K.
    store: Store,
    /// The elements of other phases between two stored ones, within a sector.
    gap: f64,
    /// Whether the result's rows straddle cache lines.
    has_ragged_rows: bool,
    /// The A tiles that are copied for a k-tile, on average: under 1 where taps share one.
    a_tiles_per_k_tile: f64,
    /// Whether even a single split goes through the workspace.
    is_always_split: bool,
    /// What a consumer takes to store one accumulator, if there is a single split.
    accumulator_store_cycles: f64,
    /// What the named epilogue adds to the time of storing one accumulator.
    fusion_cycles: [f64; 2],
    /// What statistics add to that, even in a column that the result lacks.
    statistics_cycles: f64,
    /// How long the tensor cores idle between two tiles, besides any stores: cooperative, and ping-pong.
    gap_cycles: [f64; 2],
    cycle_us: f64,
    read_us: f64,
    /// The time of writing the result in whole cache lines.
    write_us: f64,
}

impl Profile {
    pub fn new(lowering: &Lowering, simplest: &OutputPath, target: &Target) -> Self {
        let fit = &target.calibration.hopper;
        let destination = &simplest.destination;
        let (gemm, Destination { pixel_strides, pixels, .. }) = (&lowering.gemm, destination);
        let store = match destination.vectors {
            // Unless they are whole vectors of bytes, the results of 8-bit operands take a slower, rolled loop.
            Vectors::OF_COLUMNS if gemm.is_quantized() && gemm.result.element_bytes > 1 => Store::VectorsAlongM,
            Vectors::OF_FOUR_COLUMNS => Store::VectorsAlongM,
            Vectors::OF_COLUMNS => Store::VectorsAlongN,
            _ if destination.channel_stride <= 1 => Store::ElementsAlongN,
            Vectors::OF_ROWS => Store::VectorsAlongM,
            _ => Store::ElementsAlongM,
        };
        let [gap_share, ragged_share] = if gemm.is_quantized() { QUANTIZED_SHARES } else { [1.0; 2] };
        let whole_lines = |count: u64| (count * gemm.a.element_bytes).is_multiple_of(ROW_BYTES.into());
        let copy_factor = |view: &View, cost: f64| {
            if view.strides.into_iter().filter(|&stride| stride > 1).all(whole_lines) {
                1.0
            } else {
                1.0 + ragged_share * cost
            }
        };
        let spacing = pixel_strides[0].saturating_mul(pixels.phases[0].get().into());
        let [read_bytes, result_bytes] = gemm.bytes_read_and_written();
        let read_factor = if lowering.is_wgrad() { 1.0 + fit.wgrad_read_penalty } else { 1.0 };
        let fusion_cycles = if gemm.epilogue.is_plain() { [0.0; 2] } else { fit.fusion_cycles };
        let statistics_factor = STATISTICS_FACTORS[usize::from(gemm.epilogue.has_residual)];
        let statistics_cycles = if gemm.has_statistics { statistics_factor * fit.fusion_cycles[0] } else { 0.0 };
        Self {
            fit,
            fusion_cycles,
            gap_cycles: [fit.cooperative_gap_cycles, fit.ping_pong_gap_cycles].map(|cycles| gap_share * cycles),
            statistics_cycles,
            k_blocks: lowering.mean_k_blocks(),
            through_registers: lowering.mn_major[0] && gemm.a.element_bytes > 2,
            copy_factors: [
                copy_factor(&gemm.a, fit.ragged_copy_penalty[0]),
                copy_factor(&gemm.b, fit.ragged_copy_penalty[1]),
            ],
            store,
            gap: (spacing.clamp(1, SECTOR_BYTES / gemm.result.element_bytes) - 1) as f64,
            has_ragged_rows: !whole_lines(gemm.columns()),
            read_us: read_bytes * read_factor / (fit.read_share * target.bytes_per_us),
            write_us: result_bytes / (fit.write_share * target.bytes_per_us),
            a_tiles_per_k_tile: f64::from(lowering.shared_taps).recip(),
            is_always_split: simplest.is_split(),
            accumulator_store_cycles: if simplest.is_split() {
                partial_store_cycles(fit)
            } else {
                gemm.result.element_bytes as f64 / fit.store_bytes_per_cycle[store as usize]
                    + fusion_cycles[0]
                    + statistics_cycles
            },
            cycle_us: (fit.clock_share * target.cycles_per_us).recip(),
        }
    }

    /// The time of a k-tile's MMAs once its operands have landed. `wgmma_cycles` is that of one, unless it is 3xTF32.
    fn multiply_cycles(&self, spec: &Spec, tile_rows: u32, is_ping_pong: bool, wgmma_cycles: f64) -> f64 {
        let fit = self.fit;
        let (mmas, columns) = (f64::from(tile_rows / WGMMA_ROWS) * self.k_blocks, f64::from(spec.columns));
        if spec.arithmetic == Arithmetic::Tf32x3 {
            let fragment = fit.tf32x3_a_cycles[usize::from(self.through_registers)];
            let busy = mmas * (fit.tf32x3_column_cycles * columns + fragment);
            return busy + fit.tf32x3_wait_cycles / f64::from(spec.consumers) + fit.tf32x3_b_cycles * columns;
        }
        let lockstep = if is_ping_pong { 1.0 } else { 1.0 + fit.cooperative_penalty };
        let fragments =
            if self.through_registers { 1.0 + fit.register_a_penalty[usize::from(is_ping_pong)] } else { 1.0 };
        // In ping-pong, no other consumer multiplies while FP8 is promoted, at a cycle for each of a thread's accumulators.
        let promotions = self.k_blocks * f64::from(K_BLOCK_BYTES) / f64::from(PROMOTION_TERMS);
        let promotion = f64::from(tile_rows * spec.columns / WARPGROUP) + DRAIN_CYCLES;
        let promotes = spec.arithmetic == Arithmetic::Fp8 && !spec.lacks_totals;
        let stalls = if promotes && is_ping_pong { promotions * promotion } else { 0.0 };
        mmas * lockstep * fragments * wgmma_cycles + stalls
    }

    /// What the producer's threads take for a k-tile, if they gather or transpose: the time of their busiest warp, and
    /// the time for which they keep shared memory from the MMAs. A resident B tile is not `transposed` again.
    fn thread_cycles(&self, spec: &Spec, tile_rows: u32, lowering: &Lowering, transposed: bool) -> [f64; 2] {
        let (fit, preparing) = (self.fit, lowering.preparing_warps(spec));
        let [mut busiest, mut shared] = [0.0; 2];
        if lowering.is_gathered() {
            let slabs = (tile_rows + if lowering.is_wgrad() { spec.columns } else { 0 }) / SLAB_CHANNELS;
            let copies = f64::from(SLAB_BYTES / LANES / lowering.gathered[0]);
            let each = fit.gather_cycles[0] + fit.gather_cycles[1] * copies;
            busiest = f64::from(slabs) / f64::from(lowering.loading_warps(spec)) * each;
            shared = f64::from(slabs) * copies * fit.gather_shared_cycles;
        }
        // 3xTF32 rewrites each B tile anyway.
        if transposed && lowering.transposes_b() && spec.arithmetic == Arithmetic::Tf32 {
            let halves = spec.columns / TRANSPOSED_COLUMNS;
            busiest = busiest.max(f64::from(halves.div_ceil(preparing)) * fit.transpose_cycles);
            shared += f64::from(halves) * fit.transpose_shared_cycles;
        }
        [busiest, shared]
    }

    /// What a block takes to reduce and store its share of a tile, in a cluster of so many `splits`.
    fn cluster_cycles(&self, spec: &Spec, tile_rows: u32, splits: u32) -> f64 {
        let (fit, accumulators) = (self.fit, f64::from(tile_rows * spec.columns));
        let items = (tile_rows / FRAGMENT_ROWS) * (spec.columns / ITEM_COLUMNS);
        let rounds = f64::from(items.div_ceil(splits * spec.consumers * WARPGROUP_WARPS));
        let (remote_share, has_pairs) = (1.0 - f64::from(splits).recip(), matches!(self.store, Store::VectorsAlongN));
        fit.cluster_barrier_cycles
            + accumulators * remote_share * size_of::<f32>() as f64 / fit.cluster_bytes_per_cycle
            + rounds * fit.cluster_item_cycles[usize::from(!has_pairs)]
            + accumulators / f64::from(splits) * self.gap * fit.cluster_gap_cycles
    }
}

/// What a consumer takes to store one accumulator as a partial.
fn partial_store_cycles(fit: &calibration::Hopper) -> f64 {
    size_of::<f32>() as f64 / fit.store_bytes_per_cycle[Store::Partials as usize]
}

/// The cost of memory traffic for tiles of `tile_rows`, against that at a steady rate.
fn burst(lowering: &Lowering, tile_rows: u32, fit: &calibration::Hopper) -> f64 {
    if lowering.is_wgrad() { 1.0 } else { 1.0 + fit.burst_penalty / 256.0 * f64::from(tile_rows) }
}

/// One tiling's main launch. A *work unit* is one phase of one split of a tile.
pub(super) struct Work<'a> {
    pub tiling: &'a Tiling,
    pub lowering: &'a Lowering,
    pub profile: &'a Profile,
    pub output_path: OutputCost,
    pub target: &'a Target,
}

impl Work<'_> {
    pub fn estimate_us(&self) -> f64 {
        let fit = self.profile.fit;
        let &Self { tiling, lowering, profile, output_path, target } = self;
        let write_us = if output_path.cost.bytes > 0 {
            output_path.cost.bytes as f64 / (fit.write_share * target.bytes_per_us)
        } else {
            profile.write_us
        };
        let memory_us = burst(lowering, tiling.tile_rows, fit) * (profile.read_us + write_us * self.write_factor());
        let store = self.store_cycles();
        let ends =
            fit.fill_k_tiles * (self.a_bytes() + f64::from(tiling.bytes.b_bytes)) / fit.copy_bytes_per_cycle + store;
        fit.launch_us
            + soft_max(fit.sharpness, [self.cycles(store) * profile.cycle_us, memory_us])
            + ends * profile.cycle_us
    }

    /// From the busiest block's first MMA to its last. `store` is the cycles of one epilogue.
    fn cycles(&self, store: f64) -> f64 {
        let fit = self.profile.fit;
        let (tiling, counts, k_tiles_per_a_tile) =
            (self.tiling, &self.lowering.counts, self.lowering.k_tiles_per_a_tile());
        let ([tile_phases, phase_tiles], tiles) = (tiling.phases, tiling.tiles.div_ceil(tiling.blocks));
        let tile_a_tiles = if tile_phases > 1 { counts.k_tiles / k_tiles_per_a_tile } else { counts.phase_a_tiles };
        let unit_k_tiles =
            f64::from(tile_a_tiles.div_ceil(tiling.splits) * k_tiles_per_a_tile) / f64::from(tile_phases);
        let units = f64::from(tiles) * f64::from(tile_phases);
        // The share of the multiprocessors that are at work, on average.
        let busy = f64::from(tiling.tiles) / (f64::from(tiles) * f64::from(self.target.multiprocessors));

        let first = unit_k_tiles * self.k_tile_cycles(tiling.bytes.b_bytes.into(), busy);
        if units == 1.0 {
            return first;
        }
        let later =
            if tiling.b_tiles == BTiles::Resident { unit_k_tiles * self.k_tile_cycles(0.0, busy) } else { first };
        let period = if tiling.is_ping_pong {
            (later + self.profile.gap_cycles[1])
                .max((later + store + fit.ping_pong_tile_cycles) / f64::from(tiling.row.spec.consumers))
        } else {
            later + store + self.profile.gap_cycles[0]
        };
        // How long a phase is on average, against the longest, where blocks take them one by one.
        let evenness =
            f64::from(counts.k_tiles) / (f64::from(phase_tiles) * f64::from(tile_a_tiles * k_tiles_per_a_tile));
        ((first + (units - 1.0) * period) * evenness.min(1.0)).max(first)
    }

    /// The time of a k-tile that copies `b_bytes` of B, while the `busy` share of the multiprocessors work.
    fn k_tile_cycles(&self, b_bytes: f64, busy: f64) -> f64 {
        let fit = self.profile.fit;
        let (&Self { tiling, lowering, profile, .. }, a_tiles) =
            (self, f64::from(self.lowering.k_tiles_per_a_tile()).recip());
        let copied = profile.copy_factors[0] * self.a_bytes() * a_tiles + profile.copy_factors[1] * b_bytes;
        let b_copies = if lowering.mn_major[1] { tiling.bytes.b_bytes / ROW_BYTES / lowering.k_tile() } else { 1 };
        let copies = tiling.bytes.mean_copies * a_tiles + f64::from(b_copies);
        let issue = fit.k_tile_cycles[usize::from(lowering.is_wgrad())] + fit.copy_issue_cycles * copies;
        let latency = fit.copy_latency_cycles / f64::from(tiling.stages - 2);
        let spec = &tiling.row.spec;
        let multiply = profile.multiply_cycles(
            spec,
            tiling.tile_rows,
            tiling.is_ping_pong,
            wgmma_cycles(spec.columns.into(), fit),
        );
        let [threads, shared] = profile.thread_cycles(spec, tiling.tile_rows, lowering, b_bytes > 0.0);
        let limits = [multiply + shared, copied / fit.copy_bytes_per_cycle, issue.max(threads), latency];
        let k_tile = soft_max(K_TILE_SHARPNESS, limits);
        k_tile + fit.contention_cycles / 100.0 * busy * copied
    }

    fn a_bytes(&self) -> f64 {
        self.tiling.bytes.mean_copies * f64::from(self.tiling.bytes.copy_bytes)
    }

    fn store(&self) -> Store {
        if self.output_path.is_split { Store::Partials } else { self.profile.store }
    }

    /// What one consumer takes to store its share of a work unit.
    fn store_cycles(&self) -> f64 {
        let fit = self.profile.fit;
        let (tiling, spec, gemm) = (self.tiling, &self.tiling.row.spec, &self.lowering.gemm);
        if tiling.is_in_clusters {
            let further = if gemm.is_quantized() { (tiling.splits - 1) / cluster::BATCH as u32 } else { 0 };
            return self.profile.cluster_cycles(spec, tiling.tile_rows, tiling.splits)
                + f64::from(further) * QUANTIZED_BATCH_CYCLES;
        }
        let loads_ahead = spec.prefetches && matches!(self.store(), Store::VectorsAlongN | Store::VectorsAlongM);
        let (element_bytes, fusion_cycles) = match self.output_path.is_split {
            true => (size_of::<f32>() as f64, 0.0),
            false => (gemm.result.element_bytes as f64, self.profile.fusion_cycles[usize::from(!loads_ahead)]),
        };
        let accumulators = f64::from(spec.consumer_rows) * gemm.columns() as f64 / f64::from(tiling.column_tiles);
        let rivals = if tiling.is_ping_pong { 1.0 } else { f64::from(spec.consumers).sqrt() };
        let gap = if matches!(self.store(), Store::ElementsAlongM) { self.profile.gap } else { 0.0 };
        let bytes = element_bytes * (1.0 + fit.spaced_store_penalty * gap);
        let statistics = f64::from(spec.consumer_rows * spec.columns) * self.profile.statistics_cycles;
        accumulators * rivals * (bytes / fit.store_bytes_per_cycle[self.store() as usize] + fusion_cycles)
            + rivals * statistics
    }

    /// The cost of a written byte, against one in whole cache lines.
    fn write_factor(&self) -> f64 {
        let fit = self.profile.fit;
        match self.store() {
            Store::VectorsAlongN if self.tiling.column_tiles > 1 && self.profile.has_ragged_rows => {
                1.0 + fit.shared_line_penalty
            }
            Store::ElementsAlongM => 1.0 + fit.element_write_penalty + fit.spaced_write_penalty * self.profile.gap,
            Store::Partials => fit.partial_write_factor,
            _ => 1.0,
        }
    }
}

//! The expected time of a tiling.
//!
//! It is the slowest of issuing instructions, shared memory, the tensor cores, memory, and the time that a block takes
//! alone.

use warpweft_kernels::ops::conv::halo::{FRAGMENT_COLUMNS, FRAGMENT_ROWS, Shape, THREADS, VECTOR_BYTES, WARPS};
use warpweft_kernels::ops::conv::halo::{copy, epilogue::StorePattern, halo_tile::gather_batch};

use super::Trial;
use super::layout::Layout;
use super::output::Stores;
use super::tiling::Schedule;
use crate::calibration;
use crate::conv::families::prelude::*;
use crate::device::arch;

const LINE_BYTES: f64 = arch::LINE_BYTES as f64;

/// How a launch shares out its work.
pub(super) struct Work {
    pub blocks: u64,
    /// The blocks that fit a multiprocessor together.
    pub resident: u32,
    pub schedule: Schedule,
    /// The warp tiles that a block computes for each tile.
    pub warp_tiles: u64,
    /// The k-blocks of a warp tile.
    pub k_blocks: u64,
}

/// What one block takes of each resource, and what the whole launch takes of memory.
struct Demand<'a> {
    trial: &'a Trial<'a>,
    fit: &'static calibration::Halo,
    /// The instructions of all warps.
    instructions: f64,
    shared_bytes: f64,
    mmas: f64,
    /// The block's time if nothing else ran.
    cycles: f64,
    /// The bytes that the block reads from L2.
    read_bytes: f64,
    /// The size of the tensors that halo tiles are copied from.
    source_bytes: f64,
    /// The bytes that the launch moves to and from memory, with the penalties for short segments.
    memory_bytes: f64,
}

/// The time of fprop's or dgrad's main launch, whose B tile has `b_tile_bytes`.
pub(super) fn fprop_us(trial: &Trial, work: &Work, halo: &Layout, b_tile_bytes: u64, stores: Stores) -> f64 {
    let (tiling, mut demand) = (&trial.tiling, Demand::new(trial));
    let (tiles, k_tiles) = (work.schedule.tiles_per_block, tiling.k_tiles(trial.gemm));
    let (warp_tiles, turns) = (tiles * work.warp_tiles, tiles * work.warp_tiles.div_ceil(WARPS.into()));
    // With several k-tiles, each turn of the warps copies both operands again.
    let [halo_copies, b_copies] = if k_tiles > 1 { [k_tiles * turns; 2] } else { [tiles, 1] };
    demand.copy(halo, halo_copies as f64);
    demand.copy_b_tile(b_tile_bytes as f64 * b_copies as f64);
    demand.fill_tables([halo.pixels, tiling.positions()], work.schedule);
    demand.multiply(tiling.tile[0], [warp_tiles, turns].map(|count| count as f64 * work.k_blocks as f64));
    demand.store(tiling.tile[0], stores, [warp_tiles as f64, turns as f64]);
    demand.us(work.blocks, work.resident)
}

/// The time of wgrad's main launch.
pub(super) fn wgrad_us(trial: &Trial, work: &Work, halos: &[Layout; 2]) -> f64 {
    let (shape, tiles, mut demand) = (trial.tiling.shape, work.schedule.tiles_per_block as f64, Demand::new(trial));
    halos.iter().for_each(|halo| demand.copy(halo, tiles));
    demand.fill_tables([halos[0].pixels + halos[1].pixels, 0], work.schedule);
    let counts = [work.warp_tiles, work.warp_tiles.div_ceil(WARPS.into())];
    demand.multiply(trial.tiling.tile[0], counts.map(|count| tiles * (count * work.k_blocks) as f64));
    demand.issue_in_each_warp(tiles * demand.fit.warp_tile_instructions + f64::from(shape.rows * shape.columns / 8));
    demand.us(work.blocks, work.resident)
}

/// A time that the main launch cannot beat with this trial's kernel, merged groups and k-tiles, whatever its tile.
///
/// It is that of ideal tiles, which are full, overlap nowhere, need no tables, and are shared out evenly.
pub(super) fn floor_us(trial @ Trial { entry, gemm, tiling, target, .. }: &Trial) -> f64 {
    /// A tile's width that cuts no line, and is free of bank conflicts.
    const LINE: u64 = 1 << 32;
    /// Whole batches of any gather, and more than fit shared memory.
    const PIXELS: u64 = 3 << 20;
    let (shape, k_tiles, mut demand) = (tiling.shape, tiling.k_tiles(gemm), Demand::new(trial));
    let positions = gemm.positions() as f64 * tiling.channel_tiles(gemm) as f64 / f64::from(target.multiprocessors);
    let mut copy = |mut halo: Layout, pixels: f64| {
        (halo.extents[0], halo.pixels) = (LINE, PIXELS);
        demand.copy(&halo, pixels * k_tiles as f64 / PIXELS as f64);
    };
    let own_pixels =
        tiling.windows.iter().zip(tiling.extents()).map(|(window, extent)| window.stride.min(extent) as f64);
    copy(Layout::a(tiling, gemm), positions * own_pixels.product::<f64>());

    let (vector, columns) = (u64::from(shape.vector_channels()), u64::from(shape.columns));
    let column_tiles = (tiling.merged_channels(gemm)[1] * gemm.phases()).div_ceil(columns);
    let among_warps = |count: f64| [count, count / f64::from(WARPS)];
    let rows = positions * (tiling.merged_groups * column_tiles) as f64;
    if gemm.pass == Pass::Filter {
        // A block holds only a few warp tiles' planes, which it may copy in vectors where it could not copy them all so.
        let [mut all, one] = [column_tiles, 1].map(|tiles| Layout::gradient(tiling, gemm, tiles * columns / vector));
        all.is_vectorized = one.is_vectorized;
        copy(all, positions);
        let row_tiles = k_tiles * (tiling.k_vectors() * vector).div_ceil(shape.rows.into());
        demand.multiply(LINE, among_warps(rows / (2 * vector) as f64 * row_tiles as f64));
    } else {
        let warp_tiles = rows / f64::from(shape.rows);
        demand.multiply(LINE, among_warps(warp_tiles * (k_tiles * tiling.k_vectors().div_ceil(2)) as f64));
        demand.store(LINE, Stores::new(tiling, gemm), among_warps(warp_tiles));
    }
    // This one block stands for all of a multiprocessor's, which run side by side.
    demand.cycles /= f64::from(entry.resident_blocks);
    demand.us(target.multiprocessors.into(), 1)
}

impl<'a> Demand<'a> {
    fn new(trial: &'a Trial<'a>) -> Self {
        let [instructions, shared_bytes, mmas, cycles, read_bytes, source_bytes, memory_bytes] = [0.0; 7];
        let fit = &trial.target.calibration.halo;
        Self { trial, fit, instructions, shared_bytes, mmas, cycles, read_bytes, source_bytes, memory_bytes }
    }

    /// Whether vectors are copied through registers, so that a thread waits for each batch.
    fn is_turing(&self) -> bool {
        self.trial.entry.tier == Tier::Sm75
    }

    /// Adds `instructions` that the block's warps issue so many times in `all`, and the `busiest` of them so many.
    fn issue(&mut self, instructions: f64, [all, busiest]: [f64; 2]) {
        self.instructions += all * instructions;
        self.cycles += busiest * instructions * self.fit.instruction_cycles;
    }

    fn issue_in_each_warp(&mut self, instructions: f64) {
        self.issue(instructions, [WARPS.into(), 1.0]);
    }

    /// Adds the start of a block, and the tables of so many pixels and positions.
    fn fill_tables(&mut self, counts: [u64; 2], schedule: Schedule) {
        let each: f64 =
            (0..2).map(|i| counts[i].div_ceil(THREADS.into()) as f64 * self.fit.table_instructions[i]).sum();
        let fills = if schedule.refills_tables { schedule.tiles_per_block } else { 1 };
        self.issue_in_each_warp(self.fit.block_instructions + each * fills as f64);
    }

    /// Adds the copying of a halo tile, so many `times`, and the reading of its tensor from memory.
    fn copy(&mut self, halo: &Layout, times: f64) {
        let (vectors, size) = ((halo.pixels * halo.planes()) as f64, halo.view.element_bytes);
        let (iterations, elements) = ((vectors / f64::from(THREADS)).ceil(), u64::from(VECTOR_BYTES) / size);
        let (batch, [copied, gathered, element]) = (gather_batch(size as usize) as f64, self.fit.vector_instructions);
        let (batches, instructions) = match (halo.is_vectorized, (iterations / batch).ceil()) {
            (true, _) if self.is_turing() => {
                let batches = (iterations / copy::BATCH as f64).ceil();
                (batches, batches * copy::BATCH as f64 * copied)
            }
            (true, _) => (1.0, iterations * copied),
            (false, batches) => (batches, batches * batch * (gathered + elements as f64 * element)),
        };
        let channels = halo.merged_groups * halo.merged_channels.min(halo.merged_planes * elements);
        let read = (halo.pixels * channels * size) as f64;
        self.issue_in_each_warp(times * (self.fit.copy_instructions + instructions));
        self.shared_bytes +=
            times * (vectors * f64::from(VECTOR_BYTES) + if halo.is_vectorized { 0.0 } else { 2.0 * read });
        self.cycles += times * batches * self.fit.load_cycles;
        self.read_bytes += times * read;
        self.source_bytes += halo.view.bytes(self.trial.gemm.groups);
        self.access_memory(&halo.view, [halo.extents[0], channels], self.fit.segment_penalty[0]);
    }

    fn copy_b_tile(&mut self, bytes: f64) {
        self.issue_in_each_warp(bytes / f64::from(THREADS * VECTOR_BYTES) * self.fit.vector_instructions[0]);
        if self.is_turing() {
            self.cycles += bytes / f64::from(THREADS * VECTOR_BYTES) / copy::BATCH as f64 * self.fit.load_cycles;
        }
        self.shared_bytes += bytes;
        self.read_bytes += bytes;
    }

    /// Adds one pass over a tensor in tiles of so many pixels along the `width`, and so many `channels`.
    fn access_memory(&mut self, view: &View, [width, channels]: [u64; 2], segment_penalty: f64) {
        let groups = self.trial.gemm.groups;
        let segment_bytes = match view.is_channels_last() {
            true if channels < groups * view.sizes[CHANNEL] => (channels * view.element_bytes) as f64,
            false if width < view.sizes[WIDTH] => (width * view.element_bytes) as f64,
            _ => LINE_BYTES,
        };
        self.memory_bytes += view.bytes(groups) * (1.0 + segment_penalty * (LINE_BYTES / segment_bytes - 1.0).max(0.0));
    }

    /// Adds `k_blocks` of tiles of this `width`: so many in all warps, and so many in the busiest.
    fn multiply(&mut self, width: u64, k_blocks: [f64; 2]) {
        let (Shape { rows, columns, arithmetic, .. }, fit) = (self.trial.tiling.shape, self.fit);
        let (m, n) = (f64::from(rows / FRAGMENT_ROWS), f64::from(columns / FRAGMENT_COLUMNS));
        let (is_wgrad, words) = (self.trial.gemm.pass == Pass::Filter, 4.0 * m + 2.0 * n);
        let (mmas, tf32x3) =
            if arithmetic == Arithmetic::Tf32x3 { (3.0 * m * n, 4.5 * words + 4.0 * m * n) } else { (m * n, 0.0) };
        let loads = if is_wgrad && arithmetic != Arithmetic::Half { 2.0 * words } else { 2.0 * m + n };
        let conflicts =
            if width.is_multiple_of(8) { 0.0 } else { fit.bank_conflict_penalty * (8.0 / width as f64).min(1.0) };
        self.issue(fit.k_block_instructions + loads + mmas + tf32x3, k_blocks);
        self.shared_bytes += k_blocks[0] * words * LINE_BYTES * (1.0 + conflicts);
        self.mmas += k_blocks[0] * mmas;
        self.cycles += k_blocks[1] * fit.k_block_cycles[usize::from(is_wgrad)];
    }

    /// Adds the epilogue of fprop's `warp_tiles`, in tiles of this `width`: so many in all, and so many in the busiest warp.
    fn store(&mut self, width: u64, stores: Stores, warp_tiles: [f64; 2]) {
        let (&Trial { gemm, tiling, .. }, epilogue, fit) = (self.trial, self.trial.gemm.epilogue, self.fit);
        let (shape, [element, vector, fast_element]) = (tiling.shape, fit.store_instructions);
        // Lanes that are left over after the last whole row are idle.
        let idling = f64::from(LANES) / (stores.rows() * stores.row_lanes) as f64;
        let per_element = match stores.pattern {
            StorePattern::VECTORS => idling * vector / f64::from(shape.vector_channels()),
            StorePattern::ROW_PER_LANE => fast_element,
            StorePattern::COLUMN_PER_LANE if epilogue.is_plain() => {
                fast_element * f64::from(shape.columns.next_power_of_two()) / f64::from(shape.columns)
            }
            _ => idling * element,
        };
        let accumulators = f64::from(shape.rows * shape.columns);
        let (instructions, staging_bytes) = match epilogue.is_plain() && gemm.result_dtype == gemm.dtype {
            true if stores.pattern == StorePattern::VECTORS && shape.has_lane_vectors() => {
                (f64::from(shape.rows / 8) * fit.register_store_instructions, 0)
            }
            true => (accumulators / f64::from(LANES) * per_element, 8),
            false => (accumulators / f64::from(LANES) * (per_element + fit.epilogue_instructions), 8),
        };
        self.issue(fit.warp_tile_instructions + instructions, warp_tiles);
        let tensors = 1 + u64::from(epilogue.has_residual);
        self.shared_bytes +=
            warp_tiles[0] * accumulators * (staging_bytes + tensors * gemm.result.element_bytes) as f64;

        let segment = [width * gemm.phases_by_axis()[0], tiling.merged_channels(gemm)[1].min(shape.columns.into())];
        self.access_memory(&gemm.result, segment, fit.segment_penalty[1]);
        if epilogue.has_residual {
            self.access_memory(&gemm.result, segment, fit.segment_penalty[0]);
        }
    }

    /// The time of a launch of so many `blocks`, of which a multiprocessor holds `resident` at once.
    fn us(&self, blocks: u64, resident: u32) -> f64 {
        const MMA_OPERATIONS: f64 = (FRAGMENT_ROWS * FRAGMENT_COLUMNS * 2 * VECTOR_BYTES) as f64;
        let (target, fit) = (self.trial.target, self.fit);
        let mma_rate = target.rates.mma_operations_per_cycle(self.trial.tiling.shape.arithmetic);
        let own_blocks = blocks.div_ceil(target.multiprocessors.into()) as f64;
        let [issue, shared, mmas, alone] = [
            own_blocks * self.instructions / fit.instructions_per_cycle,
            own_blocks * self.shared_bytes / fit.shared_bytes_per_cycle,
            own_blocks * self.mmas * MMA_OPERATIONS * (1.0 + fit.mma_penalty) / mma_rate,
            (own_blocks / f64::from(resident)).ceil() * self.cycles,
        ]
        .map(|cycles| cycles / (fit.clock_share * target.cycles_per_us));
        let reread_bytes = (self.read_bytes * blocks as f64 - self.source_bytes).max(0.0);
        let memory = (self.memory_bytes + fit.reread_factor * reread_bytes) / (fit.memory_share * target.bytes_per_us);
        fit.launch_us + soft_max(fit.sharpness, [issue, shared, mmas, alone, memory])
    }
}

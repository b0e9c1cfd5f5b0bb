//! The expected time of the kernel.

use warpweft_kernels::gemm::mainloop::fma::Shape;
use warpweft_kernels::table::Row;

use crate::conv::families::prelude::*;

/// How sharply blocks hide each other's waits, and memory and the multiprocessors each other. [`soft_max`] is quick for
/// this power, so it is not fitted.
const SHARPNESS: f64 = 4.0;

/// The FMAs that a multiprocessor completes in a cycle with this kernel, or none if the device cannot run it.
pub(super) fn fmas_per_cycle(row: &Row<Shape>, target: &Target) -> Option<f64> {
    /// The rate of `m8n8k4`, which is all that an A100's tensor cores do and half of what Hopper's do.
    const MOST_WITH_8_ROWS: f64 = 64.0;
    target.admit(row.entry.tier).ok()?;
    let rate = match row.spec.dmma_rows {
        None => target.rates.fmas_per_cycle(row.spec.dtype),
        Some(8) => target.rates.tensor_f64.min(MOST_WITH_8_ROWS),
        Some(_) => target.rates.tensor_f64,
    };
    (rate > 0.0).then_some(rate)
}

/// A time that no kernel beats, if none has fewer than `narrowest` columns or passes `fmas_per_cycle`.
pub(super) fn floor_us(problem: &Problem, narrowest: u32, fmas_per_cycle: f64, target: &Target) -> f64 {
    let fit = &target.calibration.fma;
    let columns = if problem.ordinary_pass() == Pass::Data { problem.group_inputs() } else { problem.group_outputs() };
    let fmas =
        problem.products() * (f64::from(narrowest) / columns as f64).max(1.0) / f64::from(target.multiprocessors);
    let cycles = (fmas / fmas_per_cycle).max(fit.tile_cycles + fit.k_tile_cycles);
    fit.launch_us + cycles / (fit.clock_share * target.cycles_per_us)
}

/// Blocks that share a multiprocessor take as long as their instructions occupy it or, if that is longer, as one of
/// them takes alone.
pub(super) fn estimate_us(
    (shape, fmas_per_cycle): (&Shape, f64),
    gemm: &Gemm,
    [tiles, resident]: [u32; 2],
    k_tiles: f64,
    target: &Target,
) -> f64 {
    let fit = &target.calibration.fma;
    let [rows, columns] = shape.tile.map(f64::from);
    let (is_dmma, has_whole_lines) =
        (shape.dmma_rows.is_some(), u64::from(shape.k_tile * shape.acc_bytes()) >= LINE_BYTES);
    let load_cycles = fit.load_cycles * if has_whole_lines { 1.0 + fit.whole_line_load_penalty } else { 1.0 };
    let per_k = rows * columns / fmas_per_cycle + load_cycles * (rows + columns);
    let busy = k_tiles * f64::from(shape.k_tile) * per_k + fit.store_cycles * rows * columns;
    let alone = fit.tile_cycles + k_tiles * fit.k_tile_cycles + busy;
    let together = |blocks: u32| soft_max(SHARPNESS, [f64::from(blocks) * busy, alone]);
    let cycles = in_waves(tiles.div_ceil(target.multiprocessors), resident, together);
    // Neighbouring rows are then whole planes apart, so each part of a line is an access of its own to memory.
    let cuts_lines = is_dmma && !has_whole_lines && gemm.pass == Pass::Filter && !gemm.a.is_channels_last();
    let bytes = gemm.bytes_read_and_written().iter().sum::<f64>()
        * if cuts_lines { 1.0 + fit.partial_line_penalty } else { 1.0 };
    let memory_us = bytes / (fit.memory_share[usize::from(is_dmma)] * target.bytes_per_us);
    fit.launch_us + soft_max(SHARPNESS, [cycles / (fit.clock_share * target.cycles_per_us), memory_us])
}

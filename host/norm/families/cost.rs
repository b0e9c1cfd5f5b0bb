//! The expected times of a normalisation's launches.
//!
//! They are rough. They are not fitted, and borrow the launch time and the share of memory of the repacking kernel, which
//! also streams.

use warpweft_kernels::ops::norm::merge::BATCH;
use warpweft_kernels::ops::norm::tiled::Spec;

use super::division::Division;
use super::{Merge, Sweep};
use crate::Activation;
use crate::families::overlap::{in_waves, soft_max};
use crate::norm::problem::Problem;
use crate::prelude::*;

/// How long a thread waits for a load: while memory is busy, and from an idle L2.
const LOAD_US: [f64; 2] = [0.7, 0.35];
/// The time of a merge within a block, and what a cluster's barrier adds.
const MERGE_US: [f64; 2] = [0.8, 0.6];
/// The share of L2 that holds what a second sweep wants, beside the results and the copies between its halves.
const L2_SHARE: f64 = 0.4;
/// The cost of reading a byte again from L2, against reading it from memory.
const REREAD_FACTOR: f64 = 0.4;
/// What each separate stretch of memory that a block touches costs besides its bytes.
const STRETCH_BYTES: f64 = 16.0;
/// What multiplies the cost of accesses of single elements.
const ELEMENT_FACTOR: f64 = 1.5;
/// A thread's instructions in a sweep: outside its loop, for each row, and for each element of each tensor.
const INSTRUCTIONS: [f64; 3] = [500.0, 30.0, 5.0];
/// What an activation other than ReLU adds for each element.
const ACTIVATION_INSTRUCTIONS: f64 = 10.0;
/// The instructions of whole warps that a multiprocessor issues in a cycle.
const ISSUE_RATE: f64 = 3.0;
/// The time of an instruction in a warp that runs alone.
const INSTRUCTION_CYCLES: f64 = 2.5;
const SHARPNESS: f64 = 4.0;

pub(super) fn sweep_us(problem: &Problem, target: &Target, spec: &Spec, division: &Division<'_>, sweep: &Sweep) -> f64 {
    let &Sweep { entry, grid, ring_rows, inputs, reduces, applies } = sweep;
    let per_multiprocessor = target.resident_blocks(entry, grid.shared_bytes.into());
    let resident = per_multiprocessor * target.resident_clusters(grid.cluster).max(1) * grid.cluster;
    let (rows, is_fused) = (division.thread_rows() as f64, reduces && applies);
    let tensor_bytes = problem.elements() as f64 * problem.dtypes[0].size() as f64;
    let block_bytes = tensor_bytes / f64::from(grid.blocks);

    // In whole tensors.
    let is_reduced = problem.is_backward() || !problem.is_inference;
    let twice_read = f64::from(if problem.is_backward() { inputs } else { is_reduced.into() });
    let written = f64::from(u32::from(applies) + u32::from(reduces && problem.has_residual_gradient()));
    let uncached = if is_fused { (1.0 - f64::from(ring_rows) / rows).max(0.0) } else { 1.0 };
    let reread = if applies { twice_read * uncached } else { 0.0 };
    let first_read = f64::from(inputs) - if reduces { 0.0 } else { twice_read };
    let live_bytes = reread * if is_fused { block_bytes * f64::from(resident.min(grid.blocks)) } else { tensor_bytes };
    let hits = (L2_SHARE * target.l2_bytes as f64 / live_bytes.max(1.0)).min(1.0);
    let traffic = first_read + written + reread * (1.0 - hits * (1.0 - REREAD_FACTOR));
    let bytes_per_us = target.calibration.repack.memory_share[0] * target.bytes_per_us;
    let memory_us = traffic * block_bytes * waste(division, problem.dtypes[0]) / bytes_per_us;

    let merges = u32::from(reduces) + u32::from(is_fused);
    let merge_us = f64::from(merges) * MERGE_US[0] + if grid.cluster > 1 { MERGE_US[1] } else { 0.0 };
    let is_long = !matches!(problem.activation, Activation::Identity | Activation::Relu);
    let activation = if is_long && (applies || problem.is_backward()) { ACTIVATION_INSTRUCTIONS } else { 0.0 };
    let element_instructions = INSTRUCTIONS[2] * (f64::from(inputs) + written) + activation;
    let sweeps = f64::from(u32::from(reduces) + u32::from(applies));
    let loop_instructions = sweeps * rows * (INSTRUCTIONS[1] + f64::from(spec.vector) * element_instructions);
    let busy_warps = (division.width * division.ranks).div_ceil(LANES.into()) as f64;
    let instructions = sweeps * f64::from(entry.threads / LANES) * INSTRUCTIONS[0] + busy_warps * loop_instructions;
    let issue_us = instructions / (ISSUE_RATE * target.cycles_per_us);

    let loads_us = rows * if is_fused { 1.0 + uncached } else { 1.0 } / f64::from(spec.rows_ahead) * LOAD_US[0];
    let latency_us =
        merge_us + LOAD_US[0] + loads_us.max(loop_instructions * INSTRUCTION_CYCLES / target.cycles_per_us);

    let together = |blocks: u32| {
        let neighbours = f64::from(blocks.div_ceil(target.multiprocessors));
        soft_max(SHARPNESS, [f64::from(blocks) * memory_us, latency_us, neighbours * issue_us])
    };
    // The blocks of the first wave all merge at once, so memory idles meanwhile.
    target.calibration.repack.launch_us + merge_us + in_waves(grid.blocks, resident, together)
}

/// The cost of a block's accesses against that of long, aligned ones.
fn waste(division: &Division<'_>, dtype: DType) -> f64 {
    let (view, size) = (division.view, dtype.size() as u64);
    let (inner, vectors) =
        if view.ranks_innermost { (view.rows[0], division.ranks) } else { (view.columns, division.width) };
    if !inner.has_stride(view.vector) && inner.size > 1 {
        return (SECTOR_BYTES / size) as f64;
    }
    let bytes = vectors.min(inner.size) * view.vector * size;
    let is_whole_row = !view.ranks_innermost && view.rows[0].has_stride(vectors * view.vector);
    let split_sector = if bytes.is_multiple_of(SECTOR_BYTES) { 0.0 } else { SECTOR_BYTES as f64 };
    let stretches = if is_whole_row { 1.0 } else { 1.0 + (STRETCH_BYTES + split_sector) / bytes as f64 };
    stretches * if view.vector == 1 { ELEMENT_FACTOR } else { 1.0 }
}

pub(super) fn merge_us(target: &Target, merge: &Merge) -> f64 {
    let terms = merge.params.terms.into_iter().fold(1, u32::max);
    let batches = terms.div_ceil((BATCH as u32) << merge.params.lanes_log2);
    let waves = merge.blocks.div_ceil(target.multiprocessors * merge.entry.resident_blocks);
    target.calibration.repack.launch_us + f64::from(waves) * f64::from(batches) * LOAD_US[1]
}

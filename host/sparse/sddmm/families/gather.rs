//! Choosing, costing and launching the gather kernel.

use warpweft_kernels::gemm::epilogue::values::{Results, Values};
use warpweft_kernels::ops::sparse::dense::Dense;
use warpweft_kernels::ops::sparse::sddmm_gather::{Params, QUAD};
use warpweft_kernels::table::sddmm_gather::ROWS;

use crate::prelude::*;
use crate::sparse::families::repack::MaybeRepacked;
use crate::sparse::sddmm::problem::Problem;

/// A lane keeps one running sum, which loses too much if it is longer. Only the largest subwarp may pass this.
const MAX_LANE_VECTORS: u32 = 1 << 16;

/// A gather kernel, and the size of its subwarps.
#[derive(Clone, Copy, Debug, derive_more::Display)]
#[display("{}: subwarps of {}", entry.name, 1 << subwarp_bits)]
pub(crate) struct Gather {
    pub entry: &'static Entry,
    subwarp_bits: u32,
    vectors: u32,
    batches: u64,
    heads_side_by_side: bool,
    multiprocessors: u64,
    cycles_per_us: f64,
    /// The cycles of a multiprocessor's FMA units for one entry.
    fma_cycles: f64,
    fit: &'static calibration::SddmmGather,
    /// The bytes in an element of the operands, and in a value.
    sizes: [u64; 2],
    /// The bytes that the caches move for one row of A, and of B.
    row_bytes: [f64; 2],
}

/// The entries that the gather kernel computes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List {
    pub rows: Global<[u32; QUAD]>,
    pub columns: Global<[u32; QUAD]>,
    pub positions: Global<u32>,
    pub entries: u32,
}

impl Gather {
    /// The kernel for operands with these strides, with each subwarp size that is worth trying.
    pub fn all(problem: &Problem, operands: &MaybeRepacked<2>, target: &Target) -> impl Iterator<Item = Self> + use<> {
        let ([a, b], vector_len) = (operands.matrices, operands.elements_a_load());
        let entry = entry_for(ROWS, |spec| spec.dtype == problem.dtype && u64::from(spec.elements) == vector_len);
        let (depth, size) = (a.sizes[2], a.expected.size);
        let vectors = (depth / vector_len) as u32;
        // A narrow load keeps the cache as busy as one of a few bytes more.
        let row_bytes = [a, b].map(|operand| {
            depth * (operand.strides[2] * size).clamp(if vector_len == 1 { 6 } else { size }, SECTOR_BYTES)
        });
        let gather = Self {
            entry,
            subwarp_bits: vectors.next_power_of_two().min(LANES).ilog2(),
            vectors,
            batches: problem.batches,
            heads_side_by_side: b.strides[0] < b.strides[1],
            multiprocessors: target.multiprocessors.into(),
            cycles_per_us: target.cycles_per_us,
            fma_cycles: depth as f64 / target.rates.fmas_per_cycle(problem.dtype),
            fit: &target.calibration.sddmm_gather,
            sizes: [size, problem.values.expected.size],
            row_bytes: row_bytes.map(|bytes| bytes as f64),
        };
        let precise_bits = vectors.div_ceil(MAX_LANE_VECTORS).next_power_of_two().ilog2();
        let least_bits = precise_bits.clamp(gather.subwarp_bits.saturating_sub(3), gather.subwarp_bits);
        (least_bits..=gather.subwarp_bits).rev().map(move |subwarp_bits| Self { subwarp_bits, ..gather })
    }

    /// The same kernel on rows of no elements: it reads neither operand, and every product is zero.
    pub fn without_depth(self) -> Self {
        Self { vectors: 0, subwarp_bits: 0, ..self }
    }

    /// The time that one more entry adds to a long list, in microseconds.
    pub fn us_per_entry(&self) -> f64 {
        let lanes = f64::from(1 << self.subwarp_bits);
        // A subwarp that reads only part of a cache line at a time takes the cache for longer than its share.
        let narrow =
            if lanes < f64::from(self.vectors) { 1.0 + (self.fit.narrow_subwarp_lanes / lanes).powi(2) } else { 1.0 };
        let rows = (self.row_bytes[1] + self.row_bytes[0] / QUAD as f64) * narrow;
        let bytes = rows + self.fit.entry_bytes + lanes * self.fit.lane_bytes;
        let bytes = bytes.max(self.fma_cycles * self.fit.bytes_per_cycle);
        self.batches as f64 * bytes / (self.fit.bytes_per_cycle * self.cycles_per_us * self.multiprocessors as f64)
    }

    /// The expected time in microseconds.
    pub fn estimate_us(&self, entries: u64) -> f64 {
        let latency_us = f64::from(self.vectors.div_ceil(1 << self.subwarp_bits)) * self.fit.load_us;
        if entries == 0 { 0.0 } else { self.fit.launch_us + latency_us.hypot(entries as f64 * self.us_per_entry()) }
    }

    /// # Safety
    ///
    /// The operands have the sizes, strides and alignment that it was chosen for. The list is not empty, its rows and
    /// columns exist in the operands, and its positions in `results`. All of that memory stays valid until the launches
    /// have run.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, list: List, [a, b]: [Dense; 2], results: Results) -> Result<()> {
        /// Blocks that run together should work on nearby entries, which share rows in L2.
        const MAX_ROUNDS: u64 = 16;
        let subwarps = u64::from(self.entry.threads >> self.subwarp_bits);
        let block_batches =
            if self.heads_side_by_side { self.batches.next_power_of_two().min(subwarps).min(8) } else { 1 };
        let batch_groups = self.batches.div_ceil(block_batches);
        let block_rounds = u64::from(list.entries).div_ceil(QUAD as u64 * subwarps / block_batches);
        // As few whole waves as possible, as a subwarp's later rounds find their indices loaded already.
        let wave = u64::from(self.entry.resident_blocks) * self.multiprocessors;
        let waves = (block_rounds * batch_groups).div_ceil(wave * MAX_ROUNDS);
        let rounds = (block_rounds * batch_groups).div_ceil(wave * waves).min(block_rounds);
        let entry_blocks = block_rounds.div_ceil(rounds);
        // One launch has only so many blocks, which is never too few for fewer than 2³¹ values.
        let batches_at_once = u64::from(Grid::MAX_BLOCKS) / entry_blocks * block_batches;
        (0..self.batches).step_by(batches_at_once as usize).try_for_each(|first| {
            let skip = |address: Global<u8>, stride: u64, size: u64| {
                if address.is_null() { address } else { address.offset(first * stride * size) }
            };
            let [a, b] = [a, b]
                .map(|operand| Dense { data: skip(operand.data, operand.batch_stride, self.sizes[0]), ..operand });
            let [data, factors] =
                [results.values.data, results.factors].map(|at| skip(at, results.values.batch_stride, self.sizes[1]));
            let params = Params {
                a,
                b,
                results: Results { values: Values { data, ..results.values }, factors, ..results },
                rows: list.rows,
                columns: list.columns,
                positions: list.positions,
                batches: batches_at_once.min(self.batches - first),
                entry_blocks: Divisor::new(entry_blocks as u32),
                batch_bits: block_batches.ilog2(),
                entries: list.entries,
                vectors: self.vectors,
                subwarp_bits: self.subwarp_bits,
                rounds: rounds as u32,
            };
            let grid = Grid::capped(entry_blocks * params.batches.div_ceil(block_batches));
            // SAFETY: the caller's contract.
            unsafe { queue.launch(self.entry, grid, &params) }
        })
    }
}

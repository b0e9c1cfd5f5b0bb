//! The second launch of split-K, which reduces the partials and runs the epilogue.

use warpweft_kernels::gemm::epilogue::destination::{Channels, Destination};
use warpweft_kernels::gemm::split_k::{FRAGMENT_BYTES, FRAGMENT_ROWS, PADDED_COLUMNS, Partials};
use warpweft_kernels::ops::split_k_reduce::fragments::{self, ITEM_FRAGMENTS, WARPS};
use warpweft_kernels::ops::split_k_reduce::{Layout, SHARED_BYTES, THREADS, packed};
use warpweft_kernels::table::split_k_reduce::ROWS;

use crate::conv::families::prelude::*;

/// One launch of the reduction, for partials in either [`Layout`]. It prints as the number of splits.
#[derive(Clone, Copy, Debug, derive_more::Display)]
#[display("{splits} {}", if *splits == 1 { "split" } else { "splits" })]
pub(in crate::conv) struct SplitK {
    pub entry: &'static Entry,
    pub splits: u32,
    /// The size of the partials.
    pub workspace_bytes: u64,
    blocks: u32,
    /// The result's type.
    dtype: DType,
    params: Params,
}

/// The kernel's argument, without the operands and the workspace.
#[derive(Clone, Copy, Debug)]
enum Params {
    Fragments(fragments::Params),
    Packed(packed::Params),
}

impl SplitK {
    /// For partials in fragments, as tensor cores leave them. None if a split has too many.
    pub(super) fn fragments(gemm: &Gemm, destination: Destination, splits: u32, target: &Target) -> Option<Self> {
        /// With fewer threads than this on each multiprocessor, the loads' latency shows.
        const BUSY_THREADS: u64 = 384;
        let pixels = &destination.pixels;
        let [m_fragments, group_fragments] = fragment_counts(gemm, pixels.rows, pixels.phase_rows.get());
        let row_fragments = u64::from(group_fragments) * gemm.groups;
        let lanes = row_fragments.checked_mul(u64::from(m_fragments) * u64::from(LANES));
        let lanes = lanes.filter(|&lanes| lanes <= MAX_COUNT)?;

        let wanted = BUSY_THREADS * u64::from(target.multiprocessors);
        let item_warps = if lanes / u64::from(ITEM_FRAGMENTS) >= wanted {
            1
        } else {
            1 << (wanted.div_ceil(lanes) as u32).next_power_of_two().max(2).min(splits).min(WARPS).ilog2()
        };
        let item_fragments = if item_warps == 1 { ITEM_FRAGMENTS } else { 1 };
        let (taps, box_fragments) =
            if gemm.has_taps_closest() { (gemm.taps() as u32, pixels.image_width / FRAGMENT_ROWS) } else { (1, 1) };
        let params = fragments::Params {
            destination,
            partials: Partials {
                data: Global::new(0),
                split_fragments: lanes as u32 / LANES,
                rows: m_fragments * FRAGMENT_ROWS,
                row_fragments: row_fragments as u32,
                group_fragments,
            },
            splits,
            items: lanes as u32 / item_fragments,
            item_warps: Divisor::new(item_warps),
            taps: Divisor::new(taps),
            box_fragments: Divisor::new(box_fragments),
            boxes: Divisor::new(m_fragments / taps / box_fragments),
            group_items: Divisor::new(group_fragments / item_fragments),
            unused: 0,
        };
        let (entry, dtype) =
            (target.entry_for(ROWS, |&spec| spec == (Layout::Fragments, gemm.result_dtype)), gemm.result_dtype);
        let workspace_bytes = u64::from(splits) * lanes / u64::from(LANES) * u64::from(FRAGMENT_BYTES);
        let blocks = (params.items * item_warps).div_ceil(THREADS);
        Some(Self { entry, splits, workspace_bytes, blocks, dtype, params: Params::Fragments(params) })
    }

    /// For partials that each have the result's axes in this `order`, innermost first. None if they are too large.
    pub fn packed(gemm: &Gemm, order: [usize; 5], splits: u64, target: &Target) -> Option<Self> {
        let (result, column_axis) = (&gemm.result, gemm.column_axis());
        Self::packed_cost(gemm, splits, target)?;
        let axes = order.map(|axis| match axis == column_axis {
            true => (result.sizes[axis] * gemm.groups, result.stride_across_groups(axis)),
            false => (result.sizes[axis], result.strides[axis]),
        });
        let channel_axis = order.iter().position(|&axis| axis == column_axis)?;
        Some(Self::of_axes(axes, channel_axis, gemm.channels, gemm.result_dtype, splits))
    }

    /// For one partial that has the axes of a problem's result in this `order`, with its cost. None if it is too large.
    pub fn of_result(problem: &Problem, order: [usize; 5], target: &Target) -> Option<(Self, Cost)> {
        let (result, dtype) = (problem.operands()[2], problem.result_dtype);
        let cost = packed_cost(result.elements(), dtype, 1, target)?;
        let axes = order.map(|axis| (result.sizes[axis], result.used_stride(axis)));
        let channel_axis = order.iter().position(|&axis| axis == CHANNEL)?;
        Some((Self::of_axes(axes, channel_axis, Channels::COLUMNS, dtype, 1), cost))
    }

    /// For packed partials of a matrix whose `axes` each have a size and a stride, with their cost. None if too large.
    pub fn of_matrix(axes: [(u64, u64); 2], dtype: DType, splits: u64, target: &Target) -> Option<(Self, Cost)> {
        let cost = packed_cost(axes[0].0 * axes[1].0, dtype, splits, target)?;
        Some((Self::of_axes([axes[0], axes[1], (1, 0), (1, 0), (1, 0)], 0, Channels::COLUMNS, dtype, splits), cost))
    }

    /// For packed partials of a result whose `axes` each have a size and a stride. A bias goes along `channel_axis`.
    fn of_axes(axes: [(u64, u64); 5], channel_axis: usize, channels: Channels, dtype: DType, splits: u64) -> Self {
        /// A block reads at least a sector of each partial.
        const LEAST_BLOCK_ELEMENTS: u32 = 8;
        let batches = splits.div_ceil(packed::BATCH as u64) as u32;
        let element_threads = batches.next_power_of_two().min(THREADS / LEAST_BLOCK_ELEMENTS);
        let params = packed::Params {
            strides: axes.map(|(_, stride)| stride),
            sizes: axes.map(|(size, _)| divisor(size)),
            block_elements: Divisor::new(THREADS / element_threads),
            elements: axes.iter().map(|(size, _)| size).product::<u64>() as u32,
            splits: splits as u32,
            element_threads,
            channel_axis: channel_axis as u32,
            channels,
            ..Zeroable::zeroed()
        };
        let entry = entry_for(ROWS, |&spec| spec == (Layout::Packed, dtype));
        let workspace_bytes = splits * u64::from(params.elements) * sum_type(dtype).size() as u64;
        let blocks = params.elements.div_ceil(params.block_elements.get());
        Self { entry, splits: params.splits, workspace_bytes, blocks, dtype, params: Params::Packed(params) }
    }

    /// Where the launch before stores its fragments, if the workspace is at `address`. Packed partials have none.
    pub(super) fn partials(&self, address: u64) -> Partials {
        match &self.params {
            Params::Fragments(params) => Partials { data: Global::new(address), ..params.partials },
            Params::Packed(_) => Partials::zeroed(),
        }
    }

    /// The time and workspace of reducing fragments. Each phase has `rows`, and starts `phase_rows` after the last.
    pub(super) fn fragments_cost(gemm: &Gemm, [rows, phase_rows]: [u32; 2], splits: u32, target: &Target) -> Cost {
        let fit = &target.calibration.split_k;
        let [m_fragments, group_fragments] = fragment_counts(gemm, rows, phase_rows).map(f64::from);
        let split_bytes = m_fragments * group_fragments * gemm.groups as f64 * f64::from(FRAGMENT_BYTES);
        let bytes = split_bytes * f64::from(splits);
        let us = fit.launch_us + (bytes / fit.read_share + split_bytes / fit.write_share) / target.bytes_per_us;
        Cost { us, bytes: bytes as u64 }
    }

    /// The time and workspace of writing and reducing packed partials. None if they are too large.
    pub fn packed_cost(gemm: &Gemm, splits: u64, target: &Target) -> Option<Cost> {
        packed_cost(gemm.result.elements() * gemm.groups, gemm.result_dtype, splits, target)
    }

    /// [`Self::packed_cost`] for a kernel that stores the result by itself unless it has partials.
    pub fn packed_cost_if_needed(gemm: &Gemm, splits: u64, target: &Target) -> Option<Cost> {
        if gemm.has_partials(splits) { Self::packed_cost(gemm, splits, target) } else { Some(Cost::default()) }
    }

    /// Reduces the partials at `address`.
    ///
    /// # Safety
    ///
    /// The operands are the run's, and the launch before writes every kept accumulator of every split.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &ConvOperands, address: u64) -> Result<()> {
        let grid = Grid { shared_bytes: SHARED_BYTES, ..Grid::of(self.blocks) };
        let epilogue = operands.epilogue(self.dtype);
        match self.params {
            Params::Fragments(mut params) => {
                (params.destination.epilogue, params.destination.plain) = (epilogue, operands.is_plain().into());
                params.partials = self.partials(address);
                // SAFETY: the caller's contract.
                unsafe { queue.launch(self.entry, grid, &params) }
            }
            Params::Packed(mut params) => {
                (params.epilogue, params.partials) = (epilogue, Global::new(address));
                // SAFETY: the caller's contract.
                unsafe { queue.launch(self.entry, grid, &params) }
            }
        }
    }
}

/// The fragments of a split along M, and along one group's N.
fn fragment_counts(gemm: &Gemm, rows: u32, phase_rows: u32) -> [u32; 2] {
    let rows = (gemm.phases() as u32 - 1) * phase_rows + rows;
    [rows.div_ceil(FRAGMENT_ROWS), (gemm.columns() as u32).div_ceil(PADDED_COLUMNS) * ITEM_FRAGMENTS]
}

fn packed_cost(elements: u64, dtype: DType, splits: u64, target: &Target) -> Option<Cost> {
    let fit = &target.calibration.split_k_packed;
    let accumulators = elements.checked_mul(splits).filter(|&count| count <= MAX_COUNT)?;
    let bytes = accumulators * sum_type(dtype).size() as u64;
    Some(Cost { us: fit.launch_us + accumulators as f64 * fit.partial_bytes / target.bytes_per_us, bytes })
}

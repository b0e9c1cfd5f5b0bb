//! Narrow groups as fewer, wider ones, whose filters are block-diagonal.
//!
//! The tensor cores have time to spare on such layers, and what counts is that copies take whole cache lines.

use warpweft_kernels::ops::conv::block_diagonal::Params;
use warpweft_kernels::table::block_diagonal::ROWS;

use crate::Layout;
use crate::conv::families::distinct;
use crate::conv::families::prelude::*;
use crate::conv::families::wrapper::{RESULT, Transfer, wrap};

/// The most bytes of channels in a merged group. Wider ones would multiply too many zeros.
const MAX_MERGED_BYTES: u64 = 4 * LINE_BYTES;

/// Searches each merge that is worth trying, given how to search a merged problem.
pub(super) fn search(
    problem: &Problem,
    target: &Target,
    search: &mut Search,
    of_merged: impl Fn(&Request, &mut Search),
) {
    for groups in merge_sizes(problem) {
        let Some((transfer, merged)) = merge(problem, groups, target) else { continue };
        let mut gemms = search.nested(transfer.cost, 1);
        of_merged(&Request::new(&merged, target), &mut gemms);
        for Offer { cost, recipe: gemm } in gemms.into_offers() {
            let name = format!("{gemm}, {groups} groups merged");
            let recipe = wrap(gemm, vec![transfer.clone()], false, name);
            search.offer_recipe(transfer.cost.us + cost.us, recipe);
        }
    }
}

/// The groups that fill a cache line and, if those are not whole vectors, the fewest that are. With 8-bit operands,
/// also those that fill a half and a quarter of a line, and depthwise ones too.
fn merge_sizes(problem: &Problem) -> impl Iterator<Item = u64> {
    let bytes = [problem.group_inputs(), problem.group_outputs()]
        .map(|channels| channels.saturating_mul(problem.element_bytes()));
    let narrowest = if problem.is_quantized() { 1 } else { problem.element_bytes() + 1 };
    let widest = Some(bytes[0].max(bytes[1])).filter(|&widest| widest >= narrowest).unwrap_or(u64::MAX);
    let up_to = |limit: u64| (2..=limit / widest).filter(|&groups| problem.groups.is_multiple_of(groups));
    let has_vectors = |groups: &u64| bytes.iter().all(|bytes| bytes.wrapping_mul(*groups).is_multiple_of(VECTOR_BYTES));
    let in_a_line = up_to(LINE_BYTES).next_back();
    let in_vectors = up_to(MAX_MERGED_BYTES).find(has_vectors).filter(|_| !has_vectors(&in_a_line.unwrap_or(1)));
    let in_part = |parts: u64| up_to(LINE_BYTES / parts).rfind(has_vectors).filter(|_| problem.is_quantized());
    // A tile's correction for the filter's zero point is that of one group.
    let may_merge = !problem.quantization.has_filter_zero_point();
    distinct([in_a_line, in_vectors, in_part(2), in_part(4)].map(|groups| groups.unwrap_or(1)))
        .filter(move |&groups| may_merge && groups > 1)
}

/// Merges so many `groups` into one. Returns the launch that makes the block-diagonal filter, or takes wgrad's result from
/// one, and the merged problem. None if the filter is too large, or zeros may not be multiplied.
fn merge(problem: &Problem, groups: u64, target: &Target) -> Option<(Transfer, Problem)> {
    let (channels, is_gradient) = ([problem.group_inputs(), problem.group_outputs()], problem.pass == Pass::Filter);
    let elements = problem.filter.elements().checked_mul(groups).filter(|count| (1..=MAX_COUNT).contains(count))?;
    if !is_gradient && problem.precision == Precision::Strict {
        return None;
    }

    let (mut sizes, dtype) = (problem.filter.sizes, if is_gradient { problem.result_dtype } else { problem.dtype });
    sizes[CHANNEL] *= groups;
    let filter = Tensor::packed(sizes, Layout::ChannelsLast);
    let [merged_dtype, result_dtype] = if is_gradient { [DType::F32; 2] } else { [dtype, problem.result_dtype] };
    let params = Params {
        strides: std::array::from_fn(|axis| problem.filter.used_stride(axis)),
        taps: SPATIAL.map(|axis| divisor(sizes[axis])),
        group_channels: channels.map(divisor),
        groups: divisor(groups),
        elements: elements as u32,
        dtype: dtype as u32,
        ..Params::zeroed()
    };
    let fit = &target.calibration.merged_groups;
    let us = fit.launch_us + elements as f64 / fit.elements_per_cycle / target.device_cycles_per_us();
    let cost = Cost { us, bytes: elements * merged_dtype.size() as u64 };
    let operand = if is_gradient { RESULT } else { 1 };
    let entry = entry_for(ROWS, |&is_for_bytes| is_for_bytes == problem.is_quantized());
    let dtype = problem.result_dtype;
    let transfer = Transfer::new(entry, elements as u32, operand, cost, move |[filter, merged], run| Params {
        filter: Global::new(filter),
        merged: Global::new(merged),
        epilogue: if is_gradient { run.epilogue(dtype) } else { params.epilogue },
        ..params
    });
    Some((transfer, Problem { groups: problem.groups / groups, filter, result_dtype, ..problem.clone() }))
}

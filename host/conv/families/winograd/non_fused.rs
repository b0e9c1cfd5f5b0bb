//! Non-fused Winograd: the input and filter transforms, an implicit GEMM, and the output transform.
//!
//! The GEMM is itself a convolution, with a group for each point and a pixel for each tile. So it also takes care of
//! any depth. To bound the workspace, the tiles go through these launches in equal *batches*.

use super::layer::Layer;
use super::transform::{self, PointLayout, Transform};
use super::variant::Variant;
use crate::conv::families::prelude::*;
use crate::conv::families::search_implicit_gemms;
use crate::conv::problem::geometry::Axis;

const DEPTH: usize = SPATIAL[2];
/// Tiles and channels are padded to a multiple of this, so that every kernel reads them in place.
const GRANULE: u64 = 8;
/// The GEMMs that are offered for each size of batch.
const GEMMS: usize = 4;

/// Larger batches would gain nothing.
const MAX_BATCH_BYTES: u64 = 1 << 30;

pub(super) fn search(layer: &Layer, target: &Target, search: &mut Search) -> Result<(), String> {
    let has_own_filter = !layer.problem.has_transformed_filter;
    let filter_bytes = if has_own_filter { bytes_at_points(layer, Operand::Filter, 1) } else { 0.0 };
    let tile_bytes = bytes_at_points(layer, Operand::Input, 1) + bytes_at_points(layer, Operand::Output, 1);
    let (least, limit) = ((filter_bytes + GRANULE as f64 * tile_bytes) as u64, search.limit_bytes());

    // Every value at the points passes through a transform and, at best somewhat faster, through the GEMM.
    let bytes = layer.tile_count() as f64 * tile_bytes + filter_bytes;
    let launches = if has_own_filter { 4.0 } else { 3.0 };
    let floor_us = launches * transform::estimate_us(1.6 * bytes / launches, target);
    if filter_bytes > limit as f64 / 2.0 {
        search.ask_for_smaller_filter(floor_us);
    }
    decline_unless!(least <= limit, "it needs {least} bytes of workspace, and the limit is {limit}");
    if !search.wants(Cost::of_us(floor_us)) {
        return Ok(());
    }

    // The GEMM may need workspace too, and what stays in L2 may prove faster than its estimate.
    let available = (limit as f64 - filter_bytes).min(MAX_BATCH_BYTES as f64);
    let (mut last_tiles, mut is_built) = (u64::MAX, false);
    for bytes in [0.98, 0.8, 0.4, 0.1].map(|share| share * available).into_iter().chain([target.l2_bytes as f64 / 1.5])
    {
        let batches = layer.tile_count().div_ceil(((bytes / tile_bytes) as u64 / GRANULE).max(1) * GRANULE);
        let tiles = layer.tile_count().div_ceil(batches).next_multiple_of(GRANULE);
        let is_for_l2 = bytes <= target.l2_bytes as f64 && search.is_thorough();
        if tiles < last_tiles && (!is_built || is_for_l2) {
            (last_tiles, is_built) = (tiles, search_batches(layer, tiles, target, search) == Some(true) || is_built);
        }
    }
    decline_unless!(
        is_built,
        "the smallest batch passes its 32-bit counts or the workspace's limit, or no GEMM takes the depth"
    );
    Ok(())
}

/// The size of an operand at the points, for a batch of so many `tiles`.
fn bytes_at_points(layer: &Layer, operand: Operand, tiles: u64) -> f64 {
    padded(layer, operand, tiles).iter().map(|&size| size as f64).product::<f64>()
        * sum_type(layer.problem.dtype).size() as f64
}

/// The sizes of an operand at the points, for a batch of so many `tiles`.
fn padded(layer: &Layer, operand: Operand, tiles: u64) -> [u64; 5] {
    let (sizes, groups) = (layer.view(operand).sizes, layer.variant.side().pow(2) as u64 * layer.problem.groups);
    let [columns, channels] = [OUTER, CHANNEL].map(|axis| sizes[axis].next_multiple_of(GRANULE));
    match operand {
        Operand::Filter => [groups * columns, channels, 1, 1, sizes[DEPTH]],
        _ => [1, groups * channels, tiles, 1, sizes[DEPTH]],
    }
}

/// An operand at the points, and the launch between it and the caller's tensor.
fn at_points(layer: &Layer, operand: Operand, tiles: u64, target: &Target) -> Option<(Tensor, Transform)> {
    let (sizes, groups) = (padded(layer, operand, tiles), layer.problem.groups);
    sizes.into_iter().try_fold(1, u64::checked_mul)?;
    // A filter has the channels of the sum innermost. The others keep their order, so that both sides are coalesced.
    let order = match operand {
        Operand::Filter if layer.pass == Pass::Data => [OUTER, WIDTH, WIDTH + 1, DEPTH, CHANNEL],
        _ if operand == Operand::Filter || layer.view(operand).is_channels_last() => axes_of(Layout::ChannelsLast),
        _ => axes_of(Layout::ChannelsFirst),
    };
    let tensor = Tensor::packed_in_order(sizes, order);
    let [tile_axis, group_axis] = if operand == Operand::Filter { [OUTER, OUTER] } else { [WIDTH, CHANNEL] };
    let (mut counts, strides) = (sizes, tensor.strides);
    counts[group_axis] /= layer.variant.side().pow(2) as u64 * groups;
    let group_stride = counts[group_axis] * strides[group_axis];
    let layout = PointLayout {
        counts: [counts[tile_axis], counts[CHANNEL]],
        strides: [strides[tile_axis], strides[CHANNEL], group_stride, strides[DEPTH], groups * group_stride],
    };
    let matrix = layer.variant.transform(layer.role(operand), operand == layer.pass.operands()[2]);
    Some((tensor, Transform::new(layer, operand, matrix, layout, target)?))
}

/// Searches the recipes with batches of so many `tiles`, and says whether smaller ones would gain nothing. None if
/// a count passes 32 bits.
fn search_batches(layer: &Layer, tiles: u64, target: &Target, search: &mut Search) -> Option<bool> {
    let (&Layer { problem, variant, pass, .. }, dtype) = (layer, sum_type(layer.problem.dtype));
    let [input, filter, output] = Pass::Forward.operands().map(|operand| at_points(layer, operand, tiles, target));
    let operands = [input?, filter?, output?];
    // F(4×4, 3×3) would magnify TF32's rounding beyond its tolerance.
    let may_round = variant == Variant::TWO && problem.dtype == DType::F32;
    let points = Problem {
        crop: [[0; 2]; 3],
        borders: [None; 3],
        pass,
        transposed: false,
        dtype,
        result_dtype: dtype,
        quantization: Default::default(),
        precision: if may_round { problem.precision } else { Precision::Full },
        chain_divisor: variant.chain_divisor,
        has_transformed_filter: false,
        epilogue: None,
        carried: None,
        taps_in_channels: [1, 1],
        rank: 3,
        axes: [Axis::pointwise(tiles), Axis::UNIT, problem.axes[2]],
        groups: variant.side().pow(2) as u64 * problem.groups,
        input: operands[0].0,
        filter: operands[1].0,
        output: operands[2].0,
    };
    let transforms = pass.operands().map(|operand| operands[operand as usize].1);
    let Problem { has_transformed_filter, .. } = *problem;
    let (batches, is_wgrad) = (layer.tile_count().div_ceil(tiles), pass == Pass::Filter);
    let [input_us, filter_us, output_us] = transforms.each_ref().map(|transform| transform.cost.us);
    let (each_batch, once) = if is_wgrad { (filter_us, output_us) } else { (output_us, filter_us) };
    // What the GEMM's input, filter and output take of the workspace, which then holds the GEMM's own.
    let buffer_bytes: [u64; 3] = std::array::from_fn(|operand| match operand {
        1 if has_transformed_filter => 0,
        _ => memory::aligned(transforms[operand].cost.bytes),
    });
    let us = if has_transformed_filter { 0.0 } else { once } + batches as f64 * (input_us + each_batch);
    let around = Cost { us, bytes: buffer_bytes.iter().sum() };
    if !search.wants(Cost::of_us(us)) {
        return Some(true);
    }

    let mut gemms = search.nested(around, batches);
    search_implicit_gemms(&Request::new(&points, target), &mut gemms);
    // Where the workspace limits the batch, a smaller one leaves the GEMM more of it.
    let may_improve = gemms.best().is_none() && (search.is_thorough() || batches > 1);
    let suffices = around.bytes <= search.limit_bytes() && !gemms.is_workspace_bound() && !may_improve;
    for Offer { cost, recipe: gemm } in gemms.shortlist(GEMMS, |_| ()).into_fitting() {
        let in_batches = if batches == 1 { String::new() } else { format!(" in {batches} batches of tiles") };
        let description = format!("winograd {variant}{in_batches} around {gemm}");
        let kernels = transforms.iter().map(|transform| transform.entry).chain(gemm.kernels.clone());
        let (bytes, is_swapped) = (around.bytes + gemm.workspace_bytes, problem.swaps_operands());
        let mut recipe = Recipe::new(Algorithm::Winograd, description, kernels, bytes, move |queue, operands| {
            let start = |operand: usize| operands.workspace + buffer_bytes[..operand].iter().sum::<u64>();
            let filter = if has_transformed_filter { operands.filter } else { start(1) };
            let points = ConvOperands {
                workspace: start(3),
                residual: start(2),
                ..ConvOperands::new(start(0), filter, start(2))
            };
            let (sources, [first, second, result]) = (operands.sources(is_swapped), &transforms);
            // SAFETY: the caller vouches for the operands and the workspace, and each launch writes what the next reads.
            unsafe {
                if !is_wgrad && !has_transformed_filter {
                    second.enqueue_input(queue, sources[1], points.filter, 0)?;
                }
                for tile in (0..batches).map(|batch| (batch * tiles) as u32) {
                    first.enqueue_input(queue, sources[0], points.input, tile)?;
                    if is_wgrad {
                        second.enqueue_input(queue, sources[1], points.filter, tile)?;
                        gemm.enqueue(queue, &ConvOperands { beta: (tile > 0).into(), ..points })?;
                    } else {
                        gemm.enqueue(queue, &points)?;
                        result.enqueue(queue, operands, points.output, tile)?;
                    }
                }
                if is_wgrad { result.enqueue(queue, operands, points.output, 0) } else { Ok(()) }
            }
        });
        recipe.filter_transform = has_transformed_filter.then_some(transforms[1]);
        search.offer_recipe(us + batches as f64 * cost.us, recipe);
    }
    Some(suffices)
}

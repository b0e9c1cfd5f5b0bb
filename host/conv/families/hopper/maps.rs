//! What TMA can address, and the tensor maps of a lowering.

use warpweft_kernels::ops::conv_hopper::ROW_BYTES;

use super::lowering::Lowering;
use crate::conv::families::gemm::{Product, RUN_BYTES, Slide, View};
use crate::conv::planner::recipe::decline_unless;
use crate::conv::problem::{CHANNEL, OUTER, WIDTH};
use crate::plan::launch::{MapCopy, MapLayout};
use crate::{DType, Pass, Precision};

const MAX_STRIDE_BYTES: u64 = (1 << 40) - RUN_BYTES;
const MAX_TRAVERSAL_STRIDE: u64 = 8;

/// Whether a map can have `inner` as its innermost axis.
pub(super) fn is_mappable(view: &View, inner: usize, groups: u64) -> bool {
    let allowed = |(size, step): (u64, u64)| size == 1 || (1..=MAX_STRIDE_BYTES).contains(&(step * view.element_bytes));
    view.has_runs_along(inner)
        && view.sizes.into_iter().zip(view.strides).chain([(groups, view.group_step)]).all(allowed)
}

/// Whether a map can have the channels of all groups as its innermost axis.
pub(super) fn is_mappable_across_groups(view: &View, groups: u64) -> bool {
    is_mappable(view, CHANNEL, groups) && (groups == 1 || view.group_step == view.sizes[CHANNEL])
}

/// Checks that im2col maps can walk the product's window, with `line` positions along the width.
pub(super) fn check_window(product: &Product, line: u64) -> Result<(), String> {
    // The bits of a corner or a tap are shared out among the axes.
    let (rank, bits) = (product.rank(), 16 / product.rank());
    let (allowed, farthest_tap) = (-(1 << (bits - 1))..1 << (bits - 1), (1 << bits) - 2);
    for (i, slide) in product.slides[..rank].iter().enumerate() {
        let positions = if i == 0 { line } else { slide.positions };
        let (stride, reach, (lower, upper)) = (slide.stride, slide.reach(), corners(slide, positions));
        decline_unless!(
            stride <= MAX_TRAVERSAL_STRIDE,
            "the stride along a spatial axis is {stride}, and TMA allows at most {MAX_TRAVERSAL_STRIDE}"
        );
        decline_unless!(
            reach <= farthest_tap,
            "the filter reaches {reach} pixels past its first tap, and TMA allows at most {farthest_tap} in {rank}-D"
        );
        let dropped = if product.pass == Pass::Filter { (positions - slide.positions) as i64 } else { 0 };
        decline_unless!(
            [lower, upper, dropped].iter().all(|corner| allowed.contains(corner)),
            "the first and last windows start {lower} and {upper} pixels from the input's ends, and TMA allows {} to \
             {} in {rank}-D",
            allowed.start,
            allowed.end - 1
        );
    }
    Ok(())
}

/// The bounding box of the corners of so many windows, relative to the operand's two ends.
fn corners(slide: &Slide, positions: u64) -> (i64, i64) {
    let tightest = slide.lower + ((positions - 1) * slide.stride + 1) as i64 - slide.pixels as i64;
    // Any end short of the next stride gives the same positions.
    (slide.lower, 0.clamp(tightest, tightest.saturating_add_unsigned(slide.stride - 1)))
}

/// The map from which strips are copied, for tiles of so many rows.
pub(super) fn windowed(lowering: &Lowering, tile_rows: u32) -> MapLayout {
    let (product, step) = (&lowering.product, lowering.step());
    let view = &product.windowed;
    match (lowering.sums_positions(), lowering.transposed[0]) {
        (false, false) => im2col(lowering, view, product.slides, tile_rows + lowering.halo_lines()),
        (true, true) => im2col(lowering, view, product.slides, step + lowering.halo_lines()),
        (true, false) => segments(lowering, view, tile_rows),
        (false, true) => {
            let outer = [(product.groups, view.group_step), axis(view, CHANNEL), axis(view, OUTER)];
            layout(product, view.sizes[WIDTH], &outer, MapCopy::Tiled(vec![step, 1, step, 1]))
        }
    }
}

/// The map from which panels are copied, for tiles of so many columns.
pub(super) fn dense(lowering: &Lowering, columns: u32) -> MapLayout {
    let (product, step) = (&lowering.product, lowering.step());
    let view = &product.dense;
    match (lowering.sums_positions(), lowering.transposed[1]) {
        (true, true) => im2col(lowering, view, product.slides.map(|slide| Slide::pointwise(slide.positions)), step),
        (true, false) => segments(lowering, view, columns),
        (false, transposed) => {
            let filter = view.flattened().expect("its taps are evenly spaced, or it is a packed copy");
            let (inner, outer, lines) = if transposed { (OUTER, CHANNEL, step) } else { (CHANNEL, OUTER, columns) };
            let axes = [axis(&filter, WIDTH), axis(&filter, outer), (product.groups, filter.group_step)];
            layout(product, filter.sizes[inner], &axes, MapCopy::Tiled(vec![step, 1, lines, 1]))
        }
    }
}

/// A map with channels innermost, which copies so many `pixels` at a time.
fn im2col(lowering: &Lowering, view: &View, slides: [Slide; 3], pixels: u32) -> MapLayout {
    let (product, rank) = (&lowering.product, lowering.product.rank());
    let corners = (0..rank).map(|i| corners(&slides[i], if i == 0 { lowering.line } else { slides[i].positions }));
    let (lower, upper) = corners.map(|(lower, upper)| (lower as i32, upper as i32)).unzip();
    let strides = slides[..rank].iter().map(|slide| slide.stride as u32).collect();
    let outer: Vec<_> = (WIDTH..WIDTH + rank).chain([OUTER]).map(|i| axis(view, i)).collect();
    let channels = (product.groups - 1) * view.group_step + view.sizes[CHANNEL];
    layout(product, channels, &outer, MapCopy::Im2col { lower, upper, strides, channels: lowering.step(), pixels })
}

/// A map with pixels innermost, which copies one step of so many `channels` at a time.
fn segments(lowering: &Lowering, view: &View, channels: u32) -> MapLayout {
    let product = &lowering.product;
    let view = view.merged(&[WIDTH + 1, WIDTH + 2]).expect("its lines are evenly spaced, or it is a packed copy");
    let channel_step = view.stride_across_groups(CHANNEL);
    let outer = [axis(&view, WIDTH + 1), (product.groups * view.sizes[CHANNEL], channel_step), axis(&view, OUTER)];
    layout(product, view.sizes[WIDTH], &outer, MapCopy::Tiled(vec![lowering.step(), 1, channels, 1]))
}

fn axis(view: &View, index: usize) -> (u64, u64) {
    (view.sizes[index], view.strides[index])
}

/// A map of rows of `length` elements, and `outer` axes that each have a size and a stride.
fn layout(product: &Product, length: u64, outer: &[(u64, u64)], copy: MapCopy) -> MapLayout {
    let element_bytes = product.windowed.element_bytes;
    MapLayout {
        element_bytes: element_bytes as u32,
        sizes: [length].into_iter().chain(outer.iter().map(|axis| axis.0)).collect(),
        // A map wants a legal stride even where it is never taken.
        byte_strides: outer
            .iter()
            .map(|&(size, step)| if size > 1 { step * element_bytes } else { RUN_BYTES })
            .collect(),
        swizzle_bytes: ROW_BYTES,
        rounds_to_tf32: (product.dtype, product.precision) == (DType::F32, Precision::Tf32),
        copy,
    }
}

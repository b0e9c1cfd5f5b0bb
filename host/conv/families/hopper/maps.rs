//! What TMA can address, and the tensor maps of a lowering.

use warpweft_kernels::gemm::mainloop::wgmma::ROW_BYTES;

use super::lowering::Lowering;
use crate::backend::launch::{MapCopy, MapLayout};
use crate::conv::families::prelude::*;

const MAX_STRIDE_BYTES: u64 = (1 << 40) - VECTOR_BYTES;
const MAX_TRAVERSAL_STRIDE: u64 = 8;

/// Whether a map can have `inner` as its innermost axis.
pub(super) fn is_mappable(view: &View, inner: usize, groups: u64) -> bool {
    let allowed =
        |(size, stride): (u64, u64)| size == 1 || (1..=MAX_STRIDE_BYTES).contains(&(stride * view.element_bytes));
    view.has_vectors_along(inner)
        && view.sizes.into_iter().zip(view.strides).chain([(groups, view.group_stride)]).all(allowed)
}

/// Whether a map can have the channels of all groups as its innermost axis.
pub(super) fn is_mappable_across_groups(view: &View, groups: u64) -> bool {
    is_mappable(view, CHANNEL, groups) && (groups == 1 || view.group_stride == view.sizes[CHANNEL])
}

/// Checks that im2col maps can walk the GEMM's window, with `line` positions along the width.
pub(super) fn check_window(gemm: &Gemm, line: u64) -> Result<(), String> {
    // The bits of a corner or a tap are shared out among the axes.
    let (rank, bits) = (gemm.rank(), 16 / gemm.rank());
    let (allowed, farthest_tap) = (-(1 << (bits - 1))..1 << (bits - 1), (1 << bits) - 2);
    for (i, dim) in gemm.dims[..rank].iter().enumerate() {
        let positions = if i == 0 { line } else { dim.positions };
        let (stride, reach, (lower, upper)) = (dim.stride, dim.reach(), corners(dim, positions));
        decline_unless!(
            stride <= MAX_TRAVERSAL_STRIDE,
            "the stride along a spatial axis is {stride}, and TMA allows at most {MAX_TRAVERSAL_STRIDE}"
        );
        decline_unless!(
            reach <= farthest_tap,
            "the filter reaches {reach} pixels past its first tap, and TMA allows at most {farthest_tap} in {rank}-D"
        );
        let dropped = if gemm.pass == Pass::Filter { (positions - dim.positions) as i64 } else { 0 };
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
fn corners(dim: &WindowDim, positions: u64) -> (i64, i64) {
    let tightest = dim.lower + ((positions - 1) * dim.stride + 1) as i64 - dim.pixels as i64;
    // Any end short of the next stride gives the same positions.
    (dim.lower, 0.clamp(tightest, tightest.saturating_add_unsigned(dim.stride - 1)))
}

/// The map from which A tiles are copied, for tiles of so many rows.
pub(super) fn a(lowering: &Lowering, tile_rows: u32) -> MapLayout {
    let (gemm, k_tile) = (&lowering.gemm, lowering.k_tile());
    let view = &gemm.a;
    match (lowering.is_wgrad(), lowering.mn_major[0]) {
        (false, false) => im2col(lowering, view, gemm.dims, tile_rows + lowering.halo_rows()),
        (true, true) => im2col(lowering, view, gemm.dims, k_tile + lowering.halo_rows()),
        (true, false) => segments(lowering, view, tile_rows),
        (false, true) => {
            let outer = [(gemm.groups, view.group_stride), axis(view, CHANNEL), axis(view, OUTER)];
            layout(lowering, view.sizes[WIDTH], &outer, MapCopy::Tiled(vec![k_tile, 1, k_tile, 1]))
        }
    }
}

/// The map from which B tiles are copied, for tiles of so many columns.
pub(super) fn b(lowering: &Lowering, columns: u32) -> MapLayout {
    let (gemm, k_tile) = (&lowering.gemm, lowering.k_tile());
    let view = &lowering.views()[1];
    match (lowering.is_wgrad(), lowering.mn_major[1]) {
        (true, true) => im2col(lowering, view, gemm.dims.map(|dim| WindowDim::pointwise(dim.positions)), k_tile),
        (true, false) => segments(lowering, view, columns),
        (false, mn_major) => {
            let (inner, outer, rows) = if mn_major { (OUTER, CHANNEL, k_tile) } else { (CHANNEL, OUTER, columns) };
            let axes = [axis(view, WIDTH), axis(view, outer), (gemm.groups, view.group_stride)];
            layout(lowering, view.sizes[inner], &axes, MapCopy::Tiled(vec![k_tile, 1, rows, 1]))
        }
    }
}

/// A map with channels innermost, which copies so many `pixels` at a time.
fn im2col(lowering: &Lowering, view: &View, dims: [WindowDim; 3], pixels: u32) -> MapLayout {
    let (gemm, rank) = (&lowering.gemm, lowering.gemm.rank());
    let corners = (0..rank).map(|i| corners(&dims[i], if i == 0 { lowering.line } else { dims[i].positions }));
    let (lower, upper) = corners.map(|(lower, upper)| (lower as i32, upper as i32)).unzip();
    let strides = dims[..rank].iter().map(|dim| dim.stride as u32).collect();
    let outer: Vec<_> = (WIDTH..WIDTH + rank).chain([OUTER]).map(|i| axis(view, i)).collect();
    let channels = (gemm.groups - 1) * view.group_stride + view.sizes[CHANNEL];
    layout(lowering, channels, &outer, MapCopy::Im2col { lower, upper, strides, channels: lowering.k_tile(), pixels })
}

/// A map with pixels innermost, which copies one k-tile of so many `channels` at a time.
fn segments(lowering: &Lowering, view: &View, channels: u32) -> MapLayout {
    let gemm = &lowering.gemm;
    let view = view.merged(&[WIDTH + 1, WIDTH + 2]).expect("its lines are evenly spaced, or it is a packed copy");
    let channel_stride = view.stride_across_groups(CHANNEL);
    let outer = [axis(&view, WIDTH + 1), (gemm.groups * view.sizes[CHANNEL], channel_stride), axis(&view, OUTER)];
    layout(lowering, view.sizes[WIDTH], &outer, MapCopy::Tiled(vec![lowering.k_tile(), 1, channels, 1]))
}

fn axis(view: &View, index: usize) -> (u64, u64) {
    (view.sizes[index], view.strides[index])
}

/// A map of rows of `length` elements, and `outer` axes that each have a size and a stride.
fn layout(lowering: &Lowering, length: u64, outer: &[(u64, u64)], copy: MapCopy) -> MapLayout {
    let element_bytes = lowering.gemm.a.element_bytes;
    // A map wants a legal stride even where it is never taken.
    let byte_stride = |&(size, stride): &(u64, u64)| if size > 1 { stride * element_bytes } else { VECTOR_BYTES };
    MapLayout {
        element_bytes: element_bytes as u32,
        sizes: [length].into_iter().chain(outer.iter().map(|axis| axis.0)).collect(),
        byte_strides: outer.iter().map(byte_stride).collect(),
        swizzle_bytes: ROW_BYTES,
        rounds_to_tf32: lowering.rounds_to_tf32(),
        copy,
    }
}

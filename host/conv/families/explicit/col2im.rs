//! The launch that adds the rows of a matrix up into a tensor.

use warpweft_kernels::ops::conv::col2im::{BATCH, Params};
use warpweft_kernels::ops::conv::tap_range;
use warpweft_kernels::table::col2im::ROWS;

use super::window_matrix::WindowMatrix;
use crate::Layout;
use crate::conv::families::prelude::*;
use crate::conv::families::wrapper::Transfer;
use crate::conv::problem::geometry::Axis;

/// The launch that writes the `gemm`'s result, and the matrix of accumulators that it reads, which has so many `columns`.
/// None if a count passes 32 bits.
pub(super) fn transfer(
    windows: &WindowMatrix,
    columns: u64,
    gemm: &Problem,
    target: &Target,
) -> Option<(Transfer, Tensor)> {
    let WindowMatrix { tensor: ref result, operand, inner_channels: inner, axes, is_mirrored, .. } = *windows;
    let (dtype, size) = (gemm.result_dtype, sum_type(gemm.dtype).size() as u64);
    let dims = axes.each_ref().map(if is_mirrored { WindowDim::forward } else { WindowDim::backward_in_phases });
    let (channels, elements) = (result.sizes[CHANNEL], Some(result.elements()).filter(|&it| it <= MAX_COUNT)?);
    let is_channels_last = View::of(result, CHANNEL, 1, size).is_channels_last();

    // Neighbouring threads meet neighbouring columns until the stride takes them to the next row.
    let neighbours = dims[0].phases * if is_channels_last { inner } else { 1 };
    let layout = if neighbours * size >= SECTOR_BYTES { Layout::ChannelsLast } else { Layout::ChannelsFirst };
    let sizes = windows.sizes(columns);
    sizes.into_iter().try_fold(size, u64::checked_mul).filter(|&bytes| bytes <= MAX_COUNT)?;
    let matrix = Tensor::in_aligned_rows(sizes, layout, size);
    let bytes = Some(matrix.span * size).filter(|&bytes| bytes <= MAX_COUNT)?;

    let column_stride = matrix.used_stride(CHANNEL) * size;
    let mut tap_stride = column_stride * inner;
    let mut axis = |i: usize| {
        let Axis { input, taps, stride, dilation, before, output } = axes[i];
        let reach = [input, before, taps * dilation, output * stride];
        (reach.iter().all(|&pixels| pixels < MAX_REACH) && dims[i].phases <= WindowDim::MAX_PHASES).then_some(())?;
        let window = dims[i].for_kernel(if is_mirrored { tap_stride as i32 } else { -(tap_stride as i32) });
        tap_stride *= taps;
        Some(tap_range::Axis {
            window,
            dilation: Divisor::new(window.dilation),
            pixels: dims[i].pixels as u32,
            pixel_stride: (matrix.used_stride(WIDTH + i) * size) as i32,
            size: result.sizes[WIDTH + i] as u32,
            stride: result.used_stride(WIDTH + i).try_into().ok()?,
        })
    };
    let params = Params {
        axes: [axis(0)?, axis(1)?, axis(2)?],
        result_strides: [result.used_stride(OUTER), result.used_stride(CHANNEL)],
        sizes: SPATIAL.map(|axis| divisor(result.sizes[axis])),
        thread_channels: if is_channels_last { [channels, 1] } else { [1, channels] }.map(divisor),
        inner_channels: divisor(inner),
        matrix_strides: [matrix.used_stride(OUTER) * size, column_stride, tap_stride].map(|stride| stride as u32),
        elements: elements as u32,
        rank: axes.iter().rposition(|axis| *axis != Axis::UNIT).map_or(1, |last| last as u32 + 1),
        has_phases: dims.iter().any(|dim| dim.phases > 1).into(),
        ..Params::zeroed()
    };
    let moved_bytes = (bytes + elements * dtype.size() as u64) as f64 + gemm.residual_bytes();
    let us = estimate_us(elements, &dims, moved_bytes, target);
    // The bytes from the matrix's start to the column of the first tap that a thread meets.
    let first_tap = if is_mirrored { 0 } else { tap_stride - column_stride * inner };
    let entry = entry_for(ROWS, |&bytes| bytes as u64 == size);
    let at = move |[_, matrix]: [u64; 2], run: &ConvOperands| Params {
        epilogue: run.epilogue(dtype),
        matrix: Global::new(matrix + first_tap),
        plain: run.is_plain().into(),
        ..params
    };
    Some((Transfer::new(entry, elements as u32, operand, Cost { us, bytes }, at), matrix))
}

/// The time of a launch that writes `elements`, and moves `bytes` in all.
fn estimate_us(elements: u64, dims: &[WindowDim; 3], bytes: f64, target: &Target) -> f64 {
    let fit = &target.calibration.col2im;
    let [width, height, depth] = dims.map(|dim| dim.taps.div_ceil(dim.period()).min(dim.pixels));
    let batches = (width.div_ceil(BATCH.into()) * height * depth) as f64;
    let memory_us = bytes / (fit.memory_share * target.bytes_per_us);
    let issue_us =
        elements as f64 * (fit.element_cycles[0] + batches * fit.element_cycles[1]) / target.device_cycles_per_us();
    fit.launch_us + soft_max(4.0, [memory_us, issue_us, batches * fit.load_cycles / target.cycles_per_us])
}

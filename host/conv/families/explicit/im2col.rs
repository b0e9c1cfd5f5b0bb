//! The launch that copies windows into the rows of a matrix.

use warpweft_kernels::ops::conv::im2col::{self as kernel, Params};
use warpweft_kernels::table::im2col::ROWS;

use super::window_matrix::WindowMatrix;
use crate::Layout;
use crate::conv::families::prelude::*;
use crate::conv::families::wrapper::Transfer;

/// A thread copies several rows to find its columns' taps only once, but no more than this.
const MAX_THREAD_ROWS: u64 = 8;

/// The launch, and the matrix, which has so many `columns`. None if a count passes 32 bits.
///
/// Mirrored windows have no stride.
pub(super) fn transfer(windows: &WindowMatrix, columns: u64, target: &Target) -> Option<(Transfer, Tensor)> {
    let WindowMatrix { tensor: from, operand, element_bytes: size, inner_channels, axes, is_mirrored } = *windows;
    let sizes = windows.sizes(columns);
    let rows = SPATIAL.into_iter().try_fold(sizes[OUTER], |rows, axis| rows.checked_mul(sizes[axis]))?;
    let vectors = columns.div_ceil(VECTOR_BYTES / size);
    let bytes = rows.checked_mul(vectors)?.checked_mul(VECTOR_BYTES).filter(|&bytes| bytes <= 2 * MAX_COUNT)?;
    let entry = entry_for(ROWS, |&bytes| bytes as u64 == size);
    let wave = u64::from(target.multiprocessors * entry.resident_blocks * entry.threads);
    // The outputs that an input pixel reaches lie ever earlier with each tap.
    let signed = |pixels: u64| if is_mirrored { pixels.wrapping_neg() } else { pixels } as u32;
    let params = Params {
        axes: std::array::from_fn(|i| kernel::Axis {
            input_stride: from.used_stride(WIDTH + i),
            pixels: from.sizes[WIDTH + i] as u32,
            padding: signed(axes[i].before),
            stride: axes[i].stride as u32,
            dilation: signed(axes[i].dilation),
        }),
        image_stride: from.used_stride(OUTER),
        channel_strides: [1, inner_channels].map(|channels| channels * from.used_stride(CHANNEL)),
        positions: SPATIAL.map(|axis| divisor(sizes[axis])),
        taps: axes.map(|axis| divisor(axis.taps)),
        inner_channels: divisor(inner_channels),
        vectors: divisor(vectors),
        rows: rows as u32,
        columns: windows.columns() as u32,
        thread_rows: (rows * vectors).div_ceil(wave).min(MAX_THREAD_ROWS) as u32,
        ..Params::zeroed()
    };

    let fit = &target.calibration.im2col;
    let is_short = size == 2 || axes[0].taps * inner_channels * size < SECTOR_BYTES;
    let read = bytes.min(from.elements() * size) as f64 * if is_short { fit.short_read_factor } else { 1.0 };
    let memory_us = (read + bytes as f64) / (fit.memory_share * target.bytes_per_us);
    let issue_us = (bytes / size) as f64 / (fit.elements_per_cycle * target.device_cycles_per_us());
    let us = fit.launch_us + soft_max(4.0, [memory_us, issue_us]);
    let threads = params.rows.div_ceil(params.thread_rows) * params.vectors.get();
    let at = move |[input, matrix]: [u64; 2], _: &ConvOperands| Params {
        input: Global::new(input),
        matrix: Global::new(matrix),
        ..params
    };
    let transfer = Transfer::new(entry, threads, operand, Cost { us, bytes }, at);
    Some((transfer, Tensor::in_aligned_rows(sizes, Layout::ChannelsLast, size)))
}

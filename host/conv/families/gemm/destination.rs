//! Which row and column of a GEMM is which element of its result.

use warpweft_kernels::gemm::epilogue::destination::{Destination, Pixels, Vectors};
use warpweft_kernels::gemm::epilogue::fusion::VECTOR;
use warpweft_kernels::gemm::epilogue::quantized::block;

use crate::conv::families::prelude::*;

/// The result without its operands, for rows as in [`Gemm::rows`] and tiles of `tile_rows`. None if a count passes 32
/// bits, or a filter's taps have three strides.
pub(in crate::conv) fn destination(gemm: &Gemm, line: u64, tile_rows: u32) -> Option<Destination> {
    let rows = Some(gemm.rows(line)).filter(|&rows| rows <= MAX_COUNT)?;
    let phase_rows = Some(rows.next_multiple_of(tile_rows.into())).filter(|rows| rows * gemm.phases() < 1 << 31)?;
    let ([_, height, depth], is_wgrad) = (SPATIAL, gemm.pass == Pass::Filter);
    let result = if is_wgrad { gemm.result.merged(&[height, depth])? } else { gemm.result };
    let (axes, columns) = if is_wgrad { ([CHANNEL, WIDTH, height], OUTER) } else { (SPATIAL, CHANNEL) };
    let (sizes, [line_stride, height_stride, depth_stride]) =
        (axes.map(|i| result.sizes[i]), axes.map(|i| result.strides[i]));
    let (extents, image_width, image_stride) = if is_wgrad {
        ([line, sizes[1], sizes[2]], line, line.wrapping_mul(line_stride))
    } else {
        ([line, gemm.dims[1].positions, gemm.dims[2].positions], 0, result.strides[OUTER])
    };
    let destination = Destination {
        pixel_strides: [line_stride, height_stride, depth_stride, image_stride],
        channel_stride: if gemm.columns() > 1 { result.strides[columns] } else { result.group_stride },
        pixels: Pixels {
            extents: extents.map(divisor),
            phases: gemm.phases_by_axis().map(divisor),
            phase_rows: Divisor::new(phase_rows as u32),
            rows: rows as u32,
            sizes: sizes.map(|size| size as u32),
            image_width: image_width as u32,
        },
        channels: gemm.channels,
        group_outputs: gemm.columns() as u32,
        ..Zeroable::zeroed()
    };
    let is_countable = result.span(gemm.groups).saturating_mul(result.element_bytes) / VECTOR_BYTES < u32::MAX.into();
    let (may_have_vectors, vector) =
        (is_countable && result.alignment >= VECTOR_BYTES, VECTOR_BYTES / result.element_bytes);
    let whole = if may_have_vectors { vectors(&destination, vector, vector.max(VECTOR as u64)) } else { Vectors::NONE };
    let four = block::CHANNELS as u64;
    let may_have_fours =
        gemm.is_quantized() && whole == Vectors::NONE && result.alignment >= four * result.element_bytes;
    let vectors = match may_have_fours.then(|| vectors(&destination, four, four)) {
        Some(Vectors::OF_COLUMNS) => Vectors::OF_FOUR_COLUMNS,
        fours => fours.unwrap_or(whole),
    };
    Some(Destination { vectors, ..destination })
}

/// The direction in which an aligned result has vectors of so many elements. Along N, a group must have a multiple of
/// `columns`.
fn vectors(destination: &Destination, vector: u64, columns: u64) -> Vectors {
    let Destination { pixel_strides: strides, channel_stride, pixels, group_outputs, .. } = destination;
    let whole = |count: &u64| count.is_multiple_of(vector);
    if *channel_stride == 1 && group_outputs.is_multiple_of(columns as u32) && strides.iter().all(whole) {
        return Vectors::OF_COLUMNS;
    }
    // A vector may go on into the next line, or plane, if that follows at once both in the GEMM and in memory.
    let (mut walked, mut kept, mut next) = (u64::from(pixels.extents[0].get()), u64::from(pixels.sizes[0]), 1);
    while next < 3 && walked == kept && pixels.image_width == 0 && (pixels.sizes[next] == 1 || strides[next] == kept) {
        kept *= u64::from(pixels.sizes[next]);
        (walked, next) = (kept, next + 1);
    }
    let one_phase = pixels.phases.iter().all(|phases| phases.get() == 1);
    let in_vectors = [walked, kept, *channel_stride].iter().chain(&strides[next..]).all(whole);
    if strides[0] == 1 && one_phase && in_vectors { Vectors::OF_ROWS } else { Vectors::NONE }
}

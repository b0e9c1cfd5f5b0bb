//! The launch that adds the gradient of a padded input up into that of the input.

use std::ops::Range;

use warpweft_kernels::ops::border::Border;
use warpweft_kernels::ops::conv::unpad::{MAX_COPIES, Params, THREAD_BYTES};
use warpweft_kernels::table::unpad::ROWS;

use super::{Padded, in_whole_vectors, layout_of};
use crate::conv::families::prelude::*;
use crate::conv::problem::geometry::Axis;

/// The padded gradient has the result's layout and the accumulators' type, so that each result is rounded once.
///
/// None if a count passes 32 bits, a pixel has too many copies, or no window reaches the result.
pub(super) fn after(problem: &Problem, target: &Target) -> Option<Padded> {
    let (result, dtype, sum_dtype) = (&problem.input, problem.result_dtype, sum_type(problem.dtype));
    let mut plain = Problem { borders: [None; 3], result_dtype: sum_dtype, epilogue: None, ..problem.clone() };
    let (mut sizes, mut borders, mut starts, mut skipped_bytes) = (result.sizes, [Border::none(); 3], [0; 3], 0);
    let (mut interiors, mut copies) = ([[0, u32::MAX]; 3], 1u64);
    for (i, border) in problem.borders.into_iter().enumerate() {
        let Some(border) = border else { continue };
        // The plain problem has only the positions that hold the result's pixels, and the outputs over those.
        let (positions, axis) = (border.copies_of(sizes[WIDTH + i]), Axis { before: 0, ..border.whole });
        let padded = |position: i64| border.whole.before.wrapping_add_signed(position);
        let inputs = padded(positions.start)..padded(positions.end);
        let outputs = axis.outputs_over(&inputs);
        plain.axes[i] = axis.within(&inputs, &outputs)?;
        skipped_bytes += plain.output.narrow(WIDTH + i, outputs, problem.element_bytes());
        (sizes[WIDTH + i], starts[i]) = (plain.axes[i].input, positions.start);
        borders[i] = border.for_narrow_kernel(border.first as i64)?;
        let Range { start, end } = border.interior(true);
        interiors[i] = [start.wrapping_sub(border.first), end.saturating_sub(start)].map(|pixels| pixels as u32);
        copies = copies.saturating_mul(border.most_copies());
    }
    (copies <= MAX_COPIES).then_some(())?;
    let (layout, sum_bytes) = (layout_of(result), sum_dtype.size() as u64);
    let (padded, bytes) = match layout {
        Layout::ChannelsLast => in_whole_vectors(sizes, layout, sum_bytes)?,
        // Kernels store a plane fastest if its lines have no gaps between them.
        _ => in_whole_vectors(sizes, layout, sum_bytes).map(|_| {
            let planes = Tensor::in_aligned_rows(sizes, layout, sum_bytes);
            (planes, memory::aligned(planes.span * sum_bytes))
        })?,
    };
    plain.input = padded;

    let (channels, set) = (result.sizes[CHANNEL], THREAD_BYTES as u64 / sum_bytes);
    let sets = channels.div_ceil(set);
    let items = Some(result.elements() / channels * sets).filter(|items| channels.max(*items) <= MAX_COUNT)?;
    let has_vectors = |tensor: &Tensor, dtype: DType| {
        let size = dtype.size() as u64;
        (channels * size).is_multiple_of(VECTOR_BYTES) && View::of(tensor, CHANNEL, 1, size).has_vectors_along(CHANNEL)
    };
    let params = Params {
        padded_strides: padded.strides,
        result_strides: std::array::from_fn(|axis| result.used_stride(axis)),
        borders,
        interiors,
        sizes: SPATIAL.map(|axis| divisor(result.sizes[axis])),
        thread_sets: if layout == Layout::ChannelsLast { [sets, 1] } else { [1, sets] }.map(divisor),
        channels: channels as u32,
        items: items as u32,
        has_vectors: [has_vectors(&padded, sum_dtype), has_vectors(result, dtype)].map(u32::from),
        ..Params::zeroed()
    };
    // The bytes from the padded gradient's start to where position 0 of every axis lies, which may be outside it.
    let along = |i: usize| (padded.strides[WIDTH + i] * sum_bytes).wrapping_mul(-starts[i] as u64);
    let origin = (0..3).map(along).fold(0, u64::wrapping_add);

    // It streams through memory as the repacking kernel does, and has no constants of its own.
    let fit = &target.calibration.repack;
    let moved_bytes = (bytes + result.elements() * dtype.size() as u64) as f64 + problem.residual_bytes();
    let cost = Cost { us: fit.launch_us + moved_bytes / (fit.memory_share[0] * target.bytes_per_us), bytes };
    let entry = entry_for(ROWS, |&written| written == dtype);
    let grid = Grid::of(params.items.div_ceil(entry.threads));
    // SAFETY: the caller vouches for the operands and the workspace, and the plain recipe writes what the launch reads.
    let launches = move |queue: &Queue<'_>, operands: &ConvOperands, plain: &Recipe| unsafe {
        let first = ConvOperands::new(operands.input + skipped_bytes, operands.filter, operands.workspace);
        plain.enqueue(queue, &ConvOperands { workspace: operands.workspace + bytes, ..first })?;
        let (padded, epilogue) = (Global::new(operands.workspace.wrapping_add(origin)), operands.epilogue(dtype));
        queue.launch(entry, grid, &Params { padded, epilogue, ..params })
    };
    Some(Padded { plain, cost, entry, clause: ", then unpadded".into(), launches: Arc::new(launches) })
}

//! The launch that pads the input of a forward pass or a filter gradient.
//!
//! It is the repacking launch, and writes the layout that kernels read in place. So a layer whose input would have been
//! repacked anyway makes no further pass over memory.

use warpweft_kernels::ops::border::Border;

use super::{Padded, in_whole_vectors, layout_of};
use crate::conv::families::prelude::*;
use crate::conv::problem::geometry;
use crate::families::repack::{Axis, Job, Repack, Row};

/// The copy with channels last, which dense layers want, and one that keeps channels first for the others.
pub(super) fn before(problem: &Problem, target: &Target) -> Vec<Padded> {
    let filter = View::of(&problem.filter, OUTER, problem.groups, problem.element_bytes());
    // The launch has room for a second copy, which spares the plain problem a repacking launch of its own.
    let may_repack_filter =
        problem.pass == Pass::Forward && problem.group_inputs() > 1 && !filter.has_vectors_along(CHANNEL);
    let choices = [
        may_repack_filter.then_some((Layout::ChannelsLast, true)),
        Some((Layout::ChannelsLast, false)),
        (layout_of(&problem.input) == Layout::ChannelsFirst).then_some((Layout::ChannelsFirst, false)),
    ];
    choices
        .into_iter()
        .flatten()
        .filter_map(|(layout, with_filter)| padded(problem, layout, with_filter, target))
        .collect()
}

fn padded(problem: &Problem, layout: Layout, with_filter: bool, target: &Target) -> Option<Padded> {
    let mut plain = Problem { borders: [None; 3], ..problem.clone() };
    let (mut sizes, mut borders) = (problem.input.sizes, [Border::none(); 5]);
    for (i, (axis, border)) in plain.axes.iter_mut().zip(problem.borders).enumerate() {
        let Some(border) = border else { continue };
        *axis = geometry::Axis { input: axis.reach(axis.output), before: 0, ..*axis };
        (sizes[WIDTH + i], borders[WIDTH + i]) = (axis.input, border.for_narrow_kernel(border.first_window())?);
    }

    let (mut repack, size) = (Repack::default(), problem.element_bytes());
    let (job, input, bytes) = copy(&problem.input, sizes, borders, layout, size)?;
    repack.add(0, "input", job, bytes, target);
    plain.input = input;
    if with_filter {
        let (job, filter, bytes) = copy(&problem.filter, problem.filter.sizes, [Border::none(); 5], layout, size)?;
        repack.add(1, "filter", job, bytes, target);
        (plain.filter, plain.has_transformed_filter) = (filter, false);
    }

    let (cost, entry) = (repack.cost, repack.kernel()?);
    let order = if layout == Layout::ChannelsLast { "last" } else { "first" };
    let clause = format!(", input padded with channels {order}{}", if with_filter { " beside the filter" } else { "" });
    // SAFETY: the caller vouches for the operands and the workspace, and the first launch writes what the others read.
    let launches = move |queue: &Queue<'_>, operands: &ConvOperands, plain: &Recipe| unsafe {
        let [input, filter] = repack.enqueue(queue, [operands.input, operands.filter], operands.workspace)?;
        plain.enqueue(queue, &ConvOperands { input, filter, workspace: operands.workspace + cost.bytes, ..*operands })
    };
    Some(Padded { plain, cost, entry, clause, launches: Arc::new(launches) })
}

/// The job that pads a tensor to these `sizes`, the copy, and its size in bytes.
fn copy(
    source: &Tensor,
    sizes: [u64; 5],
    borders: [Border<i32>; 5],
    layout: Layout,
    element_bytes: u64,
) -> Option<(Job, Tensor, u64)> {
    let ((copy, bytes), [inner, outer @ ..]) = (in_whole_vectors(sizes, layout, element_bytes)?, axes_of(layout));
    let row = Row { length: sizes[inner], stride: source.used_stride(inner), padded: copy.strides[outer[0]] };
    let outer = outer.map(|i| (Axis { size: sizes[i], from: source.used_stride(i), to: copy.strides[i] }, borders[i]));
    Some((Job::with_borders(element_bytes as u32, source.alignment, (row, borders[inner]), outer)?, copy, bytes))
}

//! Recipes for the explicit GEMM: a convolution as a plain GEMM with a matrix that has a row for each window.
//!
//! An implicit GEMM tiles the channels of one tap at a time, so few channels leave its tiles nearly empty. In dgrad it
//! also multiplies padding wherever a pixel lies under fewer windows than the filter has taps. The matrix has
//! neither fault, at the cost of a pass over memory: [`im2col`] copies one that the GEMM reads, and [`col2im`]
//! adds up one that it writes. Where a tensor already is the matrix, as when one window covers it, neither runs.
//!
//! A channels-first filter is such a matrix, whereas an implicit GEMM has to copy it. With fewer windows than output
//! channels, that copy is the larger one.
//!
//! | Module | Job |
//! |---|---|
//! | [`lowering`] | Which windows are the rows |
//! | [`window_matrix`] | A tensor as a matrix |
//! | [`im2col`], [`col2im`] | The launches between the two |

mod col2im;
mod im2col;
mod lowering;
mod window_matrix;

use warpweft_kernels::gemm::epilogue::fusion::VECTOR;

use self::lowering::Lowering;
use self::window_matrix::WindowMatrix;
use crate::conv::families::prelude::*;
use crate::conv::families::wrapper::{RESULT, Transfer, wrap};
use crate::conv::families::{direct, search_implicit_gemms};
use crate::conv::problem::geometry::Axis;

/// With more channels than this on a side of a group, the tiles of an implicit GEMM are full enough.
const MAX_THIN_CHANNELS: u64 = 24;
/// Unless dgrad has this many times the products that it needs, padding costs less than a matrix.
const MIN_PADDING_FACTOR: f64 = 1.5;
/// The GEMMs that are offered for each lowering, besides the general kernel's.
const GEMMS: usize = 4;

pub(super) fn search(request @ &Request { problem, target, .. }: &Request, search: &mut Search) -> Result<(), String> {
    let (inputs, outputs) = (problem.group_inputs(), problem.group_outputs());
    let has_one_window = problem.axes.iter().all(|axis| axis.output == 1);
    let is_dot_product = has_one_window && outputs == 1 && problem.ordinary_pass() == Pass::Forward;
    decline_unless!(
        problem.taps() > 1 && (inputs.max(outputs) > 1 || is_dot_product),
        "it has one tap, or one channel on each side"
    );
    let padding_factor = |axis: &Axis| (axis.input as f64 / (axis.output as f64 * axis.stride as f64)).max(1.0);
    let is_mostly_padding = problem.ordinary_pass() == Pass::Data
        && problem.axes.iter().map(padding_factor).product::<f64>() >= MIN_PADDING_FACTOR;
    let is_thin = inputs <= MAX_THIN_CHANNELS || is_mostly_padding || has_one_window;
    let windows = problem.output.elements() / problem.output.sizes[CHANNEL].max(1);
    let spares_filter = problem.filter.used_stride(CHANNEL) > 1 && windows <= outputs;
    let lowers_input = is_dot_product || (outputs > 1 && (is_thin || spares_filter));
    let lowers_output = outputs <= MAX_THIN_CHANNELS && outputs < inputs;
    decline_unless!(lowers_input || lowers_output, "a group has over {MAX_THIN_CHANNELS} channels on each side");
    request.gemm()?;

    let lowerings = [
        lowers_input.then(|| Lowering::of_input(problem)),
        (lowers_input && is_thin).then(|| Lowering::in_segments(problem)).flatten(),
        lowers_output.then(|| Lowering::of_output(problem, 1)).flatten(),
        lowers_output.then(|| Lowering::of_output(problem, 3)).flatten(),
    ];
    let search_copied = |search: &mut Search| {
        let outcomes = lowerings.iter().flatten().map(|lowering| search_copied(lowering, target, search));
        outcomes.reduce(Result::or).unwrap_or(Err("it has few outputs, and groups or a stride".into()))
    };
    let in_place = |whole: &Lowering, i: usize| whole.matrices[i].in_place();
    let whole = lowerings[0].as_ref().and_then(|whole| Some((whole, [in_place(whole, 0)?, in_place(whole, 1)?])));
    let Some((whole, operands)) = whole else { return search_copied(search) };
    search_gemm(whole, operands.map(|matrix| (None, matrix)), target, search);
    search_copied(search).or(Ok(()))
}

/// Searches the recipes with the matrix of the input, or of the output, in the workspace.
fn search_copied(lowering: &Lowering, target: &Target, search: &mut Search) -> Result<(), String> {
    let Lowering { gemm, matrices: [windows, filter], .. } = lowering;
    let element_bytes = if windows.is_written() { sum_type(gemm.dtype) } else { gemm.dtype }.size() as f64;
    let bytes = windows.sizes(windows.columns()).iter().fold(element_bytes, |bytes, &size| bytes * size as f64);
    let others = [gemm.filter, if windows.is_mirrored { gemm.input } else { gemm.output }]
        .map(|tensor| tensor.elements().min(tensor.span) as f64);
    // A stride may skip all but this share of the input.
    let met = gemm.axes.iter().map(|axis| (axis.taps as f64 / axis.stride as f64).min(1.0)).product::<f64>();
    let floor_us = (2.0 * bytes + (others[0] + met * others[1]) * gemm.element_bytes() as f64) / target.bytes_per_us;
    if !search.wants(Cost::of_us(floor_us)) {
        return Ok(());
    }
    let transfer = |matrix: &WindowMatrix, columns: u64| {
        let (transfer, matrix) = match matrix.is_written() {
            true => col2im::transfer(matrix, columns, gemm, target),
            false => im2col::transfer(matrix, columns, target),
        }?;
        Some((Some(transfer), matrix))
    };

    // Zeros that fill a filter's rows up to whole vectors let the GEMM read and write the other matrix in those.
    let suits =
        |matrix: &Tensor| filter.is_written() || gemm.groups > 1 || matrix.sizes[CHANNEL].is_multiple_of(VECTOR as u64);
    let filter = match filter.in_place().filter(suits) {
        Some(matrix) => (None, matrix),
        None => {
            decline_unless!(gemm.groups == 1, "there are groups, and the filter is not packed");
            let columns = filter.columns().checked_next_multiple_of(VECTOR as u64);
            columns.and_then(|columns| transfer(filter, columns)).ok_or("the filter is too large to copy")?
        }
    };
    let columns = gemm.groups * filter.1.sizes[CHANNEL];
    let matrix = (bytes <= MAX_COUNT as f64).then(|| transfer(windows, columns)).flatten();
    let Some(matrix) = matrix else {
        search.ask_for_slices(bytes, floor_us);
        return Err(format!("its matrix of {bytes} bytes passes 2 GiB, or its 32-bit counts"));
    };
    search_gemm(lowering, [matrix, filter], target, search);
    Ok(())
}

/// Searches the GEMMs, given the two matrices, each with its transfer unless the tensor already is the matrix.
fn search_gemm(lowering: &Lowering, operands: [(Option<Transfer>, Tensor); 2], target: &Target, search: &mut Search) {
    let (mut gemm, is_transferred) = (lowering.gemm_of([operands[0].1, operands[1].1]), operands[0].0.is_some());
    let transfers: Vec<_> = operands.into_iter().filter_map(|matrix| matrix.0).collect();
    let &Lowering { matrices: [ref windows, _], is_swapped, .. } = lowering;
    if transfers.iter().any(|transfer| transfer.operand == RESULT) {
        (gemm.result_dtype, gemm.epilogue) = (sum_type(gemm.dtype), None);
    } else if windows.is_written() {
        gemm.taps_in_channels = [windows.inner_channels, windows.columns() / windows.tensor.sizes[CHANNEL]];
    }
    let around = transfers.iter().fold(Cost::default(), |cost, transfer| cost + transfer.cost);
    let mut gemms = search.nested(around, 1);
    let request = Request::new(&gemm, target);
    search_implicit_gemms(&request, &mut gemms);
    // Each group's dot product would have a tile to itself. The general kernel gives it a thread.
    if gemm.pass == Pass::Forward && gemm.group_outputs() == 1 && gemm.result_dtype == gemm.dtype {
        let _declined = direct::search(&request, &mut gemms);
    }
    for Offer { cost, recipe: gemm } in gemms.shortlist(GEMMS, |gemm| gemm.is_general).into_offers() {
        let name = describe(lowering, is_transferred, &gemm);
        search.offer_recipe(around.us + cost.us, wrap(gemm, transfers.clone(), is_swapped, name));
    }
}

/// The description of the recipe around an `inner` one.
fn describe(Lowering { gemm, matrices: [windows, _], .. }: &Lowering, is_transferred: bool, inner: &Recipe) -> String {
    let (before, in_place) = match is_transferred {
        true => (if windows.is_written() { "col2im after " } else { "im2col before " }, ""),
        false => ("", ", windows as rows"),
    };
    let segments = if gemm.taps() > 1 { format!(", windows in {} segments", gemm.taps()) } else { String::new() };
    format!("{before}{inner}{in_place}{segments}{}", if windows.is_mirrored { ", windows of the output" } else { "" })
}

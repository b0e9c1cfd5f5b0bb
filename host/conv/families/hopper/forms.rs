//! The forms in which the kernel can read a product's operands: where they are if TMA allows, else from a copy.

use warpweft_kernels::instr::mma::Format;
use warpweft_kernels::ops::conv_hopper::SLICE_BYTES;

use super::lowering::Lowering;
use super::maps::{self, is_mappable};
use crate::conv::families::gemm::{Product, RUN_BYTES, Runs, Slide, View};
use crate::conv::problem::{CHANNEL, OUTER, WIDTH};
use crate::device::arch::Target;
use crate::{Pass, Precision};

/// How the kernel reads one operand.
#[derive(Clone, Copy)]
struct Form {
    /// The operand, with the axes merged that its map needs merged, if they can be.
    view: View,
    /// The copy that is read instead, if any.
    copy: Option<Runs>,
    transposed: bool,
}

impl Form {
    fn in_place(view: View, transposed: bool) -> Self {
        Self { view, copy: None, transposed }
    }
}

/// Every lowering that could be the best, of which there is at least one.
pub(super) fn lowerings(product: &Product, target: &Target) -> Result<Vec<Lowering>, String> {
    maps::check_window(product, product.slides[0].positions)?;
    let pairs = if product.pass == Pass::Filter { over_positions(product) } else { over_taps(product) };
    let (mut lowerings, mut reason) = (Vec::new(), String::new());
    for [windowed, dense] in pairs {
        let staged = product.with_dense(dense.view).staged([windowed.copy, dense.copy], target);
        match staged.and_then(|product| Lowering::new(product, [windowed.transposed, dense.transposed])) {
            Ok(plain) => lowerings.extend(plain.with_shared_taps().into_iter().chain([plain])),
            Err(refusal) => reason = refusal,
        }
    }
    if lowerings.is_empty() { Err(reason) } else { Ok(lowerings) }
}

/// For a forward pass or a data gradient.
fn over_taps(product: &Product) -> Vec<[Form; 2]> {
    let groups = product.groups;
    let copy = Form { view: product.dense, copy: Some(Runs::Channels(RUN_BYTES)), transposed: false };
    let filters = match product.dense.flattened() {
        Some(flat) if is_mappable(&flat, CHANNEL, groups) => vec![Form::in_place(flat, false)],
        // Transposed panels are whole bands, so for narrow tiles a copy can be better.
        Some(flat) if is_mappable(&flat, OUTER, groups) && product.format() != Format::Tf32 => {
            vec![Form::in_place(flat, true), copy]
        }
        _ => vec![copy],
    };
    // A slice that runs into the next group multiplies its infinities by the filter's zeros.
    let grain =
        if product.groups > 1 && product.precision == Precision::Strict { SLICE_BYTES.into() } else { RUN_BYTES };
    let windowed = product.windowed;
    let whole_slices = product.groups == 1 || (product.channels() * windowed.element_bytes).is_multiple_of(grain);
    let activations = if whole_slices && maps::is_mappable_across_groups(&windowed, groups) {
        vec![Form::in_place(windowed, false)]
    } else {
        let copy = Form { view: windowed, copy: Some(Runs::Channels(grain)), transposed: false };
        has_planes_in_place(product).then(|| Form::in_place(windowed, true)).into_iter().chain([copy]).collect()
    };
    activations.iter().flat_map(|&windowed| filters.iter().map(move |&filter| [windowed, filter])).collect()
}

/// For a filter's gradient.
fn over_positions(product: &Product) -> Vec<[Form; 2]> {
    let by_channels = |view: View| {
        let in_place = maps::is_mappable_across_groups(&view, product.groups);
        Form { view, copy: (!in_place).then_some(Runs::Channels(RUN_BYTES)), transposed: true }
    };
    let (input, gradient) = (by_channels(product.windowed), product.dense);
    let transposes = product.format() != Format::Tf32;
    if transposes && by_channels(gradient).copy.is_none() {
        return vec![[input, by_channels(gradient)]];
    }

    // Whole planes waste less of their last step, and single lines let taps share a copy of the input.
    let by_pixels = |view: Option<View>| match view {
        Some(view) if is_mappable(&view, WIDTH, product.groups) => Some(Form::in_place(view, false)),
        _ if transposes => None,
        _ => Some(Form { view: view.unwrap_or(gradient), copy: Some(Runs::Pixels(RUN_BYTES)), transposed: false }),
    };
    let planes = by_pixels(gradient.flattened());
    let lines = by_pixels(gradient.merged(&[WIDTH + 1, WIDTH + 2]))
        .filter(|lines| planes.is_none_or(|planes| planes.view != lines.view));
    let gradients = [planes, lines, transposes.then(|| by_channels(gradient))].into_iter().flatten();
    let both_in_planes = planes.filter(|_| input.copy.is_some() && has_planes_in_place(product));
    let both_in_planes = both_in_planes.map(|planes| [Form::in_place(product.windowed, false), planes]);
    both_in_planes.into_iter().chain(gradients.map(|gradient| [input, gradient])).collect()
}

/// Whether the product is pointwise, and each channel of the windowed operand is one aligned line in each image.
fn has_planes_in_place(product: &Product) -> bool {
    product.rank() == 1
        && product.slides.iter().all(Slide::is_pointwise)
        && is_mappable(&product.windowed, WIDTH, product.groups)
}

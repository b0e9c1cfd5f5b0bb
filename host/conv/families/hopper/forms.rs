//! The forms in which the kernel can read a GEMM's operands: where they are, through TMA or its threads, or from a copy.

use warpweft_kernels::gemm::mainloop::wgmma::K_BLOCK_BYTES;
use warpweft_kernels::instr::mma::Format;

use super::lowering::Lowering;
use super::maps::{self, is_mappable};
use super::planes;
use crate::conv::families::gemm::Packing;
use crate::conv::families::prelude::*;

/// How the kernel reads one operand.
#[derive(Clone, Copy)]
struct Form {
    /// The operand, with the axes merged that its map needs merged, if they can be.
    view: View,
    /// The copy that is read instead, if any.
    copy: Option<Packing>,
    mn_major: bool,
    /// The bytes of each copy if threads gather it, and otherwise 0.
    gathered: u32,
}

impl Form {
    fn in_place(view: View, mn_major: bool) -> Self {
        Self { view, copy: None, mn_major, gathered: 0 }
    }

    fn repacked(view: View, packing: Packing, mn_major: bool) -> Self {
        Self { copy: Some(packing), ..Self::in_place(view, mn_major) }
    }
}

/// Every lowering that could be the best, of which there is at least one.
pub(super) fn lowerings(gemm: &Gemm, target: &Target) -> Result<Vec<Lowering>, String> {
    maps::check_window(gemm, gemm.dims[0].positions)?;
    let pairs = if gemm.pass == Pass::Filter { wgrad_forms(gemm) } else { fprop_forms(gemm) };
    let (mut lowerings, mut reason) = (Vec::new(), String::new());
    for [a, b] in pairs {
        let repacked = gemm.with_b(b.view).repacked([a.copy, b.copy], target);
        match repacked.and_then(|gemm| Lowering::new(gemm, [a.mn_major, b.mn_major], [a.gathered, b.gathered])) {
            Ok(plain) => lowerings.extend(plain.with_shared_taps().into_iter().chain([plain])),
            Err(refusal) => reason = refusal,
        }
    }
    if lowerings.is_empty() { Err(reason) } else { Ok(lowerings) }
}

/// The forms of A and B in fprop or dgrad.
fn fprop_forms(gemm: &Gemm) -> Vec<[Form; 2]> {
    let groups = gemm.groups;
    let copy = Form::repacked(gemm.b, Packing::Channels(VECTOR_BYTES), false);
    let filters = match gemm.b.flattened() {
        Some(flat) if is_mappable(&flat, CHANNEL, groups) => vec![Form::in_place(flat, false)],
        // MN-major B tiles are whole boxes, which TF32 must transpose, so a copy can be better.
        Some(flat) if is_mappable(&flat, OUTER, groups) && !gemm.is_quantized() => {
            vec![Form::in_place(flat, true), copy]
        }
        _ => vec![copy],
    };
    // A k-block that reaches into the next group multiplies its infinities by the filter's zeros.
    let grain =
        if gemm.groups > 1 && gemm.precision == Precision::Strict { K_BLOCK_BYTES.into() } else { VECTOR_BYTES };
    let a = gemm.a;
    let whole_k_blocks = gemm.groups == 1 || (gemm.channels() * a.element_bytes).is_multiple_of(grain);
    let activations = if whole_k_blocks && maps::is_mappable_across_groups(&a, groups) {
        vec![Form::in_place(a, false)]
    } else {
        let mapped = (has_planes_in_place(gemm) && !gemm.is_quantized()).then(|| Form::in_place(a, true));
        let gathered = gathered_bytes(gemm).map(|[gathered, _]| Form { gathered, ..Form::in_place(a, true) });
        [mapped, gathered, Some(Form::repacked(a, Packing::Channels(grain), false))].into_iter().flatten().collect()
    };
    activations.iter().flat_map(|&a| filters.iter().map(move |&filter| [a, filter])).collect()
}

/// The forms of A and B in wgrad.
fn wgrad_forms(gemm: &Gemm) -> Vec<[Form; 2]> {
    let by_channels = |view: View| {
        let in_place = maps::is_mappable_across_groups(&view, gemm.groups);
        Form { copy: (!in_place).then_some(Packing::Channels(VECTOR_BYTES)), ..Form::in_place(view, true) }
    };
    let (input, gradient) = (by_channels(gemm.a), gemm.b);
    // TF32 must transpose an MN-major B, so it makes no such copy, and may do better with a K-major one.
    let (is_16_bit, has_channels) = (gemm.format() != Format::Tf32, by_channels(gradient).copy.is_none());
    if is_16_bit && has_channels {
        return vec![[input, by_channels(gradient)]];
    }

    // Whole planes waste less of their last k-tile, and single lines let taps share a copy of the input.
    let by_pixels = |view: Option<View>| match view {
        Some(view) if is_mappable(&view, WIDTH, gemm.groups) => Some(Form::in_place(view, false)),
        _ if is_16_bit => None,
        _ => Some(Form::repacked(view.unwrap_or(gradient), Packing::Pixels(VECTOR_BYTES), false)),
    };
    let planes = by_pixels(gradient.flattened());
    let lines = by_pixels(gradient.merged(&[WIDTH + 1, WIDTH + 2]))
        .filter(|lines| planes.is_none_or(|planes| planes.view != lines.view));
    let gradients = [planes, lines, (is_16_bit || has_channels).then(|| by_channels(gradient))].into_iter().flatten();
    let both_in_planes = planes.filter(|_| input.copy.is_some() && has_planes_in_place(gemm));
    let both_in_planes = both_in_planes.map(|planes| [Form::in_place(gemm.a, false), planes]);
    let both_gathered = gathered_bytes(gemm).map(|bytes| {
        [(gemm.a, bytes[0]), (gradient, bytes[1])]
            .map(|(view, gathered)| Form { gathered, ..Form::in_place(view, false) })
    });
    [both_in_planes, both_gathered].into_iter().flatten().chain(gradients.map(|gradient| [input, gradient])).collect()
}

/// The bytes of each copy of A and of B, if threads can gather what the pass needs, and TMA cannot copy it without waste.
pub(super) fn gathered_bytes(gemm: &Gemm) -> Option<[u32; 2]> {
    let has_whole_boxes = gemm.images() == 1 || (gemm.a.sizes[WIDTH] * gemm.a.element_bytes).is_multiple_of(LINE_BYTES);
    let is_mapped = has_planes_in_place(gemm) && has_whole_boxes;
    match gemm.pass {
        _ if gemm.is_quantized() => None,
        // Nothing would round a gathered B to TF32.
        Pass::Filter if gemm.format() == Format::Tf32 => None,
        Pass::Filter if is_mapped && is_mappable(&gemm.b, WIDTH, gemm.groups) => None,
        Pass::Filter => Some([planes::copy_bytes(gemm, 0)?, planes::copy_bytes(gemm, 1)?]),
        // Each tap along the width would gather single elements again, which is slower than repacking them once.
        _ if is_mapped || gemm.dims[0].taps > 1 => None,
        _ => Some([planes::copy_bytes(gemm, 0)?, 0]),
    }
}

/// Whether the GEMM is pointwise, and each channel of A is one aligned line in each image.
fn has_planes_in_place(gemm: &Gemm) -> bool {
    gemm.rank() == 1 && gemm.dims.iter().all(WindowDim::is_pointwise) && is_mappable(&gemm.a, WIDTH, gemm.groups)
}

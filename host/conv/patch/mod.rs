//! Recipes for the kernels that multiply patches in shared memory.

mod cost;
mod filter;
mod forward;
mod layout;
mod tiling;

use std::sync::Arc;

use warpweft_kernels::ops::conv_patch::drain::{MAX_CHANNELS, MAX_PHASES};
use warpweft_kernels::ops::conv_patch::{Shape, Spec};
use warpweft_kernels::table::conv_patch::ROWS;
use warpweft_kernels::tile::product::Arithmetic;

use self::tiling::Window;
use super::gemm::{MAX_COUNT, MAX_REACH, Product, SPATIAL, View};
use super::problem::{CHANNEL, Problem};
use super::recipe::{Family, Offer, decline_unless};
use crate::arch::{MAX_CHAIN_TERMS, Target};
use crate::{Algorithm, Pass, Precision, Tier};

/// With more channels than this on both sides of a group, an implicit GEMM has enough to multiply.
const MAX_NARROW_CHANNELS: u64 = 48;

pub(super) const FAMILY: Family = Family {
    name: "conv_patch",
    algorithm: Algorithm::Direct,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    target.admit(Tier::Sm80)?;
    let (arithmetic, is_strict) = (problem.tensor_core_arithmetic()?, problem.precision == Precision::Strict);
    decline_unless!(
        !is_strict || problem.pass == Pass::Filter,
        "it multiplies by zeros, which the precision does not allow"
    );
    Product::new(problem)?.offers_in_each_form(|product| offers_for(product, arithmetic, target))
}

fn offers_for(product: &Product, arithmetic: Arithmetic, target: &Target) -> Result<Vec<Offer>, String> {
    check(product)?;
    let product = Arc::new(product.clone());
    let suits = |shape: Shape| (shape.dtype, shape.arithmetic) == (product.dtype, arithmetic);
    let recipes = ROWS.iter().flat_map(|row| match (row.spec, product.pass == Pass::Filter) {
        (Spec::Forward(shape), false) if suits(shape) => forward::recipes(&row.entry, shape, &product, target),
        (Spec::Filter(shape), true) if suits(shape) => filter::recipes(&row.entry, shape, &product, target),
        _ => Vec::new(),
    });
    let offers: Vec<_> = recipes.map(Offer::Recipe).collect();
    decline_unless!(!offers.is_empty(), "its patches overflow shared memory, or a tile's channels span over 2 GiB");
    Ok(offers)
}

fn check(product: &Product) -> Result<(), String> {
    let (inputs, outputs, is_filter) = (product.channels(), product.columns(), product.pass == Pass::Filter);
    decline_unless!(
        inputs.min(outputs) <= MAX_NARROW_CHANNELS,
        "a group has over {MAX_NARROW_CHANNELS} channels on each side"
    );
    decline_unless!(inputs.max(outputs) <= MAX_CHANNELS.into(), "a group has over {MAX_CHANNELS} channels");
    decline_unless!(product.groups == 1 || inputs * outputs > 1, "it is depthwise");
    let terms = product.slides.iter().fold(inputs, |terms, slide| terms.saturating_mul(Window::of(slide).taps));
    decline_unless!(terms <= MAX_CHAIN_TERMS.into(), "a window has {terms} elements, and it takes {MAX_CHAIN_TERMS}");
    for slide in &product.slides {
        decline_unless!(
            slide.phases <= MAX_PHASES.into(),
            "the stride is {}, and it allows {MAX_PHASES}",
            slide.phases
        );
        let reach = slide.positions * slide.stride * slide.phases + slide.taps * slide.dilation;
        decline_unless!(reach.max(slide.lower.unsigned_abs()) < MAX_REACH, "a padded axis has over {MAX_REACH} pixels");
    }

    let has_short_strides = |view: &View| {
        let steps = SPATIAL.map(|axis| view.strides[axis]).into_iter().chain([view.stride_across_groups(CHANNEL)]);
        steps.into_iter().all(|step| step * view.element_bytes <= MAX_COUNT)
    };
    let (second, filter) =
        if is_filter { (&product.dense, &product.result) } else { (&product.result, &product.dense) };
    decline_unless!(
        has_short_strides(&product.windowed)
            && has_short_strides(second)
            && filter.span(product.groups) * filter.element_bytes <= MAX_COUNT,
        "a stride within an image, or the filter, spans over 2 GiB"
    );
    Ok(())
}

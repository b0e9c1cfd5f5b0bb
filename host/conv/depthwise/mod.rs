//! Recipes for the depthwise kernels.

mod cost;
mod filter;
mod forward;
mod stripes;

use std::sync::Arc;

use warpweft_kernels::table::conv_depthwise::ROWS;

use self::stripes::Stripes;
use super::gemm::{Product, RUN_BYTES, Runs};
use super::problem::Problem;
use super::recipe::{Family, Offer, decline_unless, shortlist};
use crate::arch::{MAX_CHAIN_TERMS, Target};
use crate::kernels::newest;
use crate::{Algorithm, DType, Pass};

/// The most products that a thread adds in one chain, where the result may be f32.
const MAX_CHAIN: u64 = 4096;
/// With more channels than this on both sides of a group, loads would be shared too little.
const MAX_NARROW_CHANNELS: u64 = 32;

pub(super) const FAMILY: Family = Family {
    name: "conv_depthwise",
    algorithm: Algorithm::Direct,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    decline_unless!(problem.dtype != DType::F64, "it does not take f64");
    let product = Product::new(problem)?;
    let (narrow, is_filter) = (product.channels().min(product.columns()), product.pass == Pass::Filter);
    decline_unless!(narrow <= MAX_NARROW_CHANNELS, "a group has over {MAX_NARROW_CHANNELS} channels on each side");
    let terms = product.channels().saturating_mul(product.taps());
    let most = if product.dtype == DType::F32 { MAX_CHAIN } else { MAX_CHAIN_TERMS.into() };
    decline_unless!(is_filter || terms <= most, "a sum has {terms} terms, and it takes {most}");

    // Lanes that run along the groups want their weights side by side too.
    let repacks =
        !is_filter && product.groups > 1 && product.result.is_channels_last() && product.dense.group_step != 1;
    let repacked = repacks.then(|| product.staged([None, Some(Runs::Groups(RUN_BYTES))], target)).and_then(Result::ok);
    let rows = ROWS.iter().filter(|row| {
        row.spec.dtype == product.dtype && (row.spec.chunks > 0) == is_filter && target.admit(row.entry.tier).is_ok()
    });
    let rows = rows.filter(|row| newest(ROWS, target, |spec| *spec == row.spec).name == row.entry.name);
    decline_unless!(rows.clone().count() > 0, "it rounds to bf16 with an instruction of sm_80");

    let products: Vec<_> = repacked.into_iter().chain([product.clone()]).map(Arc::new).collect();
    let recipes = if is_filter { filter::recipes } else { forward::recipes };
    let of_row = |row| {
        let stripes = products.iter().flat_map(|product| Stripes::all(row, product));
        shortlist(stripes.flat_map(|stripes| recipes(stripes, target)).collect(), |recipe| recipe.estimate_us())
    };
    let offers: Vec<_> = rows.flat_map(of_row).map(Offer::Recipe).collect();
    decline_unless!(!offers.is_empty(), "a stride passes 2 GiB, a padded axis 2^29 pixels, or its threads 2^31");
    Ok(offers)
}

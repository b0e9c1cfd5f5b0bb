//! The search for a problem with reflect, replicate or circular padding, or for a slice of one.

use super::slices;
use crate::Algorithm;
use crate::conv::families::direct;
use crate::conv::families::padding::Padded;
use crate::conv::families::recipe::{Offer, Request, Search};
use crate::conv::problem::Problem;
use crate::prelude::*;

/// Offers the fast kernels on a padded copy, and the general kernel, which pads as it reads.
pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search) {
    if !problem.has_empty_operand() {
        search_padded(problem, target, search);
    }
    if search.admits(direct::NAME, Algorithm::Direct) {
        let _never_declines = direct::search(&Request::new(problem, target), search);
    }
}

fn search_padded(problem: &Problem, target: &Target, search: &mut Search) {
    let all = Padded::all(problem, target);
    if all.is_empty() {
        if search.admits("padding", search.forced().unwrap_or(Algorithm::ImplicitGemm)) {
            search.refuse(
                "padding",
                "the padded input passes its 32-bit counts, repeats a pixel too often, or lies under no window",
            );
        }
        let bytes = problem.input.elements() as f64 * sum_type(problem.dtype).size() as f64;
        search.ask_for_slices(bytes, 2.0 * bytes / target.bytes_per_us);
    }
    for padded in all {
        let mut plain = search.nested(padded.cost, 1);
        slices::search(&padded.plain, target, &mut plain);
        for refusal in std::mem::take(&mut plain.refusals) {
            if !search.refusals.contains(&refusal) {
                search.refusals.push(refusal);
            }
        }
        // The general kernel needs no copy.
        for Offer { cost, recipe } in plain.into_offers().filter(|offer| !offer.recipe.is_general) {
            search.offer_recipe(padded.cost.us + cost.us, padded.wrap(recipe));
        }
    }
}

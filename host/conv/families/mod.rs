//! The families of kernels, each with its limits, its cost model and its launches.

mod ampere;
mod depthwise;
pub(super) mod direct;
mod explicit;
mod fma;
pub(super) mod gemm;
mod gemv;
mod halo;
pub(super) mod hopper;
pub(super) mod padding;
mod prelude;
pub(super) mod quantized;
pub(crate) mod recipe;
pub(super) mod winograd;
mod wrapper;

use crate::conv::families::prelude::*;
use crate::conv::families::recipe::Family;

/// The families that usually win where they apply come first, so that a quick search can skip the others.
pub(super) const FAMILIES: &[Family] = &[
    Family { name: "conv_gemv", algorithm: Algorithm::Direct, search: gemv::search },
    Family { name: "conv_halo", algorithm: Algorithm::Direct, search: halo::search },
    Family { name: "conv_depthwise", algorithm: Algorithm::Direct, search: depthwise::search },
    Family { name: "conv_hopper", algorithm: Algorithm::ImplicitGemm, search: hopper::search },
    Family { name: "conv_ampere", algorithm: Algorithm::ImplicitGemm, search: ampere::search },
    Family { name: "winograd", algorithm: Algorithm::Winograd, search: winograd::search },
    Family { name: "im2col", algorithm: Algorithm::ImplicitGemm, search: explicit::search },
    Family { name: "conv_fma", algorithm: Algorithm::ImplicitGemm, search: fma::search },
    Family { name: direct::NAME, algorithm: Algorithm::Direct, search: direct::search },
];

/// Searches the implicit GEMM of each tier, for a GEMM that is one launch of another recipe.
pub(super) fn search_implicit_gemms(request: &Request, search: &mut Search) {
    for family in [hopper::search, ampere::search, fma::search] {
        let _declined = family(request, search);
    }
}

/// Some choices in their order, without those that repeat an earlier one.
fn distinct<const N: usize>(choices: [u64; N]) -> impl Iterator<Item = u64> + Clone {
    (0..N).filter(move |&i| !choices[..i].contains(&choices[i])).map(move |i| choices[i])
}

//! The families of kernels, each with its limits, its cost model and its launches.

mod ampere;
mod depthwise;
mod direct;
mod filter;
mod fma;
pub(super) mod gemm;
mod hopper;
pub(super) mod part_sum;
mod patch;
pub(super) mod winograd;

use super::planner::recipe::Family;

/// Those that usually win where they apply come first, so that a quick search can skip the others.
pub(super) const FAMILIES: &[Family] = &[
    patch::FAMILY,
    depthwise::FAMILY,
    hopper::FAMILY,
    ampere::FAMILY,
    winograd::FAMILY,
    fma::FAMILY,
    direct::FAMILY,
    filter::FAMILY,
];

//! The families of kernels for 8-bit operands.
//!
//! The implicit GEMMs and the general kernel share their host side with those for wider types. The tensor cores' kernels
//! run inside the launches that [correct](zero_points) for zero points, and the others subtract those as they read.

mod depthwise;
mod thin;
mod zero_points;

use self::zero_points::corrected;
use super::recipe::Family;
use super::{ampere, direct, hopper};
use crate::Algorithm::{Direct, ImplicitGemm};

/// They are in the same order as [the others](super::FAMILIES).
pub(in crate::conv) const FAMILIES: &[Family] = &[
    Family { name: "quantized_thin", algorithm: Direct, search: |it, search| corrected(it, search, thin::search) },
    Family { name: "quantized_depthwise", algorithm: Direct, search: depthwise::search },
    Family {
        name: "quantized_hopper",
        algorithm: ImplicitGemm,
        search: |it, search| corrected(it, search, hopper::search),
    },
    Family {
        name: "quantized_mma",
        algorithm: ImplicitGemm,
        search: |it, search| corrected(it, search, ampere::search),
    },
    Family { name: direct::NAME, algorithm: Direct, search: direct::search },
];

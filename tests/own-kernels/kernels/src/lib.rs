//! Kernels that use each part of `warpweft-std`, and some that are broken on purpose.
#![no_std]

pub mod faulty;
pub mod ported;
pub mod probes;

use warpweft_std::prelude::*;

/// An epilogue with two parameters, which is not zero at zero and tells them apart.
#[epilogue(f16)]
pub fn bend(x: f32, slope: f32, floor: f32) -> f32 {
    (slope * x).max(floor) + 1.0
}

/// The right kernels, for the mock driver to run.
pub fn entries() -> impl Iterator<Item = warpweft_std::__private::table::Entry> {
    use {ported::*, probes::*};
    let (plain, bend) = (
        [
            hypotenuses().entry,
            reverse_and_rotate().entry,
            places().entry,
            values().entry,
            narrowed().entry,
            idle().entry,
            floats().entry,
            exchanges().entry,
            histogram().entry,
            neighbours().entry,
            hopper_gemm().entry,
        ],
        bend(),
    );
    plain.into_iter().chain([bend.pointwise]).chain(bend.gemms.into_iter().flatten().copied())
}

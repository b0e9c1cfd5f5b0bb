//! Convolution.

mod ampere;
mod bias;
pub mod case;
mod fma;
mod gemm;
mod geometries;
pub mod gradients;
mod hopper;
mod illegal;
mod large;
mod narrow;
mod planning;
mod regressions;
mod split;
mod tuning;
mod winograd;
mod workspace;

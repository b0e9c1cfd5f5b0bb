//! Convolution.

mod ampere;
mod bias;
mod case;
mod fma;
mod gemm;
mod geometries;
mod gradients;
mod hopper;
mod illegal;
mod large;
mod narrow;
mod planning;
mod regressions;
mod split;
mod winograd;

//! Convolution.

mod ampere;
mod bias;
pub mod case;
mod causal;
mod drift;
mod epilogue;
mod epilogue_parts;
mod explicit;
mod fma;
mod gemm;
mod geometries;
pub mod gradients;
mod hopper;
mod illegal;
mod large;
mod long;
mod narrow;
mod padding;
mod planning;
mod regressions;
mod split;
mod split_k;
mod tuning;
mod turing;
mod warnings;
mod winograd;
mod workspace;

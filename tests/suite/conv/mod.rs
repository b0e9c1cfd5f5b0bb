//! Convolution.

mod activation_gradient;
mod ampere;
mod bias;
pub mod case;
mod causal;
mod drift;
mod epilogue;
mod epilogue_extras;
mod epilogue_parts;
mod explicit;
mod fma;
mod gemm;
mod gemv;
pub mod geometries;
pub mod gradients;
mod hopper;
mod illegal;
mod large;
mod long;
mod narrow;
mod padding;
mod planning;
#[cfg(feature = "emulator")]
mod pre_activation;
mod quantized;
mod regressions;
mod split;
mod split_k;
mod tuning;
mod turing;
mod warnings;
mod winograd;
mod workspace;

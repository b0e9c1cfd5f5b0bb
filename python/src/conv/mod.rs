//! Convolution: the overrides of PyTorch's operators, and warpweft's own with a fused epilogue.
//!
//! A call's arguments become a [`layer::Layer`]. With a pass and its operands' strides, that is a [`problem::Problem`],
//! the key under which [`plan`] keeps what to launch.

pub mod activation;
pub mod fused;
pub mod gradient;
mod layer;
mod layout;
pub mod normalized;
pub mod overrides;
mod packed;
mod plan;
pub mod pre_activation;
mod problem;
pub mod quantized;

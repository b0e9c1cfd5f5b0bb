//! [warpweft]'s convolution and SDDMM as [candle](candle_core) operations, with autograd, and layers that stand in for
//! those of [`candle_nn`].
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use warpweft_candle::{ConvConfig, conv};
//!
//! let x = Tensor::new(&[[[1f32, 2.0, 3.0]]], &Device::Cpu)?;
//! let w = Var::new(&[[[1f32, 10.0]]], &Device::Cpu)?;
//! let y = conv(&x, &w, None, &ConvConfig::new())?;
//! assert_eq!(y.to_vec3::<f32>()?, [[[21.0, 32.0]]]);
//!
//! let gradients = y.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&w).unwrap().to_vec3::<f32>()?, [[[3.0, 5.0]]]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Operations read candle's memory where it lies, with any offset and strides, and run on candle's stream.
//!
//! # Features
//!
//! - `cuda` runs tensors on NVIDIA GPUs, and turns on candle's own `cuda` feature.
//! - `emulator` (default) runs CPU tensors on warpweft's emulator. That is for tests, and far slower than candle's own
//!   CPU code.

mod causal;
mod conv;
mod layers;
mod layout;
mod norm;
mod operation;
mod plans;
mod sparse;

pub use warpweft::{Activation, Mask, Padding, PaddingMode, PerAxis, Precision};

pub use self::causal::{CausalConfig, causal_conv1d, causal_conv1d_with_state};
pub use self::conv::{
    ConvConfig, ConvEpilogue, ConvLayer, conv, conv_batch_norm_training, conv_fused, conv_group_norm,
};
pub use self::layers::*;
pub use self::norm::{NormConfig, batch_norm_inference, batch_norm_training, group_norm};
pub use self::sparse::{AttentionConfig, Pattern};

/// Runs the examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Manual;

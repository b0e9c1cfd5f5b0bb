//! Convolution and SDDMM for NVIDIA GPUs, with every kernel written in Rust.
//!
//! Describe a problem, plan it once for a device, and run the plan as often as you like:
//!
//! ```
//! use warpweft::{Conv, Device, Layout, bf16};
//!
//! let device = Device::best()?;
//! let stream = device.stream()?;
//! let conv = Conv::new([1, 64, 14, 14], [64, 64, 3, 3]).padding(1).layout(Layout::ChannelsLast);
//! let plan = conv.forward::<bf16>(&device)?;
//!
//! let x = stream.upload(&vec![bf16::ONE; plan.input_len()])?;
//! let w = stream.upload(&vec![bf16::ONE; plan.filter_len()])?;
//! let mut y = stream.zeros(plan.output_len())?;
//! plan.run(&stream, &x, &w, &mut y)?;
//!
//! // A corner's window holds four pixels of 64 channels.
//! assert_eq!(stream.download(&y)?[0].to_f32(), 256.0);
//! # Ok::<(), warpweft::Error>(())
//! ```
//!
//! A [`Module`] launches [kernels of your own](warpweft_std) on the same streams and buffers.
//!
//! # Features
//!
//! - `cuda` (default) runs kernels on NVIDIA GPUs. The driver is loaded at run time, so a program needs nothing of
//!   CUDA's to build, and starts on a machine without it.
//! - `emulator` (default) runs the same kernels on the CPU, checking every access.
//! - `cust` shares streams and memory with rust-cuda's `cust` 0.3: see `Stream::from_cust`, `View::from_cust` and
//!   `View::as_cust`. cust needs a CUDA toolkit to build, and the driver to start.
#![cfg_attr(
    not(any(feature = "cuda", feature = "emulator")),
    allow(dead_code, reason = "with neither back end, nothing is ever launched")
)]

mod backend;
#[doc(hidden)]
pub mod calibration;
mod conv;
mod conv_norm;
mod device;
mod error;
mod families;
mod kernel;
mod norm;
mod plan;
mod planner;
mod prelude;
mod problem;
pub mod reference;
mod sparse;
#[cfg(test)]
mod testing;

pub use bytemuck;
pub use float8::{self, F8E4M3, F8E5M2};
pub use half::{self, bf16, f16};
pub use warpweft_kernels::gemm::epilogue::activation::Activation;
pub use warpweft_kernels::kernel::Tier;
pub use warpweft_kernels::tile::element::DType;

pub use self::conv::causal::{
    CausalCandidate, CausalConv, CausalExtras, CausalOperand, CausalOperands, CausalPass, CausalPlan,
};
pub use self::conv::{ActivationOperands, ActivationPlan, Derivative, PreActivationPlan};
pub use self::conv::{
    BiasOperands, BiasPlan, Conv, ConvCandidate, ConvEpilogue, ConvOperands, ConvPlan, EpilogueKind, Operand, Padding,
    PaddingMode, Pass, PerAxis,
};
pub use self::conv_norm::{ConvNorm, ConvNormCandidate, ConvNormPlan};
pub use self::device::memory::{Buffer, MemoryUsage, Pinned, View, ViewMut};
pub use self::device::{Device, arch::Arch, card::Card, stream::RawStream, stream::Stream};
pub use self::error::{Error, Result};
pub use self::families::search::Refusal;
pub use self::kernel::{Argument, Arguments, Function, LaunchConfig, Module, TensorMap};
pub use self::norm::{Norm, NormCandidate, NormExtras, NormOperand, NormOperands, NormPass, NormPlan};
pub use self::planner::cache::{Tuned, TuningCache};
pub use self::planner::{candidate::Candidate, ranking::Ranking};
pub use self::problem::constraints::{Algorithm, DEFAULT_WORKSPACE_LIMIT};
pub use self::problem::element::{Element, Precision, Untyped};
pub use self::problem::strides::Layout;
pub use self::sparse::{
    Attention, AttentionCandidate, AttentionExtras, AttentionOperand, AttentionOperands, AttentionPass, AttentionPlan,
    Softmax, SoftmaxOperands, SoftmaxPlan,
};
pub use self::sparse::{
    Index, Indices, Mask, Pattern, Sddmm, SddmmCandidate, SddmmEpilogue, SddmmOperands, SddmmPlan, Spmm, SpmmCandidate,
    SpmmOperands, SpmmPlan, Storage,
};

/// Runs the examples of the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/attention.md")]
#[doc = include_str!("../docs/causal.md")]
#[doc = include_str!("../docs/convolution.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/normalization.md")]
#[doc = include_str!("../docs/planning.md")]
#[doc = include_str!("../docs/quantization.md")]
#[doc = include_str!("../docs/sddmm.md")]
struct Manuals;

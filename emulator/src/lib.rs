//! A checking model of an NVIDIA GPU. This crate is internal: depend on `warpweft` instead.
//!
//! A kernel is a Rust function that reaches the hardware only through [`isa`]. [`Gpu::launch`] runs it once per GPU
//! thread, each on a coroutine, and returns the first [`Fault`].
//!
//! The schedule is hostile on purpose. A warp runs until it must wait, the next is drawn from a seed, and asynchronous
//! work completes only when nothing else can run. So a missing wait or barrier shows as a fault or a wrong answer.

mod adder;
mod fault;
pub mod isa;
mod launch;
mod machine;
mod source;
pub mod tensor_map;

pub use fault::{Fault, FaultKind};
pub use launch::{Gpu, Launch, Region};

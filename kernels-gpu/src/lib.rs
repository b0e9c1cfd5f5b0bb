//! Everything in warpweft that runs on the GPU. This crate is internal: depend on `warpweft` instead.
//!
//! The same source compiles to PTX and, with the `emulator` feature, for the CPU. Each layer uses only those before it:
//!
//! | Layer | Holds |
//! |---|---|
//! | [`instr`] | One function per PTX instruction. Only this layer knows what it is compiled for |
//! | [`tile`] | Element types and arithmetic, and a user's function in the activation's place |
//! | [`gemm`] | Mainloops, the tile scheduler, split-K, 3xTF32 and the epilogue |
//! | [`ops`] | The kernels, one module per family |
//! | [`table`] | One row per compiled kernel |
#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(allow_internal_unstable, asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx)
)]
#![cfg_attr(target_arch = "nvptx64", allow(internal_features, reason = "for a convergent intrinsic, and for macros"))]
#![allow(unsafe_op_in_unsafe_fn, reason = "nearly every line of a kernel is unsafe: contracts are stated per function")]
#![allow(clippy::needless_range_loop, reason = "index loops unroll into registers; iterators leave arrays in memory")]
#![allow(unexpected_cfgs, reason = "the PTX builder selects a family with `--cfg family=\"name\"`")]

pub mod gemm;
pub mod instr;
pub mod kernel;
pub mod ops;
#[cfg_attr(one_family, allow(unused_imports, reason = "no one family uses every name"))]
mod prelude;
pub mod table;
pub mod tile;

//! The library for writing GPU kernels in Rust, under the names of rust-cuda's `cuda_std`.
//!
//! ```
//! use warpweft_std::prelude::*;
//!
//! #[kernel]
//! pub fn add(a: &[f32], b: &[f32], mut sum: SliceMut<f32>) {
//!     let i = thread::index_1d() as usize;
//!     if i < sum.len() {
//!         sum[i] = a[i] + b[i];
//!     }
//! }
//! ```
//!
//! `warpweft-builder` compiles a crate of such kernels to PTX, and `warpweft::Module` launches them on a GPU or on the
//! emulator. warpweft's own kernels are made of the same instructions, by the same compiler.
//!
//! # Safety
//!
//! Rust cannot see that a kernel's threads share memory. So a launch is `unsafe`, and promises that no two threads race,
//! and that each *collective*, such as a barrier or a shuffle, is reached by all of its threads. The emulator checks both.
//! Nor may a thread hold a `&mut` to an element beside another reference to it, as two slices of shared memory would allow.
//!
//! A panic, as for an index out of bounds, is a `trap` on a GPU, which ends the launch and its CUDA context.
#![no_std]

pub mod atomic;
pub mod block;
pub mod float;
mod handle;
pub mod shared;
mod slice;
pub mod thread;
pub mod warp;

pub use bytemuck;
pub use half::{self, bf16, f16};
pub use warpweft_std_macros::{epilogue, kernel};

pub use self::float::{Float, GpuFloat};
pub use self::handle::{Epilogue, Kernel, Value};
pub use self::slice::{SliceExt, SliceMut};

/// What most kernels use.
pub mod prelude {
    pub use crate::float::fast;
    pub use crate::{
        Float, GpuFloat, SliceExt, SliceMut, bf16, block, epilogue, f16, kernel, shared_array, thread, warp,
    };
}

/// Unchecked addresses in global and shared memory, which the instructions of the modules beside this take.
pub mod ptr {
    pub use warpweft_kernels::instr::{global::Global, shared::Shared};
}

/// Asynchronous copies from global to shared memory, a few bytes a thread (`sm_80`).
pub mod cp_async {
    pub use warpweft_kernels::instr::cp_async::{commit, copy, wait};
}

/// `mma.sync`: matrix products by one warp, in registers (`sm_75` or `sm_80`).
pub mod mma {
    pub use warpweft_kernels::instr::float::round_tf32;
    pub use warpweft_kernels::instr::mma::{Operand, Tf32, multiply_add, multiply_add_k8};
}

/// `wgmma`: asynchronous matrix products by a warpgroup of four warps, from shared memory (`sm_90a`).
pub mod wgmma {
    pub use warpweft_kernels::instr::wgmma::{Accumulator, Columns, Descriptor, Matrix, Width, commit, fence, wait};
}

/// The tensor memory accelerator, which copies boxes of a tensor to shared memory, and its barriers (`sm_90a`).
pub mod tma {
    pub use warpweft_kernels::instr::mbarrier::{Mbarrier, fence_init};
    pub use warpweft_kernels::instr::{shared::fence_async_proxy, tma::TensorMapRef};
}

/// What the macros write code for, and `warpweft` reads. This is no public API.
#[doc(hidden)]
pub mod __private {
    pub use warpweft_kernels::*;
    pub use warpweft_std_macros::next_number;

    pub use crate::handle::{array_key, bounds, custom_bounds, parameter};
    pub use crate::slice::slice_at;
}

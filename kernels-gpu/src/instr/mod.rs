//! One function per PTX instruction or short idiom: `asm!` on the GPU, a call into the emulator on the CPU.
//!
//! Kernels touch memory only through this layer, which is what lets the emulator check every access.
//!
//! `warpweft-std` hands part of it to users, for good. Of a type that it re-exports, only hidden methods may change.
//!
//! # Safety
//!
//! Every `unsafe` function here must be called from a running kernel, on hardware that has the instruction. One
//! described as *collective* must be reached by all threads of the group that it names, at the same call.
//!
//! A collective is written with `collective!`, and is never `pure` or `nomem`, or the optimiser could copy or move it.
#![cfg_attr(
    not(any(target_arch = "nvptx64", feature = "emulator")),
    allow(
        unused,
        clippy::never_loop,
        clippy::if_same_then_else,
        clippy::diverging_sub_expression,
        reason = "with neither back end, instructions have no body"
    )
)]

/// Chooses an instruction's body by what the crate is compiled for.
macro_rules! by_back_end {
    (gpu: $gpu:expr, emulator: $emulator:expr $(,)?) => {
        cfg_select! {
            target_arch = "nvptx64" => {{
                #[allow(unused_imports, reason = "a few instructions are intrinsics")]
                use core::arch::asm;
                $gpu
            }}
            feature = "emulator" => {{
                #[allow(unused_imports, reason = "pure arithmetic needs no machine")]
                use warpweft_emulator::isa;
                $emulator
            }}
            _ => { unreachable!("kernels run on a GPU or on the emulator") }
        }
    };
}

/// An instruction that can fault. The emulator then names its line or, under `#[track_caller]`, that of its caller.
macro_rules! instruction {
    (gpu: $gpu:expr, emulator: $emulator:expr $(,)?) => {
        by_back_end! {
            gpu: $gpu,
            emulator: {
                isa::reach();
                $emulator
            },
        }
    };
}

/// An [`instruction!`] that the optimiser must not copy into the arms of a branch, where part of a warp would wait at
/// each.
///
/// `asm!` cannot be marked convergent, but LLVM never copies a basic block that holds an intrinsic that is. So a
/// barrier for no lanes goes beside it, and the PTX builder removes it again.
macro_rules! collective {
    (gpu: $gpu:expr, emulator: $emulator:expr $(,)?) => {
        instruction! {
            gpu: {
                $crate::instr::convergence_marker(0);
                $gpu
            },
            emulator: $emulator,
        }
    };
}

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn convergence_marker(lanes: u32);
}

/// `asm!` with one result, named `{out}` in the template.
#[cfg(target_arch = "nvptx64")]
macro_rules! asm_value {
    ($class:ident: $ty:ty, $template:expr $(, $($operands:tt)*)?) => {{
        let out: $ty;
        core::arch::asm!($template, out = out($class) out $(, $($operands)*)?);
        out
    }};
}

/// An instruction whose one result, `{out}`, depends on nothing but its operands' registers.
macro_rules! pure {
    (gpu: $class:ident, $template:expr $(, $name:ident = in($from:ident) $value:expr)*; emulator: $model:expr) => {
        by_back_end! {
            // SAFETY: it touches only registers.
            gpu: unsafe { asm_value!($class: _, $template, $($name = in($from) $value,)* options(pure, nomem)) },
            emulator: $model,
        }
    };
}

pub mod atomic;
pub mod bytes;
pub mod cluster;
pub mod cp_async;
pub mod dmma;
pub mod entry;
pub mod float;
pub mod generic;
pub mod global;
pub mod hint;
pub mod integer;
pub mod mbarrier;
pub mod mma;
pub mod shared;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;

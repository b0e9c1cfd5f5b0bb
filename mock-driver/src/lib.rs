//! A stand-in for NVIDIA's driver. It refuses what the real one would: PTX that is too new or for another GPU, too much
//! shared memory, and any handle or address of another context. Where the real one's behaviour is undefined, as on a
//! handle that a reset has destroyed, it aborts.
//!
//! | Variable | Effect |
//! |---|---|
//! | `MOCK_CUDA_VERSION` | The version that it reports, as in `11040`. The default is `13020` |
//! | `MOCK_CUDA_FAILS` | `cuInit` or `cuMemPoolCreate`, and the code that it returns, as in `cuInit:803` |
//! | `MOCK_CUDA_EMULATES` | If set, launches of warpweft's kernels, and of those in `tests/own-kernels/`, run on the emulator. Otherwise they compute nothing |
//!
//! Each function has the contract of its namesake in `cuda.h`.
#![allow(non_snake_case, missing_docs, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "see cuda.h")]

mod capture;
mod contexts;
mod devices;
mod kernels;
mod memory;
mod objects;
mod tensor_maps;

use std::env;
use std::ffi::{c_char, c_int};

const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;

/// The default is past 13.1, up to which warpweft patches a bit of each tensor map that the emulator's maps need.
fn version() -> c_int {
    env::var("MOCK_CUDA_VERSION").map_or(13_020, |text| text.parse().expect("a version is a number"))
}

/// The failure that `MOCK_CUDA_FAILS` demands of `function`, if any.
fn injected(function: &str) -> Result<(), u32> {
    match env::var("MOCK_CUDA_FAILS").unwrap_or_default().split_once(':') {
        Some((name, code)) if name == function => Err(code.parse().expect("a code is a number")),
        _ => Ok(()),
    }
}

/// The code that a function returns.
fn status(body: impl FnOnce() -> Result<(), u32>) -> u32 {
    body().err().unwrap_or(SUCCESS)
}

fn ensure(condition: bool, code: u32) -> Result<(), u32> {
    if condition { Ok(()) } else { Err(code) }
}

#[unsafe(no_mangle)]
pub extern "system" fn cuInit(_flags: u32) -> u32 {
    status(|| injected("cuInit"))
}

#[unsafe(no_mangle)]
pub extern "system" fn cuDriverGetVersion(reported: &mut c_int) -> u32 {
    *reported = version();
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "system" fn cuGetErrorString(_code: u32, text: &mut *const c_char) -> u32 {
    *text = c"the mock driver refuses".as_ptr();
    SUCCESS
}

//! A stand-in for NVIDIA's driver. It computes nothing, but refuses what the real one would: PTX that is too new or for
//! another GPU, too much shared memory, and any handle or address of another context.
//!
//! It exports only the functions of CUDA 9 and `cuGetProcAddress`, so a program that starts on it links no newer one.
//! Two variables make it older:
//!
//! - `MOCK_CUDA_VERSION` is the version that it reports, as in `11040`. The default is `13000`.
//! - `MOCK_CUDA_LACKS` names a function that `cuGetProcAddress` does not find.
//!
//! Each function has the contract of its namesake in `cuda.h`.
#![allow(non_snake_case, missing_docs, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "see cuda.h")]

mod devices;
mod kernels;
mod memory;
mod objects;

use std::env;
use std::ffi::{CStr, c_char, c_int};

const SUCCESS: u32 = 0;
const INVALID_VALUE: u32 = 1;
const NOT_FOUND: u32 = 500;

fn version() -> c_int {
    env::var("MOCK_CUDA_VERSION").map_or(13_000, |text| text.parse().expect("a version is a number"))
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
    SUCCESS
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

#[unsafe(no_mangle)]
pub unsafe extern "system" fn cuGetProcAddress(
    name: *const c_char,
    function: &mut *const (),
    wanted: c_int,
    _flags: u64,
) -> u32 {
    status(|| {
        let name = CStr::from_ptr(name).to_str().map_err(|_| INVALID_VALUE)?;
        ensure(wanted <= version() && env::var("MOCK_CUDA_LACKS").as_deref() != Ok(name), NOT_FOUND)?;
        *function = match name {
            "cuMemPoolCreate" => memory::create_pool as *const (),
            "cuMemPoolGetAttribute" => memory::get_pool_attribute as *const (),
            "cuMemPoolSetAttribute" => memory::set_pool_attribute as *const (),
            "cuMemPoolTrimTo" => memory::trim_pool as *const (),
            "cuMemAllocFromPoolAsync" => memory::allocate_from_pool as *const (),
            "cuMemFreeAsync" => memory::free_to_pool as *const (),
            "cuLaunchKernelEx" => kernels::launch_with_attributes as *const (),
            // The caller clears the arguments away, so one function can ignore the rest of either's.
            "cuTensorMapEncodeTiled" | "cuTensorMapEncodeIm2col" => kernels::encode_tensor_map as *const (),
            _ => return Err(NOT_FOUND),
        };
        Ok(())
    })
}

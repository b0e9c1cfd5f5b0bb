//! The driver's functions, declared to return integers.
//!
//! cust's bindings return a Rust enum of the codes of CUDA 11.4, so a newer code would be undefined behaviour.
//!
//! Only functions that every driver for Volta has are linked, so that a missing one cannot stop a program from
//! starting. The others are found with [`resolve`].
#![allow(non_snake_case, clashing_extern_declarations)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

pub(super) use cust::sys::{CUcontext, CUevent, CUfunction, CUmodule, CUstream};

use crate::backend::probe;
use crate::{Error, Result};

pub(super) const INVALID_VALUE: u32 = 1;
pub(super) const OUT_OF_MEMORY: u32 = 2;
pub(super) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const EVENT_DISABLE_TIMING: u32 = 2;
pub(super) const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
pub(super) const HOST_MEMORY_PORTABLE: u32 = 1;

/// `CUdevice_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Attribute {
    ClockKilohertz = 13,
    Multiprocessors = 16,
    MemoryClockKilohertz = 36,
    MemoryBusBits = 37,
    L2Bytes = 38,
    CapabilityMajor = 75,
    CapabilityMinor = 76,
    SharedBytesPerBlockOptIn = 97,
    MemoryPoolsSupported = 115,
}

unsafe extern "system" {
    fn cuGetErrorString(code: u32, text: *mut *const c_char) -> u32;
    pub(super) fn cuDriverGetVersion(version: *mut c_int) -> u32;
    pub(super) fn cuDeviceGetAttribute(value: *mut c_int, attribute: Attribute, device: c_int) -> u32;

    pub(super) fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> u32;
    pub(super) fn cuCtxGetCurrent(context: *mut CUcontext) -> u32;
    pub(super) fn cuCtxPushCurrent_v2(context: CUcontext) -> u32;
    pub(super) fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> u32;

    pub(super) fn cuStreamCreate(stream: *mut CUstream, flags: u32) -> u32;
    pub(super) fn cuStreamDestroy_v2(stream: CUstream) -> u32;
    pub(super) fn cuStreamSynchronize(stream: CUstream) -> u32;
    pub(super) fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32) -> u32;
    pub(super) fn cuEventCreate(event: *mut CUevent, flags: u32) -> u32;
    pub(super) fn cuEventDestroy_v2(event: CUevent) -> u32;
    pub(super) fn cuEventRecord(event: CUevent, stream: CUstream) -> u32;
    pub(super) fn cuEventSynchronize(event: CUevent) -> u32;
    pub(super) fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> u32;

    pub(super) fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> u32;
    pub(super) fn cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: u32) -> u32;
    pub(super) fn cuMemFreeHost(memory: *mut c_void) -> u32;
    pub(super) fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> u32;
    pub(super) fn cuMemFree_v2(address: u64) -> u32;
    pub(super) fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream) -> u32;
    pub(super) fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream) -> u32;
    pub(super) fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream) -> u32;
    pub(super) fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream) -> u32;

    pub(super) fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> u32;
    pub(super) fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) -> u32;
    pub(super) fn cuFuncSetAttribute(function: CUfunction, attribute: u32, value: c_int) -> u32;
    pub(super) fn cuLaunchKernel(
        function: CUfunction,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: CUstream,
        params: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> u32;
}

/// Calls a function of this module, and turns its code into a [`Result`].
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::driver::check(
            stringify!($function),
            $crate::backend::cuda::driver::$function($($argument),*),
        )
    };
}
pub(super) use call;

/// The meaning of the `code` that `call` returned.
pub(super) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver gives a static string, or null for a code that it does not know.
    let message = unsafe {
        cuGetErrorString(code, &raw mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::Driver { call, code, message: message.into_owned() })
}

/// A function as this `version` of CUDA defined it, 12_000 say, or its name if the driver lacks it.
///
/// # Safety
///
/// `F` is the type of a pointer to that function.
pub(super) unsafe fn resolve<F>(name: &'static CStr, version: c_int) -> Result<F, &'static CStr> {
    type Find = unsafe extern "system" fn(name: *const c_char, function: *mut *mut c_void, c_int, flags: u64) -> u32;
    let mut function = ptr::null_mut();
    // SAFETY: that is the signature in `cuda.h`. The driver writes a pointer to the named function, or fails.
    unsafe {
        let find = probe::library().and_then(|library| library.get::<Find>(b"cuGetProcAddress\0").ok()).ok_or(name)?;
        let found = find(name.as_ptr(), &raw mut function, version, 0) == 0 && !function.is_null();
        found.then(|| std::mem::transmute_copy(&function)).ok_or(name)
    }
}

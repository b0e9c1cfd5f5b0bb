//! The driver's functions, declared to return integers.
//!
//! cust's bindings return a Rust enum of the codes of CUDA 11.4, so a newer code would be undefined behaviour.
#![allow(non_snake_case, clashing_extern_declarations)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

pub(super) use cust::sys::{CUcontext, CUevent, CUfunction, CUmemoryPool, CUmodule, CUstream};

use crate::{Error, Result};

pub(super) const OUT_OF_MEMORY: u32 = 2;
pub(super) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const EVENT_DISABLE_TIMING: u32 = 2;
pub(super) const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
pub(super) const POOL_RELEASE_THRESHOLD: u32 = 4;

/// `CUdevice_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Attribute {
    Multiprocessors = 16,
    L2Bytes = 38,
    CapabilityMajor = 75,
    CapabilityMinor = 76,
    SharedBytesPerBlockOptIn = 97,
    MemoryPoolsSupported = 115,
}

/// `CUmemPoolProps`.
#[repr(C)]
pub(super) struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location: c_int,
    security_attributes: *mut c_void,
    reserved: [u8; 64],
}

impl PoolProperties {
    /// Ordinary memory of a device.
    pub fn on(device: c_int) -> Self {
        Self {
            allocation_type: 1,
            handle_types: 0,
            location_type: 1,
            location: device,
            security_attributes: ptr::null_mut(),
            reserved: [0; 64],
        }
    }
}

unsafe extern "system" {
    fn cuGetErrorString(code: u32, text: *mut *const c_char) -> u32;
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64) -> u32;
    pub(super) fn cuDriverGetVersion(version: *mut c_int) -> u32;
    pub(super) fn cuDeviceGetAttribute(value: *mut c_int, attribute: Attribute, device: c_int) -> u32;

    pub(super) fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> u32;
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

    pub(super) fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const PoolProperties) -> u32;
    pub(super) fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: u32, value: *mut c_void) -> u32;
    pub(super) fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: CUmemoryPool, stream: CUstream)
    -> u32;
    pub(super) fn cuMemFreeAsync(address: u64, stream: CUstream) -> u32;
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

/// A function as CUDA 12.0 defined it, unless the driver is older.
///
/// # Safety
///
/// `F` is the type of a pointer to that function.
pub(super) unsafe fn resolve<F>(name: &CStr) -> Option<F> {
    let mut function = ptr::null_mut();
    // SAFETY: the driver writes a pointer to the named function, or fails.
    unsafe {
        let found = cuGetProcAddress(name.as_ptr(), &raw mut function, 12_000, 0) == 0 && !function.is_null();
        found.then(|| std::mem::transmute_copy(&function))
    }
}

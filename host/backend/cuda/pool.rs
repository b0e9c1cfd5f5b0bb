//! Stream-ordered allocation, which came with CUDA 11.2.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use cust::sys::CUmemoryPool;

use super::driver::{CUstream, check, resolve};
use crate::Result;

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_BYTES: u32 = 5;
const USED_BYTES: u32 = 7;

/// `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location: c_int,
    security_attributes: *mut c_void,
    reserved: [u8; 64],
}

type AccessAttribute = unsafe extern "system" fn(CUmemoryPool, attribute: u32, value: *mut u64) -> u32;

#[derive(Debug)]
pub(super) struct PoolApi {
    create: unsafe extern "system" fn(*mut CUmemoryPool, *const Properties) -> u32,
    get_attribute: AccessAttribute,
    set_attribute: AccessAttribute,
    allocate: unsafe extern "system" fn(address: *mut u64, bytes: usize, CUmemoryPool, CUstream) -> u32,
    free: unsafe extern "system" fn(address: u64, CUstream) -> u32,
    trim: unsafe extern "system" fn(CUmemoryPool, kept_bytes: usize) -> u32,
}

impl PoolApi {
    /// The functions, or the name of one that the driver lacks.
    pub fn resolve() -> Result<Self, &'static CStr> {
        const VERSION: c_int = 11_020;
        // SAFETY: each type is its function's signature in `cuda.h`.
        unsafe {
            Ok(Self {
                create: resolve(c"cuMemPoolCreate", VERSION)?,
                get_attribute: resolve(c"cuMemPoolGetAttribute", VERSION)?,
                set_attribute: resolve(c"cuMemPoolSetAttribute", VERSION)?,
                allocate: resolve(c"cuMemAllocFromPoolAsync", VERSION)?,
                free: resolve(c"cuMemFreeAsync", VERSION)?,
                trim: resolve(c"cuMemPoolTrimTo", VERSION)?,
            })
        }
    }
}

/// A pool of our own, so that its settings are not forced on other libraries. Its device's context is current in each
/// call.
#[derive(Debug)]
pub(super) struct Pool {
    api: PoolApi,
    handle: CUmemoryPool,
}

impl Pool {
    pub fn new(api: PoolApi, device: c_int) -> Result<Self> {
        const PINNED: u32 = 1;
        const ON_DEVICE: u32 = 1;
        let properties = Properties {
            allocation_type: PINNED,
            handle_types: 0,
            location_type: ON_DEVICE,
            location: device,
            security_attributes: ptr::null_mut(),
            reserved: [0; 64],
        };
        // The threshold counts live buffers too. With any lower one, a program that holds that much would have its
        // workspace unmapped at each wait, and mapped again by the next run.
        let (mut handle, mut threshold) = (ptr::null_mut(), u64::MAX);
        // SAFETY: the driver writes one handle, and reads the threshold as a 64-bit integer.
        unsafe {
            check("cuMemPoolCreate", (api.create)(&raw mut handle, &raw const properties))?;
            check("cuMemPoolSetAttribute", (api.set_attribute)(handle, RELEASE_THRESHOLD, &raw mut threshold))?;
        }
        Ok(Self { api, handle })
    }

    /// # Safety
    ///
    /// The stream is live.
    pub unsafe fn allocate(&self, bytes: usize, stream: CUstream) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the caller's contract, and the driver writes one address.
        let code = unsafe { (self.api.allocate)(&raw mut address, bytes, self.handle, stream) };
        check("cuMemAllocFromPoolAsync", code).map(|()| address)
    }

    /// # Safety
    ///
    /// The stream is live, and every use of this allocation is ordered before its work so far.
    pub unsafe fn free(&self, address: u64, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's contract.
        check("cuMemFreeAsync", unsafe { (self.api.free)(address, stream) })
    }

    /// The bytes that it has taken from the driver.
    pub fn reserved_bytes(&self) -> Result<usize> {
        self.attribute(RESERVED_BYTES)
    }

    /// Those of them that are not in use.
    pub fn spare_bytes(&self) -> Result<usize> {
        Ok(self.reserved_bytes()?.saturating_sub(self.attribute(USED_BYTES)?))
    }

    fn attribute(&self, attribute: u32) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the driver writes each of these attributes as a 64-bit integer.
        let code = unsafe { (self.api.get_attribute)(self.handle, attribute, &raw mut value) };
        check("cuMemPoolGetAttribute", code).map(|()| value as usize)
    }

    pub fn trim(&self) -> Result<()> {
        // SAFETY: the pool is live, and the driver releases only what no stream can still use.
        check("cuMemPoolTrimTo", unsafe { (self.api.trim)(self.handle, 0) })
    }
}

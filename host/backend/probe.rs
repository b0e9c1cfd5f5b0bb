//! Finds out whether this machine has an NVIDIA GPU, whether or not this build can use one.

use std::ffi::c_int;
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, Result};

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const STUB_LIBRARY: u32 = 34;
const NO_DEVICE: u32 = 100;

/// The driver's library, if there is one.
pub(super) fn library() -> Option<&'static Library> {
    // A started driver has threads, so it must never be unloaded.
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: the driver's initialisers ask nothing of the process that loads it.
    LIBRARY.get_or_init(|| unsafe { Library::new(DRIVER) }.ok()).as_ref()
}

/// Starts the driver, if there is one, and counts its GPUs. A driver that is there but broken is an error.
pub(crate) fn gpu_count() -> Result<usize> {
    let Some(driver) = library() else { return Ok(0) };
    let unusable = |cause: String| Error::NoDevice(format!("the NVIDIA driver is installed, but {cause}"));
    let missing = |error: libloading::Error| unusable(format!("is damaged: {error}"));
    let mut count: c_int = 0;
    // SAFETY: these are the functions' signatures in `cuda.h`.
    let code = unsafe {
        let init = driver.get::<unsafe extern "system" fn(u32) -> u32>(b"cuInit\0").map_err(missing)?;
        let get = driver.get::<unsafe extern "system" fn(*mut c_int) -> u32>(b"cuDeviceGetCount\0").map_err(missing)?;
        match init(0) {
            0 => get(&raw mut count),
            code => code,
        }
    };
    match code {
        0 => Ok(count as usize),
        STUB_LIBRARY | NO_DEVICE => Ok(0),
        code => Err(unusable(format!("does not start (CUDA error {code}): see whether nvidia-smi works"))),
    }
}

//! The two things that run kernels, behind one interface.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "emulator")]
pub(crate) mod emulated;
pub(crate) mod probe;

use std::{fmt::Debug, time::Duration};

use warpweft_kernels::{instr::tma::TensorMap, table::Entry};

use crate::arch::Target;
use crate::launch::{Launch, MapLayout};
use crate::{RawStream, Result};

/// What never changes about a device.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub name: String,
    /// The CUDA ordinal. Emulated devices have none, and all share the host's memory.
    pub ordinal: Option<usize>,
    pub memory_bytes: Option<usize>,
    pub target: Target,
}

/// A device's memory, streams and launches. It tracks nothing: ordering is the caller's.
///
/// # Safety
///
/// For every `unsafe` method: each stream is a live one of this device, and each range of device memory lies in a live
/// allocation that no unordered work accesses in conflict.
#[allow(clippy::missing_safety_doc, reason = "the methods share the contract above")]
pub(crate) trait Backend: Debug + Send + Sync {
    fn identity(&self) -> &Identity;

    fn create_stream(&self) -> Result<RawStream>;
    /// Work already enqueued still runs.
    unsafe fn destroy_stream(&self, stream: RawStream);
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;
    /// Makes what `then` is given from now on wait for all that `first` has been given so far.
    unsafe fn order(&self, first: RawStream, then: RawStream) -> Result<()>;
    /// The device's time from the start to the end of what `work` enqueues. Waits for it.
    unsafe fn time(&self, stream: RawStream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// Uninitialised memory, aligned to 256 bytes, for work that is ordered after this call. `bytes` is not zero.
    unsafe fn allocate(&self, bytes: usize, stream: RawStream) -> Result<u64>;
    /// Frees an allocation of `bytes` once the stream's work so far has run.
    unsafe fn free(&self, address: u64, bytes: usize, stream: RawStream);
    unsafe fn zero(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()>;
    /// Copies between ranges that do not overlap.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: RawStream) -> Result<()>;
    /// Returns once `from` has been read.
    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()>;
    /// Returns once `to` has been written.
    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()>;

    /// Makes a kernel ready, so that launching it allocates nothing and waits for nothing.
    fn load(&self, entry: &'static Entry) -> Result<()>;
    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap>;
    /// The launch also meets its kernel's contract.
    unsafe fn launch(&self, launch: &Launch<'_>, stream: RawStream) -> Result<()>;
}

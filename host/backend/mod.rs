//! The two things that run kernels, behind one interface.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod driver;
#[cfg(feature = "emulator")]
pub(crate) mod emulated;
pub(crate) mod launch;

use std::{fmt::Debug, marker::PhantomData, ptr::NonNull, sync::Arc, time::Duration};

use warpweft_kernels::instr::tma::TensorMap;
use warpweft_kernels::table::Entry;

use crate::backend::launch::{Launch, Loaded, MapLayout};
use crate::device::arch::Target;
use crate::device::memory::Ledger;
use crate::{RawStream, Result};

/// What never changes about a device.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub name: String,
    /// The CUDA ordinal. Emulated devices have none, and all share the host's memory.
    pub ordinal: Option<usize>,
    pub memory_bytes: Option<usize>,
    pub target: Target,
    pub driver_version: Option<(u32, u32)>,
    /// What the driver rules out.
    pub limitations: Vec<String>,
}

/// While it lives, a device is this thread's current one.
#[must_use]
#[derive(Default)]
pub(crate) struct Entered {
    /// Restores the device that was current before, unless it is the same.
    #[cfg(feature = "cuda")]
    _pushed: Option<cuda::Pushed>,
    /// Restores the thread's mode of capture.
    #[cfg(feature = "cuda")]
    _relaxed: Option<cuda::Relaxed>,
    thread_bound: PhantomData<*const ()>,
}

/// Drops what graphs [retained](Backend::retain), and no longer need. The thread must be free to release memory.
pub(crate) fn release_retained() {
    #[cfg(feature = "cuda")]
    cuda::release_retained();
}

/// A device's memory, streams and launches. It tracks nothing: ordering is the caller's.
///
/// # Safety
///
/// For every `unsafe` method: each stream is a live one of this device, and each range of device memory lies in a live
/// allocation that no unordered work accesses in conflict. A reset is no breach of that: afterwards, the methods fail
/// or do nothing.
#[allow(clippy::missing_safety_doc, reason = "the methods share the contract above")]
pub(crate) trait Backend: Debug + Send + Sync {
    fn identity(&self) -> &Identity;
    /// A hash of the kernels' code, which tells this build's tuning results from those of others.
    fn kernel_fingerprint(&self) -> u64;
    /// Whether other code has reset the device since it was opened. That ended all its work.
    fn was_reset(&self) -> bool;

    fn create_stream(&self) -> Result<RawStream>;
    /// Whether a live stream of any device or context is one of this device's.
    #[cfg(feature = "cust")]
    unsafe fn has_stream(&self, stream: RawStream) -> Result<bool>;
    /// Work already enqueued still runs.
    unsafe fn destroy_stream(&self, stream: RawStream);
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;
    /// The ID of the capture that is recording the stream's work in a CUDA graph, if there is one.
    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Keeps a `value` until the graph that is capturing the stream, and each copy of it, has run and been destroyed. The
    /// next [`release_retained`] after that drops it.
    unsafe fn retain(&self, stream: RawStream, value: Box<dyn Send>) -> Result<()>;
    /// Enters the device, and lets this thread allocate and wait on other streams although one is being captured.
    fn enter_beside_capture(&self) -> Result<Entered>;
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
    /// The host's memory may be read until the stream has run the copy.
    unsafe fn start_upload(&self, to: u64, from: *const u8, bytes: usize, stream: RawStream) -> Result<()>;
    /// The host's memory may be written until the stream has run the copy.
    unsafe fn start_download(&self, to: *mut u8, from: u64, bytes: usize, stream: RawStream) -> Result<()>;

    /// Returns once `from` has been read.
    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract, and the borrow lasts until the copy has run.
        unsafe { self.start_upload(to, from.as_ptr(), from.len(), stream).and_then(|()| self.synchronize(stream)) }
    }

    /// Returns once `to` has been written.
    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract, and the borrow lasts until the copy has run.
        unsafe { self.start_download(to.as_mut_ptr(), from, to.len(), stream).and_then(|()| self.synchronize(stream)) }
    }

    /// Uninitialised, page-locked memory of the host, aligned to 256 bytes. `bytes` is not zero.
    fn pin(&self, bytes: usize) -> Result<NonNull<u8>>;
    /// Frees what `pin` returned for so many `bytes`, which no work uses any more.
    unsafe fn unpin(&self, memory: NonNull<u8>, bytes: usize);

    /// The count of allocated bytes, which callers keep up to date.
    fn ledger(&self) -> &Arc<Ledger>;
    /// The bytes that the memory pool holds, if there is a pool.
    fn pooled_bytes(&self) -> Result<Option<usize>>;
    /// The bytes that the driver has left, if there is a driver.
    fn free_bytes(&self) -> Result<Option<usize>>;
    fn trim_pool(&self) -> Result<()>;

    /// Makes kernels ready, so that launching them allocates nothing and waits for nothing.
    fn load(&self, entries: &[&'static Entry]) -> Result<()>;
    /// Likewise for a user's `kernel`, given a module of `ptx` that has it. Returns its handle, which lasts until a reset.
    fn load_ptx(&self, kernel: &Loaded, ptx: &str) -> Result<usize>;
    /// Makes the device current, once a run, for the two methods below. The others enter it themselves.
    fn enter(&self) -> Result<Entered>;
    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap>;
    /// The launch also meets its kernel's contract.
    unsafe fn launch(&self, launch: &Launch<'_>, stream: RawStream) -> Result<()>;
}

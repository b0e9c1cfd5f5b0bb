//! The CUDA back end.

mod api;
mod capture;
mod context;
mod hopper;
mod images;
mod modules;
mod optional;
mod pool;
mod properties;
mod registry;

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use warpweft_kernels::instr::tma::TensorMap;
use warpweft_kernels::table::Entry;

use self::api::{Api, CUevent};
pub(super) use self::capture::{Relaxed, release_retained};
use self::context::Context;
pub(super) use self::context::Pushed;
use self::hopper::Hopper;
use self::modules::Modules;
use self::pool::Pool;
use self::properties::Properties;
pub(crate) use self::registry::open;
use super::{Backend, Entered, Identity};
use crate::backend::launch::{Launch, Loaded, MapLayout};
use crate::device::arch::Target;
use crate::device::memory::Ledger;
use crate::{Error, RawStream, Result};

/// The most PTX parameters of a kernel: two for each of a user's 16.
const MAX_PARAMS: usize = 32;

/// One GPU, from when it is opened until it is reset.
#[derive(Debug)]
pub(crate) struct Cuda {
    identity: Identity,
    api: &'static Api,
    context: Context,
    /// Old drivers and some virtual GPUs have none.
    pool: Option<Pool>,
    hopper: Option<Hopper>,
    modules: Modules,
    ledger: Arc<Ledger>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Cuda {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Cuda {}

impl Cuda {
    fn new(ordinal: usize) -> Result<Self> {
        let api = Api::get()?;
        let unusable = |cause: &dyn std::fmt::Display| Error::NoDevice(format!("cannot use GPU {ordinal}: {cause}"));
        let Properties { device, name, memory_bytes, target, driver_version, has_pools } =
            Properties::of(api, ordinal).map_err(|error| unusable(&error))?;
        let hopper = Hopper::load(driver_version);
        let (capabilities, mut limitations) =
            properties::usable(target.capabilities, driver_version, hopper.as_ref().err().copied());
        let target = Target { capabilities: capabilities.ok_or_else(|| unusable(&limitations.join("; ")))?, ..target };

        let context = Context::retain(api, device, ordinal)?;
        let _entered = context.enter()?;
        let pool = Pool::new(device, driver_version, has_pools);
        limitations
            .extend(pool.as_ref().err().map(|reason| format!("freeing memory waits for its stream, as {reason}")));
        let identity = Identity {
            name,
            ordinal: Some(ordinal),
            memory_bytes: Some(memory_bytes),
            target,
            driver_version: Some(driver_version),
            limitations,
        };
        let (modules, ledger) = (Modules::new(target), Arc::default());
        Ok(Self { identity, api, context, pool: pool.ok(), hopper: hopper.ok(), modules, ledger })
    }

    /// The error for an allocation of so many `bytes`. The context must be current.
    fn out_of_memory(&self, bytes: usize) -> Error {
        // A failed allocation may leave the pool with all that it could get.
        let spare = self.pool.as_ref().and_then(|pool| pool.trim().and_then(|()| pool.spare_bytes()).ok()).unwrap_or(0);
        let free_bytes = self.free_bytes().ok().flatten().map(|free| free + spare);
        Error::OutOfMemory { bytes, free_bytes, device: self.identity.name.clone() }
    }

    fn hopper(&self) -> Result<&Hopper> {
        self.hopper.as_ref().ok_or_else(|| Error::Unsupported("this kernel needs a driver for CUDA 12 or later".into()))
    }
}

/// A point in a stream's work.
struct Event {
    api: &'static Api,
    handle: CUevent,
}

impl Event {
    /// # Safety
    ///
    /// The stream is live, and its context stays current for the event's life.
    unsafe fn record(api: &'static Api, stream: RawStream, flags: u32) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the caller's contract.
        unsafe {
            api.cuEventCreate(&raw mut handle, flags)?;
            let event = Self { api, handle };
            api.cuEventRecord(handle, stream.as_ptr()).map(|()| event)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live. The driver keeps it until pending waits are over.
        let _ = unsafe { self.api.cuEventDestroy_v2(self.handle) };
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes the trait's contract on to the driver")]
impl Backend for Cuda {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn kernel_fingerprint(&self) -> u64 {
        images::fingerprint()
    }

    fn was_reset(&self) -> bool {
        self.context.was_reset()
    }

    fn create_stream(&self) -> Result<RawStream> {
        let _entered = self.context.enter()?;
        let mut stream = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { self.api.cuStreamCreate(&raw mut stream, api::STREAM_NON_BLOCKING) }?;
        Ok(RawStream::from_ptr(stream))
    }

    #[cfg(feature = "cust")]
    unsafe fn has_stream(&self, stream: RawStream) -> Result<bool> {
        self.context.has_stream(stream.as_ptr())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        let _ = self.context.enter().and_then(|_entered| self.api.cuStreamDestroy_v2(stream.as_ptr()));
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.api.cuStreamSynchronize(stream.as_ptr())
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        // The default stream cannot be captured, and asking about it fails while a blocking stream is.
        if stream == RawStream::DEFAULT {
            return Ok(None);
        }
        let _entered = self.context.enter()?;
        capture::id(stream.as_ptr())
    }

    unsafe fn retain(&self, stream: RawStream, value: Box<dyn Send>) -> Result<()> {
        let _entered = self.context.enter()?;
        capture::retain(stream.as_ptr(), value)
    }

    fn enter_beside_capture(&self) -> Result<Entered> {
        Ok(Entered { _relaxed: Relaxed::begin(), ..self.context.enter()? })
    }

    unsafe fn order(&self, first: RawStream, then: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        let event = Event::record(self.api, first, api::EVENT_DISABLE_TIMING)?;
        self.api.cuStreamWaitEvent(then.as_ptr(), event.handle, 0)
    }

    unsafe fn time(&self, stream: RawStream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let _entered = self.context.enter()?;
        let start = Event::record(self.api, stream, 0)?;
        work()?;
        let end = Event::record(self.api, stream, 0)?;
        let mut milliseconds = 0.0;
        self.api.cuEventSynchronize(end.handle)?;
        self.api.cuEventElapsedTime(&raw mut milliseconds, start.handle, end.handle)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }

    unsafe fn allocate(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        let _entered = self.context.enter()?;
        // The driver calls some absurd sizes invalid instead.
        if self.identity.memory_bytes.is_some_and(|total| bytes > total) {
            return Err(self.out_of_memory(bytes));
        }
        let mut address = 0;
        let result = match &self.pool {
            Some(pool) => pool.allocate(bytes, stream.as_ptr()),
            None => self.api.cuMemAlloc_v2(&raw mut address, bytes).map(|()| address),
        };
        match result {
            Err(Error::Driver { code: api::OUT_OF_MEMORY, .. }) => Err(self.out_of_memory(bytes)),
            other => other,
        }
    }

    unsafe fn free(&self, address: u64, _: usize, stream: RawStream) {
        match (self.context.enter(), &self.pool) {
            (Ok(_entered), Some(pool)) => _ = pool.free(address, stream.as_ptr()),
            (Ok(_entered), None) => _ = self.synchronize(stream).and_then(|()| self.api.cuMemFree_v2(address)),
            // A reset frees all memory but a pool's.
            (Err(_), Some(_)) if self.was_reset() => registry::free_orphan(self.context.ordinal, address),
            (Err(_), _) => {}
        }
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.api.cuMemsetD8Async(address, 0, bytes, stream.as_ptr())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.api.cuMemcpyDtoDAsync_v2(to, from, bytes, stream.as_ptr())
    }

    unsafe fn start_upload(&self, to: u64, from: *const u8, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.api.cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream.as_ptr())
    }

    unsafe fn start_download(&self, to: *mut u8, from: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        self.api.cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.as_ptr())
    }

    fn pin(&self, bytes: usize) -> Result<NonNull<u8>> {
        let (_entered, mut memory) = (self.context.enter()?, ptr::null_mut());
        // SAFETY: the driver writes one pointer.
        match unsafe { self.api.cuMemHostAlloc(&raw mut memory, bytes, api::HOST_MEMORY_PORTABLE) } {
            // The driver calls some absurd sizes invalid instead.
            Ok(()) | Err(Error::Driver { code: api::OUT_OF_MEMORY | api::INVALID_VALUE, .. }) => {
                NonNull::new(memory.cast()).ok_or_else(|| Error::host_out_of_memory(bytes))
            }
            Err(other) => Err(other),
        }
    }

    unsafe fn unpin(&self, memory: NonNull<u8>, _: usize) {
        let _ = self.context.enter().and_then(|_entered| self.api.cuMemFreeHost(memory.as_ptr().cast()));
    }

    fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    fn pooled_bytes(&self) -> Result<Option<usize>> {
        let _entered = self.context.enter()?;
        self.pool.as_ref().map(Pool::reserved_bytes).transpose()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        let (_entered, mut free) = (self.context.enter()?, 0);
        // SAFETY: the driver writes two sizes.
        unsafe { self.api.cuMemGetInfo_v2(&raw mut free, &mut 0) }.map(|()| Some(free))
    }

    fn trim_pool(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        self.pool.as_ref().map_or(Ok(()), Pool::trim)
    }

    fn load(&self, entries: &[&'static Entry]) -> Result<()> {
        // Kernels that were loaded before a reset must not pass for ready.
        let _entered = self.context.enter()?;
        self.modules.load(entries, &self.context)
    }

    fn load_ptx(&self, kernel: &Loaded, ptx: &str) -> Result<usize> {
        let _entered = self.context.enter()?;
        self.modules.load_ptx(kernel, ptx, &self.context).map(|function| function.expose_provenance())
    }

    fn enter(&self) -> Result<Entered> {
        self.context.enter()
    }

    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        self.hopper()?.tensor_map(layout, address)
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: RawStream) -> Result<()> {
        let function = match launch.loaded {
            Some(loaded) => ptr::with_exposed_provenance_mut(loaded.function),
            None => self.modules.function(launch.entry, &self.context)?,
        };
        let mut params: ArrayVec<_, MAX_PARAMS> =
            launch.offsets.iter().map(|&offset| launch.params[offset..].as_ptr().cast_mut().cast()).collect();
        let pdl = launch.allows_pdl && self.modules.uses_pdl(launch.entry);
        if launch.cluster > 1 || pdl {
            return self.hopper()?.launch(function, launch, &mut params, pdl, stream.as_ptr());
        }
        let Launch { blocks, threads, shared_bytes, .. } = *launch;
        self.api.cuLaunchKernel(
            function,
            blocks[0],
            blocks[1],
            blocks[2],
            threads[0],
            threads[1],
            threads[2],
            shared_bytes,
            stream.as_ptr(),
            params.as_mut_ptr(),
            ptr::null_mut(),
        )
    }
}

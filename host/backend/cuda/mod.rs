//! The CUDA back end.

mod context;
mod driver;
mod hopper;
mod images;
mod modules;
mod pool;
mod properties;

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use warpweft_kernels::{instr::tma::TensorMap, table::Entry};

use self::context::Context;
use self::driver::{Attribute, CUevent, CUstream, call};
use self::hopper::HopperApi;
use self::modules::Modules;
use self::pool::{Pool, PoolApi};
use super::{Backend, Entered, Identity};
use crate::device::arch::Target;
use crate::device::memory::Ledger;
use crate::plan::launch::{Launch, MapLayout};
use crate::{Error, RawStream, Result};

/// One GPU. It lives as long as the process, so each kernel is compiled for it once.
#[derive(Debug)]
pub(crate) struct Cuda {
    identity: Identity,
    context: Context,
    /// Old drivers and some virtual GPUs have none.
    pool: Option<Pool>,
    hopper: Option<HopperApi>,
    modules: Modules,
    ledger: Ledger,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Cuda {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Cuda {}

impl Cuda {
    /// The GPU with this ordinal, which the started driver has counted.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPENED: Mutex<BTreeMap<usize, Arc<Cuda>>> = Mutex::new(BTreeMap::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Self::new(ordinal)?);
        opened.insert(ordinal, gpu.clone());
        Ok(gpu)
    }

    fn new(ordinal: usize) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| Error::NoDevice(format!("cannot use GPU {ordinal}: {cause}"));
        let device = cust::device::Device::get_device(ordinal as u32).map_err(|error| unusable(&error))?;
        let target = properties::target(device.as_raw()).map_err(|error| unusable(&error))?;
        let version = properties::driver_version()?;
        let hopper = HopperApi::resolve(version);
        let (tier, mut limitations) = properties::usable_tier(target.tier, version, hopper.as_ref().err().copied());
        let tier = tier.ok_or_else(|| unusable(&limitations.join("; ")))?;

        let context = Context::retain(device)?;
        let _entered = context.enter()?;
        let pool = match PoolApi::resolve() {
            Err(function) => Err(format!("the driver lacks {}", function.to_string_lossy())),
            Ok(_) if properties::attribute(device.as_raw(), Attribute::MemoryPoolsSupported)? == 0 => {
                Err("this GPU has no memory pools".into())
            }
            Ok(api) => Ok(Pool::new(api, device.as_raw())?),
        };
        limitations
            .extend(pool.as_ref().err().map(|reason| format!("freeing memory waits for its stream, as {reason}")));
        let identity = Identity {
            name: device.name().map_err(|error| unusable(&error))?,
            ordinal: Some(ordinal),
            memory_bytes: device.total_memory().ok(),
            target: Target { tier, ..target },
            driver_version: Some(version),
            limitations,
        };
        let (modules, ledger) = (Modules::new(target), Ledger::default());
        Ok(Self { identity, context, pool: pool.ok(), hopper: hopper.ok(), modules, ledger })
    }

    /// The error for an allocation of so many `bytes`. The context must be current.
    fn out_of_memory(&self, bytes: usize) -> Error {
        // A failed allocation may leave the pool with all that it could get.
        let spare = self.pool.as_ref().and_then(|pool| pool.trim().and_then(|()| pool.spare_bytes()).ok()).unwrap_or(0);
        let free_bytes = self.free_bytes().ok().flatten().map(|free| free + spare);
        Error::OutOfMemory { bytes, free_bytes, device: self.identity.name.clone() }
    }

    fn hopper(&self) -> Result<&HopperApi> {
        self.hopper.as_ref().ok_or_else(|| Error::Unsupported("this kernel needs a driver for CUDA 12 or later".into()))
    }
}

fn handle(stream: RawStream) -> CUstream {
    stream.as_ptr().cast()
}

/// A point in a stream's work.
struct Event(CUevent);

impl Event {
    /// # Safety
    ///
    /// The stream is live, and its context stays current for the event's life.
    unsafe fn record(stream: RawStream, flags: u32) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the caller's contract.
        unsafe {
            call!(cuEventCreate(&raw mut event, flags))?;
            let event = Self(event);
            call!(cuEventRecord(event.0, handle(stream))).map(|()| event)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live. The driver keeps it until pending waits are over.
        let _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes the trait's contract on to the driver")]
impl Backend for Cuda {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn kernel_fingerprint(&self) -> u64 {
        crate::backend::cuda::images::fingerprint()
    }

    fn create_stream(&self) -> Result<RawStream> {
        let _entered = self.context.enter()?;
        let mut stream = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuStreamCreate(&raw mut stream, driver::STREAM_NON_BLOCKING)) }?;
        Ok(RawStream::from_ptr(stream.cast()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        let _ = self.context.enter().and_then(|_entered| call!(cuStreamDestroy_v2(handle(stream))));
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuStreamSynchronize(handle(stream)))
    }

    unsafe fn order(&self, first: RawStream, then: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        let event = Event::record(first, driver::EVENT_DISABLE_TIMING)?;
        call!(cuStreamWaitEvent(handle(then), event.0, 0))
    }

    unsafe fn time(&self, stream: RawStream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let _entered = self.context.enter()?;
        let start = Event::record(stream, 0)?;
        work()?;
        let end = Event::record(stream, 0)?;
        let mut milliseconds = 0.0;
        call!(cuEventSynchronize(end.0))?;
        call!(cuEventElapsedTime(&raw mut milliseconds, start.0, end.0))?;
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
            Some(pool) => pool.allocate(bytes, handle(stream)),
            None => call!(cuMemAlloc_v2(&raw mut address, bytes)).map(|()| address),
        };
        match result {
            Err(Error::Driver { code: driver::OUT_OF_MEMORY, .. }) => Err(self.out_of_memory(bytes)),
            other => other,
        }
    }

    unsafe fn free(&self, address: u64, _: usize, stream: RawStream) {
        let _ = self.context.enter().and_then(|_entered| match &self.pool {
            Some(pool) => pool.free(address, handle(stream)),
            None => self.synchronize(stream).and_then(|()| call!(cuMemFree_v2(address))),
        });
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemsetD8Async(address, 0, bytes, handle(stream)))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, handle(stream)))
    }

    unsafe fn start_upload(&self, to: u64, from: *const u8, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, handle(stream)))
    }

    unsafe fn start_download(&self, to: *mut u8, from: u64, bytes: usize, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, handle(stream)))
    }

    fn pin(&self, bytes: usize) -> Result<NonNull<u8>> {
        let (_entered, mut memory) = (self.context.enter()?, ptr::null_mut());
        // SAFETY: the driver writes one pointer.
        match unsafe { call!(cuMemHostAlloc(&raw mut memory, bytes, driver::HOST_MEMORY_PORTABLE)) } {
            // The driver calls some absurd sizes invalid instead.
            Ok(()) | Err(Error::Driver { code: driver::OUT_OF_MEMORY | driver::INVALID_VALUE, .. }) => {
                NonNull::new(memory.cast()).ok_or_else(|| Error::host_out_of_memory(bytes))
            }
            Err(other) => Err(other),
        }
    }

    unsafe fn unpin(&self, memory: NonNull<u8>, _: usize) {
        let _ = self.context.enter().and_then(|_entered| call!(cuMemFreeHost(memory.as_ptr().cast())));
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn pooled_bytes(&self) -> Result<Option<usize>> {
        let _entered = self.context.enter()?;
        self.pool.as_ref().map(Pool::reserved_bytes).transpose()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        let (_entered, mut free) = (self.context.enter()?, 0);
        // SAFETY: the driver writes two sizes.
        unsafe { call!(cuMemGetInfo_v2(&raw mut free, &mut 0)) }.map(|()| Some(free))
    }

    fn trim_pool(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        self.pool.as_ref().map_or(Ok(()), Pool::trim)
    }

    fn load(&self, entries: &[&'static Entry]) -> Result<()> {
        self.modules.load(entries, &self.context)
    }

    fn enter(&self) -> Result<Entered> {
        self.context.enter()
    }

    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        self.hopper()?.tensor_map(layout, address)
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: RawStream) -> Result<()> {
        let (function, grid) = (self.modules.function(launch.entry, &self.context)?, launch.grid);
        if grid.cluster > 1 || grid.overlaps_predecessor {
            return self.hopper()?.launch(function, launch, handle(stream));
        }
        let mut params = [launch.params.as_ptr().cast_mut().cast()];
        call!(cuLaunchKernel(
            function,
            grid.blocks,
            1,
            1,
            launch.entry.threads,
            1,
            1,
            grid.shared_bytes,
            handle(stream),
            params.as_mut_ptr(),
            ptr::null_mut(),
        ))
    }
}

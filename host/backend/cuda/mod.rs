//! The CUDA back end.

mod context;
mod driver;
mod hopper;

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use warpweft_kernels::{instr::tma::TensorMap, table::Entry};

use self::context::Context;
use self::driver::{Attribute, CUevent, CUfunction, CUmemoryPool, CUstream, call};
use self::hopper::HopperApi;
use super::{Backend, Identity};
use crate::arch::Target;
use crate::launch::{Launch, MapLayout};
use crate::{Arch, Error, RawStream, Result, Tier};

/// Freed memory that the pool keeps for reuse, instead of returning it to the driver.
const POOL_RESERVE_BYTES: u64 = 256 << 20;

/// One GPU. It lives as long as the process, so each kernel is compiled for it once.
#[derive(Debug)]
pub(crate) struct Cuda {
    identity: Identity,
    context: Context,
    /// A pool of our own, so that its settings are not forced on other libraries. Some virtual GPUs have no pools.
    pool: Option<CUmemoryPool>,
    hopper: Option<HopperApi>,
    functions: RwLock<HashMap<&'static str, CUfunction>>,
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
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the driver writes one integer.
            unsafe { call!(cuDeviceGetAttribute(&raw mut value, attribute, device.as_raw())) }.map(|()| value as u32)
        };
        let arch = Arch::new(attribute(Attribute::CapabilityMajor)?, attribute(Attribute::CapabilityMinor)?)
            .map_err(|error| unusable(&error))?;
        let hopper = HopperApi::resolve();
        let target = Target {
            arch,
            tier: if hopper.is_some() { arch.best_tier() } else { arch.best_tier().min(Tier::Sm80) },
            multiprocessors: attribute(Attribute::Multiprocessors)?,
            shared_bytes: attribute(Attribute::SharedBytesPerBlockOptIn)?,
            l2_bytes: attribute(Attribute::L2Bytes)?.into(),
        };
        let identity = Identity {
            name: device.name().map_err(|error| unusable(&error))?,
            ordinal: Some(ordinal),
            memory_bytes: device.total_memory().ok(),
            target,
        };
        let context = Context::retain(device)?;
        let _entered = context.enter()?;
        let pool = (attribute(Attribute::MemoryPoolsSupported)? != 0).then(|| create_pool(device)).transpose()?;
        Ok(Self { identity, context, pool, hopper, functions: RwLock::default() })
    }

    /// A kernel's handle, compiling its module on first use. The context must be current.
    fn function(&self, entry: &'static Entry) -> Result<CUfunction> {
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(entry.name) {
            return Ok(function);
        }
        // Compiling takes a while, so no lock is held. If two threads race, one module goes unused.
        let source = crate::ptx::source(entry.name).expect("every row of the table has PTX");
        let name = CString::new(entry.name).expect("a kernel's name holds no NUL");
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        let shared_bytes = self.identity.target.shared_bytes as i32;
        // SAFETY: both strings end in NUL, and the driver writes one handle each time.
        unsafe {
            call!(cuModuleLoadData(&raw mut module, source.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&raw mut function, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(function, driver::FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes))?;
        }
        Ok(*self.functions.write().unwrap_or_else(PoisonError::into_inner).entry(entry.name).or_insert(function))
    }

    fn hopper(&self) -> Result<&HopperApi> {
        self.hopper.as_ref().ok_or_else(|| Error::Unsupported("this kernel needs a driver for CUDA 12 or later".into()))
    }
}

fn create_pool(device: cust::device::Device) -> Result<CUmemoryPool> {
    let (mut pool, mut reserve) = (ptr::null_mut(), POOL_RESERVE_BYTES);
    // SAFETY: the driver writes one handle, and reads the threshold as a 64-bit integer.
    unsafe {
        call!(cuMemPoolCreate(&raw mut pool, &driver::PoolProperties::on(device.as_raw())))?;
        call!(cuMemPoolSetAttribute(pool, driver::POOL_RELEASE_THRESHOLD, (&raw mut reserve).cast()))?;
    }
    Ok(pool)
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
        let out_of_memory = || Error::OutOfMemory { bytes, device: self.identity.name.clone() };
        // The driver calls some absurd sizes invalid instead.
        if self.identity.memory_bytes.is_some_and(|total| bytes > total) {
            return Err(out_of_memory());
        }
        let mut address = 0;
        let result = match self.pool {
            Some(pool) => call!(cuMemAllocFromPoolAsync(&raw mut address, bytes, pool, handle(stream))),
            None => call!(cuMemAlloc_v2(&raw mut address, bytes)),
        };
        match result {
            Err(Error::Driver { code: driver::OUT_OF_MEMORY, .. }) => Err(out_of_memory()),
            other => other.map(|()| address),
        }
    }

    unsafe fn free(&self, address: u64, _: usize, stream: RawStream) {
        let _ = self.context.enter().and_then(|_entered| match self.pool {
            Some(_) => call!(cuMemFreeAsync(address, handle(stream))),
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

    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), handle(stream)))?;
        // If the caller's memory is pinned, the copy reads it after the call returns.
        self.synchronize(stream)
    }

    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), handle(stream)))?;
        self.synchronize(stream)
    }

    fn load(&self, entry: &'static Entry) -> Result<()> {
        let _entered = self.context.enter()?;
        self.function(entry).map(drop)
    }

    fn tensor_map(&self, layout: &MapLayout, address: u64) -> Result<TensorMap> {
        let _entered = self.context.enter()?;
        self.hopper()?.tensor_map(layout, address)
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: RawStream) -> Result<()> {
        let _entered = self.context.enter()?;
        let (function, grid) = (self.function(launch.entry)?, launch.grid);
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

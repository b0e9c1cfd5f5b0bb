//! Choosing and describing a device.

pub(crate) mod arch;
pub(crate) mod capabilities;
pub(crate) mod card;
#[cfg(feature = "cust")]
mod cust;
pub(crate) mod memory;
pub(crate) mod rates;
pub(crate) mod stream;

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use crate::backend::{self, Backend};
use crate::device::arch::Target;
use crate::{Arch, Error, MemoryUsage, RawStream, Result, Stream, Tier};

/// A GPU, real or emulated. Clones are cheap, and share loaded kernels and memory.
#[derive(Clone, Debug)]
pub struct Device {
    backend: Arc<dyn Backend>,
    pub(crate) target: Target,
}

impl Device {
    /// The first GPU or, only where there is no NVIDIA driver or no GPU, an emulated Hopper.
    ///
    /// # Errors
    ///
    /// If the driver is broken, there is a GPU that this build cannot use, or neither a GPU nor the `emulator` feature.
    pub fn best() -> Result<Self> {
        if Self::cuda_count()? > 0 {
            return Self::cuda(0);
        }
        cfg_select! {
            feature = "emulator" => { Ok(Self::emulated(Arch::Sm90)) }
            _ => { Err(Error::NoDevice("there is no NVIDIA GPU, and warpweft's `emulator` feature is off".into())) }
        }
    }

    /// The number of NVIDIA GPUs that the driver shows, with or without the `cuda` feature. It is 0 without a driver.
    ///
    /// # Errors
    ///
    /// If a driver is installed, but does not load or start.
    pub fn cuda_count() -> Result<usize> {
        backend::driver::gpu_count()
    }

    /// The GPU with this CUDA ordinal. It shares the primary context, and no call changes the caller's current one.
    ///
    /// After [a reset](Self::was_reset), it gives a device that starts afresh.
    ///
    /// # Errors
    ///
    /// If there is no such GPU, it is older than Volta, the driver is broken, or the `cuda` feature is off.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        match Self::cuda_count()? {
            0 => Err(Error::NoDevice(format!("there is no GPU {ordinal}: found no NVIDIA driver, or no GPU"))),
            count if ordinal >= count => {
                Err(Error::NoDevice(format!("there is no GPU {ordinal}: the last is {}", count - 1)))
            }
            #[cfg(feature = "cuda")]
            _ => Ok(Self::new(backend::cuda::open(ordinal)?)),
            #[cfg(not(feature = "cuda"))]
            _ => Err(Error::NoDevice(format!(
                "cannot use GPU {ordinal}, because warpweft's `cuda` feature is off: turn it on, or ask \
                 for an emulated device"
            ))),
        }
    }

    /// A model of a GPU, on the CPU. It is slow, and checks every access that a kernel makes.
    #[cfg(feature = "emulator")]
    pub fn emulated(arch: Arch) -> Self {
        Self::emulated_card(arch.into())
    }

    /// An [emulated](Self::emulated) device that has the sizes and rates of `card`, and so gets its plans.
    #[cfg(feature = "emulator")]
    pub fn emulated_card(card: crate::Card) -> Self {
        Self::new(Arc::new(backend::emulated::Emulated::new(card)))
    }

    fn new(backend: Arc<dyn Backend>) -> Self {
        Self { target: backend.identity().target, backend }
    }

    /// The same device, whose plans use no tier above `tier`.
    #[must_use]
    pub fn with_max_tier(mut self, tier: Tier) -> Self {
        self.target.capabilities = self.target.capabilities.limited_to(tier);
        self
    }

    /// The same device, planned for as if it had at most `count` multiprocessors. Kernels that keep one block on each
    /// then leave the others free, for communication say.
    #[must_use]
    pub fn with_max_multiprocessors(mut self, count: NonZeroU32) -> Self {
        self.target.multiprocessors = self.target.multiprocessors.min(count.get());
        self
    }

    /// A new stream, which does not wait for the default one.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::from_parts(self.clone(), self.backend.create_stream()?, None))
    }

    /// A caller's stream as one of ours, which does not destroy it.
    ///
    /// # Safety
    ///
    /// `stream` belongs to this device's primary context, and is not the per-thread default stream. It outlives the result,
    /// and each buffer, pattern and plan that was made or used on that, except a pattern of checked indices that was only
    /// made on it. A graph lets go of its plans at some time after it is destroyed, so if one captures a plan that was made
    /// on the stream before, the stream must last for good.
    pub unsafe fn borrow_stream(&self, stream: RawStream) -> Stream {
        Stream::from_parts(self.clone(), stream, Some(Arc::new(())))
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.backend.identity().name
    }

    /// The CUDA ordinal, or none if the device is emulated.
    pub fn ordinal(&self) -> Option<usize> {
        self.backend.identity().ordinal
    }

    /// The compute capability.
    pub fn arch(&self) -> Arch {
        self.target.arch
    }

    /// The highest tier that plans use. They may use every lower one too.
    pub fn tier(&self) -> Tier {
        self.target.tier()
    }

    /// The multiprocessors that plans count on.
    pub fn multiprocessors(&self) -> u32 {
        self.target.multiprocessors
    }

    /// The size of the L2 cache.
    pub fn l2_bytes(&self) -> usize {
        self.target.l2_bytes as usize
    }

    /// The size of a GPU's memory. An emulated device uses the host's.
    pub fn memory_bytes(&self) -> Option<usize> {
        self.backend.identity().memory_bytes
    }

    /// The CUDA version that a GPU's driver supports, as `(major, minor)`.
    pub fn driver_version(&self) -> Option<(u32, u32)> {
        self.backend.identity().driver_version
    }

    /// What this GPU could do with a newer driver, and why it cannot with its own: a sentence for each.
    pub fn limitations(&self) -> &[String] {
        &self.backend.identity().limitations
    }

    /// Whether other code has reset this GPU since it was opened, with `cudaDeviceReset` or `cuDevicePrimaryCtxReset`.
    ///
    /// If so, this device and all that was made on it fail with [`Error::NoDevice`], and are safe to drop.
    /// [`Self::cuda`] opens the GPU again.
    pub fn was_reset(&self) -> bool {
        self.backend.was_reset()
    }

    /// Whether a caller's stream is being captured into a CUDA graph. Until that ends, planning a convolution, raw
    /// runs and [trusted patterns](crate::Indices::trusted) are allowed, but nothing that waits for the device, such as tuning.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this device's primary context.
    pub unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's contract.
        unsafe { self.backend.capture_id(stream) }.map(|id| id.is_some())
    }

    /// What warpweft holds of the device's memory, and what is free.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        MemoryUsage::of(self.backend())
    }

    /// Hands the memory that the pool keeps for reuse back to the driver, for other processes. What a stream has freed
    /// counts once that stream has been [synchronised](Stream::synchronize).
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn release_unused_memory(&self) -> Result<()> {
        crate::backend::release_retained();
        self.backend.trim_pool()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Checks that `what`, which belongs to `owner`, can be used on this device.
    pub(crate) fn require_same(&self, owner: &Self, what: &str) -> Result<()> {
        crate::error::require!(self.ordinal() == owner.ordinal(), "the {what} is on {owner}, but is used on {self}");
        // Emulated devices share the host's memory. A GPU has a second back end only once the first has been reset.
        if self.ordinal().is_none() || Arc::ptr_eq(&self.backend, &owner.backend) {
            return Ok(());
        }
        // If this device is the older of the two, entering it says so.
        let _entered = self.backend.enter()?;
        Err(Error::NoDevice(format!("the {what} was made before {self} was reset: make it again")))
    }
}

/// Prints `cuda:0`, `emulated:sm_90` or `emulated:rtx4090`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ordinal() {
            Some(ordinal) => write!(f, "cuda:{ordinal}"),
            None => f.write_str(&self.name().replace(' ', ":")),
        }
    }
}

//! Streams: queues of work on a device, and the transfers that they carry.

use std::ffi::c_void;
use std::fmt::Debug;
use std::mem;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Pod;

use crate::backend::Backend;
use crate::error::require;
use crate::{Buffer, Device, Error, Pinned, Result, View, ViewMut};

/// A `CUstream` that someone else owns. The emulator ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawStream(usize);

impl RawStream {
    /// CUDA's legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a `CUstream` or a `cudaStream_t`.
    pub fn from_ptr(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// The `CUstream`.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A queue of work that runs in order, while the host goes on. Clones are the same stream.
///
/// A [`Buffer`] may move freely among a device's streams: each use waits for those that it conflicts with.
#[derive(Clone, Debug)]
pub struct Stream {
    owned: Arc<Owned>,
    /// Held by each clone that can be given work, but not by those that buffers remember.
    _in_use: Option<Arc<()>>,
}

#[derive(Debug)]
struct Owned {
    device: Device,
    raw: RawStream,
    in_use: Weak<()>,
    /// Another library's object that owns the handle, and destroys it when dropped. With none, the handle is ours.
    owner: Option<Arc<dyn Debug + Send + Sync>>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        match self.owner.take() {
            // SAFETY: the stream is live, and this was its last handle.
            None => unsafe { self.device.backend().destroy_stream(self.raw) },
            // The reset destroyed the handle, which may since have become another stream's.
            Some(owner) if self.device.was_reset() => mem::forget(owner),
            Some(owner) => drop(owner),
        }
    }
}

impl Stream {
    /// `raw` is a stream of the device, and stays live as long as its `owner`. Without one, it is destroyed on drop.
    pub(super) fn from_parts(device: Device, raw: RawStream, owner: Option<Arc<dyn Debug + Send + Sync>>) -> Self {
        let in_use = Arc::new(());
        let owned = Owned { device, raw, in_use: Arc::downgrade(&in_use), owner };
        Self { owned: Arc::new(owned), _in_use: Some(in_use) }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.owned.device
    }

    /// The handle, for unsafe calls. It is valid as long as this stream.
    pub fn as_raw(&self) -> RawStream {
        self.owned.raw
    }

    /// A new buffer of `len` zeros.
    ///
    /// # Errors
    ///
    /// If there is too little memory.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = Buffer::uninitialized(self, len)?;
        if buffer.bytes() > 0 {
            // SAFETY: the buffer is new, and allocated on this stream.
            unsafe { self.backend().zero(buffer.address(), buffer.bytes(), self.as_raw()) }?;
        }
        Ok(buffer)
    }

    /// A new buffer holding a copy of `values`. Waits for the stream.
    ///
    /// # Errors
    ///
    /// If there is too little memory.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::uninitialized(self, values.len())?;
        self.upload_into(values, &mut buffer)?;
        Ok(buffer)
    }

    /// Overwrites device memory with `values`. Waits for the stream.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or the memory is another device's.
    pub fn upload_into<'a, T: Pod>(&self, values: &[T], to: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let mut to = to.into();
        same_length(values.len(), to.len())?;
        match (to.write_on(self, "destination")?, bytemuck::cast_slice(values)) {
            (_, []) => Ok(()),
            // SAFETY: the view is as long as the values, and this stream may now write it.
            (address, bytes) => unsafe { self.backend().upload(address, bytes, self.as_raw()) },
        }
    }

    /// A copy of device memory on the host. Waits for the stream.
    ///
    /// # Errors
    ///
    /// If the memory is another device's, the host has too little, or earlier work failed.
    pub fn download<'a, T: Pod>(&self, from: impl Into<View<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        let mut values = bytemuck::allocation::try_zeroed_vec(from.len())
            .map_err(|()| Error::host_out_of_memory(from.len() * size_of::<T>()))?;
        self.download_into(from, &mut values)?;
        Ok(values)
    }

    /// Overwrites `values` with device memory. Waits for the stream.
    ///
    /// # Errors
    ///
    /// If the lengths differ, the memory is another device's, or earlier work failed.
    pub fn download_into<'a, T: Pod>(&self, from: impl Into<View<'a, T>>, values: &mut [T]) -> Result<()> {
        let from = from.into();
        same_length(from.len(), values.len())?;
        match (from.read_on(self, "source")?, bytemuck::cast_slice_mut(values)) {
            (_, []) => Ok(()),
            // SAFETY: the view is as long as the values, and this stream may now read it.
            (address, bytes) => unsafe { self.backend().download(bytes, address, self.as_raw()) },
        }
    }

    /// A new array of `len` zeros in page-locked memory of the host, for transfers that do not wait.
    ///
    /// # Errors
    ///
    /// If the host cannot lock so much memory.
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<Pinned<T>> {
        Pinned::zeros(self, len)
    }

    /// Enqueues a copy of pinned memory to the device, and returns.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or either side is another device's.
    pub fn upload_pinned<'a, T: Pod>(&self, from: &Pinned<T>, to: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let mut to = to.into();
        same_length(from.len(), to.len())?;
        let (source, destination) = (from.read_on(self)?, to.write_on(self, "destination")?);
        match from.len() * size_of::<T>() {
            0 => Ok(()),
            // SAFETY: both sides are equally long, and know that this stream now uses them.
            bytes => unsafe { self.backend().start_upload(destination, source, bytes, self.as_raw()) },
        }
    }

    /// Enqueues a copy of device memory to pinned memory, and returns.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or either side is another device's.
    pub fn download_pinned<'a, T: Pod>(&self, from: impl Into<View<'a, T>>, to: &mut Pinned<T>) -> Result<()> {
        let from = from.into();
        same_length(from.len(), to.len())?;
        let (source, destination) = (from.read_on(self, "source")?, to.write_on(self)?);
        match from.len() * size_of::<T>() {
            0 => Ok(()),
            // SAFETY: both sides are equally long, and know that this stream now uses them.
            bytes => unsafe { self.backend().start_download(destination, source, bytes, self.as_raw()) },
        }
    }

    /// Copies within the device.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or either side is another device's.
    pub fn copy<'a, T: Pod>(&self, from: impl Into<View<'a, T>>, to: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let (from, mut to) = (from.into(), to.into());
        same_length(from.len(), to.len())?;
        let (source, destination) = (from.read_on(self, "source")?, to.write_on(self, "destination")?);
        match from.len() * size_of::<T>() {
            0 => Ok(()),
            // SAFETY: the views are equally long, the borrows keep them apart, and this stream may now use both.
            bytes => unsafe { self.backend().copy(destination, source, bytes, self.as_raw()) },
        }
    }

    /// Waits until all work given so far has run.
    ///
    /// # Errors
    ///
    /// If that work failed.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.backend().synchronize(self.as_raw()) }
    }

    /// Makes this stream's later work wait for all that a caller's stream has been given so far.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    ///
    /// # Safety
    ///
    /// `other` is a live stream of this device's primary context.
    pub unsafe fn wait_for_raw(&self, other: RawStream) -> Result<()> {
        // SAFETY: both streams are live.
        unsafe { self.backend().order(other, self.as_raw()) }
    }

    /// Times what `work` gives this stream, with device events, and waits for it. On the emulator it is wall time.
    ///
    /// # Errors
    ///
    /// If `work` fails, or what it enqueued.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        // SAFETY: the stream is live.
        unsafe { self.backend().time(self.as_raw(), &mut work) }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        self.device().backend()
    }

    /// The ID of the capture that is recording its work in a CUDA graph, if there is one.
    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        unsafe { self.backend().capture_id(self.as_raw()) }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owned, &other.owned)
    }

    /// A clone for a buffer to keep. It can be waited for, but does not count as a use.
    pub(crate) fn remembered(&self) -> Self {
        Self { owned: self.owned.clone(), _in_use: None }
    }

    /// Whether its users have all dropped it, so that waiting for it now covers all the work that they will ever give
    /// it.
    pub(crate) fn is_abandoned(&self) -> bool {
        let abandoned = self.owned.in_use.strong_count() == 0;
        // Pairs with the release in each user's drop, which follows that user's launches.
        fence(Ordering::Acquire);
        abandoned
    }

    /// Makes this stream's later work wait for all that `other`, of the same device, has been given so far.
    pub(crate) fn wait_for(&self, other: &Self) -> Result<()> {
        // SAFETY: both streams are live.
        if self.is(other) { Ok(()) } else { unsafe { self.backend().order(other.as_raw(), self.as_raw()) } }
    }
}

fn same_length(source: usize, destination: usize) -> Result<()> {
    require!(source == destination, "the source has {source} elements, but the destination has {destination}");
    Ok(())
}

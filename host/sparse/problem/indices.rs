//! A caller's array of indices, on the host or on a device.

use warpweft_kernels::ops::sparse::analysis::import;

use super::analysis::Analysis;
use crate::View;
use crate::prelude::*;

/// A type that indices have: a 32- or 64-bit integer.
pub trait Index: Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        const SIGNED: bool;
    }
}

macro_rules! indices {
    ($($ty:ty),*) => {$(
        impl Index for $ty {}

        impl sealed::Sealed for $ty {
            const SIGNED: bool = <$ty>::MIN != 0;
        }
    )*};
}
indices!(i32, u32, i64, u64, usize);

/// Offsets, rows or columns of a [`Pattern`](crate::Pattern). Slices, arrays, vectors, buffers and views convert into
/// it.
#[derive(Clone, Copy, Debug)]
pub struct Indices<'a> {
    place: Place<'a>,
    pub(crate) len: usize,
    size: usize,
    signed: bool,
    pub(crate) is_trusted: bool,
}

#[derive(Clone, Copy, Debug)]
enum Place<'a> {
    Host(&'a [u8]),
    Device(View<'a, u8>),
    Raw(u64),
}

impl<'a> Indices<'a> {
    /// `len` indices of type `I` at a device address.
    ///
    /// # Safety
    ///
    /// They lie in the memory of the device that the pattern is made on. They are written before the stream that it is
    /// made on reaches that call (see [`Stream::wait_for_raw`]), and do not change until the call returns or, if they are
    /// [trusted](Self::trusted), until that stream has run its work so far.
    pub unsafe fn from_raw<I: Index>(address: u64, len: usize) -> Self {
        Self::new::<I>(Place::Raw(address), len)
    }

    /// Vouches for them, so that neither making a pattern nor planning on it waits for the device, and a CUDA graph can
    /// capture both. Both of a pattern's arrays must be trusted, or neither. The host's are still uploaded, which
    /// waits and cannot be captured.
    ///
    /// The pattern is then analysed on the stream that it is made on. Its plans use no tiles, and their workspace is sized
    /// for the worst case. Every column index counts as an entry, so the last offset must be their number. Wrong indices
    /// give unspecified results, though never an access outside an array.
    #[must_use]
    pub fn trusted(self) -> Self {
        Self { is_trusted: true, ..self }
    }

    fn new<I: Index>(place: Place<'a>, len: usize) -> Self {
        Self { place, len, size: size_of::<I>(), signed: I::SIGNED, is_trusted: false }
    }

    /// Makes them readable by an `analysis`. `name` is for errors.
    pub(crate) fn on_device(self, analysis: &mut Analysis, name: &'static str) -> Result<DeviceIndices> {
        let (address, copy) = match self.place {
            Place::Host(bytes) => analysis.waiting_stream()?.upload(bytes).map(|copy| (copy.address(), Some(copy)))?,
            // A captured stream cannot wait for work outside its graph, so the caller orders the replays after the writes.
            Place::Device(view) if analysis.is_captured() => (view.unordered_address(analysis.stream(), name)?, None),
            Place::Device(view) => (view.read_on(analysis.stream(), name)?, None),
            Place::Raw(address) => (address, None),
        };
        let size = self.size as u64;
        require!(
            self.len == 0 || (address != 0 && address.is_multiple_of(size)),
            "the address of the {name} is {address:#x}, but must be a positive multiple of {size}"
        );
        let region = Region { name, address, bytes: self.len as u64 * size, writable: false };
        analysis.admit(region);
        Ok(DeviceIndices {
            indices: import::Indices { data: Global::new(address), bytes: size as u32, signed: self.signed.into() },
            region,
            _copy: copy,
        })
    }
}

pub(crate) struct DeviceIndices {
    pub indices: import::Indices,
    region: Region,
    _copy: Option<Buffer<u8>>,
}

impl DeviceIndices {
    /// One of them, for an error's message.
    pub fn get(&self, stream: &Stream, index: u32) -> Result<i128> {
        let size = self.indices.bytes as usize;
        assert!((u64::from(index) + 1) * size as u64 <= self.region.bytes);
        let (mut bytes, address) = ([0; 16], self.region.address + u64::from(index) * size as u64);
        // SAFETY: the index is in bounds, and the stream may read the array.
        unsafe { stream.backend().download(&mut bytes[..size], address, stream.as_raw()) }?;
        let (value, spare_bits) = (i128::from_le_bytes(bytes), 128 - 8 * size);
        Ok(if self.indices.signed != 0 { value << spare_bits >> spare_bits } else { value })
    }
}

impl<'a, I: Index> From<&'a [I]> for Indices<'a> {
    fn from(indices: &'a [I]) -> Self {
        Self::new::<I>(Place::Host(bytemuck::cast_slice(indices)), indices.len())
    }
}

impl<'a, I: Index, const N: usize> From<&'a [I; N]> for Indices<'a> {
    fn from(indices: &'a [I; N]) -> Self {
        indices.as_slice().into()
    }
}

impl<'a, I: Index> From<&'a Vec<I>> for Indices<'a> {
    fn from(indices: &'a Vec<I>) -> Self {
        indices.as_slice().into()
    }
}

impl<'a, I: Index> From<View<'a, I>> for Indices<'a> {
    fn from(indices: View<'a, I>) -> Self {
        Self::new::<I>(Place::Device(indices.as_bytes()), indices.len())
    }
}

impl<'a, I: Index> From<&'a Buffer<I>> for Indices<'a> {
    fn from(indices: &'a Buffer<I>) -> Self {
        View::from(indices).into()
    }
}

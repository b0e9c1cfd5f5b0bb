//! Device memory, and borrowed parts of it.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use crate::error::require;
use crate::{Error, Result, Stream};

/// The bytes that every buffer's address is a multiple of.
pub(crate) const ALIGNMENT: usize = 256;

/// An array in a device's memory, aligned to 256 bytes. [`Stream::zeros`] and [`Stream::upload`] make one.
///
/// It remembers the streams that use it, so a use on another stream, a download or a drop is ordered after them.
#[derive(Debug)]
pub struct Buffer<T> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

/// A borrowed run of a [`Buffer`]'s elements.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    allocation: &'a Allocation,
    address: u64,
    len: usize,
    element: PhantomData<&'a T>,
}

/// An exclusively borrowed run of a [`Buffer`]'s elements.
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>, PhantomData<&'a mut T>);

#[derive(Debug)]
struct Allocation {
    address: u64,
    bytes: usize,
    users: Mutex<Users>,
}

/// The streams that may still have work on an allocation.
#[derive(Debug)]
struct Users {
    writer: Stream,
    /// Other streams that have read it since, each of which has waited for the writer.
    readers: Vec<Stream>,
}

impl Users {
    fn add_reader(&mut self, stream: &Stream) -> Result<()> {
        if !self.writer.is(stream) && !self.readers.iter().any(|reader| reader.is(stream)) {
            stream.wait_for(&self.writer)?;
            // The new reader stands in for abandoned ones. Otherwise weights that are read on a fresh stream for each
            // request would keep every one of those streams alive.
            let (abandoned, live): (Vec<_>, _) = self.readers.iter().cloned().partition(Stream::is_abandoned);
            abandoned.iter().try_for_each(|reader| stream.wait_for(reader))?;
            self.readers = live;
            self.readers.push(stream.remembered());
        }
        Ok(())
    }

    fn set_writer(&mut self, stream: &Stream) -> Result<()> {
        self.readers.iter().chain([&self.writer]).try_for_each(|user| stream.wait_for(user))?;
        self.readers.clear();
        self.writer = stream.remembered();
        Ok(())
    }
}

impl Allocation {
    /// Its users, once `stream` is known to be of the same device. `what` names it in the error.
    fn users(&self, stream: &Stream, what: &str) -> Result<MutexGuard<'_, Users>> {
        let users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        stream.device().require_same(users.writer.device(), what)?;
        Ok(users)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let users = self.users.get_mut().unwrap_or_else(PoisonError::into_inner);
        let stream = users.writer.clone();
        // If the readers cannot be waited for, leaking is the safe course.
        if self.bytes > 0 && users.set_writer(&stream).is_ok() {
            // SAFETY: every use is ordered before this point of the stream, and none can follow.
            unsafe { stream.backend().free(self.address, self.bytes, stream.as_raw()) }
        }
    }
}

impl<T: Pod> Buffer<T> {
    /// Memory that holds garbage, which must not reach a user.
    pub(crate) fn uninitialized(stream: &Stream, len: usize) -> Result<Self> {
        let size = size_of::<T>();
        let bytes = (len.checked_mul(size))
            .ok_or_else(|| Error::InvalidArgument(format!("the size of {len} elements of {size} bytes overflows")))?;
        // SAFETY: the stream is live, and the size is not zero.
        let address = if bytes == 0 { 0 } else { unsafe { stream.backend().allocate(bytes, stream.as_raw()) }? };
        let users = Mutex::new(Users { writer: stream.remembered(), readers: Vec::new() });
        Ok(Self { allocation: Allocation { address, bytes, users }, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for unsafe calls. Work that uses it is not tracked, so the caller must order it.
    pub fn address(&self) -> u64 {
        self.allocation.address
    }

    /// Borrows the elements in `range`.
    ///
    /// # Errors
    ///
    /// If the range is not within the buffer.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        let Range { start, end } = resolve(range, self.len)?;
        Ok(View { address: self.address() + (start * size_of::<T>()) as u64, len: end - start, ..self.into() })
    }

    /// Borrows the elements in `range`, to write them.
    ///
    /// # Errors
    ///
    /// If the range is not within the buffer.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Ok(ViewMut(self.view(range)?, PhantomData))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.allocation.bytes
    }
}

fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    require!(start <= end && end <= len as u128, "the range {start}..{end} is not within a buffer of {len} elements");
    Ok(start as usize..end as usize)
}

impl<'a, T> View<'a, T> {
    pub(crate) fn as_bytes(&self) -> View<'a, u8> {
        View {
            allocation: self.allocation,
            address: self.address,
            len: self.len * size_of::<T>(),
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address, which work given to `stream` during this borrow may read.
    pub(crate) fn read_on(&self, stream: &Stream, what: &str) -> Result<u64> {
        self.allocation.users(stream, what)?.add_reader(stream).map(|()| self.address)
    }
}

impl<T> ViewMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The address, which work given to `stream` during this borrow may read and write.
    pub(crate) fn write_on(&mut self, stream: &Stream, what: &str) -> Result<u64> {
        self.0.allocation.users(stream, what)?.set_writer(stream).map(|()| self.0.address)
    }
}

impl<'a, T> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        let Buffer { allocation, len, .. } = buffer;
        Self { allocation, address: allocation.address, len: *len, element: PhantomData }
    }
}

impl<'a, T: Copy> From<&'a ViewMut<'_, T>> for View<'a, T> {
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.0
    }
}

impl<'a, T> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(View::from(&*buffer), PhantomData)
    }
}

impl<'a, T: Copy> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        Self(view.0, PhantomData)
    }
}

#[cfg(test)]
mod tests {
    use crate::Device;
    use crate::testing::on_both_back_ends;

    on_both_back_ends!(a_buffer_forgets_only_the_readers_that_were_dropped);

    fn a_buffer_forgets_only_the_readers_that_were_dropped(device: &Device) {
        let weights = device.stream().unwrap().upload(&[7u8]).unwrap();
        let lasting = device.stream().unwrap();
        for stream in std::iter::once(lasting.clone()).chain((0..100).map(|_| device.stream().unwrap())) {
            assert_eq!(stream.download(&weights).unwrap(), [7]);
        }
        let readers = &weights.allocation.users.lock().unwrap().readers;
        assert!(readers.len() == 2 && readers[0].is(&lasting));
    }
}

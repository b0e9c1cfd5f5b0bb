//! Device memory, and borrowed parts of it.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::Ledger;
use super::size_in_bytes;
use super::users::Users;
use crate::backend::launch::Region;
use crate::error::require;
use crate::{Result, Stream};

/// An array in a device's memory, aligned to 256 bytes. [`Stream::zeros`] and [`Stream::upload`] make one.
///
/// It remembers the streams that use it, so a use on another stream, a download or a drop is ordered after them.
#[derive(Debug)]
pub struct Buffer<T> {
    address: u64,
    len: usize,
    users: Users,
    /// That of the device that allocated it. Emulated devices share their memory, so its last user may be another.
    ledger: Arc<Ledger>,
    element: PhantomData<T>,
}

/// A borrowed range of a [`Buffer`]'s elements or, with the `cust` feature, of cust's memory.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    /// None for another library's memory, whose uses the code that lent it orders.
    users: Option<&'a Users>,
    address: u64,
    len: usize,
    element: PhantomData<&'a T>,
}

/// An exclusively borrowed range of a [`Buffer`]'s elements or, with the `cust` feature, of cust's memory.
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>, PhantomData<&'a mut T>);

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let bytes = self.len * size_of::<T>();
        // Freeing is in stream order, so the host need not wait.
        if bytes > 0
            && let Some(stream) = self.users.retire(|_| Ok(()))
        {
            // SAFETY: every use is ordered before this point of the stream, and none can follow.
            unsafe { stream.backend().free(self.address, bytes, stream.as_raw()) };
            self.ledger.device.subtract(bytes);
        }
    }
}

impl<T: Pod> Buffer<T> {
    /// Memory that holds garbage, which must not reach a user.
    pub(crate) fn uninitialized(stream: &Stream, len: usize) -> Result<Self> {
        let bytes = size_in_bytes::<T>(len)?;
        // SAFETY: the stream is live, and the size is not zero.
        let address = if bytes == 0 { 0 } else { unsafe { stream.backend().allocate(bytes, stream.as_raw()) }? };
        stream.backend().ledger().device.add(bytes);
        Ok(Self {
            address,
            len,
            users: Users::new(stream),
            ledger: stream.backend().ledger().clone(),
            element: PhantomData,
        })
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
        self.address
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

    /// All of it, as memory that a launch may touch.
    pub(crate) fn region(&self, name: &'static str, writable: bool) -> Region {
        Region { name, address: self.address, bytes: self.bytes() as u64, writable }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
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
    /// A view of `len` elements of a GPU's memory that no buffer owns.
    ///
    /// # Safety
    ///
    /// The memory is valid for all work that the view is given to, and that work races with no other.
    #[cfg(feature = "cust")]
    pub(crate) unsafe fn untracked(address: u64, len: usize) -> Self {
        Self { users: None, address, len, element: PhantomData }
    }

    pub(crate) fn as_bytes(&self) -> View<'a, u8> {
        self.retyped(self.len * size_of::<T>())
    }

    /// The same bytes, as `len` elements of another type.
    pub(crate) fn retyped<U>(&self, len: usize) -> View<'a, U> {
        assert_eq!(len * size_of::<U>(), self.len * size_of::<T>());
        View { users: self.users, address: self.address, len, element: PhantomData }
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
        self.users_for(stream, what)?.map_or(Ok(()), |users| users.add_reader(stream, what)).map(|()| self.address)
    }

    /// The address, for work on `stream` that its caller orders with the other uses.
    pub(crate) fn unordered_address(&self, stream: &Stream, what: &str) -> Result<u64> {
        let owner = self.users_for(stream, what)?.map(Users::writer);
        owner.map_or(Ok(()), |owner| stream.device().require_same(owner.device(), what)).map(|()| self.address)
    }

    /// The streams to order `stream` with, if the memory is tracked. If not it is a GPU's, which the emulator would
    /// take for the host's.
    fn users_for(&self, stream: &Stream, what: &str) -> Result<Option<&'a Users>> {
        let device = stream.device();
        require!(self.users.is_some() || device.ordinal().is_some(), "the {what} is on a GPU, but is used on {device}");
        Ok(self.users)
    }
}

#[cfg(feature = "cust")]
impl<'a, T> ViewMut<'a, T> {
    /// The same elements, to write.
    ///
    /// # Safety
    ///
    /// Nothing else uses them during the borrow.
    pub(crate) unsafe fn exclusive(view: View<'a, T>) -> Self {
        Self(view, PhantomData)
    }

    pub(crate) fn into_shared(self) -> View<'a, T> {
        self.0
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
        self.0.users_for(stream, what)?.map_or(Ok(()), |users| users.set_writer(stream, what)).map(|()| self.0.address)
    }
}

impl<'a, T> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self { users: Some(&buffer.users), address: buffer.address, len: buffer.len, element: PhantomData }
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

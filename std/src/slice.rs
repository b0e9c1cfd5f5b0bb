//! Slices that many threads write, and accesses of several elements at once.

use core::marker::PhantomData;
use core::ops::{Index, IndexMut, Range};
use core::ptr;

use bytemuck::Pod;
use warpweft_kernels::instr::{generic, global::Global, hint::opaque, shared::Shared};

use crate::atomic::HasAtomic;

/// A slice in global or shared memory that all threads hold at once, and each may write part of.
///
/// It is what `&mut [T]` would be if threads could share that. Every access is checked against its bounds. The emulator
/// also reports two threads of a block that access an element, one of them to write it, with no barrier in between.
/// Indexing borrows a whole element, so a tile that threads share is one flat array, and no array of rows.
#[derive(Debug)]
pub struct SliceMut<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> SliceMut<'a, T> {
    fn new(start: *mut T, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// A kernel's parameter. This is no public API.
    ///
    /// # Safety
    ///
    /// The launch may write so many elements at that address.
    #[doc(hidden)]
    pub unsafe fn in_global(address: u64, len: u64) -> Self {
        Self::new(ptr::with_exposed_provenance_mut(address as usize), len as usize)
    }

    /// What [`shared_array!`](crate::shared_array) yields. This is no public API.
    #[doc(hidden)]
    pub fn in_shared(start: Shared, len: usize) -> Self {
        const { assert!(align_of::<T>() <= 16, "an element of shared memory may be aligned to 16 bytes at most") };
        Self::new(start.as_ptr(), len)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Borrows the elements in `range`, such as a row.
    #[track_caller]
    pub fn slice(&mut self, range: Range<usize>) -> SliceMut<'_, T> {
        assert!(range.start <= range.end, "the range {range:?} ends before it starts");
        assert!(range.end <= self.len, "out of bounds: the len is {} but the range is {range:?}", self.len);
        SliceMut::new(self.start.wrapping_add(range.start), range.end - range.start)
    }

    /// The elements before `middle`, and the rest.
    #[track_caller]
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        let rest = self.elements(middle, 0);
        (Self::new(self.start, middle), Self::new(rest, self.len - middle))
    }

    /// The same memory, as many whole elements of another type as it holds. It must be aligned for those.
    #[track_caller]
    pub fn cast<U: Pod>(self) -> SliceMut<'a, U> {
        assert!(self.start.cast::<U>().is_aligned(), "the slice is not aligned to {} bytes", align_of::<U>());
        SliceMut::new(self.start.cast(), self.len * size_of::<T>() / size_of::<U>())
    }

    /// As [`SliceExt::load`].
    #[track_caller]
    pub fn load<const N: usize>(&self, index: usize) -> [T; N] {
        let first = vector(self.start, self.len, index);
        generic::will_read(first, size_of::<[T; N]>());
        // SAFETY: the elements are in bounds and aligned, and the launch promises that no thread is writing them.
        unsafe { load_vector(first) }
    }

    /// Writes `N` elements from `index` on in one access, with the rules of [`SliceExt::load`].
    #[track_caller]
    pub fn store<const N: usize>(&mut self, index: usize, values: [T; N]) {
        let first = vector::<T, N>(self.start, self.len, index);
        generic::will_write(first, size_of::<[T; N]>());
        // SAFETY: the elements are in bounds and aligned, and the launch promises that no thread is accessing them.
        unsafe {
            match size_of::<[T; N]>() {
                2 => first.cast::<u16>().write(bytemuck::cast(values)),
                4 => first.cast::<u32>().write(bytemuck::cast(values)),
                8 => first.cast::<Words2>().write(Words2(bytemuck::cast(values))),
                _ => first.cast::<Words4>().write(Words4(bytemuck::cast(values))),
            }
        }
    }

    /// An element that many threads may update at once.
    #[track_caller]
    pub fn atomic(&self, index: usize) -> &T::Atomic
    where
        T: HasAtomic,
    {
        let element = self.elements(index, 1);
        // SAFETY: the element is in bounds, and has its atomic type's size and alignment.
        unsafe { &*element.cast() }
    }

    /// A pointer to an element, so that `*slice.add(i)` means what it does for rust-cuda's raw pointers. The index is
    /// checked, but the emulator cannot see what is done with the pointer.
    #[track_caller]
    pub fn add(&self, index: usize) -> *mut T {
        let element = self.elements(index, 1);
        generic::will_escape(element, size_of::<T>());
        element
    }

    /// The address of an element of a slice in shared memory, for the instructions that take one.
    #[track_caller]
    pub fn shared_address(&self, index: usize) -> Shared {
        Shared::from_ptr(self.elements(index, 1))
    }

    /// Points to so many elements from `index` on, if they are in bounds.
    #[track_caller]
    fn elements(&self, index: usize, count: usize) -> *mut T {
        check_bounds(index, count, self.len);
        self.start.wrapping_add(index)
    }
}

impl<T: Pod> Index<usize> for SliceMut<'_, T> {
    type Output = T;

    #[track_caller]
    fn index(&self, index: usize) -> &T {
        let element = self.elements(index, 1);
        generic::will_read(element, size_of::<T>());
        // SAFETY: the element is in bounds, and the launch promises that no thread is writing it.
        unsafe { &*element }
    }
}

impl<T: Pod> IndexMut<usize> for SliceMut<'_, T> {
    #[track_caller]
    fn index_mut(&mut self, index: usize) -> &mut T {
        let element = self.elements(index, 1);
        generic::will_write(element, size_of::<T>());
        // SAFETY: the element is in bounds, and the launch promises that no thread is accessing it.
        unsafe { &mut *element }
    }
}

/// What a kernel can do with a `&[T]` besides what Rust can.
pub trait SliceExt<T>: crate::handle::Sealed {
    /// Reads `N` elements from `index` on in one access. Together they have 2, 4, 8 or 16 bytes.
    ///
    /// # Panics
    ///
    /// If they are out of bounds, or their address is no multiple of their size. A buffer starts at a multiple of 256 bytes.
    fn load<const N: usize>(&self, index: usize) -> [T; N];

    /// The address of an element of a kernel's parameter, for the instructions that take one.
    fn global_address(&self, index: usize) -> Global<T>;
}

impl<T> crate::handle::Sealed for [T] {}

impl<T: Pod> SliceExt<T> for [T] {
    #[track_caller]
    fn load<const N: usize>(&self, index: usize) -> [T; N] {
        // SAFETY: the elements are in bounds and aligned.
        unsafe { load_vector(vector(self.as_ptr().cast_mut(), self.len(), index)) }
    }

    #[track_caller]
    fn global_address(&self, index: usize) -> Global<T> {
        check_bounds(index, 1, self.len());
        Global::from_ptr(self.as_ptr().wrapping_add(index))
    }
}

/// A kernel's parameter.
///
/// # Safety
///
/// The launch may read so many elements at that address, and nothing writes them.
pub unsafe fn slice_at<'a, T: Pod>(address: u64, len: u64) -> &'a [T] {
    // SAFETY: the caller's contract.
    unsafe { core::slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len as usize) }
}

#[track_caller]
fn check_bounds(index: usize, count: usize, len: usize) {
    match count {
        1 => assert!(index < len, "index out of bounds: the len is {len} but the index is {index}"),
        _ => assert!(
            len.checked_sub(count).is_some_and(|last| index <= last),
            "out of bounds: the len is {len} but {count} elements start at index {index}"
        ),
    }
}

/// Points to `N` elements from `index` on in a slice, if they are in bounds and one instruction can access them.
#[track_caller]
fn vector<T, const N: usize>(start: *mut T, len: usize, index: usize) -> *mut [T; N] {
    const { assert!(matches!(size_of::<[T; N]>(), 2 | 4 | 8 | 16), "one access moves 2, 4, 8 or 16 bytes") };
    check_bounds(index, N, len);
    // In integers, the compiler sees that all indices which are multiples of `N` share one test.
    assert!(
        start.addr().wrapping_add(index * size_of::<T>()).is_multiple_of(size_of::<[T; N]>()),
        "a vector of {0} bytes is not aligned to {0}: counted from the buffer's start, its index must be a multiple of its length",
        size_of::<[T; N]>()
    );
    start.wrapping_add(index).cast()
}

/// What one access of 8 bytes moves. A `u64` would cost shifts to take apart and put together.
#[repr(align(8))]
struct Words2([u32; 2]);

/// The same for 16 bytes.
#[repr(align(16))]
struct Words4([u32; 4]);

/// Its words are [`opaque`], so that a 16-bit element comes out of one in a single instruction.
///
/// # Safety
///
/// The vector may be read, and is aligned to its size.
unsafe fn load_vector<V: Pod>(vector: *mut V) -> V {
    // SAFETY: the caller's contract.
    unsafe {
        match size_of::<V>() {
            2 => bytemuck::cast(vector.cast::<u16>().read()),
            4 => bytemuck::cast(vector.cast::<u32>().read()),
            8 => bytemuck::cast(vector.cast::<Words2>().read().0.map(opaque)),
            _ => bytemuck::cast(vector.cast::<Words4>().read().0.map(opaque)),
        }
    }
}

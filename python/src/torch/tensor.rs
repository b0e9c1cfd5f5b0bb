//! Tensors: what they hold, where, and how to make one.

use std::fmt;
use std::mem::ManuallyDrop;

use warpweft::DType;

use super::stable::{Handle, Status, codes, functions, output};
use crate::error::{Error, Result, require};

/// Whose memory a tensor is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("the CPU"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A reference to a strided tensor, or to the undefined one that stands for `None`.
pub struct Tensor(Handle);

impl Tensor {
    /// # Safety
    ///
    /// `handle` is a live tensor's, and nothing else will delete it.
    pub(super) unsafe fn from_handle(handle: Handle) -> Self {
        Self(handle)
    }

    pub(super) fn handle(&self) -> Handle {
        self.0
    }

    pub(super) fn into_handle(self) -> Handle {
        ManuallyDrop::new(self).0
    }

    pub fn undefined() -> Self {
        // SAFETY: the function writes a new handle.
        Self(unsafe { output(|to| (functions().undefined)(to)) }.expect("making an undefined tensor cannot fail"))
    }

    /// An uninitialised tensor from PyTorch's allocator, for work on the current stream.
    pub fn empty(shape: &[usize], strides: &[usize], dtype: DType, location: Location) -> Result<Self> {
        let code = all_types().find(|element| element.0 == dtype).expect("PyTorch has each type").1;
        Self::allocate(shape, strides, code, location)
    }

    /// Scratch memory from PyTorch's allocator, unless `bytes` is 0. It may be dropped as soon as the work that uses it
    /// is on the current stream, since the allocator reuses it only in that stream's order.
    pub fn workspace(bytes: usize, location: Location) -> Result<Option<Self>> {
        (bytes > 0).then(|| Self::allocate(&[bytes], &[1], codes().uint8, location)).transpose()
    }

    /// A tensor of no bytes.
    pub fn no_bytes(location: Location) -> Result<Self> {
        Self::allocate(&[0], &[1], codes().uint8, location)
    }

    fn allocate(shape: &[usize], strides: &[usize], dtype: i32, location: Location) -> Result<Self> {
        assert_eq!(shape.len(), strides.len());
        let (kind, index) = match location {
            Location::Cpu => (codes().cpu, -1),
            Location::Cuda(ordinal) => (codes().cuda, ordinal as i32),
        };
        let (rank, sizes, strides) = (shape.len() as i64, shape.as_ptr().cast(), strides.as_ptr().cast());
        // SAFETY: both arrays have `rank` words, and the function writes a new handle.
        let handle = unsafe { output(|to| (functions().empty_strided)(rank, sizes, strides, dtype, kind, index, to)) };
        let error = || Error::Declined(format!("out of memory: cannot allocate a tensor of {shape:?} on {location}"));
        handle.map(Self).ok_or_else(error)
    }

    /// A copy with other strides, made on the current stream.
    pub fn with_strides(&self, strides: &[usize]) -> Result<Self> {
        let copy = Self::empty(self.shape(), strides, self.any_dtype()?, self.location()?)?;
        // SAFETY: both handles are live.
        let status = unsafe { (functions().copy)(copy.0, self.0, 0) };
        require!(status.is_ok(), "PyTorch cannot copy a tensor of {:?}", self.shape());
        Ok(copy)
    }

    pub fn is_defined(&self) -> bool {
        self.get(functions().is_defined)
    }

    /// The type of its elements, if warpweft computes in that. An undefined tensor has none.
    pub fn dtype(&self) -> Result<DType> {
        let code = self.get(functions().dtype);
        let known = codes().elements.iter().find(|element| element.1 == code);
        known.map(|element| element.0).ok_or_else(|| Error::Declined("the type is not bf16, f16, f32 or f64".into()))
    }

    /// The same, or a type that only a quantized convolution has.
    pub fn any_dtype(&self) -> Result<DType> {
        let code = self.get(functions().dtype);
        all_types().find(|element| element.1 == code).map_or_else(|| self.dtype(), |element| Ok(element.0))
    }

    /// The bytes in an element, if it holds 32- or 64-bit signed integers.
    pub fn index_bytes(&self) -> Option<usize> {
        let code = self.get(functions().dtype);
        [(codes().int32, 4), (codes().int64, 8)].into_iter().find(|index| index.0 == code).map(|index| index.1)
    }

    pub fn location(&self) -> Result<Location> {
        require!(self.is_defined(), "a tensor is missing");
        let kind = self.get(functions().device_type);
        if kind == codes().cuda {
            return Ok(Location::Cuda(self.get(functions().device_index) as usize));
        }
        require!(kind == codes().cpu, "a tensor is neither on a GPU nor on the CPU");
        Ok(Location::Cpu)
    }

    /// Checks that the tensor, which messages call `name`, has this type and location.
    pub fn require_like(&self, name: &str, dtype: DType, location: Location) -> Result<()> {
        require!(
            self.any_dtype().is_ok_and(|own| own == dtype),
            "the {name} is not {dtype}, as the other operands are"
        );
        let own = self.location()?;
        require!(own == location, "the {name} is on {own}, but must be on {location}");
        Ok(())
    }

    pub fn shape(&self) -> &[usize] {
        self.per_axis(functions().sizes)
    }

    pub fn strides(&self) -> &[usize] {
        self.per_axis(functions().strides)
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Whether it has these strides along every axis that takes a step.
    pub fn has_strides(&self, strides: &[usize]) -> bool {
        let mut axes = self.shape().iter().zip(self.strides()).zip(strides);
        axes.all(|((&size, own), other)| size == 1 || own == other) || self.is_empty()
    }

    /// The address of its first element.
    pub fn address(&self) -> u64 {
        self.get(functions().data).expose_provenance() as u64
    }

    /// The alignment of its address, up to [`VECTOR_BYTES`].
    pub fn alignment(&self) -> usize {
        1 << (self.address() as usize | VECTOR_BYTES).trailing_zeros()
    }

    fn per_axis(&self, getter: Getter<*const i64>) -> &[usize] {
        match self.get(functions().dim) {
            0 => &[],
            // SAFETY: the tensor holds a word for each axis, and none is negative.
            rank => unsafe { std::slice::from_raw_parts(self.get(getter).cast(), rank as usize) },
        }
    }

    fn get<T>(&self, getter: Getter<T>) -> T {
        // SAFETY: the handle is live, and a getter writes its one result.
        unsafe { output(|to| getter(self.0, to)) }.expect("a defined, strided tensor has every property")
    }
}

/// Each type, and its code.
fn all_types() -> impl Iterator<Item = &'static (DType, i32)> {
    codes().elements.iter().chain(&codes().quantized)
}

/// One of the ABI's functions that read a property of a tensor.
type Getter<T> = unsafe extern "C-unwind" fn(Handle, *mut T) -> Status;

/// The widest access of any kernel. Plans do not tell greater alignments apart, and PyTorch's allocators give more.
pub const VECTOR_BYTES: usize = 16;

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and owned.
        let _ = unsafe { (functions().delete_tensor)(self.0) };
    }
}

//! How the dense operands and the values of a sparse product lie in memory.

use warpweft_kernels::gemm::epilogue::sample::K_TILE_BYTES;
use warpweft_kernels::gemm::epilogue::values::Values;
use warpweft_kernels::ops::sparse::dense::Dense;

use crate::backend::launch::{MapCopy, MapLayout};
use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::problem::strides::{count_fits, fits, may_overlap, span};

/// The longest row, which leaves 32-bit counts room to run past its end.
const MAX_DEPTH: usize = i32::MAX as usize - 255;

/// How a batch of matrices of rows × depth lies in memory. Strides are in elements.
///
/// ```
/// use warpweft::Storage;
///
/// // Eight heads of depth 16, side by side in each row.
/// let heads = Storage::row_major().leading_dimension(8 * 16).batch_stride(16);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Storage {
    column_major: bool,
    inner: usize,
    leading: Option<usize>,
    batch: Option<usize>,
    alignment: usize,
}

impl Default for Storage {
    fn default() -> Self {
        Self::row_major()
    }
}

impl Storage {
    /// Each row is contiguous. This is the default, and the fastest.
    pub fn row_major() -> Self {
        Self { column_major: false, inner: 1, leading: None, batch: None, alignment: 16 }
    }

    /// The elements at each depth are contiguous.
    pub fn column_major() -> Self {
        Self { column_major: true, ..Self::row_major() }
    }

    /// Any strides: from one matrix to the next, one row to the next, and one element of a row to the next.
    pub fn strided([batch, row, depth]: [usize; 3]) -> Self {
        Self { inner: depth, ..Self::row_major() }.leading_dimension(row).batch_stride(batch)
    }

    /// Sets the stride between rows or, if column-major, between depths. By default they are packed.
    pub fn leading_dimension(self, stride: usize) -> Self {
        Self { leading: Some(stride), ..self }
    }

    /// Sets the stride between matrices. With 0, all batches share one input. By default they are packed.
    pub fn batch_stride(self, stride: usize) -> Self {
        Self { batch: Some(stride), ..self }
    }

    /// Sets the least alignment, in bytes, of the addresses that the operand will have. The default is 16, and more than
    /// 256 counts as 256.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }
}

/// A validated dense operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrices {
    /// Batches, rows and depth.
    pub sizes: [u64; 3],
    /// Zero along an axis of size 1, and if it is empty.
    pub strides: [u64; 3],
    pub expected: Expectation,
}

impl Matrices {
    pub fn new(name: &'static str, storage: Storage, sizes: [usize; 3], dtype: DType, writable: bool) -> Result<Self> {
        let ([_, rows, depth], alignment) = (sizes, storage.alignment);
        require!(depth <= MAX_DEPTH, "the depth is {depth}, but is at most {MAX_DEPTH}");
        require!(alignment.is_power_of_two(), "the alignment of the {name} is {alignment}, but must be a power of two");
        let (line, lines) = if storage.column_major { (rows, depth) } else { (depth, rows) };
        let leading = storage.leading.unwrap_or(line);
        let batch = storage.batch.unwrap_or(leading.saturating_mul(lines));
        let strides =
            if storage.column_major { [batch, storage.inner, leading] } else { [batch, leading, storage.inner] };
        let (sizes, strides, elements) = validate(name, sizes, strides, dtype, writable)?;
        // No kernel gains from more than a buffer has, and tuning runs on buffers.
        let alignment = alignment.clamp(dtype.size(), memory::ALIGNMENT) as u64;
        let expected = Expectation { writable, ..Expectation::new(name, dtype, elements, alignment) };
        Ok(Self { sizes, strides, expected })
    }

    /// The elements in 16 bytes.
    pub fn vector_len(&self) -> u64 {
        16 / self.expected.size
    }

    /// Whether every row is whole 16-byte vectors, aligned, and under 4 GiB from the next.
    pub fn is_in_vectors(&self) -> bool {
        let [batch, row, depth] = self.strides;
        let whole = [batch, row, self.sizes[2]].iter().all(|count| count.is_multiple_of(self.vector_len()));
        whole && row * self.expected.size <= u32::MAX.into() && depth == 1 && self.expected.alignment >= 16
    }

    /// Its part of the key of a tuning result.
    pub fn cache_key(&self) -> String {
        format!("{:?} with strides {:?} aligned to {}", self.sizes, self.strides, self.expected.alignment)
    }

    /// The number of distinct matrices, which is 1 if all batches share one.
    pub fn distinct_batches(&self) -> u64 {
        if self.strides[0] == 0 { 1 } else { self.sizes[0] }
    }

    /// Whether a tensor map takes its strides, if it is in vectors: neither repeated rows nor strides of a terabyte.
    pub fn is_mappable(&self) -> bool {
        (self.sizes[1] == 1 || self.strides[1] > 0) && self.strides.iter().all(|it| it * self.expected.size < 1 << 40)
    }

    /// The tensor map that copies one k-tile of so many rows, if it [is mappable](Self::is_mappable).
    pub fn map(&self, rows: u32) -> MapLayout {
        let size = self.expected.size;
        MapLayout {
            element_bytes: size as u32,
            sizes: vec![self.sizes[2], self.sizes[1], self.distinct_batches()],
            // A map wants a legal stride even where it is never taken.
            byte_strides: [self.strides[1], self.strides[0]].map(|stride| (stride * size).max(16)).into(),
            swizzle_bytes: K_TILE_BYTES,
            rounds_to_tf32: false,
            copy: MapCopy::Tiled(vec![K_TILE_BYTES / size as u32, rows, 1]),
        }
    }

    pub fn at(&self, address: u64) -> Dense {
        let [batch_stride, row_stride, depth_stride] = self.strides;
        Dense { data: Global::new(address), batch_stride, row_stride, depth_stride }
    }
}

/// The validated values of a pattern's entries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueArray {
    /// The types of the dense operands, and of the values.
    pub dtypes: [DType; 2],
    /// Along batches and entries. Zero along an axis of size 1, and if it is empty.
    pub strides: [u64; 2],
    pub expected: Expectation,
}

impl ValueArray {
    /// `sizes` are batches and entries, and `dtypes` those of the dense operands and of the values.
    pub fn new(sizes: [usize; 2], strides: Option<[usize; 2]>, dtypes: [DType; 2], writable: bool) -> Result<Self> {
        Self::require_types(["values are", "they"], dtypes)?;
        Self::named("array of values", sizes, strides, dtypes, writable)
    }

    /// Checks that kernels on dense operands of the first type take values of the second.
    pub fn require_types([subject, pronoun]: [&str; 2], [operands, dtype]: [DType; 2]) -> Result<()> {
        require!(
            dtype == operands || (operands.size() == 2 && dtype == DType::F32),
            "the {subject} {dtype}, but with {operands} operands {pronoun} must be {operands}{}",
            if operands.size() == 2 { " or f32" } else { "" }
        );
        Ok(())
    }

    /// As [`Self::new`], for an array with another `name`, whose types have been checked.
    pub fn named(
        name: &'static str,
        sizes: [usize; 2],
        strides: Option<[usize; 2]>,
        dtypes: [DType; 2],
        writable: bool,
    ) -> Result<Self> {
        let dtype = dtypes[1];
        let (_, strides, elements) = validate(name, sizes, strides.unwrap_or([sizes[1], 1]), dtype, writable)?;
        let expected = Expectation { writable, ..Expectation::new(name, dtype, elements, dtype.size() as u64) };
        Ok(Self { dtypes, strides, expected })
    }

    /// Its part of the key of a tuning result.
    pub fn cache_key(&self) -> String {
        format!("{} with strides {:?}", self.dtypes[1], self.strides)
    }

    pub fn at(&self, address: u64) -> Values {
        let [batch_stride, entry_stride] = self.strides;
        let wide = (self.dtypes[0] != self.dtypes[1]).into();
        Values { data: Global::new(address), batch_stride, entry_stride, wide }
    }
}

/// A number of heads or batches, which kernels count in 32 bits.
pub(crate) fn head_count(name: &str, count: usize) -> Result<u32> {
    require!(count <= Divisor::MAX as usize, "there are {count} {name}, but there may be at most {}", Divisor::MAX);
    Ok(count as u32)
}

/// The sizes, the strides with 0 for those that are never used, and the span.
fn validate<const N: usize>(
    name: &str,
    sizes: [usize; N],
    strides: [usize; N],
    dtype: DType,
    writable: bool,
) -> Result<([u64; N], [u64; N], u64)> {
    let (sizes, strides) = (sizes.map(|size| size as u64), strides.map(|stride| stride as u64));
    let elements = span(&sizes, &strides);
    require!(
        count_fits(&sizes, dtype.size()) && fits(elements, dtype.size()),
        "the {name} of {sizes:?} with strides {strides:?} is too large: its bytes overflow 63 bits"
    );
    require!(
        !writable || !may_overlap(&sizes, &strides),
        "the {name} of {sizes:?} with strides {strides:?} may overlap itself: each stride must step over all axes with \
         smaller ones"
    );
    let strided = std::array::from_fn(|i| if sizes[i] > 1 && elements != Some(0) { strides[i] } else { 0 });
    Ok((sizes, strided, elements.unwrap_or(0)))
}

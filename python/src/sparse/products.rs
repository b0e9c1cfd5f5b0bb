//! `warpweft::sddmm` and `warpweft::spmm`.
//!
//! Dense operands are rows × depth, and values have one axis of entries. All may have a leading axis of batches. Each
//! operator also takes the one size of its result that the operands do not show, for tracing, and checks it.

use std::ffi::CStr;

use warpweft::{DType, Precision, Storage};

use super::pattern::Pattern;
use super::plan::{Problem, Product};
use super::strides_of_result;
use crate::error::{Error, Result, require};
use crate::torch::cxx::{self, Float32Op};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

arguments! {
    pub struct Sddmm {
        pattern: Tensor,
        a: Tensor,
        b: Tensor,
        entries: i64,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Sddmm {
    const SCHEMA: &CStr = c"sddmm(Tensor pattern, Tensor a, Tensor b, SymInt entries) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Sddmm {
    const NAME: &CStr = c"sddmm";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let (Self { a, b, .. }, pattern) = (self, Pattern::of(&self.pattern)?);
        let (call, [rows, columns]) = (Call::new(&pattern, "matrix a", a)?, pattern.entries.shape());
        let entries = pattern.entries.len();
        require!(self.entries == entries as i64, "the pattern has {entries} entries, not {}", self.entries);
        let product = Product::Sddmm {
            a: call.storage("matrix a", a, rows)?,
            b: call.storage("matrix b", b, columns)?,
            precision: precision(call.dtype),
        };
        // SAFETY: the product describes these two tensors, and has a value for each entry.
        unsafe { call.run(product, [a, b], &[entries]) }
    }
}

arguments! {
    pub struct Spmm {
        pattern: Tensor,
        values: Tensor,
        dense: Tensor,
        rows: i64,
        transposed: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Spmm {
    const SCHEMA: &CStr = c"spmm(Tensor pattern, Tensor values, Tensor dense, SymInt rows, bool transposed) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Spmm {
    const NAME: &CStr = c"spmm";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let (&Self { ref values, ref dense, transposed, .. }, pattern) = (self, Pattern::of(&self.pattern)?);
        let call = Call::new(&pattern, "dense matrix", dense)?;
        let [rows, sources] = [transposed, !transposed].map(|columns| pattern.entries.shape()[usize::from(columns)]);
        require!(self.rows == rows as i64, "the product has {rows} rows, not {}", self.rows);
        let (batch_stride, strides) = call.strides("tensor of values", values, &[pattern.entries.len()])?;
        let storage = call.storage("dense matrix", dense, sources)?;
        let product = Product::Spmm {
            value_strides: [batch_stride, strides[0]],
            dense: storage,
            transposed,
            precision: precision(call.dtype),
        };
        // SAFETY: the product describes these two tensors, and has so many rows of their depth.
        unsafe { call.run(product, [values, dense], &[rows, call.depth]) }
    }
}

/// What one dense operand fixes for a whole product.
struct Call<'a> {
    pattern: &'a Pattern,
    dtype: DType,
    /// The size of the leading axis, or nothing.
    batch: &'a [usize],
    depth: usize,
}

impl<'a> Call<'a> {
    fn new(pattern: &'a Pattern, name: &str, dense: &'a Tensor) -> Result<Self> {
        match (dense.dtype()?, dense.shape()) {
            (dtype, &[ref batch @ .., _, depth]) if batch.len() <= 1 => Ok(Self { pattern, dtype, batch, depth }),
            (_, shape) => {
                Err(Error::Declined(format!("the {name} is {shape:?}, but must have 2 axes, or 3 with a batch")))
            }
        }
    }

    /// Checks an operand, each of whose batches has this `shape`. Returns the strides between and within them.
    fn strides<'t>(&self, name: &str, tensor: &'t Tensor, shape: &[usize]) -> Result<(usize, &'t [usize])> {
        tensor.require_like(name, self.dtype, self.pattern.place.location())?;
        require!(
            tensor.shape().iter().eq(self.batch.iter().chain(shape)),
            "the {name} is {:?}, but the pattern and the other operand need {:?}",
            tensor.shape(),
            [self.batch, shape].concat()
        );
        let (batch, within) = tensor.strides().split_at(self.batch.len());
        Ok((batch.first().copied().unwrap_or(0), within))
    }

    fn storage(&self, name: &str, dense: &Tensor, rows: usize) -> Result<Storage> {
        let (batch, within) = self.strides(name, dense, &[rows, self.depth])?;
        Ok(Storage::strided([batch, within[0], within[1]]).alignment(dense.alignment()))
    }

    /// Enqueues a product on the current stream, and returns its result.
    ///
    /// # Safety
    ///
    /// `product` describes the `operands`, which this call has checked, and each batch of its result has this `shape`.
    unsafe fn run(&self, product: Product, operands: [&Tensor; 2], shape: &[usize]) -> Result<Tensor> {
        let &Self { pattern, dtype, batch, depth } = self;
        let (problem, shape) =
            (Problem { product, dtype, batches: batch.iter().product(), depth }, [batch, shape].concat());
        let result = Tensor::empty(&shape, &strides_of_result(&shape, false), dtype, pattern.place.location())?;
        // SAFETY: the caller's contract, and the result is new.
        unsafe { pattern.run(problem, operands.map(Tensor::address), &result) }.map(|()| result)
    }
}

/// What `torch.backends.cuda.matmul` allows.
fn precision(dtype: DType) -> Precision {
    if dtype == DType::F32 && cxx::allows_tf32(Float32Op::Matmul) { Precision::Tf32 } else { Precision::Full }
}

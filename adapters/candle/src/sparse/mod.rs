//! Sparse patterns, and the checks of the products on them.

mod attention;
mod product;
mod softmax;

use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use warpweft::{Mask, Stream};

pub use self::attention::AttentionConfig;
use self::product::{Description, Kind, Plan, Product};
use crate::operation::{apply, device_at};
use crate::plans::Plans;

/// The most plans that a pattern keeps of each kind.
const CAPACITY: usize = 256;

/// The positions of a sparse matrix's entries, on one device, and the plans that have been made for them. Clones are
/// cheap.
///
/// Making one passes the indices through the host, and its first products wait for the device, so keep it. Dropping it
/// waits for nothing.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use warpweft_candle::Pattern;
///
/// let indices = |values: &[u32]| Tensor::new(values, &Device::Cpu);
/// let edges = Pattern::coo([2, 2], &indices(&[0, 1])?, &indices(&[1, 1])?)?;
/// let nodes = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// assert_eq!(edges.sddmm(&nodes, &nodes)?.to_vec1::<f32>()?, [11.0, 25.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pattern(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pattern: warpweft::Pattern,
    /// The patterns of a stack, or 1.
    parts: usize,
    device: Device,
    plans: Plans<Description, Plan>,
    /// By their batches.
    softmax: Plans<usize, softmax::Plan>,
    attention: Plans<attention::Description, attention::Plan>,
}

impl Pattern {
    /// A matrix of `shape` with an entry at each pair of a row and a column, on the device of those indices.
    ///
    /// # Errors
    ///
    /// If the two are not vectors of integers, differ in length, or have an index outside the matrix.
    pub fn coo(shape: [usize; 2], rows: &Tensor, columns: &Tensor) -> Result<Self> {
        Self::new([rows, columns], |stream, rows, columns| warpweft::Pattern::coo(stream, shape, rows, columns))
    }

    /// A matrix of `shape` whose row `i` has entries at `columns[offsets[i]..offsets[i + 1]]`.
    ///
    /// # Errors
    ///
    /// As [`Self::coo`], or if the offsets do not rise from 0 within the columns.
    pub fn csr(shape: [usize; 2], offsets: &Tensor, columns: &Tensor) -> Result<Self> {
        Self::new([offsets, columns], |stream, offsets, columns| {
            warpweft::Pattern::csr(stream, shape, offsets, columns)
        })
    }

    /// A matrix of `shape` with the entries that a `mask` allows, row by row. [`Self::attention`] never lists them.
    ///
    /// # Errors
    ///
    /// If a side is over 2³¹ − 1.
    pub fn mask(shape: [usize; 2], mask: Mask, device: &Device) -> Result<Self> {
        let pattern = warpweft::Pattern::mask(&device_at(device.location())?, shape, mask).map_err(Error::wrap)?;
        Ok(Self::on(device.clone(), pattern, 1))
    }

    /// One pattern for each batch or head, which only [`Self::attention`] takes. The key's heads are divided evenly
    /// among them, in order, and the entries are those of one after another.
    ///
    /// # Errors
    ///
    /// If there are none, they differ in shape or device, or one is itself a stack.
    pub fn stack(patterns: &[Self]) -> Result<Self> {
        let parts: Vec<_> = patterns.iter().map(|part| part.0.pattern.clone()).collect();
        let stack = warpweft::Pattern::stack(&parts).map_err(Error::wrap)?;
        Ok(Self::on(patterns[0].0.device.clone(), stack, parts.len()))
    }

    fn new(
        indices: [&Tensor; 2],
        import: impl Fn(&Stream, &[i64], &[i64]) -> warpweft::Result<warpweft::Pattern>,
    ) -> Result<Self> {
        let [first, second] = indices.map(|tensor| match tensor.dtype() {
            dtype if dtype.is_int() => tensor.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.to_vec1::<i64>(),
            dtype => bail!("a pattern's indices are {dtype:?}, but must be integers"),
        });
        let device = indices[1].device().clone();
        let stream = device_at(device.location())?.stream().map_err(Error::wrap)?;
        Ok(Self::on(device, import(&stream, &first?, &second?).map_err(Error::wrap)?, 1))
    }

    fn on(device: Device, pattern: warpweft::Pattern, parts: usize) -> Self {
        let (plans, softmax, attention) = (Plans::new(CAPACITY), Plans::new(CAPACITY), Plans::new(CAPACITY));
        Self(Arc::new(Shared { pattern, parts, device, plans, softmax, attention }))
    }

    /// The rows and the columns of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.0.pattern.shape()
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.0.pattern.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.pattern.is_empty()
    }

    /// For each entry (i, j), the dot product of `a`'s row i and `b`'s row j.
    ///
    /// They are rows×depth and columns×depth, and the result has one axis of entries. With a leading batch axis on both,
    /// such as heads, the result has one too.
    ///
    /// # Errors
    ///
    /// If the shapes do not fit the pattern, or the tensors are not of one floating-point type on its device.
    pub fn sddmm(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let ([rows, columns], (batch, depth)) = (self.shape(), batch_and_depth("A", a)?);
        self.require("A", a, &[batch, &[rows, depth]].concat())?;
        self.require("B", b, &[batch, &[columns, depth]].concat())?;
        apply(
            Product { pattern: self.clone(), kind: Kind::Sampled, shape: [batch, &[self.len()]].concat().into() },
            [a, b],
        )
    }

    /// The sparse matrix with these `values` times a `dense` one of columns×depth. Batches are as in [`Self::sddmm`].
    ///
    /// # Errors
    ///
    /// As [`Self::sddmm`].
    pub fn spmm(&self, values: &Tensor, dense: &Tensor) -> Result<Tensor> {
        self.multiply(values, dense, false)
    }

    /// As [`Self::spmm`], with the sparse matrix transposed, so `dense` is rows×depth.
    ///
    /// # Errors
    ///
    /// As [`Self::sddmm`].
    pub fn spmm_transposed(&self, values: &Tensor, dense: &Tensor) -> Result<Tensor> {
        self.multiply(values, dense, true)
    }

    fn multiply(&self, values: &Tensor, dense: &Tensor, transposed: bool) -> Result<Tensor> {
        let [outputs, sources] = [transposed, !transposed].map(|columns| self.shape()[usize::from(columns)]);
        let (batch, depth) = batch_and_depth("the dense operand", dense)?;
        self.require("the dense operand", dense, &[batch, &[sources, depth]].concat())?;
        self.require("the tensor of values", values, &[batch, &[self.len()]].concat())?;
        let shape = [batch, &[outputs, depth]].concat().into();
        apply(Product { pattern: self.clone(), kind: Kind::Dense { transposed }, shape }, [values, dense])
    }

    fn require(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        let (location, own) = (tensor.device().location(), self.0.device.location());
        if tensor.dims() != shape {
            bail!("{name} has the shape {:?}, but the pattern and the other operand need {shape:?}", tensor.dims());
        } else if location != own {
            bail!("{name} is on {location:?}, but the pattern on {own:?}");
        }
        Ok(())
    }
}

/// The batch axis, if there is one, and the length of a row.
fn batch_and_depth<'a>(name: &str, matrices: &'a Tensor) -> Result<(&'a [usize], usize)> {
    match matrices.dims() {
        [batch @ .., _, depth] if batch.len() <= 1 => Ok((batch, *depth)),
        other => bail!("{name} has the shape {other:?}, but must have 2 axes, or 3 with a batch"),
    }
}

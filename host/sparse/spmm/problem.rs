//! A sparse-times-dense product as the user describes it, and as validated.

use crate::problem::constraints::Constraints;
use crate::sparse::problem::storage::{Matrices, ValueArray};
use crate::{Algorithm, DType, Device, Pattern, Precision, Result, Storage};

/// A sparse matrix, or its transpose, times a dense one whose rows are `depth` long. Repeated entries add up.
///
/// It is what the gradients of an [`Sddmm`](crate::Sddmm) are, and how a graph network sums over neighbours.
///
/// ```
/// use warpweft::{Device, Pattern, Spmm};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let pattern = Pattern::coo(&stream, [2, 3], &[1, 1], &[0, 2])?;
/// let plan = Spmm::new(&pattern, 1).plan::<f32>(&device)?;
///
/// let (values, dense) = (stream.upload(&[10.0, 1.0])?, stream.upload(&[1.0, 2.0, 3.0])?);
/// let mut output = stream.zeros(plan.output_len())?;
/// plan.run(&stream, &values, &dense, &mut output)?;
/// assert_eq!(stream.download(&output)?, [0.0, 13.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Spmm {
    pattern: Pattern,
    depth: usize,
    transposed: bool,
    batches: usize,
    dense: Storage,
    output: Storage,
    value_strides: Option<[usize; 2]>,
    precision: Precision,
    pub(super) constraints: Constraints,
}

/// A legal product.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pattern: Pattern,
    pub dtype: DType,
    pub precision: Precision,
    pub transposed: bool,
    pub values: ValueArray,
    pub dense: Matrices,
    pub output: Matrices,
}

impl Spmm {
    /// The product of a matrix with this pattern and a dense one, which has a row for each of the pattern's columns.
    pub fn new(pattern: &Pattern, depth: usize) -> Self {
        let (dense, output) = Default::default();
        Self {
            pattern: pattern.clone(),
            depth,
            transposed: false,
            batches: 1,
            dense,
            output,
            value_strides: None,
            precision: Precision::default(),
            constraints: Constraints::default(),
        }
    }

    /// Multiplies by the sparse matrix's transpose instead. Values stay in the order of the pattern's entries.
    pub fn transposed(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Sets the number of products, or heads, that share the pattern. The default is 1.
    pub fn batches(self, batches: usize) -> Self {
        Self { batches, ..self }
    }

    /// Sets how the dense operand lies in memory.
    pub fn dense(self, dense: Storage) -> Self {
        Self { dense, ..self }
    }

    /// Sets how the output lies in memory.
    pub fn output(self, output: Storage) -> Self {
        Self { output, ..self }
    }

    /// Sets the values from one batch to the next, and from one entry to the next. The default is `[entries, 1]`.
    pub fn value_strides(self, strides: [usize; 2]) -> Self {
        Self { value_strides: Some(strides), ..self }
    }

    /// Sets how f32 may be multiplied. Only a dense GEMM does so in any but the [strict](Precision::Strict) way.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Allows one algorithm only. [`Algorithm::Gather`] spares planning the search for tiles.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { constraints: Constraints { algorithm: Some(algorithm), ..self.constraints }, ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need. With little, long rows are slow, as few threads share
    /// them. The default is [`DEFAULT_WORKSPACE_LIMIT`](crate::DEFAULT_WORKSPACE_LIMIT).
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { constraints: Constraints { workspace_limit: bytes, ..self.constraints }, ..self }
    }

    pub(super) fn validate(&self, dtype: DType, values: DType, device: &Device) -> Result<Problem> {
        crate::problem::element::require_unquantized("an SpMM", dtype)?;
        let &Self { ref pattern, depth, transposed, batches, .. } = self;
        device.require_same(pattern.device(), "pattern")?;
        let [outputs, sources] = [transposed, !transposed].map(|columns| pattern.shape()[usize::from(columns)]);
        Ok(Problem {
            pattern: pattern.clone(),
            dtype,
            precision: self.precision,
            transposed,
            values: ValueArray::new([batches, pattern.len()], self.value_strides, [dtype, values], false)?,
            dense: Matrices::new("dense operand", self.dense, [batches, sources, depth], dtype, false)?,
            output: Matrices::new("output", self.output, [batches, outputs, depth], dtype, true)?,
        })
    }
}

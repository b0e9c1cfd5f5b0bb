//! An SDDMM as the user describes it, and as validated.

use crate::problem::constraints::Constraints;
use crate::sparse::problem::import::Lists;
use crate::sparse::problem::storage::{Matrices, ValueArray};
use crate::{Algorithm, DType, Device, Pattern, Precision, Result, Spmm, Storage};

/// A sampled dense-dense product: A·Bᵀ, computed only at a pattern's entries.
///
/// A has a row for each of the pattern's rows and B one for each of its columns, both `depth` long. The value of entry
/// (i, j) is the dot product of A's row i and B's row j. Nothing is checked until it is planned.
///
/// ```
/// use warpweft::{Device, Pattern, Sddmm};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let pattern = Pattern::coo(&stream, [2, 3], &[1, 0], &[0, 2])?;
/// let plan = Sddmm::new(&pattern, 2).plan::<f32>(&device)?;
///
/// let a = stream.upload(&[1.0, 2.0, 3.0, 4.0])?;
/// let b = stream.upload(&[1.0, 1.0, 0.0, 0.0, 10.0, 1.0])?;
/// let mut values = stream.zeros(plan.values_len())?;
/// plan.run(&stream, &a, &b, &mut values)?;
/// assert_eq!(stream.download(&values)?, [7.0, 12.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sddmm {
    pattern: Pattern,
    depth: usize,
    batches: usize,
    a: Storage,
    b: Storage,
    value_strides: Option<[usize; 2]>,
    precision: Precision,
    pub(super) constraints: Constraints,
}

/// A legal SDDMM.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pattern: Pattern,
    pub lists: Lists,
    pub dtype: DType,
    pub precision: Precision,
    pub batches: u64,
    /// A and B.
    pub operands: [Matrices; 2],
    pub values: ValueArray,
}

impl Sddmm {
    /// The product of operands with rows of `depth` elements, at the entries of `pattern`.
    pub fn new(pattern: &Pattern, depth: usize) -> Self {
        Self {
            pattern: pattern.clone(),
            depth,
            batches: 1,
            a: Storage::default(),
            b: Storage::default(),
            value_strides: None,
            precision: Precision::default(),
            constraints: Constraints::default(),
        }
    }

    /// Sets the number of products, or heads, that share the pattern. The default is 1.
    pub fn batches(self, batches: usize) -> Self {
        Self { batches, ..self }
    }

    /// Sets how A lies in memory.
    pub fn a(self, a: Storage) -> Self {
        Self { a, ..self }
    }

    /// Sets how B lies in memory.
    pub fn b(self, b: Storage) -> Self {
        Self { b, ..self }
    }

    /// Sets the values from one batch to the next, and from one entry to the next. The default is `[entries, 1]`.
    pub fn value_strides(self, strides: [usize; 2]) -> Self {
        Self { value_strides: Some(strides), ..self }
    }

    /// Sets how f32 may be multiplied.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Allows one algorithm only. [`Algorithm::Gather`] skips the search for tiles, for the gradients too, which suits a
    /// pattern that is used once.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { constraints: Constraints { algorithm: Some(algorithm), ..self.constraints }, ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need, also for the gradients. Every problem has a plan with a
    /// limit of 0. The default is [`DEFAULT_WORKSPACE_LIMIT`](crate::DEFAULT_WORKSPACE_LIMIT).
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { constraints: Constraints { workspace_limit: bytes, ..self.constraints }, ..self }
    }

    pub(super) fn validate(&self, dtype: DType, values: DType, device: &Device) -> Result<Problem> {
        crate::problem::element::require_unquantized("an SDDMM", dtype)?;
        let Self { pattern, batches, .. } = self;
        device.require_same(pattern.device(), "pattern")?;
        let operand = |name, storage, rows| Matrices::new(name, storage, [*batches, rows, self.depth], dtype, false);
        Ok(Problem {
            pattern: pattern.clone(),
            dtype,
            precision: self.precision,
            batches: *batches as u64,
            operands: [
                operand("matrix A", self.a, pattern.shape()[0])?,
                operand("matrix B", self.b, pattern.shape()[1])?,
            ],
            values: ValueArray::new([*batches, pattern.len()], self.value_strides, [dtype, values], true)?,
            lists: pattern.lists()?.clone(),
        })
    }

    /// The product G·B, which is the gradient of A given the values' gradient G. Its output lies in memory as A does.
    pub fn gradient_of_a(&self) -> Spmm {
        self.gradient().dense(self.b).output(self.a)
    }

    /// The product Gᵀ·A, which is the gradient of B given the values' gradient G. Its output lies in memory as B does.
    pub fn gradient_of_b(&self) -> Spmm {
        self.gradient().transposed().dense(self.a).output(self.b)
    }

    fn gradient(&self) -> Spmm {
        let product = Spmm::new(&self.pattern, self.depth)
            .batches(self.batches)
            .precision(self.precision)
            .workspace_limit(self.constraints.workspace_limit);
        // Forcing tiles would refuse more problems here than it does for the SDDMM.
        let gather = self.constraints.algorithm.filter(|&algorithm| algorithm == Algorithm::Gather);
        let product = gather.into_iter().fold(product, Spmm::algorithm);
        self.value_strides.into_iter().fold(product, Spmm::value_strides)
    }
}

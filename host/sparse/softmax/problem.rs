//! A softmax over a pattern's rows as the user describes it, and as validated.

use crate::prelude::*;
use crate::sparse::problem::storage::{ValueArray, head_count};
use crate::{DEFAULT_WORKSPACE_LIMIT, Pattern};

/// The softmax of a pattern's values within each row, which graph libraries call the edge softmax.
///
/// Repeated entries count separately. A score of −∞ has the weight 0, even if all of its row's are.
///
/// ```
/// use warpweft::{Device, Pattern, Softmax};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let pattern = Pattern::coo(&stream, [3, 2], &[2, 0, 2], &[0, 1, 1])?;
/// let plan = Softmax::new(&pattern).plan::<f32>(&device)?;
///
/// let (scores, mut weights) = (stream.upload(&[7.0, f32::NEG_INFINITY, 7.0])?, stream.zeros(3)?);
/// plan.run(&stream, &scores, &mut weights)?;
/// assert_eq!(stream.download(&weights)?, [0.5, 0.0, 0.5]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Softmax {
    pattern: Pattern,
    batches: usize,
    value_strides: Option<[usize; 2]>,
    workspace_limit: usize,
}

/// A legal softmax.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pattern: Pattern,
    pub batches: u32,
    /// The results, as which all other operands lie.
    pub values: ValueArray,
    pub workspace_limit: u64,
}

impl Softmax {
    /// The softmax over each row of `pattern`.
    pub fn new(pattern: &Pattern) -> Self {
        Self { pattern: pattern.clone(), batches: 1, value_strides: None, workspace_limit: DEFAULT_WORKSPACE_LIMIT }
    }

    /// Sets the number of batches, or heads, that share the pattern. The default is 1.
    pub fn batches(self, batches: usize) -> Self {
        Self { batches, ..self }
    }

    /// Sets the values from one batch to the next, and from one entry to the next, in every operand. The default is
    /// `[entries, 1]`.
    pub fn value_strides(self, strides: [usize; 2]) -> Self {
        Self { value_strides: Some(strides), ..self }
    }

    /// Sets the most workspace, in bytes, that a plan may need. With little, long rows are slow, as few threads share
    /// them. The default is [`DEFAULT_WORKSPACE_LIMIT`].
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { workspace_limit: bytes, ..self }
    }

    pub(super) fn validate(&self, dtype: DType, device: &Device) -> Result<Problem> {
        crate::problem::element::require_unquantized("a softmax", dtype)?;
        let &Self { ref pattern, batches, value_strides, workspace_limit } = self;
        device.require_same(pattern.device(), "pattern")?;
        Ok(Problem {
            pattern: pattern.clone(),
            batches: head_count("batches", batches)?,
            values: ValueArray::new([batches, pattern.len()], value_strides, [dtype; 2], true)?,
            workspace_limit: workspace_limit as u64,
        })
    }
}

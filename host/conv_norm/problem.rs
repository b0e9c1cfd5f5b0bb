//! The description of a convolution with a normalisation, and its validation.

use crate::prelude::*;
use crate::problem::constraints::Constraints;
use crate::{Conv, Norm, NormOperand, NormPass, Operand, Pass, conv, norm};

/// The forward passes of a convolution and of the normalisation of its result, in one call.
///
/// Where it is faster, the convolution's epilogue finds the statistics, which saves a pass over its result. That result is
/// still stored, as the backward passes of [`Norm`] and [`Conv`] need it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvNorm {
    conv: Conv,
    norm: Norm,
}

impl ConvNorm {
    /// The normalisation's input must have the shape and the strides of the convolution's output.
    pub fn new(conv: Conv, norm: Norm) -> Self {
        Self { conv, norm }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub conv: conv::Problem,
    /// The convolution's.
    pub constraints: Constraints,
    pub norm: norm::Problem,
}

impl Problem {
    /// `dtypes` are those of the tensors, and of the normalisation's parameters.
    pub fn new(ConvNorm { conv, norm }: &ConvNorm, dtypes: [DType; 2]) -> Result<Self> {
        let problem = Self {
            conv: conv::Problem::new(conv, Pass::Forward, [dtypes[0]; 2])?,
            constraints: conv.constraints,
            norm: norm::Problem::new(norm, NormPass::Forward, dtypes)?,
        };
        let shape = conv.shape_of(Operand::Output)?;
        require!(
            shape == norm.shape,
            "the convolution's output is {shape:?}, but the normalisation's input {:?}",
            norm.shape
        );
        let (written, read) =
            (problem.conv.logical(problem.conv.operands()[2].strides), norm.strides_of(NormOperand::Input)?);
        require!(
            shape.contains(&0) || (0..shape.len()).all(|axis| shape[axis] == 1 || written[axis] == read[axis]),
            "the convolution's output has the memory strides {written:?}, but the normalisation's input {read:?}: give both \
             one layout"
        );
        require!(
            !problem.conv.has_transformed_filter,
            "the convolution is described with a transformed filter, but before a normalisation it takes the filter as it is"
        );
        Ok(problem)
    }
}

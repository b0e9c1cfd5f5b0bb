//! A validated normalisation, and what its runs expect of their operands.

pub(super) mod description;

use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::problem::strides::{count_fits, fits, may_overlap, span};
use crate::{Activation, Layout, Norm, NormOperand, NormPass};

/// A pass of a legal normalisation.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub pass: NormPass,
    /// The types of the tensors and of the parameters.
    pub dtypes: [DType; 2],
    pub shape: Vec<u64>,
    /// By [`NormOperand`].
    pub tensors: Vec<Tensor>,
    /// The groups of an image. In batch normalisation the batch counts as one image, and each channel as a group.
    pub groups: u64,
    pub is_batch: bool,
    pub is_inference: bool,
    pub activation: Activation,
    pub has_residual: bool,
    pub is_residual_last: bool,
    pub alignment: u64,
    /// The partials of each channel that the input's producer has left at the start of the workspace, or 0.
    pub given_parts: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub strides: Vec<u64>,
    /// The elements from its first to its last.
    pub span: u64,
}

/// Any operand of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Argument {
    Tensor(NormOperand),
    ResidualGradient,
    Weight,
    Bias,
    WeightGradient,
    BiasGradient,
    RunningMean,
    RunningVariance,
    Mean,
    InverseDeviation,
}

impl Tensor {
    fn new(norm: &Norm, operand: NormOperand, dtype: DType) -> Result<Self> {
        let sizes: Vec<_> = norm.shape.iter().map(|&size| size as u64).collect();
        let rank = sizes.len();
        require!(rank >= 2, "the input is {sizes:?}, but must have a batch and channels, and then any spatial axes");
        require!(count_fits(&sizes, dtype.size()), "the input {sizes:?} is too large: its bytes overflow 63 bits");
        let strides = match &norm.strides[operand as usize] {
            Some(strides) => strides.iter().map(|&stride| stride as u64).collect(),
            None => packed_strides(&sizes, norm.layout),
        };
        require!(strides.len() == rank, "the {operand} has the memory strides {strides:?}, but has {rank} axes");
        let span = span(&sizes, &strides);
        require!(
            fits(span, dtype.size()),
            "the {operand} {sizes:?} with memory strides {strides:?} spans more than 2^63 bytes"
        );
        Ok(Self { strides, span: span.unwrap_or(0) })
    }
}

fn packed_strides(sizes: &[u64], layout: Layout) -> Vec<u64> {
    let mut outermost_first: Vec<_> = (0..sizes.len()).collect();
    if layout == Layout::ChannelsLast {
        outermost_first[1..].rotate_left(1);
    }
    let (mut strides, mut stride) = (vec![0; sizes.len()], 1);
    for axis in outermost_first.into_iter().rev() {
        (strides[axis], stride) = (stride, stride * sizes[axis]);
    }
    strides
}

impl Problem {
    pub fn new(norm: &Norm, pass: NormPass, dtypes @ [dtype, parameter_dtype]: [DType; 2]) -> Result<Self> {
        crate::problem::element::require_unquantized("a normalisation", dtype)?;
        let &Norm { groups, is_inference, activation, has_residual, is_residual_last, alignment, .. } = norm;
        require!(
            parameter_dtype == dtype || parameter_dtype == sum_type(dtype),
            "the parameters are {parameter_dtype} and the input {dtype}, but only a 16-bit input may have f32 parameters"
        );
        require!(alignment.is_power_of_two(), "the alignment is {alignment}, but must be a power of two");
        let tensors = NormOperand::ALL.into_iter().map(|it| Tensor::new(norm, it, dtype)).collect::<Result<_>>()?;
        let channels = norm.shape[1];
        if let Some(groups) = groups {
            require!(
                groups > 0 && channels.is_multiple_of(groups),
                "there are {groups} groups, but their number must divide the {channels} channels"
            );
            require!(!is_inference, "group normalisation has no running statistics, and so no mode for inference");
        }
        let problem = Self {
            pass,
            dtypes,
            shape: norm.shape.iter().map(|&size| size as u64).collect(),
            tensors,
            groups: groups.unwrap_or(channels).min(channels) as u64,
            is_batch: groups.is_none(),
            is_inference,
            activation,
            has_residual,
            is_residual_last,
            alignment: alignment.clamp(dtype.size(), VECTOR_BYTES as usize) as u64,
            given_parts: 0,
        };
        let (shape, result) = (&problem.shape, problem.result());
        require!(
            problem.images().max(problem.channels()) <= Divisor::MAX.into(),
            "the input is {shape:?}, but its channels, and the batch of a group normalisation, must be under 2^31"
        );
        let strides = &problem.tensors[result as usize].strides;
        require!(
            !may_overlap(shape, strides),
            "the {result} {shape:?} has memory strides {strides:?}, but each must step over all axes with smaller ones"
        );
        Ok(problem)
    }

    pub fn is_backward(&self) -> bool {
        self.pass == NormPass::Backward
    }

    pub fn images(&self) -> u64 {
        if self.is_batch { 1 } else { self.shape[0] }
    }

    pub fn channels(&self) -> u64 {
        self.shape[1]
    }

    pub fn group_channels(&self) -> u64 {
        (self.channels() / self.groups.max(1)).max(1)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The groups of all images.
    pub fn all_groups(&self) -> u64 {
        self.images() * self.groups
    }

    /// The values that share a mean.
    pub fn group_values(&self) -> u64 {
        self.elements() / self.all_groups().max(1)
    }

    /// Whether the pass computes a gradient for the residual. Unless that goes through an activation, it is the output's.
    pub fn has_residual_gradient(&self) -> bool {
        self.is_backward() && self.has_residual && !self.is_residual_last && self.activation != Activation::Identity
    }

    /// The tensors that the pass reads, in the kernels' order.
    pub fn inputs(&self) -> &'static [NormOperand] {
        use NormOperand::*;
        match self.pass {
            NormPass::Forward if self.has_residual => &[Input, Residual],
            NormPass::Forward => &[Input],
            _ if !self.has_residual_gradient() => &[Input, OutputGradient],
            // The next layer keeps the output anyway, so training need not keep the residual too.
            _ if self.activation == Activation::Relu => &[Input, OutputGradient, Output],
            _ => &[Input, OutputGradient, Residual],
        }
    }

    pub fn result(&self) -> NormOperand {
        if self.is_backward() { NormOperand::InputGradient } else { NormOperand::Output }
    }

    /// Whether the pass reads or writes an `operand`.
    pub fn uses(&self, operand: NormOperand) -> bool {
        operand == self.result() || self.inputs().contains(&operand)
    }

    /// The type of an operand, if the saved statistics are not rounded to the input's.
    pub fn dtype_of(&self, argument: Argument) -> DType {
        match argument {
            Argument::Tensor(_) | Argument::ResidualGradient => self.dtypes[0],
            Argument::Mean | Argument::InverseDeviation => sum_type(self.dtypes[0]),
            _ => self.dtypes[1],
        }
    }

    /// What a run expects of an operand, if it is given.
    pub fn expectation(&self, argument: Argument) -> Expectation {
        let (is_forward, channels) = (!self.is_backward(), self.channels());
        let span = |operand: NormOperand| self.tensors[operand as usize].span;
        let (name, elements, writable) = match argument {
            Argument::Tensor(operand) => (operand.name(), span(operand), operand == self.result()),
            Argument::ResidualGradient => ("residual's gradient", span(NormOperand::InputGradient), true),
            Argument::Weight => ("weight", channels, false),
            Argument::Bias => ("bias", channels, false),
            Argument::WeightGradient => ("weight's gradient", channels, true),
            Argument::BiasGradient => ("bias's gradient", channels, true),
            Argument::RunningMean => ("running mean", channels, !self.is_inference),
            Argument::RunningVariance => ("running variance", channels, !self.is_inference),
            Argument::Mean => ("saved mean", self.all_groups(), is_forward),
            Argument::InverseDeviation => ("saved inverse deviation", self.all_groups(), is_forward),
        };
        let is_streamed = matches!(argument, Argument::Tensor(_) | Argument::ResidualGradient);
        let alignment = if is_streamed { self.alignment } else { 1 };
        let expectation = Expectation::new(name, self.dtype_of(argument), elements, alignment);
        Expectation { planned_as: "description", writable, ..expectation }
    }

    /// Whether a run needs an operand, or else why it must not have it.
    pub fn needs(&self, argument: Argument) -> Result<bool, &'static str> {
        use {Argument::*, NormOperand::*};
        let is_backward = self.is_backward();
        match argument {
            Tensor(operand) if self.uses(operand) => Ok(true),
            ResidualGradient if self.has_residual_gradient() => Ok(true),
            Tensor(OutputGradient | InputGradient) | ResidualGradient | WeightGradient | BiasGradient
                if !is_backward =>
            {
                Err("the plan is of the forward pass")
            }
            Tensor(Residual) | ResidualGradient if !self.has_residual => Err("the description has no residual"),
            ResidualGradient => Err("it equals the output's gradient, as no activation follows the residual"),
            Tensor(Residual) => Err("a backward pass reads it only if an activation other than ReLU follows it"),
            Tensor(_) => Err("a backward pass reads it only if ReLU follows a residual"),
            RunningMean | RunningVariance if !self.is_batch => Err("group normalisation has no running statistics"),
            RunningMean | RunningVariance if is_backward && !self.is_inference => {
                Err("in training, a backward pass reads the saved statistics")
            }
            RunningMean | RunningVariance => Ok(self.is_inference),
            Mean | InverseDeviation if is_backward && self.is_inference => {
                Err("in inference, a backward pass reads the running statistics")
            }
            Mean | InverseDeviation => Ok(is_backward),
            Weight | Bias | WeightGradient | BiasGradient => Ok(false),
        }
    }
}

//! A normalisation as the user describes it.

use super::Tensor;
use crate::{Activation, DType, Layout, Result};

/// Batch or group normalisation of batch × channels × any spatial axes, with an activation and a residual.
///
/// `y = activation((x − mean) / √(variance + ε) · weight + bias + residual)`, with a weight and a bias for each channel.
///
/// ```
/// use warpweft::{Activation, Device, Norm, NormExtras};
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let plan = Norm::batch([2, 1, 2]).activation(Activation::Relu).forward::<f32>(&device)?;
///
/// let (x, mut y) = (stream.upload(&[3.0, 7.0, 7.0, 3.0])?, stream.zeros(4)?);
/// plan.run(&stream, &x, &mut y, NormExtras::new().epsilon(0.0))?;
/// assert_eq!(stream.download(&y)?, [0.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Norm {
    pub(crate) shape: Vec<usize>,
    /// None for batch normalisation.
    pub(crate) groups: Option<usize>,
    pub(crate) is_inference: bool,
    pub(crate) activation: Activation,
    pub(crate) has_residual: bool,
    pub(crate) is_residual_last: bool,
    pub(super) layout: Layout,
    /// By [`NormOperand`].
    pub(super) strides: [Option<Vec<usize>>; NormOperand::ALL.len()],
    pub(super) alignment: usize,
}

/// A tensor of a normalisation that has the input's shape, and strides of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{}", self.name())]
#[non_exhaustive]
pub enum NormOperand {
    /// What is normalised.
    Input,
    /// The result of the forward pass.
    Output,
    /// What is added before or after the activation.
    Residual,
    /// What the backward pass is given.
    OutputGradient,
    /// The result of the backward pass. The residual's gradient has its strides.
    InputGradient,
}

impl NormOperand {
    pub(in crate::norm) const ALL: [Self; 5] =
        [Self::Input, Self::Output, Self::Residual, Self::OutputGradient, Self::InputGradient];

    pub(super) fn name(self) -> &'static str {
        ["input", "output", "residual", "output's gradient", "input's gradient"][self as usize]
    }
}

/// What a normalisation's plan computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum NormPass {
    /// The output and the statistics.
    #[display("forward")]
    Forward,
    /// The gradients of the input, the weight, the bias and the residual.
    #[display("backward")]
    Backward,
}

impl Norm {
    /// Batch normalisation, in which each channel has one mean and one variance. The `shape` is in logical order, whatever
    /// the layout in memory.
    pub fn batch(shape: impl AsRef<[usize]>) -> Self {
        Self {
            shape: shape.as_ref().into(),
            groups: None,
            is_inference: false,
            activation: Activation::Identity,
            has_residual: false,
            is_residual_last: false,
            layout: Layout::default(),
            strides: Default::default(),
            alignment: 16,
        }
    }

    /// Group normalisation, in which each image has a mean and a variance for each of so many `groups` of neighbouring
    /// channels. With a group for each channel it is instance normalisation.
    pub fn group(shape: impl AsRef<[usize]>, groups: usize) -> Self {
        Self { groups: Some(groups), ..Self::batch(shape) }
    }

    /// Has batch normalisation use the running statistics, in place of the batch's own.
    pub fn inference(self) -> Self {
        Self { is_inference: true, ..self }
    }

    /// Sets the function of the normalised values. The default is the identity.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds a residual before the activation.
    pub fn residual(self) -> Self {
        Self { has_residual: true, is_residual_last: false, ..self }
    }

    /// Adds a residual after the activation.
    pub fn residual_last(self) -> Self {
        Self { has_residual: true, is_residual_last: true, ..self }
    }

    /// Sets how the tensors are packed. The default is channels first.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets an operand's strides, in elements and in logical order. One that is only read may overlap itself.
    pub fn memory_strides(mut self, operand: NormOperand, strides: impl AsRef<[usize]>) -> Self {
        self.strides[operand as usize] = Some(strides.as_ref().into());
        self
    }

    /// Sets the least alignment, in bytes, that the tensors of the input's shape will have. The default is 16. Other
    /// operands need only that of their elements.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// An operand's strides, in elements and in logical order.
    ///
    /// # Errors
    ///
    /// If the shape or those strides are illegal.
    pub fn strides_of(&self, operand: NormOperand) -> Result<Vec<usize>> {
        Ok(Tensor::new(self, operand, DType::F16)?.strides.into_iter().map(|stride| stride as usize).collect())
    }
}

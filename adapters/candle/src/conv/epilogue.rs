//! What a convolution fuses into its output.

use candle_core::{Result, Tensor, bail};
use warpweft::Activation;

/// The terms of `activation(scale · convolution + bias + residual)`, for [`conv_fused`](crate::conv_fused) or
/// [`Layer::forward_fused`](crate::Layer::forward_fused). Each tensor gets its gradient.
///
/// The scale and the bias have the input's type or, if that has 16 bits, may be f32.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ConvEpilogue<'a> {
    pub(crate) scale: Option<&'a Tensor>,
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) is_residual_last: bool,
    pub(crate) activation: Activation,
    pub(crate) slope: Option<f64>,
}

impl<'a> ConvEpilogue<'a> {
    /// The plain convolution.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the convolution by one value for each output channel.
    pub fn scale(self, scale: &'a Tensor) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Adds one value for each output channel, or a matrix of images × output channels.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds a tensor of the output's shape. It is copied first unless it is packed in the output's layout.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Adds any residual after the activation, and not before it.
    pub fn residual_last(self) -> Self {
        Self { is_residual_last: true, ..self }
    }

    /// Sets the function that is applied to the sum.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the slope of leaky ReLU or ELU.
    pub fn slope(self, slope: f64) -> Self {
        Self { slope: Some(slope), ..self }
    }

    /// Checks each term against the shape of the `output`.
    pub(super) fn require_fit(&self, output: &[usize]) -> Result<()> {
        self.require_channels(output[0], output[1])?;
        match self.residual.map(Tensor::dims).filter(|&shape| shape != output) {
            Some(shape) => bail!("the residual has the shape {shape:?}, but the output {output:?}"),
            None => Ok(()),
        }
    }

    /// Checks the scale and the bias against the output's images and channels.
    pub(crate) fn require_channels(&self, images: usize, channels: usize) -> Result<()> {
        if let Some(shape) = self.scale.map(Tensor::dims).filter(|&shape| shape != [channels]) {
            bail!("the scale has the shape {shape:?}, but the output has {channels} channels");
        }
        match self.bias.map(Tensor::dims).filter(|&shape| shape != [channels] && shape != [images, channels]) {
            Some(shape) => bail!(
                "the bias has the shape {shape:?}, but the output has {channels} channels: it must be [{channels}], or \
                 [{images}, {channels}] for each image"
            ),
            None => Ok(()),
        }
    }
}

//! The epilogue that a description names, before any of its tensors exists.

use crate::Activation;

/// The terms of `activation(α · scale · convolution + β · residual + bias)` that a plan's runs will have, without their values.
/// See [`Conv::epilogue`](crate::Conv::epilogue).
///
/// ```
/// use warpweft::{Activation, Conv, EpilogueKind};
///
/// let kind = EpilogueKind::new().bias().residual().activation(Activation::Relu);
/// let conv = Conv::new([8, 64, 56, 56], [256, 64, 1, 1]).epilogue(kind);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct EpilogueKind {
    pub(crate) has_alpha: bool,
    pub(crate) has_residual: bool,
    pub(crate) has_bias: bool,
    pub(crate) activation: Activation,
    pub(crate) has_scale: bool,
    pub(crate) is_bias_per_image: bool,
    pub(crate) is_residual_last: bool,
    pub(crate) has_pre_activation: bool,
}

/// What an epilogue does for the next operation, which then needs no pass of its own for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Carried {
    /// It finds the moments of each channel, for batch normalisation.
    Moments,
    /// The same in each image, for group normalisation.
    MomentsOfEachImage,
    /// It multiplies by the derivative of a piecewise linear activation, and can sum each channel of that.
    Derivative,
}

impl EpilogueKind {
    /// The plain convolution.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs will have an α other than 1.
    pub fn alpha(self) -> Self {
        Self { has_alpha: true, ..self }
    }

    /// Runs will add a residual, which may be the output itself.
    pub fn residual(self) -> Self {
        Self { has_residual: true, ..self }
    }

    /// Runs will add such a residual after the activation.
    pub fn residual_last(self) -> Self {
        Self { is_residual_last: true, ..self.residual() }
    }

    /// Runs will have a scale for each channel.
    pub fn scale(self) -> Self {
        Self { has_scale: true, ..self }
    }

    /// Runs will add a bias.
    pub fn bias(self) -> Self {
        Self { has_bias: true, ..self }
    }

    /// Runs will add a bias for each image and channel.
    pub fn bias_per_image(self) -> Self {
        Self { is_bias_per_image: true, ..self.bias() }
    }

    /// Runs will store the activation's input too.
    pub fn pre_activation(self) -> Self {
        Self { has_pre_activation: true, ..self }
    }

    /// Runs will apply this function to the sum.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Without the terms that a filter gradient cannot have.
    pub(crate) fn of_filter_gradient(self) -> Self {
        let Self { has_alpha, has_residual, activation, .. } = self;
        Self { has_alpha, has_residual, activation, ..Self::new() }
    }

    /// Whether it only rounds and stores.
    pub(crate) fn is_plain(self) -> bool {
        self == Self::new()
    }
}

//! Layers with the names, the constructors and the weights of [`candle_nn`]'s.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{BatchNorm, Init, VarBuilder};
pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use crate::operation::sum_type;
use crate::{ConvConfig, ConvEpilogue, conv, conv_fused};

/// A convolution with its weights, whose configuration is a `C`.
#[derive(Clone, Debug)]
pub struct Layer<C> {
    weight: Tensor,
    bias: Option<Tensor>,
    config: C,
}

impl<C> Layer<C> {
    /// A layer with these weights.
    pub fn new(weight: Tensor, bias: Option<Tensor>, config: C) -> Self {
        Self { weight, bias, config }
    }

    /// Its configuration.
    pub fn config(&self) -> &C {
        &self.config
    }

    /// Its filter.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Its bias, if it has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl<C: Clone + Into<ConvConfig>> Layer<C> {
    /// The same layer with options that candle's configurations lack, such as TF32, tuning or a padding mode.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// # use warpweft_candle::{Precision, conv2d};
    /// # let weights = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
    /// let layer = conv2d(3, 8, 3, Default::default(), weights)?.configure(|it| it.precision(Precision::Tf32));
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn configure(self, change: impl FnOnce(ConvConfig) -> ConvConfig) -> Layer<ConvConfig> {
        Layer::new(self.weight, self.bias, change(self.config.into()))
    }

    /// `activation(scale · self.forward(input) + bias + residual)`, with no further pass over the output.
    ///
    /// # Errors
    ///
    /// As [`conv_fused`].
    pub fn forward_fused(&self, input: &Tensor, epilogue: &ConvEpilogue<'_>) -> Result<Tensor> {
        let bias = self.bias().map(|own| joined_bias(own, epilogue, input)).transpose()?;
        let epilogue = ConvEpilogue { bias: bias.as_ref().or(epilogue.bias), ..*epilogue };
        conv_fused(input, &self.weight, &epilogue, &self.config.clone().into())
    }
}

/// The one bias that stands for a layer's `own` under the epilogue's scale, and for the epilogue's.
fn joined_bias(own: &Tensor, epilogue: &ConvEpilogue<'_>, input: &Tensor) -> Result<Tensor> {
    if epilogue.scale.is_none() && epilogue.bias.is_none() {
        return Ok(own.clone());
    }
    epilogue.require_channels(input.dim(0)?, own.dims1()?)?;
    // A term of another type than the input's is either wide already, or wrong and left to be refused.
    let wide = |term: &Tensor| {
        term.to_dtype(if term.dtype() == input.dtype() { sum_type(input.dtype()) } else { term.dtype() })
    };
    let scaled = epilogue.scale.map_or_else(|| wide(own), |scale| wide(own)? * wide(scale)?)?;
    match epilogue.bias {
        Some(bias) => wide(bias)?.broadcast_add(&scaled),
        None => Ok(scaled),
    }
}

impl<C: Clone + Into<ConvConfig>> Module for Layer<C> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        conv(input, &self.weight, self.bias(), &self.config.clone().into())
    }
}

/// Stamps a layer's name, its conversion from candle's, and its two constructors, which leave the weights to candle's.
macro_rules! layers {
    ($($layer:ident, $config:ident, $($constructor:ident),+;)*) => {$(
        #[doc = concat!("Stands in for [`candle_nn::", stringify!($layer), "`], and converts from it.")]
        pub type $layer = Layer<$config>;

        impl From<candle_nn::$layer> for $layer {
            fn from(layer: candle_nn::$layer) -> Self {
                Self::new(layer.weight().clone(), layer.bias().cloned(), *layer.config())
            }
        }

        $(
            #[doc = concat!("As [`candle_nn::", stringify!($constructor), "`].")]
            ///
            /// # Errors
            ///
            /// If the builder lacks a weight, or has one of another shape, or the groups do not divide the channels.
            pub fn $constructor(inputs: usize, outputs: usize, taps: usize, config: $config, weights: VarBuilder<'_>) -> Result<$layer> {
                require_groups([inputs, outputs], ConvConfig::from(config).groups)?;
                candle_nn::$constructor(inputs, outputs, taps, config, weights).map(Into::into)
            }
        )+
    )*};
}

layers! {
    Conv1d, Conv1dConfig, conv1d, conv1d_no_bias;
    Conv2d, Conv2dConfig, conv2d, conv2d_no_bias;
    ConvTranspose1d, ConvTranspose1dConfig, conv_transpose1d, conv_transpose1d_no_bias;
    ConvTranspose2d, ConvTranspose2dConfig, conv_transpose2d, conv_transpose2d_no_bias;
}

impl Conv2d {
    /// As [`candle_nn::Conv2d::absorb_bn`]: this layer and then a batch norm in inference, as one layer.
    ///
    /// # Errors
    ///
    /// If the batch norm has no weights, or another number of channels.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        candle_nn::Conv2d::new(self.weight.clone(), self.bias.clone(), self.config).absorb_bn(norm).map(Into::into)
    }
}

/// A 3-D convolution, transposed or not, which [`candle_nn`] lacks.
pub type Conv3d = Layer<ConvConfig>;

/// As [`conv2d`], with so many `taps` along depth, height and width.
///
/// # Errors
///
/// If the builder lacks a weight or has one of another shape, or the groups do not divide the channels.
pub fn conv3d(
    inputs: usize,
    outputs: usize,
    taps: [usize; 3],
    config: ConvConfig,
    weights: VarBuilder<'_>,
) -> Result<Conv3d> {
    let (layer, bound) =
        (conv3d_no_bias(inputs, outputs, taps, config, weights.clone())?, (inputs as f64).sqrt().recip());
    Ok(Layer { bias: Some(weights.get_with_hints(outputs, "bias", Init::Uniform { lo: -bound, up: bound })?), ..layer })
}

/// As [`conv3d`], without a bias.
///
/// # Errors
///
/// As [`conv3d`].
pub fn conv3d_no_bias(
    inputs: usize,
    outputs: usize,
    taps: [usize; 3],
    config: ConvConfig,
    weights: VarBuilder<'_>,
) -> Result<Conv3d> {
    let (groups, [depth, height, width]) = (config.groups, taps);
    require_groups([inputs, outputs], groups)?;
    let (outer, inner) = if config.is_transposed { (inputs, outputs) } else { (outputs, inputs) };
    let shape = (outer, inner / groups, depth, height, width);
    Ok(Layer::new(weights.get_with_hints(shape, "weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)?, None, config))
}

fn require_groups([inputs, outputs]: [usize; 2], groups: usize) -> Result<()> {
    if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
        bail!("{inputs} and {outputs} channels do not both divide into {groups} groups");
    }
    Ok(())
}

impl From<Conv1dConfig> for ConvConfig {
    fn from(Conv1dConfig { padding, stride, dilation, groups, .. }: Conv1dConfig) -> Self {
        Self::new().padding(padding).stride(stride).dilation(dilation).groups(groups)
    }
}

impl From<Conv2dConfig> for ConvConfig {
    fn from(Conv2dConfig { padding, stride, dilation, groups, .. }: Conv2dConfig) -> Self {
        Self::new().padding(padding).stride(stride).dilation(dilation).groups(groups)
    }
}

impl From<ConvTranspose1dConfig> for ConvConfig {
    fn from(
        ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups }: ConvTranspose1dConfig,
    ) -> Self {
        Self::from(ConvTranspose2dConfig { padding, output_padding, stride, dilation }).groups(groups)
    }
}

impl From<ConvTranspose2dConfig> for ConvConfig {
    fn from(ConvTranspose2dConfig { padding, output_padding, stride, dilation }: ConvTranspose2dConfig) -> Self {
        Self::new().transposed().padding(padding).output_padding(output_padding).stride(stride).dilation(dilation)
    }
}

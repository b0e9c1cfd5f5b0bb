//! Convolution, its fused epilogue, and their first and second derivatives.

mod activation;
mod bias;
mod config;
mod epilogue;
mod gradients;
mod normalized;
mod pass;
mod tuning;

use candle_core::{Error, Result, Tensor};
use warpweft::{Operand, Pass};

pub use self::config::ConvConfig;
pub use self::epilogue::ConvEpilogue;
pub use self::normalized::{ConvLayer, conv_batch_norm_training, conv_group_norm};
use self::pass::Convolution;
use crate::layout::{in_logical_order, packed};
use crate::operation::apply;

/// The plans of each kind that are kept. They hold no device memory.
const CACHED_PLANS: usize = 1024;

/// Convolves an `input` of N×C×spatial with a `filter` of K×C/groups×spatial, and adds a `bias` of K values. There are
/// one to three spatial axes.
///
/// As in PyTorch, an input whose channels are innermost in memory gives such a result, as a permuted view, unless the
/// configuration asks for a [contiguous](ConvConfig::contiguous) one.
///
/// # Errors
///
/// If the shapes and the configuration make no legal convolution, the tensors differ in type or device, or their type is
/// not bf16, f16, f32 or f64.
pub fn conv(input: &Tensor, filter: &Tensor, bias: Option<&Tensor>, config: &ConvConfig) -> Result<Tensor> {
    conv_fused(input, filter, &ConvEpilogue { bias, ..ConvEpilogue::new() }, config)
}

/// [`conv`] with an epilogue, which costs no further pass over memory.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use warpweft_candle::{Activation, ConvConfig, ConvEpilogue, conv_fused};
///
/// let x = Tensor::new(&[[[1f32, 2.0, 3.0]]], &Device::Cpu)?;
/// let w = Tensor::new(&[[[-2f32]]], &Device::Cpu)?;
/// let bias = Tensor::new(&[2.5f32], &Device::Cpu)?;
/// let epilogue = ConvEpilogue::new().bias(&bias).residual(&x).activation(Activation::Relu);
/// assert_eq!(conv_fused(&x, &w, &epilogue, &ConvConfig::new())?.to_vec3::<f32>()?, [[[1.5, 0.5, 0.0]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// As [`conv`], or if a term of the epilogue does not fit the output, or the activation has no use for its slope.
pub fn conv_fused(input: &Tensor, filter: &Tensor, epilogue: &ConvEpilogue<'_>, config: &ConvConfig) -> Result<Tensor> {
    let conv = config.describe(input.dims(), filter.dims());
    epilogue.require_fit(&conv.shape_of(Operand::Output).map_err(Error::wrap)?)?;
    let layout = config.result_layout(input);
    let [scale, bias] = [epilogue.scale, epilogue.bias].map(|term| term.map(Tensor::contiguous).transpose());
    let (scale, bias, residual) = (scale?, bias?, epilogue.residual.map(|it| packed(it, layout)).transpose()?);
    let forward = Convolution {
        activation: epilogue.activation,
        slope: epilogue.slope,
        is_residual_last: epilogue.is_residual_last && residual.is_some(),
        ..Convolution::new(conv, config.clone(), Pass::Forward, layout)?
    };
    let operands = [Some(input), Some(filter), scale.as_ref(), bias.as_ref(), residual.as_ref()];
    in_logical_order(&apply(forward, operands)?, layout)
}

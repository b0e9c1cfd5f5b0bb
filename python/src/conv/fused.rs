//! `warpweft::conv`: a forward pass with the whole epilogue. PyTorch has nothing like it to fall back to.

use std::ffi::CStr;

use warpweft::{Activation, Layout};

use super::layer::{Layer, Padding};
use super::plan::{Epilogue, Planned};
use super::problem::Source;
use crate::error::{Error, Result};
use crate::stats;
use crate::torch::cxx::{Flags, Geometry};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

/// The activations, by the numbers that `_conv.py` gives them.
const ACTIVATIONS: [Activation; 4] = [Activation::Identity, Activation::Relu, Activation::Silu, Activation::Gelu];

arguments! {
    pub struct FusedConv {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        residual: Option<Tensor>,
        geometry: Geometry,
        padding: Padding,
        alpha: f64,
        beta: f64,
        activation: i64,
        channels_last: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for FusedConv {
    const SCHEMA: &CStr = c"conv(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, \
        int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, int[] sides, \
        int padding_mode, float alpha, float beta, int activation, bool channels_last) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for FusedConv {
    const NAME: &CStr = c"conv";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let &Self { ref input, ref weight, alpha, beta, activation, channels_last, .. } = self;
        let layout = if channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let layer = Layer::new(input, weight, &self.geometry, |_| layout)?.padded(&self.padding)?;
        let unknown = || Error::Declined(format!("there is no activation {activation}"));
        let epilogue = Epilogue {
            alpha,
            beta: if self.residual.is_some() { beta } else { 0.0 },
            residual: self.residual.as_ref(),
            bias: self.bias.as_ref(),
            activation: *ACTIVATIONS.get(activation as usize).ok_or_else(unknown)?,
        };
        let sources = [input, weight].map(Source::new);
        let output = Planned::new(&layer, epilogue.task(), sources.each_ref(), Flags::current())?.run(&epilogue)?;
        stats::count_call();
        Ok(output)
    }
}

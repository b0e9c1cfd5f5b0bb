//! `warpweft::quantized_conv`, a forward pass of 8-bit operands.

use std::ffi::CStr;

use warpweft::{DType, Layout};

use super::layer::{Layer, Padding, Quantization};
use super::plan::{Epilogue, Planned};
use super::problem::Source;
use crate::activation::Function;
use crate::error::{Error, Result, require};
use crate::stats;
use crate::torch::cxx::{Flags, Geometry};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

/// The result's types, by the numbers that `_quantized_conv.py` gives them.
const RESULTS: [DType; 8] =
    [DType::E4m3, DType::E5m2, DType::I8, DType::U8, DType::I32, DType::Bf16, DType::F16, DType::F32];

arguments! {
    pub struct QuantizedConv {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        residual: Option<Tensor>,
        scale: Option<Tensor>,
        weight_zero_points: Option<Tensor>,
        amax: Option<Tensor>,
        geometry: Geometry,
        padding: Padding,
        alpha: f64,
        beta: f64,
        function: Function,
        is_residual_last: bool,
        /// Those of the input, the weight and the output.
        zero_points: Vec<i64>,
        output_scale: f64,
        result: i64,
        channels_last: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for QuantizedConv {
    const SCHEMA: &CStr =
        c"quantized_conv(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? scale, \
        Tensor? weight_zero_points, Tensor(a!)? amax, int[] stride, int[] padding, int[] dilation, bool transposed, \
        int[] output_padding, int groups, int[] sides, int padding_mode, float alpha, float beta, int activation, \
        float? slope, bool is_residual_last, int[] zero_points, float output_scale, int result, bool channels_last) \
        -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for QuantizedConv {
    const NAME: &CStr = c"quantized_conv";
    /// The second is empty. Inductor fails on a lone result if an operand that could be overwritten is absent.
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let layer = self.layer()?;
        let epilogue = Epilogue {
            alpha: self.alpha,
            beta: if self.residual.is_some() { self.beta } else { 0.0 },
            residual: self.residual.as_ref(),
            is_residual_last: self.is_residual_last,
            scale: self.scale.as_ref(),
            bias: self.bias.as_ref(),
            activation: self.function.activation()?,
            slope: self.function.slope,
            output_scale: self.output_scale,
            filter_zero_points: self.weight_zero_points.as_ref(),
            amax: self.amax.as_ref(),
            ..Epilogue::PLAIN
        };
        let sources = [&self.input, &self.weight].map(Source::new);
        let output = Planned::new(&layer, epilogue.task(), sources.each_ref(), Flags::current())?.run(&epilogue)?;
        stats::count_call();
        Ok([output, Tensor::no_bytes(self.input.location()?)?])
    }
}

impl QuantizedConv {
    fn layer(&self) -> Result<Layer> {
        let Self { input, weight, zero_points, result, .. } = self;
        let [Ok(dtype), Ok(filter_dtype)] = [input, weight].map(Tensor::any_dtype) else {
            return Err(Error::Declined(
                "the input and the weight must be int8, uint8, float8_e4m3fn or float8_e5m2".into(),
            ));
        };
        require!(dtype.size() == 1, "the input is {dtype}, but must have 8 bits");
        if let Some(by_channel) = &self.weight_zero_points {
            by_channel.require_like("vector of zero points", filter_dtype, input.location()?)?;
        }
        let narrowed = Vec::from_iter(zero_points.iter().map_while(|&value| i32::try_from(value).ok()));
        let zero_points = narrowed
            .try_into()
            .map_err(|_| Error::Declined(format!("the zero points {zero_points:?} do not fit their types")))?;

        let layout = if self.channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let mut layer =
            Layer::of_types([dtype, filter_dtype], input, weight, &self.geometry, |_| layout)?.padded(&self.padding)?;
        layer.result_dtype =
            *RESULTS.get(*result as usize).ok_or_else(|| Error::Declined(format!("there is no type {result}")))?;
        layer.quantization = Some(Quantization {
            filter_dtype,
            zero_points,
            has_channel_zero_points: self.weight_zero_points.is_some(),
        });
        Ok(layer)
    }
}

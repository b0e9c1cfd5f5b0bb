//! `warpweft::conv`, a forward pass with the whole epilogue, and the form in which compiled graphs call it.

use std::ffi::CStr;

use warpweft::{DType, Layout};

use super::layer::{Layer, Padding};
use super::packed::Packed;
use super::plan::{Epilogue, Planned};
use super::problem::Source;
use crate::activation::Function;
use crate::error::Result;
use crate::stats;
use crate::torch::cxx::{Flags, Geometry};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::{Argument, arguments};
use crate::torch::tensor::Tensor;

arguments! {
    /// Its second result is the activation's input or, unless it saves that, empty.
    pub struct FusedConv {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        residual: Option<Tensor>,
        scale: Option<Tensor>,
        geometry: Geometry,
        padding: Padding,
        alpha: f64,
        beta: f64,
        function: Function,
        is_residual_last: bool,
        saves_pre_activation: bool,
        is_output_f32: bool,
        channels_last: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for FusedConv {
    const SCHEMA: &CStr = c"conv(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? scale, \
        int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, int[] sides, \
        int padding_mode, float alpha, float beta, int activation, float? slope, bool is_residual_last, \
        bool saves_pre_activation, bool is_output_f32, bool channels_last) -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for FusedConv {
    const NAME: &CStr = c"conv";
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let (output, saved) = self.run_with(|planned| Ok(planned))?;
        let saved = saved.map_or_else(|| Tensor::empty(&[0], &[1], output.dtype()?, output.location()?), Ok)?;
        Ok([output, saved])
    }
}

arguments! {
    pub struct PackedConv {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        residual: Option<Tensor>,
        scale: Option<Tensor>,
        options: Packed,
    }
}

/// The same call with its options in one list. Its second result is undefined in place of empty.
pub struct CompiledConv(FusedConv);

impl Argument for CompiledConv {
    const WORDS: usize = PackedConv::WORDS;

    unsafe fn take(words: &[u64]) -> Self {
        // SAFETY: the caller's contract.
        let PackedConv { input, weight, bias, residual, scale, options } = unsafe { PackedConv::take(words) };
        let Packed { geometry, function, is_residual_last, saves_pre_activation, channels_last } = options;
        Self(FusedConv {
            input,
            weight,
            bias,
            residual,
            scale,
            geometry,
            padding: Padding::default(),
            alpha: 1.0,
            beta: 1.0,
            function,
            is_residual_last,
            saves_pre_activation,
            is_output_f32: false,
            channels_last,
        })
    }
}

// SAFETY: the schema lists the fields of `PackedConv`, in order.
unsafe impl CustomOperator for CompiledConv {
    const SCHEMA: &CStr = c"conv(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? scale, \
        int[] options, float? slope) -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for CompiledConv {
    const NAME: &CStr = c"conv";
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let (output, saved) = self.0.run_with(|planned| planned.unless_slow())?;
        Ok([output, saved.unwrap_or_else(Tensor::undefined)])
    }
}

impl FusedConv {
    /// Runs the plan, if `accept` does not decline it. Returns the output, and the activation's input if it saves that.
    fn run_with(&self, accept: impl FnOnce(Planned<'_>) -> Result<Planned<'_>>) -> Result<(Tensor, Option<Tensor>)> {
        let &Self { ref input, ref weight, alpha, beta, is_residual_last, saves_pre_activation, .. } = self;
        let layout = if self.channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let mut layer = Layer::new(input, weight, &self.geometry, |_| layout)?.padded(&self.padding)?;
        layer.result_dtype = if self.is_output_f32 { DType::F32 } else { layer.dtype };
        let epilogue = Epilogue {
            alpha,
            beta: if self.residual.is_some() { beta } else { 0.0 },
            residual: self.residual.as_ref(),
            is_residual_last,
            scale: self.scale.as_ref(),
            bias: self.bias.as_ref(),
            activation: self.function.activation()?,
            slope: self.function.slope,
            saves_pre_activation,
            ..Epilogue::PLAIN
        };
        let sources = [input, weight].map(Source::new);
        let planned = accept(Planned::new(&layer, epilogue.task(), sources.each_ref(), Flags::current())?)?;
        planned.run_saving(&epilogue).inspect(|_| stats::count_call())
    }
}

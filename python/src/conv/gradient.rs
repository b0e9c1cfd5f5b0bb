//! `warpweft::conv_gradient`: a gradient of a layer whose padding PyTorch's own operators cannot describe.

use std::ffi::CStr;

use warpweft::{Layout, Pass};

use super::layer::{Layer, Padding};
use super::plan::{Epilogue, Planned};
use super::problem::{Source, Task};
use crate::error::Result;
use crate::stats;
use crate::torch::cxx::{Flags, Geometry};
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

arguments! {
    /// Of the operand whose gradient it computes, only the shape is used.
    pub struct ConvGradient {
        gradient: Tensor,
        input: Tensor,
        weight: Tensor,
        geometry: Geometry,
        padding: Padding,
        channels_last: bool,
        is_of_weight: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for ConvGradient {
    const SCHEMA: &CStr = c"conv_gradient(Tensor gradient, Tensor input, Tensor weight, int[] stride, int[] padding, \
        int[] dilation, bool transposed, int[] output_padding, int groups, int[] sides, int padding_mode, \
        bool channels_last, bool is_of_weight) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for ConvGradient {
    const NAME: &CStr = c"conv_gradient";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let Self { gradient, input, weight, .. } = self;
        let layout = if self.channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        let layer = Layer::new(input, weight, &self.geometry, |_| layout)?.padded(&self.padding)?;
        let (pass, sources) =
            if self.is_of_weight { (Pass::Filter, [input, gradient]) } else { (Pass::Data, [gradient, weight]) };
        let sources = sources.map(Source::new);
        let result =
            Planned::new(&layer, Task::plain(pass), sources.each_ref(), Flags::current())?.run(&Epilogue::PLAIN)?;
        stats::count_call();
        Ok(result)
    }
}

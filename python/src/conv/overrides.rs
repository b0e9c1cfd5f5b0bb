//! The kernels that take the place of PyTorch's own, and hand back what they cannot take.
//!
//! Every convolution function reaches `aten::convolution`, which adds the cuDNN flags and calls `aten::_convolution`.
//! The override is of the second, because `torch.jit.trace` records only that one, and traced models call it directly.

use std::ffi::CStr;

use warpweft::Pass;

use super::layer::Layer;
use super::layout;
use super::plan::{Epilogue, Planned};
use super::problem::{Source, Task};
use crate::error::{Result, require};
use crate::stats::{self, by_axis};
use crate::torch::cxx::{self, Flags, Geometry, OutputMask};
use crate::torch::library::{Library, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

/// Overrides convolution under a dispatch `key`, until the result is dropped.
pub fn register(key: &CStr) -> Result<Library> {
    Library::of_kernels(c"aten", key)?.implement::<Forward>()?.implement::<Backward>()
}

arguments! {
    pub struct Forward {
        input: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        geometry: Geometry,
        flags: Flags,
    }
}

// SAFETY: the fields are the arguments of `aten::_convolution`, which returns one tensor.
unsafe impl Operator for Forward {
    const NAME: &CStr = c"_convolution";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let Self { input, weight, bias, geometry, flags } = self;
        let layer = layer([input, weight], geometry, *flags)?;
        let epilogue = Epilogue { bias: bias.as_ref().filter(|bias| bias.is_defined()), ..Epilogue::PLAIN };
        // PyTorch's operator takes no other kind of bias.
        epilogue.bias.map(|bias| layer.require("bias", bias, &[layer.output_channels()])).transpose()?;
        let sources = [input, weight].map(Source::new);
        let output = plan(&layer, epilogue.task(), sources.each_ref(), *flags)?.run(&epilogue)?;
        stats::count_call();
        Ok(output)
    }

    fn fall_back(&self, reason: String) -> Result<Tensor> {
        let Self { input, weight, bias, geometry, flags } = self;
        let output = cxx::convolution([input, weight], bias.as_ref(), geometry, *flags);
        count_fallback("forward", [input, weight], reason);
        Ok(output)
    }
}

arguments! {
    pub struct Backward {
        gradient: Tensor,
        input: Tensor,
        weight: Tensor,
        bias_shape: Option<Vec<i64>>,
        geometry: Geometry,
        output_mask: OutputMask,
    }
}

// SAFETY: the fields are the arguments of `aten::convolution_backward`, which returns three tensors.
unsafe impl Operator for Backward {
    const NAME: &CStr = c"convolution_backward";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        let (Self { gradient, input, weight, geometry, .. }, flags) = (self, Flags::current());
        let layer = layer([input, weight], geometry, flags)?;
        require!(
            geometry.transposed || geometry.output_padding.iter().all(|&padding| padding == 0),
            "only a transposed convolution has output padding"
        );
        let [gradient, input, weight] = &[gradient, input, weight].map(Source::new);
        let [of_input, of_weight, of_bias] = self.output_mask.wanted()?;

        // All passes are planned before any runs, so that a call that falls back has launched nothing.
        let plan = |is_wanted: bool, task, sources| is_wanted.then(|| plan(&layer, task, sources, flags)).transpose();
        let passes = [
            plan(of_input, Task::plain(Pass::Data), [gradient, weight])?,
            plan(of_weight, Task::plain(Pass::Filter), [input, gradient])?,
            plan(of_bias, Task::BiasGradient, [gradient; 2])?,
        ];
        let run = |i: usize| passes[i].as_ref().map_or_else(|| Ok(Tensor::undefined()), |it| it.run(&Epilogue::PLAIN));
        let gradients = [run(0)?, run(1)?, run(2)?];
        stats::count_call();
        Ok(gradients)
    }

    fn fall_back(&self, reason: String) -> Result<[Tensor; 3]> {
        let Self { gradient, input, weight, bias_shape, geometry, .. } = self;
        let gradients = cxx::convolution_backward(
            [gradient, input, weight],
            bias_shape.as_ref(),
            geometry,
            self.output_mask.wanted()?,
        );
        count_fallback("backward", [input, weight], reason);
        Ok(gradients)
    }
}

fn layer([input, weight]: [&Tensor; 2], geometry: &Geometry, flags: Flags) -> Result<Layer> {
    Layer::new(input, weight, geometry, |dtype| layout::of_results(input, weight, dtype, geometry, flags))
}

/// Plans a task, and declines it if the plan is far slower than a large problem deserves.
fn plan<'a>(layer: &Layer, task: Task, sources: [&'a Source<'a>; 2], flags: Flags) -> Result<Planned<'a>> {
    Planned::new(layer, task, sources, flags)?.unless_slow()
}

fn count_fallback(direction: &str, [input, weight]: [&Tensor; 2], reason: String) {
    stats::count_fallback(format!("{direction} of {} * {}", by_axis(input.shape()), by_axis(weight.shape())), reason);
}

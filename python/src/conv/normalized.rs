//! `warpweft::conv_norm`: a convolution and the normalisation of its result by that result's own statistics.

use std::ffi::CStr;
use std::sync::Arc;

use warpweft::{ConvNorm, ConvNormPlan, ConvOperands, DType, Norm, NormPass, Untyped};

use super::layer::Layer;
use super::packed::Packed;
use super::plan::Epilogue;
use super::problem::{Problem, Source};
use crate::cache::Plans;
use crate::error::{Error, Result};
use crate::norm::call::{self, Call};
use crate::norm::layout::Order;
use crate::stats::{self, Tally};
use crate::torch::cxx::Flags;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;
use crate::tuning;

static PLANS: Plans<(Problem, Norm, DType), Plan> = Plans::new();

struct Plan {
    kernels: ConvNormPlan<Untyped>,
    warning: Option<String>,
    /// The statistics list the two layers apart, as they would without fusion.
    tallies: [Arc<Tally>; 2],
}

arguments! {
    /// Its results are the output, the convolution's result, and the saved statistics. The options' activation follows the
    /// normalisation. A plan is slow if it is far slower than a large problem deserves.
    pub struct Normalized {
        input: Tensor,
        filter: Tensor,
        conv_bias: Option<Tensor>,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        residual: Option<Tensor>,
        running_mean: Option<Tensor>,
        running_variance: Option<Tensor>,
        options: Packed,
        groups: Option<i64>,
        epsilon: f64,
        momentum: f64,
        declines_if_slow: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Normalized {
    const SCHEMA: &CStr =
        c"conv_norm(Tensor input, Tensor conv_weight, Tensor? conv_bias, Tensor? weight, Tensor? bias, \
        Tensor? residual, Tensor(a!)? running_mean, Tensor(b!)? running_var, int[] options, float? slope, int? groups, \
        float eps, float momentum, bool declines_if_slow) -> (Tensor, Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Normalized {
    const NAME: &CStr = c"conv_norm";
    type Results = [Tensor; 4];

    fn run(&self) -> Result<[Tensor; 4]> {
        let Self { input, filter, options, .. } = self;
        let layer = Layer::new(input, filter, &options.geometry, |_| options.layout())?;
        let ([.., shape], location) = (layer.shapes()?, layer.place.location());
        let convolved = Tensor::empty(&shape, &layer.packed_strides(&shape), layer.dtype, location)?;
        let (mut call, [output, mean, inverse_deviation]) = self.norm(&convolved)?;

        let (sources, conv_bias) = ([input, filter].map(Source::new), self.conv_bias.as_ref());
        conv_bias.map(|bias| layer.require("bias", bias, &[layer.output_channels()])).transpose()?;
        let task = Epilogue { bias: conv_bias, ..Epilogue::PLAIN }.task();
        let problem = Problem::new(&layer, task, sources.each_ref(), Flags::current())?;
        let [first, second] = [0, 1].map(|i| sources[i].address(&layer, problem.copies[i]));
        let plan = PLANS.get((problem, call.description(), call.dtypes[1]), |key| Plan::new(key, &call))?;
        if let Some(warning) = plan.warning.as_ref().filter(|_| self.declines_if_slow) {
            return Err(Error::Declined(warning.clone()));
        }

        let (mut conv, conv_bias) =
            (ConvOperands::new(first?, second?, convolved.address()), conv_bias.map(Source::new));
        conv.bias = conv_bias.as_ref().map_or(Ok(0), |it| it.address(&layer, !it.given.has_strides(&[1])))?;
        let scratch = Tensor::workspace(plan.kernels.workspace_bytes(), location)?;
        conv.workspace = scratch.as_ref().map_or(0, Tensor::address);
        call.operands.workspace = conv.workspace;
        // SAFETY: each tensor has been checked or made, and the schema lets it write the running statistics. PyTorch reuses
        // memory in the order of the current stream, so all of it outlasts the run.
        unsafe { plan.kernels.run_raw(layer.place.current_stream()?, &conv, &call.operands) }?;
        for tally in &plan.tallies {
            tally.count_run();
            stats::count_call();
        }
        drop(call);
        Ok([output, convolved, mean, inverse_deviation])
    }
}

impl Normalized {
    /// The normalisation's call, and its results.
    fn norm<'a>(&'a self, input: &'a Tensor) -> Result<(Call<'a>, [Tensor; 3])> {
        let &Self { ref options, groups, epsilon, .. } = self;
        let [weight, bias, residual, running @ ..] =
            [&self.weight, &self.bias, &self.residual, &self.running_mean, &self.running_variance].map(Option::as_ref);
        let order = Order::packed(input.shape().len(), options.channels_last);
        let layer = call::Layer { input, weight, bias, running, groups, is_training: true, epsilon, order };
        let mut call = Call::new(layer, NormPass::Forward)?.activated(&options.function)?;
        let results = call.fused_results(residual, options.is_residual_last, self.momentum)?;
        Ok((call, results))
    }
}

impl Plan {
    fn new((problem, norm, parameter_dtype): &(Problem, Norm, DType), call: &Call<'_>) -> Result<Self> {
        let (both, Layer { place, dtype, .. }) = (ConvNorm::new(problem.description(), norm.clone()), &problem.layer);
        let mut kernels = both.plan_untyped(*dtype, *parameter_dtype, &place.device()?)?;
        let warning = kernels.warning();
        let is_tuned = problem.is_tuned && warning.is_none();
        if is_tuned {
            kernels = tuning::fastest(both.rank(*dtype, *parameter_dtype, &place.device()?)?, *place)?.plan()?;
        }
        let name = format!("{kernels}{}", if is_tuned { ", tuned" } else { "" });
        Ok(Self {
            kernels,
            warning,
            tallies: [problem.to_string(), call.to_string()].map(|layer| Tally::new(layer, name.clone())),
        })
    }
}

//! `pre_activation_gradient`, for compiled graphs: a data gradient that goes on through the activation of the layer before.

use std::ffi::CStr;
use std::sync::Arc;

use warpweft::{Activation, ActivationOperands, Pass, PreActivationPlan, Untyped};

use super::layer::Layer;
use super::layout::Axes;
use super::packed::Packed;
use super::problem::{Problem, Source, Task};
use crate::cache::Plans;
use crate::error::{Error, Result};
use crate::stats::{self, Tally};
use crate::torch::cxx::Flags;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

/// With each plan go the shape of the output's gradient, and its line of the statistics.
type Plan = (PreActivationPlan<Untyped>, Axes, Arc<Tally>);

static PLANS: Plans<(Problem, Activation), Plan> = Plans::new();

arguments! {
    /// The convolution's input is the output of the options' activation. The results are the gradients of that activation's
    /// input and of the bias before it, which is undefined if there is none.
    pub struct PreActivationGradient {
        gradient: Tensor,
        input: Tensor,
        weight: Tensor,
        options: Packed,
        has_bias: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for PreActivationGradient {
    const SCHEMA: &CStr = c"pre_activation_gradient(Tensor gradient, Tensor input, Tensor weight, int[] options, \
        float? slope, bool has_bias) -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for PreActivationGradient {
    const NAME: &CStr = c"pre_activation_gradient";
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let Self { gradient, input, weight, options, .. } = self;
        let (layer, activation) =
            (Layer::new(input, weight, &options.geometry, |_| options.layout())?, options.function.activation()?);
        let (sources, saved) = ([gradient, weight].map(Source::new), Source::new(input));
        let problem = Problem::new(&layer, Task::plain(Pass::Data), sources.each_ref(), Flags::current())?;
        let copies = problem.copies;
        let (plan, output_shape, tally) = &*PLANS.get((problem, activation), plan)?;
        layer.require("output's gradient", gradient, output_shape)?;

        let (shape, location) = (input.shape(), layer.place.location());
        let result = Tensor::empty(shape, &layer.packed_strides(shape), layer.dtype, location)?;
        let bias = self.has_bias.then(|| Tensor::empty(&shape[1..2], &[1], layer.dtype, location)).transpose()?;
        let scratch = Tensor::workspace(plan.workspace_bytes(), location)?;
        let (gradient, filter) = (sources[0].address(&layer, copies[0])?, sources[1].address(&layer, copies[1])?);
        let mut operands = ActivationOperands::new(
            activation,
            saved.address(&layer, !layer.is_packed(input))?,
            gradient,
            result.address(),
        );
        (operands.slope, operands.is_output_saved) = (options.function.slope, true);
        operands.sums.bias = bias.as_ref().map_or(0, Tensor::address);
        operands.sums.workspace = scratch.as_ref().map_or(0, Tensor::address);
        // SAFETY: every tensor is on the plan's device, with the planned type, shape and strides, and those that it writes
        // are new. PyTorch reuses memory in the order of the current stream, so all of it outlasts the run.
        unsafe { plan.run_raw(layer.place.current_stream()?, filter, &operands) }?;
        tally.count_run();
        stats::count_call();
        Ok([result, bias.unwrap_or_else(Tensor::undefined)])
    }
}

/// It declines one that is far slower than a large problem deserves.
fn plan((problem, activation): &(Problem, Activation)) -> Result<Plan> {
    let (layer, dtype) = (&problem.layer, problem.layer.dtype);
    let [.., output_shape] = layer.shapes()?;
    let plan =
        problem.description().pre_activation_gradient_untyped(*activation, dtype, dtype, &layer.place.device()?)?;
    if let Some(warning) = plan.warning() {
        return Err(Error::Declined(warning));
    }
    let tally = Tally::new(format!("{problem}, through {activation:?}"), plan.to_string());
    Ok((plan, output_shape, tally))
}

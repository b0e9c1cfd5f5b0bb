//! Plans: making one for a problem, keeping the latest, and running one on tensors.

use std::fmt;
use std::sync::Arc;

use warpweft::{Activation, BiasOperands, BiasPlan, ConvOperands, ConvPlan, DType, Operand, Pass, Untyped};

use super::layer::Layer;
use super::layout::Axes;
use super::problem::{Problem, Source, Task};
use crate::activation::Fused;
use crate::cache::Plans;
use crate::error::{Error, Result};
use crate::stats::Tally;
use crate::torch::cxx::Flags;
use crate::torch::tensor::Tensor;
use crate::tuning;

static PLANS: Plans<Problem, Plan> = Plans::new();

enum Kernels {
    Pass(Box<ConvPlan<Untyped>>),
    BiasGradient(Box<BiasPlan<Untyped>>),
}

struct Plan {
    kernels: Kernels,
    layer: Layer,
    /// Which sources are copied into the layer's layout first.
    copies: [bool; 2],
    /// The shapes of the sources, and of the result.
    shapes: [Axes; 3],
    /// Says why, if it is far slower than a large problem deserves.
    warning: Option<String>,
    tally: Arc<Tally>,
}

/// The terms of `activation(alpha · scale · convolution + beta · residual + bias)`.
pub struct Epilogue<'a> {
    pub alpha: f64,
    pub beta: f64,
    pub residual: Option<&'a Tensor>,
    pub is_residual_last: bool,
    pub scale: Option<&'a Tensor>,
    /// A vector, or a matrix with a row for each image.
    pub bias: Option<&'a Tensor>,
    pub activation: Activation,
    pub slope: Option<f64>,
    pub saves_pre_activation: bool,
    /// Only operands of 8 bits have the rest.
    pub output_scale: f64,
    pub filter_zero_points: Option<&'a Tensor>,
    /// One f32, which is raised to the results' largest magnitude.
    pub amax: Option<&'a Tensor>,
}

impl Epilogue<'_> {
    pub const PLAIN: Self = Self {
        alpha: 1.0,
        beta: 0.0,
        residual: None,
        is_residual_last: false,
        scale: None,
        bias: None,
        activation: Activation::Identity,
        slope: None,
        saves_pre_activation: false,
        output_scale: 1.0,
        filter_zero_points: None,
        amax: None,
    };

    /// The forward pass with these terms.
    pub fn task(&self) -> Task {
        let mut kind = warpweft::EpilogueKind::new().activation(self.activation);
        kind = if self.alpha == 1.0 { kind } else { kind.alpha() };
        kind = if self.residual.is_some() { kind.residual() } else { kind };
        kind = if self.residual.is_some() && self.is_residual_last { kind.residual_last() } else { kind };
        kind = if self.scale.is_some() { kind.scale() } else { kind };
        kind = if self.is_bias_per_image() { kind.bias_per_image() } else { kind };
        kind = if self.saves_pre_activation { kind.pre_activation() } else { kind };
        let (has_scale, has_residual) = (self.scale.is_some(), self.residual.is_some());
        let fused = Fused { has_scale, has_residual, activation: self.activation };
        Task::Pass(Pass::Forward, if self.bias.is_some() { kind.bias() } else { kind }, fused)
    }

    fn is_bias_per_image(&self) -> bool {
        self.bias.is_some_and(|bias| bias.shape().len() == 2)
    }
}

/// A plan, and the sources whose strides and alignments it was made for.
pub struct Planned<'a> {
    plan: Arc<Plan>,
    sources: [&'a Source<'a>; 2],
}

impl<'a> Planned<'a> {
    pub fn new(layer: &Layer, task: Task, sources: [&'a Source<'a>; 2], flags: Flags) -> Result<Self> {
        let plan = PLANS.get(Problem::new(layer, task, sources, flags)?, Plan::new)?;
        for ((source, shape), operand) in sources.iter().zip(&plan.shapes).zip(task.sources()) {
            // The layer was made from the input and the weight.
            if operand == Operand::Output {
                layer.require("output's gradient", source.given, shape)?;
            }
        }
        Ok(Self { plan, sources })
    }

    /// Declines the task if its plan is far slower than a large problem deserves.
    pub fn unless_slow(self) -> Result<Self> {
        self.plan.warning.clone().map_or(Ok(self), |warning| Err(Error::Declined(warning)))
    }

    /// Enqueues the task on the current stream, and returns its result. Only a forward pass takes an `epilogue`.
    pub fn run(&self, epilogue: &Epilogue<'_>) -> Result<Tensor> {
        self.run_saving(epilogue).map(|(result, _)| result)
    }

    /// The same, and the activation's input if the epilogue saves that.
    pub fn run_saving(&self, epilogue: &Epilogue<'_>) -> Result<(Tensor, Option<Tensor>)> {
        let Plan { kernels, layer, copies, shapes: [.., shape], tally, .. } = &*self.plan;
        let &Epilogue { alpha, beta, residual, scale, bias, activation, .. } = epilogue;
        let (sizes, is_bias_per_image) = ([shape[0], layer.output_channels()], epilogue.is_bias_per_image());
        let (scale, bias) = (scale.map(Source::new), bias.map(Source::new));
        let term = |name, source: Option<&Source<'_>>, shape: &[usize]| -> Result<_> {
            let Some(source @ &Source { given, .. }) = source else { return Ok((0, None)) };
            // Planned runs of 8-bit operands check the types of their terms themselves.
            let own = match layer.quantization {
                Some(_) => Some(given.any_dtype()?),
                None => (layer.result_dtype.size() == 2 && given.dtype()? == DType::F32).then_some(DType::F32),
            };
            layer.require_as(name, given, own.unwrap_or(layer.result_dtype), shape)?;
            let is_copied = !given.has_strides(&layer.packed_strides(shape));
            Ok((source.address(layer, is_copied)?, own))
        };
        let zero_points = epilogue.filter_zero_points.map(Source::new);
        let (filter_zero_points, _) = term("vector of zero points", zero_points.as_ref(), &sizes[1..])?;
        epilogue.amax.map(|amax| layer.require_as("amax", amax, DType::F32, &[])).transpose()?;
        let scale = term("scale", scale.as_ref(), &sizes[1..])?;
        let bias = term("bias", bias.as_ref(), &sizes[usize::from(!is_bias_per_image)..])?;
        residual.map(|residual| layer.require_as("residual", residual, layer.result_dtype, shape)).transpose()?;

        let residual = residual.map(Source::new);
        let residual = residual.as_ref().map_or(Ok(0), |it| it.address(layer, !layer.is_packed(it.given)))?;
        let (first, second) = (self.sources[0].address(layer, copies[0])?, self.sources[1].address(layer, copies[1])?);

        let (location, stream) = (layer.place.location(), layer.place.current_stream()?);
        let empty = || Tensor::empty(shape, &layer.packed_strides(shape), layer.result_dtype, location);
        let (result, saved) = (empty()?, epilogue.saves_pre_activation.then(empty).transpose()?);
        let scratch = Tensor::workspace(kernels.workspace_bytes(), location)?;
        let workspace = scratch.as_ref().map_or(0, Tensor::address);
        // SAFETY: every tensor is on the plan's device, with the planned type, shape and strides. The results and the
        // workspace are new. PyTorch reuses memory in the order of the current stream, so all of it outlasts the run.
        unsafe {
            match kernels {
                Kernels::Pass(plan) => {
                    let mut operands = ConvOperands::new(first, second, result.address());
                    (operands.workspace, operands.slope) = (workspace, epilogue.slope);
                    (operands.residual, operands.is_residual_last) = (residual, epilogue.is_residual_last);
                    (operands.scale, operands.scale_dtype) = scale;
                    ((operands.bias, operands.bias_dtype), operands.is_bias_per_image) = (bias, is_bias_per_image);
                    operands.pre_activation = saved.as_ref().map_or(0, Tensor::address);
                    (operands.alpha, operands.beta, operands.activation) = (alpha, beta, activation);
                    (operands.output_scale, operands.filter_zero_points) = (epilogue.output_scale, filter_zero_points);
                    operands.amax = epilogue.amax.map_or(0, Tensor::address);
                    plan.run_raw(stream, &operands)
                }
                Kernels::BiasGradient(plan) => {
                    let mut operands = BiasOperands::new(first, result.address());
                    operands.workspace = workspace;
                    plan.run_raw(stream, &operands)
                }
            }
        }?;
        tally.count_run();
        Ok((result, saved))
    }
}

impl Kernels {
    fn workspace_bytes(&self) -> usize {
        match self {
            Self::Pass(plan) => plan.workspace_bytes(),
            Self::BiasGradient(plan) => plan.workspace_bytes(),
        }
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pass(plan) if plan.candidate().measured_time().is_some() => write!(f, "{plan}, tuned"),
            Self::Pass(plan) => plan.fmt(f),
            Self::BiasGradient(_) => f.write_str("channel_sum"),
        }
    }
}

impl Plan {
    fn new(problem: &Problem) -> Result<Self> {
        let &Problem { ref layer, task, copies, .. } = problem;
        let (shapes, conv, device, dtype) =
            (layer.shapes()?, problem.description(), layer.place.device()?, layer.dtype);
        let shape_of = |operand: Operand| shapes[operand as usize].clone();
        let (kernels, result, warning) = match task {
            Task::Pass(pass, ..) => {
                let mut plan = conv.plan_untyped(pass, dtype, layer.result_dtype, &device)?;
                let warning = plan.warning();
                if problem.is_tuned && warning.is_none() {
                    plan =
                        tuning::fastest(conv.rank(pass, dtype, layer.result_dtype, &device)?, layer.place)?.plan()?;
                }
                (Kernels::Pass(Box::new(plan)), shape_of(pass.operands()[2]), warning)
            }
            Task::BiasGradient => {
                let plan = conv.bias_gradient_untyped(dtype, dtype, &device)?;
                (Kernels::BiasGradient(Box::new(plan)), Axes::from_iter([layer.output_channels()]), None)
            }
        };
        let copied = if copies.contains(&true) { "a copy, then " } else { "" };
        let tally = Tally::new(problem.to_string(), format!("{copied}{kernels}"));
        let [first, second] = task.sources().map(shape_of);
        Ok(Self { kernels, layer: layer.clone(), copies, shapes: [first, second, result], warning, tally })
    }
}

//! One pass of a layer, from its plan to its report.

use anyhow::Result;
use warpweft::reference::{Convolution, Expected};
use warpweft::{
    Algorithm, BiasPlan, Buffer, ConvCandidate, ConvEpilogue, Derivative, Device, Element, Operand, Pass,
    PreActivationPlan, Precision, Ranking,
};

use super::dtypes::Quantization;
use super::operands::{HostTerm, Tensors, Term};
use super::problem::Problem;
use crate::activation::Activation;
use crate::expect::Theirs;
use crate::options::Options;
use crate::report::{self, Report};
use crate::tensor::Tensor;
use crate::trial::{Outcome, Output, Trial};
use crate::{memory, transfer, tuning};

/// A pass that is planned and, unless this is a dry run, known to fit in memory. It reads `T` and writes `V`.
pub struct Job<T, V = T> {
    report: Report<Problem>,
    device: Device,
    precision: Precision,
    choice: Choice<T, V>,
}

/// Enqueues a pass, given its result.
type Run<'a, V> = dyn Fn(&mut Buffer<V>) -> warpweft::Result<()> + 'a;
/// The reference's sum, given its logical index.
type Sums<'a> = dyn Fn(usize) -> Expected + Sync + 'a;

enum Choice<T, V> {
    Convolution(Pass, Ranking<ConvCandidate>),
    Bias(Box<BiasPlan<T, V>>),
    /// `V` is `T`.
    Through(Activation, Box<PreActivationPlan<V>>),
}

impl<T: Element, V: Element> Job<T, V> {
    /// It also tunes, if the options ask for that.
    pub fn plan(problem: Problem, options: &Options, device: &Device) -> Result<Self> {
        let mut notes = Vec::new();
        let admit =
            |workspace| if options.dry_run { Ok(()) } else { memory::admit(device, problem.bytes(), workspace) };
        let only = |kernel, algorithm: Algorithm, workspace_bytes, estimated_us| {
            let algorithm = algorithm.to_string();
            report::Plan::among(vec![report::Candidate {
                kernel,
                algorithm,
                workspace_bytes,
                estimated_us,
                measured_us: None,
            }])
        };
        let (plan, choice) = match (problem.convolution_pass(), problem.through) {
            (_, Some(activation)) => {
                let plan = problem.conv.pre_activation_gradient::<V>(activation.function(), device)?;
                admit(plan.workspace_bytes())?;
                let report = only(
                    plan.to_string(),
                    plan.algorithm(),
                    plan.workspace_bytes(),
                    1e6 * plan.estimated_time().as_secs_f64(),
                );
                (report.with_warning(plan.warning()), Choice::Through(activation, Box::new(plan)))
            }
            (Some(pass), None) => {
                let mut ranking = problem.conv.rank(pass, T::DTYPE, V::DTYPE, device)?;
                admit(ranking.best()?.workspace_bytes())?;
                tuning::tune(&mut ranking, options, device, problem.bytes(), &mut notes)?;
                let plan = report::Plan::new(&ranking, None).with_warning(ranking.best()?.warning());
                (plan, Choice::Convolution(pass, ranking))
            }
            (None, None) => {
                let plan = problem.conv.bias_gradient_mixed::<T, V>(device)?;
                admit(plan.workspace_bytes())?;
                // It has no cost model, and is bound by memory.
                let estimated_us = 1e6 * problem.work().bytes / device.peak_bandwidth();
                (
                    only("channel_sum".into(), Algorithm::Direct, plan.workspace_bytes(), estimated_us),
                    Choice::Bias(Box::new(plan)),
                )
            }
        };
        let report = Report::planned(device, problem, plan, notes);
        Ok(Self { report, device: device.clone(), precision: options.precision(), choice })
    }

    pub fn problem(&self) -> &Problem {
        &self.report.problem
    }

    /// The report of a dry run.
    pub fn into_report(self) -> Report<Problem> {
        self.report
    }

    /// Runs, checks and times the pass. The result is that of the first run.
    pub fn run<W: Element>(
        self,
        tensors: &Tensors<T, V, W>,
        theirs: Option<&Theirs>,
    ) -> Result<(Report<Problem>, Tensor<V>)> {
        let (problem, stream) = (self.problem().clone(), self.device.stream()?);
        let upload = |tensor, operand| transfer::upload(&stream, tensor, &problem.conv.strides_of(operand)?);
        let conclude = |run: &Run<V>, strides: &[usize], reference: &(dyn Fn(usize) -> _ + Sync), reference_cost| {
            let output = Output::new(&stream, &problem.result(), strides, reference_cost, reference)?;
            let trial = Trial { stream: &stream, work: problem.work() };
            let Outcome { result, verdict, speed, .. } = trial.run(output, (), |output, ()| run(output))?;
            let expect = theirs.map(|theirs| theirs.compare(&result, T::DTYPE, reference));
            Ok((Report { check: Some(verdict), expect, speed, ..self.report }, result))
        };
        match self.choice {
            Choice::Convolution(pass, ranking) => {
                let (plan, layer) = (ranking.best()?.plan()?.typed_mixed::<T, V>()?, &problem.layer);
                let [first, second, result] = pass.operands();
                let scale = tensors.scale.as_ref().filter(|_| layer.scale);
                let bias = tensors.bias.as_ref().filter(|_| layer.bias);
                let residual = tensors.residual.as_ref().filter(|_| layer.residual);

                let Quantization { output_scale, output_zero_point, .. } =
                    problem.dtypes.quantization.unwrap_or(Quantization::NONE);
                let scale_buffer = scale.map(|scale| scale.upload(&stream)).transpose()?;
                let bias_buffer = bias.map(|bias| bias.upload(&stream)).transpose()?;
                let strides = problem.conv.strides_of(result)?;
                let residual_buffer = residual.map(|it| transfer::upload(&stream, it, &strides)).transpose()?;
                let epilogue = ConvEpilogue::new().activation(layer.activation()).output_scale(output_scale);
                let epilogue = layer.slope().map_or(epilogue, |slope| epilogue.slope(slope));
                let epilogue = if layer.bias_per_image { epilogue.bias_per_image() } else { epilogue };
                let epilogue = if layer.residual_last { epilogue.residual_last() } else { epilogue };
                let epilogue = match &scale_buffer {
                    None => epilogue,
                    Some(Term::LikeResult(scale)) => epilogue.scale(scale),
                    Some(Term::F32(scale)) => epilogue.scale_f32(scale),
                    Some(Term::I32(_)) => unreachable!("a scale is a float"),
                };
                let epilogue = match &bias_buffer {
                    None => epilogue,
                    Some(Term::LikeResult(bias)) => epilogue.bias(bias),
                    Some(Term::F32(bias)) => epilogue.bias_f32(bias),
                    Some(Term::I32(bias)) => epilogue.bias_i32(bias),
                };
                let epilogue = residual_buffer.as_ref().map_or(epilogue, |it| epilogue.residual(output_scale, it));

                let (algorithm, given) = (plan.candidate().algorithm(), tensors.given(first));
                let (plan, stream, first) = (&plan, &stream, &upload(given, first)?);
                let (run, sum): (Box<Run<V>>, Box<Sums>) = if let Some(filter) = &tensors.quantized_filter {
                    let buffer = transfer::upload(stream, filter, &problem.conv.strides_of(second)?)?;
                    let sums = Convolution::quantized(&problem.conv, &given.values, &filter.values, &[])?;
                    (
                        Box::new(move |output| plan.run_quantized(stream, first, &buffer, output, None, epilogue)),
                        Box::new(move |index| sums.at(index)),
                    )
                } else {
                    let (other, buffer) = (tensors.given(second), upload(tensors.given(second), second)?);
                    let sums =
                        Convolution::new(&problem.conv, pass, [&given.values, &other.values])?.computed_by(algorithm);
                    (
                        Box::new(move |output| plan.run_fused(stream, first, &buffer, output, epilogue)),
                        Box::new(move |index| sums.at(index)),
                    )
                };
                let reference = |index: usize| {
                    let of_plane = |term: &HostTerm<V>| term.at(problem.plane_of(index));
                    let zero_point = f64::from(output_zero_point);
                    let residual = residual.map_or(0.0, |it| (it.values[index].to_f64() - zero_point) * output_scale);
                    let [before, after] = if layer.residual_last { [0.0, residual] } else { [residual, 0.0] };
                    let (is_bias_first, bias) = (matches!(bias, Some(Term::I32(_))), bias.map_or(0.0, of_plane));
                    let (sum, scale) = (sum(index).stored_as(V::DTYPE), scale.map_or(1.0, of_plane));
                    let sum = if is_bias_first {
                        sum.plus(bias).scaled(scale).plus(before)
                    } else {
                        sum.scaled(scale).plus(before).plus(bias)
                    };
                    let result = sum.activated_with_slope(layer.activation(), layer.slope()).plus(after);
                    result.scaled(output_scale.recip()).plus(zero_point)
                };
                // Winograd's bound looks at nine times as many elements.
                let cost =
                    problem.reference_cost().saturating_mul(if algorithm == Algorithm::Winograd { 10 } else { 1 });
                conclude(&run, &strides, &reference, cost)
            }
            Choice::Through(activation, plan) => {
                let [gradient, filter, saved] = [Operand::Output, Operand::Filter, Operand::Input].map(|operand| {
                    let Tensor { shape, values } = tensors.given(operand);
                    let values = shape
                        .in_memory_order(&problem.conv.strides_of(operand)?)
                        .map(|index| V::from_f64(values[index].to_f64()));
                    transfer::fill(&stream, shape.elements(), values)
                });
                let (gradient, filter, saved, slope) = (gradient?, filter?, saved?, activation.slope());
                let derivative =
                    slope.into_iter().fold(Derivative::at_input(activation.function(), &saved), Derivative::slope);
                let given = [Operand::Output, Operand::Filter].map(|operand| &*tensors.given(operand).values);
                let sums = Convolution::new(&problem.conv, Pass::Data, given)?.computed_by(plan.algorithm());
                let reference = |index: usize| {
                    let argument = tensors.given(Operand::Input).values[index].to_f64();
                    sums.at(index).through(activation.function(), slope, argument)
                };
                let run = |result: &mut Buffer<V>| plan.run(&stream, &gradient, &filter, derivative, result, None);
                conclude(
                    &run,
                    &problem.conv.strides_of(Operand::Input)?,
                    &reference,
                    problem.reference_cost().saturating_mul(10),
                )
            }
            Choice::Bias(plan) => {
                let gradient = tensors.given(Operand::Output);
                let buffer = upload(gradient, Operand::Output)?;
                let (channels, pixels) = (problem.output[1], problem.output[2..].iter().product::<usize>());
                let reference = |channel: usize| {
                    let planes = gradient.values.chunks(pixels.max(1)).skip(channel).step_by(channels);
                    Expected::dot(T::DTYPE, self.precision, planes.flatten().map(|value| (value.to_f64(), 1.0)))
                        .stored_as(V::DTYPE)
                };
                conclude(&|bias| plan.run(&stream, &buffer, bias), &[1], &reference, problem.reference_cost())
            }
        }
    }
}

//! The operands of a normalisation, and the run, the checks and the timing of its pass.

use anyhow::Result;
use warpweft::reference::{Expected, Normalization};
use warpweft::{Buffer, ConvNormCandidate, Element, NormExtras, NormOperand, NormPass, NormPlan, Stream};

use super::flags::Flags;
use super::problem::Problem;
use super::producer::Joined;
use crate::operand::{Operand, Source};
use crate::tensor::{Shape, Tensor};
use crate::trial::{Named, Outcome, Output, Trial};
use crate::{require, transfer};

/// The products that cost the reference as much as one element.
const ELEMENT_COST: usize = 256;

/// The operands whose headers have been read.
pub struct Opened {
    /// The input, any convolution's filter, the residual and the output's gradient.
    tensors: [Option<Operand>; 4],
    /// The weight, the bias, and the running mean and variance.
    parameters: [Option<Operand>; 4],
    has_random_variance: bool,
}

/// The same operands in memory. Parameters have the type of sums, as in mixed-precision training.
pub struct Loaded<T: Element> {
    tensors: [Option<Tensor<T>>; 4],
    parameters: [Option<Tensor<T::Sum>>; 4],
}

impl Opened {
    /// The `input` has at least two axes.
    pub fn new(flags: &Flags, problem: &Problem, input: Operand, filter: Option<Operand>) -> Result<Self> {
        let open = |role, source: &Option<Source>, shape: &Shape| -> Result<_> {
            let operand = source.as_ref().map(|source| Operand::open(role, source)).transpose()?;
            let own = operand.as_ref().map_or(shape, |operand| &operand.shape);
            require!(own == shape, "the {role} is {own}, but must be {shape}");
            Ok(operand)
        };
        let (shape, channels) = (&problem.input, &Shape(vec![problem.input[1]]));
        let random = (problem.pass() == NormPass::Backward).then(|| Source::Random(shape.clone()));
        let gradient = open("output's gradient", &flags.grad.clone().or(random), shape)?;
        Ok(Self {
            tensors: [Some(input), filter, open("residual", &flags.residual, shape)?, gradient],
            parameters: [
                open("weight", &flags.weight, channels)?,
                open("bias", &flags.bias, channels)?,
                open("running mean", &flags.running_mean, channels)?,
                open("running variance", &flags.running_variance, channels)?,
            ],
            has_random_variance: matches!(flags.running_variance, Some(Source::Random(_))),
        })
    }

    pub fn load<T: Element>(self, notes: &mut Vec<String>) -> Result<Loaded<T>> {
        let mut loaded = Loaded { tensors: load(self.tensors, notes)?, parameters: load(self.parameters, notes)? };
        if let Some(variance) = loaded.parameters[3].as_mut().filter(|_| self.has_random_variance) {
            variance.values.iter_mut().for_each(|it: &mut T::Sum| *it = Element::from_f64(it.to_f64() + 1.5));
        }
        Ok(loaded)
    }
}

fn load<E: Element, const N: usize>(
    operands: [Option<Operand>; N],
    notes: &mut Vec<String>,
) -> Result<[Option<Tensor<E>>; N]> {
    try_map(operands, |operand| operand.load(notes))
}

/// Applies a `function` that may fail to those that are present.
fn try_map<A, B, const N: usize>(
    all: [Option<A>; N],
    mut function: impl FnMut(A) -> Result<B>,
) -> Result<[Option<B>; N]> {
    let mut results = [const { None }; N];
    for (result, one) in results.iter_mut().zip(all) {
        *result = one.map(&mut function).transpose()?;
    }
    Ok(results)
}

/// A pass whose operands are on the device.
struct Job<'a, T: Element> {
    problem: &'a Problem,
    plan: &'a NormPlan<T, T::Sum>,
    /// If there is one, it runs in place of the plan.
    joined: Option<Joined<'a, T>>,
    stream: &'a Stream,
    strides: Vec<usize>,
    input: Buffer<T>,
    residual: Option<Buffer<T>>,
    parameters: [Option<Buffer<T::Sum>>; 4],
    exact: Normalization<'a, T, T::Sum>,
}

/// The main result is the output, or the input's gradient.
pub fn run<T: Element>(
    plan: &NormPlan<T, T::Sum>,
    with_convolution: Option<&ConvNormCandidate>,
    problem: &Problem,
    loaded: &Loaded<T>,
) -> Result<Outcome<T>> {
    let (stream, strides) = (&plan.device().stream()?, problem.norm.strides_of(NormOperand::Input)?);
    let [input, filter, residual, gradient] = loaded.tensors.each_ref().map(Option::as_ref);
    let [weight, bias, mean, variance] = loaded.parameters.each_ref().map(|it| it.as_ref().map(|it| &it.values[..]));
    let upload = |tensor| transfer::upload(stream, tensor, &strides);
    let [residual_buffer, gradient_buffer] = try_map([residual, gradient], upload)?;
    let parameters = try_map([weight, bias, mean, variance], |values| Ok(stream.upload(values)?))?;

    let input = input.expect("the input is required");
    let joined = problem.convolution.as_ref().zip(with_convolution).zip(filter);
    let joined = joined
        .map(|((producer, candidate), filter)| Joined::new(producer, candidate, [input, filter], stream))
        .transpose()?;
    let convolved = joined
        .as_ref()
        .map(|it| it.convolved(stream, extras(problem, plan, &parameters, &residual_buffer)))
        .transpose()?;
    let input = convolved.as_ref().unwrap_or(input);
    let exact = Normalization::new(&problem.norm, &input.values)?
        .parameters(weight, bias)
        .residual(residual.map(|it| &it.values[..]))
        .running_statistics(mean.zip(variance).map(Into::into))
        .output_gradient(gradient.map(|it| &it.values[..]))
        .epsilon(problem.epsilon)
        .slope(problem.activation.and_then(|it| it.slope()));
    let (input, residual) = (transfer::upload(stream, input, &strides)?, residual_buffer);
    let job = Job { problem, plan, joined, stream, strides, input, residual, parameters, exact };
    gradient_buffer.map_or_else(|| job.forward(), |gradient| job.backward(&gradient))
}

/// What a `plan` of either pass reads.
fn extras<'a, T: Element>(
    problem: &Problem,
    plan: &NormPlan<T, T::Sum>,
    [weight, bias, mean, variance]: &'a [Option<Buffer<T::Sum>>; 4],
    residual: &'a Option<Buffer<T>>,
) -> NormExtras<'a, T, T::Sum> {
    let slope = problem.activation.and_then(|it| it.slope());
    let mut extras = slope.into_iter().fold(NormExtras::new().epsilon(problem.epsilon), NormExtras::slope);
    extras = bias.iter().fold(weight.iter().fold(extras, NormExtras::weight), NormExtras::bias);
    extras = residual.iter().filter(|_| plan.uses(NormOperand::Residual)).fold(extras, NormExtras::residual);
    match (mean, variance) {
        (Some(mean), Some(variance)) if problem.inference => extras.running_statistics(mean, variance),
        _ => extras,
    }
}

impl<T: Element> Job<'_, T> {
    fn forward(&self) -> Result<Outcome<T>> {
        let Self { problem, plan, stream, exact, .. } = self;
        let saved = |name, which: usize| self.vector(name, self.groups(), move |at| exact.saved_statistics(at)[which]);
        let saved = [saved("mean", 0)?, saved("inverse_deviation", 1)?];
        let olds =
            [0, 1].map(|which| self.parameters[2 + which].as_ref().filter(|_| !problem.inference).zip(Some(which)));
        let updated = try_map(olds, |(old, which)| {
            let reference = move |at| exact.updated_statistics(at, problem.momentum)[which];
            let mut new = self.vector(["running_mean", "running_variance"][which], old.len(), reference)?;
            stream.copy(old, new.buffer())?;
            Ok(new)
        })?;
        let others = (self.joined.as_ref().map(|joined| joined.result(stream)).transpose()?, (saved, updated));
        self.trial().run(self.tensor(|at| exact.output(at))?, others, |y, (convolved, ([mean, inverse], updated))| {
            let mut extras = self.extras(plan).save_statistics(mean.buffer(), inverse.buffer());
            if let [Some(mean), Some(variance)] = updated {
                extras = extras.update_running_statistics(mean.buffer(), variance.buffer(), problem.momentum);
            }
            match self.joined.as_ref().zip(convolved.as_mut()) {
                Some((joined, convolved)) => joined.run(stream, [convolved.buffer(), y], extras),
                None => plan.run(stream, &self.input, y, extras),
            }
        })
    }

    /// A forward pass comes first, for what this one reads of it.
    fn backward(&self, gradient: &Buffer<T>) -> Result<Outcome<T>> {
        let &Self { problem, plan, stream, ref exact, .. } = self;
        let forward =
            problem.norm.plan_untyped(NormPass::Forward, T::DTYPE, T::Sum::DTYPE, plan.device())?.typed_mixed()?;
        let (mut y, mut mean, mut inverse) =
            (stream.zeros(self.input.len())?, stream.zeros(self.groups())?, stream.zeros(self.groups())?);
        forward.run(stream, &self.input, &mut y, self.extras(&forward).save_statistics(&mut mean, &mut inverse))?;

        let ([weight, bias, ..], channels) = (&self.parameters, problem.input[1]);
        let dw = weight.as_ref().map(|_| self.vector("weight_gradient", channels, |at| exact.weight_gradient(at)));
        let db = bias.as_ref().map(|_| self.vector("bias_gradient", channels, |at| exact.bias_gradient(at)));
        let dr = problem.has_residual_gradient(plan).then(|| self.tensor(|at| exact.residual_gradient(at)));
        let others = (dr.transpose()?.map(|it| Named("residual_gradient", it)), [dw.transpose()?, db.transpose()?]);
        self.trial().run(self.tensor(|at| exact.input_gradient(at))?, others, |dx, (dr, [dw, db])| {
            let mut extras = self.extras(plan);
            extras = if problem.inference { extras } else { extras.saved_statistics(&mean, &inverse) };
            extras = if plan.uses(NormOperand::Output) { extras.output(&y) } else { extras };
            extras = dr.iter_mut().map(Named::buffer).fold(extras, NormExtras::residual_gradient);
            extras = dw.iter_mut().map(Named::buffer).fold(extras, NormExtras::weight_gradient);
            extras = db.iter_mut().map(Named::buffer).fold(extras, NormExtras::bias_gradient);
            plan.run_backward(stream, &self.input, gradient, dx, extras)
        })
    }

    fn extras(&self, plan: &NormPlan<T, T::Sum>) -> NormExtras<'_, T, T::Sum> {
        extras(self.problem, plan, &self.parameters, &self.residual)
    }

    /// The means that are saved.
    fn groups(&self) -> usize {
        self.problem.groups.map_or(self.problem.input[1], |groups| self.problem.input[0] * groups)
    }

    fn trial(&self) -> Trial<'_> {
        Trial { stream: self.stream, work: self.problem.work(self.plan) }
    }

    fn tensor<'r>(&self, reference: impl Fn(usize) -> Expected + Sync + 'r) -> Result<Output<'r, T>> {
        Output::new(self.stream, &self.problem.input, &self.strides, ELEMENT_COST, reference)
    }

    /// A result with `len` sums, over the whole input between them.
    fn vector<'r>(
        &self,
        name: &'static str,
        len: usize,
        reference: impl Fn(usize) -> Expected + Sync + 'r,
    ) -> Result<Named<'r, T::Sum>> {
        let cost = ELEMENT_COST.saturating_mul(self.input.len() / len.max(1));
        Ok(Named(name, Output::new(self.stream, &Shape(vec![len]), &[1], cost, reference)?))
    }
}

//! Both passes of a normalisation, one result at a time.

use std::sync::OnceLock;

use super::{Expected, Limits, Total};
use crate::error::require;
use crate::{DType, Element, Norm, NormOperand, Result};

/// A normalisation, computed one result at a time.
///
/// Tensors are packed in logical order, whatever layout and strides the description has, and each result is asked for by
/// its index in that order. A *group* is the values that share a mean: a channel or, in group normalisation, a group of
/// one image. A weight that is not set is ones, and any other tensor zeros. Set all before asking for a result.
#[derive(Clone, Debug)]
pub struct Normalization<'a, T, V = T> {
    norm: Norm,
    input: &'a [T],
    weight: Option<&'a [V]>,
    bias: Option<&'a [V]>,
    residual: Option<&'a [T]>,
    running: Option<[&'a [V]; 2]>,
    output_gradient: Option<&'a [T]>,
    epsilon: f64,
    slope: Option<f64>,
    /// Each group's mean and inverse deviation, once found.
    statistics: Vec<OnceLock<[Inexact; 2]>>,
    /// Each group's means of `weight · gradient` and of that times the normalised input, once found.
    gradient_means: Vec<OnceLock<[Inexact; 2]>>,
}

/// An exact value, and the most that a kernel's may differ from it.
#[derive(Clone, Copy, Debug)]
struct Inexact {
    value: f64,
    error: f64,
}

impl Inexact {
    fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    fn times(self, other: Self) -> Self {
        let error = self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        Self { value: self.value * other.value, error }
    }
}

impl<'a, T: Element, V: Element> Normalization<'a, T, V> {
    /// With an epsilon of 1e-5.
    ///
    /// # Errors
    ///
    /// If the description is illegal, or the input has the wrong length.
    pub fn new(norm: &Norm, input: &'a [T]) -> Result<Self> {
        norm.strides_of(NormOperand::Input)?;
        let (len, needed, channels) = (input.len(), norm.shape.iter().product::<usize>(), norm.shape[1]);
        require!(len == needed, "the input has {len} elements, but must have {needed}");
        let groups = norm.groups.unwrap_or(1);
        require!(groups > 0 && channels.is_multiple_of(groups), "{groups} groups do not divide {channels} channels");
        let unknown =
            vec![OnceLock::new(); norm.groups.map_or(channels, |groups| norm.shape[0] * groups.min(channels))];
        Ok(Self {
            norm: norm.clone(),
            input,
            weight: None,
            bias: None,
            residual: None,
            running: None,
            output_gradient: None,
            epsilon: 1e-5,
            slope: None,
            statistics: unknown.clone(),
            gradient_means: unknown,
        })
    }

    /// The same, with a weight and a bias.
    #[must_use]
    pub fn parameters(self, weight: Option<&'a [V]>, bias: Option<&'a [V]>) -> Self {
        Self { weight, bias, ..self }
    }

    /// The same, with the residual that the description has.
    #[must_use]
    pub fn residual(self, residual: Option<&'a [T]>) -> Self {
        Self { residual, ..self }
    }

    /// The same, with the running mean and variance from before the run.
    #[must_use]
    pub fn running_statistics(self, running: Option<[&'a [V]; 2]>) -> Self {
        Self { running, ..self }
    }

    /// The same, with the gradient that a backward pass is given.
    #[must_use]
    pub fn output_gradient(self, output_gradient: Option<&'a [T]>) -> Self {
        Self { output_gradient, ..self }
    }

    /// The same, with another epsilon.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The same, with a slope for leaky ReLU or ELU.
    #[must_use]
    pub fn slope(self, slope: Option<f64>) -> Self {
        Self { slope, ..self }
    }

    /// An element of the output.
    pub fn output(&self, index: usize) -> Expected {
        let activated = self.argument(index).activated_with_slope(self.norm.activation, self.slope);
        activated.plus(if self.norm.is_residual_last { element(self.residual, index, 0.0) } else { 0.0 })
    }

    /// The mean and the inverse deviation of a group, as they are saved.
    pub fn saved_statistics(&self, group: usize) -> [Expected; 2] {
        self.statistics(group).map(|statistic| Self::expected(statistic, T::Sum::DTYPE))
    }

    /// The running mean and variance of a channel, after a forward pass in training with this `momentum`.
    pub fn updated_statistics(&self, channel: usize, momentum: f64) -> [Expected; 2] {
        let ([mean, variance], count) = (self.moments(channel), self.members(channel).count() as f64);
        let latest = [mean, variance.times(Inexact::exact(count / (count - 1.0)))];
        [0, 1].map(|i| {
            let old = element(self.running.map(|running| running[i]), channel, 0.0);
            let terms = [latest[i].times(Inexact::exact(momentum)), Inexact::exact((1.0 - momentum) * old)];
            Self::expected(Self::sum(terms), V::DTYPE)
        })
    }

    /// An element of the input's gradient.
    pub fn input_gradient(&self, index: usize) -> Expected {
        let group = self.group_of(index);
        let mut terms = vec![self.weighted_gradient(index)];
        if !self.norm.is_inference {
            let [plain, projected] = self.gradient_means(group).map(|mean| mean.times(Inexact::exact(-1.0)));
            terms.extend([plain, projected.times(self.normalized(index))]);
        }
        Self::expected(Self::sum(terms).times(self.statistics(group)[1]), T::DTYPE)
    }

    /// An element of the gradient of a residual that is added before the activation.
    pub fn residual_gradient(&self, index: usize) -> Expected {
        Self::expected(self.gradient(index), T::DTYPE)
    }

    /// An element of the weight's gradient.
    pub fn weight_gradient(&self, channel: usize) -> Expected {
        let terms = self.in_channel(channel).map(|index| self.gradient(index).times(self.normalized(index)));
        Self::expected(Self::sum(terms), V::DTYPE)
    }

    /// An element of the bias's gradient.
    pub fn bias_gradient(&self, channel: usize) -> Expected {
        Self::expected(Self::sum(self.in_channel(channel).map(|index| self.gradient(index))), V::DTYPE)
    }

    fn plane(&self) -> usize {
        self.norm.shape[2..].iter().product()
    }

    fn channel_of(&self, index: usize) -> usize {
        index / self.plane() % self.norm.shape[1]
    }

    fn group_of(&self, index: usize) -> usize {
        if self.norm.groups.is_some() {
            index / (self.input.len() / self.statistics.len())
        } else {
            self.channel_of(index)
        }
    }

    /// The indices of a channel's values, in all images.
    fn in_channel(&self, channel: usize) -> impl Iterator<Item = usize> + use<T, V> {
        let (batch, channels, plane) = (self.norm.shape[0], self.norm.shape[1], self.plane());
        (0..batch).map(move |image| (image * channels + channel) * plane).flat_map(move |start| start..start + plane)
    }

    /// The indices of a group's values.
    fn members(&self, group: usize) -> Box<dyn Iterator<Item = usize>> {
        let size = self.input.len() / self.statistics.len();
        if self.norm.groups.is_some() {
            Box::new(group * size..(group + 1) * size)
        } else {
            Box::new(self.in_channel(group))
        }
    }

    /// A group's own mean and biased variance.
    fn moments(&self, group: usize) -> [Inexact; 2] {
        /// The units in its last place by which the merges may move a mean.
        const ROUNDINGS: f64 = 8.0;
        let values = || self.members(group).map(|index| self.input[index].to_f64());
        let mean = Self::mean(values().map(Inexact::exact)).value;
        let variance = Self::mean(values().map(|x| Inexact::exact((x - mean).powi(2))));
        let (limits, deviation) = (Limits::of(T::Sum::DTYPE), variance.value.sqrt());
        let error = limits.arithmetic * deviation + ROUNDINGS * limits.rounding * mean.abs();
        [
            Inexact { value: mean, error },
            Inexact { error: variance.error + error * (2.0 * deviation + error), ..variance },
        ]
    }

    /// The mean and the inverse deviation that a group is normalised by.
    fn statistics(&self, group: usize) -> [Inexact; 2] {
        *self.statistics[group].get_or_init(|| {
            let running = |i: usize| Inexact::exact(element(self.running.map(|running| running[i]), group, 0.0));
            let [mean, variance] = if self.norm.is_inference { [0, 1].map(running) } else { self.moments(group) };
            let square = Self::sum([variance, Inexact::exact(self.epsilon)]);
            let value = square.value.sqrt().recip();
            [mean, Inexact { value, error: value * square.error / square.value }]
        })
    }

    fn normalized(&self, index: usize) -> Inexact {
        let [mean, inverse_deviation] = self.statistics(self.group_of(index));
        Inexact { value: self.input[index].to_f64() - mean.value, ..mean }.times(inverse_deviation)
    }

    fn weight(&self, index: usize) -> Inexact {
        Inexact::exact(element(self.weight, self.channel_of(index), 1.0))
    }

    /// The activation's argument.
    fn argument(&self, index: usize) -> Expected {
        let residual = element(self.residual.filter(|_| !self.norm.is_residual_last), index, 0.0);
        let scaled = Self::expected(self.normalized(index).times(self.weight(index)), T::DTYPE);
        scaled.plus(element(self.bias, self.channel_of(index), 0.0)).plus(residual)
    }

    /// The gradient of the activation's argument.
    fn gradient(&self, index: usize) -> Inexact {
        // A pass may take a ReLU's sign from its output, which can have underflowed.
        let argument = self.argument(index);
        let argument = Expected { slack: argument.slack + Limits::of(T::DTYPE).underflow, ..argument };
        let of_output = element(self.output_gradient, index, 0.0);
        let Expected { value, slack, .. } = argument.activation_gradient(self.norm.activation, self.slope, of_output);
        Inexact { value, error: slack }
    }

    fn weighted_gradient(&self, index: usize) -> Inexact {
        self.gradient(index).times(self.weight(index))
    }

    fn gradient_means(&self, group: usize) -> [Inexact; 2] {
        *self.gradient_means[group].get_or_init(|| {
            let terms = || self.members(group).map(|index| (self.weighted_gradient(index), index));
            let projected = terms().map(|(gradient, index)| gradient.times(self.normalized(index)));
            [Self::mean(terms().map(|(gradient, _)| gradient)), Self::mean(projected)]
        })
    }

    fn sum(terms: impl IntoIterator<Item = Inexact>) -> Inexact {
        let (mut total, mut inherited) = (Total::default(), 0.0);
        for term in terms {
            total.add(term.value, 1.0);
            inherited += term.error;
        }
        Inexact { value: total.value(), error: inherited + Limits::of(T::DTYPE).arithmetic * total.magnitude }
    }

    fn mean(terms: impl Iterator<Item = Inexact>) -> Inexact {
        let mut count = 0.0;
        let sum = Self::sum(terms.inspect(|_| count += 1.0));
        Inexact { value: sum.value / count, error: sum.error / count }
    }

    fn expected(Inexact { value, error }: Inexact, dtype: DType) -> Expected {
        Expected { dtype, value, slack: error, may_be_spoiled: false }
    }
}

fn element<E: Element>(tensor: Option<&[E]>, index: usize, default: f64) -> f64 {
    tensor.map_or(default, |tensor| tensor[index].to_f64())
}

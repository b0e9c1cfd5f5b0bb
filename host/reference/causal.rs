//! Both passes of a causal convolution, one result at a time.

use std::ops::Range;

use super::{Expected, Limits};
use crate::error::require;
use crate::{Activation, CausalConv, CausalOperand, Element, Precision, Result};

/// A causal convolution, computed one result at a time.
///
/// Tensors are packed in logical order, whatever layout and strides the description has, and each result is asked for
/// by its index in that order. A state has a slot for each sequence. An optional tensor that is not set is zeros.
#[derive(Clone, Debug)]
pub struct CausalConvolution<'a, T, V = T> {
    conv: CausalConv,
    history: usize,
    input: &'a [T],
    filter: &'a [V],
    bias: Option<&'a [V]>,
    initial_state: Option<&'a [T]>,
    output_gradient: Option<&'a [T]>,
    final_state_gradient: Option<&'a [T]>,
    /// In order. Together they cover the batch.
    sequences: Vec<Sequence>,
}

#[derive(Clone, Debug)]
struct Sequence {
    row: usize,
    positions: Range<usize>,
    slot: Option<usize>,
}

impl<'a, T: Element, V: Element> CausalConvolution<'a, T, V> {
    /// `offsets` are empty unless the sequences are packed.
    ///
    /// # Errors
    ///
    /// If the description is illegal, an operand has the wrong length, or the offsets decrease or leave the row.
    pub fn new(conv: &CausalConv, input: &'a [T], filter: &'a [V], offsets: &[i32]) -> Result<Self> {
        let ([batch, channels, length], history) = (conv.input, conv.shape_of(CausalOperand::State)?[2]);
        let count = |sizes: &[usize]| sizes.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        for (name, len, needed) in [
            ("input", input.len(), count(&conv.input)),
            ("filter", filter.len(), count(&[channels, conv.width])),
            ("list of offsets", offsets.len(), conv.packed.map_or(0, |sequences| sequences.saturating_add(1))),
        ] {
            require!(len == needed, "the {name} has {len} elements, but must have {needed}");
        }
        let starts = offsets.iter().map(|&offset| usize::try_from(offset).unwrap_or(usize::MAX));
        let bounds: Vec<_> = [0].into_iter().chain(starts).chain([length]).collect();
        require!(bounds.is_sorted(), "the offsets are {offsets:?}, but must rise from 0 to at most {length}");
        let sequences = match conv.packed {
            None => (0..batch).map(|row| Sequence { row, positions: 0..length, slot: Some(row) }).collect(),
            Some(count) => {
                let slot = |index: usize| index.checked_sub(1).filter(|&slot| slot < count);
                let sequence = |i| Sequence { row: 0, positions: bounds[i]..bounds[i + 1], slot: slot(i) };
                (0..count + 2).map(sequence).collect()
            }
        };
        let (initial_state, output_gradient, final_state_gradient) = (None, None, None);
        let (conv, bias) = (*conv, None);
        Ok(Self { conv, history, input, filter, bias, initial_state, output_gradient, final_state_gradient, sequences })
    }

    /// The same, with a bias.
    #[must_use]
    pub fn bias(self, bias: Option<&'a [V]>) -> Self {
        Self { bias, ..self }
    }

    /// The same, with an initial state.
    #[must_use]
    pub fn initial_state(self, initial_state: Option<&'a [T]>) -> Self {
        Self { initial_state, ..self }
    }

    /// The same, with the gradients that a backward pass is given.
    #[must_use]
    pub fn gradients(self, of_output: &'a [T], of_final_state: Option<&'a [T]>) -> Self {
        Self { output_gradient: Some(of_output), final_state_gradient: of_final_state, ..self }
    }

    /// An element of the output.
    pub fn output(&self, index: usize) -> Expected {
        let (sequence, channel, position) = self.locate(index);
        self.linear(sequence, channel, position).activated(self.conv.activation)
    }

    /// An element of the final state.
    pub fn final_state(&self, index: usize) -> Expected {
        let (sequence, channel, position) = self.locate_in_state(index);
        let value = self.extended(sequence, channel, sequence.positions.len() + position);
        Expected { slack: 0.0, ..Expected::dot(T::DTYPE, Precision::Strict, [(value, 1.0)]) }
    }

    /// An element of the input's gradient.
    pub fn input_gradient(&self, index: usize) -> Expected {
        let (sequence, channel, position) = self.locate(index);
        self.extended_gradient(sequence, channel, self.history + position)
    }

    /// An element of the initial state's gradient.
    pub fn initial_state_gradient(&self, index: usize) -> Expected {
        let (sequence, channel, position) = self.locate_in_state(index);
        self.extended_gradient(sequence, channel, position)
    }

    /// An element of the filter's gradient.
    pub fn filter_gradient(&self, index: usize) -> Expected {
        let (channel, tap) = (index / self.conv.width, index % self.conv.width);
        self.sum_over_outputs(channel, |sequence, at| self.extended(sequence, channel, at + tap * self.conv.dilation))
    }

    /// An element of the bias's gradient.
    pub fn bias_gradient(&self, channel: usize) -> Expected {
        self.sum_over_outputs(channel, |_, _| 1.0)
    }

    /// The sequence, the channel and the position in that sequence of an element of the input or the output.
    fn locate(&self, index: usize) -> (&Sequence, usize, usize) {
        let [_, channels, length] = self.conv.input;
        let (row, channel, at) = (index / length / channels, index / length % channels, index % length);
        let sequence = &self.sequences[self.sequences.partition_point(|it| (it.row, it.positions.end) <= (row, at))];
        (sequence, channel, at - sequence.positions.start)
    }

    fn locate_in_state(&self, index: usize) -> (&Sequence, usize, usize) {
        let (line, channels) = (index / self.history, self.conv.input[1]);
        let sequence = &self.sequences[line / channels + usize::from(self.conv.packed.is_some())];
        (sequence, line % channels, index % self.history)
    }

    fn in_rows(&self, tensor: Option<&[T]>, sequence: &Sequence, channel: usize, position: usize) -> f64 {
        let [_, channels, length] = self.conv.input;
        let index = (sequence.row * channels + channel) * length + sequence.positions.start + position;
        tensor.map_or(0.0, |tensor| tensor[index].to_f64())
    }

    fn in_state(&self, state: Option<&[T]>, sequence: &Sequence, channel: usize, position: usize) -> f64 {
        let index = |slot| (slot * self.conv.input[1] + channel) * self.history + position;
        state.zip(sequence.slot).map_or(0.0, |(state, slot): (_, usize)| state[index(slot)].to_f64())
    }

    /// An element of a sequence's initial state followed by its input.
    fn extended(&self, sequence: &Sequence, channel: usize, index: usize) -> f64 {
        match index.checked_sub(self.history) {
            Some(position) => self.in_rows(Some(self.input), sequence, channel, position),
            None => self.in_state(self.initial_state, sequence, channel, index),
        }
    }

    /// Each weight of a channel, and how far into a window it lies.
    fn taps(&self, channel: usize) -> impl Iterator<Item = (f64, usize)> + Clone {
        let weights = self.filter[channel * self.conv.width..][..self.conv.width].iter().enumerate();
        weights.map(|(tap, weight)| (weight.to_f64(), tap * self.conv.dilation))
    }

    /// An output before the activation.
    fn linear(&self, sequence: &Sequence, channel: usize, position: usize) -> Expected {
        let pairs = self.taps(channel).map(|(weight, at)| (weight, self.extended(sequence, channel, position + at)));
        Expected::dot(T::DTYPE, Precision::Strict, pairs).plus(self.bias.map_or(0.0, |bias| bias[channel].to_f64()))
    }

    /// The gradient of [`Self::linear`], and the most that a kernel's may differ from it.
    fn linear_gradient(&self, sequence: &Sequence, channel: usize, position: usize) -> [f64; 2] {
        /// SiLU's derivative is nowhere steeper.
        const CURVATURE: f64 = 0.5;
        let gradient = self.in_rows(self.output_gradient, sequence, channel, position);
        if self.conv.activation != Activation::Silu {
            return [gradient, 0.0];
        }
        let Expected { value: x, slack, .. } = self.linear(sequence, channel, position);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let error = CURVATURE * slack + Limits::of(T::DTYPE).arithmetic;
        [gradient * sigmoid(x) * (1.0 + x * sigmoid(-x)), gradient.abs() * error]
    }

    /// The gradient of [`Self::extended`].
    fn extended_gradient(&self, sequence: &Sequence, channel: usize, index: usize) -> Expected {
        let length = sequence.positions.len();
        let terms = self.taps(channel).filter_map(|(weight, at)| {
            let position = index.checked_sub(at).filter(|&position| position < length)?;
            Some((weight, self.linear_gradient(sequence, channel, position)))
        });
        let kept = |position| self.in_state(self.final_state_gradient, sequence, channel, position);
        let sum = Self::weighted(terms).plus(index.checked_sub(length).map_or(0.0, kept));
        Expected { may_be_spoiled: self.taps(channel).any(|(weight, _)| !weight.is_finite()), ..sum }
    }

    /// The sum over a channel's outputs of their gradients, each times a `factor`.
    fn sum_over_outputs(&self, channel: usize, factor: impl Fn(&Sequence, usize) -> f64) -> Expected {
        let outputs = || self.sequences.iter().flat_map(|it| (0..it.positions.len()).map(move |at| (it, at)));
        let sum = Self::weighted(outputs().map(|(it, at)| (factor(it, at), self.linear_gradient(it, channel, at))));
        let may_be_spoiled = outputs().any(|(it, at)| !self.in_rows(Some(self.input), it, channel, at).is_finite());
        Expected { may_be_spoiled, ..sum }.stored_as(V::DTYPE)
    }

    /// The sum of some factors, each times a gradient that has an error of its own.
    fn weighted(terms: impl Iterator<Item = (f64, [f64; 2])>) -> Expected {
        let mut inherited = 0.0;
        let pairs = terms.map(|(factor, [gradient, error])| {
            inherited += factor.abs() * error;
            (factor, gradient)
        });
        let sum = Expected::dot(T::DTYPE, Precision::Strict, pairs);
        Expected { slack: sum.slack + inherited, ..sum }
    }
}

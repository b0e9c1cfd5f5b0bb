//! Softmax, and both passes of sparse attention, one result at a time.

use std::sync::OnceLock;

use super::places::Places;
use super::{Expected, Limits};
use crate::error::require;
use crate::sparse::Definition;
use crate::{Attention, DType, Element, Precision, Result};

/// The softmax of one row's `scores`, which are values of `dtype`.
pub fn softmax(dtype: DType, scores: &[f64]) -> Vec<Expected> {
    let exact = |&value: &f64| Expected { dtype, value, slack: 0.0, may_be_spoiled: false };
    normalize(dtype, &scores.iter().map(exact).collect::<Vec<_>>()).0
}

/// The gradient of one row's scores, given its `weights` and their `gradient`, which are values of `dtype`.
pub fn softmax_gradient(dtype: DType, weights: &[f64], gradient: &[f64]) -> Vec<Expected> {
    let pairs = || weights.iter().copied().zip(gradient.iter().copied());
    let mean = Expected::dot(dtype, Precision::Strict, pairs());
    pairs().map(|(weight, gradient)| mean.scaled(-1.0).plus(gradient).scaled(weight)).collect()
}

/// The weights and the log-sum-exp of some scores, with what the scores' errors and the exponentials may add.
fn normalize(dtype: DType, scores: &[Expected]) -> (Vec<Expected>, Expected) {
    let Limits { arithmetic, .. } = Limits::of(dtype);
    let exact = |value| Expected { dtype, value, slack: 0.0, may_be_spoiled: false };
    if scores.iter().all(|score| score.value == f64::NEG_INFINITY) {
        return (vec![exact(0.0); scores.len()], exact(f64::NEG_INFINITY));
    }
    let max = scores.iter().map(|score| score.value).fold(f64::MIN, f64::max);
    let sum: f64 = scores.iter().map(|score| (score.value - max).exp()).sum();
    let weight = |score: &Expected| (score.value - max).exp() / sum;
    // An exponential's relative error is the absolute error of its argument.
    let error = |score: &Expected| {
        if weight(score) == 0.0 { 0.0 } else { score.slack + arithmetic * (0.5 + (max - score.value) / 16.0) }
    };
    let of_sum = scores.iter().map(|score| weight(score) * error(score).exp_m1()).sum::<f64>().ln_1p();
    // Below f32's least normal number, an exponential is flushed to zero.
    let flushed = if dtype == DType::F64 { 2.0 * f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let weights = scores.iter().map(|score| Expected {
        slack: weight(score) * (error(score) + of_sum).exp_m1() + flushed,
        ..exact(weight(score))
    });
    let log_sum_exp = max + sum.ln();
    (weights.collect(), Expected { slack: of_sum + arithmetic * log_sum_exp.abs() / 16.0, ..exact(log_sum_exp) })
}

/// Attention, computed one result at a time.
///
/// Tensors are packed as heads × rows × depth or heads × entries, whatever strides the description has, and each result
/// is asked for by its index in that order. The log-sum-exp is rows × heads. An operand that is not set is zeros.
/// With a stack, heads × entries stands for the heads of one pattern and the entries of all.
#[derive(Clone, Debug)]
pub struct SparseAttention<'a, T, V = T> {
    definition: Definition,
    shape: [usize; 2],
    /// Where the entries of each pattern of a stack start, and where the last one's end.
    starts: Vec<usize>,
    /// By pattern.
    places: Vec<Places>,
    /// Q, K and V.
    inputs: [&'a [T]; 3],
    bias: Option<&'a [V]>,
    output_gradient: Option<&'a [T]>,
    seed: u64,
    /// Whether a tile kernel may multiply an infinity or a NaN by the weight 0 of a place that is no entry.
    may_be_spoiled: bool,
    /// By head and row.
    rows: Vec<OnceLock<Box<Row>>>,
}

/// The softmax of one row in one head.
#[derive(Clone, Debug)]
struct Row {
    /// Before dropout.
    weights: Vec<Expected>,
    log_sum_exp: Expected,
    /// The row's output times its gradient.
    delta: OnceLock<Expected>,
    /// Those of its entries' logits.
    gradients: OnceLock<Vec<Expected>>,
}

impl<'a, T: Element, V: Element> SparseAttention<'a, T, V> {
    /// The `inputs` are Q, K and V. It copies the description's pattern to the host, unless that is a mask.
    ///
    /// # Errors
    ///
    /// If the description is illegal, an operand has the wrong length, or the copy fails.
    pub fn new(attention: &Attention, inputs: [&'a [T]; 3]) -> Result<Self> {
        let (definition, pattern) = (attention.definition()?, attention.pattern());
        let ([heads, key_heads], [depth, value_depth]) = (definition.heads, definition.depths);
        let [rows, columns] = pattern.shape();
        let shapes = [
            ("query", heads, rows, depth),
            ("key", key_heads, columns, depth),
            ("value", key_heads, columns, value_depth),
        ];
        for ((name, heads, rows, depth), input) in shapes.into_iter().zip(inputs) {
            let (len, needed) = (input.len(), u128::from(heads) * rows as u128 * u128::from(depth));
            require!(len as u128 == needed, "the {name} has {len} elements, but must have {needed}");
        }
        let (shape, mut starts) = (pattern.shape(), vec![0]);
        pattern.parts().iter().enumerate().for_each(|(index, part)| starts.push(starts[index] + part.len()));
        let places = pattern.parts().iter().map(Places::new).collect::<Result<_>>()?;
        let may_be_spoiled = inputs.into_iter().any(can_spoil);
        let rows = vec![OnceLock::new(); heads as usize * rows];
        Ok(Self {
            definition,
            shape,
            starts,
            places,
            inputs,
            bias: None,
            output_gradient: None,
            seed: 0,
            may_be_spoiled,
            rows,
        })
    }

    /// The same, with a bias for every head and entry.
    #[must_use]
    pub fn bias(self, bias: Option<&'a [V]>) -> Self {
        Self { bias, ..self.forgetting() }
    }

    /// The same, with this seed of dropout.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self.forgetting() }
    }

    /// The same, with the gradient that a backward pass is given.
    #[must_use]
    pub fn output_gradient(self, gradient: &'a [T]) -> Self {
        let may_be_spoiled = self.may_be_spoiled || can_spoil(gradient);
        Self { output_gradient: Some(gradient), may_be_spoiled, ..self.forgetting() }
    }

    fn forgetting(mut self) -> Self {
        self.rows.fill(OnceLock::new());
        self
    }

    /// An element of the output.
    pub fn output(&self, index: usize) -> Expected {
        let [head, row, at] = self.locate(index, 0, 1);
        let term = |entry| (self.dropped_weight(head, entry), self.input(2, head, entry)[at].to_f64());
        self.sum(self.places(head).line(0, row).map(term))
    }

    /// An element of the log-sum-exp.
    pub fn log_sum_exp(&self, index: usize) -> Expected {
        let heads = self.definition.heads[0] as usize;
        self.row(index % heads, index / heads).log_sum_exp
    }

    /// One of the weights, after dropout.
    pub fn weight(&self, index: usize) -> Expected {
        let (head, entry) = self.locate_entry(index);
        self.dropped_weight(head, entry)
    }

    /// An element of the bias's gradient.
    pub fn bias_gradient(&self, index: usize) -> Expected {
        let (head, entry) = self.locate_entry(index);
        self.logit_gradient(head, entry).stored_as(V::DTYPE)
    }

    /// An element of Q's gradient.
    pub fn query_gradient(&self, index: usize) -> Expected {
        let [head, row, at] = self.locate(index, 0, 0);
        let term = |entry| (self.logit_gradient(head, entry), self.factor(1, head, entry, at));
        self.sum(self.places(head).line(0, row).map(term)).scaled(self.definition.scale)
    }

    /// An element of K's gradient.
    pub fn key_gradient(&self, index: usize) -> Expected {
        let [key_head, column, at] = self.locate(index, 1, 0);
        let term = |(head, entry)| (self.logit_gradient(head, entry), self.factor(0, head, entry, at));
        self.sum(self.uses_of(key_head, column).map(term)).scaled(self.definition.scale)
    }

    /// An element of V's gradient.
    pub fn value_gradient(&self, index: usize) -> Expected {
        let [key_head, column, at] = self.locate(index, 1, 1);
        let term = |(head, entry): (usize, usize)| {
            (self.dropped_weight(head, entry), self.gradient_at(head, self.places(head).of(0, entry), at))
        };
        self.sum(self.uses_of(key_head, column).map(term))
    }

    /// An element of a dense result.
    fn sum(&self, terms: impl Iterator<Item = (Expected, f64)>) -> Expected {
        Expected { may_be_spoiled: self.may_be_spoiled, ..weighted_sum(T::DTYPE, terms) }
    }

    /// The head, the row and the element at an index, of a tensor along this `side` of the pattern with this `depth`.
    fn locate(&self, index: usize, side: usize, depth: usize) -> [usize; 3] {
        let (rows, depth) = (self.shape[side], self.definition.depths[depth] as usize);
        [index / depth / rows, index / depth % rows, index % depth]
    }

    /// The query head, and the entry of its pattern, at an index of a tensor of heads × entries.
    fn locate_entry(&self, index: usize) -> (usize, usize) {
        let entries = self.starts[self.places.len()];
        let part = self.starts.partition_point(|&start| start <= index % entries) - 1;
        (part * self.definition.part_heads[0] as usize + index / entries, index % entries - self.starts[part])
    }

    /// The inverse of [`Self::locate_entry`].
    fn index_of_entry(&self, head: usize, entry: usize) -> usize {
        let heads = self.definition.part_heads[0] as usize;
        head % heads * self.starts[self.places.len()] + self.starts[head / heads] + entry
    }

    /// Those of a query head's pattern.
    fn places(&self, head: usize) -> &Places {
        &self.places[head / self.definition.part_heads[0] as usize]
    }

    fn group(&self) -> usize {
        (self.definition.heads[0] / self.definition.heads[1]) as usize
    }

    /// Each query head and entry that reads a column of a key head.
    fn uses_of(&self, key_head: usize, column: usize) -> impl Iterator<Item = (usize, usize)> {
        let heads = key_head * self.group()..(key_head + 1) * self.group();
        heads.flat_map(move |head| self.places(head).line(1, column).map(move |entry| (head, entry)))
    }

    /// The row of Q, K or V that an entry reads in a query head.
    fn input(&self, operand: usize, head: usize, entry: usize) -> &[T] {
        let (side, own_head) = if operand == 0 { (0, head) } else { (1, head / self.group()) };
        let (row, depth) = (self.places(head).of(side, entry), self.definition.depths[operand / 2] as usize);
        &self.inputs[operand][(own_head * self.shape[side] + row) * depth..][..depth]
    }

    /// The derivative of an entry's product by an element of Q or K, given the `other` of them.
    fn factor(&self, other: usize, head: usize, entry: usize, at: usize) -> f64 {
        if self.definition.negative_slope.is_some() { 1.0 } else { self.input(other, head, entry)[at].to_f64() }
    }

    fn gradient_at(&self, head: usize, row: usize, at: usize) -> f64 {
        let index = (head * self.shape[0] + row) * self.definition.depths[1] as usize + at;
        self.output_gradient.map_or(0.0, |gradient| gradient[index].to_f64())
    }

    /// An entry's score before any leaky ReLU, and that function's slope there.
    fn logit(&self, head: usize, entry: usize) -> (Expected, f64) {
        let [q, k] = [0, 1].map(|operand| self.input(operand, head, entry).iter().map(|element| element.to_f64()));
        let product = match self.definition.negative_slope {
            None => Expected::dot(DType::F32, Precision::Strict, q.zip(k)),
            Some(_) => Expected::dot(DType::F32, Precision::Strict, q.chain(k).map(|term| (term, 1.0))),
        };
        let bias = self.bias.map_or(0.0, |bias| bias[self.index_of_entry(head, entry)].to_f64());
        let logit = product.scaled(self.definition.scale).plus(bias);
        let is_leaky = logit.value <= 0.0 && logit.value.is_finite();
        (logit, self.definition.negative_slope.filter(|_| is_leaky).unwrap_or(1.0))
    }

    fn row(&self, head: usize, row: usize) -> &Row {
        self.rows[head * self.shape[0] + row].get_or_init(|| {
            let score = |entry| {
                let (logit, slope) = self.logit(head, entry);
                Expected { value: logit.value * slope, ..logit.scaled(slope.abs().max(1.0)) }
            };
            let (mut weights, log_sum_exp) =
                normalize(DType::F32, &self.places(head).line(0, row).map(score).collect::<Vec<_>>());
            // Kernels may take a weight from the log-sum-exp as they have stored it.
            for weight in weights.iter_mut().filter(|weight| weight.value != 0.0) {
                weight.slack += weight.value * log_sum_exp.bound().exp_m1();
            }
            Box::new(Row { weights, log_sum_exp, delta: OnceLock::new(), gradients: OnceLock::new() })
        })
    }

    fn whole_weight(&self, head: usize, entry: usize) -> Expected {
        let (row, rank) = self.places(head).in_row(entry);
        self.row(head, row).weights[rank]
    }

    fn dropped_weight(&self, head: usize, entry: usize) -> Expected {
        self.whole_weight(head, entry).scaled(self.kept(head, entry))
    }

    /// Dropout's factor, from output number 2³² · head + (entry mod 2³²) of the generator SplitMix64.
    fn kept(&self, head: usize, entry: usize) -> f64 {
        let steps = ((head as u64) << 32) + entry as u64 % (1 << 32) + 1;
        let mut random = self.seed.wrapping_add(steps.wrapping_mul(0x9E3779B97F4A7C15));
        for (shift, factor) in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)] {
            random = (random ^ (random >> shift)).wrapping_mul(factor);
        }
        let (uniform_end, dropout) = (((random >> 32) + 1) as f64 / 2f64.powi(32), self.definition.dropout);
        if uniform_end <= dropout { 0.0 } else { 1.0 / (1.0 - dropout) }
    }

    fn logit_gradient(&self, head: usize, entry: usize) -> Expected {
        let (row, rank) = self.places(head).in_row(entry);
        let of_row = || self.places(head).line(0, row).map(|entry| self.differentiate(head, entry)).collect();
        self.row(head, row).gradients.get_or_init(of_row)[rank]
    }

    fn differentiate(&self, head: usize, entry: usize) -> Expected {
        let (row, depth) = (self.places(head).of(0, entry), self.definition.depths[1] as usize);
        let (weight, (logit, slope)) = (self.whole_weight(head, entry), self.logit(head, entry));
        if weight.value == 0.0 {
            return weight;
        }
        // Kernels take it from the output as they have stored it.
        let delta = self.row(head, row).delta.get_or_init(|| {
            let output = |at| self.output((head * self.shape[0] + row) * depth + at);
            let stored = |output: Expected| Expected { slack: output.bound(), ..output };
            weighted_sum(DType::F32, (0..depth).map(|at| (stored(output(at)), self.gradient_at(head, row, at))))
        });
        let values = self.input(2, head, entry).iter().enumerate();
        let pairs = values.map(|(at, value)| (value.to_f64(), self.gradient_at(head, row, at)));
        let of_weight = Expected::dot(DType::F32, Precision::Strict, pairs).scaled(self.kept(head, entry));
        let (difference, slack) = (of_weight.value - delta.value, of_weight.slack + delta.slack);
        let of_score = weight.scaled(difference);
        let of_score = Expected { slack: of_score.slack + (weight.value + weight.slack) * slack, ..of_score };
        // Within its error of the leaky ReLU's corner, either slope is right.
        let jump =
            self.definition.negative_slope.filter(|_| logit.value.abs() <= logit.slack).map_or(0.0, |it| 1.0 - it);
        let of_logit = of_score.scaled(slope);
        Expected { slack: of_logit.slack + jump.abs() * (of_score.value.abs() + of_score.slack), ..of_logit }
    }
}

fn can_spoil<T: Element>(operand: &[T]) -> bool {
    T::DTYPE.size() == 2 && operand.iter().any(|element| !element.to_f64().is_finite())
}

/// A sum in f32 of exact factors with inexact weights, as a result of `dtype`.
fn weighted_sum(dtype: DType, terms: impl Iterator<Item = (Expected, f64)>) -> Expected {
    let mut inherited = 0.0;
    // The tensor cores take weights that are rounded to the 16 bits of the factors.
    let error = |weight: &Expected| if dtype.size() == 2 { weight.stored_as(dtype).bound() } else { weight.slack };
    let terms = terms.inspect(|(weight, factor)| inherited += error(weight) * factor.abs());
    let sum = Expected::dot(DType::F32, Precision::Strict, terms.map(|(weight, factor)| (weight.value, factor)));
    Expected { slack: sum.slack + inherited, ..sum.stored_as(dtype) }
}

//! The operands of a run: as borrowed buffers for the safe calls, and as addresses for the raw one.

use crate::prelude::*;
use crate::sparse::attention::problem::Problem;
use crate::{View, ViewMut};

/// The optional operands of a safe run of attention, whose bias is of `V`.
#[derive(Debug)]
#[must_use]
pub struct AttentionExtras<'a, V> {
    bias: Option<View<'a, V>>,
    bias_gradient: Option<ViewMut<'a, V>>,
    weights: Option<ViewMut<'a, f32>>,
    log_sum_exp: Option<ViewMut<'a, f32>>,
    seed: Option<View<'a, u64>>,
}

impl<V> Default for AttentionExtras<'_, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, V> AttentionExtras<'a, V> {
    /// None of them.
    pub fn new() -> Self {
        Self { bias: None, bias_gradient: None, weights: None, log_sum_exp: None, seed: None }
    }

    /// Adds an element to the score of each head and entry. One of −∞ masks its entry. With a
    /// [stack](crate::Pattern::stack), arrays like this one have the heads of one pattern, and the entries of all.
    pub fn bias(self, bias: impl Into<View<'a, V>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Gives the seed of dropout, as one number in the device's memory, so that a CUDA graph can have a new one each
    /// time. Whether a weight is dropped depends only on the seed, the head and the entry's position.
    pub fn seed(self, seed: impl Into<View<'a, u64>>) -> Self {
        Self { seed: Some(seed.into()), ..self }
    }

    /// Has a forward pass store the logarithm of each softmax's denominator, which the backward pass needs. They are
    /// packed as rows × heads, and −∞ where a row gives zeros.
    pub fn log_sum_exp(self, log_sum_exp: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { log_sum_exp: Some(log_sum_exp.into()), ..self }
    }

    /// Has a forward pass store the weight of each head and entry, after dropout. It must also store the
    /// [log-sum-exp](Self::log_sum_exp).
    pub fn weights(self, weights: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// Has a backward pass store the bias's gradient in each head. Add them up if the heads share a bias.
    pub fn bias_gradient(self, gradient: impl Into<ViewMut<'a, V>>) -> Self {
        Self { bias_gradient: Some(gradient.into()), ..self }
    }

    /// Their addresses, and those of Q, K and V, which the stream may then use.
    pub(super) fn lend<T>(
        self,
        problem: &Problem,
        stream: &Stream,
        [q, k, v]: [View<'_, T>; 3],
    ) -> Result<AttentionOperands> {
        problem.admit_by_entry([self.bias.is_some(), self.bias_gradient.is_some(), self.weights.is_some()])?;
        let [query, key, value, .., bias, bias_gradient, weights, log_sum_exp, seed] =
            problem.arguments().map(|it| it.0);
        Ok(AttentionOperands {
            query: query.read(q, stream)?,
            key: key.read(k, stream)?,
            value: value.read(v, stream)?,
            bias: self.bias.map_or(Ok(0), |view| bias.read(view, stream))?,
            bias_gradient: self.bias_gradient.map_or(Ok(0), |view| bias_gradient.write(view, stream))?,
            weights: self.weights.map_or(Ok(0), |view| weights.write(view, stream))?,
            log_sum_exp: self.log_sum_exp.map_or(Ok(0), |view| log_sum_exp.write(view, stream))?,
            seed: self.seed.map_or(Ok(0), |view| seed.read(view, stream))?,
            ..AttentionOperands::default()
        })
    }
}

/// The device addresses of one run, for [`AttentionPlan::run_raw`](crate::AttentionPlan::run_raw). Each is of an
/// operand's first element, or 0 for none, which is the default. [`AttentionExtras`] describes the optional ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttentionOperands {
    /// Both passes need it.
    pub query: u64,
    /// Both passes need it.
    pub key: u64,
    /// Both passes need it.
    pub value: u64,
    /// The forward pass writes it, and the backward pass reads it.
    pub output: u64,
    /// The backward pass needs it.
    pub query_gradient: u64,
    /// The backward pass needs it.
    pub key_gradient: u64,
    /// The backward pass needs it.
    pub value_gradient: u64,
    /// The backward pass needs it.
    pub output_gradient: u64,
    /// Either pass may have it.
    pub bias: u64,
    /// The backward pass may have it.
    pub bias_gradient: u64,
    /// Of `f32`. The forward pass may have them.
    pub weights: u64,
    /// Of `f32`. The forward pass may write it, and the backward pass needs it.
    pub log_sum_exp: u64,
    /// Of one `u64`. Both passes need it for dropout.
    pub seed: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](crate::AttentionPlan::workspace_bytes), aligned to 16. It may
    /// hold garbage.
    pub workspace: u64,
}

impl AttentionOperands {
    /// Each address but the workspace's, in the order of [`Problem::arguments`].
    pub(super) fn each(&mut self) -> [&mut u64; 13] {
        [
            &mut self.query,
            &mut self.key,
            &mut self.value,
            &mut self.output,
            &mut self.query_gradient,
            &mut self.key_gradient,
            &mut self.value_gradient,
            &mut self.output_gradient,
            &mut self.bias,
            &mut self.bias_gradient,
            &mut self.weights,
            &mut self.log_sum_exp,
            &mut self.seed,
        ]
    }

    pub(super) fn addresses(mut self) -> [u64; 13] {
        self.each().map(|address| *address)
    }
}

//! The run, the checks and the timing of a pass of attention.

use std::borrow::Cow;

use anyhow::Result;
use warpweft::reference::{Expected, SparseAttention};
use warpweft::{Attention, AttentionExtras, AttentionPlan, Element};

use super::problem::Problem;
use crate::tensor::{Shape, Tensor};
use crate::trial::{Named, Outcome, Output, Trial};
use crate::{memory, transfer};

/// The operands, in memory.
pub struct Tensors<T> {
    /// Q, K and V.
    pub inputs: [Tensor<T>; 3],
    pub bias: Option<Tensor<T>>,
    /// A backward pass has it.
    pub output_gradient: Option<Tensor<T>>,
}

/// The main result is the output, or Q's gradient.
pub fn run<T: Element>(
    attention: &Attention,
    plan: &AttentionPlan<T>,
    problem: &Problem,
    Tensors { inputs, bias, output_gradient }: &Tensors<T>,
) -> Result<Outcome<T>> {
    let (stream, by_entry) = (&plan.device().stream()?, problem.by_entry());
    let upload = |tensor: &Tensor<T>| stream.upload(&tensor.values);
    let (q, k, v) = (upload(&inputs[0])?, upload(&inputs[1])?, upload(&inputs[2])?);
    let (b, seed) = (bias.as_ref().map(upload).transpose()?, stream.upload(&[problem.seed])?);
    let extras = || b.iter().fold(AttentionExtras::new().seed(&seed), AttentionExtras::bias);

    // The reference has heads outermost, and a bias for each.
    let is_transposed = |shape: &Shape, rank: usize| problem.heads_axis == 1 && shape.len() == rank;
    let dense = |tensor| heads_first(tensor, is_transposed(&tensor.shape, 3));
    let (ordered, gradient) = ([dense(&inputs[0])?, dense(&inputs[1])?, dense(&inputs[2])?], output_gradient.as_ref());
    let bias = bias.as_ref().map(|bias| match bias.shape.len() {
        1 => memory::admit_on_host(by_entry.elements() * size_of::<T>(), "the bias of each head")
            .map(|()| bias.values.repeat(by_entry[problem.heads_axis]).into()),
        _ => heads_first(bias, is_transposed(&bias.shape, 2)),
    });
    let (bias, ordered_gradient) = (bias.transpose()?, gradient.map(dense).transpose()?);
    let exact = SparseAttention::new(attention, ordered.each_ref().map(|values| &values[..]))?.bias(bias.as_deref());
    let exact = &ordered_gradient.iter().fold(exact.seed(problem.seed), |exact, it| exact.output_gradient(it));
    let result = |shape: &Shape, rank: usize, cost: usize, reference: Reference<T>| {
        let (transposed, own) = (is_transposed(shape, rank), shape.clone());
        let reference = move |index| reference(exact, if transposed { transposed_index(&own, index) } else { index });
        Output::new(stream, shape, &shape.packed_strides(), cost, reference)
    };

    let (trial, cost) = (Trial { stream, work: problem.work(size_of::<T>()) }, problem.row_cost());
    let Some(gradient) = gradient.map(upload).transpose()? else {
        let output = result(&problem.output, 3, cost, |exact, index| exact.output(index))?;
        return trial.run(output, (), |output, ()| plan.run(stream, [&q, &k, &v], output, extras()));
    };
    let forward = attention.forward::<T>(plan.device())?;
    let (mut output, mut log_sum_exp) =
        (transfer::poisoned(stream, problem.output.elements())?, stream.zeros(forward.log_sum_exp_len())?);
    forward.run(stream, [&q, &k, &v], &mut output, extras().log_sum_exp(&mut log_sum_exp))?;
    // A gradient needs whole rows of the output, and one of K or V needs many rows.
    let cost = cost.saturating_mul(cost);
    let dq = result(&inputs[0].shape, 3, cost, |exact, index| exact.query_gradient(index))?;
    let dk = Named("key_gradient", result(&inputs[1].shape, 3, cost, |exact, index| exact.key_gradient(index))?);
    let dv = Named("value_gradient", result(&inputs[2].shape, 3, cost, |exact, index| exact.value_gradient(index))?);
    let db = b.as_ref().map(|_| result(&by_entry, 2, cost, |exact, index| exact.bias_gradient(index))).transpose()?;
    trial.run(dq, ([dk, dv], db.map(|it| Named("bias_gradient", it))), |dq, ([dk, dv], db)| {
        let extras = db.iter_mut().map(Named::buffer).fold(extras(), AttentionExtras::bias_gradient);
        let gradients = [dq, dk.buffer(), dv.buffer()];
        plan.run_backward(stream, [&q, &k, &v], (&output, &log_sum_exp), &gradient, gradients, extras)
    })
}

type Reference<T> = fn(&SparseAttention<'_, T>, usize) -> Expected;

/// A tensor's values, with its first two axes swapped if it is `transposed`.
fn heads_first<T: Element>(Tensor { shape, values }: &Tensor<T>, transposed: bool) -> Result<Cow<'_, [T]>> {
    if !transposed {
        return Ok(values.into());
    }
    let mut swapped = memory::zeros(values.len())?;
    values.iter().enumerate().for_each(|(index, &value)| swapped[transposed_index(shape, index)] = value);
    Ok(swapped.into())
}

/// Where an element lies once the first two axes are swapped.
fn transposed_index(shape: &Shape, index: usize) -> usize {
    let depth: usize = shape[2..].iter().product();
    let (row, head) = (index / depth / shape[1], index / depth % shape[1]);
    (head * shape[0] + row) * depth + index % depth
}

//! The operands of a causal convolution, and the run, the checks and the timing of its pass.

use std::collections::BTreeMap;

use anyhow::Result;
use warpweft::CausalOperand::{Input, Output, State};
use warpweft::reference::CausalConvolution;
use warpweft::{Buffer, CausalExtras, CausalPass, CausalPlan, Element, Stream};

use super::flags::Flags;
use super::problem::Problem;
use crate::judge::{Verdict, judge};
use crate::operand::{Operand, Source};
use crate::tensor::{Shape, Tensor};
use crate::timing::{self, Speed};
use crate::{memory, require, transfer};

/// The operands besides the input and the filter: the bias, the initial state, and the gradients of the output and of
/// the final state.
pub fn open_optional(flags: &Flags, problem: &Problem) -> Result<[Option<Operand>; 4]> {
    let open = |role, source: Option<Source>, shape: Option<&Shape>| -> Result<_> {
        let Some((source, shape)) = source.zip(shape) else { return Ok(None) };
        let operand = Operand::open(role, &source)?;
        require!(operand.shape == *shape, "the {role} is {}, but must be {shape}", operand.shape);
        Ok(Some(operand))
    };
    let (input, state) = (Some(&problem.input), problem.state.as_ref());
    let random =
        |shape: Option<&Shape>| shape.filter(|_| problem.pass() == CausalPass::Backward).cloned().map(Source::Random);
    Ok([
        open("bias", flags.bias.clone(), Some(&Shape(vec![problem.input[1]])))?,
        open("state", flags.state.clone(), state)?,
        open("output's gradient", flags.grad.clone().or(random(input)), input)?,
        open("final state's gradient", random(state), state)?,
    ])
}

pub struct Outcome<T> {
    /// The output, or the input's gradient.
    pub result: Tensor<T>,
    pub verdict: Verdict,
    /// Those on the pass's other results.
    pub others: BTreeMap<&'static str, Verdict>,
    pub speed: Option<Speed>,
}

/// `optional` has the tensors of [`open_optional`].
pub fn run<T: Element>(
    plan: &CausalPlan<T>,
    problem: &Problem,
    [input, filter]: &[Tensor<T>; 2],
    optional: &[Option<Tensor<T>>; 4],
    offsets: &[i32],
) -> Result<Outcome<T>> {
    let (stream, conv, [bias, state, gradient, state_gradient]) = (&plan.device().stream()?, &problem.conv, optional);
    let (strides, state_strides) = (conv.strides_of(Output)?, conv.strides_of(State)?);
    let upload =
        |tensor: &Option<_>, strides: &[_]| tensor.as_ref().map(|it| transfer::upload(stream, it, strides)).transpose();
    let (x, w) =
        (upload_strided(stream, input, conv.strides_of(Input)?, plan.len_of(Input))?, stream.upload(&filter.values)?);
    let (b, dy, starts) = (upload(bias, &[1])?, upload(gradient, &strides)?, stream.upload(offsets)?);
    let (initial, of_final) = (upload(state, &state_strides)?, upload(state_gradient, &state_strides)?);

    let state_shape = Shape(conv.shape_of(State)?.into());
    let (filter_shape, bias_shape) = (Shape(vec![input.shape[1], problem.width]), Shape(vec![input.shape[1]]));
    let poisoned = |shape: &Shape| transfer::poisoned::<T>(stream, shape.elements());
    let mut results =
        [poisoned(&input.shape)?, poisoned(&state_shape)?, poisoned(&filter_shape)?, poisoned(&bias_shape)?];
    let enqueue = |[result, state, dw, db]: &mut [Buffer<T>; 4]| {
        let mut extras = b.iter().fold(CausalExtras::new(), CausalExtras::bias);
        extras = initial.iter().fold(extras, CausalExtras::initial_state);
        extras = if offsets.is_empty() { extras } else { extras.offsets(&starts) };
        let Some(dy) = &dy else {
            return plan.run(
                stream,
                &x,
                &w,
                result,
                if initial.is_some() { extras.final_state(state) } else { extras },
            );
        };
        if let Some(of_final) = &of_final {
            extras = extras.final_state_gradient(of_final).initial_state_gradient(state);
        }
        plan.run_backward(stream, &x, &w, dy, (result, dw), if b.is_some() { extras.bias_gradient(db) } else { extras })
    };
    timing::run_once(stream, || enqueue(&mut results))?;
    let result = transfer::download(stream, &results[0], input.shape.clone(), &strides)?;
    let state_result = transfer::download(stream, &results[1], state_shape, &state_strides)?;
    let dw = Tensor { shape: filter_shape, values: stream.download(&results[2])? };
    let db = Tensor { shape: bias_shape, values: stream.download(&results[3])? };
    let speed = timing::measure(stream, problem.work(size_of::<T>()), || enqueue(&mut results))?;

    let [bias, state, gradient, state_gradient] = optional.each_ref().map(|it| it.as_ref().map(|it| &it.values[..]));
    let exact = CausalConvolution::new(conv, &input.values, &filter.values, offsets)?.bias(bias).initial_state(state);
    // An activation costs the reference about as much as these products.
    let (cost, mut others) = (problem.width.saturating_add(16), BTreeMap::new());
    let Some(gradient) = gradient else {
        others.extend(state.map(|_| ("final_state", judge(&state_result, cost, |at| exact.final_state(at)))));
        return Ok(Outcome { verdict: judge(&result, cost, |at| exact.output(at)), result, others, speed });
    };
    let exact = exact.gradients(gradient, state_gradient);
    let [cost, sum_cost] = [problem.width, input.shape[0] * input.shape[2]].map(|terms| cost.saturating_mul(terms));
    others.insert("filter_gradient", judge(&dw, sum_cost, |at| exact.filter_gradient(at)));
    others.extend(bias.map(|_| ("bias_gradient", judge(&db, sum_cost, |at| exact.bias_gradient(at)))));
    others.extend(state.map(|_| ("state_gradient", judge(&state_result, cost, |at| exact.initial_state_gradient(at)))));
    Ok(Outcome { verdict: judge(&result, cost, |at| exact.input_gradient(at)), result, others, speed })
}

/// A buffer of `len` elements that holds the input with these `strides`, and zeros in its gaps.
fn upload_strided<T: Element>(
    stream: &Stream,
    input: &Tensor<T>,
    strides: [usize; 3],
    len: usize,
) -> Result<Buffer<T>> {
    let (mut memory, [channels, length]) = (memory::zeros(len)?, [1, 2].map(|axis| input.shape[axis]));
    for (line, values) in input.values.chunks(length.max(1)).enumerate() {
        let start = line / channels * strides[0] + line % channels * strides[1];
        values.iter().enumerate().for_each(|(position, &value)| memory[start + position * strides[2]] = value);
    }
    transfer::fill(stream, len, memory.into_iter())
}

//! The operands of a causal convolution, and the run, the checks and the timing of its pass.

use anyhow::Result;
use warpweft::reference::CausalConvolution;
use warpweft::{Buffer, CausalExtras, CausalOperand, CausalPass, CausalPlan, Element, Stream};

use super::flags::Flags;
use super::problem::Problem;
use crate::operand::{Operand, Source};
use crate::tensor::{Shape, Tensor};
use crate::trial::{Named, Outcome, Output, Trial};
use crate::{memory, require, transfer};

/// The products that cost the reference as much as an activation.
const ACTIVATION_COST: usize = 16;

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

/// `optional` has the tensors of [`open_optional`]. The main result is the output, or the input's gradient.
pub fn run<T: Element>(
    plan: &CausalPlan<T>,
    problem: &Problem,
    [input, filter]: &[Tensor<T>; 2],
    optional: &[Option<Tensor<T>>; 4],
    offsets: &[i32],
) -> Result<Outcome<T>> {
    let (stream, conv, [bias, state, gradient, state_gradient]) = (&plan.device().stream()?, &problem.conv, optional);
    let (strides, state_strides) = (conv.strides_of(CausalOperand::Output)?, conv.strides_of(CausalOperand::State)?);
    let upload =
        |tensor: &Option<_>, strides: &[_]| tensor.as_ref().map(|it| transfer::upload(stream, it, strides)).transpose();
    let x = upload_strided(stream, input, conv.strides_of(CausalOperand::Input)?, plan.len_of(CausalOperand::Input))?;
    let (w, b, starts) = (stream.upload(&filter.values)?, upload(bias, &[1])?, stream.upload(offsets)?);
    let (initial, of_final) = (upload(state, &state_strides)?, upload(state_gradient, &state_strides)?);
    let dy = upload(gradient, &strides)?;
    let inputs = || {
        let extras = b.iter().fold(CausalExtras::new(), CausalExtras::bias);
        let extras = initial.iter().fold(extras, CausalExtras::initial_state);
        if offsets.is_empty() { extras } else { extras.offsets(&starts) }
    };

    let [bias, state, gradient, state_gradient] = optional.each_ref().map(|it| it.as_ref().map(|it| &it.values[..]));
    let exact = CausalConvolution::new(conv, &input.values, &filter.values, offsets)?.bias(bias).initial_state(state);
    let (trial, cost) =
        (Trial { stream, work: problem.work(size_of::<T>()) }, problem.width.saturating_add(ACTIVATION_COST));
    let Some((gradient, dy)) = gradient.zip(dy) else {
        let y = Output::new(stream, &input.shape, &strides, cost, |at| exact.output(at))?;
        let last = |shape| Output::new(stream, shape, &state_strides, cost, |at| exact.final_state(at));
        let last = problem.state.as_ref().map(last).transpose()?.map(|it| Named("final_state", it));
        return trial.run(y, last, |y, last| {
            plan.run(stream, &x, &w, y, last.iter_mut().map(Named::buffer).fold(inputs(), CausalExtras::final_state))
        });
    };

    let (exact, channels) = (exact.gradients(gradient, state_gradient), input.shape[1]);
    let [cost, sum_cost] = [problem.width, input.shape[0] * input.shape[2]].map(|terms| cost.saturating_mul(terms));
    let dx = Output::new(stream, &input.shape, &strides, cost, |at| exact.input_gradient(at))?;
    let dw =
        Output::new(stream, &filter.shape, &filter.shape.packed_strides(), sum_cost, |at| exact.filter_gradient(at))?;
    let db = |_| Output::new(stream, &Shape(vec![channels]), &[1], sum_cost, |at| exact.bias_gradient(at));
    let db = bias.map(db).transpose()?.map(|it| Named("bias_gradient", it));
    let ds = |shape| Output::new(stream, shape, &state_strides, cost, |at| exact.initial_state_gradient(at));
    let ds = problem.state.as_ref().map(ds).transpose()?.map(|it| Named("state_gradient", it));
    trial.run(dx, (Named("filter_gradient", dw), [db, ds]), |dx, (dw, [db, ds])| {
        let extras = of_final.iter().fold(inputs(), CausalExtras::final_state_gradient);
        let extras = db.iter_mut().map(Named::buffer).fold(extras, CausalExtras::bias_gradient);
        let extras = ds.iter_mut().map(Named::buffer).fold(extras, CausalExtras::initial_state_gradient);
        plan.run_backward(stream, &x, &w, &dy, (dx, dw.buffer()), extras)
    })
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

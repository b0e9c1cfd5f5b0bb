//! `warpweft::causal_conv`, its backward pass, and `warpweft::causal_conv_update`.
//!
//! A result that a call does not have is an empty tensor, as an operator cannot return `None`.

mod call;

use std::ffi::CStr;

use warpweft::{CausalOperand, CausalPass};

use self::call::{Call, Layer};
use crate::error::Result;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

arguments! {
    pub struct Forward {
        layer: Layer,
        initial_state: Option<Tensor>,
        has_final_state: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Forward {
    const SCHEMA: &CStr = c"causal_conv(Tensor input, Tensor weight, Tensor? bias, Tensor? offsets, int dilation, \
        bool silu, int order, Tensor? initial_state, bool has_final_state) -> (Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Forward {
    const NAME: &CStr = c"causal_conv";
    type Results = [Tensor; 2];

    fn run(&self) -> Result<[Tensor; 2]> {
        let mut call = Call::new(&self.layer, self.has_final_state || self.initial_state.is_some())?;
        let (output, state) =
            (call.result(CausalOperand::Output, true)?, call.result(CausalOperand::State, self.has_final_state)?);
        call.operands.initial_state = call.packed_state("initial state", self.initial_state.as_ref())?;
        (call.operands.output, call.operands.final_state) = (address(&output), address(&state));
        // SAFETY: the call has checked or made each tensor, and the results are new.
        unsafe { call.run(CausalPass::Forward) }.map(|()| [output, state])
    }
}

arguments! {
    pub struct Backward {
        layer: Layer,
        initial_state: Option<Tensor>,
        output_gradient: Tensor,
        final_state_gradient: Option<Tensor>,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Backward {
    const SCHEMA: &CStr = c"causal_conv_backward(Tensor input, Tensor weight, Tensor? bias, Tensor? offsets, \
        int dilation, bool silu, int order, Tensor? initial_state, Tensor output_gradient, \
        Tensor? final_state_gradient) -> (Tensor, Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Backward {
    const NAME: &CStr = c"causal_conv_backward";
    type Results = [Tensor; 4];

    fn run(&self) -> Result<[Tensor; 4]> {
        let (initial, of_final) = (self.initial_state.as_ref(), self.final_state_gradient.as_ref());
        let mut call = Call::new(&self.layer, initial.or(of_final).is_some())?;
        call.operands.initial_state = call.packed_state("initial state", initial)?;
        call.operands.final_state_gradient = call.packed_state("final state's gradient", of_final)?;
        call.take_output_gradient(&self.output_gradient)?;
        let [of_weight, of_bias] = call.weight_gradients()?;
        let of_input = call.result(CausalOperand::InputGradient, true)?;
        let results = [of_input, of_weight, of_bias, call.result(CausalOperand::State, initial.is_some())?];
        let to = &mut call.operands;
        [to.input_gradient, to.filter_gradient, to.bias_gradient, to.initial_state_gradient] =
            results.each_ref().map(address);
        // SAFETY: the call has checked or made each tensor, and the results are new.
        unsafe { call.run(CausalPass::Backward) }.map(|()| results)
    }
}

arguments! {
    pub struct Update {
        layer: Layer,
        state: Tensor,
        initial_slots: Option<Tensor>,
        final_slots: Option<Tensor>,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Update {
    const SCHEMA: &CStr = c"causal_conv_update(Tensor input, Tensor weight, Tensor? bias, Tensor? offsets, \
        int dilation, bool silu, int order, Tensor(a!) state, Tensor? initial_slots, Tensor? final_slots) -> Tensor";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Update {
    const NAME: &CStr = c"causal_conv_update";
    type Results = Tensor;

    fn run(&self) -> Result<Tensor> {
        let mut call = Call::new(&self.layer, true)?;
        let (output, state) = (call.result(CausalOperand::Output, true)?, call.state_in_place(&self.state)?);
        (call.operands.output, call.operands.initial_state, call.operands.final_state) =
            (address(&output), state, state);
        call.operands.initial_slots = call.slots(self.initial_slots.as_ref())?;
        call.operands.final_slots = call.slots(self.final_slots.as_ref())?;
        // SAFETY: the call has checked or made each tensor. The output is new, and the schema lets it write the state.
        unsafe { call.run(CausalPass::Forward) }.map(|()| output)
    }
}

/// An empty tensor counts as absent.
fn address(tensor: &Tensor) -> u64 {
    if tensor.is_empty() { 0 } else { tensor.address() }
}

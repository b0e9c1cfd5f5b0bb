//! The operands of a run: as borrowed buffers for the safe calls, and as addresses for the raw one.

use crate::conv::causal::problem::{Argument, Problem};
use crate::prelude::*;
use crate::{View, ViewMut};

/// The optional operands of a safe run, for an input of `T` and a filter of `V`.
#[derive(Debug)]
#[must_use]
pub struct CausalExtras<'a, T, V = T> {
    bias: Option<View<'a, V>>,
    offsets: Option<View<'a, i32>>,
    initial_state: Option<View<'a, T>>,
    final_state: Option<ViewMut<'a, T>>,
    /// Whether the final state is the initial one too.
    in_place: bool,
    slots: Option<View<'a, i32>>,
    initial_slots: Option<View<'a, i32>>,
    final_state_gradient: Option<View<'a, T>>,
    bias_gradient: Option<ViewMut<'a, V>>,
    initial_state_gradient: Option<ViewMut<'a, T>>,
}

impl<T, V> Default for CausalExtras<'_, T, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T, V> CausalExtras<'a, T, V> {
    /// None of them.
    pub fn new() -> Self {
        Self {
            bias: None,
            offsets: None,
            initial_state: None,
            final_state: None,
            in_place: false,
            slots: None,
            initial_slots: None,
            final_state_gradient: None,
            bias_gradient: None,
            initial_state_gradient: None,
        }
    }

    /// Adds one element for each channel, before the activation.
    pub fn bias(self, bias: impl Into<View<'a, V>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Gives the position where each packed sequence starts, and then where the last one ends.
    ///
    /// Each is clamped to the row. The positions before the first and after the last are sequences without a state. If
    /// the offsets decrease, the results' values are unspecified.
    pub fn offsets(self, offsets: impl Into<View<'a, i32>>) -> Self {
        Self { offsets: Some(offsets.into()), ..self }
    }

    /// Gives the inputs that came before each sequence, in place of zeros.
    pub fn initial_state(self, state: impl Into<View<'a, T>>) -> Self {
        Self { initial_state: Some(state.into()), in_place: false, ..self }
    }

    /// Has a forward pass store the last inputs of each sequence, with which a later run can go on.
    pub fn final_state(self, state: impl Into<ViewMut<'a, T>>) -> Self {
        Self { final_state: Some(state.into()), in_place: false, ..self }
    }

    /// Gives the initial state of a forward pass, and has the final one replace it.
    pub fn state(self, state: impl Into<ViewMut<'a, T>>) -> Self {
        Self { initial_state: None, in_place: true, ..self.final_state(state) }
    }

    /// Gives each sequence of a forward pass its slot in the states, in place of its own index.
    ///
    /// A sequence whose slot does not exist, such as −1, starts from zeros and stores nothing. If one sequence writes a
    /// slot that another reads or writes, the values of that slot and of their first outputs are unspecified.
    pub fn slots(self, slots: impl Into<View<'a, i32>>) -> Self {
        Self { slots: Some(slots.into()), ..self }
    }

    /// Gives other [slots](Self::slots) for the initial state alone. With −1 there, a new sequence takes over a used slot.
    pub fn initial_slots(self, slots: impl Into<View<'a, i32>>) -> Self {
        Self { initial_slots: Some(slots.into()), ..self }
    }

    /// Gives a backward pass the final state's gradient, in place of zeros.
    pub fn final_state_gradient(self, gradient: impl Into<View<'a, T>>) -> Self {
        Self { final_state_gradient: Some(gradient.into()), ..self }
    }

    /// Has a backward pass store the bias's gradient.
    pub fn bias_gradient(self, gradient: impl Into<ViewMut<'a, V>>) -> Self {
        Self { bias_gradient: Some(gradient.into()), ..self }
    }

    /// Has a backward pass store the initial state's gradient.
    pub fn initial_state_gradient(self, gradient: impl Into<ViewMut<'a, T>>) -> Self {
        Self { initial_state_gradient: Some(gradient.into()), ..self }
    }

    /// Their addresses, and those of the `input` and the `filter`, which the stream may then use.
    pub(super) fn lend(self, to: Borrower<'_>, input: View<'_, T>, filter: View<'_, V>) -> Result<CausalOperands> {
        let final_state = to.write(Argument::FinalState, self.final_state)?;
        Ok(CausalOperands {
            input: to.read(Argument::Input, Some(input))?,
            filter: to.read(Argument::Filter, Some(filter))?,
            bias: to.read(Argument::Bias, self.bias)?,
            offsets: to.read(Argument::Offsets, self.offsets)?,
            initial_state: if self.in_place {
                final_state
            } else {
                to.read(Argument::InitialState, self.initial_state)?
            },
            final_state,
            final_slots: to.read(Argument::FinalSlots, self.slots)?,
            initial_slots: to.read(Argument::InitialSlots, self.initial_slots.or(self.slots))?,
            final_state_gradient: to.read(Argument::FinalStateGradient, self.final_state_gradient)?,
            bias_gradient: to.write(Argument::BiasGradient, self.bias_gradient)?,
            initial_state_gradient: to.write(Argument::InitialStateGradient, self.initial_state_gradient)?,
            ..CausalOperands::default()
        })
    }
}

/// A safe run, which checks each view that it is lent. An absent one has the address 0.
#[derive(Clone, Copy)]
pub(super) struct Borrower<'a>(pub &'a Problem, pub &'a Stream);

impl Borrower<'_> {
    pub fn read<E>(self, argument: Argument, view: Option<View<'_, E>>) -> Result<u64> {
        view.map_or(Ok(0), |view| self.0.expectation(argument).read(view, self.1))
    }

    pub fn write<E>(self, argument: Argument, view: Option<ViewMut<'_, E>>) -> Result<u64> {
        view.map_or(Ok(0), |view| self.0.expectation(argument).write(view, self.1))
    }
}

/// The device addresses of one run, for [`CausalPlan::run_raw`](crate::CausalPlan::run_raw). Each is of an operand's
/// first element, or 0 for none, which is the default. [`CausalExtras`] describes the optional ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CausalOperands {
    /// Both passes need it.
    pub input: u64,
    /// Both passes need it.
    pub filter: u64,
    /// Either pass may have it.
    pub bias: u64,
    /// Of `i32`. Both passes need them for packed sequences.
    pub offsets: u64,
    /// Either pass may have it.
    pub initial_state: u64,
    /// The forward pass needs it.
    pub output: u64,
    /// The forward pass may have it. It may be the initial state.
    pub final_state: u64,
    /// Of `i32`. The forward pass may have them.
    pub initial_slots: u64,
    /// Of `i32`. The forward pass may have them.
    pub final_slots: u64,
    /// The backward pass needs it.
    pub output_gradient: u64,
    /// The backward pass needs it.
    pub input_gradient: u64,
    /// The backward pass needs it.
    pub filter_gradient: u64,
    /// The backward pass may have it.
    pub bias_gradient: u64,
    /// The backward pass may have it.
    pub final_state_gradient: u64,
    /// The backward pass may have it.
    pub initial_state_gradient: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](crate::CausalPlan::workspace_bytes), aligned to 16. It may hold
    /// garbage.
    pub workspace: u64,
}

impl CausalOperands {
    /// Each address but the workspace's.
    pub(super) fn each(&mut self) -> [(Argument, &mut u64); 15] {
        [
            (Argument::Input, &mut self.input),
            (Argument::Filter, &mut self.filter),
            (Argument::Bias, &mut self.bias),
            (Argument::Offsets, &mut self.offsets),
            (Argument::Output, &mut self.output),
            (Argument::FinalState, &mut self.final_state),
            (Argument::InitialState, &mut self.initial_state),
            (Argument::InitialSlots, &mut self.initial_slots),
            (Argument::FinalSlots, &mut self.final_slots),
            (Argument::OutputGradient, &mut self.output_gradient),
            (Argument::InputGradient, &mut self.input_gradient),
            (Argument::FilterGradient, &mut self.filter_gradient),
            (Argument::BiasGradient, &mut self.bias_gradient),
            (Argument::FinalStateGradient, &mut self.final_state_gradient),
            (Argument::InitialStateGradient, &mut self.initial_state_gradient),
        ]
    }
}

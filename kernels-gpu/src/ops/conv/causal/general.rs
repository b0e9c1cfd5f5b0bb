//! The kernels for any filter, type and strides, which move one element at a time. A unit is a piece of one channel of
//! one sequence, and its lanes take turns with the positions.
//!
//! With offsets there are two more sequences, which have no state: the positions after the last offset, and those
//! before the first.

use super::sequence::{Line, Sequence};
use super::{Params, Place, Role, Spec, TAPS, THREADS};
use crate::gemm::epilogue::activation::{silu_derivative, silus};
use crate::prelude::*;

/// The sequences that offsets add to those between them.
pub const MARGINS: u64 = 2;

/// The output and the final state. With a final state, each sequence has one piece.
pub struct Fprop<T>(PhantomData<T>);

impl<T: Element> Kernel for Fprop<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Fprop);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 7;

    unsafe fn run(p: Arguments<'_, Params>) {
        let place @ Place { channel, .. } = p.map.place();
        thread::launch_dependents_and_wait();
        let sequence = Sequence::new(&p, place.outer, place.exists);
        let (signal, output) = (Signal::<T>::new(&p, &sequence, channel), sequence.line::<T>(&p.output, channel));
        let state = sequence.state::<T>(&p, &p.final_state, p.final_slots, channel);
        for_each_position(&p, &place, sequence.length, |position| {
            let sum = signal.before_activation(position);
            let [result] = if p.silu != 0 { silus([sum]) } else { [sum] };
            output.at(position).store(T::narrow(result));
        });
        if !p.final_state.exists() {
            return;
        }

        // In place, elements move towards the start. So a round overwrites only what it or an earlier one has read.
        let (lanes, history, mut round) = (i64::from(p.map.lanes), p.history as i64, 0);
        while round < history {
            let (index, mut values) =
                (|i: usize| round + i as i64 * lanes + i64::from(place.lane), [T::zeroed(); TAPS]);
            for i in 0..TAPS {
                values[i] = signal.load_if(sequence.length - history + index(i), state.exists & (index(i) < history));
            }
            thread::sync_threads();
            for i in 0..TAPS {
                state.at(index(i)).store_if(state.exists & (index(i) < history), values[i]);
            }
            round += TAPS as i64 * lanes;
        }
    }
}

/// The gradients of the input and of the initial state, whose positions come first in a sequence's pieces.
pub struct Dgrad<T>(PhantomData<T>);

impl<T: Element> Kernel for Dgrad<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Dgrad);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (place @ Place { channel, .. }, history) = (p.map.place(), p.history as i64);
        thread::launch_dependents_and_wait();
        let sequence @ Sequence { length, .. } = Sequence::new(&p, place.outer, place.exists);
        let (signal, output) = (Signal::<T>::new(&p, &sequence, channel), sequence.line::<T>(&p.output, channel));
        let of_final = sequence.state::<T>(&p, &p.final_state, p.final_slots, channel);
        let of_initial = sequence.state::<T>(&p, &p.initial_state_gradient, p.initial_slots, channel);
        let of_input = sequence.line::<T>(&p.input_gradient, channel);

        let before = if of_initial.exists { history } else { 0 };
        let skipped = if p.splits_ends != 0 { (length - 2 * history).max(0) } else { 0 };
        for_each_position(&p, &place, before + length - skipped, |index| {
            let position = index - before + if index - before < history { 0 } else { skipped };
            let in_final = position + history - length;
            let carried = of_final.at(in_final).load_if(of_final.exists & (in_final >= 0));
            let sum = convolve(&p, channel, |lag, exists| {
                let later = position + lag;
                signal.gradient(&output, later, exists & (later >= 0) & (later < length))
            });
            let to = if position < 0 { of_initial.at(position + history) } else { of_input.at(position) };
            to.store(T::narrow(sum + carried.widen()));
        });
    }
}

/// Partial sums of the gradients of the filter and the bias, over the first `span` positions of each sequence.
///
/// A unit has a batch of taps and some of the sequences. The lanes of all its pieces take turns with the positions, and
/// each of them is a split.
pub struct Wgrad<T>(PhantomData<T>);

impl<T: Element> Kernel for Wgrad<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Wgrad);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        let Place { exists, outer, channel, piece, lane } = p.map.place();
        let ((mut index, batch), lanes) = (p.tap_batches.div_rem(outer), u64::from(p.map.lanes));
        let (first_tap, turn, turns) = (batch * TAPS as u64, piece * lanes + u64::from(lane), p.map.pieces * lanes);
        let (split, mut sums) = (index * turns + turn, TwoLevelAcc::<T::Acc, { TAPS + 1 }>::ZERO);
        thread::launch_dependents_and_wait();
        if !exists {
            return;
        }
        while index < p.sequences + if p.offsets.is_null() { 0 } else { MARGINS } {
            let sequence = Sequence::new(&p, index, true);
            let (signal, output) = (Signal::<T>::new(&p, &sequence, channel), sequence.line::<T>(&p.output, channel));
            let mut position = turn as i64;
            while position < sequence.length.min(p.map.span as i64) {
                let mut inputs = [T::Acc::of(1.0); TAPS + 1];
                for i in 0..TAPS {
                    let tap = first_tap + i as u64;
                    inputs[i] = signal.load_if(position - lag(&p, tap), tap < p.width).widen();
                }
                sums.add(signal.gradient(&output, position, true), inputs);
                position += turns as i64;
            }
            index += p.sequence_splits;
        }

        let sums = sums.total();
        with_summed_element!(T::Acc, p.sums_dtype, S => {
            for i in 0..TAPS {
                let tap = first_tap + i as u64;
                p.filter_sums.at(split, channel, tap).store_if(tap < p.width, S::narrow(bytemuck::cast(sums[i])));
            }
            let has_bias = p.bias_sums.exists() & (batch == 0);
            p.bias_sums.at(split, channel, 0).store_if(has_bias, S::narrow(bytemuck::cast(sums[TAPS])));
        });
    }
}

const fn spec<T: Element>(role: Role) -> Spec {
    Spec { dtype: T::DTYPE, role, vectors_along: None, vector: 1, batch: 1 }
}

/// Visits a lane's positions in its piece of `0..count`.
fn for_each_position(p: &Params, place: &Place, count: i64, visit: impl Fn(i64)) {
    let start = (place.piece * p.map.span) as i64;
    let (mut position, end) = (start + i64::from(place.lane), count.min(start + p.map.span as i64));
    while position < end {
        visit(position);
        position += i64::from(p.map.lanes);
    }
}

/// The positions from the input that a `tap` meets to the output.
fn lag(p: &Params, tap: u64) -> i64 {
    p.history as i64 - (tap * p.dilation) as i64
}

/// The sum over a channel's taps of each weight times `value(lag, exists)`, which is zero for a tap past the last.
///
/// # Safety
///
/// The channel exists, and `R` is the type of the accumulators.
unsafe fn convolve<R: Real>(p: &Params, channel: u64, value: impl Fn(i64, bool) -> R) -> R {
    let (mut total, mut first) = (TwoLevelAcc::<R, 1>::ZERO, 0);
    while first < p.width {
        let (tap, mut values) = (|i: usize| first + i as u64, [R::ZERO; TAPS]);
        for i in 0..TAPS {
            values[i] = value(lag(p, tap(i)), tap(i) < p.width);
        }
        let weights: [R; TAPS] = p.weights(&p.filter, |i| (channel, tap(i), tap(i) < p.width));
        let mut sum = R::ZERO;
        for i in 0..TAPS {
            sum = weights[i].fma(values[i], sum);
        }
        total.add(sum, [R::of(1.0)]);
        first += TAPS as u64;
    }
    total.total()[0]
}

/// One channel of a sequence's input, with its initial state, or zeros, at the negative positions.
struct Signal<'a, T> {
    p: &'a Params,
    channel: u64,
    input: Line<T>,
    state: Line<T>,
}

impl<'a, T: Element> Signal<'a, T> {
    /// # Safety
    ///
    /// The launch meets the contract of [`Params`], and the channel exists.
    unsafe fn new(p: &'a Params, sequence: &Sequence, channel: u64) -> Self {
        let state = sequence.state(p, &p.initial_state, p.initial_slots, channel);
        Self { p, channel, input: sequence.line(&p.input, channel), state }
    }

    /// # Safety
    ///
    /// If it is `wanted`, the position lies in the sequence or at most `history` before it.
    unsafe fn load_if(&self, position: i64, wanted: bool) -> T {
        let (in_state, in_input) = (self.state.at(position + self.p.history as i64), self.input.at(position));
        (if position < 0 { in_state } else { in_input }).load_if(wanted & (self.state.exists | (position >= 0)))
    }

    /// # Safety
    ///
    /// The position lies in the sequence.
    unsafe fn before_activation(&self, position: i64) -> T::Acc {
        let &Self { p, channel, .. } = self;
        let sum = convolve(p, channel, |lag, exists| self.load_if(position - lag, exists).widen());
        let [bias] = p.weights(&p.bias, |_| (channel, 0, p.bias.exists()));
        sum + bias
    }

    /// The gradient before the activation, given that of the `output`. It is zero unless it is `wanted`.
    ///
    /// # Safety
    ///
    /// If it is `wanted`, the position lies in the sequence, whose line `output` is.
    unsafe fn gradient(&self, output: &Line<T>, position: i64, wanted: bool) -> T::Acc {
        let gradient = output.at(position).load_if(wanted).widen();
        if wanted & (self.p.silu != 0) {
            gradient * silu_derivative(self.before_activation(position))
        } else {
            gradient
        }
    }
}

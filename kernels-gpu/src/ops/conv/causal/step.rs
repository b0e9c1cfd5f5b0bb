//! The forward pass of one position, as in decoding: the filter of a vector kernel, with any strides.
//!
//! Nearly all that it moves is states. A unit has one lane, and is one channel of [`ROWS`] rows, which share the filter
//! and have their loads in flight together. The length is 1, and there are no offsets.

use super::sequence::Sequence;
use super::taps::{HALO, Taps};
use super::{Params, Place, Role, Spec, TAPS, THREADS, vector_tier};
use crate::gemm::epilogue::fusion::store_vector_if;
use crate::prelude::*;

/// The rows of the batch in a unit.
pub const ROWS: usize = 4;

/// The output and the final state.
pub struct Step<T>(PhantomData<T>);

impl<T: Packed> Kernel for Step<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { dtype: T::DTYPE, role: Role::Step, vectors_along: None, vector: 1, batch: 1 };
    const TIER: Tier = vector_tier(T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 7;

    unsafe fn run(p: Arguments<'_, Params>) {
        let Place { exists, outer, channel, .. } = p.map.place();
        thread::launch_dependents_and_wait();
        if !exists {
            return;
        }
        let index = |i: usize| outer * ROWS as u64 + i as u64;
        let row = |i: usize| Sequence::row(&p, index(i), index(i) < p.sequences);
        let states = |tensor, slots| array::from_fn::<_, ROWS, _>(|i| row(i).state::<T>(&p, tensor, slots, channel));
        let (initial, last) = (states(&p.initial_state, p.initial_slots), states(&p.final_state, p.final_slots));
        // A narrower filter has a shorter state, which is the end of the window.
        let in_state = |tap: usize| i64::from(tap as i32 + p.history as i32 - HALO as i32);

        let mut windows = [[T::zeroed(); TAPS]; ROWS];
        for i in 0..ROWS {
            windows[i][HALO] = row(i).line::<T>(&p.input, channel).at(0).load_if(row(i).length > 0);
            for tap in 0..HALO {
                windows[i][tap] = initial[i].at(in_state(tap)).load_if(initial[i].exists & (in_state(tap) >= 0));
            }
        }
        let outputs: [f32; ROWS] = Taps::<1>::load::<T>(&p, channel).outputs(|i, tap| windows[i][tap].widen());
        for i in 0..ROWS {
            store_vector_if::<T, 1>(row(i).line(&p.output, channel).at(0), row(i).length > 0, &[outputs[i]]);
            for tap in 0..HALO {
                last[i].at(in_state(tap)).store_if(last[i].exists & (in_state(tap) >= 0), windows[i][tap + 1]);
            }
        }
    }
}

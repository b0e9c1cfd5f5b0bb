//! A thread's two sweeps over its rows: down them to reduce, and back up to apply.
//!
//! Each thread copies its vectors into its own slots of a ring in shared memory, so it needs no barrier. That keeps
//! loads in flight under a loop that is not unrolled, and so has room for every activation. The ring is also a cache:
//! the second sweep starts with the rows that the first left there, and goes on with those that are likeliest to be in L2.
//!
//! On Hopper the copies are asynchronous, a fixed number of rows ahead. Otherwise they pass through registers, in
//! batches of that number.

use half::{bf16, f16};

use super::tile::{Position, Tensor, Tile};
use super::tiled::{INPUTS, Params};
use super::{Pass, Scratch, THREADS};
use crate::prelude::*;

const MAX_ROWS_AHEAD: usize = 8;

/// A thread's view of the inputs of the pass `P`, as vectors of `V` elements of `T`.
pub(super) struct Pipeline<'a, T, P, const V: usize, const HOPPER: bool> {
    pub p: &'a Params,
    pub tile: &'a Tile<'a>,
    is_second_sweep: bool,
    /// The top of the thread's column in each input.
    tops: [Global<u8>; INPUTS],
    /// The sweep copies each input's rows up to these.
    copied_rows: [u32; INPUTS],
    ring: Shared,
    types: PhantomData<(T, P)>,
}

impl<'a, T: Element, P: Pass<T>, const V: usize, const HOPPER: bool> Pipeline<'a, T, P, V, HOPPER> {
    /// The bytes from a thread's slot for one input to that for the next.
    const PITCH: u32 = THREADS * size_of::<[T; V]>() as u32;
    const INPUTS: usize = if P::IS_BACKWARD { INPUTS } else { 2 };
    /// The rows that a thread has in flight. A ring of vectors must fit Turing's 64 KiB beside the scratch.
    pub const ROWS_AHEAD: u32 = if HOPPER || V == 1 { P::ROWS_AHEAD } else { P::ROWS_AHEAD * 3 / 4 };

    /// Starts the first sweep, or the second.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the kernel before has ended. In a launch that reduces, the second sweep
    /// starts once the first has ended.
    pub unsafe fn start(p: &'a Params, tile: &'a Tile<'a>, is_second_sweep: bool) -> Self {
        let cached_rows = if is_second_sweep && p.reduces != 0 { p.ring_rows.get() } else { 0 };
        let copied_rows = array::from_fn(|input| match input as u32 {
            input if input >= p.used_inputs => 0,
            input if input < P::REDUCED_INPUTS => tile.rows.saturating_sub(cached_rows),
            _ if is_second_sweep => tile.rows,
            _ => 0,
        });
        let own_slot = thread::thread_idx_x() * size_of::<[T; V]>() as u32;
        let ring = Shared::base() + Scratch::<T, P, V>::bytes(p.reduces != 0) + own_slot;
        let tops = array::from_fn(|input| tile.column_in(&p.inputs[input]));
        let pipeline = Self { p, tile, is_second_sweep, tops, copied_rows, ring, types: PhantomData };
        if HOPPER {
            for step in 0..opaque(Self::ROWS_AHEAD) {
                pipeline.start_copy(step);
            }
        }
        pipeline
    }

    /// Runs the sweep to its end, and hands each row to `visit`.
    ///
    /// # Safety
    ///
    /// It is called once, and nothing else uses the ring.
    pub unsafe fn for_each_row(&self, mut visit: impl FnMut(Row<'_, T, P, V, HOPPER>)) {
        for step in 0..self.tile.rows {
            if HOPPER {
                self.start_copy(step + Self::ROWS_AHEAD);
                // A constant argument cannot depend on a generic one. Waiting for more rows would be slower, not wrong.
                if Self::ROWS_AHEAD >= 8 { cp_async::wait::<8>() } else { cp_async::wait::<4>() }
            } else if step.is_multiple_of(Self::ROWS_AHEAD) {
                self.copy_batch(step);
            }
            let row = self.row_at(step);
            visit(Row { pipeline: self, index: row, slots: self.slots(row) });
        }
    }

    /// The row that a `step` visits. Past the sweep's end it is none of the thread's.
    fn row_at(&self, step: u32) -> u32 {
        if self.is_second_sweep { self.tile.rows.wrapping_sub(step + 1) } else { step }
    }

    /// The slot of the first input for a `row`.
    fn slots(&self, row: u32) -> Shared {
        self.ring + self.p.ring_rows.div_rem(row).1 * self.p.used_inputs * Self::PITCH
    }

    fn source(&self, input: usize, position: Position) -> Global<[T; V]> {
        position.below(self.tops[input], &self.p.inputs[input]).cast()
    }

    /// Starts the copies for a `step`, as one group.
    ///
    /// # Safety
    ///
    /// The row that had its slots has been visited.
    unsafe fn start_copy(&self, step: u32) {
        let row = self.row_at(step);
        if row < self.tile.rows {
            let (position, slots) = (self.tile.position::<V>(row), self.slots(row));
            for input in 0..Self::INPUTS {
                if row < self.copied_rows[input] {
                    let from = self.source(input, position).cast::<[u32; 4]>();
                    cp_async::copy(slots + input as u32 * Self::PITCH, from, size_of::<[T; V]>() as u32);
                }
            }
        }
        cp_async::commit();
    }

    /// Copies the rows for a batch of steps, from the `first` on.
    ///
    /// # Safety
    ///
    /// The rows that had their slots have been visited.
    unsafe fn copy_batch(&self, first: u32) {
        let mut words = [[[0; 4]; INPUTS]; MAX_ROWS_AHEAD];
        for i in 0..Self::ROWS_AHEAD as usize {
            let row = self.row_at(first + i as u32);
            let position = self.tile.position::<V>(row.min(self.tile.rows - 1));
            for input in 0..Self::INPUTS {
                let is_wanted = u32::from(row < self.copied_rows[input]);
                self.source(input, position).load_words_if(is_wanted, 1, &mut words[i][input]);
            }
        }
        for i in 0..Self::ROWS_AHEAD as usize {
            let row = self.row_at(first + i as u32);
            for input in 0..Self::INPUTS {
                if row < self.copied_rows[input] {
                    let vector = (&raw const words[i][input]).cast::<[T; V]>().read_unaligned();
                    (self.slots(row) + input as u32 * Self::PITCH).store(vector);
                }
            }
        }
    }
}

/// A row whose copies have landed.
pub(super) struct Row<'a, T, P, const V: usize, const HOPPER: bool> {
    pipeline: &'a Pipeline<'a, T, P, V, HOPPER>,
    index: u32,
    slots: Shared,
}

impl<T: Element, P: Pass<T>, const V: usize, const HOPPER: bool> Row<'_, T, P, V, HOPPER> {
    /// The thread's vector of an `input`.
    ///
    /// # Safety
    ///
    /// The sweep has that input.
    pub unsafe fn load(&self, input: u32) -> [T::Acc; V] {
        let vector: [T; V] = (self.slots + input * Pipeline::<T, P, V, HOPPER>::PITCH).load();
        array::from_fn(|i| vector[i].widen())
    }

    /// Rounds and writes the thread's vector of a `result`.
    ///
    /// # Safety
    ///
    /// The result is one of the launch's, and is present.
    pub unsafe fn store(&self, result: &Tensor, values: [T::Acc; V]) {
        let tile = self.pipeline.tile;
        let to = tile.position::<V>(self.index).below(tile.column_in(result), result);
        let tier = if HOPPER { Tier::Sm90a } else { Tier::Sm70 };
        let singles = || array::from_fn::<f32, V, _>(|i| bytemuck::cast(values[i]));
        match T::DTYPE {
            DType::Bf16 if V > 1 => to.cast().store(array::from_fn::<_, 4, _>(|i| bf16::word_on(tier, &singles(), i))),
            DType::F16 if V > 1 => to.cast().store(array::from_fn::<_, 4, _>(|i| f16::word_on(tier, &singles(), i))),
            _ => to.cast().store(array::from_fn::<_, V, _>(|i| T::narrow(values[i]))),
        }
    }
}

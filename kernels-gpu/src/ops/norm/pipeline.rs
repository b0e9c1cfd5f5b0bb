//! A thread's two sweeps over its rows: down them to reduce, and back up to apply.
//!
//! Each thread copies its vectors into its own slots of a ring in shared memory, so it needs no barrier. That keeps
//! loads in flight under a loop that is not unrolled, and so has room for every activation. The ring is also a cache:
//! the second sweep starts with the rows that the first left there, and goes on with those that are likeliest to be in L2.
//!
//! From Ampere on the copies are asynchronous, a fixed number of rows ahead. Otherwise they pass through registers, in
//! batches of that number.

use half::{bf16, f16};

use super::cursor::{Cursor, Sweep, Tensor};
use super::tile::Tile;
use super::tiled::{INPUTS, Params, tier};
use super::{Pass, Scratch, THREADS};
use crate::prelude::*;

const MAX_ROWS_AHEAD: usize = 8;

/// A thread's sweep over the inputs of the pass `P`, as vectors of `V` elements of `T`.
pub(super) struct Pipeline<'a, T, P, const V: usize, const SM: u32> {
    pub p: &'a Params,
    pub tile: &'a Tile<'a>,
    /// The sweep copies each input's rows up to these.
    copied_rows: [u32; INPUTS],
    /// The next row to copy, and where it lies.
    ahead: Place,
    sources: Cursor<INPUTS, V>,
    /// The next row to visit.
    current: Place,
    ring: Shared,
    types: PhantomData<(T, P)>,
}

/// A row, and the offset of its slots in the ring. Past a sweep's end the row is none of the thread's.
#[derive(Clone, Copy)]
struct Place {
    row: u32,
    slots: u32,
}

impl<'a, T: Element, P: Pass<T>, const V: usize, const SM: u32> Pipeline<'a, T, P, V, SM> {
    /// Whether its copies are asynchronous.
    pub const IS_ASYNC: bool = !is_before_ampere(tier(SM));
    /// The rows that a thread has in flight. A batch of vectors must fit Turing's 64 KiB beside the scratch.
    pub const ROWS_AHEAD: u32 = if Self::IS_ASYNC || V == 1 { P::ROWS_AHEAD } else { P::ROWS_AHEAD * 3 / 4 };

    /// Starts a `sweep`.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the kernel before has ended. In a launch that reduces, the sweep up starts
    /// once the one down has ended.
    pub unsafe fn start(p: &'a Params, tile: &'a Tile<'a>, sweep: Sweep) -> Self {
        let cached_rows = if sweep == Sweep::Up && p.reduces != 0 { p.ring_rows.get() } else { 0 };
        let copied_rows = array::from_fn(|input| match input as u32 {
            input if input >= p.used_inputs => 0,
            input if input < P::REDUCED_INPUTS => tile.rows.saturating_sub(cached_rows),
            _ => tile.rows,
        });
        // Opaque, or the addresses of the second sweep would hold registers throughout the first.
        let own_slot = opaque(thread::thread_idx_x()) * size_of::<[T; V]>() as u32;
        let ring = Shared::base() + Scratch::<T, P, V>::bytes(p.reduces != 0) + own_slot;
        let row = if sweep == Sweep::Down { 0 } else { tile.rows.saturating_sub(1) };
        let first = Place { row, slots: p.ring_rows.div_rem(row).1 * p.used_inputs * pitch::<T, V>() };
        let (sources, types) = (Cursor::new(tile, inputs(p), sweep), PhantomData);
        let mut pipeline = Self { p, tile, copied_rows, ahead: first, sources, current: first, ring, types };
        if Self::IS_ASYNC {
            for _ in 0..Self::ROWS_AHEAD {
                pipeline.start_copy(sweep);
            }
        }
        pipeline
    }

    /// Runs the `sweep` to its end, and hands each row to `visit`.
    ///
    /// # Safety
    ///
    /// It was started for that sweep, and nothing else uses the ring.
    pub unsafe fn for_each_row(mut self, sweep: Sweep, mut visit: impl FnMut(Row<T, V, SM>)) {
        let result = [if sweep == Sweep::Down { &self.p.residual_gradient } else { &self.p.result }];
        let mut destination = Cursor::<1, V>::new(self.tile, result, sweep);
        for step in 0..self.tile.rows {
            if Self::IS_ASYNC {
                self.start_copy(sweep);
                // A constant argument cannot depend on a generic one. Waiting for more rows would be slower, not wrong.
                if Self::ROWS_AHEAD >= 8 { cp_async::wait::<8>() } else { cp_async::wait::<4>() }
            } else if step.is_multiple_of(Self::ROWS_AHEAD) {
                self.copy_batch(sweep);
            }
            visit(Row { slots: self.ring + self.current.slots, result: destination.addresses[0].cast() });
            self.current = self.after(self.current, sweep);
            destination.advance(self.tile, result, sweep);
        }
    }

    /// How many of the inputs a `sweep` may read.
    fn inputs_of(sweep: Sweep) -> usize {
        if sweep == Sweep::Down || P::IS_BACKWARD { P::REDUCED_INPUTS as usize } else { 2 }
    }

    fn after(&self, Place { row, slots }: Place, sweep: Sweep) -> Place {
        let row_bytes = self.p.used_inputs * pitch::<T, V>();
        let last = (self.p.ring_rows.get() - 1) * row_bytes;
        match sweep {
            Sweep::Down => Place { row: row + 1, slots: if slots == last { 0 } else { slots + row_bytes } },
            Sweep::Up => Place { row: row.wrapping_sub(1), slots: if slots == 0 { last } else { slots - row_bytes } },
        }
    }

    fn pass_copied_row(&mut self, sweep: Sweep) {
        self.ahead = self.after(self.ahead, sweep);
        self.sources.advance(self.tile, inputs(self.p), sweep);
    }

    /// Starts the copies of the next row, as one group.
    ///
    /// # Safety
    ///
    /// The row that had its slots has been visited.
    unsafe fn start_copy(&mut self, sweep: Sweep) {
        for input in 0..Self::inputs_of(sweep) {
            if self.ahead.row < self.copied_rows[input] {
                let to = self.ring + self.ahead.slots + input as u32 * pitch::<T, V>();
                cp_async::copy(to, self.sources.addresses[input].cast::<[u32; 4]>(), size_of::<[T; V]>() as u32);
            }
        }
        cp_async::commit();
        self.pass_copied_row(sweep);
    }

    /// Copies the next batch of rows.
    ///
    /// # Safety
    ///
    /// The rows that had their slots have been visited.
    unsafe fn copy_batch(&mut self, sweep: Sweep) {
        let (mut words, mut place) = ([[[0; 4]; INPUTS]; MAX_ROWS_AHEAD], self.ahead);
        for i in 0..Self::ROWS_AHEAD as usize {
            for input in 0..Self::inputs_of(sweep) {
                let is_wanted = u32::from(self.ahead.row < self.copied_rows[input]);
                self.sources.addresses[input].cast::<T>().load_words_if(is_wanted, V, &mut words[i][input]);
            }
            self.pass_copied_row(sweep);
        }
        for i in 0..Self::ROWS_AHEAD as usize {
            for input in 0..Self::inputs_of(sweep) {
                if place.row < self.copied_rows[input] {
                    let vector = (&raw const words[i][input]).cast::<[T; V]>().read_unaligned();
                    (self.ring + place.slots + input as u32 * pitch::<T, V>()).store(vector);
                }
            }
            place = self.after(place, sweep);
        }
    }
}

fn inputs(p: &Params) -> [&Tensor; INPUTS] {
    array::from_fn(|input| &p.inputs[input])
}

/// The bytes from a thread's slot for one input to that for the next.
const fn pitch<T, const V: usize>() -> u32 {
    THREADS * size_of::<[T; V]>() as u32
}

/// A row whose copies have landed.
pub(super) struct Row<T: Element, const V: usize, const SM: u32> {
    slots: Shared,
    result: Global<[T; V]>,
}

impl<T: Element, const V: usize, const SM: u32> Row<T, V, SM> {
    /// The thread's vector of an `input`.
    ///
    /// # Safety
    ///
    /// The sweep has that input.
    pub unsafe fn load(&self, input: u32) -> [T::Acc; V] {
        let vector: [T; V] = (self.slots + input * pitch::<T, V>()).load();
        array::from_fn(|i| vector[i].widen())
    }

    /// Rounds and writes the thread's vector of the result or, on the way down, of the residual's gradient.
    ///
    /// # Safety
    ///
    /// That tensor is present.
    pub unsafe fn store(&self, values: [T::Acc; V]) {
        let (to, tier) = (self.result, tier(SM));
        let singles = || array::from_fn::<f32, V, _>(|i| bytemuck::cast(values[i]));
        match T::DTYPE {
            DType::Bf16 if V > 1 => to.cast().store(array::from_fn::<_, 4, _>(|i| bf16::word_on(tier, &singles(), i))),
            DType::F16 if V > 1 => to.cast().store(array::from_fn::<_, 4, _>(|i| f16::word_on(tier, &singles(), i))),
            _ => to.store(array::from_fn(|i| T::narrow(values[i]))),
        }
    }
}

//! The vector kernels for neighbouring positions. Up to a warp of lanes take turns with the vectors of a piece of one
//! channel. Each loads its vector's halo too, which L1 has from its neighbour's load.
//!
//! A row may start and end anywhere in a vector, if it starts at the same place in the input, the output and their
//! gradients. Pieces are whole batches of every lane, and count from the start of the row's first vector.

use super::heads::Heads;
use super::taps::{HALO, TapSums, Taps};
use super::{Axis, Params, Place, Role, Spec, TAPS, THREADS, Tensor, vector_tier};
use crate::gemm::epilogue::fusion::store_vector_if;
use crate::prelude::*;

/// The forward pass, with `V` positions in a vector and `BATCH` vectors in flight.
pub struct Fprop<T, const V: usize, const BATCH: usize>(PhantomData<T>);

impl<T: Packed, const V: usize, const BATCH: usize> Kernel for Fprop<T, V, BATCH> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Fprop, V * BATCH, V);
    const TIER: Tier = vector_tier(T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 7;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (place, step) = (p.map.place(), (p.map.lanes * V as u32) as i32);
        let (input, output) = (Row::<T, V>::new(&p, &p.input, &place), Row::<T, V>::new(&p, &p.output, &place));
        let (mut first, end) = input.lane_range(&p, &place);
        thread::launch_dependents_and_wait();
        if first >= end {
            return;
        }
        let load = |first: i32| {
            let mut batch = [Neighbourhood::<T, V>::ZEROS; BATCH];
            for i in 0..BATCH {
                batch[i] = input.load(first + i as i32 * step, [true, false]);
            }
            batch
        };
        let mut batch = load(first);
        let taps = Taps::<1>::load::<T>(&p, place.channel);
        loop {
            for i in 0..BATCH {
                output.store(first + i as i32 * step, taps.outputs(|at, tap| batch[i].met(at, tap)));
            }
            first += BATCH as i32 * step;
            if first >= end {
                return;
            }
            batch = load(first);
        }
    }
}

/// The backward pass. A piece of a row is a split of the partial sums.
///
/// The gradients of a vector's inputs need those of `REACH` = `V` + [`TAPS`] − 1 outputs.
pub struct Backward<T, const V: usize, const REACH: usize, const BATCH: usize>(PhantomData<T>);

impl<T: Packed, const V: usize, const REACH: usize, const BATCH: usize> Kernel for Backward<T, V, REACH, BATCH> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Backward, V * BATCH, V);
    const TIER: Tier = vector_tier(T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 4;

    unsafe fn run(p: Arguments<'_, Params>) {
        const { assert!(REACH == V + HALO) };
        let (place, step) = (p.map.place(), (p.map.lanes * V as u32) as i32);
        let row = |tensor| Row::<T, V>::new(&p, tensor, &place);
        let (input, output, result) = (row(&p.input), row(&p.output), row(&p.input_gradient));
        let (mut first, end) = input.lane_range(&p, &place);
        thread::launch_dependents_and_wait();
        let (taps, mut heads) = (Taps::<1>::load::<T>(&p, place.channel), Heads::new(&p, first));
        let mut sums = TapSums::<1>::ZERO;
        while first < end {
            let mut batch = [[Neighbourhood::<T, V>::ZEROS; 2]; BATCH];
            for i in 0..BATCH {
                let at = first + i as i32 * step;
                batch[i] = [input.load(at, [true, true]), output.load(at, [false, true])];
            }
            for i in 0..BATCH {
                let ([inputs, outputs], mut gradients) = (&batch[i], [0.0; REACH]);
                for at in 0..REACH {
                    gradients[at] = outputs.met(at, HALO);
                }
                gradients = taps.before_activation(gradients, |at, tap| inputs.met(at, tap));
                result.store(first, taps.input_gradients(|at, lag| gradients[at + lag]));
                let in_head = heads.mask(&p, first, V as i32);
                for at in 0..V {
                    gradients[at] = if in_head >> at & 1 == 0 { gradients[at] } else { 0.0 };
                }
                sums.add(V, &gradients, |at, tap| inputs.met(at, tap));
                first += step;
            }
        }
        let mut distance = p.map.lanes / 2;
        while distance > 0 {
            for i in 0..TAPS + 1 {
                sums.0[i][0] += sums.0[i][0].shuffle_xor(distance);
            }
            distance /= 2;
        }
        if place.exists && place.lane == 0 {
            sums.store(&p, place.outer * p.map.pieces + place.piece, place.channel);
        }
    }
}

const fn spec<T: Element>(role: Role, batch: usize, vector: usize) -> Spec {
    Spec { dtype: T::DTYPE, role, vectors_along: Some(Axis::Time), vector: vector as u32, batch: batch as u32 }
}

/// One channel of one row of the batch.
#[derive(Clone, Copy)]
struct Row<T, const V: usize> {
    start: Global<T>,
    length: i32,
}

impl<T: Packed, const V: usize> Row<T, V> {
    fn new(p: &Params, tensor: &Tensor, place: &Place) -> Self {
        Self { start: tensor.at(place.outer, place.channel, 0), length: p.length as i32 }
    }

    /// The position of a lane's first vector, which may start before the row, and the end of its piece.
    fn lane_range(self, p: &Params, place: &Place) -> (i32, i32) {
        let misalignment = (self.start.address() as usize / size_of::<T>() % V) as i32;
        let start = place.piece as i32 * p.map.span as i32 - misalignment;
        let end = if place.exists { (start + p.map.span as i32).min(self.length) } else { start };
        (start + (place.lane * V as u32) as i32, end)
    }

    fn at(self, position: i32) -> Global<T> {
        self.start.offset(i64::from(position) as u64)
    }

    fn has(self, position: i32) -> bool {
        (position as u32) < self.length as u32
    }

    /// Loads a vector, and whichever of the halos before and after it are wanted. Outside the row they are zeros.
    ///
    /// # Safety
    ///
    /// The row exists, and a vector starts at this `position`.
    unsafe fn load(self, position: i32, [before, after]: [bool; 2]) -> Neighbourhood<T, V> {
        let (mut loaded, mut is_cut) = (Neighbourhood::ZEROS, false);
        let parts = [(before, -(TAPS as i32), TAPS), (true, 0, V), (after, V as i32, TAPS)];
        for part in 0..3 {
            if let (true, offset, count) = parts[part] {
                let (first, last) = (position + offset, position + offset + count as i32 - 1);
                let is_whole = self.has(first) & self.has(last);
                self.at(position).offset(offset as u64).load_words_if(is_whole.into(), count, &mut loaded.words[part]);
                is_cut |= !is_whole & (last >= 0) & (first < self.length);
            }
        }
        if is_cut {
            for part in 0..3 {
                if let (true, offset, count) = parts[part] {
                    loaded.words[part] = self.load_elements(position + offset, count);
                }
            }
        }
        loaded
    }

    /// The words of `count` elements from `first` on, loaded one by one.
    ///
    /// # Safety
    ///
    /// The row exists.
    unsafe fn load_elements(self, first: i32, count: usize) -> [u32; 4] {
        let (mut words, start) = ([0; 4], self.at(first));
        for i in 0..count {
            let (mut element, byte) = ([0; 4], i * size_of::<T>());
            start.offset(i as u64).load_words_if(self.has(first + i as i32).into(), 1, &mut element);
            words[byte / 4] |= element[0] << (byte % 4 * 8);
        }
        words
    }

    /// Stores as much of a vector as lies in the row.
    ///
    /// # Safety
    ///
    /// The row exists, and one of the thread's vectors starts at this `position`.
    unsafe fn store(self, position: i32, values: [f32; V]) {
        let (to, is_whole) = (self.at(position), self.has(position) & self.has(position + V as i32 - 1));
        store_vector_if::<T, V>(to, is_whole, &values);
        if !is_whole & (position < self.length) {
            for i in 0..V {
                store_vector_if::<T, 1>(to.offset(i as u64), self.has(position + i as i32), &[values[i]]);
            }
        }
    }
}

/// A vector as it is stored, between the [`TAPS`] elements before it and as many after.
#[derive(Clone, Copy)]
struct Neighbourhood<T, const V: usize> {
    words: [[u32; 4]; 3],
    element: PhantomData<T>,
}

impl<T: Packed, const V: usize> Neighbourhood<T, V> {
    const ZEROS: Self = Self { words: [[0; 4]; 3], element: PhantomData };

    /// The element that a `tap` meets for the output so many positions into the vector.
    fn met(&self, position: usize, tap: usize) -> f32 {
        match position + tap + 1 {
            index @ ..TAPS => T::element(&self.words[0], index),
            index if index < TAPS + V => T::element(&self.words[1], index - TAPS),
            index => T::element(&self.words[2], index - TAPS - V),
        }
    }
}

//! The vector kernels for neighbouring channels. A thread slides a window along a piece of one vector of channels.
//!
//! The input, the output and their gradients are whole, aligned vectors at each position, and their positions are
//! fewer than 2³¹ bytes apart. A unit has one lane, and a piece is at least [`TAPS`] long.

use super::heads::Heads;
use super::taps::{HALO, TapSums, Taps, widened};
use super::{Axis, Params, Place, Role, Spec, TAPS, THREADS, Tensor, vector_tier};
use crate::gemm::epilogue::fusion::store_vector_if;
use crate::prelude::*;

/// The forward pass, with `V` channels in a vector and `BATCH` vectors in flight.
pub struct Fprop<T, const V: usize, const BATCH: usize>(PhantomData<T>);

impl<T: Packed, const V: usize, const BATCH: usize> Kernel for Fprop<T, V, BATCH> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Fprop, V, BATCH);
    const TIER: Tier = vector_tier(T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = if size_of::<T>() == 2 { 5 } else { 4 };

    unsafe fn run(p: Arguments<'_, Params>) {
        let Some(piece) = Piece::<V>::of_thread(&p) else { return };
        let (mut input, mut output) = (piece.cursor::<T>(&p.input), piece.cursor::<T>(&p.output));
        let (mut halo, mut batch, mut left) = ([[0; 4]; HALO], [[0; 4]; BATCH], piece.end - piece.start);
        input.load_halo(&mut halo, piece.start);
        input.load(&mut batch, left);
        let (taps, mut window) = (Taps::<V>::load::<T>(&p, piece.channel), Window::<V>::after::<T>(&halo));
        while left > 0 {
            for i in 0..BATCH {
                window.push(widened::<T, V>(&batch[i]));
                output.store(i as i32, (i as i32) < left, taps.outputs(|c, tap| window.0[tap][c]));
            }
            (input, output, left) = (input.after(BATCH), output.after(BATCH), left - BATCH as i32);
            input.load(&mut batch, left);
        }
    }
}

/// The backward pass. A piece of a row is a split of the partial sums.
///
/// An input's gradient needs the outputs' up to [`TAPS`] − 1 positions later, so a thread walks that far past its piece.
pub struct Backward<T, const V: usize, const BATCH: usize>(PhantomData<T>);

impl<T: Packed, const V: usize, const BATCH: usize> Kernel for Backward<T, V, BATCH> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<T>(Role::Backward, V, BATCH);
    const TIER: Tier = vector_tier(T::DTYPE);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 3;

    unsafe fn run(p: Arguments<'_, Params>) {
        let Some(piece @ Piece { start, end, .. }) = Piece::<V>::of_thread(&p) else { return };
        let (mut input, mut output) = (piece.cursor::<T>(&p.input), piece.cursor::<T>(&p.output));
        let (mut result, mut halo) = (piece.cursor::<T>(&p.input_gradient), [[0; 4]; HALO]);
        input.load_halo(&mut halo, start);
        let (taps, mut heads) = (Taps::<V>::load::<T>(&p, piece.channel), Heads::new(&p, start));
        let (mut inputs, mut gradients) = (Window::<V>::after::<T>(&halo), Window([[0.0; V]; TAPS]));
        let (mut sums, mut first, last) = (TapSums::<V>::ZERO, start, end + HALO as i32);
        while first < last {
            let (mut batches, left) = ([[[0; 4]; BATCH]; 2], last.min(p.length as i32) - first);
            input.load(&mut batches[0], left);
            output.load(&mut batches[1], left);
            let in_head = heads.mask(&p, first, BATCH as i32);
            for i in 0..BATCH {
                let position = first + i as i32;
                inputs.push(widened::<T, V>(&batches[0][i]));
                let met = |c: usize, tap: usize| inputs.0[tap][c];
                gradients.push(taps.before_activation(widened::<T, V>(&batches[1][i]), met));
                if (position < end) & (in_head >> i & 1 == 0) {
                    sums.add(V, &gradients.0[HALO], met);
                }
                let is_own = (position >= start + HALO as i32) & (position < last);
                result.store(i as i32 - HALO as i32, is_own, taps.input_gradients(|c, lag| gradients.0[lag][c]));
            }
            (input, output, result) = (input.after(BATCH), output.after(BATCH), result.after(BATCH));
            first += BATCH as i32;
        }
        sums.store(&p, piece.split, piece.channel);
    }
}

const fn spec<T: Element>(role: Role, vector: usize, batch: usize) -> Spec {
    Spec { dtype: T::DTYPE, role, vectors_along: Some(Axis::Channel), vector: vector as u32, batch: batch as u32 }
}

/// A thread's positions of `V` channels.
#[derive(Clone, Copy)]
struct Piece<const V: usize> {
    row: u64,
    channel: u64,
    split: u64,
    start: i32,
    end: i32,
}

impl<const V: usize> Piece<V> {
    /// Also waits for the kernel before.
    ///
    /// # Safety
    ///
    /// Called from a running kernel.
    unsafe fn of_thread(p: &Params) -> Option<Self> {
        let Place { exists, outer: row, channel, piece, .. } = p.map.place();
        let start = piece as i32 * p.map.span as i32;
        let end = (start + p.map.span as i32).min(p.length as i32);
        thread::launch_dependents_and_wait();
        exists.then_some(Self { row, channel: channel * V as u64, split: row * p.map.pieces + piece, start, end })
    }

    fn cursor<T: Packed>(&self, tensor: &Tensor) -> Cursor<T, V> {
        let stride_bytes = tensor.strides[2] as i32 * size_of::<T>() as i32;
        Cursor { vector: tensor.at(self.row, self.channel, self.start as u64), stride_bytes }
    }
}

/// A thread's vector at some position of a tensor.
#[derive(Clone, Copy)]
struct Cursor<T, const V: usize> {
    vector: Global<T>,
    stride_bytes: i32,
}

impl<T: Packed, const V: usize> Cursor<T, V> {
    fn at(self, step: i32) -> Global<T> {
        self.vector.strided(step, self.stride_bytes)
    }

    fn after(self, steps: usize) -> Self {
        Self { vector: self.at(steps as i32), ..self }
    }

    /// Loads the first `count` vectors of a batch, and leaves the rest as they are.
    ///
    /// # Safety
    ///
    /// They lie in the row.
    unsafe fn load<const N: usize>(self, batch: &mut [[u32; 4]; N], count: i32) {
        for i in 0..N {
            self.at(i as i32).load_words_if(((i as i32) < count).into(), V, &mut batch[i]);
        }
    }

    /// Loads the vectors before a piece, unless it is the first of its row.
    ///
    /// # Safety
    ///
    /// The cursor is at the piece's `start`.
    unsafe fn load_halo(self, halo: &mut [[u32; 4]; HALO], start: i32) {
        Self { vector: self.at(-(HALO as i32)), ..self }.load(halo, start);
    }

    /// # Safety
    ///
    /// If `wanted`, the position so many `steps` on is in the thread's piece.
    unsafe fn store(self, steps: i32, wanted: bool, values: [f32; V]) {
        store_vector_if::<T, V>(self.at(steps), wanted, &values);
    }
}

/// The latest vectors, oldest first. In an unrolled loop, sliding it only renames registers.
struct Window<const V: usize>([[f32; V]; TAPS]);

impl<const V: usize> Window<V> {
    fn after<T: Packed>(halo: &[[u32; 4]; HALO]) -> Self {
        let mut window = Self([[0.0; V]; TAPS]);
        for i in 0..HALO {
            window.push(widened::<T, V>(&halo[i]));
        }
        window
    }

    fn push(&mut self, vector: [f32; V]) {
        for i in 0..HALO {
            self.0[i] = self.0[i + 1];
        }
        self.0[HALO] = vector;
    }
}

//! Sums a tensor over all axes but one, whole or in splits: the bias gradient.
//!
//! The tensor is a table of vectors, each one element or 16 bytes of them, with a column for each sum and a row for
//! each term. A block takes a few columns and one split of the rows. Its threads add up their shares in registers, and
//! then each other's in shared memory, always in the same order.
//!
//! Types are run-time values that all threads share. So the splits' partials are just a smaller tensor for this kernel,
//! which may keep a second axis and split again. That is why they do not go to `split_k_reduce`.
//!
//! A second row takes the tensor back through an activation first, and stores that too. So the activation's backward pass
//! and the bias gradient share one pass over memory.

use crate::gemm::epilogue::activation::Function;
use crate::gemm::epilogue::batches::rotated;
use crate::prelude::*;

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The most axes that are summed over.
pub const AXES: usize = 4;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = THREADS * (MAX_VECTOR_ELEMENTS * size_of::<f32>()) as u32;
/// The loads that a thread has in flight.
pub const BATCH: usize = 8;
const MAX_VECTOR_ELEMENTS: usize = 8;

/// An axis that is summed over.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// Its size.
    pub size: WideDivisor,
    /// From one index to the next.
    pub stride: u64,
    /// The indices from one of a thread's terms to the next: this axis's digit of [`Params::column_threads`].
    pub hop: u64,
    /// The bytes from the axis's end back to its start, and one index along the next axis. It wraps if negative.
    pub wrap: u64,
}

/// The argument of [`ChannelSum`]. Strides are in bytes, and every vector is aligned. The grid has a block for each
/// split of each tile, with [`SHARED_BYTES`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The tensor.
    pub from: Global<u8>,
    /// The results, split × sum, which become `alpha * sum + beta * old`. Null drops them.
    pub to: Global<u8>,
    /// The activation, if the kernel has one.
    pub backward: Backward,
    /// The factor of a sum.
    pub alpha: Scalar,
    /// The factor of the old result.
    pub beta: Scalar,
    /// The axes that index the terms, innermost first, without the outermost.
    pub axes: [Axis; AXES - 1],
    /// The stride of the outermost axis.
    pub outer_stride: u64,
    /// From one of a thread's terms to the next, unless an axis wraps.
    pub hop: u64,
    /// From one column to the next.
    pub column_stride: u64,
    /// The columns.
    pub columns: u64,
    /// The rows, one for each term of a sum.
    pub terms: u64,
    /// The rows in a split.
    pub split_terms: u64,
    /// The tiles of `width` columns.
    pub tiles: Divisor,
    /// The columns that a block takes.
    pub width: u32,
    /// The threads that share a column. Times `width`, they fit a block.
    pub column_threads: u32,
    /// The length of the block's inner axis: `column_threads` if `terms_innermost`, or else `width`.
    pub neighbours: Divisor,
    /// Whether neighbouring threads and the elements of a vector are terms of one sum. Otherwise each has its own.
    pub terms_innermost: u32,
    /// The number of `axes` in use.
    pub inner_axes: u32,
    /// The elements in a vector.
    pub vector_elements: u32,
    /// The tensor's [`DType`].
    pub dtype: u32,
    /// The results' [`DType`], which is summed in the same type.
    pub result_dtype: u32,
    /// Whether the old results are read.
    pub accumulates: u32,
}

/// An activation's backward pass. The summed tensor is its output's gradient, and the others have the same type and strides.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Backward {
    /// The activation.
    pub function: Function,
    /// The bytes from the summed tensor to the activation's input or output. They wrap.
    pub saved_offset: u64,
    /// Those to the input's gradient, which is written, and summed in that tensor's place.
    pub result_offset: u64,
    /// Nonzero if it is the output that was saved.
    pub has_outputs: u64,
}

/// The kernel. Its [`Kernel::Spec`] is whether it `HAS_ACTIVATION`.
pub struct ChannelSum<const HAS_ACTIVATION: bool>;

impl<const HAS_ACTIVATION: bool> Kernel for ChannelSum<HAS_ACTIVATION> {
    type Params = Params;
    type Spec = bool;
    const SPEC: bool = HAS_ACTIVATION;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 2;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (far, near) = p.neighbours.div_rem(thread::thread_idx_x());
        let (column, rank) = if p.terms_innermost != 0 { (far, near) } else { (near, far) };
        let (split, tile) = p.tiles.div_rem(thread::block_idx_x());
        let (split, left) = (u64::from(split), u64::from(tile) * u64::from(p.width));
        let start = Cursor::new(&p, split, left + u64::from(column), rank);
        thread::launch_dependents_and_wait();
        let share = Share::<HAS_ACTIVATION> { p: &p, start, split, left, column, rank };
        if p.dtype == DType::F64 as u32 { share.reduce::<f64>() } else { share.reduce::<f32>() }
    }
}

/// One thread's place in one split of a tile. Shared memory holds the tile's sums as rank × column × element.
struct Share<'a, const HAS_ACTIVATION: bool> {
    p: &'a Params,
    start: Cursor,
    split: u64,
    /// The tile's first column.
    left: u64,
    column: u32,
    /// Its index among the threads that share the column.
    rank: u32,
}

impl<const HAS_ACTIVATION: bool> Share<'_, HAS_ACTIVATION> {
    /// Computes and stores the block's sums.
    ///
    /// # Safety
    ///
    /// Collective over the block. The contract of [`Params`] holds, and both its types are accumulated in `R`.
    unsafe fn reduce<R: Real>(&self) {
        let p = self.p;
        if self.column < p.width && self.rank < p.column_threads {
            with_summed_element!(R, p.dtype, T => match p.vector_elements {
                1 => self.keep(self.sum::<T, 1>()),
                _ => self.keep(self.sum::<T, { 16 / size_of::<T>() }>()),
            });
        }
        if HAS_ACTIVATION && p.to.is_null() {
            return;
        }
        thread::sync_threads();
        self.add_threads::<R>();
        with_summed_element!(R, p.result_dtype, V => self.write::<V>());
    }

    /// Each element's sum over this thread's vectors.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the tensor's vectors are `N` elements of `T`.
    unsafe fn sum<T: Element, const N: usize>(&self) -> [T::Acc; N] {
        let (mut acc, mut cursor) = (TwoLevelAcc::<T::Acc, N>::ZERO, self.start);
        while cursor.terms_left > 0 {
            let terms_left = cursor.terms_left.min(u32::MAX.into()) as u32;
            let recent = match HAS_ACTIVATION {
                true => self.sum_gradients::<T, N>(cursor.advance(self.p), terms_left),
                false => self.sum_batch::<T, N>(cursor.advance(self.p), terms_left),
            };
            acc.add(T::Acc::of(1.0), recent);
        }
        acc.total()
    }

    /// Each element's sum over the vectors at these `addresses`, as far as the split has `terms_left`.
    ///
    /// # Safety
    ///
    /// The addresses are the cursor's, and the tensor's vectors are `N` elements of `T`.
    unsafe fn sum_batch<T: Element, const N: usize>(
        &self,
        addresses: [Global<u8>; BATCH],
        terms_left: u32,
    ) -> [T::Acc; N] {
        let (mut vectors, mut sums) = ([[T::zeroed(); N]; BATCH], [T::Acc::ZERO; N]);
        for i in 0..BATCH {
            if i as u32 * self.p.column_threads < terms_left {
                vectors[i] = addresses[i].cast().load();
            }
        }
        for i in 0..BATCH {
            for j in 0..N {
                sums[j] = sums[j] + vectors[i][j].widen();
            }
        }
        sums
    }

    /// The same for the gradients of the activation's input, which it stores. Each takes two loads.
    ///
    /// # Safety
    ///
    /// As [`Self::sum_batch`], and no other thread has these vectors.
    unsafe fn sum_gradients<T: Element, const N: usize>(
        &self,
        mut addresses: [Global<u8>; BATCH / 2],
        terms_left: u32,
    ) -> [T::Acc; N] {
        let (backward, exists) = (&self.p.backward, |i: u32| i * self.p.column_threads < terms_left);
        let (mut words, mut sums) = ([[[0u32; 4]; 2]; BATCH / 2], [T::Acc::ZERO; N]);
        for i in 0..BATCH / 2 {
            let [saved, gradient] = [addresses[i].offset(backward.saved_offset), addresses[i]];
            saved.cast::<T>().load_words_if(exists(i as u32).into(), N, &mut words[i][0]);
            gradient.cast::<T>().load_words_if(exists(i as u32).into(), N, &mut words[i][1]);
        }
        let widened = |words: [u32; 4]| {
            let vector: [T; N] = bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..size_of::<[T; N]>()]);
            array::from_fn::<_, N, _>(|j| vector[j].widen())
        };
        // The loop stays rolled, as the derivatives are long. So each vector moves up to the first place.
        for i in 0..opaque(BATCH as u32 / 2) {
            let (saved, gradients) = (widened(words[0][0]), widened(words[0][1]));
            let gradients = match backward.has_outputs {
                0 => backward.function.backward(saved, gradients),
                _ => backward.function.backward_from_outputs(saved, gradients),
            };
            if exists(i) {
                addresses[0].offset(backward.result_offset).cast().store(T::narrow_each(gradients));
            }
            for j in 0..N {
                sums[j] = sums[j] + gradients[j];
            }
            words = bytemuck::cast(rotated::<u32, { 4 * BATCH }>(bytemuck::cast(words), 8));
            addresses = rotated(addresses, 1);
        }
        sums
    }

    /// Puts this thread's sums into shared memory.
    ///
    /// # Safety
    ///
    /// The thread has a place in the tile, and `N` is the elements in a vector.
    unsafe fn keep<R: Real, const N: usize>(&self, mut sums: [R; N]) {
        let first = (self.rank * self.p.width + self.column) * self.p.column_sums();
        for j in 1..N {
            if self.p.terms_innermost != 0 {
                sums[0] = sums[0] + sums[j];
            } else {
                cell::<R>(first + j as u32).store(sums[j]);
            }
        }
        cell::<R>(first).store(sums[0]);
    }

    /// Adds up the sums of each column's threads, into those of rank 0. It ends in a barrier.
    ///
    /// # Safety
    ///
    /// Collective over the block, after a barrier that follows every thread's [`Self::keep`].
    unsafe fn add_threads<R: Real>(&self) {
        const FOLDS: u32 = 8;
        let (mut ranks, sums) = (self.p.column_threads, self.p.width * self.p.column_sums());
        while ranks > 1 {
            let (kept, mut index) = (ranks.div_ceil(FOLDS), thread::thread_idx_x());
            while index < kept * sums {
                let mut total = R::ZERO;
                for fold in 0..FOLDS {
                    let other = index + fold * kept * sums;
                    total = total + if other < ranks * sums { cell::<R>(other).load() } else { R::ZERO };
                }
                cell::<R>(index).store(total);
                index += THREADS;
            }
            thread::sync_threads();
            ranks = kept;
        }
    }

    /// # Safety
    ///
    /// It follows [`Self::add_threads`], and `V` is the results' type.
    unsafe fn write<V: Element>(&self) {
        let (p, mut index) = (self.p, thread::thread_idx_x());
        let results = p.to.cast::<V>().offset((self.split * p.columns + self.left) * u64::from(p.column_sums()));
        while index < (p.columns - self.left).min(p.width.into()) as u32 * p.column_sums() {
            let result = results.offset(index.into());
            let mut value = V::Acc::from_scalar(p.alpha) * cell::<V::Acc>(index).load();
            if p.accumulates != 0 {
                value = V::Acc::from_scalar(p.beta).fma(result.load().widen(), value);
            }
            result.store(V::narrow(value));
            index += THREADS;
        }
    }
}

impl Params {
    /// The sums that a column yields.
    pub const fn column_sums(&self) -> u32 {
        if self.terms_innermost != 0 { 1 } else { self.vector_elements }
    }
}

/// A thread's next term. It counts like an odometer, as a division for each load would cost more than the load.
#[derive(Clone, Copy)]
struct Cursor {
    address: Global<u8>,
    indices: [u64; AXES - 1],
    /// The terms from it to the end of the split, other threads' included.
    terms_left: u64,
}

impl Cursor {
    fn new(p: &Params, split: u64, column: u64, rank: u32) -> Self {
        let mut rest = split * p.split_terms + u64::from(rank);
        let end = if column < p.columns { p.terms.min((split + 1) * p.split_terms) } else { 0 };
        let (terms_left, mut indices) = (end.saturating_sub(rest), [0; AXES - 1]);
        let mut address = p.from.offset(column.wrapping_mul(p.column_stride));
        for axis in 0..AXES - 1 {
            if (axis as u32) < p.inner_axes {
                (rest, indices[axis]) = p.axes[axis].size.div_rem(rest);
                address = address.offset(indices[axis] * p.axes[axis].stride);
            }
        }
        Self { address: address.offset(rest.wrapping_mul(p.outer_stride)), indices, terms_left }
    }

    /// Passes `COUNT` terms, and returns where they lie.
    fn advance<const COUNT: usize>(&mut self, p: &Params) -> [Global<u8>; COUNT] {
        let (mut hops, mut carries) = ([p.hop; COUNT], [false; COUNT]);
        for axis in 0..AXES - 1 {
            if (axis as u32) < p.inner_axes {
                let (Axis { size, hop, wrap, .. }, index) = (p.axes[axis], &mut self.indices[axis]);
                for i in 0..COUNT {
                    *index += hop + u64::from(carries[i]);
                    carries[i] = *index >= size.get();
                    if carries[i] {
                        (*index, hops[i]) = (*index - size.get(), hops[i].wrapping_add(wrap));
                    }
                }
            }
        }
        let mut addresses = [self.address; COUNT];
        for i in 0..COUNT {
            (addresses[i], self.address) = (self.address, self.address.offset(hops[i]));
        }
        self.terms_left = self.terms_left.saturating_sub(COUNT as u64 * u64::from(p.column_threads));
        addresses
    }
}

fn cell<R>(index: u32) -> Shared {
    Shared::base() + index * size_of::<R>() as u32
}

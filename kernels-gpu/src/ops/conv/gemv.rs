//! Pointwise layers so small that their time is all latency, as those of squeeze-and-excitation are.
//!
//! It is a GEMV's kernel, for a matrix of results: a few threads share each result's dot product, read both operands
//! through the caches at any strides, and reduce their sums in a fixed order. Nothing is staged or repacked, so one round
//! of loads can be all that lies between the launch and the stores.

use crate::gemm::epilogue::destination::{Column, Destination};
use crate::prelude::*;

/// Threads in a block.
pub const THREADS: u32 = 256;
/// The terms that a thread loads at once.
pub const BATCH: u32 = 8;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = THREADS * size_of::<f64>() as u32;

/// The argument of [`Gemv`]. The grid has a thread for each split of each result, in whole blocks.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The result, of one group.
    pub destination: Destination,
    /// A and B.
    pub operands: [Global<u8>; 2],
    /// Each one's strides in bytes: along M or N, and along K.
    pub strides: [[i32; 2]; 2],
    /// The terms of a dot product, fewer than 2³⁰.
    pub terms: u32,
    /// The rows times the columns, fewer than 2³⁰.
    pub results: u32,
    /// The rows if neighbouring results go down a column, and otherwise the columns.
    pub inner: Divisor,
    /// Nonzero if they go down a column.
    pub is_along_m: u32,
    /// The logarithm of the threads that share a result.
    pub split_bits: u32,
    /// Nonzero if those are neighbours. Otherwise neighbours have neighbouring results.
    pub is_along_k: u32,
}

/// The kernel. Its [`Kernel::Spec`] is the operands' type.
pub struct Gemv<T>(PhantomData<T>);

impl<T: Element> Kernel for Gemv<T> {
    type Params = Params;
    type Spec = DType;
    const SPEC: DType = T::DTYPE;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;

    unsafe fn run(p: Arguments<'_, Params>) {
        let (thread, result_bits) = (thread::thread_idx_x(), THREADS.ilog2() - p.split_bits);
        let [split_shift, result_shift] = if p.is_along_k != 0 { [0, p.split_bits] } else { [result_bits, 0] };
        let split_mask = ((1 << p.split_bits) - 1) << split_shift;
        let split = (thread & split_mask) >> split_shift;
        let result = (thread::block_idx_x() << result_bits) + ((thread & !split_mask) >> result_shift);

        let (outer, inner) = p.inner.div_rem(result.min(p.results - 1));
        let [row, column] = if p.is_along_m != 0 { [inner, outer] } else { [outer, inner] };
        let place = p.destination.place(p.destination.row_offset(row), Column { group: 0, index: column });
        let line = |i: usize, index: u32| p.operands[i].cast::<T>().strided(index as i32, p.strides[i][0]);
        let lines = [line(0, row), line(1, column)];
        thread::launch_dependents_and_wait();

        let total = reduce(Self::dot(&p, lines, split), split_mask);
        if let Some(place) = place.filter(|_| split == 0 && result < p.results) {
            p.destination.epilogue.finish_as(p.destination.epilogue.dtype as u32, total, place);
        }
    }
}

impl<T: Element> Gemv<T> {
    /// One `split`'s share of the dot product of a row of A and a column of B.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the `lines` start at the first term.
    unsafe fn dot(p: &Params, lines: [Global<T>; 2], split: u32) -> T::Acc {
        let (mut acc, mut first) = (T::Acc::ZERO, split);
        while first < p.terms {
            let mut factors = [[T::zeroed(); 2]; BATCH as usize];
            for i in 0..BATCH {
                let term = first + (i << p.split_bits);
                let load = |i: usize| lines[i].strided(term as i32, p.strides[i][1]).load_if(term < p.terms);
                factors[i as usize] = [load(0), load(1)];
            }
            for i in 0..BATCH as usize {
                acc = factors[i][0].widen().fma(factors[i][1].widen(), acc);
            }
            first += BATCH << p.split_bits;
        }
        acc
    }
}

/// Adds up the `sum`s of the threads whose indices differ only in the bits of `mask`. The first of them gets the total.
///
/// # Safety
///
/// Collective over the block, which has [`SHARED_BYTES`].
unsafe fn reduce<R: Real>(mut sum: R, mask: u32) -> R {
    for bit in 0..LANES.ilog2() {
        if mask & 1 << bit != 0 {
            sum = sum + sum.shuffle_xor(1 << bit);
        }
    }
    if mask >= LANES {
        let (thread, slot) = (thread::thread_idx_x(), |thread: u32| Shared::base() + thread * size_of::<R>() as u32);
        slot(thread).store(sum);
        thread::sync_threads();
        for warp in 1..THREADS / LANES {
            if (warp * LANES) & !mask == 0 {
                sum = sum + slot(thread ^ (warp * LANES)).load();
            }
        }
    }
    sum
}

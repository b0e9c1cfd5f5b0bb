//! The analysis of a sparse pattern: checking and listing its entries, sorting them, cutting rows, and finding tiles.
//!
//! Apart from [`import`], [`scan`] and [`sort`], each kernel is a [`Step`] or a [`Measure`] over a range of indices. Their
//! atomics are on integers and commute, so no table depends on the order in which threads run.
//!
//! The family describes a kernel by the type of its argument.

pub mod census;
pub mod cover;
pub mod cut;
pub mod import;
pub mod rows;
pub mod scan;
pub mod sort;

use core::any::TypeId;

use crate::prelude::*;

/// The threads in a block of each kernel.
pub const THREADS: u32 = 256;
const WARPS: u32 = THREADS / LANES;

/// Work that is independent for each index.
pub trait Step: Pod {
    /// The number of indices.
    fn count(&self) -> u64;

    /// # Safety
    ///
    /// The index is under the count, and the arrays are as the fields describe them.
    unsafe fn run(&self, index: u64);
}

/// A number for each index, of which the greatest is wanted.
pub trait Measure: Pod {
    /// The number of indices.
    fn count(&self) -> u64;

    /// Where the greatest goes. It starts as zero.
    fn result(&self) -> Global<u32>;

    /// # Safety
    ///
    /// As [`Step::run`].
    unsafe fn at(&self, index: u64) -> u32;
}

/// Runs a step on any grid.
pub struct ForEach<S>(PhantomData<S>);

impl<S: Step> Kernel for ForEach<S> {
    type Params = S;
    type Spec = TypeId;
    const SPEC: TypeId = TypeId::of::<S>();
    const THREADS: u32 = THREADS;

    unsafe fn run(step: Arguments<'_, S>) {
        each_index(step.count(), |index| step.run(index));
    }
}

/// Finds the maximum of a measure on any grid.
pub struct Maximum<M>(PhantomData<M>);

impl<M: Measure> Kernel for Maximum<M> {
    type Params = M;
    type Spec = TypeId;
    const SPEC: TypeId = TypeId::of::<M>();
    const THREADS: u32 = THREADS;

    unsafe fn run(measure: Arguments<'_, M>) {
        let mut most = 0;
        each_index(measure.count(), |index| most = measure.at(index).max(most));
        for bit in 0..LANES.ilog2() {
            most = most.max(warp::shuffle_xor(most, 1 << bit));
        }
        if warp::lane_id() == 0 && most > 0 {
            measure.result().atomic_max(most);
        }
    }
}

/// Visits this thread's share of `count` indices.
fn each_index(count: u64, mut visit: impl FnMut(u64)) {
    let mut index = u64::from(thread::block_idx_x()) * u64::from(THREADS) + u64::from(thread::thread_idx_x());
    while index < count {
        visit(index);
        index += u64::from(thread::grid_dim_x()) * u64::from(THREADS);
    }
}

/// The first of `len` indices that `is_before` fails, by bisection, or `len`.
fn partition_point(len: u32, is_before: impl Fn(u32) -> bool) -> u32 {
    let (mut first, mut end) = (0, len);
    while first < end {
        let middle = first + (end - first) / 2;
        if is_before(middle) { first = middle + 1 } else { end = middle }
    }
    first
}

/// A pattern's entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Entries {
    /// Each one's row, and each one's column.
    pub lists: [Global<u32>; 2],
    /// Their number.
    pub len: u64,
}

impl Entries {
    /// The row and the column of an entry.
    ///
    /// # Safety
    ///
    /// There is one at that position.
    unsafe fn get(&self, position: u64) -> [u32; 2] {
        array::from_fn(|side| self.lists[side].offset(position).load())
    }
}

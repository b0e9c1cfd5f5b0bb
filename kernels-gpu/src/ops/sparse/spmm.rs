//! SpMM on any GPU: `output = α sparse · dense + β output`.
//!
//! A thread accumulates one vector of `N` elements over one [segment](super::segments), in the order of its entries. A
//! row of several segments is split-K: it leaves partials, which a second launch adds in order.

pub mod densified;
pub mod tiles;

use crate::gemm::epilogue::values::Values;
use crate::gemm::split_k::reduce::Splits;
use crate::ops::sparse::dense::{Dense, VectorSpec};
use crate::ops::sparse::segments::Segment;
use crate::prelude::*;

/// The argument of the gather kernel and of the one that adds partials. An *item* is a vector of a segment in a batch, and any grid works.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The sparse matrix's values.
    pub values: Values,
    /// The dense operand. Its rows suit [`Dense::vector`].
    pub dense: Dense,
    /// The output.
    pub output: Dense,
    /// The partials, as slot × batch × vector.
    pub partials: Global<u8>,
    /// The segments.
    pub segments: Global<Segment>,
    /// Each entry's row of the dense operand, in order of the output's rows.
    pub sources: Global<u32>,
    /// Each of those entries' position among the values, or null if that is its index.
    pub positions: Global<u32>,
    /// The vectors in a row.
    pub vectors: WideDivisor,
    /// The number of batches.
    pub batches: WideDivisor,
    /// The number of items.
    pub items: u64,
    /// The factor of the product.
    pub alpha: Scalar,
    /// The factor of the old output.
    pub beta: Scalar,
    /// Nonzero if the old output is read.
    pub accumulates: u32,
    /// Nonzero if the output's rows are laid out as vectors of more than one element need.
    pub stores_vectors: u32,
}

struct Item {
    segment: Segment,
    batch: u64,
    vector: u32,
}

impl Params {
    /// Calls `compute` for each of this thread's items, once the kernel before has ended.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and every thread of a grid with blocks of `threads` calls this.
    unsafe fn each_item(&self, threads: u32, compute: impl Fn(Item)) {
        thread::launch_dependents_and_wait();
        let mut item = u64::from(thread::block_idx_x()) * u64::from(threads) + u64::from(thread::thread_idx_x());
        while item < self.items {
            let (rest, vector) = self.vectors.div_rem(item);
            let (segment, batch) = self.batches.div_rem(rest);
            let segment = self.segments.offset(segment).load();
            if segment.row != Segment::PADDING.row {
                compute(Item { segment, batch, vector: vector as u32 });
            }
            item += u64::from(thread::grid_dim_x()) * u64::from(threads);
        }
    }

    /// The partials of an item's vector in a `slot`.
    fn partial<R: Real, const N: usize>(&self, slot: u32, item: &Item) -> Global<R> {
        let vector = (u64::from(slot) * self.batches.get() + item.batch) * self.vectors.get() + u64::from(item.vector);
        self.partials.cast::<R>().offset(vector * N as u64)
    }

    /// Scales the item's accumulators, adds the old output and stores the result.
    ///
    /// # Safety
    ///
    /// The output holds `T` and has the item's vector, which no other thread finishes.
    unsafe fn finish<T: Element, const N: usize>(&self, acc: [T::Acc; N], item: &Item) {
        let (alpha, beta) = (T::Acc::from_scalar(self.alpha), T::Acc::from_scalar(self.beta));
        let stride = self.output.depth_stride;
        let first =
            self.output.row::<T>(item.batch, item.segment.row).offset(u64::from(item.vector) * N as u64 * stride);
        let at_once = N == 1 || self.stores_vectors != 0;
        let mut vector = [T::zeroed(); N];
        if self.accumulates != 0 && at_once {
            vector = first.cast().load();
        } else if self.accumulates != 0 {
            for i in 0..N {
                vector[i] = first.offset(i as u64 * stride).load();
            }
        }
        for i in 0..N {
            vector[i] = T::narrow(alpha.fma(acc[i], beta * vector[i].widen()));
        }
        if at_once {
            return first.cast().store(vector);
        }
        for i in 0..N {
            first.offset(i as u64 * stride).store(vector[i]);
        }
    }
}

/// The gather kernel.
pub struct Multiply<T, const N: usize>(PhantomData<T>);

/// The last launch, whose vectors are single elements and whose segments are the rows that were cut.
///
/// Each row has its own number of splits, so it shares only the loop with the convolutions' `split_k_reduce`.
pub struct AddPartials<T>(PhantomData<T>);

/// Which of the launches a kernel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// [`tiles::Tiles`].
    Tiles,
    /// [`Multiply`].
    Gather,
    /// [`AddPartials`].
    AddPartials,
    /// [`densified::Densify`].
    Densify,
    /// [`densified::Repair`].
    Repair,
}

/// What the planner knows of any of the kernels.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// Its type, and the elements in a load or, for tiles, in a slice of the depth.
    pub vector: VectorSpec,
    /// Its launch.
    pub role: Role,
}

impl<T: Element, const N: usize> Kernel for Multiply<T, N> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { vector: VectorSpec { dtype: T::DTYPE, elements: N as u32 }, role: Role::Gather };
    const PDL: bool = true;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = 7;

    unsafe fn run(p: Arguments<'_, Params>) {
        p.each_item(Self::THREADS, |item| {
            let acc = Self::sum(&p, &item);
            if item.segment.slot == Segment::WHOLE {
                return p.finish::<T, N>(acc, &item);
            }
            let partial = p.partial::<T::Acc, N>(item.segment.slot, &item);
            if N == 1 {
                return partial.store(acc[0]);
            }
            let vectors: &[[u32; 4]] = bytemuck::cast_slice(&acc);
            for i in 0..vectors.len() {
                partial.cast().offset(i as u64).store(vectors[i]);
            }
        });
    }
}

/// Entries whose loads are in flight together.
const BATCH: usize = 4;

impl<T: Element, const N: usize> Multiply<T, N> {
    /// The item's vector of the product, over its segment's entries.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds for operands of `T`, and the kernel before has ended.
    unsafe fn sum(p: &Params, item: &Item) -> [T::Acc; N] {
        let Segment { start, end, .. } = item.segment;
        let mut acc = [T::Acc::ZERO; N];
        // With α = 0 the product is left out, as it might be NaN.
        if start == end || T::Acc::from_scalar(p.alpha) == T::Acc::ZERO {
            return acc;
        }
        // Past the end the last entry is loaded again, and not used.
        let indices = |first: u32| {
            array::from_fn::<_, BATCH, _>(|i| {
                let entry = (first + i as u32).min(end - 1);
                let position = if p.positions.is_null() { entry } else { p.positions.offset(entry.into()).load() };
                (p.sources.offset(entry.into()).load(), position)
            })
        };
        let top = p.dense.vector::<T, N>(item.batch, item.vector);
        let (mut first, mut next) = (start, indices(start));
        while first < end {
            let (mut vectors, mut values) = ([[T::zeroed(); N]; BATCH], [T::Acc::ZERO; BATCH]);
            for i in 0..BATCH {
                let (source, position) = next[i];
                vectors[i] = p.dense.in_row(top, source).load();
                values[i] = p.values.load::<T>(p.values.index(item.batch, position));
            }
            next = indices(first + BATCH as u32);
            for i in 0..BATCH {
                if i == 0 || first + (i as u32) < end {
                    for k in 0..N {
                        acc[k] = values[i].fma(vectors[i][k].widen(), acc[k]);
                    }
                }
            }
            first += BATCH as u32;
        }
        acc
    }
}

impl<T: Element> Kernel for AddPartials<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec { vector: VectorSpec { dtype: T::DTYPE, elements: 1 }, role: Role::AddPartials };
    const PDL: bool = true;
    const THREADS: u32 = 128;

    unsafe fn run(p: Arguments<'_, Params>) {
        p.each_item(Self::THREADS, |item| {
            let slots = Splits { first: item.segment.start, stride: 1, end: item.segment.end };
            let total = slots.long_sum::<T::Acc, 16>(|slot| p.partial::<T::Acc, 1>(slot, &item).load());
            p.finish::<T, 1>([total], &item);
        });
    }
}

//! SpMM on any GPU: `output = α sparse · dense + β output`.
//!
//! A thread accumulates one vector of `N` elements over one [segment](super::segments), in the order of its entries. A
//! row of several segments is split-K: it leaves partials, which a second launch adds in order.
//!
//! A graph's segment is often one batch of loads, behind those of its entries' indices and of the segment itself. So a
//! thread takes several segments, and has those three loads in flight for three of them.

pub mod densified;
pub mod tiles;

use core::mem;

use crate::gemm::epilogue::values::Values;
use crate::gemm::split_k::reduce::Splits;
use crate::ops::sparse::dense::{Dense, VectorSpec};
use crate::ops::sparse::segments::Segment;
use crate::prelude::*;

/// The argument of the gather kernel and of the one that adds partials. An *item* is a vector of a segment in a batch.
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
    /// The number of segments.
    pub segment_count: u64,
    /// The segments from one of a thread's to its next. The grid has a thread for each item of the first so many.
    pub segments_apart: u64,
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
    /// Waits for the kernel before, and returns this thread's first item, if it has one, and the index of its segment.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and every thread of each `block` of so many `threads` calls this.
    unsafe fn first_item(&self, block: u32, threads: u32) -> Option<(Item, u64)> {
        let own = u64::from(block) * u64::from(threads) + u64::from(thread::thread_idx_x());
        let (rest, vector) = self.vectors.div_rem(own);
        let (index, batch) = self.batches.div_rem(rest);
        thread::launch_dependents_and_wait();
        (index < self.segments_apart)
            .then(|| (Item { segment: self.segment(index), batch, vector: vector as u32 }, index))
    }

    /// A segment or, past the last, padding.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, and the kernel before has ended.
    unsafe fn segment(&self, index: u64) -> Segment {
        let (from, mut words) = (self.segments.offset(index).cast::<u32>(), bytemuck::cast(Segment::PADDING));
        from.load_words_if((index < self.segment_count).into(), 4, &mut words);
        bytemuck::cast(words)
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
/// Each row has its own number of splits, so it shares only the loop with the convolutions' `split_k_reduce`. Neighbouring
/// blocks take turns among so many `OUTPUTS`, each with an argument of its own.
pub struct AddPartials<T, const OUTPUTS: usize>(PhantomData<T>);

/// Which of the launches a kernel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// [`tiles::Tiles`].
    Tiles,
    /// [`Multiply`].
    Gather,
    /// [`AddPartials`], with so many outputs.
    AddPartials(usize),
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
    const RESIDENT_BLOCKS: u32 = if matches!((T::DTYPE, N), (DType::Bf16, 8)) { 6 } else { 7 };

    unsafe fn run(p: Arguments<'_, Params>) {
        let Some((mut item, mut index)) = p.first_item(thread::block_idx_x(), Self::THREADS) else { return };
        let mut next = p.segment(index + p.segments_apart);
        let mut entries = Entries::load(&p, item.segment.start, item.segment.end);
        while index < p.segment_count {
            index += p.segments_apart;
            let after = p.segment(index + p.segments_apart);
            let acc = Self::sum(&p, &item, &mut entries, next);
            if item.segment.row != Segment::PADDING.row {
                Self::store(&p, acc, &item);
            }
            (item.segment, next) = (next, after);
        }
    }
}

/// Entries whose loads are in flight together.
const BATCH: usize = 4;

/// The indices of a [`BATCH`] of entries.
struct Entries {
    sources: [u32; BATCH],
    positions: [u32; BATCH],
}

impl Entries {
    /// Starts loading those from `first` on. Any from `end` on are arbitrary.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds, the kernel before has ended, and `end` is that of a segment.
    unsafe fn load(p: &Params, first: u32, end: u32) -> Self {
        let (sources, positions) = (p.sources.offset(first.into()), p.positions.offset(first.into()));
        let mut entries = Self { sources: [0; BATCH], positions: [0; BATCH] };
        for i in 0..BATCH {
            let (exists, mut position) = (first + (i as u32) < end, [first + i as u32; 4]);
            entries.sources[i] = sources.offset(i as u64).load_if(exists);
            positions.offset(i as u64).load_words_if((exists & !p.positions.is_null()).into(), 1, &mut position);
            entries.positions[i] = position[0];
        }
        entries
    }
}

impl<T: Element, const N: usize> Multiply<T, N> {
    /// The item's vector of the product, over its segment's entries. It takes the first `entries` of those, and leaves the
    /// first of the `next` segment's.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds for operands of `T`, and the kernel before has ended.
    unsafe fn sum(p: &Params, item: &Item, entries: &mut Entries, next: Segment) -> [T::Acc; N] {
        let (mut acc, Segment { start: mut first, end, .. }) = ([T::Acc::ZERO; N], item.segment);
        // With α = 0 the product is left out, as it might be NaN.
        if T::Acc::from_scalar(p.alpha) == T::Acc::ZERO {
            return acc;
        }
        let top = p.dense.vector::<T, N>(item.batch, item.vector);
        let value_bytes = if p.values.wide != 0 { size_of::<T::Acc>() } else { size_of::<T>() } as u64;
        let values = Values { data: p.values.data.offset(p.values.index(item.batch, 0) * value_bytes), ..p.values };
        loop {
            let (count, mut vectors) = (end.saturating_sub(first), [[0; 4]; BATCH]);
            for i in 0..BATCH {
                let from = p.dense.in_row(top, entries.sources[i]).cast::<T>();
                from.load_words_if(((i as u32) < count).into(), N, &mut vectors[i]);
            }
            first += BATCH as u32;
            let [from, to] = if first < end { [first, end] } else { [next.start, next.end] };
            let positions = mem::replace(entries, Entries::load(p, from, to)).positions;
            let values = values.load_each::<T, BATCH>(0, positions, count);
            for i in 0..BATCH {
                // As one integer, the words are aligned for any `T`.
                let words: [u128; 1] = bytemuck::cast(vectors[i]);
                let vector: &[T] = bytemuck::cast_slice(&words);
                for k in 0..N {
                    acc[k] = values[i].fma(vector[k].widen(), acc[k]);
                }
            }
            if first >= end {
                return acc;
            }
        }
    }

    /// Finishes a whole row's accumulators, and stores those of a piece as partials.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds for operands of `T`, and no other thread has the item, which is no padding.
    unsafe fn store(p: &Params, acc: [T::Acc; N], item: &Item) {
        if item.segment.slot == Segment::WHOLE {
            return p.finish::<T, N>(acc, item);
        }
        let partial = p.partial::<T::Acc, N>(item.segment.slot, item);
        if N == 1 {
            return partial.store(acc[0]);
        }
        let vectors: &[[u32; 4]] = bytemuck::cast_slice(&acc);
        for i in 0..vectors.len() {
            partial.cast().offset(i as u64).store(vectors[i]);
        }
    }
}

impl<T: Element, const OUTPUTS: usize> Kernel for AddPartials<T, OUTPUTS> {
    type Params = [Params; OUTPUTS];
    type Spec = Spec;
    const SPEC: Spec = Spec { vector: VectorSpec { dtype: T::DTYPE, elements: 1 }, role: Role::AddPartials(OUTPUTS) };
    const PDL: bool = true;
    const THREADS: u32 = 128;

    unsafe fn run(outputs: Arguments<'_, Self::Params>) {
        let block = thread::block_idx_x();
        // Indexing the argument at run time would copy it to local memory.
        for output in 0..OUTPUTS {
            if block % OUTPUTS as u32 == output as u32 {
                Self::add(&outputs[output], block / OUTPUTS as u32);
            }
        }
    }
}

impl<T: Element, const OUTPUTS: usize> AddPartials<T, OUTPUTS> {
    /// Finishes the items that one output's `block` has.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds for operands of `T`, and every thread of each of that output's blocks calls this.
    unsafe fn add(p: &Params, block: u32) {
        let Some((mut item, mut index)) = p.first_item(block, Self::THREADS) else { return };
        while index < p.segment_count {
            index += p.segments_apart;
            let next = p.segment(index);
            if item.segment.row != Segment::PADDING.row {
                let slots = Splits { first: item.segment.start, stride: 1, end: item.segment.end };
                let total = slots.long_sum::<T::Acc, 16>(|slot| p.partial::<T::Acc, 1>(slot, &item).load());
                p.finish::<T, 1>([total], &item);
            }
            item.segment = next;
        }
    }
}

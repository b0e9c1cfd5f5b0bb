//! Softmax over a pattern's rows, and its backward pass, on any GPU.
//!
//! A subwarp takes a [segment](super::segments) in one batch. It reduces the row's terms, and then reads them again,
//! from the cache, to write the results. Where rows were cut, two launches before that one find their totals.
//!
//! Both passes reduce to a [`Normalizer`]. Forward, each score is a term. Backward, the total is Σ y · dy, which is the
//! sum of a normalizer whose maximum is 0.

use super::normalizer::Normalizer;
use super::segments::{Item, Segment, Subwarps, Terms};
use crate::gemm::epilogue::values::Values;
use crate::prelude::*;

/// Terms whose loads are in flight together, in each lane.
const BATCH: usize = 4;

/// What a launch does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Its segments are the pieces of the cut rows. Each leaves its total in its slot.
    Reduce,
    /// Its segments are the cut rows. Each replaces the totals in its slots by that of them all.
    Merge,
    /// Its segments cover the pattern, and it writes the results.
    Finish,
}

/// The argument of [`Softmax`]. Subwarps have at most a warp's lanes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The segments of this phase, in every batch.
    pub work: Subwarps,
    /// The scores or, backward, the weights y.
    pub input: Values,
    /// Backward, the weights' gradient dy. Forward, its data is null.
    pub gradient: Values,
    /// The weights or, backward, the scores' gradient.
    pub output: Values,
    /// Each entry's position among the values, in order of row, or null if that is its index.
    pub positions: Global<u32>,
    /// The totals, as slot × batch × two accumulators.
    pub partials: Global<u8>,
    /// A [`Phase`].
    pub phase: u64,
}

/// The kernel of all phases and both passes.
pub struct Softmax<T>(PhantomData<T>);

impl<T: Element> Kernel for Softmax<T> {
    type Params = Params;
    type Spec = DType;
    const SPEC: DType = T::DTYPE;
    const PDL: bool = true;
    const THREADS: u32 = 128;
    const RESIDENT_BLOCKS: u32 = if size_of::<T>() == 8 { 4 } else { 8 };

    unsafe fn run(p: Arguments<'_, Params>) {
        let item = p.work.item(Self::THREADS);
        let partial = |slot: u32| p.partials.cast::<[T::Acc; 2]>().offset(p.work.index(slot, item.head));
        if p.phase == Phase::Merge as u64 {
            let load =
                |slots: Terms<BATCH>| array::from_fn(|i| Normalizer::load_if(partial(slots.index(i)), slots.has(i)));
            let total = reduce(&item, load);
            return item.each_batch(|slots: Terms<1>| partial(slots.first).store([total.max, total.sum]));
        }

        let is_reduced = p.phase == Phase::Finish as u64 && item.exists && item.segment.slot != Segment::WHOLE;
        let end = if is_reduced { item.segment.start } else { item.segment.end };
        let unreduced = Item { segment: Segment { end, ..item.segment }, ..item };
        let mut total = reduce(&unreduced, |entries| Self::terms(&p, item.head, entries));
        if is_reduced {
            total = Normalizer::load_if(partial(item.segment.slot), true);
        }
        if p.phase == Phase::Finish as u64 {
            item.each_batch(|entries| Self::finish(&p, item.head, entries, total));
        } else if item.exists && item.lane == 0 {
            partial(item.segment.slot).store([total.max, total.sum]);
        }
    }
}

impl<T: Element> Softmax<T> {
    /// What each entry adds to its row's total.
    ///
    /// # Safety
    ///
    /// The contract of [`Params`] holds for values of `T`.
    unsafe fn terms(p: &Params, batch: u32, entries: Terms<BATCH>) -> [Normalizer<T::Acc>; BATCH] {
        let (inputs, gradients) = Self::load(p, batch, entries.positions(p.positions), entries.count);
        array::from_fn(|i| match (entries.has(i), p.gradient.data.is_null()) {
            (false, _) => Normalizer::empty(),
            (true, true) => Normalizer { max: inputs[i], sum: T::Acc::of(1.0) },
            (true, false) => Normalizer { max: T::Acc::ZERO, sum: inputs[i] * gradients[i] },
        })
    }

    /// Writes the results of some entries, given their row's total.
    ///
    /// # Safety
    ///
    /// As [`Self::terms`], and no other thread has these entries.
    unsafe fn finish(p: &Params, batch: u32, entries: Terms<BATCH>, total: Normalizer<T::Acc>) {
        let (positions, factor) = (entries.positions(p.positions), total.reciprocal());
        let (inputs, gradients) = Self::load(p, batch, positions, entries.count);
        let results = if p.gradient.data.is_null() {
            array::from_fn(|i| total.weight(inputs[i]) * factor)
        } else {
            array::from_fn(|i| inputs[i] * (gradients[i] - total.sum))
        };
        p.output.store_each::<T, BATCH>(batch, positions, entries.count, results);
    }

    /// The inputs and, backward, the gradients, at the first `count` of some `positions`.
    ///
    /// # Safety
    ///
    /// As [`Self::terms`].
    unsafe fn load(p: &Params, batch: u32, positions: [u32; BATCH], count: u32) -> ([T::Acc; BATCH], [T::Acc; BATCH]) {
        let load = |values: &Values| values.load_each::<T, BATCH>(batch, positions, count);
        // These values are never wider than `T`. Saying so leaves no branch between the two sets of loads.
        let [input, gradient] = [Values { wide: 0, ..p.input }, Values { wide: 0, ..p.gradient }];
        if gradient.data.is_null() { (load(&input), [T::Acc::ZERO; BATCH]) } else { (load(&input), load(&gradient)) }
    }
}

/// The total of an item's terms, in every lane.
///
/// # Safety
///
/// Collective over the warp.
unsafe fn reduce<R: Real>(item: &Item, load: impl Fn(Terms<BATCH>) -> [Normalizer<R>; BATCH]) -> Normalizer<R> {
    let mut total = Normalizer::empty();
    item.each_batch(|terms| {
        let terms = load(terms);
        total.cover::<BATCH>(array::from_fn(|i| terms[i].max));
        for i in 0..BATCH {
            total.sum = total.weight(terms[i].max).fma(terms[i].sum, total.sum);
        }
    });
    total.cover(item.all_reduce([total.max], R::greater));
    Normalizer { sum: item.all_reduce([total.sum], |a, b| a + b)[0], ..total }
}

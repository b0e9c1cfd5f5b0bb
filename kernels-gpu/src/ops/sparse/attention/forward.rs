//! The forward pass: an online softmax over each segment, and the two launches that may follow it.

use super::entries::{Entries, Heads, Start};
use super::fragment::{Matrix, Sums};
use super::indexing::{Indexing, Listed};
use super::{Params, Role, Spec, THREADS};
use crate::ops::sparse::normalizer::Normalizer;
use crate::ops::sparse::segments::{Item, Segment, Terms};
use crate::prelude::*;

/// The first launch, whose lanes have `LOADS` vectors of `N` elements in a row, and gather `B` entries at a time.
///
/// A piece of a cut row leaves its weighted sum and its normalizer. Where the weights are wanted, it stores the scores
/// in their place.
pub struct Forward<T, I, const N: usize, const LOADS: usize, const B: usize>(PhantomData<(T, I)>);

impl<T: Packed, I: Indexing, const N: usize, const LOADS: usize, const B: usize> Kernel for Forward<T, I, N, LOADS, B> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::gathering::<I>(Role::Forward, T::DTYPE, [N, LOADS, B]);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = match (I::IS_PLAIN, N == 1 || I::IS_IMPLICIT) {
        (true, _) => 7,
        (false, false) => 5,
        (false, true) => 4,
    };

    unsafe fn run(p: Arguments<'_, Params>) {
        let p = if I::IS_PLAIN { &p.as_plain() } else { &*p };
        let item = p.work.item(THREADS);
        let heads = Heads { query: item.head, gathered: p.group.div_rem(item.head).0 };
        let query = Matrix::<T, N, LOADS>::new::<0>(p, &p.own[0], item.head, &item).own_row(&item);
        let (mut normalizer, mut acc) = (Normalizer::empty(), Sums::ZERO);
        let visit = |entries: &Entries<T, N, LOADS, B>, ()| {
            acc = acc.scaled(normalizer.cover(entries.scores));
            for i in 0..B {
                let weight = normalizer.weight(entries.scores[i]);
                normalizer.sum += weight;
                acc.add(weight * entries.kept[i], entries.rows[1][i].widen());
            }
            entries.store::<f32>(p, &item, entries.scores);
        };
        Entries::each(p, &item, Start::<I, B>::new(p, &item), heads, &query, |_, _| (), visit);
        if !item.exists {
            return;
        }

        let is_whole = item.segment.slot == Segment::WHOLE;
        let acc = acc.scaled(if is_whole { normalizer.reciprocal() } else { 1.0 });
        Matrix::<T, N, LOADS>::new::<1>(p, &p.output, item.head, &item).store(p, &item, p.partials[1], acc);
        if is_whole {
            store_log_sum_exp(p, &item, normalizer);
        } else {
            let to = p.statistics.offset(p.work.index(item.segment.slot, item.head));
            to.store_if(item.lane == 0, [normalizer.max, normalizer.sum]);
        }
    }
}

/// # Safety
///
/// The contract of [`Params`] holds, and the item exists and has all of its row's terms.
unsafe fn store_log_sum_exp(p: &Params, item: &Item, normalizer: Normalizer<f32>) {
    let to = p.log_sum_exp_at(item.segment.row, item.head);
    to.store_if(item.lane == 0 && !p.log_sum_exp.is_null(), normalizer.log_sum_exp());
}

/// Merges the pieces of the rows that were cut, which are its segments. A subwarp has a lane for each element of a row.
pub struct Merge<T>(PhantomData<T>);

impl<T: Packed> Kernel for Merge<T> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::gathering::<Listed>(Role::Merge, T::DTYPE, [1; 3]);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = 5;

    unsafe fn run(p: Arguments<'_, Params>) {
        /// The row of a hub has hundreds of slots, and the launch lasts as long as its rounds of loads.
        const B: usize = 16;
        let (item, depth) = (p.work.item(THREADS), p.depths[1]);
        if !item.exists || item.lane >= depth {
            return;
        }
        let (mut total, mut acc, mut first) = (Normalizer::empty(), 0.0, item.segment.start);
        while first < item.segment.end {
            let (slots, index) = (Terms::<B>::until(first, item.segment.end), p.work.index(first, item.head));
            let element = p.partials[1].offset(index * u64::from(depth) + u64::from(item.lane));
            let (normalizer, heads) = (p.statistics.offset(index), u64::from(p.work.heads));
            let pieces: [_; B] =
                array::from_fn(|i| Normalizer::load_if(normalizer.offset(i as u64 * heads), slots.has(i)));
            let sums: [f32; B] =
                array::from_fn(|i| element.offset(i as u64 * heads * u64::from(depth)).load_if(slots.has(i)));
            acc *= total.cover::<B>(array::from_fn(|i| pieces[i].max));
            for i in 0..B {
                let weight = total.weight(pieces[i].max);
                (total.sum, acc) = (weight.fma(pieces[i].sum, total.sum), weight.fma(sums[i], acc));
            }
            first += B as u32;
        }
        let top = p.output.vector::<T, 1>(item.head.into(), item.lane);
        p.output.in_row(top, item.segment.row).store([T::narrow(acc * total.reciprocal())]);
        store_log_sum_exp(&p, &item, total);
    }
}

/// Turns the scores that [`Forward`] stored into weights, after dropout. It has the same subwarps.
pub struct Weights<I>(PhantomData<I>);

impl<I: Indexing> Kernel for Weights<I> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::gathering::<I>(Role::Weights, DType::F32, [1; 3]);
    const PDL: bool = true;
    const THREADS: u32 = THREADS;

    unsafe fn run(p: Arguments<'_, Params>) {
        const B: usize = 4;
        let item = p.work.item(THREADS);
        let log_sum_exp = p.log_sum_exp_at(item.segment.row, item.head).load_if(item.exists);
        let (normalizer, dropout) =
            (Normalizer::of_log_sum_exp(log_sum_exp), p.dropout.in_head(p.first_head + item.head));
        let indexing = I::new(&p, &item);
        item.each_batch::<B>(|terms| {
            let (positions, count) = (indexing.positions(&p, terms), terms.count);
            let (scores, kept) = (p.by_entry.load_each::<f32, B>(item.head, positions, count), dropout(positions));
            let weights = array::from_fn(|i| normalizer.weight(scores[i]) * kept[i]);
            p.by_entry.store_each::<f32, B>(item.head, positions, count, weights);
        });
    }
}

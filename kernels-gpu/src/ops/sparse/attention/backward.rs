//! The backward pass, in two launches that need no atomics: over the rows for dQ, and over the columns for dK and dV.
//!
//! With an entry's weight `w` and dropout's factor `m`, its score has the gradient `w · (m · dO·V − δ)`, where
//! `δ = dO·O` belongs to its row. The first launch leaves each row's δ and log-sum-exp side by side, so the second
//! gathers both in one load. The pieces of a cut row or column leave plain partial sums, which SpMM's kernel adds up.

use super::entries::{Entries, Heads, Start};
use super::fragment::{Matrix, Sums};
use super::indexing::Indexing;
use super::{Params, Role, Spec, THREADS};
use crate::ops::sparse::normalizer::Normalizer;
use crate::ops::sparse::segments::{Item, Segment};
use crate::prelude::*;

/// Either launch, with lanes as in [`Forward`](super::forward::Forward). The second is `TRANSPOSED`: its items are in
/// key heads, and each goes over its segment once for every query head that shares it.
pub struct Backward<T, I, const N: usize, const LOADS: usize, const B: usize, const TRANSPOSED: bool>(
    PhantomData<(T, I)>,
);

impl<T: Packed, I: Indexing, const N: usize, const LOADS: usize, const B: usize, const TRANSPOSED: bool> Kernel
    for Backward<T, I, N, LOADS, B, TRANSPOSED>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = Spec::gathering::<I>(
        if TRANSPOSED { Role::KeyValueGradients } else { Role::QueryGradient },
        T::DTYPE,
        [N, LOADS, B],
    );
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = match (I::IS_PLAIN, B, TRANSPOSED) {
        (true, 2, false) if matches!(T::DTYPE, DType::Bf16) => 7,
        (true, 2, false) => 6,
        (true, 2, true) => 5,
        _ if N == 1 || I::IS_IMPLICIT => 3,
        _ => 4,
    };

    unsafe fn run(p: Arguments<'_, Params>) {
        let p = if I::IS_PLAIN { &p.as_plain() } else { &*p };
        let item = p.work.item(THREADS);
        let own = [
            Matrix::<T, N, LOADS>::new::<0>(p, &p.own[0], item.head, &item).own_row(&item),
            Matrix::<T, N, LOADS>::new::<1>(p, &p.own[1], item.head, &item).own_row(&item),
        ];
        let mut acc = [Sums::ZERO; 2];
        if TRANSPOSED {
            let group = p.group.get();
            for head in 0..group {
                let head = item.head * group + head;
                let (top, heads) = (p.statistics.offset(head.into()), u64::from(p.work.heads * group));
                let statistics = |rows: [u32; B], count: u32| {
                    array::from_fn(|i| top.offset(u64::from(rows[i]) * heads).load_if((i as u32) < count))
                };
                let heads = Heads { query: head, gathered: head };
                Self::accumulate(p, &item, Start::new(p, &item), heads, &own, statistics, &mut acc);
            }
        } else {
            // The statistics wait for the own rows, and the first indices arrive meanwhile.
            let start = Start::new(p, &item);
            let statistics = Self::statistics(p, &item, &own[1]);
            let heads = Heads { query: item.head, gathered: p.group.div_rem(item.head).0 };
            Self::accumulate(p, &item, start, heads, &own, |_, _| [statistics; B], &mut acc);
        }
        if !item.exists {
            return;
        }

        // Offsets are worked out anew, as keeping those of the own rows over the loop would spill on `sm_75`.
        let item = Item { head: opaque(item.head), lane: opaque(item.lane), ..item };
        let scored = Matrix::<T, N, LOADS>::new::<0>(p, &p.gradients[0], item.head, &item);
        scored.store(p, &item, p.partials[0], acc[0].scaled(p.scale));
        if TRANSPOSED {
            Matrix::<T, N, LOADS>::new::<1>(p, &p.gradients[1], item.head, &item).store(
                p,
                &item,
                p.partials[1],
                acc[1],
            );
        }
    }
}

impl<T: Packed, I: Indexing, const N: usize, const LOADS: usize, const B: usize, const TRANSPOSED: bool>
    Backward<T, I, N, LOADS, B, TRANSPOSED>
{
    /// The finite log-sum-exp and the δ of an item's row. The row's first segment also stores them.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The contract of [`Params`] holds.
    unsafe fn statistics(p: &Params, item: &Item, output_gradient: &Sums<N, LOADS>) -> [f32; 2] {
        let (Segment { row, slot, .. }, index) = (item.segment, p.work.index(item.segment.row, item.head));
        let follows_a_piece = slot != Segment::WHOLE && slot != 0;
        let row_before = p.pieces.offset(slot.wrapping_sub(1).into()).cast::<u32>().load_if(follows_a_piece);
        let log_sum_exp = p.log_sum_exp_at(row, item.head).load_if(item.exists);
        let output = Matrix::<T, N, LOADS>::new::<1>(p, &p.output, item.head, item).own_row(item);
        let [delta] = item.all_reduce([output_gradient.dot(output)], |a, b| a + b);

        let statistics = [Normalizer::of_log_sum_exp(log_sum_exp).max, delta];
        let is_first = item.exists && !(follows_a_piece && row_before == row);
        p.statistics.offset(index).store_if(is_first && item.lane == 0, statistics);
        statistics
    }

    /// Adds the gradients that one query head gives the `own` rows, before the scale.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The contract of [`Params`] holds.
    unsafe fn accumulate(
        p: &Params,
        item: &Item,
        start: Start<I, B>,
        heads: Heads,
        own: &[Sums<N, LOADS>; 2],
        statistics: impl Fn([u32; B], u32) -> [[f32; 2]; B],
        acc: &mut [Sums<N, LOADS>; 2],
    ) {
        Entries::<T, N, LOADS, B>::each(p, item, start, heads, &own[0], statistics, |entries, statistics| {
            let weights: [f32; B] = array::from_fn(|i| (entries.scores[i] - statistics[i][0]).exp_of_negative());
            let mut dots = [0.0; B];
            for i in 0..B {
                let row = entries.rows[1][i].widen();
                dots[i] = own[1].dot(row);
                if TRANSPOSED {
                    acc[1].add(weights[i] * entries.kept[i], row);
                }
            }
            let dots = item.all_reduce(dots, |a, b| a + b);
            // The weight 0 past a segment's end must give 0 even if the own row holds NaN.
            let of_bias: [f32; B] = array::from_fn(|i| {
                let of_score = weights[i] * entries.kept[i].fma(dots[i], -statistics[i][1]);
                if weights[i] == 0.0 { 0.0 } else { of_score * entries.slopes[i] }
            });
            if p.additive != 0 {
                (0..B).for_each(|i| acc[0].0[0][0] += of_bias[i]);
            } else {
                (0..B).for_each(|i| acc[0].add(of_bias[i], entries.rows[0][i].widen()));
            }
            if !TRANSPOSED {
                entries.store::<T>(p, item, of_bias);
            }
        });
    }
}

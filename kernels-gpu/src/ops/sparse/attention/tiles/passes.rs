//! The tile kernels' passes, whose arithmetic and partials are those of the gather kernels.

use super::{Block, Params, across_row, each};
use crate::instr::mma::Operand;
use crate::ops::sparse::attention::{Role, Spec};
use crate::ops::sparse::normalizer::Normalizer;
use crate::ops::sparse::segments::Segment;
use crate::ops::sparse::tile::{Acc, STEP, Staged, THREADS, TILE_STEPS};
use crate::prelude::*;

const fn spec(role: Role, dtype: DType, steps: usize) -> Spec {
    Spec { role, dtype, elements: 8, loads: 1, tile_depth: STEP * steps as u32, is_implicit: false }
}

/// The forward pass, for rows of up to `16 STEPS` elements.
pub struct Forward<T, const STEPS: usize>(PhantomData<T>);

impl<T: Packed + Operand, const STEPS: usize> Kernel for Forward<T, STEPS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec(Role::Forward, T::DTYPE, STEPS);
    const TIER: Tier = Tier::Sm80;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = if STEPS > 4 { 2 } else { 3 };

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let (block, common) = (Block::<T, STEPS>::new(&p), &p.common);
        let queries = block.own_rows(&common.own[0], 0);
        // Until the end, each lane sums only its own weights.
        let (mut rows, mut acc) = ([Normalizer::<f32>::empty(); 2], [[[0.0; 4]; 2]; STEPS]);
        block.each_tile(common.group.div_rem(block.head).0, None, |stage, mask| {
            let (mut weights, mut greatest) = (block.scores::<TILE_STEPS>(&queries, stage, mask, 0), [f32::MIN; 2]);
            each(&mut weights, |score, i| greatest[i / 2 % 2] = greatest[i / 2 % 2].greater(*score));
            let factors: [f32; 2] = array::from_fn(|h| rows[h].cover([across_row(greatest[h], f32::greater)]));
            each(&mut acc, |sum, i| *sum *= factors[i / 2 % 2]);
            each(&mut weights, |weight, i| {
                *weight = rows[i / 2 % 2].weight(*weight);
                rows[i / 2 % 2].sum += *weight;
            });
            Block::<T, STEPS>::add_rows(&mut acc, &weights, stage + Block::<T, STEPS>::OPERAND_BYTES, 0);
        });

        let sums: [f32; 2] = array::from_fn(|h| across_row(rows[h].sum, |a, b| a + b));
        for h in 0..2 {
            let (total, (row, true)) = (Normalizer { sum: sums[h], ..rows[h] }, block.row(h)) else { return };
            let (slot, is_first_lane) = (p.work.slot(&block.segment, row), warp::lane_id().is_multiple_of(4));
            let is_whole = slot == Segment::WHOLE;
            block.store((&common.output, 1), &acc, h, slot, if is_whole { total.reciprocal() } else { 1.0 });
            let log_sum_exp = common.log_sum_exp_at(row, block.head);
            log_sum_exp.store_if(is_first_lane & is_whole & !common.log_sum_exp.is_null(), total.log_sum_exp());
            let statistics = common.statistics.offset(common.work.index(slot, block.head));
            statistics.store_if(is_first_lane & !is_whole, [total.max, total.sum]);
        }
    }
}

/// Either launch of [the backward pass](crate::ops::sparse::attention::backward). It takes a tile `16 N` columns at a
/// time, which leaves registers for the gradients.
pub struct Backward<T, const STEPS: usize, const N: usize, const TRANSPOSED: bool>(PhantomData<T>);

impl<T: Packed + Operand, const STEPS: usize, const N: usize, const TRANSPOSED: bool> Kernel
    for Backward<T, STEPS, N, TRANSPOSED>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec(if TRANSPOSED { Role::KeyValueGradients } else { Role::QueryGradient }, T::DTYPE, STEPS);
    const TIER: Tier = Tier::Sm80;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = if STEPS > 4 || TRANSPOSED { 2 } else { 3 };

    unsafe fn run(p: Arguments<'_, Params>) {
        thread::launch_dependents_and_wait();
        let (block, common) = (Block::<T, STEPS>::new(&p), &p.common);
        let own = [block.own_rows(&common.own[0], 0), block.own_rows(&common.own[1], 1)];
        let (mut acc, group) = ([[[[0.0; 4]; 2]; STEPS]; 2], common.group.get());
        if TRANSPOSED {
            for head in 0..group {
                // Each head reads the segment anew, as keeping its start over the tiles would spill on `sm_80`.
                let (head, block) = (block.head * group + head, Block::<T, STEPS>::new(&p));
                let statistics = (common.statistics.offset(head.into()), common.work.heads * group);
                block.each_tile(head, Some(statistics), |stage, mask| {
                    let first = stage + 2 * Block::<T, STEPS>::OPERAND_BYTES + 16 * (warp::lane_id() % 4);
                    let of_columns = |half: usize| {
                        let [a, b, c, d]: [f32; 4] = (first + 64 * half as u32).load();
                        [[a, b], [c, d], [a, b], [c, d]]
                    };
                    Self::add_tile(&block, &own, (stage, mask), of_columns, &mut acc);
                });
                // The next head's first copy must wait for every warp.
                thread::sync_threads();
            }
        } else {
            let [upper, lower] = Self::statistics(&block, &own[1]);
            block.each_tile(common.group.div_rem(block.head).0, None, |stage, mask| {
                Self::add_tile(&block, &own, (stage, mask), |_| [upper, upper, lower, lower], &mut acc);
            });
        }

        // The segment is read again, as keeping it over the loop would spill.
        let block = Block::<T, STEPS>::new(&p);
        for h in 0..2 {
            let (row, true) = block.row(h) else { return };
            let slot = p.work.slot(&block.segment, row);
            block.store((&common.gradients[0], 0), &acc[0], h, slot, common.scale);
            if TRANSPOSED {
                block.store((&common.gradients[1], 1), &acc[1], h, slot, 1.0);
            }
        }
    }
}

impl<T: Packed + Operand, const STEPS: usize, const N: usize, const TRANSPOSED: bool>
    Backward<T, STEPS, N, TRANSPOSED>
{
    /// The finite log-sum-exp and the δ of the lane's two rows. A row's first segment also stores them.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The contract of [`Params`] holds.
    unsafe fn statistics(block: &Block<'_, T, STEPS>, output_gradient: &[[u32; 4]; STEPS]) -> [[f32; 2]; 2] {
        let (common, mut deltas) = (&block.p.common, [0.0; 2]);
        let output = block.own_rows(&common.output, 1);
        for i in 0..8 * STEPS {
            let element = |rows: &[[u32; 4]; STEPS]| T::element(&rows[i / 8], i % 8);
            deltas[i / 2 % 2] = element(&output).fma(element(output_gradient), deltas[i / 2 % 2]);
        }
        array::from_fn(|h| {
            let (row, exists) = block.row(h);
            let index = common.work.index(row, block.head);
            let normalizer = Normalizer::of_log_sum_exp(common.log_sum_exp_at(row, block.head).load_if(exists));
            let statistics = [normalizer.max, across_row(deltas[h], |a, b| a + b)];
            let is_first = (block.segment.slot == 0) & warp::lane_id().is_multiple_of(4);
            common.statistics.offset(index).store_if(exists & is_first, statistics);
            statistics
        })
    }

    /// Adds the gradients that a tile gives the `own` rows, before the scale. `statistics` has those of the four
    /// accumulators in each eight of its columns.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the stage has landed.
    unsafe fn add_tile(
        block: &Block<'_, T, STEPS>,
        own: &[[[u32; 4]; STEPS]; 2],
        (stage, mask): (Shared, u32),
        statistics: impl Fn(usize) -> [[f32; 2]; 4],
        acc: &mut [Acc<STEPS>; 2],
    ) {
        let second = stage + Block::<T, STEPS>::OPERAND_BYTES;
        let mut first = 0;
        while first < TILE_STEPS {
            let mut weights = block.scores::<N>(&own[0], stage, mask, first);
            let mut of_scores = Staged::<T, STEPS>::dots::<N>(&own[1], second, first);
            for half in 0..2 * N {
                let (weights, of_scores) = (&mut weights[half / 2][half % 2], &mut of_scores[half / 2][half % 2]);
                let statistics = statistics(2 * first + half);
                for i in 0..4 {
                    weights[i] = (weights[i] - statistics[i][0]).exp_of_negative();
                    of_scores[i] = weights[i] * (of_scores[i] - statistics[i][1]);
                }
            }
            if TRANSPOSED {
                Block::<T, STEPS>::add_rows(&mut acc[1], &weights, second, first);
            }
            Block::<T, STEPS>::add_rows(&mut acc[0], &of_scores, stage, first);
            // The loop stays rolled: unrolled, ptxas overlaps its turns until it has no register left.
            first = opaque((first + N) as u32) as usize;
        }
    }
}

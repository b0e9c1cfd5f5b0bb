//! The tile kernels' passes, whose arithmetic and partials are those of the gather kernels.

use super::{Block, Engine, Own, Params, Weights, across_row, each, shared_bytes};
use crate::instr::mma::Operand;
use crate::ops::sparse::attention::{Role, Spec, TileSpec};
use crate::ops::sparse::normalizer::Normalizer;
use crate::ops::sparse::segments::Segment;
use crate::ops::sparse::tile::{Acc, STEP, THREADS, TILE_STEPS};
use crate::prelude::*;

const fn spec<E: Engine<T, STEPS>, T: Element, const STEPS: usize>(role: Role) -> Spec {
    let tile = TileSpec { depth: STEP * STEPS as u32, shared_bytes: shared_bytes(2 + E::STAGES_OWN as u32, STEPS) };
    Spec {
        role,
        dtype: T::DTYPE,
        elements: 8,
        loads: 1,
        batch: 1,
        tile: Some(tile),
        is_implicit: false,
        is_plain: true,
    }
}

/// The forward pass, for rows of up to `16 STEPS` elements.
pub struct Forward<E, T, const STEPS: usize>(PhantomData<(E, T)>);

impl<E: Engine<T, STEPS>, T: Packed + Operand, const STEPS: usize> Kernel for Forward<E, T, STEPS> {
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<E, T, STEPS>(Role::Forward);
    const TIER: Tier = E::TIER;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = E::RESIDENT_BLOCKS[0];

    unsafe fn run(p: Arguments<'_, Params>) {
        const { assert!(!E::STAGES_OWN, "the queries stay in registers") };
        let mut engine = E::new(&p);
        thread::launch_dependents_and_wait();
        let (block, common) = (Block::<T, STEPS>::new(&p), &p.common);
        let queries = [block.own_rows(&common.own[0], 0)];
        // Until the end, each lane sums only its own weights.
        let (mut rows, mut acc) = ([Normalizer::<f32>::empty(); 2], [[[[0.0; 4]; 2]; STEPS]]);
        block.each_tile(&mut engine, common.group.div_rem(block.head).0, None, |stage, mask| {
            let [mut weights] = E::dots::<TILE_STEPS, 1>(&queries, stage, 0, |dots| block.score(dots, mask, 0));
            let mut greatest = [f32::MIN; 2];
            each(&mut weights, |score, i| greatest[i / 2 % 2] = greatest[i / 2 % 2].greater(*score));
            let factors: [f32; 2] = array::from_fn(|h| rows[h].cover([across_row(greatest[h], f32::greater)]));
            each(&mut acc[0], |sum, i| *sum *= factors[i / 2 % 2]);
            each(&mut weights, |weight, i| {
                *weight = rows[i / 2 % 2].weight(*weight);
                rows[i / 2 % 2].sum += *weight;
            });
            E::add_rows(&mut acc, [Weights::rounded::<T>(&weights, 1)], stage, 0);
        });

        let sums: [f32; 2] = array::from_fn(|h| across_row(rows[h].sum, |a, b| a + b));
        for h in 0..2 {
            let (total, (row, true)) = (Normalizer { sum: sums[h], ..rows[h] }, block.row(h)) else { return };
            let (slot, is_first_lane) = (p.work.slot(&block.segment, row), warp::lane_id().is_multiple_of(4));
            let is_whole = slot == Segment::WHOLE;
            block.store((&common.output, 1), &acc[0], h, slot, if is_whole { total.reciprocal() } else { 1.0 });
            let log_sum_exp = common.log_sum_exp_at(row, block.head);
            log_sum_exp.store_if(is_first_lane & is_whole & !common.log_sum_exp.is_null(), total.log_sum_exp());
            let statistics = common.statistics.offset(common.work.index(slot, block.head));
            statistics.store_if(is_first_lane & !is_whole, [total.max, total.sum]);
        }
    }
}

/// Either launch of [the backward pass](crate::ops::sparse::attention::backward): that of one gradient, dQ, or of two, dK
/// and dV. It takes a tile `16 N` columns at a time, which leaves registers for them.
pub struct Backward<E, T, const STEPS: usize, const N: usize, const GRADIENTS: usize>(PhantomData<(E, T)>);

impl<E: Engine<T, STEPS>, T: Packed + Operand, const STEPS: usize, const N: usize, const GRADIENTS: usize> Kernel
    for Backward<E, T, STEPS, N, GRADIENTS>
{
    type Params = Params;
    type Spec = Spec;
    const SPEC: Spec = spec::<E, T, STEPS>(if GRADIENTS == 2 { Role::KeyValueGradients } else { Role::QueryGradient });
    const TIER: Tier = E::TIER;
    const PDL: bool = true;
    const THREADS: u32 = THREADS;
    const RESIDENT_BLOCKS: u32 = E::RESIDENT_BLOCKS[GRADIENTS];

    unsafe fn run(p: Arguments<'_, Params>) {
        let mut engine = E::new(&p);
        thread::launch_dependents_and_wait();
        let (block, common) = (Block::<T, STEPS>::new(&p), &p.common);
        let own = [block.own_rows(&common.own[0], 0), block.own_rows(&common.own[1], 1)];
        if E::STAGES_OWN {
            E::stage_own(&own);
        }
        let (mut acc, group) = ([[[[0.0; 4]; 2]; STEPS]; GRADIENTS], common.group.get());
        if GRADIENTS == 2 {
            for head in 0..group {
                // Each head reads the segment anew, as keeping its start over the tiles would spill on `sm_80`.
                let (head, block) = (block.head * group + head, Block::<T, STEPS>::new(&p));
                let statistics = (common.statistics.offset(head.into()), common.work.heads * group);
                block.each_tile(&mut engine, head, Some(statistics), |stage, mask| {
                    let first = super::statistics(stage) + 16 * (warp::lane_id() % 4);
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
            block.each_tile(&mut engine, common.group.div_rem(block.head).0, None, |stage, mask| {
                Self::add_tile(&block, &own, (stage, mask), |_| [upper, upper, lower, lower], &mut acc);
            });
        }

        // The segment is read again, as keeping it over the loop would spill.
        let block = Block::<T, STEPS>::new(&p);
        for h in 0..2 {
            let (row, true) = block.row(h) else { return };
            let slot = p.work.slot(&block.segment, row);
            for side in 0..GRADIENTS {
                block.store((&common.gradients[side], side), &acc[side], h, slot, [common.scale, 1.0][side]);
            }
        }
    }
}

impl<E: Engine<T, STEPS>, T: Packed + Operand, const STEPS: usize, const N: usize, const GRADIENTS: usize>
    Backward<E, T, STEPS, N, GRADIENTS>
{
    /// The finite log-sum-exp and the δ of the lane's two rows. A row's first segment also stores them.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The contract of [`Params`] holds.
    unsafe fn statistics(block: &Block<'_, T, STEPS>, output_gradient: &Own<STEPS>) -> [[f32; 2]; 2] {
        let (common, mut deltas) = (&block.p.common, [0.0; 2]);
        let output = block.own_rows(&common.output, 1);
        for i in 0..8 * STEPS {
            let element = |rows: &Own<STEPS>| T::element(&rows[i / 8], i % 8);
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
    /// Collective over the block, and the stage has landed.
    unsafe fn add_tile(
        block: &Block<'_, T, STEPS>,
        own: &[Own<STEPS>; 2],
        (stage, mask): (u32, u32),
        statistics: impl Fn(usize) -> [[f32; 2]; 4],
        acc: &mut [Acc<STEPS>; GRADIENTS],
    ) {
        let mut first = 0;
        while first < TILE_STEPS {
            let statistics = |half: usize| statistics(2 * first + half);
            let [weights, mut of_scores] = E::dots::<N, 2>(own, stage, first, |dots| {
                block.score(dots, mask, first);
                with_statistics(dots, statistics, |score, [log_sum_exp, _], _| (score - log_sum_exp).exp_of_negative());
            });
            with_statistics(&mut of_scores, statistics, |dot, [_, delta], i| {
                weights[i / 8][i / 4 % 2][i % 4] * (dot - delta)
            });
            let factors = array::from_fn(|side| Weights::rounded::<T>([&of_scores, &weights][side], side));
            E::add_rows(acc, factors, stage, first);
            // The loop stays rolled: unrolled, ptxas overlaps its turns until it has no register left.
            first = if N == TILE_STEPS { N } else { opaque((first + N) as u32) as usize };
        }
    }
}

/// Replaces each accumulator by a `function` of it, of its statistics and of its index.
fn with_statistics<const N: usize>(
    acc: &mut Acc<N>,
    statistics: impl Fn(usize) -> [[f32; 2]; 4],
    function: impl Fn(f32, [f32; 2], usize) -> f32,
) {
    for half in 0..2 * N {
        let (acc, statistics) = (&mut acc[half / 2][half % 2], statistics(half));
        *acc = array::from_fn(|i| function(acc[i], statistics[i], 4 * half + i));
    }
}

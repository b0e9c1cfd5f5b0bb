//! The tile kernels' copies by TMA, and their products by `wgmma` (`sm_90a`).
//!
//! A block is one warpgroup, and waits for each of its products. The other blocks of its multiprocessor keep the tensor
//! cores busy meanwhile, so there is no producer, and no block is tied to the tiles of another.
//!
//! An operand of a tile is a box for each 64 elements of the depth. That is K-major for the dot products, and MN-major
//! for the sums of rows.

use core::mem::offset_of;

use super::{Engine, Own, Params, Weights, barrier, operand};
use crate::gemm::mainloop::wgmma::operands::{KMajor, Major, MnMajor};
use crate::gemm::mainloop::wgmma::{K_BLOCKS, ROW_BYTES};
use crate::instr::mma::Operand;
use crate::instr::tma::TensorMapRef;
use crate::instr::wgmma::{self, Accumulator, Columns, Descriptor, Matrix, Width};
use crate::instr::{mbarrier, shared};
use crate::ops::sparse::tile::{Acc, SIDE, STEP, Staged, TILE_STEPS};
use crate::prelude::*;

const BOX_BYTES: u32 = SIDE * ROW_BYTES;
/// The own rows follow the two stages of the gathered ones, and have their layout.
const OWN_STAGE: u32 = 2;

/// Hopper's engine, for rows of up to `W` elements. With `STAGES_OWN`, the own rows are in shared memory: `wgmma` reads
/// them more slowly there, but two gradients of 128 columns leave them no registers.
pub struct Hopper<W, const STAGES_OWN: bool> {
    maps: [TensorMapRef; 2],
    /// For each stage, a bit with the parity of its barrier's phase.
    parities: u32,
    width: PhantomData<W>,
}

impl<T: Packed + Operand, const STEPS: usize, W: Width, const STAGES_OWN: bool> Engine<T, STEPS>
    for Hopper<W, STAGES_OWN>
{
    const TIER: Tier = Tier::Sm90a;
    const RESIDENT_BLOCKS: [u32; 3] = if STEPS > 4 { [3, 2, 2] } else { [4, 3, 2] };
    const STAGES_OWN: bool = STAGES_OWN;

    unsafe fn new(p: &Arguments<'_, Params>) -> Self {
        const { assert!(W::COLUMNS == STEP * STEPS as u32) };
        let maps = array::from_fn(|side| p.tensor_map(offset_of!(Params, maps) + side * size_of_val(&p.maps[0])));
        if thread::thread_idx_x() == 0 {
            for i in 0..2 {
                maps[i].prefetch();
                barrier(i as u32).init(1);
            }
            mbarrier::fence_init();
        }
        warp::sync_warp();
        thread::sync_threads();
        Self { maps, parities: 0, width: PhantomData }
    }

    unsafe fn stage_own(own: &[Own<STEPS>; 2]) {
        let (lane, top) = (warp::lane_id(), thread::thread_idx_x() / LANES * STEP);
        for i in 0..2 * STEPS {
            let (side, step) = (i / STEPS, i % STEPS);
            let row = Staged::<T, TILE_STEPS>::swizzled(top + lane % 16, 2 * (step as u32 % K_BLOCKS) + lane / 16);
            (operand::<STEPS>(OWN_STAGE, side) + step as u32 / K_BLOCKS * BOX_BYTES + row)
                .store_matrices(own[side][step], false);
        }
        // The first tile's barrier follows.
        shared::fence_async_proxy();
    }

    unsafe fn start_copy(&self, p: &Params, stage: u32, [head, column]: [u32; 2]) {
        if warp::warp_id() == 0 && warp::elect_one() {
            barrier(stage).arrive_expecting(2 * Staged::<T, STEPS>::BYTES);
            for side in 0..2 {
                let batch = if p.common.gathered[side].batch_stride == 0 { 0 } else { head };
                for i in 0..STEPS as u32 / K_BLOCKS {
                    let at = [i * K_BLOCKS * STEP, column * SIDE, batch].map(u32::cast_signed);
                    self.maps[side].load(operand::<STEPS>(stage, side) + i * BOX_BYTES, barrier(stage), at);
                }
            }
        }
        warp::sync_warp();
    }

    unsafe fn await_copy(&mut self, stage: u32) {
        barrier(stage).wait(self.parities >> stage & 1);
        self.parities ^= 1 << stage;
    }

    unsafe fn dots<const N: usize, const SIDES: usize>(
        own: &[Own<STEPS>; SIDES],
        stage: u32,
        _: usize,
        weigh: impl Fn(&mut Acc<N>),
    ) -> [Acc<N>; SIDES] {
        const { assert!(N == TILE_STEPS, "it takes whole tiles") };
        let rows = |stage: u32, side: usize, step: u32| {
            Descriptor::<ROW_BYTES>::rows(operand::<STEPS>(stage, side))
                .advanced(step / K_BLOCKS * BOX_BYTES + step % K_BLOCKS * KMajor::K_BLOCK_STRIDE)
        };
        let mut acc: [_; SIDES] = array::from_fn(|_| Accumulator::<Columns<SIDE>>::arbitrary());
        wgmma::fence();
        for side in 0..SIDES {
            for step in 0..STEPS as u32 {
                let b = rows(stage, side, step);
                if STAGES_OWN {
                    acc[side].multiply_add::<T, _, _>(rows(OWN_STAGE, side, step), b, step > 0);
                } else {
                    acc[side].multiply_add_fragment::<T, _>(own[side][step as usize], b, step > 0);
                }
            }
            wgmma::commit();
        }
        array::from_fn(|side| {
            if side + 1 < SIDES {
                wgmma::wait::<1>()
            } else {
                wgmma::wait::<0>()
            }
            let mut dots = read(&mut acc[side]);
            if side == 0 {
                weigh(&mut dots);
            }
            dots
        })
    }

    unsafe fn add_rows<const N: usize, const SIDES: usize>(
        sums: &mut [Acc<STEPS>; SIDES],
        weights: [Weights<N>; SIDES],
        stage: u32,
        _: usize,
    ) {
        let mut acc: [_; SIDES] = array::from_fn(|i| Accumulator::<W>::of(|j| sums[i][j / 8][j / 4 % 2][j % 4]));
        let fragments: [[_; N]; SIDES] = array::from_fn(|i| array::from_fn(|n| wgmma::settle(weights[i].fragments[n])));
        wgmma::fence();
        for i in 0..SIDES {
            let b = Descriptor::<ROW_BYTES, true>::boxes(operand::<STEPS>(stage, weights[i].side), BOX_BYTES);
            for n in 0..N {
                let b = b.advanced(n as u32 * MnMajor::K_BLOCK_STRIDE);
                acc[i].multiply_add_fragment::<T, _>(fragments[i][n], b, true);
            }
        }
        wgmma::commit();
        wgmma::wait::<0>();
        *sums = array::from_fn(|i| read(&mut acc[i]));
    }
}

/// # Safety
///
/// A wait has covered every `wgmma` into the accumulator.
unsafe fn read<W: Width, const N: usize>(acc: &mut Accumulator<W>) -> Acc<N> {
    let (registers, mut sums) = (acc.read(), [[[0.0; 4]; 2]; N]);
    super::each(&mut sums, |sum, i| *sum = registers[i]);
    sums
}

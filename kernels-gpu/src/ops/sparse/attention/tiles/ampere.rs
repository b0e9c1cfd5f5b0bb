//! The tile kernels' copies by `cp.async`, and their products by `mma.sync` (`sm_80`).

use super::{Engine, Own, Params, Weights};
use crate::instr::mma::Operand;
use crate::ops::sparse::tile::{Acc, SIDE, Staged};
use crate::prelude::*;

/// The engine of Ampere and later. Each warp keeps its own rows in registers, and reads whole tiles for them.
pub struct Ampere;

impl<T: Packed + Operand, const STEPS: usize> Engine<T, STEPS> for Ampere {
    const TIER: Tier = Tier::Sm80;
    const RESIDENT_BLOCKS: [u32; 3] = if STEPS > 4 { [2; 3] } else { [3, 3, 2] };

    unsafe fn new(_: &Arguments<'_, Params>) -> Self {
        Self
    }

    unsafe fn start_copy(&self, p: &Params, stage: u32, [head, column]: [u32; 2]) {
        for side in 0..2 {
            let (to, sizes) = (super::operand::<STEPS>(stage, side), [p.work.sides[1], p.common.depths[side]]);
            Staged::<T, STEPS>::copy(to, (&p.common.gathered[side], head), column * SIDE, sizes);
        }
    }

    unsafe fn dots<const N: usize, const SIDES: usize>(
        own: &[Own<STEPS>; SIDES],
        stage: u32,
        first: usize,
        weigh: impl Fn(&mut Acc<N>),
    ) -> [Acc<N>; SIDES] {
        array::from_fn(|side| {
            let mut dots = Staged::<T, STEPS>::dots(&own[side], super::operand::<STEPS>(stage, side), first);
            if side == 0 {
                weigh(&mut dots);
            }
            dots
        })
    }

    unsafe fn add_rows<const N: usize, const SIDES: usize>(
        acc: &mut [Acc<STEPS>; SIDES],
        weights: [Weights<N>; SIDES],
        stage: u32,
        first: usize,
    ) {
        for i in 0..SIDES {
            let Weights { fragments, side } = weights[i];
            Staged::<T, STEPS>::add_rows::<N>(
                &mut acc[i],
                |n| fragments[n],
                super::operand::<STEPS>(stage, side),
                first,
            );
        }
    }
}

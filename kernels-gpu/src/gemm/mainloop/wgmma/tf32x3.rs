//! [3xTF32](crate::gemm::tf32x3) on `wgmma`.
//!
//! Three producer warps [split](super::prepare) each B tile, and consumers split their rows of A in registers. They
//! add up each k-tile's products outside the tensor cores, while those multiply another row block: the consumer's own
//! if it has two, or else another consumer's. Two cooperative consumers with one wide row block each issue in turns for
//! that. Otherwise their `wgmma`s would interleave, end together, and leave the tensor cores idle.

use super::consumer::{Registers, accumulate};
use super::fragments::Fragments;
use super::operands::{KMajor, Major, OperandA};
use super::ping_pong::Turn;
use super::{K_BLOCK_BYTES, K_BLOCKS, ROW_BYTES};
use crate::gemm::tf32x3::{Halves, corrected};
use crate::instr::mma::Tf32;
use crate::instr::wgmma::{self, Accumulator, Matrix, Width};
use crate::prelude::*;

/// An A whose fragments are split as they are loaded.
///
/// The tensor cores truncate as they add. So their accumulators hold only one k-tile's corrections, and then its main
/// products, on the way to the totals.
pub struct Tf32x3A<F>(pub F);

/// A second accumulator, for which a tile of one row block and at most 64 columns has registers.
pub(super) struct Corrections<W: Width> {
    acc: Accumulator<W>,
    k_tiles: u32,
}

impl<W: Width> Corrections<W> {
    /// The most k-tiles. Corrections are 2¹⁰ times smaller than main products, so their 512 truncations stay negligible.
    const CHAIN: u32 = 64;
    pub const NONE: Self = Self { acc: Accumulator::ZERO, k_tiles: 0 };

    /// Moves them to the `totals`, if they are of at least so many `k_tiles`, which is not 0.
    ///
    /// # Safety
    ///
    /// A wait has covered their `wgmma`s.
    pub unsafe fn promote(&mut self, totals: &mut W::Registers, k_tiles: u32) {
        if self.k_tiles >= k_tiles {
            accumulate::<W>(totals, self.acc.read(), corrected);
            self.k_tiles = 0;
        }
    }
}

/// The tensor cores' work that a consumer has yet to issue when it passes its turn. It covers the time until the other
/// consumer's first `wgmma` starts.
const HANDOVER_CYCLES: u32 = 128;

/// Issues and commits `count` calls of `wgmma`, and passes the `turn` towards their end.
///
/// # Safety
///
/// Collective over the warpgroup, which has the turn.
unsafe fn commit_group<W: Width>(count: usize, turn: Turn, mut wgmma: impl FnMut(usize)) {
    // A `wgmma` takes a cycle for two columns.
    let handover = count.saturating_sub((2 * HANDOVER_CYCLES).div_ceil(W::COLUMNS) as usize);
    wgmma::fence();
    for i in 0..count {
        if i == handover {
            turn.pass();
        }
        wgmma(i);
    }
    wgmma::commit();
}

impl<F: Fragments, W: Width, const ROW_BLOCKS: usize> OperandA<W, ROW_BLOCKS> for Tf32x3A<F> {
    const STAYS_IN_FLIGHT: bool = false;
    const IS_REUSABLE: bool = F::IS_REUSABLE;

    unsafe fn multiply<M: Math, B: Major, const USED: u32>(
        &self,
        registers: &mut Registers<W, ROW_BLOCKS>,
        a_tile: u32,
        b_tile: u32,
        has_started: bool,
    ) {
        let big = |k: usize| KMajor::at(b_tile).advanced(k as u32 * K_BLOCK_BYTES);
        let small = |k: usize| big(k).advanced(W::COLUMNS * ROW_BYTES);
        let (Registers { acc, totals, corrections, stagger }, k_blocks) = (registers, USED as usize);
        let mut a = [[Halves::of([0; 4]); K_BLOCKS as usize]; ROW_BLOCKS];
        for i in 0..ROW_BLOCKS * k_blocks {
            a[i / k_blocks][i % k_blocks].big = self.0.load(a_tile, i / k_blocks, (i % k_blocks) as u32);
        }
        let is_apart = ROW_BLOCKS == 1 && W::COLUMNS <= 64;
        for block in 0..ROW_BLOCKS {
            for k in 0..k_blocks {
                let Halves { big, small } = Halves::of(a[block][k].big);
                a[block][k] = Halves { big: wgmma::settle(big), small: wgmma::settle(small) };
            }
            if has_started || !stagger.leads {
                stagger.turn.wait();
            }
            commit_group::<W>(2 * k_blocks, stagger.turn, |i| {
                let (k, halves) = (i / 2, a[block][i / 2]);
                let (a, b) = if i % 2 == 0 { (halves.small, big(k)) } else { (halves.big, small(k)) };
                let acc = if is_apart { &mut corrections.acc } else { &mut acc[block] };
                acc.multiply_add_fragment::<Tf32, _>(a, b, i > 0 || corrections.k_tiles > 0);
            });
        }
        let wait = |is_last: bool| if is_last { wgmma::wait::<0>() } else { wgmma::wait::<1>() };
        for block in 0..ROW_BLOCKS {
            if !is_apart {
                wait(ROW_BLOCKS == 1);
                accumulate::<W>(&mut totals[block], acc[block].read(), corrected);
            }
            stagger.turn.wait();
            commit_group::<W>(k_blocks, stagger.turn, |k| {
                acc[block].multiply_add_fragment::<Tf32, _>(a[block][k].big, big(k), k > 0)
            });
        }
        for block in 0..ROW_BLOCKS {
            wait(block + 1 == ROW_BLOCKS);
            accumulate::<W>(&mut totals[block], acc[block].read(), |total, main| total + main);
        }
        corrections.k_tiles += u32::from(is_apart);
        corrections.promote(&mut totals[0], Corrections::<W>::CHAIN);
    }
}

//! A consumer's loop over the k-tiles of one tile, for every operation and layout.

use super::fp8::has_totals;
use super::operands::{Major, OperandA};
use super::ping_pong::Stagger;
use super::pipeline::arrive_as_warp;
use super::tf32x3::Corrections;
use super::{Cursor, K_BLOCKS, WARPGROUP_WARPS, consumer_registers, is_tf32x3};
use crate::gemm::epilogue::statistics::ColumnMoments;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::instr::mbarrier::Mbarrier;
use crate::instr::wgmma::{self, Accumulator, Width};
use crate::prelude::*;

/// What the loader has put in the pipeline for one tile. The defaults describe an ordinary GEMM.
pub trait KTiles {
    /// The k-tiles that each A tile serves, and the bytes by which each of those starts after the one before.
    fn reuse(&self) -> [u32; 2] {
        [1, 0]
    }

    /// The k-blocks of the next A tile that hold anything but zeros.
    fn next_k_blocks(&mut self) -> u32 {
        K_BLOCKS
    }
}

/// Whole k-tiles, each with its own A tile.
impl KTiles for () {}

/// A thread's share of the finished accumulators of one of `CONSUMERS`: `ROW_BLOCKS` × 64 rows by `W` columns.
pub struct TileAccumulators<M, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32>(
    pub [W::Registers; ROW_BLOCKS],
    PhantomData<M>,
);

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS> {
    /// The registers left for the epilogue's inputs, after the accumulators, any moments, and about 60 for the bias,
    /// addresses and loops. If this underflows, the tile has too many accumulators for so many consumers.
    const FREE_REGISTERS: u32 = consumer_registers::<M, W>(CONSUMERS)
        - ROW_BLOCKS as u32 * W::COLUMNS / 2
        - if M::HAS_STATISTICS { ColumnMoments::registers(W::COLUMNS) } else { 0 }
        - 60;

    /// All zeros.
    pub fn zeros() -> Self {
        Self(Zeroable::zeroed(), PhantomData)
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> Accumulators
    for TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS>
{
    type Function = M::Function;
    const TEAM_WARPS: u32 = WARPGROUP_WARPS;
    const ROW_BLOCKS: u32 = ROW_BLOCKS as u32;
    const COLUMNS: u32 = W::COLUMNS;
    const TIER: Tier = Tier::Sm90a;
    const HAS_STATISTICS: bool = M::HAS_STATISTICS;
    const INPUT_REGISTERS: u32 = if Self::FREE_REGISTERS > 16 { Self::FREE_REGISTERS } else { 16 };
    /// TF32 may hold fragments of A for two row blocks, and 3xTF32 has a second set of accumulators.
    const PREFETCH_REGISTERS: u32 = match M::ARITHMETIC {
        // The widest tile spills under the oldest ptxas with any more.
        Arithmetic::Half if W::COLUMNS == 256 => 16,
        Arithmetic::Half if Self::FREE_REGISTERS >= 16 => Self::FREE_REGISTERS,
        Arithmetic::Tf32 if Self::FREE_REGISTERS >= 48 => Self::FREE_REGISTERS - 32,
        _ => 0,
    };

    fn fragment(&self, block: u32, index: u32) -> [f32; 4] {
        let (registers, first) = (&self.0[block as usize], 4 * index as usize);
        [registers[first], registers[first + 1], registers[first + 2], registers[first + 3]]
    }
}

/// Replaces each accumulator of the `totals` by `add` of itself and its counterpart in `terms`.
pub fn accumulate<W: Width>(totals: &mut W::Registers, terms: &W::Registers, add: impl Fn(f32, f32) -> f32) {
    for i in 0..W::COLUMNS as usize / 2 {
        totals[i] = add(totals[i], terms[i]);
    }
}

/// A consumer's accumulators while it multiplies.
pub struct Registers<W: Width, const ROW_BLOCKS: usize> {
    /// What the tensor cores write.
    pub acc: [Accumulator<W>; ROW_BLOCKS],
    /// The result so far for 3xTF32 and FP8, which add up short sums outside the tensor cores. Otherwise unused.
    pub totals: [W::Registers; ROW_BLOCKS],
    pub(super) corrections: Corrections<W>,
    /// When 3xTF32 may write `acc`.
    pub stagger: Stagger,
}

/// One tile's loop. It may be [run](Self::run) in several stretches, so that other work can be issued in their shadow.
pub struct Mainloop<M, W: Width, const ROW_BLOCKS: usize> {
    cursor: Cursor,
    registers: Registers<W, ROW_BLOCKS>,
    /// The empty barrier of the k-tile before, if that is still in flight.
    previous: Option<Mbarrier>,
    k_tiles_issued: u32,
    math: PhantomData<M>,
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize> Mainloop<M, W, ROW_BLOCKS> {
    /// For a tile whose first k-tile is at the `cursor`. If it `is_empty`, it has none, and its result is zeros.
    pub fn new(cursor: Cursor, stagger: Stagger, is_empty: bool) -> Self {
        let (acc, corrections) = ([const { Accumulator::ZERO }; ROW_BLOCKS], Corrections::NONE);
        let mut registers = Registers { acc, totals: Zeroable::zeroed(), corrections, stagger };
        if !is_empty {
            for block in 0..ROW_BLOCKS {
                registers.acc[block] = Accumulator::arbitrary();
            }
        }
        Self { cursor, registers, previous: None, k_tiles_issued: 0, math: PhantomData }
    }

    /// Issues the k-tiles of the next so many `a_tiles`, whose B is laid out as `B`, and releases their stages. The last
    /// may still be in flight afterwards.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, which has the turn. The loader loads exactly these k-tiles next, at least one, as
    /// `a` and `B` expect them.
    pub unsafe fn run<A: OperandA<W, ROW_BLOCKS>, B: Major>(
        &mut self,
        a: A,
        mut a_tiles: u32,
        k_tiles: &mut impl KTiles,
    ) {
        let reuse = k_tiles.reuse();
        loop {
            // A branch among the `wgmma`s of a commit group would make ptxas split it, hence a loop for each length.
            match if A::SKIPS_K_BLOCKS { k_tiles.next_k_blocks() } else { K_BLOCKS } {
                K_BLOCKS => self.multiply_a_tile::<A, B, K_BLOCKS>(&a, reuse),
                3 => self.multiply_a_tile::<A, B, 3>(&a, reuse),
                2 => self.multiply_a_tile::<A, B, 2>(&a, reuse),
                _ => self.multiply_a_tile::<A, B, 1>(&a, reuse),
            }
            self.cursor.next_a_tile();
            a_tiles -= 1;
            if a_tiles == 0 {
                break;
            }
        }
    }

    /// Waits for the tensor cores, and releases the last stage.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup.
    pub unsafe fn finish<const CONSUMERS: u32>(mut self) -> TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS> {
        wgmma::wait::<0>();
        if let Some(previous) = self.previous {
            arrive_as_warp(previous);
        }
        if is_tf32x3::<M>() && self.registers.stagger.leads && self.k_tiles_issued > 0 {
            self.registers.stagger.turn.wait();
        }
        self.registers.corrections.promote(&mut self.registers.totals[0], 1);
        let mut finished = self.registers.totals;
        if !is_tf32x3::<M>() {
            for block in 0..ROW_BLOCKS {
                finished[block] = *self.registers.acc[block].read();
                if const { has_totals::<M, W, ROW_BLOCKS>() } {
                    accumulate::<W>(&mut finished[block], &self.registers.totals[block], |rest, total| total + rest);
                }
            }
        }
        TileAccumulators(finished, PhantomData)
    }

    /// Issues the first `USED` k-blocks of each k-tile that the current A tile serves.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup, which has the turn.
    unsafe fn multiply_a_tile<A: OperandA<W, ROW_BLOCKS>, B: Major, const USED: u32>(
        &mut self,
        a: &A,
        [k_tiles, shift_bytes]: [u32; 2],
    ) {
        let (last, mut a_tile) = (self.k_tiles_issued + k_tiles, self.cursor.a());
        loop {
            let (stage, has_started) = (self.cursor.stage, self.k_tiles_issued > 0);
            stage.wait_full();
            a.multiply::<M, B, USED>(&mut self.registers, a_tile, self.cursor.b(), has_started);
            if A::STAYS_IN_FLIGHT {
                // One k-tile stays in flight, so the tensor cores never wait for this warp.
                wgmma::wait::<1>();
                if let Some(previous) = self.previous.replace(stage.empty()) {
                    arrive_as_warp(previous);
                }
            } else {
                wgmma::wait::<0>();
                arrive_as_warp(stage.empty());
            }
            self.cursor.next_k_tile();
            a_tile += shift_bytes;
            self.k_tiles_issued += 1;
            if !A::IS_REUSABLE || self.k_tiles_issued == last {
                break;
            }
        }
    }
}

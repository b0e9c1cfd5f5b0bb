//! FP8 on `wgmma`, whose adder keeps only 14 bits of a sum.
//!
//! So a consumer *promotes* its accumulators every few k-blocks: it waits for them, adds them to totals in f32, and starts
//! them again from zero. Cooperative consumers do that after different k-tiles, so that one always feeds the tensor cores.

use core::cell::Cell;

use super::K_BLOCK_BYTES;
use super::consumer::{Registers, accumulate};
use super::operands::{KMajorA, Major, OperandA};
use crate::instr::wgmma::{self, Width};
use crate::prelude::*;

/// The most products that the tensor cores add up. The error of their sum grows with its root or, if they all have one
/// sign, in proportion.
pub const PROMOTION_TERMS: u32 = 256;
const PROMOTION_K_BLOCKS: u32 = PROMOTION_TERMS / K_BLOCK_BYTES;

/// Whether the consumers of `M` promote, if each has `ROW_BLOCKS` × 64 rows by `W` columns. Larger tiles have no registers for
/// totals, and take only sums of up to [`PROMOTION_TERMS`].
pub const fn has_totals<M: Math, W: Width, const ROW_BLOCKS: usize>() -> bool {
    matches!(M::ARITHMETIC, Arithmetic::Fp8) && ROW_BLOCKS as u32 * W::COLUMNS <= 192
}

/// A K-major A of FP8, for one tile.
pub struct PromotedA {
    a: KMajorA,
    /// The k-blocks since the last promotion.
    k_blocks: Cell<u32>,
}

impl PromotedA {
    /// For the consumer that has so many others `above` it in the tile.
    pub fn new(a: KMajorA, above: u32) -> Self {
        Self { a, k_blocks: Cell::new(above % 2 * (PROMOTION_K_BLOCKS / 2)) }
    }
}

impl<W: Width, const ROW_BLOCKS: usize> OperandA<W, ROW_BLOCKS> for PromotedA {
    const IS_REUSABLE: bool = true;

    unsafe fn multiply<M: Math, B: Major, const USED: u32>(
        &self,
        registers: &mut Registers<W, ROW_BLOCKS>,
        a_tile: u32,
        b_tile: u32,
        keep: bool,
    ) {
        let promotes = self.k_blocks.get() + USED > PROMOTION_K_BLOCKS;
        if promotes {
            wgmma::wait::<0>();
            for block in 0..ROW_BLOCKS {
                accumulate::<W>(&mut registers.totals[block], registers.acc[block].read(), |total, sum| total + sum);
            }
            self.k_blocks.set(0);
        }
        self.k_blocks.set(self.k_blocks.get() + USED);
        self.a.multiply::<M, B, USED>(registers, a_tile, b_tile, keep & !promotes);
    }
}

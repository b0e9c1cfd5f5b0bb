//! A tiles of 32-bit elements that reach the tensor cores through registers. Another consumer multiplies meanwhile.

use super::consumer::Registers;
use super::operands::{KMajor, Major, OperandA};
use super::{K_BLOCK_BYTES, K_BLOCKS, ROW_BYTES, WARPGROUP_WARPS, WGMMA_ROWS, swizzled};
use crate::gemm::split_k::FRAGMENT_ROWS;
use crate::instr::mma::Tf32;
use crate::instr::wgmma::{self, Matrix, Width};
use crate::prelude::*;

/// How a warp loads its rows of each A tile.
pub trait Fragments {
    /// Whether an A tile may serve several k-tiles.
    const IS_REUSABLE: bool;

    /// The fragment of one row `block` and k-block `k`, in the A tile at this offset.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the A tile has landed.
    unsafe fn load(&self, a_tile: u32, block: usize, k: u32) -> [u32; 4];
}

/// Fragments of a K-major A. It holds the offset of the 16 bytes whose address the lane gives to `ldmatrix`.
pub struct KMajorFragments(u32);

impl KMajorFragments {
    /// For warp number `warp` of the block, whose consumer's rows start at row `first` of the tile.
    pub fn new(first: u32, warp: u32) -> Self {
        let (top, lane) = (first + warp % WARPGROUP_WARPS * FRAGMENT_ROWS, warp::lane_id());
        Self((top + lane % FRAGMENT_ROWS) * ROW_BYTES + lane / FRAGMENT_ROWS * 16)
    }
}

impl Fragments for KMajorFragments {
    const IS_REUSABLE: bool = true;

    unsafe fn load(&self, a_tile: u32, block: usize, k: u32) -> [u32; 4] {
        let own = swizzled(a_tile + self.0) ^ (k * K_BLOCK_BYTES);
        (Shared::base() + own + block as u32 * WGMMA_ROWS * ROW_BYTES).load_matrices()
    }
}

/// Fragments of an MN-major A, from which each lane loads its own words.
///
/// A lane needs two rows of A, eight apart, at two values of k, four apart. The swizzle puts the same banks at an even
/// k and the next, so where a warp would read both, the lanes at the odd one take their two in the other order.
pub struct MnMajorFragments<const ROW_BLOCKS: usize> {
    /// For each row block, the offsets of the lane's first row at its two values of k, in the order of loading.
    words: [[u32; 2]; ROW_BLOCKS],
    /// Whether TF32 has yet to round them, as no tensor map has.
    is_unrounded: bool,
}

impl<const ROW_BLOCKS: usize> MnMajorFragments<ROW_BLOCKS> {
    /// For warp number `warp` of the block. `box_offset` takes one of its consumer's rows to the start of its box.
    pub fn new(box_offset: impl Fn(u32) -> u32, warp: u32, is_unrounded: bool) -> Self {
        let (row, k) = (warp % WARPGROUP_WARPS * FRAGMENT_ROWS + warp::lane_id() / 4, warp::lane_id() % 4);
        let mut words = [[0; 2]; ROW_BLOCKS];
        for block in 0..ROW_BLOCKS {
            let near = box_offset(block as u32 * WGMMA_ROWS + row) + k * ROW_BYTES + row * 4 % ROW_BYTES;
            let is_exchanged = k > 0 && near / ROW_BYTES % 2 == 1;
            let [near, far] = [swizzled(near), swizzled(near + 4 * ROW_BYTES)];
            words[block] = if is_exchanged { [far, near] } else { [near, far] };
        }
        Self { words, is_unrounded }
    }
}

impl<const ROW_BLOCKS: usize> Fragments for MnMajorFragments<ROW_BLOCKS> {
    const IS_REUSABLE: bool = false;

    unsafe fn load(&self, a_tile: u32, block: usize, k: u32) -> [u32; 4] {
        const EIGHT_ROWS: u32 = 32;
        const K_BLOCK_STRIDE: u32 = K_BLOCK_BYTES / 4 * ROW_BYTES;
        let [first, second] = self.words[block];
        let load = |word: u32| (Shared::base() + a_tile + word + k * K_BLOCK_STRIDE).load::<u32>();
        let [a, b, c, d] = [load(first), load(first ^ EIGHT_ROWS), load(second), load(second ^ EIGHT_ROWS)];
        if first < second { [a, b, c, d] } else { [c, d, a, b] }
    }
}

/// Multiplied as TF32.
impl<W: Width, const ROW_BLOCKS: usize> OperandA<W, ROW_BLOCKS> for MnMajorFragments<ROW_BLOCKS> {
    const STAYS_IN_FLIGHT: bool = false;

    unsafe fn multiply<M: Math, B: Major, const USED: u32>(
        &self,
        Registers { acc, .. }: &mut Registers<W, ROW_BLOCKS>,
        a_tile: u32,
        b_tile: u32,
        keep: bool,
    ) {
        let b_tile = KMajor::at(b_tile);
        for block in 0..ROW_BLOCKS {
            let mut fragments = [[0; 4]; K_BLOCKS as usize];
            for k in 0..USED {
                fragments[k as usize] = self.load(a_tile, block, k);
            }
            if self.is_unrounded {
                for i in 0..4 * USED as usize {
                    fragments[i / 4][i % 4] = float::round_tf32(f32::from_bits(opaque(fragments[i / 4][i % 4])));
                }
            }
            for k in 0..USED as usize {
                fragments[k] = wgmma::settle(fragments[k]);
            }
            wgmma::fence();
            for k in 0..USED {
                acc[block].multiply_add_fragment::<Tf32, _>(
                    fragments[k as usize],
                    b_tile.advanced(k * K_BLOCK_BYTES),
                    keep || k > 0,
                );
            }
            wgmma::commit();
            if block > 0 && block + 1 < ROW_BLOCKS {
                // Frees the registers of the fragments before these.
                wgmma::wait::<1>();
            }
        }
    }
}

//! Works out again the TF32 accumulators that are not finite.
//!
//! A tensor map rounds operands to TF32 as it copies them, and has no mode that saturates. So a number within 0.025% of
//! ±`f32::MAX`, which people use as a mask, lands as an infinity. Every accumulator that it reaches is then infinite or
//! NaN, and its lane multiplies again from global memory, in f32.
//!
//! That is slow, but a lane stops at its first NaN. So a network that has diverged pays for about one load a fragment.

use super::consumer::TileAccumulators;
use super::{WARPGROUP_WARPS, WGMMA_ROWS};
use crate::gemm::epilogue::store::MAX_ACCUMULATORS;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::instr::wgmma::Width;
use crate::prelude::*;

/// The rows from a lane's first in a fragment to its second. Its two columns are neighbours.
pub const SECOND_ROW: u32 = FRAGMENT_ROWS / 2;

/// A lane's part of a fragment, while it is summed again. NaN stands for a sum that no further term can change.
pub struct Sums([f32; 4]);

impl Sums {
    /// Adds one term to each, given A in the lane's two rows and B in its two columns. Tells whether the warp needs more.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    pub unsafe fn add(&mut self, a: [f32; 2], b: [f32; 2]) -> bool {
        for i in 0..4 {
            self.0[i] = a[i / 2].fma(b[i % 2], self.0[i]);
        }
        self.are_open()
    }

    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn are_open(&self) -> bool {
        let [a, b, c, d] = self.0;
        warp::ballot(!(a.is_nan() & b.is_nan() & c.is_nan() & d.is_nan())) != 0
    }
}

impl<M: Math, W: Width, const ROW_BLOCKS: usize, const CONSUMERS: u32> TileAccumulators<M, W, ROW_BLOCKS, CONSUMERS> {
    /// If they are of TF32, replaces those that are not finite. `multiply` gets a lane's first row and column among the
    /// consumer's, and adds terms to its sums until it has no more or they need no more.
    ///
    /// # Safety
    ///
    /// Collective over the warp, as is `multiply`.
    pub unsafe fn repair(&mut self, multiply: impl Fn([u32; 2], &mut Sums)) {
        if M::ARITHMETIC != Arithmetic::Tf32 || warp::ballot(!self.probe().is_finite()) == 0 {
            return;
        }
        let (across, mut values) = (W::COLUMNS as usize / 2, [0.0; MAX_ACCUMULATORS]);
        let count = ROW_BLOCKS * across;
        for i in 0..count {
            values[i] = self.0[i / across][i % across];
        }
        // Registers cannot be indexed, so each iteration takes the first fragment, and rotates the accumulators.
        for fragment in 0..opaque(count as u32 / 4) {
            let old = [values[0], values[1], values[2], values[3]];
            let mut sums = Sums(array::from_fn(|i| if old[i].is_finite() { f32::NAN } else { 0.0 }));
            if sums.are_open() {
                let (lane, fragments) = (opaque(warp::lane_id()), W::COLUMNS / FRAGMENT_COLUMNS);
                let row =
                    fragment / fragments * WGMMA_ROWS + warp::warp_id() % WARPGROUP_WARPS * FRAGMENT_ROWS + lane / 4;
                multiply([row, fragment % fragments * FRAGMENT_COLUMNS + lane % 4 * 2], &mut sums);
            }
            for i in 0..count - 4 {
                values[i] = values[i + 4];
            }
            for i in 0..4 {
                values[count - 4 + i] = if old[i].is_finite() { old[i] } else { sums.0[i] };
            }
        }
        for i in 0..count {
            self.0[i / across][i % across] = values[i];
        }
    }

    /// A number that is finite only if all of the lane's accumulators are. It takes an instruction for two.
    fn probe(&self) -> f32 {
        let (pairs, mut chains) = (W::COLUMNS as usize / 4, [0.0; 4]);
        for i in 0..ROW_BLOCKS * pairs {
            let (block, first) = (&self.0[i / pairs], i % pairs * 2);
            chains[i % 4] = block[first].fma(block[first + 1], chains[i % 4]);
        }
        (chains[0] + chains[1]) + (chains[2] + chains[3])
    }
}

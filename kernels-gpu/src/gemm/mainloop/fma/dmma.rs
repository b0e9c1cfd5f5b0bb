//! The mainloop on the f64 tensor cores.
//!
//! An `mma.sync` takes single elements, and does not care which of the tile's rows and columns they come from. They are
//! chosen so that a lane reads whole vectors, without bank conflicts, and ends up with its accumulators in vectors like
//! those of the FMA units. So a stage's layout and the epilogue are the same for both.
//!
//! At twice the FMA units' rate, a 1×1 layer is bound by memory, and one k-tile in flight would not cover its latency.
//! f64 needs no widening, so `cp.async` fills several stages ahead. A scheduler has as few as two warps, so each issues
//! those copies between its MMAs.

use super::{AsyncLoader, Config, Shape, ThreadTile, read};
use crate::instr::cp_async;
use crate::instr::dmma::multiply_add;
use crate::prelude::*;

/// The lanes of a warp along M and N, in the accumulators' layout.
pub(super) const WARP_LANES: [u32; 2] = [8, 4];
/// The stages of shared memory. All but one are being filled.
pub(super) const STAGES: u32 = 4;
/// The K of one instruction.
const K_BLOCK: u32 = 4;

/// A thread's place among its warp's lanes, along M and N.
///
/// Shared memory serves the vectors of eight lanes at once. Those read at four values of k, which the stages' padding
/// puts one vector apart in the banks, and from two rows of the instruction, which this puts four vectors apart.
fn lane_position(thread: u32) -> [u32; 2] {
    let row = thread % LANES / K_BLOCK;
    [row / 2 + row % 2 * 4, thread % K_BLOCK]
}

/// [`Shape::thread_origin`], with vectors of two.
pub(super) fn thread_origin(shape: &Shape) -> [u32; 2] {
    let (warp, [lane_m, lane_n]) = (thread::thread_idx_x() / LANES, lane_position(thread::thread_idx_x()));
    let (warp_columns, warps_n) = (WARP_LANES[1] * shape.thread_tile[1], shape.threads()[1] / WARP_LANES[1]);
    [2 * (warp / warps_n * WARP_LANES[0] + lane_m), warp % warps_n * warp_columns + 2 * lane_n]
}

/// The [`Config`] for instructions of `ROWS` rows: 8 from Ampere on, or the 16 that Hopper needs for its full rate. The
/// other parameters are those of [`Fma`](super::Fma).
pub struct Dmma<const ROWS: u32, const M: u32, const N: u32, const K: u32, const THREAD_M: u32, const THREAD_N: u32>;

impl<const ROWS: u32, const M: u32, const N: u32, const K: u32, const THREAD_M: u32, const THREAD_N: u32> Config
    for Dmma<ROWS, M, N, K, THREAD_M, THREAD_N>
{
    type Element = f64;
    const SHAPE: Shape = {
        assert!(K.is_multiple_of(K_BLOCK), "a k-tile has whole k-blocks");
        Shape { dtype: DType::F64, tile: [M, N], k_tile: K, thread_tile: [THREAD_M, THREAD_N], dmma_rows: Some(ROWS) }
            .checked()
    };
    const TIER: Tier = if ROWS == 16 { Tier::Sm90a } else { Tier::Sm80 };

    unsafe fn mainloop(loader: &impl AsyncLoader<Config = Self>) -> ThreadTile<Self> {
        let stage = |k_tile: u32| Shared::base() + k_tile % STAGES * (Self::SHAPE.pipeline_bytes() / STAGES);
        // Each k-tile has a group of copies, which is empty past the last, so that the waits can count them.
        for k_tile in 0..STAGES - 1 {
            if k_tile < loader.k_tiles() {
                loader.prepare(k_tile);
                loader.copy(stage(k_tile), k_tile, 0, 1);
            }
            cp_async::commit();
            thread::sync_threads();
        }
        let (mut acc, k_blocks) = (ThreadTile::<Self>::zeroed(), K / K_BLOCK);
        let copying = loader.k_tiles().saturating_sub(STAGES - 1);
        for k_tile in 0..copying {
            let ahead = k_tile + STAGES - 1;
            cp_async::wait::<{ STAGES - 2 }>();
            thread::sync_threads();
            loader.prepare(ahead);
            for k_block in 0..k_blocks {
                multiply::<Self, ROWS>(&mut acc, stage(k_tile), k_block);
                loader.copy(stage(ahead), ahead, k_block, k_blocks);
            }
            cp_async::commit();
        }
        for k_tile in copying..loader.k_tiles() {
            cp_async::wait::<{ STAGES - 2 }>();
            thread::sync_threads();
            for k_block in 0..k_blocks {
                multiply::<Self, ROWS>(&mut acc, stage(k_tile), k_block);
            }
            cp_async::commit();
        }
        thread::sync_threads();
        acc
    }
}

/// Adds the product of one `k_block` of a stage's operands to a thread's accumulators.
///
/// # Safety
///
/// Collective over the warp, and the stage is full.
unsafe fn multiply<C: Config<Element = f64>, const ROWS: u32>(acc: &mut ThreadTile<C>, stage: Shared, k_block: u32) {
    let (shape, [lane_m, lane_k]) = (C::SHAPE, lane_position(thread::thread_idx_x()));
    let (first_column, k) = (shape.thread_origin()[1] - 2 * lane_k + 2 * lane_m, k_block * K_BLOCK + lane_k);
    let a = read::<C>(stage, 0, k);
    // A vector of B feeds two instructions, which have the even and the odd ones of 16 columns.
    for n in 0..shape.thread_tile[1] as usize / 4 {
        let b: [f64; 2] = (stage + shape.offset(1, k, first_column + 16 * n as u32)).load();
        for i in 0..shape.thread_tile[0] as usize {
            let (row, column) = (i / 2 * 2, 4 * n + i % 2);
            let own = |half: usize| [acc[row + half][column], acc[row + half][column + 2]];
            let mut fragment = [own(0), own(1)];
            multiply_add::<ROWS>(&mut fragment, [a[row], a[row + 1]], b[i % 2]);
            for half in 0..2 {
                [acc[row + half][column], acc[row + half][column + 2]] = fragment[half];
            }
        }
    }
}

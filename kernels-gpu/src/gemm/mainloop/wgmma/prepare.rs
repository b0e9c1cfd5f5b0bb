//! The producer warps that turn a k-tile that has landed into one that `wgmma` can read.
//!
//! They transpose a B tile of 32-bit elements that arrives MN-major. For [3xTF32](super::tf32x3) they split each: the big
//! halves stay in place, and the small ones go behind them. They also run the fence that `wgmma` needs after `cp.async`,
//! which in a consumer would wait for the epilogue's stores. Copies land on barriers of their own, and these warps fill the stage.

use super::pipeline::arrive_as_warp;
use super::{Cursor, ROW_BYTES, SharedLayout, is_tf32x3, swizzled};
use crate::gemm::tf32x3::Halves;
use crate::instr::shared;
use crate::instr::wgmma::Width;
use crate::prelude::*;

/// The columns of a B tile that a warp transposes at once, on average: it takes half of a square box.
pub const TRANSPOSED_COLUMNS: u32 = 16;

type Vector = [u32; 4];
const VECTOR_BYTES: u32 = size_of::<Vector>() as u32;

/// Prepares so many `k_tiles`, from the `cursor` on. A lane that only splits has `BATCH` loads in flight.
///
/// # Safety
///
/// Collective over so many `warps` of each block, once the pipeline is ready. `warp` is the caller's index among them.
pub(super) unsafe fn prepare_k_tiles<M: Math, W: Width, const BATCH: usize>(
    layout: &SharedLayout,
    mut cursor: Cursor,
    k_tiles: u32,
    [warp, warps]: [u32; 2],
) {
    for k_tile in 0..k_tiles {
        let tile = Shared::base() + cursor.b();
        cursor.landing().wait_full();
        if size_of::<M::Element>() == 4 && k_tile < layout.transposed_b_tiles {
            transpose::<M, W>(tile, warp, warps);
        } else if is_tf32x3::<M>() {
            split::<M, W, BATCH>(tile, warp, warps);
        }
        shared::fence_async_proxy();
        warp::sync_warp();
        arrive_as_warp(cursor.stage.full());
        cursor.next_k_tile();
    }
}

/// Transposes each box of a `tile` in place.
///
/// A box is 8 × 8 squares of 4 × 4 elements, and a lane moves one square at a time. The exclusive or of a square's two
/// indices stays the same when they are exchanged. So the 32 squares for which it is even, or odd, only change places
/// with each other, and eight that share it cover all banks both before and after.
///
/// # Safety
///
/// Collective over so many `warps`, which alone access the tile.
unsafe fn transpose<M: Math, W: Width>(tile: Shared, warp: u32, warps: u32) {
    const BOX_BYTES: u32 = 2 * TRANSPOSED_COLUMNS * ROW_BYTES;
    let mut half = warp;
    while half < W::COLUMNS / TRANSPOSED_COLUMNS {
        let (top, lane) = (tile + half / 2 * BOX_BYTES, opaque(warp::lane_id()));
        let (k, n) = (lane % 8, (lane % 8) ^ (lane / 8 * 2 + half % 2));
        let row_of = |[down, across]: [u32; 2], row: u32| {
            let first = top + swizzled(4 * down * ROW_BYTES + across * VECTOR_BYTES);
            Shared(first.0 ^ (row * VECTOR_BYTES)) + row * ROW_BYTES
        };
        let mut square = [Vector::default(); 4];
        for row in 0..4 {
            square[row] = row_of([k, n], row as u32).load();
        }
        warp::sync_warp();
        for i in 0..4 {
            store::<M, W>(row_of([n, k], i as u32), [square[0][i], square[1][i], square[2][i], square[3][i]]);
        }
        half += warps;
    }
}

/// Splits a K-major `tile`. That goes element by element, so the swizzle does not matter.
///
/// # Safety
///
/// Collective over so many `warps`, which alone access the tile and the small halves behind it.
unsafe fn split<M: Math, W: Width, const BATCH: usize>(tile: Shared, warp: u32, warps: u32) {
    const ACCESS_BYTES: u32 = VECTOR_BYTES * LANES;
    let (own, span_bytes) = (tile + VECTOR_BYTES * warp::lane_id(), BATCH as u32 * ACCESS_BYTES);
    let mut offset = warp * span_bytes;
    while offset < W::COLUMNS * ROW_BYTES {
        let mut vectors = [Vector::default(); BATCH];
        for i in 0..BATCH {
            vectors[i] = (own + offset + i as u32 * ACCESS_BYTES).load();
        }
        for i in 0..BATCH {
            store::<M, W>(own + offset + i as u32 * ACCESS_BYTES, vectors[i]);
        }
        offset += warps * span_bytes;
    }
}

/// Writes a vector of a B tile or, for 3xTF32, its two halves.
///
/// # Safety
///
/// Nothing else is accessing either place.
unsafe fn store<M: Math, W: Width>(to: Shared, vector: Vector) {
    if is_tf32x3::<M>() {
        let Halves { big, small } = Halves::of(vector);
        to.store(big);
        (to + W::COLUMNS * ROW_BYTES).store(small);
    } else {
        to.store(vector);
    }
}

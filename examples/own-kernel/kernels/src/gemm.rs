//! A small GEMM on the tensor cores: `c = a · bᵀ`, where the rows of both operands run along K.
//!
//! A block has a 64 × 64 tile, and each of its four warps a quarter. While they multiply one k-tile, `cp.async` brings the
//! next into the other of two stages.

use warpweft_std::prelude::*;
use warpweft_std::{cp_async, mma};

/// The rows and the columns of a tile. They divide M and N.
pub const TILE: usize = 64;
/// The depth of a k-tile. It divides K.
pub const DEPTH: usize = 32;
pub const THREADS: usize = 128;
/// The elements from row to row in shared memory. The padding spreads the eight rows of an `ldmatrix` over all banks.
const PITCH: usize = DEPTH + 8;
/// The elements of one operand in one stage.
const STAGE: usize = TILE * PITCH;

/// The grid has N / 64 × M / 64 blocks.
#[kernel(launch_bounds(THREADS), arch = "sm_80")]
pub fn gemm(a: &[bf16], b: &[bf16], mut c: SliceMut<f32>, n: usize, k: usize) {
    let (a_stages, b_stages) = (shared_array![bf16; 2 * STAGE], shared_array![bf16; 2 * STAGE]);
    let (top, left) = (thread::block_idx_y() as usize * TILE, thread::block_idx_x() as usize * TILE);
    let (warp, lane) = (thread::thread_idx_x() as usize / 32, warp::lane_id() as usize);
    let (warp_row, warp_column) = (warp / 2 * 32, warp % 2 * 32);
    let start_loading = |k_tile: usize| {
        copy_tile(&a[top * k + k_tile * DEPTH..], k, &a_stages, k_tile % 2 * STAGE);
        copy_tile(&b[left * k + k_tile * DEPTH..], k, &b_stages, k_tile % 2 * STAGE);
        // SAFETY: it only closes the group of those copies.
        unsafe { cp_async::commit() };
    };

    // Fragments of 16 × 8: two down the warp's quarter, and four across.
    let mut acc = [[[0.0; 4]; 4]; 2];
    start_loading(0);
    for k_tile in 0..k / DEPTH {
        // SAFETY: it only waits.
        unsafe { cp_async::wait::<0>() };
        // Every thread's copies have now landed, and none still reads the other stage.
        thread::sync_threads();
        if k_tile + 1 < k / DEPTH {
            start_loading(k_tile + 1);
        }
        for i in 0..2 * DEPTH / 16 {
            let (m, first) = (i % 2, k_tile % 2 * STAGE + i / 2 * 16);
            let a_row = a_stages.shared_address(first + (warp_row + 16 * m + lane % 16) * PITCH + lane / 16 * 8);
            // SAFETY: the whole warp is here, and each lane gives 16 aligned bytes that have landed.
            unsafe {
                let a_fragment = a_row.load_matrices::<4>();
                for n in 0..4 {
                    let b_row =
                        b_stages.shared_address(first + (warp_column + 8 * n + lane % 8) * PITCH + lane / 8 % 2 * 8);
                    mma::multiply_add::<bf16>(&mut acc[m][n], a_fragment, b_row.load_matrices::<2>());
                }
            }
        }
    }

    for i in 0..16 {
        let (m, fragment, half) = (i / 8, i / 2 % 4, i % 2);
        let (row, column) =
            (top + warp_row + 16 * m + 8 * half + lane / 4, left + warp_column + 8 * fragment + lane % 4 * 2);
        c.store(row * n + column, [acc[m][fragment][2 * half], acc[m][fragment][2 * half + 1]]);
    }
}

/// Starts copying the k-tile at the start of a `matrix` with rows of `k` elements, to this `offset` in the `stages`.
fn copy_tile(matrix: &[bf16], k: usize, stages: &SliceMut<bf16>, offset: usize) {
    for i in 0..TILE * DEPTH / 8 / THREADS {
        let vector = i * THREADS + thread::thread_idx_x() as usize;
        let (row, column) = (vector / (DEPTH / 8), vector % (DEPTH / 8) * 8);
        let (from, to) =
            (matrix.global_address(row * k + column), stages.shared_address(offset + row * PITCH + column));
        // SAFETY: both are 16 aligned bytes in bounds, and no thread reads the stage until it has waited for them.
        unsafe { cp_async::copy(to, from.cast::<[bf16; 8]>(), 16) };
    }
}

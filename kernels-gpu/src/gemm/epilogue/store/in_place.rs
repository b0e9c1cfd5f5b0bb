//! Applies any epilogue to the accumulators where they are, for any layout of the residual.
//!
//! The loop stays rolled, as the long activations are too much code to unroll. Registers cannot be indexed, so each
//! iteration takes the first columns of every row block, and rotates the accumulators.

use super::{Results, Store};
use crate::gemm::epilogue::destination::RowOffset;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;

impl<T: Packed, A: Accumulators> Store<'_, T, A> {
    /// # Safety
    ///
    /// Collective over the warp. The destination's operands hold `T`.
    pub(super) unsafe fn fuse_in_place(&self, results: &mut Results<A>, lane: u32) {
        const { assert!(A::ROW_BLOCKS > 1 || A::COLUMNS.is_multiple_of(32), "one row block needs a multiple of 32 columns") };
        // As many whole fragments of every row block as there are registers for.
        if const { A::ROW_BLOCKS == 3 && size_of::<T>() == 4 } {
            self.fuse_in_loop::<12>(results, lane);
        } else if const { A::ROW_BLOCKS == 3 } {
            self.fuse_in_loop::<24>(results, lane);
        } else if const { A::INPUT_REGISTERS >= 32 && (A::ROW_BLOCKS * A::COLUMNS).is_multiple_of(64) } {
            self.fuse_in_loop::<32>(results, lane);
        } else {
            self.fuse_in_loop::<16>(results, lane);
        }
    }

    /// Finishes `N` accumulators in each iteration.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The destination's operands hold `T`.
    unsafe fn fuse_in_loop<const N: usize>(&self, results: &mut Results<A>, lane: u32) {
        let (epilogue, columns) = (&self.destination.epilogue, 2 * N as u32 / A::ROW_BLOCKS);
        let (count, mut column) = (Results::<A>::index(0, Results::<A>::FRAGMENTS), opaque(0));
        let rows = self.row_offsets(self.team.warp * FRAGMENT_ROWS + lane % FRAGMENT_ROWS, lane);
        loop {
            let mut bias = [T::zeroed(); 2];
            for i in 0..columns.div_ceil(LANES) {
                bias[i as usize] = self.load_channel(epilogue.bias, column + i * LANES + lane);
            }
            let mut values = self.load_elements::<N>(rows, column + lane % 4 * 2, lane);
            for i in 0..N as u32 / 4 {
                let (block, fragment, values) =
                    (i % A::ROW_BLOCKS, i / A::ROW_BLOCKS, &mut values[4 * i as usize..][..4]);
                let (skip, residual) = (fragment * FRAGMENT_COLUMNS, [values[0], values[1], values[2], values[3]]);
                let (bias, place) = (bias[(skip / LANES) as usize], [column + skip / LANES * LANES, skip % LANES]);
                values.copy_from_slice(&self.combine(results.fragment(block, fragment), residual, bias, place, lane));
            }
            let values = epilogue.activation.apply(values);
            for i in 0..count {
                results.0[i] = if i + N < count { results.0[i + N] } else { values[i + N - count] };
            }
            column += columns;
            if column == A::COLUMNS {
                return;
            }
        }
    }

    /// The residual of `N` accumulators in the order of [`Results`], from the lane's `column` on.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose [`rows`](Self::row_offsets) these are. The residual is null, or holds `T`.
    unsafe fn load_elements<const N: usize>(&self, rows: [RowOffset; 2], column: u32, lane: u32) -> [f32; N] {
        let (destination, mut elements) = (self.destination, [0.0; N]);
        if destination.epilogue.residual.is_null() {
            return elements;
        }
        let first = self.at_column(destination.epilogue.residual, column);
        for j in 0..2 * A::ROW_BLOCKS {
            let row = RowOffset(warp::shuffle_wide(rows[j as usize / 4].0, lane / 4 + j % 4 * 8));
            let (mut from, left) =
                (first.offset(row.0), if row.is_kept() { self.columns() as i32 - column as i32 } else { 0 });
            for i in 0..N as u32 / 2 / A::ROW_BLOCKS {
                let (fragment, second) = (i / 2, i % 2);
                let index = Results::<A>::index(j / 2, fragment) + (j % 2 * 2 + second) as usize;
                elements[index] = from.load_if(((fragment * FRAGMENT_COLUMNS + second) as i32) < left).widen();
                let skipped = if second == 0 { 1 } else { FRAGMENT_COLUMNS - 1 };
                from = from.offset(destination.channel_stride.wrapping_mul(skipped.into()));
            }
        }
        elements
    }
}

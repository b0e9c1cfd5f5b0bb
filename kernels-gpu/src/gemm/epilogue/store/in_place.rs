//! Applies any epilogue to the accumulators where they are, for any layout of the residual.
//!
//! The loop stays rolled, as the long activations are too much code to unroll. Registers cannot be indexed, so each
//! iteration takes the first columns of every row block, and rotates the accumulators. A residual after the activation takes
//! a second round of the same loop, as there are no registers to hold it meanwhile.

use super::{Results, Store, by_columns};
use crate::gemm::epilogue::activation::Activation;
use crate::gemm::epilogue::destination::RowOffset;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;
use crate::tile::custom::{Custom, Parameters};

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
        let (whole, columns) = (self.epilogue(), 2 * N as u32 / A::ROW_BLOCKS);
        let (count, mut column) = (Results::<A>::index(0, Results::<A>::FRAGMENTS), opaque(0));
        let rows = self.row_offsets(self.team.warp * FRAGMENT_ROWS + lane % FRAGMENT_ROWS, lane);
        let mut is_second_round = false;
        loop {
            let (epilogue, mut bias, mut values) = (whole.round(is_second_round), [T::zeroed(); 2], [0.0; N]);
            for i in 0..columns.div_ceil(LANES) {
                bias[i as usize] = self.load_channel(epilogue.bias, column + i * LANES + lane);
            }
            let parameters =
                if A::Function::EXISTS { self.load_parameters(column, columns, lane) } else { [[0.0; _]; 2] };
            self.each_element::<N>(epilogue.residual, rows, column, lane, |i, from, exists| {
                values[i] = from.load_if(exists).widen();
            });
            for i in 0..N as u32 / 4 {
                let (block, fragment, values) =
                    (i % A::ROW_BLOCKS, i / A::ROW_BLOCKS, &mut values[4 * i as usize..][..4]);
                let (skip, residual) = (fragment * FRAGMENT_COLUMNS, [values[0], values[1], values[2], values[3]]);
                let bias = by_columns(bias[(skip / LANES) as usize].widen(), skip % LANES, lane);
                values.copy_from_slice(&epilogue.combine(results.fragment(block, fragment), residual, bias));
            }
            self.each_element::<N>(epilogue.pre_activation, rows, column, lane, |i, to, exists| {
                to.store_if(exists, T::narrow_natively(values[i]));
            });
            let values = match A::Function::EXISTS {
                false => epilogue.activation.apply(values),
                true if epilogue.activation.is(Activation::Identity) => values,
                true => Self::apply_function(values, parameters, lane),
            };
            for i in 0..count {
                results.0[i] = if i + N < count { results.0[i + N] } else { values[i + N - count] };
            }
            column += columns;
            if column == A::COLUMNS {
                if whole.is_residual_last == 0 || is_second_round {
                    return;
                }
                (column, is_second_round) = (0, true);
            }
        }
    }

    /// A function's parameters for every 32nd of so many `columns`, from the `lane`'s after this `column` on.
    ///
    /// # Safety
    ///
    /// The table of parameters has the result's channels.
    unsafe fn load_parameters(&self, column: u32, columns: u32, lane: u32) -> [Parameters; 2] {
        let (table, mut parameters) = (self.destination.epilogue.activation.parameters(), [Parameters::default(); 2]);
        for i in 0..columns.div_ceil(LANES) {
            let column = column + i * LANES + lane;
            let channel = self.destination.bias_index(self.column.after(column));
            parameters[i as usize] = A::Function::load(table, channel, column < self.columns());
        }
        parameters
    }

    /// Applies a function to `values` in the order of [`Results`]. The compiler can share the work on a column's
    /// `parameters` among its rows.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn apply_function<const N: usize>(mut values: [f32; N], parameters: [Parameters; 2], lane: u32) -> [f32; N] {
        for fragment in 0..N as u32 / 4 / A::ROW_BLOCKS {
            let (skip, mut own) = (fragment * FRAGMENT_COLUMNS, [Parameters::default(); 2]);
            for i in 0..A::Function::PARAMETERS {
                [own[0][i], own[1][i], _, _] = by_columns(parameters[(skip / LANES) as usize][i], skip % LANES, lane);
            }
            for i in Results::<A>::index(0, fragment)..Results::<A>::index(0, fragment + 1) {
                values[i] = A::Function::apply(values[i], own[i % 2]);
            }
        }
        values
    }

    /// Unless a `tensor` with the result's strides is null, calls `visit` for each of the lane's `N` accumulators from
    /// the warp's `column` on: with its index in the order of [`Results`], its address, and whether it exists.
    ///
    /// # Safety
    ///
    /// Collective over the warp, whose [`rows`](Self::row_offsets) these are.
    unsafe fn each_element<const N: usize>(
        &self,
        tensor: Global<u8>,
        rows: [RowOffset; 2],
        column: u32,
        lane: u32,
        mut visit: impl FnMut(usize, Global<T>, bool),
    ) {
        if tensor.is_null() {
            return;
        }
        let column = column + lane % 4 * 2;
        let first = self.at_column(tensor, column);
        for j in 0..2 * A::ROW_BLOCKS {
            let row = RowOffset(warp::shuffle_wide(rows[j as usize / 4].0, lane / 4 + j % 4 * 8));
            let (mut address, left) =
                (first.offset(row.0), if row.is_kept() { self.columns() as i32 - column as i32 } else { 0 });
            for i in 0..N as u32 / 2 / A::ROW_BLOCKS {
                let (fragment, second) = (i / 2, i % 2);
                let index = Results::<A>::index(j / 2, fragment) + (j % 2 * 2 + second) as usize;
                visit(index, address, ((fragment * FRAGMENT_COLUMNS + second) as i32) < left);
                let skipped = if second == 0 { 1 } else { FRAGMENT_COLUMNS - 1 };
                address = address.offset(self.destination.channel_stride.wrapping_mul(skipped.into()));
            }
        }
    }
}

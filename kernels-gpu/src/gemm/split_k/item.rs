//! The epilogue of a thread that has reduced an *item*: one lane's accumulators in a few neighbouring fragments.
//!
//! Small layers wait on its latency, so it issues the loads of the residual and the bias before those of the partials,
//! and converts them only afterwards.

use super::FRAGMENT_ROWS;
use crate::gemm::epilogue::destination::{Column, Destination, RowOffset, Vectors};
use crate::gemm::epilogue::fusion::Place;
use crate::instr::hint::opaque_copy;
use crate::prelude::*;

/// Where an item goes. Its accumulators are pairs of columns: in each fragment, one pair in each of two rows.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    rows: [RowOffset; 2],
    /// The first column of the first pair.
    column: Column,
}

impl Item {
    /// A `lane`'s item in the fragments from this `row` and `column` on. Unless it `is_stored`, it counts as dropped.
    pub fn new(destination: &Destination, row: u32, column: Column, lane: u32, is_stored: bool) -> Self {
        let offset = |row: u32| if is_stored { destination.row_offset(row) } else { RowOffset::DROPPED };
        let top = row + lane / 4;
        Self { rows: [offset(top), offset(top + FRAGMENT_ROWS / 2)], column: column.after(lane % 4 * 2) }
    }

    /// The item so many `columns` further on.
    #[must_use]
    pub fn after(self, columns: u32) -> Self {
        Self { column: self.column.after(columns), ..self }
    }

    /// Stores the `N` accumulators that `sum` yields, if it yields any, through the epilogue. `tier` is the kernel's.
    /// Every thread of the launch calls `sum` from the same place.
    ///
    /// # Safety
    ///
    /// The destination's operands hold `T`, the kernel may access them, and no other thread stores this item.
    pub unsafe fn finish<T: Packed, const N: usize>(
        &self,
        destination: &Destination,
        tier: Tier,
        sum: impl Fn() -> Option<[f32; N]>,
    ) {
        let results =
            if destination.plain != 0 { sum() } else { self.fused::<T, N>(&opaque_copy(*destination), tier, sum) };
        if let Some(results) = results {
            self.store::<T, N>(destination, tier, destination.epilogue.output, results);
        }
    }

    /// # Safety
    ///
    /// The `output` has the destination's strides, holds `T`, and no other thread stores this item.
    unsafe fn store<T: Packed, const N: usize>(
        &self,
        destination: &Destination,
        tier: Tier,
        output: Global<u8>,
        results: [f32; N],
    ) {
        if has_pairs(destination) {
            for i in 0..N / 2 {
                let (results, (to, is_kept)) = (&results[2 * i..], self.place::<T>(destination, output, 2 * i, 1));
                let words = [T::word_on(tier, results, 0), T::word_on(tier, results, size_of::<T>() / 4), 0, 0];
                to.store_words_if(is_kept, 2, words);
            }
        } else {
            for i in 0..N {
                let (to, is_kept) = self.place::<T>(destination, output, i, destination.channel_stride);
                to.store_if(is_kept, T::narrow_natively(results[i]));
            }
        }
    }

    /// The results of the accumulators that `sum` yields.
    ///
    /// # Safety
    ///
    /// The destination's operands hold `T`, and the kernel may access them.
    unsafe fn fused<T: Packed, const N: usize>(
        &self,
        destination: &Destination,
        tier: Tier,
        sum: impl Fn() -> Option<[f32; N]>,
    ) -> Option<[f32; N]> {
        let (epilogue, has_pairs) = (&destination.epilogue, has_pairs(destination));
        // Elements stay as they were loaded, since converting one would wait for it.
        let (mut residual, mut bias) = ([[0; 4]; N], [[0; 4]; N]);
        if !epilogue.residual.is_null() && has_pairs {
            for i in 0..N / 2 {
                let (from, is_kept) = self.place::<T>(destination, epilogue.residual, 2 * i, 1);
                from.load_words_if(is_kept.into(), 2, &mut residual[2 * i]);
                residual[2 * i + 1][0] = residual[2 * i][1];
            }
        } else if !epilogue.residual.is_null() {
            for i in 0..N {
                let (from, is_kept) = self.place::<T>(destination, epilogue.residual, i, destination.channel_stride);
                from.load_words_if(is_kept.into(), 1, &mut residual[i]);
            }
        }
        let load_bias = |bias: &mut [[u32; 4]; N]| {
            for i in 0..N / 2 {
                let column = self.column.after((i / 2 * 8 + i % 2) as u32);
                let from = epilogue.bias.cast::<T>().offset(destination.bias_index(column));
                let is_wanted = !epilogue.bias.is_null() & (column.index < destination.group_outputs);
                from.load_words_if(is_wanted.into(), 1, &mut bias[i]);
            }
        };
        // Under a branch on the bias, LLVM would move the conversion up to these loads, and so wait for them. An item
        // of many fragments has no registers left for the bias, which is mostly in the cache anyway.
        if N <= 8 {
            load_bias(&mut bias);
        }

        let acc = epilogue.affine.apply_in_batches::<f32, N, 4>(T::DTYPE as u32, sum()?, |first, i| {
            let column = self.column.after(2 * first + i as u32 % 2);
            let channel = if column.index < destination.group_outputs { destination.bias_index(column) } else { 0 };
            Place { offset: self.rows[i / 2].0, channel }
        });
        if N > 8 && !epilogue.bias.is_null() {
            load_bias(&mut bias);
        }

        let residual = |i: usize| match size_of::<T>() == 2 && has_pairs {
            true => T::element(&residual[i - i % 2], i % 2),
            false => T::element(&residual[i], 0),
        };
        let bias = |i: usize| T::element(&bias[i / 4 * 2 + i % 2], 0);
        let store = |tensor, values| self.store::<T, N>(destination, tier, tensor, values);
        Some(epilogue.apply(acc, |_| array::from_fn(residual), || array::from_fn(bias), store))
    }

    /// The address of accumulator number `i` in a `tensor` with the result's strides, and whether it is kept. `stride`
    /// is the destination's along columns, as a constant where that is known.
    fn place<T: Packed>(
        &self,
        destination: &Destination,
        tensor: Global<u8>,
        i: usize,
        stride: u64,
    ) -> (Global<T>, bool) {
        let (row, skip) = (self.rows[i / 2 % 2], (i / 4 * 8 + i % 2) as u32);
        let first =
            tensor.cast::<T>().offset(row.0.wrapping_add(destination.channel(self.column).wrapping_mul(stride)));
        let has_column = self.column.index + skip < destination.group_outputs;
        (first.offset(stride.wrapping_mul(skip.into())), row.is_kept() & has_column)
    }
}

/// Whether columns are contiguous and aligned, so that a pair is one access.
fn has_pairs(destination: &Destination) -> bool {
    destination.vectors == Vectors::OF_COLUMNS
}

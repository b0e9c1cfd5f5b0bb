//! The stage that takes [zero points](crate::gemm::epilogue::quantized::zero_points) out of the accumulators.

use super::super::{MAX_ROW_BLOCKS, Results};
use super::QuantizedStore;
use crate::gemm::epilogue::destination::Destination;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;

impl<M: Math, A: Accumulators> QuantizedStore<'_, M, A> {
    /// # Safety
    ///
    /// Collective over the warp. The corrections are those of the problem, and have been written.
    pub(super) unsafe fn correct(&self, results: &mut Results<A>, lane: u32) {
        let corrections = &self.quantization.corrections;
        let less = |acc: f32, term: i32| f32::from_bits(acc.to_bits().wrapping_sub(term as u32));
        let first = self.tile.destination.channel(self.tile.column.after(lane % 4 * 2)) as u32;
        if !corrections.filter_sums.is_null() {
            let rows = self.of_rows(lane, |pixel| corrections.class(pixel) * corrections.channels);
            for fragment in 0..Results::<A>::FRAGMENTS {
                Self::end_batch(fragment);
                results.change(fragment, |block, i, acc| {
                    let row = corrections.filter_sums.offset((rows[block][i / 2] + first).into());
                    less(acc, row.offset(u64::from(fragment * FRAGMENT_COLUMNS) + i as u64 % 2).load())
                });
            }
        }
        if !corrections.window_sums.is_null() {
            let sum_of = |pixel: u32| {
                corrections.window_sums.offset((pixel * corrections.groups + self.tile.column.group).into()).load()
            };
            let sums = self.of_rows(lane, |pixel| sum_of(pixel).cast_unsigned());
            for fragment in 0..Results::<A>::FRAGMENTS {
                Self::end_batch(fragment);
                let zero_points: [_; 2] = array::from_fn(|i| {
                    let channel = (first + fragment * FRAGMENT_COLUMNS + i as u32).min(corrections.channels - 1);
                    self.quantization.zero_points.of_filter(self.quantization.pair()[1], channel.into())
                });
                results.change(fragment, |block, i, acc| {
                    less(acc, zero_points[i % 2].wrapping_mul(sums[block][i / 2].cast_signed()))
                });
            }
        }
    }

    /// Keeps the loads for a `fragment` behind those of the batch before, as ptxas would start more than it has registers for.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn end_batch(fragment: u32) {
        if fragment > 0 && fragment.is_multiple_of(8 / A::ROW_BLOCKS) {
            warp::sync_warp();
        }
    }

    /// A function of the pixel of each of the lane's two rows in each row block. A pixel is given by its number among those
    /// of all images, and a dropped row has the first.
    ///
    /// # Safety
    ///
    /// Collective over the warp.
    unsafe fn of_rows(&self, lane: u32, function: impl Fn(u32) -> u32) -> [[u32; 2]; MAX_ROW_BLOCKS] {
        let [width, height, depth] = self.tile.destination.pixels.sizes.map(u64::from);
        let pixel_strides = [1, width, width * height, width * height * depth];
        let numbered = Destination { pixel_strides, ..*self.tile.destination };
        let mut values = [[0; 2]; MAX_ROW_BLOCKS];
        for block in 0..A::ROW_BLOCKS {
            let row = numbered.row_offset(self.tile.top(block) + lane % FRAGMENT_ROWS);
            let own = function(if row.is_kept() { row.0 as u32 } else { 0 });
            values[block as usize] = [warp::shuffle(own, lane / 4), warp::shuffle(own, lane / 4 + 8)];
        }
        values
    }
}

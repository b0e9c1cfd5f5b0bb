//! Applies the [affine stage](crate::gemm::epilogue::affine) to the accumulators where they are.
//!
//! As with the common bias, each lane loads every 32nd column, and the others fetch those with a shuffle. A bias for each
//! image takes one such round for each image that the warp has rows of: one, unless images are smaller than tiles.

use core::hint::select_unpredictable;

use super::{MAX_ROW_BLOCKS, Results, Store, by_columns};
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;

impl<T: Packed, A: Accumulators> Store<'_, T, A> {
    /// The masks that cover the warp's rows, with a bit for each as in [`Self::row_offsets`].
    const ROW_MASKS: usize = A::ROW_BLOCKS.div_ceil(2) as usize;

    /// # Safety
    ///
    /// Collective over the warp. The destination's operands hold `T`.
    pub(super) unsafe fn apply_affine(&self, results: &mut Results<A>, lane: u32) {
        let (affine, mut images, mut left) = (&self.destination.epilogue.affine, [0; 2], [0; MAX_ROW_BLOCKS / 2]);
        left[..Self::ROW_MASKS].fill(u32::MAX);
        if affine.has_images != 0 {
            let rows = self.row_offsets(self.team.warp * FRAGMENT_ROWS + lane % FRAGMENT_ROWS, lane);
            for i in 0..Self::ROW_MASKS {
                (images[i], left[i]) = (affine.images.of(rows[i].0) as u32, warp::ballot(rows[i].is_kept()));
            }
        }
        // The masks come from votes, so ptxas knows that the warp stays together.
        loop {
            let (own, mask) = if left[0] != 0 { (images[0], left[0]) } else { (images[1], left[1]) };
            let (image, mut rows) = (warp::shuffle(own, mask.trailing_zeros()), [0; MAX_ROW_BLOCKS / 2]);
            for i in 0..Self::ROW_MASKS {
                rows[i] = warp::ballot(images[i] == image);
                left[i] &= !rows[i];
            }
            self.apply_to_rows(results, image, rows, lane);
            if left[0] | left[1] == 0 {
                return;
            }
        }
    }

    /// Applies the stage to the `rows` of one `image`.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The destination's operands hold `T`, and the result has that image.
    unsafe fn apply_to_rows(&self, results: &mut Results<A>, image: u32, rows: [u32; 2], lane: u32) {
        let (destination, mut terms) = (self.destination, [[0.0; 2]; 8]);
        for i in 0..A::COLUMNS.div_ceil(LANES) {
            let (column, affine) = (i * LANES + lane, &destination.epilogue.affine);
            let place = [image.into(), destination.bias_index(self.column.after(column))];
            terms[i as usize] = affine.load::<f32>(T::DTYPE as u32, place, column < self.columns());
        }
        let own_rows = [rows[0] >> (lane / 4), rows[1] >> (lane / 4)];
        for fragment in 0..Results::<A>::FRAGMENTS {
            let column = fragment * FRAGMENT_COLUMNS;
            let [factor, addend] = terms[(column / LANES) as usize];
            let (factors, addends) =
                (by_columns(factor, column % LANES, lane), by_columns(addend, column % LANES, lane));
            for block in 0..A::ROW_BLOCKS {
                for i in 0..4 {
                    let value = &mut results.0[Results::<A>::index(block, fragment) + i];
                    let is_in_image =
                        own_rows[block as usize / 2] >> (block % 2 * FRAGMENT_ROWS + i as u32 / 2 * 8) & 1;
                    *value = select_unpredictable(is_in_image != 0, value.fma(factors[i], addends[i]), *value);
                }
            }
        }
    }
}

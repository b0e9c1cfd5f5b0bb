//! Adds a staged subtile to the [statistics](crate::gemm::epilogue::statistics).
//!
//! A lane reads its columns down the warp's own rows, so it needs no shuffle and waits for no other warp.

use super::Store;
use super::transpose::Transpose;
use crate::gemm::epilogue::statistics::ColumnMoments;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;
use crate::tile::moments::{Moments, RunningMoments};

const ALL_ROWS: u32 = (1 << FRAGMENT_ROWS) - 1;

impl<T: Packed, A: Accumulators> Store<'_, T, A> {
    /// # Safety
    ///
    /// Collective over the warp, which has found its rows and has just written its share of subtile number `index`.
    pub(super) unsafe fn add_moments<const ALONG_M: bool>(
        &self,
        moments: &mut ColumnMoments<'_>,
        index: u32,
        lane: u32,
    ) {
        let (staged, word_columns) = (Transpose::<T, A, ALONG_M>::new(self.team, lane), Self::VECTOR / 4);
        let mut kept = self.kept_rows::<ALONG_M>(index / Self::ACROSS, lane);
        if kept == 0 || moments.statistics.partials.is_null() {
            return;
        }
        warp::sync_warp();
        // In a short subtile, the last lanes repeat the first.
        let word = lane % (2 * Self::pairs(index) * FRAGMENT_COLUMNS / word_columns);
        let (mut running, mut ragged) = (RunningMoments::EMPTY, RunningMoments::EMPTY);
        let totals = if kept == ALL_ROWS {
            let rows = staged.read_columns(word);
            if moments.statistics.has_moments == 0 {
                means(rows)
            } else {
                for row in 0..FRAGMENT_ROWS as usize {
                    running.add(rows[row]);
                }
                running.total()
            }
        } else {
            while kept != 0 {
                ragged.add(staged.read_word(kept.trailing_zeros(), word));
                kept &= kept - 1;
            }
            ragged.total()
        };
        let across = index % Self::ACROSS;
        for i in 0..word_columns {
            let is_last = across + 1 == Self::ACROSS && i + 1 == word_columns;
            moments.add((across * word_columns + i) as usize, totals[i as usize], is_last);
        }
    }
}

/// Each column's count and mean, with zero for M2. They are all that a sum needs.
fn means<const N: usize, const ROWS: usize>(rows: [[f32; N]; ROWS]) -> [Moments<f32>; N] {
    let mut totals = [[ROWS as f32, 0.0, 0.0]; N];
    for row in 0..ROWS {
        for i in 0..N {
            totals[i][1] = rows[row][i].fma((ROWS as f32).recip(), totals[i][1]);
        }
    }
    totals
}

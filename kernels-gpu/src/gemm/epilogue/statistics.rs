//! What an epilogue does for its neighbour in training: it finds each channel's statistics, for a normalisation or a bias's
//! gradient, and takes a data gradient through the activation before.
//!
//! All tiles of a persistent block have the same columns. So each warp keeps the [moments] of its
//! rows in registers, and the block writes one partial for each channel as it ends. The values are those that were
//! stored, after rounding, and the order of the sums is fixed.

use super::activation::Function;
use super::destination::{Column, Destination};
use crate::prelude::*;
use crate::tile::custom::BuiltIn;
use crate::tile::moments::{self, Moments};

/// The most columns that a lane has.
const LANE_COLUMNS: usize = 8;

/// The arithmetic `M`, in a kernel that has [`Statistics`].
///
/// Such a kernel computes no filter gradient and has no split-K. Its result has vectors, and its epilogue is
/// [short](super::fusion::Epilogue::is_short), with no affine stage.
pub struct WithStatistics<M>(PhantomData<M>);

impl<M: Math> Math for WithStatistics<M> {
    type Element = M::Element;
    type Operand = M::Operand;
    type Function = BuiltIn;
    const ARITHMETIC: Arithmetic = M::ARITHMETIC;
    const HAS_STATISTICS: bool = true;
}

/// A kernel's argument.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Statistics {
    /// Channel × part, or null if none are wanted.
    pub partials: Global<f32>,
    /// Unless it is the identity, this activation [is made of lines](Function::is_piecewise_linear), and the result is
    /// the accumulator times its derivative at the residual. The epilogue then has no other term.
    pub derivative: Function,
    /// The blocks from one to the next with the same columns. Each such stretch of the grid is a *part*.
    pub period: Divisor,
    /// The number of parts.
    pub parts: u32,
    /// Nonzero if a partial is [`Moments`], and zero if it is a sum.
    pub has_moments: u32,
    /// Unused.
    pub padding: u32,
}

/// The moments of a warp's rows so far. A lane has one word's columns of each subtile across the tile.
pub struct ColumnMoments<'a> {
    pub(super) statistics: &'a Statistics,
    count: f32,
    /// The mean and M2 of each.
    columns: [[f32; 2]; LANE_COLUMNS],
}

impl<'a> ColumnMoments<'a> {
    /// No rows.
    pub fn new(statistics: &'a Statistics) -> Self {
        Self { statistics, count: 0.0, columns: [[0.0; 2]; LANE_COLUMNS] }
    }

    /// The registers that they take in a tile of so many `columns`, with a few for adding to them.
    pub const fn registers(columns: u32) -> u32 {
        2 * columns.div_ceil(LANES) + 8
    }

    /// Merges the moments of some rows into those of the lane's column with this `index`. The rows count once they have
    /// reached the one that `is_last`.
    pub(super) fn add(&mut self, index: usize, rows: Moments<f32>, is_last: bool) {
        let [count, mean, m2] = moments::merge(self.of(index), rows);
        self.columns[index] = [mean, m2];
        if is_last {
            self.count = count;
        }
    }

    fn of(&self, index: usize) -> Moments<f32> {
        [self.count, self.columns[index][0], self.columns[index][1]]
    }

    /// Merges those of all warps, and writes the block's partials. Its tiles have so many `columns` of `T`, from the
    /// `first` on.
    ///
    /// # Safety
    ///
    /// Collective over the block's first so many `warps`, which have a thread for each column, and alone use this named
    /// `barrier`. Once they are all here, nothing else uses the first 16 bytes of shared memory for each warp and column.
    pub unsafe fn store<T>(
        &self,
        destination: &Destination,
        (first, columns): (Column, u32),
        warps: u32,
        barrier: u32,
    ) {
        let Statistics { partials, period, parts, has_moments, .. } = self.statistics;
        if partials.is_null() {
            return;
        }
        let (thread, word_columns) = (thread::thread_idx_x(), 4 / size_of::<T>() as u32);
        let slot = |warp: u32, column: u32| Shared::base() + (warp * columns + column) * 16;
        thread::barrier_sync(barrier, warps * LANES);
        for index in 0..columns.next_multiple_of(word_columns * LANES) / LANES {
            let column = (index / word_columns * LANES + thread % LANES) * word_columns + index % word_columns;
            if column < columns {
                let [count, mean, m2] = self.of(index as usize);
                slot(thread / LANES, column).store([count, mean, m2, 0.0]);
            }
        }
        thread::barrier_sync(barrier, warps * LANES);
        if thread >= columns || first.index + thread >= destination.group_outputs {
            return;
        }

        let mut total = Moments::<f32>::default();
        for warp in 0..warps {
            let [count, mean, m2, _] = slot(warp, thread).load::<[f32; 4]>();
            total = moments::merge(total, [count, mean, m2]);
        }
        let part = period.div_rem(thread::block_idx_x()).0;
        let index = destination.channel(first.after(thread)) * u64::from(*parts) + u64::from(part);
        if *has_moments == 0 {
            return partials.offset(index).store(total[0] * total[1]);
        }
        for i in 0..total.len() {
            partials.offset(index * total.len() as u64 + i as u64).store(total[i]);
        }
    }
}

//! Split-K in one launch: the blocks of a cluster each multiply one split of the same tile (`sm_90`).
//!
//! Each leaves its accumulators in its own shared memory, in place of its k-tiles. After the cluster's barrier, each
//! reduces its share of the tile's [items](Item) from all blocks, in the order of their ranks, and stores it.

use super::item::Item;
use super::reduce::Splits;
use super::{FRAGMENT_BYTES, FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::gemm::epilogue::destination::Destination;
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::scheduler::Tile;
use crate::instr::cluster;
use crate::prelude::*;

/// The most blocks in a cluster that every GPU with clusters allows.
pub const MAX_SPLITS: u32 = 8;
/// The columns of an item, which are a sector of 16-bit results.
pub const ITEM_COLUMNS: u32 = 16;
const ITEM_FRAGMENTS: u32 = ITEM_COLUMNS / FRAGMENT_COLUMNS;
/// The splits whose loads are in flight together.
pub const BATCH: usize = 4;

/// How a grid is divided into clusters. Each has one tile, and a block's rank is its split.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Clusters {
    /// The blocks of a cluster, at most [`MAX_SPLITS`].
    pub splits: Divisor,
    /// The number of clusters, or 0 if the blocks reduce nothing.
    pub count: u32,
}

impl Clusters {
    /// For blocks that work alone.
    pub const NONE: Self = Self { splits: Divisor::new(1), count: 0 };

    /// Whether the blocks reduce their splits.
    pub fn reduce_splits(&self) -> bool {
        self.count > 0
    }

    /// The number of this block's first tile, in a [schedule](crate::gemm::scheduler::Schedule) with splits outermost.
    pub fn first_tile(&self) -> u32 {
        let (cluster, rank) = self.splits.div_rem(thread::block_idx_x());
        rank * self.count + cluster
    }

    /// Leaves a warp's accumulators for [`Self::reduce`]. They start at this `row` of the tile.
    ///
    /// # Safety
    ///
    /// Shared memory starts with room for the tile in f32, which nothing else accesses any more.
    pub unsafe fn share<A: Accumulators>(acc: &A, row: u32) {
        for block in 0..A::ROW_BLOCKS {
            let first = fragment((row + block * A::TEAM_ROWS) / FRAGMENT_ROWS * (A::COLUMNS / FRAGMENT_COLUMNS));
            for index in 0..A::COLUMNS / FRAGMENT_COLUMNS {
                (first + index * FRAGMENT_BYTES).store(acc.fragment(block, index));
            }
        }
    }

    /// Shares a warp's accumulators, one row block from this `row` of the tile on, and has one block sum them with `add`. For
    /// an epilogue that needs all of a warp's columns, this takes the place of [`Self::reduce`]. Returns the sums if the block
    /// of this `rank` is the one.
    ///
    /// # Safety
    ///
    /// As [`Self::share`], and collective over the cluster's warps that have not exited.
    pub unsafe fn reduce_by_warp<A: Accumulators, const FRAGMENTS: usize>(
        &self,
        acc: &A,
        [row, rank]: [u32; 2],
        add: impl Fn(f32, f32) -> f32,
    ) -> Option<[[f32; 4]; FRAGMENTS]> {
        Self::share(acc, row);
        cluster::sync_cluster();
        let (is_owner, splits) = (self.splits.div_rem(row / FRAGMENT_ROWS).1 == rank, self.splits.get());
        let (left, mut sums, mut first) = (row / FRAGMENT_ROWS * FRAGMENTS as u32, [[0.0; 4]; FRAGMENTS], 0);
        while is_owner && first < splits {
            for later in 0..BATCH as u32 {
                let rank = first + later;
                for i in 0..FRAGMENTS {
                    let terms: [f32; 4] = cluster::load_from_block(rank.min(splits - 1), fragment(left + i as u32));
                    sums[i] = array::from_fn(|e| if rank < splits { add(sums[i][e], terms[e]) } else { sums[i][e] });
                }
            }
            first += BATCH as u32;
        }
        cluster::sync_cluster_relaxed();
        is_owner.then_some(sums)
    }

    /// Reduces and stores this warp's share of a `tile` of so many `rows`, a power of two, and `columns`. The
    /// block's first so many `warps` take part, and the last of those get the most items.
    ///
    /// # Safety
    ///
    /// Collective over the cluster's warps that have not exited, once they have shared all of the tile's accumulators.
    /// The destination's operands hold `T`, the kernel may access them, and no other cluster has this tile.
    pub unsafe fn reduce<T: Packed>(
        &self,
        destination: &Destination,
        tile: &Tile,
        [rows, columns]: [u32; 2],
        warps: u32,
    ) {
        let (splits, down) = (Splits { first: 0, stride: 1, end: self.splits.get() }, rows / FRAGMENT_ROWS);
        let (first, items) = ((warps - 1 - warp::warp_id()) * splits.end + tile.split, down * columns / ITEM_COLUMNS);
        if first >= items {
            cluster::sync_cluster();
        }
        // Items go down the tile, so a warp's mostly have the same rows, which take long to find.
        let mut index = first;
        while index < items {
            let row = index & (down - 1);
            let leftmost = Item::new(destination, tile.row + row * FRAGMENT_ROWS, tile.column, warp::lane_id(), true);
            loop {
                let column = (index >> down.trailing_zeros()) * ITEM_COLUMNS;
                let left = (row * columns + column) / FRAGMENT_COLUMNS;
                leftmost.after(column).finish::<T, { 4 * ITEM_FRAGMENTS as usize }>(destination, Tier::Sm90a, || {
                    // So an idle warp has found its item, and loaded the bias, while others are still multiplying.
                    if index == first {
                        cluster::sync_cluster();
                    }
                    Some(splits.sum_fragments::<_, BATCH>(|rank, i| cluster::load_from_block(rank, fragment(left + i))))
                });
                index += warps * splits.end;
                if index >= items || index & (down - 1) != row {
                    break;
                }
            }
        }
        // A block's shared memory ends with it, and other blocks may still be reading.
        cluster::sync_cluster_relaxed();
    }
}

/// This lane's accumulators in fragment number `index` of the tile, whose columns are innermost.
fn fragment(index: u32) -> Shared {
    Shared::base() + index * FRAGMENT_BYTES + warp::lane_id() * (FRAGMENT_BYTES / LANES)
}

//! The steps that count a pattern's entries by square cells, in a hash table, as a graph has more cells than entries.

use super::{Entries, Step};
use crate::prelude::*;

/// The side of a cell, which divides those of all tiles.
pub const CELL: u32 = 64;
/// The neighbouring entries that a thread counts. Those in one cell cost a single update.
const RUN: u64 = 8;

/// A cell or a tile that holds entries, by its row and column in the grid of cells or tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Count {
    /// Its row.
    pub row: u32,
    /// Its column.
    pub column: u32,
    /// Its entries, with any repeats.
    pub entries: u32,
}

/// The table, with linear probing. As a step, it counts the entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// The entries.
    pub entries: Entries,
    /// Zeros at first. A cell's bucket has one more than the position of some entry in it, as a key that fits a word, and
    /// then its count.
    pub buckets: Global<[u32; 2]>,
    /// The number of buckets, which is under 2³², and at least that of the cells with entries.
    pub len: u64,
}

impl Step for Tally {
    fn count(&self) -> u64 {
        self.entries.len.div_ceil(RUN)
    }

    unsafe fn run(&self, index: u64) {
        let (mut first, end) = (index * RUN, self.entries.len.min((index + 1) * RUN));
        while first < end {
            let (cell, mut next) = (self.cell_of(first), first + 1);
            while next < end && self.cell_of(next) == cell {
                next += 1;
            }
            self.bucket_of(cell, first as u32).offset(1).atomic_add((next - first) as u32);
            first = next;
        }
    }
}

impl Tally {
    /// The row of an entry's cell in the upper half, and its column in the lower.
    ///
    /// # Safety
    ///
    /// There is an entry at that position.
    unsafe fn cell_of(&self, position: u64) -> u64 {
        let [row, column] = self.entries.get(position);
        u64::from(row / CELL) << 32 | u64::from(column / CELL)
    }

    /// Finds or claims the bucket of a `cell`.
    ///
    /// # Safety
    ///
    /// The entry at that `position` lies in the cell.
    unsafe fn bucket_of(&self, cell: u64, position: u32) -> Global<u32> {
        /// 2⁶⁴ over the golden ratio.
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = cell.wrapping_mul(MIXER);
        let mut index = (((mixed ^ mixed >> 32).wrapping_mul(MIXER) >> 32) * self.len) >> 32;
        loop {
            let bucket = self.buckets.offset(index).cast::<u32>();
            let key = bucket.atomic_compare_and_swap(0, position + 1);
            if key == 0 || self.cell_of((key - 1).into()) == cell {
                return bucket;
            }
            index = if index + 1 == self.len { 0 } else { index + 1 };
        }
    }
}

/// Lists the cells whose counts are in a range, in any order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListCells {
    /// The table, once it is full.
    pub tally: Tally,
    /// Room for all such cells.
    pub cells: Global<Count>,
    /// Their number, which starts as zero.
    pub listed: Global<u32>,
    /// The least count, which is not 0, and the greatest.
    pub range: [u32; 2],
}

impl Step for ListCells {
    fn count(&self) -> u64 {
        self.tally.len
    }

    unsafe fn run(&self, index: u64) {
        let [key, entries] = self.tally.buckets.offset(index).load();
        if (self.range[0]..=self.range[1]).contains(&entries) {
            let (cell, place) = (self.tally.cell_of((key - 1).into()), self.listed.atomic_add(1));
            let (to, words) = (self.cells.offset(place.into()).cast(), [(cell >> 32) as u32, cell as u32, entries]);
            (0..words.len()).for_each(|i| to.offset(i as u64).store(words[i]));
        }
    }
}

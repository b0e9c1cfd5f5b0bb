//! The steps that divide a pattern into the bitmaps of chosen tiles and a list of the other entries.
//!
//! The bitmaps' words are in the order of SDDMM's [`Word`]s. Of an entry that is repeated, a tile covers the first.

use super::{Entries, Measure, Step, partition_point};
use crate::gemm::epilogue::sample::{SUBTILE_COLUMNS, SUBTILE_ROWS, WORD_COLUMNS, Word};
use crate::ops::sparse::tile::{MASK_WORDS, SIDE, mask_place};
use crate::prelude::*;

/// The entries and the tiles. As a step, it sets each entry's bit.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Marks {
    /// The entries.
    pub entries: Entries,
    /// Each tile's row and column among the tiles, in order.
    pub tiles: Global<[u32; 2]>,
    /// The bitmaps, which start as zeros.
    pub masks: Global<u32>,
    /// The rows and the columns of a tile, which are whole subtiles.
    pub shape: [Divisor; 2],
    /// The number of tiles.
    pub len: u64,
}

impl Step for Marks {
    fn count(&self) -> u64 {
        self.entries.len
    }

    unsafe fn run(&self, position: u64) {
        if let Some((word, bit)) = self.locate(position) {
            self.masks.offset(word).atomic_or(bit);
        }
    }
}

impl Marks {
    /// The words of all bitmaps.
    pub fn words(&self) -> u64 {
        self.len * u64::from(self.tile_words())
    }

    fn tile_words(&self) -> u32 {
        self.shape[0].get() * self.shape[1].get() / WORD_COLUMNS
    }

    /// The index of the word that has a row and a column of a tile.
    fn word(&self, tile: u32, [row, column]: [u32; 2]) -> u64 {
        let subtile = row / SUBTILE_ROWS * (self.shape[1].get() / SUBTILE_COLUMNS) + column / SUBTILE_COLUMNS;
        let lane = (row % SUBTILE_ROWS * SUBTILE_COLUMNS + column % SUBTILE_COLUMNS) / WORD_COLUMNS;
        u64::from(tile) * u64::from(self.tile_words()) + u64::from(subtile * LANES + lane)
    }

    /// An entry's word and bit, if it lies in a tile.
    ///
    /// # Safety
    ///
    /// There is an entry at that position.
    unsafe fn locate(&self, position: u64) -> Option<(u64, u32)> {
        let [row, column] = self.entries.get(position);
        let ((tile_row, row), (tile_column, column)) = (self.shape[0].div_rem(row), self.shape[1].div_rem(column));
        let key = |[row, column]: [u32; 2]| u64::from(row) << 32 | u64::from(column);
        let (wanted, key_of) = (key([tile_row, tile_column]), |tile: u32| key(self.tiles.offset(tile.into()).load()));
        let tile = partition_point(self.len as u32, |tile| key_of(tile) < wanted);
        (tile < self.len as u32 && key_of(tile) == wanted)
            .then(|| (self.word(tile, [row, column]), 1 << (column % WORD_COLUMNS)))
    }
}

/// Counts the bits of each word.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CountBits {
    /// The bitmaps.
    pub marks: Marks,
    /// An element for each word.
    pub counts: Global<u32>,
}

impl Step for CountBits {
    fn count(&self) -> u64 {
        self.marks.words()
    }

    unsafe fn run(&self, word: u64) {
        self.counts.offset(word).store(self.marks.masks.offset(word).load().count_ones());
    }
}

/// Sets every element of an array.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Fill {
    /// The array.
    pub array: Global<u32>,
    /// Its length.
    pub len: u32,
    /// The value.
    pub value: u32,
}

impl Step for Fill {
    fn count(&self) -> u64 {
        self.len.into()
    }

    unsafe fn run(&self, index: u64) {
        self.array.offset(index).store(self.value);
    }
}

/// The bitmaps, and the entries that their bits stand for. As a step, it finds those entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cover {
    /// The bitmaps.
    pub marks: Marks,
    /// The bits before each word, and the number of all. A bit's index among all is its ordinal.
    pub ordinals: Global<u32>,
    /// The position of the entry of each ordinal, which starts as `u32::MAX`.
    pub positions: Global<u32>,
}

impl Step for Cover {
    fn count(&self) -> u64 {
        self.marks.entries.len
    }

    unsafe fn run(&self, position: u64) {
        if let Some(claimed) = self.claimed_by(position) {
            claimed.atomic_min(position as u32);
        }
    }
}

impl Cover {
    /// The element of the positions for an entry's bit, if it lies in a tile.
    ///
    /// # Safety
    ///
    /// There is an entry at that position.
    unsafe fn claimed_by(&self, position: u64) -> Option<Global<u32>> {
        let (word, bit) = self.marks.locate(position)?;
        let lower = (self.marks.masks.offset(word).load() & (bit - 1)).count_ones();
        Some(self.positions.offset((self.ordinals.offset(word).load() + lower).into()))
    }
}

/// Is 1 if the entries of some word are not neighbours in the pattern, in order of column.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct IsShuffled {
    /// The bitmaps.
    pub cover: Cover,
    /// The result.
    pub result: Global<u32>,
}

impl Measure for IsShuffled {
    fn count(&self) -> u64 {
        self.cover.marks.words()
    }

    fn result(&self) -> Global<u32> {
        self.result
    }

    unsafe fn at(&self, word: u64) -> u32 {
        let Cover { ordinals, positions, .. } = self.cover;
        let position = |ordinal: u32| positions.offset(ordinal.into()).load();
        let mut later = ordinals.offset(word).load() + 1..ordinals.offset(word + 1).load();
        later.any(|ordinal| position(ordinal) != position(ordinal - 1) + 1).into()
    }
}

/// Writes the bitmaps as SDDMM reads them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListWords {
    /// The bitmaps.
    pub cover: Cover,
    /// The words.
    pub words: Global<Word>,
    /// Nonzero if they [are shuffled](IsShuffled), and so hold ordinals instead of positions.
    pub is_shuffled: u64,
}

impl Step for ListWords {
    fn count(&self) -> u64 {
        self.cover.marks.words()
    }

    unsafe fn run(&self, word: u64) {
        let (mask, ordinal) = (self.cover.marks.masks.offset(word).load(), self.cover.ordinals.offset(word).load());
        let position = || self.cover.positions.offset(ordinal.into()).load_if(mask != 0);
        self.words.offset(word).store(Word { mask, first: if self.is_shuffled != 0 { ordinal } else { position() } });
    }
}

/// Writes the bitmaps of some square tiles as [attention's masks](mask_place).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListMasks {
    /// The bitmaps of tiles of [`SIDE`] × [`SIDE`], whose words go row by row.
    pub words: Global<Word>,
    /// The index of each mask's tile, or [`Self::FULL`].
    pub tiles: Global<u32>,
    /// The masks.
    pub masks: Global<u32>,
    /// Their number.
    pub len: u32,
    /// Nonzero if they are those of the transposed tiles.
    pub is_transposed: u32,
}

impl ListMasks {
    /// Stands for a tile that has every entry.
    pub const FULL: u32 = u32::MAX;
}

impl Step for ListMasks {
    fn count(&self) -> u64 {
        u64::from(self.len) * MASK_WORDS as u64
    }

    unsafe fn run(&self, index: u64) {
        const { assert!(SIDE == SUBTILE_COLUMNS) };
        let tile = self.tiles.offset(index / MASK_WORDS as u64).load();
        let has = |bit: u32| {
            let [row, column] = mask_place(index as u32 % MASK_WORDS as u32, bit);
            let [row, column] = if self.is_transposed != 0 { [column, row] } else { [row, column] };
            let word = u64::from(tile) * MASK_WORDS as u64 + u64::from((row * SIDE + column) / WORD_COLUMNS);
            self.words.offset(word).load().mask >> (column % WORD_COLUMNS) & 1
        };
        let word = if tile == Self::FULL { u32::MAX } else { (0..u32::BITS).map(|bit| has(bit) << bit).sum() };
        self.masks.offset(index).store(word);
    }
}

/// Marks each entry that no tile covers with 1, and the rest with 0.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MarkOthers {
    /// The bitmaps.
    pub cover: Cover,
    /// An element for each entry.
    pub flags: Global<u32>,
}

impl Step for MarkOthers {
    fn count(&self) -> u64 {
        self.cover.marks.entries.len
    }

    unsafe fn run(&self, position: u64) {
        let is_other = self.cover.claimed_by(position).is_none_or(|claimed| claimed.load() != position as u32);
        self.flags.offset(position).store(is_other.into());
    }
}

/// Lists those entries, in order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListOthers {
    /// All entries.
    pub entries: Entries,
    /// The prefix sums of [their marks](MarkOthers).
    pub before: Global<u32>,
    /// The rows, the columns and the positions of those that are marked.
    pub lists: [Global<u32>; 3],
}

impl Step for ListOthers {
    fn count(&self) -> u64 {
        self.entries.len
    }

    unsafe fn run(&self, position: u64) {
        let place = self.before.offset(position).load();
        if place != self.before.offset(position + 1).load() {
            let [row, column] = self.entries.get(position);
            let fields = [row, column, position as u32];
            (0..fields.len()).for_each(|i| self.lists[i].offset(place.into()).store(fields[i]));
        }
    }
}

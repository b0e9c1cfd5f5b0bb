//! The epilogue that picks a pattern's entries out of dense tiles, and stores them.
//!
//! A warp stages a subtile of 16 × 64, where an accumulator can be found by its column, and each lane brings one [`Word`]
//! of the subtile's bitmap. Accumulators outside the pattern are never used, so a NaN among them cannot leak.

use super::staging::{self, Staging};
use super::values::Results;
use super::visitor::{Accumulators, Subtile, Visitor, visit_subtiles};
use crate::prelude::*;

/// The rows of a subtile.
pub const SUBTILE_ROWS: u32 = 16;
/// The columns of a subtile.
pub const SUBTILE_COLUMNS: u32 = 2 * WORD_COLUMNS;
/// The columns of a [`Word`].
pub const WORD_COLUMNS: u32 = staging::COLUMNS;
/// The shared memory that each sampling warp needs: a staged subtile, and its bitmap.
pub const WARP_BYTES: u32 = 2 * staging::WARP_BYTES + LANES * size_of::<Word>() as u32;
/// The bytes of the depth in one k-tile of any tile kernel.
pub const K_TILE_BYTES: u32 = 128;
/// The most subtiles that a warp has, as 128 accumulators make four.
const MAX_SUBTILES: usize = 4;

/// The entries among 32 columns of a row. A subtile has one for each lane, row by row.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Word {
    /// One bit for each column, the first lowest.
    pub mask: u32,
    /// The ordinal of its first entry, among all that the tiles cover. The others follow in order of column.
    pub first: u32,
}

/// A tile that holds entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Corner {
    /// Its first row.
    pub row: u32,
    /// Its first column.
    pub column: u32,
    /// The index of its first word. Its subtiles follow each other row by row.
    pub words: u64,
}

/// The part of a pattern that tiles cover. An *item* of work is one tile in one batch, and there are fewer than 2³¹.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tiles {
    /// The tiles.
    pub corners: Global<Corner>,
    /// Their bitmaps.
    pub words: Global<Word>,
    /// The position of the entry of each ordinal, or null if ordinals are positions.
    pub positions: Global<u32>,
    /// The number of tiles.
    pub count: Divisor,
    /// The number of items.
    pub items: u32,
}

impl Tiles {
    /// An item's batch and tile.
    ///
    /// # Safety
    ///
    /// The item exists.
    pub unsafe fn item(&self, item: u32) -> (u32, Corner) {
        let (batch, tile) = self.count.div_rem(item);
        (batch, self.corners.offset(tile.into()).load())
    }

    /// The position of the entry with this `ordinal`.
    ///
    /// # Safety
    ///
    /// The entry exists.
    pub unsafe fn position(&self, ordinal: u32) -> u32 {
        if self.positions.is_null() { ordinal } else { self.positions.offset(ordinal.into()).load() }
    }
}

/// What the planner knows of any tile kernel.
#[derive(Clone, Copy, Debug)]
pub struct TileSpec {
    /// The type of the operands.
    pub dtype: DType,
    /// How they are multiplied.
    pub arithmetic: Arithmetic,
    /// The rows of a tile, or of one consumer's share of it.
    pub rows: u32,
    /// The columns of a tile.
    pub columns: u32,
    /// Whether it accumulates in two levels, and so takes any depth.
    pub two_level: bool,
    /// Whether it multiplies only a tile's entries.
    pub skips_zeros: bool,
}

impl TileSpec {
    /// For a kernel that promotes its accumulators every `chain` k-tiles, or never if that is 0.
    pub const fn new<M: Math>(rows: u32, columns: u32, chain: u32) -> Self {
        Self {
            dtype: M::Element::DTYPE,
            arithmetic: M::ARITHMETIC,
            rows,
            columns,
            two_level: chain > 0,
            skips_zeros: false,
        }
    }
}

/// Where a warp whose shared memory starts at `staging` has one accumulator of a subtile. A kernel whose accumulators
/// are no fragments calls [`Visitor::visit`] itself, and writes them there.
pub fn staged(staging: Shared, row: u32, column: u32) -> Shared {
    Staging(staging).at(column / WORD_COLUMNS * SUBTILE_ROWS + row, column % WORD_COLUMNS).0
}

/// The visitor for one warp and one item. Results are `T`, rounded with `sm_80`'s instructions if `NATIVE`.
#[derive(Debug)]
pub struct Sample<'a, T, const NATIVE: bool = true> {
    tiles: &'a Tiles,
    results: &'a Results,
    batch: u32,
    staging: Shared,
    /// This lane's word of each subtile that is left.
    words: [Word; MAX_SUBTILES],
    element: PhantomData<T>,
}

impl<'a, T: Element<Acc = f32>, const NATIVE: bool> Sample<'a, T, NATIVE> {
    /// For a warp whose [`WARP_BYTES`] start at `staging`, a multiple of 128.
    pub fn new(tiles: &'a Tiles, results: &'a Results, batch: u32, staging: Shared) -> Self {
        Self { tiles, results, batch, staging, words: Zeroable::zeroed(), element: PhantomData }
    }

    /// Starts loading the bitmaps of accumulators `A`, which `start` at some row and column of a tile of so many
    /// `columns`. Call it before the mainloop.
    ///
    /// # Safety
    ///
    /// `corner` is one of the tiles, and the accumulators lie in it.
    pub unsafe fn load_bitmaps<A: Accumulators>(&mut self, corner: Corner, columns: u32, start: [u32; 2]) {
        let across = A::COLUMNS / SUBTILE_COLUMNS;
        for i in 0..A::ROW_BLOCKS * across {
            let start = [start[0] + i / across * A::TEAM_ROWS, start[1] + i % across * SUBTILE_COLUMNS];
            self.load_bitmap(i, corner, columns, start);
        }
    }

    /// Starts loading the bitmap of the warp's `nth` subtile, which has the row and the column at `start`.
    ///
    /// # Safety
    ///
    /// `corner` is one of the tiles, which have so many `columns`, and the subtile lies in it.
    pub unsafe fn load_bitmap(&mut self, nth: u32, corner: Corner, columns: u32, start: [u32; 2]) {
        let subtile = start[0] / SUBTILE_ROWS * (columns / SUBTILE_COLUMNS) + start[1] / SUBTILE_COLUMNS;
        let word = corner.words + u64::from(subtile * LANES + warp::lane_id());
        self.words[nth as usize] = self.tiles.words.offset(word).load();
    }

    /// Stores the entries among the accumulators.
    ///
    /// # Safety
    ///
    /// Collective over the warp, after [`Self::load_bitmaps`]. Nothing else is using its shared memory, no other warp
    /// samples these entries in this batch, and the results hold `T`.
    pub unsafe fn run<A: Accumulators>(&mut self, acc: &A) {
        visit_subtiles(acc, opaque(A::COLUMNS), self);
    }

    fn staged_words(&self) -> Shared {
        self.staging + 2 * staging::WARP_BYTES
    }

    /// Calls `visit` with whether each accumulator is an entry's, with it, and with that entry's ordinal. There is a lane
    /// for each column, so that stores coalesce. `ROWS` rows are unrolled.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The accumulators and the words are staged.
    unsafe fn each_by_row<const ROWS: u32>(&self, visit: impl Fn(bool, f32, u32)) {
        let (lane, rounds) = (warp::lane_id(), SUBTILE_ROWS / ROWS);
        // The shuffles hide the count, so that the loop stays rolled, and the bits, so that they are shifted only once.
        let [own, before] = [1 << lane, (1 << lane) - 1].map(|bits| warp::shuffle(bits, lane));
        let column = Staging(self.staging).at(0, lane);
        for round in 0..if rounds > 1 { warp::shuffle(rounds, 0) } else { 1 } {
            for row in round * ROWS..(round + 1) * ROWS {
                let words: [Word; 2] = (self.staged_words() + row * size_of::<[Word; 2]>() as u32).load();
                for half in 0..2 {
                    let Word { mask, first } = words[half as usize];
                    let acc = column.at(row, 0).at(half * SUBTILE_ROWS, 0).0.load();
                    visit(mask & own != 0, acc, first.wrapping_add((mask & before).count_ones()));
                }
            }
        }
    }

    /// Calls `visit` with whether there is an entry, with its accumulator, and with its ordinal. There is a lane for each
    /// word, which takes `AT_ONCE` entries at a time, so that empty columns cost nothing.
    ///
    /// # Safety
    ///
    /// The accumulators are staged, and the word is this lane's.
    unsafe fn each_by_lane<const AT_ONCE: usize>(&self, word: Word, visit: impl Fn(bool, f32, u32)) {
        let Word { mut mask, mut first } = word;
        let row = Staging(staged(self.staging, warp::lane_id() / 2, warp::lane_id() % 2 * WORD_COLUMNS));
        while mask != 0 {
            let (mut acc, mut found) = ([0.0; AT_ONCE], [false; AT_ONCE]);
            for i in 0..AT_ONCE {
                found[i] = mask != 0;
                acc[i] = row.at(0, mask.trailing_zeros() % WORD_COLUMNS).0.load();
                mask &= mask.wrapping_sub(1);
            }
            for i in 0..AT_ONCE {
                visit(found[i], acc[i], first.wrapping_add(i as u32));
            }
            first = first.wrapping_add(AT_ONCE as u32);
        }
    }
}

impl<T: Element<Acc = f32>, const NATIVE: bool> Visitor for Sample<'_, T, NATIVE> {
    const COLUMNS: u32 = SUBTILE_COLUMNS;

    unsafe fn stage(&self, column: u32, fragments: [[f32; 4]; 2]) {
        let own = Staging(self.staging).of_lane(warp::lane_id());
        own.write_pair(column / WORD_COLUMNS * SUBTILE_ROWS, column % WORD_COLUMNS, fragments);
    }

    unsafe fn visit(&mut self, _: Subtile, stage: impl FnOnce(&Self)) {
        /// Up to this many entries in every word, each lane stores its own. More would scatter too many stores.
        const FEW: u32 = 4;
        let Self { tiles, results, batch, words: [word, second, third, last], .. } = *self;
        self.words = [second, third, last, last];
        if warp::ballot(word.mask != 0) == 0 {
            return;
        }
        let is_dense = warp::ballot(word.mask.count_ones() > FEW) != 0;
        warp::sync_warp();
        stage(self);
        (self.staged_words() + warp::lane_id() * size_of::<Word>() as u32).store(word);
        warp::sync_warp();

        if results.plain_stride != 0 && tiles.positions.is_null() {
            let plain = results.plain::<T>(batch.into());
            let store = |found, acc: f32, ordinal: u32| {
                let (result, to) = plain(acc, ordinal);
                to.store_if(found, if NATIVE { T::narrow_natively(result) } else { T::narrow(result) });
            };
            if is_dense { self.each_by_row::<SUBTILE_ROWS>(store) } else { self.each_by_lane::<4>(word, store) }
        } else {
            let finish = |found: bool, acc: f32, ordinal: u32| {
                if found {
                    results.finish::<T>(acc, batch.into(), tiles.position(ordinal));
                }
            };
            if is_dense { self.each_by_row::<2>(finish) } else { self.each_by_lane::<1>(word, finish) }
        }
    }
}

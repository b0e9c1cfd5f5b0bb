//! How a subtile lies in the staging buffer, between the fragments' layout and the result's.
//!
//! Along N, each warp has its own 16 rows of 128 bytes, and waits for no other. Along M, those rows would make short
//! runs. So the team pools its buffers, and each warp moves all the team's rows of some of the columns.

use super::{Store, Team};
use crate::gemm::epilogue::staging::{self, Staging};
use crate::gemm::epilogue::visitor::Accumulators;
use crate::gemm::split_k::{FRAGMENT_COLUMNS, FRAGMENT_ROWS};
use crate::prelude::*;

/// Two neighbouring fragments.
pub(super) type Pair = [[f32; 4]; 2];

/// A lane's view of a staged subtile of `T`, which is contiguous `ALONG_M` or else along N.
pub(super) struct Transpose<T, A, const ALONG_M: bool> {
    team: Team,
    lane: u32,
    types: PhantomData<(T, A)>,
}

impl<T: Packed, A: Accumulators, const ALONG_M: bool> Transpose<T, A, ALONG_M> {
    const SIZE: u32 = size_of::<T>() as u32;
    const VECTOR: u32 = Store::<T, A>::VECTOR;
    /// The vectors in the contiguous direction, which go to neighbouring lanes.
    pub const VECTORS: u32 = if ALONG_M { A::TEAM_ROWS } else { Store::<T, A>::SUBTILE_COLUMNS } / Self::VECTOR;
    /// Along M, the columns that one warp moves.
    pub const WARP_COLUMNS: u32 = Store::<T, A>::SUBTILE_COLUMNS / A::TEAM_WARPS;
    /// Along M, the size of a staged column.
    pub const COLUMN_BYTES: u32 = A::TEAM_ROWS * Self::SIZE;

    pub fn new(team: Team, lane: u32) -> Self {
        const { assert!(matches!(A::TEAM_WARPS, 2 | 4), "a tile needs 2 or 4 warps along M") };
        Self { team, lane, types: PhantomData }
    }

    /// Waits for all the threads that share the subtile, and orders their accesses to it.
    ///
    /// # Safety
    ///
    /// Collective over the team.
    pub unsafe fn sync(&self) {
        if ALONG_M { thread::barrier_sync(self.team.barrier, A::TEAM_WARPS * LANES) } else { warp::sync_warp() }
    }

    /// The column of the lane's `i`th vector, of four.
    pub fn vector_column(&self, i: u32) -> u32 {
        if ALONG_M {
            self.team.warp * Self::WARP_COLUMNS + self.lane / Self::VECTORS + i * (LANES / Self::VECTORS)
        } else {
            self.lane % Self::VECTORS * Self::VECTOR
        }
    }

    /// Its row among the warp's or, along M, its place among the vectors of its column.
    pub fn vector_row(&self, i: u32) -> u32 {
        if ALONG_M { self.lane % Self::VECTORS } else { self.lane / Self::VECTORS + i * (LANES / Self::VECTORS) }
    }

    /// Where it is staged.
    pub fn vector(&self, i: u32) -> Shared {
        if ALONG_M {
            self.element(self.vector_row(i) * Self::VECTOR, self.vector_column(i))
        } else {
            self.own_rows().at(self.lane / 8, self.lane % 8 * 4).at(4 * i, 0).0
        }
    }

    /// Along M, where an element is staged. The swizzle spreads each access to fragments over all banks.
    pub fn element(&self, row: u32, column: u32) -> Shared {
        let spread = match (Self::SIZE, Self::VECTORS) {
            (2, 4) => column / 2 % 4,
            (2, _) => column % 8,
            _ => column & 6,
        };
        self.team.staging + column * Self::COLUMN_BYTES + ((row * Self::SIZE) ^ (spread * 16))
    }

    /// Reads the subtile's `pair`th two fragments.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and the subtile is staged.
    pub unsafe fn read(&self, pair: u32) -> Pair {
        let mut values = [0.0; 8];
        if Self::SIZE == 2 {
            let from = self.matrices(pair);
            let words: [u32; 4] = if ALONG_M { from.load_matrices_transposed() } else { from.load_matrices() };
            for i in 0..8 {
                values[i] = T::element(&words, i);
            }
        } else if ALONG_M {
            for i in 0..8 {
                values[i] = self.accumulator(pair, i as u32).load();
            }
        } else {
            for i in 0..4 {
                values[2 * i..][..2].copy_from_slice(&self.accumulator(pair, 2 * i as u32).load::<[f32; 2]>());
            }
        }
        bytemuck::cast(values)
    }

    /// Reads the columns that would make this `word` of a row, in one of the warp's rows. For f32 there is only one.
    ///
    /// # Safety
    ///
    /// The warp has written them, and has synchronised since.
    pub unsafe fn read_word(&self, row: u32, word: u32) -> [f32; 2] {
        let mut values = [0.0; 2];
        let words = if ALONG_M { [0; 4] } else { [self.own_rows().at(0, word).at(row, 0).0.load(); 4] };
        for i in 0..4 / Self::SIZE {
            let element = self.element(self.team.warp * FRAGMENT_ROWS + row, word * 4 / Self::SIZE + i);
            values[i as usize] = if ALONG_M { element.load::<T>().widen() } else { T::element(&words, i as usize) };
        }
        values
    }

    /// [`Self::read_word`] in each of the warp's rows.
    ///
    /// # Safety
    ///
    /// The same.
    pub unsafe fn read_columns(&self, word: u32) -> [[f32; 2]; FRAGMENT_ROWS as usize] {
        let mut rows = [[0.0; 2]; FRAGMENT_ROWS as usize];
        if !ALONG_M {
            for row in 0..FRAGMENT_ROWS {
                rows[row as usize] = self.read_word(row, word);
            }
            return rows;
        }
        for i in 0..4 {
            let (column, top) = (i * Self::VECTOR / FRAGMENT_ROWS, i * Self::VECTOR % FRAGMENT_ROWS);
            let words: [u32; 4] =
                self.element(self.team.warp * FRAGMENT_ROWS + top, word * 4 / Self::SIZE + column).load();
            for row in 0..Self::VECTOR {
                rows[(top + row) as usize][column as usize] = T::element(&words, row as usize);
            }
        }
        rows
    }

    /// Rounds the subtile's `pair`th two `fragments`, and writes them.
    ///
    /// # Safety
    ///
    /// Collective over the warp, and nothing is reading them.
    pub unsafe fn write(&self, pair: u32, fragments: Pair) {
        let values = fragments.as_flattened();
        if Self::SIZE == 2 && const { matches!(A::TIER, Tier::Sm90a) } {
            let words = [T::word(values, 0), T::word(values, 1), T::word(values, 2), T::word(values, 3)];
            self.matrices(pair).store_matrices(words, ALONG_M);
        } else if ALONG_M {
            for i in 0..8 {
                self.accumulator(pair, i as u32).store(T::narrow_natively(values[i]));
            }
        } else {
            for i in 0..4 {
                let to = self.accumulator(pair, 2 * i as u32);
                if Self::SIZE == 2 {
                    to.store(T::word_on(A::TIER, values, i))
                } else {
                    to.store([values[2 * i], values[2 * i + 1]])
                }
            }
        }
    }

    /// Where the lane's `i`th accumulator of a `pair` of fragments is staged. Along N, `i` is even.
    fn accumulator(&self, pair: u32, i: u32) -> Shared {
        let ([row, column], rows) = ([self.lane / 4, self.lane % 4 * 2], i / 2 % 2 * 8);
        let columns = (2 * pair + i / 4) * FRAGMENT_COLUMNS;
        if ALONG_M {
            self.element(self.team.warp * FRAGMENT_ROWS + row + rows, column + i % 2) + columns * Self::COLUMN_BYTES
        } else {
            self.own_rows().at(row, column * Self::SIZE / 4).at(rows, columns * Self::SIZE / 4).0
        }
    }

    /// The address that the lane gives to `ldmatrix` or `stmatrix`, for a `pair` of fragments.
    fn matrices(&self, pair: u32) -> Shared {
        let lane = self.lane;
        if ALONG_M {
            let first = self.element(self.team.warp * FRAGMENT_ROWS + lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8);
            first + 2 * pair * FRAGMENT_COLUMNS * Self::COLUMN_BYTES
        } else {
            self.own_rows().at(lane % FRAGMENT_ROWS, lane / FRAGMENT_ROWS * 4).at(0, 8 * pair).0
        }
    }

    fn own_rows(&self) -> Staging {
        Staging(self.team.staging + self.team.warp * staging::WARP_BYTES)
    }
}

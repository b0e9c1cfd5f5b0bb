//! Causal, window and global-token patterns, as the user describes them and as each row's runs of columns.

use std::ops::Range;

use warpweft_kernels::ops::sparse::attention::indexing::Line;

use super::pattern::Entries;
use super::scratch;
use crate::Result;

/// The keys that each query attends to, as a rule from which [`Pattern::mask`](crate::Pattern::mask) makes a pattern.
///
/// Row `i` is the query at position `i + offset`, and column `j` the key at position `j`. They have an entry if the key
/// is in the query's window or either is global, unless the mask is causal and the key comes after the query.
///
/// ```
/// use warpweft::{Device, Mask, Pattern};
///
/// // Each token sees itself, the two before it, and the first.
/// let mask = Mask::new().causal().window(2, 0).global(0, 1);
/// assert_eq!(Pattern::mask(&Device::best()?, [5, 5], mask)?.len(), 1 + 2 + 3 + 4 + 4);
/// # Ok::<(), warpweft::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Mask {
    is_causal: bool,
    window: [usize; 2],
    global: [usize; 2],
    offset: isize,
}

impl Default for Mask {
    fn default() -> Self {
        Self::new()
    }
}

impl Mask {
    /// Every query attends to every key.
    pub fn new() -> Self {
        Self { is_causal: false, window: [usize::MAX; 2], global: [0; 2], offset: 0 }
    }

    /// Rules out the keys after a query's position, even for global tokens.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Limits a query to the key at its position, and so many `before` and `after` that. `usize::MAX` leaves a side open.
    pub fn window(self, before: usize, after: usize) -> Self {
        Self { window: [before, after], ..self }
    }

    /// Exempts the `queries` and `keys` at the first so many positions from the window. Longformer has both kinds, and attention sinks are
    /// keys.
    pub fn global(self, queries: usize, keys: usize) -> Self {
        Self { global: [queries, keys], ..self }
    }

    /// Sets the position of the first query. The default is 0, and with a cache of keys it is columns − rows.
    pub fn offset(self, offset: isize) -> Self {
        Self { offset, ..self }
    }

    /// The diagonals and the global lines that it has on a matrix of this `shape`.
    pub(super) fn band(self, shape: [u32; 2]) -> Band {
        /// No matrix has a diagonal so far out.
        const FAR: i64 = 1 << 32;
        let diagonal = |steps: i128| (self.offset as i128 + steps).clamp((-FAR).into(), FAR.into()) as i64;
        let global = [self.global[0] as i128 - self.offset as i128, self.global[1] as i128];
        let global = if self.global[0] == 0 { [0, global[1]] } else { global };
        Band {
            shape,
            window: [diagonal(-(self.window[0] as i128)), diagonal(self.window[1] as i128 + 1)],
            limit: [-FAR, if self.is_causal { diagonal(1) } else { FAR }],
            global: [0, 1].map(|side| global[side].clamp(0, shape[side].into()) as u32),
        }
    }
}

/// A mask on a matrix, or its transpose. An entry's diagonal is its column minus its row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Band {
    pub shape: [u32; 2],
    /// Its first diagonal, and the one after its last.
    window: [i64; 2],
    /// The same for the diagonals that may have any entry.
    limit: [i64; 2],
    /// The first rows and columns, which are full within the limit.
    global: [u32; 2],
}

impl Band {
    pub fn transposed(self) -> Self {
        let [window, limit] = [self.window, self.limit].map(|[first, end]| [1 - end, 1 - first]);
        let [shape, global] = [self.shape, self.global].map(|[rows, columns]| [columns, rows]);
        Self { shape, window, limit, global }
    }

    /// A row's columns, in order: the global ones, and the rest of its window. Either run may be empty.
    pub fn runs(&self, row: u32) -> [Range<u32>; 2] {
        let column =
            |diagonal: i64, least: u32, most: u32| (i64::from(row) + diagonal).clamp(least.into(), most.into()) as u32;
        let first = column(self.limit[0], 0, self.shape[1]);
        let end = column(self.limit[1], first, self.shape[1]);
        let gap_start = if row < self.global[0] { end } else { self.global[1].clamp(first, end) };
        let gap_end = column(self.window[0], gap_start, end);
        [first..gap_start, gap_end..column(self.window[1], gap_end, end)]
    }

    /// A row's columns, in order.
    pub fn columns(&self, row: u32) -> impl Iterator<Item = u32> + use<> {
        self.runs(row).into_iter().flatten()
    }

    /// A row's terms, which are its columns with the gap closed.
    pub fn terms(&self, row: u32) -> Range<u32> {
        let [global, window] = self.runs(row);
        global.start..global.end + window.len() as u32
    }

    /// The number of entries.
    pub fn count(&self) -> usize {
        (0..self.shape[0]).map(|row| self.terms(row).len()).sum()
    }

    /// Each row's first term, and then the term after each one's last.
    pub(super) fn bounds(&self) -> Result<Vec<u32>> {
        let terms = || (0..self.shape[0]).map(|row| self.terms(row));
        scratch::collect(2 * self.shape[0] as usize, terms().map(|it| it.start).chain(terms().map(|it| it.end)))
    }

    /// What a kernel needs of each row.
    pub(super) fn lines(&self) -> Result<Vec<Line>> {
        let lines = (0..self.shape[0]).scan(0u32, |entries_before, row| {
            let ([global, window], terms) = (self.runs(row), self.terms(row));
            let position = entries_before.wrapping_sub(terms.start);
            *entries_before = position.wrapping_add(terms.end);
            Some(Line { gap_start: global.end, gap: window.start - global.end, position, padding: 0 })
        });
        scratch::collect(self.shape[0] as usize, lines)
    }

    /// Its entries row by row, and then zeros up to a length of `len`.
    pub(super) fn entries(&self, len: usize) -> Result<Entries> {
        let list = |side: usize| {
            let of_row = |row| self.columns(row).map(move |column| [row, column][side]);
            scratch::collect(len, (0..self.shape[0]).flat_map(of_row).chain(std::iter::repeat(0)))
        };
        Ok(Entries { rows: list(0)?, columns: list(1)? })
    }
}

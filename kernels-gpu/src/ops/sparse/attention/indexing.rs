//! How a gather kernel gets from a segment's terms to their entries: by looking each up, or by arithmetic.
//!
//! An entry's *source* is its row of the gathered operands. Its *position* is its index in the pattern, modulo 2³².

use super::Params;
use crate::ops::sparse::segments::{Item, Terms};
use crate::prelude::*;

/// What a subwarp knows of the entries in its item's row.
///
/// # Safety
///
/// Each function needs the contract of [`Params`] to hold, and any terms to be of the item's segment. What it gives for
/// a term past the segment's end means nothing.
#[expect(clippy::missing_safety_doc, reason = "the trait states one contract for all")]
pub trait Indexing {
    /// Whether it reads [`Params::structure`].
    const IS_IMPLICIT: bool = false;
    /// Whether it serves only plain runs, in which nothing depends on positions.
    const IS_PLAIN: bool = false;

    /// That of an item.
    unsafe fn new(p: &Params, item: &Item) -> Self;

    /// The terms' sources.
    unsafe fn sources<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B];

    /// The terms' positions, if anything depends on those.
    unsafe fn positions<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B];
}

/// For any pattern: [`Params::sources`] and [`Params::positions`] have an element for each term.
pub struct Listed<const IS_PLAIN: bool = false>;

/// The same, for plain runs alone.
pub type Plain = Listed<true>;

impl<const IS_PLAIN: bool> Indexing for Listed<IS_PLAIN> {
    const IS_PLAIN: bool = IS_PLAIN;

    unsafe fn new(_: &Params, _: &Item) -> Self {
        Self
    }

    unsafe fn sources<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B] {
        terms.look_up(p.sources)
    }

    unsafe fn positions<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B] {
        terms.positions(p.positions)
    }
}

/// A row or a column of a mask, whose entries are neighbours except across one gap.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Line {
    /// A term below this is its own source.
    pub gap_start: u32,
    /// What the other terms add to give theirs.
    pub gap: u32,
    /// In a row, what a term adds to give its position.
    pub position: u32,
    /// Unused.
    pub padding: u32,
}

impl Line {
    /// Line number `index` of a table if it is `wanted`, and otherwise zeros.
    ///
    /// # Safety
    ///
    /// If it is wanted, the table has it.
    unsafe fn load_if(table: Global<Self>, index: u32, wanted: bool) -> Self {
        let mut words = [0; 4];
        table.offset(index.into()).load_words_if(wanted.into(), 1, &mut words);
        let [gap_start, gap, position, padding] = words;
        Self { gap_start, gap, position, padding }
    }

    fn source(&self, term: u32) -> u32 {
        term.wrapping_add(if term < self.gap_start { 0 } else { self.gap })
    }

    fn position_of(&self, source: u32) -> u32 {
        self.position.wrapping_add(source).wrapping_sub(if source < self.gap_start { 0 } else { self.gap })
    }
}

/// A mask, or a pattern of blocks.
///
/// For blocks, [`Params::sources`] and [`Params::positions`] count blocks, and have an element for each. A row of the
/// segments has neighbouring terms for its entries in each block, and all terms are under 2³¹ − 256.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Structure {
    /// A mask's line for each row of the segments, or null for blocks.
    pub lines: Global<Line>,
    /// If those are the mask's columns, its rows. Otherwise null.
    pub rows: Global<Line>,
    /// The rows that a block has of the own operands, and of the gathered ones.
    pub block: [Divisor; 2],
    /// The steps of a position along those two sides.
    pub steps: [u32; 2],
    /// Nonzero if anything depends on positions.
    pub needs_positions: u32,
    /// Unused.
    pub padding: u32,
}

/// For a [`Structure`], of which no table has an element for each entry.
pub struct Implicit {
    row: u32,
    line: Line,
}

impl Indexing for Implicit {
    const IS_IMPLICIT: bool = true;

    unsafe fn new(p: &Params, item: &Item) -> Self {
        let (lines, row) = (p.structure.lines, item.segment.row);
        Self { row, line: Line::load_if(lines, row, item.exists & !lines.is_null()) }
    }

    unsafe fn sources<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B] {
        if !p.structure.lines.is_null() {
            return array::from_fn(|i| self.line.source(terms.index(i)));
        }
        array::from_fn(|i| {
            let (block, within) = p.structure.block[1].div_rem(terms.index(i));
            p.sources.offset(block.into()).load_if(terms.has(i)) * p.structure.block[1].get() + within
        })
    }

    unsafe fn positions<const B: usize>(&self, p: &Params, terms: Terms<B>) -> [u32; B] {
        let structure = &p.structure;
        if structure.needs_positions == 0 {
            [0; B]
        } else if structure.lines.is_null() {
            let entries = structure.block[0].get().wrapping_mul(structure.block[1].get());
            let first = structure.block[0].div_rem(self.row).1.wrapping_mul(structure.steps[0]);
            array::from_fn(|i| {
                let (block, within) = structure.block[1].div_rem(terms.index(i));
                let listed = p.positions.offset(block.into()).load_if(terms.has(i) & !p.positions.is_null());
                let corner = if p.positions.is_null() { block } else { listed }.wrapping_mul(entries);
                corner.wrapping_add(first).wrapping_add(within.wrapping_mul(structure.steps[1]))
            })
        } else if structure.rows.is_null() {
            array::from_fn(|i| self.line.position.wrapping_add(terms.index(i)))
        } else {
            let row = |i: usize| Line::load_if(structure.rows, self.line.source(terms.index(i)), terms.has(i));
            array::from_fn(|i| row(i).position_of(self.row))
        }
    }
}

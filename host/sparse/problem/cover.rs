//! Divides a pattern into the bitmaps of chosen tiles and a list of the other entries, on the device.

use warpweft_kernels::ops::sparse::analysis::cover::{self, CountBits, Fill, ListOthers, MarkOthers, Marks};
use warpweft_kernels::ops::sparse::analysis::import::ENTRIES_A_THREAD;

use super::analysis::Analysis;
use super::census::Count;
use super::import::Lists;
use super::scratch;
use super::tables::Table;
use crate::prelude::*;

/// Its bitmaps last as long as the analysis that made it.
pub(super) struct Cover {
    pub bitmaps: cover::Cover,
    /// The position of the entry of each of their bits.
    pub positions: Table,
    pub others: Others,
}

/// The entries that are outside the tiles, or repeat another, in the pattern's order.
#[derive(Debug)]
pub(crate) struct Others {
    pub len: u32,
    pub lists: Lists,
    pub positions: Table,
}

impl Cover {
    /// Covers the first `len` entries of some `lists` with `tiles` of a `shape`, which are in order. Waits for the stream.
    pub fn new(
        analysis: &mut Analysis,
        (lists, len): (&Lists, usize),
        shape: [u32; 2],
        tiles: &[Count],
    ) -> Result<Self> {
        let places = scratch::collect(tiles.len(), tiles.iter().map(|tile| [tile.row, tile.column]))?;
        let mut marks = Marks {
            entries: analysis.entries(lists, len),
            tiles: analysis.upload("places of tiles", &places)?.address(),
            masks: Global::new(0),
            shape: shape.map(Divisor::new),
            len: tiles.len() as u64,
        };
        marks.masks = analysis.zeros("bits of tiles", marks.words())?.address();
        let ordinals = analysis.table("ordinals", marks.words() + 1)?;
        // SAFETY: both tables have an element for each word.
        unsafe { analysis.run(&marks).and_then(|()| analysis.run(&CountBits { marks, counts: ordinals.address() })) }?;
        analysis.scan(&ordinals, 1)?;

        let covered = analysis.word(&ordinals, marks.words())?;
        let positions = analysis.table("tiled positions", covered.into())?;
        let bitmaps = cover::Cover { marks, ordinals: ordinals.address(), positions: positions.address() };
        // SAFETY: there is a position for each bit.
        unsafe {
            analysis.run(&Fill { array: positions.address(), len: covered, value: u32::MAX })?;
            analysis.run(&bitmaps)?;
        }
        Ok(Self { bitmaps, positions, others: Others::new(analysis, bitmaps, len as u32 - covered)? })
    }
}

impl Others {
    /// Lists the `len` entries that a `cover` leaves.
    fn new(analysis: &mut Analysis, cover: cover::Cover, len: u32) -> Result<Self> {
        let (entries, padded) = (cover.marks.entries, u64::from(len).next_multiple_of(ENTRIES_A_THREAD as u64));
        let lists = [analysis.zeros("gathered rows", padded)?, analysis.zeros("gathered columns", padded)?];
        let positions = analysis.table("gathered positions", len.into())?;
        if len > 0 {
            let flags = analysis.table("marks of gathered entries", entries.len + 1)?;
            // SAFETY: there is a flag for each entry.
            unsafe { analysis.run(&MarkOthers { cover, flags: flags.address() }) }?;
            analysis.scan(&flags, 1)?;
            let lists = [lists[0].address(), lists[1].address(), positions.address()];
            // SAFETY: each bit covers one entry, so `len` are marked.
            unsafe { analysis.run(&ListOthers { entries, before: flags.address(), lists }) }?;
        }
        Ok(Self { len, lists, positions })
    }
}

//! A pattern's dense tiles as bitmaps that lead to their entries' values, and the entries that those leave.

use warpweft_kernels::gemm::epilogue::sample::{Corner, WORD_COLUMNS};
use warpweft_kernels::ops::sparse::analysis::cover::{IsShuffled, ListWords};

use super::census::{Census, Count};
use super::cover::{Cover, Others};
use super::scratch;
use super::tables::Table;
use crate::Pattern;
use crate::prelude::*;

/// Tiles are rasterised column by column within groups of this many rows, so that those in flight together share rows
/// of both operands in L2.
const RASTER_ROWS: u32 = 1536;

/// What a tile kernel reads, and what is left for the gather kernel.
#[derive(Debug)]
pub(crate) struct Bitmaps {
    pub corners: Table,
    pub words: Table,
    /// The position of the entry of each ordinal. Empty if the words hold positions, as they do where rows are sorted.
    pub positions: Table,
    pub others: Others,
}

impl Bitmaps {
    /// Those of a pattern's tiles of a `shape` that have at `least` so many entries. The first call waits for the device.
    pub fn of(pattern: &Pattern, shape: [u32; 2], least: u32) -> Result<Arc<Self>> {
        pattern.known.bitmaps.get_or_make((shape, least), || {
            let (tiles, lists) = (Census::of(pattern)?.tiles(shape, least)?, pattern.lists()?);
            let corner = |(index, tile): (u64, &Count)| Corner {
                row: tile.row * shape[0],
                column: tile.column * shape[1],
                words: index * u64::from(shape[0] * shape[1] / WORD_COLUMNS),
            };
            let mut corners = scratch::collect(tiles.len(), (0..).zip(&tiles).map(corner))?;
            corners.sort_unstable_by_key(|corner| (corner.row / RASTER_ROWS, corner.column, corner.row));

            pattern.home.analyse(|analysis| {
                let corners = analysis.upload("tiles", &corners)?;
                let Cover { bitmaps: cover, positions, others } =
                    Cover::new(analysis, (lists, pattern.len()), shape, &tiles)?;
                let words = analysis.table("bitmaps", 2 * cover.marks.words())?;
                // SAFETY: the cover is complete.
                let is_shuffled = unsafe { analysis.maximum(|result| IsShuffled { cover, result }) }?.into();
                // SAFETY: as above, and the table has room for its words.
                unsafe { analysis.run(&ListWords { cover, words: words.address(), is_shuffled }) }?;
                let positions = if is_shuffled == 0 { analysis.table(positions.name, 0)? } else { positions };
                Ok(Self { corners, words, positions, others })
            })
        })
    }
}

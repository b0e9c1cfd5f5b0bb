//! A pattern's rows, divided into dense tiles and the entries that those leave, for attention on the tensor cores.

pub(super) mod implicit;

use warpweft_kernels::ops::sparse::attention::tiles::{MASK_WORDS, SIDE, mask_bit};
use warpweft_kernels::ops::sparse::segments::Segment;

use crate::prelude::*;
use crate::sparse::problem::rows::Cut;
use crate::sparse::problem::scratch;
use crate::sparse::problem::segments::Segments;
use crate::sparse::problem::tables::Table;

/// A tile with fewer entries, one in 16, is cheaper to gather.
const LEAST_ENTRIES: u32 = SIDE * SIDE / 16;
/// Stands for a tile that is left to the gather kernel.
const SPARSE: u32 = u32::MAX;

/// It is large, so `Debug` leaves it out.
#[derive(derive_more::Debug)]
#[debug("Tiling {{ .. }}")]
pub(crate) struct Tiling {
    /// Row `i` of tiles has the tiles `tile_starts[i]..tile_starts[i + 1]`.
    tile_starts: Vec<u32>,
    /// Each tile's column among the tiles, and the index of its mask.
    pub tiles: Table,
    /// All full tiles share the first. Equal partial ones of a mask or of blocks share one too.
    pub masks: Table,
    /// Row `i` has the other entries `starts[i]..starts[i + 1]`. A repeat of an entry in a tile is one of them.
    starts: Vec<u32>,
    /// Each of those entries' column.
    pub sources: Table,
}

/// A [`Tiling`]'s tiles, on the host.
pub(crate) struct Tiles {
    starts: Vec<u32>,
    list: Vec<[u32; 2]>,
    masks: Vec<[u32; MASK_WORDS]>,
}

impl Tiles {
    /// None yet, in a matrix of so many `rows`.
    fn new(rows: usize) -> Result<Self> {
        let starts = scratch::zeros(rows.div_ceil(SIDE as usize) + 1)?;
        Ok(Self { starts, list: Vec::new(), masks: vec![[u32::MAX; MASK_WORDS]] })
    }
}

/// The segments of a [`Tiling`]'s tiles. Each is a piece of all rows of its tiles.
#[derive(Clone, Debug)]
pub(crate) struct TileCut {
    pub segments: Table,
    pub first_slots: Table,
}

impl Tiling {
    /// Row `i` has entries in `columns[starts[i]..starts[i + 1]]`, which are below `width`. None if no tile is dense.
    pub fn new(stream: &Stream, starts: &[u32], columns: &[u32], width: usize) -> Result<Option<Self>> {
        let (side, rows) = (SIDE as usize, starts.len() - 1);
        let entries_of = |first: usize, end: usize| &columns[starts[first] as usize..starts[end] as usize];
        let (mut tiles, mut other_starts, mut others) = (Tiles::new(rows)?, scratch::zeros(rows + 1)?, Vec::new());
        // For each tile of one row of tiles: first its entries, and then its place among the dense ones.
        let mut cells = scratch::zeros::<u32>(width.div_ceil(side))?;
        for (block, first) in (0..rows).step_by(side).enumerate() {
            let (end, mut met, mut dense) = (rows.min(first + side), Vec::new(), Vec::new());
            scratch::reserve(&mut met, entries_of(first, end).len().min(cells.len()))?;
            for cell in entries_of(first, end).iter().map(|column| column / SIDE) {
                met.extend((cells[cell as usize] == 0).then_some(cell));
                cells[cell as usize] += 1;
            }
            scratch::reserve(&mut dense, entries_of(first, end).len() / LEAST_ENTRIES as usize)?;
            for &cell in &met {
                let is_dense = cells[cell as usize] >= LEAST_ENTRIES;
                cells[cell as usize] = if is_dense { dense.len() as u32 } else { SPARSE };
                dense.extend(is_dense.then_some((cell, [0; MASK_WORDS])));
            }

            scratch::reserve(&mut others, entries_of(first, end).len())?;
            for row in first..end {
                for &column in entries_of(row, row + 1) {
                    let (word, bit) = mask_bit(row as u32 % SIDE, column % SIDE);
                    match dense.get_mut(cells[(column / SIDE) as usize] as usize) {
                        Some((_, mask)) if mask[word] & bit == 0 => mask[word] |= bit,
                        _ => others.push(column),
                    }
                }
                other_starts[row + 1] = others.len() as u32;
            }
            met.into_iter().for_each(|cell| cells[cell as usize] = 0);

            scratch::reserve(&mut tiles.list, dense.len())?;
            scratch::reserve(&mut tiles.masks, dense.len())?;
            for (cell, mask) in dense {
                let is_full = mask == tiles.masks[0];
                tiles.list.push([cell, if is_full { 0 } else { tiles.masks.len() as u32 }]);
                tiles.masks.extend((!is_full).then_some(mask));
            }
            tiles.starts[block + 1] = tiles.list.len() as u32;
        }
        Self::upload(stream, tiles, other_starts, &others)
    }

    /// That of a matrix of so many `rows` whose entries are all in the `tiles`, if there are any.
    pub fn whole(stream: &Stream, tiles: Option<Tiles>, rows: usize) -> Result<Option<Self>> {
        tiles.map_or(Ok(None), |tiles| Self::upload(stream, tiles, scratch::zeros(rows + 1)?, &[]))
    }

    fn upload(stream: &Stream, tiles: Tiles, starts: Vec<u32>, others: &[u32]) -> Result<Option<Self>> {
        if tiles.list.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            tiles: Table::upload(stream, "tiles", &tiles.list)?,
            masks: Table::upload(stream, "masks", &tiles.masks)?,
            tile_starts: tiles.starts,
            starts,
            sources: Table::upload(stream, "sources", others)?,
        }))
    }

    /// The number of tiles, and of other entries.
    pub fn counts(&self) -> [u32; 2] {
        [&self.tile_starts, &self.starts].map(|starts| starts[starts.len() - 1])
    }

    /// The slots for partials that [`Self::cut`] needs.
    pub fn slots(&self, [tiles, entries]: [u32; 2]) -> u64 {
        Segments::slots(&self.starts, entries, self.tile_pieces(tiles))
    }

    /// The rows in segments of at most so many tiles, and so many other entries.
    pub fn cut(&self, stream: &Stream, [tiles, entries]: [u32; 2]) -> Result<(TileCut, Cut)> {
        let others = Segments::after(&self.starts, entries, self.tile_pieces(tiles))?;
        let mut first_slots = scratch::collect(self.starts.len() - 1, std::iter::repeat(Segment::WHOLE))?;
        others.cut_rows.iter().for_each(|row| first_slots[row.row as usize] = row.start);
        let mut segments = Segments::new(&self.tile_starts, tiles)?.segments;
        segments.retain(|segment| segment.start < segment.end);
        for segment in &mut segments {
            segment.slot = (segment.start - self.tile_starts[segment.row as usize]) / tiles;
        }
        let segments = Table::upload(stream, "segments of tiles", &segments)?;
        let first_slots = Table::upload(stream, "first slots", &first_slots)?;
        Ok((TileCut { segments, first_slots }, Cut::upload(stream, &others)?))
    }

    /// The function from a row to its segments of at most `longest` tiles.
    fn tile_pieces(&self, longest: u32) -> impl Fn(u32) -> u32 + Copy {
        move |row| {
            let block = (row / SIDE) as usize;
            (self.tile_starts[block + 1] - self.tile_starts[block]).div_ceil(longest)
        }
    }
}

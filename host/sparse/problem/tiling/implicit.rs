//! The tiles of a mask or of a pattern of blocks, found without visiting its entries.

use std::collections::HashMap;
use std::ops::Range;

use warpweft_kernels::ops::sparse::tile::{MASK_WORDS, SIDE, mask_place};

use super::{LEAST_ENTRIES, TileList};
use crate::prelude::*;
use crate::sparse::problem::mask::Band;
use crate::sparse::problem::scratch;

/// A word for each row of a tile, with a bit for each column.
type Bitmap = [u64; SIDE as usize];
const EMPTY: Bitmap = [0; SIDE as usize];
const FULL: Bitmap = [u64::MAX; SIDE as usize];

/// Tiles and their masks, of which the first is that of a full tile.
pub(crate) type Masked = (TileList, Vec<[u32; MASK_WORDS]>);

/// The tiles that hold all of a mask's entries, unless those are too sparse for that.
pub(crate) fn of_mask(band: &Band) -> Result<Option<Masked>> {
    Builder::build(band.shape[0], band.count(), |rows, builder| {
        let runs: Vec<_> = rows.map(|row| band.runs(row)).collect();
        // For each kind of run: the columns that any row has, and those that every row has.
        let [any, every] = [false, true].map(|in_every| {
            [0, 1].map(|kind| {
                let runs = runs.iter().map(|runs| runs[kind].clone());
                let merged = match in_every {
                    true => runs.reduce(|a, b| a.start.max(b.start)..a.end.min(b.end)),
                    false => runs.filter(|run| !run.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)),
                };
                merged.unwrap_or_default()
            })
        });
        let [global, window] = any.map(|columns| cells(&columns));
        for cell in global.clone().chain(window.filter(|cell| !global.contains(cell))) {
            if runs.len() == FULL.len() && every.iter().any(|columns| bits(columns, cell) == u64::MAX) {
                builder.push(cell, &FULL)?;
            } else {
                let word = |[global, window]: &[Range<u32>; 2]| bits(global, cell) | bits(window, cell);
                builder.push(cell, &std::array::from_fn(|row| runs.get(row).map_or(0, word)))?;
            }
        }
        Ok(())
    })
}

/// The same for blocks of `height` × `width`, whose row `i` has them in `columns[starts[i]..starts[i + 1]]`. A block that
/// is repeated repeats its tiles.
pub(crate) fn of_blocks(starts: &[u32], columns: &[u32], [height, width]: [u32; 2]) -> Result<Option<Masked>> {
    let entries = starts[starts.len() - 1] as usize * height as usize * width as usize;
    Builder::build((starts.len() as u32 - 1) * height, entries, |rows, builder| {
        // The tiles of this row of tiles, and the latest of them in each cell.
        let (mut tiles, mut latest) = (Vec::<(u32, Bitmap)>::new(), HashMap::<u32, usize>::new());
        for block_row in rows.start / height..rows.end.div_ceil(height) {
            let [top, bottom] =
                [block_row, block_row + 1].map(|it| ((it * height).clamp(rows.start, rows.end) - rows.start) as usize);
            for &block in &columns[starts[block_row as usize] as usize..starts[block_row as usize + 1] as usize] {
                let columns = block * width..(block + 1) * width;
                for cell in cells(&columns) {
                    let word = bits(&columns, cell);
                    let index = latest.get(&cell).copied().filter(|&index| tiles[index].1[top] & word == 0);
                    let index = index.unwrap_or(tiles.len());
                    if index == tiles.len() {
                        scratch::reserve(&mut tiles, 1)?;
                        tiles.push((cell, EMPTY));
                        latest.insert(cell, index);
                    }
                    tiles[index].1[top..bottom].iter_mut().for_each(|row| *row |= word);
                }
            }
        }
        tiles.iter().try_for_each(|(cell, bitmap)| builder.push(*cell, bitmap))
    })
}

/// The columns of tiles that hold these `columns`.
fn cells(columns: &Range<u32>) -> Range<u32> {
    columns.start / SIDE..columns.end.div_ceil(SIDE)
}

/// The bits of these `columns` in a row of the tile in this `cell`.
fn bits(columns: &Range<u32>, cell: u32) -> u64 {
    let below = |column: u32| ((1u128 << column.saturating_sub(cell * SIDE).min(SIDE)) - 1) as u64;
    below(columns.end) & !below(columns.start)
}

struct Builder {
    tiles: TileList,
    masks: Vec<[u32; MASK_WORDS]>,
    /// The index of each partial tile's mask, which equal ones share.
    known: HashMap<Bitmap, u32>,
}

impl Builder {
    /// Has `push_row` push the tiles of each [`SIDE`] rows. It gives up once there are too many for the `entries`.
    fn build(
        rows: u32,
        entries: usize,
        mut push_row: impl FnMut(Range<u32>, &mut Self) -> Result<()>,
    ) -> Result<Option<Masked>> {
        let most = (entries / LEAST_ENTRIES as usize).min(Grid::MAX_BLOCKS as usize);
        let mut builder =
            Self { tiles: TileList::new(rows)?, masks: vec![[u32::MAX; MASK_WORDS]], known: HashMap::new() };
        for (index, first) in (0..rows).step_by(SIDE as usize).enumerate() {
            push_row(first..rows.min(first + SIDE), &mut builder)?;
            if builder.tiles.list.len() > most {
                return Ok(None);
            }
            builder.tiles.starts[index + 1] = builder.tiles.list.len() as u32;
        }
        Ok(Some((builder.tiles, builder.masks)))
    }

    /// Adds a tile, unless it is empty.
    fn push(&mut self, cell: u32, bitmap: &Bitmap) -> Result<()> {
        let mask = match *bitmap {
            FULL => 0,
            EMPTY => return Ok(()),
            _ => self.mask_of(bitmap)?,
        };
        scratch::reserve(&mut self.tiles.list, 1).map(|()| self.tiles.list.push([cell, mask]))
    }

    fn mask_of(&mut self, bitmap: &Bitmap) -> Result<u32> {
        if let Some(&index) = self.known.get(bitmap) {
            return Ok(index);
        }
        let has = |[row, column]: [u32; 2]| (bitmap[row as usize] >> column & 1) as u32;
        let word = |word: usize| (0..u32::BITS).map(|bit| has(mask_place(word as u32, bit)) << bit).sum();
        let index = self.masks.len() as u32;
        scratch::reserve(&mut self.masks, 1)?;
        self.masks.push(std::array::from_fn(word));
        self.known.insert(*bitmap, index);
        Ok(index)
    }
}

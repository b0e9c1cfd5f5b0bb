//! A pattern's rows, divided into dense tiles and the entries that those leave, for attention and SpMM on the tensor cores.

pub(super) mod implicit;

use std::cmp::Reverse;

use warpweft_kernels::ops::sparse::analysis::cover::ListMasks;
use warpweft_kernels::ops::sparse::analysis::cut::LENGTH_GRAIN;
use warpweft_kernels::ops::sparse::segments::Segment;
use warpweft_kernels::ops::sparse::tile::{MASK_WORDS, SIDE};

use super::analysis::Analysis;
use super::bitmaps::Bitmaps;
use super::census::{Census, Count};
use super::home::Home;
use super::rows::{Grouped, Order};
use super::scratch;
use super::segments::{Counts, Cut, Spans};
use super::tables::Table;
use crate::Pattern;
use crate::prelude::*;

/// A tile with fewer entries, one in 16, is cheaper to gather.
const LEAST_ENTRIES: u32 = SIDE * SIDE / 16;

/// What a kernel needs to know of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Contents {
    /// Which entries it has.
    Entries,
    /// Also where their values are.
    Values,
}

/// It is large, so `Debug` leaves it out.
#[derive(derive_more::Debug)]
#[debug("Tiling {{ .. }}")]
pub(crate) struct Tiling {
    home: Arc<Home>,
    /// Row `i` of tiles has the tiles `tile_starts[i]..tile_starts[i + 1]`.
    tile_starts: Vec<u32>,
    /// The same on the device, for each row of entries.
    tile_spans: Spans,
    /// Each tile's column among the tiles, and the index of its mask.
    pub tiles: Table,
    /// For values, these are the words of the pattern's [`Bitmaps`]. Otherwise full tiles share the first mask, and equal
    /// partial ones of a mask or of blocks share one too.
    pub masks: Table,
    /// The other entries of each row, and their number. A repeat of an entry in a tile is one of them.
    others: (Spans, u32),
    /// Each of those entries' column.
    pub sources: Table,
    /// Only for values: the bitmaps, and the position of each of the other entries.
    pub values: Option<(Arc<Bitmaps>, Table)>,
}

/// A [`Tiling`]'s tiles, on the host.
pub(crate) struct TileList {
    starts: Vec<u32>,
    list: Vec<[u32; 2]>,
}

/// The segments of a [`Tiling`]'s tiles. Each is a piece of all rows of its tiles.
#[derive(Clone, Debug)]
pub(crate) struct TileCut {
    pub segments: Table,
    pub first_slots: Table,
}

impl Tiling {
    /// That of a pattern's listed entries, or of their transpose. None if no tile is dense.
    pub fn new(pattern: &Pattern, is_transposed: bool, contents: Contents) -> Result<Option<Self>> {
        let (dense, side) = (Census::of(pattern)?.tiles([SIDE; 2], LEAST_ENTRIES)?, usize::from(is_transposed));
        if dense.is_empty() {
            return Ok(None);
        }
        let (bitmaps, rows) = (Bitmaps::of(pattern, [SIDE; 2], LEAST_ENTRIES)?, pattern.shape()[side] as u32);
        let (mut tiles, others) = (TileList::by_row(&dense, side, rows)?, &bitmaps.others);
        pattern.home.analyse(|analysis| {
            let lists = [others.lists[side].clone(), others.lists[1 - side].clone()];
            let Grouped { spans, sources, positions: order } =
                Grouped::new(analysis, &lists, others.len, rows, Order::ToBeChecked)?;
            let (masks, values) = match contents {
                Contents::Entries => {
                    let covered = pattern.len() - others.len as usize;
                    let has_repeats = covered < dense.iter().map(|tile| tile.entries as usize).sum();
                    let is_full = |tile: u32| dense[tile as usize].entries == SIDE * SIDE && !has_repeats;
                    (tiles.give_masks(analysis, &bitmaps.words, is_transposed, is_full)?, None)
                }
                Contents::Values => {
                    let positions = match order.count::<u32>() {
                        0 => others.positions.clone(),
                        // SAFETY: the order is that of the other entries.
                        _ => unsafe { analysis.permute(&others.positions, &order) }?,
                    };
                    (bitmaps.words.clone(), Some((bitmaps.clone(), positions)))
                }
            };
            let tiling = Self::upload(&pattern.home, analysis, (tiles, masks), (spans, others.len), sources)?;
            Ok(Some(Self { values, ..tiling }))
        })
    }

    /// That of a matrix of so many `rows` whose entries are all in the `tiles`, with their masks, if there are any.
    pub fn whole(home: &Arc<Home>, tiles: Option<implicit::Masked>, rows: u32) -> Result<Option<Self>> {
        let Some((tiles, masks)) = tiles.filter(|(tiles, _)| !tiles.list.is_empty()) else { return Ok(None) };
        home.analyse(|analysis| {
            let (masks, sources) = (analysis.upload("masks", &masks)?, analysis.table("sources", 0)?);
            // All rows are in one block, which is empty.
            let none = Spans { rows, block: [rows, 0], ..Spans::new(analysis.zeros("starts", 2)?) };
            Self::upload(home, analysis, (tiles, masks), (none, 0), sources).map(Some)
        })
    }

    fn upload(
        home: &Arc<Home>,
        analysis: &mut Analysis,
        (TileList { starts, list }, masks): (TileList, Table),
        others: (Spans, u32),
        sources: Table,
    ) -> Result<Self> {
        let by_tile = Spans::new(analysis.upload("starts of tiles", &starts)?);
        let tile_spans = Spans { rows: others.0.rows, block: [SIDE, 1], ..by_tile };
        let tiles = analysis.upload("tiles", &list)?;
        Ok(Self { home: home.clone(), tile_starts: starts, tile_spans, tiles, masks, others, sources, values: None })
    }

    /// The number of tiles, and of other entries.
    pub fn counts(&self) -> [u32; 2] {
        [self.tile_starts[self.tile_starts.len() - 1], self.others.1]
    }

    /// The slots for partials that [`Self::cut`] needs.
    pub fn slots(&self, lengths: [u32; 2]) -> Result<u64> {
        self.home.analyse(|analysis| Ok(self.count(analysis, lengths)?.sizes()?.slots))
    }

    /// The rows in segments of at most so many tiles, and so many other entries.
    pub fn cut(&self, lengths @ [tiles, _]: [u32; 2]) -> Result<(TileCut, Cut)> {
        let of_row = |(row, bounds): (u32, &[u32])| {
            let (starts, end) = ((bounds[0]..bounds[1]).step_by(tiles as usize), bounds[1]);
            starts.zip(0..).map(move |(start, slot)| Segment { row, start, end: end.min(start + tiles), slot })
        };
        let segments = (0..).zip(self.tile_starts.windows(2)).flat_map(of_row);
        let mut segments = scratch::collect(segments.clone().count(), segments)?;
        segments.sort_unstable_by_key(|it| (Reverse((it.end - it.start).div_ceil(LENGTH_GRAIN)), it.start));
        self.home.analyse(|analysis| {
            let segments = analysis.upload("segments of tiles", &segments)?;
            let mut counts = self.count(analysis, lengths)?;
            Ok((TileCut { segments, first_slots: counts.first_slots()? }, counts.cut(counts.sizes()?)?))
        })
    }

    fn count<'a>(&self, analysis: &'a mut Analysis, [tiles, entries]: [u32; 2]) -> Result<Counts<'a>> {
        Counts::new(analysis, (&self.others.0, entries), Some((&self.tile_spans, tiles)))
    }
}

impl TileList {
    /// None yet, in a matrix of so many `rows`.
    fn new(rows: u32) -> Result<Self> {
        Ok(Self { starts: scratch::zeros(rows.div_ceil(SIDE) as usize + 1)?, list: Vec::new() })
    }

    /// A pattern's `dense` tiles in the so many `rows` along one `side` of it. Each has its own index for that of its mask.
    fn by_row(dense: &[Count], side: usize, rows: u32) -> Result<Self> {
        let place =
            |(tile, index): (&Count, u32)| ([tile.row, tile.column][side], [[tile.column, tile.row][side], index]);
        let (mut places, mut starts) =
            (scratch::collect(dense.len(), dense.iter().zip(0..).map(place))?, Self::new(rows)?.starts);
        places.sort_unstable();
        (0..).zip(&mut starts).for_each(|(row, start)| *start = places.partition_point(|place| place.0 < row) as u32);
        Ok(Self { starts, list: scratch::collect(places.len(), places.iter().map(|place| place.1))? })
    }

    /// Makes attention's masks from the `words` of those tiles' bitmaps, and has the tiles refer to them instead.
    fn give_masks(
        &mut self,
        analysis: &mut Analysis,
        words: &Table,
        is_transposed: bool,
        is_full: impl Fn(u32) -> bool,
    ) -> Result<Table> {
        let mut masked = vec![ListMasks::FULL];
        scratch::reserve(&mut masked, self.list.len())?;
        for [_, index] in &mut self.list {
            masked.extend(Some(*index).filter(|&tile| !is_full(tile)));
            *index = if is_full(*index) { 0 } else { masked.len() as u32 - 1 };
        }
        let masks = analysis.table("masks", (masked.len() * MASK_WORDS) as u64)?;
        let step = ListMasks {
            words: analysis.read(words),
            tiles: analysis.upload("tiles of masks", &masked)?.address(),
            masks: masks.address(),
            len: masked.len() as u32,
            is_transposed: is_transposed.into(),
        };
        // SAFETY: each index is that of a bitmap, and the table has room for its mask.
        unsafe { analysis.run(&step) }.map(|()| masks)
    }
}

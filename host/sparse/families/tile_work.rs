//! A pattern's dense tiles as the work of one launch, for attention or SpMM.

use warpweft_kernels::ops::sparse::segments::Segment;
use warpweft_kernels::ops::sparse::tile::TileWork;

use super::balance::MAX_CHAIN;
use crate::prelude::*;
use crate::sparse::problem::segments::Cut;
use crate::sparse::problem::tables::Tables;
use crate::sparse::problem::tiling::Tiling;

/// The most tiles in a segment. Past that, the drift of the tensor cores' sums shows in an f16 result.
pub(crate) const MOST_TILES: u32 = 256;

/// The part of a pattern that a tile kernel takes.
#[derive(Clone, Debug)]
pub(crate) struct Tiles {
    pub entry: &'static Entry,
    pub tiling: Arc<Tiling>,
    /// The blocks that take each segment: heads, or batches and slices.
    pub copies: u32,
    /// The most tiles in a segment.
    pub length: u32,
}

impl Tiles {
    /// None if one launch might not hold them.
    pub fn new(entry: &'static Entry, tiling: Arc<Tiling>, copies: u64, target: &Target) -> Option<Self> {
        let all = u64::from(tiling.counts()[0]).checked_mul(copies).filter(|&all| all <= Grid::MAX_BLOCKS.into())?;
        // A segment of more than half a block's share would hold the launch up at its end.
        let block_share = all / u64::from(entry.resident_blocks * target.multiprocessors);
        let length = (block_share / 2).clamp(8, MOST_TILES.into()) as u32;
        Some(Self { entry, tiling, copies: copies as u32, length })
    }

    /// The same and the `length` to cut the other entries to, unless their number of slots `fits`. Then both are at
    /// their longest, which is `most` for the tiles. Returns that number too.
    pub fn fitted(self, length: u32, most: u32, fits: impl Fn(u64) -> bool) -> Result<(Self, u32, u64)> {
        let slots = self.tiling.slots([self.length, length])?;
        if fits(slots) {
            return Ok((self, length, slots));
        }
        let slots = self.tiling.slots([most, MAX_CHAIN])?;
        Ok((Self { length: most, ..self }, MAX_CHAIN, slots))
    }

    /// The time of the launch's blocks, if a tile takes a multiprocessor so many `cycles`.
    pub fn busy_us(&self, cycles: f64, target: &Target) -> f64 {
        let count = self.tiling.counts()[0];
        let share = f64::from(count) * f64::from(self.copies) / f64::from(target.multiprocessors);
        share.max(f64::from(self.length.min(count))) * cycles / target.cycles_per_us
    }

    /// The launch's work and its grid, and the other entries in segments of at most `length`. The `tables` keep what the
    /// work reads, besides the bitmaps.
    pub fn cut(&self, length: u32, sides: [usize; 2], tables: &mut Tables) -> Result<(TileWork, Grid, Cut)> {
        let (of_tiles, cut) = self.tiling.cut([self.length, length])?;
        let count = of_tiles.segments.count::<Segment>() as u32;
        let work = TileWork {
            segments: tables.share(&of_tiles.segments),
            tiles: tables.share(&self.tiling.tiles),
            first_slots: tables.share(&of_tiles.first_slots),
            count: Divisor::new(count),
            sides: sides.map(|side| side as u32),
            padding: 0,
        };
        Ok((work, Grid::of(count * self.copies), cut))
    }
}

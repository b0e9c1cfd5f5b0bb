//! A block's tiles and their ranges of K, which producers and consumers each derive from the kernel's argument.

use super::params::Params;
use crate::gemm::mainloop::wgmma::consumer::KTiles;
use crate::gemm::mainloop::wgmma::{K_BLOCKS, ROW_BYTES};
use crate::gemm::scheduler::{BlockTiles, Tile};

/// A tile, and the A tiles of its split.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub tile: Tile,
    pub first_a_tile: u32,
    /// Their number, which may be 0.
    pub a_tiles: u32,
    /// The A tiles of one chunk of K, in this tile's phase.
    chunk_a_tiles: u32,
}

impl Work {
    /// Without its first so many A tiles.
    pub fn skipping(self, a_tiles: u32) -> Self {
        Self { first_a_tile: self.first_a_tile + a_tiles, a_tiles: self.a_tiles - a_tiles, ..self }
    }

    /// What the mainloop needs to know of it.
    pub fn k_tiles<'a>(&self, p: &'a Params) -> impl KTiles + 'a {
        ConvKTiles {
            p,
            in_segment: p.k_loop.segment_a_tiles.div_rem(self.first_a_tile).1,
            first_short: p.k_loop.last_chunk * self.chunk_a_tiles,
        }
    }
}

/// The work that this block has left.
pub(super) struct WorkQueue<'a> {
    p: &'a Params,
    columns: u32,
    pub tiles: BlockTiles,
}

impl<'a> WorkQueue<'a> {
    /// For tiles of so many `columns`.
    pub fn new(p: &'a Params, columns: u32) -> Self {
        Self { p, columns, tiles: BlockTiles::starting_at(p.clusters.first_tile(), p.blocks) }
    }

    pub fn is_empty(&self) -> bool {
        !self.tiles.are_left(&self.p.schedule)
    }

    pub fn take(&mut self) -> Option<Work> {
        (!self.is_empty()).then(|| self.take_next())
    }

    /// Takes the next if it is the `last` one, [moved down](Params::row_step). That takes a tenth of the instructions.
    pub fn take_below(&mut self, last: &Work) -> Option<Work> {
        (self.p.row_step != 0 && !self.is_empty()).then(|| {
            self.tiles.skip();
            let row = last.tile.row + self.p.row_step;
            Work { tile: Tile { row, row_in_phase: row, ..last.tile }, ..*last }
        })
    }

    /// The work that was taken last. Finding it again spares the registers that would hold it over the mainloop.
    pub fn last_taken(&self) -> Work {
        Self { tiles: self.tiles.put_back(&self.p.schedule), ..*self }.take_next()
    }

    fn take_next(&mut self) -> Work {
        let (p, k_loop, has_phases) = (self.p, &self.p.k_loop, self.p.window.has_phases != 0);
        let tile = self.tiles.take(&p.schedule, [p.tile_rows, self.columns], &p.destination.pixels, has_phases);
        let chunk_a_tiles = if has_phases {
            let [w, h, d] = p.window.taps_of(tile.remainders);
            p.operands.shared_taps.div_rem(w.count * h.count * d.count).0
        } else {
            k_loop.chunk_a_tiles
        };
        let all = k_loop.chunks * chunk_a_tiles;
        let each = k_loop.splits.div_rem(all + k_loop.splits.get() - 1).0;
        let first_a_tile = (tile.split * each).min(all);
        Work { tile, first_a_tile, a_tiles: (all - first_a_tile).min(each), chunk_a_tiles }
    }
}

struct ConvKTiles<'a> {
    p: &'a Params,
    /// The next A tile's index in its segment.
    in_segment: u32,
    /// The index in a segment of the first A tile of its last chunk, which may be short.
    first_short: u32,
}

impl KTiles for ConvKTiles<'_> {
    fn reuse(&self) -> [u32; 2] {
        [self.p.k_loop.k_tiles_per_a_tile, self.p.window.axes[0].dilation * ROW_BYTES]
    }

    fn next_k_blocks(&mut self) -> u32 {
        let (k_loop, index) = (&self.p.k_loop, self.in_segment);
        self.in_segment = if index + 1 == k_loop.segment_a_tiles.get() { 0 } else { index + 1 };
        if index >= self.first_short { k_loop.last_k_blocks } else { K_BLOCKS }
    }
}

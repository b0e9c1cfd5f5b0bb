//! The tile scheduler of every implicit GEMM: which block computes which tile.

use crate::gemm::epilogue::destination::{Column, Pixels};
use crate::prelude::*;

/// The order of tiles. From the innermost: the rows of a *swath*, columns, inner groups, phases, swaths, outer groups
/// and splits. Blocks take them round-robin.
///
/// A swath is a few row tiles, as in CUTLASS's threadblock swizzle. The blocks that run together then read the same
/// pixels and the same columns, and find them in L2.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    /// The tiles of all splits.
    pub tiles: u32,
    /// The length of K in one split, for kernels whose splits are equal: whole k-tiles.
    pub split_length: u32,
    /// The tiles of one outer group in one split.
    pub group_tiles: Divisor,
    /// The tiles of a whole swath.
    pub swath_tiles: Divisor,
    /// The number of whole swaths.
    pub swaths: u32,
    /// The row tiles of a whole swath, and of a shorter one after those.
    pub swath_rows: [Divisor; 2],
    /// The tiles across one group's columns.
    pub column_tiles: Divisor,
    /// The inner and the outer groups. One of the two counts is 1.
    pub groups: [Divisor; 2],
    /// The phases that one tile number stands for: 1 or, for [`BlockTiles`] only, all. Phases differ in length, and all
    /// of them together give every block the same work.
    pub tile_phases: u32,
    /// Along each axis, the remainder of the phase that goes first. If it has the most taps, short tiles come last.
    pub first_remainders: [u32; 3],
}

/// A rectangle of the GEMM, in one phase and one split.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// Its split of K.
    pub split: u32,
    /// The remainders of its phase.
    pub remainders: [u32; 3],
    /// The first row, among those of its phase.
    pub row_in_phase: u32,
    /// The first row, among those of all phases.
    pub row: u32,
    /// The first column.
    pub column: Column,
}

impl Schedule {
    /// Tile number `index`, whose `shape` is its rows and columns. Only a strided dgrad `has_phases`.
    pub fn tile(&self, index: u32, shape: [u32; 2], pixels: &Pixels, has_phases: bool) -> Tile {
        self.phase_of_tile([index, 0], shape, pixels, has_phases)
    }

    fn phase_of_tile(&self, [index, nth]: [u32; 2], shape: [u32; 2], pixels: &Pixels, has_phases: bool) -> Tile {
        let (outer, rest) = self.group_tiles.div_rem(index);
        let (split, outer_group) = self.groups[1].div_rem(outer);
        let (swath, rest) = self.swath_tiles.div_rem(rest);
        let (rest, row) = Divisor::select(swath < self.swaths, &self.swath_rows[0], &self.swath_rows[1]).div_rem(rest);
        let (rest, column) = self.column_tiles.div_rem(rest);
        let (phases_before, inner_group) = self.groups[0].div_rem(rest);

        let (mut remainders, mut phase) = (self.first_remainders, 0);
        if has_phases {
            let later = pixels.remainders(phases_before + nth);
            for i in (0..3).rev() {
                let (phases, remainder) = (pixels.phases[i].get(), remainders[i] + later[i]);
                remainders[i] = if remainder < phases { remainder } else { remainder - phases };
                phase = phase * phases + remainders[i];
            }
        }
        let row_in_phase = (swath * self.swath_rows[0].get() + row) * shape[0];
        let column = Column { group: inner_group + outer_group, index: column * shape[1] };
        Tile { split, remainders, row_in_phase, row: phase * pixels.phase_rows.get() + row_in_phase, column }
    }

    /// The start and the end of a tile's split of a K of this `length`.
    pub fn split_range(&self, tile: &Tile, length: u32) -> [u32; 2] {
        let start = tile.split * self.split_length;
        [start.min(length), (start + self.split_length).min(length)]
    }
}

/// The tiles of a persistent block, phase by phase.
#[derive(Clone, Copy, Debug)]
pub struct BlockTiles {
    index: u32,
    phase: u32,
    blocks: u32,
}

impl BlockTiles {
    /// Tile number `index` and those after it, in a grid of so many `blocks`.
    pub fn starting_at(index: u32, blocks: u32) -> Self {
        Self { index, phase: 0, blocks }
    }

    /// Whether any are left.
    pub fn are_left(&self, schedule: &Schedule) -> bool {
        self.index < schedule.tiles
    }

    /// Whether the last one taken was the last phase of its tile number.
    pub fn took_last_phase(&self) -> bool {
        self.phase == 0
    }

    /// The same tiles, with the last one that was taken put back.
    #[must_use]
    pub fn put_back(self, schedule: &Schedule) -> Self {
        match opaque(self.phase) {
            0 => Self { index: opaque(self.index) - self.blocks, phase: schedule.tile_phases - 1, ..self },
            phase => Self { index: opaque(self.index), phase: phase - 1, ..self },
        }
    }

    /// Passes over the next tile number.
    pub fn skip(&mut self) {
        self.index += self.blocks;
    }

    /// Takes the next, of which there is one. The arguments are those of [`Schedule::tile`].
    pub fn take(&mut self, schedule: &Schedule, shape: [u32; 2], pixels: &Pixels, has_phases: bool) -> Tile {
        let tile = schedule.phase_of_tile([self.index, self.phase], shape, pixels, has_phases);
        self.phase += 1;
        if self.phase == schedule.tile_phases {
            (self.index, self.phase) = (self.index + self.blocks, 0);
        }
        tile
    }
}

//! Where a block keeps its k-tiles, staging buffers and barriers.

use super::SPLITTING_WARPS;
use super::pipeline::{BARRIER_BYTES, Pipeline, Slot, Slots};
use crate::prelude::*;

/// The layout of shared memory: A slots, B slots, staging buffers, barriers. Offsets are in bytes from its start.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SharedLayout {
    /// The number of stages, and the bytes of each one's two barriers.
    pub stages: Slots,
    /// The slots for A tiles, each a multiple of 1024 bytes. If an A tile serves `n` k-tiles, there are at least
    /// `(stages - 1) / n`, rounded up, plus one.
    pub a_slots: Slots,
    /// The slots for B tiles: one for each stage or, if B is resident, for each k-tile of a tile.
    pub b_slots: Slots,
    /// The size of a B tile. For 3xTF32, its small halves follow it in its slot.
    pub b_bytes: u32,
    /// The offset of the first B slot.
    pub b_tiles: u32,
    /// The offset of the epilogue's staging buffers.
    pub staging: u32,
    /// The offset of the pipeline's first barrier.
    pub barriers: u32,
    /// The offset of the first barrier that copies complete on: the pipeline's, unless k-tiles are prepared.
    pub landing_barriers: u32,
    /// The producer warps that [prepare](super::prepare) each k-tile.
    pub preparing_warps: u32,
    /// How many of a block's first B tiles they transpose.
    pub transposed_b_tiles: u32,
    /// The size of it all.
    pub bytes: u32,
    /// Nonzero if each stage has one consumer, and zero if all cooperate.
    pub is_ping_pong: u32,
    /// Fills a kernel's argument up to the alignment of its tensor maps.
    pub unused: [u32; 2],
}

impl SharedLayout {
    /// The layout with so many `stages`, given the count and the size of the A tiles and of the B tiles.
    pub fn new(stages: u32, a: [u32; 2], b: [u32; 2], staging_bytes: u32, is_tf32x3: bool, is_ping_pong: bool) -> Self {
        let (copies, b_tiles) = (if is_tf32x3 { 2 } else { 1 }, a[0] * a[1]);
        let staging = b_tiles + copies * b[0] * b[1];
        let barriers = staging + staging_bytes;
        let layout = Self {
            stages: Slots::new(stages, BARRIER_BYTES),
            a_slots: Slots::new(a[0], a[1]),
            b_slots: Slots::new(b[0], copies * b[1]),
            b_bytes: b[1],
            b_tiles,
            staging,
            barriers,
            is_ping_pong: is_ping_pong.into(),
            ..Self::zeroed()
        };
        layout.prepared_by(if is_tf32x3 { SPLITTING_WARPS } else { 0 })
    }

    /// The same layout, with so many `warps` that prepare k-tiles, and the barriers that any wait for.
    #[must_use]
    pub fn prepared_by(self, warps: u32) -> Self {
        let pipeline_bytes = self.stages.count() * BARRIER_BYTES;
        let landing_barriers = self.barriers + if warps > 0 { pipeline_bytes } else { 0 };
        Self { landing_barriers, preparing_warps: warps, bytes: landing_barriers + pipeline_bytes, ..self }
    }

    /// The place of the block's k-tile that comes after so many `a_tiles` and `k_tiles`.
    pub fn cursor(&self, a_tiles: u32, k_tiles: u32) -> Cursor {
        Cursor {
            stage: Pipeline::at(Shared::base() + self.barriers, self.stages, k_tiles),
            a_slot: self.a_slots.at(a_tiles),
            b_slot: self.b_slots.at(k_tiles),
            b_tiles: self.b_tiles,
            landing_barriers: self.landing_barriers,
        }
    }
}

/// The barriers and the slots of one k-tile.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    /// Its stage of the pipeline.
    pub stage: Pipeline,
    a_slot: Slot,
    b_slot: Slot,
    b_tiles: u32,
    landing_barriers: u32,
}

impl Cursor {
    /// The stage whose full barrier its copies complete on.
    pub fn landing(&self) -> Pipeline {
        self.stage.beside(Shared::base() + self.landing_barriers)
    }

    /// The offset of its A tile in shared memory.
    pub fn a(&self) -> u32 {
        self.a_slot.offset
    }

    /// The offset of its B tile.
    pub fn b(&self) -> u32 {
        self.b_tiles + self.b_slot.offset
    }

    /// Moves to the next k-tile, with the same A tile.
    pub fn next_k_tile(&mut self) {
        self.stage.advance();
        self.b_slot.advance();
    }

    /// Moves to the next A tile.
    pub fn next_a_tile(&mut self) {
        self.a_slot.advance();
    }
}

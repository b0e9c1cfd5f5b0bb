//! The loader of wgrad, whose K runs over positions.
//!
//! A k-tile takes many copies, each with coordinates to compute, so the producer's warps share them round-robin. The
//! round goes on from one k-tile into the next.

use core::mem;

use super::ConvLoader;
use super::im2col::Im2colBox;
use super::params::Params;
use super::planes::{Planes, SLAB_BYTES, SLAB_CHANNELS};
use super::tiles::{Work, WorkQueue};
use crate::gemm::mainloop::wgmma::pipeline::arrive_as_warp;
use crate::gemm::mainloop::wgmma::{Cursor, ROW_BYTES};
use crate::gemm::scheduler::Tile;
use crate::instr::mbarrier::Mbarrier;
use crate::prelude::*;

impl ConvLoader<'_> {
    /// Loads every k-tile of the block's tiles.
    ///
    /// # Safety
    ///
    /// Collective over so many `warps` of each block, a power of two, once the pipeline is ready. `warp` is the caller's
    /// index among them.
    pub(super) unsafe fn load_wgrad(&self, mut cursor: Cursor, warp: u32, warps: u32) {
        let (p, operands, mut queue) = (self.p, &self.p.operands, WorkQueue::new(self.p, self.columns));
        let b_copies = if operands.mn_major[1] == 0 { 1 } else { self.columns.div_ceil(self.row_elements) };
        let (mut is_first, mut own_first) = (true, warp);

        while let Some(Work { tile, first_a_tile, a_tiles, .. }) = queue.take() {
            let copy_of = |row: u32| operands.shared_taps.div_rem((tile.row_in_phase + row) / self.row_elements).0;
            let first_copy = copy_of(0);
            let a_copies = if operands.mn_major[0] == 0 { 1 } else { copy_of(p.tile_rows - 1) - first_copy + 1 };
            let bytes = if warp == 0 { a_copies * operands.copy_bytes + p.layout.b_bytes } else { 0 };
            if mem::take(&mut is_first) {
                thread::wait_for_predecessor();
            }

            for index in first_a_tile..first_a_tile + a_tiles {
                let has_turn = own_first < a_copies + b_copies;
                let start = has_turn.then(|| KTileStart::new(p, index, self.row_elements));
                cursor.stage.wait_empty();
                if warp::elect_one() {
                    let (done, mut copy) = (cursor.landing().full(), own_first);
                    done.arrive_expecting(bytes);
                    if let Some(start) = start {
                        while copy < a_copies {
                            let to = Shared::base() + cursor.a() + copy * operands.copy_pitch;
                            self.load_input(&start, &tile, first_copy + copy, to, done);
                            copy += warps;
                        }
                        while copy < a_copies + b_copies {
                            let skip = (copy - a_copies) * self.row_elements;
                            self.load_gradient(
                                &start,
                                &tile,
                                skip,
                                Shared::base() + cursor.b() + skip * ROW_BYTES,
                                done,
                            );
                            copy += warps;
                        }
                    }
                }
                own_first = own_first.wrapping_sub(a_copies + b_copies) & (warps - 1);
                cursor.next_a_tile();
                cursor.next_k_tile();
            }
        }
    }

    /// Like [`Self::load_wgrad`], for gathered operands.
    ///
    /// # Safety
    ///
    /// The same, for any number of `warps`.
    pub(super) unsafe fn gather_wgrad(&self, mut cursor: Cursor, warp: u32, warps: u32) {
        let (p, mut queue) = (self.p, WorkQueue::new(self.p, self.columns));
        let ([input, gradient], a_slabs) = (&p.planes, p.tile_rows / SLAB_CHANNELS);
        let mut slab = warp;
        thread::wait_for_predecessor();
        while let Some(Work { tile, first_a_tile, a_tiles, .. }) = queue.take() {
            for index in first_a_tile..first_a_tile + a_tiles {
                let position = |planes: &Planes| {
                    digits(&p.operands.positions, index * self.row_elements + planes.lane_position(self.row_elements))
                };
                cursor.stage.wait_empty();
                while slab < a_slabs {
                    let row = tile.row_in_phase + slab * SLAB_CHANNELS;
                    let (offsets, channel) = self.tap_of(row / self.row_elements);
                    let (to, pixel) = (cursor.a() + slab * SLAB_BYTES, p.window.pixel(position(input), offsets));
                    input.gather(Shared::base() + to, pixel, tile.column.group, channel + row % self.row_elements);
                    slab += warps;
                }
                slab -= a_slabs;
                while slab < self.columns / SLAB_CHANNELS {
                    let (to, column) = (cursor.b() + slab * SLAB_BYTES, tile.column.after(slab * SLAB_CHANNELS));
                    gradient.gather(
                        Shared::base() + to,
                        bytemuck::cast(position(gradient)),
                        column.group,
                        column.index,
                    );
                    slab += warps;
                }
                slab -= self.columns / SLAB_CHANNELS;
                cp_async::hold(cursor.landing().full());
                warp::sync_warp();
                arrive_as_warp(cursor.landing().full());
                cursor.next_a_tile();
                cursor.next_k_tile();
            }
        }
    }

    /// For `copy` among all that cover A's rows: the pixels from a window's corner to its first tap, and its first channel.
    pub(super) fn tap_of(&self, copy: u32) -> ([u32; 3], u32) {
        let tap = digits(&self.p.operands.copies, copy);
        let offset = |i: usize| tap[i] * self.p.window.axes[i].dilation;
        ([offset(0), offset(1), offset(2)], tap[3] * self.row_elements)
    }

    /// Issues copy number `copy` among all that cover A's rows.
    ///
    /// # Safety
    ///
    /// `to` has room for the copy, which nothing accesses until `done`, which expects its bytes, has counted them.
    unsafe fn load_input(&self, start: &KTileStart, tile: &Tile, copy: u32, to: Shared, done: Mbarrier) {
        let (p, first_channel) = (self.p, tile.column.group * self.p.operands.group_channels[0]);
        if p.operands.mn_major[0] == 0 {
            return self.maps[0].load(to, done, start.tiled(p, first_channel + tile.row_in_phase));
        }
        let ((offsets, channel), corner) = (self.tap_of(copy), p.window.pixel(start.position, [0; 3]));
        Im2colBox { channel: first_channel + channel, corner, offsets }.load(self.maps[0], p.operands.rank, to, done);
    }

    /// Copies the B tile, or its box that starts `skip` columns into the tile.
    ///
    /// # Safety
    ///
    /// `to` has room for the copy, which nothing accesses until `done`, which expects its bytes, has counted them.
    unsafe fn load_gradient(&self, start: &KTileStart, tile: &Tile, skip: u32, to: Shared, done: Mbarrier) {
        let (operands, map) = (&self.p.operands, self.maps[1]);
        let channel = tile.column.group * operands.group_channels[1] + tile.column.index + skip;
        if operands.mn_major[1] == 0 {
            map.load(to, done, start.tiled(self.p, channel));
        } else {
            Im2colBox { channel, corner: bytemuck::cast(start.position), offsets: [0; 3] }.load(
                map,
                operands.rank,
                to,
                done,
            );
        }
    }
}

/// Where a k-tile's positions start.
pub(super) struct KTileStart {
    segment: u32,
    /// The first position, within the segment.
    skip: u32,
    /// The first position along the width, height, depth and images.
    pub position: [u32; 4],
}

impl KTileStart {
    /// For k-tile number `index`, of so many `positions`.
    pub fn new(p: &Params, index: u32, positions: u32) -> Self {
        let (segment, in_segment) = p.k_loop.segment_a_tiles.div_rem(index);
        Self::at(p, segment, in_segment * positions)
    }

    /// The same, so many `positions` further on.
    pub fn after(&self, p: &Params, positions: u32) -> Self {
        Self::at(p, self.segment, self.skip + positions)
    }

    fn at(p: &Params, segment: u32, skip: u32) -> Self {
        Self { segment, skip, position: digits(&p.operands.positions, segment * p.operands.segment_positions + skip) }
    }

    /// Its coordinates at a channel of a tiled map.
    pub fn tiled(&self, p: &Params, channel: u32) -> [i32; 4] {
        let (image, segment) = p.operands.image_segments.div_rem(self.segment);
        [self.skip as i32, segment as i32, channel as i32, image as i32]
    }
}

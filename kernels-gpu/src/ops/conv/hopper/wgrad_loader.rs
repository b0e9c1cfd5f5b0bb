//! The loader of wgrad, whose K runs over positions.
//!
//! A k-tile takes many copies, each with coordinates to compute, so the producer's warps share them round-robin.

use core::mem;

use super::ConvLoader;
use super::im2col::Im2colBox;
use super::params::Params;
use super::tiles::{Work, WorkQueue};
use crate::gemm::mainloop::wgmma::{Cursor, ROW_BYTES};
use crate::gemm::scheduler::Tile;
use crate::instr::{mbarrier::Mbarrier, shared::Shared, thread, warp};
use crate::tile::divisor::digits;

impl ConvLoader<'_> {
    /// Loads every k-tile of the block's tiles.
    ///
    /// # Safety
    ///
    /// Collective over so many `warps` of each block, once the pipeline is ready. `warp` is the caller's index among them.
    pub(super) unsafe fn load_wgrad(&self, mut cursor: Cursor, warp: u32, warps: u32) {
        let (p, operands, mut queue) = (self.p, &self.p.operands, WorkQueue::new(self.p, self.columns));
        let b_copies = if operands.mn_major[1] == 0 { 1 } else { self.columns.div_ceil(self.row_elements) };
        let mut is_first = true;

        while let Some(Work { tile, first_a_tile, a_tiles, .. }) = queue.take() {
            let copy_of = |row: u32| operands.shared_taps.div_rem((tile.row_in_phase + row) / self.row_elements).0;
            let first_copy = copy_of(0);
            let a_copies = if operands.mn_major[0] == 0 { 1 } else { copy_of(p.tile_rows - 1) - first_copy + 1 };
            let bytes = if warp == 0 { a_copies * operands.copy_bytes + p.layout.b_bytes } else { 0 };
            if mem::take(&mut is_first) {
                thread::wait_for_predecessor();
            }

            for index in first_a_tile..first_a_tile + a_tiles {
                let start = KTileStart::new(p, index, self.row_elements);
                cursor.stage.wait_empty();
                if warp::elect_one() {
                    let (done, mut copy) = (cursor.stage.full(), warp);
                    done.arrive_expecting(bytes);
                    while copy < a_copies {
                        let to = Shared::base() + cursor.a() + copy * operands.copy_pitch;
                        self.load_input(&start, &tile, first_copy + copy, to, done);
                        copy += warps;
                    }
                    // A B tile has no more boxes than there are warps.
                    if copy - a_copies < b_copies {
                        let skip = (copy - a_copies) * self.row_elements;
                        self.load_gradient(&start, &tile, skip, Shared::base() + cursor.b() + skip * ROW_BYTES, done);
                    }
                }
                cursor.next_a_tile();
                cursor.next_k_tile();
            }
        }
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
        let tap = digits(&p.operands.copies, copy);
        let channel = first_channel + tap[3] * self.row_elements;
        let mut at = Im2colBox { channel, corner: [start.position[3] as i32; 4], offsets: [0; 3] };
        for i in 0..3 {
            let axis = &p.window.axes[i];
            (at.corner[i], at.offsets[i]) = (axis.corner(start.position[i]), tap[i] * axis.dilation);
        }
        at.load(self.maps[0], p.operands.rank, to, done);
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
struct KTileStart {
    segment: u32,
    /// The first position, within the segment.
    skip: u32,
    /// The first position along the width, height, depth and images.
    position: [u32; 4],
}

impl KTileStart {
    /// For k-tile number `index`, of so many `positions`.
    fn new(p: &Params, index: u32, positions: u32) -> Self {
        let (segment, in_segment) = p.k_loop.segment_a_tiles.div_rem(index);
        let skip = in_segment * positions;
        Self { segment, skip, position: digits(&p.operands.positions, segment * p.operands.segment_positions + skip) }
    }

    /// Its coordinates at a channel of a tiled map.
    fn tiled(&self, p: &Params, channel: u32) -> [i32; 4] {
        let (image, segment) = p.operands.image_segments.div_rem(self.segment);
        [self.skip as i32, segment as i32, channel as i32, image as i32]
    }
}

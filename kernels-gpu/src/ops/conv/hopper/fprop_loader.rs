//! The loader of fprop and dgrad, whose K runs over channels and taps.
//!
//! One lane issues the copies, but the whole warp runs the loops, so that ptxas keeps their state in uniform registers.
//! A k-tile's dependent instructions take a warp longer than small tiles take to multiply, so several warps can take
//! turns. Each still waits for every stage and arrives at it, which keeps them within a pipeline's length of each other.

use core::{mem, num::NonZeroU32};

use super::ConvLoader;
use super::im2col::Im2colBox;
use super::params::Params;
use super::planes::{SLAB_BYTES, SLAB_CHANNELS};
use super::tiles::{Work, WorkQueue};
use crate::gemm::mainloop::wgmma::{Cursor, ROW_BYTES};
use crate::gemm::scheduler::Tile;
use crate::prelude::*;

impl ConvLoader<'_> {
    /// Loads every k-tile of the block's tiles. If A `IS_GATHERED`, all warps share each of its tiles.
    ///
    /// # Safety
    ///
    /// Collective over so many `warps` of each block, once the pipeline is ready. `warp` is the caller's index among them.
    pub(super) unsafe fn load_fprop<const IS_GATHERED: bool>(&self, mut cursor: Cursor, warp: u32, warps: u32) {
        let (p, mut queue) = (self.p, WorkQueue::new(self.p, self.columns));
        let is_mn_major = !self.is_quantized() && p.operands.mn_major[0] != 0;
        let a_bytes = if is_mn_major { p.layout.a_slots.size() } else { p.operands.copy_bytes };
        // It drops to 0 once a resident filter has been loaded.
        let (mut b_bytes, mut is_first) = (p.layout.b_bytes, true);
        let (mut slab, mut until_turn) = (warp, warp);

        while let Some(mut work) = queue.take() {
            work.first_a_tile = if self.has_splits { work.first_a_tile } else { 0 };
            let mut at = TapIterator::new(p, &work, self.row_elements);
            if mem::take(&mut is_first) {
                thread::wait_for_predecessor();
            }
            loop {
                for _ in 0..work.a_tiles {
                    for shared_tap in 0..if IS_GATHERED { 1 } else { p.k_loop.k_tiles_per_a_tile } {
                        cursor.stage.wait_empty();
                        let (done, has_turn) = (cursor.landing().full(), until_turn == 0);
                        let (has_a, has_b) = (has_turn && !IS_GATHERED && shared_tap == 0, has_turn && b_bytes > 0);
                        if IS_GATHERED {
                            slab = self.gather_a(&cursor, &work.tile, &at, slab, warps);
                            cp_async::hold(done);
                            warp::sync_warp();
                        }
                        if warp::elect_one() {
                            done.arrive_expecting(if has_a { a_bytes } else { 0 } + if has_b { b_bytes } else { 0 });
                            if has_a && is_mn_major {
                                self.load_pointwise_a(&cursor, &work.tile, at.channel);
                            } else if has_a {
                                let to = Shared::base() + cursor.a();
                                at.a_box(p, &work.tile).load(self.maps[0], p.operands.rank, to, done);
                            }
                            if has_b {
                                self.load_filter(&cursor, &work.tile, at.channel, at.tap(p, shared_tap));
                            }
                        }
                        until_turn = if has_turn { warps } else { until_turn } - 1;
                        cursor.next_k_tile();
                    }
                    cursor.next_a_tile();
                    at.advance(self.row_elements);
                }
                if p.operands.is_b_resident != 0 && queue.tiles.took_last_phase() {
                    b_bytes = 0;
                }
                let Some(below) = self.is_quantized().then(|| queue.take_below(&work)).flatten() else { break };
                (work, at) = (below, at.restarted(p, &below.tile));
            }
        }
    }

    /// Starts gathering this warp's slabs of an MN-major A tile, from `slab` on, and returns its first in the next.
    ///
    /// # Safety
    ///
    /// Collective over so many `warps`, and the cursor's A slot is free.
    unsafe fn gather_a(&self, cursor: &Cursor, tile: &Tile, at: &TapIterator, mut slab: u32, warps: u32) -> u32 {
        let (p, planes, box_slabs) = (self.p, &self.p.planes[0], self.row_elements / SLAB_CHANNELS);
        while slab < p.tile_rows / SLAB_CHANNELS {
            let row = slab / box_slabs * self.row_elements + planes.lane_position(self.row_elements);
            let pixel = p.window.pixel(digits(&p.operands.positions, tile.row_in_phase + row), at.offsets(p));
            let channel = at.channel + slab % box_slabs * SLAB_CHANNELS;
            planes.gather(Shared::base() + cursor.a() + slab * SLAB_BYTES, pixel, tile.column.group, channel);
            slab += warps;
        }
        slab - p.tile_rows / SLAB_CHANNELS
    }

    /// Copies an MN-major A tile from this `channel` on. A line of positions is whole boxes.
    ///
    /// # Safety
    ///
    /// The cursor's A slot is free, and its landing barrier expects these bytes.
    unsafe fn load_pointwise_a(&self, cursor: &Cursor, tile: &Tile, channel: u32) {
        let mut row = 0;
        while row < self.p.tile_rows {
            let (image, pixel) = self.p.operands.positions[0].div_rem(tile.row_in_phase + row);
            let at = [pixel as i32, tile.column.group as i32, channel as i32, image as i32];
            self.maps[0].load(Shared::base() + cursor.a() + row * ROW_BYTES, cursor.landing().full(), at);
            row += self.row_elements;
        }
    }

    /// Copies the B tile of one `tap`, from this `channel` on.
    ///
    /// # Safety
    ///
    /// The cursor's B slot is free, and its landing barrier expects these bytes.
    unsafe fn load_filter(&self, cursor: &Cursor, tile: &Tile, channel: u32, tap: i32) {
        let (to, done) = (Shared::base() + cursor.b(), cursor.landing().full());
        let [channel, column, group] = [channel as i32, tile.column.index as i32, tile.column.group as i32];
        if self.is_quantized() || self.p.operands.mn_major[1] == 0 {
            return self.maps[1].load(to, done, [channel, tap, column, group]);
        }
        for index in 0..self.columns.div_ceil(self.row_elements) {
            let skip = index * self.row_elements;
            self.maps[1].load(to + skip * ROW_BYTES, done, [column + skip as i32, tap, channel, group]);
        }
    }
}

/// The taps and channels of one A tile after another.
pub(super) struct TapIterator {
    /// The corner of the first position's window, and its image.
    corner: [i32; 4],
    /// The first channel, within the group.
    pub channel: u32,
    /// The A tile's index along the width, height and depth.
    index: [u32; 3],
    /// The phase's A tiles along each axis.
    counts: [u32; 3],
    /// The pixels from the corner to the phase's first tap.
    offsets: [u32; 3],
    /// That tap's index in the filter.
    first_tap: i32,
}

impl TapIterator {
    /// At the work's first A tile. A chunk has so many `channels`.
    pub fn new(p: &Params, work: &Work, channels: u32) -> Self {
        let position = digits(&p.operands.positions, work.tile.row_in_phase);
        let phase = p.window.taps_of(work.tile.remainders);
        let mut at = Self {
            corner: [position[3] as i32; 4],
            channel: 0,
            index: [0; 3],
            counts: [0; 3],
            offsets: [0; 3],
            first_tap: p.window.first_tap as i32,
        };
        for i in 0..3 {
            let (axis, taps) = (&p.window.axes[i], phase[i]);
            (at.corner[i], at.offsets[i]) = (axis.corner(position[i]), taps.offset);
            at.counts[i] = if i == 0 { p.operands.shared_taps.div_rem(taps.count).0 } else { taps.count };
            at.first_tap += taps.first as i32 * axis.tap_stride;
        }
        if work.first_a_tile > 0 {
            let mut rest = work.first_a_tile;
            for i in 0..3 {
                let count = NonZeroU32::new(at.counts[i]).unwrap_or(NonZeroU32::MIN);
                (rest, at.index[i]) = (rest / count, rest % count);
            }
            at.channel = rest * channels;
        }
        at
    }

    /// At the first A tile of another `tile` of the same phase.
    fn restarted(self, p: &Params, tile: &Tile) -> Self {
        let position = digits(&p.operands.positions, tile.row_in_phase);
        let corner = |i: usize| p.window.axes[i].corner(position[i]);
        Self { corner: [corner(0), corner(1), corner(2), position[3] as i32], channel: 0, index: [0; 3], ..self }
    }

    pub fn advance(&mut self, channels: u32) {
        let mut carry = true;
        for i in 0..3 {
            self.index[i] += u32::from(carry);
            carry = self.index[i] == self.counts[i];
            self.index[i] = if carry { 0 } else { self.index[i] };
        }
        self.channel += u32::from(carry) * channels;
    }

    /// The pixels from a window's corner to the A tile's tap.
    pub fn offsets(&self, p: &Params) -> [u32; 3] {
        let offset = |i: usize| self.offsets[i] + self.index[i] * p.window.axes[i].dilation;
        [offset(0), offset(1), offset(2)]
    }

    fn a_box(&self, p: &Params, tile: &Tile) -> Im2colBox {
        let channel = tile.column.group * p.operands.group_channels[0] + self.channel;
        Im2colBox { channel, corner: self.corner, offsets: self.offsets(p) }
    }

    /// The filter's index of one of the taps that share this A tile.
    pub fn tap(&self, p: &Params, shared_tap: u32) -> i32 {
        let mut tap = self.first_tap;
        for i in 0..3 {
            let (axis, index) = (&p.window.axes[i], self.index[i] + if i == 0 { shared_tap } else { 0 });
            tap += (index * axis.period.get()) as i32 * axis.tap_stride;
        }
        tap
    }
}

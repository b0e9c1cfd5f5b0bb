//! The thread that copies strips and panels into the ring.

use super::params::{Params, Tile, Tiles};
use super::{CHANNELS, ROW_BYTES};
use crate::instr::wgmma::Width;
use crate::instr::{mbarrier::Mbarrier, shared::Shared, tma::TensorMapRef};
use crate::pipeline::ring::{Ring, Slot};

/// Loads every step of the block's tiles.
///
/// # Safety
///
/// One thread of each block calls this, once the ring is ready in all blocks of the cluster.
#[inline(always)]
pub(super) unsafe fn run<W: Width>(p: &Params, input: TensorMapRef, filter: TensorMapRef) {
    let (base, buffers) = (Shared::base(), &p.buffers);
    let panel_bytes = W::COLUMNS * ROW_BYTES;
    let mut ring = Ring::at(base + buffers.barriers, buffers.stages, 0);
    let mut strip_slot = Slot::at(buffers.strip_slots, buffers.strip_slot_bytes, 0);
    let mut panel_slot = Slot::at(buffers.panel_slots, panel_bytes, 0);
    let mut tiles = Tiles::new(p);
    let clustered = p.schedule.cluster > 1;
    let share = tiles.rank * (W::COLUMNS / 2);
    let mut loads_panels = true;

    while tiles.are_left(p) {
        let tile = tiles.take(p, W::COLUMNS);
        let output_channel = p.destination.channel(tile.column) as u32 + share;
        let mut strip = Strip::first_of(p, &tile);
        for _ in 0..tile.strips {
            for step in 0..p.reduction.strip_steps {
                ring.acquire(u32::from(step == 0) * buffers.strip_bytes + u32::from(loads_panels) * panel_bytes);
                if step == 0 {
                    strip.load(p, input, base + strip_slot.offset, ring.full());
                }
                if loads_panels {
                    let to = base + buffers.panels + panel_slot.offset + share * ROW_BYTES;
                    let at = [strip.channel as i32, (strip.tap + step) as i32, output_channel as i32];
                    if clustered {
                        filter.multicast_3d(to, ring.full(), at, 0b11)
                    } else {
                        filter.load_3d(to, ring.full(), at)
                    }
                }
                panel_slot.advance();
                ring.advance();
            }
            strip_slot.advance();
            strip.advance(p);
        }
        loads_panels = buffers.resident == 0;
    }

    // The block must outlive the arrivals that its neighbour still owes it.
    if clustered {
        for _ in 0..buffers.stages.get() {
            ring.wait_empty();
            ring.advance();
        }
    }
}

/// A place in a tile's reduction.
struct Strip {
    /// The group's first channel, the corner of the first pixel's window, and its image.
    origin: [i32; 5],
    /// The first channel, within the group.
    channel: u32,
    /// The first tap that it serves, counted through the whole filter.
    tap: u32,
    /// Its index along the width, height and depth.
    index: [u32; 3],
}

impl Strip {
    #[inline(always)]
    fn first_of(p: &Params, tile: &Tile) -> Self {
        let (window, position) = (&p.window, p.destination.pixels.position(tile.row));
        let corner = |i: usize| (position[i] * window.stride[i]).wrapping_sub(window.padding[i]) as i32;
        let (spatial, block) = p.reduction.channel_blocks.div_rem(tile.first_strip);
        let (line, w) = window.strips[0].div_rem(spatial);
        let (d, h) = window.strips[1].div_rem(line);
        let first_channel = tile.column.group * p.reduction.group_inputs;
        Self {
            origin: [first_channel as i32, corner(0), corner(1), corner(2), position[3] as i32],
            channel: block * CHANNELS,
            tap: spatial * p.reduction.strip_steps,
            index: [w, h, d],
        }
    }

    #[inline(always)]
    fn advance(&mut self, p: &Params) {
        self.channel += CHANNELS;
        if self.channel < p.reduction.group_inputs {
            return;
        }
        self.channel = 0;
        self.tap += p.reduction.strip_steps;
        self.index[0] += 1;
        for i in 0..2 {
            if self.index[i] == p.window.strips[i].get() {
                self.index[i] = 0;
                self.index[i + 1] += 1;
            }
        }
    }

    /// # Safety
    ///
    /// As [`TensorMapRef::load_im2col_3d`].
    #[inline(always)]
    unsafe fn load(&self, p: &Params, input: TensorMapRef, to: Shared, done: Mbarrier) {
        let [first_channel, w, h, d, image] = self.origin;
        let channel = first_channel + self.channel as i32;
        let tap = |i: usize| (self.index[i] * p.window.dilation[i]) as u16;
        match p.window.rank {
            1 => input.load_im2col_3d(to, done, [channel, w, image], [tap(0)]),
            2 => input.load_im2col_4d(to, done, [channel, w, h, image], [tap(0), tap(1)]),
            _ => input.load_im2col_5d(to, done, [channel, w, h, d, image], [tap(0), tap(1), tap(2)]),
        }
    }
}

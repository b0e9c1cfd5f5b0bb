//! The warp that copies strips and panels into the ring.
//!
//! One lane issues the copies, but all of them run the loops, so that ptxas keeps their state in uniform registers.

use super::panel::{Panel, Step};
use super::params::{Params, Tile, Tiles};
use super::{CHANNELS, ROW_BYTES};
use crate::instr::wgmma::Width;
use crate::instr::{mbarrier::Mbarrier, shared::Shared, tma::TensorMapRef, warp};
use crate::pipeline::ring::{Ring, Slot};

/// Loads every step of the block's tiles.
///
/// # Safety
///
/// Collective over one warp of each block, once the ring is ready.
#[inline(always)]
pub(super) unsafe fn run<W: Width, P: Panel>(p: &Params, input: TensorMapRef, filter: TensorMapRef) {
    let (base, buffers) = (Shared::base(), &p.buffers);
    let panel_bytes = W::COLUMNS * ROW_BYTES;
    let mut ring = Ring::at(base + buffers.barriers, buffers.stages, 0);
    let mut strip_slot = Slot::at(buffers.strip_slots, buffers.strip_slot_bytes, 0);
    let mut panel_slot = Slot::at(buffers.panel_slots, panel_bytes, 0);
    let mut tiles = Tiles::new();
    // What a step copies of the filter.
    let mut streamed_bytes = panel_bytes;

    while tiles.are_left(p) {
        let tile = tiles.take(p, W::COLUMNS);
        let mut strip = Strip::first_of(p, &tile);
        for _ in 0..tile.strips {
            for step in 0..p.reduction.strip_steps {
                ring.wait_empty();
                if warp::elect_one() {
                    ring.full().arrive_expecting(if step == 0 { buffers.strip_bytes } else { 0 } + streamed_bytes);
                    if step == 0 {
                        strip.load(p, input, base + strip_slot.offset, ring.full());
                    }
                    if streamed_bytes > 0 {
                        let to = (base + buffers.panels + panel_slot.offset, ring.full());
                        P::load(
                            p,
                            filter,
                            to,
                            &tile,
                            W::COLUMNS,
                            Step { channel: strip.channel, tap: strip.tap + step },
                        );
                    }
                }
                panel_slot.advance();
                ring.advance();
            }
            strip_slot.advance();
            strip.advance(p);
        }
        if buffers.resident != 0 {
            streamed_bytes = 0;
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
        let (line, w) = window.strips[0].div_rem(tile.first_strip);
        let (plane, h) = window.strips[1].div_rem(line);
        let (block, d) = window.strips[2].div_rem(plane);
        let first_channel = tile.column.group * p.reduction.group_inputs;
        Self {
            origin: [first_channel as i32, corner(0), corner(1), corner(2), position[3] as i32],
            channel: block * CHANNELS,
            tap: ((d * window.strips[1].get() + h) * window.strips[0].get() + w) * p.reduction.strip_steps,
            index: [w, h, d],
        }
    }

    #[inline(always)]
    fn advance(&mut self, p: &Params) {
        self.tap += p.reduction.strip_steps;
        let mut carry = true;
        for i in 0..3 {
            self.index[i] += u32::from(carry);
            carry = self.index[i] == p.window.strips[i].get();
            self.index[i] = if carry { 0 } else { self.index[i] };
        }
        self.tap = if carry { 0 } else { self.tap };
        self.channel += u32::from(carry) * CHANNELS;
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

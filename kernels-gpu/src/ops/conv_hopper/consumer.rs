//! The warpgroups that multiply strips by panels, and drain the sums.

use core::marker::PhantomData;

use super::panel::Panel;
use super::params::{Params, Tile, Tiles};
use crate::instr::wgmma::{self, Accumulator, Descriptor, Width};
use crate::instr::{mbarrier::Mbarrier, shared::Shared};
use crate::pipeline::consumers::{GROUP_WARPS, ROW_BYTES, SLICES, Turns, arrive_as_warp, multiply_slices};
use crate::pipeline::drain::{BLOCK_ROWS, Drain, PATCH_BYTES, WARP_ROWS};
use crate::pipeline::ring::{Ring, Slot};
use crate::tile::element::Half;

/// The rows that a consumer with so many accumulators sums.
pub(super) const fn rows(blocks: usize) -> u32 {
    blocks as u32 * BLOCK_ROWS
}

/// Computes this consumer's share of the block's tiles.
///
/// # Safety
///
/// Collective over the consumers, once the ring is ready. `warp` is the caller's index.
#[inline(always)]
pub(super) unsafe fn run<T: Half, W: Width, P: Panel, const BLOCKS: usize, const CONSUMERS: u32>(
    p: &Params,
    warp: u32,
) {
    let mut turns = Turns::<CONSUMERS>::new(warp, p.schedule.take_turns != 0);
    let first_row = turns.above() * rows(BLOCKS);
    let patch = Shared::base() + p.buffers.patches + warp * PATCH_BYTES;
    let mut sums = [const { Accumulator::<W>::ZERO }; BLOCKS];
    let mut tiles = Tiles::new();
    let mut strips_before = 0;

    while tiles.are_left(p) {
        let tile = tiles.take(p, W::COLUMNS);
        if turns.is_mine() {
            let row = tile.row + first_row + warp % GROUP_WARPS * WARP_ROWS;
            let drain = Drain::<T, W, BLOCKS>::new(&p.destination, patch, row, tile.column);
            drain.prefetch_residual();
            turns.wait();
            let last_stage = MainLoop::<T, W, P>::run(p, &tile, strips_before, first_row, &mut sums);
            if tiles.are_left(p) {
                turns.pass();
            }
            wgmma::wait::<0>();
            arrive_as_warp(last_stage);
            drain.run(&mut sums, &p.partials, tile.part);
        }
        turns.advance();
        strips_before += tile.strips;
    }
}

/// A consumer's way through the steps of one tile.
struct MainLoop<'a, T, W, P> {
    p: &'a Params,
    ring: Ring,
    panel_slot: Slot,
    /// The barrier of the step before, which is still in flight.
    previous: Mbarrier,
    steps_issued: u32,
    types: PhantomData<(T, W, P)>,
}

impl<'a, T: Half, W: Width, P: Panel> MainLoop<'a, T, W, P> {
    /// Issues a tile's products, and releases each stage but the last, whose barrier it returns.
    ///
    /// # Safety
    ///
    /// Collective over the warpgroup. The block's earlier tiles have `strips_before` strips, all of which have landed.
    #[inline(always)]
    unsafe fn run(
        p: &'a Params,
        tile: &Tile,
        strips_before: u32,
        first_row: u32,
        sums: &mut [Accumulator<W>],
    ) -> Mbarrier {
        let (base, buffers, reduction) = (Shared::base(), &p.buffers, &p.reduction);
        let steps_before = strips_before * reduction.strip_steps;
        let ring = Ring::at(base + buffers.barriers, buffers.stages, steps_before);
        let panel_slot = Slot::at(buffers.panel_slots, W::COLUMNS * ROW_BYTES, steps_before);
        let mut this = Self { p, ring, panel_slot, previous: ring.empty(), steps_issued: 0, types: PhantomData };
        let mut strip_slot = Slot::at(buffers.strip_slots, buffers.strip_slot_bytes, strips_before);

        for index in tile.first_strip..tile.first_strip + tile.strips {
            let strip = Descriptor::swizzled_rows(base + first_row * ROW_BYTES).advanced(strip_slot.offset);
            match if index < reduction.first_of_last_block { SLICES } else { reduction.last_slices } {
                SLICES => this.multiply_strip::<SLICES>(strip, sums),
                3 => this.multiply_strip::<3>(strip, sums),
                2 => this.multiply_strip::<2>(strip, sums),
                _ => this.multiply_strip::<1>(strip, sums),
            }
            strip_slot.advance();
        }
        this.previous
    }

    /// Issues the steps that a strip serves, over the first `USED` slices of its channels.
    ///
    /// # Safety
    ///
    /// As [`Self::run`].
    #[inline(always)]
    unsafe fn multiply_strip<const USED: u32>(&mut self, mut strip: Descriptor, sums: &mut [Accumulator<W>]) {
        let p = self.p;
        let last = self.steps_issued + p.reduction.strip_steps;
        loop {
            let started = self.steps_issued > 0;
            let panel = |slice| P::slice(Shared::base() + p.buffers.panels, self.panel_slot.offset, slice);
            self.ring.wait_full();
            wgmma::fence();
            multiply_slices::<T, W, _, USED>(sums, strip, panel, started);
            wgmma::commit();
            // One step stays in flight, so the tensor cores never wait for this warp.
            wgmma::wait::<1>();
            if started {
                arrive_as_warp(self.previous);
            }
            self.previous = self.ring.empty();
            self.ring.advance();
            self.panel_slot.advance();
            strip = strip.advanced(p.window.dilation[0] * ROW_BYTES);
            self.steps_issued += 1;
            if self.steps_issued == last {
                break;
            }
        }
    }
}

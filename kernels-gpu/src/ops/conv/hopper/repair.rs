//! The terms of a tile's accumulators, read one by one from global memory to [repair](crate::gemm::mainloop::wgmma::repair)
//! them. The operands are f32, and each has its [`Planes`](super::planes::Planes).
//!
//! The accumulators leave few registers, so each iteration works all that it needs out again.

use super::ConvLoader;
use super::fprop_loader::TapIterator;
use super::tiles::Work;
use super::wgrad_loader::KTileStart;
use crate::gemm::mainloop::wgmma::repair::{SECOND_ROW, Sums};
use crate::prelude::*;

impl ConvLoader<'_> {
    /// Adds the terms of a split to the `sums` of a lane that starts at this `row` and `column` of the tile. `work` finds
    /// the tile and the split.
    ///
    /// # Safety
    ///
    /// Collective over the warp. The kernel may access global memory.
    pub(super) unsafe fn multiply_again(&self, work: impl Fn() -> Work, [row, column]: [u32; 2], sums: &mut Sums) {
        let (mut a_tile, mut term) = (0, 0);
        loop {
            let whole = work();
            if a_tile == whole.a_tiles {
                return;
            }
            let work = whole.skipping(a_tile);
            let place = [work.tile.row_in_phase + opaque(row), work.tile.column.index + opaque(column)];
            let (are_open, terms) = match self.is_wgrad() {
                true => (self.add_position(&work, term, place, sums), opaque(self.row_elements)),
                false => (self.add_tap(&work, term, place, sums), self.p.k_loop.k_tiles_per_a_tile),
            };
            if !are_open {
                return;
            }
            (a_tile, term) = if term + 1 == terms { (a_tile + 1, 0) } else { (a_tile, term + 1) };
        }
    }

    /// In fprop and dgrad, adds the channels under one of the taps that share the `work`'s first A tile. Tells whether the
    /// sums need more.
    ///
    /// # Safety
    ///
    /// As [`Self::multiply_again`], for a `row` of the phase and a `column` of the group.
    unsafe fn add_tap(&self, work: &Work, shared_tap: u32, [row, column]: [u32; 2], sums: &mut Sums) -> bool {
        let (p, [input, filter], group) = (self.p, &self.p.planes, work.tile.column.group);
        let at = TapIterator::new(p, work, self.row_elements);
        let (mut offsets, tap) = (at.offsets(p), at.tap(p, shared_tap));
        offsets[0] += shared_tap * p.window.axes[0].dilation;
        let of_row = |row: u32| input.locate(p.window.pixel(digits(&p.operands.positions, row), offsets), group);
        let of_column = |column: u32| filter.locate([tap, 0, 0, column as i32], group);
        let (upper, lower, left, right) =
            (of_row(row), of_row(row + SECOND_ROW), of_column(column), of_column(column + 1));
        for channel in at.channel..at.channel + opaque(self.row_elements) {
            let a = [input.load(upper, channel), input.load(lower, channel)];
            if !sums.add(a, [filter.load(left, channel), filter.load(right, channel)]) {
                return false;
            }
        }
        true
    }

    /// In wgrad, adds one `position` of the `work`'s first k-tile. Tells whether the sums need more.
    ///
    /// # Safety
    ///
    /// As [`Self::add_tap`].
    unsafe fn add_position(&self, work: &Work, position: u32, [row, column]: [u32; 2], sums: &mut Sums) -> bool {
        let (p, [input, gradient], group) = (self.p, &self.p.planes, work.tile.column.group);
        let at = KTileStart::new(p, work.first_a_tile, self.row_elements).after(p, position);
        let (copy, shared_tap) = p.operands.shared_taps.div_rem(row / self.row_elements);
        let (mut offsets, first_channel) = self.tap_of(copy);
        offsets[0] += shared_tap * p.window.axes[0].dilation;
        let (a, channel) =
            (input.locate(p.window.pixel(at.position, offsets), group), first_channel + row % self.row_elements);
        let [along, segment, _, image] = at.tiled(p, 0);
        let (tiled, is_tiled) = ([along, segment, 0, image], p.operands.mn_major[1] == 0);
        let b = gradient.locate(array::from_fn(|i| if is_tiled { tiled[i] } else { at.position[i] as i32 }), group);
        sums.add(
            [input.load(a, channel), input.load(a, channel + SECOND_ROW)],
            [gradient.load(b, column), gradient.load(b, column + 1)],
        )
    }
}

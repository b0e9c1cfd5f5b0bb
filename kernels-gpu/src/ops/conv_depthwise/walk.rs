//! Which thread has which stripe, and which taps and pixels it meets.
//!
//! Stripes lie in the *striped* tensor, which is the result or, for a filter's gradient, the output's gradient.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::instr::global::Global;
use crate::pipeline::window::{self, Taps};
use crate::tile::divisor::Divisor;

/// One spatial axis.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The window along it, with the filter's step in bytes.
    pub window: window::Axis,
    /// The window's dilation again.
    pub dilation: Divisor,
    /// The windowed operand's size.
    pub pixels: u32,
    /// Its stride in bytes.
    pub pixel_step: i32,
    /// The striped tensor's size.
    pub size: u32,
    /// Its stride in elements.
    pub step: u32,
}

/// The stripes of one channel of one image.
///
/// The first `hop` stripes start at neighbouring coordinates, their *residues*, and interleave. So do the next `hop`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    /// The stripes' axis, and then the others.
    pub axes: [Axis; 3],
    /// The radices of a stripe's index, innermost first: the second axis and the residues, in either order, then the
    /// stripes of one residue, and the third axis.
    pub radices: [Divisor; 4],
    /// Nonzero if the residues are innermost.
    pub residues_first: u32,
    /// The coordinates from one position of a stripe to the next.
    pub hop: Divisor,
    /// The same in bytes.
    pub hop_step: i32,
    /// The pixels from one slot to the next.
    pub pitch: Divisor,
    /// The same in bytes.
    pub pitch_step: i32,
    /// The taps from one of a chunk's to the next, which is the pitch over the dilation. Where that is no whole
    /// number, or too many, it is all the taps, and each is a chunk.
    pub tap_hop: u32,
    /// Nonzero if some axis has several phases.
    pub has_phases: u32,
}

/// The taps along one axis that meet a position.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    /// The pixel under the first, which may be padding.
    pub pixel: i32,
    /// The bytes from the window's first tap in the filter to the first of these.
    pub filter_offset: i32,
    pub count: u32,
}

impl Walk {
    /// The coordinates at which a stripe of this `length` starts, and what is left of its `index`.
    pub(super) fn locate(&self, index: u32, length: usize) -> ([u32; 3], u32) {
        let (rest, first) = self.radices[0].div_rem(index);
        let (rest, second) = self.radices[1].div_rem(rest);
        let (rest, stripe) = self.radices[2].div_rem(rest);
        let (rest, third) = self.radices[3].div_rem(rest);
        let (residue, second) = if self.residues_first != 0 { (first, second) } else { (second, first) };
        ([stripe * length as u32 * self.hop.get() + residue, second, third], rest)
    }

    /// The elements from an image's first to these coordinates of the striped tensor.
    pub(super) fn offset(&self, coordinates: [u32; 3]) -> u64 {
        let along = |i: usize| u64::from(coordinates[i]) * u64::from(self.axes[i].step);
        along(0) + along(1) + along(2)
    }

    /// The positions that lie in the tensor, of an endless stripe from this coordinate on.
    pub(super) fn positions_from(&self, coordinate: u32) -> u32 {
        inside(coordinate as i32, &self.hop, self.axes[0].size).end
    }

    /// A bit for each slot that is no padding, given the first one's pixel.
    pub(super) fn slot_mask(&self, pixel: i32) -> u32 {
        let Range { start, end } = inside(pixel, &self.pitch, self.axes[0].pixels);
        (1 << end.min(31)) - (1 << start.min(31))
    }

    /// The address of these pixels of an image, which may lie outside it.
    pub(super) fn pixel<T: Pod>(&self, image: Global<T>, pixels: [i32; 3]) -> Global<T> {
        let [a, b, c] = &self.axes;
        image.stepped(pixels[0], a.pixel_step).stepped(pixels[1], b.pixel_step).stepped(pixels[2], c.pixel_step)
    }
}

impl Axis {
    /// The bytes from one of a phase's taps to the next.
    pub(super) fn filter_step(&self) -> i32 {
        self.window.tap_step.wrapping_mul(self.window.period.get() as i32)
    }

    /// All the taps that meet a coordinate of the striped tensor.
    pub(super) fn reach(&self, coordinate: u32, has_phases: bool) -> Reach {
        let window = &self.window;
        let (position, taps) = if has_phases {
            let (position, remainder) = window.phases.div_rem(coordinate);
            (position, window.taps_of(remainder))
        } else {
            (coordinate, Taps { first: 0, count: window.taps, offset: 0 })
        };
        Reach {
            pixel: window.corner(position) + taps.offset as i32,
            filter_offset: taps.first as i32 * window.tap_step,
            count: taps.count,
        }
    }

    /// The same taps, without those that lie on padding.
    pub(super) fn clip(&self, reach: Reach) -> Reach {
        let Range { start, end } = inside(reach.pixel, &self.dilation, self.pixels);
        Reach {
            pixel: reach.pixel + (start * self.dilation.get()) as i32,
            filter_offset: reach.filter_offset.wrapping_add(self.filter_step().wrapping_mul(start as i32)),
            count: end.min(reach.count).saturating_sub(start),
        }
    }
}

/// The `i` for which `first + i × pitch` lies in `0..size`.
fn inside(first: i32, pitch: &Divisor, size: u32) -> Range<u32> {
    let steps_to = |end: i32| pitch.div_rem((end - first).max(0) as u32 + pitch.get() - 1).0;
    steps_to(0)..steps_to(size as i32)
}

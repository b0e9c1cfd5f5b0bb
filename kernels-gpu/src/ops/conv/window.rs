//! Which pixels of an operand a position's window covers, and which of the filter's taps they meet.
//!
//! In fprop and wgrad the window slides over the input. In dgrad it slides over the output's gradient, with the taps
//! reversed. There a stride of `s` leaves each [phase](crate::gemm::epilogue::destination::Pixels) the taps `u` for
//! which `remainder + u × dilation − skew` is a multiple of `s`. They are evenly spaced, so each phase is a dense
//! convolution at stride 1.

use crate::prelude::*;

/// The window along the width, height and depth.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    /// Each axis.
    pub axes: [Axis; 3],
    /// The index in the filter of the window's first tap.
    pub first_tap: u32,
    /// Nonzero if some axis has several phases.
    pub has_phases: u32,
}

impl Window {
    /// The taps along each axis of the phase with these remainders.
    pub fn taps_of(&self, remainders: [u32; 3]) -> [Taps; 3] {
        let all = |i: usize| Taps { first: 0, count: self.axes[i].taps, offset: 0 };
        let some = |i: usize| self.axes[i].taps_of(remainders[i]);
        if self.has_phases == 0 { [all(0), all(1), all(2)] } else { [some(0), some(1), some(2)] }
    }

    /// The pixel that lies so many `offsets` from the corner of a `position`'s window. The last of each is the image.
    pub fn pixel(&self, position: [u32; 4], offsets: [u32; 3]) -> [i32; 4] {
        let along = |i: usize| self.axes[i].corner(position[i]).wrapping_add_unsigned(offsets[i]);
        [along(0), along(1), along(2), position[3] as i32]
    }
}

/// One spatial axis. Tap `j` of a phase's [`Taps`] lies on pixel `corner(position) + offset + j × dilation`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    /// The corner of the first position's window.
    pub lower: i32,
    /// The pixels from one position's window to the next.
    pub stride: u32,
    /// The pixels from one of a phase's taps to the next.
    pub dilation: u32,
    /// The taps of all phases.
    pub taps: u32,
    /// The change in the filter's index from one tap to the next, which is negative if they are reversed.
    pub tap_stride: i32,
    /// The number of phases, at most 2¹⁵. The fields below matter only if there are several.
    pub phases: Divisor,
    /// The greatest common divisor of the number of phases and the convolution's dilation.
    pub common: Divisor,
    /// The taps from one of a phase's to the next: `phases / common`.
    pub period: Divisor,
    /// The inverse of `dilation`, modulo the period.
    pub inverse: u32,
    /// The remainder of the phase that has the first tap.
    pub skew: u32,
}

/// The taps of one phase along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taps {
    /// The index of the first tap. The others follow at intervals of [`Axis::period`].
    pub first: u32,
    /// The number of taps, which may be 0.
    pub count: u32,
    /// The pixels from the window's corner to the first tap.
    pub offset: u32,
}

impl Axis {
    /// The corner of a position's window.
    pub fn corner(&self, position: u32) -> i32 {
        self.lower.wrapping_add_unsigned(position.wrapping_mul(self.stride))
    }

    /// The taps of the phase with this remainder.
    pub fn taps_of(&self, remainder: u32) -> Taps {
        let shortfall = self.skew + if remainder > self.skew { self.phases.get() } else { 0 } - remainder;
        let (multiple, excess) = self.common.div_rem(shortfall);
        let first = self.period.div_rem(multiple * self.inverse).1;
        if excess != 0 || first >= self.taps {
            return Taps { first: 0, count: 0, offset: 0 };
        }
        Taps {
            first,
            count: self.period.div_rem(self.taps - 1 - first).0 + 1,
            offset: self.phases.div_rem(remainder + first * self.dilation * self.common.get() - self.skew).0,
        }
    }
}

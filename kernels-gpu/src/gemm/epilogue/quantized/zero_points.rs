//! Zero points, which the tensor cores know nothing of.
//!
//! Padding holds the input's zero point `a`, and so adds nothing. With a filter's zero point `b`, and with sums over the
//! taps that meet the input, `Σ (x − a)(w − b) = Σ x w − a Σ w − b Σ (x − a)`. The tensor cores compute the first term,
//! on padding of zeros, and launches before them the other two sums. That of the filter is the same for all pixels whose
//! windows have the same taps inside the input, which form a *class*.

use crate::prelude::*;

/// The zero points of the two operands, each in the range of its type.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ZeroPoints {
    /// The filter's for each output channel, in the filter's type, or null.
    pub channels: Global<u8>,
    /// The input's.
    pub input: i32,
    /// The filter's, unless each channel has its own.
    pub filter: i32,
}

impl ZeroPoints {
    /// The filter's zero point for an output `channel`.
    ///
    /// # Safety
    ///
    /// The output has that channel.
    pub unsafe fn of_filter(&self, is_unsigned: bool, channel: u64) -> i32 {
        let mut words = [self.filter as u32; 4];
        self.channels.offset(channel).load_words_if((!self.channels.is_null()).into(), 1, &mut words);
        integer(is_unsigned, words[0] as u8)
    }
}

/// The value of an i8 or a u8.
pub fn integer(is_unsigned: bool, byte: u8) -> i32 {
    if is_unsigned { byte.into() } else { byte.cast_signed().into() }
}

/// The entries after the last of [`Corrections::filter_sums`] that a tile's dropped columns may read.
pub const SLACK_ENTRIES: u32 = 256;

/// The sums that zero points take from those of the tensor cores. All zeros take nothing. Each has under 2³¹ entries.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Corrections {
    /// `a Σ w` by class and output channel, with [slack](SLACK_ENTRIES), or null.
    pub filter_sums: Global<i32>,
    /// `Σ (x − a)` by output pixel and group, or null. With these, the GEMM's groups are the convolution's.
    pub window_sums: Global<i32>,
    /// The output's width, height and depth.
    pub sizes: [Divisor; 3],
    /// The classes along each.
    pub classes: [Classes; 3],
    /// The number of groups.
    pub groups: u32,
    /// The output channels of all groups.
    pub channels: u32,
    /// Fills the size up to a multiple of 16 bytes.
    pub unused: [u32; 3],
}

impl Corrections {
    /// The class of an output pixel, given its number among those of all images.
    pub fn class(&self, pixel: u32) -> u32 {
        let (position, mut class) = (digits(&self.sizes, pixel), 0);
        for i in (0..3).rev() {
            class = class * self.classes[i].count + self.classes[i].of(position[i]);
        }
        class
    }
}

/// The classes along one axis: one for each position before the interior, one for each of the interior's phases, and one
/// for each position after it. The interior has every phase, or starts past the axis's end.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Classes {
    /// The interior's first position, and the one after its last.
    pub interior: [u32; 2],
    /// The stride of a transposed convolution, and otherwise 1.
    pub phases: Divisor,
    /// The number of classes.
    pub count: u32,
}

impl Classes {
    /// The class of a position.
    pub fn of(&self, position: u32) -> u32 {
        let [start, end] = self.interior;
        let in_interior = self.phases.div_rem(position.saturating_sub(start)).1;
        if position >= end { position - end + start + self.phases.get() } else { position.min(start) + in_interior }
    }

    /// A position of a class.
    pub fn position(&self, class: u32) -> u32 {
        let after = self.interior[0] + self.phases.get();
        if class < after { class } else { class - after + self.interior[1] }
    }
}

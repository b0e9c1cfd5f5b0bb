//! Depthwise convolution on the FMA units. It takes wider groups too, one channel at a time.
//!
//! A *thread tile* is evenly spaced positions along one axis, of one channel or of a vector of them. Taps that lie as
//! far apart as those positions' windows do meet the same pixels, shifted by one. So a thread loads a *filter tile* of
//! such taps and the *input tile* under it into registers, and uses each pixel for every tap. Lanes run along whatever
//! is contiguous in memory, and find the pixels that they share in L1.
//!
//! Only the tiles' lengths are compiled in. Strides, dilations, longer filters and the other axes are loops over filter
//! tiles. A thread tile of one position shares no pixels, so its filter tile is neighbouring taps at any stride. That
//! suits long strides, and problems with too few results to fill the device with longer thread tiles.
//!
//! | Module | Job |
//! |---|---|
//! | [`thread_map`] | Which thread has which tile, and which taps and pixels that meets |
//! | `vectors` | A tile's values in registers |
//! | [`fprop`], [`wgrad`] | The kernels. The first also computes dgrad |

pub mod fprop;
pub mod thread_map;
mod vectors;
pub mod wgrad;

use crate::prelude::*;

/// Threads in a block.
pub const THREADS: u32 = 128;

/// What the planner knows of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The operands' type.
    pub dtype: DType,
    /// The channels of a thread tile. If there are several, each is a group of its own, and they form one vector.
    pub channels: u32,
    /// The positions of a thread tile.
    pub positions: u32,
    /// The taps of a filter tile.
    pub taps: u32,
    /// The filter tiles that a thread of wgrad accumulates. It is 0 in fprop and dgrad.
    pub filter_tiles: u32,
    /// Whether it accumulates in two levels, and so takes a window of any size.
    pub is_two_level: bool,
    /// Whether it stands in for a bf16 kernel that needs `sm_80`, and rounds with integer instructions instead.
    pub is_stand_in: bool,
}

impl Spec {
    /// The pixels of an input tile.
    pub const fn pixels(&self) -> u32 {
        self.positions + self.taps - 1
    }

    /// Whether it computes the filter's gradient.
    pub const fn is_wgrad(&self) -> bool {
        self.filter_tiles > 0
    }

    /// Rounding to bf16 takes several instructions before `sm_80`. Only the stand-ins, the two-level kernels and wgrad,
    /// which rounds few results, spend those.
    const fn tier(&self) -> Tier {
        if matches!(self.dtype, DType::Bf16) && !self.is_wgrad() && !self.is_two_level && !self.is_stand_in {
            Tier::Sm80
        } else {
            Tier::Sm70
        }
    }

    /// The blocks that fit a multiprocessor's registers, given a thread's three tiles and its addresses.
    const fn resident_blocks(&self) -> u32 {
        let for_addresses = match (self.channels, self.positions) {
            // The compiler keeps the offset of each pixel and each tap.
            (1, 1) => 46 + 2 * (self.pixels() + self.taps),
            (1, _) => 46,
            _ => 42,
        };
        let taps = self.taps * if self.is_wgrad() { self.filter_tiles } else { 1 };
        let positions = self.positions * if self.is_two_level { 3 } else { 1 };
        REGISTERS / THREADS / ((positions + self.pixels() + taps) * self.channels + for_addresses)
    }
}

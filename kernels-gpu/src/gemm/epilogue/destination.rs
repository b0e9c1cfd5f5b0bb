//! Where the rows and columns of an implicit GEMM go: to the pixels and channels of a result.

use super::fusion::{Epilogue, Place};
use crate::prelude::*;

/// The pixels of a result, as the rows of a GEMM. There are fewer than 2³¹ rows.
///
/// Rows go along lines of pixels, then the height, the depth and the images. A line may be longer than the result is
/// wide, and the extra rows are computed and dropped.
///
/// A strided dgrad covers them once for each *phase*: the pixels whose coordinates leave the same remainders
/// when divided by the stride. They all have the same taps.
///
/// Wgrad's rows are weights, and reuse these fields: a line is one box of input channels, the height and the depth count
/// taps, and each "image" is the next box of channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pixels {
    /// The length of a line, the height and the depth of one phase.
    pub extents: [Divisor; 3],
    /// The phases along the width, height and depth.
    pub phases: [Divisor; 3],
    /// The rows from one phase to the next, a multiple of a tile's.
    pub phase_rows: Divisor,
    /// The rows of one phase.
    pub rows: u32,
    /// The result's width, height and depth.
    pub sizes: [u32; 3],
    /// How far each image starts along the width, when that is checked: wgrad's box, or 0.
    pub image_width: u32,
}

impl Pixels {
    /// The position along the width, height, depth and images of a row of one phase.
    pub fn position(&self, row: u32) -> [u32; 4] {
        digits(&self.extents, row)
    }

    /// The remainders of a phase along the width, height and depth.
    pub fn remainders(&self, phase: u32) -> [u32; 3] {
        let (rest, w) = self.phases[0].div_rem(phase);
        let (d, h) = self.phases[1].div_rem(rest);
        [w, h, d]
    }
}

/// The elements from the start of the result to a row's pixel, unless the row is dropped.
#[derive(Clone, Copy, Debug)]
pub struct RowOffset(pub u64);

impl RowOffset {
    /// A row without a pixel.
    pub const DROPPED: Self = Self(u64::MAX);

    /// Whether the row has a pixel.
    pub fn is_kept(self) -> bool {
        self.0 as i64 >= 0
    }
}

/// A column of a GEMM.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// The group that it belongs to.
    pub group: u32,
    /// Its index in that group.
    pub index: u32,
}

impl Column {
    /// The column `count` further on.
    #[must_use]
    pub fn after(self, count: u32) -> Self {
        Self { index: self.index + count, ..self }
    }
}

/// The direction, if any, in which a GEMM's results can be stored as aligned vectors. The result then spans fewer than
/// 2³² − 1 of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Vectors(u32);

impl Vectors {
    /// Elements are stored one by one.
    pub const NONE: Self = Self(0);
    /// From each multiple of [`VECTOR`](super::fusion::VECTOR) on, so many columns, and at least 16 bytes, are
    /// contiguous, aligned to 16 bytes, and kept or dropped together.
    pub const OF_COLUMNS: Self = Self(1);
    /// Each 16 bytes of rows or, for the quantized epilogue, each four rows, are contiguous, aligned, and kept or dropped
    /// together.
    pub const OF_ROWS: Self = Self(2);
    /// As [`Self::OF_COLUMNS`], but for four columns that are aligned to their size. Only the
    /// [quantized](super::quantized) epilogue gets this.
    pub const OF_FOUR_COLUMNS: Self = Self(3);
}

/// Which channel each of a result's columns belongs to, for the bias. A dgrad whose windows do not overlap may have a
/// column for each tap of each channel. Its columns then go by inner channels, by taps and, outermost, by outer channels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Channels {
    inner: Divisor,
    /// The columns from one outer channel to the next.
    period: Divisor,
}

impl Channels {
    /// A column for each channel.
    pub const COLUMNS: Self = Self::of_taps(1, 1);

    /// Columns for so many `taps` of each set of `inner` channels.
    pub const fn of_taps(inner: u32, taps: u32) -> Self {
        Self { inner: Divisor::new(inner), period: Divisor::new(inner * taps) }
    }

    /// The channel of a column, counted over all groups.
    pub fn of(&self, column: u32) -> u32 {
        self.period.div_rem(column).0 * self.inner.get() + self.inner.div_rem(column).1
    }
}

/// A result, and the epilogue on the way to it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Destination {
    /// The operands and factors.
    pub epilogue: Epilogue,
    /// The result's strides along the width, height, depth and images.
    pub pixel_strides: [u64; 4],
    /// Its stride from one column to the next.
    pub channel_stride: u64,
    /// Which row is which pixel.
    pub pixels: Pixels,
    /// Which column is which channel.
    pub channels: Channels,
    /// The columns of a group.
    pub group_outputs: u32,
    /// What is contiguous.
    pub vectors: Vectors,
    /// Nonzero if the epilogue changes nothing.
    pub plain: u32,
    /// Nonzero if it takes the GEMM as it is, column by column. Every row of every tile is then kept.
    pub is_matrix: u32,
}

impl Destination {
    /// Where a row goes.
    pub fn row_offset(&self, row: u32) -> RowOffset {
        if self.is_matrix != 0 {
            return RowOffset(row.into());
        }
        let pixels = &self.pixels;
        let (phase, row) = pixels.phase_rows.div_rem(row);
        let (position, remainders) = (pixels.position(row), pixels.remainders(phase));
        let mut offset = u64::from(position[3]).wrapping_mul(self.pixel_strides[3]);
        let mut kept = row < pixels.rows;
        for i in 0..3 {
            let coordinate = position[i] * pixels.phases[i].get() + remainders[i];
            kept &= coordinate + if i == 0 { position[3] * pixels.image_width } else { 0 } < pixels.sizes[i];
            offset = offset.wrapping_add(u64::from(coordinate).wrapping_mul(self.pixel_strides[i]));
        }
        if kept { RowOffset(offset) } else { RowOffset::DROPPED }
    }

    /// A column's channel in the result.
    pub fn channel(&self, column: Column) -> u64 {
        u64::from(column.group * self.group_outputs + column.index)
    }

    /// A column's index in a tensor that has an element for each channel. Past the group's last column it is arbitrary.
    pub fn bias_index(&self, column: Column) -> u64 {
        self.channels.of(self.channel(column) as u32 & Divisor::MAX).into()
    }

    /// Where an accumulator goes, unless it is dropped.
    pub fn place(&self, row: RowOffset, column: Column) -> Option<Place> {
        let offset = row.0.wrapping_add(self.channel(column).wrapping_mul(self.channel_stride));
        let channel = self.bias_index(column);
        (row.is_kept() & (column.index < self.group_outputs)).then_some(Place { offset, channel })
    }
}

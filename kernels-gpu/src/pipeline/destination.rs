//! Where the rows and columns of an implicit matrix product go: pixels and channels of the output, or partial sums.

use bytemuck::{Pod, Zeroable};

use super::epilogue::{Addends, Epilogue, Place, VECTOR};
use crate::instr::global::Global;
use crate::tile::{divisor::Divisor, element::Half};

/// The pixels of an output, as the rows of a product. There are fewer than 2³¹ rows.
///
/// Rows walk lines of pixels, and a line may be longer than the output is wide. The extra rows are computed and
/// dropped.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pixels {
    /// The length of a line, the height and the depth.
    pub extents: [Divisor; 3],
    /// The output's width.
    pub width: u32,
    /// The rows of all images.
    pub rows: u32,
}

impl Pixels {
    /// A row's position along the width, height, depth and images.
    #[inline(always)]
    pub fn position(&self, row: u32) -> [u32; 4] {
        let (line, w) = self.extents[0].div_rem(row);
        let (plane, h) = self.extents[1].div_rem(line);
        let (image, d) = self.extents[2].div_rem(plane);
        [w, h, d, image]
    }
}

/// The elements from the start of the output to a row's pixel, unless the row is dropped.
#[derive(Clone, Copy, Debug)]
pub struct RowOffset(pub u64);

impl RowOffset {
    const DROPPED: Self = Self(u64::MAX);

    /// Whether the row has a pixel.
    #[inline(always)]
    pub fn is_kept(self) -> bool {
        self.0 as i64 >= 0
    }
}

/// The first of [`VECTOR`] columns of a product.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// The group that it belongs to.
    pub group: u32,
    /// Its index in that group, a multiple of [`VECTOR`].
    pub index: u32,
}

/// An output tensor, and the epilogue on the way to it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Destination {
    /// The operands and factors.
    pub epilogue: Epilogue,
    /// The output's strides along the width, height, depth and images.
    pub pixel_steps: [u64; 4],
    /// Its stride along channels.
    pub channel_step: u64,
    /// Which row is which pixel.
    pub pixels: Pixels,
    /// The output channels in a group.
    pub group_outputs: u32,
    /// Nonzero if every [`Column`] is a whole vector, contiguous and aligned to 16 bytes in each of the operands.
    pub vectors: u32,
    /// Nonzero if, besides, the epilogue changes nothing.
    pub plain: u32,
}

impl Destination {
    /// Where a row goes.
    #[inline(always)]
    pub fn row_offset(&self, row: u32) -> RowOffset {
        let position = self.pixels.position(row);
        let mut offset = 0u64;
        for i in 0..4 {
            offset = offset.wrapping_add(u64::from(position[i]).wrapping_mul(self.pixel_steps[i]));
        }
        if row < self.pixels.rows && position[0] < self.pixels.width { RowOffset(offset) } else { RowOffset::DROPPED }
    }

    /// A column's output channel.
    #[inline(always)]
    pub fn channel(&self, column: Column) -> u64 {
        u64::from(column.group * self.group_outputs + column.index)
    }

    /// Starts loading what [`Self::finish`] adds to a vector.
    ///
    /// # Safety
    ///
    /// As [`Self::finish`].
    #[inline(always)]
    pub unsafe fn addends<T: Half>(&self, row: RowOffset, column: Column) -> Addends {
        let channel = self.channel(column);
        if self.vectors != 0 {
            self.epilogue.addends::<T>(Place { offset: row.0 + channel, channel })
        } else {
            Addends::default()
        }
    }

    /// Finishes and stores a vector of sums, or as many of them as the group has channels for.
    ///
    /// # Safety
    ///
    /// The operands hold `T`, the row is kept, the column lies in its group, and no other thread finishes them.
    #[inline(always)]
    pub unsafe fn finish<T: Half>(&self, mut sums: [f32; VECTOR], addends: Addends, row: RowOffset, column: Column) {
        let first = self.channel(column);
        if self.vectors != 0 {
            return self.epilogue.finish_vector::<T>(sums, addends, row.0 + first);
        }
        // Shifting the sums down keeps them in registers, with one copy of the epilogue's code.
        for channel in first..first + u64::from((self.group_outputs - column.index).min(VECTOR as u32)) {
            self.epilogue.finish::<T>(sums[0], Place { offset: row.0 + channel * self.channel_step, channel });
            for i in 1..VECTOR {
                sums[i - 1] = sums[i];
            }
        }
    }
}

/// The sums of each part of a split reduction, as f32: part × row × group × vector.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Partials {
    /// The workspace, or null if the reduction is whole.
    pub sums: Global<[f32; 4]>,
    /// The vectors of one part.
    pub part_vectors: u64,
    /// The vectors of one row.
    pub row_vectors: u32,
    /// The vectors of one group in a row.
    pub group_vectors: u32,
}

impl Partials {
    /// The first half of a vector, given its index in a part.
    #[inline(always)]
    pub fn vector(&self, part: u32, index: u64) -> Global<[f32; 4]> {
        self.sums.offset(2 * (u64::from(part) * self.part_vectors + index))
    }

    /// A vector's index in a part.
    #[inline(always)]
    pub fn index(&self, row: u32, column: Column) -> u64 {
        let in_row = column.group * self.group_vectors + column.index / VECTOR as u32;
        u64::from(row) * u64::from(self.row_vectors) + u64::from(in_row)
    }
}

//! How fprop's epilogue accesses the result.

use warpweft_kernels::ops::conv::halo::epilogue::{
    ENTRY_BYTES, GENERAL_BATCH, GeneralPattern, Output, Prefetch, StorePattern,
};

use super::layout;
use super::tiling::Tiling;
use crate::conv::families::prelude::*;

/// Which lane stores what. Neighbouring lanes take the columns that are contiguous in the result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stores {
    pub pattern: StorePattern,
    /// The order of the staging buffers.
    pub is_row_major: bool,
    /// The neighbouring lanes that share a row.
    pub row_lanes: u64,
}

impl Stores {
    pub fn new(tiling: &Tiling, gemm: &Gemm) -> Self {
        let (shape, result, channels) = (tiling.shape, &gemm.result, tiling.merged_channels(gemm)[1]);
        let (columns, phases) = (u64::from(shape.columns), gemm.phases_by_axis()[0]);
        let is_wide = gemm.result_dtype != gemm.dtype;
        if !is_wide && layout::is_vectorized(result, shape, [channels, gemm.groups * gemm.columns()]) {
            let row_lanes = columns / u64::from(shape.vector_channels());
            return Self { pattern: StorePattern::VECTORS, is_row_major: true, row_lanes };
        }
        let contiguous = match result.is_channels_last() {
            true if result.strides[WIDTH] == channels => channels * phases,
            true => channels,
            false => phases,
        };
        let row_lanes = contiguous.min(columns);
        let pattern = match contiguous * gemm.phases() {
            _ if is_wide => StorePattern::GENERAL,
            1 => StorePattern::ROW_PER_LANE,
            _ if 2 * row_lanes > columns => StorePattern::COLUMN_PER_LANE,
            _ => StorePattern::GENERAL,
        };
        Self { pattern, is_row_major: !columns.is_multiple_of(row_lanes * GENERAL_BATCH as u64), row_lanes }
    }

    /// The rows that a warp accesses at once.
    pub fn rows(&self) -> u64 {
        1 << (u64::from(LANES) / self.row_lanes).ilog2()
    }

    /// The kernel's form of the result, without the operands, for a channel tile of so many `columns`. The tables of
    /// rows, columns and biases and the staging buffers have these `offsets` in shared memory.
    pub fn output(&self, tiling: &Tiling, gemm: &Gemm, columns: u64, offsets: [u32; 4]) -> Output {
        let (result, [row_table, column_table, bias_table, staging]) = (&gemm.result, offsets);
        let accesses = u64::from(LANES) / self.rows() * u64::from(tiling.shape.columns).div_ceil(self.row_lanes);
        Output {
            image_stride: result.strides[OUTER],
            strides: SPATIAL.map(|axis| result.strides[axis] as u32),
            channel_stride: result.stride_across_groups(CHANNEL) as u32,
            sizes: layout::sizes(result),
            phases: gemm.phases_by_axis().map(|phases| phases as u32),
            channels: (gemm.groups * gemm.columns()) as u32,
            merged_channels: tiling.merged_channels(gemm)[1] as u32,
            columns: columns as u32,
            pattern: self.pattern,
            general: GeneralPattern {
                columns: divisor(self.row_lanes),
                rows: self.rows() as u32,
                batches: (accesses / GENERAL_BATCH as u64) as u32,
            },
            is_row_major: self.is_row_major.into(),
            prefetch: prefetch(gemm, [tiling.positions(), columns], [row_table, column_table]),
            row_table,
            column_table,
            bias_table,
            staging,
            ..Output::zeroed()
        }
    }
}

/// A point for each sector of a tile with so many rows and columns, which have these `tables`.
fn prefetch(gemm: &Gemm, [rows, columns]: [u64; 2], [row_table, column_table]: [u32; 2]) -> Prefetch {
    let (result, phases) = (&gemm.result, gemm.phases_by_axis()[0]);
    let in_sector = |stride: u64| (SECTOR_BYTES / result.element_bytes / stride.max(1)).max(1);
    // A channels-first result's innermost columns are the phases along the width, which share their sectors.
    let (tables, counts, spacings) = match result.is_channels_last() {
        true => ([column_table, row_table], [columns, rows], [in_sector(result.stride_across_groups(CHANNEL)), 1]),
        false => ([row_table, column_table], [rows, columns], [in_sector(result.strides[WIDTH] * phases), phases]),
    };
    let [width, height] = [0, 1].map(|i| counts[i].div_ceil(spacings[i]));
    let pitches = spacings.map(|spacing| spacing as u32 * ENTRY_BYTES);
    Prefetch { tables, pitches, width: divisor(width), count: (width * height) as u32 }
}

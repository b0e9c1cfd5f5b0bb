//! The store of any result: each lane takes a [`Block`] of four pixels of each staged subtile.

use super::QuantizedStore;
use crate::gemm::epilogue::destination::RowOffset;
use crate::gemm::epilogue::quantized::block::{Block, CHANNELS};
use crate::gemm::epilogue::staging::{self, Staging};
use crate::gemm::epilogue::visitor::{Accumulators, Subtile, Visitor, visit_subtiles};
use crate::gemm::split_k::FRAGMENT_ROWS;
use crate::prelude::*;

const ROWS: usize = 4;
/// The blocks across a subtile.
const ACROSS: u32 = staging::COLUMNS / CHANNELS as u32;

impl<M: Math, A: Accumulators> QuantizedStore<'_, M, A> {
    /// # Safety
    ///
    /// As [`Self::run`].
    pub(super) unsafe fn store_blocks(&self, results: &impl Accumulators, lane: u32) -> f32 {
        let mut blocks = Blocks { store: self, lane, row: RowOffset::DROPPED, amax: 0.0 };
        visit_subtiles(results, opaque(self.tile.most_columns()), &mut blocks);
        blocks.amax
    }
}

struct Blocks<'a, M, A> {
    store: &'a QuantizedStore<'a, M, A>,
    lane: u32,
    /// The row of the current row block that has the lane's number.
    row: RowOffset,
    amax: f32,
}

impl<M: Math, A: Accumulators> Visitor for Blocks<'_, M, A> {
    const COLUMNS: u32 = staging::COLUMNS;

    unsafe fn stage(&self, column: u32, fragments: [[f32; 4]; 2]) {
        Staging(self.store.staging()).of_lane(self.lane).write_pair(0, column, fragments);
    }

    unsafe fn visit(&mut self, subtile: Subtile, stage: impl FnOnce(&Self)) {
        let (tile, lane) = (&self.store.tile, self.lane);
        let (destination, top, left) = (tile.destination, lane / ACROSS * ROWS as u32, lane % ACROSS * CHANNELS as u32);
        warp::sync_warp();
        stage(self);
        if subtile.column == 0 {
            self.row = destination.row_offset(tile.top(subtile.block) + lane % FRAGMENT_ROWS);
        }
        warp::sync_warp();

        let (mut rows, mut acc) = ([RowOffset::DROPPED; ROWS], [[0.0f32; CHANNELS]; ROWS]);
        for i in 0..ROWS {
            rows[i] = RowOffset(warp::shuffle_wide(self.row.0, top + i as u32));
            acc[i] = Staging(self.store.staging()).at(top, left).at(i as u32, 0).0.load();
        }
        let block = Block {
            rows,
            channel: destination.channel(tile.column.after(subtile.column + left)),
            channels: tile.columns().saturating_sub(subtile.column + left).min(CHANNELS as u32),
            channel_stride: destination.channel_stride,
            vectors: destination.vectors,
        };
        let terms = (&destination.epilogue, self.store.quantization);
        self.amax = self.amax.max(block.finish::<M, { ROWS * CHANNELS }>(A::TIER, terms, bytemuck::cast(acc)));
    }
}

//! The run-time choices for a GEMM on one kernel: how many stages, splits and blocks.

use warpweft_kernels::gemm::mainloop::mma::MIN_STAGES;
use warpweft_kernels::gemm::scheduler::Schedule;
use warpweft_kernels::ops::conv::ampere::Spec;
use warpweft_kernels::table::Row;

use super::lowering::Lowering;
use crate::conv::families::gemm::{schedule, split_counts};
use crate::conv::families::prelude::*;

/// The choices that are made at run time for one kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub row: &'static Row<Spec>,
    pub stages: u32,
    pub splits: u32,
    /// The tiles of all splits.
    pub tiles: u32,
    /// The size of the grid.
    pub blocks: u32,
    /// The blocks that fit a multiprocessor together.
    pub resident: u32,
}

impl Tiling {
    /// Calls `visit` with every tiling that is legal and could be the best. One split has so many `tiles`.
    pub fn each(
        row: &'static Row<Spec>,
        tiles: u64,
        lowering: &Lowering,
        target: &Target,
        mut visit: impl FnMut(Self),
    ) {
        let (shape, multiprocessors) = (&row.spec.shape, target.multiprocessors);
        let k_tiles = lowering.gathering.max_k.div_ceil(shape.k_tile.into());
        let chain_terms = if lowering.gemm.is_quantized() { u32::MAX } else { target.max_chain_terms() };
        let chain_k_tiles = chain_terms / lowering.gemm.chain_divisor / shape.k_tile;
        let resident_with = |stages: u32| target.resident_blocks(&row.entry, (stages * shape.stage_bytes()).into());
        let deepest = (k_tiles + 1).min(shape.max_stages().into()) as u32;
        for (stages, is_persistent) in (MIN_STAGES..=deepest).flat_map(|stages| [(stages, false), (stages, true)]) {
            // The shallowest pipeline hides little latency, so it must at least make room for another block.
            let to_beat = if stages == MIN_STAGES && stages < deepest { resident_with(stages + 1) } else { 0 };
            let Some(resident) = Some(resident_with(stages)).filter(|&blocks| blocks > to_beat) else { continue };
            let slots = multiprocessors * resident;
            for splits in split_counts([k_tiles, chain_k_tiles.into()], tiles, multiprocessors.into(), resident.into())
            {
                let Some(tiles) = tiles.checked_mul(splits).filter(|&tiles| tiles <= MAX_COUNT) else { continue };
                let (tiles, splits) = (tiles as u32, splits as u32);
                if !is_persistent || tiles > slots {
                    let blocks = if is_persistent { slots } else { tiles };
                    visit(Self { row, stages, splits, tiles, blocks, resident });
                }
            }
        }
    }

    /// Whether blocks have several tiles.
    pub fn is_persistent(&self) -> bool {
        self.blocks < self.tiles
    }

    /// The tile scheduler's parameters, unless a count passes 32 bits.
    pub fn schedule(&self, Lowering { gemm, gathering }: &Lowering, target: &Target) -> Option<Schedule> {
        let (Spec { shape, is_wgrad }, splits) = (self.row.spec, u64::from(self.splits));
        let k_tiles = gathering.max_k.div_ceil(shape.k_tile.into()).div_ceil(splits);
        let split_length = k_tiles * u64::from(if is_wgrad { shape.k_tile } else { shape.k_tile_vectors() });
        schedule(gemm, gathering, shape.tile, target.multiprocessors * self.resident, [splits, split_length])
    }
}

//! How a tiling fills shared memory.

use warpweft_kernels::gemm::epilogue::{staging, store::quantized::COLUMN_TERM_BYTES};
use warpweft_kernels::gemm::mainloop::wgmma::pipeline::BARRIER_BYTES;
use warpweft_kernels::gemm::mainloop::wgmma::{ROW_BYTES, SharedLayout, WARPGROUP_WARPS};
use warpweft_kernels::ops::conv::hopper::Spec;

use super::lowering::Lowering;
use crate::conv::families::prelude::*;

/// With fewer stages, a copy cannot overlap the two k-tiles that the tensor cores hold.
const MIN_STAGES: u32 = 3;
/// More A tiles in flight than this hide no more latency.
const MAX_A_SLOTS: u32 = 12;
/// The most rows in a box of an im2col map, and of a tiled one.
const MAX_BOX_ROWS: [u32; 2] = [1024, 256];
const SWIZZLE_PERIOD_BYTES: u32 = 8 * ROW_BYTES;
/// Copies of under 16 bytes pass through L1, which has what shared memory leaves. So they leave it this much more.
const L1_BYTES: u32 = 32 << 10;

/// How B tiles reach shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BTiles {
    /// Each block copies every B tile for every tile.
    Streamed,
    /// Each block copies them once, into a slot for each k-tile.
    Resident,
}

/// The sizes of what shared memory holds, for tiles of one shape.
#[derive(Clone, Copy, Debug)]
pub(super) struct TileBytes {
    /// The copies in an A tile, on average over the tiles.
    pub mean_copies: f64,
    /// The size of one copy of A.
    pub copy_bytes: u32,
    pub b_bytes: u32,
    a_slot_bytes: u32,
    k_tiles_per_a_tile: u32,
    staging_bytes: u32,
    /// 3xTF32 doubles the B tiles.
    is_tf32x3: bool,
    /// Any of these double the barriers.
    preparing_warps: u32,
}

impl TileBytes {
    /// None if a box would be too long.
    pub fn new(spec: &Spec, lowering: &Lowering, tile_rows: u32) -> Option<Self> {
        let ([is_a_mn_major, is_b_mn_major], k_tile) = (lowering.mn_major, lowering.k_tile());
        let most_rows = MAX_BOX_ROWS[usize::from(!lowering.has_im2col_map(0) && !lowering.is_gathered())];
        let rows = if is_a_mn_major { k_tile } else { tile_rows } + lowering.halo_rows();
        let copy_bytes = Some(rows).filter(|&rows| rows <= most_rows)? * ROW_BYTES;

        // An MN-major A tile has a copy for each set of shared taps among its boxes, in a pattern that repeats.
        let (boxes, taps) = if is_a_mn_major { (tile_rows >> k_tile.ilog2(), lowering.shared_taps) } else { (1, 1) };
        let copies = (0..taps).map(|tile| if taps > 1 { (tile * boxes % taps + boxes).div_ceil(taps) } else { boxes });
        let (most, all) = copies.fold((0, 0), |(most, all), copies| (copies.max(most), all + copies));
        let b_rows = if is_b_mn_major { spec.columns.next_multiple_of(k_tile) } else { spec.columns };
        let term_bytes = if lowering.gemm.is_quantized() { spec.columns * COLUMN_TERM_BYTES } else { 0 };
        Some(Self {
            mean_copies: f64::from(all) / f64::from(taps),
            copy_bytes,
            b_bytes: b_rows * ROW_BYTES,
            a_slot_bytes: most * copy_bytes.next_multiple_of(SWIZZLE_PERIOD_BYTES),
            k_tiles_per_a_tile: lowering.k_tiles_per_a_tile(),
            staging_bytes: spec.consumers * WARPGROUP_WARPS * staging::WARP_BYTES + term_bytes,
            is_tf32x3: spec.arithmetic == Arithmetic::Tf32x3,
            preparing_warps: lowering.preparing_warps(spec),
        })
    }

    /// The bytes from one copy of an A tile to the next.
    pub fn copy_pitch(&self) -> u32 {
        self.copy_bytes.next_multiple_of(SWIZZLE_PERIOD_BYTES)
    }

    /// The most stages that fit, if they are enough.
    pub fn stages(&self, b_tiles: BTiles, lowering: &Lowering, target: &Target) -> Option<u32> {
        let barrier_bytes = BARRIER_BYTES << u32::from(self.preparing_warps > 0);
        let (resident_bytes, stage_bytes) = match b_tiles {
            BTiles::Streamed => (0, (self.b_bytes << u32::from(self.is_tf32x3)) + barrier_bytes),
            BTiles::Resident => (lowering.counts.k_tiles.checked_mul(self.b_bytes)?, barrier_bytes),
        };
        let uses_l1 = lowering.gathered.iter().any(|bytes| (1..VECTOR_BYTES as u32).contains(bytes));
        let free = target.shared_bytes - if uses_l1 { L1_BYTES } else { 0 };
        let free = free.checked_sub(resident_bytes)?.checked_sub(self.staging_bytes)?;
        let (a_bytes, reuse) = (self.a_slot_bytes, self.k_tiles_per_a_tile);
        // So many would fit if A tiles came in fractions.
        let most = (free.checked_sub(a_bytes)? * reuse + a_bytes) / (stage_bytes * reuse + a_bytes);
        let fits = |&stages: &u32| self.a_slots(stages) * a_bytes + stages * stage_bytes <= free;
        (MIN_STAGES..=most.min((MAX_A_SLOTS - 1) * reuse + 1)).rev().find(fits)
    }

    fn a_slots(&self, stages: u32) -> u32 {
        (stages - 1).div_ceil(self.k_tiles_per_a_tile) + 1
    }

    /// The layout with so many `stages`, which fit.
    pub fn layout(&self, stages: u32, b_tiles: BTiles, is_ping_pong: bool, lowering: &Lowering) -> SharedLayout {
        let b_slots = if b_tiles == BTiles::Resident { lowering.counts.k_tiles } else { stages };
        let (a, b) = ([self.a_slots(stages), self.a_slot_bytes], [b_slots, self.b_bytes]);
        let layout = SharedLayout::new(stages, a, b, self.staging_bytes, self.is_tf32x3, is_ping_pong);
        let transposed_b_tiles = match b_tiles {
            _ if !lowering.transposes_b() => 0,
            BTiles::Resident => b_slots,
            BTiles::Streamed => u32::MAX,
        };
        SharedLayout { transposed_b_tiles, ..layout.prepared_by(self.preparing_warps) }
    }
}

//! The ways to cut a product into tiles for one kernel, and to lay out shared memory for each.

use std::fmt;

use warpweft_kernels::ops::conv_hopper::{Buffers, CHANNELS, GROUP_WARPS, ROW_BYTES, Schedule, Spec};
use warpweft_kernels::pipeline::{drain::PATCH_BYTES, ring};
use warpweft_kernels::tile::divisor::Divisor;

use super::lowering::{Lowering, MAX_COUNT};
use crate::arch::{MAX_CHAIN_TERMS, Target};

/// With fewer, a copy cannot overlap the two steps that the tensor cores hold.
const MIN_STAGES: u32 = 3;
/// More strips in flight than this hide no more latency.
const MAX_STRIP_SLOTS: u32 = 12;
const MAX_STRIP_ROWS: u32 = 1024;
/// A part of fewer steps is not worth its partial sums.
const MIN_PART_STEPS: u32 = 4;
const SWIZZLE_PERIOD_BYTES: u32 = 8 * ROW_BYTES;

/// How the filter reaches shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Panels {
    /// Each block copies every panel for every tile.
    Streamed,
    /// Each block copies them once.
    Resident,
}

/// The choices that are made at run time for one kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub spec: Spec,
    pub panels: Panels,
    pub schedule: Schedule,
    pub buffers: Buffers,
    pub parts: u32,
    pub part_strips: u32,
    pub blocks: u32,
}

impl Tiling {
    /// Every tiling that is legal and could be the best.
    pub fn all(spec: Spec, lowering: &Lowering, target: &Target) -> Vec<Self> {
        let mut tilings = Vec::new();
        for take_turns in [false, true] {
            for panels in [Panels::Streamed, Panels::Resident] {
                let tiling = |parts| Self::new(spec, lowering, target, take_turns, panels, parts);
                let chain_strips = (MAX_CHAIN_TERMS / CHANNELS / lowering.strip_steps).max(1);
                let Some(whole) = tiling(lowering.strips().div_ceil(chain_strips)) else { continue };
                tilings.push(whole);

                // Splitting further pays only while it puts idle multiprocessors to work.
                let most = (target.multiprocessors / whole.blocks * whole.parts).min(lowering.steps() / MIN_PART_STEPS);
                let mut fewer_than = u32::MAX;
                for split in [most, most / 2, most / 4].into_iter().filter(|&parts| parts > 1).filter_map(tiling) {
                    if whole.parts < split.parts && split.parts < fewer_than {
                        fewer_than = split.parts;
                        tilings.push(split);
                    }
                }
            }
        }
        tilings
    }

    fn new(
        spec: Spec,
        lowering: &Lowering,
        target: &Target,
        take_turns: bool,
        panels: Panels,
        parts: u32,
    ) -> Option<Self> {
        let problem = &lowering.problem;
        let tile_rows = spec.consumer_rows * if take_turns { 1 } else { spec.consumers };
        let part_strips = lowering.strips().div_ceil(parts);
        let parts = lowering.strips().div_ceil(part_strips);
        let column_tiles = (problem.group_outputs() as u32).div_ceil(spec.columns);
        let (groups, row_tiles) = (problem.groups as u32, lowering.rows().div_ceil(tile_rows));
        let tiles = column_tiles.checked_mul(groups)?.checked_mul(row_tiles)?.checked_mul(parts)?;

        // A resident filter needs each block to come back to the same columns.
        let period = if panels == Panels::Resident { column_tiles * groups } else { 1 };
        let blocks = Some((target.multiprocessors / period * period).min(tiles)).filter(|&blocks| blocks > 0)?;
        let steps_each = u64::from(tiles.div_ceil(blocks)) * u64::from(part_strips * lowering.strip_steps);
        let partial_vectors = u64::from(lowering.rows()) * u64::from(groups * lowering.group_vectors());
        let legal = u64::from(tiles).max(steps_each) <= MAX_COUNT
            && (parts == 1 || (partial_vectors <= MAX_COUNT && panels == Panels::Streamed))
            && lowering.strip_steps * CHANNELS <= MAX_CHAIN_TERMS;
        let useful = panels == Panels::Streamed || tiles > blocks;
        let schedule = Schedule {
            tiles,
            column_tiles: Divisor::new(column_tiles),
            groups: Divisor::new(groups),
            row_tiles: Divisor::new(row_tiles),
            tile_rows,
            take_turns: take_turns.into(),
        };
        let buffers = (legal && useful).then(|| deepest_buffers(spec, lowering, target, tile_rows, panels))??;
        Some(Self { spec, panels, schedule, buffers, parts, part_strips, blocks })
    }

    pub fn shared_bytes(&self) -> u32 {
        end_of(&self.buffers)
    }
}

fn end_of(buffers: &Buffers) -> u32 {
    buffers.barriers + buffers.stages.get() * ring::STAGE_BYTES
}

/// The layout with the most stages that fits.
fn deepest_buffers(
    spec: Spec,
    lowering: &Lowering,
    target: &Target,
    tile_rows: u32,
    panels: Panels,
) -> Option<Buffers> {
    let strip_rows = Some(tile_rows + lowering.halo_rows()).filter(|&rows| rows <= MAX_STRIP_ROWS)?;
    let strip_bytes = strip_rows * ROW_BYTES;
    let strip_slot_bytes = strip_bytes.next_multiple_of(SWIZZLE_PERIOD_BYTES);
    let layout = |stages: u32| {
        let strip_slots = (stages - 1).div_ceil(lowering.strip_steps) + 1;
        let panel_slots = if panels == Panels::Resident { lowering.steps() } else { stages };
        let first_panel = strip_slots * strip_slot_bytes;
        let panels_bytes = panel_slots.checked_mul(spec.columns * ROW_BYTES).filter(|&n| n < target.shared_bytes)?;
        let buffers = Buffers {
            stages: Divisor::new(stages),
            strip_slots: Divisor::new(strip_slots),
            panel_slots: Divisor::new(panel_slots),
            resident: (panels == Panels::Resident).into(),
            strip_bytes,
            strip_slot_bytes,
            panels: first_panel,
            patches: first_panel + panels_bytes,
            barriers: first_panel + panels_bytes + spec.consumers * GROUP_WARPS * PATCH_BYTES,
        };
        (strip_slots <= MAX_STRIP_SLOTS && end_of(&buffers) <= target.shared_bytes).then_some(buffers)
    };
    (MIN_STAGES..).map_while(layout).last()
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = if self.schedule.take_turns == 0 { "shared" } else { "in turns" };
        let panels = match self.panels {
            Panels::Streamed => "streamed",
            Panels::Resident => "resident",
        };
        let (rows, columns, stages) = (self.schedule.tile_rows, self.spec.columns, self.buffers.stages.get());
        write!(f, "{rows}x{columns} tiles {sharing}, {stages} stages, filter {panels}")?;
        if self.parts > 1 { write!(f, ", {} parts", self.parts) } else { Ok(()) }
    }
}

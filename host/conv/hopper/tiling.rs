//! The ways to cut a product into tiles for one kernel, and to lay out shared memory for each.

use std::fmt;

use warpweft_kernels::ops::conv_hopper::{Buffers, GROUP_WARPS, ROW_BYTES, Schedule, Spec};
use warpweft_kernels::pipeline::drain::PATCH_BYTES;
use warpweft_kernels::pipeline::ring::{STAGE_BYTES, Slots};
use warpweft_kernels::tile::{divisor::Divisor, product::Arithmetic};

use super::lowering::Lowering;
use crate::arch::{MAX_CHAIN_TERMS, Target};
use crate::conv::gemm::MAX_COUNT;

/// With fewer, a copy cannot overlap the two steps that the tensor cores hold.
const MIN_STAGES: u32 = 3;
/// More strips in flight than this hide no more latency.
const MAX_STRIP_SLOTS: u32 = 12;
const MAX_IM2COL_LINES: u32 = 1024;
const MAX_TILED_LINES: u32 = 256;
/// A part of fewer steps is not worth its partial sums.
const MIN_PART_STEPS: u32 = 4;
/// A filter's gradient may have more tiles than multiprocessors, and still too few to share out evenly. Its parts may
/// then fill up to so many rounds.
const MAX_ROUNDS: u32 = 6;
const WIDE_GROUP_BYTES: u64 = 512;
const SWIZZLE_PERIOD_BYTES: u32 = 8 * ROW_BYTES;

/// How panels reach shared memory.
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
}

/// What a [`Tiling`] follows from.
#[derive(Clone, Copy)]
struct Choice {
    spec: Spec,
    take_turns: bool,
    panels: Panels,
    /// Whether a block computes all phases of a tile, or just one.
    all_phases: bool,
    parts: u32,
}

impl Tiling {
    /// Every tiling that is legal and could be the best.
    pub fn all(spec: Spec, lowering: &Lowering, target: &Target) -> Vec<Self> {
        let strips = lowering.phase_steps() / lowering.strip_steps();
        let chain_strips =
            (MAX_CHAIN_TERMS / lowering.product.chain_divisor / lowering.step() / lowering.strip_steps()).max(1);
        let (parts, mut tilings) = (strips.div_ceil(chain_strips), Vec::new());
        let tiling = |choice| Self::new(choice, lowering, target);
        // Consumers of split products alternate within each step, and a split panel does not outlast its step.
        let is_split = spec.arithmetic == Arithmetic::SplitTf32;
        for &take_turns in if is_split { &[false][..] } else { &[false, true] } {
            let choice = Choice { spec, take_turns, panels: Panels::Streamed, all_phases: true, parts };
            let Some(mut whole) = tiling(choice) else { continue };
            tilings.push(whole);
            if !lowering.sums_positions() && !is_split {
                tilings.extend(tiling(Choice { panels: Panels::Resident, ..choice }));
            }

            // Cutting it up further pays only while that puts idle multiprocessors to work.
            let choice = Choice { all_phases: whole.schedule.blocks == target.multiprocessors, ..choice };
            if whole.schedule.run_phases > 1 && !choice.all_phases {
                whole = tiling(choice).inspect(|&apart| tilings.push(apart)).unwrap_or(whole);
            }
            let splits = whole.finer_splits(lowering, target.multiprocessors);
            tilings.extend(splits.into_iter().filter_map(|parts| tiling(Choice { parts, ..choice })));
        }
        tilings
    }

    /// The larger numbers of parts that are worth trying, none of which leaves a part empty.
    fn finer_splits(&self, lowering: &Lowering, multiprocessors: u32) -> Vec<u32> {
        let (steps, tiles) = (lowering.phase_steps(), self.schedule.tiles / self.parts);
        let filling = |rounds: u32| (rounds * multiprocessors / tiles).min(steps / MIN_PART_STEPS).max(self.parts);
        let mut splits = vec![filling(1) / 4, filling(1) / 2, filling(1)];
        if lowering.sums_positions() {
            let rounds_a_part = |parts: u32| f64::from((tiles * parts).div_ceil(multiprocessors)) / f64::from(parts);
            let least = self.schedule.tiles.div_ceil(multiprocessors);
            for parts in (least..least + MAX_ROUNDS).map(filling) {
                if rounds_a_part(parts) < 0.97 * rounds_a_part(splits[splits.len() - 1]) {
                    splits.push(parts);
                }
            }
        }
        let strips = steps / lowering.strip_steps();
        splits = splits.into_iter().map(|parts| strips.div_ceil(strips.div_ceil(parts.max(1)))).collect();
        splits.retain(|&parts| parts > self.parts);
        splits.dedup();
        splits
    }

    fn new(choice: Choice, lowering: &Lowering, target: &Target) -> Option<Self> {
        let (Choice { spec, take_turns, panels, all_phases, parts }, product) = (choice, &lowering.product);
        let tile_rows = spec.consumer_rows * if take_turns { 1 } else { spec.consumers };
        let column_tiles = (product.columns() as u32).div_ceil(spec.columns);
        let (groups, row_tiles, phases) =
            (product.groups as u32, lowering.rows().div_ceil(tile_rows), product.phases() as u32);
        let (phase_runs, run_phases) = if all_phases { (1, phases) } else { (phases, 1) };
        let tiles = [groups, row_tiles, phase_runs, parts].into_iter().try_fold(column_tiles, u32::checked_mul)?;

        // A resident filter needs each block to come back to the same columns.
        let period = if panels == Panels::Resident { column_tiles * groups } else { 1 };
        let blocks = Some((target.multiprocessors / period * period).min(tiles)).filter(|&blocks| blocks > 0)?;
        let tile_steps = u64::from(lowering.steps().div_ceil(parts) + run_phases * lowering.strip_steps());
        let legal = u64::from(tiles).max(u64::from(tiles.div_ceil(blocks)) * tile_steps) <= MAX_COUNT
            && lowering.strip_steps() * lowering.step() <= MAX_CHAIN_TERMS;
        // Resident panels have a slot for each step of a tile.
        let suitable = panels == Panels::Streamed || (tiles > blocks && parts == 1 && product.has_every_tap());
        // Narrow groups share cache lines, and so go together. Wide ones go apart, so that one's filter stays in L2.
        let is_wide = product.channels() * product.windowed.element_bytes >= WIDE_GROUP_BYTES;
        let groups = if is_wide && panels == Panels::Streamed { [1, groups] } else { [groups, 1] };
        let schedule = Schedule {
            tiles,
            blocks,
            column_tiles: Divisor::new(column_tiles),
            groups: groups.map(Divisor::new),
            row_tiles: Divisor::new(row_tiles),
            phase_runs: Divisor::new(phase_runs),
            run_phases,
            tile_rows,
            take_turns: take_turns.into(),
        };
        let buffers = (legal && suitable).then(|| deepest_buffers(spec, lowering, target, tile_rows, panels))??;
        Some(Self { spec, panels, schedule, buffers, parts })
    }

    pub fn shared_bytes(&self) -> u32 {
        end_of(&self.buffers)
    }
}

/// The copies in the strips of successive tiles of so many rows, until that repeats.
pub(super) fn strip_copies(lowering: &Lowering, tile_rows: u32) -> impl Iterator<Item = u32> {
    let bands = if lowering.transposed[0] { tile_rows / lowering.step() } else { 1 };
    let taps = if lowering.transposed[0] { lowering.shared_taps } else { 1 };
    (0..taps).map(move |tile| (tile * bands % taps + bands).div_ceil(taps))
}

fn end_of(buffers: &Buffers) -> u32 {
    buffers.barriers.max(buffers.split_barriers) + buffers.stages.count() * STAGE_BYTES
}

/// The layout with the most stages that fits.
fn deepest_buffers(
    spec: Spec,
    lowering: &Lowering,
    target: &Target,
    tile_rows: u32,
    panels: Panels,
) -> Option<Buffers> {
    let ([strips_transposed, panels_transposed], step) = (lowering.transposed, lowering.step());
    let most_lines = if lowering.has_im2col_map(0) { MAX_IM2COL_LINES } else { MAX_TILED_LINES };
    let lines = if strips_transposed { step } else { tile_rows } + lowering.halo_lines();
    let copy_bytes = Some(lines).filter(|&lines| lines <= most_lines)? * ROW_BYTES;
    let copy_pitch = copy_bytes.next_multiple_of(SWIZZLE_PERIOD_BYTES);
    let strip_slot_bytes = strip_copies(lowering, tile_rows).max()? * copy_pitch;
    let panel_bytes = spec.columns.next_multiple_of(if panels_transposed { step } else { 1 }) * ROW_BYTES;
    let is_split = spec.arithmetic == Arithmetic::SplitTf32;
    let panel_slot_bytes = if is_split { 2 * panel_bytes } else { panel_bytes };
    let layout = |stages: u32| {
        let strip_slots = (stages - 1).div_ceil(lowering.strip_steps()) + 1;
        let panel_slots = if panels == Panels::Resident { lowering.steps() } else { stages };
        let first_panel = strip_slots * strip_slot_bytes;
        let panels_bytes = panel_slots.checked_mul(panel_slot_bytes).filter(|&bytes| bytes < target.shared_bytes)?;
        let barriers = first_panel + panels_bytes + spec.consumers * GROUP_WARPS * PATCH_BYTES;
        let buffers = Buffers {
            stages: Slots::new(Divisor::new(stages), STAGE_BYTES),
            strip_slots: Slots::new(Divisor::new(strip_slots), strip_slot_bytes),
            panel_slots: Slots::new(Divisor::new(panel_slots), panel_slot_bytes),
            panel_bytes,
            resident: (panels == Panels::Resident).into(),
            copy_bytes,
            copy_pitch,
            panels: first_panel,
            patches: first_panel + panels_bytes,
            barriers,
            split_barriers: if is_split { barriers + stages * STAGE_BYTES } else { 0 },
        };
        (strip_slots <= MAX_STRIP_SLOTS && end_of(&buffers) <= target.shared_bytes).then_some(buffers)
    };
    (MIN_STAGES..).map_while(layout).last()
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = if self.schedule.take_turns == 0 { "shared" } else { "in turns" };
        let (rows, columns, stages) = (self.schedule.tile_rows, self.spec.columns, self.buffers.stages.count());
        write!(f, "{rows}x{columns} tiles {sharing}, {stages} stages")?;
        if self.panels == Panels::Resident {
            f.write_str(", filter resident")?;
        }
        match (self.schedule.run_phases, self.schedule.phase_runs.get()) {
            (1, 1) => Ok(()),
            (1, phases) => write!(f, ", {phases} phases apart"),
            (phases, _) => write!(f, ", {phases} phases together"),
        }
    }
}

//! The ways to run a product on one kernel: how many stages, parts and blocks.

use warpweft_kernels::ops::conv_ampere::schedule::Schedule;
use warpweft_kernels::ops::conv_ampere::{MAX_STAGES, MIN_STAGES, Spec};
use warpweft_kernels::table::Row;

use super::lowering::Lowering;
use crate::arch::{MAX_CHAIN_TERMS, Target};
use crate::conv::gemm::{MAX_COUNT, divisor};

/// A part of fewer steps is not worth its partial sums.
const MIN_PART_STEPS: u64 = 2;
/// The most parts that are tried just to even out the multiprocessors' work.
const MAX_EVENING_PARTS: u64 = 8;
/// To what share they must bring the busiest multiprocessor's work down.
const WORTHWHILE_EVENING: f64 = 0.95;
/// With fewer row tiles than this at work together, a wide filter is read from memory too often.
const MIN_BATCH_TILES: u64 = 8;

/// The choices that are made at run time for one kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub spec: Spec,
    pub schedule: Schedule,
    pub stages: u32,
    pub parts: u32,
    /// The size of the grid.
    pub blocks: u32,
    /// The blocks that fit a multiprocessor together.
    pub resident: u32,
}

impl Tiling {
    /// Every tiling that is legal and could be the best.
    pub fn all(row: &Row<Spec>, lowering: &Lowering, target: &Target) -> Vec<Self> {
        let (spec, multiprocessors) = (row.spec, u64::from(target.multiprocessors));
        let steps = lowering.longest_sum().div_ceil(spec.step_elements().into());
        let mut tilings = Vec::new();
        for persistent in [false, true] {
            for (stages, resident) in rings(row, steps, persistent, target) {
                let slots = target.multiprocessors * resident;
                let schedule = |parts| schedule(&spec, lowering, slots, parts, steps.div_ceil(parts));
                let Some(whole) = schedule(1) else { continue };
                for parts in part_counts(&spec, steps, whole.tiles.into(), multiprocessors, resident.into()) {
                    let Some(schedule) = schedule(parts).filter(|it| !persistent || it.tiles > slots) else { continue };
                    let blocks = if persistent { slots } else { schedule.tiles };
                    tilings.push(Self { spec, schedule, stages, parts: parts as u32, blocks, resident });
                }
            }
        }
        tilings
    }

    /// Whether blocks have several tiles.
    pub fn is_persistent(&self) -> bool {
        self.blocks < self.schedule.tiles
    }
}

/// The numbers of stages that are worth trying for so many `steps`, each with the blocks that then fit a
/// multiprocessor.
fn rings(row: &Row<Spec>, steps: u64, persistent: bool, target: &Target) -> impl Iterator<Item = (u32, u32)> {
    let resident = move |stages| target.resident_blocks(&row.entry, row.spec.shared_bytes(stages, persistent).into());
    let deepest = (steps + 1).min(MAX_STAGES.into()) as u32;
    // The shallowest ring hides little latency, so it must at least make room for another block.
    let to_beat = move |stages| if stages == MIN_STAGES && stages < deepest { resident(stages + 1) } else { 0 };
    (MIN_STAGES..=deepest).map(move |stages| (stages, resident(stages))).filter(move |ring| ring.1 > to_beat(ring.0))
}

/// The fewest parts that keep chains short, and the numbers above it whose tiles just fill some turns of the device.
fn part_counts(spec: &Spec, steps: u64, tiles: u64, multiprocessors: u64, resident: u64) -> Vec<u64> {
    let fewest = steps.div_ceil((MAX_CHAIN_TERMS / spec.step_elements()).into());
    let unevenness = |parts: u64| ((parts * tiles).next_multiple_of(multiprocessors)) as f64 / (parts * tiles) as f64;
    let first_turn = (fewest * tiles).div_ceil(multiprocessors);
    let filling = (first_turn..first_turn + resident).map(|turns| turns * multiprocessors / tiles);

    let mut counts: Vec<_> = filling.chain([multiprocessors / 2 / tiles]).collect();
    let mut best = unevenness(fewest);
    for parts in fewest + 1..fewest + MAX_EVENING_PARTS {
        if unevenness(parts) < WORTHWHILE_EVENING * best && parts * tiles > multiprocessors {
            best = unevenness(parts);
            counts.push(parts);
        }
    }
    counts.push(fewest);
    for parts in &mut counts {
        let part_steps = steps.div_ceil((*parts).min(steps / MIN_PART_STEPS).max(fewest));
        *parts = steps.div_ceil(part_steps);
    }
    counts.sort_unstable();
    counts.dedup();
    counts
}

/// The tiles for a device that runs so many `slots` together, unless their counts pass 32 bits.
fn schedule(spec: &Spec, lowering: &Lowering, slots: u32, parts: u64, part_steps: u64) -> Option<Schedule> {
    let product = &lowering.product;
    let rows = Some(product.rows(lowering.line)).filter(|&rows| rows <= MAX_COUNT)?;
    let (down, across) = (rows.div_ceil(spec.rows().into()), product.columns().div_ceil(spec.columns().into()));
    let batch_down = (u64::from(slots) / (across * product.groups)).max(MIN_BATCH_TILES).min(down);
    let each_down = across * product.groups * product.phases();
    let tiles = each_down.checked_mul(down)?.checked_mul(parts).filter(|&tiles| tiles <= MAX_COUNT)?;
    Some(Schedule {
        tiles: tiles as u32,
        part_length: part_steps as u32 * spec.step_length(),
        part_tiles: divisor(each_down * down),
        batch_tiles: divisor(each_down * batch_down),
        batches: (down / batch_down) as u32,
        down: [batch_down, (down % batch_down).max(1)].map(divisor),
        across: divisor(across),
        groups: divisor(product.groups),
        first_remainders: std::array::from_fn(|i| {
            let with_first_tap = lowering.gather.window.axes[i].skew;
            if u64::from(with_first_tap) < product.phases_by_axis()[i] { with_first_tap } else { 0 }
        }),
    })
}

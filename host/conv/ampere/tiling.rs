//! The ways to run a product on one kernel: how many stages, parts and blocks.

use warpweft_kernels::ops::conv_ampere::{MAX_STAGES, MIN_STAGES, Spec};
use warpweft_kernels::pipeline::schedule::Schedule;
use warpweft_kernels::table::Row;

use super::lowering::Lowering;
use crate::arch::{MAX_CHAIN_TERMS, Target};
use crate::conv::gemm::{part_counts, schedule};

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
        let (Lowering { product, gathering }, tile) = (lowering, [spec.rows(), spec.columns()]);
        let steps = gathering.longest_sum.div_ceil(spec.step_elements().into());
        let chain_steps = MAX_CHAIN_TERMS / product.chain_divisor / spec.step_elements();
        let mut tilings = Vec::new();
        for persistent in [false, true] {
            for (stages, resident) in rings(row, steps, persistent, target) {
                let slots = target.multiprocessors * resident;
                let schedule = |parts| {
                    schedule(
                        product,
                        gathering,
                        tile,
                        slots,
                        [parts, steps.div_ceil(parts) * u64::from(spec.step_length())],
                    )
                };
                let Some(whole) = schedule(1) else { continue };
                for parts in
                    part_counts([steps, chain_steps.into()], whole.tiles.into(), multiprocessors, resident.into())
                {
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

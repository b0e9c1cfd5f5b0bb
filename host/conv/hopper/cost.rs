//! The expected time of a tiling.

use super::lowering::Lowering;
use super::tiling::{Panels, Tiling};
use crate::arch::Target;

pub(super) fn estimate_us(tiling: &Tiling, lowering: &Lowering, _target: &Target) -> f64 {
    let problem = &lowering.problem;
    let (rows, columns) = (f64::from(tiling.schedule.tile_rows), f64::from(tiling.spec.columns));
    let waves = f64::from(tiling.schedule.items.div_ceil(tiling.blocks / tiling.schedule.cluster));
    let steps = f64::from(tiling.part_strips * lowering.strip_steps);
    let slices = problem.group_inputs().div_ceil(16) as f64 / f64::from(lowering.channel_blocks());
    let multiply = rows / 64.0 * slices * (columns / 2.0).max(20.0 + columns / 4.0);
    let panel = match tiling.panels {
        Panels::Streamed => 1.0,
        Panels::Multicast => 0.7,
        Panels::Resident => 1.0 / waves,
    };
    let load = 128.0 * (rows / f64::from(lowering.strip_steps) + columns * panel) / 50.0;
    let drain = rows * columns / 32.0;
    let main = steps * (multiply.max(load) + 0.1 * multiply.min(load) + 10.0);
    let cycles = if tiling.schedule.take_turns != 0 { waves * main.max(drain) + drain } else { waves * (main + drain) };
    let split = if tiling.parts > 1 {
        2.0 + f64::from(tiling.parts) * problem.output.elements() as f64 * 8.0 / 4e6
    } else {
        0.0
    };
    let (compute, memory) = (cycles / 1700.0, problem.bytes() / 3e6);
    2.0 + compute.max(memory) + 0.1 * compute.min(memory) + split
}

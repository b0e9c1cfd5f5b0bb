//! The expected time of a tile kernel.

use warpweft_kernels::pipeline::sample::{PATCH_COLUMNS, PATCH_ROWS, STEP_BYTES};
use warpweft_kernels::tile::product::Arithmetic;

use super::tiles::TileKernel;
use crate::Tier;

const CYCLES_PER_US: f64 = 1750.0;
const COPY_BYTES_PER_CYCLE: f64 = 55.0;

impl TileKernel {
    /// The time that one more tile with so many entries adds to a long list of them, in microseconds.
    pub fn us_per_tile(&self, entries: f64) -> f64 {
        self.period_cycles(entries) / CYCLES_PER_US / f64::from(self.multiprocessors)
    }

    /// The expected time of `items` tiles with so many entries each, in microseconds.
    pub fn estimate_us(&self, items: u64, entries: f64) -> f64 {
        let waves = items.div_ceil(self.multiprocessors.into()) as f64;
        let launch = if self.entry.tier == Tier::Sm90a { 2.3 } else { 3.5 };
        launch
            + ((waves - 1.0) * self.period_cycles(entries) + self.multiply_cycles() + self.sample_cycles(entries))
                / CYCLES_PER_US
    }

    fn period_cycles(&self, entries: f64) -> f64 {
        let (multiply, sample) = (self.multiply_cycles(), self.sample_cycles(entries));
        if self.stages.is_some() && self.takes_turns() {
            (multiply + 200.0).max((multiply + sample + 600.0) / 2.0)
        } else {
            multiply + sample + 600.0
        }
    }

    fn multiply_cycles(&self) -> f64 {
        let [rows, columns] = self.shape.map(f64::from);
        let copy = (rows + columns) * f64::from(STEP_BYTES) / COPY_BYTES_PER_CYCLE;
        let factor = match (self.spec.arithmetic, self.stages.is_some()) {
            (Arithmetic::Half, true) => 1.0,
            (Arithmetic::Half, false) => 1.8,
            (Arithmetic::Tf32, true) => 1.5,
            (Arithmetic::Tf32, false) => 2.2,
            (Arithmetic::SplitTf32, true) => 3.6,
            (Arithmetic::SplitTf32, false) => 6.0,
            (Arithmetic::Fma, _) => 11.0,
        };
        let tensor = rows * columns / 32.0 * factor;
        f64::from(self.steps) * (tensor.powi(4) + copy.powi(4)).powf(0.25)
    }

    fn sample_cycles(&self, entries: f64) -> f64 {
        let [rows, columns] = self.shape.map(f64::from);
        let patches = if self.stages.is_some() {
            f64::from(self.spec.rows * self.spec.columns / (4 * PATCH_ROWS * PATCH_COLUMNS))
        } else {
            2.0
        };
        patches * (400.0 + 800.0 * (3.0 * entries / (rows * columns)).min(1.0))
    }
}

//! Recipes for the implicit GEMM from Ampere on.

mod cost;
mod lowering;
mod tiling;

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::conv_ampere::{Params, Spec};
use warpweft_kernels::table::{self, Entry};
use warpweft_kernels::tile::product::Arithmetic;

use self::lowering::Lowering;
use self::tiling::Tiling;
use super::gemm::{self, MainLaunch, Product, Run, Sink};
use super::problem::Problem;
use super::recipe::{Family, Offer};
use crate::arch::Target;
use crate::launch::{Grid, Queue};
use crate::{Algorithm, Pass, Result, Tier};

pub(super) const FAMILY: Family = Family {
    name: "conv_ampere",
    algorithm: Algorithm::ImplicitGemm,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    target.admit(Tier::Sm80)?;
    let arithmetic = problem.tensor_core_arithmetic()?;
    gemm::offers(problem, target, |product| offers_for(product, arithmetic, target))
}

fn offers_for(product: &Product, arithmetic: Arithmetic, target: &Target) -> Result<Vec<Offer>, String> {
    let lowering = Arc::new(Lowering::new(product, target)?);
    let product = &lowering.product;
    let suits = |spec: &Spec| {
        (spec.format, spec.arithmetic) == (product.format(), arithmetic)
            && spec.sums_positions == (product.pass == Pass::Filter)
    };

    let mut offers = Vec::new();
    for row in table::conv_ampere::ROWS.iter().filter(|row| suits(&row.spec)) {
        let before = offers.len();
        offers.extend(Tiling::all(row, &lowering, target).into_iter().filter_map(|tiling| {
            let sink = Sink::new(product, lowering.gathering.line, row.spec.rows(), tiling.parts, target)?;
            let estimate_us = cost::estimate_us(&tiling, &lowering, &sink, target);
            let main = Ampere { entry: &row.entry, lowering: lowering.clone(), tiling, estimate_us };
            Some(gemm::offer(product, sink, main))
        }));
        if offers.len() == before {
            let reason = "its tiles pass its 32-bit counts, or the result's taps have three strides".into();
            offers.push(Offer::Refusal { kernel: row.entry.name, reason });
        }
    }
    Ok(offers)
}

#[derive(Debug)]
struct Ampere {
    entry: &'static Entry,
    lowering: Arc<Lowering>,
    tiling: Tiling,
    estimate_us: f64,
}

impl fmt::Display for Ampere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} stages", self.entry.name, self.tiling.stages)?;
        if self.tiling.is_persistent() { f.write_str(", persistent") } else { Ok(()) }
    }
}

impl MainLaunch for Ampere {
    fn entry(&self) -> &'static Entry {
        self.entry
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, run: &Run) -> Result<()> {
        let Tiling { spec, schedule, stages, blocks, .. } = self.tiling;
        let persistent = self.tiling.is_persistent();
        let params = Params {
            destination: run.destination,
            partials: run.partials,
            windowed: Global::new(run.windowed),
            dense: Global::new(run.dense),
            gather: self.lowering.gathering.windowed,
            dense_steps: self.lowering.gathering.dense,
            schedule,
            stages,
            patches: spec.patches(stages, persistent),
        };
        let grid = Grid { shared_bytes: spec.shared_bytes(stages, persistent), ..Grid::of(blocks) };
        // SAFETY: the lowering and the tiling meet the kernel's contract, and the caller vouches for the operands.
        unsafe { queue.launch(self.entry, grid, &params) }
    }
}

//! Recipes for Hopper's implicit GEMM.

mod cost;
mod forms;
mod lowering;
mod maps;
mod tiling;

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::ops::conv_hopper::Params;
use warpweft_kernels::table::{Entry, conv_hopper::ROWS};
use warpweft_kernels::tile::product::Arithmetic;

use self::cost::Work;
use self::lowering::Lowering;
use self::tiling::Tiling;
use super::gemm::{self, MainLaunch, Product, Run, Sink};
use super::problem::Problem;
use super::recipe::{Family, Offer};
use crate::arch::Target;
use crate::launch::{Grid, Queue};
use crate::{Algorithm, Pass, Result, Tier};

pub(super) const FAMILY: Family = Family {
    name: "conv_hopper",
    algorithm: Algorithm::ImplicitGemm,
    passes: &[Pass::Forward, Pass::Data, Pass::Filter],
    offers,
};

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    target.admit(Tier::Sm90a)?;
    let arithmetic = problem.tensor_core_arithmetic()?;
    gemm::offers(problem, target, |product| offers_for(product, arithmetic, target))
}

fn offers_for(product: &Product, arithmetic: Arithmetic, target: &Target) -> Result<Vec<Offer>, String> {
    let lowerings: Vec<_> = forms::lowerings(product, target)?.into_iter().map(Arc::new).collect();

    let mut offers = Vec::new();
    for row in ROWS.iter().filter(|row| (row.spec.format, row.spec.arithmetic) == (product.format(), arithmetic)) {
        let before = offers.len();
        for lowering in &lowerings {
            offers.extend(Tiling::all(row.spec, lowering, target).into_iter().filter_map(|tiling| {
                let (product, tile_rows) = (&lowering.product, tiling.schedule.tile_rows);
                let sink = Sink::new(product, lowering.row_line(), tile_rows, tiling.parts, target)?;
                let work = Work::new(&tiling, lowering, &sink, target);
                let main = Hopper { entry: &row.entry, lowering: lowering.clone(), tiling, work };
                Some(gemm::offer(product, sink, main))
            }));
        }
        if offers.len() == before {
            let reason = "its tiles fit neither shared memory nor its 32-bit counts".into();
            offers.push(Offer::Refusal { kernel: row.entry.name, reason });
        }
    }
    Ok(offers)
}

#[derive(Debug)]
struct Hopper {
    entry: &'static Entry,
    lowering: Arc<Lowering>,
    tiling: Tiling,
    work: Work,
}

impl fmt::Display for Hopper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.entry.name, self.tiling)?;
        match self.lowering.shared_taps {
            1 => Ok(()),
            taps => write!(f, ", {taps} taps a strip"),
        }
    }
}

impl MainLaunch for Hopper {
    fn entry(&self) -> &'static Entry {
        self.entry
    }

    fn estimate_us(&self) -> f64 {
        self.work.estimate_us()
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, run: &Run) -> Result<()> {
        let Self { lowering, tiling, .. } = self;
        let params = Params {
            windowed: queue.tensor_map(&maps::windowed(lowering, tiling.schedule.tile_rows), run.windowed)?,
            dense: queue.tensor_map(&maps::dense(lowering, tiling.spec.columns), run.dense)?,
            destination: run.destination,
            partials: run.partials,
            window: lowering.window,
            sources: lowering.sources(),
            reduction: lowering.reduction(tiling.parts),
            schedule: tiling.schedule,
            buffers: tiling.buffers,
            unused: [0; 3],
        };
        let grid = Grid {
            shared_bytes: tiling.shared_bytes(),
            overlaps_predecessor: true,
            ..Grid::of(tiling.schedule.blocks)
        };
        // SAFETY: the lowering and the tiling meet the kernel's contract, and the caller vouches for the operands.
        unsafe { queue.launch(self.entry, grid, &params) }
    }
}

//! Recipes for Hopper's implicit GEMM.

mod cost;
mod lowering;
mod tiling;

use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;
use warpweft_kernels::instr::global::Global;
use warpweft_kernels::ops::{conv_hopper, split_sum};
use warpweft_kernels::pipeline::destination::{Destination, Partials};
use warpweft_kernels::pipeline::epilogue::VECTOR;
use warpweft_kernels::table::{self, Entry};
use warpweft_kernels::tile::divisor::Divisor;

use self::lowering::Lowering;
use self::tiling::Tiling;
use super::problem::Problem;
use super::recipe::{Family, Offer, Recipe};
use crate::arch::Target;
use crate::launch::{Grid, Queue};
use crate::{Algorithm, Pass, RawOperands, Result, Tier};

pub(super) const FAMILY: Family =
    Family { name: "conv_hopper", algorithm: Algorithm::ImplicitGemm, passes: &[Pass::Forward, Pass::Data], offers };

fn offers(problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
    target.admit(Tier::Sm90a)?;
    let plain = Lowering::new(problem)?;
    let backward = plain.backward;
    let suits = |spec: &conv_hopper::Spec| spec.dtype == problem.dtype && (spec.copy_columns > 0) == backward;
    let lowerings: Vec<_> = plain.with_shared_strips().into_iter().chain([plain]).map(Arc::new).collect();

    let mut offers = Vec::new();
    for row in table::conv_hopper::ROWS.iter().filter(|row| suits(&row.spec)) {
        let before = offers.len();
        for lowering in &lowerings {
            offers.extend(Tiling::all(row.spec, lowering, target).into_iter().map(|tiling| {
                let estimate_us = cost::estimate_us(&tiling, lowering, target.multiprocessors);
                Offer::Recipe(Arc::new(Hopper { entry: &row.entry, lowering: lowering.clone(), tiling, estimate_us }))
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
    estimate_us: f64,
}

impl Hopper {
    /// The kernel that adds the parts, if there are several.
    fn split_sum(&self) -> Option<&'static Entry> {
        let row = table::split_sum::ROWS.iter().find(|row| row.spec == self.tiling.spec.dtype);
        (self.tiling.parts > 1).then(|| &row.expect("each type has a row").entry)
    }

    fn partials(&self, workspace: u64) -> Partials {
        if self.tiling.parts == 1 {
            return Partials::zeroed();
        }
        let group_vectors = self.lowering.group_vectors();
        let row_vectors = group_vectors * self.tiling.schedule.groups.get();
        let part_vectors = u64::from(self.lowering.rows()) * u64::from(row_vectors);
        Partials { sums: Global::new(workspace), part_vectors, row_vectors, group_vectors }
    }

    fn destination(&self, operands: &RawOperands) -> Destination {
        let destination = self.lowering.destination();
        let plain = destination.vectors != 0 && self.tiling.parts == 1 && operands.is_plain();
        Destination { epilogue: operands.epilogue(self.tiling.spec.dtype), plain: plain.into(), ..destination }
    }
}

impl fmt::Display for Hopper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.entry.name, self.tiling)?;
        match self.lowering.strip_steps {
            1 => Ok(()),
            taps => write!(f, ", {taps} taps a strip"),
        }
    }
}

impl Recipe for Hopper {
    fn kernels(&self) -> Vec<&'static Entry> {
        [self.entry].into_iter().chain(self.split_sum()).collect()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace_bytes(&self) -> u64 {
        u64::from(self.tiling.parts) * self.partials(0).part_vectors * size_of::<[f32; VECTOR]>() as u64
    }

    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()> {
        let (lowering, tiling) = (&self.lowering, &self.tiling);
        let Tiling { schedule, buffers, blocks, .. } = *tiling;
        let (destination, partials) = (self.destination(operands), self.partials(operands.workspace));
        let params = conv_hopper::Params {
            input: queue.tensor_map(&lowering.input_map(schedule.tile_rows), operands.input)?,
            filter: queue.tensor_map(&lowering.filter_map(&tiling.spec), operands.filter)?,
            destination,
            partials,
            window: lowering.window(),
            reduction: lowering.reduction(tiling.part_strips),
            schedule,
            buffers,
            ..Zeroable::zeroed()
        };
        let grid = Grid { shared_bytes: tiling.shared_bytes(), overlaps_predecessor: true, ..Grid::of(blocks) };
        // SAFETY: the lowering and the tiling meet the kernel's contract, and the caller vouches for the operands.
        unsafe { queue.launch(self.entry, grid, &params) }?;

        let Some(entry) = self.split_sum() else { return Ok(()) };
        let params = split_sum::Params {
            destination,
            partials,
            row_vectors: Divisor::new(partials.row_vectors),
            group_vectors: Divisor::new(partials.group_vectors),
            parts: tiling.parts.into(),
        };
        let blocks = (partials.part_vectors as u32).div_ceil(entry.threads);
        // SAFETY: the first launch has written every kept row of every part.
        unsafe { queue.launch(entry, Grid { overlaps_predecessor: true, ..Grid::of(blocks) }, &params) }
    }
}

//! A planned sparse-times-dense product: its tables on the device, and its runs.

use std::marker::PhantomData;

use warpweft_kernels::ops::sparse::spmm::{Params, tiles};

use super::families::{Recipe, Split};
use super::problem::Problem;
use crate::plan::with_workspace;
use crate::planner::Planner;
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::problem::expectation::checked_regions;
use crate::sparse::families::row_sums::RowSums;
use crate::sparse::families::tile_work::Tiles;
use crate::sparse::plan::impl_sparse_plan;
use crate::sparse::problem::rows::Rows;
use crate::sparse::problem::segments::Cut;
use crate::sparse::problem::tables::{Table, Tables};
use crate::{Algorithm, Element, Spmm, SpmmCandidate, Untyped, View, ViewMut};

/// A sparse-times-dense product with its kernels chosen and loaded, for dense operands of `T` and values of `V`.
///
/// It owns tables on the device, may run on several streams at once, and gives the same bits every time. It prints as
/// its kernels' names, in a form that may change.
#[derive(Clone, Debug)]
pub struct SpmmPlan<T, V = T> {
    choice: Choice<Problem>,
    work: Work,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

#[derive(Clone, Debug, Default)]
struct Work {
    tables: Tables,
    /// Other plans on the pattern find it for as long as one holds it.
    cut: Option<Arc<Cut>>,
    /// The launch over the tiles, which comes first, without the operands and the factors.
    tiles: Option<(&'static Entry, Grid, tiles::Params)>,
    launches: Vec<RowSums>,
    /// For a dense GEMM, the rows whole, and the parameters that name them and their entries.
    whole_rows: Option<(Arc<Cut>, Params)>,
}

/// The device addresses and factors of one run, for [`SpmmPlan::run_raw`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SpmmOperands {
    /// The sparse matrix's first value.
    pub values: u64,
    /// The dense operand's first element.
    pub dense: u64,
    /// The output's first element.
    pub output: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](SpmmPlan::workspace_bytes), aligned to 16. It may hold garbage.
    pub workspace: u64,
    /// The factor of the product, which is ignored if it is 0.
    pub alpha: f64,
    /// The factor of the old output, which is read only if it is not 0.
    pub beta: f64,
}

impl SpmmOperands {
    /// The plain product without workspace. Set the other fields as needed.
    pub fn new(values: u64, dense: u64, output: u64) -> Self {
        Self { values, dense, output, workspace: 0, alpha: 1.0, beta: 0.0 }
    }
}

impl Work {
    fn new(problem: &Problem, recipe: &Recipe, rows: &Rows, target: &Target) -> Result<Self> {
        let (Problem { dtype, output, .. }, mut work) = (problem, Self::default());
        let tiled = recipe
            .tiles
            .as_ref()
            .and_then(|(tiles, _)| Some([&tiles.tiling.sources, &tiles.tiling.values.as_ref()?.1]));
        let [sources, positions] = tiled.unwrap_or([&rows.sources, &rows.positions]).map(|it| work.tables.share(it));
        let multiply = |segments: &Table| {
            let sums = RowSums::of_entries(segments, output, *dtype, recipe.dense.elements_a_load(), target)?;
            Ok::<_, Error>(RowSums { params: Params { sources, positions, ..sums.params }, ..sums })
        };
        if recipe.densified.is_some() {
            let whole = rows.cut(u32::MAX)?;
            let [sources, positions] = [&rows.sources, &rows.positions].map(|it| work.tables.share(it));
            let params =
                Params { segments: work.tables.share(&whole.segments), sources, positions, ..Params::zeroed() };
            work.whole_rows = Some((whole, params));
        }
        match recipe.split {
            Split::Partials { longest, .. } => {
                let cut = match &recipe.tiles {
                    Some((tiles, slice)) => Arc::new(work.add_tiles(problem, tiles, *slice, longest)?),
                    None => rows.cut(longest)?,
                };
                work.launches.push(multiply(work.tables.keep(&cut.segments))?);
                work.launches.push(RowSums::of_partials(work.tables.keep(&cut.cut_rows), output, *dtype, target)?);
                work.cut = Some(cut);
            }
            Split::Rounds { longest } => {
                for round in rows.rounds(longest)? {
                    work.launches.push(multiply(work.tables.keep(&round))?);
                }
            }
        }
        Ok(work)
    }

    /// Adds the launch over `tiles` in slices of the depth, and returns the other entries in segments of this `length`.
    fn add_tiles(&mut self, problem: &Problem, tiles: &Tiles, slice: u32, length: u32) -> Result<Cut> {
        let (Problem { dense, output, .. }, tables) = (problem, &mut self.tables);
        let (work, grid, cut) = tiles.cut(length, [output, dense].map(|it| it.sizes[1] as usize), tables)?;
        let (bitmaps, _) = tiles.tiling.values.as_ref().expect("the tiles were found for values");
        let [batches, _, depth] = output.sizes;
        let common = Params {
            positions: tables.share(&bitmaps.positions),
            vectors: WideDivisor::new(depth / 2),
            batches: WideDivisor::new(batches),
            stores_vectors: output.is_in_vectors().into(),
            ..Params::zeroed()
        };
        let params = tiles::Params {
            common,
            work,
            words: tables.share(&bitmaps.words),
            slices: Divisor::new((depth as u32).div_ceil(slice)),
            is_transposed: problem.transposed.into(),
        };
        self.tiles = Some((tiles.entry, Grid { shared_bytes: tiles::shared_bytes(slice), ..grid }, params));
        Ok(cut)
    }
}

impl_sparse_plan! {
    /// Analyses the pattern on the device, and loads the kernels.
    ///
    /// # Errors
    ///
    /// If the description is illegal, a forced algorithm cannot take it, there is too little memory, or the driver
    /// fails.
    Spmm, SpmmCandidate, SpmmPlan
}

impl<T: Element, V: Element> SpmmPlan<T, V> {
    /// Enqueues `output = sparse · dense`. The output's old contents are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short, less aligned than planned or on another device, or the workspace does not fit.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        values: impl Into<View<'a, V>>,
        dense: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_scaled(stream, values, dense, output, [1.0, 0.0])
    }

    /// Enqueues `output = α · sparse · dense + β · output`, given `[α, β]`. If α is 0 the product is ignored,
    /// and if β is 0 the output is not read.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_scaled<'a>(
        &self,
        stream: &Stream,
        values: impl Into<View<'a, V>>,
        dense: impl Into<View<'a, T>>,
        output: impl Into<ViewMut<'a, T>>,
        [alpha, beta]: [f64; 2],
    ) -> Result<()> {
        stream.device().require_same(self.device(), "plan")?;
        let values = self.problem().values.expected.read(values.into(), stream)?;
        let dense = self.problem().dense.expected.read(dense.into(), stream)?;
        let output = self.problem().output.expected.write(output.into(), stream)?;
        self.work.tables.read_on(stream)?;
        // SAFETY: the operands are long enough and the borrows keep the output apart from the others. Each buffer knows
        // of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &SpmmOperands { values, dense, output, workspace, alpha, beta })
        })
    }
}

impl<T, V> SpmmPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream, as [`SddmmPlan::run_raw`](crate::SddmmPlan::run_raw) does.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null or less aligned than planned, or the launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is needed points to as much of the
    /// device's memory as the plan needs. That memory and the plan, whose tables the run reads, live until the run has
    /// ended. Until then nothing else writes any operand, or reads the output or the workspace. Those two overlap no
    /// other operand.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &SpmmOperands) -> Result<()> {
        let (Problem { dtype, values, dense, output, .. }, work) = (self.problem(), &self.work);
        let recipe = &self.choice.recipe;
        if work.launches.is_empty() {
            return Ok(());
        }
        let expected = [output.expected, values.expected, dense.expected];
        let addresses = [operands.output, operands.values, operands.dense];
        let given = checked_regions(expected, addresses, None, (operands.workspace, self.workspace_bytes()))?;
        let regions: Vec<_> = given.into_iter().chain(work.tables.regions()).collect();
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;

        let filled = |params: Params, beta: f64| Params {
            values: values.at(operands.values),
            dense: dense.at(operands.dense),
            output: output.at(operands.output),
            partials: Global::new(operands.workspace + recipe.dense.repack.cost.bytes),
            alpha: Scalar::new(operands.alpha, *dtype),
            beta: Scalar::new(beta, *dtype),
            accumulates: (beta != 0.0).into(),
            ..params
        };
        // The last launch could not restore an old output, and with α = 0 the product is left out.
        if let (Some(densified), Some((_, rows))) = (&recipe.densified, &work.whole_rows)
            && (operands.beta == 0.0 && operands.alpha as f32 != 0.0)
        {
            let factors = (operands.workspace, operands.alpha);
            // SAFETY: the caller's contract, and the alignments were just checked.
            return unsafe { densified.enqueue(queue, self.problem(), &filled(*rows, 0.0), factors) };
        }

        // SAFETY: as above.
        let [dense] = unsafe { recipe.dense.enqueue(queue, [operands.dense], operands.workspace) }?;
        let filled = |params, beta| Params { dense, ..filled(params, beta) };
        if let Some((entry, grid, params)) = work.tiles {
            // SAFETY: as above. The tables come from the validated pattern, and the family has checked the strides.
            unsafe {
                queue.launch(entry, grid, &tiles::Params { common: filled(params.common, operands.beta), ..params })
            }?;
        }
        work.launches.iter().enumerate().try_for_each(|(index, sums)| {
            let beta = if matches!(recipe.split, Split::Rounds { .. }) && index > 0 { 1.0 } else { operands.beta };
            // SAFETY: as above.
            unsafe { sums.enqueue(queue, &filled(sums.params, beta)) }
        })
    }

    /// The algorithm that was chosen.
    pub fn algorithm(&self) -> Algorithm {
        self.choice.algorithm()
    }

    /// The elements that a buffer for the values must have.
    pub fn values_len(&self) -> usize {
        self.problem().values.expected.elements as usize
    }

    /// The elements that a buffer for the dense operand must have.
    pub fn dense_len(&self) -> usize {
        self.problem().dense.expected.elements as usize
    }

    /// The elements that an output buffer must have.
    pub fn output_len(&self) -> usize {
        self.problem().output.expected.elements as usize
    }

    fn problem(&self) -> &Problem {
        &self.choice.planner.problem
    }

    fn kernels(&self) -> Vec<&'static Entry> {
        let first = [self.choice.recipe.dense.repack.kernel(), self.work.tiles.map(|(entry, ..)| entry)];
        let gathers = first.into_iter().chain(self.work.launches.iter().map(RowSums::kernel)).flatten();
        self.choice.recipe.densified.iter().flat_map(|it| it.kernels()).chain(gathers).collect()
    }
}

impl<T, V> fmt::Display for SpmmPlan<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<_> = self.kernels().iter().map(|entry| entry.name).collect();
        names.dedup();
        if names.is_empty() { f.pad("no launch, as the output is empty") } else { f.pad(&names.join(", ")) }
    }
}

impl Tunable for Problem {
    type Plan = SpmmPlan<Untyped>;

    fn cache_key(&self) -> Result<String> {
        let ([dense, output], values) = ([self.dense, self.output].map(|it| it.cache_key()), self.values.cache_key());
        let (pattern, Self { dtype, precision, transposed, .. }) = (self.pattern.cache_key()?, self);
        let operands = format!("values {values}, dense {dense}, output {output}");
        Ok(format!("SpMM of {pattern} in {dtype}, precision {precision:?}, transposed {transposed}, {operands}"))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let Self { dtype, values, dense, output, .. } = *choice.planner.problem;
        let [dense, output] = [dense, output].map(|matrices| (dtype, matrices.expected.elements));
        vec![(values.dtypes[1], values.expected.elements), dense, output]
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        let Choice { planner, recipe, .. } = choice;
        let work = recipe
            .rows
            .as_ref()
            .map_or(Ok(Work::default()), |rows| Work::new(&planner.problem, recipe, rows, &planner.device.target))?;
        let plan =
            SpmmPlan { dtypes: choice.planner.problem.values.dtypes, choice: choice.clone(), work, types: PhantomData };
        plan.device().backend().load(&plan.kernels()).map(|()| plan)
    }

    fn await_tables(plan: &Self::Plan, stream: &Stream) -> Result<()> {
        plan.work.tables.read_on(stream)
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let operands = SpmmOperands { workspace, ..SpmmOperands::new(tensors[0], tensors[1], tensors[2]) };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

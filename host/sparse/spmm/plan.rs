//! A planned sparse-times-dense product: its tables on the device, and its runs.

use std::marker::PhantomData;

use warpweft_kernels::ops::sparse::spmm::Params;
use warpweft_kernels::table::spmm::ROWS;

use super::families::segments::{Segments, in_rounds};
use super::families::{Rows, Split, row_elements};
use super::problem::Problem;
use crate::plan::with_workspace;
use crate::planner::Planner;
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::problem::expectation::checked_regions;
use crate::sparse::plan::impl_sparse_plan;
use crate::sparse::problem::tables::Tables;
use crate::{Element, Spmm, SpmmCandidate, Untyped, View, ViewMut};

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
    /// Each with all its parameters but the operands.
    launches: Vec<(&'static Entry, Params)>,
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
    fn new(Choice { planner, recipe, .. }: &Choice<Problem>, rows: &Rows) -> Result<Self> {
        let (problem, stream, mut work) = (&*planner.problem, planner.device.stream()?, Self::default());
        let (&Problem { dtype, output, .. }, vector) = (problem, recipe.dense.elements_a_load());
        let ([batches, _, depth], starts) = (output.sizes, &rows.grouping.starts);
        let sources = match &rows.sources {
            None => work.tables.share(&problem.pattern.lists[usize::from(!problem.transposed)]),
            Some(sources) => work.tables.upload(&stream, "sources", sources)?,
        };
        let positions = work.tables.upload(&stream, "positions", rows.grouping.order.as_deref().unwrap_or_default())?;
        let launches = match recipe.split {
            Split::Partials { longest, .. } => {
                let Segments { segments, cut_rows } = Segments::new(starts, longest)?;
                vec![(segments, vector, false), (cut_rows, 1, true)]
            }
            Split::Rounds { longest } => {
                in_rounds(starts, longest)?.into_iter().map(|it| (it, vector, false)).collect()
            }
        };
        for (segments, vector, adds_partials) in launches.iter().filter(|(segments, ..)| !segments.is_empty()) {
            let entry = entry_for(ROWS, |spec| {
                spec.vector.dtype == dtype
                    && u64::from(spec.vector.elements) == *vector
                    && spec.adds_partials == *adds_partials
            });
            let params = Params {
                segments: work.tables.upload(&stream, "segments", segments)?,
                sources,
                positions,
                vectors: WideDivisor::new(depth / vector),
                batches: WideDivisor::new(batches),
                items: row_elements(problem, segments.len() as u64)? / vector,
                stores_vectors: output.is_in_vectors().into(),
                ..Params::zeroed()
            };
            work.launches.push((entry, params));
        }
        Ok(work)
    }
}

impl_sparse_plan! {
    /// Balances the pattern's rows, in time and memory linear in its entries and sides, and loads the kernels.
    ///
    /// # Errors
    ///
    /// If the description is illegal, there is too little memory, or the driver fails.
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

        // SAFETY: the caller's contract, and the alignments were just checked.
        let [dense] = unsafe { recipe.dense.enqueue(queue, [operands.dense], operands.workspace) }?;
        work.launches.iter().enumerate().try_for_each(|(index, &(entry, params))| {
            let beta = if matches!(recipe.split, Split::Rounds { .. }) && index > 0 { 1.0 } else { operands.beta };
            let params = Params {
                values: values.at(operands.values),
                dense,
                output: output.at(operands.output),
                partials: Global::new(operands.workspace + recipe.dense.repack.cost.bytes),
                alpha: Scalar::new(operands.alpha, *dtype),
                beta: Scalar::new(beta, *dtype),
                accumulates: (beta != 0.0).into(),
                ..params
            };
            // SAFETY: as above. The tables come from the validated pattern.
            unsafe { queue.launch(entry, Grid::capped(params.items.div_ceil(entry.threads.into())), &params) }
        })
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
        self.choice
            .recipe
            .dense
            .repack
            .kernel()
            .into_iter()
            .chain(self.work.launches.iter().map(|&(entry, _)| entry))
            .collect()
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
        let (pattern, Self { dtype, transposed, .. }) = (self.pattern.cache_key()?, self);
        Ok(format!(
            "SpMM of {pattern} in {dtype}, transposed {transposed}, values {values}, dense {dense}, output {output}"
        ))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let Self { dtype, values, dense, output, .. } = *choice.planner.problem;
        let [dense, output] = [dense, output].map(|matrices| (dtype, matrices.expected.elements));
        vec![(values.dtypes[1], values.expected.elements), dense, output]
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        let mut choice = choice.clone();
        let work = choice.recipe.rows.take().map_or(Ok(Work::default()), |rows| Work::new(&choice, &rows))?;
        let plan = SpmmPlan { dtypes: choice.planner.problem.values.dtypes, choice, work, types: PhantomData };
        plan.device().backend().load(&plan.kernels()).map(|()| plan)
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let operands = SpmmOperands { workspace, ..SpmmOperands::new(tensors[0], tensors[1], tensors[2]) };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

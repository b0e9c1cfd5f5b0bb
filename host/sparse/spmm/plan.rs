//! A planned sparse-times-dense product: its tables on the device, and its runs.

use std::marker::PhantomData;

use warpweft_kernels::ops::sparse::spmm::Params;

use super::families::Split;
use super::problem::Problem;
use crate::plan::with_workspace;
use crate::planner::Planner;
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::problem::expectation::checked_regions;
use crate::sparse::families::row_sums::RowSums;
use crate::sparse::plan::impl_sparse_plan;
use crate::sparse::problem::rows::{Cut, Rows};
use crate::sparse::problem::segments::in_rounds;
use crate::sparse::problem::tables::{Table, Tables};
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
    /// Other plans on the pattern find it for as long as one holds it.
    cut: Option<Arc<Cut>>,
    launches: Vec<RowSums>,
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
        let (Problem { dtype, output, .. }, mut work) = (&*planner.problem, Self::default());
        let (sources, positions) = (work.tables.share(&rows.sources), work.tables.share(&rows.positions));
        let multiply = |segments: &Table| {
            let sums = RowSums::of_entries(segments, output, *dtype, recipe.dense.elements_a_load())?;
            Ok::<_, Error>(RowSums { params: Params { sources, positions, ..sums.params }, ..sums })
        };
        match recipe.split {
            Split::Partials { longest, .. } => {
                let cut = work.cut.insert(rows.cut(longest)?);
                work.launches.push(multiply(work.tables.keep(&cut.segments))?);
                work.launches.push(RowSums::of_partials(work.tables.keep(&cut.cut_rows), output, *dtype)?);
            }
            Split::Rounds { longest } => {
                let stream = planner.device.stream()?;
                for round in in_rounds(rows, longest)? {
                    work.launches.push(multiply(work.tables.keep(&Table::upload(&stream, "segments", &round)?))?);
                }
            }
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
        work.launches.iter().enumerate().try_for_each(|(index, sums)| {
            let beta = if matches!(recipe.split, Split::Rounds { .. }) && index > 0 { 1.0 } else { operands.beta };
            let params = Params {
                values: values.at(operands.values),
                dense,
                output: output.at(operands.output),
                partials: Global::new(operands.workspace + recipe.dense.repack.cost.bytes),
                alpha: Scalar::new(operands.alpha, *dtype),
                beta: Scalar::new(beta, *dtype),
                accumulates: (beta != 0.0).into(),
                ..sums.params
            };
            // SAFETY: as above. The tables come from the validated pattern.
            unsafe { sums.enqueue(queue, &params) }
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
            .chain(self.work.launches.iter().filter_map(RowSums::kernel))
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
        let work = choice.recipe.rows.as_ref().map_or(Ok(Work::default()), |rows| Work::new(choice, rows))?;
        let plan =
            SpmmPlan { dtypes: choice.planner.problem.values.dtypes, choice: choice.clone(), work, types: PhantomData };
        plan.device().backend().load(&plan.kernels()).map(|()| plan)
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let operands = SpmmOperands { workspace, ..SpmmOperands::new(tensors[0], tensors[1], tensors[2]) };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

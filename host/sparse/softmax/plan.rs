//! A planned softmax: its launches, and its runs in both directions.

use std::marker::PhantomData;

use warpweft_kernels::ops::sparse::softmax::{Params, Phase};
use warpweft_kernels::table::softmax::ROWS;

use super::problem::Problem;
use crate::plan::with_workspace;
use crate::prelude::*;
use crate::problem::expectation::{Expectation, checked_regions};
use crate::sparse::families::balance::{Launch, Spread, balanced_length, fitting_length};
use crate::sparse::problem::rows::Rows;
use crate::sparse::problem::segments::Cut;
use crate::sparse::problem::tables::Tables;
use crate::{Element, Softmax, Untyped, View, ViewMut};

const THREADS_A_MULTIPROCESSOR: f64 = 1024.0;

/// A softmax and its backward pass with their kernel loaded, for values of `T`.
///
/// It owns tables on the device, may run on several streams at once, and gives the same bits every time. It prints as
/// its kernel's name and the choices made for it, in a form that may change.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}", work.description)]
pub struct SoftmaxPlan<T> {
    problem: Problem,
    work: Work,
    element: PhantomData<T>,
}

#[derive(Clone, Debug)]
struct Work {
    /// Other plans on the pattern find these for as long as one holds them.
    _analyses: (Arc<Rows>, Arc<Cut>),
    tables: Tables,
    positions: Global<u32>,
    launches: [(Phase, Launch); 3],
    workspace_bytes: usize,
    description: String,
}

/// The device addresses of one run, for [`SoftmaxPlan::run_raw`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SoftmaxOperands {
    /// The scores or, backward, the weights.
    pub input: u64,
    /// The weights' gradient for a backward pass, and 0 for a forward one.
    pub gradient: u64,
    /// The weights or, backward, the scores' gradient.
    pub output: u64,
    /// Scratch memory of the plan's [`workspace_bytes`](SoftmaxPlan::workspace_bytes), aligned to 16. It may hold garbage.
    pub workspace: u64,
}

impl SoftmaxOperands {
    /// A forward pass without workspace. Set the other fields as needed.
    pub fn new(input: u64, output: u64) -> Self {
        Self { input, gradient: 0, output, workspace: 0 }
    }
}

impl Work {
    fn new(&Problem { ref pattern, batches, values, workspace_limit }: &Problem, target: &Target) -> Result<Self> {
        let (rows, dtype, entries) = (Rows::of(pattern, false)?, values.dtypes[0], pattern.len());
        // A lane has one or two entries of a typical row.
        let lanes = (entries / pattern.shape()[0].max(1) / 2).next_power_of_two().min(LANES as usize) as u32;
        let share =
            entries as f64 * f64::from(batches) / (THREADS_A_MULTIPROCESSOR * f64::from(target.multiprocessors));
        let slot_bytes = u64::from(batches) * 2 * sum_type(dtype).size() as u64;
        let length = lanes * balanced_length(rows.longest.div_ceil(lanes), share);
        let (length, slots) =
            fitting_length(&rows, length, |slots| slots.saturating_mul(slot_bytes) <= workspace_limit)?;

        let (cut, entry, mut tables) = (rows.cut(length)?, entry_for(ROWS, |&it| it == dtype), Tables::default());
        let spread = Spread::new(batches, lanes);
        let spread = if values.strides[0] < values.strides[1] { spread } else { spread.head_by_head() };
        let mut launch = |spread: Spread, segments| spread.over(tables.keep(segments), entry);
        let launches = [
            (Phase::Reduce, launch(spread, &cut.pieces)?),
            (Phase::Merge, launch(Spread::new(batches, LANES), &cut.cut_rows)?),
            (Phase::Finish, launch(spread, &cut.segments)?),
        ];
        let segments = if slots == 0 { "whole rows".into() } else { format!("rows in segments of {length}") };
        Ok(Self {
            positions: tables.share(&rows.positions),
            tables,
            launches,
            workspace_bytes: (slots * slot_bytes) as usize,
            description: format!("{}: subwarps of {lanes}, {segments}", entry.name),
            _analyses: (rows, cut),
        })
    }
}

impl Softmax {
    /// Balances the pattern's rows on the device, and loads the kernel.
    ///
    /// # Errors
    ///
    /// If the description is illegal, there is too little memory, or the driver fails.
    pub fn plan<T: Element>(&self, device: &Device) -> Result<SoftmaxPlan<T>> {
        self.plan_untyped(T::DTYPE, device)?.typed()
    }

    /// As [`Self::plan`], for a type that is known only at run time.
    ///
    /// # Errors
    ///
    /// As [`Self::plan`].
    pub fn plan_untyped(&self, dtype: DType, device: &Device) -> Result<SoftmaxPlan<Untyped>> {
        let problem = self.validate(dtype, device)?;
        let work = Work::new(&problem, &device.target)?;
        device.backend().load(&[work.launches[0].1.entry])?;
        Ok(SoftmaxPlan { problem, work, element: PhantomData })
    }
}

impl SoftmaxPlan<Untyped> {
    /// The same plan, with safe calls on buffers of `T`.
    ///
    /// # Errors
    ///
    /// If it was planned for another type.
    pub fn typed<T: Element>(self) -> Result<SoftmaxPlan<T>> {
        require!(self.dtype() == T::DTYPE, "the plan is for values of {}, not {}", self.dtype(), T::DTYPE);
        Ok(SoftmaxPlan { problem: self.problem, work: self.work, element: PhantomData })
    }
}

impl<T: Element> SoftmaxPlan<T> {
    /// Enqueues the softmax. The old weights are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short or on another device, or the workspace does not fit.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        scores: impl Into<View<'a, T>>,
        weights: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_views(stream, scores.into(), None, weights.into())
    }

    /// Enqueues the backward pass, which takes the forward pass's weights and their gradient to that of the scores.
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_backward<'a>(
        &self,
        stream: &Stream,
        weights: impl Into<View<'a, T>>,
        weights_gradient: impl Into<View<'a, T>>,
        scores_gradient: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.run_views(stream, weights.into(), Some(weights_gradient.into()), scores_gradient.into())
    }

    fn run_views(
        &self,
        stream: &Stream,
        input: View<'_, T>,
        gradient: Option<View<'_, T>>,
        output: ViewMut<'_, T>,
    ) -> Result<()> {
        stream.device().require_same(self.device(), "plan")?;
        let [for_input, for_gradient, for_output] = self.expectations();
        let (input, output) = (for_input.read(input, stream)?, for_output.write(output, stream)?);
        let gradient = gradient.map_or(Ok(0), |gradient| for_gradient.read(gradient, stream))?;
        self.work.tables.read_on(stream)?;
        // SAFETY: the operands are long enough and the borrows keep the output apart from the others. Each buffer knows
        // of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &SoftmaxOperands { input, gradient, output, workspace })
        })
    }
}

impl<T> SoftmaxPlan<T> {
    /// Enqueues either pass on a caller's memory and stream, as [`SddmmPlan::run_raw`](crate::SddmmPlan::run_raw) does.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null or misaligned, or a launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is needed points to as much of the
    /// device's memory as the plan needs. That memory and the plan, whose tables the run reads, live until the run has
    /// ended. Until then nothing else writes any operand, or reads the output or the workspace. Those two overlap no
    /// other operand.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &SoftmaxOperands) -> Result<()> {
        if self.values_len() == 0 {
            return Ok(());
        }
        let (&SoftmaxOperands { input, gradient, output, workspace }, work) = (operands, &self.work);
        let [for_input, for_gradient, for_output] = self.expectations();
        let expected = [for_input, for_gradient.only_if(gradient != 0), for_output];
        let given = checked_regions(expected, [input, gradient, output], None, (workspace, work.workspace_bytes))?;
        let regions: Vec<_> = given.into_iter().chain(work.tables.regions()).collect();
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;

        let [input, gradient, output] = [input, gradient, output].map(|address| self.problem.values.at(address));
        let (positions, partials) = (work.positions, Global::new(workspace));
        work.launches.iter().try_for_each(|&(phase, launch)| {
            let params =
                Params { work: launch.work, input, gradient, output, positions, partials, phase: phase as u64 };
            // SAFETY: the caller's contract, and the operands were just checked. The tables come from the pattern.
            unsafe { launch.enqueue(queue, &params) }
        })
    }

    /// What the input, the gradient and the output must be.
    fn expectations(&self) -> [Expectation; 3] {
        let like_values = |(name, writable)| Expectation { name, writable, ..self.problem.values.expected };
        [("input", false), ("gradient", false), ("output", true)].map(like_values)
    }

    /// The elements that a buffer for any operand must have.
    pub fn values_len(&self) -> usize {
        self.problem.values.expected.elements as usize
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.problem.values.dtypes[0]
    }

    /// The scratch memory that a run needs. A safe run takes it from the stream's pool.
    pub fn workspace_bytes(&self) -> usize {
        self.work.workspace_bytes
    }

    /// The device memory that its runs read besides the operands, which other plans on the pattern may share.
    pub fn table_bytes(&self) -> usize {
        self.work.tables.bytes()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.problem.pattern.device()
    }
}

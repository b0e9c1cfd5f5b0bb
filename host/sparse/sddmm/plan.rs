//! A planned SDDMM: its tables on the device, and its runs.

use std::borrow::Cow;
use std::marker::PhantomData;

use warpweft_kernels::gemm::epilogue::sample::{Corner, Tiles};
use warpweft_kernels::gemm::epilogue::values::Results;
use warpweft_kernels::ops::sparse::dense::Dense;

use super::families::gather::List;
use super::families::{Recipe, Tiled};
use super::problem::Problem;
use crate::plan::with_workspace;
use crate::planner::Planner;
use crate::planner::candidate::Choice;
use crate::planner::stopwatch::Tunable;
use crate::prelude::*;
use crate::problem::expectation::{Expectation, checked_regions};
use crate::sparse::plan::impl_sparse_plan;
use crate::sparse::problem::bitmaps::Bitmaps;
use crate::sparse::problem::tables::Tables;
use crate::{Algorithm, Element, Sddmm, SddmmCandidate, SddmmEpilogue, SddmmOperands, Untyped, View, ViewMut};

/// An SDDMM with its kernels chosen and loaded, for operands of `T` and values of `V`. It prints as its candidate does.
///
/// It owns tables on the device, may run on several streams at once, and gives the same bits every time.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}", choice.recipe)]
pub struct SddmmPlan<T, V = T> {
    choice: Choice<Problem>,
    work: Work,
    dtypes: [DType; 2],
    types: PhantomData<(T, V)>,
}

#[derive(Clone, Debug, Default)]
struct Work {
    tables: Tables,
    /// Other plans on the pattern find them for as long as one holds them.
    _bitmaps: Option<Arc<Bitmaps>>,
    tiles: Option<Tiles>,
    list: Option<List>,
}

impl Work {
    /// Every entry, from the pattern's own lists.
    fn gathered(problem: &Problem) -> Self {
        let (pattern, mut tables) = (&problem.pattern, Tables::default());
        let [rows, columns] = problem.lists.each_ref().map(|list| tables.share(list));
        let list = List { rows, columns, positions: Global::new(0), entries: pattern.len() as u32 };
        Self { tables, list: Some(list), ..Self::default() }
    }

    fn divided(problem: &Problem, Tiled { kernel, least, .. }: Tiled) -> Result<Self> {
        let (bitmaps, mut tables) = (Bitmaps::of(&problem.pattern, kernel.shape, least)?, Tables::default());
        let (Bitmaps { corners, words, positions, others }, count) =
            (&*bitmaps, bitmaps.corners.count::<Corner>() as u32);
        let tiles = Tiles {
            corners: tables.share(corners),
            words: tables.share(words),
            positions: tables.share(positions),
            count: Divisor::new(count),
            items: count * problem.batches as u32,
        };
        let [rows, columns] = others.lists.each_ref().map(|list| tables.share(list));
        let list = List { rows, columns, positions: tables.share(&others.positions), entries: others.len };
        Ok(Self {
            tables,
            tiles: Some(tiles),
            list: Some(list).filter(|list| list.entries > 0),
            _bitmaps: Some(bitmaps),
        })
    }
}

impl_sparse_plan! {
    /// Analyses the pattern on the device, and plans the product that is expected to be fastest.
    ///
    /// # Errors
    ///
    /// If the description is illegal, a forced algorithm cannot take it, there is too little memory, or the driver
    /// fails.
    Sddmm, SddmmCandidate, SddmmPlan
}

impl<T: Element, V: Element> SddmmPlan<T, V> {
    /// Enqueues the products, in the order of the pattern's entries. The old values are not read.
    ///
    /// # Errors
    ///
    /// If an operand is too short, less aligned than planned or on another device, or the workspace does not fit.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        values: impl Into<ViewMut<'a, V>>,
    ) -> Result<()> {
        self.run_fused(stream, a, b, values, SddmmEpilogue::new())
    }

    /// As [`Self::run`], with an [`SddmmEpilogue`].
    ///
    /// # Errors
    ///
    /// As [`Self::run`].
    pub fn run_fused<'a>(
        &self,
        stream: &Stream,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'a, T>>,
        values: impl Into<ViewMut<'a, V>>,
        SddmmEpilogue { alpha, beta, factors }: SddmmEpilogue<'a, V>,
    ) -> Result<()> {
        stream.device().require_same(self.device(), "plan")?;
        let [for_a, for_b, for_values, for_factors] = self.expectations();
        let (a, b) = (for_a.read(a.into(), stream)?, for_b.read(b.into(), stream)?);
        let factors = factors.map_or(Ok(0), |factors| for_factors.read(factors, stream))?;
        let values = for_values.write(values.into(), stream)?;
        self.work_for(alpha).tables.read_on(stream)?;
        // SAFETY: the operands are long enough and the borrows keep the values apart from the others. Each buffer knows
        // of this stream, so conflicting uses and its release come after the run.
        with_workspace(stream, self.workspace_bytes(), |workspace| unsafe {
            self.run_raw(stream.as_raw(), &SddmmOperands { a, b, values, workspace, factors, alpha, beta })
        })
    }
}

impl<T, V> SddmmPlan<T, V> {
    /// Enqueues a run on a caller's memory and stream. It allocates nothing, waits for nothing and tracks nothing, so
    /// it can be captured in a CUDA graph.
    ///
    /// # Errors
    ///
    /// If an address that is needed is null or less aligned than planned, or the launch fails.
    ///
    /// # Safety
    ///
    /// The stream belongs to the device's primary context. Each address that is needed points to as much of the
    /// device's memory as the plan needs. That memory and the plan, whose tables the run reads, live until the run has
    /// ended. Until then nothing else writes any operand, or reads the values or the workspace. Those two overlap no
    /// other operand, except that the factors may be exactly the values.
    pub unsafe fn run_raw(&self, stream: RawStream, operands: &SddmmOperands) -> Result<()> {
        if self.values_len() == 0 {
            return Ok(());
        }
        let &SddmmOperands { a, b, values, workspace, factors, alpha, .. } = operands;
        let [for_a, for_b, for_values, for_factors] = self.expectations();
        let expected = [for_a, for_b, for_values, for_factors.only_if(factors != 0)];
        let addresses = [a, b, values, factors];
        let given = checked_regions(expected, addresses, Some("factors"), (workspace, self.workspace_bytes()))?;
        let work = self.work_for(alpha);
        let regions: Vec<_> = given.into_iter().chain(work.tables.regions()).collect();
        let queue = &Queue::new(self.device().backend(), stream, &regions)?;
        let (Recipe { operands: repacked, tiled, gather, .. }, results) = (&self.choice.recipe, self.results(operands));

        // SAFETY: the caller's contract, and the alignments were just checked. The tables come from the validated
        // pattern, and give each entry to one of the two kernels.
        unsafe {
            let (gather, dense) = if alpha == 0.0 {
                (gather.without_depth(), [Dense::zeroed(); 2])
            } else {
                (*gather, repacked.enqueue(queue, [a, b], workspace)?)
            };
            if let Some((tiled, tiles)) = tiled.zip(work.tiles) {
                tiled.kernel.enqueue(queue, tiles, dense, results)?;
            }
            work.list.map_or(Ok(()), |list| gather.enqueue(queue, list, dense, results))
        }
    }

    /// With α = 0 no product is computed, as it might be NaN: the gather kernel only scales the old value of each entry.
    fn work_for(&self, alpha: f64) -> Cow<'_, Work> {
        if alpha == 0.0 { Cow::Owned(Work::gathered(&self.choice.planner.problem)) } else { Cow::Borrowed(&self.work) }
    }

    /// What A, B, the values and the factors must be.
    fn expectations(&self) -> [Expectation; 4] {
        let (values, [a, b]) = (self.choice.planner.problem.values.expected, self.choice.planner.problem.operands);
        [a.expected, b.expected, values, Expectation { name: "array of factors", writable: false, ..values }]
    }

    fn results(&self, &SddmmOperands { values, factors, alpha, beta, .. }: &SddmmOperands) -> Results {
        let problem = &self.choice.planner.problem;
        let (values, factors) = (problem.values.at(values), if alpha == 0.0 { 0 } else { factors });
        let is_plain = factors == 0 && beta == 0.0 && values.wide == 0;
        let stride_bytes = u32::try_from(values.entry_stride * problem.values.expected.size);
        Results {
            values,
            factors: Global::new(factors),
            alpha: Scalar::new(alpha, problem.dtype),
            beta: Scalar::new(beta, problem.dtype),
            accumulates: (beta != 0.0).into(),
            plain_stride: stride_bytes.ok().filter(|_| is_plain).unwrap_or(0),
        }
    }

    /// The elements that a buffer for A must have.
    pub fn a_len(&self) -> usize {
        self.expectations()[0].elements as usize
    }

    /// The elements that a buffer for B must have.
    pub fn b_len(&self) -> usize {
        self.expectations()[1].elements as usize
    }

    /// The elements that a buffer for the values must have.
    pub fn values_len(&self) -> usize {
        self.expectations()[2].elements as usize
    }

    /// The algorithm that was chosen.
    pub fn algorithm(&self) -> Algorithm {
        self.choice.algorithm()
    }
}

impl Tunable for Problem {
    type Plan = SddmmPlan<Untyped>;

    fn cache_key(&self) -> Result<String> {
        let ([a, b], values) = (self.operands.map(|operand| operand.cache_key()), self.values.cache_key());
        let (pattern, Self { dtype, precision, .. }) = (self.pattern.cache_key()?, self);
        Ok(format!("SDDMM of {pattern} in {dtype}, precision {precision:?}, A {a}, B {b}, values {values}"))
    }

    fn tensors(choice: &Choice<Self>) -> Vec<(DType, u64)> {
        let Self { dtype, operands: [a, b], values, .. } = *choice.planner.problem;
        vec![(dtype, a.expected.elements), (dtype, b.expected.elements), (values.dtypes[1], values.expected.elements)]
    }

    fn plan(choice: &Choice<Self>) -> Result<Self::Plan> {
        let Choice { planner, recipe, .. } = choice;
        let work = match recipe.tiled {
            Some(tiled) => Work::divided(&planner.problem, tiled)?,
            None if recipe.gathered == 0 => Work::default(),
            None => Work::gathered(&planner.problem),
        };
        // Any plan's run may have α = 0, and so need the gather kernel.
        planner.device.backend().load(&[recipe.kernels(), vec![recipe.gather.entry]].concat())?;
        Ok(SddmmPlan { choice: choice.clone(), work, dtypes: planner.problem.values.dtypes, types: PhantomData })
    }

    fn await_tables(plan: &Self::Plan, stream: &Stream) -> Result<()> {
        plan.work.tables.read_on(stream)
    }

    unsafe fn run(plan: &Self::Plan, stream: RawStream, tensors: &[u64], workspace: u64) -> Result<()> {
        let operands = SddmmOperands { workspace, ..SddmmOperands::new(tensors[0], tensors[1], tensors[2]) };
        // SAFETY: the caller vouches for distinct buffers of the planned lengths, and keeps the plan.
        unsafe { plan.run_raw(stream, &operands) }
    }
}

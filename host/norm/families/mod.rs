//! The recipes of a normalisation: one launch whose tiles have whole groups, or two with a merge between them. A
//! convolution can take the place of the first.

mod cost;
mod division;
mod view;

use warpweft_kernels::ops::norm::cursor::Tensor;
use warpweft_kernels::ops::norm::tile::Tiling;
use warpweft_kernels::ops::norm::{Spec, THREADS, merge, tiled};
use warpweft_kernels::table::Row;
use warpweft_kernels::table::norm::ROWS;

use self::division::Division;
use self::view::View;
use super::problem::Problem;
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::{Activation, NormOperand};

/// The candidates that are listed for each view, with one launch over the tensors and with two.
const SHORTLIST: usize = 4;

/// The launches of a run, in order. It prints as their kernels and their tiles.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    /// It reduces, and may also apply.
    pub(super) first: Option<Sweep>,
    pub(super) merge: Option<Merge>,
    /// It only applies.
    pub(super) second: Option<Sweep>,
    pub(super) tiling: Tiling,
    /// By [`NormOperand`], without their addresses.
    pub(super) tensors: [Tensor; NormOperand::ALL.len()],
    /// The partials of a channel of an image.
    pub(super) parts: u32,
    /// The workspace has the partials, and from here on the summaries.
    pub(super) summaries_offset: u64,
    /// What a column is, and the elements of a vector.
    view: (&'static str, u64),
}

/// A launch over the tensors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sweep {
    pub entry: &'static Entry,
    pub grid: Grid,
    pub ring_rows: u32,
    /// How many of the pass's inputs it reads.
    pub inputs: u32,
    pub reduces: bool,
    pub applies: bool,
}

/// A launch over the partials.
#[derive(Clone, Copy, Debug)]
pub(super) struct Merge {
    pub entry: &'static Entry,
    pub blocks: u32,
    /// Without its layer.
    pub params: merge::Params,
}

pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search<Recipe>) -> Result<()> {
    let rows = || {
        let is_of_pass = |spec: &Spec| (spec.dtype, spec.is_backward) == (problem.dtypes[0], problem.is_backward());
        target.rows(ROWS).filter(move |row| is_of_pass(&row.spec) && target.has(row.entry.tier))
    };
    let merger = rows().find(|row| row.spec.tiled.is_none()).expect("each type and pass has a merge");
    if problem.elements() == 0 {
        // Sums of no terms are zeros.
        let channels = if problem.is_backward() { problem.channels() } else { 0 };
        search.offer(Cost::default(), Recipe { merge: Merge::new(merger, [0, channels], [0; 2]), ..Recipe::empty() });
        return Ok(());
    }

    let kernel = |in_vectors: bool| {
        let tiled = rows().filter_map(|row| Some((&row.entry, row.spec.tiled?)));
        let (entry, spec) = tiled.into_iter().find(|(_, spec)| (spec.vector > 1) == in_vectors)?;
        Some(Builder { problem, target, entry, spec, merger })
    };
    let (elements, mut draft) = (View::of_elements(problem)?, search.draft());
    if let Some(kernel) = kernel(true) {
        let views =
            if problem.alignment < VECTOR_BYTES { vec![] } else { elements.in_vectors(kernel.spec.vector.into()) };
        if views.is_empty() {
            search.refuse(kernel.entry.name, "it needs all tensors to have one layout, in aligned vectors of 16 bytes");
        }
        views.iter().for_each(|view| kernel.offer(view, &mut draft));
    }
    kernel(false).expect("each type and pass has a kernel for any strides").offer(&elements.countable(), &mut draft);
    let offers = draft.shortlist(SHORTLIST, |recipe| (recipe.view, recipe.second.is_some())).into_offers();
    offers.for_each(|offer| search.offer(offer.cost, offer.recipe));
    require!(search.best().is_some(), "the input {:?} is too large for one launch", problem.shape);
    Ok(())
}

/// Makes the recipes of one tiled kernel.
struct Builder<'a> {
    problem: &'a Problem,
    target: &'a Target,
    entry: &'static Entry,
    spec: tiled::Spec,
    merger: &'static Row<Spec>,
}

impl Builder<'_> {
    fn offer(&self, view: &View, search: &mut Search<Recipe>) {
        let &Self { problem, target, entry, spec, .. } = self;
        let blocks = u64::from(target.multiprocessors * entry.resident_blocks);
        let mut recipes: Vec<_> = Division::filling(problem, view, blocks).iter().map(|it| self.separate(it)).collect();
        if (problem.is_backward() || !problem.is_inference) && problem.given_parts == 0 {
            for division in &Division::of_whole_groups(problem, view, spec.has_clusters) {
                recipes.extend(self.rings(division).into_iter().map(|rows| self.fused(division, rows)));
            }
        }
        recipes.into_iter().flatten().for_each(|(cost, recipe)| search.offer(cost, recipe));
    }

    /// The rows that the ring of a fused launch may have: all that leave room for a second block, and all of a thread's.
    fn rings(&self, division: &Division<'_>) -> Vec<u32> {
        let (rows, least) = (division.thread_rows() as u32, self.spec.least_ring_rows);
        let inputs = self.problem.inputs().len() as u32;
        let resident = |rows| self.target.resident_blocks(self.entry, self.shared_bytes(rows, inputs, true).into());
        let shared = (least..=rows).take_while(|&rows| resident(rows) >= 2).last().unwrap_or(least.min(rows));
        if shared < rows { vec![shared, rows] } else { vec![rows] }
    }

    fn shared_bytes(&self, ring_rows: u32, inputs: u32, reduces: bool) -> u32 {
        let vector_bytes = self.spec.vector * self.problem.dtypes[0].size() as u32;
        self.spec.scratch_bytes[usize::from(reduces)] + ring_rows * inputs * THREADS * vector_bytes
    }

    fn fused(&self, division: &Division<'_>, ring_rows: u32) -> Option<(Cost, Recipe)> {
        let problem = self.problem;
        let sweep = self.sweep(division, ring_rows, problem.inputs().len(), [true, true])?;
        let grid = Grid { cluster: division.splits as u32, ..sweep.grid };
        self.recipe(division, [Some(Sweep { grid, ..sweep }), None], 0)
    }

    fn separate(&self, division: &Division<'_>) -> Option<(Cost, Recipe)> {
        let (problem, inputs) = (self.problem, self.problem.inputs().len());
        let ring_rows = self.spec.least_ring_rows.min(division.thread_rows() as u32);
        let sweep = |inputs, steps| self.sweep(division, ring_rows, inputs, steps);
        // The residual's gradient, which the first launch writes, is exactly that of a ReLU's argument. So the second reads
        // it in place of two tensors.
        let is_masked = problem.has_residual_gradient() && problem.activation == Activation::Relu;
        let second = sweep(inputs - usize::from(is_masked), [false, true])?;
        if problem.is_inference && !problem.is_backward() {
            return self.recipe(division, [None, Some(second)], 0);
        }
        if problem.given_parts > 0 {
            return self.recipe(division, [None, Some(second)], problem.all_groups());
        }
        let first = sweep(if problem.is_backward() { inputs } else { 1 }, [true, false])?;
        self.recipe(division, [Some(first), Some(second)], problem.all_groups())
    }

    /// None if it needs too much shared memory.
    fn sweep(&self, division: &Division<'_>, ring_rows: u32, inputs: usize, steps: [bool; 2]) -> Option<Sweep> {
        let ([reduces, applies], inputs) = (steps, inputs as u32);
        let grid =
            Grid { shared_bytes: self.shared_bytes(ring_rows, inputs, reduces), ..Grid::capped(division.blocks()) };
        let sweep = Sweep { entry: self.entry, grid, ring_rows, inputs, reduces, applies };
        (grid.shared_bytes <= self.target.shared_bytes).then_some(sweep)
    }

    /// With these `sweeps`, and a merge of so many `groups` between them.
    fn recipe(&self, division: &Division<'_>, sweeps: [Option<Sweep>; 2], groups: u64) -> Option<(Cost, Recipe)> {
        let (&Self { problem, target, merger, .. }, view) = (self, division.view);
        let parts = if problem.given_parts > 0 { problem.given_parts.into() } else { division.parts() };
        // No tile has all images, over which the gradients of a group normalisation's parameters are summed.
        let channels = if problem.is_backward() && !problem.is_batch { problem.channels() } else { 0 };
        let terms = [(groups, problem.group_channels()), (channels, problem.images())];
        let merge = Merge::new(merger, [groups, channels], terms.map(|(totals, each)| totals.min(1) * each * parts));
        (merge.is_some() || groups + channels == 0).then_some(())?;

        let partials = if merge.is_some() { (problem.images() * problem.channels()).checked_mul(parts)? } else { 0 };
        let summaries_offset = partials.checked_mul(merger.spec.partial_bytes.into())?.next_multiple_of(VECTOR_BYTES);
        let bytes = summaries_offset + groups * 2 * sum_type(problem.dtypes[0]).size() as u64;
        let sweep_us = |sweep| cost::sweep_us(problem, target, &self.spec, division, sweep);
        let us = sweeps.iter().flatten().map(sweep_us).chain(merge.map(|merge| cost::merge_us(target, &merge))).sum();
        let recipe = Recipe {
            first: sweeps[0],
            merge,
            second: sweeps[1],
            tiling: division.for_kernel(),
            tensors: view.tensors(division.step(), problem.dtypes[0].size() as u64),
            parts: parts as u32,
            summaries_offset,
            view: (view.name, view.vector),
        };
        Some((Cost { us, bytes }, recipe))
    }
}

impl Merge {
    /// For so many groups and channels, with so many `terms` for each of either. None if there is nothing to merge, or too
    /// much for the kernel to count.
    fn new(merger: &'static Row<Spec>, [groups, channels]: [u64; 2], terms: [u64; 2]) -> Option<Self> {
        let most_terms = terms[0].max(terms[1]);
        let lanes_log2 = most_terms.min(LANES.into()).next_power_of_two().ilog2();
        let blocks = (groups + channels).div_ceil((THREADS >> lanes_log2).into());
        let (channels, terms) = (channels as u32, terms.map(|terms| terms as u32));
        let params = merge::Params { groups, channels, terms, lanes_log2, ..Zeroable::zeroed() };
        let fits = blocks > 0 && blocks.max(most_terms) <= Grid::MAX_BLOCKS.into();
        fits.then_some(Self { entry: &merger.entry, blocks: blocks as u32, params })
    }
}

impl Recipe {
    fn empty() -> Self {
        let (tiling, tensors) = (Zeroable::zeroed(), Zeroable::zeroed());
        Self { first: None, merge: None, second: None, tiling, tensors, parts: 1, summaries_offset: 0, view: ("", 0) }
    }

    pub(super) fn kernels(&self) -> Vec<&'static Entry> {
        let sweep = self.first.or(self.second).map(|sweep| sweep.entry);
        sweep.into_iter().chain(self.merge.map(|merge| merge.entry)).collect()
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(sweep) = self.first.or(self.second) else {
            return f.write_str(self.merge.map_or("no launch, as nothing is written", |merge| merge.entry.name));
        };
        let (kernel, columns) = (sweep.entry.name, self.view.0);
        let [width, splits] = [self.tiling.width, self.tiling.splits].map(Divisor::get);
        let times = if self.first.is_some() && self.second.is_some() { "twice" } else { "once" };
        write!(
            f,
            "{kernel} {times} in tiles of {width} {columns}, {splits} splits, a ring of {} rows",
            sweep.ring_rows
        )?;
        self.merge.iter().try_for_each(|merge| write!(f, ", and {}", merge.entry.name))
    }
}

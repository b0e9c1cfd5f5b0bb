//! A problem in slices that run one after another, and so share a smaller workspace and stay within 32-bit counts.
//!
//! The slices of a filter's gradient add up in the workspace, and a last launch takes the sums to the result.

mod cut;

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::table::Entry;

use self::cut::{Cut, Slice};
use crate::conv::families::gemm::{MAX_COUNT, Product, View};
use crate::conv::families::part_sum::PartSum;
use crate::conv::planner::recipe::Recipe;
use crate::conv::planner::search::{Cost, Search};
use crate::conv::problem::{OUTER, Problem, Tensor, axes_of};
use crate::device::arch::Target;
use crate::device::memory;
use crate::plan::launch::Queue;
use crate::problem::element::sum_type;
use crate::{Algorithm, ConvOperands, Layout, Pass, Result};

/// How often the slices are made smaller, as part of a workspace may not shrink with them.
const ATTEMPTS: usize = 3;

/// Offers the problem in slices, if the `search` so far shows that they could pay. `search_whole` searches one slice.
pub(in crate::conv) fn search(
    problem: &Problem,
    target: &Target,
    search: &mut Search,
    search_whole: impl Fn(&Problem, &mut Search),
) {
    let for_counts = problem.input.span.max(problem.output.span).div_ceil(2 * MAX_COUNT);
    let mut count = shortfall(search).unwrap_or(1).max(for_counts);
    for _ in 0..ATTEMPTS {
        let Some(factor) = (count > 1).then(|| search_slices(problem, count, target, search, &search_whole)).flatten()
        else {
            return;
        };
        count = count.saturating_mul(factor);
    }
}

/// How many times too large the workspace of a much faster way is, if there is one.
fn shortfall(search: &Search) -> Option<u64> {
    let bytes = search.best_oversize().filter(|_| search.is_cramped())?.bytes;
    Some(bytes.div_ceil(search.limit_bytes().max(1)))
}

/// Offers at least `count` slices. Returns their [`shortfall`].
fn search_slices(
    problem: &Problem,
    count: u64,
    target: &Target,
    search: &mut Search,
    search_whole: impl Fn(&Problem, &mut Search),
) -> Option<u64> {
    let mut whole = Problem { has_transformed_filter: false, ..problem.clone() };
    let (mut cost, mut sum) = (Cost::default(), None);
    if problem.pass == Pass::Filter {
        let is_last = View::of(&problem.filter, OUTER, problem.groups, 1).is_channels_last();
        let layout = if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst };
        // Any one slice has the whole result, and counts that a product can hold.
        let product = Product::new(&Cut::new(problem, count)?.kinds[0].0).ok()?;
        (cost, sum) = (PartSum::cost(&product, 1, target)?, Some(PartSum::new(&product, axes_of(layout), 1, target)?));
        cost.bytes = cost.bytes.next_multiple_of(memory::ALIGNMENT as u64);
        (whole.filter, whole.result_dtype) = (Tensor::packed(problem.filter.sizes, layout), sum_type(problem.dtype));
    }

    let (Cut { kinds, slices }, sums_bytes) = (Cut::new(&whole, count)?, cost.bytes);
    let (mut recipes, mut worst_shortfall) = (Vec::new(), None);
    for (kind, times) in &kinds {
        let mut ways = search.afresh().part(cost, *times).hurried();
        search_whole(kind, &mut ways);
        worst_shortfall = worst_shortfall.max(shortfall(&ways));
        let Some(offer) = ways.best() else { return worst_shortfall };
        cost.us += *times as f64 * offer.cost.us;
        recipes.push(offer.way.clone());
    }
    search.offer_recipe(cost.us, Sliced { recipes, slices, sum, sums_bytes });
    worst_shortfall
}

#[derive(Debug)]
struct Sliced {
    /// One for each kind of slice.
    recipes: Vec<Arc<dyn Recipe>>,
    slices: Vec<Slice>,
    /// The last launch of a filter's gradient.
    sum: Option<PartSum>,
    /// What its sums take at the start of the workspace.
    sums_bytes: u64,
}

impl fmt::Display for Sliced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, in {} slices", self.recipes[0], self.slices.len())
    }
}

impl Recipe for Sliced {
    fn algorithm(&self) -> Algorithm {
        // Winograd's errors have a bound of their own, so one such slice decides.
        let blurs = self.recipes.iter().any(|recipe| recipe.algorithm() == Algorithm::Winograd);
        if blurs { Algorithm::Winograd } else { self.recipes[0].algorithm() }
    }

    fn kernels(&self) -> Vec<&'static Entry> {
        self.recipes.iter().flat_map(|recipe| recipe.kernels()).chain(self.sum.map(|sum| sum.entry)).collect()
    }

    fn workspace_bytes(&self) -> u64 {
        self.sums_bytes + self.recipes.iter().map(|recipe| recipe.workspace_bytes()).max().unwrap_or(0)
    }

    unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &ConvOperands) -> Result<()> {
        let (sums, workspace) = (operands.workspace, operands.workspace + self.sums_bytes);
        for (index, &Slice { kind, offsets }) in self.slices.iter().enumerate() {
            let (input, filter) = (operands.input + offsets[0], operands.filter + offsets[1]);
            let slice = if self.sum.is_some() {
                ConvOperands {
                    workspace,
                    residual: sums,
                    beta: (index > 0).into(),
                    ..ConvOperands::new(input, filter, sums)
                }
            } else {
                let [output, residual] =
                    [operands.output, operands.residual].map(|start| start.wrapping_add(offsets[2]));
                ConvOperands { input, filter, output, residual, ..*operands }
            };
            // SAFETY: the slice lies within the caller's operands, with the alignment that it was planned for.
            unsafe { self.recipes[kind].enqueue(queue, &slice) }?;
        }
        // SAFETY: the slices have written all the sums.
        self.sum.map_or(Ok(()), |sum| unsafe { sum.enqueue(queue, operands) })
    }
}

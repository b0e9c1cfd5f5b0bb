//! A problem in slices that run one after another. They share a smaller workspace, and each stays within the counts of a
//! fast kernel that the whole would pass.
//!
//! Cuts nest, each for its own [`Purpose`]. A slice is searched like any problem, so it may be cut again.

mod cut;
mod recipes;

use self::cut::{Cut, Dimension, MAX_SLICES};
use self::recipes::{RunningSum, Sum, sliced};
use super::search_families;
use crate::conv::families::direct;
use crate::conv::families::gemm::{Gathering, MAX_COUNT};
use crate::conv::families::recipe::Search;
use crate::conv::problem::Problem;
use crate::conv::problem::geometry::Axis;
use crate::families::search::Cost;
use crate::prelude::*;
use crate::{EpilogueKind, Pass};

/// How often a cut is made finer, as part of a workspace may not shrink with it.
const ATTEMPTS: usize = 4;
/// A plan may hold so many copies of its filter in f32: the split-K partials of its gradient, or Winograd's transform of it.
const FILTER_COPIES: u64 = 8;

/// What a cut makes smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// The part of the input that reflect, replicate or circular padding needs a copy of, or the general kernel for.
    Borders,
    /// The workspace that grows with the filter.
    Filter,
    /// The workspace and the counts that grow with the input and the output.
    Activations,
    /// The taps of a window, which some kernels count in few bits.
    Window,
    /// The filter still, by the second of two cuts that were chosen together: into at least so many slices.
    Channels(Dimension, u64),
}

/// Searches the recipes for a problem whole and, where that shows that they could pay, in slices.
pub(super) fn search(problem: &Problem, target: &Target, search: &mut Search) {
    // Cuts along a sum go innermost, where the result that they add up in is smallest.
    let purposes = match problem.pass {
        Pass::Filter => [Purpose::Borders, Purpose::Filter, Purpose::Window, Purpose::Activations],
        _ => [Purpose::Borders, Purpose::Filter, Purpose::Activations, Purpose::Window],
    };
    search_for(problem, target, if problem.has_empty_operand() { &[] } else { &purposes }, search);
}

/// Searches a problem with and without cuts for each of these `purposes`, outermost first.
fn search_for(problem: &Problem, target: &Target, purposes: &[Purpose], search: &mut Search) {
    let Some((&purpose, inner)) = purposes.split_first() else {
        return search_families(problem, target, search);
    };
    if !matches!(purpose, Purpose::Channels(..)) {
        search_for(problem, target, inner, search);
    }
    match purpose {
        Purpose::Channels(dimension, count) => _ = offer(problem, target, dimension, count, inner, search),
        Purpose::Borders => cut_borders(problem, target, purposes, search),
        Purpose::Filter => cut_filter(problem, target, purposes, search),
        Purpose::Activations => cut_activations(problem, target, purposes, search),
        Purpose::Window => cut_window(problem, target, purposes, search),
    }
}

/// Cuts the edges off the outermost axis that has a border and an interior. That interior is cut likewise along the next
/// axis, and ends up a plain problem. The edges are too thin to be worth it.
fn cut_borders(problem: &Problem, target: &Target, purposes: &[Purpose], search: &mut Search) {
    let is_edge = (0..3).any(|i| problem.borders[i].is_some_and(|border| border.whole != problem.axes[i]));
    let has_interior =
        |&i: &usize| problem.borders[i].is_some_and(|it| !it.interior(problem.pass == Pass::Data).is_empty());
    if !is_edge && let Some(axis) = (0..3).rfind(has_interior) {
        offer(problem, target, Dimension::Edges(axis), 1, purposes, search);
    }
}

/// Halves the filter again and again, from the size at which one copy of it fits to that at which all would.
fn cut_filter(problem: &Problem, target: &Target, purposes: &[Purpose], search: &mut Search) {
    let bytes = problem.filter.elements().saturating_mul(sum_type(problem.dtype).size() as u64);
    let fewest = bytes.div_ceil(search.limit_bytes().max(1)).max(2);
    let enough = bytes.saturating_mul(FILTER_COPIES).checked_div(search.limit_bytes()).unwrap_or(0);
    let counts = std::iter::successors(Some(fewest), |count| count.checked_mul(2));
    for count in counts.take_while(|&count| count / 2 <= enough.min(MAX_SLICES)) {
        if !search.wants_smaller_filter() {
            return;
        } else if problem.groups > 1 {
            offer_for(purposes, problem, target, Dimension::Groups, count, search);
            if count >= problem.groups {
                return;
            }
        } else {
            cut_channels(problem, target, count, &purposes[1..], search);
        }
    }
}

/// Offers at least `count` slices of the filter of one group, which are cut further for the `inner` purposes.
fn cut_channels(problem: &Problem, target: &Target, count: u64, inner: &[Purpose], search: &mut Search) {
    let mut dimensions = [Dimension::OutputChannels, Dimension::InputChannels];
    let mut elements = [problem.output, problem.input].map(|tensor| tensor.elements() as f64);
    if dimensions[0].is_summed(problem.ordinary_pass()) {
        dimensions.reverse();
        elements.reverse();
    }
    // A cut of one side's channels repeats the pass over the other side's tensor. This share repeats the least.
    let [first, second] = dimensions;
    let is_summed = second.is_summed(problem.ordinary_pass());
    let balanced = (count as f64 * elements[1] / elements[0] / if is_summed { 2.0 } else { 1.0 }).sqrt().round();
    let second_count =
        (balanced as u64).max(count.div_ceil(first.length(problem))).min(count.min(second.length(problem)));
    let first_count = count.div_ceil(second_count).min(first.length(problem));

    let mut inner = inner.to_vec();
    if second_count > 1 {
        let after_activations = inner.iter().position(|&it| it == Purpose::Activations).map_or(0, |place| place + 1);
        inner.insert(if is_summed { after_activations } else { 0 }, Purpose::Channels(second, second_count));
    }
    match (first_count, second_count) {
        (1, 1) => (),
        (1, _) => search_for(problem, target, &inner, search),
        _ => _ = offer(problem, target, first, first_count, &inner, search),
    }
}

/// Cuts the batch or, once there is only one image, a spatial axis of it.
fn cut_activations(problem: &Problem, target: &Target, purposes: &[Purpose], search: &mut Search) {
    let for_counts = problem.input.span.max(problem.output.span).div_ceil(2 * MAX_COUNT);
    let first = search.slices_wanted().unwrap_or(1).max(for_counts);
    if first == 1 {
        return;
    }
    // Slices of the outermost axis are contiguous, but those of another may share fewer pixels with their neighbours.
    let dimensions: &[_] = if problem.images() > 1 { &[Dimension::Images] } else { &[2, 1, 0].map(Dimension::Pixels) };
    for &dimension in dimensions.iter().filter(|dimension| dimension.length(problem) > 1) {
        let mut count = first;
        for _ in 0..ATTEMPTS {
            match offer_for(purposes, problem, target, dimension, count, search) {
                Some(factor) if count < dimension.length(problem) => count = count.saturating_mul(factor),
                _ => break,
            }
        }
    }
}

/// Cuts the outermost axis of a window that has more taps than a [`Gathering`] takes.
fn cut_window(problem: &Problem, target: &Target, purposes: &[Purpose], search: &mut Search) {
    let Some(outermost) = problem.axes.iter().rposition(|axis| axis.taps > 1) else { return };
    let rounded = |axis: &Axis| axis.taps.next_power_of_two();
    let others = problem.axes[..outermost].iter().map(rounded).fold(1, u64::saturating_mul);
    let count = problem.axes[outermost].taps.div_ceil((Gathering::MAX_TAPS / others).max(1));
    if count > 1 {
        offer_for(purposes, problem, target, Dimension::Taps(outermost), count, search);
    }
}

/// As [`offer`], for the first of the `purposes`. Once a dimension is used up, that purpose goes on along the
/// next.
fn offer_for(
    purposes: &[Purpose],
    problem: &Problem,
    target: &Target,
    dimension: Dimension,
    count: u64,
    search: &mut Search,
) -> Option<u64> {
    let inner = if count >= dimension.length(problem) { purposes } else { &purposes[1..] };
    offer(problem, target, dimension, count, inner, search)
}

/// Offers the problem in at least `count` slices, which are cut further for the `inner` purposes. Returns how many
/// times smaller they should be still, if that could pay.
fn offer(
    problem: &Problem,
    target: &Target,
    dimension: Dimension,
    count: u64,
    inner: &[Purpose],
    search: &mut Search,
) -> Option<u64> {
    let (mut whole, mut running_sum) = (Problem { has_transformed_filter: false, ..problem.clone() }, None);
    let is_summed = dimension.is_summed(problem.ordinary_pass());
    // The kernels of 8-bit operands neither write nor read partial sums.
    if is_summed && problem.is_quantized() {
        return None;
    }
    // A data gradient's last taps reach only part of the result, so their slice could not finish it.
    let is_partial = matches!(dimension, Dimension::Taps(_)) && problem.ordinary_pass() == Pass::Data;
    // The last slice of a sum in the result takes that as its residual, so it has no room for another.
    let is_residual_last = is_summed && problem.epilogue.is_some_and(|kind| kind.is_residual_last);
    if is_partial || is_residual_last || (is_summed && problem.result_dtype != sum_type(problem.dtype)) {
        let (new, widened) = RunningSum::new(&whole, target)?;
        if new.cost.bytes > search.limit_bytes() / 2 {
            search.ask_for_slices(2.0 * new.cost.bytes as f64, new.cost.us);
        }
        (running_sum, whole) = (Some(new), widened);
    } else if is_summed {
        // Each slice but the first takes the sum so far as its residual.
        whole.epilogue = whole.epilogue.map(EpilogueKind::residual);
    }

    let Cut { kinds, slices } = Cut::new(&whole, dimension, count)?;
    // The fastest recipe within the limit and, to show an outer cut how much smaller it must be, the fastest of all.
    let others = running_sum.map_or(Cost::default(), |it| it.cost);
    let (mut choices, mut wanted) = ([(others.us, Vec::new()), (others.us, Vec::new())], None);
    for (kind, times) in &kinds {
        let mut of_slice = search.slice(Cost { us: choices[1].0, ..others }, *times);
        search_for(kind, target, inner, &mut of_slice);
        wanted = wanted.max(of_slice.slices_wanted());
        let fastest = of_slice.best_oversize().filter(|_| of_slice.is_workspace_bound()).or(of_slice.best());
        let Some(fastest) = fastest.or(of_slice.best_oversize()) else { return wanted };
        for ((us, recipes), offer) in choices.iter_mut().zip([of_slice.best().unwrap_or(fastest), fastest]) {
            *us += *times as f64 * offer.cost.us;
            recipes.push(offer.recipe.clone());
        }
    }
    let (count, slices) = (if choices[0].0 == choices[1].0 { 1 } else { 2 }, Arc::<[_]>::from(slices));
    let sum = is_summed.then(|| match running_sum {
        Some(running_sum) => Sum::InWorkspace(Box::new(running_sum)),
        None => Sum::InResult((problem.pass != Pass::Filter).then(|| direct::fastest(problem, target).recipe)),
    });
    for (us, recipes) in choices.into_iter().take(count) {
        search.offer_recipe(us, sliced(dimension, recipes, slices.clone(), sum.clone(), problem.dtype));
    }
    wanted
}

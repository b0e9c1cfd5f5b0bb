//! SpMM's one family. Its recipes differ in how they cut long rows, and in whether they repack the dense operand.

use std::iter::successors;

use super::problem::Problem;
use crate::families::search::{Cost, Search};
use crate::prelude::*;
use crate::sparse::families::balance::{MAX_CHAIN, MIN_SEGMENT, SECOND_LAUNCH_ENTRIES, balanced_length};
use crate::sparse::families::repack::MaybeRepacked;
use crate::sparse::families::row_sums::row_elements;
use crate::sparse::problem::rows::Rows;

const THREADS_A_MULTIPROCESSOR: f64 = 1024.0;

/// The launches of a run.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    /// Its copy comes first in the workspace, and the partials after it.
    pub dense: MaybeRepacked<1>,
    pub split: Split,
    /// The entries by the row of the output that they add to, unless the output is empty.
    pub rows: Option<Arc<Rows>>,
}

/// How rows are cut into segments of at most `longest` entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    /// One launch sums all segments. Those of cut rows leave partials of so many `bytes`, which a second launch adds up.
    Partials { longest: u32, bytes: u64 },
    /// Each launch adds one more segment of the long rows to the output, which needs no workspace.
    Rounds { longest: u32 },
}

pub(super) fn search(problem: &Problem, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
    let (&Problem { dtype, dense, output, .. }, target) = (problem, &device.target);
    let ([batches, _, depth], in_place) = (output.sizes, MaybeRepacked::in_place([dense]));
    if output.expected.elements == 0 {
        let split = Split::Partials { longest: 0, bytes: 0 };
        search.offer(Cost::default(), Recipe { dense: in_place, split, rows: None });
        return Ok(());
    }
    let rows = Rows::of(&problem.pattern, problem.transposed)?;
    let slot_bytes = row_elements(&output, dense.expected.size.max(4))?;
    let partials = |longest: u32| Split::Partials {
        longest: longest.min(rows.longest.max(MIN_SEGMENT)),
        bytes: rows.slots(longest).saturating_mul(slot_bytes),
    };
    let recipe = |dense: &MaybeRepacked<1>, split| Recipe { dense: dense.clone(), split, rows: Some(rows.clone()) };
    let doubling = |first| successors(Some(first), |length| Some(2 * length).filter(|&length| length <= MAX_CHAIN));
    // The entries that each of the device's threads would sum if all had the same number.
    let share = |dense: &MaybeRepacked<1>| {
        let terms = problem.pattern.len() as f64 * (batches * depth / dense.elements_a_load()) as f64;
        terms / (THREADS_A_MULTIPROCESSOR * f64::from(target.multiprocessors))
    };

    // A copy pays where rows are scattered in memory, and each is read more than once.
    let is_scattered = depth.is_multiple_of(dense.vector_len()) && dense.strides[2] > 1;
    let repacked = is_scattered.then(|| MaybeRepacked::in_vectors([dense], target)).flatten();
    let pays = |copy: &&MaybeRepacked<1>| {
        problem.pattern.len() as u64 > dense.sizes[1] && copy.repack.cost.bytes <= search.limit_bytes()
    };
    let chosen = repacked.as_ref().filter(pays).unwrap_or(&in_place);
    // Rounding a 16-bit output after each round would lose more than one long chain does.
    let rounds = Split::Rounds { longest: if dtype.size() == 2 { u32::MAX } else { MAX_CHAIN } };
    let mut splits = doubling(balanced_length(rows.longest, share(chosen))).map(partials);
    let split = splits.find(|&split| recipe(chosen, split).workspace_bytes() <= search.limit_bytes());
    let mut recipes = vec![recipe(chosen, split.unwrap_or(rounds))];

    if search.is_thorough() {
        let mut splits: Vec<_> = doubling(MIN_SEGMENT).map(partials).collect();
        splits.dedup();
        for dense in [&in_place].into_iter().chain(&repacked) {
            let is_chosen = dense.repack.cost.bytes == chosen.repack.cost.bytes;
            recipes.extend(splits.iter().filter(|&&it| !(is_chosen && Some(it) == split)).map(|&it| recipe(dense, it)));
        }
    }
    for recipe in recipes {
        let us = recipe.estimate_us(share(&recipe.dense), rows.longest, target);
        search.offer(Cost { us, bytes: recipe.workspace_bytes() }, recipe);
    }
    Ok(())
}

impl Recipe {
    pub fn workspace_bytes(&self) -> u64 {
        let partials = if let Split::Partials { bytes, .. } = self.split { bytes } else { 0 };
        self.dense.repack.cost.bytes.saturating_add(partials)
    }

    /// A rough time, which only decides what tuning tries. It is not fitted: it borrows the gather kernel's rates, and
    /// takes a lone thread to be twice as fast as one of many, as [`balanced_length`] does.
    fn estimate_us(&self, share: f64, longest_row: u32, target: &Target) -> f64 {
        let fit = &target.calibration.sddmm_gather;
        let entry_us = THREADS_A_MULTIPROCESSOR * 16.0 / (fit.bytes_per_cycle * target.cycles_per_us) / 2.0;
        let (longest, later_entries) = match self.split {
            Split::Partials { longest, bytes: 0 } => (longest, 0.0),
            Split::Partials { longest, .. } => (longest, SECOND_LAUNCH_ENTRIES + f64::from(longest_row / longest)),
            Split::Rounds { longest } => (longest_row, SECOND_LAUNCH_ENTRIES * f64::from(longest_row / longest)),
        };
        let entries = f64::from(longest.min(longest_row)).max(2.0 * share) + later_entries;
        self.dense.repack.cost.us + fit.launch_us + entry_us * entries
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.split {
            Split::Partials { longest: 0, .. } => f.write_str("no launch, as the output is empty"),
            Split::Partials { bytes: 0, .. } | Split::Rounds { longest: u32::MAX } => f.write_str("spmm: whole rows"),
            Split::Partials { longest, .. } => write!(f, "spmm: rows in segments of {longest}"),
            Split::Rounds { longest } => write!(f, "spmm: rows in segments of {longest}, a launch for each"),
        }?;
        f.write_str(if self.dense.repack.cost.bytes > 0 { ", repacked" } else { "" })
    }
}

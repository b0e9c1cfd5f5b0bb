//! What a candidate says when it is far slower than its problem deserves, and what would help.

use std::time::Duration;

use super::candidate::Choice;
use super::{Operation, Planner};
use crate::DEFAULT_WORKSPACE_LIMIT;
use crate::problem::constraints::Constraints;

/// A run that is shorter than this is not worth a warning.
const LARGE: Duration = Duration::from_millis(1);
/// How many times faster a change must make the general kernel, and any other kernel, to be worth naming.
const GAINS: [u32; 2] = [2, 4];
/// Where no change helps, so many of the other kernels' reasons show what rules them out.
const QUOTED_REFUSALS: usize = 8;

/// An operation whose candidates may warn.
pub(crate) trait Warns: Operation {
    /// The bytes that any kernel must read or write.
    fn least_bytes(&self) -> f64;

    /// Whether a recipe runs on the kernel that takes every problem.
    fn is_general(recipe: &Self::Recipe) -> bool;

    /// Changes to the description that may take it off the general kernel: each in words, and what it leads to.
    fn changes(&self, _: Constraints) -> Vec<(&'static str, Self, Constraints)> {
        Vec::new()
    }
}

impl<O: Warns> Choice<O> {
    pub fn warning(&self) -> Option<String> {
        let Self { planner, recipe, estimate_us, .. } = self;
        let time = self.estimated_time();
        // With very short sums, the general kernel too is nearly as fast as memory.
        let memory_us = planner.problem.least_bytes() / planner.device.target.bytes_per_us;
        if time < LARGE || *estimate_us < f64::from(GAINS[1]) * memory_us {
            return None;
        }
        if !O::is_general(recipe) {
            let remedy = self.more_workspace(GAINS[1])?;
            return Some(format!("this plan is expected to take {time:.1?}, but {remedy}"));
        }

        let mut remedies: Vec<_> = self.more_workspace(GAINS[0]).into_iter().chain(self.other_remedies()).collect();
        if remedies.is_empty() {
            let ranking = planner.rank(drop).ok()?;
            remedies.extend(ranking.refusals().iter().take(QUOTED_REFUSALS).map(ToString::to_string));
        }
        let reasons = if remedies.is_empty() { String::new() } else { format!(": {}", remedies.join("; ")) };
        Some(format!("this plan runs on the general kernel, and is expected to take {time:.1?}{reasons}"))
    }

    /// The default limit of the workspace, or failing that a larger one, if it would gain this factor.
    fn more_workspace(&self, gain: u32) -> Option<String> {
        let Planner { problem, constraints, .. } = &self.planner;
        let mut limits =
            [DEFAULT_WORKSPACE_LIMIT, usize::MAX].into_iter().filter(|&it| it > constraints.workspace_limit);
        let within =
            |workspace_limit| self.faster(O::clone(problem), Constraints { workspace_limit, ..*constraints }, gain);
        let faster = limits.find_map(within)?;
        let mebibytes = faster.workspace_bytes.div_ceil(1 << 20);
        // A limit is no remedy for a candidate that was picked over a faster one within it.
        (faster.workspace_bytes > constraints.workspace_limit)
            .then(|| format!("with a workspace limit of {mebibytes} MiB it would take {:.1?}", faster.estimated_time()))
    }

    /// The changes to the description that would take the problem off the general kernel.
    fn other_remedies(&self) -> Vec<String> {
        let (problem, constraints) = (&*self.planner.problem, self.planner.constraints);
        let remedy = |(change, problem, constraints)| {
            let faster = self.faster(problem, constraints, GAINS[0])?;
            Some(format!("{change} it would take {:.1?}", faster.estimated_time()))
        };
        match remedy(("as the default choice", problem.clone(), constraints)) {
            Some(default) => vec![default],
            None => problem.changes(constraints).into_iter().filter_map(remedy).collect(),
        }
    }

    /// The default choice for a changed problem, if it is `gain` times as fast as this candidate.
    fn faster(&self, problem: O, constraints: Constraints, gain: u32) -> Option<Self> {
        let choice = Planner::new(problem, constraints, &self.planner.device).choose().ok()?;
        (f64::from(gain) * choice.estimate_us <= self.estimate_us).then_some(choice)
    }
}

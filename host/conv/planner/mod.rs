//! The planner: a pure function from a problem and a device's description to ranked candidates.

mod candidate;
pub(super) mod recipe;
pub(super) mod search;
mod slices;
pub(super) mod tune;

use std::fmt;
use std::sync::Arc;

use warpweft_kernels::table::Entry;

pub use self::candidate::ConvCandidate;
use crate::conv::families::FAMILIES;
use crate::conv::planner::recipe::{Brief, Recipe};
use crate::conv::planner::search::{Effort, Offer, Search};
use crate::conv::problem::Problem;
use crate::device::arch::Target;
use crate::plan::launch::Queue;
use crate::planner::ranking::Constraints;
use crate::{Algorithm, ConvOperands, Device, Ranking, Refusal, Result};

pub(in crate::conv) struct Planner<'a> {
    problem: Arc<Problem>,
    constraints: Constraints,
    device: &'a Device,
}

impl<'a> Planner<'a> {
    pub fn new(problem: Problem, constraints: Constraints, device: &'a Device) -> Self {
        Self { problem: Arc::new(problem), constraints, device }
    }

    /// The default choice, which is also the first of [`Self::rank`].
    pub fn choose(&self) -> Result<ConvCandidate> {
        self.choose_quickly().map_or_else(|| self.rank().best().cloned(), Ok)
    }

    fn choose_quickly(&self) -> Option<ConvCandidate> {
        self.search(Effort::Quick, &mut Vec::new()).into_fitting().next().map(|offer| self.candidate(offer))
    }

    /// The default choice, and then every other candidate in the order of their estimates.
    pub fn rank(&self) -> Ranking<ConvCandidate> {
        let mut refusals = Vec::new();
        let offers = self.search(Effort::Thorough, &mut refusals).into_offers();
        let mut candidates: Vec<_> = offers.map(|offer| self.candidate(offer)).collect();
        candidates.sort_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us));
        if let Some(choice) = self.choose_quickly() {
            let is_it = |other: &ConvCandidate| {
                other.estimate_us == choice.estimate_us && other.to_string() == choice.to_string()
            };
            candidates.iter().position(is_it).map(|index| candidates.remove(index));
            candidates.insert(0, choice);
        }
        let mut ranking = Ranking { candidates, refusals, forced: self.constraints.algorithm };
        ranking.refuse_above(self.constraints.workspace_limit, |candidate| {
            (candidate.algorithm(), candidate.workspace_bytes())
        });
        ranking
    }

    fn search(&self, effort: Effort, refusals: &mut Vec<Refusal>) -> Search {
        let (problem, target, forced) = (&*self.problem, self.device.target(), self.constraints.algorithm);
        let mut search = Search::new(effort, self.constraints.workspace_limit as u64);
        if problem.operands()[2].elements() == 0 {
            search.offer_recipe(0.0, NoOutput(forced.unwrap_or(Algorithm::Direct)));
            return search;
        }
        search_families(problem, forced, target, &mut search, refusals);
        slices::search(problem, target, &mut search, |slice, search| {
            search_families(slice, forced, target, search, &mut Vec::new());
        });
        search
    }

    fn candidate(&self, Offer { cost, way }: Offer) -> ConvCandidate {
        ConvCandidate {
            device: self.device.clone(),
            problem: self.problem.clone(),
            recipe: way,
            measured: None,
            estimate_us: cost.us,
        }
    }
}

/// A thorough search also adds to the `refusals`.
fn search_families(
    problem: &Problem,
    forced: Option<Algorithm>,
    target: &Target,
    search: &mut Search,
    refusals: &mut Vec<Refusal>,
) {
    let brief = Brief::new(problem, target);
    for family in FAMILIES.iter().filter(|family| family.passes.contains(&problem.ordinary_pass())) {
        let outcome = match forced {
            Some(forced) if forced != family.algorithm => Err(format!("only the {forced} algorithm is allowed")),
            _ => (family.search)(&brief, search),
        };
        if search.is_thorough() {
            let all = search.take_refusals().into_iter().chain(outcome.err().map(|reason| (family.name, reason)));
            refusals.extend(all.map(|(kernel, reason)| Refusal {
                kernel: kernel.into(),
                algorithm: family.algorithm,
                reason,
            }));
        }
    }
}

/// The recipe for an empty output.
#[derive(Debug)]
struct NoOutput(Algorithm);

impl fmt::Display for NoOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no launch, as the output is empty")
    }
}

impl Recipe for NoOutput {
    fn algorithm(&self) -> Algorithm {
        self.0
    }

    fn kernels(&self) -> Vec<&'static Entry> {
        Vec::new()
    }

    unsafe fn enqueue(&self, _: &Queue<'_>, _: &ConvOperands) -> Result<()> {
        Ok(())
    }
}

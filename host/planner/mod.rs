//! The one planner, for every operation: it searches, ranks, tunes and caches.
//!
//! An operation supplies its problem, its families and their recipes by implementing [`Operation`], and a way to run a
//! candidate by implementing [`stopwatch::Tunable`].

pub(crate) mod cache;
pub(crate) mod candidate;
pub(crate) mod ranking;
mod roofline;
pub(crate) mod stopwatch;
mod tune;
pub(crate) mod warning;

use std::fmt::{Debug, Display};
use std::sync::Arc;

use self::candidate::Choice;
use crate::families::search::{Effort, Offer, Search};
use crate::problem::constraints::Constraints;
use crate::{Algorithm, Device, Ranking, Refusal, Result};

/// A validated problem that the planner can plan.
pub(crate) trait Operation: Clone + Debug {
    /// The launches that compute it. It prints as the kernels' names and the choices made for them.
    type Recipe: Clone + Debug + Display;

    /// Whether a quick search always finds the least estimate. If not, a ranking runs one to find the default choice.
    const QUICK_SEARCH_IS_EXACT: bool;

    /// Lets each of its families offer recipes, or decline.
    fn search(&self, device: &Device, search: &mut Search<Self::Recipe>) -> Result<()>;

    fn algorithm(recipe: &Self::Recipe) -> Algorithm;
}

/// A problem, what its description rules out, and the device to plan it for.
#[derive(Clone, Debug)]
pub(crate) struct Planner<O> {
    pub problem: Arc<O>,
    pub constraints: Constraints,
    pub device: Device,
}

impl<O: Operation> Planner<O> {
    pub fn new(problem: O, constraints: Constraints, device: &Device) -> Self {
        Self { problem: Arc::new(problem), constraints, device: device.clone() }
    }

    /// The default choice, which is also the first of [`Self::rank`].
    pub fn choose(&self) -> Result<Choice<O>> {
        // Only a thorough search says why there is none.
        self.choose_quickly()?.map_or_else(|| self.rank(|choice| choice)?.best().cloned(), Ok)
    }

    /// The default choice, and then all others in the order of their estimates, each as a public `candidate`.
    pub fn rank<C>(&self, candidate: fn(Choice<O>) -> C) -> Result<Ranking<C>> {
        let mut search = self.search(Effort::Thorough)?;
        let mut refusals = std::mem::take(&mut search.refusals);
        let mut choices: Vec<_> = search.into_offers().map(|offer| self.choice(offer)).collect();
        choices.sort_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us));
        if !O::QUICK_SEARCH_IS_EXACT
            && let Some(default) = self.choose_quickly()?
        {
            let name = default.recipe.to_string();
            let is_default = |it: &Choice<O>| it.estimate_us == default.estimate_us && it.recipe.to_string() == name;
            choices.iter().position(is_default).map(|index| choices.remove(index));
            choices.insert(0, default);
        }

        let limit = self.constraints.workspace_limit;
        refusals.extend(choices.extract_if(.., |choice| choice.workspace_bytes > limit).map(|choice| Refusal {
            kernel: choice.recipe.to_string(),
            algorithm: choice.algorithm(),
            reason: format!("it needs {} bytes of workspace, and the limit is {limit}", choice.workspace_bytes),
        }));
        let candidates = choices.into_iter().map(candidate).collect();
        Ok(Ranking { candidates, refusals, forced: self.constraints.algorithm })
    }

    /// The default choice and, if `all` are wanted, the others. There may be none.
    pub fn choices(&self, all: bool) -> Result<Vec<Choice<O>>> {
        if all { Ok(self.rank(|choice| choice)?.candidates) } else { Ok(Vec::from_iter(self.choose_quickly()?)) }
    }

    /// The default choice, if there is any.
    pub fn choose_quickly(&self) -> Result<Option<Choice<O>>> {
        Ok(self.search(Effort::Quick)?.into_fitting().next().map(|offer| self.choice(offer)))
    }

    fn search(&self, effort: Effort) -> Result<Search<O::Recipe>> {
        let mut search = Search::new(effort, self.constraints);
        self.problem.search(&self.device, &mut search).map(|()| search)
    }

    fn choice(&self, Offer { cost, recipe }: Offer<O::Recipe>) -> Choice<O> {
        Choice {
            planner: self.clone(),
            recipe,
            estimate_us: cost.us,
            workspace_bytes: cost.bytes as usize,
            measured: None,
        }
    }
}

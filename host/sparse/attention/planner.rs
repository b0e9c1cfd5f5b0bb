//! Attention's side of the planner.

use super::families::{self, Recipe};
use super::problem::Problem;
use crate::families::search::Search;
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::{Operation, Planner};
use crate::{Algorithm, Attention, AttentionPass, DType, Device, Ranking, Result};

/// One recipe for a pass of attention. It prints as its kernels' names and the choices made for them, in a form that
/// may change.
#[derive(Clone, Debug)]
pub struct AttentionCandidate(pub(super) Choice<Problem>);

impl_candidate!(AttentionCandidate, Problem);

impl Attention {
    /// Lists the candidates for a pass, which differ in how they cut long rows and in their kernels. The first
    /// is the default choice. Their estimates are rough, so tune to choose another.
    ///
    /// # Errors
    ///
    /// If the description is illegal, there is too little memory, or the driver fails.
    pub fn rank(
        &self,
        pass: AttentionPass,
        dtype: DType,
        bias_dtype: DType,
        device: &Device,
    ) -> Result<Ranking<AttentionCandidate>> {
        self.planner(pass, [dtype, bias_dtype], device)?.rank(AttentionCandidate)
    }

    pub(super) fn planner(&self, pass: AttentionPass, dtypes: [DType; 2], device: &Device) -> Result<Planner<Problem>> {
        let (problem, mut constraints) = (self.validate(pass, dtypes, device)?, self.constraints);
        let besides = families::fixed_workspace_bytes(&problem) as usize;
        constraints.workspace_limit = constraints.workspace_limit.saturating_add(besides);
        Ok(Planner::new(problem, constraints, device))
    }
}

impl Operation for Problem {
    type Recipe = Recipe;

    /// The default choice follows rules, and not the rough estimates.
    const QUICK_SEARCH_IS_EXACT: bool = false;

    fn search(&self, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
        families::search(self, &device.target, search)
    }

    fn algorithm(recipe: &Recipe) -> Algorithm {
        if recipe.tiled.is_empty() { Algorithm::Gather } else { Algorithm::Tiles }
    }
}

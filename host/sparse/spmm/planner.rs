//! SpMM's side of the planner.

use super::families::{self, Recipe};
use super::problem::Problem;
use crate::families::search::Search;
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::{Operation, Planner};
use crate::{Algorithm, DType, Device, Ranking, Result, Spmm};

/// One recipe for an SpMM. It prints as the kernels' names and the choices made for them, in a form that may change.
#[derive(Clone, Debug)]
pub struct SpmmCandidate(pub(super) Choice<Problem>);

impl_candidate!(SpmmCandidate, Problem);

impl Spmm {
    /// Lists the candidates for the product, which differ in their kernels, in how they cut long rows and in whether they
    /// repack the dense operand. The first is the one that [`Self::plan`] chooses. Their estimates are rough, so tune to choose another.
    ///
    /// # Errors
    ///
    /// If the description is illegal, there is too little memory, or the driver fails.
    pub fn rank(&self, dtype: DType, values: DType, device: &Device) -> Result<Ranking<SpmmCandidate>> {
        Planner::new(self.validate(dtype, values, device)?, self.constraints, device).rank(SpmmCandidate)
    }
}

impl Operation for Problem {
    type Recipe = Recipe;

    /// The gather kernel's default follows rules, and not the rough estimates.
    const QUICK_SEARCH_IS_EXACT: bool = false;

    fn search(&self, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
        families::search(self, device, search)
    }

    fn algorithm(recipe: &Recipe) -> Algorithm {
        match recipe {
            Recipe { densified: Some(_), .. } => Algorithm::ImplicitGemm,
            Recipe { tiles: Some(_), .. } => Algorithm::Tiles,
            _ => Algorithm::Gather,
        }
    }
}

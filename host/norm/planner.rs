//! A normalisation's side of the planner.

use super::families::{self, Recipe};
use super::problem::Problem;
use crate::families::search::Search;
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::{Operation, Planner};
use crate::problem::constraints::Constraints;
use crate::{Algorithm, DType, Device, Norm, NormPass, Ranking, Result};

/// One recipe for a normalisation. It prints as the kernels' names and the choices made for them, in a form that may
/// change.
#[derive(Clone, Debug)]
pub struct NormCandidate(pub(super) Choice<Problem>);

impl_candidate!(NormCandidate, Problem);

impl Norm {
    /// Lists the candidates for a pass, which differ in their launches and their tiles. The first is the one that
    /// planning chooses. Their estimates are rough, so tune to choose another.
    ///
    /// # Errors
    ///
    /// If the description is illegal.
    pub fn rank(
        &self,
        pass: NormPass,
        dtype: DType,
        parameter_dtype: DType,
        device: &Device,
    ) -> Result<Ranking<NormCandidate>> {
        self.planner(pass, [dtype, parameter_dtype], device)?.rank(NormCandidate)
    }

    pub(super) fn planner(&self, pass: NormPass, dtypes: [DType; 2], device: &Device) -> Result<Planner<Problem>> {
        // The workspace holds only a few numbers for each channel of each block.
        Ok(Planner::new(Problem::new(self, pass, dtypes)?, Constraints::NONE, device))
    }
}

impl Operation for Problem {
    type Recipe = Recipe;

    const QUICK_SEARCH_IS_EXACT: bool = false;

    fn search(&self, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
        families::search(self, &device.target, search)
    }

    fn algorithm(_: &Recipe) -> Algorithm {
        Algorithm::Direct
    }
}

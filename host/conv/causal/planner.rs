//! A causal convolution's side of the planner.

use super::families::{self, Recipe};
use super::problem::Problem;
use crate::families::search::Search;
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::warning::Warns;
use crate::planner::{Operation, Planner};
use crate::{Algorithm, CausalConv, CausalPass, DType, Device, Ranking, Result};

/// One recipe for a causal convolution. It prints as the kernels' names and the choices made for them, in a form that
/// may change.
#[derive(Clone, Debug)]
pub struct CausalCandidate(pub(super) Choice<Problem>);

impl_candidate!(CausalCandidate, Problem);

impl CausalCandidate {
    /// Says so if it is far slower than its problem deserves, and says what would help or why the vector kernels
    /// decline, in a form that may change. The rule is that of [`ConvCandidate::warning`](crate::ConvCandidate::warning).
    pub fn warning(&self) -> Option<String> {
        self.0.warning()
    }
}

impl CausalConv {
    /// Lists the candidates for a pass, which differ in their kernels and in how long a thread's piece of a sequence is.
    /// The first is the one that planning chooses. Their estimates are rough, so tune to choose another.
    ///
    /// # Errors
    ///
    /// If the description is illegal.
    pub fn rank(
        &self,
        pass: CausalPass,
        dtype: DType,
        filter_dtype: DType,
        device: &Device,
    ) -> Result<Ranking<CausalCandidate>> {
        self.planner(pass, [dtype, filter_dtype], device)?.rank(CausalCandidate)
    }

    pub(super) fn planner(&self, pass: CausalPass, dtypes: [DType; 2], device: &Device) -> Result<Planner<Problem>> {
        Ok(Planner::new(Problem::new(self, pass, dtypes)?, self.constraints, device))
    }
}

impl Operation for Problem {
    type Recipe = Recipe;

    const QUICK_SEARCH_IS_EXACT: bool = true;

    fn search(&self, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
        families::search(self, &device.target, search)
    }

    fn algorithm(_: &Recipe) -> Algorithm {
        Algorithm::Direct
    }
}

impl Warns for Problem {
    /// States count, as they are most of what a short run moves.
    fn least_bytes(&self) -> f64 {
        let states = if self.has_states {
            2.0 * self.sequences as f64 * self.channels() as f64 * self.history() as f64
        } else {
            0.0
        };
        self.streamed_bytes() + states * self.dtypes[0].size() as f64
    }

    fn is_general(recipe: &Recipe) -> bool {
        recipe.is_general()
    }
}

//! Pairs the two operations' candidates, with and without statistics in the convolution's epilogue.

use super::problem::Problem;
use crate::conv::Carried;
use crate::families::search::{Cost, Search};
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::{Operation, Planner};
use crate::prelude::*;
use crate::problem::constraints::Constraints;
use crate::{Algorithm, ConvNorm, Ranking, conv, norm};

/// One recipe for a convolution with a normalisation. It prints as both parts do, in a form that may change.
#[derive(Clone, Debug)]
pub struct ConvNormCandidate(pub(super) Choice<Problem>);

impl_candidate!(ConvNormCandidate, Problem);

/// The two share one workspace. Any statistics are at its start, where the normalisation keeps its own.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}; then {}", conv.recipe, norm.recipe)]
pub(crate) struct Recipe {
    pub conv: Choice<conv::Problem>,
    pub norm: Choice<norm::Problem>,
}

impl ConvNorm {
    /// Lists the candidates, with types as for [`Self::plan_untyped`]. The first is the one that planning chooses.
    ///
    /// # Errors
    ///
    /// If either description is illegal, they do not fit each other, or a forced algorithm cannot take the convolution.
    pub fn rank(&self, dtype: DType, parameter_dtype: DType, device: &Device) -> Result<Ranking<ConvNormCandidate>> {
        self.planner([dtype, parameter_dtype], device)?.rank(ConvNormCandidate)
    }

    pub(super) fn planner(&self, dtypes: [DType; 2], device: &Device) -> Result<Planner<Problem>> {
        Ok(Planner::new(Problem::new(self, dtypes)?, Constraints::NONE, device))
    }
}

impl Operation for Problem {
    type Recipe = Recipe;

    const QUICK_SEARCH_IS_EXACT: bool = false;

    fn search(&self, device: &Device, search: &mut Search<Recipe>) -> Result<()> {
        let moments = if self.norm.is_batch { Carried::Moments } else { Carried::MomentsOfEachImage };
        for carried in [None].into_iter().chain((!self.norm.is_inference).then_some(Some(moments))) {
            let planner = Planner::new(conv::Problem { carried, ..self.conv.clone() }, self.constraints, device);
            let convs = planner.choices(search.is_thorough())?;
            if convs.is_empty() && carried.is_none() {
                return planner.choose().map(drop);
            }
            // The two hardly affect each other, so only the first convolution is paired with every normalisation.
            for (index, conv) in convs.into_iter().enumerate() {
                let problem = norm::Problem { given_parts: conv.recipe.statistics_parts, ..self.norm.clone() };
                for norm in
                    Planner::new(problem, Constraints::NONE, device).choices(search.is_thorough() && index == 0)?
                {
                    let bytes = conv.workspace_bytes.max(norm.workspace_bytes) as u64;
                    search.offer(
                        Cost { us: conv.estimate_us + norm.estimate_us, bytes },
                        Recipe { conv: conv.clone(), norm },
                    );
                }
            }
        }
        Ok(())
    }

    fn algorithm(recipe: &Recipe) -> Algorithm {
        recipe.conv.algorithm()
    }
}

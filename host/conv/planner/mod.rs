//! Convolution's side of the planner: which families search a problem, whole and in slices.

mod borders;
mod crop;
mod matmul;
mod slices;
mod statistics;
mod warning;

use crate::conv::families::recipe::{Recipe, Request, Search};
use crate::conv::families::{FAMILIES, quantized};
use crate::conv::problem::Problem;
use crate::planner::candidate::{Choice, impl_candidate};
use crate::planner::{Operation, Planner};
use crate::prelude::*;
use crate::{Algorithm, Conv, Pass, Ranking};

/// One recipe for a convolution. It prints as the kernel's name and the choices made for it, in a form that may change.
#[derive(Clone, Debug)]
pub struct ConvCandidate(pub(crate) Choice<Problem>);

impl_candidate!(ConvCandidate, Problem);

impl ConvCandidate {
    /// The kernels that it launches. This is no public API.
    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<&'static Entry> {
        self.0.recipe.kernels.clone()
    }
}

impl Conv {
    /// Lists the candidates for a pass on operands of `dtype`, and the kernels that decline it. The first is the one that
    /// [`Self::forward`] and its kin choose, which takes them far less time. It does not touch the device.
    ///
    /// # Errors
    ///
    /// If the description is illegal, or the pass cannot write a `result` of that type.
    pub fn rank(&self, pass: Pass, dtype: DType, result: DType, device: &Device) -> Result<Ranking<ConvCandidate>> {
        Planner::new(Problem::new(self, pass, [dtype, result])?, self.constraints, device).rank(ConvCandidate)
    }
}

impl Operation for Problem {
    type Recipe = Arc<Recipe>;

    /// Families skip recipes by rough estimates.
    const QUICK_SEARCH_IS_EXACT: bool = false;

    fn search(&self, device: &Device, search: &mut Search) -> Result<()> {
        let target = &device.target;
        if let Some(carried) = self.carried {
            statistics::search(self, carried, target, search);
        } else if self.is_cropped() {
            crop::search(self, target, search, |kept, search| search_uncropped(kept, target, search));
        } else {
            search_uncropped(self, target, search);
        }
        Ok(())
    }

    fn algorithm(recipe: &Self::Recipe) -> Algorithm {
        recipe.algorithm
    }
}

fn search_uncropped(problem: &Problem, target: &Target, search: &mut Search) {
    if problem.operands()[2].elements() == 0 {
        let algorithm = search.forced().unwrap_or(Algorithm::Direct);
        let recipe = Recipe::new(algorithm, "no launch, as the output is empty".into(), [], 0, |_, _| Ok(()));
        return search.offer_recipe(0.0, recipe);
    }
    slices::search(problem, target, search);
    // Slices that still pass the limit were attempts of the search, and would explain nothing as refusals.
    search.retain_oversize(|recipe| !recipe.is_sliced);
}

/// Offers every family's recipes for a problem, or a slice of one.
fn search_families(problem: &Problem, target: &Target, search: &mut Search) {
    if problem.has_borders() {
        return borders::search(problem, target, search);
    }
    let request = Request::new(problem, target);
    for family in if problem.is_quantized() { quantized::FAMILIES } else { FAMILIES } {
        if search.admits(family.name, family.algorithm)
            && let Err(reason) = (family.search)(&request, search)
        {
            search.refuse(family.name, reason);
        }
    }
}

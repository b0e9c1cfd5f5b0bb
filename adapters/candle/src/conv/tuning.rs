//! Choosing a pass's kernels: by the planner's estimates, or by timing them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use warpweft::{Candidate, Conv, ConvPlan, Error, Pass, Ranking, Result, TuningCache, Untyped};

use super::CACHED_PLANS;
use crate::operation::Call;
use crate::plans::Plans;

/// The default neither times nor recalls anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tuning {
    pub budget: Duration,
    /// That of a [`TuningCache`].
    pub folder: Option<Arc<Path>>,
}

impl Tuning {
    /// The plan of a pass, which is chosen at its first call.
    pub fn plan(&self, conv: Conv, pass: Pass, call: &Call<'_>) -> Result<ConvPlan<Untyped>> {
        static PLANS: Plans<(Conv, Pass, Tuning), ConvPlan<Untyped>> = Plans::new(CACHED_PLANS);
        PLANS.get((conv, pass, self.clone()), call, |(conv, ..)| {
            if *self == Self::default() {
                conv.plan_untyped(pass, call.dtype, call.dtype, &call.device)
            } else {
                self.fastest(conv.rank(pass, call.dtype, call.dtype, &call.device)?, call)?.plan()
            }
        })
    }

    pub fn fastest<C: Candidate>(&self, mut ranking: Ranking<C>, call: &Call<'_>) -> Result<C> {
        if !self.budget.is_zero() {
            // The model's pending work would otherwise share the GPU with the candidates.
            let waited = call.operands[0].device().synchronize();
            waited
                .map_err(|error| Error::NoDevice(format!("cannot wait for candle's stream before tuning: {error}")))?;
        }
        match ranking.tune_with(self.folder.as_ref().map(TuningCache::new).as_ref(), self.budget, |_, _| ()) {
            // Tuning needs operands of its own. If they do not fit beside the model, the default choice stays first.
            Ok(_) | Err(Error::OutOfMemory { .. }) => ranking.best().cloned(),
            Err(error) => Err(error),
        }
    }
}

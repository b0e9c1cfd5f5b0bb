//! The planner: a pure function from a problem and a device's description to ranked candidates.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use warpweft_kernels::table::Entry;

use super::problem::Problem;
use super::recipe::{Family, Offer, Recipe};
use super::{ampere, depthwise, direct, filter, fma, hopper, patch, winograd};
use crate::launch::Queue;
use crate::{Algorithm, ConvPlan, Device, Ranking, RawOperands, Refusal, Result, Untyped};

const FAMILIES: &[Family] = &[
    hopper::FAMILY,
    ampere::FAMILY,
    fma::FAMILY,
    winograd::FAMILY,
    patch::FAMILY,
    depthwise::FAMILY,
    direct::FAMILY,
    filter::FAMILY,
];

/// One way to run a problem. It prints as the kernel's name and the choices made for it, in a form that may change.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub(super) device: Device,
    pub(super) problem: Arc<Problem>,
    pub(super) recipe: Arc<dyn Recipe>,
    pub(super) measured: Option<Duration>,
    algorithm: Algorithm,
}

impl Ranking {
    pub(super) fn new(problem: Problem, forced: Option<Algorithm>, device: &Device) -> Self {
        let problem = Arc::new(problem);
        let candidate = |algorithm, recipe| Candidate {
            device: device.clone(),
            problem: problem.clone(),
            recipe,
            measured: None,
            algorithm,
        };
        if problem.operands()[2].elements() == 0 {
            let candidates = vec![candidate(forced.unwrap_or(Algorithm::Direct), Arc::new(NoOutput))];
            return Self { candidates, refusals: Vec::new(), forced };
        }

        let (mut candidates, mut refusals) = (Vec::new(), Vec::new());
        for &Family { name, algorithm, passes, offers } in FAMILIES {
            if !passes.contains(&problem.ordinary_pass()) {
                continue;
            }
            let offers = match forced {
                Some(forced) if forced != algorithm => Err(format!("only the {forced} algorithm is allowed")),
                _ => offers(&problem, device.target()),
            };
            for offer in offers.unwrap_or_else(|reason| vec![Offer::Refusal { kernel: name, reason }]) {
                match offer {
                    Offer::Recipe(recipe) => candidates.push(candidate(algorithm, recipe)),
                    Offer::Refusal { kernel, reason } => {
                        refusals.push(Refusal { kernel: kernel.into(), algorithm, reason });
                    }
                }
            }
        }
        candidates.sort_by(|a, b| a.recipe.estimate_us().total_cmp(&b.recipe.estimate_us()));
        Self { candidates, refusals, forced }
    }

    /// Turns the candidates that need more than `bytes` of workspace into refusals. The general kernel needs none.
    pub fn limit_workspace(&mut self, bytes: usize) {
        self.refuse_above(bytes, |candidate| (candidate.algorithm, candidate.workspace_bytes()));
    }
}

impl Candidate {
    /// Its algorithm.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The time that the planner expects on a real GPU of this kind.
    pub fn estimated_time(&self) -> Duration {
        Duration::try_from_secs_f64(self.recipe.estimate_us() / 1e6).unwrap_or(Duration::MAX)
    }

    /// The time that [`Ranking::tune`] measured, if it did.
    pub fn measured_time(&self) -> Option<Duration> {
        self.measured
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.recipe.workspace_bytes() as usize
    }

    /// Loads its kernels, and makes a plan of it. [`ConvPlan::typed`] gives that plan its safe calls.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn plan(&self) -> Result<ConvPlan<Untyped>> {
        self.recipe.kernels().into_iter().try_for_each(|entry| self.device.backend().load(entry))?;
        Ok(ConvPlan::new(self.clone()))
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.recipe.to_string())
    }
}

/// The recipe for an empty output.
#[derive(Debug)]
struct NoOutput;

impl fmt::Display for NoOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no launch, as the output is empty")
    }
}

impl Recipe for NoOutput {
    fn kernels(&self) -> Vec<&'static Entry> {
        Vec::new()
    }

    fn estimate_us(&self) -> f64 {
        0.0
    }

    unsafe fn enqueue(&self, _: Queue<'_>, _: &RawOperands) -> Result<()> {
        Ok(())
    }
}

//! What each family of kernels offers the planner.

use crate::conv::families::gemm::Gemm;
use crate::conv::families::winograd::Transform;
use crate::conv::problem::Problem;
use crate::families::search::{self, Cost};
use crate::prelude::*;
use crate::{Algorithm, ConvOperands};

/// The launches that compute one problem.
#[derive(derive_more::Debug, derive_more::Display)]
#[debug("{description:?}")]
#[display("{description}")]
pub(crate) struct Recipe {
    pub algorithm: Algorithm,
    /// The kernel's name and the choices made for it.
    pub description: String,
    /// The kernels that it launches.
    pub kernels: Vec<&'static Entry>,
    pub workspace_bytes: u64,
    /// Whether it runs the problem in slices.
    pub is_sliced: bool,
    /// Whether it runs on the general kernels, which take every problem, slowly.
    pub is_general: bool,
    /// The launch that makes what its runs take in place of the filter, if they take anything but a copy.
    pub filter_transform: Option<Transform>,
    /// The kernel that alone applies the epilogue, if one does, to all channels at once and with no reduction of splits.
    pub finisher: Option<&'static Entry>,
    /// The partials that it leaves of each channel, or 0 if it finds no statistics.
    pub statistics_parts: u32,
    launches: Box<Launches>,
}

type Launches = dyn Fn(&Queue<'_>, &ConvOperands) -> Result<()> + Send + Sync;

impl Recipe {
    /// Only [`Self::enqueue`] calls `launches`, which may therefore rely on its contract.
    pub fn new(
        algorithm: Algorithm,
        description: String,
        kernels: impl IntoIterator<Item = &'static Entry>,
        workspace_bytes: u64,
        launches: impl Fn(&Queue<'_>, &ConvOperands) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (kernels, launches) = (kernels.into_iter().collect(), Box::new(launches));
        let (is_sliced, is_general, filter_transform, finisher, statistics_parts) = Default::default();
        Self {
            algorithm,
            description,
            kernels,
            workspace_bytes,
            is_sliced,
            is_general,
            filter_transform,
            finisher,
            statistics_parts,
            launches,
        }
    }

    /// A recipe that runs an `inner` one, and adds a `clause` to its description, `kernels`, and `bytes` of workspace.
    ///
    /// Only [`Self::enqueue`] calls `launches`, with the inner recipe. That reads the same filter, if it transforms one.
    pub fn around(
        inner: Arc<Self>,
        clause: &str,
        kernels: impl IntoIterator<Item = &'static Entry>,
        bytes: u64,
        launches: impl Fn(&Queue<'_>, &ConvOperands, &Self) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let Self { algorithm, workspace_bytes, is_sliced, is_general, filter_transform, statistics_parts, .. } = *inner;
        Self {
            algorithm,
            description: format!("{inner}{clause}"),
            kernels: inner.kernels.iter().copied().chain(kernels).collect(),
            workspace_bytes: workspace_bytes.saturating_add(bytes),
            is_sliced,
            is_general,
            filter_transform,
            finisher: None,
            statistics_parts,
            launches: Box::new(move |queue, operands| launches(queue, operands, &inner)),
        }
    }

    /// Names its [finisher](Self::finisher).
    #[must_use]
    pub fn finished_by(self, finisher: Option<&'static Entry>) -> Self {
        Self { finisher, ..self }
    }

    /// Sets its [partials of each channel](Self::statistics_parts).
    #[must_use]
    pub fn leaving(self, statistics_parts: u32) -> Self {
        Self { statistics_parts, ..self }
    }

    /// Enqueues the launches.
    ///
    /// # Safety
    ///
    /// Each operand spans as much memory as the problem says, with the problem's alignment, and the workspace has
    /// [`Self::workspace_bytes`]. The queue's regions cover them, and they stay valid until the launches have run. Until
    /// then nothing else writes any of them, or reads the output or the workspace. Those two overlap nothing, except that
    /// the residual may be exactly the output.
    pub unsafe fn enqueue(&self, queue: &Queue<'_>, operands: &ConvOperands) -> Result<()> {
        (self.launches)(queue, operands)
    }
}

/// A search for a convolution's recipes or, with another `T`, for drafts of them.
pub(in crate::conv) type Search<T = Arc<Recipe>> = search::Search<T>;
pub(in crate::conv) type Offer<T = Arc<Recipe>> = search::Offer<T>;

impl Search {
    /// Offers a recipe that is expected to take so long.
    pub fn offer_recipe(&mut self, us: f64, recipe: Recipe) {
        self.offer(Cost { us, bytes: recipe.workspace_bytes }, Arc::new(recipe));
    }

    /// Offers a recipe for each offer to a [`Self::draft`] that `build` finds one for, and says whether there was any.
    pub fn adopt<U>(&mut self, drafts: Search<U>, build: impl Fn(U) -> Option<Recipe>) -> bool {
        let mut is_built = false;
        for Offer { cost, recipe: draft } in drafts.into_offers() {
            if let Some(recipe) = self.wants(cost).then(|| build(draft)).flatten() {
                self.offer_recipe(cost.us, recipe);
                is_built = true;
            }
        }
        is_built
    }
}

/// Declines, with the formatted reason, unless the condition holds.
macro_rules! decline_unless {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(format!($($reason)+));
        }
    };
}
pub(in crate::conv) use decline_unless;

/// How many of one kernel's recipes a ranking lists, where it has hundreds.
pub(in crate::conv) const SHORTLIST: usize = 12;

/// A problem for a device, as each family gets it.
pub(in crate::conv) struct Request<'a> {
    pub problem: &'a Problem,
    pub target: &'a Target,
    gemm: Result<Arc<Gemm>, String>,
}

impl<'a> Request<'a> {
    pub fn new(problem: &'a Problem, target: &'a Target) -> Self {
        Self { problem, target, gemm: Gemm::new(problem).map(Arc::new) }
    }

    /// The problem as a GEMM, which most families start from, or the reason why it is none.
    pub fn gemm(&self) -> Result<&Arc<Gemm>, String> {
        self.gemm.as_ref().map_err(String::clone)
    }
}

/// A family of kernels.
pub(in crate::conv) struct Family {
    pub name: &'static str,
    pub algorithm: Algorithm,
    /// Offers its recipes for a problem with at least one output, or says why none of its kernels can take it. Only a
    /// thorough search gets a true reason.
    pub search: fn(&Request, &mut Search) -> Result<(), String>,
}

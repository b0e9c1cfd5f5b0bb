//! What each family of kernels offers the planner.

use std::fmt::{Debug, Display};
use std::sync::Arc;

use warpweft_kernels::table::Entry;

use super::problem::Problem;
use super::winograd::Transform;
use crate::arch::Target;
use crate::launch::Queue;
use crate::{Algorithm, Pass, RawOperands, Result};

/// The launches that compute one problem. It prints as the kernel's name and the choices made for it.
pub(super) trait Recipe: Debug + Display + Send + Sync {
    /// The kernels that it launches.
    fn kernels(&self) -> Vec<&'static Entry>;

    /// The expected time in microseconds.
    fn estimate_us(&self) -> f64;

    fn workspace_bytes(&self) -> u64 {
        0
    }

    /// The launch that makes what its runs take in place of the filter, if they take anything but a copy.
    fn filter_transform(&self) -> Option<&Transform> {
        None
    }

    /// Enqueues the launches.
    ///
    /// # Safety
    ///
    /// As [`ConvPlan::run_raw`](crate::ConvPlan::run_raw), and the operands have the problem's alignment.
    unsafe fn enqueue(&self, queue: Queue<'_>, operands: &RawOperands) -> Result<()>;
}

/// Declines, with the formatted reason, unless the condition holds.
macro_rules! decline_unless {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(format!($($reason)+));
        }
    };
}
pub(super) use decline_unless;

/// A recipe, or the reason why a kernel or a whole family declines.
pub(super) enum Offer {
    Recipe(Arc<dyn Recipe>),
    Refusal { kernel: &'static str, reason: String },
}

impl Offer {
    pub fn recipe(&self) -> Option<&Arc<dyn Recipe>> {
        if let Self::Recipe(recipe) = self { Some(recipe) } else { None }
    }
}

/// Of one kernel's many ways to run a problem, the few with the least `estimate_us`.
pub(super) fn shortlist<T>(mut ways: Vec<T>, estimate_us: impl Fn(&T) -> f64) -> Vec<T> {
    const LENGTH: usize = 12;
    ways.sort_by(|a, b| estimate_us(a).total_cmp(&estimate_us(b)));
    ways.truncate(LENGTH);
    ways
}

/// A family of kernels.
pub(super) struct Family {
    pub name: &'static str,
    pub algorithm: Algorithm,
    /// The passes of an ordinary convolution that it computes.
    pub passes: &'static [Pass],
    /// Its offers for a problem with at least one output, or why none of its kernels can take it.
    pub offers: fn(&Problem, &Target) -> Result<Vec<Offer>, String>,
}

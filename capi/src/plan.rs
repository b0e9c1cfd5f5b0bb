//! Plans. Each operation has its own function that runs one.

use std::mem::MaybeUninit;

use warpweft::{BiasPlan, ConvPlan, Error, Result, SddmmPlan, SpmmPlan, Untyped};

use crate::boundary::{require, required};
use crate::status::{guard, ww_status};

/// An operation with its kernels chosen and loaded. It may run on several streams at once.
pub struct ww_plan(pub(crate) Plan);

#[allow(clippy::large_enum_variant, reason = "a handle is always boxed")]
pub(crate) enum Plan {
    Conv(ConvPlan<Untyped>),
    Bias(BiasPlan<Untyped>),
    Sddmm(SddmmPlan<Untyped>),
    Spmm(SpmmPlan<Untyped>),
}

impl ww_plan {
    fn workspace_bytes(&self) -> usize {
        match &self.0 {
            Plan::Conv(plan) => plan.workspace_bytes(),
            Plan::Bias(plan) => plan.workspace_bytes(),
            Plan::Sddmm(plan) => plan.workspace_bytes(),
            Plan::Spmm(plan) => plan.workspace_bytes(),
        }
    }

    /// The plan, if a workspace of `bytes` is enough for it.
    pub(crate) fn given(&self, bytes: usize) -> Result<&Plan> {
        let needed = self.workspace_bytes();
        require!(bytes >= needed, "the workspace has {bytes} bytes, but the plan needs {needed}");
        Ok(&self.0)
    }

    /// The error for passing it to another operation's function.
    pub(crate) fn belongs_elsewhere(&self) -> Error {
        let function = match self.0 {
            Plan::Conv(_) => "ww_conv_run",
            Plan::Bias(_) => "ww_bias_run",
            Plan::Sddmm(_) => "ww_sddmm_run",
            Plan::Spmm(_) => "ww_spmm_run",
        };
        Error::InvalidArgument(format!("`plan` is of another operation: run it with `{function}`"))
    }
}

/// Writes the size of the scratch memory that a run needs.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_get_workspace_bytes(
    plan: Option<&ww_plan>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(bytes, "bytes")?.write(required(plan, "plan")?.workspace_bytes());
        Ok(())
    })
}

/// Frees a plan. The runs that it has enqueued, and graphs that captured them, stay valid unless it is a sparse
/// product's. Those read tables that the plan owns, so they must have ended, and such graphs must not be launched
/// again.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_destroy(plan: Option<Box<ww_plan>>) {
    drop(plan);
}

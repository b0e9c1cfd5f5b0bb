//! Plans. Each operation has its own function that runs one.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use warpweft::{
    ActivationPlan, AttentionPlan, BiasPlan, CausalPlan, ConvPlan, Error, NormPlan, Result, SddmmPlan, SoftmaxPlan,
    SpmmPlan, Untyped,
};

use crate::boundary::{c_string, require, required};
use crate::status::{guard, ww_status};

/// An operation with its kernels chosen and loaded. It may run on several streams at once.
pub struct ww_plan {
    pub(crate) plan: Plan,
    /// Found on first use, as that takes planning.
    warning: OnceLock<Option<CString>>,
}

#[allow(clippy::large_enum_variant, reason = "a handle is always boxed")]
pub(crate) enum Plan {
    Conv(ConvPlan<Untyped>),
    Bias(BiasPlan<Untyped>),
    Activation(ActivationPlan<Untyped>),
    Causal(CausalPlan<Untyped>),
    Norm(NormPlan<Untyped>),
    Sddmm(SddmmPlan<Untyped>),
    Spmm(SpmmPlan<Untyped>),
    Softmax(SoftmaxPlan<Untyped>),
    Attention(AttentionPlan<Untyped>),
}

impl ww_plan {
    pub(crate) fn new(plan: Plan) -> Self {
        Self { plan, warning: OnceLock::new() }
    }

    fn workspace_bytes(&self) -> usize {
        match &self.plan {
            Plan::Conv(plan) => plan.workspace_bytes(),
            Plan::Bias(plan) => plan.workspace_bytes(),
            Plan::Activation(plan) => plan.workspace_bytes(),
            Plan::Causal(plan) => plan.workspace_bytes(),
            Plan::Norm(plan) => plan.workspace_bytes(),
            Plan::Sddmm(plan) => plan.workspace_bytes(),
            Plan::Spmm(plan) => plan.workspace_bytes(),
            Plan::Softmax(plan) => plan.workspace_bytes(),
            Plan::Attention(plan) => plan.workspace_bytes(),
        }
    }

    /// The plan, if a workspace of `bytes` is enough for it.
    pub(crate) fn given(&self, bytes: usize) -> Result<&Plan> {
        let needed = self.workspace_bytes();
        require!(bytes >= needed, "the workspace has {bytes} bytes, but the plan needs {needed}");
        Ok(&self.plan)
    }

    /// The error for passing it to another operation's function.
    pub(crate) fn belongs_elsewhere(&self) -> Error {
        let function = match self.plan {
            Plan::Conv(_) => "ww_conv_run",
            Plan::Bias(_) => "ww_bias_run",
            Plan::Activation(_) => "ww_activation_gradient_run",
            Plan::Causal(_) => "ww_causal_run",
            Plan::Norm(_) => "ww_norm_run",
            Plan::Sddmm(_) => "ww_sddmm_run",
            Plan::Spmm(_) => "ww_spmm_run",
            Plan::Softmax(_) => "ww_softmax_run",
            Plan::Attention(_) => "ww_attention_run",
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

/// Writes null or, if the plan is far slower than its problem deserves, a sentence that says so and what would help. That
/// is when a large convolution runs on the general kernel, or would be four times as fast with more workspace.
///
/// The text is valid until the plan is destroyed, and its form may change. The first call plans a few times more.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_get_warning(
    plan: Option<&ww_plan>,
    warning: Option<&mut MaybeUninit<*const c_char>>,
) -> ww_status {
    guard(|| {
        let (handle, warning) = (required(plan, "plan")?, required(warning, "warning")?);
        let text = handle.warning.get_or_init(|| match &handle.plan {
            Plan::Conv(plan) => plan.warning().as_ref().map(c_string),
            Plan::Causal(plan) => plan.warning().as_ref().map(c_string),
            _ => None,
        });
        warning.write(text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        Ok(())
    })
}

/// Frees a plan. The runs that it has enqueued, and graphs that captured them, stay valid unless it is a sparse
/// operation's. Those read tables that the plan owns, so they must have ended, and such graphs must not be launched
/// again.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_destroy(plan: Option<Box<ww_plan>>) {
    drop(plan);
}

//! Plans. Each operation has its own function that runs one.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use warpweft::{
    ActivationPlan, AttentionPlan, BiasPlan, CausalPlan, ConvNormPlan, ConvPlan, Error, NormPlan, PreActivationPlan,
    Result, SddmmPlan, SoftmaxPlan, SpmmPlan, Untyped,
};

use crate::boundary::{c_string, require, required};
use crate::status::{guard, ww_status};

/// An operation with its kernels chosen and loaded. It may run on several streams at once.
pub struct ww_plan {
    pub(crate) plan: Plan,
    /// Found on first use, as that takes planning.
    warning: OnceLock<Option<CString>>,
}

/// The plan of one operation.
pub(crate) trait OperationPlan {
    /// The plan, if it is of this operation.
    fn within(plan: &Plan) -> Option<&Self>;
}

/// Stamps [`Plan`], given each operation's variant, its plan, and the function that runs that.
macro_rules! plans {
    ($($variant:ident($plan:ident): $runner:literal,)*) => {
        #[allow(clippy::large_enum_variant, reason = "a handle is always boxed")]
        pub(crate) enum Plan {
            $($variant($plan<Untyped>),)*
        }

        impl Plan {
            fn workspace_bytes(&self) -> usize {
                match self {
                    $(Self::$variant(plan) => plan.workspace_bytes(),)*
                }
            }

            fn runner(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $runner,)*
                }
            }
        }

        $(
            impl From<$plan<Untyped>> for Plan {
                fn from(plan: $plan<Untyped>) -> Self {
                    Self::$variant(plan)
                }
            }

            impl OperationPlan for $plan<Untyped> {
                fn within(plan: &Plan) -> Option<&Self> {
                    if let Plan::$variant(plan) = plan { Some(plan) } else { None }
                }
            }
        )*
    };
}

plans! {
    Conv(ConvPlan): "ww_conv_run",
    Bias(BiasPlan): "ww_bias_run",
    Activation(ActivationPlan): "ww_activation_gradient_run",
    PreActivation(PreActivationPlan): "ww_pre_activation_gradient_run",
    Causal(CausalPlan): "ww_causal_run",
    Norm(NormPlan): "ww_norm_run",
    ConvNorm(ConvNormPlan): "ww_conv_norm_run",
    Sddmm(SddmmPlan): "ww_sddmm_run",
    Spmm(SpmmPlan): "ww_spmm_run",
    Softmax(SoftmaxPlan): "ww_softmax_run",
    Attention(AttentionPlan): "ww_attention_run",
}

impl ww_plan {
    pub(crate) fn new(plan: Plan) -> Self {
        Self { plan, warning: OnceLock::new() }
    }

    /// The library's plan, unless it is another operation's.
    pub(crate) fn get<P: OperationPlan>(&self) -> Result<&P> {
        P::within(&self.plan).ok_or_else(|| {
            Error::InvalidArgument(format!("`plan` is of another operation: run it with `{}`", self.plan.runner()))
        })
    }
}

/// Calls `enqueue` with the library's plan, if it is of the right operation and the workspace is large enough for it.
pub(crate) fn run<P: OperationPlan>(
    plan: Option<&ww_plan>,
    workspace_bytes: usize,
    enqueue: impl FnOnce(&P) -> Result<()>,
) -> ww_status {
    guard(|| {
        let handle = required(plan, "plan")?;
        let needed = handle.plan.workspace_bytes();
        require!(workspace_bytes >= needed, "the workspace has {workspace_bytes} bytes, but the plan needs {needed}");
        enqueue(handle.get()?)
    })
}

/// Writes the size of the scratch memory that a run needs.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_get_workspace_bytes(
    plan: Option<&ww_plan>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(bytes, "bytes")?.write(required(plan, "plan")?.plan.workspace_bytes());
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
            Plan::ConvNorm(plan) => plan.warning().as_ref().map(c_string),
            Plan::PreActivation(plan) => plan.warning().as_ref().map(c_string),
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

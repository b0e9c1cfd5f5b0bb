//! Plans. Each operation has its own function that runs one.

use std::mem::MaybeUninit;

use warpweft::{ConvPlan, Untyped};

use crate::boundary::required;
use crate::status::{guard, ww_status};

/// An operation with its kernels chosen and loaded. It holds no device memory, and may run on several streams at once.
pub struct ww_plan(pub(crate) ConvPlan<Untyped>);

/// Writes the size of the scratch memory that a run needs.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_get_workspace_bytes(
    plan: Option<&ww_plan>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        required(bytes, "bytes")?.write(required(plan, "plan")?.0.workspace_bytes());
        Ok(())
    })
}

/// Frees a plan. Runs that it has enqueued, and graphs that captured them, stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_plan_destroy(plan: Option<Box<ww_plan>>) {
    drop(plan);
}

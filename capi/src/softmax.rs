//! Describing a softmax over a pattern's rows, planning it, and running both of its passes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{DType, RawStream, Result, Softmax, SoftmaxOperands};

use crate::boundary::{address, create, require, required};
use crate::codes::{Coded, ww_dtype};
use crate::device::ww_device;
use crate::pattern::ww_pattern;
use crate::plan::{Plan, ww_plan};
use crate::status::{guard, ww_status};

/// The softmax of a pattern's values within each row. A score of minus infinity has the weight 0, even if all of its
/// row's are.
pub struct ww_softmax(Softmax);

/// Describes the softmax over each row of this pattern.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_create(
    pattern: Option<&ww_pattern>,
    softmax: Option<&mut MaybeUninit<*mut ww_softmax>>,
) -> ww_status {
    guard(|| create(softmax, "softmax", || Ok(ww_softmax(Softmax::new(&required(pattern, "pattern")?.0)))))
}

fn set(softmax: Option<&mut ww_softmax>, setter: impl FnOnce(Softmax) -> Softmax) -> ww_status {
    guard(|| required(softmax, "softmax").map(|softmax| softmax.0 = setter(softmax.0.clone())))
}

/// Sets the number of batches, or heads, that share the pattern. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_batches(softmax: Option<&mut ww_softmax>, batches: usize) -> ww_status {
    set(softmax, |softmax| softmax.batches(batches))
}

/// Sets the values from one batch to the next, and from one entry to the next, in every operand. By default they are
/// packed in that order.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_value_strides(
    softmax: Option<&mut ww_softmax>,
    batch_stride: usize,
    entry_stride: usize,
) -> ww_status {
    set(softmax, |softmax| softmax.value_strides([batch_stride, entry_stride]))
}

/// Sets the most workspace that a plan may need. Every problem has a plan with a limit of 0. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_workspace_limit(softmax: Option<&mut ww_softmax>, bytes: usize) -> ww_status {
    set(softmax, |softmax| softmax.workspace_limit(bytes))
}

/// Balances the pattern's rows, and makes one plan for both passes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_plan(
    softmax: Option<&ww_softmax>,
    dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    let make =
        || required(softmax, "softmax")?.0.plan_untyped(DType::decode(dtype)?, &required(device, "device")?.device);
    guard(|| create(plan, "plan", || make().map(Plan::Softmax).map(ww_plan::new)))
}

/// Frees a description. Its plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_destroy(softmax: Option<Box<ww_softmax>>) {
    drop(softmax);
}

/// Enqueues the softmax, as `ww_sddmm_run` enqueues its product.
///
/// # Safety
///
/// As `ww_spmm_run`, whose output is the weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_softmax_run(
    plan: Option<&ww_plan>,
    scores: *const c_void,
    weights: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    let operands = SoftmaxOperands::new(address(scores), address(weights));
    // SAFETY: the caller's contract.
    guard(|| unsafe { run(plan, operands, None, (workspace, workspace_bytes), stream) })
}

/// Enqueues the backward pass, which takes the forward pass's weights and their gradient to that of the scores.
///
/// # Safety
///
/// As `ww_spmm_run`, whose output is the scores' gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_softmax_run_backward(
    plan: Option<&ww_plan>,
    weights: *const c_void,
    weights_gradient: *const c_void,
    scores_gradient: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    let operands = SoftmaxOperands::new(address(weights), address(scores_gradient));
    // SAFETY: the caller's contract.
    guard(|| unsafe { run(plan, operands, Some(weights_gradient), (workspace, workspace_bytes), stream) })
}

/// # Safety
///
/// As [`ww_softmax_run`].
unsafe fn run(
    plan: Option<&ww_plan>,
    mut operands: SoftmaxOperands,
    gradient: Option<*const c_void>,
    (workspace, workspace_bytes): (*mut c_void, usize),
    stream: *mut c_void,
) -> Result<()> {
    let plan = required(plan, "plan")?;
    let Plan::Softmax(softmax) = plan.given(workspace_bytes)? else { return Err(plan.belongs_elsewhere()) };
    require!(softmax.values_len() == 0 || gradient.is_none_or(|it| !it.is_null()), "`weights_gradient` is null");
    (operands.gradient, operands.workspace) = (gradient.map_or(0, address), address(workspace));
    // SAFETY: the caller's contract.
    unsafe { softmax.run_raw(RawStream::from_ptr(stream), &operands) }
}

//! Describing a softmax over a pattern's rows, planning it, and running both of its passes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{RawStream, Softmax, SoftmaxOperands, SoftmaxPlan, Untyped};

use crate::boundary::{address, create, require, required};
use crate::codes::ww_dtype;
use crate::description::{create_plan, impl_description, set};
use crate::device::ww_device;
use crate::pattern::ww_pattern;
use crate::plan::{run, ww_plan};
use crate::status::{guard, ww_status};

/// The softmax of a pattern's values within each row. A score of minus infinity has the weight 0, even if all of its
/// row's are.
pub struct ww_softmax(Softmax);

impl_description!(ww_softmax(Softmax), "softmax");

/// Describes the softmax over each row of this pattern.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_create(
    pattern: Option<&ww_pattern>,
    softmax: Option<&mut MaybeUninit<*mut ww_softmax>>,
) -> ww_status {
    guard(|| create(softmax, "softmax", || Ok(ww_softmax(Softmax::new(&required(pattern, "pattern")?.0)))))
}

/// Sets the number of batches, or heads, that share the pattern. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_batches(softmax: Option<&mut ww_softmax>, batches: usize) -> ww_status {
    set(softmax, |softmax| Ok(softmax.batches(batches)))
}

/// Sets the values from one batch to the next, and from one entry to the next, in every operand. By default they are
/// packed in that order.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_value_strides(
    softmax: Option<&mut ww_softmax>,
    batch_stride: usize,
    entry_stride: usize,
) -> ww_status {
    set(softmax, |softmax| Ok(softmax.value_strides([batch_stride, entry_stride])))
}

/// Sets the most workspace that a plan may need. Every problem has a plan with a limit of 0. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_set_workspace_limit(softmax: Option<&mut ww_softmax>, bytes: usize) -> ww_status {
    set(softmax, |softmax| Ok(softmax.workspace_limit(bytes)))
}

/// Balances the pattern's rows, and makes one plan for both passes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_softmax_plan(
    softmax: Option<&ww_softmax>,
    dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(softmax, [dtype], device, plan, |softmax, [dtype], device| softmax.plan_untyped(dtype, device))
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
    unsafe { run_pass(plan, operands, None, (workspace, workspace_bytes), stream) }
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
    unsafe { run_pass(plan, operands, Some(weights_gradient), (workspace, workspace_bytes), stream) }
}

/// # Safety
///
/// As [`ww_softmax_run`].
unsafe fn run_pass(
    plan: Option<&ww_plan>,
    mut operands: SoftmaxOperands,
    gradient: Option<*const c_void>,
    (workspace, workspace_bytes): (*mut c_void, usize),
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |softmax: &SoftmaxPlan<Untyped>| {
        require!(softmax.values_len() == 0 || gradient.is_none_or(|it| !it.is_null()), "`weights_gradient` is null");
        (operands.gradient, operands.workspace) = (gradient.map_or(0, address), address(workspace));
        // SAFETY: the caller's contract.
        unsafe { softmax.run_raw(RawStream::from_ptr(stream), &operands) }
    })
}

//! The gradient of a convolution's bias.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{BiasOperands, BiasPlan, RawStream, Untyped};

use crate::boundary::address;
use crate::codes::ww_dtype;
use crate::conv::ww_conv;
use crate::description::create_plan;
use crate::device::ww_device;
use crate::plan::{run, ww_plan};
use crate::status::ww_status;

/// Plans the bias's gradient: the sum of each channel of the output's gradient, which has the output's strides and
/// alignment.
///
/// `result_dtype` is `dtype` or, if that has 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_bias_plan(
    conv: Option<&ww_conv>,
    dtype: ww_dtype,
    result_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(conv, [dtype, result_dtype], device, plan, |conv, [dtype, result_dtype], device| {
        conv.bias_gradient_untyped(dtype, result_dtype, device)
    })
}

/// Enqueues bias = `alpha` * sum + `beta` * bias, as `ww_conv_run` enqueues its pass. `bias` has one element for each
/// output channel, and is read only if `beta` is not 0.
///
/// # Safety
///
/// The stream belongs to the device's primary context. `gradient` is as large as the description's output. It, `bias`
/// and the workspace do not overlap, and stay allocated until the run has ended. Until then nothing else writes any of
/// them, or reads `bias` or the workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_bias_run(
    plan: Option<&ww_plan>,
    gradient: *const c_void,
    bias: *mut c_void,
    alpha: f64,
    beta: f64,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &BiasPlan<Untyped>| {
        let mut operands = BiasOperands::new(address(gradient), address(bias));
        (operands.alpha, operands.beta, operands.workspace) = (alpha, beta, address(workspace));
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &operands) }
    })
}

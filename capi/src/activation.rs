//! The backward pass of a fused activation, alone or in the next layer's data gradient.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{Activation, ActivationOperands, ActivationPlan, PreActivationPlan, RawStream, Result, Untyped};

use crate::boundary::{Growable, address, read_growable, require};
use crate::codes::{Coded, ww_activation, ww_dtype};
use crate::conv::ww_conv;
use crate::description::create_plan;
use crate::device::ww_device;
use crate::plan::{run, ww_plan};
use crate::status::ww_status;

/// An activation, with one tensor of the forward pass from which its derivative follows. Start from `WW_DERIVATIVE_INIT`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_derivative {
    /// The size of this struct.
    pub struct_size: u32,
    /// The function.
    pub activation: ww_activation,
    /// The slope just below zero of leaky ReLU or ELU, or null for the default. It points to the host's memory.
    pub slope: *const f64,
    /// The activation's input, which a `ww_epilogue` stores as its `pre_activation`, or null.
    pub input: *const c_void,
    /// Its output instead. That will not do for SiLU, either form of GELU, hardswish, or a negative slope.
    pub output: *const c_void,
}

// SAFETY: two 32-bit integers, then pointers.
unsafe impl Growable for ww_derivative {
    const FIRST_SIZE: usize = 32;
}

/// Plans the backward pass of a fused activation, which yields the bias's gradient in the same pass over memory. All its
/// other tensors have the output's strides and alignment.
///
/// `bias_dtype` is `dtype` or, if that has 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_activation_gradient_plan(
    conv: Option<&ww_conv>,
    dtype: ww_dtype,
    bias_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(conv, [dtype, bias_dtype], device, plan, |conv, [dtype, bias_dtype], device| {
        conv.activation_gradient_untyped(dtype, bias_dtype, device)
    })
}

/// Enqueues `result` = `gradient` * derivative, as `ww_conv_run` enqueues its pass. Unless `bias` is null, that receives the
/// sum of each channel of the result.
///
/// # Safety
///
/// The stream belongs to the device's primary context. The derivative is as large as it says, and each tensor as the
/// description does. They and the workspace stay allocated until the run has ended. Until then nothing else writes any of
/// them, or reads those that the run writes. Those overlap nothing, except that `result` may be exactly `gradient`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_activation_gradient_run(
    plan: Option<&ww_plan>,
    derivative: *const ww_derivative,
    gradient: *const c_void,
    result: *mut c_void,
    bias: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &ActivationPlan<Untyped>| {
        // SAFETY: the caller's contract.
        unsafe {
            plan.run_raw(RawStream::from_ptr(stream), &operands(derivative, gradient, [result, bias, workspace])?)
        }
    })
}

/// Plans the data gradient of a convolution whose input is the output of an `activation`, on through that activation. Where it
/// is faster, one kernel does both. The derivative's tensor and the result have the input's strides and alignment.
///
/// The types are as for `ww_activation_gradient_plan`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_pre_activation_gradient_plan(
    conv: Option<&ww_conv>,
    activation: ww_activation,
    dtype: ww_dtype,
    bias_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(conv, [dtype, bias_dtype], device, plan, |conv, [dtype, bias_dtype], device| {
        conv.pre_activation_gradient_untyped(Activation::decode(activation)?, dtype, bias_dtype, device)
    })
}

/// Enqueues `result` = the data gradient of `gradient` and `filter`, times the derivative. Unless `bias` is null, that
/// receives the sum of each channel of the result.
///
/// # Safety
///
/// As `ww_activation_gradient_run`, also for the filter, except that the result overlaps nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_pre_activation_gradient_run(
    plan: Option<&ww_plan>,
    derivative: *const ww_derivative,
    gradient: *const c_void,
    filter: *const c_void,
    result: *mut c_void,
    bias: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    // SAFETY: the caller's contract.
    run(plan, workspace_bytes, |plan: &PreActivationPlan<Untyped>| unsafe {
        plan.run_raw(
            RawStream::from_ptr(stream),
            address(filter),
            &operands(derivative, gradient, [result, bias, workspace])?,
        )
    })
}

/// A caller's operands as the library takes them.
///
/// # Safety
///
/// The derivative is null, or as large as it says. Its slope is null or valid.
unsafe fn operands(
    derivative: *const ww_derivative,
    gradient: *const c_void,
    [result, bias, workspace]: [*mut c_void; 3],
) -> Result<ActivationOperands> {
    // SAFETY: the caller's contract.
    let ww_derivative { activation, slope, input, output, .. } = unsafe { read_growable(derivative, "derivative") }?;
    require!(input.is_null() || output.is_null(), "`derivative` has an input and an output, but must have only one");
    let (activation, saved) = (Activation::decode(activation)?, if output.is_null() { input } else { output });
    let mut operands = ActivationOperands::new(activation, address(saved), address(gradient), address(result));
    (operands.sums.bias, operands.sums.workspace) = (address(bias), address(workspace));
    // SAFETY: the caller's contract.
    (operands.slope, operands.is_output_saved) = (unsafe { slope.as_ref() }.copied(), !output.is_null());
    Ok(operands)
}

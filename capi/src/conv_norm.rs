//! A convolution with the normalisation of its result.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{ConvNorm, ConvNormPlan, ConvOperands, RawStream, Untyped};

use crate::boundary::{address, require, required};
use crate::codes::ww_dtype;
use crate::conv::ww_conv;
use crate::description::create_plan;
use crate::device::ww_device;
use crate::epilogue::{self, ww_epilogue};
use crate::norm::{self, ww_norm, ww_norm_operands};
use crate::plan::{run, ww_plan};
use crate::status::ww_status;

/// Plans the forward passes of a convolution and of the normalisation of its output, which must have that output's shape
/// and strides. Where it is faster, the convolution's epilogue finds the statistics.
///
/// The types are as for `ww_norm_plan`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_norm_plan(
    conv: Option<&ww_conv>,
    norm: Option<&ww_norm>,
    dtype: ww_dtype,
    parameter_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(conv, [dtype, parameter_dtype], device, plan, |conv, [dtype, parameter_dtype], device| {
        ConvNorm::new(conv, required(norm, "norm")?.0.clone()).plan_untyped(dtype, parameter_dtype, device)
    })
}

/// Enqueues the convolution into `convolved`, as `ww_conv_run` does, and then the normalisation of that. The `input` among
/// its `operands` stays null. An `epilogue` may have alpha, a residual, and a bias of the output's type for each channel.
///
/// # Safety
///
/// As `ww_conv_run` and `ww_norm_run`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_norm_run(
    plan: Option<&ww_plan>,
    input: *const c_void,
    filter: *const c_void,
    convolved: *mut c_void,
    epilogue: *const ww_epilogue,
    operands: *const ww_norm_operands,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &ConvNormPlan<Untyped>| {
        let mut conv = ConvOperands::new(address(input), address(filter), address(convolved));
        conv.workspace = address(workspace);
        // SAFETY: the caller's contract.
        unsafe {
            let mut norm = norm::raw_operands(operands, workspace)?;
            require!(norm.input == 0, "`operands` has an input, but the normalisation's is `convolved`");
            norm.input = conv.output;
            epilogue::attach(epilogue, &mut conv)?;
            plan.run_raw(RawStream::from_ptr(stream), &conv, &norm)
        }
    })
}

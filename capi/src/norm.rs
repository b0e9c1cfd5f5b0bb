//! Describing a normalisation, planning it, and running it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{Activation, Layout, Norm, NormOperand, NormOperands, NormPass, NormPlan, RawStream, Result, Untyped};

use crate::boundary::{Growable, address, axes, create, read_growable};
use crate::codes::{Coded, ww_activation, ww_dtype, ww_layout, ww_operand, ww_pass};
use crate::description::{create_plan, impl_description, set};
use crate::device::ww_device;
use crate::plan::{run, ww_plan};
use crate::status::{guard, ww_status};

/// Batch or group normalisation: activation((input - mean) / sqrt(variance + epsilon) * weight + bias + residual).
///
/// Its sizes are checked when it is planned, so the setters may come in any order.
pub struct ww_norm(pub(crate) Norm);

impl_description!(ww_norm(Norm), "norm");

/// The numbers and the tensors of a normalisation's run, the latter in the device's memory. Start from
/// `WW_NORM_OPERANDS_INIT`, and leave null those that the run does not have.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_norm_operands {
    /// The size of this struct.
    pub struct_size: u32,
    /// Unless it is 0, `slope` replaces the activation's default.
    pub has_slope: u32,
    /// That of leaky ReLU or ELU.
    pub slope: f64,
    /// What is added to the variance.
    pub epsilon: f64,
    /// The share of the batch in the updated running statistics.
    pub momentum: f64,
    /// Batch x channels x any spatial axes.
    pub input: *const c_void,
    /// The forward pass writes it. The backward pass reads it if ReLU follows a residual.
    pub output: *mut c_void,
    /// For the forward pass, and for the backward pass if an activation other than ReLU follows it.
    pub residual: *const c_void,
    /// Optional: one element of the parameters' type for each channel.
    pub weight: *const c_void,
    /// Optional, as the weight is.
    pub bias: *const c_void,
    /// One element of the parameters' type for each channel. In inference both passes read it. In training the forward
    /// pass of batch normalisation updates it, if it is given.
    pub running_mean: *mut c_void,
    /// It goes with the running mean.
    pub running_variance: *mut c_void,
    /// One f32, or for an input of f64 one f64, for each channel or for each group of each image. The forward pass writes
    /// it, if it is given. In training the backward pass reads it.
    pub mean: *mut c_void,
    /// 1 / sqrt(variance + epsilon), which is saved as the mean is.
    pub inverse_deviation: *mut c_void,
    /// For the backward pass.
    pub output_gradient: *const c_void,
    /// For the backward pass.
    pub input_gradient: *mut c_void,
    /// For the backward pass, if an activation follows the residual. It has the strides of the input's gradient.
    pub residual_gradient: *mut c_void,
    /// Optional, for the backward pass.
    pub weight_gradient: *mut c_void,
    /// Optional, for the backward pass.
    pub bias_gradient: *mut c_void,
}

// SAFETY: two 32-bit integers, then floats and pointers.
unsafe impl Growable for ww_norm_operands {
    const FIRST_SIZE: usize = 144;
}

/// Describes the batch normalisation of an input of batch x channels x any spatial axes.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_norm_create_batch(
    shape: *const usize,
    count: usize,
    norm: Option<&mut MaybeUninit<*mut ww_norm>>,
) -> ww_status {
    // SAFETY: the caller's contract.
    guard(|| create(norm, "norm", || Ok(ww_norm(Norm::batch(unsafe { axes(shape, count, "shape") }?)))))
}

/// Describes the normalisation of each image of such an input in so many `groups` of neighbouring channels.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_norm_create_group(
    shape: *const usize,
    count: usize,
    groups: usize,
    norm: Option<&mut MaybeUninit<*mut ww_norm>>,
) -> ww_status {
    // SAFETY: the caller's contract.
    guard(|| create(norm, "norm", || Ok(ww_norm(Norm::group(unsafe { axes(shape, count, "shape") }?, groups)))))
}

/// Has batch normalisation use the running statistics, in place of the batch's own.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_inference(norm: Option<&mut ww_norm>) -> ww_status {
    set(norm, |norm| Ok(norm.inference()))
}

/// Sets the function of the normalised values. The default is the identity.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_activation(norm: Option<&mut ww_norm>, activation: ww_activation) -> ww_status {
    set(norm, |norm| Ok(norm.activation(Activation::decode(activation)?)))
}

/// Adds a residual before the activation.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_residual(norm: Option<&mut ww_norm>) -> ww_status {
    set(norm, |norm| Ok(norm.residual()))
}

/// Adds a residual after the activation.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_residual_last(norm: Option<&mut ww_norm>) -> ww_status {
    set(norm, |norm| Ok(norm.residual_last()))
}

/// Sets how the tensors are packed. The default is channels first.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_layout(norm: Option<&mut ww_norm>, layout: ww_layout) -> ww_status {
    set(norm, |norm| Ok(norm.layout(Layout::decode(layout)?)))
}

/// Sets the strides, in elements and in logical order, of the input, the output, the gradient of either, or the residual.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_norm_set_memory_strides(
    norm: Option<&mut ww_norm>,
    operand: ww_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    set(
        norm,
        |norm| Ok(norm.memory_strides(NormOperand::decode(operand)?, unsafe { axes(strides, count, "strides") }?)),
    )
}

/// Sets the least alignment that the tensors of the input's shape will have. The default is 16 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_set_alignment(norm: Option<&mut ww_norm>, bytes: usize) -> ww_status {
    set(norm, |norm| Ok(norm.alignment(bytes)))
}

/// Plans `WW_PASS_FORWARD` or `WW_PASS_BACKWARD`. `parameter_dtype` is `dtype` or, if that has 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_plan(
    norm: Option<&ww_norm>,
    pass: ww_pass,
    dtype: ww_dtype,
    parameter_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(norm, [dtype, parameter_dtype], device, plan, |norm, [dtype, parameter_dtype], device| {
        norm.plan_untyped(NormPass::decode(pass)?, dtype, parameter_dtype, device)
    })
}

/// Enqueues the plan's pass, as `ww_conv_run` does.
///
/// # Safety
///
/// The stream belongs to the device's primary context. The tensors have the described sizes. Those that are written and
/// the workspace overlap no other. All stay allocated until the run has ended. Until then nothing else writes any of
/// them, or reads those that are written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_norm_run(
    plan: Option<&ww_plan>,
    operands: *const ww_norm_operands,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &NormPlan<Untyped>| {
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &raw_operands(operands, workspace)?) }
    })
}

/// A caller's operands as the library takes them.
///
/// # Safety
///
/// The struct is null, or as large as it says.
pub(crate) unsafe fn raw_operands(operands: *const ww_norm_operands, workspace: *mut c_void) -> Result<NormOperands> {
    // SAFETY: the caller's contract.
    let (given, mut raw) = (unsafe { read_growable(operands, "operands") }?, NormOperands::default());
    (raw.epsilon, raw.momentum) = (given.epsilon, given.momentum);
    (raw.slope, raw.workspace) = ((given.has_slope != 0).then_some(given.slope), address(workspace));
    [raw.input, raw.residual, raw.weight, raw.bias, raw.output_gradient] =
        [given.input, given.residual, given.weight, given.bias, given.output_gradient].map(address);
    let writable = |pointer: *mut c_void| address(pointer);
    [raw.output, raw.running_mean, raw.running_variance, raw.mean, raw.inverse_deviation] =
        [given.output, given.running_mean, given.running_variance, given.mean, given.inverse_deviation].map(writable);
    [raw.input_gradient, raw.residual_gradient, raw.weight_gradient, raw.bias_gradient] =
        [given.input_gradient, given.residual_gradient, given.weight_gradient, given.bias_gradient].map(writable);
    Ok(raw)
}

/// Frees a description.
#[unsafe(no_mangle)]
pub extern "C" fn ww_norm_destroy(norm: Option<Box<ww_norm>>) {
    drop(norm);
}

//! Describing a convolution, ranking its candidates, and running it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{
    Algorithm, Conv, ConvOperands, ConvPlan, DType, Layout, Operand, Padding, PaddingMode, Pass, Precision, RawStream,
    Untyped,
};

use crate::boundary::{address, axes, create, require, required};
use crate::codes::{
    Coded, ww_activation, ww_algorithm, ww_dtype, ww_epilogue_terms, ww_layout, ww_operand, ww_padding_mode, ww_pass,
    ww_precision,
};
use crate::description::{create_plan, create_ranking, impl_description, set};
use crate::device::ww_device;
use crate::epilogue::{self, ww_epilogue};
use crate::plan::{run, ww_plan};
use crate::ranking::{Candidates, ww_ranking};
use crate::status::{guard, ww_status};

/// A convolution with one to three spatial axes. As in PyTorch and ONNX, it is a cross-correlation.
///
/// Shapes and strides are in logical order, whatever the layout in memory. Sizes are checked against each other when
/// it is ranked or asked for a shape, so the setters may come in any order.
pub struct ww_conv(pub(crate) Conv);

impl_description!(ww_conv(Conv), "conv");

/// Describes the convolution of an input of N x C x spatial with a filter of K x C/groups x spatial.
///
/// # Safety
///
/// Both arrays have `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_create(
    input_shape: *const usize,
    filter_shape: *const usize,
    count: usize,
    conv: Option<&mut MaybeUninit<*mut ww_conv>>,
) -> ww_status {
    // SAFETY: the caller's contract.
    let shape = |values, name| unsafe { axes(values, count, name) };
    let describe = || Ok(ww_conv(Conv::new(shape(input_shape, "input_shape")?, shape(filter_shape, "filter_shape")?)));
    guard(|| create(conv, "conv", describe))
}

/// Sets the step from one window to the next: one value for all spatial axes, or one for each. The default is 1.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_stride(
    conv: Option<&mut ww_conv>,
    stride: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    set(conv, |conv| Ok(conv.stride(unsafe { axes(stride, count, "stride") }?)))
}

/// Sets the step from one tap to the next: one value for all spatial axes, or one for each. The default is 1.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_dilation(
    conv: Option<&mut ww_conv>,
    dilation: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    set(conv, |conv| Ok(conv.dilation(unsafe { axes(dilation, count, "dilation") }?)))
}

/// Sets the padding on each side of the input: one value for all spatial axes, or one for each. The default is none.
///
/// # Safety
///
/// Both arrays have `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_padding(
    conv: Option<&mut ww_conv>,
    before: *const usize,
    after: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    let side = |values, name| unsafe { axes(values, count, name) };
    set(conv, |conv| Ok(conv.padding(Padding::asymmetric(side(before, "before")?, side(after, "after")?))))
}

/// Pads so that the output's size is the input's divided by the stride, rounded up. An odd zero goes after.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_same_padding(conv: Option<&mut ww_conv>) -> ww_status {
    set(conv, |conv| Ok(conv.padding(Padding::Same)))
}

/// Sets what the padding holds. The default is `WW_PADDING_ZEROS`, and a transposed convolution takes no other.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_padding_mode(conv: Option<&mut ww_conv>, mode: ww_padding_mode) -> ww_status {
    set(conv, |conv| Ok(conv.padding_mode(PaddingMode::decode(mode)?)))
}

/// Sets negative padding, the elements that are left out on each side of the input: one value for all spatial axes, or
/// one for each. Any padding goes around what is kept. The default is none, and a transposed convolution takes no other.
///
/// # Safety
///
/// Both arrays have `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_crop(
    conv: Option<&mut ww_conv>,
    before: *const usize,
    after: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    let side = |values, name| unsafe { axes(values, count, name) };
    set(conv, |conv| Ok(conv.crop(side(before, "before")?, side(after, "after")?)))
}

/// Makes it a transposed convolution, whose filter is C x K/groups x spatial and whose padding trims the output.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_transposed(conv: Option<&mut ww_conv>) -> ww_status {
    set(conv, |conv| Ok(conv.transposed()))
}

/// Sets the elements added at the end of a transposed convolution's output: one value for all spatial axes, or one for
/// each. The default is none.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_output_padding(
    conv: Option<&mut ww_conv>,
    padding: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    set(conv, |conv| Ok(conv.output_padding(unsafe { axes(padding, count, "padding") }?)))
}

/// Splits the channels into groups that are convolved apart. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_groups(conv: Option<&mut ww_conv>, groups: usize) -> ww_status {
    set(conv, |conv| Ok(conv.groups(groups)))
}

/// Sets the layout of each operand that has no memory strides. The default is channels first.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_layout(conv: Option<&mut ww_conv>, layout: ww_layout) -> ww_status {
    set(conv, |conv| Ok(conv.layout(Layout::decode(layout)?)))
}

/// Sets the elements from one index to the next along each of an operand's axes.
///
/// Inputs may overlap themselves. Each stride of a pass's result must step over all axes with smaller ones.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_set_memory_strides(
    conv: Option<&mut ww_conv>,
    operand: ww_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    // SAFETY: the caller's contract.
    set(conv, |conv| Ok(conv.memory_strides(Operand::decode(operand)?, unsafe { axes(strides, count, "strides") }?)))
}

/// Sets the least alignment of the addresses that an operand will have. The default is 16 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_alignment(conv: Option<&mut ww_conv>, operand: ww_operand, bytes: usize) -> ww_status {
    set(conv, |conv| Ok(conv.alignment(Operand::decode(operand)?, bytes)))
}

/// Sets how products may be computed. The default is `WW_PRECISION_FULL`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_precision(conv: Option<&mut ww_conv>, precision: ww_precision) -> ww_status {
    set(conv, |conv| Ok(conv.precision(Precision::decode(precision)?)))
}

/// Allows one algorithm only. Planning fails, with the reason, if it cannot take the problem.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_algorithm(conv: Option<&mut ww_conv>, algorithm: ww_algorithm) -> ww_status {
    set(conv, |conv| Ok(conv.algorithm(Algorithm::decode(algorithm)?)))
}

/// Sets the most workspace that a plan may need. Every problem has a plan with a limit of 0. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_workspace_limit(conv: Option<&mut ww_conv>, bytes: usize) -> ww_status {
    set(conv, |conv| Ok(conv.workspace_limit(bytes)))
}

/// Plans for a filter that stays the same: runs take what `ww_conv_transform_filter` has made of it once.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_transformed_filter(conv: Option<&mut ww_conv>) -> ww_status {
    set(conv, |conv| Ok(conv.transformed_filter()))
}

/// Names the epilogue that runs will have, so that kernels are chosen, estimated and tuned with it. By default they are
/// chosen for plain runs. Either way a plan takes the same `ww_epilogue`s: only its speed depends on this.
///
/// It holds for each pass that is planned from this description. A filter's gradient ignores the terms that it cannot have.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_epilogue(
    conv: Option<&mut ww_conv>,
    terms: ww_epilogue_terms,
    activation: ww_activation,
) -> ww_status {
    set(conv, |conv| Ok(conv.epilogue(epilogue::kind(terms, activation)?)))
}

/// Gives an 8-bit filter another type than the input's: i8 beside u8 or e4m3 beside e5m2, either way round.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_filter_dtype(conv: Option<&mut ww_conv>, dtype: ww_dtype) -> ww_status {
    set(conv, |conv| Ok(conv.filter_dtype(DType::decode(dtype)?)))
}

/// Sets the value that stands for zero in an operand of i8 or u8. Padding holds the input's. The default is 0.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_zero_point(conv: Option<&mut ww_conv>, operand: ww_operand, value: i32) -> ww_status {
    set(conv, |conv| Ok(conv.zero_point(Operand::decode(operand)?, value)))
}

/// Plans for a filter of i8 or u8 with a zero point for each output channel, which each run's `ww_epilogue` gives.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_set_filter_zero_points(conv: Option<&mut ww_conv>) -> ww_status {
    set(conv, |conv| Ok(conv.filter_zero_points()))
}

/// Writes an operand's shape.
///
/// # Safety
///
/// The array has room for `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_get_shape(
    conv: Option<&ww_conv>,
    operand: ww_operand,
    shape: *mut usize,
    count: usize,
) -> ww_status {
    guard(|| {
        let sizes = required(conv, "conv")?.0.shape_of(Operand::decode(operand)?)?;
        require!(!shape.is_null(), "`shape` is null");
        require!(count >= sizes.len(), "`shape` has room for {count} values, but there are {} axes", sizes.len());
        // SAFETY: the caller's contract.
        unsafe { shape.copy_from_nonoverlapping(sizes.as_ptr(), sizes.len()) };
        Ok(())
    })
}

/// Plans a pass on operands of `dtype` with the kernels that are expected to be fastest, and loads them.
///
/// `result_dtype` is `dtype`, or f32 if that has 16 bits. Operands of 8 bits may also give the other 8-bit type of their
/// kind, bf16, f16 or f32, and integers i32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_plan(
    conv: Option<&ww_conv>,
    pass: ww_pass,
    dtype: ww_dtype,
    result_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(conv, [dtype, result_dtype], device, plan, |conv, [dtype, result_dtype], device| {
        conv.plan_untyped(Pass::decode(pass)?, dtype, result_dtype, device)
    })
}

/// Lists the candidates for a pass, of which the first is what `ww_conv_plan` chooses. It does not touch the device.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_rank(
    conv: Option<&ww_conv>,
    pass: ww_pass,
    dtype: ww_dtype,
    result_dtype: ww_dtype,
    device: Option<&ww_device>,
    ranking: Option<&mut MaybeUninit<*mut ww_ranking>>,
) -> ww_status {
    create_ranking(conv, [dtype, result_dtype], device, ranking, |conv, [dtype, result_dtype], device| {
        conv.rank(Pass::decode(pass)?, dtype, result_dtype, device).map(Candidates::Conv)
    })
}

/// Frees a description. Its rankings and plans stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_destroy(conv: Option<Box<ww_conv>>) {
    drop(conv);
}

/// Writes the size of what `ww_conv_run` takes as its `filter`, transformed if the plan is for that.
#[unsafe(no_mangle)]
pub extern "C" fn ww_conv_get_filter_bytes(
    plan: Option<&ww_plan>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> ww_status {
    guard(|| {
        let conv: &ConvPlan<Untyped> = required(plan, "plan")?.get()?;
        required(bytes, "bytes")?.write(conv.filter_len() * conv.dtype().size());
        Ok(())
    })
}

/// Enqueues the making of what the runs of a plan for a transformed filter take. It suits this plan alone.
///
/// # Safety
///
/// The stream belongs to the device's primary context. `filter` is as large as the description says. `transformed` has
/// the size that `ww_conv_get_filter_bytes` gives, and the filter's alignment or 16 bytes, whichever is more. The two do
/// not overlap, and stay allocated until the launch has run. Until then nothing else writes either, or reads
/// `transformed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_transform_filter(
    plan: Option<&ww_plan>,
    filter: *const c_void,
    transformed: *mut c_void,
    stream: *mut c_void,
) -> ww_status {
    guard(|| {
        let conv: &ConvPlan<Untyped> = required(plan, "plan")?.get()?;
        // SAFETY: the caller's contract.
        unsafe { conv.transform_filter_raw(RawStream::from_ptr(stream), address(filter), address(transformed)) }
    })
}

/// Enqueues the plan's pass on `stream`, a `CUstream` or a `cudaStream_t`. It allocates no device memory and waits for
/// nothing, so it can be captured in a CUDA graph.
///
/// In a gradient's pass, `output` receives the gradient, and the output's gradient takes the place of the operand whose
/// gradient it is: `input` for `WW_PASS_DATA`, and `filter` for `WW_PASS_FILTER`.
///
/// `epilogue` is null for a plain convolution. For `WW_PASS_FILTER` it has at most alpha, a residual and then an activation.
/// The workspace is aligned to 16 bytes and may hold garbage. It may be null if the plan needs none.
///
/// # Safety
///
/// The stream belongs to the device's primary context. Each tensor is as large as the description says, and stays
/// allocated until the run has ended, as does the workspace. Until then nothing else writes any of them, or reads the
/// outputs or the workspace. Those overlap nothing, except that the residual may be exactly the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_conv_run(
    plan: Option<&ww_plan>,
    input: *const c_void,
    filter: *const c_void,
    output: *mut c_void,
    epilogue: *const ww_epilogue,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &ConvPlan<Untyped>| {
        let mut operands = ConvOperands::new(address(input), address(filter), address(output));
        operands.workspace = address(workspace);
        // SAFETY: the caller's contract.
        unsafe {
            epilogue::attach(epilogue, &mut operands)?;
            plan.run_raw(RawStream::from_ptr(stream), &operands)
        }
    })
}

//! Describing a causal convolution, planning it, and running it.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use warpweft::{
    Activation, CausalConv, CausalOperand, CausalOperands, CausalPass, CausalPlan, Layout, RawStream, Untyped,
};

use crate::boundary::{Growable, address, axes, create, read_growable, require};
use crate::codes::{Coded, ww_activation, ww_dtype, ww_layout, ww_operand, ww_pass};
use crate::description::{create_plan, impl_description, set};
use crate::device::ww_device;
use crate::plan::{run, ww_plan};
use crate::status::{guard, ww_status};

/// A depthwise convolution along one axis, in which an output depends on no later input.
///
/// Its sizes are checked when it is planned, so the setters may come in any order.
pub struct ww_causal(CausalConv);

impl_description!(ww_causal(CausalConv), "causal");

/// The tensors of a causal convolution's run, in the device's memory. Start from `WW_CAUSAL_OPERANDS_INIT`, and leave
/// null those that the run does not have. A gradient has the type and the strides of its tensor.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_causal_operands {
    /// The size of this struct.
    pub struct_size: u32,
    /// 0.
    pub reserved: u32,
    /// Batch x channels x length.
    pub input: *const c_void,
    /// Channels x width.
    pub filter: *const c_void,
    /// Optional: one element of the filter's type for each channel.
    pub bias: *const c_void,
    /// For packed sequences: where each starts, and then where the last ends. Each is clamped to the row. If they
    /// decrease, the results' values are unspecified.
    pub offsets: *const i32,
    /// Optional: the inputs before each sequence, as slots x channels x (width - 1) * dilation.
    pub initial_state: *const c_void,
    /// For the forward pass.
    pub output: *mut c_void,
    /// Optional, for the forward pass: the last inputs of each sequence. It may be the initial state.
    pub final_state: *mut c_void,
    /// Optional, for the forward pass: each sequence's slot of the initial state, in place of its own index. A sequence
    /// whose slot does not exist, such as -1, starts from zeros.
    pub initial_slots: *const i32,
    /// The same for the final state. A sequence whose slot does not exist stores nothing. If one writes a slot that
    /// another reads or writes, the values of that slot and of their first outputs are unspecified.
    pub final_slots: *const i32,
    /// For the backward pass.
    pub output_gradient: *const c_void,
    /// Optional, for the backward pass.
    pub final_state_gradient: *const c_void,
    /// For the backward pass.
    pub input_gradient: *mut c_void,
    /// For the backward pass.
    pub filter_gradient: *mut c_void,
    /// Optional, for the backward pass.
    pub bias_gradient: *mut c_void,
    /// Optional, for the backward pass.
    pub initial_state_gradient: *mut c_void,
}

// SAFETY: two 32-bit integers, then pointers.
unsafe impl Growable for ww_causal_operands {
    const FIRST_SIZE: usize = 128;
}

/// Describes one for an input of `batch` x `channels` x `length`, and a filter of `width` taps.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_create(
    batch: usize,
    channels: usize,
    length: usize,
    width: usize,
    causal: Option<&mut MaybeUninit<*mut ww_causal>>,
) -> ww_status {
    guard(|| create(causal, "causal", || Ok(ww_causal(CausalConv::new([batch, channels, length], width)))))
}

/// Sets the positions from one tap to the next. The default is 1.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_dilation(causal: Option<&mut ww_causal>, dilation: usize) -> ww_status {
    set(causal, |conv| Ok(conv.dilation(dilation)))
}

/// Sets the function that is applied last: `WW_ACTIVATION_IDENTITY`, which is the default, or `WW_ACTIVATION_SILU`.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_activation(causal: Option<&mut ww_causal>, activation: ww_activation) -> ww_status {
    set(causal, |conv| Ok(conv.activation(Activation::decode(activation)?)))
}

/// Says that the batch is one row, which holds so many sequences end to end. Each run gives their offsets.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_packed(causal: Option<&mut ww_causal>, sequences: usize) -> ww_status {
    set(causal, |conv| Ok(conv.packed(sequences)))
}

/// Lets runs take an initial and a final state, each of so many slots. A backward pass needs one for each sequence.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_states(causal: Option<&mut ww_causal>, slots: usize) -> ww_status {
    set(causal, |conv| Ok(conv.states(slots)))
}

/// Sets how the input, the output and the states are packed. The default is channels first.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_layout(causal: Option<&mut ww_causal>, layout: ww_layout) -> ww_status {
    set(causal, |conv| Ok(conv.layout(Layout::decode(layout)?)))
}

/// Sets the three strides, in elements and in logical order, of the input, the output, the states, the input's gradient,
/// or the filter as channels x 1 x width.
///
/// # Safety
///
/// The array has `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_causal_set_memory_strides(
    causal: Option<&mut ww_causal>,
    operand: ww_operand,
    strides: *const usize,
    count: usize,
) -> ww_status {
    set(causal, |conv| {
        require!(count == 3, "`count` is {count}, but a causal convolution's tensors have 3 axes");
        // SAFETY: the caller's contract.
        let strides = unsafe { axes(strides, count, "strides") }?;
        Ok(conv.memory_strides(CausalOperand::decode(operand)?, [strides[0], strides[1], strides[2]]))
    })
}

/// Sets the least alignment that the input, the output and their gradients will have. The default is 16 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_alignment(causal: Option<&mut ww_causal>, bytes: usize) -> ww_status {
    set(causal, |conv| Ok(conv.alignment(bytes)))
}

/// Sets the most workspace that a plan may need. Only a backward pass needs any. The default is 256 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_set_workspace_limit(causal: Option<&mut ww_causal>, bytes: usize) -> ww_status {
    set(causal, |conv| Ok(conv.workspace_limit(bytes)))
}

/// Plans `WW_PASS_FORWARD` or `WW_PASS_BACKWARD`. `filter_dtype` is `dtype` or, if that has 16 bits, may be f32.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_plan(
    causal: Option<&ww_causal>,
    pass: ww_pass,
    dtype: ww_dtype,
    filter_dtype: ww_dtype,
    device: Option<&ww_device>,
    plan: Option<&mut MaybeUninit<*mut ww_plan>>,
) -> ww_status {
    create_plan(causal, [dtype, filter_dtype], device, plan, |conv, [dtype, filter_dtype], device| {
        conv.plan_untyped(CausalPass::decode(pass)?, dtype, filter_dtype, device)
    })
}

/// Enqueues the plan's pass, as `ww_conv_run` does.
///
/// # Safety
///
/// The stream belongs to the device's primary context. The tensors have the described sizes. Those that are written and
/// the workspace overlap no other, except that the final state may be the initial one. All stay allocated until the run
/// has ended. Until then nothing else writes any of them, or reads those that are written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ww_causal_run(
    plan: Option<&ww_plan>,
    operands: *const ww_causal_operands,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: *mut c_void,
) -> ww_status {
    run(plan, workspace_bytes, |plan: &CausalPlan<Untyped>| {
        // SAFETY: the caller's contract.
        let (given, mut raw) = (unsafe { read_growable(operands, "operands") }?, CausalOperands::default());
        require!(given.reserved == 0, "`operands->reserved` is {}, but must be 0", given.reserved);
        macro_rules! addresses {
            ($($field:ident),*) => { $(raw.$field = address(given.$field.cast());)* };
        }
        addresses!(input, filter, bias, offsets, initial_state, output, final_state, initial_slots, final_slots);
        addresses!(output_gradient, final_state_gradient, input_gradient, filter_gradient, bias_gradient);
        (raw.initial_state_gradient, raw.workspace) = (address(given.initial_state_gradient), address(workspace));
        // SAFETY: the caller's contract.
        unsafe { plan.run_raw(RawStream::from_ptr(stream), &raw) }
    })
}

/// Frees a description.
#[unsafe(no_mangle)]
pub extern "C" fn ww_causal_destroy(causal: Option<Box<ww_causal>>) {
    drop(causal);
}

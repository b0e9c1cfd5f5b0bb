//! What a run fuses into its output.

use std::ffi::c_void;

use warpweft::{Activation, ConvOperands, DType, EpilogueKind, Result};

use crate::boundary::{Growable, address, read_growable, require};
use crate::codes::{self, Coded, ww_activation, ww_dtype, ww_epilogue_terms};

/// Turns a run into output = activation(alpha * scale * convolution + beta * residual + bias). Start from
/// `WW_EPILOGUE_INIT`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ww_epilogue {
    /// The size of this struct.
    pub struct_size: u32,
    /// The function that is applied to the sum.
    pub activation: ww_activation,
    /// The factor of the convolution.
    pub alpha: f64,
    /// The factor of the residual. If it is 0, the residual is not read.
    pub beta: f64,
    /// A tensor with the output's type and strides, which may be the output itself.
    pub residual: *const c_void,
    /// One element for each output channel, or null. It needs only the alignment of its elements.
    pub bias: *const c_void,
    /// A factor of the convolution for each output channel, or null. It needs only the alignment of its elements.
    pub scale: *const c_void,
    /// A second output with the output's type, strides and alignment, for the activation's input, or null.
    pub pre_activation: *mut c_void,
    /// The slope just below zero of leaky ReLU or ELU, or null for the default. It points to the host's memory.
    pub slope: *const f64,
    /// The bias's type: 0 for the output's or, if that has 16 bits, f32. For 8-bit operands it is f32 or, for integers, i32.
    pub bias_dtype: ww_dtype,
    /// The scale's type, likewise, but never i32.
    pub scale_dtype: ww_dtype,
    /// Nonzero if the bias is a packed matrix of images x output channels.
    pub is_bias_per_image: u32,
    /// Nonzero if the residual is added after the activation.
    pub is_residual_last: u32,
    /// What one unit of the output stands for, if the operands have 8 bits. 0 means 1.
    pub output_scale: f64,
    /// An f32 that is raised to the results' largest magnitude before that scale, or null. It needs 8-bit operands.
    pub amax: *mut c_void,
    /// The filter's zero point for each output channel, in the filter's type, if the description has those, or null.
    pub filter_zero_points: *const c_void,
}

// SAFETY: pairs of 32-bit integers, floats and pointers.
unsafe impl Growable for ww_epilogue {
    const FIRST_SIZE: usize = 40;
}

/// Adds the caller's epilogue, if there is one, to `operands`.
///
/// # Safety
///
/// `epilogue` is null, or as large as it says. Its slope is null or valid.
pub unsafe fn attach(epilogue: *const ww_epilogue, operands: &mut ConvOperands) -> Result<()> {
    if !epilogue.is_null() {
        // SAFETY: the caller's contract.
        let given: ww_epilogue = unsafe { read_growable(epilogue, "epilogue") }?;
        let dtype = |code| (code != 0).then(|| DType::decode(code)).transpose();
        operands.activation = Activation::decode(given.activation)?;
        // SAFETY: the caller's contract.
        operands.slope = unsafe { given.slope.as_ref() }.copied();
        (operands.alpha, operands.beta) = (given.alpha, given.beta);
        (operands.residual, operands.is_residual_last) = (address(given.residual), given.is_residual_last != 0);
        (operands.scale, operands.scale_dtype) = (address(given.scale), dtype(given.scale_dtype)?);
        (operands.bias, operands.bias_dtype) = (address(given.bias), dtype(given.bias_dtype)?);
        operands.is_bias_per_image = given.is_bias_per_image != 0;
        operands.pre_activation = address(given.pre_activation);
        operands.output_scale = if given.output_scale == 0.0 { 1.0 } else { given.output_scale };
        (operands.amax, operands.filter_zero_points) = (address(given.amax), address(given.filter_zero_points));
    }
    Ok(())
}

type Setter = fn(EpilogueKind) -> EpilogueKind;

/// The epilogue that has these `terms` and this `activation`.
pub fn kind(terms: ww_epilogue_terms, activation: ww_activation) -> Result<EpilogueKind> {
    const SETTERS: [(ww_epilogue_terms, Setter); 7] = [
        (codes::WW_EPILOGUE_ALPHA, EpilogueKind::alpha),
        (codes::WW_EPILOGUE_RESIDUAL, EpilogueKind::residual),
        (codes::WW_EPILOGUE_BIAS, EpilogueKind::bias),
        (codes::WW_EPILOGUE_SCALE, EpilogueKind::scale),
        (codes::WW_EPILOGUE_BIAS_PER_IMAGE, EpilogueKind::bias_per_image),
        (codes::WW_EPILOGUE_RESIDUAL_LAST, EpilogueKind::residual_last),
        (codes::WW_EPILOGUE_PRE_ACTIVATION, EpilogueKind::pre_activation),
    ];
    require!(SETTERS.iter().fold(terms, |rest, (flag, _)| rest & !flag) == 0, "{terms} is not a ww_epilogue_terms");
    let kind = EpilogueKind::new().activation(Activation::decode(activation)?);
    Ok(SETTERS.iter().filter(|(flag, _)| terms & flag != 0).fold(kind, |kind, (_, set)| set(kind)))
}

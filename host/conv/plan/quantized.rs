//! What a run of 8-bit operands adds to the rules of an epilogue.

use warpweft_kernels::gemm::epilogue::quantized::Quantization;
use warpweft_kernels::gemm::epilogue::quantized::zero_points::ZeroPoints;

use crate::conv::problem::{CHANNEL, Problem};
use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::{Activation, ConvOperands};

/// What the largest magnitude and the filter's zero points must be.
pub(super) fn expectations(problem: &Problem) -> [Expectation; 2] {
    let zero_points =
        Expectation::new("vector of zero points", problem.filter_dtype(), problem.operands()[2].sizes[CHANNEL], 1);
    [
        Expectation { writable: true, ..Expectation::new("largest magnitude", DType::F32, 1, 4) },
        zero_points.only_if(problem.quantization.has_channel_zero_points),
    ]
}

/// Checks the type of a scale or, if it `is_bias`, of a bias.
pub(super) fn check_term(problem: &Problem, is_bias: bool, dtype: DType) -> Result<()> {
    let takes_integers = is_bias && sum_type(problem.dtype) == DType::I32;
    require!(
        dtype == DType::F32 || (takes_integers && dtype == DType::I32),
        "the {} is {dtype} and the operands {}, but it must be f32{}",
        if is_bias { "bias" } else { "scale" },
        problem.dtype,
        if takes_integers { " or i32" } else { "" }
    );
    Ok(())
}

/// Checks the terms that only 8-bit operands have, and returns what kernels need to know of those.
pub(super) fn quantization(problem: &Problem, operands: &ConvOperands) -> Result<Option<Quantization>> {
    let &ConvOperands { output_scale, amax, bias, .. } = operands;
    require!(
        operands.filter_zero_points == 0 || problem.quantization.has_channel_zero_points,
        "the filter has a zero point for each output channel, but the description does not say so"
    );
    if !problem.is_quantized() {
        require!(
            output_scale == 1.0 && amax == 0,
            "the operands are {}, but only those of 8 bits have an output's scale or a largest magnitude",
            problem.dtype
        );
        return Ok(None);
    }

    let output_factor = output_scale.recip() as f32;
    require!(
        output_factor > 0.0 && output_factor.is_normal(),
        "the output's scale is {output_scale:?}, but must be positive, with a reciprocal that is a normal f32"
    );
    let is_bias_integer = bias != 0 && operands.bias_dtype.unwrap_or(problem.result_dtype) == DType::I32;
    let has_floats = (bias != 0 && !is_bias_integer)
        || [operands.scale, operands.pre_activation, amax] != [0; 3]
        || (operands.alpha, operands.beta, output_scale, operands.activation) != (1.0, 0.0, 1.0, Activation::Identity);
    require!(
        problem.result_dtype != DType::I32 || !has_floats,
        "the output is i32, which holds exact sums, so its epilogue may have only a bias of i32"
    );
    let [input, filter, output] = problem.quantization.zero_points;
    Ok(Some(Quantization {
        amax: Global::new(amax),
        zero_points: ZeroPoints { channels: Global::new(0), input, filter },
        formats: [problem.dtype, problem.filter_dtype()].map(|dtype| matches!(dtype, DType::U8 | DType::E5m2).into()),
        output_factor,
        output_zero_point: output as f32,
        is_bias_integer: is_bias_integer.into(),
        output_bytes: problem.result_dtype.size() as u32,
        ..Quantization::zeroed()
    }))
}

//! The rules of a run's epilogue, and the form in which recipes get it.

use super::quantized;
use crate::conv::problem::operands::{ImageAxis, check_slope};
use crate::conv::problem::{CHANNEL, OUTER, Problem};
use crate::prelude::*;
use crate::problem::expectation::Expectation;
use crate::{Activation, ConvOperands, Pass};

/// What a scale and a bias must be, given their `dtypes` unless those are the result's.
pub(super) fn term_expectations(
    problem: &Problem,
    dtypes: [Option<DType>; 2],
    is_bias_per_image: bool,
) -> [Expectation; 2] {
    let sizes = problem.operands()[2].sizes;
    let term = |name, own: Option<DType>, images: u64| {
        let dtype = own.unwrap_or(problem.result_dtype);
        Expectation::new(name, dtype, images * sizes[CHANNEL], dtype.size() as u64)
    };
    [term("scale", dtypes[0], 1), term("bias", dtypes[1], if is_bias_per_image { sizes[OUTER] } else { 1 })]
}

/// Checks a caller's epilogue, and returns the operands as recipes take them.
pub(super) fn normalised(problem: &Problem, operands: &ConvOperands) -> Result<ConvOperands> {
    let &ConvOperands { scale, bias, activation, pre_activation, .. } = operands;
    check_slope(activation, operands.slope)?;
    let is_residual_last = operands.is_residual_last
        && operands.reads_residual()
        && (activation != Activation::Identity || pre_activation != 0);
    if problem.pass == Pass::Filter {
        require!(bias == 0, "a filter gradient has no bias: the bias's own gradient has a plan of its own");
        require!(
            scale == 0 && pre_activation == 0 && !is_residual_last,
            "a filter gradient has no scale, no pre-activation and no residual after its activation"
        );
    }
    require!(
        pre_activation == 0 || !operands.reads_residual() || pre_activation != operands.residual,
        "the pre-activation overlaps the residual"
    );
    let result = problem.result_dtype;
    let own_dtype = |name: &str, address: u64, given: Option<DType>| {
        if problem.is_quantized() {
            let dtype = if address == 0 { DType::F32 } else { given.unwrap_or(result) };
            return quantized::check_term(problem, name == "bias", dtype).map(|()| Some(dtype));
        }
        let dtype = given.filter(|_| address != 0).unwrap_or(result);
        require!(
            dtype == result || dtype == sum_type(result),
            "the {name} is {dtype} and the output {result}, but it must have the output's type or, if that has 16 bits, f32"
        );
        Ok((dtype != problem.dtype).then_some(dtype))
    };
    Ok(ConvOperands {
        is_residual_last,
        quantization: quantized::quantization(problem, operands)?,
        scale_dtype: own_dtype("scale", scale, operands.scale_dtype)?,
        bias_dtype: own_dtype("bias", bias, operands.bias_dtype)?,
        images: if bias != 0 && operands.is_bias_per_image { image_axis(problem)? } else { None },
        ..*operands
    })
}

/// The images of a result that is not empty, unless it has only one.
fn image_axis(problem: &Problem) -> Result<Option<ImageAxis>> {
    let result = problem.operands()[2];
    let stride = result.used_stride(OUTER);
    if stride == 0 {
        return Ok(None);
    }
    let larger = (0..result.sizes.len()).map(|axis| result.used_stride(axis)).filter(|&other| other > stride);
    let period = larger.clone().min().unwrap_or(result.span);
    require!(
        larger.into_iter().all(|other| other.is_multiple_of(period)),
        "the output has the memory strides {:?}, but with a bias for each image, those that are larger than the images' \
         must be multiples of the least of them",
        problem.logical(result.strides)
    );
    Ok(Some(ImageAxis { period, stride, count: result.sizes[OUTER], channels: result.sizes[CHANNEL] }))
}

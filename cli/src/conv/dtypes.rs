//! The types of a layer's tensors. Beside 16-bit operands, the result, the scale and the bias may each be f32.
//! Operands of 8 bits have more choices, and zero points.

use anyhow::Result;
use serde::Serialize;
use warpweft::DType;

use crate::options::{Precision, spelling};
use crate::require;

#[derive(clap::Args)]
pub struct DtypeFlags {
    /// The type of the result and the residual, which may be f32 if --dtype has 16 bits. With 8 bits it is either such type of the
    /// same kind, bf16, f16, f32 or, for integers, i32 [default: --dtype or, with 8 bits, i32 or f32]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE")]
    out_dtype: Option<Precision>,
    /// The type of the scale, which may be f32 if the result has 16 bits, and is if --dtype has 8 [default: the result's]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE", requires = "scale")]
    scale_dtype: Option<Precision>,
    /// The type of the bias, likewise. With i8 or u8 it may be i32, which is added before the scale [default: the result's]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE", requires = "bias")]
    bias_dtype: Option<Precision>,
    /// The type of the filter, which may be i8 beside u8 or e4m3 beside e5m2, either way round [default: --dtype]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE", hide_possible_values = true)]
    filter_dtype: Option<Precision>,
    #[command(flatten)]
    quantization: Quantization,
}

/// What the values of 8-bit operands, and of their result, stand for.
#[derive(Clone, Copy, PartialEq, clap::Args, Serialize)]
pub struct Quantization {
    /// The value that stands for zero in an input of i8 or u8
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub input_zero_point: i32,
    /// The same in the filter
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub filter_zero_point: i32,
    /// The same in the result and the residual
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub output_zero_point: i32,
    /// What one unit of the result and of the residual stands for, if --dtype has 8 bits
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    pub output_scale: f64,
}

impl Quantization {
    pub const NONE: Self = Self { input_zero_point: 0, filter_zero_point: 0, output_zero_point: 0, output_scale: 1.0 };
}

#[derive(Clone, Copy)]
pub struct Dtypes {
    /// Of the two tensors that a pass multiplies, unless the filter has another.
    pub operands: DType,
    pub filter: DType,
    /// Of the result, and of any residual.
    pub result: DType,
    pub scale: DType,
    pub bias: DType,
    /// Operands of 8 bits have it.
    pub quantization: Option<Quantization>,
}

impl Dtypes {
    pub fn all(dtype: DType) -> Self {
        Self { operands: dtype, filter: dtype, result: dtype, scale: dtype, bias: dtype, quantization: None }
    }
}

impl DtypeFlags {
    /// The types beside these `operands`, or why the flags do not go with them.
    pub fn resolve(&self, operands: DType) -> Result<Dtypes> {
        let [filter, result, scale, bias] = [
            ("--filter-dtype", self.filter_dtype),
            ("--out-dtype", self.out_dtype),
            ("--scale-dtype", self.scale_dtype),
            ("--bias-dtype", self.bias_dtype),
        ];
        let (of_operands, quantization) = (("the operands are", operands), self.quantization);
        if operands.size() > 1 {
            require!(
                quantization == Quantization::NONE,
                "the operands are {operands}, but only those of 8 bits have zero points or an output's scale"
            );
            let or_f32 = |dtype: DType| if dtype.size() == 2 { vec![dtype, DType::F32] } else { vec![dtype] };
            let (filter, result) =
                (choose(filter, &[operands], of_operands)?, choose(result, &or_f32(operands), of_operands)?);
            let term = |flag| choose(flag, &or_f32(result), ("the result is", result));
            return Ok(Dtypes { operands, filter, result, scale: term(scale)?, bias: term(bias)?, quantization: None });
        }

        use DType::{Bf16, E4m3, E5m2, F16, F32, I8, I32, U8};
        let (twin, results): (_, &[_]) = match operands {
            I8 | U8 => (if operands == I8 { U8 } else { I8 }, &[I32, I8, U8, Bf16, F16, F32]),
            _ => (if operands == E4m3 { E5m2 } else { E4m3 }, &[F32, E4m3, E5m2, Bf16, F16]),
        };
        let (filter, result) = (choose(filter, &[operands, twin], of_operands)?, choose(result, results, of_operands)?);
        let bias = match (result, results[0]) {
            (I32, _) => choose(bias, &[I32], ("the result is", I32)),
            (_, I32) => choose(bias, &[F32, I32], of_operands),
            _ => choose(bias, &[F32], of_operands),
        }?;
        Ok(Dtypes {
            operands,
            filter,
            result,
            scale: choose(scale, &[F32], of_operands)?,
            bias,
            quantization: Some(quantization),
        })
    }
}

/// The type that a `flag` asks for among the `choices`, or the first of those. They follow from another tensor's type,
/// which `whose` introduces in a message.
fn choose((flag, given): (&str, Option<Precision>), choices: &[DType], (whose, other): (&str, DType)) -> Result<DType> {
    let Some(given) = given else { return Ok(choices[0]) };
    let names = Vec::from_iter(choices.iter().map(DType::to_string));
    require!(
        choices.contains(&given.into()),
        "{flag} is {}, but {whose} {other}, so it must be {}",
        spelling(given),
        names.join(" or ")
    );
    Ok(given.into())
}

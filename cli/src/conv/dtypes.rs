//! The types of a layer's tensors. Beside 16-bit operands, the result, the scale and the bias may each be f32.

use anyhow::Result;
use warpweft::DType;

use crate::options::{Precision, spelling};
use crate::require;

#[derive(clap::Args)]
pub struct DtypeFlags {
    /// The type of the result and the residual, which may be f32 if --dtype has 16 bits [default: --dtype]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE")]
    out_dtype: Option<Precision>,
    /// The type of the scale, which may be f32 if the result has 16 bits [default: the result's]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE", requires = "scale")]
    scale_dtype: Option<Precision>,
    /// The type of the bias, likewise [default: the result's]
    #[arg(long, value_enum, ignore_case = true, value_name = "DTYPE", requires = "bias")]
    bias_dtype: Option<Precision>,
}

#[derive(Clone, Copy)]
pub struct Dtypes {
    /// Of the two tensors that a pass multiplies.
    pub operands: DType,
    /// Of the result, and of any residual.
    pub result: DType,
    pub scale: DType,
    pub bias: DType,
}

impl Dtypes {
    pub fn all(dtype: DType) -> Self {
        Self { operands: dtype, result: dtype, scale: dtype, bias: dtype }
    }
}

impl DtypeFlags {
    /// The types beside these `operands`, or why the flags do not go with them.
    pub fn resolve(&self, operands: DType) -> Result<Dtypes> {
        let result = same_or_f32("--out-dtype", self.out_dtype, ("the operands are", operands))?;
        let scale = same_or_f32("--scale-dtype", self.scale_dtype, ("the result is", result))?;
        let bias = same_or_f32("--bias-dtype", self.bias_dtype, ("the result is", result))?;
        Ok(Dtypes { operands, result, scale, bias })
    }
}

/// The type that a `flag` asks for, which is its `default` unless that has 16 bits. `whose` introduces the latter in a message.
fn same_or_f32(flag: &str, given: Option<Precision>, (whose, default): (&str, DType)) -> Result<DType> {
    let Some(given) = given else { return Ok(default) };
    let dtype = match given {
        Precision::Bf16 => DType::Bf16,
        Precision::F16 => DType::F16,
        Precision::Tf32 | Precision::F32 => DType::F32,
        Precision::F64 => DType::F64,
    };
    let may_widen = default.size() == 2;
    require!(
        dtype == default || (may_widen && dtype == DType::F32),
        "{flag} is {}, but {whose} {default}, so it must be {default}{}",
        spelling(given),
        if may_widen { " or f32" } else { "" }
    );
    Ok(dtype)
}

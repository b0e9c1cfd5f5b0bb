//! Enumerations. They cross the boundary as integers, since a Rust enum with a stray value is undefined behaviour.

use warpweft::{Activation, Algorithm, DType, Error, Layout, Operand, Result, Tier};

/// The type of a tensor's elements.
pub type ww_dtype = i32;
/// bfloat16, summed in f32.
pub const WW_DTYPE_BF16: ww_dtype = 1;
/// IEEE half precision, summed in f32.
pub const WW_DTYPE_F16: ww_dtype = 2;
/// IEEE single precision.
pub const WW_DTYPE_F32: ww_dtype = 3;
/// IEEE double precision.
pub const WW_DTYPE_F64: ww_dtype = 4;

/// The order of a packed tensor's axes in memory.
pub type ww_layout = i32;
/// The logical order: NCHW, with the filter K x C/groups x spatial.
pub const WW_LAYOUT_CHANNELS_FIRST: ww_layout = 0;
/// Channels innermost: NHWC, with the filter K x spatial x C/groups.
pub const WW_LAYOUT_CHANNELS_LAST: ww_layout = 1;

/// One of an operation's tensors.
pub type ww_operand = i32;
/// A convolution's input, N x C x spatial.
pub const WW_OPERAND_INPUT: ww_operand = 0;
/// A convolution's filter, K x C/groups x spatial.
pub const WW_OPERAND_FILTER: ww_operand = 1;
/// A convolution's output, N x K x spatial. A residual has its strides, and a residual and a bias have its alignment.
pub const WW_OPERAND_OUTPUT: ww_operand = 2;

/// A way to compute an operation. Later versions may report more.
pub type ww_algorithm = i32;
/// Sums each output's window on the FMA units. It takes every legal problem.
pub const WW_ALGORITHM_DIRECT: ww_algorithm = 1;
/// A matrix product on the tensor cores, whose operand is gathered from the input as it is loaded.
pub const WW_ALGORITHM_IMPLICIT_GEMM: ww_algorithm = 2;

/// A function applied to each output.
pub type ww_activation = i32;
/// x.
pub const WW_ACTIVATION_IDENTITY: ww_activation = 0;
/// max(x, 0).
pub const WW_ACTIVATION_RELU: ww_activation = 1;
/// x / (1 + exp(-x)).
pub const WW_ACTIVATION_SILU: ww_activation = 2;
/// x times the normal distribution function of x: the exact form, not the one with tanh.
pub const WW_ACTIVATION_GELU: ww_activation = 3;

/// A set of hardware features that kernels are written for.
pub type ww_tier = i32;
/// FMA units only: Volta and everything later.
pub const WW_TIER_SM70: ww_tier = 70;
/// Tensor cores and asynchronous copies: Ampere and everything later.
pub const WW_TIER_SM80: ww_tier = 80;
/// Warpgroup products, tensor maps and clusters: compute capability 9.0 exactly.
pub const WW_TIER_SM90A: ww_tier = 90;

/// An enum of the library that C knows by numbers.
pub trait Coded: Copy + PartialEq + 'static {
    /// The type's name in the header.
    const NAME: &str;
    const CODES: &[(i32, Self)];

    fn decode(code: i32) -> Result<Self> {
        let found = Self::CODES.iter().find_map(|&(known, value)| (known == code).then_some(value));
        found.ok_or_else(|| Error::InvalidArgument(format!("{code} is not a {}", Self::NAME)))
    }

    fn encode(self) -> i32 {
        Self::CODES.iter().find_map(|&(code, value)| (value == self).then_some(code)).expect("each variant has a code")
    }
}

impl Coded for DType {
    const NAME: &str = "ww_dtype";
    const CODES: &[(i32, Self)] =
        &[(WW_DTYPE_BF16, Self::Bf16), (WW_DTYPE_F16, Self::F16), (WW_DTYPE_F32, Self::F32), (WW_DTYPE_F64, Self::F64)];
}

impl Coded for Layout {
    const NAME: &str = "ww_layout";
    const CODES: &[(i32, Self)] =
        &[(WW_LAYOUT_CHANNELS_FIRST, Self::ChannelsFirst), (WW_LAYOUT_CHANNELS_LAST, Self::ChannelsLast)];
}

impl Coded for Operand {
    const NAME: &str = "ww_operand";
    const CODES: &[(i32, Self)] =
        &[(WW_OPERAND_INPUT, Self::Input), (WW_OPERAND_FILTER, Self::Filter), (WW_OPERAND_OUTPUT, Self::Output)];
}

impl Coded for Algorithm {
    const NAME: &str = "ww_algorithm";
    const CODES: &[(i32, Self)] =
        &[(WW_ALGORITHM_DIRECT, Self::Direct), (WW_ALGORITHM_IMPLICIT_GEMM, Self::ImplicitGemm)];
}

impl Coded for Activation {
    const NAME: &str = "ww_activation";
    const CODES: &[(i32, Self)] = &[
        (WW_ACTIVATION_IDENTITY, Self::Identity),
        (WW_ACTIVATION_RELU, Self::Relu),
        (WW_ACTIVATION_SILU, Self::Silu),
        (WW_ACTIVATION_GELU, Self::Gelu),
    ];
}

impl Coded for Tier {
    const NAME: &str = "ww_tier";
    const CODES: &[(i32, Self)] =
        &[(WW_TIER_SM70, Self::Sm70), (WW_TIER_SM80, Self::Sm80), (WW_TIER_SM90A, Self::Sm90a)];
}

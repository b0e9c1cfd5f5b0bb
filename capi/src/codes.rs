//! Enumerations. They cross the boundary as integers, since a Rust enum with a stray value is undefined behaviour.

use warpweft::{
    Activation, Algorithm, CausalOperand, CausalPass, DType, Error, Layout, NormOperand, NormPass, Operand,
    PaddingMode, Pass, Precision, Result, Tier,
};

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
/// FP8 with 3 bits of fraction and no infinities, summed in f32. Only a convolution's forward pass has the types from here on.
pub const WW_DTYPE_E4M3: ww_dtype = 5;
/// FP8 with 2 bits of fraction, summed in f32.
pub const WW_DTYPE_E5M2: ww_dtype = 6;
/// A signed byte, summed in i32.
pub const WW_DTYPE_I8: ww_dtype = 7;
/// An unsigned byte, summed in i32.
pub const WW_DTYPE_U8: ww_dtype = 8;
/// The exact sums of bytes, or their bias.
pub const WW_DTYPE_I32: ww_dtype = 9;

/// The order of a packed tensor's axes in memory.
pub type ww_layout = i32;
/// The logical order: NCHW, with the filter K x C/groups x spatial.
pub const WW_LAYOUT_CHANNELS_FIRST: ww_layout = 0;
/// Channels innermost: NHWC, with the filter K x spatial x C/groups.
pub const WW_LAYOUT_CHANNELS_LAST: ww_layout = 1;

/// What a convolution's padding holds. The examples pad `a b c d` by 2 on each side.
pub type ww_padding_mode = i32;
/// `0 0 a b c d 0 0`.
pub const WW_PADDING_ZEROS: ww_padding_mode = 0;
/// `c b a b c d c b`. Each side must be narrower than the input.
pub const WW_PADDING_REFLECT: ww_padding_mode = 1;
/// `a a a b c d d d`. The input must not be empty.
pub const WW_PADDING_REPLICATE: ww_padding_mode = 2;
/// `c d a b c d a b`. Neither side may be wider than the input.
pub const WW_PADDING_CIRCULAR: ww_padding_mode = 3;

/// One of an operation's tensors.
pub type ww_operand = i32;
/// A convolution's input, N x C x spatial.
pub const WW_OPERAND_INPUT: ww_operand = 0;
/// A convolution's filter, K x C/groups x spatial.
pub const WW_OPERAND_FILTER: ww_operand = 1;
/// A convolution's output, N x K x spatial. A residual has its strides and its alignment.
///
/// Also a sparse-times-dense product's output, batches x rows x depth.
pub const WW_OPERAND_OUTPUT: ww_operand = 2;
/// An SDDMM's A, batches x the pattern's rows x depth.
pub const WW_OPERAND_A: ww_operand = 3;
/// An SDDMM's B, batches x the pattern's columns x depth.
pub const WW_OPERAND_B: ww_operand = 4;
/// The values of a pattern's entries, batches x entries.
pub const WW_OPERAND_VALUES: ww_operand = 5;
/// A sparse-times-dense product's dense input, batches x rows x depth.
pub const WW_OPERAND_DENSE: ww_operand = 6;
/// A causal convolution's initial and final states, slots x channels x (width - 1) * dilation.
pub const WW_OPERAND_STATE: ww_operand = 7;
/// The gradient of a normalisation's input, or of a causal convolution's. The latter has the input's strides by default.
pub const WW_OPERAND_INPUT_GRADIENT: ww_operand = 8;
/// What a normalisation adds before or after its activation.
pub const WW_OPERAND_RESIDUAL: ww_operand = 9;
/// The gradient of a normalisation's output.
pub const WW_OPERAND_OUTPUT_GRADIENT: ww_operand = 10;

/// What a convolution's plan computes. A gradient has the shape, strides and alignment of its tensor.
pub type ww_pass = i32;
/// The output, from the input and the filter.
pub const WW_PASS_FORWARD: ww_pass = 0;
/// The input's gradient, from the output's gradient and the filter.
pub const WW_PASS_DATA: ww_pass = 1;
/// The filter's gradient, from the input and the output's gradient.
pub const WW_PASS_FILTER: ww_pass = 2;
/// All gradients of a causal convolution, a normalisation or attention.
pub const WW_PASS_BACKWARD: ww_pass = 3;

/// The type of a pattern's indices.
pub type ww_index_type = i32;
/// `int32_t`.
pub const WW_INDEX_I32: ww_index_type = 1;
/// `uint32_t`.
pub const WW_INDEX_U32: ww_index_type = 2;
/// `int64_t`.
pub const WW_INDEX_I64: ww_index_type = 3;
/// `uint64_t`.
pub const WW_INDEX_U64: ww_index_type = 4;

/// Where an array lies.
pub type ww_memory = i32;
/// In the host's memory.
pub const WW_MEMORY_HOST: ww_memory = 1;
/// In the device's memory.
pub const WW_MEMORY_DEVICE: ww_memory = 2;
/// In the device's memory, and not to be checked. Making the pattern and planning on it then only enqueue work on the given
/// stream, which must outlive both and may be in a capture. Runs must follow that work.
pub const WW_MEMORY_DEVICE_TRUSTED: ww_memory = 3;

/// How products may be computed.
pub type ww_precision = i32;
/// In any way that meets the type's tolerance, such as Winograd's, or three TF32 products for each of f32.
pub const WW_PRECISION_FULL: ww_precision = 0;
/// Only as the sum of the products themselves, in the type's own arithmetic. A convolution also multiplies no pixel by
/// a zero that stands for a missing weight, so a NaN reaches only the windows that hold it.
pub const WW_PRECISION_STRICT: ww_precision = 1;
/// As `WW_PRECISION_FULL`, or with f32 operands rounded to TF32's 11 bits.
pub const WW_PRECISION_TF32: ww_precision = 2;

/// A method of computing an operation. Later versions may report more.
pub type ww_algorithm = i32;
/// A convolution that sums each output's window where it lies. It takes every legal problem.
pub const WW_ALGORITHM_DIRECT: ww_algorithm = 1;
/// A convolution as a GEMM, whose operand is gathered from the input as it is loaded. Or an SpMM as a dense GEMM.
pub const WW_ALGORITHM_IMPLICIT_GEMM: ww_algorithm = 2;
/// An SDDMM, SpMM or attention that fetches the dense rows of each entry. It takes every legal problem, and an SDDMM
/// then needs no analysis.
pub const WW_ALGORITHM_GATHER: ww_algorithm = 3;
/// An SDDMM, SpMM or attention that multiplies the pattern's denser tiles whole, and gathers the rest.
pub const WW_ALGORITHM_TILES: ww_algorithm = 4;
/// A 3x3 convolution of stride 1 in fewer products. It can blur exact zeros, and spread a NaN across a tile.
pub const WW_ALGORITHM_WINOGRAD: ww_algorithm = 5;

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
/// x if that is positive, and otherwise slope * x. The slope is 0.01 unless it is set.
pub const WW_ACTIVATION_LEAKY_RELU: ww_activation = 4;
/// x if that is positive, and otherwise slope * (exp(x) - 1). The slope is 1 unless it is set.
pub const WW_ACTIVATION_ELU: ww_activation = 5;
/// min(max(x, 0), 6).
pub const WW_ACTIVATION_RELU6: ww_activation = 6;
/// x * relu6(x + 3) / 6.
pub const WW_ACTIVATION_HARDSWISH: ww_activation = 7;
/// The approximation of GELU with tanh.
pub const WW_ACTIVATION_GELU_TANH: ww_activation = 8;
/// 1 / (1 + exp(-x)).
pub const WW_ACTIVATION_SIGMOID: ww_activation = 9;
/// tanh(x).
pub const WW_ACTIVATION_TANH: ww_activation = 10;

/// The terms that an epilogue has besides its activation: 0, or any of these flags joined by `|`.
pub type ww_epilogue_terms = u32;
/// An alpha other than 1.
pub const WW_EPILOGUE_ALPHA: ww_epilogue_terms = 1;
/// A residual, which may be the output itself.
pub const WW_EPILOGUE_RESIDUAL: ww_epilogue_terms = 2;
/// A bias.
pub const WW_EPILOGUE_BIAS: ww_epilogue_terms = 4;
/// A scale for each channel.
pub const WW_EPILOGUE_SCALE: ww_epilogue_terms = 8;
/// A bias for each image and channel.
pub const WW_EPILOGUE_BIAS_PER_IMAGE: ww_epilogue_terms = 16;
/// A residual after the activation.
pub const WW_EPILOGUE_RESIDUAL_LAST: ww_epilogue_terms = 32;
/// A second output, for the activation's input.
pub const WW_EPILOGUE_PRE_ACTIVATION: ww_epilogue_terms = 64;

/// A set of hardware features that kernels are written for.
pub type ww_tier = i32;
/// FMA units only: Volta and everything later.
pub const WW_TIER_SM70: ww_tier = 70;
/// Tensor cores for f16 alone: Turing and everything later.
pub const WW_TIER_SM75: ww_tier = 75;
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
    const CODES: &[(i32, Self)] = &[
        (WW_DTYPE_BF16, Self::Bf16),
        (WW_DTYPE_F16, Self::F16),
        (WW_DTYPE_F32, Self::F32),
        (WW_DTYPE_F64, Self::F64),
        (WW_DTYPE_E4M3, Self::E4m3),
        (WW_DTYPE_E5M2, Self::E5m2),
        (WW_DTYPE_I8, Self::I8),
        (WW_DTYPE_U8, Self::U8),
        (WW_DTYPE_I32, Self::I32),
    ];
}

impl Coded for Layout {
    const NAME: &str = "ww_layout";
    const CODES: &[(i32, Self)] =
        &[(WW_LAYOUT_CHANNELS_FIRST, Self::ChannelsFirst), (WW_LAYOUT_CHANNELS_LAST, Self::ChannelsLast)];
}

impl Coded for PaddingMode {
    const NAME: &str = "ww_padding_mode";
    const CODES: &[(i32, Self)] = &[
        (WW_PADDING_ZEROS, Self::Zeros),
        (WW_PADDING_REFLECT, Self::Reflect),
        (WW_PADDING_REPLICATE, Self::Replicate),
        (WW_PADDING_CIRCULAR, Self::Circular),
    ];
}

impl Coded for Operand {
    const NAME: &str = "ww_operand of a convolution";
    const CODES: &[(i32, Self)] =
        &[(WW_OPERAND_INPUT, Self::Input), (WW_OPERAND_FILTER, Self::Filter), (WW_OPERAND_OUTPUT, Self::Output)];
}

impl Coded for Pass {
    const NAME: &str = "ww_pass";
    const CODES: &[(i32, Self)] =
        &[(WW_PASS_FORWARD, Self::Forward), (WW_PASS_DATA, Self::Data), (WW_PASS_FILTER, Self::Filter)];
}

impl Coded for CausalOperand {
    const NAME: &str = "ww_operand of a causal convolution";
    const CODES: &[(i32, Self)] = &[
        (WW_OPERAND_INPUT, Self::Input),
        (WW_OPERAND_FILTER, Self::Filter),
        (WW_OPERAND_OUTPUT, Self::Output),
        (WW_OPERAND_STATE, Self::State),
        (WW_OPERAND_INPUT_GRADIENT, Self::InputGradient),
    ];
}

impl Coded for CausalPass {
    const NAME: &str = "ww_pass of a causal convolution";
    const CODES: &[(i32, Self)] = &[(WW_PASS_FORWARD, Self::Forward), (WW_PASS_BACKWARD, Self::Backward)];
}

impl Coded for NormOperand {
    const NAME: &str = "ww_operand of a normalisation";
    const CODES: &[(i32, Self)] = &[
        (WW_OPERAND_INPUT, Self::Input),
        (WW_OPERAND_OUTPUT, Self::Output),
        (WW_OPERAND_RESIDUAL, Self::Residual),
        (WW_OPERAND_OUTPUT_GRADIENT, Self::OutputGradient),
        (WW_OPERAND_INPUT_GRADIENT, Self::InputGradient),
    ];
}

impl Coded for NormPass {
    const NAME: &str = "ww_pass of a normalisation";
    const CODES: &[(i32, Self)] = &[(WW_PASS_FORWARD, Self::Forward), (WW_PASS_BACKWARD, Self::Backward)];
}

impl Coded for Algorithm {
    const NAME: &str = "ww_algorithm";
    const CODES: &[(i32, Self)] = &[
        (WW_ALGORITHM_DIRECT, Self::Direct),
        (WW_ALGORITHM_IMPLICIT_GEMM, Self::ImplicitGemm),
        (WW_ALGORITHM_GATHER, Self::Gather),
        (WW_ALGORITHM_TILES, Self::Tiles),
        (WW_ALGORITHM_WINOGRAD, Self::Winograd),
    ];
}

impl Coded for Precision {
    const NAME: &str = "ww_precision";
    const CODES: &[(i32, Self)] =
        &[(WW_PRECISION_FULL, Self::Full), (WW_PRECISION_STRICT, Self::Strict), (WW_PRECISION_TF32, Self::Tf32)];
}

impl Coded for Activation {
    const NAME: &str = "ww_activation";
    const CODES: &[(i32, Self)] = &[
        (WW_ACTIVATION_IDENTITY, Self::Identity),
        (WW_ACTIVATION_RELU, Self::Relu),
        (WW_ACTIVATION_SILU, Self::Silu),
        (WW_ACTIVATION_GELU, Self::Gelu),
        (WW_ACTIVATION_LEAKY_RELU, Self::LeakyRelu),
        (WW_ACTIVATION_ELU, Self::Elu),
        (WW_ACTIVATION_RELU6, Self::Relu6),
        (WW_ACTIVATION_HARDSWISH, Self::Hardswish),
        (WW_ACTIVATION_GELU_TANH, Self::GeluTanh),
        (WW_ACTIVATION_SIGMOID, Self::Sigmoid),
        (WW_ACTIVATION_TANH, Self::Tanh),
    ];
}

impl Coded for Tier {
    const NAME: &str = "ww_tier";
    const CODES: &[(i32, Self)] = &[
        (WW_TIER_SM70, Self::Sm70),
        (WW_TIER_SM75, Self::Sm75),
        (WW_TIER_SM80, Self::Sm80),
        (WW_TIER_SM90A, Self::Sm90a),
    ];
}

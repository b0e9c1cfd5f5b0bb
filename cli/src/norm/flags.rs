//! The flags of `warpweft norm`.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::activation::Activation;
use crate::conv::{Layout, layer::Padding};
use crate::operand::Source;
use crate::options::Options;
use crate::require;
use crate::tensor::{Shape, parse_size};

const EXAMPLES: &str = "\
An operand is a shape (128x64x56x56, filled with seeded random numbers), a .npy file, FILE.npz:NAME or
FILE.safetensors:NAME. Shapes and files are in logical order, whatever --layout says.

Examples:
  warpweft norm --input 128x64x56x56 --weight 64 --bias 64 --activation relu --dtype bf16 --layout nhwc
  warpweft norm --input 8x320x64x64 --groups 32 --activation silu --dtype f16 --pass backward
  warpweft norm --input 128x64x56x56 --filter 256x64x1x1 --activation relu --dtype bf16 --layout nhwc";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Batch × channels × any spatial axes
    #[arg(long, value_name = "OPERAND")]
    pub input: Source,
    /// Convolves the input with it first, and normalises that, in one forward pass
    #[arg(long, value_name = "OPERAND")]
    pub filter: Option<Source>,
    /// The convolution's, as for `conv`
    #[arg(long, value_name = "N", default_value = "1", requires = "filter")]
    pub stride: Shape,
    /// The convolution's, as for `conv`
    #[arg(long, value_name = "N", default_value = "0", requires = "filter")]
    pub padding: Padding,
    /// Normalises each image in so many groups of channels [default: batch normalisation]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    pub groups: Option<usize>,
    /// A factor for each channel
    #[arg(long, value_name = "OPERAND")]
    pub weight: Option<Source>,
    /// A term for each channel
    #[arg(long, value_name = "OPERAND")]
    pub bias: Option<Source>,
    /// The running mean of each channel, which a forward pass updates unless it is for inference
    #[arg(long, value_name = "OPERAND", requires = "running_variance", conflicts_with = "groups")]
    pub running_mean: Option<Source>,
    /// The running variance of each channel. Random ones are made positive
    #[arg(long, value_name = "OPERAND", requires = "running_mean")]
    pub running_variance: Option<Source>,
    /// Normalises by the running statistics
    #[arg(long, requires = "running_mean")]
    pub inference: bool,
    /// The share of the batch in the updated running statistics
    #[arg(long, value_name = "X", default_value_t = 0.1)]
    pub momentum: f64,
    /// What is added to the variance
    #[arg(long, value_name = "X", default_value_t = 1e-5)]
    pub epsilon: f64,
    /// The function of the normalised values: relu, silu, gelu, gelu-tanh, leaky-relu[:SLOPE], elu[:SLOPE], relu6, hardswish,
    /// sigmoid or tanh
    #[arg(long, value_name = "NAME")]
    pub activation: Option<Activation>,
    /// A tensor of the input's shape, which is added before the activation
    #[arg(long, value_name = "OPERAND")]
    pub residual: Option<Source>,
    /// Adds the residual after the activation
    #[arg(long, requires = "residual")]
    pub residual_last: bool,
    /// What to compute
    #[arg(long, value_enum, ignore_case = true, default_value_t = Pass::Forward)]
    pub pass: Pass,
    /// The output's gradient, for the backward pass [default: seeded random numbers]
    #[arg(long, value_name = "OPERAND")]
    pub grad: Option<Source>,
    /// The layout on the device: channels first or last
    #[arg(long, value_enum, ignore_case = true, default_value_t = Layout::Nchw)]
    pub layout: Layout,

    #[command(flatten)]
    pub options: Options,
}

impl Flags {
    pub fn refuse_unsupported(&self) -> Result<()> {
        let (has_gradient, epsilon) = (self.grad.is_some(), self.epsilon);
        require!(!has_gradient || self.pass == Pass::Backward, "--grad is given, but only --pass backward takes it");
        require!(
            self.filter.is_none() || self.pass == Pass::Forward,
            "--filter is given, but only --pass forward takes it"
        );
        require!((0.0..).contains(&epsilon), "--epsilon is {epsilon}, but must be at least 0");
        self.options.refuse_contradictions()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The output and the statistics
    Forward,
    /// The gradients of the input, and of any weight, bias and residual
    Backward,
}

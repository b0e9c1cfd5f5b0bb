//! The flags of `warpweft causal`.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::conv::Layout;
use crate::operand::Source;
use crate::options::Options;
use crate::require;
use crate::tensor::{Shape, parse_size};

const EXAMPLES: &str = "\
An operand is a shape (8x1536x2048, filled with seeded random numbers), a .npy file, FILE.npz:NAME or
FILE.safetensors:NAME. Shapes and files are in logical order, whatever --layout says.

Examples:
  warpweft causal --input 8x1536x2048 --filter 1536x4 --bias 1536 --activation silu --dtype bf16
  warpweft causal --input 1x64x100 --filter 64x4 --layout nhwc --offsets 0,30,100 --state 2x64x3 --pass backward";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// Batch × channels × length
    #[arg(long, value_name = "OPERAND")]
    pub input: Source,
    /// Channels × width, or channels × 1 × width
    #[arg(long, value_name = "OPERAND")]
    pub filter: Source,
    /// One value for each channel, added before the activation
    #[arg(long, value_name = "OPERAND")]
    pub bias: Option<Source>,
    /// The initial state: sequences × channels × (width − 1) · dilation. A final state is then computed too
    #[arg(long, value_name = "OPERAND")]
    pub state: Option<Source>,
    /// The output's gradient, for the backward pass [default: seeded random numbers]
    #[arg(long, value_name = "OPERAND")]
    pub grad: Option<Source>,
    /// The function that is applied last
    #[arg(long, value_enum, ignore_case = true)]
    pub activation: Option<Activation>,
    /// The positions from one tap to the next
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_size)]
    pub dilation: usize,
    /// Packs sequences into a batch of one row: where each starts, and where the last ends (0,30,100)
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub offsets: Vec<i32>,
    /// What to compute
    #[arg(long, value_enum, ignore_case = true, default_value_t = Pass::Forward)]
    pub pass: Pass,
    /// The layout on the device: channels first or last
    #[arg(long, value_enum, ignore_case = true, default_value_t = Layout::Nchw)]
    pub layout: Layout,
    /// The input's strides on the device, in elements, if it is a slice of a larger tensor (2048x16384x1)
    #[arg(long, value_name = "N")]
    pub input_strides: Option<Shape>,

    #[command(flatten)]
    pub options: Options,
}

impl Flags {
    pub fn refuse_unsupported(&self) -> Result<()> {
        require!(
            self.grad.is_none() || self.pass == Pass::Backward,
            "--grad needs --pass backward: the forward pass takes no gradient"
        );
        self.options.refuse_contradictions()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The output, and any final state
    Forward,
    /// The gradients of the input, the filter, and any bias and state
    Backward,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    Silu,
}

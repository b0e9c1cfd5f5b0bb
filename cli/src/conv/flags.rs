//! The flags of `warpweft conv`, and the layer that they describe.

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde::Serialize;
use warpweft::Conv;

use super::dtypes::DtypeFlags;
use super::layer::{Layer, Padding, PaddingMode};
use crate::activation::Activation;
use crate::operand::Source;
use crate::options::{Options, spelling};
use crate::require;
use crate::tensor::{Shape, parse_size};

const EXAMPLES: &str = "\
An operand is a shape (8x64x56x56, filled with seeded random numbers), a .npy file, FILE.npz:NAME or
FILE.safetensors:NAME. Shapes and files are in logical order, whatever --layout says.

Examples:
  warpweft conv --input 1x64x14x14 --filter 64x64x3x3 --padding 1 --layout nhwc --dtype bf16
  warpweft conv --input x.npy --filter model.safetensors:conv1.weight --stride 2 --padding 3 --out y.npy
  warpweft conv --input 1x64x14x14 --filter 64x64x3x3 --layout nhwc --dtype u8 --filter-dtype i8 --input-zero-point 128
  warpweft conv --pass filter --input x.npy --filter 64x3x7x7 --grad dy.npy --stride 2 --padding 3 --out dw.npy
  warpweft conv --transposed --input 1x64x14x14 --filter 64x32x3x3 --stride 2 --padding 1 --output-padding 1";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Flags {
    /// Images × channels × one to three spatial axes
    #[arg(long, value_name = "OPERAND")]
    pub input: Source,
    /// Output channels × input channels of a group × the spatial axes
    #[arg(long, value_name = "OPERAND")]
    pub filter: Source,
    /// The output's gradient, for the passes that read it [default: seeded random numbers]
    #[arg(long, value_name = "OPERAND")]
    pub grad: Option<Source>,
    /// One value for each output channel, by which the convolution is multiplied
    #[arg(long, value_name = "OPERAND")]
    pub scale: Option<Source>,
    /// One value for each output channel, or images × output channels, added before the activation
    #[arg(long, value_name = "OPERAND")]
    pub bias: Option<Source>,
    /// A tensor of the output's shape, added before the activation
    #[arg(long, value_name = "OPERAND")]
    pub residual: Option<Source>,
    /// Adds the residual after the activation instead
    #[arg(long, requires = "residual")]
    pub residual_last: bool,
    /// The function that is applied to the sum. leaky-relu and elu take a slope, as in leaky-relu:0.1 [possible values: relu,
    /// silu, gelu, leaky-relu, elu, relu6, hardswish, gelu-tanh, sigmoid, tanh]
    #[arg(long)]
    pub activation: Option<Activation>,
    /// With --pass data, goes on through this activation of the layer before, whose own input --input then is
    #[arg(long, value_name = "ACTIVATION", conflicts_with = "tune")]
    pub through: Option<Activation>,
    /// One number, or one for each spatial axis (2x1)
    #[arg(long, value_name = "N", default_value = "1")]
    pub stride: Shape,
    /// One number, one for each spatial axis (1x0), before:after (1:2x0:1), same or valid. A negative one crops: --padding=-2:1
    #[arg(long, value_name = "N", default_value = "0")]
    pub padding: Padding,
    /// What the padding holds
    #[arg(long, value_enum, ignore_case = true, default_value_t = PaddingMode::Zeros)]
    pub padding_mode: PaddingMode,
    /// One number, or one for each spatial axis (2x1)
    #[arg(long, value_name = "N", default_value = "1")]
    pub dilation: Shape,
    /// Splits the channels into groups that are convolved apart
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_size)]
    pub groups: usize,
    /// A transposed convolution, whose filter is input channels × output channels of a group × the spatial axes
    #[arg(long)]
    pub transposed: bool,
    /// Lengthens a transposed convolution's output: one number, or one for each spatial axis (1x0)
    #[arg(long, value_name = "N", default_value = "0")]
    pub output_padding: Shape,
    /// Another library's result, which ours must agree with
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    pub expect: Option<Source>,

    #[command(flatten)]
    pub dtypes: DtypeFlags,
    #[command(flatten)]
    pub method: Method,
    #[command(flatten)]
    pub options: Options,
}

impl Flags {
    pub fn refuse_unsupported(&self) -> Result<()> {
        self.options.refuse_contradictions()?;
        let epilogue = [
            ("--scale", self.scale.is_some()),
            ("--bias", self.bias.is_some()),
            ("--residual", self.residual.is_some()),
            ("--activation", self.activation.is_some()),
        ];
        require!(self.through.is_none() || self.method.pass == Passes::One(Pass::Data), "--through needs --pass data");
        match self.method.pass {
            Passes::One(Pass::Forward) => require!(
                self.grad.is_none(),
                "--grad needs --pass data or --pass filter, or bias or all: the forward pass takes no gradient"
            ),
            Passes::One(pass) => {
                for (flag, given) in epilogue {
                    require!(!given, "{flag} is for the forward pass only, not for --pass {}", spelling(pass));
                }
            }
            Passes::All => {
                for (flag, given) in [("--out", self.options.out.is_some()), ("--expect", self.expect.is_some())] {
                    require!(!given, "{flag} is for one result, and --pass all has three: name one pass");
                }
            }
        }
        require!(!matches!(self.expect, Some(Source::Random(_))), "--expect takes a file, not a shape");
        match &self.expect {
            Some(Source::Npy(path)) => self.options.refuse_to_replace(path, "the expected result"),
            _ => Ok(()),
        }
    }

    /// Whether the bias is for each image follows only from its shape: see `Operands::has_bias_per_image`.
    pub fn layer(&self, input: &Shape, filter: &Shape) -> Layer {
        Layer {
            input: input.clone(),
            filter: filter.clone(),
            stride: self.stride.clone(),
            padding: self.padding.clone(),
            padding_mode: self.padding_mode,
            dilation: self.dilation.clone(),
            groups: self.groups,
            transposed: self.transposed,
            output_padding: self.output_padding.clone(),
            scale: self.scale.is_some(),
            bias: self.bias.is_some(),
            bias_per_image: false,
            residual: self.residual.is_some(),
            residual_last: self.residual_last,
            activation: self.activation,
        }
    }
}

/// What to compute of a layer, and how.
#[derive(clap::Args)]
pub struct Method {
    /// What to compute. Of an operand whose gradient it is, only the shape is used
    #[arg(long, value_enum, ignore_case = true, default_value = "forward")]
    pub pass: Passes,
    /// The layout on the device: channels first or last
    #[arg(long, value_enum, ignore_case = true, default_value_t = Layout::Nchw)]
    pub layout: Layout,
    /// Allows one algorithm only
    #[arg(long, value_enum, ignore_case = true, default_value_t = Algorithm::Auto)]
    pub algorithm: Algorithm,
}

impl Method {
    /// `conv`, with the layout and the limits that the flags ask for.
    pub fn constrain(&self, conv: Conv, options: &Options) -> Conv {
        let conv =
            conv.layout(self.layout.into()).precision(options.precision()).workspace_limit(options.workspace_limit);
        match self.algorithm {
            Algorithm::Auto => conv,
            Algorithm::Direct => conv.algorithm(warpweft::Algorithm::Direct),
            Algorithm::ImplicitGemm => conv.algorithm(warpweft::Algorithm::ImplicitGemm),
            Algorithm::Winograd => conv.algorithm(warpweft::Algorithm::Winograd),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The output
    Forward,
    /// The input's gradient
    Data,
    /// The filter's gradient
    Filter,
    /// The bias's gradient
    Bias,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passes {
    One(Pass),
    All,
}

impl Passes {
    pub fn each(&self) -> &[Pass] {
        match self {
            Self::One(pass) => std::slice::from_ref(pass),
            Self::All => &[Pass::Forward, Pass::Data, Pass::Filter],
        }
    }
}

impl ValueEnum for Passes {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::One(Pass::Forward), Self::One(Pass::Data), Self::One(Pass::Filter), Self::One(Pass::Bias), Self::All]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::One(pass) => pass.to_possible_value(),
            Self::All => Some(PossibleValue::new("all").help("forward, data and filter")),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Layout {
    #[value(aliases = ["ncw", "ncdhw"])]
    Nchw,
    #[value(aliases = ["nwc", "ndhwc"])]
    Nhwc,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Algorithm {
    Auto,
    Direct,
    ImplicitGemm,
    Winograd,
}

impl From<Layout> for warpweft::Layout {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Nchw => Self::ChannelsFirst,
            Layout::Nhwc => Self::ChannelsLast,
        }
    }
}

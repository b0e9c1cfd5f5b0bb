//! The flags of `warpweft sddmm`.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

use crate::formats::sparse::Need;
use crate::operand::Source;
use crate::options::{Options, Precision, spelling};
use crate::pattern::{Algorithm, PatternFlags};
use crate::require;
use crate::tensor::{Shape, parse_size};

const EXAMPLES: &str = "\
An operand is a shape (8x2708x64, filled with seeded random numbers), a .npy file, FILE.npz:NAME or
FILE.safetensors:NAME. The result has one value for each entry of the pattern. A list of edges keeps its order and its
repeats, and any other pattern is sorted by row and then column. --out takes a .npy or a .mtx file.

Examples:
  warpweft sddmm --pattern graph.mtx.gz --depth 64 --dtype f16
  warpweft sddmm --pattern mask.npy --a queries.npy --b keys.npy --alpha 0.125 --out logits.npy
  warpweft sddmm --pattern edge_index.npy --transpose-pattern --a x.npz:q --b x.npz:k --heads-axis 1
  warpweft sddmm --pattern edges.csv --pass a --a 2708x64 --b keys.npy --grad dlogits.npy --out dq.npy";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(group(clap::ArgGroup::new("operands").args(["a", "depth"]).required(true)))]
pub struct Flags {
    #[command(flatten)]
    pub pattern: PatternFlags,
    /// The pattern's rows × depth, with an optional leading batch axis
    #[arg(long, value_name = "OPERAND", requires = "b")]
    a: Option<Source>,
    /// The pattern's columns × depth, with an optional leading batch axis
    #[arg(long, value_name = "OPERAND", conflicts_with = "depth")]
    b: Option<Source>,
    /// Makes A and B random, with rows of this length
    #[arg(long, value_name = "N", value_parser = parse_size)]
    depth: Option<usize>,
    /// Where the heads, or batches, are. With 1, operands are rows × heads × depth and values are entries × heads
    #[arg(long, value_name = "AXIS", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    pub heads_axis: u8,
    /// What to compute. Of the operand whose gradient it is, only the shape is used
    #[arg(long, value_enum, ignore_case = true, default_value_t = Pass::Forward)]
    pub pass: Pass,
    /// The values' gradient, for --pass a or b [default: seeded random numbers]
    #[arg(long, value_name = "OPERAND")]
    pub grad: Option<Source>,
    /// Scales every product
    #[arg(long, value_name = "X", default_value = "1", value_parser = parse_factor, allow_hyphen_values = true)]
    pub alpha: f64,
    /// Adds this multiple of the file's values, in every batch
    #[arg(long, value_name = "X", default_value = "0", value_parser = parse_factor, allow_hyphen_values = true)]
    pub beta: f64,
    /// Multiplies each product by the file's value, in every batch
    #[arg(long)]
    pub scale_by_values: bool,
    /// Allows one algorithm only
    #[arg(long, value_enum, ignore_case = true, default_value_t = Algorithm::Auto)]
    pub algorithm: Algorithm,

    #[command(flatten)]
    pub options: Options,
}

impl Flags {
    pub fn refuse_unsupported(&self) -> Result<()> {
        self.options.refuse_contradictions()?;
        if self.pass == Pass::Forward {
            require!(self.grad.is_none(), "--grad needs --pass a or --pass b: the forward pass takes no gradient");
        } else {
            for (flag, given) in [
                ("--beta", self.beta != 0.0),
                ("--scale-by-values", self.scale_by_values),
                ("--algorithm tiles", self.algorithm == Algorithm::Tiles),
            ] {
                require!(!given, "{flag} is for the forward pass only, not for --pass {}", spelling(self.pass));
            }
        }
        self.algorithm.refuse_gemm()?;
        self.refuse_factors_out_of_range()
    }

    /// Kernels apply α and β in the type that they sum in, where they must neither overflow nor lose digits.
    fn refuse_factors_out_of_range(&self) -> Result<()> {
        for (flag, factor) in [("--alpha", self.alpha), ("--beta", self.beta)] {
            require!(
                self.options.dtype == Precision::F64 || factor == 0.0 || (factor as f32).is_normal(),
                "{flag} is {factor:e}, but must be 0 or in the normal range of f32, unless --dtype is f64"
            );
        }
        Ok(())
    }

    /// A and B, for a pattern of so many rows and columns.
    pub fn sources(&self, sides: [usize; 2]) -> [Source; 2] {
        match (&self.a, &self.b, self.depth) {
            (Some(a), Some(b), None) => [a.clone(), b.clone()],
            (None, None, Some(depth)) => sides.map(|rows| Source::Random(Shape(vec![rows, depth]))),
            _ => unreachable!("clap asks for --a and --b, or else --depth"),
        }
    }

    /// What it uses of the pattern's file.
    pub fn need(&self) -> Need {
        if self.beta != 0.0 || self.scale_by_values { Need::Values } else { Need::Positions }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The values at the pattern's entries
    Forward,
    /// The gradient of A
    A,
    /// The gradient of B
    B,
}

fn parse_factor(text: &str) -> Result<f64> {
    text.parse().ok().filter(|factor: &f64| factor.is_finite()).context("a factor is a finite number, such as -1.5e3")
}

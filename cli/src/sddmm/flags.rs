//! The flags of `warpweft sddmm`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::formats::mtx::Need;
use crate::operand::Source;
use crate::options::{Options, Precision};
use crate::require;
use crate::tensor::{Shape, parse_size};

const EXAMPLES: &str = "\
An operand is a shape (8x2708x64, filled with seeded random numbers), a .npy file, or FILE.safetensors:NAME. The result
has one value for each entry of the pattern, sorted by row and then column. --out takes a .npy or a .mtx file.

Examples:
  warpweft sddmm --pattern graph.mtx.gz --depth 64 --dtype f16
  warpweft sddmm --pattern mask.mtx --a queries.npy --b keys.npy --alpha 0.125 --out logits.npy";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(group(clap::ArgGroup::new("operands").args(["a", "depth"]).required(true)))]
pub struct Flags {
    /// A Matrix Market file, which may be gzipped
    #[arg(long, value_name = "FILE")]
    pub pattern: PathBuf,
    /// The pattern's rows × depth, with an optional leading batch axis
    #[arg(long, value_name = "OPERAND", requires = "b")]
    a: Option<Source>,
    /// The pattern's columns × depth, with an optional leading batch axis
    #[arg(long, value_name = "OPERAND", conflicts_with = "depth")]
    b: Option<Source>,
    /// Makes A and B random, with rows of this length
    #[arg(long, value_name = "N", value_parser = parse_size)]
    depth: Option<usize>,
    /// Scales every product
    #[arg(long, value_name = "X", default_value = "1", value_parser = parse_factor, allow_hyphen_values = true)]
    pub alpha: f64,
    /// Adds this multiple of the file's values, in every batch
    #[arg(long, value_name = "X", default_value = "0", value_parser = parse_factor, allow_hyphen_values = true)]
    pub beta: f64,
    /// Multiplies each product by the file's value, in every batch
    #[arg(long)]
    pub scale_by_values: bool,

    #[command(flatten)]
    pub options: Options,
}

impl Flags {
    /// Kernels apply α and β in the type that they sum in, where they must neither overflow nor lose digits.
    pub fn refuse_factors_out_of_range(&self) -> Result<()> {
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

    /// What is used of the pattern's file.
    pub fn need(&self) -> Need {
        if self.beta != 0.0 || self.scale_by_values { Need::Values } else { Need::Positions }
    }
}

fn parse_factor(text: &str) -> Result<f64> {
    text.parse().ok().filter(|factor: &f64| factor.is_finite()).context("a factor is a finite number, such as -1.5e3")
}

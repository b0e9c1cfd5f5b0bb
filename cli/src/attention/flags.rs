//! The flags of `warpweft attention`.

use clap::{ArgAction, ValueEnum};
use serde::Serialize;

use super::mask::MaskFlags;
use crate::operand::Source;
use crate::options::Options;
use crate::pattern::{Algorithm, PatternFlags};

const EXAMPLES: &str = "\
An operand is a shape (8x2708x64, filled with seeded random numbers), a .npy file, FILE.npz:NAME or
FILE.safetensors:NAME. A row of the pattern is a query, so PyG's edge_index needs --transpose-pattern.
Repeat --pattern to give one to each batch or head: the key heads are divided evenly among them.

Examples:
  warpweft attention --pattern mask.npy --q q.npy --k k.npy --v v.npy --dtype bf16 --out output.npy
  warpweft attention --causal --window 256 --q 8x4096x64 --k 2x4096x64 --v 2x4096x64 --dtype bf16
  warpweft attention --pattern graph.mtx.gz --q 2708x8x16 --k 2708x8x16 --v 2708x8x16 --heads-axis 1 --pass backward";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(mut_arg("pattern", |arg| {
    arg.action(ArgAction::Append).required(false).required_unless_present_any(["causal", "window"])
}))]
pub struct Flags {
    #[command(flatten)]
    pub pattern: PatternFlags,
    #[command(flatten)]
    pub mask: MaskFlags,
    /// The pattern's rows × depth, with an optional leading axis of heads
    #[arg(long, value_name = "OPERAND")]
    pub q: Source,
    /// The pattern's columns × depth. Its number of heads divides Q's
    #[arg(long, value_name = "OPERAND")]
    pub k: Source,
    /// The pattern's columns × any depth, with K's heads
    #[arg(long, value_name = "OPERAND")]
    pub v: Source,
    /// Adds a value to each entry's score, in all heads or in each
    #[arg(long, value_name = "OPERAND")]
    pub bias: Option<Source>,
    /// The factor of the dot products [default: 1/√depth]
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    pub scale: Option<f64>,
    /// Uses GAT's score, LeakyReLU(scale · (q + k) + bias) with this slope, on a Q and a K of depth 1
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub negative_slope: Option<f64>,
    /// The probability of dropping a weight
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    pub dropout: f64,
    /// The seed of dropout
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Where the heads are. With 1, operands are rows × heads × depth and a bias is entries × heads
    #[arg(long, value_name = "AXIS", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    pub heads_axis: u8,
    /// Allows one algorithm only
    #[arg(long, value_enum, ignore_case = true, default_value_t = Algorithm::Auto)]
    pub algorithm: Algorithm,
    /// What to compute
    #[arg(long, value_enum, ignore_case = true, default_value_t = Pass::Forward)]
    pub pass: Pass,
    /// The output's gradient, for --pass backward [default: seeded random numbers]
    #[arg(long, value_name = "OPERAND")]
    pub grad: Option<Source>,

    #[command(flatten)]
    pub options: Options,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pass {
    /// The output
    Forward,
    /// All gradients, of which --out takes Q's
    Backward,
}

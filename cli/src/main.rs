//! The `warpweft` command. `docs/command.md` is its manual.
//!
//! A subcommand opens its [`operand`]s, plans, makes sure of [`memory`] and of its [`output`] file, [`transfer`]s the
//! tensors, runs a [`trial`], which has the result [`judge`]d and takes the [`timing`], and prints a [`report`]. Its
//! flags, its plan, its launch and its reference are all that it has of its own.

mod activation;
mod attention;
mod calibrate;
mod causal;
mod conv;
mod expect;
mod formats;
mod info;
mod judge;
mod list;
mod memory;
mod model;
mod norm;
mod operand;
mod options;
mod output;
mod pattern;
mod progress;
mod report;
mod sddmm;
mod spmm;
mod tensor;
mod timing;
mod transfer;
mod trial;
mod tuning;

use std::process::ExitCode;

use clap::Parser;

/// Runs, checks and times warpweft's kernels, on a GPU or on the emulator.
#[derive(Parser)]
#[command(name = "warpweft", version)]
enum Command {
    /// Lists the devices that this build can use.
    Info(info::Flags),
    /// Runs a convolution, and checks it against an f64 reference.
    Conv(Box<conv::Flags>),
    /// Runs a causal 1-D convolution with state, and checks it against an f64 reference.
    Causal(Box<causal::Flags>),
    /// Runs a batch or group normalisation, and checks it against an f64 reference.
    Norm(Box<norm::Flags>),
    /// Plans, checks and times each convolution of an ONNX model, or of a CSV file of layers.
    Model(Box<model::Flags>),
    /// Runs A·Bᵀ at the entries of a sparse pattern, and checks it against an f64 reference.
    Sddmm(Box<sddmm::Flags>),
    /// Multiplies a sparse matrix by a dense one, and checks that against an f64 reference.
    Spmm(Box<spmm::Flags>),
    /// Runs attention at the entries of a sparse pattern, and checks it against an f64 reference.
    Attention(Box<attention::Flags>),
    /// Lists the tensors of a safetensors or .npz file.
    List(list::Flags),
    /// Fits the planner's cost models to a GPU, in a few minutes, and writes a file for --calibration.
    Calibrate(calibrate::Flags),
}

/// A request that is wrong in itself, whatever the machine.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Returns a [`Usage`] error, with the formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, $crate::Usage(format!($($message)+)))
    };
}
use require;

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Info(flags) => info::run(&flags),
        Command::Conv(flags) => conv::run(&flags),
        Command::Causal(flags) => causal::run(&flags),
        Command::Norm(flags) => norm::run(&flags),
        Command::Model(flags) => model::run(&flags),
        Command::Sddmm(flags) => sddmm::run(&flags),
        Command::Spmm(flags) => spmm::run(&flags),
        Command::Attention(flags) => attention::run(&flags),
        Command::List(flags) => list::run(&flags),
        Command::Calibrate(flags) => calibrate::run(&flags),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    let is_usage = error.is::<Usage>() || matches!(error.downcast_ref(), Some(warpweft::Error::InvalidArgument(_)));
    ExitCode::from(if is_usage { 2 } else { 1 })
}

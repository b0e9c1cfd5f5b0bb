//! The flags that every operation takes.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use clap::ValueEnum;
use warpweft::{Arch, Card, DType, Device};

use crate::{Usage, require};

#[derive(clap::Args)]
#[command(next_help_heading = "Running and reporting")]
pub struct Options {
    /// The type that operands are converted to, and that the result has. conv's operands may also be e4m3, e5m2, i8 or
    /// u8, with a result of --out-dtype
    #[arg(long, value_enum, ignore_case = true, default_value_t = Precision::F32)]
    pub dtype: Precision,
    /// Plain arithmetic only: rules out Winograd, 3xTF32 and multiplying by zeros
    #[arg(long)]
    pub strict: bool,
    /// The most scratch memory that a plan may need, as in 64MiB [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, default_value_t = warpweft::DEFAULT_WORKSPACE_LIMIT, hide_default_value = true)]
    pub workspace_limit: usize,
    /// auto, cuda:N or emulated:sm_NN, or a card as in emulated:rtx4090. auto is the first GPU or, where there is none, the emulator
    #[arg(long, default_value = "auto")]
    pub device: DeviceName,
    /// Plans with the cost models in this file, which `warpweft calibrate` wrote for the same card
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// Writes the result in logical order, and bf16 and FP8 as f32. A failed run leaves the file as it was
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Only plans: lists the candidates and the refusals, and allocates no dense tensor
    #[arg(long)]
    pub dry_run: bool,
    /// Chooses the kernel by timing the candidates, not by their estimates
    #[arg(long, conflicts_with = "dry_run")]
    pub tune: bool,
    /// Keeps the times that --tune measures in this folder, and uses those that it holds
    #[arg(long, value_name = "FOLDER", requires = "tune")]
    pub tuning_cache: Option<PathBuf>,
    /// Prints the report as JSON
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// The device, with its calibration if there is one.
    pub fn open_device(&self) -> Result<Device> {
        let device = self.device.open()?;
        // A bad file is no bad usage, so the error loses its type.
        self.calibration
            .iter()
            .try_fold(device, |it, path| it.with_calibration(path).map_err(|error| anyhow!("{error}")))
    }

    pub fn precision(&self) -> warpweft::Precision {
        match self.dtype {
            _ if self.strict => warpweft::Precision::Strict,
            Precision::Tf32 => warpweft::Precision::Tf32,
            _ => warpweft::Precision::Full,
        }
    }

    /// Refuses an `--out` that is the file at `path`, which a message calls `what`.
    pub fn refuse_to_replace(&self, path: &Path, what: &str) -> Result<()> {
        let [out, kept] = [self.out.as_deref(), Some(path)].map(|path| fs::canonicalize(path?).ok());
        require!(out.is_none() || out != kept, "--out would replace {what}: give it another name");
        Ok(())
    }

    pub fn refuse_contradictions(&self) -> Result<()> {
        require!(!self.strict || self.dtype != Precision::Tf32, "--strict rules out --dtype tf32: use --dtype f32");
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
    Tf32,
    #[value(aliases = ["fp32", "float32"])]
    F32,
    #[value(aliases = ["fp64", "float64"])]
    F64,
    // Only `conv` has the rest.
    #[value(hide = true, aliases = ["fp8", "float8_e4m3fn"])]
    E4m3,
    #[value(hide = true, alias = "float8_e5m2")]
    E5m2,
    #[value(hide = true, alias = "int8")]
    I8,
    #[value(hide = true, alias = "uint8")]
    U8,
    #[value(hide = true, alias = "int32")]
    I32,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Bf16 => Self::Bf16,
            Precision::F16 => Self::F16,
            Precision::Tf32 | Precision::F32 => Self::F32,
            Precision::F64 => Self::F64,
            Precision::E4m3 => Self::E4m3,
            Precision::E5m2 => Self::E5m2,
            Precision::I8 => Self::I8,
            Precision::U8 => Self::U8,
            Precision::I32 => Self::I32,
        }
    }
}

/// How a choice is spelt on the command line.
pub fn spelling(choice: impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is skipped").get_name().into()
}

/// Calls a generic function with the element type of a [`Precision`], unless only a quantized convolution has that.
macro_rules! with_element {
    ($precision:expr, $function:ident $arguments:tt) => {{
        use $crate::options::Precision;
        match $precision {
            Precision::Bf16 => $function::<warpweft::bf16> $arguments,
            Precision::F16 => $function::<warpweft::f16> $arguments,
            Precision::Tf32 | Precision::F32 => $function::<f32> $arguments,
            Precision::F64 => $function::<f64> $arguments,
            other => Err($crate::options::only_for_conv(other)),
        }
    }};
}
pub(crate) use with_element;

pub fn only_for_conv(dtype: Precision) -> anyhow::Error {
    let user = if dtype == Precision::I32 { "the result or the bias of `conv` with i8 or u8" } else { "`conv`" };
    Usage(format!("--dtype is {}, which only {user} may have", spelling(dtype))).into()
}

/// An amount of memory. One that no address space holds becomes the largest.
fn parse_bytes(text: &str) -> Result<usize> {
    let size: ByteSize =
        text.parse().ok().context("a size is a number from 0 up, with an optional unit: 64MiB, 1GB")?;
    Ok(size.as_u64().try_into().unwrap_or(usize::MAX))
}

#[derive(Clone, Copy)]
pub enum DeviceName {
    Auto,
    Cuda(usize),
    Emulated(Card),
}

impl DeviceName {
    pub fn open(self) -> warpweft::Result<Device> {
        match self {
            Self::Auto => Device::best(),
            Self::Cuda(ordinal) => Device::cuda(ordinal),
            Self::Emulated(card) => Ok(Device::emulated_card(card)),
        }
    }
}

impl FromStr for DeviceName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once(':').map_or((text, None), |(kind, which)| (kind, Some(which))) {
            ("auto", None) => Self::Auto,
            ("cuda", which) => Self::Cuda(which.unwrap_or("0").parse().context("a GPU is numbered, as in cuda:0")?),
            ("emulated", which) => Self::Emulated(which.map_or(Ok(Arch::Sm90.into()), str::parse)?),
            _ => bail!("a device is auto, cuda:N or emulated:sm_NN, or a card as in emulated:rtx4090"),
        })
    }
}

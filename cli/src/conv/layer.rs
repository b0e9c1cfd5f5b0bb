//! A convolution with its epilogue, as the flags or a model describe it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde::Serialize;
use warpweft::{Conv, EpilogueKind, Operand};

use crate::Usage;
use crate::options::spelling;
use crate::tensor::{Shape, parse_size};

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Layer {
    pub input: Shape,
    pub filter: Shape,
    pub stride: Shape,
    pub padding: Padding,
    pub padding_mode: PaddingMode,
    pub dilation: Shape,
    pub groups: usize,
    pub transposed: bool,
    pub output_padding: Shape,
    pub scale: bool,
    pub bias: bool,
    pub bias_per_image: bool,
    pub residual: bool,
    pub residual_last: bool,
    pub activation: Option<Activation>,
}

impl Layer {
    /// The library's description of it.
    pub fn conv(&self) -> Conv {
        let conv = Conv::new(&*self.input, &*self.filter).stride(&*self.stride).dilation(&*self.dilation);
        let conv = match &self.padding {
            Padding::Same => conv.padding(warpweft::Padding::Same),
            Padding::Explicit { before, after } => {
                let added = |side: &[isize]| Vec::from_iter(side.iter().map(|&amount| amount.max(0).unsigned_abs()));
                let removed = |side: &[isize]| Vec::from_iter(side.iter().map(|&amount| amount.min(0).unsigned_abs()));
                conv.padding(warpweft::Padding::asymmetric(added(before), added(after)))
                    .crop(removed(before), removed(after))
            }
        };
        let conv = conv.padding_mode(match self.padding_mode {
            PaddingMode::Zeros => warpweft::PaddingMode::Zeros,
            PaddingMode::Reflect => warpweft::PaddingMode::Reflect,
            PaddingMode::Replicate => warpweft::PaddingMode::Replicate,
            PaddingMode::Circular => warpweft::PaddingMode::Circular,
        });
        let conv = conv.groups(self.groups).output_padding(&*self.output_padding);
        let conv = if self.transposed { conv.transposed() } else { conv };
        let kind = EpilogueKind::new().activation(self.activation());
        let kind = if self.scale { kind.scale() } else { kind };
        let kind = if self.bias { kind.bias() } else { kind };
        let kind = if self.bias_per_image { kind.bias_per_image() } else { kind };
        let kind = if self.residual { kind.residual() } else { kind };
        let kind = if self.residual_last { kind.residual_last() } else { kind };
        // A plain run stays unnamed, so that it shares its tuning results with the library's default.
        if kind == EpilogueKind::new() { conv } else { conv.epilogue(kind) }
    }

    /// The output's shape, or why the layer is illegal.
    pub fn output(&self) -> Result<Shape> {
        let error = match self.conv().shape_of(Operand::Output) {
            Ok(shape) => return Ok(Shape(shape)),
            Err(error) => error,
        };
        let groups = self.input.get(1).zip(self.filter.get(1)).and_then(|(all, each)| all.checked_div(*each));
        match groups.filter(|&groups| Self { groups, ..self.clone() }.conv().shape_of(Operand::Output).is_ok()) {
            Some(groups) => {
                Err(Usage(format!("{error}. For a grouped or depthwise layer, give --groups {groups}")).into())
            }
            None => Err(error.into()),
        }
    }

    pub fn without_epilogue(&self) -> Self {
        Self {
            scale: false,
            bias: false,
            bias_per_image: false,
            residual: false,
            residual_last: false,
            activation: None,
            ..self.clone()
        }
    }

    pub fn activation(&self) -> warpweft::Activation {
        match self.activation {
            None => warpweft::Activation::Identity,
            Some(Activation::Relu) => warpweft::Activation::Relu,
            Some(Activation::Silu) => warpweft::Activation::Silu,
            Some(Activation::Gelu) => warpweft::Activation::Gelu,
            Some(Activation::LeakyRelu(_)) => warpweft::Activation::LeakyRelu,
            Some(Activation::Elu(_)) => warpweft::Activation::Elu,
            Some(Activation::Relu6) => warpweft::Activation::Relu6,
            Some(Activation::Hardswish) => warpweft::Activation::Hardswish,
            Some(Activation::GeluTanh) => warpweft::Activation::GeluTanh,
            Some(Activation::Sigmoid) => warpweft::Activation::Sigmoid,
            Some(Activation::Tanh) => warpweft::Activation::Tanh,
        }
    }

    /// The activation's slope, if it is given.
    pub fn slope(&self) -> Option<f64> {
        self.activation.and_then(Activation::slope)
    }

    /// The elements of the bias, given the output's shape.
    pub fn bias_len(&self, output: &Shape) -> usize {
        output[1].saturating_mul(if self.bias_per_image { output[0] } else { 1 })
    }

    /// The name of the padding's mode, unless that is the default.
    pub fn unusual_padding_mode(&self) -> Option<String> {
        (self.padding_mode != PaddingMode::Zeros).then(|| spelling(self.padding_mode))
    }

    /// The names of the epilogue's parts, in their order.
    pub fn epilogue(&self) -> Vec<String> {
        let parts = [
            self.scale.then(|| "scale".into()),
            self.bias.then(|| if self.bias_per_image { "bias for each image" } else { "bias" }.into()),
            (self.residual && !self.residual_last).then(|| "residual".into()),
            self.activation.map(|activation| activation.to_string()),
            self.residual_last.then(|| "residual".into()),
        ];
        parts.into_iter().flatten().collect()
    }
}

/// It is spelt as its name or, with a slope, as `name:slope`. A slope is held as the bits of an f64, so that it has a hash.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    Relu,
    Silu,
    Gelu,
    LeakyRelu(Option<u64>),
    Elu(Option<u64>),
    Relu6,
    Hardswish,
    GeluTanh,
    Sigmoid,
    Tanh,
}

impl Activation {
    /// Each name, with its activation given that slope.
    fn all(slope: Option<f64>) -> [(&'static str, Self); 10] {
        [
            ("relu", Self::Relu),
            ("silu", Self::Silu),
            ("gelu", Self::Gelu),
            ("leaky-relu", Self::LeakyRelu(slope.map(f64::to_bits))),
            ("elu", Self::Elu(slope.map(f64::to_bits))),
            ("relu6", Self::Relu6),
            ("hardswish", Self::Hardswish),
            ("gelu-tanh", Self::GeluTanh),
            ("sigmoid", Self::Sigmoid),
            ("tanh", Self::Tanh),
        ]
    }

    fn slope(self) -> Option<f64> {
        if let Self::LeakyRelu(bits) | Self::Elu(bits) = self { bits.map(f64::from_bits) } else { None }
    }
}

impl FromStr for Activation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, slope) = text.split_once(':').map_or((text, None), |(name, slope)| (name, Some(slope)));
        let number = |text: &str| text.trim().parse().ok().filter(|slope: &f64| slope.is_finite());
        let slope = slope.map(|it| number(it).with_context(|| format!("the slope `{it}` is not a finite number")));
        let slope = slope.transpose()?;
        let all = Self::all(slope);
        let unknown = || anyhow!("`{name}` is not one of {}", all.map(|(name, _)| name).join(", "));
        let &(_, activation) = all.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).ok_or_else(unknown)?;
        ensure!(activation.slope() == slope, "{name} takes no slope: only leaky-relu and elu do");
        Ok(activation)
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = Self::all(self.slope()).into_iter().find(|(_, known)| known == self).ok_or(fmt::Error)?;
        f.write_str(name)?;
        self.slope().map_or(Ok(()), |slope| write!(f, ":{slope}"))
    }
}

impl Serialize for Activation {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PaddingMode {
    Zeros,
    Reflect,
    Replicate,
    Circular,
}

/// A negative amount crops the input.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Padding {
    Same,
    #[serde(untagged)]
    Explicit {
        before: Vec<isize>,
        after: Vec<isize>,
    },
}

impl FromStr for Padding {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("same") {
            return Ok(Self::Same);
        }
        let text = if text.eq_ignore_ascii_case("valid") { "0" } else { text };
        let sides = text.split(Shape::SEPARATORS).map(|axis| {
            let (before, after) = axis.split_once(':').unwrap_or((axis, axis));
            Ok((parse_amount(before)?, parse_amount(after)?))
        });
        let (before, after) = sides.collect::<Result<_>>()?;
        Ok(Self::Explicit { before, after })
    }
}

fn parse_amount(text: &str) -> Result<isize> {
    let (sign, digits) = text.trim().strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let size = isize::try_from(parse_size(digits)?).ok();
    Ok(sign * size.with_context(|| format!("{text} overflows {} bits", isize::BITS))?)
}

impl fmt::Display for Padding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Explicit { before, after } = self else { return f.write_str("same") };
        let sides = |(a, b): (&isize, &isize)| if a == b { a.to_string() } else { format!("{a}:{b}") };
        f.write_str(&before.iter().zip(after).map(sides).collect::<Vec<_>>().join("x"))
    }
}

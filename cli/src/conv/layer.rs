//! A convolution with its epilogue, as the flags or a model describe it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use warpweft::{Conv, EpilogueKind, Operand};

use crate::Usage;
use crate::activation::Activation;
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
    /// With all the defaults, and no epilogue.
    pub fn plain(input: &Shape, filter: &Shape) -> Self {
        Self {
            input: input.clone(),
            filter: filter.clone(),
            stride: Shape(vec![1]),
            padding: Padding::Explicit { before: vec![0], after: vec![0] },
            padding_mode: PaddingMode::Zeros,
            dilation: Shape(vec![1]),
            groups: 1,
            transposed: false,
            output_padding: Shape(vec![0]),
            scale: false,
            bias: false,
            bias_per_image: false,
            residual: false,
            residual_last: false,
            activation: None,
        }
    }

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
        self.activation.map(Activation::function).unwrap_or_default()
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

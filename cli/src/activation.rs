//! The value of `--activation`: a name and, for some, a slope after a colon.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;

/// A slope is held as the bits of an f64, so that it has a hash.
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

    pub fn function(self) -> warpweft::Activation {
        match self {
            Self::Relu => warpweft::Activation::Relu,
            Self::Silu => warpweft::Activation::Silu,
            Self::Gelu => warpweft::Activation::Gelu,
            Self::LeakyRelu(_) => warpweft::Activation::LeakyRelu,
            Self::Elu(_) => warpweft::Activation::Elu,
            Self::Relu6 => warpweft::Activation::Relu6,
            Self::Hardswish => warpweft::Activation::Hardswish,
            Self::GeluTanh => warpweft::Activation::GeluTanh,
            Self::Sigmoid => warpweft::Activation::Sigmoid,
            Self::Tanh => warpweft::Activation::Tanh,
        }
    }

    /// The one that was given, if any.
    pub fn slope(self) -> Option<f64> {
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

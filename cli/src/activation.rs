//! The value of `--activation`: a name and, for some, a slope after a colon.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Serialize, Serializer};
use warpweft::Activation as Function;

const NAMES: [(&str, Function); 10] = [
    ("relu", Function::Relu),
    ("silu", Function::Silu),
    ("gelu", Function::Gelu),
    ("gelu-tanh", Function::GeluTanh),
    ("leaky-relu", Function::LeakyRelu),
    ("elu", Function::Elu),
    ("relu6", Function::Relu6),
    ("hardswish", Function::Hardswish),
    ("sigmoid", Function::Sigmoid),
    ("tanh", Function::Tanh),
];

#[derive(Clone, Copy)]
pub struct Activation {
    name: &'static str,
    function: Function,
    slope: Option<f64>,
}

impl Activation {
    pub fn function(self) -> Function {
        self.function
    }

    /// The one that was given, if any.
    pub fn slope(self) -> Option<f64> {
        self.slope
    }
}

impl FromStr for Activation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (given, slope) = text.split_once(':').map_or((text, None), |(name, slope)| (name, Some(slope)));
        let known = NAMES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
        let (name, function) = known.with_context(|| format!("it is none of {}", NAMES.map(|it| it.0).join(", ")))?;
        ensure!(slope.is_none() || matches!(function, Function::LeakyRelu | Function::Elu), "{name} has no slope");
        let finite = |slope: &str| slope.parse().ok().filter(|slope: &f64| slope.is_finite());
        let slope =
            slope.map(|slope| finite(slope).context("a slope is a number, as in leaky-relu:0.1")).transpose()?;
        Ok(Self { name, function, slope })
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.slope.iter().try_for_each(|slope| write!(f, ":{slope}"))
    }
}

impl Serialize for Activation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

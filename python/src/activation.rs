//! An activation, as the operators take it and as the statistics list it.

use std::fmt;

use warpweft::Activation;

use crate::error::{Error, Result};
use crate::torch::stack::arguments;

/// The activations, by the numbers that `_activations.py` gives them.
const ACTIVATIONS: [Activation; 11] = {
    use Activation::*;
    [Identity, Relu, Silu, Gelu, LeakyRelu, Elu, Relu6, Hardswish, GeluTanh, Sigmoid, Tanh]
};

arguments! {
    /// An activation and its slope.
    pub struct Function {
        pub number: i64,
        pub slope: Option<f64>,
    }
}

impl Function {
    pub fn activation(&self) -> Result<Activation> {
        let unknown = || Error::Declined(format!("there is no activation {}", self.number));
        ACTIVATIONS.get(self.number as usize).copied().ok_or_else(unknown)
    }
}

/// What a plan does besides a convolution or a normalisation, and its bias.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Fused {
    pub has_scale: bool,
    pub has_residual: bool,
    pub activation: Activation,
}

/// Prints the end of a layer's description, as in `, fused with residual + Relu`, or nothing.
impl fmt::Display for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { has_scale, has_residual, activation } = self;
        let name = format!("{activation:?}");
        let terms = [(has_scale, "scale"), (has_residual, "residual"), (activation != Activation::Identity, &name)];
        let terms = Vec::from_iter(terms.into_iter().filter_map(|(is_fused, term)| is_fused.then_some(term)));
        if terms.is_empty() { Ok(()) } else { write!(f, ", fused with {}", terms.join(" + ")) }
    }
}

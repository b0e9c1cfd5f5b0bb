//! An activation, as the operators take it.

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
        number: i64,
        pub slope: Option<f64>,
    }
}

impl Function {
    pub fn activation(&self) -> Result<Activation> {
        let unknown = || Error::Declined(format!("there is no activation {}", self.number));
        ACTIVATIONS.get(self.number as usize).copied().ok_or_else(unknown)
    }
}

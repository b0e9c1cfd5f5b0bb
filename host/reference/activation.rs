//! The activations and their derivatives.

use std::f64::consts::{PI, SQRT_2};

use super::{Expected, Limits};
use crate::Activation;

impl Expected {
    /// This through an activation, with its default slope if it has one.
    pub fn activated(self, activation: Activation) -> Self {
        self.activated_with_slope(activation, None)
    }

    /// This through an activation. Leaky ReLU and ELU have this `slope` just below zero, or else their default.
    pub fn activated_with_slope(self, activation: Activation, slope: Option<f64>) -> Self {
        let (x, slope) = (self.value, slope_of(activation, slope));
        let steepest = match activation {
            Activation::Identity => return self,
            Activation::Relu if x >= 0.0 || x.is_nan() => return self,
            Activation::Hardswish => 1.5,
            _ => slope.abs().max(1.13),
        };
        let value = value_and_derivative(activation, slope, x).0;
        // Only the sigmoid is not small where its argument is, so its own error is not within that of the argument.
        let own = if activation == Activation::Sigmoid { Limits::of(self.dtype).arithmetic * value } else { 0.0 };
        Self { value, slack: self.slack * steepest + own, ..self }
    }

    /// The gradient of this, the input of an activation whose output has this `gradient`. Where the input may lie on
    /// either side of a kink, so may the derivative.
    pub fn activation_gradient(self, activation: Activation, slope: Option<f64>, gradient: f64) -> Self {
        let slope = slope_of(activation, slope);
        let derivative = |x: f64| value_and_derivative(activation, slope, x).1;
        let exact = derivative(self.value);
        let change = [-self.slack, self.slack].map(|error| (derivative(self.value + error) - exact).abs());
        let error = change[0].max(change[1]) + Limits::of(self.dtype).arithmetic * slope.abs().max(1.0);
        Self { value: if exact == 0.0 { 0.0 } else { exact * gradient }, slack: error * gradient.abs(), ..self }
    }

    /// This, the gradient of an activation's output, through the activation to its `input`. This may be rounded to its
    /// type on the way.
    pub fn through(self, activation: Activation, slope: Option<f64>, input: f64) -> Self {
        let input = Self { value: input, slack: 0.0, ..self };
        let derivative = input.activation_gradient(activation, slope, 1.0);
        let gradient = input.activation_gradient(activation, slope, self.value);
        Self { slack: gradient.slack + (derivative.value.abs() + derivative.slack) * self.bound(), ..gradient }
    }
}

fn slope_of(activation: Activation, slope: Option<f64>) -> f64 {
    match activation {
        Activation::LeakyRelu => slope.unwrap_or(0.01),
        Activation::Elu => slope.unwrap_or(1.0),
        _ => 0.0,
    }
}

fn value_and_derivative(activation: Activation, slope: f64, x: f64) -> (f64, f64) {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Relu | Activation::Relu6 if x <= 0.0 => (0.0, 0.0),
        Activation::Relu6 if x >= 6.0 => (6.0, 0.0),
        Activation::LeakyRelu if x <= 0.0 => (slope * x, slope),
        Activation::Elu if x <= 0.0 || x.is_nan() => (slope * x.exp_m1(), slope * x.exp()),
        Activation::Identity | Activation::Relu | Activation::Relu6 | Activation::LeakyRelu | Activation::Elu => {
            (x, 1.0)
        }
        Activation::Hardswish if x <= -3.0 => (x * 0.0, 0.0),
        Activation::Hardswish if x >= 3.0 => (x, 1.0),
        Activation::Hardswish => (x * (x + 3.0) / 6.0, (2.0 * x + 3.0) / 6.0),
        Activation::Silu => (x * sigmoid(x), sigmoid(x) * (1.0 + x * sigmoid(-x))),
        Activation::Gelu => {
            let distribution = 0.5 * libm::erfc(-x / SQRT_2);
            (x * distribution, distribution + x * (-0.5 * x * x).exp() / (2.0 * PI).sqrt())
        }
        Activation::GeluTanh => {
            // (1 + tanh(u)) / 2 is σ(2u), which does not cancel.
            let factor = 2.0 * (2.0 / PI).sqrt();
            let (u, du) = (factor * (x + 0.044715 * x.powi(3)), factor * (1.0 + 3.0 * 0.044715 * x * x));
            (x * sigmoid(u), sigmoid(u) * (1.0 + x * sigmoid(-u) * du))
        }
        Activation::Sigmoid => (sigmoid(x), sigmoid(x) * sigmoid(-x)),
        Activation::Tanh => (x.tanh(), x.cosh().powi(-2)),
        other => unreachable!("{other:?} has no reference"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_derivative_is_that_of_its_value() {
        use Activation::*;
        for activation in [Identity, Relu, Silu, Gelu, LeakyRelu, Elu, Relu6, Hardswish, GeluTanh, Sigmoid, Tanh] {
            let at = |x: f64| value_and_derivative(activation, 0.3, x);
            for x in (-80..80).map(|step| (f64::from(step) + 0.5) / 10.0) {
                assert!(((at(x + 1e-5).0 - at(x - 1e-5).0) / 2e-5 - at(x).1).abs() < 1e-8, "{activation:?} at {x}");
            }
        }
    }
}

//! `warpweft::norm` and its backward pass, which have an activation and a residual.
//!
//! A result that a call does not have is the undefined tensor, which Python sees as `None`.

use std::ffi::CStr;

use warpweft::{Activation, NormOperand, NormPass};

use super::call::{Call, Layer};
use super::layout::Order;
use crate::activation::Function;
use crate::error::Result;
use crate::torch::library::{CustomOperator, Operator};
use crate::torch::stack::arguments;
use crate::torch::tensor::Tensor;

arguments! {
    /// The arguments that both operators start with.
    pub struct Shared {
        input: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        running_mean: Option<Tensor>,
        running_variance: Option<Tensor>,
        groups: Option<i64>,
        training: bool,
        epsilon: f64,
        function: Function,
        channels_last: bool,
    }
}

impl Shared {
    fn call(&self, pass: NormPass) -> Result<Call<'_>> {
        let &Self { ref input, groups, training, epsilon, ref function, .. } = self;
        let [weight, bias, running @ ..] =
            [&self.weight, &self.bias, &self.running_mean, &self.running_variance].map(Option::as_ref);
        let order = Order::packed(input.shape().len(), self.channels_last);
        let is_training = training || groups.is_some();
        Call::new(Layer { input, weight, bias, running, groups, is_training, epsilon, order }, pass)?
            .activated(function)
    }
}

arguments! {
    pub struct Forward {
        shared: Shared,
        momentum: f64,
        residual: Option<Tensor>,
        residual_last: bool,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Forward {
    const SCHEMA: &CStr = c"norm(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, \
        Tensor(b!)? running_var, int? groups, bool training, float eps, int activation, float? slope, \
        bool channels_last, float momentum, Tensor? residual, bool residual_last) -> (Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Forward {
    const NAME: &CStr = c"norm";
    type Results = [Tensor; 3];

    fn run(&self) -> Result<[Tensor; 3]> {
        let mut call = self.shared.call(NormPass::Forward)?;
        let results = call.fused_results(self.residual.as_ref(), self.residual_last, self.momentum)?;
        // SAFETY: the call has checked or made each tensor, and the schema lets it write the running statistics.
        unsafe { call.run() }.map(|()| results)
    }
}

arguments! {
    pub struct Backward {
        shared: Shared,
        gradient: Tensor,
        mean: Tensor,
        inverse_deviation: Tensor,
        /// If an activation follows a residual: the output if that is ReLU, and otherwise the residual.
        output_or_residual: Option<Tensor>,
    }
}

// SAFETY: the schema lists the fields, in order.
unsafe impl CustomOperator for Backward {
    const SCHEMA: &CStr = c"norm_backward(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
        Tensor? running_var, int? groups, bool training, float eps, int activation, float? slope, bool channels_last, \
        Tensor gradient, Tensor mean, Tensor inverse_deviation, Tensor? output_or_residual) \
        -> (Tensor, Tensor, Tensor, Tensor)";
}

// SAFETY: the schema above has these types.
unsafe impl Operator for Backward {
    const NAME: &CStr = c"norm_backward";
    type Results = [Tensor; 4];

    fn run(&self) -> Result<[Tensor; 4]> {
        let (shared, extra) = (&self.shared, self.output_or_residual.as_ref());
        let mut call = shared.call(NormPass::Backward)?;
        call.take_statistics([&self.mean, &self.inverse_deviation].map(Some))?;
        let wanted = [&shared.weight, &shared.bias].map(Option::is_some);
        let (of_input, [of_weight, of_bias]) = call.gradients(&self.gradient, wanted)?;
        let of_residual = extra.map(|_| call.result()).transpose()?;
        if let Some(of_residual) = &of_residual {
            call.fused.has_residual = true;
            (call.norm, call.operands.residual_gradient) = (call.norm.residual(), of_residual.address());
            match shared.function.activation()? {
                Activation::Relu => call.operands.output = call.read(NormOperand::Output, extra)?,
                _ => call.operands.residual = call.read(NormOperand::Residual, extra)?,
            }
        }
        let gradients =
            [Some(of_input), of_weight, of_bias, of_residual].map(|it| it.unwrap_or_else(Tensor::undefined));
        // SAFETY: the call has checked or made each tensor, and the gradients are new.
        unsafe { call.run() }.map(|()| gradients)
    }
}

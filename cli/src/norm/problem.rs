//! A normalisation as the flags describe it, and its part of the report.

use serde::Serialize;
use warpweft::{Norm, NormOperand, NormPass, NormPlan};

use super::flags::{Flags, Pass};
use super::producer::Producer;
use crate::activation::Activation;
use crate::options::spelling;
use crate::report::{Facts, Rows};
use crate::tensor::Shape;
use crate::timing::Work;

#[derive(Clone, Serialize)]
pub struct Problem {
    #[serde(skip)]
    pub norm: Norm,
    pass: Pass,
    pub convolution: Option<Producer>,
    pub input: Shape,
    pub groups: Option<usize>,
    pub inference: bool,
    weight: bool,
    bias: bool,
    pub activation: Option<Activation>,
    residual: bool,
    residual_last: bool,
    pub epsilon: f64,
    pub momentum: f64,
    dtype: String,
    layout: String,
}

impl Problem {
    /// The `input` is that of any `convolution`.
    pub fn new(flags: &Flags, input: &Shape, convolution: Option<Producer>) -> Self {
        let input = &convolution.as_ref().map_or(input, |it| &it.output).clone();
        let &Flags { pass, groups, inference, activation, residual_last, epsilon, momentum, .. } = flags;
        let [weight, bias, residual] = [&flags.weight, &flags.bias, &flags.residual].map(Option::is_some);
        let mut norm = groups.map_or_else(|| Norm::batch(&input[..]), |groups| Norm::group(&input[..], groups));
        norm = norm.layout(flags.layout.into()).activation(activation.map(|it| it.function()).unwrap_or_default());
        norm = if inference { norm.inference() } else { norm };
        norm = if residual { norm.residual() } else { norm };
        norm = if residual_last { norm.residual_last() } else { norm };
        let (input, dtype, layout) = (input.clone(), spelling(flags.options.dtype), spelling(flags.layout));
        Self {
            norm,
            pass,
            convolution,
            input,
            groups,
            inference,
            weight,
            bias,
            activation,
            residual,
            residual_last,
            epsilon,
            momentum,
            dtype,
            layout,
        }
    }

    pub fn pass(&self) -> NormPass {
        if self.pass == Pass::Forward { NormPass::Forward } else { NormPass::Backward }
    }

    /// Whether the pass of this `plan` computes the residual's gradient.
    pub fn has_residual_gradient<T, V>(&self, plan: &NormPlan<T, V>) -> bool {
        self.pass == Pass::Backward && (plan.uses(NormOperand::Output) || plan.uses(NormOperand::Residual))
    }

    /// Each tensor of the input's shape moves once. The few operations on each element are counted as two.
    pub fn work<T, V>(&self, plan: &NormPlan<T, V>) -> Work {
        use NormOperand::*;
        let used = [Input, Output, Residual, OutputGradient, InputGradient].into_iter().filter(|&it| plan.uses(it));
        let (tensors, elements) = (used.count() + usize::from(self.has_residual_gradient(plan)), self.input.elements());
        let Work { flops, bytes } =
            self.convolution.as_ref().map_or(Work { flops: 0.0, bytes: 0.0 }, |it| it.work(plan.dtype().size()));
        Work {
            flops: flops + 2.0 * elements as f64,
            bytes: bytes + (tensors * plan.dtype().size()) as f64 * elements as f64,
        }
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let (Self { input, dtype, layout, .. }, pass) = (self, spelling(self.pass));
        let kind =
            self.groups.map_or("batch normalisation".into(), |groups| format!("normalisation in {groups} groups"));
        rows.add("problem", format_args!("{kind} of {input}, {pass} pass, {dtype}, {layout}"));
        if let Some(Producer { layer, .. }) = &self.convolution {
            rows.add(
                "",
                format_args!(
                    "after {} * {}, stride {}, padding {}",
                    layer.input, layer.filter, layer.stride, layer.padding
                ),
            );
        }
        let activation = self.activation.map(|it| it.to_string());
        let terms = [
            self.inference.then_some("inference"),
            self.weight.then_some("weight"),
            self.bias.then_some("bias"),
            (self.residual && !self.residual_last).then_some("residual"),
            activation.as_deref(),
            self.residual_last.then_some("residual"),
        ];
        rows.add("", terms.into_iter().flatten().collect::<Vec<_>>().join(", "));
    }
}

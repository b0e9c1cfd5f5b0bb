//! A legal convolution's sizes, as the report gives them, and what follows from them.

use anyhow::Result;
use serde::Serialize;
use warpweft::{Conv, DType, Operand};

use super::flags::{Flags, Padding, Pass};
use crate::options::spelling;
use crate::report::{Facts, Rows};
use crate::require;
use crate::tensor::Shape;
use crate::timing::Work;

#[derive(Serialize)]
pub struct Problem {
    pass: Pass,
    input: Shape,
    filter: Shape,
    pub output: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: usize,
    transposed: bool,
    output_padding: Shape,
    bias: bool,
    activation: Option<String>,
    layout: String,
    dtype: String,
    #[serde(skip)]
    element_bytes: usize,
}

impl Problem {
    pub fn new(flags: &Flags, conv: &Conv, bias: Option<&Shape>, dtype: DType) -> Result<Self> {
        let shape = |operand| conv.shape_of(operand).map(Shape);
        let (input, filter, output) = (shape(Operand::Input)?, shape(Operand::Filter)?, shape(Operand::Output)?);
        if let Some(bias) = bias {
            // Axes of size 1 are let through, as a bias is often saved in the shape that broadcasts.
            let is_vector = bias.iter().filter(|&&size| size != 1).count() <= 1;
            require!(
                is_vector && bias.elements() == output[1],
                "the bias has the shape {bias}, but must be a vector of {}, one for each output channel",
                output[1]
            );
        }
        Ok(Self {
            pass: flags.pass,
            input,
            filter,
            output,
            stride: flags.stride.clone(),
            padding: flags.padding.clone(),
            dilation: flags.dilation.clone(),
            groups: flags.groups,
            transposed: flags.transposed,
            output_padding: flags.output_padding.clone(),
            bias: bias.is_some(),
            activation: flags.activation.map(spelling),
            layout: spelling(flags.layout),
            dtype: spelling(flags.options.dtype),
            element_bytes: dtype.size(),
        })
    }

    /// The shape of what the pass computes.
    pub fn result(&self) -> &Shape {
        match self.pass {
            Pass::Forward => &self.output,
            Pass::Data => &self.input,
            Pass::Filter => &self.filter,
        }
    }

    /// The tensor that has one window of the filter for each of its elements.
    fn windows(&self) -> &Shape {
        if self.transposed { &self.input } else { &self.output }
    }

    /// The size of all of its tensors together.
    pub fn bytes(&self) -> usize {
        let bias = if self.bias { self.output[1] } else { 0 };
        let elements = [&self.input, &self.filter, &self.output].map(Shape::elements);
        elements.into_iter().fold(bias, usize::saturating_add).saturating_mul(self.element_bytes)
    }

    /// Every pass has the same products. Those with padding count, as they do in other libraries' figures.
    pub fn work(&self) -> Work {
        let (windows, terms) = (self.windows().elements(), self.filter[1..].iter().product::<usize>());
        let bytes = if self.result().elements() == 0 { 0 } else { self.bytes() };
        Work { flops: 2.0 * windows as f64 * terms as f64, bytes: bytes as f64 }
    }

    /// What the reference spends on one element of the result, in products.
    pub fn reference_cost(&self) -> usize {
        /// Finding the pixel under a tap takes several divisions.
        const LOCATING: usize = 8;
        let (located, terms_at_each) = match (self.pass, self.transposed) {
            (Pass::Forward, false) | (Pass::Data, true) => (&self.filter, self.filter[1]),
            (Pass::Forward, true) | (Pass::Data, false) => (&self.filter, self.filter[0] / self.groups),
            (Pass::Filter, _) => (self.windows(), self.input[0]),
        };
        located[2..].iter().copied().fold(terms_at_each + LOCATING, usize::saturating_mul)
    }

    /// The channel of the output with this logical index.
    pub fn channel_of(&self, index: usize) -> usize {
        index / self.output[2..].iter().product::<usize>() % self.output[1]
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { input, filter, output, stride, padding, dilation, groups, layout, dtype, .. } = self;
        let pass = match self.pass {
            Pass::Forward => "",
            Pass::Data => "the input's gradient of ",
            Pass::Filter => "the filter's gradient of ",
        };
        rows.add("problem", format_args!("{pass}{input} * {filter} -> {output}, {dtype}, {layout}"));
        let transposed = self.transposed.then(|| format!("transposed, output padding {}", self.output_padding));
        let geometry = format!("stride {stride}, padding {padding}, dilation {dilation}, groups {groups}");
        let parts =
            [Some(geometry.as_str()), transposed.as_deref(), self.bias.then_some("bias"), self.activation.as_deref()];
        rows.add("", parts.into_iter().flatten().collect::<Vec<_>>().join(", "));
    }
}

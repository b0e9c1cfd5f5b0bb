//! One pass of a legal layer, as the report gives it, and what follows from its sizes.

use anyhow::Result;
use serde::Serialize;
use warpweft::{Conv, Operand};

use super::dtypes::{Dtypes, Quantization};
use super::flags::{Method, Pass};
use super::layer::Layer;
use crate::activation::Activation;
use crate::options::{Options, spelling};
use crate::report::{Facts, Rows};
use crate::require;
use crate::tensor::Shape;
use crate::timing::Work;

#[derive(Clone, Serialize)]
pub struct Problem {
    pub pass: Pass,
    #[serde(flatten)]
    pub layer: Layer,
    /// The activation that a data gradient goes on through.
    pub through: Option<Activation>,
    pub output: Shape,
    layout: String,
    dtype: String,
    out_dtype: String,
    scale_dtype: Option<String>,
    bias_dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    filter_dtype: Option<String>,
    #[serde(flatten)]
    quantization: Option<Quantization>,
    #[serde(skip)]
    pub dtypes: Dtypes,
    #[serde(skip)]
    pub conv: Conv,
}

impl Problem {
    /// Only the forward pass has the layer's epilogue.
    pub fn new(layer: &Layer, pass: Pass, method: &Method, options: &Options, dtypes: Dtypes) -> Result<Self> {
        let layer = if pass == Pass::Forward { layer.clone() } else { layer.without_epilogue() };
        let Quantization { input_zero_point, filter_zero_point, output_zero_point, .. } =
            dtypes.quantization.unwrap_or(Quantization::NONE);
        let conv =
            if dtypes.filter == dtypes.operands { layer.conv() } else { layer.conv().filter_dtype(dtypes.filter) };
        let conv = conv
            .zero_point(Operand::Input, input_zero_point)
            .zero_point(Operand::Filter, filter_zero_point)
            .zero_point(Operand::Output, output_zero_point);
        Ok(Self {
            pass,
            through: None,
            output: layer.output()?,
            layout: spelling(method.layout),
            dtype: spelling(options.dtype),
            out_dtype: dtypes.result.to_string(),
            scale_dtype: layer.scale.then(|| dtypes.scale.to_string()),
            bias_dtype: layer.bias.then(|| dtypes.bias.to_string()),
            filter_dtype: dtypes.quantization.map(|_| dtypes.filter.to_string()),
            quantization: dtypes.quantization,
            dtypes,
            conv: method.constrain(conv, options),
            layer,
        })
    }

    /// The same data gradient, on through any activation.
    pub fn through(self, through: Option<Activation>) -> Result<Self> {
        let Dtypes { operands, result, .. } = self.dtypes;
        require!(through.is_none() || result == operands, "--through gives a result of {operands}, not of {result}");
        Ok(Self { through, ..self })
    }

    /// The pass, unless it is the bias's, which is no convolution.
    pub fn convolution_pass(&self) -> Option<warpweft::Pass> {
        match self.pass {
            Pass::Forward => Some(warpweft::Pass::Forward),
            Pass::Data => Some(warpweft::Pass::Data),
            Pass::Filter => Some(warpweft::Pass::Filter),
            Pass::Bias => None,
        }
    }

    /// The shape of what the pass computes.
    pub fn result(&self) -> Shape {
        match self.pass {
            Pass::Forward => self.output.clone(),
            Pass::Data => self.layer.input.clone(),
            Pass::Filter => self.layer.filter.clone(),
            Pass::Bias => Shape(vec![self.output[1]]),
        }
    }

    /// The tensor that has one window of the filter for each of its elements.
    fn windows(&self) -> &Shape {
        if self.layer.transposed { &self.layer.input } else { &self.output }
    }

    /// The size of all of its tensors together.
    pub fn bytes(&self) -> usize {
        let (layer, dtypes, is_bias) = (&self.layer, self.dtypes, self.pass == Pass::Bias);
        let written_by = |pass| if self.pass == pass { dtypes.result } else { dtypes.operands };
        let tensors = [
            (!is_bias, layer.input.elements(), written_by(Pass::Data)),
            (!is_bias, layer.filter.elements(), written_by(Pass::Filter)),
            (true, self.output.elements(), written_by(Pass::Forward)),
            (self.through.is_some(), layer.input.elements(), dtypes.operands),
            (is_bias, self.output[1], dtypes.result),
            (layer.residual, self.output.elements(), dtypes.result),
            (layer.scale, self.output[1], dtypes.scale),
            (layer.bias, layer.bias_len(&self.output), dtypes.bias),
        ];
        let used = tensors.into_iter().filter(|&(is_used, ..)| is_used);
        used.map(|(_, elements, dtype)| elements.saturating_mul(dtype.size())).fold(0, usize::saturating_add)
    }

    /// Every pass but the bias's has the same products. Those with padding count, as in other libraries' figures.
    pub fn work(&self) -> Work {
        let terms = self.layer.filter[1..].iter().product::<usize>();
        let flops = match self.pass {
            Pass::Bias => self.output.elements() as f64,
            _ => 2.0 * self.windows().elements() as f64 * terms as f64,
        };
        Work { flops, bytes: if self.result().elements() == 0 { 0.0 } else { self.bytes() as f64 } }
    }

    /// [`Self::work`], less the pixels that no window covers, as where a 1×1 filter has a stride. They need not be read.
    pub fn least_work(&self) -> Work {
        let (work, layer) = (self.work(), &self.layer);
        let (covered, readers) = match layer.transposed {
            false => (&layer.input, [Pass::Forward, Pass::Filter]),
            true => (&self.output, [Pass::Data, Pass::Filter]),
        };
        let share =
            |axis: usize| (self.windows()[axis] as f64 * layer.filter[axis] as f64 / covered[axis] as f64).min(1.0);
        let unread = 1.0 - (2..covered.len()).map(share).product::<f64>();
        let spared = if readers.contains(&self.pass) { unread * covered.elements() as f64 } else { 0.0 };
        Work { bytes: (work.bytes - spared * self.dtypes.operands.size() as f64).max(0.0), ..work }
    }

    /// What the reference spends on one element of the result, in products.
    pub fn reference_cost(&self) -> usize {
        /// Finding the pixel under a tap takes several divisions.
        const LOCATING: usize = 8;
        let Layer { input, filter, groups, transposed, .. } = &self.layer;
        let (located, terms_at_each) = match (self.pass, transposed) {
            (Pass::Forward, false) | (Pass::Data, true) => (filter, filter[1] + LOCATING),
            (Pass::Forward, true) | (Pass::Data, false) => (filter, filter[0] / groups + LOCATING),
            (Pass::Filter, _) => (self.windows(), input[0] + LOCATING),
            (Pass::Bias, _) => (&self.output, input[0]),
        };
        located[2..].iter().copied().fold(terms_at_each, usize::saturating_mul)
    }

    /// The plane of the output with this logical index, counted over images and channels.
    pub fn plane_of(&self, index: usize) -> usize {
        index / self.output[2..].iter().product::<usize>()
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { layer, output, layout, dtype, dtypes, .. } = self;
        let Layer { input, filter, stride, padding, dilation, groups, .. } = layer;
        let pass = match self.pass {
            Pass::Forward => "",
            Pass::Data => "the input's gradient of ",
            Pass::Filter => "the filter's gradient of ",
            Pass::Bias => "the bias's gradient of ",
        };
        let wider = [
            (dtypes.filter != dtypes.operands, "filter", dtypes.filter),
            (dtypes.result != dtypes.operands, "result", dtypes.result),
            (layer.scale && dtypes.scale != dtypes.result, "scale", dtypes.scale),
            (layer.bias && dtypes.bias != dtypes.result, "bias", dtypes.bias),
        ];
        let wider = wider.into_iter().filter(|&(differs, ..)| differs);
        let wider: String = wider.map(|(_, tensor, dtype)| format!(", {dtype} {tensor}")).collect();
        rows.add("problem", format_args!("{pass}{input} * {filter} -> {output}, {dtype}{wider}, {layout}"));
        let transposed = layer.transposed.then(|| format!("transposed, output padding {}", layer.output_padding));
        let mode = layer.unusual_padding_mode().map(|mode| mode + " ").unwrap_or_default();
        let geometry = format!("stride {stride}, {mode}padding {padding}, dilation {dilation}, groups {groups}");
        let quantization = self.quantization.filter(|&it| it != Quantization::NONE).map(|it| {
            let Quantization { input_zero_point: x, filter_zero_point: w, output_zero_point: y, output_scale } = it;
            format!("zero points {x}, {w} and {y}, output scale {output_scale}")
        });
        let parts = [geometry]
            .into_iter()
            .chain(transposed)
            .chain(quantization)
            .chain(layer.epilogue())
            .chain(self.through.map(|it| format!("through {it}")));
        rows.add("", parts.collect::<Vec<_>>().join(", "));
    }
}

//! A causal convolution whose operands' shapes agree, and its part of the report.

use anyhow::Result;
use serde::Serialize;
use warpweft::reference::CausalConvolution;
use warpweft::{CausalConv, CausalOperand, CausalPass};

use super::flags::{Activation, Flags, Pass};
use crate::options::spelling;
use crate::report::{Facts, Rows};
use crate::tensor::Shape;
use crate::timing::Work;
use crate::{Usage, require};

#[derive(Clone, Serialize)]
pub struct Problem {
    #[serde(skip)]
    pub conv: CausalConv,
    pass: Pass,
    pub input: Shape,
    pub width: usize,
    dilation: usize,
    sequences: usize,
    bias: bool,
    /// Its shape, if there is one.
    pub state: Option<Shape>,
    activation: Option<Activation>,
    dtype: String,
    layout: String,
    input_strides: Shape,
}

impl Problem {
    pub fn new(flags: &Flags, input: &Shape, filter: &Shape) -> Result<Self> {
        let three = |shape: &Shape, flag: &str| {
            <[usize; 3]>::try_from(&shape[..]).map_err(|_| Usage(format!("{flag} is {shape}, but must have 3 axes")))
        };
        let sizes @ [batch, channels, length] = three(input, "--input")?;
        let width = filter.last().copied().unwrap_or(0);
        require!(
            filter[..] == [channels, width] || filter[..] == [channels, 1, width],
            "--filter is {filter}, but must be {channels}xWIDTH, as the input has {channels} channels"
        );
        let mut conv = CausalConv::new(sizes, width).dilation(flags.dilation).layout(flags.layout.into());
        conv = conv.workspace_limit(flags.options.workspace_limit);
        if flags.activation == Some(Activation::Silu) {
            conv = conv.activation(warpweft::Activation::Silu);
        }
        let packed = flags.offsets.len().checked_sub(1);
        if let Some(sequences) = packed {
            conv = conv.packed(sequences);
            // The kernels take any offsets, but only the reference's rule makes the result definite.
            CausalConvolution::<f32>::new(
                &CausalConv::new([1, 0, length], 1).packed(sequences),
                &[],
                &[],
                &flags.offsets,
            )?;
        }
        let sequences = packed.unwrap_or(batch);
        if flags.state.is_some() {
            conv = conv.states(sequences);
        }
        if let Some(strides) = &flags.input_strides {
            conv = conv.memory_strides(CausalOperand::InputGradient, conv.strides_of(CausalOperand::Input)?);
            conv = conv.memory_strides(CausalOperand::Input, three(strides, "--input-strides")?);
        }
        let state = Shape(conv.shape_of(CausalOperand::State)?.into());
        Ok(Self {
            conv,
            pass: flags.pass,
            input: input.clone(),
            width,
            dilation: flags.dilation,
            sequences,
            bias: flags.bias.is_some(),
            state: flags.state.is_some().then_some(state),
            activation: flags.activation,
            dtype: spelling(flags.options.dtype),
            layout: spelling(flags.layout),
            input_strides: Shape(conv.strides_of(CausalOperand::Input)?.into()),
        })
    }

    pub fn pass(&self) -> CausalPass {
        if self.pass == Pass::Forward { CausalPass::Forward } else { CausalPass::Backward }
    }

    /// The backward pass has twice the products, and moves one more of each tensor.
    pub fn work(&self, element_bytes: usize) -> Work {
        let (elements, passes) = (self.input.elements() as f64, if self.pass == Pass::Forward { 1.0 } else { 2.0 });
        let states = self.state.as_ref().map_or(0, Shape::elements) as f64;
        let weights = self.input[1] as f64 * (self.width + usize::from(self.bias)) as f64;
        let bytes = ((passes + 1.0) * (elements + states) + passes * weights) * element_bytes as f64;
        Work { flops: 2.0 * passes * elements * self.width as f64, bytes }
    }
}

impl Facts for Problem {
    fn add_to(&self, rows: &mut Rows) {
        let Self { input, width, dilation, sequences, dtype, layout, input_strides, .. } = self;
        let pass = spelling(self.pass);
        rows.add("problem", format_args!("causal {pass} pass of {input}, width {width}, {dtype}, {layout}"));
        let geometry = format!("dilation {dilation}, {sequences} sequences, input strides {input_strides}");
        let terms = [(self.bias, "bias"), (self.state.is_some(), "states"), (self.activation.is_some(), "silu")];
        let terms = terms.into_iter().filter_map(|(has, name)| has.then_some(name));
        rows.add("", [geometry.as_str()].into_iter().chain(terms).collect::<Vec<_>>().join(", "));
    }
}

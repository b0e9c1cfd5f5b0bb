//! The convolution that `--filter` puts before a normalisation.

use anyhow::Result;
use serde::Serialize;
use warpweft::reference::Convolution;
use warpweft::{Buffer, Conv, ConvEpilogue, ConvNormPlan, Element, NormExtras, Operand, Pass, Stream};

use super::flags::Flags;
use crate::conv::layer::Layer;
use crate::tensor::{Shape, Tensor};
use crate::timing::Work;
use crate::transfer;
use crate::trial::{Named, Output};

/// Its part of the report.
#[derive(Clone, Serialize)]
pub struct Producer {
    #[serde(flatten)]
    pub layer: Layer,
    #[serde(skip)]
    pub output: Shape,
    #[serde(skip)]
    pub conv: Conv,
}

impl Producer {
    pub fn new(flags: &Flags, input: &Shape, filter: &Shape) -> Result<Self> {
        let (layer, options) = (
            Layer { stride: flags.stride.clone(), padding: flags.padding.clone(), ..Layer::plain(input, filter) },
            &flags.options,
        );
        let conv = layer.conv().layout(flags.layout.into()).precision(options.precision());
        Ok(Self {
            output: Shape(conv.shape_of(Operand::Output)?),
            conv: conv.workspace_limit(options.workspace_limit),
            layer,
        })
    }

    /// Its products, and the bytes of its three tensors.
    pub fn work(&self, element_bytes: usize) -> Work {
        let (Layer { input, filter, .. }, outputs) = (&self.layer, self.output.elements() as f64);
        let elements = input.elements() as f64 + filter.elements() as f64 + outputs;
        Work { flops: 2.0 * outputs * self.terms() as f64, bytes: elements * element_bytes as f64 }
    }

    fn terms(&self) -> usize {
        self.layer.filter[1..].iter().product()
    }
}

/// The two operations, with the convolution's operands on the device.
pub struct Joined<'a, T: Element> {
    producer: &'a Producer,
    plan: ConvNormPlan<T, T::Sum>,
    algorithm: warpweft::Algorithm,
    given: [&'a Tensor<T>; 2],
    buffers: [Buffer<T>; 2],
}

impl<'a, T: Element> Joined<'a, T> {
    /// The input and the filter are `given`.
    pub fn new(
        producer: &'a Producer,
        candidate: &warpweft::ConvNormCandidate,
        given: [&'a Tensor<T>; 2],
        stream: &Stream,
    ) -> Result<Self> {
        let upload =
            |i: usize| transfer::upload(stream, given[i], &producer.conv.strides_of(Pass::Forward.operands()[i])?);
        let (plan, buffers) = (candidate.plan()?.typed_mixed()?, [upload(0)?, upload(1)?]);
        Ok(Self { producer, plan, algorithm: candidate.algorithm(), given, buffers })
    }

    /// The convolution's result, yet to be written and checked.
    pub fn result(&self, stream: &Stream) -> Result<Named<'a, T>> {
        let Producer { conv, output, .. } = self.producer;
        let sums = Convolution::new(conv, Pass::Forward, self.given.map(|it| &*it.values))?.computed_by(self.algorithm);
        let (strides, cost) = (conv.strides_of(Operand::Output)?, self.producer.terms().saturating_mul(10));
        Ok(Named("convolution", Output::new(stream, output, &strides, cost, move |index| sums.at(index))?))
    }

    pub fn run<'r>(
        &'r self,
        stream: &Stream,
        [convolved, output]: [&'r mut Buffer<T>; 2],
        extras: NormExtras<'r, T, T::Sum>,
    ) -> warpweft::Result<()> {
        self.plan.run(stream, &self.buffers[0], &self.buffers[1], (convolved, ConvEpilogue::new()), (output, extras))
    }

    /// The normalisation's input, which its reference needs beforehand. Every run gives the same bits.
    pub fn convolved(&self, stream: &Stream, extras: NormExtras<'_, T, T::Sum>) -> Result<Tensor<T>> {
        let Producer { conv, output, .. } = self.producer;
        let (mut convolved, mut normalized) = (stream.zeros(output.elements())?, stream.zeros(output.elements())?);
        self.run(stream, [&mut convolved, &mut normalized], extras)?;
        transfer::download(stream, &convolved, output.clone(), &conv.strides_of(Operand::Output)?)
    }
}

//! A Conv or ConvTranspose node, as a layer.

use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::node::Node;
use super::tensor::Tensor;
use crate::conv::layer::{Layer, Padding, PaddingMode};
use crate::tensor::Shape;

/// The layer, with no epilogue but the node's own bias, and its output's shape.
pub fn describe(node: Node, inputs: &[Option<Rc<Tensor>>]) -> Result<(Layer, Shape)> {
    let [Some(input), Some(filter), bias @ ..] = inputs else { bail!("its input or its filter is missing") };
    let (input, filter, transposed) = (input.shape.clone(), filter.shape.clone(), node.is("ConvTranspose"));
    ensure!(input.len() > 2 && input.len() == filter.len(), "its input is {input}, and its filter {filter}");
    let rank = input.len() - 2;
    let (stride, dilation) = (node.sizes_or("strides", 1, rank)?, node.sizes_or("dilations", 1, rank)?);
    let mut output_padding = node.sizes_or("output_padding", 0, rank)?;
    let mut before = node.sizes_or("pads", 0, 2 * rank)?;
    let mut after = before.split_off(rank);

    // Either attribute fixes the output's size, from which the padding follows.
    let (auto_pad, output_shape) = (node.text("auto_pad").unwrap_or_default(), node.sizes("output_shape")?);
    for axis in (0..rank).filter(|_| auto_pad.starts_with("SAME") || output_shape.is_some()) {
        let [size, taps, stride, dilation, extra] =
            [input[axis + 2], filter[axis + 2], stride[axis].max(1), dilation[axis], output_padding[axis]]
                .map(|it| it as i128);
        let window = (taps - 1) * dilation + 1;
        let total = if transposed {
            let given = output_shape.as_ref().and_then(|sizes| sizes.iter().nth_back(rank - 1 - axis));
            (size - 1) * stride + window + extra - given.map_or(size * stride, |&size| size as i128)
        } else {
            ((size - 1) / stride * stride + window - size).max(0)
        };
        let [padding, lacking] = [total, -total].map(|count| count.clamp(0, i32::MAX.into()) as usize);
        let (less, more) = (padding / 2, padding.div_ceil(2));
        (before[axis], after[axis]) = if auto_pad == "SAME_UPPER" { (less, more) } else { (more, less) };
        output_padding[axis] += lacking;
    }

    let [before, after] = [before, after].map(|side| side.into_iter().map(usize::cast_signed).collect());
    let layer = Layer {
        input,
        filter,
        stride: Shape(stride),
        padding: Padding::Explicit { before, after },
        padding_mode: PaddingMode::Zeros,
        dilation: Shape(dilation),
        groups: node.int("group").map_or(1, |groups| groups.max(0) as usize),
        transposed,
        output_padding: Shape(output_padding),
        bias: matches!(bias, [Some(_)]),
        scale: false,
        bias_per_image: false,
        residual: false,
        residual_last: false,
        activation: None,
    };
    let output = Shape(layer.conv().shape_of(warpweft::Operand::Output)?);
    Ok((layer, output))
}

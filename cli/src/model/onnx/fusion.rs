//! The nodes after a convolution that its epilogue could do: a bias, a residual, and then an activation. Also a Pad
//! node before it.
//!
//! A node fuses only if nothing else reads the tensor that would then never be written.

use std::collections::{HashMap, HashSet};

use rten_onnx::onnx::GraphProto;

use super::node::Node;
use super::{Values, pad};
use crate::activation::Activation;
use crate::conv::layer::Layer;

pub struct Consumers<'a> {
    /// The nodes that read each tensor. None stands for the graph's output.
    readers: HashMap<&'a str, Vec<Option<Node<'a>>>>,
    /// The Pad nodes, by their outputs.
    pads: HashMap<&'a str, Node<'a>>,
    /// The outputs of the sums that some convolution has taken.
    fused: HashSet<&'a str>,
    /// The tensors that depend on the graph's inputs.
    variable: HashSet<&'a str>,
    values: &'a Values,
}

impl<'a> Consumers<'a> {
    pub fn new(nodes: &[Node<'a>], graph: &'a GraphProto, values: &'a Values) -> Self {
        let mut readers = HashMap::<_, Vec<_>>::new();
        let mut variable: HashSet<_> = graph.input.iter().filter_map(|input| input.name.as_deref()).collect();
        graph
            .initializer
            .iter()
            .flat_map(|weight| &weight.name)
            .for_each(|weight| _ = variable.remove(weight.as_str()));
        for &node in nodes.iter().filter(|node| !node.is("Shape")) {
            if node.0.input.iter().any(|input| variable.contains(input.as_str())) {
                variable.extend(node.0.output.iter().map(String::as_str));
            }
            node.0.input.iter().for_each(|input| readers.entry(input.as_str()).or_default().push(Some(node)));
        }
        for output in graph.output.iter().filter_map(|output| output.name.as_deref()) {
            readers.entry(output).or_default().push(None);
        }
        let pads = nodes.iter().filter(|node| node.is("Pad")).map(|&node| (node.output(), node)).collect();
        Self { readers, pads, fused: HashSet::new(), variable, values }
    }

    /// Makes a Pad node before a convolution the padding of its `layer`, if it can be that.
    pub fn fuse_padding(&self, convolution: &Node<'a>, layer: &mut Layer) {
        let input = convolution.0.input.first().filter(|input| self.only_reader(input).is_some());
        if let Some(whole) = input.and_then(|input| pad::absorbed(*self.pads.get(input.as_str())?, layer, self.values))
        {
            *layer = whole;
        }
    }

    /// Adds to a convolution's `layer` all that follows its node and would fuse.
    pub fn fuse(&mut self, convolution: &Node<'a>, layer: &mut Layer) {
        let mut tensor = convolution.output();
        let Some(output) = self.shape(tensor) else { return };
        while let Some(node) = self.only_reader(tensor).filter(|node| !self.fused.contains(node.output())) {
            let other = node.0.input.iter().find(|&input| input != tensor).and_then(|other| self.shape(other));
            let is_bias = node.0.input.iter().any(|input| input != tensor && !self.variable.contains(input.as_str()))
                && other.is_some_and(|other| is_per_channel(other, output));
            match other {
                // In inference, it folds into the filter and the bias.
                _ if node.is("BatchNormalization") && !node.flag("training_mode", false) && !layer.residual => {
                    layer.bias = true;
                }
                _ if node.is("Add") && is_bias => layer.bias = true,
                Some(other) if node.is("Add") && other == output && !layer.residual => layer.residual = true,
                _ if node.is("Identity") => {}
                _ => break,
            }
            self.fused.insert(node.output());
            tensor = node.output();
        }
        layer.activation = self.activation(tensor);
    }

    /// The activation that is all that reads `tensor`, as one node or spelt out.
    fn activation(&self, tensor: &str) -> Option<Activation> {
        match self.readers.get(tensor)?[..] {
            [Some(node)] if node.is("Relu") => Some(Activation::Relu),
            [Some(node)] if node.is("Gelu") && node.text("approximate") != Some("tanh") => Some(Activation::Gelu),
            [Some(node)] if node.is("Swish") && node.attribute("alpha").is_none_or(|it| it.f == Some(1.0)) => {
                Some(Activation::Silu)
            }
            [Some(first), Some(second)] => self.gated(first, second).or_else(|| self.gated(second, first)),
            _ => None,
        }
    }

    /// Recognises x · sigmoid(x) and x · (1 + erf(x / √2)) / 2, given the two readers of x.
    fn gated(&self, gate: Node, product: Node) -> Option<Activation> {
        let next = |node: Node, operator| self.only_reader(node.output()).filter(|next| next.is(operator));
        let (activation, factor) = match gate.is("Sigmoid") {
            true => (Activation::Silu, gate),
            false => (Activation::Gelu, next(next(gate, "Erf")?, "Add")?),
        };
        // GELU's half is applied to either factor, or to their product.
        let products = |node: Node| [next(node, "Mul"), next(node, "Mul").and_then(|node| next(node, "Mul"))];
        let meeting = [Some(product), next(product, "Mul")].map(|node| node.map(Node::output));
        let depth = if activation == Activation::Silu { 1 } else { 2 };
        let meets =
            products(factor)[..depth].iter().flatten().any(|node| meeting[..depth].contains(&Some(node.output())));
        (product.is("Mul") && meets).then_some(activation)
    }

    fn only_reader(&self, tensor: &str) -> Option<Node<'a>> {
        if let [reader] = self.readers.get(tensor)?[..] { reader } else { None }
    }

    fn shape(&self, tensor: &str) -> Option<&'a [usize]> {
        Some(&self.values.get(tensor)?.as_ref().ok()?.shape)
    }
}

/// Whether a tensor of this `shape` broadcasts to `output` as one value for each channel.
fn is_per_channel(shape: &[usize], output: &[usize]) -> bool {
    let channel_axis = output.len() - 2;
    let wanted = |axis| if axis == channel_axis { output[1] } else { 1 };
    (channel_axis + 1..=output.len()).contains(&shape.len())
        && shape.iter().rev().enumerate().all(|(axis, &size)| size == wanted(axis))
}

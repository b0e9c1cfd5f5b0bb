//! The convolutions of an ONNX model.
//!
//! Exporters often store no shapes but the inputs', so the graph is walked in order, and each node's [`shapes`] are
//! inferred. Many depend on small tensors that the graph computes from other shapes, which are [`constants`] here. Where
//! a shape cannot be found, the cause is passed on to all that needs it. Weights' values are never needed.

mod constants;
mod functions;
mod fusion;
mod inputs;
mod layer;
mod node;
mod pad;
mod shapes;
mod tensor;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rten_onnx::onnx::{GraphProto, ModelProto, NodeProto};

use self::functions::Functions;
use self::fusion::Consumers;
use self::inputs::Inputs;
use self::node::Node;
use self::tensor::Tensor;
use super::flags::InputShape;
use super::network::{Network, Skipped, printable};
use crate::conv::layer::Layer;
use crate::formats::input::{Kind, identify};

/// Convolutions that have no plan here.
const OTHER_CONVOLUTIONS: [&str; 6] =
    ["ConvInteger", "QLinearConv", "DeformConv", "FusedConv", "NhwcConv", "NhwcFusedConv"];

pub fn read(path: &Path, batch: Option<NonZeroUsize>, shapes: &[InputShape]) -> Result<Network> {
    const DAMAGED: &str = "it is not ONNX, or is truncated or damaged";
    let mut bytes = Vec::new();
    match identify(File::open(path)?)? {
        (Kind::Other, mut source) => source.read_to_end(&mut bytes)?,
        (Kind::Gzip | Kind::Tar, _) => bail!("it is a gzip or tar archive: unpack it first"),
        (Kind::Zip, _) => bail!("it is a zip archive, as a PyTorch .pt file is: unpack it, or use torch.onnx.export"),
        (Kind::Npy | Kind::Safetensors, _) => bail!("it holds tensors but no graph: use torch.onnx.export"),
    };
    let model = unless_it_panics(|| ModelProto::parse_buf(&bytes)).context(DAMAGED)?.context(DAMAGED)?;
    // A file that ends between two fields still parses. The operator sets follow the graph, and are required from IR 3 on.
    let is_whole = !model.opset_import.is_empty() || matches!(model.ir_version, Some(1 | 2));
    ensure!(is_whole, "{DAMAGED}: it names no operator set");
    let mut graph = model.graph.context("it is not ONNX, as it has no graph")?;
    unless_it_panics(|| Functions::read(&bytes)).context(DAMAGED)?.context(DAMAGED)?.inline(&mut graph)?;
    network(&graph, path.parent().unwrap_or(Path::new(".")), Inputs::bind(&graph, batch, shapes)?)
}

fn network(graph: &GraphProto, folder: &Path, inputs: Inputs) -> Result<Network> {
    let mut walk =
        Walk { folder, inputs: &inputs, values: inputs.values.clone(), nodes: Vec::new(), layers: Vec::new() };
    walk.graph(graph);

    let mut consumers = Consumers::new(&walk.nodes, graph, &walk.values);
    // Where two convolutions meet in a sum, the later one has the earlier one's result for its residual.
    for (node, layer) in walk.layers.iter_mut().rev() {
        if let Ok(layer) = layer {
            consumers.fuse_padding(node, layer);
            consumers.fuse(node, layer);
        }
    }
    let mut network = Network { notes: inputs.notes.clone(), ..Network::default() };
    let foreign: BTreeSet<_> =
        walk.nodes.iter().filter(|it| !it.is_standard()).map(|it| it.qualified_operator()).collect();
    if !foreign.is_empty() {
        let listed = printable(&Vec::from_iter(foreign).join(", "));
        network.notes.push(format!(
            "any convolutions within {listed} are not seen, as the model has no single definition of those"
        ));
    }
    for (node, layer) in walk.layers {
        match layer.and_then(|layer| inputs.with_batch(layer).map_err(|error| error.to_string().into())) {
            Ok(layer) => network.add(layer, node.name().into(), 1),
            Err(reason) => network.skipped.push(Skipped { name: node.name().into(), reason: reason.to_string() }),
        }
    }
    Ok(network)
}

/// The result of a call into the parser or the shapes' rules. Both panic on some illegal files, such as one with a stride
/// of 0. That is the file's fault, and is reported as such.
fn unless_it_panics<T>(call: impl FnOnce() -> T) -> Option<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    panic::set_hook(hook);
    result.ok()
}

/// Why something is unknown.
type Cause = Rc<str>;
/// Each tensor so far, by name.
type Values = HashMap<String, Result<Rc<Tensor>, Cause>>;

struct Walk<'a> {
    /// Where the files with the model's external tensors are.
    folder: &'a Path,
    inputs: &'a Inputs,
    values: Values,
    /// The nodes that run.
    nodes: Vec<Node<'a>>,
    layers: Vec<(Node<'a>, Result<Layer, Cause>)>,
}

impl<'a> Walk<'a> {
    fn graph(&mut self, graph: &'a GraphProto) {
        for stored in &graph.initializer {
            let tensor = Tensor::stored(stored, self.folder).map(Rc::new).map_err(|error| error.to_string().into());
            self.values.insert(stored.name.clone().unwrap_or_default(), tensor);
        }
        let declared: HashMap<_, _> =
            graph.value_info.iter().chain(&graph.output).filter_map(|it| Some((it.name.as_deref()?, it))).collect();
        for node in graph.node.iter().map(Node) {
            let outputs = self.node(node);
            for (index, name) in node.0.output.iter().enumerate() {
                let missing = || node.failure(&anyhow!("the shape of its output {index} is unknown"));
                let inferred = outputs.clone().and_then(|all| all.get(index).cloned().ok_or_else(missing));
                let declared = || Some(Rc::new(self.inputs.declared(declared.get(name.as_str())?)?));
                self.values.insert(name.clone(), inferred.or_else(|cause| declared().ok_or(cause)));
            }
            self.nodes.push(node);
        }
    }

    /// A node's first outputs. It notes the node if that is a convolution.
    fn node(&mut self, node: Node<'a>) -> Result<Vec<Rc<Tensor>>, Cause> {
        let inputs = self.lookup(node.0.input.iter());
        if node.is("Conv") || node.is("ConvTranspose") {
            let described =
                inputs.and_then(|inputs| layer::describe(node, &inputs).map_err(|error| node.failure(&error)));
            self.layers.push((node, described.clone().map(|(layer, _)| layer)));
            return Ok(vec![Rc::new(Tensor::of_shape(described?.1.0))]);
        }
        if node.is("If")
            && let Some([condition]) = inputs.iter().flatten().flatten().next().and_then(|it| it.values.as_deref())
            && let Some(branch) = node.graph(if *condition == 0.0 { "else_branch" } else { "then_branch" })
        {
            self.graph(branch);
            return Ok(self.lookup(branch.output.iter().flat_map(|it| &it.name))?.into_iter().flatten().collect());
        }
        self.skip(node.0, None);
        if inputs.is_err() && shapes::keeps_shape(node) {
            let first = self.lookup(node.0.input.iter().take(1))?.into_iter().flatten();
            return Ok(first.map(|data| Rc::new(Tensor::of_shape(data.shape.0.clone()))).collect());
        }
        let inputs = inputs?;
        let outputs = shapes::infer(node, &inputs, self.folder).map_err(|error| node.failure(&error))?;
        Ok(outputs.into_iter().map(Rc::new).collect())
    }

    /// The tensors with these names, where an empty name is an optional one that was left out.
    fn lookup<'n>(&self, names: impl Iterator<Item = &'n String>) -> Result<Vec<Option<Rc<Tensor>>>, Cause> {
        let find = |name: &String| {
            self.values.get(name).cloned().unwrap_or_else(|| Err(format!("no earlier node makes `{name}`").into()))
        };
        names.map(|name| (!name.is_empty()).then(|| find(name)).transpose()).collect()
    }

    /// Notes the convolutions in a node that cannot be planned: of another kind, or `within` a graph that is not walked.
    fn skip(&mut self, proto: &'a NodeProto, within: Option<Node<'a>>) {
        let node = Node(proto);
        let is_namesake = !node.is_standard() && matches!(node.operator(), "Conv" | "ConvTranspose");
        if is_namesake || OTHER_CONVOLUTIONS.contains(&node.operator()) {
            self.layers.push((node, Err(format!("{} is not supported", node.qualified_operator()).into())));
        } else if let Some(outer) = within.filter(|_| node.is("Conv") || node.is("ConvTranspose")) {
            self.layers
                .push((node, Err(outer.failure(&anyhow!("whether and how often its body runs depends on data")))));
        }
        for inner in proto.attribute.iter().flat_map(|attribute| &attribute.g).flat_map(|graph| &graph.node) {
            self.skip(inner, within.or(Some(node)));
        }
    }
}

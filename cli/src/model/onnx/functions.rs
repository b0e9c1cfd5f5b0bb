//! A model's own functions, whose calls are replaced by their bodies.
//!
//! `rten_onnx` skips functions, and the references by which their nodes take a call's attributes. So those few fields
//! are read here, with its decoder of protocol buffers.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use rten_onnx::onnx::{AttributeProto, GraphProto, NodeProto};
use rten_onnx::protobuf::{DecodeMessage, FieldValue, Fields, OwnedValues, ValueReader};

use super::node::Node;
use crate::model::network::printable;

/// How deep calls may nest. ONNX forbids recursion.
const MAX_DEPTH: usize = 64;
/// About the most memory that the copies of the bodies may take.
const MAX_EXPANDED: ByteSize = ByteSize::gib(1);

/// The numbers of fields in `onnx.proto`, after their messages' names.
const MODEL_FUNCTIONS: u64 = 25;
const FUNCTION_NAME: u64 = 1;
const FUNCTION_INPUTS: u64 = 4;
const FUNCTION_OUTPUTS: u64 = 5;
const FUNCTION_NODES: u64 = 7;
const FUNCTION_DOMAIN: u64 = 10;
const FUNCTION_DEFAULTS: u64 = 11;
const GRAPH_NODES: u64 = 1;
const NODE_ATTRIBUTES: u64 = 5;
const ATTRIBUTE_GRAPH: u64 = 6;
const ATTRIBUTE_REFERENCE: u64 = 21;

/// The functions by domain and name. None stands for several overloads, whose calls are left as they are.
pub struct Functions(HashMap<[String; 2], Option<Function>>);

struct Function {
    inputs: Vec<String>,
    outputs: Vec<String>,
    /// The attributes that a call may leave out.
    defaults: Vec<AttributeProto>,
    nodes: Vec<NodeProto>,
    /// For each attribute of the nodes and of those within them, depth first, the call's attribute that it stands for.
    references: Vec<Option<String>>,
    /// About the memory that a copy takes.
    bytes: usize,
}

impl Functions {
    /// Those of an encoded model.
    pub fn read(model: &[u8]) -> Result<Self> {
        let mut functions = HashMap::new();
        for encoded in fields(model, MODEL_FUNCTIONS)? {
            let [domain, name] = [FUNCTION_DOMAIN, FUNCTION_NAME].map(|number| strings(&encoded, number));
            let key = [domain?, name?].map(|mut given| given.pop().unwrap_or_default());
            let function = Function::read(&encoded)?;
            functions.entry(key).and_modify(|overloaded| *overloaded = None).or_insert(Some(function));
        }
        Ok(Self(functions))
    }

    pub fn inline(&self, graph: &mut GraphProto) -> Result<()> {
        Inliner { functions: self, calls: 0, bytes: 0 }.graph(graph, 0)
    }
}

impl Function {
    fn read(encoded: &[u8]) -> Result<Self> {
        let mut references = Vec::new();
        fields(encoded, FUNCTION_NODES)?.iter().try_for_each(|node| list_references(node, &mut references))?;
        let nodes = messages(encoded, FUNCTION_NODES)?;
        Ok(Self {
            inputs: strings(encoded, FUNCTION_INPUTS)?,
            outputs: strings(encoded, FUNCTION_OUTPUTS)?,
            defaults: messages(encoded, FUNCTION_DEFAULTS)?,
            bytes: encoded.len() + (nodes.len() + references.len()) * size_of::<AttributeProto>(),
            nodes,
            references,
        })
    }
}

fn list_references(node: &[u8], references: &mut Vec<Option<String>>) -> Result<()> {
    for attribute in fields(node, NODE_ATTRIBUTES)? {
        references.push(strings(&attribute, ATTRIBUTE_REFERENCE)?.pop().filter(|name| !name.is_empty()));
        let graph = fields(&attribute, ATTRIBUTE_GRAPH)?.pop().unwrap_or_default();
        fields(&graph, GRAPH_NODES)?.iter().try_for_each(|inner| list_references(inner, references))?;
    }
    Ok(())
}

/// The contents of each field of a `message` that has this `number`.
fn fields(message: &[u8], number: u64) -> Result<Vec<Vec<u8>>> {
    let (mut reader, mut found) = (ValueReader::from_buf(message), Vec::new());
    let mut fields = Fields::new(&mut reader, None);
    while let Some(mut field) = fields.next()? {
        if field.number() == number {
            // The decoder allocates whatever a field claims.
            let fits = matches!(field.value(), FieldValue::Len(len) if len <= message.len() as u64);
            ensure!(fits, "a field of a function has no legal length");
            found.push(field.read_bytes()?);
        } else {
            field.skip()?;
        }
    }
    Ok(found)
}

fn strings(message: &[u8], number: u64) -> Result<Vec<String>> {
    fields(message, number)?.into_iter().map(|bytes| Ok(String::from_utf8(bytes)?)).collect()
}

fn messages<M: DecodeMessage<Types = OwnedValues>>(message: &[u8], number: u64) -> Result<Vec<M>> {
    fields(message, number)?.iter().map(|bytes| Ok(M::decode(ValueReader::from_buf(&bytes[..]))?)).collect()
}

struct Inliner<'a> {
    functions: &'a Functions,
    calls: usize,
    bytes: usize,
}

impl Inliner<'_> {
    fn graph(&mut self, graph: &mut GraphProto, depth: usize) -> Result<()> {
        std::mem::take(&mut graph.node).into_iter().try_for_each(|node| self.node(node, depth, &mut graph.node))
    }

    /// Appends a node to the `flat` ones or, if it is a call, what it stands for.
    fn node(&mut self, mut node: NodeProto, depth: usize, flat: &mut Vec<NodeProto>) -> Result<()> {
        let key = [&node.domain, &node.op_type].map(|part| part.clone().unwrap_or_default());
        let Some(Some(function)) = self.functions.0.get(&key) else {
            node.attribute.iter_mut().flat_map(|it| &mut it.g).try_for_each(|graph| self.graph(graph, depth))?;
            flat.push(node);
            return Ok(());
        };
        (self.calls, self.bytes) = (self.calls + 1, self.bytes + function.bytes);
        let name = || printable(&Node(&node).qualified_operator());
        ensure!(depth < MAX_DEPTH, "its function {} is recursive, or lies over {MAX_DEPTH} calls deep", name());
        ensure!(self.bytes as u64 <= MAX_EXPANDED.0, "its functions expand to more than the limit of {MAX_EXPANDED}");

        let (call, mut body) = (Call { node: Node(&node), function, number: self.calls }, function.nodes.clone());
        call.bind(&mut body, &mut function.references.iter())?;
        body.into_iter().try_for_each(|inner| self.node(inner, depth + 1, flat))
    }
}

struct Call<'a> {
    node: Node<'a>,
    function: &'a Function,
    /// It tells this call's own tensors from any other's.
    number: usize,
}

impl Call<'_> {
    /// Gives a copy of some of the function's `nodes` the tensors and attributes of this call, and its name as a prefix.
    fn bind<'r>(
        &self,
        nodes: &mut [NodeProto],
        references: &mut impl Iterator<Item = &'r Option<String>>,
    ) -> Result<()> {
        for node in nodes {
            node.name = Some(format!("{}/{}", self.node.name(), Node(node).name().trim_start_matches('/')));
            node.input.iter_mut().chain(&mut node.output).for_each(|name| self.rename(name));
            for mut attribute in std::mem::take(&mut node.attribute) {
                let reference = references.next().context("a function is damaged")?;
                if let Some(graph) = &mut attribute.g {
                    let declared = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
                    let stored = graph.initializer.iter_mut().map(|it| &mut it.name);
                    declared.map(|it| &mut it.name).chain(stored).flatten().for_each(|name| self.rename(name));
                    self.bind(&mut graph.node, references)?;
                }
                node.attribute.extend(match reference {
                    Some(name) => self.attribute(name).map(|it| AttributeProto { name: attribute.name, ..it.clone() }),
                    None => Some(attribute),
                });
            }
        }
        Ok(())
    }

    fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.node.attribute(name).or_else(|| self.function.defaults.iter().find(|it| it.name.as_deref() == Some(name)))
    }

    /// An empty name is an optional tensor that was left out. An output that the call leaves out is still the body's own.
    fn rename(&self, name: &mut String) {
        let position = |formal: &[String]| formal.iter().position(|it| it == name);
        let output = position(&self.function.outputs).and_then(|index| self.node.0.output.get(index));
        *name = match (position(&self.function.inputs), output.filter(|it| !it.is_empty())) {
            _ if name.is_empty() => return,
            (Some(index), _) => self.node.0.input.get(index).cloned().unwrap_or_default(),
            (None, Some(output)) => output.clone(),
            (None, None) => format!("{name} of call {}", self.number),
        };
    }
}

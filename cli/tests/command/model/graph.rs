//! Writes small ONNX models.

use rten_onnx::onnx::{
    AttributeProto, DataType, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, StringStringEntryProto,
    TensorProto, TensorShapeProto, TypeProto, TypeProtoTensor, ValueInfoProto,
};
use rten_onnx::protobuf::{EncodeMessage, MessageWriter, ValueWriter};

#[derive(Clone, Default)]
pub struct Graph(pub GraphProto);

impl Graph {
    /// A graph in a notation of one line for each item, in which a list has no spaces.
    ///
    /// | Line | Is |
    /// |---|---|
    /// | `input x n,3,8` or `declare x n,3,8` | An input, or the stored shape of a node's output |
    /// | `output y` | An output |
    /// | `weight w 4,3,3` | An initializer whose data is in a second file, which is absent |
    /// | `ints i 0,-1` or `floats f 0.5,2` | A small initializer |
    /// | `y = Conv x w strides=2, group=1 auto_pad=VALID` | A node. A list has a comma, and `_` is an input left out |
    pub fn parse(text: &str) -> Self {
        let mut graph = GraphProto::default();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let tensor = |name: &str, dims, dtype| TensorProto {
                name: Some(name.into()),
                dims,
                data_type: Some(dtype),
                ..TensorProto::default()
            };
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["input", name, shape] => graph.input.push(value(name, shape)),
                ["declare", name, shape] => graph.value_info.push(value(name, shape)),
                ["output", name] => graph.output.push(ValueInfoProto { name: Some(name.into()), r#type: None }),
                ["weight", name, shape] => {
                    let location =
                        StringStringEntryProto { key: Some("location".into()), value: Some("m.data".into()) };
                    let weight = tensor(name, list(shape), DataType::FLOAT);
                    graph.initializer.push(TensorProto { external_data: vec![location], ..weight });
                }
                ["ints", name, values] => {
                    let empty = tensor(name, vec![list::<i64>(values).len() as i64], DataType::INT64);
                    graph.initializer.push(TensorProto { int64_data: list(values), ..empty });
                }
                ["floats", name, values] => {
                    let empty = tensor(name, vec![list::<f32>(values).len() as i64], DataType::FLOAT);
                    graph.initializer.push(TensorProto { float_data: list(values), ..empty });
                }
                [outputs, "=", operator, ref rest @ ..] => graph.node.push(node(outputs, operator, rest)),
                _ => panic!("`{line}` is not in the notation"),
            }
        }
        Self(graph)
    }

    /// Gives the node with this output an attribute that is a graph.
    pub fn with_body(mut self, output: &str, name: &str, body: &str) -> Self {
        let node = self.0.node.iter_mut().find(|node| node.output[0] == output).unwrap();
        node.attribute.push(AttributeProto {
            name: Some(name.into()),
            g: Some(Self::parse(body).0),
            ..Default::default()
        });
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        let opset_import = vec![OperatorSetIdProto { domain: None, version: Some(20) }];
        ModelProto { ir_version: Some(8), opset_import, graph: Some(self.0), ..ModelProto::default() }
            .write_buf()
            .unwrap()
    }
}

/// A function `local.NAME`, to append to a model's bytes. Its `signature` is a node, whose attributes are the defaults.
/// In its `body`, an attribute `strides=@step` stands for the call's `step`.
pub fn function(signature: &str, body: Graph) -> Vec<u8> {
    let NodeProto { op_type, input, output, attribute, .. } = Graph::parse(signature).0.node.remove(0);
    let mut parts = vec![field(1, op_type.unwrap()), field(10, "local")];
    parts.extend(input.iter().map(|name| field(4, name)).chain(output.iter().map(|name| field(5, name))));
    parts.extend(attribute.iter().map(|default| field(11, encoded(default))));
    parts.extend(body.0.node.iter().map(|node| field(7, with_references(node))));
    field(25, parts.concat())
}

fn with_references(node: &NodeProto) -> Vec<u8> {
    let mut bytes = encoded(&NodeProto { attribute: Vec::new(), ..node.clone() });
    for attribute in &node.attribute {
        let name = field(1, attribute.name.as_ref().unwrap());
        let parts = match (attribute.s.as_deref().and_then(|text| text.strip_prefix('@')), &attribute.g) {
            (Some(reference), _) => [name, field(21, reference)].concat(),
            (_, Some(graph)) => {
                let mut rest = encoded(&GraphProto { node: Vec::new(), ..graph.clone() });
                rest.extend(graph.node.iter().flat_map(|inner| field(1, with_references(inner))));
                [name, field(6, rest)].concat()
            }
            _ => encoded(attribute),
        };
        bytes.extend(field(5, parts));
    }
    bytes
}

fn encoded(message: &impl EncodeMessage) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(ValueWriter::new(&mut bytes)).unwrap();
    bytes
}

/// A field of a protocol buffer that has a length.
fn field(number: u64, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    MessageWriter::new(&mut ValueWriter::new(&mut bytes), None).write_bytes(number, contents.as_ref()).unwrap();
    bytes
}

fn list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    text.split_terminator(',').map(|item| item.parse().ok().expect("a list has numbers")).collect()
}

fn value(name: &str, shape: &str) -> ValueInfoProto {
    let axis = |size: &str| {
        let dim_value = size.parse().ok();
        Dimension { dim_value, dim_param: dim_value.is_none().then(|| size.into()) }
    };
    let shape = Some(TensorShapeProto { dim: shape.split(',').map(axis).collect() });
    let tensor_type = Some(TypeProtoTensor { elem_type: Some(DataType::FLOAT), shape });
    ValueInfoProto { name: Some(name.into()), r#type: Some(TypeProto { tensor_type, sequence: None }) }
}

fn node(outputs: &str, operator: &str, words: &[&str]) -> NodeProto {
    let attribute = |(name, text): (&str, &str)| {
        let named = AttributeProto { name: Some(name.into()), ..AttributeProto::default() };
        match text.parse() {
            Ok(number) => AttributeProto { i: Some(number), ..named },
            Err(_) if text.contains(',') => AttributeProto { ints: list(text), ..named },
            Err(_) => AttributeProto { s: Some(text.into()), ..named },
        }
    };
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    NodeProto {
        domain: Some(domain.into()),
        op_type: Some(operator.into()),
        input: words.iter().filter(|word| !word.contains('=')).map(|word| word.trim_matches('_').into()).collect(),
        output: outputs.split(',').map(Into::into).collect(),
        attribute: words.iter().filter_map(|word| word.split_once('=')).map(attribute).collect(),
        ..NodeProto::default()
    }
}

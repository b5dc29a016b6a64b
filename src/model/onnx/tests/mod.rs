//! A short way to write ONNX models in tests, and the importer's tests.

mod batch;
mod damage;
mod files;
mod limits;
mod manual;
mod numbers;
mod operators;
mod writers;

use prost::Message;

use super::proto::{Dimension, GraphProto, ModelProto, NodeProto, OperatorSetId, TensorProto, ValueInfo};
use super::tensor::Type;
use crate::graph::{Graph, Op};
use crate::{Array, Attribute, Model, Result};

/// A model in the making, from the input "x" to the output "y".
#[derive(Clone)]
pub(crate) struct Sketch(pub ModelProto);

/// A node from text such as `y = Softmax x axis=1`. A list is written `perm=1,0`, a missing input `_`.
pub(crate) fn node(text: &str) -> NodeProto {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let output = outputs.split(' ').map(str::to_owned).collect();
    let mut node = NodeProto { output, op_type: words.next().unwrap().to_owned(), ..NodeProto::default() };
    for word in words {
        let Some((name, value)) = word.split_once('=') else {
            node.input.push(if word == "_" { "" } else { word }.to_owned());
            continue;
        };
        let value = if value.contains(',') {
            Attribute::Ints(value.split_terminator(',').map(|each| each.parse().unwrap()).collect())
        } else {
            value.parse().map(Attribute::Int).or(value.parse().map(Attribute::Float)).unwrap_or(value.into())
        };
        node.attribute.push(value.named(name));
    }
    node
}

/// An array of 1, 2, 3, …
pub(crate) fn counting(shape: &[usize]) -> Array {
    Array::from_fn(shape, |index| index as f32 + 1.0)
}

impl Sketch {
    /// A length of 0 in `input` is symbolic.
    pub fn new(input: &[usize]) -> Self {
        let dim = |&len: &usize| if len == 0 { Dimension::symbolic("n") } else { Dimension::fixed(len) };
        Self(ModelProto {
            opset_import: vec![OperatorSetId { domain: String::new(), version: 20 }],
            graph: Some(GraphProto {
                input: vec![ValueInfo::tensor("x", Type::F32 as i32, input.iter().map(dim).collect())],
                output: vec![ValueInfo { name: "y".to_owned(), ..ValueInfo::default() }],
                ..GraphProto::default()
            }),
            ..ModelProto::default()
        })
    }

    /// Adds an input, or replaces the one of that name. Its shape is written as in `n,length,4`.
    pub fn input(mut self, name: &str, element_type: Type, shape: &str) -> Self {
        let dim = |len: &str| len.parse().map_or(Dimension::symbolic(len), Dimension::fixed);
        self.graph().input.retain(|input| input.name != name);
        self.graph().input.push(ValueInfo::tensor(
            name,
            element_type as i32,
            shape.split(',').map(dim).collect(),
        ));
        self
    }

    pub fn output(mut self, name: &str) -> Self {
        self.graph().output.push(ValueInfo { name: name.to_owned(), ..ValueInfo::default() });
        self
    }

    pub fn floats(self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.tensor(TensorProto::from_array(name, &Array::new(shape, values).unwrap()))
    }

    pub fn graph(&mut self) -> &mut GraphProto {
        self.0.graph.as_mut().unwrap()
    }

    pub fn tensor(mut self, tensor: TensorProto) -> Self {
        self.graph().initializer.push(tensor);
        self
    }

    pub fn weight(self, name: &str, shape: &[usize]) -> Self {
        self.tensor(TensorProto::from_array(name, &counting(shape)))
    }

    /// Adds nodes separated by semicolons. An input such as `[1,-1]` or `#2` is a constant of integers.
    pub fn nodes(mut self, text: &str) -> Self {
        for mut node in text.split("; ").map(node) {
            for input in node.input.iter_mut().filter(|input| input.starts_with(['[', '#'])) {
                let name = format!("literal{}", self.graph().node.len());
                let value = match input.strip_prefix('#') {
                    Some(scalar) => format!("value_int={scalar}"),
                    None => format!("value_ints={},", input.trim_matches(['[', ']'])),
                };
                self.graph().node.push(self::node(&format!("{name} = Constant {value}")));
                *input = name;
            }
            self.graph().node.push(node);
        }
        self
    }

    pub fn load(&self) -> Result<Model> {
        Model::from_onnx(&self.0.encode_to_vec())
    }

    #[track_caller]
    pub fn lowered(&self) -> Graph {
        Graph::clone(&self.load().unwrap().graph(2).unwrap())
    }

    #[track_caller]
    pub fn assert_refused(&self, words: &str) {
        let message = self.load().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

/// The names of the operations of a graph, apart from its input, parameters and constants.
pub(crate) fn operations(graph: &Graph) -> Vec<String> {
    let name = |op: &Op| match op {
        Op::Elementwise(function, _) => function.name.to_owned(),
        other => format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    };
    graph.nodes.iter().filter(|node| !node.operands.is_empty()).map(|node| name(&node.op)).collect()
}

/// The values of a graph's constants.
pub(crate) fn constants(graph: &Graph) -> Vec<&[f32]> {
    let arrays = graph.nodes.iter().filter_map(|node| match &node.op {
        Op::Constant(array) => Some(array.values()),
        _ => None,
    });
    arrays.collect()
}

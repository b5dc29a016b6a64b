//! The network as an acyclic graph of operations.
//!
//! Shapes are those of a batch of one row. A value that depends on the input is *batched*: it
//! exists once for each row, and no operation mixes rows. So the batch size appears nowhere here.
//! A model that does mix its rows becomes a graph whose single row is the whole batch.

pub(crate) mod function;
pub(crate) mod functions;
pub(crate) mod grid;
pub(crate) mod layer;
mod shapes;

use crate::base::shape::Range;
use crate::base::{Array, Result};
use function::Function;

/// A node's place in [`Graph::nodes`]. Operands come before their users.
pub(crate) type NodeId = usize;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Input(Vec<usize>),
    /// An index into [`Graph::parameters`].
    Parameter(usize),
    Constant(Array),
    /// A function of each element, with its settings. Operands broadcast as in NumPy.
    Elementwise(&'static Function, [f64; 2]),
    /// a · b for operands of rank 2 or more, whose leading axes broadcast. An optional third
    /// operand, the bias, is broadcast to the result and added.
    MatMul,
    /// A [`Op::MatMul`] by a constant matrix that stands for an interpolation, and so is no weight layer.
    Resample,
    /// The operands are x, as [images, channels, space…], the filters, and optionally a bias, which
    /// is broadcast. The filters are [channels of the windows' side, other channels / groups, taps…].
    Conv {
        windows: Vec<Window>,
        groups: usize,
        /// Whether it goes from the windows to the image, and not the other way.
        transposed: bool,
    },
    /// The sum of each window of [images, channels, space…].
    SumPool(Vec<Window>),
    /// The largest of each window. Padding does not count, and a tie's gradient goes to the first.
    MaxPool(Vec<Window>),
    /// Looks points of the unit square or cube up in a [`grid`] with tables of this size. The
    /// operands are the points, the tables, and each level's resolution and first entry.
    HashGrid(usize),
    Reshape(Vec<usize>),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Transpose(Vec<usize>),
    /// One range for each axis.
    Slice(Vec<Range>),
    /// Broadcasts to this shape.
    Expand(Vec<usize>),
    Concat(usize),
    /// Sums over these axes, which stay with length 1.
    Sum(Vec<usize>),
    /// Sorts each pair of neighbours along the last axis, the larger first.
    MaxMin,
    Softmax(usize),
    LogSoftmax(usize),
    /// (x − mean) / √(variance + ε) over the axes from `first_axis` on.
    Normalize {
        first_axis: usize,
        epsilon: f64,
    },
}

/// Windows along one axis. Tap k of window o lies at o · stride + k · dilation − padding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
    /// The number of windows, and the image's length.
    pub count: usize,
    pub len: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    /// For messages and reports. The nodes made from one ONNX node share its name.
    pub name: String,
    pub op: Op,
    pub operands: Vec<NodeId>,
    pub shape: Vec<usize>,
    pub batched: bool,
}

/// A named tensor that can get a gradient. One of rank 0 gets it only when asked for by name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    pub name: String,
    pub values: Array,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    pub parameters: Vec<Parameter>,
    /// The one [`Op::Input`] node, which has the input's name. For `rows` rows, the array that it
    /// stands for has a first axis `rows` times as long. The same holds for the output.
    pub input: NodeId,
    /// A batched node.
    pub output: NodeId,
    /// The batch size, where the graph's single row is the whole batch.
    pub fixed_batch: Option<usize>,
}

impl Graph {
    /// Adds a node, or says why its operands don't fit.
    pub fn add(&mut self, name: &str, op: Op, operands: &[NodeId]) -> Result<NodeId> {
        let shape = shapes::infer(self, &op, operands)
            .map_err(|why| crate::base::Error::Model(format!("node \"{name}\": {why}")))?;
        let is_input = matches!(op, Op::Input(_));
        if is_input {
            self.input = self.nodes.len();
        }
        let batched = is_input || operands.iter().any(|&operand| self.nodes[operand].batched);
        self.nodes.push(Node { name: name.to_owned(), op, operands: operands.to_vec(), shape, batched });
        Ok(self.nodes.len() - 1)
    }

    /// Adds a parameter and its node. Each parameter has one node, however often it is used.
    pub fn add_parameter(&mut self, name: &str, values: Array) -> Result<NodeId> {
        self.parameters.push(Parameter { name: name.to_owned(), values });
        self.add(name, Op::Parameter(self.parameters.len() - 1), &[])
    }

    /// The graph's rows in a batch of this size.
    pub fn rows_for(&self, batch: usize) -> usize {
        if self.fixed_batch.is_some() { 1 } else { batch }
    }

    /// The operands of `node` that a gradient can flow to, each with its number.
    pub fn differentiable_operands(&self, node: NodeId) -> impl Iterator<Item = (usize, NodeId)> {
        let Node { op, operands, .. } = &self.nodes[node];
        operands.iter().copied().enumerate().filter(move |&(number, _)| match op {
            Op::Elementwise(function, _) => function.pulls[number].is_some(),
            _ => true,
        })
    }
}

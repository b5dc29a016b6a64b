//! The network as an acyclic graph of operations.
//!
//! Shapes are those of a batch of one row. A *batched* value exists once for each row, and no operation
//! mixes rows but batch norm in training. So the batch size appears nowhere here. A model that mixes its rows in
//! another way becomes a graph whose single row is the whole batch.

pub(crate) mod adapters;
pub(crate) mod attention;
mod cut;
mod features;
pub(crate) mod function;
pub(crate) mod functions;
pub(crate) mod grid;
mod intervals;
pub(crate) mod layer;
pub(crate) mod masks;
pub(crate) mod probabilities;
pub(crate) mod shapes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::base::shape::Range;
use crate::base::{Array, Result};
use attention::Attention;
use function::Function;

/// A node's place in [`Graph::nodes`]. Operands come before their users.
pub(crate) type NodeId = usize;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Input(Vec<usize>),
    /// An index into [`Graph::parameters`].
    Parameter(usize),
    Constant(Array),
    /// A batch norm's running mean or variance, which training changes. It gets no gradient.
    Statistic(Array),
    /// A function of each element, with its settings. Operands broadcast as in NumPy.
    Elementwise(&'static Function, [f64; 2]),
    /// a · b for operands of rank 2 or more, whose leading axes broadcast. An optional third
    /// operand, the bias, is broadcast to the result and added.
    MatMul,
    /// Softmax(a · b) · c, which keeps no matrix of scores if that is large.
    Attention(Attention),
    /// Makes each element along an axis a weighted sum of a few others. The operands are x, the constant
    /// indices and weights, each [elements, taps], and those two for the transpose.
    Resample(usize),
    /// The first operand's elements at the second's indices along an axis. The two have one rank, and
    /// broadcast on their other axes. The indices must be in range.
    Gather(usize),
    /// The transpose of [`Op::Gather`]: joins the first operand's elements along an axis that gets this length.
    Scatter {
        axis: usize,
        len: usize,
        /// Whether it keeps the largest, or −∞ where there is none. Otherwise it adds them.
        max: bool,
    },
    /// Passes whole numbers on. One that lies outside the range spoils its row's outputs with NaN.
    Guard(Bounds),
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
    /// Looks points of the unit square or cube up in a [`grid`]. The
    /// operands are the points, the tables, and the levels as [`grid::layout`] gives them. A fourth has, for each point,
    /// the number of the one level to read.
    HashGrid(grid::Lattice),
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
    /// Likewise the largest. Equal ones share the gradient.
    Max(Vec<usize>),
    /// Sorts each pair of neighbours along the last axis, the larger first.
    MaxMin,
    Softmax(usize),
    LogSoftmax(usize),
    /// (x − mean) / √(variance + ε) over the axes from `first_axis` on.
    Normalize {
        first_axis: usize,
        epsilon: f64,
    },
    /// The same for each channel on axis 1. Training takes the mean and the variance over the batch. Inference
    /// takes the second and third operands, which are [`Op::Statistic`]s.
    BatchNorm {
        epsilon: f64,
        /// The share of a statistic that a step keeps.
        momentum: f64,
    },
    /// Training zeroes a random share of the elements, and scales the rest up. Inference passes them on.
    Dropout {
        ratio: f64,
        /// Tells its random numbers from those of the graph's other dropouts.
        stream: usize,
        /// Whether each row gets a mask of its own, even if all share the operand.
        per_row: bool,
    },
}

/// How dropout and batch norm act, as in PyTorch's `eval()` and `train()`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// `Train` for a [`Trainer`](crate::Trainer), but that a batch norm whose parameters are not trained keeps its
    /// statistics. `Eval` for all else.
    #[default]
    Auto,
    /// Dropout keeps everything, and batch norm uses its stored statistics.
    Eval,
    /// Dropout draws a mask, and batch norm uses the batch's statistics. A [`Trainer`](crate::Trainer) also
    /// updates the stored ones.
    Train,
}

impl std::fmt::Display for Mode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Eval => "eval",
            Self::Train => "train",
        })
    }
}

impl std::str::FromStr for Mode {
    type Err = crate::base::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Auto, Self::Eval, Self::Train].into_iter().find(|mode| mode.to_string() == text);
        known.ok_or_else(|| {
            Self::Err::Usage(format!("unknown mode \"{text}\"; there are train, eval and auto"))
        })
    }
}

/// The whole numbers from `least` to `most`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bounds {
    pub least: f64,
    pub most: f64,
    /// Whether they are the indices of an axis, counted from either end.
    pub of_axis: bool,
}

impl Bounds {
    pub fn of_axis(len: usize) -> Self {
        Self { least: -(len as f64), most: len as f64 - 1.0, of_axis: true }
    }

    pub fn holds(&self, value: f64) -> bool {
        (self.least..=self.most).contains(&value) && value.fract() == 0.0
    }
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

impl Op {
    pub fn has_dropout(&self) -> bool {
        matches!(self, Self::Dropout { .. } | Self::Attention(Attention { dropout: Some(_), .. }))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    /// For messages and reports. The nodes made from one ONNX node share its name.
    pub name: String,
    pub op: Op,
    pub operands: Vec<NodeId>,
    pub shape: Vec<usize>,
    pub batched: bool,
    /// Whether it depends on an input. A batched node does, but all rows can also share an input.
    pub varies: bool,
    /// Whether it depends on a parameter.
    pub learns: bool,
}

/// For `rows` rows, the array that a batched input or output stands for has a first axis `rows` times as long.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Input {
    /// An [`Op::Input`], which has the input's name.
    pub node: NodeId,
    /// For integers and truth values, which get no gradient.
    pub whole: Option<Bounds>,
    /// Whether its first axis counts the examples. A graph's edges have no such axis.
    pub has_rows: bool,
    /// Whether the file leaves some of its other lengths open, so that its shape must be met exactly.
    pub has_lengths: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Output {
    pub name: String,
    pub node: NodeId,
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
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// The batch size, where the graph's single row is the whole batch.
    pub fixed_batch: Option<usize>,
    /// The slices that [`Graph::cut_to`] has made of parameters, each with its offset there.
    pub parts: BTreeMap<NodeId, usize>,
    /// Whether parameters get gradients unasked, where the file says so. Otherwise those of rank 1 or more do.
    pub defaults: BTreeMap<String, bool>,
    /// Whether it is a part of a framework's computation, and so takes NaN and infinities.
    pub is_for_framework: bool,
}

impl Graph {
    /// Fails if these inputs, targets or weights must be finite, and are not.
    pub fn require_fit(&self, values: &Array, what: &str) -> Result<()> {
        if self.is_for_framework { Ok(()) } else { values.require_finite(what) }
    }

    /// Adds a node, or says why its operands don't fit.
    pub fn add(&mut self, name: &str, op: Op, operands: &[NodeId]) -> Result<NodeId> {
        let shape = shapes::infer(self, &op, operands)
            .map_err(|why| crate::base::Error::Model(format!("node \"{name}\": {why}")))?;
        let is_input = matches!(op, Op::Input(_));
        let is_parameter = matches!(op, Op::Parameter(_));
        let any = |holds: fn(&Node) -> bool| operands.iter().any(|&operand| holds(&self.nodes[operand]));
        let batched = matches!(op, Op::Dropout { per_row: true, .. }) || any(|node| node.batched);
        let varies = is_input || batched || any(|node| node.varies);
        let learns = is_parameter || any(|node| node.learns);
        let name = name.to_owned();
        let operands = operands.to_vec();
        self.nodes.push(Node { name, op, operands, shape, batched, varies, learns });
        Ok(self.nodes.len() - 1)
    }

    pub fn add_input(
        &mut self,
        name: &str,
        shape: &[usize],
        batched: bool,
        whole: Option<Bounds>,
    ) -> Result<NodeId> {
        let node = self.add(name, Op::Input(shape.to_vec()), &[])?;
        self.nodes[node].batched = batched;
        self.inputs.push(Input { node, whole, has_rows: batched, has_lengths: false });
        Ok(node)
    }

    /// The inputs that can get a gradient.
    pub fn float_inputs(&self) -> impl Iterator<Item = NodeId> {
        self.inputs.iter().filter(|input| input.whole.is_none()).map(|input| input.node)
    }

    /// The number of the input that holds the examples: the first of floats with rows, or else the first with rows.
    pub fn main_input(&self) -> usize {
        let floats = self.inputs.iter().position(|input| input.has_rows && input.whole.is_none());
        floats.or(self.inputs.iter().position(|input| input.has_rows)).unwrap_or(0)
    }

    /// The node of each parameter.
    pub fn parameter_nodes(&self) -> Vec<NodeId> {
        let mut nodes = vec![0; self.parameters.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            if let Op::Parameter(number) = node.op {
                nodes[number] = id;
            }
        }
        nodes
    }

    pub fn input_names(&self) -> Vec<&str> {
        self.inputs.iter().map(|input| &*self.nodes[input.node].name).collect()
    }

    pub fn output_names(&self) -> Vec<&str> {
        self.outputs.iter().map(|output| &*output.name).collect()
    }

    /// Whether it is the graph for inputs of these shapes.
    pub fn serves(&self, shapes: &[Vec<usize>]) -> bool {
        let nodes = || self.inputs.iter().map(|input| &self.nodes[input.node]).zip(shapes);
        let by_row = |node: &Node| node.batched && self.fixed_batch.is_none();
        let rows = nodes().find(|(node, _)| by_row(node)).map(|(_, shape)| shape[0]);
        self.inputs.len() == shapes.len()
            && nodes().all(|(node, shape)| match by_row(node) {
                true => Some(shape[0]) == rows && shape[1..] == node.shape[1..],
                false => *shape == node.shape,
            })
    }

    /// The nodes of the batch norms' statistics, in the order of their names.
    pub fn statistics(&self) -> Vec<NodeId> {
        let is_statistic = |&id: &NodeId| matches!(self.nodes[id].op, Op::Statistic(_));
        let mut nodes = Vec::from_iter((0..self.nodes.len()).filter(is_statistic));
        nodes.sort_by_key(|&id| &self.nodes[id].name);
        nodes
    }

    /// The batch norm that has the fewest values of a channel in one row, and that count.
    pub fn thinnest_norm(&self) -> Option<(&Node, usize)> {
        let norms = self.nodes.iter().filter(|node| matches!(node.op, Op::BatchNorm { .. }) && node.batched);
        let counted = norms.map(|node| (node, node.shape.iter().product::<usize>() / node.shape[1]));
        counted.min_by_key(|&(_, count)| count)
    }

    /// The first output.
    pub fn output(&self) -> NodeId {
        self.outputs[0].node
    }

    /// The same graph with only the outputs of these numbers.
    pub fn keeping(self: &Arc<Self>, outputs: &[usize]) -> Arc<Self> {
        if outputs.iter().copied().eq(0..self.outputs.len()) {
            return self.clone();
        }
        let outputs = outputs.iter().map(|&number| self.outputs[number].clone()).collect();
        Arc::new(Self { outputs, ..Self::clone(self) })
    }

    /// A graph with the same inputs, parameters and outputs, in which `add` makes each other node anew. That gets the
    /// old node, its operands in the new graph, and what has become of each earlier node.
    pub fn rebuilt(
        &self,
        mut add: impl FnMut(&mut Self, NodeId, &[NodeId], &[NodeId]) -> Result<NodeId>,
    ) -> Result<Self> {
        let mut new =
            Self { fixed_batch: self.fixed_batch, parameters: self.parameters.clone(), ..Self::default() };
        let mut images = Vec::new();
        for (id, node) in self.nodes.iter().enumerate() {
            if let Op::Input(_) = node.op {
                images.push(new.nodes.len());
                new.nodes.push(node.clone());
                continue;
            }
            let operands = Vec::from_iter(node.operands.iter().map(|&old| images[old]));
            images.push(add(&mut new, id, &operands, &images)?);
        }
        new.inputs = self.inputs.iter().map(|old| Input { node: images[old.node], ..old.clone() }).collect();
        new.outputs =
            self.outputs.iter().map(|old| Output { node: images[old.node], ..old.clone() }).collect();
        Ok(new)
    }

    /// The operands of a node that is the element-wise function `name`.
    pub fn operands_of(&self, id: NodeId, name: &str) -> Option<&[NodeId]> {
        let node = &self.nodes[id];
        matches!(node.op, Op::Elementwise(function, _) if function.name == name).then_some(&node.operands)
    }

    /// `start` and the nodes that it is computed from, in the graph's order.
    pub fn ancestors(&self, start: NodeId) -> BTreeSet<NodeId> {
        let mut open = vec![start];
        let mut seen = BTreeSet::from([start]);
        while let Some(node) = open.pop() {
            open.extend(self.nodes[node].operands.iter().filter(|&&operand| seen.insert(operand)));
        }
        seen
    }

    /// The input whose elements `node` holds, if it only picks and moves some of them.
    pub fn moved_input(&self, mut node: NodeId) -> Option<NodeId> {
        loop {
            let Node { op, operands, .. } = &self.nodes[node];
            node = match op {
                Op::Input(_) => return Some(node),
                Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Guard(_) => {
                    operands[0]
                }
                Op::Gather(_) if !self.nodes[operands[1]].varies => operands[0],
                _ => return None,
            };
        }
    }

    /// Adds a parameter and its node. Each parameter has one node, however often it is used.
    pub fn add_parameter(&mut self, name: &str, values: Array) -> Result<NodeId> {
        self.parameters.push(Parameter { name: name.to_owned(), values });
        self.add(name, Op::Parameter(self.parameters.len() - 1), &[])
    }

    /// Roughly, the multiply-adds of the forward pass for one row.
    pub fn multiply_adds(&self) -> f64 {
        let len = |shape: &[usize]| shape.iter().map(|&len| len as f64).product::<f64>();
        let of_node = |node: &Node| {
            let operand = |number: usize| &self.nodes[node.operands[number]].shape[..];
            let terms = match node.op {
                Op::MatMul => len(&operand(0)[operand(0).len() - 1..]),
                Op::Conv { .. } => len(&operand(1)[1..]),
                _ => 1.0,
            };
            terms * len(&node.shape)
        };
        self.nodes.iter().filter(|node| node.varies).map(of_node).sum()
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
            Op::Attention(attention) => attention.is_differentiable(number),
            Op::Resample(_) | Op::Gather(_) | Op::Scatter { .. } | Op::BatchNorm { .. } => number == 0,
            Op::HashGrid(_) => number < 2,
            Op::Guard(_) => false,
            _ => true,
        })
    }
}

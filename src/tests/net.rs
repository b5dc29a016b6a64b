//! Builds graphs with seeded weights, node by node.

use super::case::Case;
use crate::base::shape::Range;
use crate::graph::function::Function;
use crate::graph::{Graph, NodeId, Op, Output};
use crate::{Array, Loss, Options};

pub struct Net {
    pub graph: Graph,
    pub random: fastrand::Rng,
}

/// Values from −`bound` to `bound`.
pub fn uniform(random: &mut fastrand::Rng, shape: &[usize], bound: f32) -> Array {
    Array::from_fn(shape, |_| (2.0 * random.f32() - 1.0) * bound)
}

impl Net {
    /// A graph with an input of this shape for each row, and that input.
    pub fn new(seed: u64, input: &[usize]) -> (Self, NodeId) {
        let mut graph = Graph::default();
        let input = graph.add_input("input", input, true, None).unwrap();
        (Self { graph, random: fastrand::Rng::with_seed(seed) }, input)
    }

    pub fn shape(&self, node: NodeId) -> Vec<usize> {
        self.graph.nodes[node].shape.clone()
    }

    pub fn width(&self, node: NodeId) -> usize {
        *self.graph.nodes[node].shape.last().unwrap()
    }

    pub fn op(&mut self, op: Op, operands: &[NodeId]) -> NodeId {
        self.graph.add(&format!("node {}", self.graph.nodes.len()), op, operands).unwrap()
    }

    /// An element-wise function with its default settings.
    pub fn apply(&mut self, name: &str, operands: &[NodeId]) -> NodeId {
        let function = Function::named(name).unwrap();
        self.op(Op::Elementwise(function, function.default_settings()), operands)
    }

    pub fn parameter(&mut self, name: &str, values: Array) -> NodeId {
        self.graph.add_parameter(name, values).unwrap()
    }

    /// A parameter with random values from −1 to 1.
    pub fn weight(&mut self, shape: &[usize]) -> NodeId {
        let values = uniform(&mut self.random, shape, 1.0);
        self.parameter(&format!("weight {}", self.graph.parameters.len()), values)
    }

    /// x · W + b, with the parameters `name.weight` and `name.bias`.
    pub fn linear(&mut self, name: &str, x: NodeId, outputs: usize) -> NodeId {
        let inputs = self.width(x);
        let weight = uniform(&mut self.random, &[inputs, outputs], (3.0 / inputs as f32).sqrt());
        let weight = self.parameter(&format!("{name}.weight"), weight);
        let bias = uniform(&mut self.random, &[outputs], 0.5);
        let bias = self.parameter(&format!("{name}.bias"), bias);
        self.op(Op::MatMul, &[x, weight, bias])
    }

    /// Slices one axis.
    pub fn slice(&mut self, x: NodeId, axis: usize, start: usize, step: isize, len: usize) -> NodeId {
        let mut ranges: Vec<Range> =
            self.shape(x).into_iter().map(|len| Range { start: 0, step: 1, len }).collect();
        ranges[axis] = Range { start, step, len };
        self.op(Op::Slice(ranges), &[x])
    }

    /// Asks for every gradient of `loss`, the input's too, on a random batch.
    pub fn case(mut self, name: &str, output: NodeId, loss: Loss, rows: usize) -> Case {
        self.graph.outputs = vec![Output { name: "output".to_owned(), node: output }];
        let [input, mut target] = [self.graph.inputs[0].node, output].map(|node| {
            let mut shape = self.shape(node);
            shape[0] *= rows;
            shape
        });
        let input = uniform(&mut self.random, &input, 1.0);
        let target = match loss {
            Loss::CrossEntropy => {
                let classes = target.remove(1);
                Array::from_fn(target, |_| self.random.usize(..classes) as f32)
            }
            Loss::Bce => Array::from_fn(target, |_| self.random.f32()),
            _ => uniform(&mut self.random, &target, 2.0),
        };
        let options = Options { input_gradient: true, ..Options::new(loss, rows) };
        Case { name: name.to_owned(), graph: self.graph.into(), options, input, target }
    }
}

/// Layers `fc0`, `fc1`, … between these widths, with `activation` between them, under `mse`.
pub fn chain(widths: &[usize], activation: &str, rows: usize) -> Case {
    let (mut net, mut x) = Net::new(1, &[1, widths[0]]);
    for (number, &width) in widths[1..].iter().enumerate() {
        if number > 0 {
            x = net.apply(activation, &[x]);
        }
        x = net.linear(&format!("fc{number}"), x, width);
    }
    net.case(&format!("the chain {widths:?}"), x, Loss::Mse, rows)
}

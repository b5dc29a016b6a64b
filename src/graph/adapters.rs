//! Low-rank adapters (Hu et al., arXiv 2106.09685): a weight W acts as W + scale · B A, and only A and B learn.
//!
//! A product or a convolution gets two thin layers beside it, so that neither that sum nor its gradient is ever
//! formed. Any other use of W, such as a slice of it, reads the sum.

use std::collections::HashMap;

use rayon::prelude::*;

use super::function::Function;
use super::layer::{Layer, LayerKind};
use super::{Graph, NodeId, Op, Window};
use crate::base::{Array, Result};

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// The name of W.
    pub weight: String,
    pub rank: usize,
    pub scale: f64,
    /// Whether W lies as [inputs, outputs], and so takes the transpose of B A.
    pub transposed: bool,
}

impl Adapter {
    /// The names of A and B.
    pub fn names(weight: &str) -> [String; 2] {
        ["A", "B"]
            .map(|part| format!("{}.lora_{part}.weight", weight.strip_suffix(".weight").unwrap_or(weight)))
    }

    /// The shapes of A and B. Filters keep their taps in A.
    pub fn shapes(&self, weight: &[usize]) -> [Vec<usize>; 2] {
        let mut weight = weight.to_vec();
        weight.swap(0, usize::from(self.transposed));
        [
            [&[self.rank], &weight[1..]].concat(),
            [vec![weight[0], self.rank], vec![1; weight.len() - 2]].concat(),
        ]
    }

    /// W + scale · B A.
    pub fn merged(&self, weight: &Array, [a, b]: [&Array; 2]) -> Array {
        let inputs = a.count() / self.rank;
        let [a, b] = [a.values(), b.values()];
        let width = weight.count() / weight.rows();
        let mut values = vec![0.0; weight.count()];
        values.par_chunks_mut(width).enumerate().for_each(|(row, line)| {
            weight.decode(row * width, line);
            for (column, value) in line.iter_mut().enumerate() {
                let (output, input) = if self.transposed { (column, row) } else { (row, column) };
                let term = |k| f64::from(b[output * self.rank + k]) * f64::from(a[k * inputs + input]);
                *value = (f64::from(*value) + self.scale * (0..self.rank).map(term).sum::<f64>()) as f32;
            }
        });
        Array::new(weight.shape(), values).expect("there is a value for each element")
    }
}

impl Graph {
    /// The parameter that a layer's weight is, and whether its inputs lie along the first axis. `None` if the
    /// weight is computed from it in any way but a transpose.
    pub fn plain_weight(&self, layer: Layer) -> Option<(NodeId, bool)> {
        let mut weight = layer.weight;
        let mut transposed = match layer.kind {
            LayerKind::Matrix if self.nodes[weight].shape.len() == 2 => layer.input == 0,
            LayerKind::Filters { groups: 1, transposed: false } if layer.input == 0 => false,
            LayerKind::Matrix | LayerKind::Filters { .. } | LayerKind::Grid | LayerKind::Embedding => {
                return None;
            }
        };
        while matches!(&self.nodes[weight].op, Op::Transpose(order) if order[..] == [1, 0]) {
            weight = self.nodes[weight].operands[0];
            transposed = !transposed;
        }
        matches!(self.nodes[weight].op, Op::Parameter(_)).then_some((weight, transposed))
    }

    /// The graph with these adapters, as further parameters. `values` gives those that are known; the rest are 0.
    /// It has nodes that nothing reads.
    pub fn adapted(&self, adapters: &[Adapter], values: impl Fn(&str) -> Option<Array>) -> Result<Self> {
        let mut pairs = HashMap::new();
        self.rebuilt(|new, id, operands, _| {
            let node = &self.nodes[id];
            let name = &node.name;
            let weight =
                self.layer(id).filter(|layer| layer.input == 0).and_then(|layer| self.plain_weight(layer));
            if let Some((pair, transposed)) =
                weight.and_then(|(weight, transposed)| Some((pairs.get(&weight)?, transposed)))
            {
                return Pair::beside(pair, new, name, &node.op, operands.to_vec(), transposed);
            }
            let image = new.add(name, node.op.clone(), operands)?;
            let is_own = |adapter: &&Adapter| matches!(node.op, Op::Parameter(_)) && adapter.weight == *name;
            let Some(adapter) = adapters.iter().find(is_own) else { return Ok(image) };
            let mut factors = [0; 2];
            for ((factor, name), shape) in
                factors.iter_mut().zip(Adapter::names(name)).zip(adapter.shapes(&node.shape))
            {
                let values = values(&name).unwrap_or_else(|| Array::from_fn(shape, |_| 0.0));
                *factor = new.add_parameter(&name, values)?;
            }
            let pair = Pair::new(new, adapter, image, factors)?;
            let sum = pair.sum(new);
            pairs.insert(id, pair);
            sum
        })
    }
}

fn function(name: &str) -> Op {
    Op::Elementwise(Function::named(name).expect("the table has it"), [0.0; 2])
}

/// The nodes of W, of A and of scale · B.
struct Pair {
    weight: NodeId,
    factors: [NodeId; 2],
    transposed: bool,
}

impl Pair {
    fn new(graph: &mut Graph, adapter: &Adapter, weight: NodeId, [a, mut b]: [NodeId; 2]) -> Result<Self> {
        if adapter.scale != 1.0 {
            let scale = graph.add(
                &adapter.weight,
                Op::Constant(Array::from_fn([], |_| adapter.scale as f32)),
                &[],
            )?;
            b = graph.add(&adapter.weight, function("Mul"), &[b, scale])?;
        }
        Ok(Self { weight, factors: [a, b], transposed: adapter.transposed })
    }

    fn sum(&self, graph: &mut Graph) -> Result<NodeId> {
        let name = graph.nodes[self.weight].name.clone();
        let shape = graph.nodes[self.weight].shape.clone();
        let mut matrices = Vec::new();
        for factor in self.factors.into_iter().rev() {
            let factor_shape = &graph.nodes[factor].shape;
            matrices.push(graph.add(
                &name,
                Op::Reshape(vec![factor_shape[0], factor_shape[1..].iter().product()]),
                &[factor],
            )?);
        }
        let product = graph.add(&name, Op::MatMul, &matrices)?;
        let change = if self.transposed { Op::Transpose(vec![1, 0]) } else { Op::Reshape(shape) };
        let change = graph.add(&name, change, &[product])?;
        graph.add(&name, function("Add"), &[self.weight, change])
    }

    /// Adds a layer with W alone, and the two thin ones. `transposed` is how this layer takes W.
    fn beside(
        &self,
        graph: &mut Graph,
        name: &str,
        op: &Op,
        mut operands: Vec<NodeId>,
        transposed: bool,
    ) -> Result<NodeId> {
        let mut weight = self.weight;
        let mut factors = self.factors;
        let mut second = op.clone();
        let mut flip = |node: NodeId| graph.add(name, Op::Transpose(vec![1, 0]), &[node]);
        match &mut second {
            Op::Conv { windows, .. } => windows.iter_mut().for_each(|window| {
                *window = Window {
                    taps: 1,
                    stride: 1,
                    dilation: 1,
                    padding: 0,
                    count: window.count,
                    len: window.count,
                }
            }),
            _ => {
                weight = if transposed { weight } else { flip(weight)? };
                // A tied weight can be used both ways round.
                let [a, b] = factors;
                factors = if transposed == self.transposed { [flip(a)?, flip(b)?] } else { [b, a] };
            }
        }
        operands[1] = weight;
        let plain = graph.add(name, op.clone(), &operands)?;
        let thin = graph.add(&format!("{name}.lora_A"), op.clone(), &[operands[0], factors[0]])?;
        let change = graph.add(&format!("{name}.lora_B"), second, &[thin, factors[1]])?;
        graph.add(name, function("Add"), &[plain, change])
    }
}

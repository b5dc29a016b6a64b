//! Cuts weights that are too large for one binding of a device, such as a vocabulary's table, into runs of rows.
//!
//! The parts lie where the whole does, and so do their gradients. Each use is done once for each part. Those
//! layers stand side by side, so every path crosses as many as before.

use std::sync::Arc;

use super::function::Function;
use super::{Graph, Input, Node, NodeId, Op, Output};
use crate::base::shape::Range;
use crate::base::{Array, Result};

/// What has become of a node.
#[derive(Clone)]
enum Image {
    Whole(NodeId),
    /// The parts follow each other along this axis.
    Cut(usize, Vec<NodeId>),
}

impl Graph {
    /// The same function, in which as few weights as possible have more than `limit` elements.
    pub fn cut_to(self: &Arc<Self>, limit: usize) -> Result<Arc<Self>> {
        let mut is_table = vec![false; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate().rev() {
            match node.op {
                Op::Gather(_) => is_table[node.operands[0]] = true,
                Op::Reshape(_) | Op::Transpose(_) => is_table[node.operands[0]] |= is_table[id],
                _ => {}
            }
        }
        // A table's gradient is summed in 64 bits.
        let is_large = |id: NodeId| {
            let node = &self.nodes[id];
            let most = if is_table[id] { limit / 2 } else { limit };
            matches!(node.op, Op::Parameter(_)) && node.shape.iter().product::<usize>() > most
        };
        if !(0..self.nodes.len()).any(is_large) {
            return Ok(self.clone());
        }
        let graph =
            Graph { parameters: self.parameters.clone(), fixed_batch: self.fixed_batch, ..Graph::default() };
        let mut cutter = Cutter { graph, name: "" };
        let mut images = Vec::<Image>::new();
        for (id, node) in self.nodes.iter().enumerate() {
            cutter.name = &node.name;
            let image = match cutter
                .node(node, &Vec::from_iter(node.operands.iter().map(|&operand| &images[operand])))?
            {
                Image::Whole(parameter) if is_large(id) => cutter.parameter(parameter, limit / 2)?,
                image => image,
            };
            images.push(image);
        }
        for input in &self.inputs {
            let node = cutter.whole(&images[input.node])?;
            cutter.graph.inputs.push(Input { node, ..input.clone() });
        }
        for output in &self.outputs {
            let node = cutter.whole(&images[output.node])?;
            cutter.graph.outputs.push(Output { node, ..output.clone() });
        }
        Ok(Arc::new(cutter.graph))
    }
}

struct Cutter<'a> {
    graph: Graph,
    name: &'a str,
}

impl Cutter<'_> {
    fn add(&mut self, op: Op, operands: &[NodeId]) -> Result<NodeId> {
        self.graph.add(self.name, op, operands)
    }

    fn apply(&mut self, name: &str, operands: &[NodeId]) -> Result<NodeId> {
        self.add(Op::Elementwise(Function::named(name).expect("the table has it"), [0.0; 2]), operands)
    }

    fn number(&mut self, value: usize) -> Result<NodeId> {
        self.add(Op::Constant(Array::from_fn([], |_| value as f32)), &[])
    }

    fn slice(&mut self, node: NodeId, axis: usize, start: usize, len: usize) -> Result<NodeId> {
        let mut ranges =
            Vec::from_iter(self.graph.nodes[node].shape.iter().map(|&len| Range { start: 0, step: 1, len }));
        ranges[axis] = Range { start, step: 1, len };
        self.add(Op::Slice(ranges), &[node])
    }

    fn whole(&mut self, image: &Image) -> Result<NodeId> {
        match image {
            Image::Whole(node) => Ok(*node),
            Image::Cut(axis, parts) => {
                self.graph.add(&self.graph.nodes[parts[0]].name.clone(), Op::Concat(*axis), parts)
            }
        }
    }

    fn parameter(&mut self, node: NodeId, most: usize) -> Result<Image> {
        let shape = self.graph.nodes[node].shape.clone();
        let row: usize = shape[1..].iter().product();
        // Kernels load four elements at a time.
        let rows = (most / row / 4).max(1) * 4;
        let mut parts = Vec::new();
        for start in (0..shape[0]).step_by(rows) {
            parts.push(self.slice(node, 0, start, rows.min(shape[0] - start))?);
            self.graph.parts.insert(self.graph.nodes.len() - 1, start * row);
        }
        Ok(Image::Cut(0, parts))
    }

    /// Calls `each` with a part, and with its start and length along the axis.
    fn map(
        &mut self,
        axis: usize,
        parts: &[NodeId],
        mut each: impl FnMut(&mut Self, NodeId, [usize; 2]) -> Result<NodeId>,
    ) -> Result<Vec<NodeId>> {
        let mut end = 0;
        let apply = |&part: &NodeId| {
            let len = self.graph.nodes[part].shape[axis];
            end += len;
            each(self, part, [end - len, len])
        };
        parts.iter().map(apply).collect()
    }

    fn node(&mut self, node: &Node, operands: &[&Image]) -> Result<Image> {
        let rank = |cutter: &Self, node: NodeId| cutter.graph.nodes[node].shape.len();
        Ok(match (&node.op, operands) {
            (Op::Input(_), _) => {
                self.graph.nodes.push(node.clone());
                Image::Whole(self.graph.nodes.len() - 1)
            }
            (Op::Transpose(order), [Image::Cut(axis, parts)]) => {
                let moved = order
                    .iter()
                    .position(|source_axis| source_axis == axis)
                    .expect("an order has every axis");
                Image::Cut(
                    moved,
                    self.map(*axis, parts, |cutter, part, _| cutter.add(node.op.clone(), &[part]))?,
                )
            }
            (Op::Reshape(shape), [Image::Cut(axis, parts)])
                if let Some(moved) = self.kept_axis(*axis, parts, shape) =>
            {
                let reshape = |cutter: &mut Self, part, [_, len]: [usize; 2]| {
                    cutter.add(Op::Reshape([&shape[..moved], &[len], &shape[moved + 1..]].concat()), &[part])
                };
                Image::Cut(moved, self.map(*axis, parts, reshape)?)
            }
            (Op::Gather(along), [Image::Cut(axis, parts), Image::Whole(indices)]) if along == axis => {
                let mut found = None;
                self.map(*axis, parts, |cutter, part, [start, len]| {
                    let [start, len] = [cutter.number(start)?, cutter.number(len)?];
                    let part_indices = cutter.apply("Sub", &[*indices, start])?;
                    let part_indices = cutter.apply("Wrap", &[part_indices, len])?;
                    let mut values = cutter.add(node.op.clone(), &[part, part_indices])?;
                    if let Some(earlier) = found {
                        let is_earlier = cutter.apply("Less", &[*indices, start])?;
                        values = cutter.apply("Where", &[is_earlier, earlier, values])?;
                    }
                    Ok(*found.insert(values))
                })?;
                Image::Whole(found.expect("a cut has parts"))
            }
            (Op::MatMul, [Image::Whole(x), Image::Cut(axis, parts), bias @ ..])
                if axis + 2 >= rank(self, parts[0]) =>
            {
                let mut product = if axis + 1 == rank(self, parts[0]) {
                    let columns =
                        self.map(*axis, parts, |cutter, part, _| cutter.add(Op::MatMul, &[*x, part]))?;
                    self.add(Op::Concat(node.shape.len() - 1), &columns)?
                } else {
                    let terms = self.map(*axis, parts, |cutter, part, [start, len]| {
                        let some = cutter.slice(*x, rank(cutter, *x) - 1, start, len)?;
                        cutter.add(Op::MatMul, &[some, part])
                    })?;
                    terms[1..].iter().try_fold(terms[0], |sum, &term| self.apply("Add", &[sum, term]))?
                };
                if let [bias] = bias {
                    let bias = self.whole(bias)?;
                    product = self.apply("Add", &[product, bias])?;
                }
                Image::Whole(product)
            }
            _ => {
                let operands: Vec<NodeId> =
                    operands.iter().map(|image| self.whole(image)).collect::<Result<_>>()?;
                Image::Whole(self.add(node.op.clone(), &operands)?)
            }
        })
    }

    /// The axis of `shape` that the cut one becomes in a reshape, if it stays an axis of its own.
    fn kept_axis(&self, axis: usize, parts: &[NodeId], shape: &[usize]) -> Option<usize> {
        let len: usize = parts.iter().map(|&part| self.graph.nodes[part].shape[axis]).sum();
        let outer: usize = self.graph.nodes[parts[0]].shape[..axis].iter().product();
        (0..shape.len())
            .find(|&new_axis| shape[new_axis] == len && shape[..new_axis].iter().product::<usize>() == outer)
    }
}

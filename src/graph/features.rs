//! Which axis of a tensor holds its features, as a layer or a softmax lays them out, and which axes hold places.
//!
//! A classifier's classes are its last features. So the model itself tells their axis, also where a sequence is as
//! long as the vocabulary.

use super::layer::LayerKind;
use super::{Graph, Node, NodeId, Op};

/// Some axes of a node, in any order.
type Axes = Vec<usize>;

impl Graph {
    /// The axis of a node's features, if the model shows exactly one. The first axis counts rows, and is never that.
    pub fn feature_axis(&self, node: NodeId) -> Option<usize> {
        let mut known: Vec<Axes> = Vec::new();
        for id in 0..=node {
            let mut axes = self.feature_axes(id, &known);
            axes.retain(|&axis| self.nodes[id].shape[axis] > 1);
            axes.sort_unstable();
            axes.dedup();
            known.push(axes);
        }
        match known[node][..] {
            [axis] if axis > 0 => Some(axis),
            _ => None,
        }
    }

    /// `known` has the axes of all earlier nodes.
    fn feature_axes(&self, id: NodeId, known: &[Axes]) -> Axes {
        let Node { op, operands, shape, varies, .. } = &self.nodes[id];
        let rank = shape.len();
        if !varies {
            return Axes::new();
        }
        if let Some((_, axis)) = self.softmax_at(id) {
            return vec![axis];
        }
        if let Some(layer) = self.layer(id) {
            return match layer.kind {
                LayerKind::Matrix => vec![rank - 1 - layer.input],
                LayerKind::Filters { .. } => vec![1],
                LayerKind::Grid => vec![rank - 1],
                LayerKind::Embedding => {
                    (0..rank).filter(|&axis| self.nodes[operands[1]].shape[axis] == 1).collect()
                }
            };
        }
        match op {
            Op::LogSoftmax(axis) => vec![*axis],
            Op::Input(_) | Op::MatMul | Op::Conv { .. } | Op::Attention(_) | Op::HashGrid(_) => Axes::new(),
            Op::Transpose(order) => {
                (0..rank).filter(|&axis| known[operands[0]].contains(&order[axis])).collect()
            }
            Op::Reshape(_) => reshaped(&self.nodes[operands[0]].shape, &known[operands[0]], shape),
            Op::Elementwise(..) | Op::Expand(_) | Op::Concat(_) => {
                let broadcast = |&operand: &NodeId| {
                    let added = rank - self.nodes[operand].shape.len();
                    known[operand].iter().map(move |axis| axis + added)
                };
                operands.iter().flat_map(broadcast).collect()
            }
            _ => known[operands[0]].clone(),
        }
    }
}

/// The axes of the shape `to` that take in nothing but `features` of the shape `from`.
fn reshaped(from: &[usize], features: &[usize], to: &[usize]) -> Axes {
    // In row-major order, an axis covers the strides from its own up to that of the axis before it.
    let strides = |shape: &[usize], axis: usize| {
        let stride: usize = shape[axis + 1..].iter().product();
        stride..stride * shape[axis]
    };
    let takes_only_features = |&new: &usize| {
        let taken = strides(to, new);
        let mut places = (0..from.len()).filter(|old| from[*old] > 1 && !features.contains(old));
        places.all(|old| strides(from, old).end <= taken.start || taken.end <= strides(from, old).start)
    };
    (0..to.len()).filter(takes_only_features).collect()
}

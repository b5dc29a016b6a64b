//! Which nodes are weight layers. The matches here and on [`LayerKind`] have no catch-all arm, so a new
//! operation or kind of layer does not compile until each part has said what it does with it.

use super::{Graph, NodeId, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LayerKind {
    Matrix,
    Filters { groups: usize, transposed: bool },
    Grid,
}

/// One use of a weight matrix, filter or table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub kind: LayerKind,
    /// The number of the operand that its Wᵀ leads to.
    pub input: usize,
    pub weight: NodeId,
}

impl Graph {
    pub fn layer(&self, node: NodeId) -> Option<Layer> {
        let kind = match self.nodes[node].op {
            Op::MatMul => LayerKind::Matrix,
            Op::Conv { groups, transposed, .. } => LayerKind::Filters { groups, transposed },
            Op::HashGrid(_) => LayerKind::Grid,
            Op::Input(_)
            | Op::Parameter(_)
            | Op::Constant(_)
            | Op::Elementwise(..)
            | Op::Resample
            | Op::SumPool(_)
            | Op::MaxPool(_)
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Slice(_)
            | Op::Expand(_)
            | Op::Concat(_)
            | Op::Sum(_)
            | Op::MaxMin
            | Op::Softmax(_)
            | Op::LogSoftmax(_)
            | Op::Normalize { .. } => return None,
        };
        // A product of two activations is weight-free, and one of two weights is itself a weight.
        let operands = &self.nodes[node].operands;
        let [first, second] = [0, 1].map(|number| self.nodes[operands[number]].batched);
        (first != second).then(|| Layer {
            kind,
            input: usize::from(second),
            weight: operands[usize::from(first)],
        })
    }

    /// If `node` is a weight layer, the number of the operand that its Wᵀ leads to.
    pub fn crossing(&self, node: NodeId) -> Option<usize> {
        self.layer(node).map(|layer| layer.input)
    }
}

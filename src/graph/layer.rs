//! Which nodes are weight layers. The matches here and on [`LayerKind`] have no catch-all arm, so a new
//! operation or kind of layer does not compile until each part has said what it does with it.

use super::{Graph, NodeId, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LayerKind {
    Matrix,
    Filters { groups: usize, transposed: bool },
    Grid,
    Embedding,
}

/// One use of a weight matrix, filter or table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub kind: LayerKind,
    /// The number of the operand that it is applied to.
    pub input: usize,
    pub weight: NodeId,
}

impl Graph {
    pub fn layer(&self, node: NodeId) -> Option<Layer> {
        let kind = match self.nodes[node].op {
            Op::MatMul => LayerKind::Matrix,
            Op::Conv { groups, transposed, .. } => LayerKind::Filters { groups, transposed },
            Op::HashGrid(_) => LayerKind::Grid,
            Op::Gather(_) => {
                // A look-up in an activation or in a constant only moves values.
                let table = &self.nodes[self.nodes[node].operands[0]];
                (table.learns && !table.varies).then_some(LayerKind::Embedding)?
            }
            Op::Input(_)
            | Op::Parameter(_)
            | Op::Constant(_)
            | Op::Statistic(_)
            | Op::BatchNorm { .. }
            | Op::Dropout { .. }
            | Op::Elementwise(..)
            | Op::Attention(_)
            | Op::Resample(_)
            | Op::Scatter { .. }
            | Op::Guard(_)
            | Op::Max(_)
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
        let [first, second] = [0, 1].map(|number| self.nodes[operands[number]].varies);
        (first != second).then(|| Layer {
            kind,
            input: usize::from(second),
            weight: operands[usize::from(first)],
        })
    }

    /// If `node` is a weight layer, the number of the operand that it is applied to.
    pub fn crossing(&self, node: NodeId) -> Option<usize> {
        self.layer(node).map(|layer| layer.input)
    }

    /// The node that a layer's Wᵀ leads to. An embedding's indices take no gradient, so it has none.
    pub fn behind(&self, layer: NodeId) -> Option<NodeId> {
        let crossing = self.crossing(layer)?;
        self.differentiable_operands(layer).find(|&(number, _)| number == crossing).map(|(_, node)| node)
    }
}

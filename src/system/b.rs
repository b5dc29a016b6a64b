//! The structure of B in (I − B) X* = G: which layers there are, and how far a gradient travels.
//!
//! B is never stored. Its two factors are the graph itself: each weight layer's Wᵀ, and the
//! weight-free operations in reverse order.

use crate::graph::{Graph, NodeId};

/// The fewest and the most weight layers that a path from the loss to a node crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Crossings {
    pub fewest: usize,
    pub most: usize,
}

#[derive(Debug)]
pub(crate) struct B {
    /// The weight layers that a gradient reaches, in the graph's order: B's block rows and columns.
    pub layers: Vec<NodeId>,
    /// For each node; `None` where no gradient arrives.
    pub crossings: Vec<Option<Crossings>>,
    /// The weight depth d, the least power at which Bᵈ = 0.
    pub depth: usize,
}

impl B {
    pub fn of(graph: &Graph) -> Self {
        let mut crossings = vec![None; graph.nodes.len()];
        graph
            .outputs
            .iter()
            .for_each(|output| crossings[output.node] = Some(Crossings { fewest: 0, most: 0 }));
        let mut layers = Vec::new();
        let mut depth = 0;
        for node in (0..graph.nodes.len()).rev() {
            let Some(here) = crossings[node] else { continue };
            if graph.crossing(node).is_some() {
                layers.push(node);
                depth = depth.max(here.most + 1);
            }
            for (operand, crossed) in edges(graph, node) {
                let fewest = here.fewest + crossed;
                let most = here.most + crossed;
                let known = crossings[operand].get_or_insert(Crossings { fewest, most });
                *known = Crossings { fewest: known.fewest.min(fewest), most: known.most.max(most) };
            }
        }
        layers.reverse();
        Self { layers, crossings, depth }
    }

    /// Whether a gradient arrives at a node, where the series is cut after so many `terms`.
    pub fn reaches(&self, node: NodeId, terms: Option<usize>) -> bool {
        self.crossings[node].is_some_and(|paths| terms.is_none_or(|terms| paths.fewest < terms))
    }

    /// Whether each layer is reached by one term of the series only, as in a chain.
    pub fn is_single_path(&self) -> bool {
        self.layers.iter().filter_map(|&layer| self.crossings[layer]).all(|paths| paths.fewest == paths.most)
    }
}

/// Where a gradient goes from `node`, each with the number of layers (0 or 1) crossed on the way.
pub(crate) fn edges(graph: &Graph, node: NodeId) -> impl Iterator<Item = (NodeId, usize)> {
    let crossing = graph.crossing(node);
    graph
        .differentiable_operands(node)
        .map(move |(number, operand)| (operand, usize::from(crossing == Some(number))))
}

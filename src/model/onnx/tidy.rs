//! The last step of an import: drops what the outputs don't need, joins products with their biases, and
//! makes one operation of attention.

use std::collections::HashMap;

use super::heads;
use crate::base::Result;
use crate::graph::attention::{Adjustment, Attention, Dropout};
use crate::graph::{Graph, Input, NodeId, Op, Output, masks};
use crate::program::attending::{Band, TILE};

/// So many queries make a block, or more while their scores for one row are within [`SCORES`]. Up to twice as
/// many are not cut at all.
const FEWEST_QUERIES: usize = 128;
const SCORES: usize = 1 << 18;
/// The most scales, biases and masks between the scores and their softmax.
const MOST_ADJUSTMENTS: usize = 8;

/// What takes the place of a node and of some before it.
struct Joined {
    /// The node that it is called after.
    name: NodeId,
    op: Op,
    operands: Vec<NodeId>,
}

/// A copy of `graph` that starts with the inputs and those of the nodes `first` that are needed. They
/// have no operands, and give the parameters their order.
pub(crate) fn tidy(graph: &Graph, first: &[NodeId]) -> Result<Graph> {
    let patterns = Patterns { graph, uses: uses(graph, &HashMap::new()) };
    let live = (0..graph.nodes.len()).filter(|&id| patterns.uses[id] > 0);
    let join = |id: NodeId| Some((id, patterns.attention(id).or_else(|| patterns.biased(id))?));
    let joined: HashMap<NodeId, Joined> = live.filter_map(join).collect();

    let mut uses = uses(graph, &joined);
    let mut tidied = Graph { fixed_batch: graph.fixed_batch, ..Graph::default() };
    let mut renumbered = vec![0; graph.nodes.len()];
    for input in &graph.inputs {
        renumbered[input.node] = tidied.nodes.len();
        tidied.inputs.push(Input { node: tidied.nodes.len(), ..input.clone() });
        tidied.nodes.push(graph.nodes[input.node].clone());
        uses[input.node] = 0;
    }
    for id in first.iter().copied().chain(0..graph.nodes.len()) {
        if std::mem::take(&mut uses[id]) == 0 {
            continue;
        }
        let node = &graph.nodes[id];
        let (name, op, operands) = match joined.get(&id) {
            Some(Joined { name, op, operands }) => (&graph.nodes[*name].name, op, operands),
            None => (&node.name, &node.op, &node.operands),
        };
        let operands: Vec<NodeId> = operands.iter().map(|&old| renumbered[old]).collect();
        renumbered[id] = match op {
            Op::Parameter(index) => tidied.add_parameter(name, graph.parameters[*index].values.clone())?,
            _ => tidied.add(name, op.clone(), &operands)?,
        };
    }
    let output = |old: &Output| Output { name: old.name.clone(), node: renumbered[old.node] };
    tidied.outputs = graph.outputs.iter().map(output).collect();
    heads::share(&tidied)?.map_or(Ok(tidied), |shared| tidy(&shared, &[]))
}

/// How often each node is read, by an output or by a node that one needs.
fn uses(graph: &Graph, joined: &HashMap<NodeId, Joined>) -> Vec<usize> {
    let mut uses = vec![0_usize; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| uses[output.node] += 1);
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if uses[id] > 0 {
            let operands = joined.get(&id).map_or(&node.operands, |joined| &joined.operands);
            operands.iter().for_each(|&operand| uses[operand] += 1);
        }
    }
    uses
}

/// For scores of this shape.
fn block_of_queries(shape: &[usize], band: Band) -> usize {
    let [queries, keys] = [2, 1].map(|from_end| shape[shape.len() - from_end]);
    let for_query = shape.iter().product::<usize>() / queries;
    let fewest = if queries <= 2 * FEWEST_QUERIES { 2 } else { 1 };
    let fitting = (SCORES / for_query / FEWEST_QUERIES).max(fewest) * FEWEST_QUERIES;
    // Only a block can leave out keys.
    if band == Band::whole(queries, keys) {
        fitting
    } else {
        fitting.min((queries / 8).next_multiple_of(TILE).max(TILE))
    }
}

struct Patterns<'a> {
    graph: &'a Graph,
    uses: Vec<usize>,
}

impl Patterns<'_> {
    /// An Add of a product and its bias.
    fn biased(&self, id: NodeId) -> Option<Joined> {
        let (nodes, &[a, b]) = (&self.graph.nodes, self.graph.operands_of(id, "Add")?) else { return None };
        let (product, bias) = [(a, b), (b, a)].into_iter().find(|&(product, bias)| {
            let fits = nodes[product].shape == nodes[id].shape
                && !nodes[bias].varies
                && self.attention(product).is_none();
            matches!(nodes[product].op, Op::MatMul | Op::Conv { .. }) && self.uses[product] == 1 && fits
        })?;
        let operands = [&nodes[product].operands[..], &[bias]].concat();
        Some(Joined { name: product, op: nodes[product].op.clone(), operands })
    }

    /// The factors of a product of two activations.
    fn factors(&self, id: NodeId) -> Option<[NodeId; 2]> {
        let node = &self.graph.nodes[id];
        let factors: [NodeId; 2] = node.operands[..].try_into().ok().filter(|_| node.op == Op::MatMul)?;
        factors.iter().all(|&factor| self.graph.nodes[factor].varies).then_some(factors)
    }

    /// The x of Where(IsNaN(x), 0, x), by which exporters empty the rows that may attend to nothing.
    fn without_nans(&self, id: NodeId) -> Option<NodeId> {
        let &[is_nan, zero, x] = self.graph.operands_of(id, "Where")? else { return None };
        let is_zero = match &self.graph.nodes[zero].op {
            Op::Constant(array) => array.values() == [0.0],
            Op::Parameter(index) => {
                self.graph.nodes[zero].shape.is_empty()
                    && self.graph.parameters[*index].values.values() == [0.0]
            }
            _ => false,
        };
        let alone = [self.uses[id], self.uses[is_nan], self.uses[x]] == [1, 1, 2];
        (is_zero && alone && self.graph.operands_of(is_nan, "IsNaN")? == [x]).then_some(x)
    }

    fn attention(&self, id: NodeId) -> Option<Joined> {
        let [mut weights, values] = self.factors(id)?;
        let mut dropout = None;
        if let (Op::Dropout { ratio, stream, .. }, 1) = (&self.graph.nodes[weights].op, self.uses[weights]) {
            dropout = Some(Dropout { ratio: *ratio, stream: *stream });
            weights = self.graph.nodes[weights].operands[0];
        }
        let softmax = self.without_nans(weights).or((self.uses[weights] == 1).then_some(weights))?;
        let node = &self.graph.nodes[softmax];
        let fits =
            node.shape == self.graph.nodes[weights].shape && node.batched == self.graph.nodes[id].batched;
        if node.op != Op::Softmax(node.shape.len() - 1) || !fits {
            return None;
        }
        let masked = node.operands[0];
        let (adjustments, mut operands) = self.scores(masked, softmax, MOST_ADJUSTMENTS)?;
        operands.insert(2, values);
        let raw =
            adjustments.iter().rev().fold(masked, |id, step| self.graph.nodes[id].operands[step.scores]);
        let band = masks::band(self.graph, raw, masked);
        let block = block_of_queries(&node.shape, band);
        let op = Op::Attention(Attention { adjustments, dropout, band, block });
        Some(Joined { name: softmax, op, operands })
    }

    /// How `id` follows from queries and keys: the adjustments, and those two with the adjustments' operands.
    fn scores(&self, id: NodeId, softmax: NodeId, most: usize) -> Option<(Vec<Adjustment>, Vec<NodeId>)> {
        let node = &self.graph.nodes[id];
        let like = &self.graph.nodes[softmax];
        if self.uses[id] != 1 || node.shape != like.shape || node.batched != like.batched {
            return None;
        }
        let Op::Elementwise(function, settings) = node.op else {
            return Some((Vec::new(), self.factors(id)?.to_vec()));
        };
        if function.kink.is_some() {
            return None;
        }
        self.graph.differentiable_operands(id).find_map(|(scores, operand)| {
            let (mut adjustments, mut operands) = self.scores(operand, softmax, most.checked_sub(1)?)?;
            adjustments.push(Adjustment { function, settings, scores });
            operands.extend(node.operands.iter().filter(|&&other| other != operand));
            Some((adjustments, operands))
        })
    }
}

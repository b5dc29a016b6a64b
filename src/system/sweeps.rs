//! The scheduler: orders the sweeps that solve (I − B) X* = G. Both devices run what it lists.

use std::collections::BTreeSet;
use std::fmt;

use crate::graph::{Graph, NodeId};
use crate::system::b::{B, Crossings, edges};

/// The series is written out while it meets each node no more often than this, on average. Its length grows with
/// the square of a residual network's depth, so beyond that one sweep is written and repeated.
const MOST_VISITS: usize = 16;

/// How (I − B) X* = G is solved. Both take d sweeps, d being the weight depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// The series X* = G + BG + … + Bᵈ⁻¹G, one term a sweep. It can be cut short, but on a
    /// residual network it applies O(d²) of the Wᵀ.
    Neumann,
    /// Block back-substitution, which applies each Wᵀ once.
    Substitution,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Neumann => "neumann",
            Self::Substitution => "substitution",
        })
    }
}

/// One application of B (or, in sweep 0, the forming of G).
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sweep {
    /// B's first factor: the layers whose Wᵀ is applied to what last arrived there.
    pub cross: Vec<NodeId>,
    /// B's second factor: the weight-free nodes that pass their gradient on, last first.
    pub pull: Vec<NodeId>,
    /// The layers at which gradient arrives, and is added to X*.
    pub reach: Vec<NodeId>,
    /// The layers whose X* is now complete, so that their weights' gradients can be formed.
    pub finish: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sweeps {
    pub schedule: Schedule,
    /// The sweeps, and after them the carrying of the result to the input where that is needed.
    pub list: Vec<Sweep>,
    /// If so, the list has one sweep that applies all of B, and it runs this many times.
    pub repeats: Option<usize>,
    /// How many of them count as sweeps.
    pub count: usize,
    /// For each node, the fewest crossings from it to something that wants a gradient.
    distance: Vec<Option<usize>>,
    /// Paths with this many crossings or more are dropped.
    terms: usize,
}

impl Sweeps {
    /// Schedules the work that the `wanted` nodes (parameters, the input) need, and no other.
    pub fn new(graph: &Graph, b: &B, wanted: &[NodeId], schedule: Schedule, terms: Option<usize>) -> Self {
        let mut distance = vec![None; graph.nodes.len()];
        wanted.iter().for_each(|&node| distance[node] = Some(0));
        for node in 0..graph.nodes.len() {
            let onward =
                edges(graph, node).filter_map(|(operand, crossed)| Some(distance[operand]? + crossed));
            distance[node] = onward.chain(distance[node]).min();
        }
        let terms = terms.unwrap_or(usize::MAX);
        let mut sweeps = Self { schedule, list: Vec::new(), repeats: None, count: 0, distance, terms };
        let mut visits = 0;
        let is_short = |sweep: Sweep| {
            visits += sweep.pull.len() + sweep.reach.len();
            (visits <= MOST_VISITS * graph.nodes.len()).then_some(sweep)
        };
        let series =
            (schedule == Schedule::Neumann).then(|| sweeps.series(graph).map(is_short).collect()).flatten();
        let is_repeated = schedule == Schedule::Neumann && series.is_none();
        sweeps.list = series.unwrap_or_else(|| sweeps.substitution(graph, b));
        let mut finished = vec![false; graph.nodes.len()];
        for sweep in sweeps.list.iter_mut().rev() {
            sweep.finish = sweep.reach.iter().copied().filter(|&layer| !finished[layer]).collect();
            sweep.finish.iter().for_each(|&layer| finished[layer] = true);
        }
        let count = sweeps.list.len().min(terms);
        sweeps.count = count.min(b.depth);
        if is_repeated { Self { repeats: Some(count), ..sweeps.at_once() } } else { sweeps }
    }

    /// For each sweep, the layers at which gradient arrives.
    pub fn reached(&self, graph: &Graph) -> Vec<Vec<NodeId>> {
        let list = if self.repeats.is_some() { self.series(graph).collect() } else { self.list.clone() };
        list.into_iter().take(self.count).map(|sweep| sweep.reach).collect()
    }

    /// The same work as a single sweep, which applies all of B at once.
    fn at_once(self) -> Self {
        let mut all = Sweep::default();
        for Sweep { cross, pull, reach, finish } in self.list {
            all.cross.extend(cross);
            all.pull.extend(pull);
            all.reach.extend(reach);
            all.finish.extend(finish);
        }
        Self { list: vec![all], ..self }
    }

    /// Whether gradient that arrives at `node` in sweep `k` is of use to anything wanted.
    pub fn needs(&self, node: NodeId, k: usize) -> bool {
        self.distance[node].is_some_and(|further| k + further < self.terms)
    }

    /// The operand that `layer`'s Wᵀ leads to, if sweep `k` needs it.
    fn across(&self, graph: &Graph, layer: NodeId, k: usize) -> Option<NodeId> {
        graph.behind(layer).filter(|&operand| self.needs(operand, k))
    }

    /// Sweep k forms BᵏG, touching only the nodes where that term can be non-zero.
    fn series(&self, graph: &Graph) -> impl Iterator<Item = Sweep> {
        let outputs = graph.outputs.iter().map(|output| output.node);
        let mut live: BTreeSet<NodeId> =
            outputs.filter(|&node| graph.nodes[node].varies && self.needs(node, 0)).collect();
        let mut cross = Vec::new();
        (0..).map_while(move |k| {
            live.first()?;
            let mut sweep = Sweep { cross: std::mem::take(&mut cross), ..Sweep::default() };
            while let Some(node) = live.pop_last() {
                if graph.crossing(node).is_some() {
                    sweep.reach.push(node);
                } else if !graph.nodes[node].operands.is_empty() {
                    sweep.pull.push(node);
                    let operands = graph.differentiable_operands(node).map(|(_, operand)| operand);
                    live.extend(
                        operands.filter(|&operand| graph.nodes[operand].varies && self.needs(operand, k)),
                    );
                }
            }
            (cross, live) = sweep
                .reach
                .iter()
                .filter_map(|&layer| Some((layer, self.across(graph, layer, k + 1)?)))
                .unzip();
            Some(sweep)
        })
    }

    /// Sweep k handles the nodes whose longest path from the loss crosses k layers. By then all
    /// their gradient has arrived, so each is handled once.
    fn substitution(&self, graph: &Graph, b: &B) -> Vec<Sweep> {
        let mut list = vec![Sweep::default(); b.depth + 1];
        let is_inner = |&node: &NodeId| graph.nodes[node].varies && !graph.nodes[node].operands.is_empty();
        for node in (0..graph.nodes.len()).rev().filter(is_inner) {
            let Some(Crossings { fewest, most: k }) =
                b.crossings[node].filter(|paths| self.needs(node, paths.fewest))
            else {
                continue;
            };
            if graph.crossing(node).is_none() {
                list[k].pull.push(node);
                continue;
            }
            list[k].reach.push(node);
            if self.across(graph, node, fewest + 1).is_some() {
                list[k + 1].cross.push(node);
            }
        }
        while list.last() == Some(&Sweep::default()) {
            list.pop();
        }
        list
    }
}

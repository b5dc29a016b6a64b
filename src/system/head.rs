//! A wide last layer and its cross-entropy, a block of positions at a time. So the logits are never whole.
//!
//! The *head* is all that the loss reaches across no weight layer, with the layers that it ends at. Sweep 0 and the Wᵀ
//! of sweep 1 concern nothing else, so they run in the same cycle. The positions that have a label are gathered first,
//! and the cycle ends with the last of them.

use std::collections::BTreeSet;

use super::backward::{Backward, Plain};
use super::forward::Forward;
use super::loss::{Form, IGNORED};
use super::ports::Ports;
use super::series::Kept;
use super::sweeps::{Sweep, Sweeps};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::{Cycle, Location, Over, Size, View, Writer};

/// With fewer classes the logits are no larger than other activations.
const FEWEST_CLASSES: usize = 1024;
/// The positions of a block, over all its rows, that repay reading the weights again.
const BLOCK: usize = 256;

pub(crate) struct WideHead {
    /// The same graph, but that the head and the nodes that it reads have the positions of one block.
    graph: Graph,
    nodes: BTreeSet<NodeId>,
    /// What its layers are applied to.
    sources: BTreeSet<NodeId>,
    /// The positions of a row, and those of a block.
    positions: usize,
    block: usize,
}

fn width(node: &Node) -> usize {
    node.shape.last().copied().unwrap_or(1)
}

fn positions_of(node: &Node) -> usize {
    node.shape.iter().product::<usize>() / width(node)
}

impl WideHead {
    /// `None` unless the graph has such a head, and it pays for a batch of `rows` on a device that binds `limit` elements.
    pub fn of(graph: &Graph, forms: &[Form], rows: usize, limit: usize) -> Option<Self> {
        let output = &graph.nodes[graph.output()];
        let &[Form::Classes { axis, .. }] = forms else { return None };
        let positions = positions_of(output);
        let wanted = (positions / 4).max(BLOCK / rows).clamp(BLOCK / 8, BLOCK).next_multiple_of(4);
        let block = wanted.min(limit / 2 / width(output)).max(1);
        if axis + 1 != output.shape.len() || width(output) < FEWEST_CLASSES || block >= positions {
            return None;
        }
        let mut nodes = BTreeSet::from([graph.output()]);
        let mut sources = BTreeSet::new();
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            let varying = node.operands.iter().copied().filter(|&operand| graph.nodes[operand].varies);
            match nodes.contains(&id) {
                true if !is_by_position(graph, id, positions) => return None,
                true if node.op == Op::MatMul => sources.extend(varying),
                true => nodes.extend(varying),
                false => {}
            }
        }
        let mut others = graph.nodes.iter().enumerate().filter(|(id, _)| !nodes.contains(id));
        if !nodes.is_disjoint(&sources)
            || others.any(|(_, node)| node.operands.iter().any(|read| nodes.contains(read)))
        {
            return None;
        }
        let mut graph = graph.clone();
        for &id in nodes.union(&sources) {
            let node = &mut graph.nodes[id];
            node.shape = [vec![1; node.shape.len() - 2], vec![block, width(node)]].concat();
            if let Op::Reshape(shape) = &mut node.op {
                shape.clone_from(&node.shape);
            }
        }
        Some(Self { graph, nodes, sources, positions, block })
    }

    /// Writes the loss to its place, and the head's part of the sweeps. Leaves the gradients that it hands on pending in
    /// `backward`, and returns the sweeps that remain.
    pub(super) fn backward(
        &self,
        w: &mut Writer,
        (graph, ports, forward): (&Graph, &Ports, &Forward),
        (sweeps, backward): (&Sweeps, &mut Backward<Plain>),
        loss: Location,
    ) -> Sweeps {
        let mut rest = sweeps.clone();
        let first = rest.list.first_mut().map(std::mem::take).unwrap_or_default();
        let cross = rest.list.get_mut(1).map(|sweep| std::mem::take(&mut sweep.cross)).unwrap_or_default();
        let turn = self.begin(w, ports, forward, None);
        let seed = turn.add_loss(w, ports, loss);
        let mut block = Backward::new(&self.graph, &turn.forward, Plain);
        block.seed(w, [seed]);
        block.sweep(w, &first, |node| sweeps.needs(node, 0));
        for &layer in &first.finish {
            let x_star = block.term[layer].clone().expect("the sweep reached this layer");
            block.finish(w, sweeps, layer, &x_star);
        }
        block.sweep(w, &Sweep { cross, ..Sweep::default() }, |_| false);

        let mut spread = Vec::new();
        let mut summed = Vec::new();
        for id in 0..graph.nodes.len() {
            let Some(gradient) = block.take(w, id) else { continue };
            if self.sources.contains(&id) {
                spread.push((id, turn.put_back(w, &gradient)));
                continue;
            }
            let kept = Kept::new(w, (graph, forward), id);
            let before = kept.load(w);
            let sum = turn.added(w, &before, &gradient);
            kept.store(w, &sum);
            summed.push((id, kept));
        }
        turn.end(w);
        for (id, location) in spread {
            backward.pending[id] = Some(w.load(location, &graph.nodes[id].shape));
        }
        summed.into_iter().for_each(|(id, kept)| backward.pending[id] = Some(kept.load(w)));
        rest
    }

    /// Writes the loss of the rows that are `counted` to its place. Returns the place that gets the likeliest class of
    /// each position that has a label.
    pub fn score(
        &self,
        w: &mut Writer,
        (ports, forward): (&Ports, &Forward),
        counted: Option<&View>,
        loss: Location,
    ) -> Location {
        let turn = self.begin(w, ports, forward, counted);
        turn.add_loss(w, ports, loss);
        let logits = &turn.forward.outputs[0];
        let along = [logits.dims.len() - 1];
        let peak = w.fold(Over::max(&along), &[logits], |v| v[0]);
        let classes = View::index(&logits.dims, along[0]);
        let beyond = -(logits.dims[along[0]] as f64);
        let first =
            w.fold(Over::max(&along), &[logits, &peak, &classes], |v| v[0].below(v[1]).select(beyond, -v[2]));
        let answers = w.map(&[&first], |v| -v[0]);
        let location = turn.put_back(w, &answers);
        turn.end(w);
        location
    }

    /// Starts the cycle, and writes the forward pass of one block.
    fn begin(&self, w: &mut Writer, ports: &Ports, whole: &Forward, counted: Option<&View>) -> Turn<'_> {
        let Self { positions, block, .. } = *self;
        w.label = "labels".into();
        let mut labels = ports.load(w, 0);
        if let Some(counted) = counted {
            let counted = counted.placed(&labels.dims, |_| 0);
            labels = w.map(&[&labels, &counted], |v| v[1].select(v[0], f64::from(IGNORED)));
        }
        let labels = w.reshape(&labels, &[positions, 1]);
        let [own, other] = [0, 1].map(|axis| View::index(&[positions, positions], axis));
        let ranks = w.fold(Over::sum(&[1]), &[&labels.transposed(&[1, 0]), &own, &other], |v| {
            v[0].equals(f64::from(IGNORED)).select(0.0, v[1].at_least(v[2]))
        });
        let tables = self
            .sources
            .iter()
            .map(|&id| w.reshape(&whole.values[id], &[positions, width(&self.graph.nodes[id])]));
        let tables = Vec::from_iter(tables);
        let counter = Location::start(w.program.add_slot(Size::fixed(1)));
        w.fill(counter.slot, 0.0);

        let start = w.next_phase();
        let done = w.load(counter, &[]);
        // The position of the label that has each rank, or the end of the row if there are not so many.
        let ahead = View::index(&[block, positions], 0);
        let found = w.fold(Over::sum(&[1]), &[&ranks.transposed(&[1, 0]), &ahead, &done], |v| {
            (v[1] + v[2]).at_least(v[0])
        });
        let places = w.map(&[&found], |v| v[0].min((positions - 1) as f64));
        let picked = w.gather(&labels, 0, &places);
        let block_labels =
            w.map(&[&picked, &found], |v| v[1].below(positions as f64).select(v[0], f64::from(IGNORED)));
        let mut forward = whole.clone();
        for (&id, table) in self.sources.iter().zip(&tables) {
            let picked = w.gather(table, 0, &places);
            forward.values[id] = w.reshape(&picked, &self.graph.nodes[id].shape);
        }
        forward.again(w, &self.graph, self.nodes.iter().copied());
        Turn { head: self, start, counter, done, labels, ranks, block_labels, forward }
    }
}

/// Whether a node of a head works on each of so many positions by itself.
fn is_by_position(graph: &Graph, id: NodeId, positions: usize) -> bool {
    let node = &graph.nodes[id];
    let has_positions = |node: &Node| node.batched && node.shape.len() > 1 && positions_of(node) == positions;
    let fits = |(number, &operand): (usize, &NodeId)| match &graph.nodes[operand] {
        operand if operand.varies => has_positions(operand),
        operand if node.op == Op::MatMul && number == 1 => operand.shape.len() == 2,
        operand => positions_of(operand) == 1,
    };
    let is_plain = match node.op {
        Op::MatMul => graph.crossing(id) == Some(0),
        Op::Elementwise(function, _) => function.kink.is_none(),
        Op::Reshape(_) => true,
        Op::Concat(axis) | Op::LogSoftmax(axis) => axis + 1 == node.shape.len(),
        _ => false,
    };
    is_plain && has_positions(node) && node.operands.iter().enumerate().all(fits)
}

/// The cycle while it is written.
struct Turn<'a> {
    head: &'a WideHead,
    start: usize,
    /// Holds how many of a row's labels earlier turns have taken, and that number.
    counter: Location,
    done: View,
    /// For each position: its label, and the count of the labels up to it.
    labels: View,
    ranks: View,
    block_labels: View,
    forward: Forward,
}

impl Turn<'_> {
    fn added(&self, w: &mut Writer, before: &View, more: &View) -> View {
        w.map(&[before, more, &self.done], |v| v[2].select(v[0] + v[1], v[1]))
    }

    /// Adds the block's part of the loss to its place, and returns ∂loss/∂logits.
    fn add_loss(&self, w: &mut Writer, ports: &Ports, loss: Location) -> View {
        let logits = &self.forward.outputs[0];
        let form = ports.forms[0];
        let labels = w.reshape(&self.block_labels, &form.target_dims(&logits.dims));
        // The mean is over a row's positions, and not over the block's.
        let share = self.head.block as f64 / self.head.positions as f64;
        let scale = match ports.scales.filter(|_| ports.criterion.counts_labels(form)) {
            Some(slot) => w.load(Location::start(slot), &[]),
            None => View::counting(&[], 1, 0),
        };
        let scale = w.map(&[&scale], |v| v[0] * share);
        let (terms, seed) = ports.criterion.write(w, form, [logits, &labels], Some(&scale));
        let here = w.total(&[&terms], |v| v[0]);
        let before = w.load(loss, &[]);
        let sum = self.added(w, &before, &here);
        w.store(&sum, loss);
        seed
    }

    /// Puts the block's lines at their positions in a new slot, which has zeros at those with no label.
    fn put_back(&self, w: &mut Writer, lines: &View) -> Location {
        let WideHead { positions, block, .. } = *self.head;
        let width = lines.len() / block;
        let lines = w.reshape(lines, &[block, width]);
        let (first, stride) = w.table(&lines, 0);
        let location = Location::start(w.program.add_slot(Size::per_row(positions * width)));
        let before = w.load(location, &[positions, width]);
        let all = w.map(&[&before, &first, &self.ranks, &self.labels, &self.done], |v| {
            let line = v[2] - v[4] - 1.0;
            let is_here =
                v[3].equals(f64::from(IGNORED)).select(0.0, line.at_least(0.0) * line.below(block as f64));
            is_here.select(v[1].lookup(stride, is_here.select(line, 0.0)), v[4].select(v[0], 0.0))
        });
        w.store(&all, location);
        location
    }

    fn end(&self, w: &mut Writer) {
        let WideHead { positions, block, .. } = *self.head;
        w.next_phase();
        let done = w.load(self.counter, &[]);
        let next = w.map(&[&done], |v| v[0] + block as f64);
        w.store(&next, self.counter);
        let phases = self.start..w.next_phase();
        w.program.cycles.0.push(Cycle { phases, times: positions.div_ceil(block), labels: Some(block) });
    }
}

//! The forward pass: each operation's value, as instructions.

use std::collections::HashMap;

use super::indexing::{self, largest, resample, scatter_largest, scatter_sum};
use super::noise::{Noise, masked};
use super::norms::{Sample, by_statistics, cancelled_biases};
use super::ports::Port;
use super::products::product;
use super::weights::Weights;
use super::windows::Sliding;
use super::{attention, grid};
use crate::graph::function::{Function, Point, Rule};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::{Over, View, Writer, common_dims};

/// Each node's value, and what its derivative will want besides.
#[derive(Clone)]
pub(crate) struct Forward {
    pub values: Vec<View>,
    /// The graph's outputs, with NaN in each row that has failed a guard.
    pub outputs: Vec<View>,
    /// Such as a kink's piece, or a normalisation's 1 / deviation.
    pub saved: Vec<Vec<View>>,
    /// The same for each node of attention.
    pub(super) attended: HashMap<NodeId, attention::Attended>,
    /// In training, the [`cancelled_biases`].
    pub(super) cancelled: Vec<bool>,
    /// Above 0 for each row that has failed a guard.
    faults: Option<View>,
}

impl Forward {
    /// Writes the pass as inference has it, on the inputs in their slots.
    pub fn new(w: &mut Writer, graph: &Graph, weights: &Weights, inputs: &[Port]) -> Self {
        Self::with(w, graph, weights, inputs, None)
    }

    /// With `training`, dropout and batch norm act as they do there.
    pub(super) fn with(
        w: &mut Writer,
        graph: &Graph,
        weights: &Weights,
        inputs: &[Port],
        training: Option<Noise>,
    ) -> Self {
        let cancelled = training.map_or(Vec::new(), |_| cancelled_biases(graph));
        let mut forward = Self {
            values: Vec::new(),
            outputs: Vec::new(),
            saved: Vec::new(),
            attended: HashMap::new(),
            cancelled,
            faults: None,
        };
        let mut locations = weights.locations.clone();
        graph
            .inputs
            .iter()
            .zip(inputs)
            .for_each(|(input, port)| locations[input.node] = Some(port.location()));
        for (node, location) in graph.nodes.iter().zip(locations) {
            w.label = node.name.as_str().into();
            let (value, saved) = match (location, &node.op) {
                (Some(location), _) => (w.load(location, &node.shape), Vec::new()),
                (None, Op::Attention(layout)) => {
                    let keys = training
                        .zip(layout.dropout)
                        .map(|(noise, of)| noise.keys(w, of.stream, node.batched));
                    let (value, kept) =
                        attention::forward(w, layout, &forward.operands(node), &keys.unwrap_or_default());
                    forward.attended.insert(forward.values.len(), kept);
                    (value, Vec::new())
                }
                _ => evaluate(w, node, &forward.operands(node), training),
            };
            if let Op::Guard(bounds) = node.op {
                let found = indexing::fault(w, &value, bounds);
                forward.faults = Some(
                    forward.faults.map_or(found.clone(), |known| w.map(&[&known, &found], |v| v[0] + v[1])),
                );
            }
            forward.values.push(value);
            forward.saved.push(saved);
        }
        forward.write_outputs(w, graph);
        forward
    }

    /// Writes some nodes again, on the values that their operands now have, and then the outputs.
    pub(super) fn again(&mut self, w: &mut Writer, graph: &Graph, nodes: impl Iterator<Item = NodeId>) {
        for id in nodes {
            let node = &graph.nodes[id];
            w.label = node.name.as_str().into();
            (self.values[id], self.saved[id]) = evaluate(w, node, &self.operands(node), None);
        }
        self.write_outputs(w, graph);
    }

    fn write_outputs(&mut self, w: &mut Writer, graph: &Graph) {
        self.outputs.clear();
        for output in &graph.outputs {
            w.label = output.name.as_str().into();
            let value = &self.values[output.node];
            self.outputs.push(match self.faults.as_ref().filter(|_| graph.nodes[output.node].batched) {
                Some(faults) => w.map(&[faults, value], |v| v[0].select(f64::NAN, v[1])),
                None => value.clone(),
            });
        }
    }

    pub(super) fn operands(&self, node: &Node) -> Vec<&View> {
        node.operands.iter().map(|&operand| &self.values[operand]).collect()
    }
}

/// Concatenates parts. One loop takes as many as a kernel can bind, each padded with zeros to the whole.
pub(super) fn joined(w: &mut Writer, axis: usize, parts: &[View]) -> View {
    const AT_ONCE: usize = 6;
    if let [only] = parts {
        return only.clone();
    }
    let group = parts.len().div_ceil(AT_ONCE);
    let parts: Vec<View> = parts.chunks(group).map(|some| joined(w, axis, some)).collect();
    let len = parts.iter().map(|part| part.dims[axis]).sum();
    let mut start = 0;
    let pad = |part: &View| {
        start += part.dims[axis] as isize;
        part.along(axis, part.dims[axis] as isize - start, 1, len)
    };
    let padded: Vec<View> = parts.iter().map(pad).collect();
    w.map(&Vec::from_iter(&padded), |v| v[1..].iter().fold(v[0], |sum, &part| sum + part))
}

/// The largest of `x` along an axis, and the sum of exp(x − that).
fn peak_and_mass(w: &mut Writer, x: &View, axis: usize) -> (View, View) {
    let peak = w.fold(Over::max(&[axis]), &[x], |v| v[0]);
    let mass = w.fold(Over::sum(&[axis]), &[x, &peak], |v| v[0].minus_as_rounded(v[1]).exp());
    (peak, mass)
}

fn evaluate(w: &mut Writer, node: &Node, operands: &[&View], training: Option<Noise>) -> (View, Vec<View>) {
    let x = operands[0];
    let value = match &node.op {
        Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Statistic(_) => {
            unreachable!("leaves are loaded")
        }
        Op::Elementwise(function, settings) => return elementwise(w, function, *settings, operands),
        Op::MatMul | Op::Conv { .. } => {
            let product = match &node.op {
                Op::Conv { windows, groups, transposed } => {
                    let sums =
                        Sliding { windows, groups: *groups }.convolve(w, x, operands[1], *transposed, false);
                    w.reshape(&sums, &node.shape)
                }
                _ => product(w, x, operands[1], None),
            };
            match operands.get(2) {
                Some(bias) => w.map(&[&product, bias], |v| v[0] + v[1]),
                None => product,
            }
        }
        Op::Attention(_) => unreachable!("it keeps more than views"),
        Op::Resample(axis) => resample(w, x, *axis, &operands[1..]),
        Op::Gather(axis) => w.gather(x, *axis, operands[1]),
        Op::Scatter { axis, max: false, .. } => {
            // Each element of the result gets a unit of its own.
            let index = operands[1].broadcast(&common_dims(operands));
            scatter_sum(w, &node.shape, (*axis, false), x, &index)
        }
        Op::Scatter { axis, max: true, .. } => {
            return scatter_largest(w, &node.shape, *axis, [x, operands[1]]);
        }
        Op::Guard(_) => x.clone(),
        Op::Max(axes) => return largest(w, x, axes),
        Op::HashGrid(lattice) => return grid::forward(w, operands, *lattice, &node.shape),
        Op::SumPool(windows) => Sliding::by_channel(windows, x).sums(w, x),
        Op::MaxPool(windows) => return Sliding::by_channel(windows, x).peaks(w, x),
        Op::Reshape(shape) => w.reshape(x, shape),
        Op::Transpose(order) => x.transposed(order),
        Op::Slice(ranges) => x.sliced(ranges),
        Op::Expand(shape) => x.broadcast(shape),
        Op::Concat(axis) => joined(w, *axis, &Vec::from_iter(operands.iter().copied().cloned())),
        Op::Sum(axes) => w.fold(Over::sum(axes), &[x], |v| v[0]),
        Op::MaxMin => {
            let pairs = w.reshape(x, &[x.len() / 2, 2]);
            let swapped = w.kink(
                &[&pairs.along(1, 0, 1, 1), &pairs.along(1, 1, 1, 1)],
                |v| v[0].below(v[1]),
                |v| v[0] - v[1],
            );
            return (swap_pairs(w, x, &swapped), vec![swapped]);
        }
        Op::Softmax(axis) => {
            let (peak, mass) = peak_and_mass(w, x, *axis);
            w.map(&[x, &peak, &mass], |v| v[0].minus_as_rounded(v[1]).exp() / v[2])
        }
        Op::LogSoftmax(axis) => {
            let (peak, mass) = peak_and_mass(w, x, *axis);
            let log_mass = w.map(&[&mass], |v| v[0].log());
            w.map(&[x, &peak, &log_mass], |v| v[0].minus_as_rounded(v[1]) - v[2])
        }
        Op::BatchNorm { epsilon, .. } if training.is_none() => {
            let (value, scale) = by_statistics(w, operands, *epsilon);
            return (value, vec![scale]);
        }
        Op::Normalize { epsilon, .. } | Op::BatchNorm { epsilon, .. } => {
            let (value, saved) = Sample::of(node).normalise(w, x, *epsilon);
            return (value, saved.into());
        }
        Op::Dropout { ratio, stream, .. } => {
            let Some(noise) = training else { return (x.clone(), Vec::new()) };
            let keys = noise.keys(w, *stream, node.batched);
            return (masked(w, x, &keys, *ratio), keys);
        }
    };
    (value, Vec::new())
}

/// A function's value, and its piece if it has a kink.
fn elementwise(
    w: &mut Writer,
    function: &'static Function,
    settings: [f64; 2],
    operands: &[&View],
) -> (View, Vec<View>) {
    let arity = function.arity();
    let kink = |w: &mut Writer, views: &[&View]| {
        let kink = function.kink.as_ref()?;
        let piece = w.kink(
            views,
            |v| (kink.piece)(Point::new(v, arity, settings)),
            |v| (kink.distance)(Point::new(v, arity, settings)),
        );
        Some(piece)
    };
    if function.passes_no_gradient()
        && let Some(truth) = kink(w, operands)
    {
        w.set_tangent(&truth, |_, _| None);
        return (truth, Vec::new());
    }
    let value = w.compute(Over::sum(&[]), operands, |v| (function.value)(Point::new(v, arity, settings)));
    let piece = kink(w, &[operands, &[&value]].concat());
    // Its Jacobians are diagonal, so the rules that pull a gradient back also push a tangent on.
    let point = [operands, &[&value, piece.as_ref().unwrap_or(&value)]].concat();
    let point = Vec::from_iter(point.into_iter().cloned());
    w.set_tangent(&value, move |w, tangents| {
        let push = |(pull, operand): (&Option<Rule>, &View)| {
            let (pull, rate) = pull.zip(tangents.of(operand))?;
            Some(
                w.map(&Vec::from_iter(point.iter().chain([&rate])), |v| pull(Point::new(v, arity, settings))),
            )
        };
        let terms = Vec::from_iter(function.pulls.iter().zip(&point).filter_map(push));
        terms.into_iter().reduce(|a, b| w.map(&[&a, &b], |v| v[0] + v[1]))
    });
    (value, Vec::from_iter(piece))
}

/// Exchanges the two elements of each pair that is marked in `swapped`. It is its own transpose.
pub(super) fn swap_pairs(w: &mut Writer, x: &View, swapped: &View) -> View {
    let pairs = w.reshape(x, &[x.len() / 2, 2]);
    let sorted = w.map(&[swapped, &pairs.along(1, 1, -1, 2), &pairs], |v| v[0].select(v[1], v[2]));
    w.reshape(&sorted, &x.dims)
}

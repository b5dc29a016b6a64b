//! An upper bound on ‖f(x) − f(x′)‖ / ‖x − x′‖ over all inputs, from a rule for each operation.

use std::collections::HashMap;

use super::structure::{function, gate};
use super::weights::Fixed;
use crate::base::numbers::norm;
use crate::graph::function::{Function, Gain, Peak};
use crate::graph::grid::{Interpolation, Lattice};
use crate::graph::{Graph, NodeId, Op, Window};

/// Singular values are raised by this share, which is far more than their rounding error.
const MARGIN: f64 = 1e-6;

/// The bound, or what prevents one.
pub(super) fn lipschitz(graph: &Graph, fixed: &Fixed) -> Result<f64, String> {
    let mut bounds = Gains { graph, fixed, gains: Vec::new(), peaks: Vec::new(), moves: Vec::new() };
    let input = graph.inputs[graph.main_input()].node;
    let needed = graph.ancestors(graph.output());
    for (id, node) in graph.nodes.iter().enumerate() {
        bounds.moves.push(
            id == input || needed.contains(&id) && node.operands.iter().any(|&operand| bounds.moves[operand]),
        );
        let gain = if bounds.moves[id] { bounds.gain(id).ok_or_else(|| obstacle(graph, id))? } else { 0.0 };
        let peak = if node.varies { bounds.peak(id) } else { fixed.peak(id) };
        if !gain.is_finite() {
            return Err(format!("the bound is no longer a finite number at \"{}\"", node.name));
        }
        bounds.gains.push(gain);
        bounds.peaks.push(peak);
    }
    Ok(bounds.gains[graph.output()])
}

fn obstacle(graph: &Graph, node: NodeId) -> String {
    let operation =
        function(graph, node).map(|function| function.name).unwrap_or(match graph.nodes[node].op {
            Op::Normalize { .. } => "normalisation with ε = 0",
            Op::Conv { .. } => "Conv",
            Op::Attention(_) => "attention",
            Op::Gather(_) | Op::Scatter { .. } => "choice of indices",
            _ => "MatMul",
        });
    format!("the {operation} at \"{}\" has no known limit to its slope", graph.nodes[node].name)
}

struct Gains<'a> {
    graph: &'a Graph,
    fixed: &'a Fixed,
    /// For each node so far: the most that it amplifies a change of the input.
    gains: Vec<f64>,
    /// And the greatest magnitude that an element can have, or ∞.
    peaks: Vec<f64>,
    /// And whether it changes with the main input.
    moves: Vec<bool>,
}

impl Gains<'_> {
    fn len(&self, node: NodeId) -> f64 {
        self.graph.nodes[node].shape.iter().product::<usize>() as f64
    }

    fn gain(&self, id: NodeId) -> Option<f64> {
        let node = &self.graph.nodes[id];
        let Some(&x) = node.operands.first() else { return Some(1.0) };
        let largest = || Some(self.fixed.singular[id]?[1] * (1.0 + MARGIN));
        let factor = match &node.op {
            Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Statistic(_) => {
                unreachable!("leaves have no operands")
            }
            Op::Elementwise(function, settings) => return self.elementwise(id, function, *settings),
            Op::MatMul => {
                let x = node.operands[self.graph.crossing(id).unwrap_or(0)];
                let stacks =
                    |node: NodeId| self.graph.nodes[node].shape.iter().rev().skip(2).product::<usize>();
                return Some(largest()? * ((stacks(id) / stacks(x)) as f64).sqrt() * self.gains[x]);
            }
            // The filters' matrix acts on each window, and an element lies in only so many windows.
            Op::Conv { windows, .. } if self.graph.crossing(id) == Some(0) => {
                largest()? * overlap(windows).sqrt()
            }
            Op::Conv { .. } | Op::Attention(_) => return None,
            // ‖A‖₂ ≤ √(‖A‖₁ ‖A‖∞).
            Op::Resample(_) => {
                (self.heaviest_row(node.operands[2]) * self.heaviest_row(node.operands[4])).sqrt()
            }
            Op::Gather(_) | Op::Scatter { .. } if self.moves[node.operands[1]] => return None,
            // Each element is picked at most so often, and each sum has at most so many terms.
            Op::Gather(axis) => (self.repeats(id, *axis) * self.spread(id, x, *axis)).sqrt(),
            Op::Scatter { axis, max, .. } => {
                let [values, indices] =
                    [x, node.operands[1]].map(|operand| self.graph.nodes[operand].shape[*axis] as f64);
                let terms = if *max { 1.0 } else { self.repeats(id, *axis) };
                (terms * indices / values * self.spread(id, x, *axis)).sqrt()
            }
            Op::SumPool(windows) => {
                (overlap(windows) * windows.iter().map(|window| window.taps as f64).product::<f64>()).sqrt()
            }
            Op::MaxPool(windows) => overlap(windows).sqrt(),
            Op::HashGrid(lattice) => match lattice.interpolation {
                // From one mip level to the next the value jumps.
                _ if node.operands.len() > 3 => return None,
                Interpolation::Linear => self.grid(id, lattice),
                Interpolation::Smoothstep => 1.5 * self.grid(id, lattice),
                Interpolation::Nearest | Interpolation::Corners => return None,
            },
            Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::MaxMin | Op::Max(_) | Op::Guard(_) => 1.0,
            // The bound is that of inference.
            Op::Dropout { .. } => 1.0,
            Op::BatchNorm { epsilon, .. } => {
                let least = self.fixed.values[node.operands[2]].iter().copied().fold(f32::MAX, f32::min);
                (f64::from(least) + epsilon).sqrt().recip()
            }
            Op::Expand(_) => (self.len(id) / self.len(x)).sqrt(),
            Op::Sum(_) => (self.len(x) / self.len(id)).sqrt(),
            Op::Concat(_) => return Some(norm(node.operands.iter().map(|&part| self.gains[part]))),
            // The Jacobians are diag(p) − ppᵀ, and I − 1pᵀ, an oblique projection of norm ‖1‖ ‖p‖.
            Op::Softmax(_) => 0.5,
            Op::LogSoftmax(axis) => (node.shape[*axis] as f64).sqrt(),
            Op::Normalize { epsilon, .. } => (*epsilon > 0.0).then(|| epsilon.sqrt().recip())?,
        };
        Some(factor * self.gains[x])
    }

    fn heaviest_row(&self, weights: NodeId) -> f64 {
        let rows = self.fixed.values[weights].chunks(self.graph.nodes[weights].shape[1]);
        rows.map(|row| row.iter().map(|&weight| f64::from(weight).abs()).sum()).fold(0.0, f64::max)
    }

    /// How often one index can occur along the axis of a gather or a scatter.
    fn repeats(&self, id: NodeId, axis: usize) -> f64 {
        let indices = self.graph.nodes[id].operands[1];
        let (node, mut counts) = (&self.graph.nodes[indices], HashMap::<u32, usize>::new());
        self.fixed.values[indices].iter().for_each(|index| *counts.entry(index.to_bits()).or_default() += 1);
        counts.into_values().max().unwrap_or(usize::MAX).min(node.shape[axis]) as f64
    }

    /// How often broadcasting on the other axes repeats `x`.
    fn spread(&self, id: NodeId, x: NodeId, axis: usize) -> f64 {
        let across = |node: NodeId| self.len(node) / self.graph.nodes[node].shape[axis] as f64;
        across(id) / across(x)
    }

    fn elementwise(&self, id: NodeId, function: &Function, settings: [f64; 2]) -> Option<f64> {
        let operands = &self.graph.nodes[id].operands;
        let is_fixed = |number: usize| !self.moves[operands[number]];
        // Broadcasting repeats a change.
        let gains: Vec<f64> =
            operands.iter().map(|&x| self.gains[x] * (self.len(id) / self.len(x)).sqrt()).collect();
        if let Some((_, slope)) = gate(self.graph, id) {
            return Some(slope * gains[0].max(gains[1]));
        }
        let slope = match function.gain {
            Gain::Unknown => return None,
            Gain::Slope(steepest) => steepest(settings),
            Gain::SlopeInOperand => (is_fixed(1) && self.peaks[operands[1]].is_finite())
                .then(|| self.peaks[operands[1]].max(1.0))?,
            Gain::Sum => return Some(gains[0] + gains[1]),
            // Each element changes by no more than one of its operands does, unless the choice jumps.
            Gain::Choice => {
                let is_steady = |number: usize| function.pulls[number].is_some() || is_fixed(number);
                return (0..operands.len()).all(is_steady).then(|| norm(gains));
            }
            Gain::Product => {
                let share = |factor: usize| {
                    if is_fixed(factor) { 0.0 } else { gains[factor] * self.peaks[operands[1 - factor]] }
                };
                let bounded =
                    |factor: usize| is_fixed(factor) || self.peaks[operands[1 - factor]].is_finite();
                return (bounded(0) && bounded(1)).then(|| share(0) + share(1));
            }
            Gain::Quotient => {
                let divisors =
                    (!self.graph.nodes[operands[1]].varies).then(|| self.fixed.values[operands[1]].iter())?;
                divisors.map(|&divisor| f64::from(divisor).abs().recip()).fold(0.0, f64::max)
            }
        };
        Some(slope * gains[0])
    }

    /// Along each coordinate, a level of resolution N moves between two of its entries within 1 / N.
    fn grid(&self, id: NodeId, lattice: &Lattice) -> f64 {
        let [x, table, levels] = [0, 1, 2].map(|number| self.graph.nodes[id].operands[number]);
        let width = |node: NodeId| self.graph.nodes[node].shape.last().copied().unwrap_or(1);
        let entries = self.fixed.values[table].chunks(width(table));
        let counted = |value: f32| lattice.bits.map_or(value, |bits| bits.value(bits.code(value)));
        let lengths: Vec<f64> = entries.map(|entry| norm(entry.iter().copied().map(counted))).collect();
        let levels = self.fixed.values[levels].chunks(width(levels)).filter_map(<[f32]>::split_last);
        let ends = levels.clone().skip(1).map(|(&first, _)| first as usize).chain([lengths.len()]);
        let slope = |((&first, cells), end): ((&f32, &[f32]), usize)| {
            let finest = cells.iter().copied().fold(0.0, f32::max);
            2.0 * f64::from(finest) * lengths[first as usize..end].iter().copied().fold(0.0, f64::max)
        };
        (width(x) as f64).sqrt() * norm(levels.zip(ends).map(slope))
    }

    fn peak(&self, id: NodeId) -> f64 {
        let node = &self.graph.nodes[id];
        let operands = node.operands.iter().map(|&operand| self.peaks[operand]);
        let peak = match &node.op {
            Op::Elementwise(function, _) => function.peak,
            Op::Softmax(_) => Peak::One,
            Op::Input(_) => {
                let whole =
                    self.graph.inputs.iter().find(|input| input.node == id).and_then(|input| input.whole);
                return whole.map_or(f64::INFINITY, |bounds| bounds.most.max(-bounds.least));
            }
            Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Concat(_) => Peak::Operand,
            _ => Peak::Unknown,
        };
        match peak {
            Peak::Unknown => f64::INFINITY,
            Peak::One => 1.0,
            Peak::Operand => operands.fold(0.0, f64::max),
            Peak::Sum => operands.sum(),
            // 0 · ∞ stands for no bound either.
            Peak::Product => operands.product::<f64>().min(f64::INFINITY),
        }
    }
}

/// The most windows that one element lies in.
fn overlap(windows: &[Window]) -> f64 {
    let along = |&Window { taps, stride, dilation, count, .. }: &Window| {
        // Two taps meet the same element only if their distance is a multiple of the stride.
        let period = (1..taps).find(|apart| apart * dilation % stride == 0).unwrap_or(taps);
        taps.div_ceil(period).min(count) as f64
    };
    windows.iter().map(along).product()
}

//! Dead and saturated units: those at which a layer's activation is flat.

use super::structure::gate;
use crate::backend::executable::Executable;
use crate::base::Result;
use crate::graph::layer::LayerKind;
use crate::graph::{Graph, NodeId, Op};
use crate::program::{Location, Over, Size, Stage, Writer};
use crate::system::backward::{Backward, Plain};
use crate::system::forward::Forward;

/// A slope under this share of the activation's slope at its centre counts as flat.
const FLAT: f64 = 0.01;
/// A unit is saturated if it is flat at this share of its values.
const MOSTLY: f64 = 0.75;

/// A function's usual slope, and whether it levels off on both sides and not just on one.
fn activation(op: &Op) -> Option<(f64, bool)> {
    let Op::Elementwise(function, settings) = op else { return None };
    function.flat.map(|flat| ((flat.usual_slope)(*settings), flat.both_sides))
}

/// The shares of one layer's units.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub dead: f64,
    pub saturated: f64,
    /// How many values of each unit were seen.
    pub samples: usize,
}

/// For each unit of a layer, the number of its values at which the activation is not flat.
struct Counts {
    location: Location,
    units: usize,
    /// The values of one unit.
    samples: Size,
    saturates: bool,
}

pub(super) struct Units {
    layers: Vec<Option<Counts>>,
}

impl Units {
    pub fn write(w: &mut Writer, graph: &Graph, layers: &[NodeId], forward: &Forward) -> Self {
        w.begin(Stage::Measures);
        let count = |(&layer, node): (&NodeId, Option<NodeId>)| {
            let node = node?;
            let axis = unit_axis(graph, layer)?;
            let (usual, saturates) = activation(&graph.nodes[node].op)?;
            let x = graph.nodes[node].operands[0];
            let layer_shape = &graph.nodes[layer].shape;
            let shape = &graph.nodes[x].shape;
            if shape.len() != layer_shape.len() || shape[axis] != layer_shape[axis] {
                return None;
            }
            let mut backward = Backward::new(graph, forward, Plain);
            backward.pending[node] = Some(w.map(&[&forward.values[node]], |v| v[0].select(1.0, 1.0)));
            backward.pull(w, node, |operand| operand == x);
            let slope = backward.take(w, x)?;
            let others: Vec<usize> = (0..shape.len()).filter(|&other| other != axis).collect();
            let live =
                w.fold(Over::sum(&others).and_rows(true), &[&slope], |v| v[0].abs().above(FLAT * usual));
            let location = Location::start(w.program.add_slot(Size::fixed(shape[axis])));
            w.store(&live, location);
            Some(Counts {
                location,
                units: shape[axis],
                samples: Size { len: slope.len() / shape[axis], batched: graph.nodes[x].batched },
                saturates,
            })
        };
        Self { layers: layers.iter().zip(activations(graph, layers)).map(count).collect() }
    }

    /// `None` for a layer with no activation that can be flat.
    pub async fn read(&self, executable: &mut Executable, rows: usize) -> Result<Vec<Option<Shares>>> {
        let mut all = vec![None; self.layers.len()];
        for (shares, counts) in all.iter_mut().zip(&self.layers) {
            let Some(counts) = counts else { continue };
            let live = executable.read(counts.location, counts.units).await?;
            let samples = counts.samples.for_rows(rows);
            let share = |most: f64| {
                live.iter().filter(|&&count| f64::from(count) <= most).count() as f64 / counts.units as f64
            };
            *shares = Some(match counts.saturates {
                true => Shares { dead: 0.0, saturated: share((1.0 - MOSTLY) * samples as f64), samples },
                false => Shares { dead: share(0.0), saturated: 0.0, samples },
            });
        }
        Ok(all)
    }
}

/// The axis of a layer's output that counts its units: a convolution's are its channels.
fn unit_axis(graph: &Graph, node: NodeId) -> Option<usize> {
    let layer = graph.layer(node)?;
    let last = graph.nodes[node].shape.len() - 1;
    Some(match layer.kind {
        LayerKind::Filters { .. } => 1,
        LayerKind::Matrix | LayerKind::Grid => last - layer.input,
        LayerKind::Embedding => last,
    })
}

/// For each layer, the first activation that has it as the latest layer before it.
fn activations(graph: &Graph, layers: &[NodeId]) -> Vec<Option<NodeId>> {
    let mut latest: Vec<Option<usize>> = Vec::new();
    let mut found = vec![None; layers.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let before = graph.differentiable_operands(id).filter_map(|(_, operand)| latest[operand]).max();
        latest.push(layers.binary_search(&id).ok().or(before));
        let Some(layer) = before else { continue };
        if activation(&node.op).is_some() && latest[node.operands[0]] == before {
            found[layer].get_or_insert(id);
        }
        // Where the sigmoid of a SiLU is flat at 1, the gradient passes freely.
        if found[layer] == gate(graph, id).map(|(gate, _)| gate) {
            found[layer] = None;
        }
    }
    found
}

//! The weights as the operations see them, and their singular values. This runs on the host.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::reference::eigen::Symmetric;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::Result;
use crate::base::wait::blocking;
use crate::engine::runner::{self, Job, Readout};
use crate::graph::layer::{Layer, LayerKind};
use crate::graph::{Graph, NodeId};
use crate::program::Stage;
use crate::program::{Location, Size, Writer};
use crate::system::forward::Forward;
use crate::system::ports::Port;
use crate::system::weights::Weights;

pub(super) struct Fixed {
    /// For each node that does not depend on the input, but is an operand of one that does.
    pub values: Vec<Vec<f32>>,
    /// For each product with such a node: the smallest and the largest singular value of its matrices.
    pub singular: Vec<Option<[f64; 2]>>,
}

impl Fixed {
    pub fn of(graph: &Graph) -> Result<Self> {
        let values = evaluate(graph)?;
        // A recurrent cell uses its weights at every step.
        let uses = Vec::from_iter((0..graph.nodes.len()).map(|node| matrices(graph, node)));
        let distinct = HashSet::<_>::from_iter(uses.iter().flatten()).into_par_iter();
        let found: HashMap<_, _> =
            distinct.map(|key| (key, singular_values(&values[key.0], key.1))).collect();
        let singular = uses.iter().map(|key| Some(found[key.as_ref()?])).collect();
        Ok(Self { values, singular })
    }

    /// The greatest magnitude in a node's values.
    pub fn peak(&self, node: NodeId) -> f64 {
        self.values[node].iter().fold(0.0, |peak, value| value.abs().max(peak)).into()
    }
}

/// A weight can be a transposed parameter, or any other function of parameters and constants.
fn evaluate(graph: &Graph) -> Result<Vec<Vec<f32>>> {
    let mut w = Writer::new();
    let store = Store::new(&Device::cpu());
    store.weights.add(
        graph
            .parameters
            .iter()
            .map(|parameter| (&*parameter.name, &parameter.values, parameter.values.encoding())),
    )?;
    let weights = Weights::new(&mut w.program, graph, &store.weights.placement());
    let inputs = Port::for_inputs(&mut w, graph);
    let forward = Forward::new(&mut w, graph, &weights, &inputs);
    let mut locations = vec![None; graph.nodes.len()];
    for &operand in graph.nodes.iter().filter(|node| node.varies).flat_map(|node| &node.operands) {
        if !graph.nodes[operand].varies && locations[operand].is_none() {
            let view = &forward.values[operand];
            let location = Location::start(w.program.add_slot(Size::fixed(view.len())));
            w.store(view, location);
            locations[operand] = Some((location, view.len()));
        }
    }
    let constraints = Constraints::default().with_any_memory();
    let mut executable = Executable::new(&store, &w.program.pruned(&[]), 1, constraints)?;
    let readouts =
        Vec::from_iter(locations.iter().flatten().map(|&(location, len)| Readout::sum(location, len)));
    let mut values =
        blocking(runner::results(&mut executable, &Job::new(Stage::Forward, 1), &readouts))?.into_iter();
    Ok(locations.iter().map(|place| place.and_then(|_| values.next()).unwrap_or_default()).collect())
}

/// A product's fixed operand, as a stack of matrices. Filters make one matrix for each group, with
/// a row for each filter.
fn matrices(graph: &Graph, node: NodeId) -> Option<(NodeId, [usize; 3])> {
    let Layer { kind, weight, .. } = graph.layer(node)?;
    let shape = &graph.nodes[weight].shape;
    let dims = match kind {
        LayerKind::Filters { groups, .. } => [groups, shape[0] / groups, shape[1..].iter().product()],
        LayerKind::Matrix => {
            let (stacks, [rows, columns]) = shape.split_last_chunk()?;
            [stacks.iter().product(), *rows, *columns]
        }
        LayerKind::Grid | LayerKind::Embedding => return None,
    };
    Some((weight, dims))
}

/// From each matrix's Gram matrix on its shorter side, in `f64`.
fn singular_values(values: &[f32], [_, rows, columns]: [usize; 3]) -> [f64; 2] {
    let strides = if rows <= columns { [columns as isize, 1] } else { [1, columns as isize] };
    let all = values.chunks(rows * columns).map(|matrix| {
        let matrix = Vec::from_iter(matrix.iter().copied().map(f64::from));
        Symmetric::gram(&matrix, rows.min(columns), strides).extremes()
    });
    let widen = |a: [f64; 2], b: [f64; 2]| [a[0].min(b[0]), a[1].max(b[1])];
    all.reduce(widen).unwrap_or_default().map(f64::sqrt)
}

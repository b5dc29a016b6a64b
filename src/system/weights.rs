//! Where parameters, constants and gradients are stored.
//!
//! The parameters' places follow from the model alone, and not from which of them are trained. So all
//! programs of one model can share them.

use crate::base::{Array, Error, Result};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::{Location, Program, Size, SlotId};

/// Tensors share a slot up to this many elements (64 MiB), so that one loop can cover them all.
const BANK_LEN: usize = 1 << 24;

/// The room that a tensor takes in a bank. Kernels load four elements at a time.
pub(crate) fn padded_len(shape: &[usize]) -> usize {
    shape.iter().product::<usize>().next_multiple_of(4)
}

/// Lays tensors out one after another, in as many slots as they need.
fn pack<'a>(
    program: &mut Program,
    shared_as: Option<&str>,
    arrays: impl Iterator<Item = &'a Array>,
) -> (Vec<SlotId>, Vec<Location>) {
    let (mut banks, mut locations) = (Vec::<SlotId>::new(), Vec::new());
    for array in arrays {
        let len = padded_len(array.shape());
        if banks.last().is_none_or(|&bank| program.slots[bank].len + len > BANK_LEN) {
            banks.push(match shared_as {
                Some(name) => program.add_shared_slot(format!("{name} {}", banks.len()), 0),
                None => program.add_slot(Size::fixed(0)),
            });
        }
        let slot = banks[banks.len() - 1];
        let location = Location { slot, offset: program.slots[slot].len };
        program.slots[slot].len += len;
        program.contents.push((location, array.clone()));
        locations.push(location);
    }
    (banks, locations)
}

#[derive(Clone, Debug)]
pub(crate) struct Weights {
    /// For each node that is a parameter, a part of one, a statistic or a constant.
    pub locations: Vec<Option<Location>>,
    /// The slots with the parameters of rank 1 or more, in the model's order.
    pub banks: Vec<SlotId>,
}

impl Weights {
    pub fn new(program: &mut Program, graph: &Graph) -> Self {
        let mut parameters: Vec<(usize, NodeId)> = Vec::new();
        let mut constants: Vec<(NodeId, &Array)> = Vec::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            match &node.op {
                Op::Parameter(index) => parameters.push((*index, id)),
                Op::Constant(values) => constants.push((id, values)),
                _ => {}
            }
        }
        parameters.sort_unstable();
        let parameters = parameters.into_iter().map(|(index, id)| (id, &graph.parameters[index].values));
        let (scalars, tensors): (Vec<_>, Vec<_>) =
            parameters.partition(|(_, values)| values.shape().is_empty());

        let mut locations = vec![None; graph.nodes.len()];
        let mut place = |shared_as: Option<&str>, group: Vec<(NodeId, &Array)>| {
            let (banks, places) = pack(program, shared_as, group.iter().map(|(_, values)| *values));
            group.iter().zip(places).for_each(|((id, _), place)| locations[*id] = Some(place));
            banks
        };
        let banks = place(Some("weights"), tensors);
        place(Some("scalars"), scalars);
        let statistic = |id: NodeId| match &graph.nodes[id].op {
            Op::Statistic(values) => Some((id, values)),
            _ => None,
        };
        // A model has other statistics where some of its batch norms are frozen.
        let statistics = Vec::from_iter(graph.statistics().into_iter().filter_map(statistic));
        place(Some(&format!("{} statistics", statistics.len())), statistics);
        place(None, constants);
        Self { locations, banks }.moved(graph, [])
    }

    /// The node of the parameter `name`, and where it is stored.
    pub fn parameter(&self, graph: &Graph, name: &str) -> Result<(NodeId, Location)> {
        let named = |node: &Node| node.name == name && matches!(node.op, Op::Parameter(_));
        let node = graph.nodes.iter().position(named);
        node.and_then(|node| Some((node, self.locations[node]?)))
            .ok_or_else(|| Error::Options(format!("the model has no parameter \"{name}\"")))
    }

    /// The same, if `values` can replace it.
    pub fn replaceable(&self, graph: &Graph, name: &str, values: &Array) -> Result<(NodeId, Location)> {
        let (node, location) = self.parameter(graph, name)?;
        if graph.nodes[node].shape != values.shape() {
            return Err(Error::Shape {
                what: format!("\"{name}\""),
                expected: graph.nodes[node].shape.clone(),
                found: values.shape().to_vec(),
            });
        }
        values.require_finite(name)?;
        Ok((node, location))
    }

    /// The same, but for some nodes that lie elsewhere.
    pub fn moved(&self, graph: &Graph, places: impl IntoIterator<Item = (NodeId, Location)>) -> Self {
        let Self { mut locations, banks } = self.clone();
        places.into_iter().for_each(|(node, location)| locations[node] = Some(location));
        for (&part, &offset) in &graph.parts {
            locations[part] = locations[graph.nodes[part].operands[0]].map(|whole| whole.plus(offset));
        }
        Self { locations, banks }
    }
}

/// A stretch of parameters that get gradients, with its place among the weights and among the gradients.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trained {
    pub weights: Location,
    /// The number of a bank of gradients, and the offset in it.
    pub bank: usize,
    pub offset: usize,
    pub len: usize,
}

impl Trained {
    /// Its place in other slots that are laid out as the banks of gradients are.
    pub fn within(&self, slots: &[SlotId]) -> Location {
        Location { slot: slots[self.bank], offset: self.offset }
    }
}

/// Sets aside a bank of gradients for each bank of weights that holds some of `nodes`, with no room
/// for its other parameters. Returns those banks, and each node's stretch.
pub(super) fn place_gradients(
    program: &mut Program,
    graph: &Graph,
    weights: &Weights,
    nodes: impl Iterator<Item = NodeId>,
) -> (Vec<SlotId>, Vec<(NodeId, Trained)>) {
    let (mut sources, mut banks) = (Vec::new(), Vec::new());
    let place = |node: NodeId| {
        let weights = weights.locations[node].expect("a parameter is stored");
        let bank = sources.iter().position(|&slot| slot == weights.slot).unwrap_or_else(|| {
            sources.push(weights.slot);
            banks.push(program.add_slot(Size::fixed(0)));
            banks.len() - 1
        });
        let (offset, len) = (program.slots[banks[bank]].len, padded_len(&graph.nodes[node].shape));
        program.slots[banks[bank]].len += len;
        (node, Trained { weights, bank, offset, len })
    };
    let trained = nodes.map(place).collect();
    (banks, trained)
}

/// Joins the stretches that follow each other among the weights, so that one loop can update them.
/// None is longer than `most`.
pub(crate) fn runs(stretches: impl Iterator<Item = Trained>, most: usize) -> Vec<Trained> {
    let mut runs: Vec<Trained> = Vec::new();
    for next in stretches {
        match runs.last_mut() {
            Some(run) if next.weights == run.weights.plus(run.len) => {
                run.len += next.len;
            }
            _ => runs.push(next),
        }
    }
    let cut = |run: Trained| {
        let part = move |start| Trained {
            weights: run.weights.plus(start),
            offset: run.offset + start,
            len: most.min(run.len - start),
            ..run
        };
        (0..run.len).step_by(most).map(part)
    };
    runs.into_iter().flat_map(cut).collect()
}

//! Where parameters, constants and gradients are stored.
//!
//! A store may hold some parameters already. The places of the others follow from the model alone, so all programs that
//! are bound to one store can share them.

use std::collections::HashMap;

use crate::base::{Array, Encoding, Error, Result};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::banks::{Placement, SharedPlace, pack, padded_len};
use crate::program::{Location, Program, Size, SlotId};

#[derive(Clone, Debug)]
pub(crate) struct Weights {
    /// For each node that is a parameter, a part of one, a statistic or a constant.
    pub locations: Vec<Option<Location>>,
    /// The slots that the program fills with parameters of rank 1 or more, in the model's order.
    pub banks: Vec<SlotId>,
    /// The parameters that are not in `f32`.
    pub coded: Vec<NodeId>,
}

impl Weights {
    /// The parameters that are `held` stay where they are, and the program brings all the rest.
    pub fn new(program: &mut Program, graph: &Graph, held: &Placement) -> Self {
        let stored = |node: NodeId| match &graph.nodes[node].op {
            Op::Parameter(number) => Some((node, &graph.parameters[*number].values)),
            Op::Constant(values) | Op::Statistic(values) => Some((node, values)),
            _ => None,
        };
        let nodes_where = |is_it: fn(&Op) -> bool| {
            (0..graph.nodes.len()).filter(move |&node| is_it(&graph.nodes[node].op)).filter_map(stored)
        };
        let mut parameters = Vec::from_iter(nodes_where(|op| matches!(op, Op::Parameter(_))));
        parameters.retain(|&(node, _)| !held.contains_key(&graph.nodes[node].name));
        parameters.sort_by_key(
            |&(node, _)| if let Op::Parameter(number) = graph.nodes[node].op { number } else { 0 },
        );
        let (scalars, tensors) = parameters.into_iter().partition(|(_, values)| values.shape().is_empty());
        let statistics = Vec::from_iter(graph.statistics().into_iter().filter_map(stored));

        let mut weights =
            Self { locations: vec![None; graph.nodes.len()], banks: Vec::new(), coded: Vec::new() };
        weights.banks = weights.bring(program, Some("weights"), tensors);
        weights.bring(program, Some("scalars"), scalars);
        // A model has other statistics where some of its batch norms are frozen.
        weights.bring(program, Some(&format!("{} statistics", statistics.len())), statistics);
        weights.bring(program, None, nodes_where(|op| matches!(op, Op::Constant(_))).collect());
        weights.moved_to(program, graph, held)
    }

    /// Packs tensors into new slots, and returns those.
    fn bring(
        &mut self,
        program: &mut Program,
        shared_as: Option<&str>,
        tensors: Vec<(NodeId, &Array)>,
    ) -> Vec<SlotId> {
        let (banks, places) = pack(tensors.iter().map(|(_, values)| (values.count(), Encoding::F32)));
        let slots = Vec::from_iter(banks.into_iter().enumerate().map(|(bank, (len, _))| match shared_as {
            Some(name) => program.add_shared_slot(format!("{name} {bank}"), len),
            None => program.add_slot(Size::fixed(len)),
        }));
        for ((node, values), place) in tensors.into_iter().zip(places) {
            let location = Location { slot: slots[place.slot], offset: place.offset };
            self.locations[node] = Some(location);
            program.contents.push((location, values.clone()));
        }
        slots
    }

    /// The same, but that the parameters and statistics of these names lie in shared slots that it adds.
    pub fn moved_to(&self, program: &mut Program, graph: &Graph, placement: &Placement) -> Self {
        let mut slots = HashMap::new();
        let mut coded = self.coded.clone();
        let is_stored = |(_, node): &(NodeId, &Node)| matches!(node.op, Op::Parameter(_) | Op::Statistic(_));
        let places = graph.nodes.iter().enumerate().filter(is_stored).filter_map(|(id, node)| {
            let SharedPlace { slot: name, len, offset, encoding } = placement.get(&node.name)?;
            let slot = *slots.entry(name).or_insert_with(|| program.add_shared_slot(name.clone(), *len));
            if *encoding != Encoding::F32 {
                program.encodings.insert(slot, *encoding);
                coded.push(id);
            }
            Some((id, Location { slot, offset: *offset }))
        });
        let moved = self.moved(graph, places);
        Self { coded, ..moved }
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
        graph.require_fit(values, name)?;
        Ok((node, location))
    }

    /// The same, but for some nodes that lie elsewhere.
    pub fn moved(&self, graph: &Graph, places: impl IntoIterator<Item = (NodeId, Location)>) -> Self {
        let Self { mut locations, banks, coded } = self.clone();
        places.into_iter().for_each(|(node, location)| locations[node] = Some(location));
        for (&part, &offset) in &graph.parts {
            locations[part] = locations[graph.nodes[part].operands[0]].map(|whole| whole.plus(offset));
        }
        Self { locations, banks, coded }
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
    let mut sources = Vec::new();
    let mut banks = Vec::new();
    let place = |node: NodeId| {
        let weights = weights.locations[node].expect("a parameter is stored");
        let bank = sources.iter().position(|&slot| slot == weights.slot).unwrap_or_else(|| {
            sources.push(weights.slot);
            banks.push(program.add_slot(Size::fixed(0)));
            banks.len() - 1
        });
        let offset = program.slots[banks[bank]].len;
        let len = padded_len(&graph.nodes[node].shape);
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

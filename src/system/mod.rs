//! One system (I − B) X* = G, from a graph to the instructions that solve it.
//!
//! | Symbol | Where |
//! |---|---|
//! | B | [`b`] has its structure, and [`derivatives`] its entries, as a rule for each operation. |
//! | G | Sweep 0 forms it from ∂loss/∂output, which [`loss`] gives. |
//! | The sweeps | [`sweeps`] orders them, and [`backward`] writes them as instructions. |
//! | X* | [`Backward::solve`] returns it. |

pub(crate) mod b;
pub(crate) mod backward;
mod derivatives;
pub(crate) mod forward;
mod grid;
pub(crate) mod loss;
pub(crate) mod ports;
pub(crate) mod sweeps;
pub(crate) mod weights;
mod windows;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::base::{Array, Error, Result};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::{Location, Size, SlotId, View, Writer};
use crate::system::b::B;
use crate::system::backward::{Backward, Plain};
use crate::system::forward::Forward;
use crate::system::loss::Loss;
use crate::system::ports::{Port, Ports};
use crate::system::sweeps::{Schedule, Sweeps};
use crate::system::weights::{Trained, Weights, place_gradients};

/// Which gradients of which loss are wanted, and by which schedule.
pub(crate) struct Request {
    pub loss: Loss,
    /// `None` takes the series where it costs no more than substitution, or must be cut.
    pub schedule: Option<Schedule>,
    pub terms: Option<usize>,
    /// The parameters' nodes.
    pub parameters: Vec<NodeId>,
    pub input_gradient: bool,
}

/// A parameter whose gradient is wanted.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub node: NodeId,
    /// Where the gradient goes; `None` if no kept path reaches the parameter.
    pub gradient: Option<Location>,
}

pub(crate) struct System {
    pub graph: Arc<Graph>,
    pub b: B,
    pub sweeps: Sweeps,
    pub ports: Ports,
    pub weights: Weights,
    pub wanted: Vec<Wanted>,
    /// Those of them that some kept path reaches.
    pub trained: Vec<(NodeId, Trained)>,
    /// The banks that hold their gradients.
    pub gradients: Vec<SlotId>,
    pub input_gradient: Option<SlotId>,
    pub loss: Location,
    /// Where the forward pass leaves its result for a loss of the caller's own.
    pub output: Option<Port>,
}

impl System {
    /// Schedules the sweeps and sets the slots aside. It writes no instruction yet.
    pub fn new(w: &mut Writer, graph: Arc<Graph>, request: &Request) -> Result<Self> {
        let parameters = &request.parameters;
        let b = B::of(&graph);
        let series = request.terms.is_some() || b.is_single_path();
        let schedule =
            request.schedule.unwrap_or(if series { Schedule::Neumann } else { Schedule::Substitution });
        let leaves: Vec<NodeId> =
            parameters.iter().copied().chain(request.input_gradient.then_some(graph.input)).collect();
        let sweeps = Sweeps::new(&graph, &b, &leaves, schedule, request.terms);

        let reached =
            |&node: &NodeId| b.crossings[node].is_some_and(|paths| sweeps.needs(node, paths.fewest));
        let weights = Weights::new(&mut w.program, &graph);
        let (gradients, trained) =
            place_gradients(&mut w.program, &graph, &weights, parameters.iter().copied().filter(reached));
        let places: HashMap<NodeId, Trained> = trained.iter().copied().collect();
        let gradient_of = |node: NodeId| Some(places.get(&node)?.within(&gradients));
        let wanted = parameters.iter().map(|&node| Wanted { node, gradient: gradient_of(node) }).collect();
        let ports = Ports::new(w, &graph, request.loss)?;
        let input_gradient =
            request.input_gradient.then(|| w.program.add_slot(w.program.slots[ports.input.slot]));
        let loss = Location::start(w.program.add_slot(Size::fixed(1)));
        let output = (request.loss == Loss::OutputGradient).then(|| Port::new(w, &ports.target.dims));
        Ok(Self {
            graph,
            b,
            sweeps,
            ports,
            weights,
            wanted,
            trained,
            gradients,
            input_gradient,
            loss,
            output,
        })
    }

    /// Writes the forward pass, on the input in its slot.
    pub fn forward(&self, w: &mut Writer) -> Forward {
        w.label = self.graph.nodes[self.graph.input].name.as_str().into();
        let input = w.load(Location::start(self.ports.input.slot), &self.ports.input.dims);
        Forward::new(w, &self.graph, &self.weights, &input)
    }

    /// Writes the loss to its slot, and returns ∂loss/∂output.
    pub fn seed(&self, w: &mut Writer, forward: &Forward) -> View {
        w.label = "target".into();
        let target = w.load(Location::start(self.ports.target.slot), &self.ports.target.dims);
        let (loss, seed) = self.ports.loss.write(w, &forward.values[self.graph.output], &target);
        w.store(&loss, self.loss);
        seed
    }

    /// Writes the loss, the sweeps and the gradients. Returns each layer's X*.
    pub fn backward(&self, w: &mut Writer, forward: &Forward) -> Vec<Option<View>> {
        let seed = self.seed(w, forward);
        let mut backward = Backward::new(&self.graph, forward, Plain);
        backward.pending[self.graph.output] = Some(seed);
        let x_star = backward.solve(w, &self.sweeps);
        let parameters = self.wanted.iter().filter_map(|wanted| Some((wanted.node, wanted.gradient?)));
        for (node, location) in
            parameters.chain(self.input_gradient.map(|slot| (self.graph.input, Location::start(slot))))
        {
            if let Some(gradient) = backward.take(w, node) {
                w.store(&gradient, location);
            }
        }
        x_star
    }

    /// Writes a whole step.
    pub fn step(&self, w: &mut Writer) {
        let forward = self.forward(w);
        if let Some(output) = &self.output {
            w.store(&forward.values[self.graph.output], output.location());
            w.next_phase();
        }
        self.backward(w, &forward);
    }

    /// The phases of a step. An app's own loss goes between the two.
    pub fn phases(&self) -> Range<usize> {
        0..1 + usize::from(self.output.is_some())
    }

    /// The node of the parameter `name`, and where it is stored.
    pub fn parameter(&self, name: &str) -> Result<(NodeId, Location)> {
        let named = |node: &Node| node.name == name && matches!(node.op, Op::Parameter(_));
        let node = self.graph.nodes.iter().position(named);
        node.and_then(|node| Some((node, self.weights.locations[node]?)))
            .ok_or_else(|| Error::Options(format!("the model has no parameter \"{name}\"")))
    }

    /// Where the parameter `name` is stored, if `values` can replace it.
    pub fn parameter_location(&self, name: &str, values: &Array) -> Result<Location> {
        let (node, location) = self.parameter(name)?;
        let node = &self.graph.nodes[node];
        if node.shape != values.shape() {
            return Err(Error::Shape {
                what: format!("\"{name}\""),
                expected: node.shape.clone(),
                found: values.shape().to_vec(),
            });
        }
        values.require_finite(name)?;
        Ok(location)
    }
}

//! One system (I − B) X* = G, from a graph to the instructions that solve it.
//!
//! | Symbol | Where |
//! |---|---|
//! | B | [`b`] has its structure, and [`derivatives`] its entries, as a rule for each operation. |
//! | G | Sweep 0 forms it from ∂loss/∂output, which [`loss`] gives. |
//! | The sweeps | [`sweeps`] orders them, and [`backward`] writes them as instructions. |
//! | X* | [`Backward::solve`] returns it. |

mod attention;
pub(crate) mod b;
pub(crate) mod backward;
pub(crate) mod batch;
pub(crate) mod criterion;
mod derivatives;
pub(crate) mod forward;
mod grid;
mod indexing;
pub(crate) mod loss;
pub(crate) mod noise;
pub(crate) mod norms;
pub(crate) mod ports;
mod products;
pub(crate) mod scaling;
mod series;
pub(crate) mod sweeps;
pub(crate) mod weights;
mod windows;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::base::{Array, Error, Result};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::program::precision::Precision;
use crate::program::{Location, Size, SlotId, View, Writer};
use crate::system::b::B;
use crate::system::backward::{Backward, Plain};
use crate::system::criterion::Criterion;
use crate::system::forward::Forward;
use crate::system::loss::{Goal, Loss};
use crate::system::noise::Noise;
use crate::system::ports::{Port, Ports};
use crate::system::scaling::LossScale;
use crate::system::sweeps::{Schedule, Sweeps};
use crate::system::weights::{Trained, Weights, place_gradients};

/// Which gradients of which loss are wanted, and by which schedule.
pub(crate) struct Request {
    pub criterion: Criterion,
    /// The outputs that the loss is taken of.
    pub goals: Vec<Goal>,
    /// `None` takes the series where it costs no more than substitution, or must be cut.
    pub schedule: Option<Schedule>,
    pub terms: Option<usize>,
    /// The numbers of the parameters.
    pub parameters: Vec<usize>,
    pub input_gradient: bool,
    pub precision: Precision,
    /// Of dropout's masks.
    pub seed: u64,
}

/// A parameter whose gradient is wanted.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub node: NodeId,
    /// Where the gradient goes; `None` if no kept path reaches the parameter.
    pub gradient: Option<Location>,
}

pub(crate) struct System {
    /// With only the outputs that have a goal.
    pub graph: Arc<Graph>,
    pub b: B,
    pub sweeps: Sweeps,
    pub ports: Ports,
    pub weights: Weights,
    pub wanted: Vec<Wanted>,
    /// Those of them that some kept path reaches from any of the model's outputs. So their places, and those of an
    /// optimizer's state, do not depend on the goals.
    pub trained: Vec<(NodeId, Trained)>,
    /// The banks that hold their gradients.
    pub gradients: Vec<SlotId>,
    /// For each input of floats, if their gradients are wanted.
    pub input_gradients: Vec<(NodeId, Port)>,
    pub loss: Location,
    /// Where the forward pass leaves its outputs, for a loss of the caller's own. Otherwise none.
    pub outputs: Vec<Port>,
    /// In mixed precision.
    pub scale: Option<LossScale>,
}

impl System {
    /// Schedules the sweeps and sets the slots aside. It writes no instruction yet.
    pub fn new(w: &mut Writer, graph: Arc<Graph>, request: &Request) -> Result<Self> {
        let reaches = |b: &B, node: NodeId| {
            b.crossings[node].is_some_and(|paths| request.terms.is_none_or(|k| paths.fewest < k))
        };
        let whole = B::of(&graph);
        let graph = graph.keeping(&Vec::from_iter(request.goals.iter().map(|goal| goal.output)));
        let nodes = graph.parameter_nodes();
        let parameters = &Vec::from_iter(request.parameters.iter().map(|&number| nodes[number]));
        let inputs = Vec::from_iter(graph.float_inputs().filter(|_| request.input_gradient));
        if request.input_gradient && inputs.is_empty() {
            return Err(Error::Options(
                "no input can have a gradient, as they all hold whole numbers".to_owned(),
            ));
        }
        let b = B::of(&graph);
        let series = request.terms.is_some() || b.is_single_path();
        let schedule =
            request.schedule.unwrap_or(if series { Schedule::Neumann } else { Schedule::Substitution });
        let leaves = [&parameters[..], &inputs].concat();
        let sweeps = Sweeps::new(&graph, &b, &leaves, schedule, request.terms);

        let weights = Weights::new(&mut w.program, &graph);
        let (gradients, trained) = place_gradients(
            &mut w.program,
            &graph,
            &weights,
            parameters.iter().copied().filter(|&node| reaches(&whole, node)),
        );
        let places: HashMap<NodeId, Trained> = trained.iter().copied().collect();
        let gradient_of =
            |node: NodeId| Some(places.get(&node).filter(|_| reaches(&b, node))?.within(&gradients));
        let wanted = parameters.iter().map(|&node| Wanted { node, gradient: gradient_of(node) }).collect();
        let trains =
            graph.nodes.iter().any(|node| matches!(node.op, Op::Dropout { .. } | Op::BatchNorm { .. }));
        let noise = trains.then(|| Noise::new(w, request.seed));
        let ports = Ports::new(w, &graph, &request.criterion, &request.goals, noise)?;
        let input_gradients =
            inputs.into_iter().map(|node| (node, Port::of(w, &graph.nodes[node]))).collect();
        let loss = Location::start(w.program.add_slot(Size::fixed(1)));
        let kept = graph.outputs.iter().filter(|_| request.criterion.loss == Loss::OutputGradient);
        let outputs = kept.map(|output| Port::of(w, &graph.nodes[output.node])).collect();
        Ok(Self {
            graph,
            b,
            sweeps,
            ports,
            weights,
            wanted,
            trained,
            gradients,
            input_gradients,
            loss,
            outputs,
            scale: (request.precision == Precision::Mixed).then(|| LossScale::new(w)),
        })
    }

    /// Writes the forward pass, on the inputs in their slots.
    pub fn forward(&self, w: &mut Writer) -> Forward {
        Forward::with(w, &self.graph, &self.weights, &self.ports.inputs, self.ports.noise)
    }

    /// Writes the loss to its slot, and returns ∂loss/∂output for each output.
    pub fn seeds(&self, w: &mut Writer, forward: &Forward) -> Vec<View> {
        let (loss, seeds) = self.ports.write_loss(w, &forward.outputs);
        w.store(&loss, self.loss);
        seeds
    }

    /// Writes the loss, the sweeps and the gradients. Returns each layer's X*.
    pub fn backward(&self, w: &mut Writer, forward: &Forward) -> Vec<Option<View>> {
        let mut seeds = self.seeds(w, forward);
        let factor = self.scale.map(|scale| {
            let units = self.ports.criterion.load_units(w);
            scale.apply(w, &mut seeds, units)
        });
        let mut backward = Backward::new(&self.graph, forward, Plain);
        let x_star = match self.sweeps.repeats {
            Some(times) => {
                series::repeat(w, (&self.graph, forward), &mut backward, &self.sweeps, seeds, times)
            }
            None => {
                backward.seed(w, seeds);
                backward.solve(w, &self.sweeps)
            }
        };
        let parameters = self.wanted.iter().filter_map(|wanted| Some((wanted.node, wanted.gradient?)));
        let inputs = self.input_gradients.iter().map(|(node, port)| (*node, port.location()));
        let parts = self.graph.parts.iter().filter_map(|(&part, &offset)| {
            let (_, whole) =
                parameters.clone().find(|&(node, _)| node == self.graph.nodes[part].operands[0])?;
            Some((part, whole.plus(offset)))
        });
        for (node, location) in parameters.clone().chain(parts).chain(inputs) {
            if let Some(gradient) = backward.take(w, node) {
                w.store(&gradient, location);
            }
        }
        if let Some(factor) = factor {
            let inputs = self.input_gradients.iter().map(|(_, port)| port.slot);
            LossScale::undo(w, &factor, self.gradients.iter().copied().chain(inputs));
            w.program.store_in_halves(self.phases());
        }
        x_star
    }

    /// Writes a whole step.
    pub fn step(&self, w: &mut Writer) -> Forward {
        let forward = self.forward(w);
        if !self.outputs.is_empty() {
            self.outputs
                .iter()
                .zip(&forward.outputs)
                .for_each(|(port, values)| _ = w.store(values, port.location()));
            w.next_phase();
        }
        self.backward(w, &forward);
        forward
    }

    /// Refuses a batch that batch norm cannot take its statistics of, with room for `capacity` rows.
    pub fn require_statistics(&self, rows: usize, capacity: usize) -> Result<()> {
        match self.graph.thinnest_norm() {
            Some(_) if rows > capacity => {
                Err(Error::TooManyRows { what: "batch norm in training mode", most: capacity })
            }
            Some((node, 1)) if rows == 1 => Err(Error::Data(format!(
                "node \"{}\": batch norm in training mode needs more than one value of each channel, and so more than one row",
                node.name
            ))),
            _ => Ok(()),
        }
    }

    /// The phases of a step. An app's own loss goes after the first.
    pub fn phases(&self) -> Range<usize> {
        0..1 + usize::from(!self.outputs.is_empty())
            + usize::from(self.scale.is_some())
            + self.sweeps.repeats.map_or(0, |_| series::PHASES)
    }

    /// Where the gradient of the input `name` goes.
    pub fn input_gradient(&self, name: &str) -> Option<&Port> {
        self.input_gradients
            .iter()
            .find(|(node, _)| self.graph.nodes[*node].name == name)
            .map(|(_, port)| port)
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

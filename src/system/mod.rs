//! One system (I − B) X* = G, from a graph to the instructions that solve it.
//!
//! | Symbol | Where |
//! |---|---|
//! | B | [`b`] has its structure, and [`derivatives`] its entries, as a rule for each operation. |
//! | G | Sweep 0 forms it from ∂loss/∂output, which [`loss`] gives. |
//! | The sweeps | [`sweeps`] orders them, and [`backward`] writes them as instructions. |
//! | X* | [`Backward::solve`] returns it. |
//! | Ẋ* | The forward-mode pass over all of that, along [`directions`] or for a loss on [`normals`]. |

pub(crate) mod attention;
pub(crate) mod b;
pub(crate) mod backward;
pub(crate) mod batch;
pub(crate) mod classes;
pub(crate) mod criterion;
mod derivatives;
pub(crate) mod directions;
mod factors;
pub(crate) mod forward;
mod fused;
mod grid;
pub(crate) mod head;
mod indexing;
pub(crate) mod labels;
pub(crate) mod loss;
pub(crate) mod noise;
pub(crate) mod normals;
pub(crate) mod norms;
pub(crate) mod ports;
mod products;
pub(crate) mod rows;
pub(crate) mod scaling;
mod series;
pub(crate) mod sweeps;
pub(crate) mod totals;
pub(crate) mod weights;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::{Error, Result};
use crate::graph::{Graph, NodeId, Op, Output};
use crate::program::banks::Placement;
use crate::program::precision::Precision;
use crate::program::{Location, Size, SlotId, Stage, Stages, View, Writer};
use crate::system::b::B;
use crate::system::backward::{Backward, Plain};
use crate::system::criterion::Criterion;
use crate::system::directions::Direction;
use crate::system::forward::Forward;
use crate::system::head::WideHead;
use crate::system::loss::{Goal, Loss};
use crate::system::noise::Noise;
use crate::system::normals::NormalLoss;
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
    pub row_weights: bool,
    pub normal_loss: Option<NormalLoss>,
    /// See [`directions::Along`].
    pub directions: Vec<Vec<String>>,
    /// The most rows of a batch, and the most elements that the device binds.
    pub rows: usize,
    pub binding_limit: usize,
}

/// A loss on the normals.
pub(crate) struct Normals {
    loss: NormalLoss,
    input: NodeId,
    /// Where the normals go.
    pub port: Port,
    /// The number of the target that is ∂loss/∂normals, if the caller gives that.
    pub given: Option<usize>,
}

/// What the sweeps leave at the parameters and the inputs.
type Leaves = HashMap<NodeId, View>;

/// A parameter whose gradient is wanted.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub node: NodeId,
    /// Where the gradient goes; `None` if no kept path reaches the parameter.
    pub gradient: Option<Location>,
}

pub(crate) struct System {
    /// With only the outputs that have a goal, and with logits in place of probabilities.
    pub graph: Arc<Graph>,
    /// Those outputs as the model gives them.
    pub model_outputs: Vec<Output>,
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
    pub normals: Option<Normals>,
    /// With these, the gradients' places get their derivatives along each in turn, and so do `output_tangents`.
    pub directions: Vec<Direction>,
    pub output_tangents: Vec<Port>,
    /// If a step takes it in blocks.
    pub head: Option<WideHead>,
}

impl System {
    /// Schedules the sweeps and sets the slots aside. It writes no instruction yet.
    pub fn new(w: &mut Writer, graph: Arc<Graph>, request: &Request, held: &Placement) -> Result<Self> {
        let whole = B::of(&graph);
        let kept = graph.keeping(&Vec::from_iter(request.goals.iter().map(|goal| goal.output)));
        let graph = request.criterion.in_logits(&kept, &request.goals)?;
        if request.normal_loss.is_some() && graph.outputs != kept.outputs {
            return Err(Error::Options(format!(
                "{} is taken of the logits, and the normals would be those of probabilities; let the model end in its logits",
                request.criterion.loss
            )));
        }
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
        let source = request.normal_loss.map(|_| normals::source(&graph)).transpose()?;
        let leaves = [&parameters[..], &inputs, source.as_slice()].concat();
        let mut sweeps = Sweeps::new(&graph, &b, &leaves, schedule, request.terms);
        // The forward-mode pass cannot follow a repeated sweep through its slots. Substitution has the same result.
        if sweeps.repeats.is_some() && (source.is_some() || !request.directions.is_empty()) {
            sweeps = Sweeps::new(&graph, &b, &leaves, Schedule::Substitution, None);
        }

        let weights = Weights::new(&mut w.program, &graph, held);
        let (gradients, trained) = place_gradients(
            &mut w.program,
            &graph,
            &weights,
            parameters.iter().copied().filter(|&node| whole.reaches(node, request.terms)),
        );
        let places: HashMap<NodeId, Trained> = trained.iter().copied().collect();
        let gradient_of = |node: NodeId| {
            Some(places.get(&node).filter(|_| b.reaches(node, request.terms))?.within(&gradients))
        };
        let wanted = parameters.iter().map(|&node| Wanted { node, gradient: gradient_of(node) }).collect();
        let trains =
            graph.nodes.iter().any(|node| node.op.has_dropout() || matches!(node.op, Op::BatchNorm { .. }));
        let noise = trains.then(|| Noise::new(w, request.seed));
        let mut ports = Ports::new(w, &graph, &request.criterion, &request.goals, noise)?;
        if request.row_weights {
            ports.add_row_weights(w, &graph)?;
        }
        let normals = request.normal_loss.zip(source).map(|(loss, input)| {
            let given = (loss == NormalLoss::Gradient).then(|| ports.add(Port::of(w, &graph.nodes[input])));
            Normals { loss, input, port: Port::of(w, &graph.nodes[input]), given }
        });
        let directions = request.directions.iter().map(|names| Direction::new(w, &graph, &mut ports, names));
        let directions = directions.collect::<Result<Vec<_>>>()?;
        let input_gradients =
            inputs.into_iter().map(|node| (node, Port::of(w, &graph.nodes[node]))).collect();
        let loss = Location::start(w.program.add_slot(Size::fixed(1)));
        let is_own = request.criterion.loss == Loss::OutputGradient
            || request.normal_loss == Some(NormalLoss::Gradient);
        let [outputs, output_tangents] =
            [is_own && directions.is_empty(), !directions.is_empty()].map(|are_kept| {
                let kept = graph.outputs.iter().filter(|_| are_kept);
                kept.map(|output| Port::of(w, &graph.nodes[output.node])).collect()
            });
        // The others need the whole of ∂loss/∂output at once.
        let is_plain = normals.is_none()
            && directions.is_empty()
            && sweeps.repeats.is_none()
            && request.precision == Precision::F32
            && !request.row_weights;
        let head = is_plain
            .then(|| WideHead::of(&graph, &ports.forms, request.rows, request.binding_limit))
            .flatten();
        Ok(Self {
            head,
            graph,
            model_outputs: kept.outputs.clone(),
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
            normals,
            directions,
            output_tangents,
            scale: (request.precision == Precision::Mixed).then(|| LossScale::new(w)),
        })
    }

    /// The graph with the outputs that the model gives.
    pub fn model_graph(&self) -> Arc<Graph> {
        match self.model_outputs == self.graph.outputs {
            true => self.graph.clone(),
            false => Arc::new(Graph { outputs: self.model_outputs.clone(), ..Graph::clone(&self.graph) }),
        }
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

    /// Writes the loss, the sweeps and the gradients. Returns each layer's X*, but for those of a [`WideHead`].
    pub fn backward(&self, w: &mut Writer, forward: &Forward) -> Vec<Option<View>> {
        if let Some(head) = &self.head {
            let mut backward = Backward::new(&self.graph, forward, Plain);
            let rest = head.backward(
                w,
                (&self.graph, &self.ports, forward),
                (&self.sweeps, &mut backward),
                self.loss,
            );
            let x_star = backward.solve(w, &rest);
            let leaves = self.leaves(w, backward);
            self.store(w, forward, leaves);
            return x_star;
        }
        let mut seeds = self.seeds(w, forward);
        let factor = self.scale.map(|scale| {
            let units = self.ports.criterion.load_units(w);
            scale.apply(w, &mut seeds, units)
        });
        let (x_star, leaves) = self.solve(w, forward, seeds);
        self.store(w, forward, leaves);
        if let Some(factor) = factor {
            let inputs = self.input_gradients.iter().map(|(_, port)| port.slot);
            LossScale::undo(w, &factor, self.gradients.iter().copied().chain(inputs));
            w.program.store_in_halves(Stages::STEP);
        }
        x_star
    }

    /// Writes the sweeps from a seed for each output. Returns each layer's X*, and the gradients.
    fn solve(&self, w: &mut Writer, forward: &Forward, seeds: Vec<View>) -> (Vec<Option<View>>, Leaves) {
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
        (x_star, self.leaves(w, backward))
    }

    fn leaves(&self, w: &mut Writer, mut backward: Backward<Plain>) -> Leaves {
        let nodes = self
            .destinations()
            .map(|(node, _)| node)
            .chain(self.normals.as_ref().map(|normals| normals.input));
        nodes.filter_map(|node| Some((node, backward.take(w, node)?))).collect()
    }

    /// Each node whose gradient is stored, and where.
    fn destinations(&self) -> impl Iterator<Item = (NodeId, Location)> {
        let parameters = || self.wanted.iter().filter_map(|wanted| Some((wanted.node, wanted.gradient?)));
        let inputs = self.input_gradients.iter().map(|(node, port)| (*node, port.location()));
        let parts = self.graph.parts.iter().filter_map(move |(&part, &offset)| {
            let (_, whole) = parameters().find(|&(node, _)| node == self.graph.nodes[part].operands[0])?;
            Some((part, whole.plus(offset)))
        });
        parameters().chain(parts).chain(inputs)
    }

    /// Stores the gradients, or their derivatives along the directions. What is left out stays 0.
    fn store(&self, w: &mut Writer, forward: &Forward, leaves: Leaves) {
        let gradients = self.destinations().filter_map(|(node, at)| Some((leaves.get(&node)?.clone(), at)));
        let outputs = forward.outputs.iter().cloned().zip(self.output_tangents.iter().map(Port::location));
        let mut results = Vec::from_iter(gradients.chain(outputs));
        for direction in &self.directions {
            let moving = direction.load(w, &self.graph, &self.ports, forward);
            let tangents = w.tangents(&moving);
            results = results.iter().filter_map(|(view, at)| Some((tangents.of(view)?, *at))).collect();
        }
        for (view, location) in results {
            w.label =
                view.read.tensor.map_or(w.label.clone(), |tensor| w.program.tensors[tensor].label.clone());
            w.store(&view, location);
        }
    }

    /// Writes a whole step.
    pub fn step(&self, w: &mut Writer) -> Forward {
        let forward = self.forward(w);
        w.program.forward_end = w.program.tensors.len();
        w.program.needs_whole_batch = self.graph.thinnest_norm().is_some();
        match &self.normals {
            Some(normals) => self.step_with(w, &forward, normals),
            None => {
                self.hand_over(w, &forward);
                self.backward(w, &forward);
            }
        }
        forward
    }

    /// For a loss of the caller's own: stores the outputs, and ends the stage.
    fn hand_over(&self, w: &mut Writer, forward: &Forward) {
        if !self.outputs.is_empty() {
            self.outputs
                .iter()
                .zip(&forward.outputs)
                .for_each(|(port, values)| _ = w.store(values, port.location()));
            w.begin(Stage::Sweeps(0));
        }
    }

    /// The rest of a step with a loss on the [`normals`].
    fn step_with(&self, w: &mut Writer, forward: &Forward, Normals { loss, input, port, given }: &Normals) {
        let probes = normals::probes(w, forward);
        let x = &forward.values[*input];
        let (_, leaves) = self.solve(w, forward, probes.clone());
        let normals = normals::or_zeros(w, leaves.get(input), x);
        let normals = w.store(&normals, port.location());
        self.hand_over(w, forward);

        let (mut total, seeds) = self.ports.write_loss(w, &forward.outputs);
        let mut moving = Vec::from_iter(probes.into_iter().zip(seeds));
        moving.extend(given.map(|number| (x.clone(), self.ports.load(w, number))));
        if let NormalLoss::Eikonal(weight) = *loss {
            let (more, rate) = normals::eikonal(w, &normals, weight);
            total = w.map(&[&total, &more], |v| v[0] + v[1]);
            moving.push((x.clone(), rate));
        }
        w.store(&total, self.loss);
        let tangents = w.tangents(&moving);
        self.store(
            w,
            forward,
            leaves.iter().filter_map(|(&node, view)| Some((node, tangents.of(view)?))).collect(),
        );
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

    /// For joining the results of several batches: means count by their rows, and a caller's own gradients are summed.
    pub fn require_one_kind_of_loss(&self) -> Result<()> {
        let is_own = self.ports.criterion.loss == Loss::OutputGradient;
        match self.normals.as_ref().is_some_and(|normals| normals.given.is_some() != is_own) {
            true => Err(Error::Options(
                "over several batches, the losses on the output and on the normals must both be built in, or both your own".to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// Where the gradient of the input `name` goes.
    pub fn input_gradient(&self, name: &str) -> Option<&Port> {
        self.input_gradients
            .iter()
            .find(|(node, _)| self.graph.nodes[*node].name == name)
            .map(|(_, port)| port)
    }
}

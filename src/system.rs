//! One system (I − B) X* = G, from a graph and options to the instructions that solve it.

use std::ops::Range;
use std::sync::Arc;

use crate::batch::{Port, Ports};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::operator::Operator;
use crate::program::{Backward, Forward, Home, Program, Size, SlotId, View, Weights, Writer};
use crate::schedule::Sweeps;
use crate::{Array, Error, Loss, Options, Result, Schedule, Statistics};

/// A parameter whose gradient is wanted.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub node: NodeId,
    /// Where the gradient goes; `None` if no kept path reaches the parameter.
    pub gradient: Option<Home>,
}

pub(crate) struct System {
    pub graph: Arc<Graph>,
    pub operator: Operator,
    pub sweeps: Sweeps,
    pub ports: Ports,
    pub weights: Weights,
    pub wanted: Vec<Wanted>,
    /// One slot of gradients for each of [`Weights::trained`], laid out alike.
    pub gradients: Vec<SlotId>,
    pub input_gradient: Option<SlotId>,
    pub loss: Home,
    /// Where the forward pass leaves its result for a loss of the caller's own.
    pub output: Option<Port>,
}

impl System {
    /// Schedules the sweeps and sets the slots aside. It writes no instruction yet.
    pub fn new(w: &mut Writer, graph: Arc<Graph>, options: &Options) -> Result<Self> {
        options.validate()?;
        let parameters = options.wanted(&graph)?;
        let operator = Operator::of(&graph);
        let series = options.terms.is_some() || operator.is_single_path();
        let schedule =
            options.schedule.unwrap_or(if series { Schedule::Neumann } else { Schedule::Substitution });
        let leaves: Vec<NodeId> =
            parameters.iter().copied().chain(options.input_gradient.then_some(graph.input)).collect();
        let sweeps = Sweeps::new(&graph, &operator, &leaves, schedule, options.terms);

        let reached =
            |&node: &NodeId| operator.crossings[node].is_some_and(|paths| sweeps.needs(node, paths.fewest));
        let weights =
            Weights::new(w, &graph, &parameters.iter().copied().filter(reached).collect::<Vec<_>>());
        let gradients: Vec<SlotId> =
            weights.trained.iter().map(|&bank| w.program.add_slot(w.program.slots[bank])).collect();
        let gradient_of = |node: NodeId| {
            let home = weights.homes[node]?;
            Some(Home {
                slot: gradients[weights.trained.iter().position(|&bank| bank == home.slot)?],
                ..home
            })
        };
        let wanted = parameters.iter().map(|&node| Wanted { node, gradient: gradient_of(node) }).collect();
        let ports = Ports::new(w, &graph, options.loss)?;
        let input_gradient =
            options.input_gradient.then(|| w.program.add_slot(w.program.slots[ports.input.slot]));
        let loss = Home::start(w.program.add_slot(Size::fixed(1)));
        let output = (options.loss == Loss::OutputGradient).then(|| Port::new(w, &ports.target.dims));
        Ok(Self { graph, operator, sweeps, ports, weights, wanted, gradients, input_gradient, loss, output })
    }

    /// Writes the forward pass, on the input in its slot.
    pub fn forward(&self, w: &mut Writer) -> Forward {
        w.label = self.graph.nodes[self.graph.input].name.as_str().into();
        let input = w.load(Home::start(self.ports.input.slot), &self.ports.input.dims);
        Forward::new(w, &self.graph, &self.weights, &input)
    }

    /// Writes the loss to its slot, and returns ∂loss/∂output.
    pub fn seed(&self, w: &mut Writer, forward: &Forward) -> View {
        w.label = "target".into();
        let target = w.load(Home::start(self.ports.target.slot), &self.ports.target.dims);
        let (loss, seed) = self.ports.loss.write(w, &forward.values[self.graph.output], &target);
        w.store(&loss, self.loss);
        seed
    }

    /// Writes the loss, the sweeps and the gradients. Returns each layer's X*.
    pub fn backward(&self, w: &mut Writer, forward: &Forward) -> Vec<Option<View>> {
        let seed = self.seed(w, forward);
        let mut backward = Backward::new(&self.graph, forward);
        let x_star = backward.solve(w, &self.sweeps, &seed);
        let parameters = self.wanted.iter().filter_map(|wanted| Some((wanted.node, wanted.gradient?)));
        for (node, home) in
            parameters.chain(self.input_gradient.map(|slot| (self.graph.input, Home::start(slot))))
        {
            if let Some(gradient) = backward.take(w, node) {
                w.store(&gradient, home);
            }
        }
        x_star
    }

    /// Writes a whole step.
    pub fn step(&self, w: &mut Writer) {
        let forward = self.forward(w);
        if let Some(output) = &self.output {
            w.store(&forward.values[self.graph.output], output.home());
            w.next_phase();
        }
        self.backward(w, &forward);
    }

    /// The phases of a step. An app's own loss goes between the two.
    pub fn phases(&self) -> Range<usize> {
        0..1 + usize::from(self.output.is_some())
    }

    /// Each parameter that gets a gradient, with the number of its bank and its offset there.
    pub fn trained(&self) -> impl Iterator<Item = (&Node, usize, usize)> {
        self.wanted.iter().filter_map(|wanted| {
            let home = wanted.gradient?;
            Some((
                &self.graph.nodes[wanted.node],
                self.gradients.iter().position(|&slot| slot == home.slot)?,
                home.offset,
            ))
        })
    }

    /// The node of the parameter `name`, and where it is stored.
    pub fn parameter(&self, name: &str) -> Result<(NodeId, Home)> {
        let named = |node: &Node| node.name == name && matches!(node.op, Op::Parameter(_));
        let node = self.graph.nodes.iter().position(named);
        node.and_then(|node| Some((node, self.weights.homes[node]?)))
            .ok_or_else(|| Error::Options(format!("the model has no parameter \"{name}\"")))
    }

    /// Where the parameter `name` is stored, if `values` can replace it.
    pub fn parameter_home(&self, name: &str, values: &Array) -> Result<Home> {
        let (node, home) = self.parameter(name)?;
        let node = &self.graph.nodes[node];
        if node.shape != values.shape() {
            return Err(Error::Shape {
                what: format!("\"{name}\""),
                expected: node.shape.clone(),
                found: values.shape().to_vec(),
            });
        }
        values.require_finite(name)?;
        Ok(home)
    }

    /// For a pruned program that starts with a step.
    pub fn statistics(
        &self,
        program: &Program,
        rows: usize,
        dispatches: usize,
        device_bytes: usize,
    ) -> Statistics {
        Statistics {
            schedule: self.sweeps.schedule,
            sweeps: self.sweeps.count,
            weight_depth: self.operator.depth,
            rows_at_once: self.graph.fixed_batch.unwrap_or(rows),
            dispatches,
            flops: self.phases().map(|phase| program.flops(phase, rows)).sum(),
            device_bytes,
        }
    }
}

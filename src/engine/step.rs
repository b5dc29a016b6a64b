//! The program of one step, and its results on the host.

use crate::base::{Array, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::runner::{self, Job, Machine, Readout};
use crate::program::banks::Placement;
use crate::program::real::Real;
use crate::program::{Program, Stages, Writer};
use crate::system::System;
use crate::system::batch::Batch;
use crate::system::labels::LabelCount;
use crate::system::totals::Totals;

pub(crate) struct StepProgram {
    pub system: System,
    /// Before pruning, since the check needs instructions that a step does not.
    pub program: Program,
    /// Where an app records a batch in pieces. The host adds its own pieces up in `f64`.
    pub totals: Option<Totals>,
    pub label_count: Option<LabelCount>,
}

impl StepProgram {
    pub fn new(key: &Key, options: &Options, binding_limit: usize, held: &Placement) -> Result<Self> {
        let mut w = Writer::new();
        let system = key.system(&mut w, options, binding_limit, held)?;
        system.step(&mut w);
        Ok(Self { system, program: w.program, totals: None, label_count: None })
    }

    /// A step on a batch, with the masks of this step of dropout and with a loss scale that is halved so often.
    pub fn job<'a>(&'a self, batch: &'a Batch, noise_step: f32, halvings: f32) -> Job<'a> {
        let System { ports, scale, .. } = &self.system;
        Job::of_batch(Stages::STEP, ports, batch)
            .setting(ports.noise.map(|noise| noise.step), [noise_step])
            .setting(scale.map(|scale| scale.halvings), [halvings])
    }
}

pub(crate) struct NamedValues<N> {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<N>,
}

impl NamedValues<f32> {
    pub fn into_array(self) -> Result<(String, Array)> {
        Ok((self.name, Array::new(self.shape, self.values)?))
    }
}

pub(crate) struct StepResults<N> {
    pub loss: N,
    /// The wanted parameters', and then the inputs'.
    pub gradients: Vec<NamedValues<N>>,
    /// The outputs', where the batch has a direction.
    pub tangents: Vec<NamedValues<N>>,
}

impl StepResults<f32> {
    /// Whether a gradient is not finite, though the loss is.
    pub fn overflows(&self) -> bool {
        self.loss.is_finite()
            && !self.gradients.iter().flat_map(|gradient| &gradient.values).all(|value| value.is_finite())
    }
}

impl<N: Real> StepResults<N> {
    /// Does a job that ends with the system's sweeps.
    pub async fn of(machine: &mut impl Machine<Number = N>, job: &Job<'_>, system: &System) -> Result<Self> {
        let nodes = &system.graph.nodes;
        let rows = job.rows.here;
        // A parameter that no kept path reaches has nothing to read: its gradient is zero.
        let mut wanted = Vec::new();
        for parameter in &system.wanted {
            let node = &nodes[parameter.node];
            let readout =
                parameter.gradient.map(|location| Readout::sum(location, node.shape.iter().product()));
            wanted.push((&*node.name, node.shape.clone(), readout));
        }
        for (node, port) in &system.input_gradients {
            wanted.push((
                &nodes[*node].name,
                port.shape(rows),
                Some(Readout { is_summed: true, ..Readout::of(port) }),
            ));
        }
        let gradient_count = wanted.len();
        for (name, port) in system.graph.output_names().into_iter().zip(&system.output_tangents) {
            wanted.push((name, port.shape(rows), Some(Readout::of(port))));
        }

        let mut readouts = vec![Readout::sum(system.loss, 1)];
        readouts.extend(wanted.iter().filter_map(|(_, _, readout)| *readout));
        let mut read = runner::results(machine, job, &readouts).await?.into_iter();
        let loss = read.next().expect("the loss is read")[0];
        let mut gradients = Vec::from_iter(wanted.into_iter().map(|(name, shape, readout)| {
            let values =
                readout.and_then(|_| read.next()).unwrap_or_else(|| vec![N::ZERO; shape.iter().product()]);
            NamedValues { name: name.to_owned(), shape, values }
        }));
        Ok(Self { loss, tangents: gradients.split_off(gradient_count), gradients })
    }
}

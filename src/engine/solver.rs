//! The solver: a model compiled for a device, ready to give gradients.

use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::{Array, Error, Result};
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::graph::Graph;
use crate::model::Model;
use crate::program::{Location, Program, Writer};
use crate::system::System;
use crate::system::ports::{Batch, Piece, pieces};

/// A model compiled for a device: it solves (I − B) X* = G for any batch, and gives the gradients.
pub struct Solver {
    pub(crate) system: System,
    /// Before pruning, since the check needs instructions that a step does not.
    pub(crate) program: Program,
    pub(crate) executable: Executable,
    pub(crate) store: Store,
    pub(crate) options: Options,
    pub(crate) last: Option<Batch>,
}

/// A loss and its gradients.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradients {
    loss: f32,
    tensors: Vec<(String, Array)>,
}

impl Gradients {
    /// The loss.
    pub fn loss(&self) -> f32 {
        self.loss
    }

    /// The gradient of the parameter, or of the input, with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|(own, _)| *own == name).map(|(_, gradient)| gradient)
    }

    /// Each gradient with its name, in the model's order; the input's comes last.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.tensors.iter().map(|(name, gradient)| (&name[..], gradient))
    }
}

impl Solver {
    /// Plans and compiles. The solver takes its own copy of the weights.
    pub fn new(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        Self::for_graph(device, model.graph(options.batch)?, options)
    }

    pub(crate) fn for_graph(device: &Device, graph: Arc<Graph>, options: &Options) -> Result<Self> {
        let mut w = Writer::new();
        let system = options.system(&mut w, graph)?;
        system.step(&mut w);
        let store = Store::new(device);
        let executable = Executable::new(
            &store,
            &w.program.clone().pruned(&[]),
            system.graph.rows_for(options.batch),
            options.constraints(),
        )?;
        Ok(Self { system, program: w.program, executable, store, options: options.clone(), last: None })
    }

    /// The loss and the gradients for a batch. With [`Loss::OutputGradient`](crate::Loss), `target`
    /// is ∂loss/∂output. The same batch gives the same bits.
    pub fn gradients(&mut self, input: &Array, target: &Array) -> Result<Gradients> {
        let batch = self.system.ports.accept(&self.system.graph, input, target)?;
        let sums = self.solve(&batch)?;
        let round = |(name, shape, values): (&str, Vec<usize>, Option<&[f64]>)| {
            (name.to_owned(), Array::from_fn(shape, |at| values.map_or(0.0, |values| values[at] as f32)))
        };
        Ok(Gradients {
            loss: sums.loss as f32,
            tensors: sums.tensors(&self.system, batch.rows).map(round).collect(),
        })
    }

    /// Runs the last batch again, and reads back the loss alone. This is the step that
    /// benchmarks time. A batch that fits the device is still there, and is not sent again.
    pub fn repeat(&mut self) -> Result<f32> {
        let batch =
            self.last.clone().ok_or_else(|| Error::Options("there is no batch to repeat yet".to_owned()))?;
        let mut loss = 0.0;
        for piece in pieces(batch.rows, self.executable.capacity()) {
            if piece.rows.here < batch.rows {
                self.feed(&batch, &piece)?;
            }
            self.executable.run(self.system.phases(), piece.rows)?;
            loss += self.executable.read(self.system.loss, 1)?[0];
        }
        Ok(loss)
    }

    /// Gives a parameter new values, with no new compilation.
    pub fn set_parameter(&mut self, name: &str, values: Array) -> Result<()> {
        let location = self.system.parameter_location(name, &values)?;
        self.program
            .contents
            .iter_mut()
            .filter(|(place, _)| *place == location)
            .for_each(|(_, old)| *old = values.clone());
        self.executable.write(location, values.values())
    }

    /// The size of the work.
    pub fn statistics(&self) -> Statistics {
        let rows = self.executable.capacity();
        Statistics::new(
            &self.system,
            &self.program.clone().pruned(&[]),
            rows,
            self.executable.dispatches(self.system.phases()),
            self.executable.bytes(),
        )
    }

    fn feed(&mut self, batch: &Batch, piece: &Piece) -> Result<()> {
        self.system
            .ports
            .feed(batch, piece)
            .into_iter()
            .try_for_each(|(location, values)| self.executable.write(location, values))
    }

    pub(crate) fn solve(&mut self, batch: &Batch) -> Result<Sums> {
        self.last = None;
        let mut sums = Sums::default();
        for piece in pieces(batch.rows, self.executable.capacity()) {
            self.feed(batch, &piece)?;
            self.executable.run(self.system.phases(), piece.rows)?;
            sums.add(&self.system, &self.program, &piece, |location, len| {
                self.executable.read(location, len)
            })?;
        }
        self.last = Some(batch.clone());
        Ok(sums)
    }
}

/// A step's results, added up over the pieces of a batch.
#[derive(Default)]
pub(crate) struct Sums {
    pub loss: f64,
    banks: Vec<Vec<f64>>,
    input: Vec<f64>,
}

impl Sums {
    pub fn add<T: Into<f64>>(
        &mut self,
        system: &System,
        program: &Program,
        piece: &Piece,
        mut read: impl FnMut(Location, usize) -> Result<Vec<T>>,
    ) -> Result<()> {
        self.loss += read(system.loss, 1)?.into_iter().map(T::into).sum::<f64>();
        self.banks.resize(system.gradients.len(), Vec::new());
        for (sums, &slot) in self.banks.iter_mut().zip(&system.gradients) {
            sums.resize(program.slots[slot].len, 0.0);
            let more = read(Location::start(slot), sums.len())?;
            sums.iter_mut().zip(more).for_each(|(sum, value)| *sum += value.into());
        }
        if let Some(slot) = system.input_gradient {
            self.input.extend(
                read(Location::start(slot), program.slots[slot].for_rows(piece.rows.here))?
                    .into_iter()
                    .map(T::into),
            );
        }
        Ok(())
    }

    /// Each wanted gradient's name, shape and values. One that no kept path reaches has none: it is zero.
    pub fn tensors<'a>(
        &'a self,
        system: &'a System,
        rows: usize,
    ) -> impl Iterator<Item = (&'a str, Vec<usize>, Option<&'a [f64]>)> {
        let parameters = system.wanted.iter().map(move |wanted| {
            let node = &system.graph.nodes[wanted.node];
            let values = wanted.gradient.and_then(|location| {
                let bank = &self.banks[system.gradients.iter().position(|&slot| slot == location.slot)?];
                Some(&bank[location.offset..][..node.shape.iter().product()])
            });
            (&node.name[..], node.shape.clone(), values)
        });
        let input = &system.graph.nodes[system.graph.input].name[..];
        parameters.chain(
            system.input_gradient.map(|_| (input, system.ports.input.shape(rows), Some(&self.input[..]))),
        )
    }
}

impl std::fmt::Debug for Solver {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Solver").field("options", &self.options).finish_non_exhaustive()
    }
}

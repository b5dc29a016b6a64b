//! A step's results on the host, added up over the pieces of a batch.

use crate::backend::executable::Executable;
use crate::backend::reference::Interpreter;
use crate::base::{Result, room};
use crate::program::{Location, Program};
use crate::system::System;
use crate::system::ports::Piece;

/// What has run a piece. An async closure in its place would keep the public futures from being `Send`.
pub(crate) trait Readable {
    type Number: Into<f64>;

    async fn values(&mut self, location: Location, len: usize) -> Result<Vec<Self::Number>>;
}

impl Readable for Executable {
    type Number = f32;

    async fn values(&mut self, location: Location, len: usize) -> Result<Vec<f32>> {
        self.read(location, len).await
    }
}

impl Readable for Interpreter<f64> {
    type Number = f64;

    async fn values(&mut self, location: Location, len: usize) -> Result<Vec<f64>> {
        Ok(self.read(location, len).to_vec())
    }
}

#[derive(Default)]
pub(crate) struct Sums {
    pub loss: f64,
    /// Those of the loss scale that they were found with.
    pub halvings: f32,
    banks: Vec<Vec<f64>>,
    inputs: Vec<Vec<f64>>,
    outputs: Vec<Vec<f64>>,
}

impl Sums {
    /// Whether a gradient is not finite, though the loss is.
    pub fn overflows(&self) -> bool {
        self.loss.is_finite()
            && !self.banks.iter().chain(&self.inputs).flatten().all(|value| value.is_finite())
    }

    pub async fn add(
        &mut self,
        system: &System,
        program: &Program,
        piece: &Piece,
        source: &mut impl Readable,
    ) -> Result<()> {
        self.loss += source.values(system.loss, 1).await?.into_iter().map(Into::into).sum::<f64>();
        self.banks.resize(system.gradients.len(), Vec::new());
        self.inputs.resize(system.input_gradients.len(), Vec::new());
        self.outputs.resize(system.output_tangents.len(), Vec::new());
        let mut all = Vec::from_iter(self.banks.iter_mut().zip(system.gradients.iter().copied()));
        let outputs = self.outputs.iter_mut().zip(&system.output_tangents);
        all.extend(
            outputs
                .filter(|(_, port)| port.batched || piece.first == 0)
                .map(|(sums, port)| (sums, port.slot)),
        );
        all.extend(self.inputs.iter_mut().zip(system.input_gradients.iter().map(|(_, port)| port.slot)));
        // A piece's rows follow those before it, and what the rows share is summed.
        for (sums, slot) in all {
            let (size, len) = (program.slots[slot], program.slots[slot].for_rows(piece.rows.here));
            let (first, values) = (
                if size.batched { piece.first * size.len } else { 0 },
                source.values(Location::start(slot), len).await?,
            );
            room::reserve(sums, size.for_rows(piece.rows.batch))?;
            sums.resize(first + len, 0.0);
            sums[first..].iter_mut().zip(values).for_each(|(sum, value)| *sum += value.into());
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
        let inputs = system.input_gradients.iter().zip(&self.inputs);
        parameters.chain(inputs.map(move |((node, port), values)| {
            (&system.graph.nodes[*node].name[..], port.shape(rows), Some(&values[..]))
        }))
    }

    /// The same for the outputs' tangents.
    pub fn outputs<'a>(
        &'a self,
        system: &'a System,
        rows: usize,
    ) -> impl Iterator<Item = (&'a str, Vec<usize>, Option<&'a [f64]>)> {
        let ports = system.graph.output_names().into_iter().zip(&system.output_tangents);
        ports
            .zip(&self.outputs)
            .map(move |((name, port), values)| (name, port.shape(rows), Some(&values[..])))
    }
}

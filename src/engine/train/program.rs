//! A trainer's program: the step, the update, and inference with its loss.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Training;
use super::update::{self, Counter, Update};
use crate::backend::executable::Executable;
use crate::base::{Error, Result};
use crate::engine::predictor::Inference;
use crate::engine::variants::{Key, Variants};
use crate::graph::NodeId;
use crate::model::Model;
use crate::program::{Location, Program, Size, Writer};
use crate::system::System;
use crate::system::weights::Trained;

/// A training program, and where its parts are.
pub(crate) struct TrainingProgram {
    pub(super) program: Program,
    pub system: System,
    /// Where a batch needs several pieces: the flag for its first.
    pub first_piece: Option<Location>,
    /// The phases for each piece, and for the end of a batch.
    pub piece: Range<usize>,
    pub finish: Range<usize>,
    pub(super) update: Update,
    pub inference: Inference,
    /// The phase after inference gives the loss of its outputs.
    pub(super) evaluated: Location,
}

/// What training keeps for each trained parameter.
#[derive(Clone, Copy)]
pub(super) enum State {
    Weights,
    /// The optimizer's running average of this number.
    Moment(usize),
}

impl TrainingProgram {
    /// What compiles each of a trainer's variants.
    pub(super) fn compiler(
        model: &Model,
        training: &Training,
    ) -> impl FnOnce(&Variants<Self>, &Key) -> Result<(Self, Executable)> {
        |variants, key| {
            let Variants { store, options, .. } = variants;
            let mut code = Self::new(model, variants, key, training, false)?;
            if variants.first().is_some_and(|first| first.code.trained_names().ne(code.trained_names())) {
                return Err(Error::Model(
                    "which parameters get gradients depends on the lengths; choose those that always do"
                        .to_owned(),
                ));
            }
            let rows = key.graph.rows_for(options.batch);
            if Executable::capacity_for(&store.device, &code.program, rows, options.constraints())? < rows {
                code = Self::new(model, variants, key, training, true)?;
            }
            let executable = Executable::new(store, &code.program, rows, options.constraints())?;
            Ok((code, executable))
        }
    }

    fn new(
        model: &Model,
        variants: &Variants<Self>,
        key: &Key,
        training: &Training,
        in_pieces: bool,
    ) -> Result<Self> {
        let (mut w, limit) = (Writer::new(), variants.store.device.binding_limit());
        let system = variants.options.system(&mut w, key, limit)?;
        if system.gradients.is_empty() {
            return Err(Error::Options(
                "there is nothing to train: no chosen parameter gets a gradient".to_owned(),
            ));
        }
        system.step(&mut w);
        let piece = 0..w.next_phase() + 1;
        let mut results = [&[system.loss.slot], &system.gradients[..]].concat();
        // Half a binding leaves room for its alignment.
        let (mut first_piece, span) = (None, limit / 8 * 4);
        if in_pieces {
            let (flag, sums) = update::write_accumulation(&mut w, &results, span);
            (first_piece, results) = (Some(flag), sums);
        }
        let constrained = BTreeSet::from_iter(model.orthogonal_weights()?);
        let trained =
            system.wanted.iter().filter(|wanted| wanted.gradient.is_some()).map(|wanted| wanted.node);
        let orthogonal: Vec<NodeId> =
            trained.filter(|&node| constrained.contains(&system.graph.nodes[node].name)).collect();
        let update = Update::write(&mut w, &system, training, results[0], &results[1..], &orthogonal, span);
        let finish = piece.end..w.program.phases.len();
        let inference = Inference::write(&mut w, &system.graph, &system.weights, system.ports.inputs.clone());

        w.next_phase();
        let outputs =
            Vec::from_iter(inference.outputs.iter().map(|port| w.load(port.location(), &port.dims)));
        let (loss, _) = system.ports.write_loss(&mut w, &outputs);
        let evaluated = Location::start(w.program.add_slot(Size::fixed(1)));
        w.store(&loss, evaluated);
        Ok(Self {
            program: w.program.pruned(&[]),
            system,
            first_piece,
            piece,
            finish,
            update,
            inference,
            evaluated,
        })
    }

    fn trained_names(&self) -> impl Iterator<Item = &String> {
        self.system.trained.iter().map(|(node, _)| &self.system.graph.nodes[*node].name)
    }

    pub(super) fn location(&self, state: State, stretch: &Trained) -> Location {
        match state {
            State::Weights => stretch.weights,
            State::Moment(order) => stretch.within(&self.update.moments[order]),
        }
    }

    pub(super) fn counter(&self, which: Counter) -> Location {
        Location { slot: self.update.counters, offset: which as usize }
    }
}

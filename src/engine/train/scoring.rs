//! The part of a trainer's program that runs the model as in inference, and takes the training's loss of that.

use std::sync::Arc;

use crate::base::Result;
use crate::engine::inference::Inference;
use crate::graph::Graph;
use crate::program::{Location, Size, Stage, Writer};
use crate::system::System;
use crate::system::forward::Forward;
use crate::system::normals::{self, NormalLoss};
use crate::system::ports::{Port, output_without_rows};
use crate::system::weights::Weights;

pub(super) struct Scoring {
    /// For each goal, what its loss is taken of. For a head in blocks, the likeliest classes.
    pub scored: Vec<Port>,
    pub has_answers: bool,
    /// Gets each goal's loss, and then any eikonal loss.
    pub losses: Location,
    pub has_eikonal: bool,
    /// Where the model takes only whole batches: 1 for each row that counts, and 0 for the others.
    pub counted: Option<Port>,
}

impl Scoring {
    pub fn write(
        w: &mut Writer,
        system: &System,
        weights: Weights,
        normal_loss: Option<NormalLoss>,
        will_record: bool,
    ) -> Result<(Option<Inference>, Self)> {
        let System { graph, ports, model_outputs, .. } = system;
        let whole_batch = graph.fixed_batch.filter(|_| output_without_rows(graph).is_none());
        let counted = whole_batch.map(|rows| Port::new(w, &[rows], true));
        if let Some(head) = system.head.as_ref().filter(|_| !will_record) {
            w.begin(Stage::Score);
            let forward = Forward::new(w, graph, &weights, &ports.inputs);
            let counted_rows = counted.as_ref().map(|port| w.load(port.location(), &port.dims));
            let losses = Location::start(w.program.add_slot(Size::fixed(1)));
            let answers = head.score(w, (ports, &forward), counted_rows.as_ref(), losses);
            let scored = vec![Port { slot: answers.slot, ..ports.targets[0].clone() }];
            return Ok((None, Self { scored, has_answers: true, losses, has_eikonal: false, counted }));
        }
        // A prediction gives the model's outputs, also where the loss takes the logits before them.
        let both = match *model_outputs == graph.outputs {
            true => graph.clone(),
            false => Arc::new(Graph {
                outputs: [&model_outputs[..], &graph.outputs].concat(),
                ..Graph::clone(graph)
            }),
        };
        let inference = Inference::write(w, &both, weights, ports.inputs.clone(), false)?;
        let scored = inference.outputs[both.outputs.len() - graph.outputs.len()..].to_vec();

        w.begin(Stage::Score);
        let mut load = |port: &Port| w.load(port.location(), &port.dims);
        let outputs = Vec::from_iter(scored.iter().map(&mut load));
        let counted_rows = counted.as_ref().map(load);
        let (mut terms, _) = ports.write_losses(w, &outputs, counted_rows.as_ref());
        if let Some(NormalLoss::Eikonal(weight)) = normal_loss {
            // It has a forward pass of its own, so that a prediction keeps no activations.
            let forward = Forward::new(w, graph, &inference.weights, &ports.inputs);
            let normals = normals::alone(w, graph, &forward)?;
            terms.push(normals::eikonal(w, &normals, weight).0);
        }
        let losses = Location::start(w.program.add_slot(Size::fixed(terms.len())));
        for (offset, term) in terms.iter().enumerate() {
            w.store(term, losses.plus(offset));
        }
        let has_eikonal = terms.len() > scored.len();
        Ok((Some(inference), Self { scored, has_answers: false, losses, has_eikonal, counted }))
    }
}

//! Turns an audit's figures into findings. Each sort of fault makes one, however many layers have it.

use std::collections::HashMap;

use super::structure::{is_product, reached};
use super::units::Shares;
use super::weights::Fixed;
use super::{Audit, Finding, FindingKind, LayerAudit};
use crate::base::Result;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::overflow;
use crate::engine::runner::Job;
use crate::graph::NodeId;
use crate::graph::layer::LayerKind;
use crate::program::Stages;
use crate::program::Writer;
use crate::system::System;
use crate::system::batch::Batch;

/// How far ‖X*‖ may lie below or above ‖G‖.
const RANGE: f64 = 1e5;
/// Half of a rectifier's units are off for any one row, and in a deep network for all of them.
const MOST_DEAD: f64 = 0.75;
/// With fewer values of a unit than this, chance alone makes many look dead.
const FEWEST_SAMPLES: usize = 16;

fn finding(kind: FindingKind, layer: &str, figure: f64, message: String, remedy: &str) -> Finding {
    Finding { kind, layer: layer.to_owned(), figure, message, remedy: remedy.to_owned() }
}

fn others(count: usize, noun: &str) -> String {
    format!("{count} other {noun}{}", if count == 1 { "" } else { "s" })
}

/// Runs a step on the CPU path, where each instruction's result can be watched.
pub(super) fn not_finite(audit: &Audit, options: &Options, batch: &Batch) -> Result<Finding> {
    let mut w = Writer::new();
    let input_gradient = batch.graph.float_inputs().next().is_some();
    let options = Options { input_gradient, ..options.clone() };
    let system = Key::of(batch).system(&mut w, &options, usize::MAX, &Default::default())?;
    let forward = system.forward(&mut w);
    let forward_end = w.program.tensors.len();
    system.backward(&mut w, &forward);
    let program = w.program.pruned(&[]);
    let first =
        overflow::first_non_finite(&program, batch.rows, &Job::of_batch(Stages::STEP, &system.ports, batch))?;
    let last_spoilt = audit.layers.iter().rfind(|layer| !layer.gradient_norm.is_finite());
    let place = first.map(|tensor| &*program.tensors[tensor].label).or(last_spoilt.map(|layer| &*layer.name));
    let place = place.unwrap_or("loss");
    let (what, remedy) = match first {
        Some(tensor) if tensor < forward_end => (
            "value",
            "Keep the operand of a Log, Sqrt, Div or Pow within its domain. For an overflow, scale the \
             inputs or the weights down.",
        ),
        _ if !audit.loss.is_finite() => ("value", "Scale the outputs or the targets down."),
        _ => (
            "gradient",
            "The forward pass is finite, but a slope is not, as a square root's at 0. Add a small constant \
             to that operand.",
        ),
    };
    let message = format!(
        "A NaN or an infinity first appears in the {what} of \"{place}\"; the loss is {:?}.",
        audit.loss
    );
    Ok(finding(FindingKind::NotFinite, place, audit.loss.into(), message, remedy))
}

/// For an audit whose figures are finite.
pub(super) fn all(audit: &Audit, system: &System, fixed: &Fixed, units: &[Option<Shares>]) -> Vec<Finding> {
    [vanishing(audit), exploding(audit), dead_units(audit, units), no_gradient(audit, system, fixed)]
        .into_iter()
        .flatten()
        .collect()
}

/// Only a gradient that stays faint up to the input counts: a residual branch may be quiet by design.
fn vanishing(audit: &Audit) -> Option<Finding> {
    let share = |layer: &LayerAudit| layer.gradient_norm / audit.term_norms[0];
    let faint = audit.layers.iter().take_while(|layer| share(layer) < 1.0 / RANGE);
    let faint: Vec<&LayerAudit> = faint.filter(|layer| layer.gradient_norm > 0.0).collect();
    let first = faint.first()?;
    let layer = faint.last()?;
    let mut message = format!(
        "The gradient vanishes: at \"{}\" it is {:.1e} of what leaves the loss",
        layer.name,
        share(layer)
    );
    if faint.len() > 1 {
        message +=
            &format!(", and {} layers earlier, at \"{}\", {:.1e}", faint.len() - 1, first.name, share(first));
    }
    let remedy = "Add skip connections, or start from weights that keep a gradient's length (He's or \
                  orthogonal ones), with an activation that does not saturate.";
    Some(finding(FindingKind::VanishingGradient, &layer.name, share(layer), message + ".", remedy))
}

fn exploding(audit: &Audit) -> Option<Finding> {
    let layer = audit.layers.iter().max_by(|a, b| a.gradient_norm.total_cmp(&b.gradient_norm))?;
    let growth = Some(layer.gradient_norm / audit.term_norms[0]).filter(|&growth| growth > RANGE)?;
    let message = format!(
        "The gradient explodes: at \"{}\" it is {growth:.1e} times what leaves the loss.",
        layer.name
    );
    let remedy = "Scale the later layers' weights down, or normalise between them. Clipping the gradient \
                  limits the harm in training.";
    Some(finding(FindingKind::ExplodingGradient, &layer.name, growth, message, remedy))
}

fn dead_units(audit: &Audit, units: &[Option<Shares>]) -> Option<Finding> {
    let shares = audit.layers.iter().zip(units).filter_map(|(layer, shares)| Some((layer, (*shares)?)));
    let dead: Vec<(&LayerAudit, Shares)> =
        shares.filter(|(_, shares)| shares.dead > MOST_DEAD && shares.samples >= FEWEST_SAMPLES).collect();
    let (layer, shares) = dead.iter().rev().max_by(|a, b| a.1.dead.total_cmp(&b.1.dead))?;
    let mut message = format!(
        "{:.0}% of the units of \"{}\" are dead: no row of the batch sends a gradient through them.",
        100.0 * shares.dead,
        layer.name
    );
    if dead.len() > 1 {
        message += &format!(" In {}, over {:.0}% are.", others(dead.len() - 1, "layer"), 100.0 * MOST_DEAD);
    }
    let remedy =
        "Start the layer's bias near 0, centre its inputs, lower the learning rate, or use LeakyRelu.";
    Some(finding(FindingKind::DeadUnits, &layer.name, shares.dead, message, remedy))
}

fn no_gradient(audit: &Audit, system: &System, fixed: &Fixed) -> Option<Finding> {
    let graph = &system.graph;
    let norms = audit.parameters.iter().map(|parameter| parameter.gradient_norm);
    let norms: HashMap<NodeId, f64> = system.wanted.iter().map(|wanted| wanted.node).zip(norms).collect();
    // A factor that starts at zero by design, as at the end of a residual branch, holds the gradient
    // back only until its own first step.
    let opens = |&factor: &NodeId| {
        let learns = |node: &NodeId| norms.get(node).is_some_and(|&norm| norm > 0.0);
        !graph.nodes[factor].varies
            && fixed.peak(factor) == 0.0
            && reached(graph, [factor], |_, _| true).iter().any(learns)
    };
    let waits = |node: NodeId| {
        let multiplies = match graph.layer(node).map(|layer| layer.kind) {
            Some(LayerKind::Matrix | LayerKind::Filters { .. }) => true,
            Some(LayerKind::Grid | LayerKind::Embedding) => false,
            None => is_product(graph, node),
        };
        multiplies && graph.nodes[node].varies && graph.nodes[node].operands[..2].iter().any(opens)
    };
    let unhindered = reached(graph, graph.outputs.iter().map(|output| output.node), |node, operand| {
        !(graph.nodes[operand].varies && waits(node))
    });
    let starved = system.wanted.iter().filter(|wanted| {
        // On a perfect fit G is 0, and so is every gradient.
        let is_owed = audit.term_norms[0] > 0.0 && unhindered.contains(&wanted.node);
        norms[&wanted.node] == 0.0 && (wanted.gradient.is_none() || is_owed)
    });
    let names: Vec<&str> = starved.map(|wanted| &*graph.nodes[wanted.node].name).collect();

    // The last is the nearest to the cause.
    let name = *names.last()?;
    let owner =
        audit.layers.iter().rfind(|layer| layer.parameters.iter().any(|parameter| parameter.name == name));
    let message = match names.len() {
        1 => format!("The parameter \"{name}\" gets no gradient."),
        count => format!("\"{name}\" and {} get no gradient.", others(count - 1, "parameter")),
    };
    let remedy = "Look next to it for dead units, an input or a factor that is 0, or a comparison, which \
                  has no slope. Remove a parameter that is not meant to learn.";
    let layer = owner.map_or(name, |layer| &layer.name);
    Some(finding(FindingKind::NoGradient, layer, names.len() as f64, message, remedy))
}

//! Normals: for each row, n = ∂y/∂x of its first output value y and its main input x. And losses on them.
//!
//! The sweeps from a probe, which is 1 at y, give n, and each parameter's ∂y/∂W besides. For a loss with
//! v = ∂loss/∂n, let x move at the rate v and the probe at the rate ∂loss/∂output. The tangent of ∂y/∂W is then the
//! whole ∂loss/∂W. So a loss on normals costs one forward-mode pass, and no further sweeps of its own.

use super::b::B;
use super::backward::{Backward, Plain};
use super::forward::Forward;
use super::loss::mean;
use super::sweeps::{Schedule, Sweeps};
use crate::base::{Error, Result};
use crate::graph::{Graph, NodeId};
use crate::program::{Over, View, Writer};

/// A term of the loss that depends on the normals: the gradient of each row's first output value with respect to
/// that row of the input.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum NormalLoss {
    /// This weight times the mean over the rows of (‖normal‖ − 1)². It makes a field a distance, and is the
    /// gradient penalty of a Wasserstein critic.
    Eikonal(f64),
    /// One of the caller's own, who gives ∂loss/∂normals with each batch. The loss that is reported leaves it out.
    Gradient,
}

/// The input that has the normals.
pub(crate) fn source(graph: &Graph) -> Result<NodeId> {
    let input = &graph.inputs[graph.main_input()];
    let output = &graph.nodes[graph.output()];
    let node = &graph.nodes[input.node];
    let rows = graph.fixed_batch.unwrap_or(1);
    let is_list = output.shape.first() == Some(&rows)
        && output.shape.iter().skip(1).filter(|&&len| len > 1).count() < 2;
    Err(Error::Options(if input.whole.is_some() || !node.batched || node.shape.first() != Some(&rows) {
        format!("normals need an input of floats with a row for each example, and \"{}\" is none", node.name)
    } else if !output.batched || !is_list {
        format!(
            "normals are those of a row's first value, so the output needs a list for each row, not {:?}",
            output.shape
        )
    } else {
        return Ok(input.node);
    }))
}

/// A seed for each output: 1 at the first value of each row of the first, and 0 elsewhere.
pub(super) fn probes(w: &mut Writer, forward: &Forward) -> Vec<View> {
    let probe = |(number, output): (usize, &View)| {
        let place = View::counting(output.dims.get(1..).unwrap_or_default(), 0, 1);
        let probe =
            w.compute(Over::sum(&[]), &[&place], |v| v[0].equals(if number == 0 { 0.0 } else { -1.0 }));
        w.laid_like(&probe, output)
    };
    forward.outputs.iter().enumerate().map(probe).collect()
}

/// The normals from the sweeps' result at the input, which is `None` if the output does not depend on that.
pub(super) fn or_zeros(w: &mut Writer, gradient: Option<&View>, input: &View) -> View {
    gradient.cloned().unwrap_or_else(|| {
        let zeros = w.map(&[input], |v| v[0].constant(0.0));
        w.laid_like(&zeros, input)
    })
}

/// Writes the normals alone, by sweeps that form no parameter's gradient.
pub(crate) fn alone(w: &mut Writer, graph: &Graph, forward: &Forward) -> Result<View> {
    let input = source(graph)?;
    let probes = probes(w, forward);
    let mut backward = Backward::new(graph, forward, Plain);
    backward.seed(w, probes);
    backward.solve(w, &Sweeps::new(graph, &B::of(graph), &[input], Schedule::Substitution, None));
    let gradient = backward.take(w, input);
    Ok(or_zeros(w, gradient.as_ref(), &forward.values[input]))
}

/// The eikonal loss, and its ∂loss/∂normals. As in PyTorch, the length's slope at 0 counts as 0.
pub(crate) fn eikonal(w: &mut Writer, normals: &View, weight: f64) -> (View, View) {
    w.label = "eikonal loss".into();
    let axes = Vec::from_iter(1..normals.dims.len());
    let rows = normals.dims[0];
    let square = w.fold(Over::sum(&axes), &[normals], |v| v[0] * v[0]);
    let length = w.map(&[&square], |v| v[0].sqrt());
    let loss = w.total(&[&length], |v| mean(weight * (v[0] - 1.0) * (v[0] - 1.0), rows));
    let gradient = w.map(&[normals, &length], |v| {
        v[1].equals(0.0).select(0.0, mean(2.0 * weight * (v[1] - 1.0) * (v[0] / v[1]), rows))
    });
    (loss, gradient)
}

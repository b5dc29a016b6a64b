//! A model as a WGSL function, for an app's own shader.

use crate::backend::plan;
use crate::base::{Error, Result};
use crate::engine::options::Options;
use crate::engine::predictor::Inference;
use crate::graph::{Graph, NodeId};
use crate::model::Model;
use crate::program::Writer;
use crate::system::loss::Loss;
use crate::system::ports::Port;
use crate::system::weights::{Weights, padded_len};

/// A model's forward pass as shader code. See [`Model::to_wgsl`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wgsl {
    /// Declarations to put before or after the app's own.
    pub source: String,
    /// What the storage buffer must hold: the parameters in the model's order, each padded to a
    /// multiple of four numbers.
    pub weights: Vec<f32>,
}

/// The parameters in the buffer of an exported function, each with its offset; and the buffer's length.
pub(crate) fn layout(graph: &Graph) -> Result<(Vec<(NodeId, usize)>, usize)> {
    let mut end = 0;
    let place = |node: NodeId| {
        let start = end;
        end += padded_len(&graph.nodes[node].shape);
        (node, start)
    };
    let nodes = graph.parameter_nodes();
    let places = Options::new(Loss::Mse, 1)
        .wanted(graph)?
        .into_iter()
        .map(|number| nodes[number])
        .map(place)
        .collect();
    Ok((places, end.max(4)))
}

impl Model {
    /// The forward pass for one row, as a WGSL function that a fragment or compute shader can call.
    ///
    /// The function is `forward`, and like every name in the source it has `prefix` before it. It takes
    /// and gives an `f32`, a vector of up to four, or an array. It reads the weights from a read-only
    /// storage buffer at `group` and `binding`: a copy of [`Wgsl::weights`], or, while training
    /// goes on, [`Trainer::weight_buffer`](crate::Trainer::weight_buffer).
    ///
    /// ```
    /// let mut b = nilgrad::Builder::new(0);
    /// let uv = b.input("uv", &[2]);
    /// let colour = b.linear("fc", uv, 3);
    /// let wgsl = b.finish(colour)?.to_wgsl("net_", 1, 0)?;
    /// assert!(wgsl.source.contains("fn net_forward(input: vec2f) -> vec3f"));
    /// # Ok::<(), nilgrad::Error>(())
    /// ```
    pub fn to_wgsl(&self, prefix: &str, group: u32, binding: u32) -> Result<Wgsl> {
        let is_name = prefix.starts_with(|c: char| c.is_ascii_alphabetic())
            && prefix.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_name {
            return Err(Error::Options(format!(
                "the prefix \"{prefix}\" must be a letter followed by letters, digits or _"
            )));
        }
        let graph = self.graph(1)?;
        if graph.inputs.len() > 1 || graph.outputs.len() > 1 {
            return Err(Error::Options(
                "an exported function has one input and one output, and the model has more".to_owned(),
            ));
        }
        let (_, len) = layout(&graph)?;
        let mut w = Writer::new();
        let stored = Weights::new(&mut w.program, &graph);
        if stored.banks.len() > 1 {
            return Err(Error::Limit(format!(
                "the weights take {} bytes, and an exported function can read 64 MiB",
                4 * len
            )));
        }
        let inputs = Port::for_inputs(&mut w, &graph);
        let inference = Inference::write(&mut w, &graph, &stored, inputs);
        let (program, bank) = (w.program.pruned(&[]), stored.banks.first().copied());
        let ports = [inference.inputs[0].slot, inference.outputs[0].slot];
        let source = plan::export(&program, ports, bank, prefix, (group, binding))?;
        let weights = bank.map_or(vec![0.0; len], |bank| program.first_contents(bank));
        Ok(Wgsl { source, weights })
    }
}

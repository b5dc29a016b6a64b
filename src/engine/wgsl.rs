//! A model as a WGSL function, for an app's own shader.

use half::f16;

use crate::backend::plan::{self, Export};
use crate::base::{Error, Result};
use crate::engine::inference::Inference;
use crate::graph::{Graph, NodeId};
use crate::model::Model;
use crate::program::Writer;
use crate::program::banks::padded_len;
use crate::system::ports::Port;
use crate::system::weights::Weights;

/// A model's forward pass as shader code. See [`Model::to_wgsl`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wgsl {
    /// Declarations to put before or after the app's own.
    pub source: String,
    /// What the storage buffer must hold: the parameters in the model's order, each padded to a
    /// multiple of four numbers.
    pub weights: Vec<f32>,
    half: bool,
}

impl Wgsl {
    /// The storage buffer's bytes: the weights as they are, or with [`WgslOptions::half`] as f16.
    pub fn bytes(&self) -> Vec<u8> {
        match self.half {
            true => self.weights.iter().flat_map(|&weight| f16::from_f32(weight).to_le_bytes()).collect(),
            false => self.weights.iter().flat_map(|weight| weight.to_le_bytes()).collect(),
        }
    }
}

/// What [`Model::to_wgsl_with`] adds. Start from the default, which is nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WgslOptions {
    /// A second function, `normal`: the gradient of the first output value with respect to the input.
    pub normals: bool,
    /// The weights are rounded to f16, and the buffer holds [`Wgsl::bytes`]. The device needs no feature for that.
    pub half: bool,
}

/// The parameters in the buffer of an exported function, each with its offset; and the buffer's length.
pub(crate) fn layout(graph: &Graph) -> (Vec<(NodeId, usize)>, usize) {
    let mut end = 0;
    let place = |node: NodeId| {
        let start = end;
        end += padded_len(&graph.nodes[node].shape);
        (node, start)
    };
    let nodes = graph.parameter_nodes().into_iter().filter(|&node| !graph.nodes[node].shape.is_empty());
    let places = nodes.map(place).collect();
    (places, end.max(4))
}

/// Whether a graph may be small enough to be exported. It errs towards yes.
pub(crate) fn may_be_exported(graph: &Graph) -> bool {
    let is_plain = matches!((&graph.inputs[..], &graph.outputs[..]), ([input], [_]) if !input.has_lengths);
    is_plain && graph.multiply_adds() <= 5.0 * plan::MOST_TURNS as f64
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
        self.to_wgsl_with(prefix, group, binding, WgslOptions::default())
    }

    /// The same with normals, or with the weights in f16.
    pub fn to_wgsl_with(&self, prefix: &str, group: u32, binding: u32, options: WgslOptions) -> Result<Wgsl> {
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
        let (_, len) = layout(&graph);
        let mut w = Writer::new();
        let stored = Weights::new(&mut w.program, &graph, &Default::default());
        if stored.banks.len() > 1 {
            return Err(Error::Limit(format!(
                "the weights take {} bytes, and an exported function can read 64 MiB",
                4 * len
            )));
        }
        let inputs = Port::for_inputs(&mut w, &graph);
        let bank = stored.banks.first().copied();
        let half = options.half;
        let mut functions = Vec::new();
        for (name, has_normals) in
            [("forward", false)].into_iter().chain(options.normals.then_some(("normal", true)))
        {
            let Inference { outputs, .. } =
                Inference::write(&mut w, &graph, stored.clone(), inputs.clone(), has_normals)?;
            functions.push((name, w.program.phases.len() - 1, outputs[outputs.len() - 1].slot));
        }
        let program = w.program.pruned(&[]);
        let mut weights = bank.map_or(vec![0.0; len], |bank| program.first_contents(bank));
        if half {
            let is_too_large = |value: &f32| f16::from_f32(*value).is_infinite();
            if let Some(parameter) =
                graph.parameters.iter().find(|parameter| parameter.values.values().iter().any(is_too_large))
            {
                return Err(Error::Limit(format!(
                    "\"{}\" has values beyond 65,504, the largest in f16",
                    parameter.name
                )));
            }
            weights.iter_mut().for_each(|weight| *weight = f16::from_f32(*weight).into());
        }
        let export =
            Export { input: inputs[0].slot, functions, weights: bank, half, binding: (group, binding) };
        Ok(Wgsl { source: plan::export(&program, &export, prefix)?, weights, half })
    }
}

//! A model as a function for an app's own shader.

mod textures;
#[cfg(feature = "translate")]
pub(crate) mod translate;
mod weights;

use std::sync::Arc;

use crate::backend::plan::{self, Export, ExportedFunction};
use crate::base::{Error, Result};
use crate::engine::inference::Inference;
use crate::graph::{Graph, NodeId, Output};
use crate::model::Model;
use crate::program::banks::padded_len;
use crate::program::{SlotId, Writer};
use crate::system::ports::Port;
use crate::system::weights::Weights;
pub use textures::GridTexture;
use textures::Sampled;
use weights::BufferContents;

/// The outputs are named by letters.
const MOST_OUTPUTS: usize = 26;

/// A model's forward pass as shader code. See [`Model::to_wgsl`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wgsl {
    /// Declarations to put before or after the app's own.
    pub source: String,
    /// The parameters in the model's order, each padded to a multiple of four numbers. With the default options, the
    /// storage buffer must hold just these.
    pub weights: Vec<f32>,
    /// What else must be bound, with [`GridStorage::Textures`].
    pub textures: Vec<GridTexture>,
    contents: BufferContents,
    #[cfg(feature = "translate")]
    prefix: String,
}

impl Wgsl {
    /// The storage buffer's bytes: the weights as the [`WgslOptions`] store them.
    pub fn bytes(&self) -> Vec<u8> {
        self.contents.encode(&self.weights)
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
    /// Where the grids' tables lie.
    pub grids: GridStorage,
}

/// How an export stores the tables of [grids](crate::HashGrid).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridStorage {
    /// As floats among the other weights, as a trainer holds them.
    #[default]
    Floats,
    /// Quantised ones take only their [bits](crate::HashGrid::bits). The buffer holds [`Wgsl::bytes`].
    Packed,
    /// Those that hardware can filter become [`Wgsl::textures`], and the others are packed.
    Textures,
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
    graph.inputs.iter().all(|input| !input.has_lengths)
        && graph.multiply_adds() <= 5.0 * plan::MOST_TURNS as f64
}

impl Model {
    /// The forward pass for one row, as a WGSL function that a fragment or compute shader can call.
    ///
    /// The function is `forward`, and like every name in the source it has `prefix` before it. It takes
    /// and gives an `f32`, a vector of up to four, or an array. Several inputs are its arguments in the model's order,
    /// and several outputs the members `a`, `b`, … of its result. It reads the weights from a read-only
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

    /// The same with normals, or with the weights stored otherwise.
    pub fn to_wgsl_with(&self, prefix: &str, group: u32, binding: u32, options: WgslOptions) -> Result<Wgsl> {
        let is_name = prefix.starts_with(|c: char| c.is_ascii_alphabetic())
            && prefix.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_name {
            return Err(Error::Options(format!(
                "the prefix \"{prefix}\" must be a letter followed by letters, digits or _"
            )));
        }
        let whole = self.graph(1)?;
        if whole.outputs.len() > MOST_OUTPUTS {
            return Err(Error::Limit(format!("an exported function has up to {MOST_OUTPUTS} outputs")));
        }
        let sampled = match options.grids {
            GridStorage::Textures if options.normals => {
                return Err(Error::Options(
                    "normals need the grids' tables, so those cannot be textures".to_owned(),
                ));
            }
            GridStorage::Textures => Sampled::all(&whole)?,
            _ => Vec::new(),
        };
        let graph = Arc::new(Sampled::as_inputs(&whole, &sampled));
        let contents = BufferContents::new(&graph, options, &sampled)?;

        let mut w = Writer::new();
        let stored = Weights::new(&mut w.program, &graph, &Default::default());
        let inputs = Port::for_inputs(&mut w, &graph);
        let slots = |ports: &[Port]| Vec::from_iter(ports.iter().map(|port| port.slot));
        let mut write = |graph: &Arc<Graph>, has_normals: bool| -> Result<(usize, Vec<SlotId>)> {
            let written = Inference::write(&mut w, graph, stored.clone(), inputs.clone(), has_normals)?;
            Ok((w.program.phases.len() - 1, slots(&written.outputs)))
        };
        let (own_inputs, samples) = inputs.split_at(whole.inputs.len());
        let mut phases = Vec::new();
        let mut textures = Vec::new();
        let mut declarations = Vec::new();
        if !sampled.is_empty() {
            // A first phase finds the points, at which the textures are then sampled.
            let point = |node: NodeId| Output { name: String::new(), node };
            let outputs = sampled.iter().flat_map(|grid| grid.points.iter().copied()).map(point).collect();
            let (phase, points) = write(&Arc::new(Graph { outputs, ..Graph::clone(&graph) }), false)?;
            let shader = textures::shader(&sampled, &points, &slots(samples), (group, binding))?;
            phases.push((phase, shader.statements));
            (textures, declarations) = (shader.textures, shader.declarations);
        }
        let (phase, outputs) = write(&graph, false)?;
        phases.push((phase, String::new()));
        let mut functions = vec![ExportedFunction { name: "forward", phases, outputs }];
        if options.normals {
            let (phase, outputs) = write(&graph, true)?;
            let (phases, outputs) = (vec![(phase, String::new())], outputs[graph.outputs.len()..].to_vec());
            functions.push(ExportedFunction { name: "normal", phases, outputs });
        }
        let export = Export {
            inputs: slots(own_inputs),
            functions,
            weights: contents.places(&stored),
            buffer: contents.buffer,
            binding: (group, binding),
            banks: stored.banks,
            declarations,
        };
        Ok(Wgsl {
            source: plan::export(&w.program.pruned(&[]), &export, prefix)?,
            weights: contents.values(&graph)?,
            textures,
            contents,
            #[cfg(feature = "translate")]
            prefix: prefix.to_owned(),
        })
    }
}

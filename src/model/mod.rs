//! A network with its weights: loaded from ONNX or built, and saved as ONNX.

mod adapters;
pub(crate) mod builder;
mod initial;
mod lengths;
mod modes;
pub(crate) mod onnx;
pub(crate) mod peft;
mod ports;
mod state;
mod transfer;

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::base::limits::MAX_BYTES;
use crate::base::mapped::Sources;
use crate::base::{Array, Arrays, Error, Result};
use crate::graph::adapters::Adapter;
use crate::graph::{Graph, Parameter};
use crate::model::onnx::import::{Import, Imported};
use crate::model::onnx::initializers::{hoist_weights, separate_copies};
use crate::model::onnx::lowering::ConstantUse;
use crate::model::onnx::modes::Forms;
use crate::model::onnx::proto::{Entry, ModelProto, TensorProto};
use crate::model::onnx::signature::{Lengths, Signature};
use crate::model::onnx::summary::Summary;
use crate::model::onnx::{export, read};
pub(crate) use adapters::Tables;

/// A network, and the values of its parameters.
///
/// Clones share their data until one is changed, so they are cheap.
///
/// ```no_run
/// let mut model = nilgrad::Model::load("model.onnx")?;
/// model.load_weights("tuned.safetensors")?;
/// model.save("tuned.onnx")?;
/// # Ok::<(), nilgrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    /// The file. The parameters are views of its initializers, where those hold floats of 16 or 32 bits.
    proto: Arc<ModelProto>,
    /// For one set of lengths, with the parameters' current values. It is empty while [`Facts::unbound`].
    graph: Arc<Graph>,
    facts: Arc<Facts>,
}

/// What the import found, and no change of values alters.
struct Facts {
    signature: Signature,
    selection: Selection,
    /// Why no graph could be made, for a model whose open lengths suit none of the trials.
    unbound: Option<String>,
    /// The initializers that the file held as Identity nodes.
    copies: Vec<String>,
    constant_uses: Vec<ConstantUse>,
    /// Each parameter's place in the graph's list, and each initializer's in the file's.
    numbers: HashMap<String, usize>,
    initializers: HashMap<String, usize>,
    summary: Summary,
}

/// What the user has chosen, and the file does not hold.
#[derive(Clone, Default)]
struct Selection {
    lengths: Lengths,
    /// The outputs to keep; none stands for all.
    outputs: Vec<String>,
    forms: Forms,
    adapters: Vec<Adapter>,
}

impl Model {
    /// Reads an ONNX file, and any side files of weights in its folder. Large files are mapped: once one of them is
    /// written to, whatever uses the model fails.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = read::read_file(path)?;
        let sources = Sources::of([&file[..]]);
        let model = Self::from_proto(read::decode(file, Some(path), &[])?)?;
        sources.require_unchanged()?;
        model.unless_changed(model.clone())
    }

    /// Reads the bytes of an ONNX file that has no side files.
    pub fn from_onnx(bytes: &[u8]) -> Result<Self> {
        Self::from_onnx_with(bytes, &[])
    }

    /// The same with side files of weights, each under the name by which the model calls it.
    pub fn from_onnx_with(bytes: &[u8], side_files: &[(&str, &[u8])]) -> Result<Self> {
        Self::from_proto(read::decode(bytes, None, side_files)?)
    }

    /// A part of a framework's computation. Its initializers have no data, and take the `weights` of their names with no
    /// copy. NaN and infinities are no error in its inputs, weights and gradients, since the framework deals with them.
    pub fn for_framework(bytes: &[u8], weights: &Arrays) -> Result<Self> {
        let mut proto = read::decode(bytes, None, &[])?;
        for tensor in &mut proto.graph.get_or_insert_default().initializer {
            let Some(values) = weights.get(&tensor.name) else { continue };
            *tensor =
                TensorProto { dims: tensor.dims.clone(), ..TensorProto::from_array(&tensor.name, values) };
        }
        let entry = onnx::proto::Entry { key: onnx::import::FOR_FRAMEWORK.to_owned(), value: String::new() };
        proto.metadata_props.push(entry);
        let model = Self::from_proto(proto)?;
        match model.facts.constant_uses.is_empty() {
            true => Ok(model),
            false => Err(Error::Model(
                "a weight is an operation's setting, which cannot follow its changes".to_owned(),
            )),
        }
    }

    pub(crate) fn from_proto(proto: ModelProto) -> Result<Self> {
        Self::with_selection(proto, Selection::default(), &[])
    }

    /// The same, with these as further initializers. They have been checked already.
    #[cfg(feature = "language")]
    pub(crate) fn with_weights(mut proto: ModelProto, weights: &[Parameter]) -> Result<Self> {
        let tensors = weights.iter().map(|weight| TensorProto::from_array(&weight.name, &weight.values));
        proto.graph.get_or_insert_default().initializer.extend(tensors);
        Self::with_selection(proto, Selection::default(), weights)
    }

    /// The `known` parameters stand in for the file's.
    fn with_selection(mut proto: ModelProto, selection: Selection, known: &[Parameter]) -> Result<Self> {
        hoist_weights(proto.graph.get_or_insert_default());
        let copies = separate_copies(proto.graph.get_or_insert_default())?;
        let proto = Arc::new(proto);
        let mut import = Import::new(&proto)?;
        import.parameters = known;
        import.forms = selection.forms.clone();
        import.adapters = selection.adapters.clone();
        let is_open = import.signature.symbols().any(|name| !selection.lengths.contains_key(name));
        let (lowered, unbound) = match import.lower_trial(&selection.lengths) {
            Err(Error::Model(why)) if is_open => (Imported::default(), Some(why)),
            lowered => (lowered?, None),
        };
        let kept = Vec::from_iter(selection.outputs.iter().map(String::as_str));
        let all = Selection { outputs: Vec::new(), ..selection.clone() };
        let mut model = Self::assemble(&proto, &import, lowered, unbound, copies, all);
        if !kept.is_empty() {
            model.keep_outputs(&kept)?;
        }
        Ok(model)
    }

    /// Imports a changed file, and gives it the present values of the parameters that it still has.
    fn reimported(&self, proto: ModelProto, selection: Selection) -> Result<Self> {
        Self::with_selection(proto, selection, &self.graph.parameters)
    }

    fn assemble(
        proto: &Arc<ModelProto>,
        import: &Import,
        lowered: Imported,
        unbound: Option<String>,
        copies: Vec<String>,
        selection: Selection,
    ) -> Self {
        let mut summary = Summary::new(proto, import, &lowered, &copies);
        summary.notices.extend(unbound.as_deref().map(lengths::unbound_message));
        let Imported { graph, constant_uses, .. } = lowered;
        let numbers = graph.parameters.iter().zip(0..).map(|(p, number)| (p.name.clone(), number)).collect();
        let tensors = proto.graph.iter().flat_map(|graph| &graph.initializer);
        let initializers = tensors.map(|tensor| tensor.name.clone()).zip(0..).collect();
        let signature = import.signature.clone();
        let facts =
            Facts { signature, selection, unbound, copies, constant_uses, numbers, initializers, summary };
        Self { proto: proto.clone(), graph: Arc::new(graph), facts: Arc::new(facts) }
    }

    /// The model as one self-contained ONNX file, with the parameters' current values in the element
    /// types that they were loaded from. Adapters are merged into their weights.
    pub fn to_onnx(&self) -> Result<Vec<u8>> {
        self.unless_changed(export::encode(&self.current_proto()?)?)
    }

    /// Writes [`to_onnx`](Self::to_onnx) to a file. The weights of a model that is too large for one go into a side file,
    /// `FILE.data`. A failure leaves an existing file as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        export::save(self.current_proto()?, path.as_ref(), &self.sources(), MAX_BYTES)
    }

    /// Bytes that tell its graph from another. The weights of a model that is too large for one file are left out.
    #[cfg(feature = "fit")]
    pub(crate) fn identity(&self) -> Result<Vec<u8>> {
        let mut proto = self.current_proto()?;
        export::move_out(&mut proto, "", MAX_BYTES);
        export::encode(&proto)
    }

    fn current_proto(&self) -> Result<ModelProto> {
        let mut proto = export::updated(&self.proto, self.merged_parameters(), &self.facts.constant_uses)?;
        read::all_tensors(&mut proto).into_iter().try_for_each(TensorProto::unpack)?;
        Ok(proto)
    }

    /// The mapped files that it reads.
    fn sources(&self) -> Sources {
        let tensors = self.proto.graph.iter().flat_map(|graph| &graph.initializer);
        let parameters = self.graph.parameters.iter().map(|parameter| parameter.values.stored());
        Sources::of(tensors.filter_map(|tensor| tensor.raw_data.as_deref()).chain(parameters))
    }

    /// Passes on what has been made from its weights, if their files are as they were.
    fn unless_changed<T>(&self, made: T) -> Result<T> {
        self.sources().require_unchanged().map(|()| made)
    }

    /// The parameters in the file's order. Scalars count as constants, and are left out.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &Array)> {
        let all = self.graph.parameters.iter().map(|parameter| (&*parameter.name, &parameter.values));
        all.filter(|(_, values)| !values.shape().is_empty())
    }

    /// The parameter, or the scalar initializer, of this name.
    pub fn parameter(&self, name: &str) -> Option<&Array> {
        self.facts.numbers.get(name).map(|&number| &self.graph.parameters[number].values)
    }

    /// Replaces a parameter's values by finite ones of the same shape.
    pub fn set_parameter(&mut self, name: &str, values: Array) -> Result<()> {
        let number = self.facts.numbers.get(name);
        let &number =
            number.ok_or_else(|| Error::Options(format!("the model has no parameter \"{name}\"")))?;
        let what = format!("the weight \"{name}\"");
        let expected = self.graph.parameters[number].values.shape();
        if values.shape() != expected {
            return Err(Error::Shape { what, expected: expected.to_vec(), found: values.shape().to_vec() });
        }
        values.require_finite(&what)?;
        self.replace_in_file(name, &values);
        Arc::make_mut(&mut self.graph).parameters[number].values = values;
        Ok(())
    }

    /// Lets go of a matrix's old values, unless an operation takes those as a constant.
    fn replace_in_file(&mut self, name: &str, values: &Array) {
        if values.shape().len() < 2 || self.facts.constant_uses.iter().any(|used| used.initializer == name) {
            return;
        }
        let tensors = &mut Arc::make_mut(&mut self.proto).graph.get_or_insert_default().initializer;
        let tensor = self.facts.initializers.get(name).map(|&number| &mut tensors[number]);
        if let Some(tensor) = tensor.filter(|tensor| tensor.encoding() == Some(values.encoding())) {
            tensor.raw_data = Some(values.stored_bytes());
        }
    }

    /// The input's name, under which its gradient is saved. Of several inputs, this and
    /// [`input_shape`](Self::input_shape) mean the first of floats that has rows; the [`Summary`] lists them all.
    pub fn input_name(&self) -> &str {
        &self.facts.summary.input.name
    }

    /// The shape of one row of the input, without the batch axis.
    pub fn input_shape(&self) -> &[usize] {
        &self.facts.summary.input.shape
    }

    /// The shape of one row of the first output, without the batch axis.
    pub fn output_shape(&self) -> &[usize] {
        &self.facts.summary.output.shape
    }

    /// The only batch size that the model takes: where the file has a fixed one and mixes its rows.
    pub fn fixed_batch(&self) -> Option<usize> {
        self.facts.summary.fixed_batch
    }

    /// An entry of the file's `metadata_props`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.proto.metadata_props.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
    }

    /// Adds or replaces an entry of the file's `metadata_props`.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<String>) {
        let entries = &mut Arc::make_mut(&mut self.proto).metadata_props;
        entries.retain(|entry| entry.key != key);
        entries.push(Entry { key: key.to_owned(), value: value.into() });
    }

    /// What the model is made of.
    pub fn summary(&self) -> Summary {
        self.facts.summary.clone()
    }

    /// The names of the weights that training keeps orthogonal.
    pub(crate) fn orthogonal_weights(&self) -> Result<Vec<String>> {
        let key = crate::model::onnx::operators::own::ORTHOGONAL_KEY;
        let wrong = |why: String| Error::Model(format!("the model's entry {key} {why}"));
        let names: Vec<String> = serde_json::from_str(self.metadata(key).unwrap_or("[]"))
            .map_err(|cause| wrong(format!("is no list of names: {cause}")))?;
        let is_oblong = |name: &&String| {
            self.parameter(name).is_some_and(|values| !matches!(values.shape(), [a, b] if a == b))
        };
        match names.iter().find(is_oblong) {
            Some(name) => Err(wrong(format!("lists \"{name}\", which is no square matrix"))),
            None => Ok(names),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("input_shape", &self.input_shape())
            .field("output_shape", &self.output_shape())
            .field("parameters", &self.parameters().count())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;

//! Writes a model's current parameters back into its ONNX file.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;

use super::inline::inline;
use super::lowering::ConstantUse;
use super::proto::{Entry, GraphProto, ModelProto, TensorProto};
use super::read::{EXTERNAL, all_tensors, side_files};
use crate::base::file::{is_stream, write_with};
use crate::base::limits::MAX_BYTES;
use crate::base::mapped::{self, Sources};
use crate::base::{Error, Result};
use crate::graph::Parameter;

/// A side file's tensors start at multiples of this, so that they can be read where they lie.
const ALIGNMENT: usize = 64;
/// Smaller tensors stay in the model's own file, since runtimes need shapes and settings there.
const SMALLEST_MOVED: usize = 1024;

pub(crate) fn encode(model: &ModelProto) -> Result<Vec<u8>> {
    if model.encoded_len() > MAX_BYTES {
        return Err(Error::Limit(format!(
            "the model does not fit the {MAX_BYTES} bytes of one ONNX file; save it to a path, where it gets a side file"
        )));
    }
    Ok(model.encode_to_vec())
}

/// Writes a model, with a side file if it has more than `limit` bytes. Its tensors may lie in the `sources`.
pub(crate) fn save(mut model: ModelProto, path: &Path, sources: &Sources, limit: usize) -> Result<()> {
    // Another model may need a file of the usual name. So may this one's old file, until it is replaced.
    let numbered = (1..).map(|number| path.with_added_extension(format!("{number}.data")));
    let is_free = |side: &PathBuf| match side.canonicalize() {
        Ok(real) => !sources.includes(&real) && side_files(path).contains(&real),
        Err(_) => true,
    };
    let mut names = [path.with_added_extension("data")].into_iter().chain(numbered);
    let side = (model.encoded_len() > limit && !is_stream(path)).then(|| names.find(is_free)).flatten();
    let name = side.as_deref().and_then(Path::file_name).map(|name| name.to_string_lossy());
    let parts = name.map(|name| move_out(&mut model, &name, limit)).unwrap_or_default();
    let own = encode(&model)?;
    let paths = Vec::from_iter(side.as_deref().into_iter().chain([path]));
    write_with(&paths, |number, file| {
        if number + 1 == paths.len() {
            file.write_all(&own)?;
        } else {
            for part in &parts {
                file.write_all(part)?;
                file.write_all(&[0; ALIGNMENT][..part.len().wrapping_neg() % ALIGNMENT])?;
                mapped::let_go(part);
            }
        }
        sources.require_unchanged().map_err(std::io::Error::other)
    })
}

/// If the model has more than `limit` bytes, points its larger tensors into a side file. Returns their bytes.
pub(crate) fn move_out(model: &mut ModelProto, side_file: &str, limit: usize) -> Vec<Bytes> {
    let mut parts = Vec::new();
    let mut offset = 0;
    if model.encoded_len() <= limit {
        return parts;
    }
    for tensor in all_tensors(model) {
        let Some(bytes) = tensor.raw_data.take_if(|bytes| bytes.len() >= SMALLEST_MOVED) else { continue };
        let entries = [
            ("location", side_file.to_owned()),
            ("offset", offset.to_string()),
            ("length", bytes.len().to_string()),
        ];
        tensor.external_data = entries.map(|(key, value)| Entry { key: key.to_owned(), value }).into();
        tensor.data_location = EXTERNAL;
        offset += bytes.len().next_multiple_of(ALIGNMENT);
        parts.push(bytes);
    }
    parts
}

/// `model` with the values of `parameters`. The `uses` as constants keep the old values.
pub(crate) fn updated(
    model: &ModelProto,
    parameters: impl Iterator<Item = Parameter>,
    uses: &[ConstantUse],
) -> Result<ModelProto> {
    let mut model = model.clone();
    let graph = model.graph.get_or_insert_default();
    let mut stored =
        HashMap::<_, _>::from_iter(graph.initializer.iter_mut().map(|tensor| (tensor.name.clone(), tensor)));
    let mut replaced = HashMap::new();
    for Parameter { name, values } in parameters {
        let Some(tensor) = stored.remove(&name) else { continue };
        // An unchanged tensor keeps its bytes, which in float64 have more digits than the parameter.
        let old = tensor.to_array()?;
        if !old.is(&values) && old != values {
            replaced.insert(name, tensor.clone());
            tensor.store_array(&values)?;
        }
    }
    let uses: Vec<_> =
        uses.iter().filter_map(|used| Some((used, replaced.get(&used.initializer)?))).collect();
    if !uses.is_empty() {
        // The use may lie inside a function that other nodes call too.
        graph.node = inline(&graph.node, &model.functions)?.into_iter().map(Cow::into_owned).collect();
        copy_constants(graph, &uses)?;
        import_function_domains(&mut model);
    }
    Ok(model)
}

/// Imports the operator sets that the local functions use, as their nodes need once they are inlined.
pub(super) fn import_function_domains(model: &mut ModelProto) {
    for set in model.functions.iter().flat_map(|function| &function.opset_import) {
        if model.opset_import.iter().all(|known| known.domain != set.domain) {
            model.opset_import.push(set.clone());
        }
    }
}

/// Gives each use an initializer of its own, with the values of the tensor beside it.
fn copy_constants(graph: &mut GraphProto, uses: &[(&ConstantUse, &TensorProto)]) -> Result<()> {
    let names = graph.initializer.iter().map(|tensor| &tensor.name);
    let names = names.chain(graph.input.iter().map(|input| &input.name));
    let taken: HashSet<String> =
        names.chain(graph.node.iter().flat_map(|node| &node.output)).cloned().collect();
    for (number, &(used, old)) in uses.iter().enumerate() {
        let mut name = format!("{}.constant{number}", old.name);
        while taken.contains(&name) {
            name.push('_');
        }
        graph.node[used.node].input[used.input].clone_from(&name);
        let mut copy = TensorProto { name, data_type: used.element_type as i32, ..old.clone() };
        copy.store(old.elements(|value| value)?.into_iter())?;
        graph.initializer.push(copy);
    }
    Ok(())
}

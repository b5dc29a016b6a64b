//! Turns a file, with any side files of weights, into a self-contained `ModelProto`.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::{Buf, Bytes};

use super::proto::{ModelProto, NodeProto, TensorProto};
use crate::base::limits::{MAX_BYTES, MAX_WEIGHT_BYTES};
use crate::base::mapped::{self, Sources};
use crate::base::{Error, Result, room};

/// `TensorProto::data_location` of a tensor in a side file.
pub(super) const EXTERNAL: i32 = 1;

/// The whole of a file that is within the limit.
pub(crate) fn read_file(path: &Path) -> Result<Bytes> {
    mapped::read(path, MAX_BYTES as u64)
}

/// Decodes a model. Side files lie beside `path`, or without one are `given` under their names.
///
/// Each tensor gets its bytes, which the model's parameters are views of.
pub(crate) fn decode(bytes: impl Buf, path: Option<&Path>, given: &[(&str, &[u8])]) -> Result<ModelProto> {
    let not_onnx = |why: String| {
        let what = path.map_or("the data".to_owned(), |path| path.display().to_string());
        Error::Format(format!("{what} is not an ONNX model, or is cut off: {why}"))
    };
    let mut model = ModelProto::decode(bytes).map_err(|error| not_onnx(error.to_string()))?;
    if model.graph.is_none() {
        return Err(not_onnx("it holds no graph".to_owned()));
    }
    if model.opset_import.is_empty() {
        return Err(not_onnx("it names no operator set".to_owned()));
    }

    let mut side_files = SideFiles { model: path, given, files: HashMap::new(), bytes_claimed: 0 };
    for tensor in all_tensors(&mut model) {
        if tensor.packing().is_some() {
            return Err(not_onnx(format!(
                "tensor \"{}\" has the element type {}",
                tensor.name, tensor.data_type
            )));
        }
        if tensor.data_location != EXTERNAL {
            tensor.raw_data.take().map(|bytes| tensor.take_bytes(bytes)).transpose()?;
            continue;
        }
        side_files.fill(tensor)?;
        tensor.external_data.clear();
        tensor.data_location = 0;
    }
    Sources::of(side_files.files.values().map(|file| &file[..])).require_unchanged()?;
    Ok(model)
}

/// The side files that the model at `path` names. Any fault of the file is left for its loading to tell.
pub(crate) fn side_files(path: &Path) -> Vec<PathBuf> {
    // A pipe can be read only once.
    let bytes = path.is_file().then(|| read_file(path).ok()).flatten();
    let mut model = bytes.and_then(|bytes| ModelProto::decode(bytes).ok()).unwrap_or_default();
    let external = all_tensors(&mut model).into_iter().filter(|tensor| tensor.data_location == EXTERNAL);
    let names: BTreeSet<&String> = external.filter_map(|tensor| entry(tensor, "location")).collect();
    names.into_iter().filter_map(|name| locate(path, Path::new(name)).ok().flatten()).collect()
}

pub(crate) fn all_tensors(model: &mut ModelProto) -> Vec<&mut TensorProto> {
    let graph = model.graph.get_or_insert_default();
    let mut tensors: Vec<&mut TensorProto> = graph.initializer.iter_mut().collect();
    let bodies = model.functions.iter_mut().flat_map(|function| &mut function.node);
    let mut nodes: Vec<&mut NodeProto> = graph.node.iter_mut().chain(bodies).collect();
    while let Some(node) = nodes.pop() {
        for attribute in &mut node.attribute {
            tensors.extend(attribute.t.as_deref_mut());
            if let Some(branch) = attribute.g.as_deref_mut() {
                tensors.extend(&mut branch.initializer);
                nodes.extend(&mut branch.node);
            }
        }
    }
    tensors
}

fn entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a String> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
}

struct SideFiles<'a> {
    model: Option<&'a Path>,
    given: &'a [(&'a str, &'a [u8])],
    files: HashMap<PathBuf, Bytes>,
    /// Counted apart, since the ranges of tensors can overlap.
    bytes_claimed: usize,
}

impl SideFiles<'_> {
    fn fill(&mut self, tensor: &mut TensorProto) -> Result<()> {
        let refuse = |why: String| Error::Format(format!("tensor \"{}\": {why}", tensor.name));
        let number = |key: &str| {
            let parse = |text: &String| {
                text.parse::<usize>().map_err(|_| refuse(format!("its {key} \"{text}\" is no byte count")))
            };
            entry(tensor, key).map(parse).transpose()
        };
        let location = entry(tensor, "location").ok_or_else(|| refuse("it names no side file".to_owned()))?;
        let given = self.given.iter().find(|(name, _)| Path::new(name) == Path::new(location));
        let mut opened = None;
        let file = match (self.model, given) {
            (Some(model), _) => {
                let path = locate(model, Path::new(location))?.ok_or_else(|| {
                    refuse(format!("its side file \"{location}\" is not a file inside the model's folder"))
                })?;
                if !self.files.contains_key(&path) {
                    self.files.insert(path.clone(), mapped::read(&path, MAX_WEIGHT_BYTES)?);
                }
                &opened.insert(self.files[&path].clone())[..]
            }
            (None, Some((_, bytes))) => bytes,
            (None, None) => {
                return Err(refuse(format!(
                    "it lies in the side file \"{location}\", so load the model by its path, or give that file too"
                )));
            }
        };
        let start = number("offset")?.unwrap_or(0);
        let needed =
            || Ok(tensor.shape()?.iter().product::<usize>().saturating_mul(tensor.element_type()?.bytes()));
        let end = start.saturating_add(number("length")?.map_or_else(needed, Result::<_>::Ok)?);
        if end > file.len() {
            let len = file.len();
            return Err(refuse(format!("it ends at byte {end}, but \"{location}\" has only {len} bytes")));
        }
        self.bytes_claimed = self.bytes_claimed.saturating_add(end - start);
        let lens = self.files.values().map(Bytes::len).chain(self.given.iter().map(|(_, bytes)| bytes.len()));
        if self.bytes_claimed.saturating_sub(lens.sum()) > MAX_BYTES {
            return Err(Error::Limit(format!(
                "the tensors overlap in their side files by more than the limit of {MAX_BYTES} bytes"
            )));
        }
        match self.model {
            Some(_) => tensor.take_bytes(opened.unwrap_or_default().slice(start..end)),
            None => room::aligned(&file[start..end]).map(|copy| tensor.raw_data = Some(copy)),
        }
    }
}

/// The real path of a side file, if it is a plain file inside the model's folder.
fn locate(model: &Path, location: &Path) -> Result<Option<PathBuf>> {
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(None);
    }
    let real = |path: &Path| path.canonicalize().map_err(Error::io(path));
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let path = real(&folder.join(location))?;
    // Download caches make both files links into one other folder.
    let inside = path.starts_with(real(folder)?) || path.parent() == real(model)?.parent();
    Ok((inside && path.is_file()).then_some(path))
}

//! Turns a file, with any side files of weights, into a self-contained `ModelProto`.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;

use super::proto::{ModelProto, NodeProto, TensorProto};
use crate::base::file::read_at_most;
use crate::base::limits::MAX_BYTES;
use crate::base::{Error, Result, room};

/// `TensorProto::data_location` of a tensor in a side file.
const EXTERNAL: i32 = 1;

/// The whole of a file that is within the limit.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, |_| MAX_BYTES as u64)
}

/// Decodes a model. Side files lie beside `path`, or without one are `given` under their names.
///
/// Each tensor gets bytes of its own, which the model's parameters are views of.
pub(crate) fn decode(
    bytes: impl AsRef<[u8]>,
    path: Option<&Path>,
    given: &[(&str, &[u8])],
) -> Result<ModelProto> {
    let not_onnx = |why: String| {
        let what = path.map_or("the data".to_owned(), |path| path.display().to_string());
        Error::Format(format!("{what} is not an ONNX model, or is cut off: {why}"))
    };
    let mut model = ModelProto::decode(bytes.as_ref()).map_err(|error| not_onnx(error.to_string()))?;
    drop(bytes);
    if model.graph.is_none() {
        return Err(not_onnx("it holds no graph".to_owned()));
    }
    if model.opset_import.is_empty() {
        return Err(not_onnx("it names no operator set".to_owned()));
    }

    let files = given.iter().map(|&(name, bytes)| (name.into(), bytes.into())).collect();
    let mut side_files = SideFiles { model: path, files, bytes_read: 0, bytes_claimed: 0 };
    for tensor in all_tensors(&mut model) {
        if tensor.data_location != EXTERNAL {
            tensor.align()?;
            continue;
        }
        tensor.raw_data = Some(side_files.data_of(tensor)?);
        tensor.external_data.clear();
        tensor.data_location = 0;
    }
    Ok(model)
}

/// The side files that the model at `path` names. Any fault of the file is left for its loading to tell.
#[cfg_attr(not(feature = "fit"), allow(dead_code))]
pub(crate) fn side_files(path: &Path) -> Vec<PathBuf> {
    // A pipe can be read only once.
    let bytes = path.is_file().then(|| read_file(path).ok()).flatten();
    let mut model = bytes.and_then(|bytes| ModelProto::decode(Bytes::from(bytes)).ok()).unwrap_or_default();
    let external = all_tensors(&mut model).into_iter().filter(|tensor| tensor.data_location == EXTERNAL);
    let names: BTreeSet<&String> = external.filter_map(|tensor| entry(tensor, "location")).collect();
    names.into_iter().filter_map(|name| locate(path, Path::new(name)).ok().flatten()).collect()
}

fn all_tensors(model: &mut ModelProto) -> Vec<&mut TensorProto> {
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
    files: HashMap<PathBuf, Cow<'a, [u8]>>,
    bytes_read: usize,
    /// Counted apart, since the ranges of tensors can overlap.
    bytes_claimed: usize,
}

impl SideFiles<'_> {
    fn data_of(&mut self, tensor: &TensorProto) -> Result<Bytes> {
        let refuse = |why: String| Error::Format(format!("tensor \"{}\": {why}", tensor.name));
        let number = |key: &str| {
            let parse = |text: &String| {
                text.parse::<usize>().map_err(|_| refuse(format!("its {key} \"{text}\" is no byte count")))
            };
            entry(tensor, key).map(parse).transpose()
        };
        let location = entry(tensor, "location").ok_or_else(|| refuse("it names no side file".to_owned()))?;
        let path = match self.model {
            Some(model) => locate(model, Path::new(location))?.ok_or_else(|| {
                refuse(format!("its side file \"{location}\" is not a file inside the model's folder"))
            })?,
            None if self.files.contains_key(Path::new(location)) => location.into(),
            None => {
                return Err(refuse(format!(
                    "it lies in the side file \"{location}\", so load the model by its path, or give that file too"
                )));
            }
        };
        if !self.files.contains_key(&path) {
            let file = read_file(&path)?;
            self.bytes_read += file.len();
            self.files.insert(path.clone(), file.into());
        }

        let file = &self.files[&path];
        let start = number("offset")?.unwrap_or(0);
        let needed = || Ok(tensor.shape()?.iter().product::<usize>() * tensor.element_type()?.bytes());
        let end = start.saturating_add(number("length")?.map_or_else(needed, Result::<_>::Ok)?);
        if end > file.len() {
            let len = file.len();
            return Err(refuse(format!("it ends at byte {end}, but \"{location}\" has only {len} bytes")));
        }
        self.bytes_claimed += end - start;
        if self.bytes_read.max(self.bytes_claimed) > MAX_BYTES {
            return Err(Error::Limit(format!(
                "the side files hold more than the limit of {MAX_BYTES} bytes"
            )));
        }
        room::aligned(&file[start..end])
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

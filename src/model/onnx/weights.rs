//! Reads a safetensors file, and matches its tensors with a model's by name.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::proto::{GraphProto, TensorProto};
use super::tensor::Type;
use crate::base::limits::MAX_WEIGHT_BYTES;
use crate::base::mapped::{self, Sources};
use crate::base::safetensors::{self, ElementKind};
use crate::base::text::quoted;
use crate::base::{Error, Result};

/// The tensors of a safetensors file, sorted by name, and its notes.
pub(crate) fn read(path: &Path) -> Result<(Vec<TensorProto>, BTreeMap<String, String>)> {
    let bytes = mapped::read(path, MAX_WEIGHT_BYTES)?;
    let arrays = safetensors::arrays(&bytes).map_err(|error| {
        Error::Format(format!("{} is not a safetensors file, or is cut off: {error}", path.display()))
    })?;
    let mut tensors = Vec::new();
    // PyTorch's batch norm counts its steps there, which only training mode reads.
    for array in arrays.into_iter().filter(|array| !array.name.ends_with("num_batches_tracked")) {
        let element_type = match array.element() {
            Some((ElementKind::Float, 2)) => Type::F16,
            Some((ElementKind::Float, 4)) => Type::F32,
            Some((ElementKind::Float, 8)) => Type::F64,
            Some((ElementKind::BrainFloat, _)) => Type::Bf16,
            Some((ElementKind::Bool, _)) => Type::Bool,
            Some((ElementKind::Unsigned, 1)) => Type::U8,
            Some((ElementKind::Signed, 4)) => Type::I32,
            Some((ElementKind::Signed, 8)) => Type::I64,
            _ => {
                let path = path.display();
                let name = array.name;
                let dtype = array.dtype;
                return Err(Error::Format(format!("{path}: \"{name}\" has the unsupported type {dtype}")));
            }
        };
        let mut tensor = TensorProto {
            name: array.name,
            dims: array.shape.iter().map(|&len| len as i64).collect(),
            data_type: element_type as i32,
            ..TensorProto::default()
        };
        tensor.take_bytes(bytes.slice_ref(array.data))?;
        tensors.push(tensor);
    }
    let notes = safetensors::notes(&bytes);
    Sources::of([&bytes[..]]).require_unchanged()?;
    Ok((tensors, notes))
}

/// The initializers and the values of Constant nodes, by name.
pub(crate) fn stored_tensors(graph: &mut GraphProto) -> HashMap<String, &mut TensorProto> {
    let constants = graph.node.iter_mut().filter(|node| node.is("Constant")).filter_map(|node| {
        Some((node.output.first()?.clone(), node.attribute.first_mut()?.t.as_deref_mut()?))
    });
    graph.initializer.iter_mut().map(|tensor| (tensor.name.clone(), tensor)).chain(constants).collect()
}

/// Lists everything among the tensors `new`, from the file at `path`, that does not fit those `stored`.
pub(crate) fn require_match(
    path: &Path,
    new: &[TensorProto],
    stored: &HashMap<String, &mut TensorProto>,
) -> Result<()> {
    let mut unknown = Vec::new();
    let mut faults = Vec::new();
    for tensor @ TensorProto { name, dims, .. } in new {
        match stored.get(name) {
            None => unknown.push(&**name),
            Some(old) if old.dims != *dims => {
                faults.push(format!("\"{name}\" has shape {dims:?}, but {:?} is needed", old.dims));
            }
            Some(old) if old.is_float() != tensor.is_float() => {
                let needed = if old.is_float() { "floats" } else { "integers" };
                faults.push(format!("\"{name}\" must hold {needed}"));
            }
            Some(_) => {}
        }
    }
    if !unknown.is_empty() {
        faults.insert(0, format!("the model has no tensor called {}", quoted(unknown)));
    }
    if new.is_empty() {
        faults.push("it holds no weights".to_owned());
    }
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Error::Data(format!("{}: {}", path.display(), faults.join("; "))))
    }
}

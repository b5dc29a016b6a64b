//! Reads and writes safetensors files, for a model's weights and for data alike.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors, View};

use super::file::write_atomically;
use super::{Array, Error};

/// What an element's bytes mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ElementKind {
    Bool,
    Signed,
    Unsigned,
    Float,
    BrainFloat,
}

/// One array of the file, still as little-endian bytes in row-major order.
pub(crate) struct NamedArray<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    /// The file's own name for the type, for messages.
    pub dtype: Dtype,
    pub data: &'a [u8],
}

impl NamedArray<'_> {
    /// An element's kind and its bytes, unless it is a complex number or a float of 8 bits or fewer.
    pub(crate) fn element(&self) -> Option<(ElementKind, usize)> {
        let kind = match self.dtype {
            Dtype::BOOL => ElementKind::Bool,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => ElementKind::Signed,
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => ElementKind::Unsigned,
            Dtype::F16 | Dtype::F32 | Dtype::F64 => ElementKind::Float,
            Dtype::BF16 => ElementKind::BrainFloat,
            _ => return None,
        };
        Some((kind, self.dtype.bitsize() / 8))
    }
}

/// The file's arrays, sorted by name.
pub(crate) fn arrays(bytes: &[u8]) -> Result<Vec<NamedArray<'_>>, SafeTensorError> {
    let tensors = SafeTensors::deserialize(bytes)?.tensors().into_iter();
    let mut arrays = Vec::from_iter(tensors.map(|(name, view)| NamedArray {
        name,
        shape: view.shape().to_vec(),
        dtype: view.dtype(),
        data: view.data(),
    }));
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

/// Writes arrays in float32, each under its own name.
pub(crate) fn write<'a>(
    path: &Path,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<(), Error> {
    write_atomically(path, &encode(arrays).map_err(|why| Error::Data(format!("{}: {why}", path.display())))?)
}

/// The bytes of that file, or why there are none.
pub(crate) fn encode<'a>(
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<Vec<u8>, String> {
    // The format keeps this one name for itself.
    let mut names = HashSet::from(["__metadata__".to_owned()]);
    let mut tensors = Vec::new();
    for (name, array) in arrays {
        let name = name.as_ref().to_owned();
        if !names.insert(name.clone()) {
            return Err(format!("the name {name:?} is already taken"));
        }
        tensors.push((name, ArrayAsF32(array)));
    }
    safetensors::serialize(tensors, None).map_err(|cause| cause.to_string())
}

struct ArrayAsF32<'a>(&'a Array);

impl View for ArrayAsF32<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.values().iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    fn data_len(&self) -> usize {
        size_of_val(self.0.values())
    }
}

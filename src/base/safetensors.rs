//! Reads and writes safetensors files, for a model's weights and for data alike.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::file::write_with;
use super::mapped::Sources;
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

/// The notes of a file whose arrays have been read.
pub(crate) fn notes(bytes: &[u8]) -> BTreeMap<String, String> {
    let header = SafeTensors::read_metadata(bytes).ok();
    header.and_then(|(_, metadata)| metadata.metadata().clone()).into_iter().flatten().collect()
}

/// Writes arrays in float32, each under its own name.
pub(crate) fn write<'a>(
    path: &Path,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<(), Error> {
    let layout = Layout::new(arrays, &[]).map_err(|why| Error::Data(format!("{}: {why}", path.display())))?;
    write_with(&[path], |_, file| layout.write(file))
}

/// The bytes of such a file, or why there are none.
#[cfg(feature = "data")]
pub(crate) fn encode<'a>(
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    Layout::new(arrays, &[])?.write(&mut bytes).map_err(|cause| cause.to_string())?;
    Ok(bytes)
}

/// A file that is about to be written, a part of an array at a time.
pub(crate) struct Layout<'a> {
    header: Vec<u8>,
    arrays: BTreeMap<String, &'a Array>,
}

impl<'a> Layout<'a> {
    pub fn new(
        given: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
        notes: &[(&str, String)],
    ) -> Result<Self, String> {
        let mut arrays = BTreeMap::new();
        for (name, array) in given {
            let name = name.as_ref();
            // The format keeps that one name for itself.
            if name == "__metadata__" || arrays.insert(name.to_owned(), array).is_some() {
                return Err(format!("the name {name:?} is already taken"));
            }
        }
        let mut end = 0;
        let describe = |(name, array): (&String, &&Array)| {
            let start = end;
            end += 4 * array.count();
            (
                name.clone(),
                TensorInfo { dtype: Dtype::F32, shape: array.shape().to_vec(), data_offsets: (start, end) },
            )
        };
        let tensors = arrays.iter().map(describe).collect();
        let notes = HashMap::from_iter(notes.iter().map(|(key, text)| (key.to_string(), text.clone())));
        let metadata = Metadata::new(Some(notes).filter(|notes| !notes.is_empty()), tensors);
        let mut header = serde_json::json!(metadata.map_err(|cause| cause.to_string())?);
        // The notes come in any order, and the same arrays must give the same bytes.
        header.get_mut("__metadata__").into_iter().for_each(serde_json::Value::sort_all_objects);
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        Ok(Self { header, arrays })
    }

    pub fn write(&self, file: &mut dyn Write) -> io::Result<()> {
        file.write_all(&(self.header.len() as u64).to_le_bytes())?;
        let mut written = file.write_all(&self.header);
        for array in self.arrays.values() {
            array.each_part(|part| {
                if written.is_ok() {
                    written = file.write_all(bytemuck::cast_slice(part));
                }
            });
        }
        written?;
        Sources::of(self.arrays.values().map(|array| array.stored()))
            .require_unchanged()
            .map_err(io::Error::other)
    }
}

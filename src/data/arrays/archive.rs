//! Reads one array from a file of named arrays: `.npz` or safetensors.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive, ZipFileHeaderRecord};

use super::elements::StoredArray;
use super::{npy, unpack};
use crate::base::{Array, safetensors};
use crate::data::messages::{DataFile, listed, quoted};

pub(crate) fn is_npz(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

/// Safetensors has no signature, but no text opens with a 64-bit length and a brace.
pub(crate) fn is_safetensors(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

const DAMAGED: &str = "the .npz file is damaged or cut off";

/// The names of the arrays. There are none in a file of another format, or in a damaged one.
pub(crate) fn names(bytes: &[u8]) -> Vec<String> {
    if is_safetensors(bytes) {
        return safetensors::arrays(bytes).into_iter().flatten().map(|array| array.name).collect();
    }
    let zip = is_npz(bytes).then(|| ZipArchive::from_slice(bytes).ok()).flatten();
    zip.iter()
        .flat_map(|zip| zip.entries().map_while(Result::ok))
        .filter_map(|member| array_name(&member))
        .collect()
}

fn array_name(member: &ZipFileHeaderRecord) -> Option<String> {
    Some(String::from_utf8_lossy(member.file_path().as_bytes().strip_suffix(b".npy")?).into_owned())
}

pub(crate) fn read_npz(bytes: &[u8], name: Option<&str>, source: &DataFile) -> Result<Array> {
    let zip = ZipArchive::from_slice(bytes).context(DAMAGED)?;
    let mut members = HashMap::new();
    let mut advice = "if it is a spreadsheet, save it as CSV";
    for member in zip.entries() {
        let member = member.context(DAMAGED)?;
        if member.file_path().as_bytes().ends_with(b"/data.pkl") {
            advice = "it is from torch.save, so save its tensors with numpy.save or safetensors";
        }
        members.extend(array_name(&member).map(|name| (name, member)));
    }
    ensure!(!members.is_empty(), "this zip file holds no .npy array; {advice}");
    let name = choose(members.keys().cloned().collect(), name)?;
    let member = &members[&name];
    let read = || {
        let entry = zip.get_entry(member.wayfinder()).context(DAMAGED)?;
        let packed = entry.data();
        let bytes = match member.compression_method() {
            CompressionMethod::STORE => unpack::npy(entry.verifying_reader(packed), packed.len())?,
            CompressionMethod::DEFLATE => {
                unpack::npy(entry.verifying_reader(DeflateDecoder::new(packed)), packed.len())?
            }
            other => bail!("the compression method {other} is not supported"),
        };
        let (storage, data) = npy::split(&bytes)?;
        storage.decode(data, source)
    };
    read().with_context(|| format!("array {}", quoted(&name)))
}

pub(crate) fn read_safetensors(bytes: &[u8], name: Option<&str>, source: &DataFile) -> Result<Array> {
    let arrays = safetensors::arrays(bytes).context("the safetensors file is damaged or cut off")?;
    let name = choose(arrays.iter().map(|array| array.name.clone()).collect(), name)?;
    let array = &arrays[arrays.partition_point(|array| array.name < name)];
    let Some((kind, element_bytes)) = array.element() else {
        bail!("array {} has the unsupported type {}: save it as float32", quoted(&name), array.dtype);
    };
    let storage = StoredArray::new(array.shape.clone(), kind, element_bytes);
    storage.decode(array.data, source).with_context(|| format!("array {}", quoted(&name)))
}

/// The name asked for, or else the only one.
fn choose(mut names: Vec<String>, wanted: Option<&str>) -> Result<String> {
    names.sort();
    match (wanted, &names[..]) {
        (_, []) => bail!("the file holds no array"),
        (None, [only]) => Ok(only.clone()),
        (None, _) => bail!("the file holds several arrays, so choose one with FILE:NAME: {}", listed(names)),
        (Some(wanted), _) if names.iter().any(|name| name == wanted) => Ok(wanted.to_owned()),
        (Some(wanted), _) => bail!("no array is called {wanted:?}; the file holds {}", listed(names)),
    }
}

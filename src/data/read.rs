//! Recognises a data file's format by its content, and reads it.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::arrays::header::array_header;
use super::arrays::{archive, unpack};
use super::bytes::{GZIP, load, split_name};
use super::messages::{DataFile, Notices, listed, typed};
use super::tables::layout;
use super::tables::records::TableFormat;
use super::tables::table::Table;
use crate::base::{self, Array, Arrays};

/// What a data file holds.
#[derive(Debug)]
pub(crate) enum Data {
    Array(Array),
    Table(Table),
}

impl Data {
    /// The array, or all the table's columns as numbers.
    pub(super) fn into_array(self) -> Result<Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Table(table) => table.numbers(),
        }
    }
}

/// The numbers in the bytes of a data file: an array as it is, or a table as `[rows, columns]`. All are
/// finite. Messages call the file `name`.
pub fn parse_array(bytes: &[u8], name: &str, notices: &Notices) -> base::Result<Array> {
    let data = parse(bytes, None, &DataFile::new(name, notices)).context(name.to_owned());
    data.and_then(Data::into_array).map_err(typed)
}

/// The same for every array of an `.npz` or safetensors file, under its name. Any other file gives one, whose
/// name is empty.
pub fn parse_arrays(bytes: &[u8], name: &str, notices: &Notices) -> base::Result<Arrays> {
    let source = DataFile::new(name, notices);
    let read = || {
        let bytes = unpacked(bytes)?;
        let (names, array) = (archive::names(&bytes), |name: Option<&str>| {
            parse_unpacked(&bytes, name, &source)?.into_array()
        });
        if names.is_empty() {
            return Ok(array(None)?.into());
        }
        names.iter().map(|name| Ok((name, array(Some(name))?))).collect::<Result<Arrays>>()
    };
    read().context(name.to_owned()).map_err(typed)
}

/// Every array of an `.npz` or safetensors file, under its name.
pub fn read_arrays(path: &Path, notices: &Notices) -> base::Result<Arrays> {
    let name = path.display().to_string();
    let arrays = parse_arrays(&load(path).map_err(typed)?, &name, notices)?;
    if arrays.iter().all(|(array_name, _)| array_name.is_empty()) {
        return Err(typed(anyhow!("{name}: it has no named arrays, as .npz and safetensors files do")));
    }
    Ok(arrays)
}

/// Reads a data file. `FILE:NAME` chooses one array of an `.npz` or safetensors file.
///
/// Where none is chosen and such a file has arrays of the `wanted` names, it gives those. Anything else comes
/// under the empty name.
pub(crate) fn read(
    path: &Path,
    wanted: &[String],
    format: TableFormat,
    notices: &Notices,
) -> Result<Vec<(String, Data)>> {
    let (file, chosen) = split_name(path);
    let source = DataFile::new(path.display(), notices).in_format(format);
    let bytes = load(file)?;
    let read = || {
        let bytes = unpacked(&bytes)?;
        let names = if chosen.is_none() { archive::names(&bytes) } else { Vec::new() };
        let (used, unused): (Vec<String>, Vec<String>) =
            names.into_iter().partition(|name| wanted.contains(name));
        if used.is_empty() {
            ensure!(
                wanted.len() < 2 || unused.len() < 2,
                "it holds {}, but the model's names are {}",
                listed(&unused),
                listed(wanted)
            );
            return Ok(vec![(String::new(), parse_unpacked(&bytes, chosen, &source)?)]);
        }
        if !unused.is_empty() {
            source.notice(format_args!("the model has no use for {}", listed(unused)));
        }
        used.into_iter()
            .map(|name| parse_unpacked(&bytes, Some(&name), &source).map(|data| (name, data)))
            .collect()
    };
    read().with_context(|| source.to_string())
}

/// Reads the bytes of a data file.
pub(crate) fn parse(bytes: &[u8], name: Option<&str>, source: &DataFile) -> Result<Data> {
    parse_unpacked(&unpacked(bytes)?, name, source)
}

fn unpacked(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    Ok(if bytes.starts_with(GZIP) {
        unpack::gzip(bytes).context("cannot unpack the gzip data")?.into()
    } else {
        bytes.into()
    })
}

fn parse_unpacked(bytes: &[u8], name: Option<&str>, source: &DataFile) -> Result<Data> {
    let array = if archive::is_npz(bytes) {
        archive::read_npz(bytes, name, source)
    } else if archive::is_safetensors(bytes) {
        archive::read_safetensors(bytes, name, source)
    } else if let Some(name) = name {
        bail!("cannot choose {name:?}: only .npz and safetensors files hold named arrays")
    } else if let Some((storage, data)) = array_header(bytes)? {
        storage.decode(data, source)
    } else {
        return layout::read(bytes, source).map(Data::Table);
    };
    array.map(Data::Array)
}

//! Recognises a data file's format by its content, and reads it.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::arrays::header::array_header;
use super::arrays::{archive, unpack};
use super::bytes::{load, split_name};
use super::messages::{DataFile, Notices, typed};
use super::tables::layout;
use super::tables::table::Table;
use crate::base::{self, Array};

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

/// Reads a data file. `FILE:NAME` chooses one array of an `.npz` or safetensors file.
pub(crate) fn read(path: &Path, notices: &Notices) -> Result<Data> {
    let (file, name) = split_name(path);
    let source = DataFile::new(path.display(), notices);
    parse(&load(file)?, name, &source).with_context(|| source.to_string())
}

/// Reads the bytes of a data file.
pub(crate) fn parse(bytes: &[u8], name: Option<&str>, source: &DataFile) -> Result<Data> {
    let unpacked;
    let bytes = if bytes.starts_with(b"\x1f\x8b") {
        unpacked = unpack::gzip(bytes).context("cannot unpack the gzip data")?;
        &unpacked
    } else {
        bytes
    };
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

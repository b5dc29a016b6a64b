//! The command's data files: recognises a file's format by its content, and reads it.
//! `docs/data.md` gives the formats and the rules for tables, and `docs/limits.md` the limits.

mod archive;
mod column;
mod elements;
mod folder;
mod idx;
pub mod image;
mod layout;
mod npy;
mod number;
mod records;
mod table;
#[cfg(test)]
mod tests;
mod unpack;
mod write;

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nilgrad::Array;

pub use column::{Column, Labels};
pub use folder::{Folder, is_image};
pub use table::Table;
pub use write::{Cell, csv_text, write_csv, write_npy, write_safetensors};

/// The largest file.
const MAX_FILE_BYTES: u64 = 8 << 30;
/// The most that a gzipped file or a member of an `.npz` may unpack to.
const MAX_UNPACKED_BYTES: u64 = 4 << 30;
/// The largest table. Text takes several times its size in memory.
const MAX_TABLE_BYTES: usize = 1 << 30;
/// The most columns in a table.
const MAX_COLUMNS: usize = 1 << 20;
/// The most elements in an array.
const MAX_ELEMENTS: usize = 1 << 31;
/// The most axes of an array.
const MAX_RANK: usize = 8;

/// What a data file holds.
#[derive(Debug)]
pub enum Data {
    Array(Array),
    Table(Table),
}

/// Reads a data file. `FILE:NAME` chooses one array of an `.npz` or safetensors file.
pub fn read(path: &Path) -> Result<Data> {
    let (file, name) = split_name(path);
    let source = path.display().to_string();
    let bytes = load(file).with_context(|| file.display().to_string())?;
    parse(&bytes, name, &source).context(source)
}

/// Reads the bytes of a data file, which later messages call `source`.
pub fn parse(bytes: &[u8], name: Option<&str>, source: &str) -> Result<Data> {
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

/// For an `.npy` or IDX file: what its header claims, and the bytes after that.
fn array_header(bytes: &[u8]) -> Result<Option<(elements::Storage, &[u8])>> {
    if bytes.starts_with(npy::MAGIC) {
        npy::split(bytes).map(Some)
    } else {
        idx::is_idx(bytes).then(|| idx::split(bytes)).transpose()
    }
}

/// The file that [`read`] opens for this path.
pub fn file_of(path: &Path) -> PathBuf {
    split_name(path).0.to_owned()
}

/// Splits `FILE:NAME` at the colon that ends an existing file's path. Either part may hold more colons.
fn split_name(path: &Path) -> (&Path, Option<&str>) {
    let text = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
    text.rmatch_indices(':')
        .map(|(colon, _)| (Path::new(&text[..colon]), Some(&text[colon + 1..])))
        .find(|(file, _)| file.is_file())
        .unwrap_or((path, None))
}

fn load(path: &Path) -> Result<Vec<u8>> {
    ensure!(!path.is_dir(), "it is a folder, and only --input and --test-input can be one");
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    read_at_most(file, size, MAX_FILE_BYTES)
}

/// Reads to the end. A pipe has no size to trust, so `known_size` may be too low.
fn read_at_most(reader: impl Read, known_size: u64, limit: u64) -> Result<Vec<u8>> {
    ensure!(known_size <= limit, "its {known_size} bytes are over the limit of {limit}");
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(known_size.try_into()?).context("not enough memory to read it")?;
    reader.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is over the limit of {limit} bytes");
    Ok(bytes)
}

/// Tells the user of something in `source` that was skipped or interpreted.
fn notice(source: &str, message: impl Display) {
    let line = format!("note: {source}: {message}");
    #[cfg(test)]
    tests::NOTICES.with_borrow_mut(|notices| notices.push(line.clone()));
    if cfg!(not(test)) {
        // A closed standard error is no reason to fail.
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}

/// Text from a file, quoted and cut to a length that suits a message.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Names for a message: the first few, and how many more there are.
fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(40).map(|name| quoted(name.as_ref())).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

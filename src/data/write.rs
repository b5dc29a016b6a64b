//! Writes `.npy`, `.npz`, CSV and safetensors files. A failure leaves an existing file as it was.

use std::path::Path;
use std::{fmt, io};

use anyhow::{Context, Result};
use npyz::WriterBuilder;

use super::messages::typed;
use crate::base::file::write_atomically;
use crate::base::{self, Array, Arrays};

/// A spreadsheet runs a cell that opens with one of these as a formula.
const FORMULA_SIGNS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// One cell of a table that nilgrad writes. It displays as in a CSV file, before any quoting.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Cell {
    /// Written after an apostrophe if a spreadsheet would run it as a formula.
    Text(String),
    /// Written with the fewest digits that read back as the same `f32`.
    Single(f32),
    /// Likewise for an `f64`.
    Double(f64),
    /// A whole number, such as a class's.
    Count(usize),
    /// One that may be negative, such as a label.
    Integer(i64),
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(&guarded(text)),
            // Unlike `Display`, `Debug` gives very large and very small numbers an exponent.
            Self::Single(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
            Self::Count(count) => write!(f, "{count}"),
            Self::Integer(value) => write!(f, "{value}"),
        }
    }
}

/// Text that a spreadsheet keeps as text: an apostrophe goes before what it would run.
fn guarded(text: &str) -> String {
    let runs = text.trim_start_matches(' ').starts_with(FORMULA_SIGNS)
        && !text.parse::<f64>().is_ok_and(f64::is_finite);
    if runs { format!("'{text}") } else { text.to_owned() }
}

/// Undoes [`guarded`], so that a written class name reads back the same.
pub(crate) fn without_guard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| text.starts_with(FORMULA_SIGNS)).unwrap_or(cell)
}

/// A header, and rows that are as wide as it.
pub(crate) fn csv_text(
    header: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = Cell>>,
) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.iter().map(|name| guarded(name.as_ref())))?;
    for row in rows {
        writer.write_record(row.into_iter().map(|cell| cell.to_string()))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Writes an array as a float32 `.npy` file.
pub fn write_npy(path: &Path, array: &Array) -> base::Result<()> {
    let mut bytes = Vec::new();
    encode_npy(&mut bytes, array).map_err(base::Error::io(path))?;
    write_atomically(path, &bytes)
}

fn encode_npy(to: impl io::Write, array: &Array) -> io::Result<()> {
    let shape: Vec<_> = array.shape().iter().map(|&len| len as u64).collect();
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(to).begin_nd()?;
    writer.extend(array.values().iter().copied())?;
    writer.finish()
}

/// Writes arrays as a float32 `.npz` file, each under its own name.
pub fn write_npz(path: &Path, arrays: &Arrays) -> base::Result<()> {
    let encode = || -> Result<Vec<u8>> {
        let mut zip = rawzip::ZipArchiveWriter::new(Vec::new());
        for (name, array) in arrays.iter() {
            let name = format!("{name}.npy");
            let (mut entry, config) = zip.new_file(&name).start()?;
            let mut writer = config.wrap(&mut entry);
            encode_npy(&mut writer, array)?;
            let (_, descriptor) = writer.finish()?;
            entry.finish(descriptor)?;
        }
        Ok(zip.finish()?)
    };
    write_atomically(path, &encode().with_context(|| path.display().to_string()).map_err(typed)?)
}

/// Writes arrays as a float32 safetensors file, each under its own name.
pub fn write_safetensors<'a>(
    path: &Path,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> base::Result<()> {
    base::safetensors::write(path, arrays)
}

/// The bytes of that file.
pub fn to_safetensors<'a>(
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> base::Result<Vec<u8>> {
    base::safetensors::encode(arrays).map_err(base::Error::Data)
}

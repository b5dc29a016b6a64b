//! Writes `.npy`, CSV and safetensors files. A failure leaves an existing file as it was.

use std::borrow::Cow;
use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nilgrad::__private::write_atomically;
use nilgrad::Array;
use npyz::WriterBuilder;
use safetensors::{Dtype, View};

/// A spreadsheet runs a cell that opens with one of these as a formula.
const FORMULA_SIGNS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// One cell of a CSV file.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(untagged)]
pub enum Cell {
    Text(String),
    /// Written with the fewest digits that read back as the same `f32`.
    Single(f32),
    Double(f64),
    Count(usize),
}

impl Cell {
    pub fn into_text(self) -> String {
        match self {
            Self::Text(text) => guarded(&text),
            // Unlike `Display`, `Debug` gives very large and very small numbers an exponent.
            Self::Single(value) => format!("{value:?}"),
            Self::Double(value) => format!("{value:?}"),
            Self::Count(count) => count.to_string(),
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
pub(super) fn without_guard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| text.starts_with(FORMULA_SIGNS)).unwrap_or(cell)
}

/// Writes a header, and rows that are as wide as it.
pub fn write_csv(
    path: &Path,
    header: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = Cell>>,
) -> Result<()> {
    let text = csv_text(header, rows).with_context(|| path.display().to_string())?;
    Ok(write_atomically(path, text.as_bytes())?)
}

/// The text that [`write_csv`] writes.
pub fn csv_text(
    header: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = Cell>>,
) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.iter().map(|name| guarded(name.as_ref())))?;
    for row in rows {
        writer.write_record(row.into_iter().map(Cell::into_text))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Writes an array as float32.
pub fn write_npy(path: &Path, array: &Array) -> Result<()> {
    let shape: Vec<_> = array.shape().iter().map(|&len| len as u64).collect();
    let mut bytes = Vec::new();
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
    writer.extend(array.values().iter().copied())?;
    writer.finish()?;
    Ok(write_atomically(path, &bytes)?)
}

/// Writes arrays as float32, each under its own name.
pub fn write_safetensors<'a>(
    path: &Path,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<()> {
    // The format keeps this one name for itself.
    let mut names = HashSet::from(["__metadata__".to_owned()]);
    let mut tensors = Vec::new();
    for (name, array) in arrays {
        let name = name.as_ref().to_owned();
        ensure!(names.insert(name.clone()), "{}: the name {name:?} is already taken", path.display());
        tensors.push((name, Tensor(array)));
    }
    let bytes = safetensors::serialize(tensors, None).with_context(|| path.display().to_string())?;
    Ok(write_atomically(path, &bytes)?)
}

struct Tensor<'a>(&'a Array);

impl View for Tensor<'_> {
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

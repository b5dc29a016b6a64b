//! From a table's bytes to rows of cells: finds the encoding and the delimiter.

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use unicode_normalization::UnicodeNormalization;

use crate::base::Error;
use crate::base::limits::{MAX_COLUMNS, MAX_TABLE_BYTES};
use crate::data::earlier;
use crate::data::files::Files;
use crate::data::messages::DataFile;
use crate::data::rules::Rules;

/// How many rows from the top decide a table's delimiter, width and header.
pub(crate) const SAMPLE_ROWS: usize = 100;
/// How many lines that are not ASCII decide its encoding. The detector is too slow for a whole large table.
const SAMPLE_LINES: usize = 10_000;

/// What is known of a table before it is read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TableFormat {
    pub encoding: Option<&'static Encoding>,
    pub rules: Rules,
}

impl TableFormat {
    pub(crate) fn new(files: &Files, rules: Rules) -> Result<Self> {
        let named = |label: &String| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                Error::Usage(format!(
                    "--encoding {label} is unknown; give a name such as utf-8, utf-16le, windows-1250 or shift_jis"
                ))
            })
        };
        Ok(Self { encoding: files.encoding.as_ref().map(named).transpose()?, rules })
    }
}

/// The text of a table, with every line ending in `\n`.
pub(crate) fn decode(bytes: &[u8], source: &DataFile) -> Result<String> {
    ensure!(bytes.len() <= MAX_TABLE_BYTES, "a table's limit is {MAX_TABLE_BYTES} bytes: save it as .npy");
    let TableFormat { encoding: given, rules } = source.format;
    let detected = || if rules.are_earlier() { earlier::encoding_of(bytes, rules) } else { detect(bytes) };
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (given.unwrap_or_else(detected), 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text = text.with_context(|| {
        format!("the text is cut off, or is not valid {}; see --encoding", encoding.name())
    })?;
    // Old Windows programs end a file with Ctrl-Z.
    let text = text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.bytes().position(|byte| byte < b' ' && !byte.is_ascii_whitespace()) {
        bail!(
            "this is no .npy, .npz, safetensors or IDX file, and as a table it has the control character \
             {:#04x} in row {}; if it is UTF-16, give --encoding utf-16le or utf-16be",
            text.as_bytes()[at],
            text[..at].matches('\n').count() + 1,
        );
    }
    if given.is_none() && ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding) {
        let name = encoding.name().replace("windows", "Windows");
        source.notice(format_args!(
            "the text is not UTF-8, so it is read as {name}; --encoding chooses another"
        ));
    }
    // An accent may be stored with its letter or after it; names must not depend on which.
    Ok(if text.is_ascii() { text } else { text.nfc().collect() })
}

/// A detector that has seen the text.
pub(crate) fn detector(bytes: &[u8]) -> EncodingDetector {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.is_ascii());
    for line in lines.take(SAMPLE_LINES) {
        detector.feed(line, false);
    }
    detector.feed(b"", true);
    detector
}

fn detect(bytes: &[u8]) -> &'static Encoding {
    detector(bytes).guess(None, Utf8Detection::Allow)
}

/// One row of a table.
pub(crate) struct TableRow {
    /// The line of the file on which it starts, from 1.
    pub row: u64,
    fields: csv::StringRecord,
}

impl TableRow {
    /// The cells, without the spaces around them.
    pub(crate) fn cells(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(clean)
    }

    /// One cell; empty past the end of the row.
    pub(crate) fn cell(&self, column: usize) -> &str {
        self.fields.get(column).map_or("", clean)
    }

    pub(crate) fn len(&self) -> usize {
        self.fields.len()
    }

    /// The number of cells up to the last one that is not empty.
    pub(crate) fn width(&self) -> usize {
        self.len() - self.fields.iter().rev().take_while(|field| clean(field).is_empty()).count()
    }
}

fn clean(field: &str) -> &str {
    let cell = field.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'));
    // The CSV parser keeps quotes that follow a space.
    let inside = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inside.filter(|_| field.starts_with(' ')).map_or(cell, str::trim)
}

/// The rows of `text` that are not empty.
pub(crate) fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Result<TableRow>> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut fields = csv::StringRecord::new();
    let mut next = move || loop {
        let start = reader.position().clone();
        if !reader.read_record(&mut fields)? {
            return Ok(None);
        }
        let passed = &text[start.byte() as usize..reader.position().byte() as usize];
        let raw = passed.trim_start_matches('\n');
        let row = start.line() + (passed.len() - raw.len()) as u64;
        // The parser lets an open quote swallow the rest of the file.
        if fields.as_slice().contains('\n') && raw.matches('"').count() % 2 == 1 {
            bail!("row {row}: a quote is opened and never closed");
        }
        ensure!(fields.len() <= MAX_COLUMNS, "row {row} is over the limit of {MAX_COLUMNS} columns");
        // A lone pair of quotes is how a one-column table marks an empty cell.
        if fields.iter().any(|field| !clean(field).is_empty()) || raw.trim_end() == "\"\"" {
            return Ok(Some(TableRow { row, fields: fields.clone() }));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// Takes out Excel's `sep=;` line, leaving the row numbers as they are, or else finds the delimiter.
pub(crate) fn delimiter(text: &str) -> (&str, u8) {
    if let [b's', b'e', b'p', b'=', stated @ (b',' | b';' | b'\t' | b'|'), b'\n', ..] = *text.as_bytes() {
        return (&text[5..], stated);
    }
    let even_rows = |delimiter| {
        let sample: Vec<_> = records(text, delimiter).take(SAMPLE_ROWS).map_while(Result::ok).collect();
        let (len, rows) = commonest(sample.iter().map(TableRow::len));
        if len > 1 { rows } else { 0 }
    };
    // The last wins a tie: between semicolons or tabs, commas that recur are decimal commas.
    let best = [b',', b'|', b';', b'\t'].map(|delimiter| (delimiter, even_rows(delimiter)));
    let best = best.into_iter().filter(|&(_, rows)| rows > 0).max_by_key(|&(_, rows)| rows);
    (text, best.map_or(b',', |(delimiter, _)| delimiter))
}

/// The most frequent length, the greatest among equals, and how often it occurs.
pub(crate) fn commonest(lengths: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut lengths: Vec<_> = lengths.collect();
    lengths.sort_unstable();
    let runs = lengths.chunk_by(|a, b| a == b);
    runs.max_by_key(|run| run.len()).map_or((0, 0), |run| (run[0], run.len()))
}

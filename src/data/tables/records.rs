//! From a table's bytes to rows of cells: finds the encoding and the delimiter.

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use unicode_normalization::UnicodeNormalization;

use crate::base::limits::{MAX_COLUMNS, MAX_TABLE_BYTES};
use crate::data::messages::DataFile;

/// How many rows from the top decide a table's delimiter, width and header.
pub(crate) const SAMPLE_ROWS: usize = 100;
/// How many lines that are not ASCII decide its encoding. The detector is too slow for a whole large table.
const SAMPLE_LINES: usize = 10_000;

/// The text of a table, with every line ending in `\n`.
pub(crate) fn decode(bytes: &[u8], source: &DataFile) -> Result<String> {
    ensure!(bytes.len() <= MAX_TABLE_BYTES, "a table's limit is {MAX_TABLE_BYTES} bytes: save it as .npy");
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (detect(bytes), 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let text = text.with_context(|| format!("the text is cut off, or is not valid {}", encoding.name()))?;
    // Old Windows programs end a file with Ctrl-Z.
    let text = text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.bytes().position(|byte| byte < b' ' && !byte.is_ascii_whitespace()) {
        bail!(
            "this is no .npy, .npz, safetensors or IDX file, and as a table it has the control character \
             {:#04x} in row {}",
            text.as_bytes()[at],
            text[..at].matches('\n').count() + 1,
        );
    }
    if ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding) {
        let name = encoding.name().replace("windows", "Windows");
        source.notice(format_args!("the text is not UTF-8, so it is read as {name}"));
    }
    // An accent may be stored with its letter or after it; names must not depend on which.
    Ok(if text.is_ascii() { text } else { text.nfc().collect() })
}

/// The encoding of text that has no byte-order mark.
fn detect(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        // The detector leaves out UTF-16.
        [1..=255, 0, _, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, _, ..] => UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => UTF_8,
        _ => {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.is_ascii());
            for line in lines.take(SAMPLE_LINES) {
                detector.feed(line, false);
            }
            detector.feed(b"", true);
            // A table has few words to go by, so the detector gets a region. The western one keeps "µg/m³" from
            // reading as Polish. Past that, bytes from 0x81 to 0x9f suggest Shift_JIS, where they open most letters.
            let guess = |region: &[u8]| detector.guess(Some(region), Utf8Detection::Deny);
            let western = guess(b"fr");
            let may_be_japanese =
                western != WINDOWS_1252 && bytes.iter().any(|byte| matches!(byte, 0x81..=0x9f));
            if may_be_japanese { guess(b"jp") } else { western }
        }
    }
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

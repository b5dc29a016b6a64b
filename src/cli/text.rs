//! Lays out text for a terminal: tables, long lists and sizes.

pub use nilgrad::text::{counted, figure, names};
use unicode_width::UnicodeWidthStr;

/// Where a column's cells stand.
#[derive(Clone, Copy, Debug)]
pub enum Align {
    Left,
    Right,
}

/// The lines of a table with these headings, whose columns are as wide as their cells need.
pub fn table(columns: &[(&str, Align)], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(headings).chain(rows).collect();
    let width = |at: usize| rows.iter().filter_map(|row| row.get(at)).map(|cell| cell.width()).max();
    let widths: Vec<usize> = (0..columns.len()).map(|at| width(at).unwrap_or(0)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(columns).zip(&widths).map(|((cell, (_, align)), &width)| {
            let padding = " ".repeat(width - cell.width());
            match align {
                Align::Left => format!("{cell}{padding}"),
                Align::Right => format!("{padding}{cell}"),
            }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// At most `most` lines: the first and the last ones, and one that counts those between.
pub fn abridged(lines: impl IntoIterator<Item = impl Into<String>>, most: usize) -> Vec<String> {
    let mut lines: Vec<String> = lines.into_iter().map(Into::into).collect();
    if lines.len() > most {
        let hidden = most * 2 / 3..lines.len() - (most - most * 2 / 3 - 1);
        let gap = format!("  … {} more (--json has them all)", hidden.len());
        lines.splice(hidden, [gap]);
    }
    lines
}

/// A size in the largest binary unit that it fills.
pub fn bytes(count: usize) -> String {
    bytesize::ByteSize(count as u64).display().iec().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_characters_not_bytes() {
        let rows = [["B²G", "1"], ["G", "100"]].map(|row| row.map(str::to_owned).to_vec());
        let lines = table(&[("term", Align::Left), ("n", Align::Right)], rows);
        assert_eq!(lines, ["term    n", "B²G     1", "G     100"]);
    }

    #[test]
    fn a_long_list_keeps_both_ends_and_counts_the_rest() {
        let lines = |count: usize| abridged((0..count).map(|number| number.to_string()), 6);
        assert_eq!(lines(6), ["0", "1", "2", "3", "4", "5"]);
        assert_eq!(lines(10), ["0", "1", "2", "3", "  … 5 more (--json has them all)", "9"]);
    }

    #[test]
    fn a_wide_character_takes_two_columns_and_an_accent_none() {
        let rows = [["ねこ", "1"], ["e\u{301}", "2"]].map(|row| row.map(str::to_owned).to_vec());
        let lines = table(&[("a", Align::Left), ("n", Align::Right)], rows);
        assert_eq!(lines, ["a     n", "ねこ  1", "e\u{301}     2"]);
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        assert_eq!([1023, 1536, 1 << 20, 1 << 30].map(bytes), ["1023 B", "1.5 KiB", "1.0 MiB", "1.0 GiB"]);
    }
}

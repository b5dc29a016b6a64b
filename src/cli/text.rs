//! Lays out text for a terminal: tables, long lists, and numbers with units.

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
    let width = |at: usize| rows.iter().filter_map(|row| row.get(at)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..columns.len()).map(|at| width(at).unwrap_or(0)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(columns).zip(&widths).map(|((cell, (_, align)), &width)| {
            let padding = " ".repeat(width - cell.chars().count());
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

/// The first few names on one line, and how many more there are.
pub fn names(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 6;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => shown,
        all => format!("{shown} and {} more", all - SHOWN),
    }
}

/// A count with its noun, which takes an s unless there is one.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A size in the largest binary unit that it fills.
pub fn bytes(count: usize) -> String {
    let units = [("GiB", 1_usize << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|&(_, size)| count >= size) {
        Some((unit, size)) => format!("{:.1} {unit}", count as f64 / size as f64),
        None => format!("{count} B"),
    }
}

/// A measurement with three significant digits, or all the digits of its whole part.
pub fn figure(value: f64) -> String {
    // Rounding can carry into a further digit, as from 0.9996 to 1.00.
    let decimals = if value.is_normal() { 2.0 - (value.abs() / 0.9995).log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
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
    fn figures_keep_three_digits() {
        assert_eq!([0.012345, 1.2345, 12345.6, 0.0].map(figure), ["0.0123", "1.23", "12346", "0"]);
    }
}

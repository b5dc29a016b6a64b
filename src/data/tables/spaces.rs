//! Tables whose columns are set apart by runs of spaces or tabs, as NumPy's `savetxt` writes them.

use super::number;
use super::records::{SAMPLE_ROWS, commonest, records};

/// A line's cells. Quotes keep their spaces.
fn cells(line: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let parts = line.split(move |c: char| {
        quoted ^= c == '"';
        !quoted && matches!(c, ' ' | '\t')
    });
    parts.filter(|cell| !cell.is_empty())
}

fn is_number(cell: &str) -> bool {
    number::parse(cell).is_some()
}

/// `text` with a tab between its cells, if spaces split it better than `delimiter` does.
pub(super) fn with_tabs(text: &str, delimiter: u8) -> Option<String> {
    let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let lines = Vec::from_iter(lines.take(SAMPLE_ROWS));
    let (width, even) = commonest(lines.iter().map(|line| cells(line).count()));
    let numbers = |line: &str| cells(line).filter(|cell| is_number(cell)).count();
    let most =
        |holds: &dyn Fn(&str) -> bool| 2 * lines.iter().filter(|line| holds(line)).count() > lines.len();
    // "class 1" is a name, "1 234" a number, and "1, 2" two cells already.
    let has_header = lines.first().is_some_and(|line| numbers(line) == 0 && cells(line).count() == width);
    let needed = if has_header { 1 } else { 2 };
    let is_table = most(&|line| {
        numbers(line) >= needed
            && !is_number(line.trim())
            && !cells(line).any(|cell| cell.ends_with([',', ';', '|']))
    });
    if width < 2 || !is_table {
        return None;
    }
    let others = Vec::from_iter(records(text, delimiter).take(SAMPLE_ROWS).map_while(Result::ok));
    let (other_width, other_even) = commonest(others.iter().map(|record| record.len()));
    let is_crowded = |cell: &str| !is_number(cell) && numbers(cell) > 1 && cells(cell).all(is_number);
    let crowded = others.iter().filter(|record| record.cells().any(is_crowded)).count();
    let has_runs_of_tabs =
        delimiter == b'\t' && even == lines.len() && other_even < even && other_width == width;
    let has_commas_in_numbers = delimiter == b',' && most(&|line| numbers(line) == width);
    if other_width > 1
        && !(has_runs_of_tabs
            || has_commas_in_numbers
            || delimiter == b'\t' && 2 * crowded > others.len() && even == lines.len())
    {
        return None;
    }
    let rewritten = |line: &str| match line.strip_prefix('#') {
        Some(names) if cells(names).count() == width => {
            format!("# {}\n", Vec::from_iter(cells(names)).join("\t"))
        }
        Some(_) => format!("{}\n", line.replace('\t', " ")),
        None => Vec::from_iter(cells(line)).join("\t") + "\n",
    };
    Some(text.lines().map(rewritten).collect())
}

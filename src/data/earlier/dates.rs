//! Reads dates as days since 1970, in the one format that a column has.

use anyhow::Result;
use chrono::NaiveTime;
use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};

use crate::data::tables::column::Column;

/// A column has one of these, so that 01/02/2020 is read as its neighbours are.
const FORMATS: [&str; 17] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%B %d %Y",
    "%B %d, %Y",
    "%Y-%m",
];
const TIMES: [&str; 6] = ["%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M%#z", "%I:%M:%S %p", "%I:%M %p"];

fn days(cell: &str, format: &str) -> Option<f64> {
    let mut parsed = Parsed::new();
    let rest = parse_and_remainder(&mut parsed, cell, StrftimeItems::new(format)).ok()?;
    if parsed.day().is_none() {
        parsed.set_day(1).ok()?;
    }
    // A year of two digits is for another format.
    let date = parsed
        .to_naive_date()
        .ok()
        .filter(|_| parsed.year().is_none_or(|year| (1000..3000).contains(&year)))?;
    let time_of = |format: &&str| {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, rest.strip_prefix([' ', 'T'])?, StrftimeItems::new(format))
            .ok()?;
        Some((parsed.to_naive_time().ok()?, parsed.offset().unwrap_or(0)))
    };
    let (time, offset) =
        if rest.is_empty() { (NaiveTime::MIN, 0) } else { TIMES.iter().find_map(time_of)? };
    Some((date.and_time(time).and_utc().timestamp_millis() as f64 / 1e3 - f64::from(offset)) / 86_400.0)
}

/// The format of most of a column's cells, if they are dates.
pub(super) fn format_of(column: &Column) -> Result<Option<&'static str>> {
    let cells = || column.present().flatten();
    let could_be = |format: &&str| cells().take(20).any(|cell| days(cell, format).is_some());
    let count = |format| (format, cells().filter(|cell| days(cell, format).is_some()).count());
    let counts = Vec::from_iter(FORMATS.into_iter().filter(could_be).map(count));
    let most = counts.iter().map(|&(_, count)| count).max().filter(|most| 2 * most > cells().count());
    let mut best = counts.iter().filter(|&&(_, count)| Some(count) == most).map(|&(format, _)| format);
    let Some(format) = best.next() else { return Ok(None) };
    let differs =
        |other| column.cells().enumerate().find(|(_, cell)| days(cell, format) != days(cell, other));
    match best.find_map(differs) {
        Some((at, cell)) => Err(column.fault(
            at,
            cell,
            "has either the day or the month first, and no other cell shows which: write dates as 2020-01-31",
        )),
        None => Ok(Some(format)),
    }
}

/// Each row's date in this format, or in ISO 8601's.
pub(super) fn read(column: &Column, format: &str) -> Result<Vec<Option<f64>>> {
    let date = |(at, cell): (usize, Option<&str>)| {
        let Some(cell) = cell.filter(|&cell| cell != "-" && cell != "NaT") else { return Ok(None) };
        let days = days(cell, format).or_else(|| days(cell, FORMATS[0]));
        days.map(Some).ok_or_else(|| column.fault(at, cell, format_args!("is no date of the form {format}")))
    };
    column.present().enumerate().map(date).collect()
}

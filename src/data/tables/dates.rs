//! Reads dates, with or without a time, as days since 1970.

use anyhow::Result;
use chrono::{Month, NaiveDate, Weekday};
use serde::{Deserialize, Serialize};

use super::column::Column;
use super::times::{self, DAY_SECONDS};
use crate::data::spelling::words;

/// What comes first in a date such as 01/02/03. A column has one order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum First {
    Day,
    Month,
    Year,
}

/// A spreadsheet stores a date as a count of days.
const SERIAL_OF_1970: i32 = 25_569;

/// Words that can stand in a date, and add nothing to it.
const FILLERS: [&str; 11] = ["st", "nd", "rd", "th", "of", "at", "t", "年", "月", "日", "tues"];

/// The date's words, and the seconds of its time.
fn split_time(cell: &str) -> Option<(Vec<String>, f64)> {
    let text = cell.to_lowercase();
    let Some(colon) = text.find(':') else { return Some((words(&text), 0.0)) };
    let date = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit());
    let time = &text[date.len()..];
    // C's ctime puts the year last.
    let is_year = |word: &str| word.len() == 4 && word.bytes().all(|byte| byte.is_ascii_digit());
    let (time, year) = time.rsplit_once(' ').filter(|(_, last)| is_year(last)).unwrap_or((time, ""));
    Some((words(&format!("{date} {year}")), times::zoned_clock(time)?))
}

fn year(word: &str) -> Option<i32> {
    match (word.len(), word.parse().ok()?) {
        (2, year @ ..70) => Some(2000 + year),
        (2, year) => Some(1900 + year),
        (4, year @ 1000..3000) => Some(year),
        _ => None,
    }
}

fn month(word: &str) -> Option<u32> {
    let named = if word == "sept" { Ok(Month::September) } else { word.parse::<Month>() };
    named
        .map(|month| month.number_from_month())
        .ok()
        .or_else(|| word.parse().ok().filter(|_| word.len() <= 2))
}

fn date(words: &[&str], first: Option<First>) -> Option<NaiveDate> {
    let ymd = |y: &str, m: &str, d: &str| NaiveDate::from_ymd_opt(year(y)?, month(m)?, d.parse().ok()?);
    let is_year = |word: &str| word.len() == 4 && year(word).is_some();
    let is_name = |word: &str| word.starts_with(char::is_alphabetic);
    match *words {
        [all] if all.len() == 8 && all.is_ascii() => ymd(&all[..4], &all[4..6], &all[6..]),
        [serial] if serial.len() == 5 => {
            NaiveDate::from_epoch_days(serial.parse::<i32>().ok()? - SERIAL_OF_1970)
        }
        [y, "q", quarter] | ["q", quarter, y] => {
            NaiveDate::from_ymd_opt(year(y)?, (3 * u32::from(quarter.parse::<u8>().ok()?)).checked_sub(2)?, 1)
        }
        [y, "w", week] => NaiveDate::from_isoywd_opt(year(y)?, week.parse().ok()?, Weekday::Mon),
        [y, m] | [m, y] if is_year(y) => ymd(y, m, "1"),
        [y, m, d] if is_year(y) => ymd(y, m, d),
        [m, d, y] if is_name(m) => ymd(y, m, d),
        [d, m, y] if is_name(m) => ymd(y, m, d),
        [a, b, c] => match first? {
            First::Day => ymd(c, b, a),
            First::Month => ymd(c, a, b),
            First::Year => ymd(a, b, c).filter(|_| c.len() == 2),
        },
        _ => None,
    }
}

fn days(cell: &str, first: Option<First>) -> Option<f64> {
    let (words, seconds) = split_time(cell)?;
    let tells = |word: &&str| !FILLERS.contains(word) && word.parse::<Weekday>().is_err();
    let words = Vec::from_iter(words.iter().map(String::as_str).filter(tells));
    // 2020.5 is a number, and so is -43861.
    let date = date(&words, first).filter(|_| words == [cell] || cell.parse::<f64>().is_err())?;
    Some(f64::from(date.to_epoch_days()) + seconds / DAY_SECONDS)
}

/// Whether a column of numbers holds dates: as 20200131, or under such a name as a spreadsheet's 43861.
pub(super) fn are_numbers_dates(column: &Column) -> bool {
    let is_called_date = words(column.name()).iter().any(|word| word == "date");
    let is_in_range = |number: u32| {
        (19_000_101..21_000_101).contains(&number) || is_called_date && (10_000..80_000).contains(&number)
    };
    column.filled().all(|cell| cell.parse().is_ok_and(is_in_range) && is_date(cell))
}

pub(super) fn is_date(cell: &str) -> bool {
    cell.len() <= 60 && [First::Day, First::Month].into_iter().any(|first| days(cell, Some(first)).is_some())
}

/// The order of a column's dates, if any needs one. Where the column does not show it, it is as `before`.
pub(super) fn order_of(column: &Column, before: Option<First>) -> Result<Option<First>> {
    let cells = Vec::from_iter(column.filled().filter(|cell| days(cell, None).is_none()));
    let [by_day, by_month, by_year] = [First::Day, First::Month, First::Year]
        .map(|first| Vec::from_iter(cells.iter().filter_map(|cell| days(cell, Some(first)))));
    let most = by_day.len().max(by_month.len());
    if most == 0 {
        return Ok(before);
    }
    let span = |days: &[f64]| {
        days.iter().copied().fold(f64::MIN, f64::max) - days.iter().copied().fold(f64::MAX, f64::min)
    };
    // Most dates with a short year fit both ends. Days that are taken for years spread over decades.
    let year_is_first = match before {
        Some(first) => first == First::Year,
        None => 2.0 * span(&by_year) < span(if by_day.len() == most { &by_day } else { &by_month }),
    };
    if by_year.len() >= most && year_is_first {
        return Ok(Some(First::Year));
    }
    if by_day.len() != by_month.len() {
        return Ok(Some(if by_day.len() == most { First::Day } else { First::Month }));
    }
    let is_unclear = |cell: &str| {
        let has_points = cell.split([' ', 'T']).next().is_some_and(|date| date.contains('.'));
        !has_points && days(cell, Some(First::Day)) != days(cell, Some(First::Month))
    };
    match column.cells().enumerate().find(|(_, cell)| is_unclear(cell)) {
        None => Ok(Some(First::Day)),
        Some(_) if before.is_some() => Ok(before),
        Some((at, cell)) => Err(column.fault(
            at,
            cell,
            "has either the day or the month first, and no other cell shows which: write dates as 2020-01-31",
        )),
    }
}

pub(super) fn read(column: &Column, first: Option<First>) -> Result<Vec<Option<f64>>> {
    column.parsed(|cell| days(cell, first), "is no date like the others, or like 2020-01-31")
}

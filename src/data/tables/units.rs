//! Numbers that are written with more than their digits: `12 kg`, `$1,200`, `5%`, or `(3.50)` for a negative one.

use std::borrow::Cow;
use std::collections::BTreeMap;

use unicode_normalization::UnicodeNormalization;

use super::column::Column;
use super::gaps::is_gap;
use super::number::{self, Marks, Number};
use crate::data::spelling::is_among;

const CURRENCY_SIGNS: &str = "$€£¥₹₩₽₺₪₫₱฿¢";
const CURRENCY_CODES: &str = "usd eur gbp chf jpy cny inr cad aud brl pln sek nok dkk czk rs rs. kr zł kč";
const USUAL_UNITS: &str = "% ‰ ° °c °f k m bn mg g kg t lb oz mm cm km in ft mi m2 sqft ml l cc ms s sec min h hr \
                           day week month year yr mph km/h m/s w kw kwh hp v hz khz mhz ghz pa hpa bar kb mb gb tb";
/// These end a time of day or a rank.
const NO_UNITS: &str = "am pm a.m. p.m. st nd rd th";

fn is_currency(unit: &str) -> bool {
    unit.chars().count() <= 3 && unit.ends_with(|c| CURRENCY_SIGNS.contains(c))
        || is_among(CURRENCY_CODES, unit)
}

pub(super) fn is_usual(unit: &str) -> bool {
    is_currency(unit) || is_among(USUAL_UNITS, unit)
}

/// A cell's bare number and its unit, which can be empty. Only a currency stands in front, since `A12` is a code.
pub(super) fn split(cell: &str) -> Option<(String, String)> {
    let cell = String::from_iter(cell.nfkc()).replace('−', "-");
    let bracketed = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let negative = bracketed.or(cell.strip_prefix('-')).or(cell.strip_suffix('-'));
    let unsigned = negative.unwrap_or(cell.trim_start_matches('+'));
    let start = unsigned.find(|c: char| c.is_ascii_digit() || c == '-')?;
    let start =
        if unsigned[..start].ends_with('.') && !is_currency(&unsigned[..start]) { start - 1 } else { start };
    let (before, rest) = unsigned.split_at(start);
    let end = rest.find(|c: char| !c.is_ascii_digit() && !"-.,'’ ".contains(c)).unwrap_or(rest.len());
    let end = if number::parse(rest).is_some() { rest.len() } else { end };
    let (digits, after) = rest.split_at(end);
    let unit = match (before.trim(), after) {
        (currency, "") if currency.is_empty() || is_currency(currency) => currency,
        ("", unit) if is_unit(unit) => unit,
        _ => return None,
    };
    let bare = format!("{}{}", if negative.is_some() { "-" } else { "" }, digits.trim());
    let singular = unit.strip_suffix('s').filter(|rest| rest.len() > 1 && !rest.ends_with('/'));
    number::parse(&bare).map(|_| (bare, singular.unwrap_or(unit).to_owned()))
}

fn is_unit(text: &str) -> bool {
    let is_part = |c: char| c.is_alphabetic() || "%‰°/.".contains(c) || CURRENCY_SIGNS.contains(c);
    text.starts_with(|c| is_part(c) && c != '/')
        && text.trim_end_matches(['2', '3']).chars().all(is_part)
        && !is_among(NO_UNITS, text)
}

/// The units in a column, each with the number of its cells.
pub(super) fn counts(column: &Column) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let words = column.cells().filter(|cell| column.has_words() && number::is_word(cell));
    for (_, unit) in words.filter_map(split).filter(|(_, unit)| !unit.is_empty()) {
        *counts.entry(unit).or_default() += 1;
    }
    counts
}

/// The column with bare numbers and empty gaps. A cell with another unit stays as it is, and so is no number.
pub(super) fn stripped<'a>(column: &'a Column, unit: &str) -> Cow<'a, Column> {
    if !column.has_words() {
        return Cow::Borrowed(column);
    }
    // Where these are the money, a comma groups thousands. Elsewhere a point may, so the column must show it.
    let groups_by_comma = ["$", "US$", "£", "¥", "₹"].contains(&unit);
    let bare = |cell: &str| match split(cell).filter(|(_, found)| found.is_empty() || found == unit) {
        _ if is_gap(cell) => String::new(),
        Some((bare, _)) => match number::parse(&bare) {
            Some(Number::Ambiguous { mark: Marks::COMMA, .. }) if groups_by_comma => bare.replace(',', ""),
            _ => bare,
        },
        None => cell.to_owned(),
    };
    let decimal = match is_currency(unit) {
        true if groups_by_comma => Marks::POINT,
        true => Marks::NONE,
        false => column.origin().decimal,
    };
    Cow::Owned(column.rewritten(bare, decimal))
}

//! Reads times of day and durations, as days.

use anyhow::Result;

use super::column::Column;

pub(super) const DAY_SECONDS: f64 = 86_400.0;

const UNITS: [(&[&str], f64); 6] = [
    (&["w", "wk", "week", "weeks"], 7.0 * DAY_SECONDS),
    (&["d", "day", "days"], DAY_SECONDS),
    (&["h", "hr", "hrs", "hour", "hours"], 3600.0),
    (&["m", "min", "mins", "minute", "minutes"], 60.0),
    (&["s", "sec", "secs", "second", "seconds"], 1.0),
    (&["ms"], 1e-3),
];

fn unsigned(text: &str) -> Option<f64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
    is_plain.then(|| text.replace(',', ".").parse().ok())?
}

/// The seconds in `9:05`, `21:05:30.5` or `9 pm`, in lower case. The hours can pass 24.
pub(super) fn clock(text: &str, minutes_first: bool) -> Option<f64> {
    let halves = [("am", 0.0), ("a.m.", 0.0), ("pm", 12.0), ("p.m.", 12.0)];
    let half = halves.into_iter().find_map(|(ending, hours)| Some((text.strip_suffix(ending)?, hours)));
    let digits = half.map_or(text.to_owned(), |(digits, _)| match digits.contains(':') {
        true => digits.to_owned(),
        false => digits.replace('.', ":"),
    });
    let parts = Vec::from_iter(digits.trim().split(':'));
    let sixtieths = |part: &str| {
        let has_two_digits = part.split(['.', ',']).next().is_some_and(|whole| whole.len() == 2);
        unsigned(part).filter(|&value| has_two_digits && value <= 60.0)
    };
    let first = f64::from(parts[0].parse::<u16>().ok()?);
    let (hours, seconds) = match parts[1..] {
        [] if half.is_some() => (first, 0.0),
        [seconds] if minutes_first && half.is_none() => (0.0, 60.0 * first + sixtieths(seconds)?),
        [minutes] => (first, 60.0 * sixtieths(minutes)?),
        [minutes, seconds] => (first, 60.0 * sixtieths(minutes)? + sixtieths(seconds)?),
        _ => return None,
    };
    let hours = match half {
        Some(_) if hours > 12.0 => return None,
        Some((_, start)) => hours % 12.0 + start,
        None => hours,
    };
    Some(3600.0 * hours + seconds)
}

/// The seconds from midnight in UTC, of a time that can end in a zone such as `z` or `+05:30`.
pub(super) fn zoned_clock(text: &str) -> Option<f64> {
    let (local, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let [local, offset] = [local, offset].map(|part| {
        ["z", "utc", "gmt"].iter().fold(part.trim(), |rest, zone| rest.trim_end_matches(zone)).trim()
    });
    let ahead = match offset.replace(':', "").split_at_checked(1) {
        None => 0.0,
        Some((sign, digits)) => {
            let number = f64::from(digits.parse::<u16>().ok()?);
            let minutes = if digits.len() <= 2 {
                60.0 * number
            } else {
                (number / 100.0).floor() * 60.0 + number % 100.0
            };
            // A range such as 09:00-17:00 is no time with a zone.
            (minutes <= 14.0 * 60.0).then_some(if sign == "-" { -minutes } else { minutes })?
        }
    };
    Some(clock(local, false)? - 60.0 * ahead)
}

/// The seconds in `1h 30m`, `9h30`, `PT1H30M` or `2 days 03:00:00`, in lower case.
fn duration(text: &str) -> Option<f64> {
    // In ISO 8601, an M before the T counts months.
    let iso =
        text.strip_prefix('p').filter(|rest| !rest.split('t').next().is_some_and(|days| days.contains('m')));
    let text = iso.map_or(text.to_owned(), |rest| rest.replace('t', ""));
    let mut rest = &*text;
    let mut seconds = 0.0;
    let mut last_unit = f64::INFINITY;
    while !rest.is_empty() {
        let Some(start) = rest.find(char::is_alphabetic) else {
            let minutes = || unsigned(rest).filter(|_| last_unit == 3600.0).map(|minutes| 60.0 * minutes);
            return Some(seconds + clock(rest, false).or_else(minutes)?);
        };
        let end = rest[start..].find(|c: char| !c.is_alphabetic()).map_or(rest.len(), |len| start + len);
        let &(_, unit) =
            UNITS.iter().find(|(names, unit)| names.contains(&&rest[start..end]) && *unit < last_unit)?;
        seconds += unit * unsigned(rest[..start].trim())?;
        last_unit = unit;
        rest = rest[end..].trim_start_matches([' ', ',', '+']);
    }
    last_unit.is_finite().then_some(seconds)
}

fn days(cell: &str, minutes_first: bool) -> Option<f64> {
    let text = cell.to_lowercase();
    let negative = || Some(-clock(text.strip_prefix('-')?, minutes_first)?);
    // With no seconds, 08:00-12:00 is more likely a range.
    let zoned = || zoned_clock(&text).filter(|_| !text.contains('-') || text.matches(':').count() > 2);
    let seconds = clock(&text, minutes_first).or_else(negative).or_else(zoned).or_else(|| duration(&text))?;
    Some(seconds / DAY_SECONDS)
}

pub(super) fn is_time(cell: &str) -> bool {
    days(cell, false).is_some()
}

/// Whether `12:30` means minutes and seconds here, as it does beside `1:02:03` and `45:10`, or beside `12:30.5`.
pub(super) fn has_minutes_first(column: &Column) -> bool {
    let short = || column.filled().filter(|cell| cell.matches(':').count() == 1);
    let has_long = column.filled().any(|cell| cell.matches(':').count() == 2);
    short().any(|cell| cell.ends_with(|c: char| c.is_ascii_digit()) && cell.contains(['.', ',']))
        || has_long && short().any(|cell| clock(cell, false).is_some_and(|seconds| seconds > DAY_SECONDS))
}

pub(super) fn read(column: &Column, minutes_first: bool) -> Result<Vec<Option<f64>>> {
    column.parsed(|cell| days(cell, minutes_first), "is no time, such as 13:45 or 1h 30m")
}

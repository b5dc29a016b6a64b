//! Reads a number as people write it: with a decimal point or comma, and perhaps thousands separators.

/// What a cell's text says, taken by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    /// It has one reading, and shows this much of how its file writes numbers.
    Certain(f64, Style),
    /// Like `1,234`, it has one mark, which may be either a decimal mark or a thousands separator.
    Ambiguous { mark: Marks, as_decimal: f64, as_thousands: f64 },
}

/// A set of the two marks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Marks(u8);

impl Marks {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const POINT: Self = Self(1);
    pub(crate) const COMMA: Self = Self(2);

    fn of(mark: char) -> Self {
        match mark {
            '.' => Self::POINT,
            ',' => Self::COMMA,
            _ => Self::NONE,
        }
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The marks that some cells have been seen to use in each role.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Style {
    pub decimal: Marks,
    pub thousands: Marks,
}

impl Style {
    pub(crate) fn with(self, other: Self) -> Self {
        Self { decimal: self.decimal.with(other.decimal), thousands: self.thousands.with(other.thousands) }
    }
}

/// The number in a cell, if it is one. NaN and the infinities count, so that they can be refused by name.
pub(crate) fn parse(cell: &str) -> Option<Number> {
    if let Some(rest) = cell.strip_prefix('−') {
        return if rest.contains('−') { None } else { parse(&format!("-{rest}")) };
    }
    let unsigned = cell.strip_prefix(['-', '+']).unwrap_or(cell);
    if let [ref whole @ .., mark @ (b'.' | b','), a, b, c] = *unsigned.as_bytes()
        && is_first_group(whole)
        && [a, b, c].iter().all(u8::is_ascii_digit)
    {
        let sign = if cell.starts_with('-') { -1.0 } else { 1.0 };
        let digits =
            whole.iter().chain(&[a, b, c]).fold(0.0, |sum, digit| sum * 10.0 + f64::from(digit - b'0'));
        let mark = Marks::of(mark.into());
        let as_thousands = sign * digits;
        return Some(Number::Ambiguous { mark, as_decimal: as_thousands / 1000.0, as_thousands });
    }
    if let Ok(value) = cell.parse() {
        let decimal = if cell.contains('.') { Marks::POINT } else { Marks::NONE };
        return Some(Number::Certain(value, Style { decimal, thousands: Marks::NONE }));
    }
    parse_local(&cell[..cell.len() - unsigned.len()], unsigned)
}

/// A number with a decimal comma or with groups of thousands.
fn parse_local(sign: &str, unsigned: &str) -> Option<Number> {
    // The decimal mark is the last mark, and occurs once.
    let last = unsigned.matches(['.', ',']).next_back().filter(|&mark| unsigned.matches(mark).count() == 1);
    let (whole, fraction) = last.and_then(|mark| unsigned.split_once(mark)).unwrap_or((unsigned, ""));
    let separator = whole.chars().find(|c| !c.is_ascii_digit());
    if let Some(separator) = separator {
        let mut groups = whole.split(separator).map(str::as_bytes);
        let grouped = ".,' ’\u{a0}\u{202f}".contains(separator)
            && groups.next().is_some_and(is_first_group)
            && groups.all(|group| group.len() == 3 && group.iter().all(u8::is_ascii_digit));
        if !grouped {
            return None;
        }
    }
    let digits: String = whole.chars().filter(char::is_ascii_digit).collect();
    let decimal = last.and_then(|mark| mark.chars().next()).map_or(Marks::NONE, Marks::of);
    let style = Style { decimal, thousands: separator.map_or(Marks::NONE, Marks::of) };
    Some(Number::Certain(format!("{sign}{digits}.{fraction}").parse().ok()?, style))
}

fn is_first_group(digits: &[u8]) -> bool {
    matches!(digits, [b'1'..=b'9', ..]) && digits.len() <= 3 && digits.iter().all(u8::is_ascii_digit)
}

/// Whether a cell is a usual way to say that a value is missing.
pub(crate) fn is_missing(cell: &str) -> bool {
    ["", "-", "?", "na", "n/a", "#n/a", "nan", "null"].iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// Whether a cell is neither a number nor missing.
pub(crate) fn is_word(cell: &str) -> bool {
    parse(cell).is_none() && !is_missing(cell)
}

/// 1 or 0, for a cell that says true or false.
pub(crate) fn truth(cell: &str) -> Option<f64> {
    ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word)).map(|value| value as f64)
}

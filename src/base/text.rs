//! Counts, lists and figures as nilgrad words them, for a front end that adds lines of its own.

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

/// Lists names in a message: the first few, and how many more there are.
pub(crate) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(SHOWN).map(|name| format!("\"{name}\"")).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A count with its noun, which takes an s unless there is one.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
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
    fn figures_keep_three_digits() {
        assert_eq!([0.012345, 1.2345, 12345.6, 0.0].map(figure), ["0.0123", "1.23", "12346", "0"]);
    }
}

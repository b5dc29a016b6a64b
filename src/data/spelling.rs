//! Tells which spellings are one name: of a class, a category, a folder or a key.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};
use unicode_normalization::UnicodeNormalization;

use super::messages::listed;
use super::tables::gaps;

/// Whether names that differ only in letter case are one class or category.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum LetterCase {
    /// `a` and `A` are two.
    Keep,
    /// `a` and `A` are one.
    Ignore,
}

/// A name without what never tells two apart: extra spaces, its Unicode form, a final full stop, and the `.0` that
/// a whole number gains in a column of floats.
pub(super) fn tidy(name: &str) -> String {
    let normal: String = if name.is_ascii() { name.to_owned() } else { name.nfkc().collect() };
    let spaced = Vec::from_iter(normal.split_whitespace()).join(" ");
    let sentence = spaced.strip_suffix(['.', '。']).filter(|rest| rest.contains(char::is_alphanumeric));
    let whole = spaced.strip_suffix(".0").filter(|rest| rest.parse::<i64>().is_ok());
    sentence.or(whole).unwrap_or(&spaced).trim_end().to_owned()
}

/// A tidy name in upper case, which makes ß and SS equal. `Na` is sodium also where `NA` is a gap.
fn caseless(tidy: &str) -> String {
    if tidy.eq_ignore_ascii_case("na") { tidy.to_owned() } else { tidy.to_uppercase() }
}

/// The words of a name such as `PassengerId` or `seg_train`, in lower case.
pub(super) fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for letter in name.chars() {
        if previous.is_lowercase() && letter.is_uppercase() || previous.is_numeric() != letter.is_numeric() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// Whether a word is in a list that has spaces between its entries, in any letter case.
pub(super) fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|entry| entry.eq_ignore_ascii_case(word))
}

/// Whether these spellings, which differ only in case, are plainly one word. Symbols and codes, such as `a`, `Co` or
/// `AaBb`, can mean something else in another case.
fn are_one_word(spellings: &[&str]) -> bool {
    let has_inner_capital =
        |word: &str| word.contains(char::is_lowercase) && word.chars().skip(1).any(char::is_uppercase);
    let is_odd = |name: &&&str| name.split(|c: char| !c.is_alphabetic()).any(has_inner_capital);
    let odd = spellings.iter().filter(is_odd).count();
    let name = spellings[0].to_lowercase();
    match name.chars().filter(|c| c.is_alphabetic()).count() {
        _ if gaps::is_gap(&name) || ["no", "ok"].contains(&&*name) => true,
        0..=2 => false,
        3..=4 => odd == 0,
        _ => odd <= 1,
    }
}

/// The different names among `cells`, sorted, each in its commonest spelling.
pub(super) fn distinct<'a>(
    cells: impl IntoIterator<Item = &'a str>,
    letter_case: Option<LetterCase>,
) -> Result<Vec<String>> {
    let mut counts = HashMap::<&str, usize>::new();
    cells.into_iter().for_each(|cell| *counts.entry(cell).or_default() += 1);
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for &spelling in counts.keys() {
        let name = tidy(spelling);
        let key = if letter_case == Some(LetterCase::Keep) { name } else { caseless(&name) };
        groups.entry(key).or_default().push(spelling);
    }
    let mut names = Vec::new();
    for spellings in groups.into_values() {
        let mut cases = Vec::from_iter(spellings.iter().map(|spelling| tidy(spelling)));
        cases.sort();
        cases.dedup();
        let cases = Vec::from_iter(cases.iter().map(String::as_str));
        if letter_case.is_none() && cases.len() > 1 && !are_one_word(&cases) {
            bail!(
                "{} differ only in letter case: give --letter-case ignore if they mean the same, or \
                 --letter-case keep if not",
                listed(cases)
            );
        }
        let commonest = spellings.into_iter().max_by_key(|&name| (counts[name], Reverse(name.len()), name));
        names.extend(commonest.map(|name| name.nfc().collect::<String>()));
    }
    names.sort();
    Ok(names)
}

/// For each key, the place of the one name that has it, or `None` if several do.
type Places = HashMap<String, Option<usize>>;

/// Finds a name in a list, by the closest of its spellings that only one entry has.
pub(super) struct Vocabulary<'a> {
    names: &'a [String],
    exact: HashMap<&'a str, usize>,
    /// By their tidy and their caseless forms. Most files never need these.
    loose: OnceCell<[Places; 2]>,
    has_case_twins: OnceCell<bool>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn new(names: &'a [String]) -> Self {
        let exact = names.iter().map(String::as_str).zip(0..).collect();
        Self { names, exact, loose: OnceCell::new(), has_case_twins: OnceCell::new() }
    }

    pub(super) fn find(&self, name: &str) -> Option<usize> {
        if let Some(&place) = self.exact.get(name) {
            return Some(place);
        }
        let [by_tidy, by_caseless] =
            self.loose.get_or_init(|| [self.places(tidy), self.places(|name| caseless(&tidy(name)))]);
        let name = tidy(name);
        if let Some(&place) = by_tidy.get(&name) {
            return place;
        }
        let place = (*by_caseless.get(&caseless(&name))?)?;
        // In a list with a and A, a B is not the b.
        let case_counts = *self.has_case_twins.get_or_init(|| by_caseless.len() < by_tidy.len());
        (!case_counts || are_one_word(&[&name, &self.names[place]])).then_some(place)
    }

    fn places(&self, key: impl Fn(&str) -> String) -> Places {
        let mut places = Places::new();
        for (place, name) in self.names.iter().enumerate() {
            places.entry(key(name)).and_modify(|found| *found = None).or_insert(Some(place));
        }
        places
    }
}

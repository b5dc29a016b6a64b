//! The template step that specialises the files in `shaders/`.
//!
//! `$NAME` is replaced by its value. Lines between `#if NAME`, `#else` and `#end` are kept or
//! dropped. Lines between `#for i in NAME` and `#end` are repeated, with `$i` counting from 0.

use std::collections::HashMap;

use super::numbers;

#[derive(Default)]
pub(in crate::backend::plan) struct Values(HashMap<&'static str, String>);

impl Values {
    pub fn text(&mut self, name: &'static str, value: impl ToString) -> &mut Self {
        self.0.insert(name, value.to_string());
        self
    }

    /// A `u32` literal.
    pub fn count(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.text(name, format!("{value}u"))
    }

    /// One that [may follow from a length](numbers).
    pub fn size(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.text(name, numbers::size(value))
    }

    pub fn expand(&mut self, template: &'static str) -> String {
        let mut out = String::new();
        self.block(&template.lines().collect::<Vec<_>>(), &mut out);
        out
    }

    fn get(&self, name: &str) -> &str {
        self.0.get(name).unwrap_or_else(|| panic!("the template's ${name} has no value"))
    }

    fn block(&mut self, mut lines: &[&'static str], out: &mut String) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#if", name] => {
                    let (yes, no) = split_block(&mut lines);
                    self.block(if self.get(name) == "true" { yes } else { no }, out);
                }
                ["#for", counter, "in", count] => {
                    let (body, _) = split_block(&mut lines);
                    let count = count.parse().or_else(|_| self.get(count).trim_end_matches('u').parse());
                    for turn in 0..count.expect("a loop's count is a number") {
                        self.text(counter, turn as usize).block(body, out);
                    }
                }
                _ => self.line(line, out),
            }
        }
    }

    fn line(&self, line: &str, out: &mut String) {
        let indent = format!("\n{}", &line[..line.len() - line.trim_start().len()]);
        let mut parts = line.split('$');
        out.push_str(parts.next().unwrap_or_default());
        for part in parts {
            // A counter is one small letter; any other name is in capitals.
            let len = match part.find(|c: char| !c.is_ascii_uppercase() && c != '_') {
                Some(0) => 1,
                found => found.unwrap_or(part.len()),
            };
            let value = self.get(&part[..len]);
            let in_comment = line.trim_start().starts_with("//");
            out.push_str(&if in_comment {
                value.trim_end_matches('u').to_owned()
            } else {
                value.replace('\n', &indent)
            });
            out.push_str(&part[len..]);
        }
        out.push('\n');
    }
}

/// Takes the lines up to the matching `#end`, split at the matching `#else`.
fn split_block<'a>(lines: &mut &'a [&'static str]) -> (&'a [&'static str], &'a [&'static str]) {
    let all = *lines;
    let mut depth = 0;
    let mut otherwise = None;
    for (number, line) in all.iter().enumerate() {
        match line.split_whitespace().next() {
            Some("#if" | "#for") => depth += 1,
            Some("#else") if depth == 0 => otherwise = Some(number),
            Some("#end") if depth > 0 => depth -= 1,
            Some("#end") => {
                *lines = &all[number + 1..];
                return otherwise.map_or((&all[..number], &[]), |at| (&all[..at], &all[at + 1..number]));
            }
            _ => {}
        }
    }
    panic!("a template's block has no #end")
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Puts `prefix` before each use of a name that `source` declares outside its functions.
pub(super) fn with_prefix(source: &str, prefix: &str) -> String {
    let declared: std::collections::HashSet<&str> = source
        .lines()
        .filter(|line| !line.starts_with([' ', '/']))
        .filter_map(|line| {
            ["fn ", "const ", "struct ", "alias ", "<private> ", "read> ", ") var "]
                .iter()
                .find_map(|word| line.split_once(word))
        })
        .filter_map(|(_, rest)| rest.split(|c| !is_word(c)).next())
        .collect();
    renamed(source, |word| declared.contains(word).then(|| format!("{prefix}{word}")))
}

/// Replaces the words for which there is a `new` one, except in comments.
pub(crate) fn renamed(source: &str, new: impl Fn(&str) -> Option<String>) -> String {
    let rename = |piece: &str| {
        let word = piece.trim_end_matches(|c| !is_word(c));
        new(word).map_or(piece.to_owned(), |name| name + &piece[word.len()..])
    };
    let line = |line: &str| match line.trim_start().starts_with("//") {
        true => line.to_owned(),
        false => line.split_inclusive(|c| !is_word(c)).map(rename).collect(),
    };
    source.split_inclusive('\n').map(line).collect()
}

//! Pairs a table of targets with the table of inputs, by a key that both have.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::column::{Column, NameIndex, Role};
use super::identifiers::{Identity, Naming, has_fractions};
use super::table::Table;
use crate::base::text::counted;
use crate::data::messages::listed;
use crate::data::spelling::{Vocabulary, tidy};

/// A column of each table, which may say what a row is about.
struct KeyColumns<'a> {
    input: &'a Column,
    target: &'a Column,
    input_keys: Vec<String>,
    target_keys: Vec<String>,
}

/// A cell as a key. A spreadsheet saves 007 as 7, and pandas 7 as 7.0.
fn key(cell: &str) -> String {
    let text = tidy(cell);
    match (text.parse::<i128>(), text.parse::<f64>()) {
        (Ok(whole), _) => whole.to_string(),
        (_, Ok(number)) if text.contains('.') => number.to_string(),
        _ => text,
    }
}

fn are_distinct(keys: &[String]) -> bool {
    HashSet::<_>::from_iter(keys).len() == keys.len()
}

/// Whether a column's name, or its lack of one, says that it identifies something.
fn is_called_key(column: &Column) -> bool {
    column.role == Role::Key
        || matches!(Naming::of(column), Naming::Id | Naming::Numbering) && !has_fractions(column)
}

impl<'a> KeyColumns<'a> {
    fn new(input: &'a Column, target: &'a Column) -> Self {
        let [input_keys, target_keys] = [input, target].map(|column| column.cells().map(key).collect());
        Self { input, target, input_keys, target_keys }
    }

    /// The rows of the inputs whose key the targets have.
    fn found(&self) -> usize {
        let known = HashSet::<_>::from_iter(&self.target_keys);
        self.input_keys.iter().filter(|key| known.contains(key)).count()
    }

    fn overlaps(&self) -> bool {
        2 * self.found() > self.input_keys.len().min(self.target_keys.len())
    }

    /// For columns that share no name. A table whose index was made afresh shares nothing but its order.
    fn fits_by_values(&self) -> bool {
        let is_fresh = |keys: &[String]| {
            [0, 1].iter().any(|&first| keys.iter().zip(first..).all(|(key, row)| *key == format!("{row}")))
        };
        let is_renumbered = self.input_keys.len() == self.target_keys.len()
            && (is_fresh(&self.input_keys) || is_fresh(&self.target_keys));
        are_distinct(&self.input_keys)
            && are_distinct(&self.target_keys)
            && (self.found() == self.input_keys.len() || self.overlaps() && !is_renumbered)
    }
}

/// The columns of one name in both tables that are no targets. If the table of targets has nothing else, it holds
/// new values for the inputs' columns, and only an ID is a key.
fn named_links<'a>(inputs: &'a Table, targets: &'a Table, wanted: &NameIndex) -> Vec<KeyColumns<'a>> {
    if !inputs.has_header() || !targets.has_header() {
        return Vec::new();
    }
    let columns = Vec::from_iter(inputs.all_columns().filter(|column| column.role != Role::Key));
    let names = NameIndex::new(columns.iter().map(|column| column.name()));
    let others = targets.columns().iter().filter(|column| wanted.find(column.name()).is_none());
    let mut pairs =
        Vec::from_iter(others.filter_map(|target| Some((columns[names.find(target.name())?], target))));
    let has_more = pairs.len() < targets.columns().len();
    pairs.retain(|(_, target)| has_more || targets.columns().len() > 1 && is_called_key(target));
    let links = pairs.into_iter().map(|(input, target)| KeyColumns::new(input, target));
    links.filter(|link| is_called_key(link.target) || link.target.has_words() || link.overlaps()).collect()
}

/// An index with no name, IDs under two names, or first columns that hold the same values in another order.
fn unnamed_link<'a>(inputs: &'a Table, targets: &'a Table, wanted: &NameIndex) -> Option<KeyColumns<'a>> {
    let candidates = |table: &'a Table| {
        let is_first = |column: &Column| column.position() == 1 && !has_fractions(column);
        table.all_columns().filter(move |column| is_called_key(column) || is_first(column))
    };
    let is_spare = |column: &&Column| {
        column.role == Role::Key || targets.columns().len() > 1 && wanted.find(column.name()).is_none()
    };
    let is_key = |link: &KeyColumns| {
        let is_shuffled = link.input_keys != link.target_keys && link.found() == link.input_keys.len();
        let is_called = is_called_key(link.input) && is_called_key(link.target);
        let has_new_values = inputs.has_header() && inputs.names() == targets.names();
        link.fits_by_values() && (is_called || is_shuffled && !has_new_values && link.input_keys.len() > 2)
    };
    let pairs = candidates(targets)
        .filter(is_spare)
        .flat_map(|target| candidates(inputs).map(move |input| KeyColumns::new(input, target)));
    // An index that is in order in both tables says less than an ID that is not.
    pairs.filter(is_key).min_by_key(|link| link.input_keys == link.target_keys)
}

/// Each row's key, which has a part from each link.
fn whole_keys(links: &[&KeyColumns], side: impl for<'l> Fn(&'l KeyColumns) -> &'l [String]) -> Vec<String> {
    let key = |row: usize| Vec::from_iter(links.iter().map(|link| &*side(link)[row])).join(", ");
    (0..side(links[0]).len()).map(key).collect()
}

/// For each row of the inputs, its row of the targets. `None` if they are in the same order.
fn matching_rows(links: &[&KeyColumns], targets: &Table) -> Result<Option<Vec<usize>>> {
    let input_keys = whole_keys(links, |link| &link.input_keys);
    let target_keys = whole_keys(links, |link| &link.target_keys);
    if input_keys == target_keys {
        return Ok(None);
    }
    let source = targets.source();
    let name = listed(links.iter().map(|link| link.target.name()));
    let advice = format!("to pair the rows by their order, remove {name} from this table");
    let cells = Vec::from_iter(targets.columns().iter().map(|column| Vec::from_iter(column.cells())));
    let mut first_rows = HashMap::new();
    for (row, key) in target_keys.iter().enumerate() {
        let first = *first_rows.entry(key).or_insert(row);
        if cells.iter().any(|column| column[first] != column[row]) {
            let cause = format!(
                "is on several rows that differ, so the targets cannot be joined by {name}; {advice}"
            );
            bail!(links[0].target.fault(row, key, cause));
        }
    }
    let vocabulary = Vocabulary::new(&target_keys);
    let rows = Vec::from_iter(input_keys.iter().map(|key| vocabulary.find(key).filter(|_| !key.is_empty())));
    let lost =
        Vec::from_iter(input_keys.iter().zip(&rows).filter(|(_, row)| row.is_none()).map(|(key, _)| key));
    if !lost.is_empty() {
        bail!(
            "{source}: its {name} lacks {} of the inputs, such as {}: add them, if need be with an empty target; or, \
             {advice}",
            counted(lost.len(), "row"),
            listed(lost.iter().take(5)),
        );
    }
    source.notice(format_args!("its rows are matched to the inputs by {name}"));
    Ok(Some(rows.into_iter().flatten().collect()))
}

/// Puts the rows of the `targets` in the order of the `inputs`, and takes the keys out of them. The columns that are
/// `wanted` as targets are never keys.
pub(crate) fn align(inputs: &mut Table, targets: &mut Table, wanted: &[String]) -> Result<()> {
    let wanted = NameIndex::new(wanted.iter().map(String::as_str));
    let named = named_links(inputs, targets, &wanted);
    let mut links = Vec::from_iter(&named);
    let is_whole_key = |link: &&KeyColumns| is_called_key(link.target) && are_distinct(&link.target_keys);
    if let Some(id) = named.iter().filter(is_whole_key).min_by_key(|link| link.input_keys == link.target_keys)
    {
        links = vec![id];
    }
    let is_settled = !links.is_empty() && are_distinct(&whole_keys(&links, |link| &link.target_keys));
    let unnamed = if is_settled { None } else { unnamed_link(inputs, targets, &wanted) };
    if let Some(link) =
        unnamed.as_ref().filter(|link| links.is_empty() || link.input_keys != link.target_keys)
    {
        links = vec![link];
    }
    let rows = if links.is_empty() { None } else { matching_rows(&links, targets)? };
    let input_keys =
        Vec::from_iter(links.iter().filter(|_| links.len() == 1).map(|link| link.input.position()));
    let target_keys = Vec::from_iter(named.iter().chain(&unnamed).map(|link| link.target.position()));

    rows.iter().for_each(|rows| targets.keep_rows(rows));
    targets.set_aside(|column| target_keys.contains(&column.position()));
    let has_other_inputs = inputs.columns().len() > 1;
    for column in inputs.columns_mut() {
        let is_copy = |target: &Column| {
            let is_target = targets.columns().len() == 1 || wanted.find(target.name()).is_some();
            is_target && target.name() == column.name() && target.cells().eq(column.cells())
        };
        if input_keys.contains(&column.position()) {
            column.role = Role::Key;
        } else if has_other_inputs && targets.columns().iter().any(is_copy) {
            column.role = Role::Target;
        }
    }
    // A table that is its own target is to be reproduced whole.
    let is_left_out = |column: &Column| column.role == Role::Target || Identity::of(column) == Identity::Row;
    if inputs.columns().iter().all(is_left_out) {
        let copies = inputs.columns_mut().iter_mut().filter(|column| column.role == Role::Target);
        copies.for_each(|column| column.role = Role::Data);
    }
    Ok(())
}

/// Takes the IDs out of a table of targets, unless they are `wanted`.
pub(crate) fn drop_ids(targets: &mut Table, wanted: &[String]) {
    let wanted = NameIndex::new(wanted.iter().map(String::as_str));
    let is_id =
        |column: &Column| wanted.find(column.name()).is_none() && Identity::of(column) == Identity::Row;
    if !targets.columns().iter().all(is_id) {
        for column in targets.columns().iter().filter(|column| is_id(column)) {
            column.notice("left out of the targets, since it identifies the rows");
        }
        targets.set_aside(is_id);
    }
}

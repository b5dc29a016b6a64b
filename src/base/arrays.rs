//! Arrays under names, for a model with several inputs or outputs.

use crate::base::text::quoted;
use crate::base::{Array, Error, Result};

/// Arrays under the names of a model's inputs, or of its outputs.
///
/// An array that is converted with `into` has the empty name, which stands for a model's only input or output.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arrays(Vec<(String, Array)>);

impl Arrays {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// These and one more, which replaces any of the same name.
    pub fn with(mut self, name: impl Into<String>, array: Array) -> Self {
        let name = name.into();
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, old)) => *old = array,
            None => self.0.push((name, array)),
        }
        self
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.iter().find(|(known, _)| *known == name).map(|(_, array)| array)
    }

    /// Each array with its name, in the order in which they were given.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.0.iter().map(|(name, array)| (&name[..], array))
    }
}

impl From<Array> for Arrays {
    fn from(array: Array) -> Self {
        Self::new().with("", array)
    }
}

impl From<&Array> for Arrays {
    fn from(array: &Array) -> Self {
        array.clone().into()
    }
}

impl IntoIterator for Arrays {
    type Item = (String, Array);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<S: Into<String>> FromIterator<(S, Array)> for Arrays {
    fn from_iter<I: IntoIterator<Item = (S, Array)>>(pairs: I) -> Self {
        pairs.into_iter().fold(Self::new(), |all, (name, array)| all.with(name, array))
    }
}

impl Arrays {
    /// The array for each of a model's `names`, where there is one. `noun` says what they are the names of.
    pub(crate) fn matched(&self, names: &[&str], noun: &str) -> Result<Vec<Option<Array>>> {
        let mut found = vec![None; names.len()];
        for (name, array) in self.iter() {
            let place = names
                .iter()
                .position(|&known| known == name)
                .or((name.is_empty() && names.len() == 1).then_some(0));
            let place = place.ok_or_else(|| match name {
                "" => Error::Data(format!(
                    "the model has the {noun}s {}; say which each array is for",
                    quoted(names.iter().copied())
                )),
                _ => Error::Data(format!(
                    "the model has no {noun} \"{name}\"; it has {}",
                    quoted(names.iter().copied())
                )),
            })?;
            if found[place].replace(array.clone()).is_some() {
                return Err(Error::Data(format!("there are two arrays for the {noun} \"{}\"", names[place])));
            }
        }
        Ok(found)
    }

    /// The rows with these numbers, of each array whose name `has_rows`. The others stay whole.
    pub(crate) fn select_rows(&self, rows: &[usize], has_rows: impl Fn(&str) -> bool) -> Result<Self> {
        let select = |(name, array): (&str, &Array)| {
            Ok((name.to_owned(), if has_rows(name) { array.select_rows(rows)? } else { array.clone() }))
        };
        self.iter().map(select).collect()
    }

    /// One array, with something in it, for each of the inputs of these names.
    pub(crate) fn for_inputs(&self, names: &[&str]) -> Result<Vec<Array>> {
        let present = |(array, name): (Option<Array>, &&str)| match array {
            None => Err(Error::Data(format!(
                "the input \"{name}\" is missing; the model takes {}",
                quoted(names.iter().copied())
            ))),
            Some(array) if array.values().is_empty() => {
                let what = titled("the input", name, names.len());
                Err(Error::Data(format!("{what} is empty: its shape is {:?}", array.shape())))
            }
            Some(array) => Ok(array),
        };
        self.matched(names, "input")?.into_iter().zip(names).map(present).collect()
    }
}

/// What a message calls one of `count` things: by its name too, unless it is the only one.
pub(crate) fn titled(what: &str, name: &str, count: usize) -> String {
    if count == 1 { what.to_owned() } else { format!("{what} \"{name}\"") }
}

//! One node as its operator sees it: its inputs and attributes.

use super::proto::{AttributeProto, GraphProto, NodeProto};
use super::rows::USES_BATCH_SIZE;
use super::value::{Element, Fault, Lowered, OnnxValue, require};
use crate::base::limits::{MAX_ELEMENTS, MAX_RANK};

/// What to do about a shape that depends on the data.
pub(crate) const STATIC_SHAPES: &str =
    "a shape may follow the inputs' shapes but not their values, so pad to a fixed length and mask";

#[derive(Clone)]
pub(crate) struct Call<'a> {
    pub node: &'a NodeProto,
    /// The node's place among the model's nodes, with its functions inlined. One in a subgraph has none.
    pub number: Option<usize>,
    pub opset: i64,
    pub inputs: Vec<Option<OnnxValue>>,
}

impl Call<'_> {
    pub fn optional(&self, input: usize) -> Option<&OnnxValue> {
        self.inputs.get(input)?.as_ref()
    }

    pub fn input(&self, input: usize) -> Lowered<&OnnxValue> {
        self.optional(input).ok_or_else(|| Fault::Invalid(format!("its input {input} is missing")))
    }

    /// Whether the output of this number has a name.
    pub fn gives(&self, output: usize) -> bool {
        self.node.output.get(output).is_some_and(|name| !name.is_empty())
    }

    /// The axis of input 0 that the attribute "axis" names.
    pub fn axis(&self, default: i64) -> Lowered<usize> {
        self.input(0)?.axis(self.int("axis")?.unwrap_or(default))
    }

    /// An attribute that is a positive count.
    pub fn count(&self, name: &str) -> Lowered<Option<usize>> {
        let positive =
            |value: i64| usize::try_from(value).ok().filter(|count| (1..=MAX_ELEMENTS).contains(count));
        let wrong = |value| Fault::Invalid(format!("its attribute \"{name}\" cannot be {value}"));
        self.int(name)?.map(|value| positive(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn required_count(&self, name: &str) -> Lowered<usize> {
        self.count(name)?.ok_or_else(|| Fault::Invalid(format!("its attribute \"{name}\" is missing")))
    }

    /// An attribute that is one of `choices`, by default the first.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Lowered<&'static str> {
        let Some(given) = self.text(name)? else { return Ok(choices[0]) };
        let unknown = || format!("its {name}, \"{given}\", is not supported; use {}", choices.join(", "));
        Ok(choices.iter().find(|choice| **choice == given).ok_or_else(unknown)?)
    }

    pub fn graph(&self, name: &str) -> Lowered<&GraphProto> {
        let found =
            self.attribute(name, AttributeProto::GRAPH, "a graph")?.and_then(|found| found.g.as_deref());
        found.ok_or_else(|| Fault::Invalid(format!("its attribute \"{name}\" is missing")))
    }

    /// Every input, of which there must be at least one.
    pub fn operands(&self) -> Lowered<Vec<OnnxValue>> {
        (0..self.inputs.len().max(1)).map(|input| self.input(input).cloned()).collect()
    }

    /// An input that has to be constant integers, which may depend on the batch size.
    pub fn indices(&self, input: usize) -> Lowered<&[Element]> {
        let value = self.input(input)?;
        let elements = value.known().filter(|_| !value.element_type.is_float()).ok_or_else(|| {
            format!(
                "its input \"{}\" must be integers that are known at import; {STATIC_SHAPES}",
                self.node.input.get(input).map_or("", String::as_str)
            )
        })?;
        if value.places.is_empty() { Ok(elements) } else { Err(USES_BATCH_SIZE) }
    }

    /// Like [`Self::indices`], for a list with at most one entry for each axis.
    pub fn per_axis(&self, input: usize) -> Lowered<&[Element]> {
        let elements = self.indices(input)?;
        require(elements.len() <= MAX_RANK, || {
            format!("it lists {} axes; the limit is {MAX_RANK}", elements.len())
        })?;
        Ok(elements)
    }

    /// An optional input of constant integers that are the same for every batch size.
    pub fn integers(&self, input: usize) -> Lowered<Option<Vec<i64>>> {
        let plain = |e: &Element| if e.follows_batch() { Err(USES_BATCH_SIZE) } else { Ok(e.value as i64) };
        self.optional(input).map(|_| self.indices(input)?.iter().map(plain).collect()).transpose()
    }

    /// Like [`Self::integers`], for a single one.
    pub fn integer(&self, input: usize) -> Lowered<Option<i64>> {
        match self.integers(input)?.as_deref() {
            None => Ok(None),
            Some(&[one]) => Ok(Some(one)),
            Some(_) => Err(Fault::Invalid(format!("its input {input} must be one integer"))),
        }
    }

    /// The axes, which were an attribute before they became input 1.
    pub fn axes(&self) -> Lowered<Option<Vec<i64>>> {
        self.optional(1).map(|_| self.per_axis(1)).transpose()?;
        Ok(self.integers(1)?.or(self.ints("axes")?.map(<[i64]>::to_vec)))
    }

    pub fn attribute(&self, name: &str, r#type: i32, what: &str) -> Lowered<Option<&AttributeProto>> {
        let found = self.node.attribute.iter().find(|attribute| attribute.name == name);
        require(found.is_none_or(|attribute| attribute.r#type == r#type), || {
            format!("its attribute \"{name}\" must be {what}")
        })?;
        Ok(found)
    }

    pub fn int(&self, name: &str) -> Lowered<Option<i64>> {
        Ok(self.attribute(name, AttributeProto::INT, "an integer")?.map(AttributeProto::i))
    }

    pub fn required_int(&self, name: &str) -> Lowered<i64> {
        self.int(name)?.ok_or_else(|| Fault::Invalid(format!("its attribute \"{name}\" is missing")))
    }

    pub fn flag(&self, name: &str, default: bool) -> Lowered<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn ints(&self, name: &str) -> Lowered<Option<&[i64]>> {
        Ok(self.attribute(name, AttributeProto::INTS, "a list of integers")?.map(|found| &found.ints[..]))
    }

    pub fn float(&self, name: &str, default: f64) -> Lowered<f64> {
        let value = self.attribute(name, AttributeProto::FLOAT, "a float")?.map_or(default, |a| a.f().into());
        require(value.is_finite(), || format!("its attribute \"{name}\" is {value}"))?;
        Ok(value)
    }

    pub fn text(&self, name: &str) -> Lowered<Option<String>> {
        let found = self.attribute(name, AttributeProto::STRING, "a string")?;
        Ok(found.map(|found| String::from_utf8_lossy(found.s.as_deref().unwrap_or_default()).into_owned()))
    }
}

//! What the importer knows about one ONNX tensor.

use std::sync::{Arc, OnceLock};

use super::tensor::Type;
use crate::base::Error;
use crate::graph::NodeId;

/// One element of a constant. An `f64` holds every integer that can be a length, exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Element {
    pub value: f64,
    pub origin: Origin,
}

/// How an element depends on the batch size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    Fixed,
    BatchMultiple,
    Batch,
}

impl Element {
    pub fn plain(value: f64) -> Self {
        Self { value, origin: Origin::Fixed }
    }

    /// Whether it was computed from the batch size, and so must not reach a graph for one row.
    pub fn follows_batch(&self) -> bool {
        self.origin != Origin::Fixed
    }
}

#[derive(Debug)]
pub(crate) struct Known {
    pub elements: Vec<Element>,
    /// Its node, once the graph has needed it.
    pub node: OnceLock<NodeId>,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Node(NodeId),
    /// The float initializer of this number. Each use decides between a parameter and a constant copy.
    Initializer(usize),
    Known(Arc<Known>),
    /// No tensor, but a list of them.
    Sequence(Arc<[OnnxValue]>),
    Counting(Arc<Counting>),
}

/// Integers that were computed from the numbers of the rows, as `x[arange(n), i]` needs them.
#[derive(Debug)]
pub(crate) struct Counting {
    /// The values in the first row.
    pub first: OnnxValue,
    /// How much greater they are in each next row, where that is known.
    pub step: Option<OnnxValue>,
}

/// Where the batch lies in a tensor: the full length of `axis` is outer × batch × `inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub axis: usize,
    pub inner: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct OnnxValue {
    pub source: Source,
    pub element_type: Type,
    /// The shape for a batch of one row.
    pub shape: Vec<usize>,
    /// Where the batch lies, if the tensor has one. Only a batch of 1 can have several places: a
    /// reshape then leaves open which neighbouring axis took it, until later operations rule some out.
    pub places: Vec<Place>,
}

impl OnnxValue {
    pub fn constant(element_type: Type, shape: Vec<usize>, elements: Vec<Element>) -> Self {
        let source = Source::Known(Arc::new(Known { elements, node: OnceLock::new() }));
        Self { source, element_type, shape, places: Vec::new() }
    }

    pub fn scalar(element_type: Type, value: f64) -> Self {
        Self::constant(element_type, Vec::new(), vec![Element::plain(value)])
    }

    /// Values that are the same for every batch size.
    pub fn plain(element_type: Type, shape: Vec<usize>, values: impl IntoIterator<Item = f64>) -> Self {
        Self::constant(element_type, shape, values.into_iter().map(Element::plain).collect())
    }

    pub fn counting(first: Self, step: Option<Self>) -> Self {
        Self { source: Source::Counting(Arc::new(Counting { first: first.clone(), step })), ..first }
    }

    pub fn of_type(self, element_type: Type) -> Self {
        Self { element_type, ..self }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The elements, if they are known at import.
    pub fn known(&self) -> Option<&[Element]> {
        match &self.source {
            Source::Known(known) => Some(&known.elements),
            _ => None,
        }
    }

    /// Resolves an axis that may count from the end.
    pub fn axis(&self, axis: i64) -> Lowered<usize> {
        resolve(axis, self.rank())
            .ok_or_else(|| Fault::Invalid(format!("a tensor of rank {} has no axis {axis}", self.rank())))
    }
}

/// An index below `len`, from one that may count from the end.
pub(crate) fn resolve(index: i64, len: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&index| index < len)
}

/// Why a node could not be lowered. The texts leave out the node's name.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The node makes no sense, or not with this batch size.
    Invalid(String),
    /// The node can't be applied to each row alone.
    MixesRows(&'static str),
    /// An error that is complete as it stands.
    Other(Error),
}

pub(crate) type Lowered<T = OnnxValue> = Result<T, Fault>;

impl Fault {
    pub fn at(self, node: &str) -> Error {
        match self {
            Self::Invalid(why) => Error::Model(format!("node \"{node}\": {why}")),
            Self::MixesRows(why) => Error::Model(format!("node \"{node}\" {why}")),
            Self::Other(error) => error,
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<String> for Fault {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

pub(crate) fn require(holds: bool, why: impl FnOnce() -> String) -> Lowered<()> {
    if holds { Ok(()) } else { Err(Fault::Invalid(why())) }
}

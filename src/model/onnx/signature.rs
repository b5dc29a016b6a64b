//! The inputs as a file declares them, and how their open lengths are filled in.

use std::collections::{BTreeMap, BTreeSet};

use super::proto::ValueInfo;
use super::tensor::Type;
use crate::base::limits::MAX_ELEMENTS;
use crate::base::text::quoted;
use crate::base::{Array, Error, Result};

/// Symbolic lengths by name.
pub(crate) type Lengths = BTreeMap<String, usize>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Length {
    Fixed(usize),
    /// One that the file leaves unnamed is called after its input and axis, as in `x.1`.
    Open(String),
}

#[derive(Clone, Debug)]
pub(crate) struct DeclaredInput {
    pub name: String,
    pub element_type: Type,
    pub dims: Vec<Length>,
}

#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub inputs: Vec<DeclaredInput>,
    /// The input whose first axis is the batch.
    pub leader: usize,
}

impl Length {
    fn symbol(&self) -> Option<&String> {
        if let Self::Open(name) = self { Some(name) } else { None }
    }
}

impl DeclaredInput {
    fn new(info: &ValueInfo) -> Result<Self> {
        let refuse = |why: &str| Error::Model(format!("the input \"{}\" {why}", info.name));
        let tensor = info.r#type.as_ref().and_then(|r#type| r#type.tensor_type.as_ref());
        let element_type = tensor.and_then(|tensor| Type::numbered(tensor.elem_type.into()));
        let element_type =
            element_type.ok_or_else(|| refuse("is not a tensor of floats, integers or truth values"))?;
        let shape = tensor.and_then(|tensor| tensor.shape.as_ref()).ok_or_else(|| refuse("has no shape"))?;
        let mut dims = Vec::new();
        for (axis, dim) in shape.dim.iter().enumerate() {
            let name = dim.dim_param.clone().filter(|name| !name.is_empty() && name != "?");
            dims.push(match dim.dim_value.and_then(|len| usize::try_from(len).ok()) {
                Some(len @ 1..=MAX_ELEMENTS) => Length::Fixed(len),
                Some(1..) => return Err(refuse(&format!("has an axis beyond the limit of {MAX_ELEMENTS}"))),
                _ => Length::Open(name.unwrap_or_else(|| format!("{}.{axis}", info.name))),
            });
        }
        Ok(Self { name: info.name.clone(), element_type, dims })
    }

    /// Whether an axis after the first is open.
    pub fn has_lengths(&self) -> bool {
        self.dims.iter().skip(1).any(|len| len.symbol().is_some())
    }

    /// The shape as the file has it, such as `[batch, 3, height, width]`.
    pub fn describe(&self) -> String {
        let text = |len: &Length| match len {
            Length::Fixed(len) => len.to_string(),
            Length::Open(name) => name.clone(),
        };
        format!("[{}]", Vec::from_iter(self.dims.iter().map(text)).join(", "))
    }
}

impl Signature {
    pub fn new<'a>(infos: impl Iterator<Item = &'a ValueInfo>) -> Result<Self> {
        let inputs: Vec<DeclaredInput> = infos.map(DeclaredInput::new).collect::<Result<_>>()?;
        let first = inputs.first().ok_or_else(|| Error::Model("the model has no input".to_owned()))?;
        let open = inputs.iter().position(|input| matches!(input.dims[..], [Length::Open(_), ..]));
        let leader = open.or(inputs.iter().position(|input| !input.dims.is_empty())).ok_or_else(|| {
            Error::Model(format!("the input \"{}\" is a scalar, so it has no batch axis", first.name))
        })?;
        Ok(Self { inputs, leader })
    }

    fn batch(&self) -> &Length {
        &self.inputs[self.leader].dims[0]
    }

    /// The batch size that is written into the file.
    pub fn baked_batch(&self) -> Option<usize> {
        if let Length::Fixed(rows) = self.batch() { Some(*rows) } else { None }
    }

    /// The names of the open lengths. One that stands only on first axes is taken for the batch, since
    /// exporters give that a name for each input.
    pub fn symbols(&self) -> impl Iterator<Item = &String> {
        self.inputs.iter().flat_map(|input| input.dims.iter().skip(1)).filter_map(Length::symbol)
    }

    /// Refuses a name that is none of the open lengths, or that is the batch's.
    pub fn require_settable(&self, name: &str) -> Result<()> {
        let all = self.inputs.iter().flat_map(|input| &input.dims).filter(|&len| len != self.batch());
        let open = BTreeSet::from_iter(all.filter_map(Length::symbol).map(String::as_str));
        Err(Error::Options(match self.batch().symbol() {
            _ if open.contains(name) => return Ok(()),
            Some(batch) if batch == name => {
                format!("\"{name}\" is the model's batch size, which is set apart")
            }
            _ if open.is_empty() => format!("the model has no length \"{name}\": its file fixes them all"),
            _ => format!("the model has no length \"{name}\"; its open ones are {}", quoted(open)),
        }))
    }

    pub fn names(&self) -> Vec<&str> {
        self.inputs.iter().map(|input| &*input.name).collect()
    }

    /// The inputs' shapes for a batch of `rows`.
    pub fn shapes(&self, rows: usize, lengths: &Lengths) -> Vec<Vec<usize>> {
        let len = |(axis, len): (usize, &Length)| match len {
            _ if len == self.batch() && (axis == 0 || len.symbol().is_some()) => rows,
            Length::Fixed(len) => *len,
            Length::Open(name) => lengths.get(name).copied().unwrap_or(rows),
        };
        self.inputs.iter().map(|input| input.dims.iter().enumerate().map(len).collect()).collect()
    }

    /// The shapes that these arrays stand for. Where the file fixes a row's shape, an array may have it flattened.
    pub fn shapes_of(&self, arrays: &[Array]) -> Result<Vec<Vec<usize>>> {
        let rows = arrays[self.leader].rows();
        let shape = |(input, array): (&DeclaredInput, &Array)| {
            let found = array.shape();
            let agrees =
                |(len, found): (&Length, &usize)| len.symbol().is_some() || *len == Length::Fixed(*found);
            let fits = found.len() == input.dims.len() && input.dims.iter().zip(found).skip(1).all(agrees);
            if input.has_lengths() && !fits {
                let name = &input.name;
                let needed = input.describe();
                return Err(Error::Data(format!(
                    "the input \"{name}\" has shape {found:?}, but {needed} is needed"
                )));
            }
            let len = |(axis, len): (usize, &Length)| match len {
                Length::Fixed(_) if axis == 0 && len == self.batch() && array.rows() == rows => rows,
                Length::Fixed(len) => *len,
                Length::Open(_) => found.get(axis).copied().unwrap_or(1),
            };
            Ok(input.dims.iter().enumerate().map(len).collect())
        };
        self.inputs.iter().zip(arrays).map(shape).collect()
    }

    /// The open lengths that these shapes have, the batch apart.
    pub fn lengths_in(&self, shapes: &[Vec<usize>]) -> Lengths {
        let has_rows = self.with_rows(shapes, false);
        let all = self.inputs.iter().zip(shapes).zip(has_rows);
        let all =
            all.flat_map(|((input, shape), has_rows)| input.dims.iter().zip(shape).skip(has_rows.into()));
        all.filter_map(|(len, &found)| Some((len.symbol()?.clone(), found))).collect()
    }

    /// Which inputs can have a row for each example. `strictly`, only those that the file declares so.
    pub fn with_rows(&self, shapes: &[Vec<usize>], strictly: bool) -> Vec<bool> {
        let has_rows = |(number, input): (usize, &DeclaredInput)| {
            let is_alike = match (input.dims.first(), self.batch()) {
                (Some(Length::Open(leading)), Length::Open(batch)) => {
                    leading == batch || !strictly && !self.symbols().any(|symbol| symbol == leading)
                }
                (Some(Length::Fixed(_)), Length::Fixed(_)) => !strictly || number == self.leader,
                _ => false,
            };
            is_alike && shapes[number][0] == shapes[self.leader][0]
        };
        self.inputs.iter().enumerate().map(has_rows).collect()
    }

    /// Says so if the shapes give one symbol two lengths.
    pub fn disagreement(&self, shapes: &[Vec<usize>]) -> Option<String> {
        let mut seen = BTreeMap::new();
        for (input, shape) in self.inputs.iter().zip(shapes) {
            for (symbol, &len) in
                input.dims.iter().zip(shape).filter_map(|(dim, len)| Some((dim.symbol()?, len)))
            {
                let (first, other) = *seen.entry(symbol).or_insert((len, &input.name));
                if first != len {
                    return Some(format!(
                        "the length \"{symbol}\" is {first} in \"{other}\", but {len} in \"{}\"",
                        input.name
                    ));
                }
            }
        }
        None
    }
}

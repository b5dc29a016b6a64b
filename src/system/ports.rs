//! A batch on the host: checked against the model, and cut into pieces that fit the device.

use crate::base::{Array, Error, Result};
use crate::graph::Graph;
use crate::program::{Location, Rows, Size, SlotId, Writer};
use crate::system::loss::Loss;

/// A slot that takes rows from the host, or gives them.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub slot: SlotId,
    /// The shape for one row of the graph.
    pub dims: Vec<usize>,
}

impl Port {
    pub fn new(w: &mut Writer, dims: &[usize]) -> Self {
        Self { slot: w.program.add_slot(Size::per_row(dims.iter().product())), dims: dims.to_vec() }
    }

    pub fn location(&self) -> Location {
        Location::start(self.slot)
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// The shape of the array for this many rows of the graph.
    pub fn shape(&self, rows: usize) -> Vec<usize> {
        let mut shape = self.dims.clone();
        shape.iter_mut().take(1).for_each(|len| *len *= rows);
        shape
    }

    /// Checks an input array, and returns its count of graph rows. Rows may come flattened, or
    /// unflattened for a model that takes vectors; axes of length 1 don't matter.
    pub fn accept(&self, graph: &Graph, input: &Array) -> Result<usize> {
        if input.values().is_empty() {
            return Err(Error::Data(format!("the input is empty: its shape is {:?}", input.shape())));
        }
        let rows = if graph.fixed_batch.is_some() { 1 } else { input.rows() };
        let expected = self.shape(rows);
        let flat = |shape: &[usize]| {
            shape.len() == 2 && input.values().len() == rows * self.len() && input.rows() == expected[0]
        };
        if !(alike(input.shape(), &expected) || flat(input.shape()) || flat(&expected)) {
            return Err(Error::Shape {
                what: "the input".to_owned(),
                expected,
                found: input.shape().to_vec(),
            });
        }
        input.require_finite("the input")?;
        Ok(rows)
    }

    /// The values of some rows.
    pub fn rows<'a>(&self, array: &'a Array, piece: &Piece) -> &'a [f32] {
        &array.values()[piece.first * self.len()..][..piece.rows.here * self.len()]
    }
}

/// Whether two shapes have the same first axis, and differ only in axes of length 1.
fn alike(a: &[usize], b: &[usize]) -> bool {
    let long = |shape: &[usize]| shape.iter().copied().filter(|&len| len != 1).collect::<Vec<_>>();
    long(a) == long(b) && a.first().unwrap_or(&1) == b.first().unwrap_or(&1)
}

#[derive(Clone, Debug)]
pub(crate) struct Ports {
    pub input: Port,
    pub target: Port,
    pub loss: Loss,
    output: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub input: Array,
    pub target: Array,
    /// In rows of the graph.
    pub rows: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub first: usize,
    pub rows: Rows,
}

/// Cuts `batch` rows into pieces of at most `capacity`.
pub(crate) fn pieces(batch: usize, capacity: usize) -> impl Iterator<Item = Piece> {
    (0..batch)
        .step_by(capacity)
        .map(move |first| Piece { first, rows: Rows { here: capacity.min(batch - first), batch } })
}

impl Ports {
    pub fn new(w: &mut Writer, graph: &Graph, loss: Loss) -> Result<Self> {
        let output = graph.nodes[graph.output].shape.clone();
        let input = Port::new(w, &graph.nodes[graph.input].shape);
        Ok(Self { input, target: Port::new(w, &loss.target_dims(&output)?), loss, output })
    }

    /// The slots of a piece, with their values.
    pub fn feed<'a>(&self, batch: &'a Batch, piece: &Piece) -> [(Location, &'a [f32]); 2] {
        [(&self.input, &batch.input), (&self.target, &batch.target)]
            .map(|(port, array)| (port.location(), port.rows(array, piece)))
    }

    pub fn accept(&self, graph: &Graph, input: &Array, target: &Array) -> Result<Batch> {
        let rows = self.input.accept(graph, input)?;
        let what = if self.loss == Loss::OutputGradient { "the output's gradient" } else { "the target" };
        target.require_finite(what)?;
        let mut expected = self.target.shape(rows);
        let mut target = target.clone();
        if self.loss == Loss::CrossEntropy {
            expected.remove(1);
            if target.shape().first() == expected.first() && target.shape().get(1..) == self.output.get(1..) {
                target = classes_of_one_hot(&target, &expected)?;
            }
        }
        // A model may stack several results for each row along axis 0, as skl2onnx does.
        let unstacked = [&[rows], &self.target.dims[..]].concat();
        if !alike(target.shape(), &expected)
            && (graph.fixed_batch.is_some() || !alike(target.shape(), &unstacked))
        {
            return Err(Error::Shape { what: what.to_owned(), expected, found: target.shape().to_vec() });
        }
        let classes = self.output.get(1).copied().unwrap_or(0);
        let is_wrong = |&value: &f32| match self.loss {
            Loss::CrossEntropy => value.fract() != 0.0 || !(0.0..classes as f32).contains(&value),
            Loss::Bce => !(0.0..=1.0).contains(&value),
            _ => false,
        };
        if let Some(at) = target.values().iter().position(is_wrong) {
            let (value, row) = (target.values()[at], at / (target.values().len() / target.rows()));
            let rule = match self.loss {
                Loss::Bce => "bce needs values from 0 to 1".to_owned(),
                _ => format!("the model's {classes} classes are numbered 0 to {}", classes - 1),
            };
            return Err(Error::Data(format!(
                "the target holds {value} in row {row} (counting from 0), but {rule}"
            )));
        }
        Ok(Batch { input: input.clone(), target, rows })
    }
}

/// The place of the 1 along axis 1.
fn classes_of_one_hot(target: &Array, shape: &[usize]) -> Result<Array> {
    let (classes, inner) = (target.shape()[1], target.shape()[2..].iter().product::<usize>());
    let class_at = |at: usize| {
        let values =
            (0..classes).map(|class| target.values()[(at / inner * classes + class) * inner + at % inner]);
        let mut set = values.enumerate().filter(|&(_, value)| value != 0.0);
        match (set.next(), set.next()) {
            (Some((class, 1.0)), None) => Ok(class as f32),
            _ => Err(Error::Data(format!(
                "row {} of the target (counting from 0) is not one-hot; cross-entropy takes class numbers or one-hot rows",
                at / inner
            ))),
        }
    };
    Array::new(shape, (0..target.values().len() / classes).map(class_at).collect::<Result<Vec<_>>>()?)
}

//! A batch on the host, checked against a graph: its inputs, and the form that its targets have.

use std::sync::Arc;

use crate::base::arrays::titled;
use crate::base::shape::place_of;
use crate::base::{Array, Arrays, Error, Result};
use crate::graph::{Graph, Input, Node};
use crate::system::classes::TargetForms;
use crate::system::criterion::Criterion;
use crate::system::directions::Along;
use crate::system::loss::{Form, Goal, IGNORED, Loss};
use crate::system::ports::stacked;

/// How far from 1 the sum of a soft label may be. It lets 0.33 stand for a third, and catches counts and logits.
const SLACK: f32 = 0.05;

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub graph: Arc<Graph>,
    /// In the graph's order.
    pub inputs: Vec<Array>,
    pub goals: Vec<Goal>,
    /// For each goal. Then, where there are any: the rows' weights, ∂loss/∂normals, and the directions' arrays.
    pub targets: Vec<Array>,
    pub along: Along,
    /// In rows of the graph.
    pub rows: usize,
}

impl Batch {
    pub fn new(graph: Arc<Graph>, criterion: &Criterion, inputs: Vec<Array>, given: &Arrays) -> Result<Self> {
        let loss = criterion.loss;
        let rows = accept_inputs(&graph, &inputs)?;
        let mut goals = Vec::new();
        let mut targets = Vec::new();
        for (output, target) in given.matched(&graph.output_names(), "output")?.into_iter().enumerate() {
            let Some(target) = target else { continue };
            let what = if loss == Loss::OutputGradient { "the output's gradient" } else { "the target" };
            let what = titled(what, &graph.outputs[output].name, graph.outputs.len());
            let node = &graph.nodes[graph.outputs[output].node];
            let rows = if node.batched { rows } else { 1 };
            let forms = criterion.forms(&graph, &graph.outputs[output])?;
            graph.require_fit(&target, &what)?;
            let rule = TargetRule { what, node, forms, rows, by_row: graph.fixed_batch.is_none() };
            let (form, target) = rule.accept(loss, target)?;
            goals.push(Goal { output, form });
            targets.push(target);
        }
        if goals.is_empty() {
            return Err(Error::Data("no output has a target".to_owned()));
        }
        Ok(Self { graph, inputs, goals, targets, along: Along::default(), rows })
    }

    /// Adds an array to the targets, if it is finite and has `dims` for each row, or once where not `batched`.
    pub fn add(&mut self, what: &str, array: &Array, (dims, batched): (&[usize], bool)) -> Result<()> {
        let expected = stacked(dims, if batched { self.rows } else { 1 });
        if !alike(array.shape(), &expected) {
            return Err(Error::Shape { what: what.to_owned(), expected, found: array.shape().to_vec() });
        }
        self.graph.require_fit(array, what)?;
        self.targets.push(array.clone());
        Ok(())
    }

    /// For each row, the first target's labels that are not ignored. There are none unless some are.
    pub fn labels_by_row(&self) -> Vec<usize> {
        let labels =
            self.targets.first().filter(|_| self.goals[0].form.ignores()).map_or(&[][..], Array::values);
        let rows = labels.chunks((labels.len() / self.rows).max(1));
        rows.map(|row| row.iter().filter(|&&label| label != IGNORED).count()).collect()
    }

    /// Refuses a batch whose mean has nothing to go over.
    pub fn require_labels(&self) -> Result<()> {
        match self.goals.iter().zip(&self.targets).any(|(goal, target)| goal.form.counted(target) == 0) {
            true => Err(Error::Data(format!(
                "every label is {IGNORED}, and so ignored: the loss is a mean of nothing"
            ))),
            false => Ok(()),
        }
    }
}

/// Checks an array for each input, and returns the count of graph rows.
pub(crate) fn accept_inputs(graph: &Graph, arrays: &[Array]) -> Result<usize> {
    let rows = if graph.fixed_batch.is_some() { 1 } else { arrays[graph.main_input()].rows() };
    for (Input { node, whole, has_lengths, .. }, array) in graph.inputs.iter().zip(arrays) {
        let node = &graph.nodes[*node];
        let found = array.shape();
        let what = titled("the input", &node.name, arrays.len());
        let expected = stacked(&node.shape, if node.batched { rows } else { 1 });
        // Rows of a fixed shape may come flattened, or unflattened for a model that takes vectors.
        let flat = |shape: &[usize]| {
            shape.len() == 2
                && array.values().len() == expected.iter().product::<usize>()
                && found.first() == expected.first()
        };
        if found != expected && (*has_lengths || !(alike(found, &expected) || flat(found) || flat(&expected)))
        {
            return Err(Error::Shape { what, expected, found: found.to_vec() });
        }
        graph.require_fit(array, &what)?;
        let Some(bounds) = whole else { continue };
        if let Some(at) = array.values().iter().position(|&value| !bounds.holds(value.into())) {
            return Err(Error::Data(format!(
                "the input \"{}\" holds {} at index {:?}, but takes whole numbers from {} to {}",
                node.name,
                array.values()[at],
                place_of(at, found),
                bounds.least,
                bounds.most
            )));
        }
    }
    Ok(rows)
}

/// Whether two shapes have the same first axis, and differ only in axes of length 1.
fn alike(a: &[usize], b: &[usize]) -> bool {
    let long = |shape: &[usize]| shape.iter().copied().filter(|&len| len != 1).collect::<Vec<_>>();
    long(a) == long(b) && a.first().unwrap_or(&1) == b.first().unwrap_or(&1)
}

/// What is asked of one output's target.
struct TargetRule<'a> {
    what: String,
    node: &'a Node,
    forms: TargetForms,
    rows: usize,
    by_row: bool,
}

impl TargetRule<'_> {
    /// The target's form, and its values in that form.
    fn accept(&self, loss: Loss, target: Array) -> Result<(Form, Array)> {
        if loss == Loss::CrossEntropy && target.shape() == stacked(&self.node.shape, self.rows) {
            return self.shares(target);
        }
        let fitting = self.forms.all.iter().copied().filter(|&form| self.fits(form, target.shape()));
        let form = self.choose(fitting)?.ok_or_else(|| self.misfit(target.shape()))?;
        let classes = form.axis().map(|axis| self.node.shape[axis]);
        let is_wrong = |&value: &f32| match classes {
            Some(classes) => {
                value != IGNORED && (value.fract() != 0.0 || !(0.0..classes as f32).contains(&value))
            }
            None => loss == Loss::Bce && !(0.0..=1.0).contains(&value),
        };
        if let Some(at) = target.values().iter().position(is_wrong) {
            let value = target.values()[at];
            let row = at / (target.values().len() / target.rows());
            let rule = match classes {
                Some(classes) => format!("the model's {classes} classes are numbered 0 to {}", classes - 1),
                None => "bce needs values from 0 to 1".to_owned(),
            };
            return Err(Error::Data(format!(
                "{} holds {value} in row {row} (counting from 0), but {rule}",
                self.what
            )));
        }
        let ignores = target.values().contains(&IGNORED);
        Ok((form.axis().map_or(form, |axis| Form::Classes { axis, ignores }), target))
    }

    /// The form that holds among those that a target fits.
    fn choose(&self, mut fitting: impl Iterator<Item = Form>) -> Result<Option<Form>> {
        let first = fitting.next();
        if !self.forms.has_default && fitting.next().is_some() {
            return Err(Error::Data(format!(
                "{} fits classes on axis 1 and on the last axis, and the model does not show which it has; \
                 set the class axis to 1 or -1",
                self.what
            )));
        }
        Ok(first)
    }

    fn misfit(&self, found: &[usize]) -> Error {
        let what = self.what.clone();
        let expected = self.shape(self.forms.all[0]);
        let Some(axis) = self.forms.all[0].axis().filter(|_| self.node.shape.len() > 2) else {
            return Error::Shape { what, expected, found: found.to_vec() };
        };
        let otherwise = match self.forms.all.get(1).and_then(|&form| Some((self.shape(form), form.axis()?))) {
            Some((shape, 1)) => format!(", or {shape:?} for classes on axis 1"),
            Some((shape, _)) => format!(", or {shape:?} for classes on the last"),
            None => "; for classes on another, set the class axis".to_owned(),
        };
        Error::Data(format!(
            "{what} has shape {found:?}, but {expected:?} is needed for classes on axis {axis}{otherwise}"
        ))
    }

    fn shape(&self, form: Form) -> Vec<usize> {
        let mut shape = stacked(&self.node.shape, self.rows);
        form.axis().map(|axis| shape.remove(axis));
        shape
    }

    fn fits(&self, form: Form, found: &[usize]) -> bool {
        // A model may stack several results for each row along axis 0, as skl2onnx does.
        let unstacked = [&[self.rows], &form.target_dims(&self.node.shape)[..]].concat();
        alike(found, &self.shape(form)) || self.by_row && alike(found, &unstacked)
    }

    /// Reads a share for each class. One-hot labels become class numbers, whose loss keeps more digits.
    fn shares(&self, target: Array) -> Result<(Form, Array)> {
        let by_class = |form: Form| ByClass::along(&target, form.axis().expect("cross-entropy has classes"));
        let first_wrong_row = |form: Form| {
            let labels = by_class(form);
            let is_wrong = |&at: &usize| {
                labels.at(at).any(|share| share < 0.0) || (labels.at(at).sum::<f32>() - 1.0).abs() > SLACK
            };
            (0..labels.count()).find(is_wrong).map(|at| at / (labels.count() / target.rows()))
        };
        let fitting = self.forms.all.iter().copied().filter(|&form| first_wrong_row(form).is_none());
        let Some(form @ Form::Classes { axis, .. }) = self.choose(fitting)? else {
            return Err(Error::Data(format!(
                "row {} of {} (counting from 0) is not one-hot, nor shares that sum to 1; cross-entropy takes those, or class numbers",
                first_wrong_row(self.forms.all[0]).unwrap_or(0),
                self.what
            )));
        };
        let labels = by_class(form);
        let class = |at: usize| {
            let mut set = labels.at(at).enumerate().filter(|&(_, share)| share != 0.0);
            set.next()
                .filter(|&(_, share)| share == 1.0 && set.next().is_none())
                .map(|(class, _)| class as f32)
        };
        Ok(match (0..labels.count()).map(class).collect::<Option<Vec<f32>>>() {
            Some(classes) => (form, Array::new(self.shape(form), classes)?),
            None => (Form::Shares { axis }, target),
        })
    }
}

/// Values with a number for each class along one axis: soft labels, or logits.
pub(crate) struct ByClass<'a> {
    values: &'a [f32],
    classes: usize,
    inner: usize,
}

impl<'a> ByClass<'a> {
    pub fn new(values: &'a [f32], dims: &[usize], axis: usize) -> Self {
        Self { values, classes: dims[axis], inner: dims[axis + 1..].iter().product() }
    }

    fn along(array: &'a Array, axis: usize) -> Self {
        Self::new(array.values(), array.shape(), axis)
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.classes
    }

    /// The numbers of one label.
    pub fn at(&self, label: usize) -> impl Iterator<Item = f32> {
        let first = label / self.inner * self.classes * self.inner + label % self.inner;
        self.values[first..].iter().step_by(self.inner).take(self.classes).copied()
    }
}

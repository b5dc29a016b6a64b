//! The slots through which a batch reaches a program, a piece at a time.

use crate::base::{Array, Error, Result};
use crate::graph::{Graph, Node, Output};
use crate::program::{Location, Rows, Size, SlotId, View, Writer};
use crate::system::batch::Batch;
use crate::system::criterion::Criterion;
use crate::system::loss::{Form, Goal};
use crate::system::noise::Noise;

/// A slot that takes values from the host, or gives them.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub slot: SlotId,
    /// The shape for one row of the graph.
    pub dims: Vec<usize>,
    /// Whether it has that for each row. Otherwise all rows share it.
    pub batched: bool,
}

impl Port {
    pub fn new(w: &mut Writer, dims: &[usize], batched: bool) -> Self {
        Self {
            slot: w.program.add_slot(Size { len: dims.iter().product(), batched }),
            dims: dims.to_vec(),
            batched,
        }
    }

    /// One for a node's values, or for their gradient.
    pub fn of(w: &mut Writer, node: &Node) -> Self {
        Self::new(w, &node.shape, node.batched)
    }

    pub fn for_inputs(w: &mut Writer, graph: &Graph) -> Vec<Self> {
        graph.inputs.iter().map(|input| Self::of(w, &graph.nodes[input.node])).collect()
    }

    pub fn location(&self) -> Location {
        Location::start(self.slot)
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// The elements for this many rows of the graph.
    pub fn len_for(&self, rows: usize) -> usize {
        Size { len: self.len(), batched: self.batched }.for_rows(rows)
    }

    /// The shape of the array for this many rows of the graph.
    pub fn shape(&self, rows: usize) -> Vec<usize> {
        stacked(&self.dims, if self.batched { rows } else { 1 })
    }

    /// What the slot holds for a piece.
    pub fn part<'a>(&self, array: &'a Array, piece: &Piece) -> &'a [f32] {
        let first = if self.batched { piece.first * self.len() } else { 0 };
        &array.values()[first..][..self.len_for(piece.rows.here)]
    }
}

/// The shape of `rows` tensors with `dims`, one after another along the first axis.
pub(super) fn stacked(dims: &[usize], rows: usize) -> Vec<usize> {
    let mut shape = dims.to_vec();
    shape.iter_mut().take(1).for_each(|len| *len *= rows);
    shape
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub first: usize,
    pub rows: Rows,
}

/// The first output whose first axis does not count the rows of a batch.
pub(crate) fn output_without_rows(graph: &Graph) -> Option<&Output> {
    let rows = graph.fixed_batch.unwrap_or(1);
    let has_rows = |node: &Node| node.batched && (rows == 1 || node.shape.first() == Some(&rows));
    graph.outputs.iter().find(|output| !has_rows(&graph.nodes[output.node]))
}

#[derive(Clone, Debug)]
pub(crate) struct Ports {
    pub inputs: Vec<Port>,
    /// For each output, and then for each of a batch's other [`Batch::targets`].
    pub targets: Vec<Port>,
    /// The number among those of the rows' weights.
    pub row_weights: Option<usize>,
    pub forms: Vec<Form>,
    pub criterion: Criterion,
    /// Where labels are ignored or weighted: for each output, what turns the mean over all labels into the right one.
    pub scales: Option<SlotId>,
    /// Where the graph has dropout or batch norm in their forms for training.
    pub noise: Option<Noise>,
}

impl Ports {
    /// `graph` has an output for each goal, and no other.
    pub fn new(
        w: &mut Writer,
        graph: &Graph,
        criterion: &Criterion,
        goals: &[Goal],
        noise: Option<Noise>,
    ) -> Result<Self> {
        let inputs = Port::for_inputs(w, graph);
        let forms = Vec::from_iter(goals.iter().map(|goal| goal.form));
        let outputs = graph.outputs.iter().map(|output| &graph.nodes[output.node]).zip(&forms);
        outputs.clone().try_for_each(|(node, &form)| criterion.validate(form, &node.shape))?;
        let targets =
            outputs.map(|(node, form)| Port::new(w, &form.target_dims(&node.shape), node.batched)).collect();
        let scales = forms
            .iter()
            .any(|&form| criterion.counts_labels(form))
            .then(|| w.program.add_slot(Size::fixed(forms.len())));
        Ok(Self { inputs, targets, row_weights: None, forms, criterion: criterion.clone(), scales, noise })
    }

    /// Adds a port to the targets, and returns its number.
    pub fn add(&mut self, port: Port) -> usize {
        self.targets.push(port);
        self.targets.len() - 1
    }

    pub fn add_row_weights(&mut self, w: &mut Writer, graph: &Graph) -> Result<()> {
        let rows = graph.fixed_batch.unwrap_or(1);
        if let Some(output) = output_without_rows(graph) {
            return Err(Error::Options(format!(
                "the output \"{}\" has no rows that weights could be for",
                output.name
            )));
        }
        self.row_weights = Some(self.add(Port::new(w, &[rows], true)));
        Ok(())
    }

    /// What the target of this number holds.
    pub fn load(&self, w: &mut Writer, number: usize) -> View {
        w.load(self.targets[number].location(), &self.targets[number].dims)
    }

    /// What [`scales`](Self::scales) is to hold for a batch.
    pub fn scales_for(&self, batch: &Batch) -> Vec<f32> {
        self.forms
            .iter()
            .zip(&batch.targets)
            .map(|(&form, target)| self.criterion.scale(form, target))
            .collect()
    }

    /// Writes the sum of the outputs' losses, and each one's ∂loss/∂output.
    pub fn write_loss(&self, w: &mut Writer, outputs: &[View]) -> (View, Vec<View>) {
        let (losses, seeds) = self.write_losses(w, outputs, None);
        let sum = losses.into_iter().reduce(|a, b| w.map(&[&a, &b], |v| v[0] + v[1]));
        (sum.expect("a system has a goal"), seeds)
    }

    /// Writes each output's loss and its ∂loss/∂output. `counted` has a further weight for each row.
    pub fn write_losses(
        &self,
        w: &mut Writer,
        outputs: &[View],
        counted: Option<&View>,
    ) -> (Vec<View>, Vec<View>) {
        let mut losses = Vec::new();
        let mut seeds = Vec::new();
        for (offset, (output, &form)) in outputs.iter().zip(&self.forms).enumerate() {
            w.label = "target".into();
            let target = self.load(w, offset);
            let scale = self
                .scales
                .filter(|_| self.criterion.counts_labels(form))
                .map(|slot| w.load(Location { slot, offset }, &[]));
            let mut parts: [View; 2] =
                self.criterion.write(w, form, [output, &target], scale.as_ref()).into();
            let given = self.row_weights.map(|number| self.load(w, number));
            for weights in given.iter().chain(counted) {
                // A row with the weight 0 counts for nothing, even if its target is not finite.
                parts = parts.map(|part| {
                    w.map(&[&part, &weights.placed(&part.dims, |_| 0)], |v| v[1].select(v[0] * v[1], 0.0))
                });
            }
            let [terms, seed] = parts;
            losses.push(w.total(&[&terms], |v| v[0]));
            seeds.push(seed);
        }
        (losses, seeds)
    }
}

//! Normalisation, within a row or over the batch: y = (x − mean) / √(variance + ε).

use crate::graph::{Graph, Node, Op};
use crate::program::formula::Expr;
use crate::program::{Over, View, Writer};

/// The values that share a mean.
pub(crate) struct Sample {
    axes: Vec<usize>,
    over_rows: bool,
    /// How many of them one row has.
    len: f64,
}

impl Sample {
    pub fn of(node: &Node) -> Self {
        let all = 0..node.shape.len();
        let (axes, over_rows): (Vec<usize>, bool) = match node.op {
            Op::Normalize { first_axis, .. } => (all.skip(first_axis).collect(), false),
            _ => (all.filter(|&axis| axis != 1).collect(), node.batched),
        };
        Self { len: axes.iter().map(|&axis| node.shape[axis] as f64).product(), axes, over_rows }
    }

    fn sum(&self) -> Over<'_> {
        Over::sum(&self.axes).and_rows(self.over_rows)
    }

    pub fn count<'a>(&self, beside: Expr<'a>) -> Expr<'a> {
        if self.over_rows { beside.batch_rows() * self.len } else { beside.constant(self.len) }
    }

    /// Returns y, and then 1 / √(variance + ε), the mean, and the sum of the squares about it.
    ///
    /// It takes two passes, since E[x²] − E[x]² cancels far from zero. For the same reason the first pass
    /// measures from a value near the mean: the row's first, or else the mean as a plain sum gives it.
    pub(super) fn normalise(&self, w: &mut Writer, x: &View, epsilon: f64) -> (View, [View; 3]) {
        let near = match self.over_rows {
            true => w.fold(self.sum(), &[x], |v| v[0] / self.count(v[0])),
            false => self.axes.iter().fold(x.clone(), |view, &axis| view.along(axis, 0, 1, 1)),
        };
        let sum = w.fold(self.sum(), &[x, &near], |v| v[0].minus_as_rounded(v[1]));
        let centred = w.map(&[x, &near, &sum], |v| v[0].minus_as_rounded(v[1]) - v[2] / self.count(v[0]));
        let squares = w.fold(self.sum(), &[&centred], |v| v[0] * v[0]);
        let scale = w.map(&[&squares], |v| 1.0 / (v[0] / self.count(v[0]) + epsilon).sqrt());
        let y = w.map(&[&centred, &scale], |v| v[0] * v[1]);
        (y, [scale, w.map(&[&near, &sum], |v| v[0] + v[1] / self.count(v[0])), squares])
    }

    /// The gradient loses its parts along 1 and along y, which cannot change.
    pub(super) fn gradient(&self, w: &mut Writer, g: &View, y: &View, scale: &View) -> View {
        let sum = w.fold(self.sum(), &[g], |v| v[0]);
        let dot = w.fold(self.sum(), &[g, y], |v| v[0] * v[1]);
        w.map(&[g, y, &sum, &dot, scale], |v| v[4] * (v[0] - (v[2] + v[1] * v[3]) / self.count(v[0])))
    }
}

/// For each node, whether it is a layer whose bias has no effect in training, as batch norm alone reads it and takes the
/// mean off. That gradient is exactly 0, where a sum would leave its rounding.
pub(super) fn cancelled_biases(graph: &Graph) -> Vec<bool> {
    let has_bias_by_channel = |node: &Node| {
        let bias = node.operands.get(2).map(|&bias| &graph.nodes[bias].shape);
        let is_by_channel = |bias: &Vec<usize>| {
            let axes = (0..node.shape.len()).rev().zip(bias.iter().rev());
            axes.into_iter().all(|(axis, &len)| len == 1 || axis == 1)
        };
        matches!(node.op, Op::MatMul | Op::Conv { .. }) && bias.is_some_and(is_by_channel)
    };
    let mut cancelled = Vec::from_iter(graph.nodes.iter().map(has_bias_by_channel));
    let others = graph.nodes.iter().filter(|node| !matches!(node.op, Op::BatchNorm { .. }));
    let read = others
        .flat_map(|node| node.operands.iter().copied())
        .chain(graph.outputs.iter().map(|output| output.node));
    read.for_each(|node| cancelled[node] = false);
    cancelled
}

/// Batch norm by its stored statistics. Returns y and 1 / √(variance + ε).
pub(super) fn by_statistics(w: &mut Writer, operands: &[&View], epsilon: f64) -> (View, View) {
    let mut dims = vec![1; operands[0].dims.len()];
    dims[1] = operands[1].len();
    let [mean, variance] = [1, 2].map(|number| operands[number].placed(&dims, |_| 1));
    let scale = w.map(&[&variance], |v| 1.0 / (v[0] + epsilon).sqrt());
    (w.map(&[operands[0], &mean, &scale], |v| (v[0] - v[1]) * v[2]), scale)
}

//! The forward pass: each operation's value, as instructions.

use super::grid;
use super::weights::Weights;
use super::windows::Sliding;
use crate::graph::function::Point;
use crate::graph::{Graph, Node, Op};

use crate::program::{Over, View, Writer};

/// Each node's value, and what its derivative will want besides.
pub(crate) struct Forward {
    pub values: Vec<View>,
    /// Such as a kink's piece, or a normalisation's 1 / deviation.
    pub(super) saved: Vec<Vec<View>>,
}

impl Forward {
    pub fn new(w: &mut Writer, graph: &Graph, weights: &Weights, input: &View) -> Self {
        let mut forward = Self { values: Vec::new(), saved: Vec::new() };
        for (node, location) in graph.nodes.iter().zip(&weights.locations) {
            w.label = node.name.as_str().into();
            let (value, saved) = match (location, &node.op) {
                (Some(location), _) => (w.load(*location, &node.shape), Vec::new()),
                (_, Op::Input(_)) => (input.clone(), Vec::new()),
                _ => evaluate(w, node, &forward.operands(node)),
            };
            forward.values.push(value);
            forward.saved.push(saved);
        }
        forward
    }

    pub(super) fn operands(&self, node: &Node) -> Vec<&View> {
        node.operands.iter().map(|&operand| &self.values[operand]).collect()
    }
}

/// `views` laid out on the axes [batch…, m, n, k] of a matrix product whose result has shape `out`.
pub(super) fn product_space(a: &View, b: &View, out: &[usize]) -> (View, View) {
    let space = [out, &a.dims[a.dims.len() - 1..]].concat();
    let (m, n, k) = (out.len() - 2, out.len() - 1, out.len());
    let lay = |view: &View, last_two: [usize; 2]| {
        let rank = view.dims.len();
        view.placed(
            &space,
            |axis| if axis + 2 < rank { axis + out.len() - rank } else { last_two[axis + 2 - rank] },
        )
    };
    (lay(a, [m, k]), lay(b, [k, n]))
}

/// The largest of `x` along an axis, and the sum of exp(x − that).
fn peak_and_mass(w: &mut Writer, x: &View, axis: usize) -> (View, View) {
    let peak = w.fold(Over::max(&[axis]), &[x], |v| v[0]);
    let mass = w.fold(Over::sum(&[axis]), &[x, &peak], |v| (v[0] - v[1]).exp());
    (peak, mass)
}

fn evaluate(w: &mut Writer, node: &Node, operands: &[&View]) -> (View, Vec<View>) {
    let x = operands[0];
    let value = match &node.op {
        Op::Input(_) | Op::Parameter(_) | Op::Constant(_) => unreachable!("leaves are loaded"),
        Op::Elementwise(function, settings) => {
            let arity = function.arity();
            let kink = |w: &mut Writer, views: &[&View]| {
                let kink = function.kink.as_ref()?;
                let piece = w.kink(
                    views,
                    |v| (kink.piece)(Point::new(v, arity, *settings)),
                    |v| (kink.distance)(Point::new(v, arity, *settings)),
                );
                Some(piece)
            };
            if function.passes_no_gradient()
                && let Some(truth) = kink(w, operands)
            {
                return (truth, Vec::new());
            }
            let value = w.map(operands, |v| (function.value)(Point::new(v, arity, *settings)));
            let piece = kink(w, &[operands, &[&value]].concat());
            return (value, Vec::from_iter(piece));
        }
        Op::MatMul | Op::Resample | Op::Conv { .. } => {
            let product = if let Op::Conv { windows, groups, transposed } = &node.op {
                Sliding { windows, groups: *groups }.convolve(w, x, operands[1], *transposed, false)
            } else {
                let (a, b) = product_space(x, operands[1], &node.shape);
                w.fold(Over::sum(&[node.shape.len()]), &[&a, &b], |v| v[0] * v[1])
            };
            let product = w.reshape(&product, &node.shape);
            match operands.get(2) {
                Some(bias) => w.map(&[&product, bias], |v| v[0] + v[1]),
                None => product,
            }
        }
        Op::HashGrid(table_size) => return grid::forward(w, operands, *table_size, &node.shape),
        Op::SumPool(windows) => Sliding::by_channel(windows, x).sums(w, x),
        Op::MaxPool(windows) => return Sliding::by_channel(windows, x).peaks(w, x),
        Op::Reshape(shape) => w.reshape(x, shape),
        Op::Transpose(order) => x.transposed(order),
        Op::Slice(ranges) => x.sliced(ranges),
        Op::Expand(shape) => x.broadcast(shape),
        Op::Concat(axis) => {
            // The sum of the parts, each padded with zeros to the whole.
            let (mut start, mut whole) = (0, None::<View>);
            for part in operands {
                let padded = part.along(*axis, -start, 1, node.shape[*axis]);
                start += part.dims[*axis] as isize;
                whole =
                    Some(whole.map_or(padded.clone(), |whole| w.map(&[&whole, &padded], |v| v[0] + v[1])));
            }
            whole.expect("a concatenation has operands")
        }
        Op::Sum(axes) => w.fold(Over::sum(axes), &[x], |v| v[0]),
        Op::MaxMin => {
            let pairs = w.reshape(x, &[x.len() / 2, 2]);
            let swapped = w.kink(
                &[&pairs.along(1, 0, 1, 1), &pairs.along(1, 1, 1, 1)],
                |v| v[0].below(v[1]),
                |v| v[0] - v[1],
            );
            return (swap_pairs(w, x, &swapped), vec![swapped]);
        }
        Op::Softmax(axis) => {
            let (peak, mass) = peak_and_mass(w, x, *axis);
            w.map(&[x, &peak, &mass], |v| (v[0] - v[1]).exp() / v[2])
        }
        Op::LogSoftmax(axis) => {
            let (peak, mass) = peak_and_mass(w, x, *axis);
            let log_mass = w.map(&[&mass], |v| v[0].log());
            w.map(&[x, &peak, &log_mass], |v| v[0] - v[1] - v[2])
        }
        Op::Normalize { first_axis, epsilon } => {
            // Two passes, since E[x²] − E[x]² cancels far from zero. The first is taken from the
            // first element, for the same reason.
            let (axes, count) = trailing_axes(node, *first_axis);
            let first = axes.iter().fold(x.clone(), |view, &axis| view.along(axis, 0, 1, 1));
            let sum = w.fold(Over::sum(&axes), &[x, &first], |v| v[0] - v[1]);
            let centred = w.map(&[x, &first, &sum], |v| v[0] - v[1] - v[2] / count);
            let squares = w.fold(Over::sum(&axes), &[&centred], |v| v[0] * v[0]);
            let scale = w.map(&[&squares], |v| 1.0 / (v[0] / count + *epsilon).sqrt());
            return (w.map(&[&centred, &scale], |v| v[0] * v[1]), vec![scale]);
        }
    };
    (value, Vec::new())
}

/// A node's axes from `first` on, and how many elements they span.
pub(super) fn trailing_axes(node: &Node, first: usize) -> (Vec<usize>, f64) {
    ((first..node.shape.len()).collect(), node.shape[first..].iter().product::<usize>() as f64)
}

/// Exchanges the two elements of each pair that is marked in `swapped`. It is its own transpose.
pub(super) fn swap_pairs(w: &mut Writer, x: &View, swapped: &View) -> View {
    let pairs = w.reshape(x, &[x.len() / 2, 2]);
    let sorted = w.map(&[swapped, &pairs.along(1, 1, -1, 2), &pairs], |v| v[0].select(v[1], v[2]));
    w.reshape(&sorted, &x.dims)
}

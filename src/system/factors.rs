//! The norm of a row's gradient for a matrix, without that gradient.
//!
//! Each use of the matrix gives it AᵀG, where A and G have a line for each of the row's T tokens, pixels or steps. With all
//! uses' lines together, ‖AᵀG‖² is the sum over AAᵀ ∘ GGᵀ. For one line that is ‖a‖² ‖g‖².

use super::forward::{Forward, joined};
use super::grid;
use super::products::product;
use super::rows::{Outlet, row_sum};
use super::windows::Sliding;
use crate::graph::{Graph, NodeId, Op};
use crate::program::{View, Writer};

/// A or G, as [T, `len`]. If it `is_index`, each line is a single 1 among zeros, and `values` has its place.
#[derive(Clone)]
struct GradientFactor {
    values: View,
    len: usize,
    is_index: bool,
}

impl GradientFactor {
    /// From values whose last axes make up a line.
    fn dense(w: &mut Writer, values: &View, len: usize) -> Self {
        Self { values: w.reshape(values, &[values.len() / len, len]), len, is_index: false }
    }

    fn index(w: &mut Writer, places: &View, len: usize) -> Self {
        Self { values: w.reshape(places, &[places.len(), 1]), len, is_index: true }
    }

    /// The product of each of its lines with each of another's.
    fn gram(&self, w: &mut Writer, other: &Self) -> View {
        let across = other.values.transposed(&[1, 0]);
        match (self.is_index, other.is_index) {
            (true, true) => w.map(&[&self.values, &across], |v| v[0].equals(v[1])),
            (true, false) => w.gather(&across, 0, &self.values),
            (false, true) => other.gram(w, self).transposed(&[1, 0]),
            _ if self.values == other.values && self.values.dims[0] == 1 => {
                row_sum(w, &[&self.values], |v| v[0] * v[0])
            }
            _ => product(w, &self.values, &across, None),
        }
    }
}

/// The factors for the lines and for the columns of the operand, seen as a matrix.
fn factors(
    w: &mut Writer,
    graph: &Graph,
    forward: &Forward,
    &Outlet { node: id, number, ref g }: &Outlet,
) -> Option<[GradientFactor; 2]> {
    let node = &graph.nodes[id];
    let operands = forward.operands(node);
    let weight = &operands[number].dims[..];
    let last_two_swapped = |view: &View| {
        let mut order = Vec::from_iter(0..view.dims.len());
        order[view.dims.len() - 2..].reverse();
        view.transposed(&order)
    };
    Some(match (&node.op, number, weight) {
        (Op::MatMul, 1, &[inputs, outputs]) => {
            [GradientFactor::dense(w, operands[0], inputs), GradientFactor::dense(w, g, outputs)]
        }
        (Op::MatMul, 0, &[outputs, inputs]) => [
            GradientFactor::dense(w, &last_two_swapped(g), outputs),
            GradientFactor::dense(w, &last_two_swapped(operands[1]), inputs),
        ],
        (Op::Conv { windows, groups: 1, transposed }, 1, [outer, rest @ ..]) => {
            let (image, by_window) = if *transposed { (g, operands[0]) } else { (operands[0], g) };
            let [by_window, patches] = Sliding { windows, groups: 1 }.lines(by_window, image);
            [
                GradientFactor::dense(w, &by_window, *outer),
                GradientFactor::dense(w, &patches, rest.iter().product()),
            ]
        }
        (&Op::Gather(axis), 0, _) => {
            let is_table = weight[..axis].iter().chain(&operands[1].dims[axis + 1..]).all(|&len| len == 1);
            let features = is_table.then(|| weight[axis + 1..].iter().product())?;
            [GradientFactor::index(w, operands[1], weight[axis]), GradientFactor::dense(w, g, features)]
        }
        (Op::HashGrid(lattice), 1, &[entries, features]) => {
            let [entry, values] = grid::table_terms(w, &operands, *lattice, &forward.saved[id], g);
            [GradientFactor::index(w, &entry, entries), GradientFactor::dense(w, &values, features)]
        }
        _ => return None,
    })
}

/// Follows an operand back through reshapes and transposes of its matrix, and turns the factors with it.
fn source(graph: &Graph, mut id: NodeId, factors: &mut [GradientFactor; 2]) -> NodeId {
    loop {
        let node = &graph.nodes[id];
        match &node.op {
            Op::Transpose(order) if order[..] == [1, 0] && node.shape == [factors[0].len, factors[1].len] => {
                factors.reverse()
            }
            Op::Reshape(_) => {}
            _ => return id,
        }
        id = node.operands[0];
    }
}

/// Whether a node is a parameter with its elements in some other order.
fn is_moved_parameter(graph: &Graph, id: NodeId) -> bool {
    match graph.nodes[id].op {
        Op::Reshape(_) | Op::Transpose(_) => is_moved_parameter(graph, graph.nodes[id].operands[0]),
        ref op => matches!(op, Op::Parameter(_)),
    }
}

/// Terms that add up to the squared norm for the one matrix that these outlets lead to. `None` if there is no such
/// matrix, or if its gradient is cheaper.
pub(super) fn squared_norm(
    w: &mut Writer,
    graph: &Graph,
    forward: &Forward,
    outlets: &[Outlet],
) -> Option<Vec<View>> {
    let mut uses = Vec::new();
    let mut matrix = None;
    for outlet in outlets {
        let mut pair = factors(w, graph, forward, outlet)?;
        let found = (source(graph, graph.nodes[outlet.node].operands[outlet.number], &mut pair), pair[0].len);
        (*matrix.get_or_insert(found) == found && is_moved_parameter(graph, found.0))
            .then(|| uses.push(pair))?;
    }
    let sizes = uses
        .iter()
        .map(|[a, g]| [a.values.dims[0], a.values.dims[1], g.values.dims[1]].map(|len| len as f64));
    let lines: f64 = sizes.clone().map(|[lines, ..]| lines).sum();
    let by_grams: f64 = sizes.clone().map(|[own, a, g]| lines * own * (a + g)).sum();
    // Each use's gradient is written and read again, which costs more than a multiplication.
    let elements = uses[0][0].len as f64 * uses[0][1].len as f64;
    if by_grams > sizes.map(|[own, a, g]| own * a * g + 16.0 * elements).sum() {
        return None;
    }

    let kind = |pair: &[GradientFactor; 2]| pair.each_ref().map(|factor| factor.is_index);
    uses.sort_by_key(kind);
    let together = |alike: &[[GradientFactor; 2]]| {
        [0, 1].map(|side| {
            let parts = Vec::from_iter(alike.iter().map(|pair| pair[side].values.clone()));
            GradientFactor { values: joined(w, 0, &parts), ..alike[0][side].clone() }
        })
    };
    let kinds = Vec::from_iter(uses.chunk_by(|a, b| kind(a) == kind(b)).map(together));
    let mut terms = Vec::new();
    for (number, first) in kinds.iter().enumerate() {
        for (distance, second) in kinds[number..].iter().enumerate() {
            let [a, g] = [0, 1].map(|side| first[side].gram(w, &second[side]));
            terms.push(row_sum(w, &[&a, &g], |v| if distance == 0 { 1.0 } else { 2.0 } * v[0] * v[1]));
        }
    }
    Some(terms)
}

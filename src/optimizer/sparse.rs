//! The sparse update's work on a large table, which follows the entries that a batch has touched.
//!
//! Each touch leaves its number at its entry, and one of them stays. So all touches of an entry find the same number
//! there, and add their gradients up under it, in a list as long as the batch's. The touch of that number then
//! updates the entry, and the others, whose gradient is 0, leave it alone. No result depends on whose number stayed.

use super::descent::Descent;
use crate::graph::layer::LayerKind;
use crate::graph::{Graph, NodeId, Op};
use crate::program::{Location, Scattered, View, Writer};
use crate::system::System;

/// With fewer entries than this for each touch, a pass over the whole table is faster.
const ENTRIES_A_TOUCH: usize = 4;
/// On the CPU path it also is with fewer values than this, since each touch waits for a whole line of the cache.
const VALUES_A_TOUCH: usize = 20;

/// Whether following so many touches is faster than a pass over a table of so many entries and values.
fn pays(touches: usize, entries: usize, values: usize, is_on_host: bool) -> bool {
    touches <= entries / ENTRIES_A_TOUCH && (!is_on_host || touches <= values / VALUES_A_TOUCH)
}

/// The parameters that grids and embeddings look values up in.
pub(crate) fn tables(graph: &Graph) -> Vec<NodeId> {
    let layers = (0..graph.nodes.len()).filter_map(|node| graph.layer(node));
    let weights = layers.filter(|layer| matches!(layer.kind, LayerKind::Grid | LayerKind::Embedding));
    let source = |&node: &NodeId| match graph.nodes[node].op {
        Op::Reshape(_) | Op::Slice(_) | Op::Transpose(_) => Some(graph.nodes[node].operands[0]),
        _ => None,
    };
    weights.filter_map(|layer| std::iter::successors(Some(layer.weight), source).last()).collect()
}

/// A table whose gradient exists only where it has been touched. All of it lies in slots, since an app may run other
/// phases before the update.
pub(crate) struct Touched {
    pub node: NodeId,
    /// The table's axes as the touches see them, the one that they index, and each one's entry.
    dims: Vec<usize>,
    axis: usize,
    index: View,
    /// The entries' gradients, by the touches' numbers.
    list: View,
    /// For the gradient's peak and norm: see [`Touched::new`].
    pub gradient: [View; 2],
}

/// Each touch's number within the batch.
fn numbers(w: &mut Writer, index: &View) -> View {
    let row = w.row_numbers();
    w.map(&[&View::counting(&index.dims, 0, 1), &row], |v| v[0] + v[1] * index.len() as f64)
}

impl Touched {
    /// Takes a table's gradient out of its bank, if that pays for batches of up to `rows`.
    ///
    /// The list's order differs from run to run, and would round a sum differently. So where the gradient's norm is
    /// wanted, it comes as each touch's term and the sum that this is a part of. Their products add up to its square.
    pub fn new(
        w: &mut Writer,
        system: &System,
        node: NodeId,
        rows: usize,
        for_norm: bool,
        is_on_host: bool,
    ) -> Option<Self> {
        let location = system.wanted.iter().find(|wanted| wanted.node == node)?.gradient?;
        let len: usize = system.graph.nodes[node].shape.iter().product();
        let terms = w.take_scattered(location, |w, Scattered { dims, axis, index, .. }| {
            let picks_entries =
                (0..dims.len()).all(|other| other == *axis || dims[other] == 1 || index.dims[other] == 1);
            let is_sparse = pays(index.len().saturating_mul(rows), dims[*axis], len, is_on_host);
            dims.iter().product::<usize>() == len && picks_entries && w.is_batched(index) && is_sparse
        })?;
        w.label = system.graph.nodes[node].name.as_str().into();
        let axis = terms.axis;
        let index = w.keep(&terms.index);
        // The numbers are left where the gradient would lie.
        let mut entries = vec![1; terms.dims.len()];
        let touches = numbers(w, &index);
        entries[axis] = terms.dims[axis];
        let left = w.put((location, &entries), axis, &touches, &index);
        let mut listed = Scattered { index: w.gather(&left, axis, &index), ..terms.clone() };
        listed.dims[axis] = index.len() * rows;
        let list = listed.clone().sum(w);
        let list = w.keep(&list);
        let gradient = match for_norm {
            true => [w.gather(&list, axis, &listed.index), terms.values].map(|view| w.keep(&view)),
            false => [list.clone(), list.clone()],
        };
        Some(Self { node, dims: terms.dims, axis, index, gradient, list })
    }

    /// Updates the entries in the arrays at these places, which are laid out as the table is.
    pub fn update(&self, w: &mut Writer, descent: &Descent, places: &[Location]) {
        let touches = numbers(w, &self.index);
        let gradient = w.gather(&self.list, self.axis, &touches);
        let load = |&location: &Location| {
            let all = w.load(location, &self.dims);
            w.gather(&all, self.axis, &self.index)
        };
        let old = Vec::from_iter(places.iter().map(load));
        let new = descent.write(w, &gradient, &old);
        let index = w.map(&[&gradient, &self.index], |v| v[0].select(v[1], -1.0));
        for (values, &location) in new.iter().zip(places) {
            w.put((location, &self.dims), self.axis, values, &index);
        }
    }
}

//! The hash grid as instructions: a weighted sum of the entries at a cell's corners, and its two
//! derivatives. The loops run over [point, level, an axis of corners for each coordinate, feature].

use crate::graph::grid::{Interpolation, Lattice, MOST_COORDINATES};
use crate::program::formula::Expr;
use crate::program::{Over, Scattered, View, Writer};

/// The axis of a loop at which the corners' axes start.
const CORNERS: usize = 2;

/// The loop, and the operands laid out on it.
struct Space {
    dims: Vec<usize>,
    coordinates: usize,
    features: usize,
    resolution: View,
    first_entry: View,
    /// The first entry, for [`Expr::lookup`].
    table: View,
}

impl Space {
    fn new(w: &mut Writer, operands: &[&View], lattice: Lattice) -> Self {
        let &[x, table, levels] = operands else { unreachable!("the graph checked the operands") };
        let coordinates = x.dims[x.dims.len() - 1];
        let features = table.dims[1];
        let corners = [if lattice.interpolation == Interpolation::Nearest { 1 } else { 2 }; MOST_COORDINATES];
        let dims = [&[x.len() / coordinates, levels.dims[0]], &corners[..coordinates], &[features]].concat();
        let [resolution, first_entry] =
            [0, 1].map(|column| lay(&levels.along(1, column, 1, 1), &dims, &[1, 0]));
        let table = lay(&w.contiguous(table).along(0, 0, 1, 1), &dims, &[0, dims.len() - 1]);
        Self { dims, coordinates, features, resolution, first_entry, table }
    }

    /// From [point, level, coordinate], a view for each coordinate; then the corner's 0 or 1 for each.
    fn by_coordinate(&self, values: &View) -> Vec<View> {
        let all = 0..self.coordinates;
        let coordinates =
            all.clone().map(|axis| lay(&values.along(2, axis as isize, 1, 1), &self.dims, &[0, 1, 0]));
        coordinates.chain(all.map(|axis| index(&self.dims, CORNERS + axis))).collect()
    }

    /// The gradient at the grid's result.
    fn gradient(&self, w: &mut Writer, g: &View) -> View {
        let g = w.reshape(g, &[self.dims[0], self.dims[1], self.features]);
        lay(&g, &self.dims, &[0, 1, self.dims.len() - 1])
    }
}

/// Puts a view's axes at these places of a loop, whose other axes get length 1.
fn lay(view: &View, space: &[usize], places: &[usize]) -> View {
    let mut dims = vec![1; space.len()];
    places.iter().zip(&view.dims).for_each(|(&place, &len)| dims[place] *= len);
    view.placed(&dims, |axis| places[axis])
}

fn index(space: &[usize], axis: usize) -> View {
    lay(&View::index(&[space[axis]], 0), space, &[axis])
}

/// A corner's share along one coordinate, and its slope.
fn share<'a>(interpolation: Interpolation, t: Expr<'a>, corner: Expr<'a>) -> [Expr<'a>; 2] {
    let (far, slope) = match interpolation {
        Interpolation::Linear => (t, 2.0 * corner - 1.0),
        Interpolation::Smoothstep => (t * t * (3.0 - 2.0 * t), (12.0 * corner - 6.0) * t * (1.0 - t)),
        Interpolation::Nearest => return [t.constant(1.0), t.constant(0.0)],
    };
    [corner.select(far, 1.0 - far), slope]
}

/// A vertex's entry within its level, which has `side` vertices along each axis.
fn entry<'a>(Lattice { table_size, tile, .. }: Lattice, vertex: &[Expr<'a>], side: Expr<'a>) -> Expr<'a> {
    let counted = |vertex: &[Expr<'a>], side: Expr<'a>| {
        vertex
            .iter()
            .rev()
            .copied()
            .reduce(|outer, coordinate| outer * side + coordinate)
            .expect("a point has a coordinate")
    };
    let folded = match tile.map(|tile| tile as f64) {
        // Adding a half keeps an inexact quotient off the whole numbers.
        Some(tile) => {
            let wrapped = vertex
                .iter()
                .map(|&coordinate| coordinate - ((coordinate + 0.5) * (1.0 / tile)).floor() * tile);
            counted(&Vec::from_iter(wrapped), side.constant(tile))
        }
        None => {
            let hash = vertex[0].hash(&vertex[1..]);
            let size = table_size as f64;
            hash - (hash * (1.0 / size)).floor() * size
        }
    };
    let vertices = vertex[1..].iter().fold(side, |all, _| all * side);
    vertices.above(table_size as f64).select(folded, counted(vertex, side))
}

/// Also returns each corner's entry and weight, and each point's place within its cell.
pub(super) fn forward(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    shape: &[usize],
) -> (View, Vec<View>) {
    let space = Space::new(w, operands, lattice);
    let count = space.coordinates;
    let interpolation = lattice.interpolation;
    let x = w.reshape(operands[0], &[space.dims[0], 1, count]);
    let resolution = operands[2].along(1, 0, 1, 1);
    let position = w.map(&[&x, &resolution], |v| v[0] * v[1]);
    // A point on the far face belongs to the last cell. The cells of nearest vertices lie around those.
    let is_nearest = interpolation == Interpolation::Nearest;
    let cell = w.map(&[&position, &resolution], |v| match is_nearest {
        true => (v[0] + 0.5).floor(),
        false => v[0].floor().min(v[1] - 1.0),
    });
    let beyond_cell =
        w.map(&[&position, &cell], |v| (v[0] - v[1] - if is_nearest { 0.0 } else { 0.5 }).abs() - 0.5);
    w.mark_kink(&cell, &beyond_cell, &position);
    let within = w.map(&[&position, &cell], |v| v[0] - v[1]);

    let cells = space.by_coordinate(&cell);
    let views: Vec<&View> = cells.iter().chain([&space.resolution, &space.first_entry]).collect();
    let entry = w.map(&views, |v| {
        let vertex = Vec::from_iter((0..count).map(|axis| v[axis] + v[count + axis]));
        v[2 * count + 1] + entry(lattice, &vertex, v[2 * count] + 1.0)
    });
    let shares = space.by_coordinate(&within);
    let weight = w.map(&Vec::from_iter(&shares), |v| {
        let share = |axis: usize| share(interpolation, v[axis], v[count + axis])[0];
        (1..count).fold(share(0), |weight, axis| weight * share(axis))
    });
    let corners: Vec<usize> = (CORNERS..CORNERS + count).collect();
    let value = w.fold(Over::sum(&corners), &[&weight, &space.table, &entry], |v| {
        v[0] * v[1].lookup(space.features, v[2])
    });
    (w.reshape(&value, shape), vec![entry, weight, within])
}

/// The table's gradient. It is summed in units of the largest element of `g`, so that the fixed
/// point follows the gradient's size.
pub(super) fn to_table(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    saved: &[View],
    g: &View,
) -> View {
    let space = Space::new(w, operands, lattice);
    let g = space.gradient(w, g);
    let peak = w.peak(std::slice::from_ref(&g));
    let values = w.map(&[&g, &saved[1]], |v| v[0] * v[1]);
    let mut table = space.table.dims.clone();
    table[0] = operands[1].dims[0];
    let sums = Scattered { peak: Some(peak), ..Scattered::new(&table, (0, true), &values, &saved[0]) }.sum(w);
    w.reshape(&sums, &operands[1].dims)
}

/// The points' gradient: the grid's Wᵀ.
pub(super) fn to_points(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    saved: &[View],
    g: &View,
) -> View {
    let space = Space::new(w, operands, lattice);
    let count = space.coordinates;
    let last = space.dims.len() - 1;
    let g = space.gradient(w, g);
    let pull = w.fold(Over::sum(&[last]), &[&g, &space.table, &saved[0]], |v| {
        v[0] * v[1].lookup(space.features, v[2])
    });
    // The features' axis is free now, and counts the coordinates.
    let coordinate = lay(&View::index(&[count], 0), &space.dims, &[last]);
    let shares = space.by_coordinate(&saved[2]);
    let views: Vec<&View> = shares.iter().chain([&coordinate, &pull, &space.resolution]).collect();
    let gradient = w.fold(Over::sum(&Vec::from_iter(1..last)), &views, |v| {
        (0..count).fold(v[2 * count + 1] * v[2 * count + 2], |slope, axis| {
            let [share, share_slope] = share(lattice.interpolation, v[axis], v[count + axis]);
            slope * v[2 * count].equals(axis as f64).select(share_slope, share)
        })
    });
    w.reshape(&gradient, &operands[0].dims)
}

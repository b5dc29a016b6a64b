//! The hash grid as instructions: a weighted sum of the entries at a cell's corners, and its two
//! derivatives. The loops run over [point, level, one axis of length 2 for each coordinate, feature].

use crate::program::formula::{Expr, OVERFLOW};
use crate::program::{Over, View, Writer};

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
    fn new(w: &mut Writer, operands: &[&View]) -> Self {
        let &[x, table, levels] = operands else { unreachable!("the graph checked the operands") };
        let (coordinates, features) = (x.dims[x.dims.len() - 1], table.dims[1]);
        let dims = [&[x.len() / coordinates, levels.dims[0]], &[2; 3][..coordinates], &[features]].concat();
        let [resolution, first_entry] =
            [0, 1].map(|column| lay(&levels.along(1, column, 1, 1), &dims, &[1, 0]));
        let table = lay(&w.contiguous(table).along(0, 0, 1, 1), &dims, &[0, dims.len() - 1]);
        Self { dims, coordinates, features, resolution, first_entry, table }
    }

    /// From [point, level, coordinate], a view for each coordinate; then the corner's 0 or 1 for each.
    fn by_coordinate(&self, values: &View) -> Vec<View> {
        let all = 0..self.coordinates;
        let own = all.clone().map(|axis| lay(&values.along(2, axis as isize, 1, 1), &self.dims, &[0, 1, 0]));
        own.chain(all.map(|axis| index(&self.dims, CORNERS + axis))).collect()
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

/// A corner's share along one coordinate.
fn share<'a>(within: Expr<'a>, corner: Expr<'a>) -> Expr<'a> {
    corner.select(within, 1.0 - within)
}

/// Also returns each corner's entry and weight, and each point's place within its cell.
pub(super) fn forward(
    w: &mut Writer,
    operands: &[&View],
    table_size: usize,
    shape: &[usize],
) -> (View, Vec<View>) {
    let space = Space::new(w, operands);
    let (count, size) = (space.coordinates, table_size as f64);
    let x = w.reshape(operands[0], &[space.dims[0], 1, count]);
    let resolution = operands[2].along(1, 0, 1, 1);
    let position = w.map(&[&x, &resolution], |v| v[0] * v[1]);
    // A point on the far face belongs to the last cell.
    let cell = w.map(&[&position, &resolution], |v| v[0].floor().min(v[1] - 1.0));
    let beyond_cell = w.map(&[&position, &cell], |v| (v[0] - v[1] - 0.5).abs() - 0.5);
    w.mark_kink(&cell, &beyond_cell, &position);
    let within = w.map(&[&position, &cell], |v| v[0] - v[1]);

    let cells = space.by_coordinate(&cell);
    let views: Vec<&View> = cells.iter().chain([&space.resolution, &space.first_entry]).collect();
    let entry = w.map(&views, |v| {
        let vertex = |axis: usize| if axis < count { v[axis] + v[count + axis] } else { v[0].constant(0.0) };
        let side = v[2 * count] + 1.0;
        let (dense, vertices) = (0..count - 1)
            .rev()
            .fold((vertex(count - 1), side), |(dense, all), axis| (dense * side + vertex(axis), all * side));
        let hash = vertex(0).hash(vertex(1), vertex(2));
        v[2 * count + 1] + vertices.above(size).select(hash - (hash * (1.0 / size)).floor() * size, dense)
    });
    let shares = space.by_coordinate(&within);
    let weight = w.map(&Vec::from_iter(&shares), |v| {
        (1..count).fold(share(v[0], v[count]), |weight, axis| weight * share(v[axis], v[count + axis]))
    });
    let corners: Vec<usize> = (CORNERS..CORNERS + count).collect();
    let value = w.fold(Over::sum(&corners), &[&weight, &space.table, &entry], |v| {
        v[0] * v[1].lookup(space.features, v[2])
    });
    (w.reshape(&value, shape), vec![entry, weight, within])
}

/// The table's gradient. It is summed in units of the largest element of `g`, so that the fixed
/// point follows the gradient's size.
pub(super) fn to_table(w: &mut Writer, operands: &[&View], saved: &[View], g: &View) -> View {
    let space = Space::new(w, operands);
    let g = space.gradient(w, g);
    let all: Vec<usize> = (0..g.dims.len()).collect();
    let peak = w.fold(Over::max(&all).and_rows(true), &[&g], |v| v[0].magnitude());
    let peak = w.reshape(&peak, &[]);
    let unit = w.map(&[&peak], |v| v[0].max(1e-37).min(1e37));
    let values = w.map(&[&g, &unit, &saved[1]], |v| v[0] / v[1] * v[2]);
    let mut table = space.table.dims.clone();
    table[0] = operands[1].dims[0];
    let sums = w.scatter(&table, Over::sum(&[0]).and_rows(true), &values, &saved[0]);
    let sums = w.reshape(&sums, &operands[1].dims);
    // Fixed point has no infinity, so a gradient beyond its range is made one here.
    w.map(&[&sums, &unit], |v| v[0] * v[1] + v[1].below(1e37).select(0.0, v[1] * OVERFLOW))
}

/// The points' gradient: the grid's Wᵀ.
pub(super) fn to_points(w: &mut Writer, operands: &[&View], saved: &[View], g: &View) -> View {
    let space = Space::new(w, operands);
    let (count, last) = (space.coordinates, space.dims.len() - 1);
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
            let corner = v[count + axis];
            slope * v[2 * count].equals(axis as f64).select(2.0 * corner - 1.0, share(v[axis], corner))
        })
    });
    w.reshape(&gradient, &operands[0].dims)
}

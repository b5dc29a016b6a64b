//! The hash grid as instructions: a weighted sum of the entries at a cell's corners, and its two
//! derivatives. The loops run over [point, level, an axis of corners for each coordinate, feature].

use crate::base::bits::BitDepth;
use crate::graph::grid::{Interpolation, Lattice, MOST_COORDINATES};
use crate::program::formula::Expr;
use crate::program::{Over, Scattered, View, Writer};

/// The axis of a loop at which the corners' axes start.
const CORNERS: usize = 2;

/// The loop, and the operands laid out on it.
struct Space {
    dims: Vec<usize>,
    lattice: Lattice,
    coordinates: usize,
    features: usize,
    /// The first entry, for [`Expr::lookup`].
    table: View,
}

/// What the forward pass keeps.
struct Found<'a> {
    /// Each corner's entry and weight.
    entry: &'a View,
    weight: &'a View,
    /// On [point, level, coordinate]: the place within the cell, and the cells of the axis.
    within: &'a View,
    cells: &'a View,
    /// In a quantised grid, the entries' values as they count.
    rounded: Option<&'a View>,
}

impl<'a> Found<'a> {
    fn of(saved: &'a [View]) -> Self {
        Self {
            entry: &saved[0],
            weight: &saved[1],
            within: &saved[2],
            cells: &saved[3],
            rounded: saved.get(4),
        }
    }
}

impl Space {
    fn new(w: &mut Writer, operands: &[&View], lattice: Lattice) -> Self {
        let &[x, table, levels, ref mip @ ..] = operands else {
            unreachable!("the graph checked the operands")
        };
        let coordinates = x.dims[x.dims.len() - 1];
        let features = table.dims[1];
        let levels = if mip.is_empty() { levels.dims[0] } else { 1 };
        let corners = [if lattice.interpolation == Interpolation::Nearest { 1 } else { 2 }; MOST_COORDINATES];
        let dims = [&[x.len() / coordinates, levels], &corners[..coordinates], &[features]].concat();
        let table = lay(&w.contiguous(table).along(0, 0, 1, 1), &dims, &[0, dims.len() - 1]);
        Self { dims, lattice, coordinates, features, table }
    }

    /// One of the numbers that each point has for each level.
    fn column(&self, values: &View, column: usize) -> View {
        lay(&values.along(2, column as isize, 1, 1), &self.dims, &[0, 1, 0])
    }

    /// From [point, level, coordinate], a view for each coordinate; then the corner's 0 or 1 for each.
    fn by_coordinate(&self, values: &View) -> Vec<View> {
        let all = 0..self.coordinates;
        let corners = all.clone().map(|axis| index(&self.dims, CORNERS + axis));
        all.map(|axis| self.column(values, axis)).chain(corners).collect()
    }

    /// The axes of corners that the result is summed over.
    fn blended(&self) -> Vec<usize> {
        let blends = self.lattice.interpolation != Interpolation::Corners;
        (CORNERS..CORNERS + self.coordinates).filter(|_| blends).collect()
    }

    /// The gradient at the grid's result.
    fn gradient(&self, w: &mut Writer, g: &View) -> View {
        let mut dims = self.dims.clone();
        self.blended().into_iter().for_each(|axis| dims[axis] = 1);
        w.reshape(g, &dims)
    }

    /// The sums of `factor` times the entries' values.
    fn weighted(&self, w: &mut Writer, axes: &[usize], factor: &View, found: &Found) -> View {
        match found.rounded {
            Some(values) => w.fold(Over::sum(axes), &[values, factor], |v| v[0] * v[1]),
            None => w.fold(Over::sum(axes), &[factor, &self.table, found.entry], |v| {
                v[0] * v[1].lookup(self.features, v[2])
            }),
        }
    }

    /// The entries' values in their steps. Derivatives pass straight through the rounding.
    fn rounded(&self, w: &mut Writer, entry: &View, bits: BitDepth) -> View {
        let steps = f64::from(bits.steps());
        let stored = w.map(&[&self.table, entry], |v| v[0].lookup(self.features, v[1]));
        let rounded = w
            .map(&[&stored], |v| ((v[0] * steps).floor().max(-steps).min(steps - 1.0) + 0.5) * steps.recip());
        w.set_tangent(&rounded, move |_, tangents| tangents.of(&stored));
        rounded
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
        Interpolation::Nearest | Interpolation::Corners => return [t.constant(1.0), t.constant(0.0)],
    };
    [corner.select(far, 1.0 - far), slope]
}

/// A corner's vertex along an axis of so many cells. The corner may lie one beyond either end.
fn vertex<'a>(lattice: Lattice, corner: Expr<'a>, cells: Expr<'a>) -> Expr<'a> {
    match lattice {
        Lattice { wraps: true, .. } => {
            corner.below(0.0).select(cells - 1.0, corner.below(cells).select(corner, corner - cells))
        }
        Lattice { centred: true, .. } => corner.max(0.0).min(cells - 1.0),
        _ => corner,
    }
}

/// A vertex's entry within its level, which has so many vertices along its `sides`.
fn entry<'a>(Lattice { table_size, tile, .. }: Lattice, vertex: &[Expr<'a>], sides: &[Expr<'a>]) -> Expr<'a> {
    let counted = |vertex: &[Expr<'a>], sides: &[Expr<'a>]| {
        let (&last, rest) = vertex.split_last().expect("a point has a coordinate");
        rest.iter().zip(sides).rev().fold(last, |outer, (&coordinate, &side)| outer * side + coordinate)
    };
    let folded = match tile.map(|tile| tile as f64) {
        // Adding a half keeps an inexact quotient off the whole numbers.
        Some(tile) => {
            let wrapped = vertex
                .iter()
                .map(|&coordinate| coordinate - ((coordinate + 0.5) * (1.0 / tile)).floor() * tile);
            counted(&Vec::from_iter(wrapped), &[sides[0].constant(tile); MOST_COORDINATES])
        }
        None => {
            let hash = vertex[0].hash(&vertex[1..]);
            let size = table_size as f64;
            hash - (hash * (1.0 / size)).floor() * size
        }
    };
    let vertices = sides[1..].iter().fold(sides[0], |all, &side| all * side);
    vertices.above(table_size as f64).select(folded, counted(vertex, sides))
}

/// Also returns what [`Found`] names.
pub(super) fn forward(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    shape: &[usize],
) -> (View, Vec<View>) {
    let space = Space::new(w, operands, lattice);
    let count = space.coordinates;
    let x = w.reshape(operands[0], &[space.dims[0], 1, count]);
    let mut levels = w.reshape(operands[2], &[1, operands[2].dims[0], count + 1]);
    if let Some(level) = operands.get(3) {
        let level = w.reshape(level, &[space.dims[0], 1, 1]);
        levels = w.gather(&levels, 1, &level);
    }
    let cells = levels.along(2, 0, 1, count);
    let position = w.map(&[&x, &cells], |v| if lattice.centred { v[0] * v[1] - 0.5 } else { v[0] * v[1] });
    // A point on the far face belongs to the last cell. The cells of nearest vertices lie around those.
    let is_nearest = lattice.interpolation == Interpolation::Nearest;
    let cell = w.map(&[&position, &cells], |v| match is_nearest {
        true => (v[0] + 0.5).floor(),
        false => v[0].floor().min(v[1] - 1.0),
    });
    let beyond_cell =
        w.map(&[&position, &cell], |v| (v[0] - v[1] - if is_nearest { 0.0 } else { 0.5 }).abs() - 0.5);
    w.mark_kink(&cell, &beyond_cell, &position);
    let within = w.map(&[&position, &cell], |v| v[0] - v[1]);

    let of_level = (0..=count).map(|column| space.column(&levels, column));
    let views = Vec::from_iter(space.by_coordinate(&cell).into_iter().chain(of_level));
    let entry = w.map(&Vec::from_iter(&views), |v| {
        let (cells, first) = (&v[2 * count..3 * count], v[3 * count]);
        let corner =
            Vec::from_iter((0..count).map(|axis| vertex(lattice, v[axis] + v[count + axis], cells[axis])));
        let sides = Vec::from_iter(cells.iter().map(|&cells| cells + lattice.spare_vertices() as f64));
        first + entry(lattice, &corner, &sides)
    });
    let shares = space.by_coordinate(&within);
    let weight = w.map(&Vec::from_iter(&shares), |v| {
        let share = |axis: usize| share(lattice.interpolation, v[axis], v[count + axis])[0];
        (1..count).fold(share(0), |weight, axis| weight * share(axis))
    });
    let rounded = lattice.bits.map(|bits| space.rounded(w, &entry, bits));
    let saved = Vec::from_iter([entry, weight, within, cells].into_iter().chain(rounded));
    let found = Found::of(&saved);
    let value = space.weighted(w, &space.blended(), found.weight, &found);
    (w.reshape(&value, shape), saved)
}

/// Each corner's entry, and what the table's gradient gets there.
pub(super) fn table_terms(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    saved: &[View],
    g: &View,
) -> [View; 2] {
    let Found { entry, weight, .. } = Found::of(saved);
    let g = Space::new(w, operands, lattice).gradient(w, g);
    [entry.clone(), w.map(&[&g, weight], |v| v[0] * v[1])]
}

/// The table's gradient, summed over the rows if `rows`. That sum is in units of the largest element of `g`, so that the
/// fixed point follows the gradient's size.
pub(super) fn to_table(
    w: &mut Writer,
    operands: &[&View],
    lattice: Lattice,
    saved: &[View],
    g: &View,
    rows: bool,
) -> View {
    let [entry, values] = table_terms(w, operands, lattice, saved, g);
    let mut table = Space::new(w, operands, lattice).table.dims;
    table[0] = operands[1].dims[0];
    let peak = rows.then(|| w.peak(std::slice::from_ref(g)));
    let sums = Scattered { peak, ..Scattered::new(&table, (0, rows), &values, &entry) }.sum(w);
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
    let found = Found::of(saved);
    let count = space.coordinates;
    let last = space.dims.len() - 1;
    let g = space.gradient(w, g);
    let pull = space.weighted(w, &[last], &g, &found);
    // The features' axis is free now, and counts the coordinates.
    let coordinate = lay(&View::index(&[count], 0), &space.dims, &[last]);
    let cells = lay(found.cells, &space.dims, &[0, 1, last]);
    let shares = space.by_coordinate(found.within);
    let views: Vec<&View> = shares.iter().chain([&coordinate, &pull, &cells]).collect();
    let gradient = w.fold(Over::sum(&Vec::from_iter(1..last)), &views, |v| {
        (0..count).fold(v[2 * count + 1] * v[2 * count + 2], |slope, axis| {
            let [share, share_slope] = share(lattice.interpolation, v[axis], v[count + axis]);
            slope * v[2 * count].equals(axis as f64).select(share_slope, share)
        })
    });
    w.reshape(&gradient, &operands[0].dims)
}

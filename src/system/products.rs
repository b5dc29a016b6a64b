//! Products of stacks of matrices as instructions, and their derivatives.

use super::derivatives::broadcast_axes;
use crate::graph::shapes;
use crate::program::{Over, View, Writer};

/// The two factors on the axes [stacks…, m, n, k].
fn product_space(a: &View, b: &View) -> (View, View) {
    let out = shapes::product(&a.dims, &b.dims).expect("the graph checked the shapes");
    let space = [&out, &a.dims[a.dims.len() - 1..]].concat();
    let m = out.len() - 2;
    let n = out.len() - 1;
    let k = out.len();
    let lay = |view: &View, last_two: [usize; 2]| {
        let rank = view.dims.len();
        view.placed(
            &space,
            |axis| if axis + 2 < rank { axis + out.len() - rank } else { last_two[axis + 2 - rank] },
        )
    };
    (lay(a, [m, k]), lay(b, [k, n]))
}

/// If `like` has the result's shape, the result is laid out as that is.
pub(super) fn product(w: &mut Writer, a: &View, b: &View, like: Option<&View>) -> View {
    let (a, b) = product_space(a, b);
    let k = a.dims.len() - 1;
    let axes = Vec::from_iter(0..k);
    let order = like.filter(|like| like.dims == a.dims[..k]).map_or(axes.clone(), View::order);
    let sums = contract(w, [&a, &b], Over::sum(&[k]), &axes, &order);
    w.reshape(&sums, &a.dims[..k])
}

/// The gradient of the factor of this number, summed over the rows if `rows`. It is laid out as the factor is,
/// so that the gradient of a transposed weight needs no transposing back.
pub(super) fn product_gradient(
    w: &mut Writer,
    factors: [&View; 2],
    number: usize,
    g: &View,
    rows: bool,
) -> View {
    let (a, b) = product_space(factors[0], factors[1]);
    let g = g.placed(&a.dims, |axis| axis);
    let m = a.dims.len() - 3;
    let n = a.dims.len() - 2;
    let k = a.dims.len() - 1;
    let (other, matrix_axes, inner) = if number == 0 { (&b, [m, k], n) } else { (&a, [k, n], m) };
    let stacks = factors[number].dims.len() - 2;
    let axes: Vec<usize> = (m - stacks..m).chain(matrix_axes).collect();
    let mut folded = broadcast_axes(&factors[number].dims[..stacks], &a.dims[..m]);
    folded.push(inner);
    contract(w, [&g, other], Over::sum(&folded).and_rows(rows), &axes, &factors[number].order())
}

/// Folds the product of two views into a result whose axes are the loop's `axes`, and lie in memory in `order`.
fn contract(w: &mut Writer, factors: [&View; 2], over: Over, axes: &[usize], order: &[usize]) -> View {
    let mut loops: Vec<usize> = order.iter().map(|&axis| axes[axis]).collect();
    loops.extend((0..factors[0].dims.len()).filter(|axis| !axes.contains(axis)));
    let product = w.fold(over.in_order(&loops), &factors, |v| v[0] * v[1]);
    let dims = Vec::from_iter(axes.iter().map(|&axis| product.dims[axis]));
    product.placed(&dims, |axis| axes.iter().position(|&kept| kept == axis).expect("the others are folded"))
}

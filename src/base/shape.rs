//! Shapes: their sizes, strides and broadcasting.

/// The indices start, start + step, … of one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Range {
    pub start: usize,
    pub step: isize,
    pub len: usize,
}

/// The number of elements in a shape, unless it overflows.
pub(crate) fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1_usize, |count, &len| count.checked_mul(len))
}

/// The shape that two shapes broadcast to, by NumPy's rule.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>, String> {
    let rank = a.len().max(b.len());
    let len = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |shape_axis| shape[shape_axis])
    };
    (0..rank)
        .map(|axis| match (len(a, axis), len(b, axis)) {
            (1, other) | (other, 1) => Ok(other),
            (one, other) if one == other => Ok(one),
            _ => Err(format!("shapes {a:?} and {b:?} do not broadcast")),
        })
        .collect()
}

/// The steps between neighbours along each axis, in row-major order.
pub(crate) fn contiguous_strides(dims: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; dims.len()];
    for axis in (1..dims.len()).rev() {
        strides[axis - 1] = strides[axis] * dims[axis] as isize;
    }
    strides
}

/// The index along each axis of the element of this number, in row-major order.
pub(crate) fn place_of(mut number: usize, shape: &[usize]) -> Vec<usize> {
    let mut place = shape.to_vec();
    for index in place.iter_mut().rev() {
        (*index, number) = (number % *index, number / *index);
    }
    place
}

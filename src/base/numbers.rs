//! Small computations on lists of numbers.

/// The Euclidean norm. It is right over the whole range of `f64`.
pub(crate) fn norm(values: impl IntoIterator<Item = impl Into<f64>>) -> f64 {
    // In units of the largest magnitude so far, as in LAPACK.
    let mut unit = 0.0_f64;
    let mut squares = 0.0;
    for size in values.into_iter().map(|value| value.into().abs()) {
        if size > unit {
            (unit, squares) = (size, 1.0 + squares * (unit / size).powi(2));
        } else if size != 0.0 {
            squares += if size == unit { 1.0 } else { (size / unit).powi(2) };
        }
    }
    if squares.is_nan() { f64::NAN } else { unit * squares.sqrt() }
}

/// The place of the first largest value; 0 if there are none.
pub(crate) fn argmax(values: impl IntoIterator<Item = f32>) -> usize {
    let numbered = values.into_iter().enumerate();
    numbered.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |best| best.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_norm_keeps_its_digits_where_the_squares_leave_the_range() {
        for unit in [1e-200, 1.0, 1e200] {
            assert!((norm([3.0 * unit, 0.0, -4.0 * unit]) / unit - 5.0).abs() < 1e-14);
        }
        assert_eq!([norm([0.0; 2]), norm([1.0, f64::INFINITY, f64::INFINITY])], [0.0, f64::INFINITY]);
        assert!(norm([0.0, f64::NAN, 1.0]).is_nan());
    }

    #[test]
    fn the_first_of_equal_values_is_the_largest() {
        assert_eq!(argmax([1.0, 3.0, 3.0, 2.0]), 1);
    }
}

//! The least and the greatest eigenvalue of a symmetric matrix, by Householder's reduction to
//! tridiagonal form and bisection on Sturm's count. Unlike power iteration, it cannot stop short.

use rayon::prelude::*;

/// Rows that a thread takes at least.
const ROWS_IN_TASK: usize = 256;
/// These narrow an interval down to the rounding of its ends.
const HALVINGS: usize = 64;

/// `matrix` has `side` rows of `side` elements, and is overwritten.
pub(super) fn extremes(matrix: &mut [f64], side: usize) -> [f64; 2] {
    let beside = tridiagonalise(matrix, side);
    let diagonal: Vec<f64> = matrix.iter().copied().step_by(side + 1).collect();
    let peak = |values: &[f64]| values.iter().fold(0.0, |peak: f64, value| peak.max(value.abs()));
    let radius = peak(&diagonal) + 2.0 * peak(&beside);
    if !diagonal.iter().all(|value| value.is_finite()) {
        return [f64::NAN; 2];
    }
    // As many eigenvalues lie below x as the factorisation of T − x·I has negative pivots.
    let count_below = |x: f64| {
        let pivots = diagonal.iter().zip(&beside).scan(1.0, |pivot: &mut f64, (own, beside)| {
            *pivot = own - x - beside * beside / *pivot;
            if *pivot == 0.0 {
                *pivot = -f64::MIN_POSITIVE;
            }
            Some(*pivot)
        });
        pivots.filter(|&pivot| pivot < 0.0).count()
    };
    [1, side].map(|rank| {
        let halve = |(low, high): (f64, f64), _| match 0.5 * (low + high) {
            middle if count_below(middle) >= rank => (low, middle),
            middle => (middle, high),
        };
        (0..HALVINGS).fold((-radius, radius), halve).1
    })
}

/// Leaves the diagonal in place, and returns the element before it in each row.
fn tridiagonalise(matrix: &mut [f64], side: usize) -> Vec<f64> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut beside = vec![0.0; side];
    for next in 1..side {
        let (done, rest) = matrix.split_at_mut(next * side);
        let mut v = done[done.len() - side + next..].to_vec();
        beside[next] = dot(&v, &v).sqrt();
        if beside[next] < f64::MIN_POSITIVE.sqrt() {
            continue;
        }
        // The mirror I − 2vvᵀ turns the rest of the row onto its first axis.
        v[0] += beside[next].copysign(v[0]);
        let length = dot(&v, &v).sqrt();
        v.iter_mut().for_each(|v| *v /= length);
        let rows = rest.par_chunks(side).with_min_len(ROWS_IN_TASK);
        let mut q: Vec<f64> = rows.map(|row| dot(&row[next..], &v)).collect();
        let along = dot(&q, &v);
        q.iter_mut().zip(&v).for_each(|(q, v)| *q = 2.0 * (*q - along * v));
        rest.par_chunks_mut(side).with_min_len(ROWS_IN_TASK).enumerate().for_each(|(i, row)| {
            let (v_i, q_i) = (v[i], q[i]);
            row[next..].iter_mut().zip(v.iter().zip(&q)).for_each(|(a, (v, q))| *a -= v_i * q + q_i * v);
        });
    }
    beside
}

#[cfg(test)]
mod tests {
    use super::extremes;

    #[test]
    fn a_dense_matrix_has_the_extremes_of_its_closed_form() {
        // min(i, j) has the eigenvalues 1 / (4 sin²((2k − 1)π / (4n + 2))).
        for side in [1, 2, 3, 40] {
            let mut matrix: Vec<f64> =
                (0..side * side).map(|at| (at / side).min(at % side) as f64 + 1.0).collect();
            let exact = [side, 1].map(|k| {
                0.25 / ((2 * k - 1) as f64 * std::f64::consts::PI / (4 * side + 2) as f64).sin().powi(2)
            });
            for (got, want) in extremes(&mut matrix, side).into_iter().zip(exact) {
                assert!((got - want).abs() < 1e-11 * want, "{got} for {want}, at side {side}");
            }
        }
    }

    #[test]
    fn zero_diagonal_and_singular_matrices_are_no_special_cases() {
        assert_eq!(extremes(&mut [0.0; 9], 3), [0.0, 0.0]);
        for (mut matrix, want) in [([4.0, 0.0, 0.0, 1.0], [1.0, 4.0]), ([1.0; 4], [0.0, 2.0])] {
            let got = extremes(&mut matrix, 2);
            assert!((got[0] - want[0]).abs() < 1e-14 && (got[1] - want[1]).abs() < 1e-14, "{got:?}");
        }
    }
}

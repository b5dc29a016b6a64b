//! The least and the greatest eigenvalue of a Gram matrix.
//!
//! Lanczos's iteration finds the greatest, and on the inverse the least. It approaches the greatest from below,
//! so that is accepted only once a Cholesky factor proves that none lies above it: the audit's bound rests on that.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::dense::{MatrixStrides, multiply};

/// The columns of a block, and the rows that a thread takes at least.
const BLOCK: usize = 96;
/// These narrow an interval down to the rounding of its ends.
const HALVINGS: usize = 64;
/// An estimate has settled once some more steps raise it by less than this share.
const SETTLED: f64 = 1e-11;
const STEPS_APART: usize = 6;
/// No eigenvalue lies further above the greatest that is found than this share.
const PROVEN: f64 = 1e-8;

/// The lower triangle of a symmetric matrix, in a square of `side` rows.
pub(crate) struct Symmetric {
    values: Vec<f64>,
    side: usize,
}

impl Symmetric {
    /// M·Mᵀ, for an M with `side` rows and these strides.
    pub fn gram(matrix: &[f64], side: usize, strides: [isize; 2]) -> Self {
        let mut values = vec![0.0; side * side];
        let depth = matrix.len() / side;
        let transposed = MatrixStrides { offset: 0, strides: [strides[1], strides[0]] };
        values.par_chunks_mut(2 * BLOCK * side).enumerate().with_max_len(1).for_each(|(number, band)| {
            let first = number * 2 * BLOCK;
            let rows = band.len() / side;
            let band_strides = MatrixStrides { offset: first as isize * strides[0], strides };
            multiply(
                [rows, first + rows, depth],
                (band, MatrixStrides::dense(side)),
                (matrix, band_strides),
                (matrix, transposed),
                false,
                false,
            );
        });
        Self { values, side }
    }

    pub fn extremes(&self) -> [f64; 2] {
        let trace: f64 = self.values.iter().step_by(self.side + 1).sum();
        if !trace.is_normal() {
            return [if trace.is_finite() { 0.0 } else { f64::NAN }; 2];
        }
        let is_proven = |found: f64| self.factor(-1.0, found * (1.0 + PROVEN)).is_some();
        let greatest = greatest(self.side, |v| self.times(v), is_proven);
        // A singular matrix has a factor only after a shift that outweighs its rounding.
        let mut shifts =
            std::iter::successors(Some(1e-15 * greatest), |shift| Some(8.0 * shift)).take(HALVINGS);
        let least = shifts.find_map(|shift| {
            let factor = self.factor(1.0, shift)?;
            Some(self::greatest(self.side, |v| factor.solve(v, shift), |_| true).recip() * shift - shift)
        });
        [least.map_or(f64::NAN, |least| least.clamp(0.0, greatest)), greatest]
    }

    /// Each row up to its diagonal.
    fn rows(&self) -> impl DoubleEndedIterator<Item = (usize, &[f64])> + ExactSizeIterator {
        self.values.chunks(self.side).enumerate().map(|(i, row)| (i, &row[..=i]))
    }

    fn times(&self, v: &[f64]) -> Vec<f64> {
        // The rows are dealt out to a number of tasks that follows from the size alone.
        let tasks = (self.side / BLOCK / 2).clamp(1, 16);
        let part = |task: usize| {
            let mut sums = vec![0.0; self.side];
            for (i, row) in self.rows().skip(task).step_by(tasks) {
                sums[i] += dot(row, &v[..=i]);
                subtract(&mut sums[..i], -v[i], row);
            }
            sums
        };
        let mut parts: Vec<Vec<f64>> = (0..tasks).into_par_iter().map(part).collect();
        let mut sums = parts.swap_remove(0);
        parts.iter().for_each(|part| subtract(&mut sums, -1.0, part));
        sums
    }

    /// The L with L·Lᵀ = `sign` · A + `shift` · I, if that is positive definite.
    fn factor(&self, sign: f64, shift: f64) -> Option<Self> {
        let side = self.side;
        let mut values = vec![0.0; self.values.len()];
        for first in (0..side).step_by(BLOCK) {
            let width = BLOCK.min(side - first);
            // What the columns before this block have explained already.
            let mut panel = vec![0.0; (side - first) * width];
            let rows = MatrixStrides { offset: (first * side) as isize, ..MatrixStrides::dense(side) };
            let columns = MatrixStrides { strides: [1, side as isize], ..rows };
            if first > 0 {
                multiply(
                    [side - first, width, first],
                    (&mut panel, MatrixStrides::dense(width)),
                    (&values, rows),
                    (&values, columns),
                    false,
                    true,
                );
            }
            let (corner, below) = values[first * side..].split_at_mut(width * side);
            let left = |i: usize, j: usize| {
                sign * self.values[(first + i) * side + first + j] - panel[i * width + j]
            };
            let eliminate = |corner: &[f64], i: usize, row: &mut [f64]| {
                for (j, above) in corner.chunks(side).enumerate() {
                    row[j] = (left(i, j) - dot(&row[..j], &above[first..][..j])) / above[first + j];
                }
            };
            for i in 0..width {
                let (above, row) = corner.split_at_mut(i * side);
                let row = &mut row[first..];
                eliminate(above, i, row);
                row[i] =
                    Some(left(i, i) + shift - dot(&row[..i], &row[..i])).filter(|&pivot| pivot > 0.0)?.sqrt();
            }
            let below = below.par_chunks_mut(side).enumerate().with_min_len(BLOCK);
            below.for_each(|(i, row)| eliminate(corner, width + i, &mut row[first..]));
        }
        Some(Self { values, side })
    }

    /// For a factor L: `scale` · (L·Lᵀ)⁻¹ · v.
    fn solve(&self, v: &[f64], scale: f64) -> Vec<f64> {
        let mut x = Vec::from_iter(v.iter().map(|v| scale * v));
        self.rows().for_each(|(i, row)| x[i] = (x[i] - dot(&row[..i], &x[..i])) / row[i]);
        for (i, row) in self.rows().rev() {
            x[i] /= row[i];
            let solved = x[i];
            subtract(&mut x[..i], solved, row);
        }
        x
    }
}

/// The greatest eigenvalue of a symmetric map. It goes on until the estimate has settled and is accepted, and at
/// the latest ends with a basis of the whole space.
fn greatest(side: usize, map: impl Fn(&[f64]) -> Vec<f64>, accept: impl Fn(f64) -> bool) -> f64 {
    let mut random = fastrand::Rng::with_seed(0);
    let mut basis = Vec::<Vec<f64>>::new();
    let mut diagonal = Vec::new();
    let mut beside = Vec::new();
    let mut next = vec![0.0; side];
    let mut known = 0.0;
    let mut refused = 0.0;
    // Twice, since the first time leaves its own rounding behind.
    let orthogonalise = |v: &mut [f64], basis: &[Vec<f64>]| {
        basis.iter().chain(basis).for_each(|other| subtract(v, dot(v, other), other));
        dot(v, v).sqrt()
    };
    for step in 1..=side {
        let whole = dot(&next, &next).sqrt();
        let mut length = orthogonalise(&mut next, &basis);
        // Where the basis spans an invariant subspace, it goes on in any new direction.
        let is_closed = length <= 1e-14 * whole;
        beside.push(if is_closed { 0.0 } else { length });
        if is_closed {
            next.fill_with(|| random.f64() - 0.5);
            length = orthogonalise(&mut next, &basis);
        }
        let v = Vec::from_iter(next.iter().map(|value| value / length));
        next = map(&v);
        diagonal.push(dot(&next, &v));
        basis.push(v);
        if step % STEPS_APART == 0 {
            let found = greatest_of_tridiagonal(&diagonal, &beside);
            if found <= known * (1.0 + SETTLED) && found > refused * (1.0 + PROVEN) {
                if accept(found) {
                    return found;
                }
                refused = found;
            }
            known = found;
        }
    }
    greatest_of_tridiagonal(&diagonal, &beside)
}

/// By bisection: all eigenvalues lie below x if the factorisation of T − x·I has only negative pivots. `beside`
/// has the element before the diagonal in each row.
pub(crate) fn greatest_of_tridiagonal(diagonal: &[f64], beside: &[f64]) -> f64 {
    let peak = |values: &[f64]| values.iter().fold(0.0, |peak: f64, value| peak.max(value.abs()));
    let is_above = |x: f64| {
        let next = |pivot: f64, (on_diagonal, beside): (&f64, &f64)| {
            Some(on_diagonal - x - beside / pivot * beside).filter(|&pivot| pivot < 0.0)
        };
        diagonal.iter().zip(beside).try_fold(1.0, next).is_some()
    };
    let halve = |(low, high): (f64, f64), _| match 0.5 * (low + high) {
        middle if is_above(middle) => (low, middle),
        middle => (middle, high),
    };
    (0..HALVINGS).fold((0.0, peak(diagonal) + 2.0 * peak(beside)), halve).1
}

pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    struct Dot<'a>(&'a [f64], &'a [f64]);
    impl WithSimd for Dot<'_> {
        type Output = f64;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> f64 {
            let (a, a_rest) = S::as_simd_f64s(self.0);
            let (b, b_rest) = S::as_simd_f64s(self.1);
            let mut sum = simd.splat_f64s(0.0);
            for (&a, &b) in a.iter().zip(b) {
                sum = simd.add_f64s(sum, simd.mul_f64s(a, b));
            }
            simd.reduce_sum_f64s(sum) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
        }
    }
    Arch::new().dispatch(Dot(a, b))
}

/// Takes a multiple of `vector` off `from`.
pub(crate) fn subtract(from: &mut [f64], factor: f64, vector: &[f64]) {
    from.iter_mut().zip(vector).for_each(|(from, value)| *from -= factor * value);
}

#[cfg(test)]
mod tests {
    use super::Symmetric;

    fn extremes(side: usize, element: impl Fn(usize, usize) -> f64) -> [f64; 2] {
        Symmetric { values: (0..side * side).map(|at| element(at / side, at % side)).collect(), side }
            .extremes()
    }

    #[test]
    fn a_dense_matrix_has_the_extremes_of_its_closed_form() {
        // min(i, j) has the eigenvalues 1 / (4 sin²((2k − 1)π / (4n + 2))).
        for side in [1, 2, 3, 40, 300] {
            let exact = [side, 1].map(|k| {
                0.25 / ((2 * k - 1) as f64 * std::f64::consts::PI / (4 * side + 2) as f64).sin().powi(2)
            });
            for (got, want) in extremes(side, |i, j| i.min(j) as f64 + 1.0).into_iter().zip(exact) {
                assert!((got - want).abs() < 1e-11 * want, "{got} for {want}, at side {side}");
            }
        }
    }

    #[test]
    fn zero_diagonal_and_singular_matrices_are_no_special_cases() {
        assert_eq!(extremes(3, |_, _| 0.0), [0.0, 0.0]);
        for (matrix, want) in [([4.0, 0.0, 0.0, 1.0], [1.0, 4.0]), ([1.0; 4], [0.0, 2.0])] {
            let got = extremes(2, |i, j| matrix[2 * i + j]);
            assert!((got[0] - want[0]).abs() < 1e-14 && (got[1] - want[1]).abs() < 1e-14, "{got:?}");
        }
        assert!(extremes(2, |_, _| f64::INFINITY)[1].is_nan());
    }

    #[test]
    fn an_eigenvalue_that_the_start_all_but_misses_is_still_found() {
        // I + 10⁻⁶·uuᵀ, with u at right angles to the iteration's first vector, on which it therefore settles at 1.
        let side = 200;
        let mut random = fastrand::Rng::with_seed(0);
        let [a, b] = [(); 2].map(|()| random.f64() - 0.5);
        let u = |i: usize| [b, -a].get(i).map_or(0.0, |value| value / a.hypot(b));
        let [least, greatest] = extremes(side, |i, j| f64::from(i == j) + 1e-6 * u(i) * u(j));
        assert!((least - 1.0).abs() < 1e-11 && (greatest - 1.000001).abs() < 1e-11, "{least}, {greatest}");
    }

    #[test]
    fn a_gram_matrix_is_that_of_the_rows_in_either_layout() {
        let side = 200;
        let depth = 7;
        let matrix = Vec::from_iter((0..side * depth).map(|at| (at % 11) as f64));
        for [down, along] in [[depth, 1], [1, side]] {
            for (i, row) in Symmetric::gram(&matrix, side, [down as isize, along as isize]).rows() {
                let element = |j: usize| {
                    (0..depth).map(|k| matrix[i * down + k * along] * matrix[j * down + k * along]).sum()
                };
                assert_eq!(row, Vec::<f64>::from_iter((0..=i).map(element)));
            }
        }
    }
}

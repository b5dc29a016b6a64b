//! Real spherical harmonics, as polynomials of a direction (x, y, z).
//!
//! Y(l, m) is a polynomial in z, times the real part of (x + iy)ᵐ, or for a negative m the imaginary part of (x + iy)⁻ᵐ.

use std::f64::consts::PI;

use super::{Builder, Value};
use crate::base::Array;

const MOST_DEGREE: usize = 8;

/// The coefficient of zᵏ in Y(l, ±m): that of the m-th derivative of Legendre's polynomial, normalised, with the
/// Condon–Shortley sign.
fn coefficient(l: usize, m: usize, k: usize) -> f64 {
    let factorial = |n: usize| (1..=n).map(|factor| factor as f64).product::<f64>();
    let Some(j) = l.checked_sub(m + k).filter(|gap| gap % 2 == 0).map(|gap| gap / 2) else { return 0.0 };
    let legendre =
        factorial(2 * (l - j)) / (factorial(j) * factorial(l - j) * factorial(k) * 2f64.powi(l as i32));
    let square = (2 * l + 1) as f64 / (4.0 * PI) * factorial(l - m) / factorial(l + m);
    (-1f64).powi((j + m) as i32) * legendre * (square * if m == 0 { 1.0 } else { 2.0 }).sqrt()
}

impl Builder {
    /// The real spherical harmonics of the bands 0 to `degree` − 1, for unit vectors on the last axis. Band l has the
    /// orders −l to l, so there are `degree`² values. The degree is at most 8.
    pub fn spherical_harmonics(&mut self, direction: Value, degree: usize) -> Value {
        if !(1..=MOST_DEGREE).contains(&degree) {
            return self
                .refuse(format!("spherical harmonics have a degree of 1 to {MOST_DEGREE}, not {degree}"));
        }
        if self.width(direction) != 3 {
            let width = self.width(direction);
            return self.refuse(format!("spherical harmonics take directions of 3 coordinates, not {width}"));
        }
        let [x, y, z] = [0, 1, 2].map(|axis| self.columns(direction, axis..axis + 1));
        // Each result's band and order.
        let terms = Vec::from_iter((0..degree as i64).flat_map(|l| (-l..=l).map(move |m| (l as usize, m))));
        let coefficients = |k: usize| {
            Array::from_fn([terms.len()], |at| {
                coefficient(terms[at].0, terms[at].1.unsigned_abs() as usize, k) as f32
            })
        };
        let mut polar = self.constant(coefficients(degree));
        for k in (0..degree).rev() {
            let raised = self.mul(polar, z);
            polar = self.with("Add", raised, coefficients(k));
        }
        let is_of_order = |m: i64| Array::from_fn([terms.len()], |at| f32::from(terms[at].1 == m));
        let mut azimuthal = self.constant(is_of_order(0));
        let mut power = [x, y];
        for m in 1..degree as i64 {
            if m > 1 {
                let [xx, yy, xy, yx] =
                    [(0, x), (1, y), (0, y), (1, x)].map(|(part, by)| self.mul(power[part], by));
                power = [self.sub(xx, yy), self.add(xy, yx)];
            }
            for (part, order) in power.into_iter().zip([m, -m]) {
                let placed = self.with("Mul", part, is_of_order(order));
                azimuthal = self.add(azimuthal, placed);
            }
        }
        self.mul(polar, azimuthal)
    }
}

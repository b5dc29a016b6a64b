//! Scalar arithmetic in the two precisions. `f64` takes every function from a library. `f32` has
//! branch-free forms of those that networks use most, which the compiler turns into SIMD.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

pub(crate) trait Real:
    Copy
    + Send
    + Sync
    + PartialOrd
    + From<f32>
    + Into<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + 'static
{
    const ZERO: Self;
    const ONE: Self;

    fn round(value: f64) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    fn tanh(self) -> Self;

    /// Applies an `f64` function, and rounds.
    #[inline(always)]
    fn through(self, function: impl Fn(f64) -> f64) -> Self {
        Self::round(function(self.into()))
    }
}

macro_rules! real {
    ($type:ty, $exp:path, $tanh:path) => {
        impl Real for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn round(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn abs(self) -> Self {
                <$type>::abs(self)
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }
            #[inline(always)]
            fn exp(self) -> Self {
                $exp(self)
            }
            #[inline(always)]
            fn tanh(self) -> Self {
                $tanh(self)
            }
        }
    };
}
real!(f64, f64::exp, f64::tanh);
real!(f32, exp, tanh);

/// eʳ − 1 for |r| ≤ 0.35, by its Taylor series.
#[inline(always)]
fn small_exp_m1(r: f32) -> f32 {
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    r + r * r * (0.5 + r * (1.0 / 6.0 + r * tail))
}

/// eˣ = 2ⁿ · eʳ, with n the integer nearest to x / ln 2.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2²³ rounds to an integer, which is then the sum's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first with so few bits that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = x.clamp(-104.0, 89.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    // 2ⁿ in two factors, since it can lie outside the normal numbers.
    let n = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
    (1.0 + small_exp_m1(r)) * power(n >> 1) * power(n.wrapping_sub(n >> 1))
}

/// tanh |x| = −m / (2 + m), with m = e^(−2|x|) − 1.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let r = -2.0 * x.abs();
    let (near, far) = (small_exp_m1(r), exp(r.clamp(-40.0, 0.0)) - 1.0);
    let m = if r > -0.35 { near } else { far };
    (-m / (2.0 + m)).copysign(x)
}

#[cfg(test)]
mod tests {
    #[test]
    fn fast_functions_match_the_library_to_rounding() {
        for x in (-87_000..88_000).map(|i| i as f32 * 1e-3).chain([1e-20, -1e-7]) {
            for (fast, exact) in [(super::exp(x), f64::from(x).exp()), (super::tanh(x), f64::from(x).tanh())]
            {
                assert!((f64::from(fast) - exact).abs() <= 5e-7 * exact.abs(), "{fast} for {exact} at {x}");
            }
        }
        assert_eq!([super::exp(-1e30), super::exp(1e30), super::tanh(-1e30)], [0.0, f32::INFINITY, -1.0]);
        assert!(super::exp(f32::NAN).is_nan() && super::tanh(f32::NAN).is_nan());
    }
}

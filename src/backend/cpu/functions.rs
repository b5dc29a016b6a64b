//! The primitives in `f32`, without branches, so that the compiler turns their loops into SIMD.

use std::f32::consts::{FRAC_2_SQRT_PI, FRAC_PI_2};
use std::f64::consts as double;

use crate::program::formula::Primitive;
use crate::program::primitives;
use crate::program::real::Real;

/// Adding 1.5 · 2²³ rounds to an integer, which is then the sum's low bits. In `f64` it is 1.5 · 2⁵².
const ROUNDER: f32 = 12_582_912.0;
const DOUBLE_ROUNDER: f64 = 6_755_399_441_055_744.0;

/// `FUSED` says that the processor multiplies and adds in one instruction.
#[inline(always)]
pub(super) fn apply<const FUSED: bool>(primitive: Primitive, operands: [&[f32]; 3], out: &mut [f32]) {
    let a = &operands[0][..out.len()];
    let b = &operands[1][..out.len()];
    macro_rules! each {
        (|$x:tt, $y:tt| $value:expr) => {
            for i in 0..out.len() {
                let $x = a[i];
                let $y = b[i];
                out[i] = $value;
            }
        };
    }
    match primitive {
        Primitive::Floor => each!(|x, _| x.floor()),
        Primitive::Exp => each!(|x, _| exp::<FUSED>(x)),
        Primitive::ExpM1 => each!(|x, _| exp_m1::<FUSED>(x)),
        Primitive::Log => each!(|x, _| log::<FUSED>(x)),
        Primitive::Log1p => each!(|x, _| log_1p::<FUSED>(x)),
        Primitive::Tanh => each!(|x, _| tanh::<FUSED>(x)),
        // In one loop, too many steps would wait for each other to keep the processor busy.
        Primitive::Erf | Primitive::Erfc => {
            each!(|x, _| exp::<FUSED>(-x * x));
            for (bell, &x) in out.iter_mut().zip(a) {
                *bell = erfc::<FUSED>(x, *bell);
            }
            if primitive == Primitive::Erf {
                for (complement, &x) in out.iter_mut().zip(a) {
                    *complement = erf::<FUSED>(x, *complement);
                }
            }
        }
        Primitive::Atan => each!(|x, _| atan::<FUSED>(x)),
        Primitive::Sin => each!(|x, _| wave::<FUSED>(x, 0)),
        Primitive::Cos => each!(|x, _| wave::<FUSED>(x, 1)),
        Primitive::Pow => each!(|x, y| pow::<FUSED>(x, y)),
        _ => return primitives::apply(primitive, operands, out),
    }
    // These three leave their rare cases to the library, and mark them with NaN.
    let partial = matches!(primitive, Primitive::Sin | Primitive::Cos | Primitive::Pow);
    if partial && out.iter().fold(false, |any, value| any | value.is_nan()) {
        for (i, value) in out.iter_mut().enumerate().filter(|(_, value)| value.is_nan()) {
            primitives::apply(primitive, operands.map(|all| &all[i..=i]), std::slice::from_mut(value));
        }
    }
}

#[inline(always)]
fn multiply_add<const FUSED: bool, T: Real>(a: T, b: T, c: T) -> T {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// c₀ + c₁x + c₂x² + …
macro_rules! polynomial {
    ($x:expr; $last:expr) => { $last };
    ($x:expr; $first:expr, $($rest:expr),+) => {
        multiply_add::<FUSED, _>($x, polynomial!($x; $($rest),+), $first)
    };
}

#[inline(always)]
fn choose<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

/// n and eʳ − 1, where eˣ = 2ⁿ · eʳ, with n the integer nearest to x / ln 2.
#[inline(always)]
fn reduced_exp<const FUSED: bool>(x: f32) -> (i32, f32) {
    // ln 2 in two parts, the first with so few bits that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (double::LN_2 - 355.0 / 512.0) as f32];
    let rounded = multiply_add::<FUSED, _>(x, std::f32::consts::LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = multiply_add::<FUSED, _>(n, -LN_2[1], multiply_add::<FUSED, _>(n, -LN_2[0], x));
    // Taylor's series in two halves, which don't wait for each other.
    let even = polynomial!(r * r; 0.5, 1.0 / 24.0, 1.0 / 720.0);
    let odd = polynomial!(r * r; 1.0 / 6.0, 1.0 / 120.0, 1.0 / 5040.0);
    let excess = multiply_add::<FUSED, _>(r * r, multiply_add::<FUSED, _>(r, odd, even), r);
    (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, excess)
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// eˣ, and the [`reduced_exp`] that it is made of.
#[inline(always)]
fn exp_and_parts<const FUSED: bool>(x: f32) -> (f32, (i32, f32)) {
    // An underflow takes a processor a hundred cycles, so a masked score's zero is not left to one.
    let vanishes = x < -104.0;
    let (n, excess) = reduced_exp::<FUSED>(choose(vanishes, 0.0, choose(x > 89.0, 89.0, x)));
    // 2ⁿ in two factors, since it can lie outside the normal numbers.
    let (half, rest) = (power_of_two(n >> 1), power_of_two(n.wrapping_sub(n >> 1)));
    (choose(vanishes, 0.0, multiply_add::<FUSED, _>(excess, half, half) * rest), (n, excess))
}

#[inline(always)]
pub(super) fn exp<const FUSED: bool>(x: f32) -> f32 {
    exp_and_parts::<FUSED>(x).0
}

#[inline(always)]
fn exp_m1<const FUSED: bool>(x: f32) -> f32 {
    let (power, (n, excess)) = exp_and_parts::<FUSED>(x);
    choose((n == 0) & (x.abs() < 1.0), excess, power - 1.0)
}

/// tanh |x| = −m / (2 + m), with m = e^(−2|x|) − 1.
#[inline(always)]
fn tanh<const FUSED: bool>(x: f32) -> f32 {
    let (n, excess) = reduced_exp::<FUSED>(-2.0 * choose(x.abs() > 20.0, 20.0, x.abs()));
    let m = multiply_add::<FUSED, _>(power_of_two(n), excess, power_of_two(n) - 1.0);
    (m / (2.0 + m)).copysign(x)
}

/// x = m · 2ᵉ with m between √½ and √2, for a positive x.
#[inline(always)]
fn mantissa_and_exponent(x: f32) -> (f32, f32) {
    let tiny = x < f32::MIN_POSITIVE;
    let bits = choose(tiny, x * 16_777_216.0, x).to_bits();
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    (f32::from_bits(bits.wrapping_sub((exponent << 23) as u32)), exponent as f32 - choose(tiny, 24.0, 0.0))
}

/// log(1 + x) = 2 atanh(x / (2 + x)), for 1 + x between √½ and √2.
#[inline(always)]
fn small_log_1p<const FUSED: bool>(x: f32) -> f32 {
    let s = x / (2.0 + x);
    2.0 * s * polynomial!(s * s; 1.0, 1.0 / 3.0, 0.2, 1.0 / 7.0, 1.0 / 9.0)
}

#[inline(always)]
fn log<const FUSED: bool>(x: f32) -> f32 {
    let (mantissa, exponent) = mantissa_and_exponent(x);
    let value = exponent * std::f32::consts::LN_2 + small_log_1p::<FUSED>(mantissa - 1.0);
    choose(x > 0.0, choose(x == f32::INFINITY, x, value), choose(x == 0.0, f32::NEG_INFINITY, f32::NAN))
}

#[inline(always)]
fn log_1p<const FUSED: bool>(x: f32) -> f32 {
    choose(x.abs() < 0.29, small_log_1p::<FUSED>(x), log::<FUSED>(1.0 + x))
}

/// The fit that `shaders/math.wgsl` describes. `bell` is e^(−x²).
#[inline(always)]
fn erfc<const FUSED: bool>(x: f32, bell: f32) -> f32 {
    let t = 2.0 / (2.0 + x.abs());
    let u = 2.0 * t - 1.0;
    let even = polynomial!(u * u; 0.51079136, 0.13973561, -1.0749352e-2, 1.5137241e-3, -2.5589354e-4);
    let odd = polynomial!(u * u; 0.34358042, 1.8218603e-2, -3.2212313e-3, 3.7235682e-4, 1.4310528e-5);
    let fit = multiply_add::<FUSED, _>(u, odd, even);
    let tail = t * fit * bell;
    choose(x < 0.0, 2.0 - tail, tail)
}

/// `complement` is erfc x.
#[inline(always)]
fn erf<const FUSED: bool>(x: f32, complement: f32) -> f32 {
    let series = polynomial!(x * x; 1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0);
    choose(x.abs() < 0.5, FRAC_2_SQRT_PI * x * series, 1.0 - complement)
}

/// Beyond 1 it takes the reciprocal. Halving the angle twice then brings it within reach of the series.
#[inline(always)]
fn atan<const FUSED: bool>(x: f32) -> f32 {
    let halve = |t: f32| t / (1.0 + (1.0 + t * t).sqrt());
    let t = halve(halve(choose(x.abs() > 1.0, 1.0 / x.abs(), x.abs())));
    let near = 4.0 * t * polynomial!(t * t; 1.0, -1.0 / 3.0, 0.2, -1.0 / 7.0, 1.0 / 9.0);
    choose(x.abs() > 1.0, FRAC_PI_2 - near, near).copysign(x)
}

/// sin(x + quarters · π / 2), for |x| up to a million.
#[inline(always)]
fn wave<const FUSED: bool>(x: f32, quarters: u32) -> f32 {
    // π / 2 in two parts, as ln 2 is in `exp`.
    const QUARTER: [f64; 2] = [FRAC_PI_2 as f64, -4.371_139_000_186_243e-8];
    let rounded = f64::from(x) * double::FRAC_2_PI + DOUBLE_ROUNDER;
    let n = rounded - DOUBLE_ROUNDER;
    let r = (f64::from(x) - n * QUARTER[0] - n * QUARTER[1]) as f32;
    let q = r * r;
    let quarter = (rounded.to_bits() as u32).wrapping_add(quarters);
    let odd = r + r * q * polynomial!(q; -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0);
    let even = polynomial!(q; 1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0);
    let size = choose(quarter & 1 == 0, odd, even);
    choose(x.abs() <= 1e6, choose(quarter & 2 == 0, size, -size), f32::NAN)
}

/// e^(y · log |x|), for finite operands. It works in `f64`, so that whole results are exact.
#[inline(always)]
fn pow<const FUSED: bool>(x: f32, y: f32) -> f32 {
    let (mantissa, exponent) = mantissa_and_exponent(x.abs());
    let s = (f64::from(mantissa) - 1.0) / (f64::from(mantissa) + 1.0);
    let series = polynomial!(s * s; 1.0, 1.0 / 3.0, 0.2, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0, 1.0 / 13.0);
    let power =
        (f64::from(y) * (f64::from(exponent) + 2.0 * double::LOG2_E * s * series)).clamp(-200.0, 200.0);
    let rounded = power + DOUBLE_ROUNDER;
    let r = (power - (rounded - DOUBLE_ROUNDER)) * double::LN_2;
    let high = polynomial!(r; 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0, 1.0 / 40320.0, 1.0 / 362_880.0);
    let scale = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    let size = (polynomial!(r; 1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, high) * scale) as f32;
    let signed = choose((x < 0.0) & ((0.5 * y).floor() != 0.5 * y), -size, size);
    let is_plain = x.is_finite() & y.is_finite() & ((x > 0.0) | (x < 0.0) & (y.floor() == y));
    choose(is_plain, signed, f32::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Primitive::*;

    fn assert_like_the_library(primitive: Primitive, a: &[f32], b: f32, tolerance: impl Fn(f32) -> f64) {
        let mut fast = a.to_vec();
        let mut exact = vec![0.0; a.len()];
        apply::<true>(primitive, [a, &vec![b; a.len()], a], &mut fast);
        let wide = Vec::from_iter(a.iter().map(|&x| f64::from(x)));
        primitives::apply(primitive, [&wide, &vec![b.into(); a.len()], &wide], &mut exact);
        for ((&x, fast), exact) in a.iter().zip(fast).zip(exact) {
            let near = (f64::from(fast) - exact).abs() <= tolerance(x) * exact.abs() + 1e-43;
            let alike = fast == exact as f32 || fast.is_nan() && exact.is_nan();
            assert!(
                near && exact.is_finite() || alike,
                "{primitive:?}({x:e}, {b}) is {exact:e}, not {fast:e}"
            );
        }
    }

    fn points() -> Vec<f32> {
        let sizes = (-4500..3850).map(|i| 10_f32.powf(i as f32 / 100.0)).chain([f32::INFINITY, f32::NAN]);
        sizes.chain((0..110_000).map(|i| i as f32 * 1e-3)).flat_map(|x| [x, -x]).collect()
    }

    #[test]
    fn each_function_matches_the_library_to_rounding_over_all_of_f32() {
        for primitive in [Floor, Exp, ExpM1, Log, Log1p, Tanh, Erf, Atan, Sin, Cos] {
            assert_like_the_library(primitive, &points(), 0.0, |_| 5e-7);
        }
        // Rounding x² moves e^(−x²) as much as rounding x does.
        assert_like_the_library(Erfc, &points(), 0.0, |x| {
            5e-7 + 6e-8 * f64::from(x.clamp(0.0, 11.0)).powi(2)
        });
        for exponent in [0.0, 1.0, 2.0, 3.0, -1.0, 0.5, -0.75, 41.0, 1e30, f32::INFINITY, f32::NAN] {
            assert_like_the_library(Pow, &points(), exponent, |_| 1e-7);
        }
    }

    #[test]
    fn whole_powers_are_exact() {
        let bases = Vec::from_iter((-255..=255).map(|x| x as f32));
        [2.0, 3.0].into_iter().for_each(|exponent| assert_like_the_library(Pow, &bases, exponent, |_| 0.0));
    }
}

//! What each primitive computes on the host. `shaders/` has the same in WGSL.

use super::formula::{Formula, MIX_FACTORS, Primitive, Step, hash_factors};
use super::real::Real;

#[inline(always)]
pub(crate) fn apply<T: Real>(primitive: Primitive, [a, b, c]: [&[T]; 3], out: &mut [T]) {
    let a = &a[..out.len()];
    let b = &b[..out.len()];
    let c = &c[..out.len()];
    macro_rules! each {
        (|$x:tt, $y:tt, $z:tt| $value:expr) => {
            for i in 0..out.len() {
                let $x = a[i];
                let $y = b[i];
                let $z = c[i];
                out[i] = $value;
            }
        };
    }
    let truth = |holds: bool| if holds { T::ONE } else { T::ZERO };
    match primitive {
        Primitive::Add => each!(|x, y, _| x + y),
        Primitive::Sub | Primitive::Difference => each!(|x, y, _| x - y),
        Primitive::Mul => each!(|x, y, _| x * y),
        Primitive::Div | Primitive::Quotient => each!(|x, y, _| x / y),
        Primitive::Pow => each!(|x, y, _| x.through(|x| x.powf(y.into()))),
        Primitive::Greater => each!(|x, y, _| truth(x > y)),
        Primitive::AtLeast => each!(|x, y, _| truth(x >= y)),
        Primitive::Equal => each!(|x, y, _| truth(x == y)),
        Primitive::Select => each!(|x, y, z| if x != T::ZERO { y } else { z }),
        Primitive::Neg => each!(|x, _, _| -x),
        Primitive::Abs => each!(|x, _, _| x.abs()),
        Primitive::Floor => each!(|x, _, _| x.through(f64::floor)),
        Primitive::Sqrt => each!(|x, _, _| x.sqrt()),
        Primitive::Exp => each!(|x, _, _| x.through(f64::exp)),
        Primitive::ExpM1 => each!(|x, _, _| x.through(f64::exp_m1)),
        Primitive::Log => each!(|x, _, _| x.through(f64::ln)),
        Primitive::Log1p => each!(|x, _, _| x.through(f64::ln_1p)),
        Primitive::Tanh => each!(|x, _, _| x.through(f64::tanh)),
        Primitive::Erf => each!(|x, _, _| x.through(libm::erf)),
        Primitive::Erfc => each!(|x, _, _| x.through(libm::erfc)),
        Primitive::Sin => each!(|x, _, _| x.through(f64::sin)),
        Primitive::Cos => each!(|x, _, _| x.through(f64::cos)),
        Primitive::Atan => each!(|x, _, _| x.through(f64::atan)),
        Primitive::IsFinite => each!(|x, _, _| truth(x.abs() < T::from(f32::INFINITY))),
        Primitive::IsNan => each!(|x, _, _| truth(x.is_nan())),
        Primitive::Binade => each!(|x, _, _| x.through(|x| f64::from_bits(x.to_bits() & 0x7ff << 52))),
        Primitive::PowerOfTwo => each!(|x, _, _| x.through(|x| f64::from_bits(((x + 1023.0) as u64) << 52))),
        Primitive::Hash(first) => each!(|x, y, z| {
            let term = |value: T, axis: usize| (value.into() as u32).wrapping_mul(hash_factors(first)[axis]);
            T::from(((term(x, 0) ^ term(y, 1) ^ term(z, 2)) & 0xff_ffff) as f32)
        }),
        Primitive::Mix => each!(|x, y, z| {
            let whole = |value: T| value.into() as u32;
            T::from(
                (scramble(scramble(scramble(whole(x).wrapping_add(1)) ^ whole(y)) ^ whole(z)) >> 8) as f32,
            )
        }),
        Primitive::Lookup(_) => unreachable!("a look-up needs its table"),
    }
}

#[inline(always)]
pub(crate) fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(MIX_FACTORS[0]);
    let bits = (bits ^ bits >> 15).wrapping_mul(MIX_FACTORS[1]);
    bits ^ bits >> 16
}

impl Formula {
    /// The value at one point, for a formula that reads no table.
    pub fn value(&self, operand: impl Fn(usize) -> f64) -> f64 {
        let mut values: Vec<[f64; 1]> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let mut value = [1.0];
            match *step {
                Step::Operand(number) => value = [operand(number)],
                Step::Constant(bits) => value = [f64::from_bits(bits)],
                Step::BatchRows => {}
                Step::Apply(primitive, from) => {
                    apply(primitive, from.map(|step| &values[step][..]), &mut value)
                }
            }
            values.push(value);
        }
        values[values.len() - 1][0]
    }
}

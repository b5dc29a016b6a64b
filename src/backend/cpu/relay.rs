//! Runs successive cheap steps of a formula on values that stay in SIMD registers. One at a time, each would spend
//! longer on its loads and stores than on its arithmetic.

use pulp::{Scalar, Simd};

use crate::program::formula::{Primitive, Step};

/// The most operands of a relay.
pub(super) const OPERANDS: usize = 8;

/// A loop over the rows of a tile, spelled out. If the compiler left any such loop rolled, the tile would have to lie in
/// memory, and a product would store each sum after each of its terms.
macro_rules! for_each_row {
    ($row:ident in $rows:ident, $body:expr) => {{
        const { assert!($rows <= 9) };
        for_each_row!($row in $rows, $body, 0 1 2 3 4 5 6 7 8);
    }};
    ($row:ident in $rows:ident, $body:expr, $($number:literal)*) => {$(
        if const { $number < $rows } {
            let $row: usize = $number;
            $body;
        }
    )*};
}
pub(super) use for_each_row;

/// What a step does to the value x that is passed along, with its other operands a, b and c.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Leg {
    /// x + a
    Add,
    /// x − a
    Subtract,
    /// a − x
    SubtractFrom,
    /// x · a
    Multiply,
    /// x / a
    Divide,
    /// a / x
    DivideInto,
    Square,
    Negate,
    Abs,
    /// 0 where x < 0, else x. That is ReLU.
    Rectify,
    /// x where a > 0, else 0. That is ReLU's derivative.
    KeepPositive,
    /// a where a > x, else x.
    AtLeast,
    /// a where x > a, else x.
    AtMost,
    /// x where a > b, else c.
    KeepAbove,
    /// x where a is not 0, else b.
    KeepWhere,
}

/// Steps of which each hands its value to the next one alone.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Relay {
    legs: Vec<Leg>,
    /// The step that gives the first x, and then the legs' other operands.
    pub operands: Vec<usize>,
}

impl Relay {
    /// The ways to see a step as a relay of one leg.
    pub fn ways(steps: &[Step], number: usize) -> Vec<Self> {
        let Step::Apply(primitive, [first, second, third]) = steps[number] else { return Vec::new() };
        let way = |leg, operands: &[usize]| Self { legs: vec![leg], operands: operands.to_vec() };
        let is_zero = |step: usize| steps[step] == Step::Constant(0);
        let both = |left, right| vec![way(left, &[first, second]), way(right, &[second, first])];
        match (primitive, steps[first]) {
            (Primitive::Add, _) => both(Leg::Add, Leg::Add),
            (Primitive::Sub | Primitive::Difference, _) => both(Leg::Subtract, Leg::SubtractFrom),
            (Primitive::Mul, _) if first == second => vec![way(Leg::Square, &[first])],
            (Primitive::Mul, _) => both(Leg::Multiply, Leg::Multiply),
            (Primitive::Div | Primitive::Quotient, _) => both(Leg::Divide, Leg::DivideInto),
            (Primitive::Neg, _) => vec![way(Leg::Negate, &[first])],
            (Primitive::Abs, _) => vec![way(Leg::Abs, &[first])],
            (Primitive::Select, Step::Apply(Primitive::Greater, [a, b, _])) => vec![match [second, third] {
                branches if branches == [a, b] && is_zero(a) => way(Leg::Rectify, &[b]),
                branches if branches == [a, b] => way(Leg::AtLeast, &[b, a]),
                branches if branches == [b, a] => way(Leg::AtMost, &[a, b]),
                _ if is_zero(b) && is_zero(third) => way(Leg::KeepPositive, &[second, a]),
                _ => way(Leg::KeepAbove, &[second, a, b, third]),
            }],
            (Primitive::Select, _) => vec![way(Leg::KeepWhere, &[second, first, third])],
            _ => Vec::new(),
        }
    }

    /// The relay that leads from step `start` to step `end`, if its other operands need no computing.
    pub fn between(steps: &[Step], start: usize, end: usize) -> Option<Self> {
        let is_given = |&step: &usize| step != start && !matches!(steps[step], Step::Apply(..));
        let ways = Self::ways(steps, end).into_iter();
        ways.filter(|way| way.operands[1..].iter().all(is_given)).find_map(|way| match way.operands[0] {
            first if first == start => Some(way),
            first => Self::between(steps, start, first)?.then(&way),
        })
    }

    /// This relay with `next` after it, which takes its value as the first operand.
    pub fn then(&self, next: &Self) -> Option<Self> {
        let operands = [&self.operands, &next.operands[1..]].concat();
        (operands.len() <= OPERANDS).then(|| Self { legs: [&self.legs[..], &next.legs].concat(), operands })
    }

    #[inline(always)]
    pub fn run<S: Simd>(&self, simd: S, operands: &[&[f32]], out: &mut [f32]) {
        let done = self.run_strips::<S, 8>(simd, operands, out, 0);
        let done = self.run_strips::<S, 1>(simd, operands, out, done);
        self.run_strips::<Scalar, 1>(Scalar, operands, out, done);
    }

    /// Takes as many strips of `N` vectors as there are from `start` on, and returns where they end.
    #[inline(always)]
    fn run_strips<S: Simd, const N: usize>(
        &self,
        simd: S,
        operands: &[&[f32]],
        out: &mut [f32],
        mut start: usize,
    ) -> usize {
        let len = N * S::F32_LANES;
        while start + len <= out.len() {
            let strip = |operand: usize| &S::as_simd_f32s(&operands[operand][start..start + len]).0[..N];
            let mut x: [[S::f32s; N]; 1] = [*strip(0).as_array().expect("a strip has N vectors")];
            self.apply(
                simd,
                &mut x,
                #[inline(always)]
                |other| {
                    let strip = strip(other + 1);
                    move |_, vector| strip[vector]
                },
            );
            out[start..start + len].copy_from_slice(bytemuck::cast_slice(&x[0]));
            start += len;
        }
        start
    }

    /// Takes some rows of vectors through all legs. `other(n)` gives those of the legs' operand number n, by their row and
    /// their place in it.
    #[inline(always)]
    pub fn apply<S: Simd, const ROWS: usize, const VECTORS: usize, Vectors: Fn(usize, usize) -> S::f32s>(
        &self,
        simd: S,
        x: &mut [[S::f32s; VECTORS]; ROWS],
        other: impl Fn(usize) -> Vectors,
    ) {
        let zero = simd.splat_f32s(0.0);
        let mut taken = 0;
        macro_rules! each {
            (|$x:ident $(, $other:ident)*| $value:expr) => {{
                $(let $other = other(taken); taken += 1;)*
                for_each_row!(row in ROWS, for vector in 0..VECTORS {
                    let $x = x[row][vector];
                    $(let $other = $other(row, vector);)*
                    x[row][vector] = $value;
                });
            }};
        }
        for leg in &self.legs {
            match leg {
                Leg::Add => each!(|x, a| simd.add_f32s(x, a)),
                Leg::Subtract => each!(|x, a| simd.sub_f32s(x, a)),
                Leg::SubtractFrom => each!(|x, a| simd.sub_f32s(a, x)),
                Leg::Multiply => each!(|x, a| simd.mul_f32s(x, a)),
                Leg::Divide => each!(|x, a| simd.div_f32s(x, a)),
                Leg::DivideInto => each!(|x, a| simd.div_f32s(a, x)),
                Leg::Square => each!(|x| simd.mul_f32s(x, x)),
                Leg::Negate => each!(|x| simd.neg_f32s(x)),
                Leg::Abs => each!(|x| simd.abs_f32s(x)),
                Leg::Rectify => each!(|x| simd.select_f32s(simd.greater_than_f32s(zero, x), zero, x)),
                Leg::KeepPositive => each!(|x, a| simd.select_f32s(simd.greater_than_f32s(a, zero), x, zero)),
                Leg::KeepWhere => each!(|x, a, b| simd.select_f32s(simd.equal_f32s(a, zero), b, x)),
                Leg::AtLeast => each!(|x, a| simd.select_f32s(simd.greater_than_f32s(a, x), a, x)),
                Leg::AtMost => each!(|x, a| simd.select_f32s(simd.greater_than_f32s(x, a), a, x)),
                Leg::KeepAbove => each!(|x, a, b, c| simd.select_f32s(simd.greater_than_f32s(a, b), x, c)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::formula::{Expr, Formula};

    type Rule = for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>;

    struct Run<'a>(&'a Relay, &'a [&'a [f32]], &'a mut [f32]);

    impl pulp::WithSimd for Run<'_> {
        type Output = ();

        fn with_simd<S: Simd>(self, simd: S) {
            self.0.run(simd, self.1, self.2);
        }
    }

    #[test]
    fn a_relay_gives_the_bits_of_its_steps_also_for_zeros_infinities_and_nan() {
        let rules: [Rule; 9] = [
            |x, y| (x + y).max(0.0),
            |x, y| y.above(0.0).select(x, 0.0),
            |x, y| y.above(1.0).select(x, -2.0),
            |x, y| y.select(x * y, 0.0),
            |x, y| x.max(y).min(2.0),
            |x, y| 4.0 - (y - x).abs(),
            |x, y| y / -(x / 2.0),
            |x, y| (x - y) * (x - y),
            |x, y| 0.5 * x * y,
        ];
        // No rule rounds on these. Their pairs fill whole strips, single vectors and a rest.
        let values =
            [0.0, -0.0, 0.25, 0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -8.0, f32::INFINITY, -f32::INFINITY, f32::NAN];
        let xs = Vec::from_iter(values.iter().flat_map(|&x| values.map(|_| x)));
        let ys = values.repeat(values.len());
        for (number, rule) in rules.into_iter().enumerate() {
            let (formula, _) = Formula::record(2, |operands| rule(operands[0], operands[1]));
            let relay = Relay::between(&formula.steps, 0, formula.steps.len() - 1).unwrap();
            let operands = Vec::from_iter(relay.operands.iter().map(|&step| match formula.steps[step] {
                Step::Constant(bits) => vec![f64::from_bits(bits) as f32; xs.len()],
                _ => [&xs, &ys][step].clone(),
            }));
            let operands = Vec::from_iter(operands.iter().map(Vec::as_slice));
            let mut out = vec![7.0; xs.len()];
            pulp::Arch::new().dispatch(Run(&relay, &operands, &mut out));
            for ((&x, &y), got) in xs.iter().zip(&ys).zip(out) {
                let exact = formula.value(|operand| [x, y][operand].into()) as f32;
                let is_same = got.to_bits() == exact.to_bits() || got.is_nan() && exact.is_nan();
                assert!(is_same, "rule {number} at {x} and {y} is {exact}, not {got}");
            }
        }
    }
}

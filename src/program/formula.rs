//! Scalar formulas. A rule is written once as arithmetic on [`Expr`]; the CPU path then
//! interprets the recorded [`Formula`], and the GPU path prints it as WGSL.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// The scalar operations that both devices implement. Comparisons give 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Primitive {
    Add,
    Sub,
    Mul,
    Div,
    /// A subtraction that a GPU's compiler can neither fuse with a product nor reorder within a sum.
    Difference,
    /// A division that is exact wherever the result is whole or half, though a GPU multiplies by a reciprocal.
    Quotient,
    Pow,
    Greater,
    AtLeast,
    Equal,
    /// The second operand where the first is not 0, else the third.
    Select,
    Neg,
    Abs,
    Floor,
    Sqrt,
    Exp,
    ExpM1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Erfc,
    Sin,
    Cos,
    Atan,
    /// 1 unless the operand is NaN or infinite.
    IsFinite,
    IsNan,
    /// The largest power of two up to the operand's magnitude.
    Binade,
    /// 2 to a whole power from −126 to 127, exactly.
    PowerOfTwo,
    /// The low 24 bits of a spatial hash: that so far, and two more whole coordinates from the one of this number on.
    Hash(usize),
    /// 24 random bits from three whole numbers, each of which changes them all.
    Mix,
    /// The element that lies some strides of this length after the one that the first operand reads.
    /// The second operand counts them.
    Lookup(usize),
}

/// Each coordinate's factor in [`Primitive::Hash`], from Müller et al. 2022 and tiny-cuda-nn.
pub(crate) const HASH_FACTORS: [u32; 4] = [1, 2_654_435_761, 805_459_861, 3_674_653_429];

/// Those of the three operands of `Primitive::Hash(first)`.
pub(crate) fn hash_factors(first: usize) -> [u32; 3] {
    [1, HASH_FACTORS[first], HASH_FACTORS.get(first + 1).copied().unwrap_or(0)]
}

/// The two multipliers of [`Primitive::Mix`], whose rounds are Wellons's `lowbias32`. `shaders/math.wgsl` has them too.
pub(crate) const MIX_FACTORS: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

/// Stands for a magnitude that is not finite.
pub(crate) const OVERFLOW: f64 = f32::MAX as f64;

/// One line of a formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    /// The instruction's operand of this number.
    Operand(usize),
    /// The bits of an `f64`.
    Constant(u64),
    /// The number of rows in the whole batch, of which a run may see only a piece.
    BatchRows,
    /// Applies a primitive to earlier steps. Those of lower arity repeat their first operand.
    Apply(Primitive, [usize; 3]),
}

/// A scalar function of some operands. Its last step is its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Formula {
    pub steps: Vec<Step>,
}

impl Formula {
    /// Records `rule` on `arity` operands. Also returns the operands that it really uses, in the
    /// order in which the formula numbers them.
    pub fn record(arity: usize, rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>) -> (Self, Vec<usize>) {
        let tape = RefCell::new((0..arity).map(Step::Operand).collect::<Vec<_>>());
        let operands: Vec<_> = (0..arity).map(|step| Expr { tape: &tape, step }).collect();
        let last = rule(&operands).step;
        Self::leading_to(last, &tape.borrow())
    }

    /// The steps that step `last` depends on, and the operands among them.
    fn leading_to(last: usize, recorded: &[Step]) -> (Self, Vec<usize>) {
        let mut needed = vec![false; last + 1];
        needed[last] = true;
        for step in (0..=last).rev() {
            if let (true, Step::Apply(_, from)) = (needed[step], recorded[step]) {
                from.iter().for_each(|&earlier| needed[earlier] = true);
            }
        }
        let mut steps = Vec::new();
        let mut used = Vec::new();
        let mut renumbered = vec![0; last + 1];
        for step in (0..=last).filter(|&step| needed[step]) {
            renumbered[step] = steps.len();
            steps.push(match recorded[step] {
                Step::Operand(operand) => {
                    used.push(operand);
                    Step::Operand(used.len() - 1)
                }
                Step::Apply(primitive, from) => Step::Apply(primitive, from.map(|s| renumbered[s])),
                other => other,
            });
        }
        (Self { steps }, used)
    }

    /// This formula of `arity` operands, with `inner` in the place of operand `number`. The `inner_arity` operands of that
    /// follow its own. Returns what [`record`](Self::record) does.
    pub fn with_inner(
        &self,
        arity: usize,
        number: usize,
        inner: &Self,
        inner_arity: usize,
    ) -> (Self, Vec<usize>) {
        Self::record(arity + inner_arity, |all| {
            let mut operands = all[..arity].to_vec();
            operands[number] = inner.replay(all[0], &all[arity..]);
            self.replay(all[0], &operands)
        })
    }

    /// This formula on other operands, as a part of the one that `beside` is in.
    pub fn replay<'a>(&self, beside: Expr<'a>, operands: &[Expr<'a>]) -> Expr<'a> {
        self.replay_steps(beside, operands)[self.steps.len() - 1]
    }

    pub(super) fn replay_steps<'a>(&self, beside: Expr<'a>, operands: &[Expr<'a>]) -> Vec<Expr<'a>> {
        let mut values: Vec<Expr> = Vec::new();
        for &step in &self.steps {
            values.push(match step {
                Step::Operand(number) => operands[number],
                Step::Apply(primitive, from) => {
                    beside.push(Step::Apply(primitive, from.map(|s| values[s].step)))
                }
                other => beside.push(other),
            });
        }
        values
    }

    /// Operand 0 as it is.
    pub fn identity() -> Self {
        Self { steps: vec![Step::Operand(0)] }
    }

    /// Whether the index of some look-up is computed from this operand.
    pub fn indexes_with(&self, operand: usize) -> bool {
        let mut depends: Vec<bool> = Vec::new();
        self.steps.iter().any(|step| {
            depends.push(match step {
                Step::Apply(_, from) => from.iter().any(|&earlier| depends[earlier]),
                _ => *step == Step::Operand(operand),
            });
            matches!(*step, Step::Apply(Primitive::Lookup(_), [_, index, _]) if depends[index])
        })
    }

    /// Whether this is operand 0 times operand 1.
    pub fn is_product(&self) -> bool {
        matches!(self.steps[..], [Step::Operand(0), Step::Operand(1), Step::Apply(Primitive::Mul, [0, 1, _])])
    }
}

/// A value within a formula that is being recorded.
#[derive(Clone, Copy)]
pub(crate) struct Expr<'a> {
    tape: &'a RefCell<Vec<Step>>,
    step: usize,
}

/// An expression or a plain number.
pub(crate) trait IntoExpr<'a>: Copy {
    fn beside(self, other: Expr<'a>) -> Expr<'a>;
}

impl<'a> IntoExpr<'a> for Expr<'a> {
    fn beside(self, _: Expr<'a>) -> Expr<'a> {
        self
    }
}

impl<'a> IntoExpr<'a> for f64 {
    fn beside(self, other: Expr<'a>) -> Expr<'a> {
        other.constant(self)
    }
}

macro_rules! unary {
    ($($method:ident $primitive:ident),*) => {$(
        pub fn $method(self) -> Self {
            self.apply(Primitive::$primitive, self, self)
        }
    )*};
}

impl<'a> Expr<'a> {
    fn push(self, step: Step) -> Self {
        let mut tape = self.tape.borrow_mut();
        let step = tape.iter().position(|known| *known == step).unwrap_or_else(|| {
            tape.push(step);
            tape.len() - 1
        });
        Self { tape: self.tape, step }
    }

    fn apply(self, primitive: Primitive, second: impl IntoExpr<'a>, third: impl IntoExpr<'a>) -> Self {
        self.push(Step::Apply(primitive, [self.step, second.beside(self).step, third.beside(self).step]))
    }

    /// A number in the same formula as `self`.
    pub fn constant(self, value: f64) -> Self {
        self.push(Step::Constant(value.to_bits()))
    }

    /// [`Step::BatchRows`], in the same formula as `self`.
    pub fn batch_rows(self) -> Self {
        self.push(Step::BatchRows)
    }

    unary!(abs Abs, floor Floor, sqrt Sqrt, exp Exp, exp_m1 ExpM1, log Log, log_1p Log1p, tanh Tanh);
    unary!(erf Erf, erfc Erfc, sin Sin, cos Cos, atan Atan, finite IsFinite, nan IsNan, binade Binade);

    unary!(power_of_two PowerOfTwo);

    /// For where the two cancel. See [`Primitive::Difference`].
    pub fn minus_as_rounded(self, other: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Difference, other, self)
    }

    /// See [`Primitive::Quotient`].
    pub fn quotient(self, divisor: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Quotient, divisor, self)
    }

    pub fn pow(self, exponent: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Pow, exponent, self)
    }

    /// Of a vertex whose first coordinate is `self`.
    pub fn hash(self, others: &[Self]) -> Self {
        let pairs = (1..).step_by(2).zip(others.chunks(2));
        pairs.fold(self, |hash, (first, pair)| {
            hash.apply(Primitive::Hash(first), pair[0], pair.get(1).copied().unwrap_or(self.constant(0.0)))
        })
    }

    pub fn mix(self, second: impl IntoExpr<'a>, third: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Mix, second, third)
    }

    /// `self` must be an operand that reads a tensor, with no guards. Past its end, the last element is read.
    pub fn lookup(self, stride: usize, index: Self) -> Self {
        self.apply(Primitive::Lookup(stride), index, self)
    }

    pub fn above(self, other: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Greater, other, self)
    }

    pub fn below(self, other: impl IntoExpr<'a>) -> Self {
        other.beside(self).above(self)
    }

    pub fn at_least(self, other: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::AtLeast, other, self)
    }

    pub fn equals(self, other: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Equal, other, self)
    }

    /// `yes` where `self` is not 0, else `no`. A NaN on the side not taken does no harm.
    pub fn select(self, yes: impl IntoExpr<'a>, no: impl IntoExpr<'a>) -> Self {
        self.apply(Primitive::Select, yes, no)
    }

    /// The larger of the two. A NaN in `self` stays, so that it is seen in the loss.
    pub fn max(self, other: impl IntoExpr<'a>) -> Self {
        self.below(other).select(other, self)
    }

    /// The smaller of the two. A NaN in `self` stays.
    pub fn min(self, other: impl IntoExpr<'a>) -> Self {
        self.above(other).select(other, self)
    }

    /// |x|, or [`OVERFLOW`] where x is not finite. A GPU's `max` may drop a NaN, but keeps this.
    pub fn magnitude(self) -> Self {
        self.finite().select(self.abs(), OVERFLOW)
    }

    /// The nearest whole number; of two, the even one.
    pub fn round(self) -> Self {
        let low = self.floor();
        let is_odd = low - 2.0 * (0.5 * low).floor();
        low + (self - low).equals(0.5).select(is_odd, (self - low).above(0.5))
    }

    /// The whole number towards 0.
    pub fn trunc(self) -> Self {
        self.below(0.0).select(-(-self).floor(), self.floor())
    }

    /// 1, 0 or −1.
    pub fn sign(self) -> Self {
        self.above(0.0) - self.below(0.0)
    }

    /// σ(x), from e^−|x| so that nothing overflows.
    pub fn sigmoid(self) -> Self {
        let small = (-self.abs()).exp();
        self.at_least(0.0).select(1.0, small) / (1.0 + small)
    }

    /// σ′(x). Unlike σ(1 − σ), it keeps its digits where σ rounds to 1.
    pub fn sigmoid_slope(self) -> Self {
        let small = (-self.abs()).exp();
        small / ((1.0 + small) * (1.0 + small))
    }

    /// log(1 + eˣ).
    pub fn softplus(self) -> Self {
        self.max(0.0) + (-self.abs()).exp().log_1p()
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl<'a, T: IntoExpr<'a>> $name<T> for Expr<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.apply(Primitive::$name, other, self)
            }
        }
        impl<'a> $name<Expr<'a>> for f64 {
            type Output = Expr<'a>;
            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                other.constant(self).$method(other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Primitive::Neg, self, self)
    }
}

//! The tangent of a formula: each primitive's slope, joined by the chain rule.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::formula::{Expr, Formula, Primitive, Step};

type Tangent<'a> = Option<Expr<'a>>;

impl Formula {
    /// How fast its value changes while the operands do at these rates. `None` stands for a rate of 0.
    pub(super) fn tangent<'a>(&self, operands: &[Expr<'a>], rates: &[Tangent<'a>]) -> Tangent<'a> {
        let values = self.replay_steps(operands[0], operands);
        let mut tangents = Vec::new();
        for (&step, &value) in self.steps.iter().zip(&values) {
            tangents.push(match step {
                Step::Operand(number) => rates[number],
                Step::Constant(_) | Step::BatchRows => None,
                Step::Apply(primitive, from) => {
                    chain(primitive, from.map(|step| values[step]), from.map(|step| tangents[step]), value)
                }
            });
        }
        tangents.pop().flatten()
    }
}

fn sum<'a>(a: Tangent<'a>, b: Tangent<'a>) -> Tangent<'a> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

fn chain<'a>(
    primitive: Primitive,
    [x, y, _]: [Expr<'a>; 3],
    [dx, dy, dz]: [Tangent<'a>; 3],
    out: Expr<'a>,
) -> Tangent<'a> {
    let bell = || FRAC_2_SQRT_PI * (-x * x).exp();
    Some(match primitive {
        Primitive::Add => sum(dx, dy)?,
        Primitive::Sub | Primitive::Difference => sum(dx, dy.map(|dy| -dy))?,
        Primitive::Mul => sum(dx.map(|dx| dx * y), dy.map(|dy| x * dy))?,
        Primitive::Div | Primitive::Quotient => sum(dx, dy.map(|dy| -(out * dy)))? / y,
        Primitive::Pow => sum(
            dx.map(|dx| y.select(dx.select(dx * y * x.pow(y - 1.0), 0.0), 0.0)),
            dy.map(|dy| x.equals(0.0).select(0.0, dy * out * x.log())),
        )?,
        Primitive::Select => {
            // A test of a moving number only spares a 0 its infinite factor. Once it leaves 0, the first branch holds.
            let test = dx.map_or(x, |dx| x.select(x, dx));
            let zero = x.constant(0.0);
            dy.or(dz)?;
            test.select(dy.unwrap_or(zero), dz.unwrap_or(zero))
        }
        Primitive::Neg => -dx?,
        // The branch at 0 is that of `max` and `min`, so a smooth function that is made of these keeps its slope there.
        Primitive::Abs => x.below(0.0).select(-dx?, dx?),
        Primitive::Sqrt => dx?.select(dx? / (2.0 * out), 0.0),
        Primitive::Exp => dx? * out,
        Primitive::ExpM1 => dx? * x.exp(),
        Primitive::Log => dx? / x,
        Primitive::Log1p => dx? / (1.0 + x),
        Primitive::Tanh => dx? * (4.0 * (2.0 * x).sigmoid_slope()),
        Primitive::Erf => dx? * bell(),
        Primitive::Erfc => -dx? * bell(),
        Primitive::Sin => dx? * x.cos(),
        Primitive::Cos => -dx? * x.sin(),
        Primitive::Atan => dx? / (1.0 + x * x),
        Primitive::Lookup(stride) => dx?.lookup(stride, y),
        Primitive::Greater
        | Primitive::AtLeast
        | Primitive::Equal
        | Primitive::Floor
        | Primitive::IsFinite
        | Primitive::IsNan
        | Primitive::Binade
        | Primitive::PowerOfTwo
        | Primitive::Hash(_)
        | Primitive::Mix => return None,
    })
}

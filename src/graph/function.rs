//! What a row of the table of element-wise [`functions`](super::functions) holds.

use super::functions::FUNCTIONS;
use crate::program::formula::{Expr, Formula};

/// What a rule can read at one element.
#[derive(Clone, Copy)]
pub(crate) struct Point<'a> {
    /// The operands.
    pub x: Expr<'a>,
    pub y: Expr<'a>,
    pub z: Expr<'a>,
    /// The function's value.
    pub out: Expr<'a>,
    /// What [`Pieces::piece`] gave.
    pub piece: Expr<'a>,
    /// The gradient that arrives at `out`.
    pub g: Expr<'a>,
    pub settings: [f64; 2],
}

impl<'a> Point<'a> {
    /// Names a formula's operands: `arity` of the function's own, then its value, its piece and the
    /// gradient, as far as they exist yet.
    pub fn new(all: &[Expr<'a>], arity: usize, settings: [f64; 2]) -> Self {
        let at = |number: usize| all[number.min(all.len() - 1)];
        Self {
            x: at(0),
            y: at(1),
            z: at(2),
            out: at(arity),
            piece: at(arity + 1),
            g: at(arity + 2),
            settings,
        }
    }
}

/// A number that follows from a function's settings.
pub(crate) type FromSettings = fn([f64; 2]) -> f64;

/// How much a function can amplify a change of its operands.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Gain {
    Unknown,
    /// By at most its steepest slope, rounded up.
    Slope(FromSettings),
    /// Its slope is 1, or the second operand.
    SlopeInOperand,
    Sum,
    Product,
    Quotient,
    /// Each element is one of the operands'.
    Choice,
}

/// The greatest magnitude of a function's values.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Peak {
    Unknown,
    One,
    /// That of its operand, or the sum or the product of its operands'.
    Operand,
    Sum,
    Product,
}

/// How an activation levels off.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flat {
    /// Its slope where it passes the gradient well.
    pub usual_slope: FromSettings,
    /// Whether it saturates at both ends. Otherwise its units can die.
    pub both_sides: bool,
}

pub(crate) type Rule = for<'a> fn(Point<'a>) -> Expr<'a>;

/// Where a function changes from one smooth piece to another.
#[derive(Debug)]
pub(crate) struct Pieces {
    /// Tells the pieces apart. The derivative takes its branch from this alone.
    pub piece: Rule,
    /// How far the operands are from a change of piece.
    pub distance: Rule,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: &'static str,
    /// ONNX's attributes with their defaults, in the order of [`Point::settings`].
    pub settings: &'static [(&'static str, f64)],
    pub value: Rule,
    /// For each operand, the gradient that it receives; `None` where it is always zero.
    pub pulls: &'static [Option<Rule>],
    pub kink: Option<Pieces>,
    pub gain: Gain,
    pub peak: Peak,
    pub flat: Option<Flat>,
    /// The steepest slope of x · f(x), where exporters write an activation that way.
    pub gated_slope: Option<f64>,
    /// Whether its values are truth values, whatever its operands are.
    pub gives_truth: bool,
    /// Whether only the importer's own rules use it, and no ONNX operator has its name.
    pub internal: bool,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Function {
    pub fn named(name: &str) -> Option<&'static Self> {
        FUNCTIONS.iter().find(|function| function.name == name)
    }

    pub fn arity(&self) -> usize {
        self.pulls.len()
    }

    /// The settings that ONNX takes where a node gives none.
    #[cfg(test)]
    pub fn default_settings(&self) -> [f64; 2] {
        [0, 1].map(|number| self.settings.get(number).map_or(0.0, |setting| setting.1))
    }

    pub fn passes_no_gradient(&self) -> bool {
        self.pulls.iter().all(Option::is_none)
    }

    /// The function on the host, in `f64`.
    pub fn evaluator(&self, settings: [f64; 2]) -> impl Fn([f64; 3]) -> f64 {
        let rule =
            self.kink.as_ref().filter(|_| self.passes_no_gradient()).map_or(self.value, |kink| kink.piece);
        let (formula, used) = Formula::record(self.arity(), |v| rule(Point::new(v, self.arity(), settings)));
        move |operands| formula.value(|number| operands[used[number]])
    }

    pub(super) const fn gain(self, gain: Gain) -> Self {
        Self { gain, ..self }
    }

    pub(super) const fn slope(self, steepest: FromSettings) -> Self {
        self.gain(Gain::Slope(steepest))
    }

    pub(super) const fn peak(self, peak: Peak) -> Self {
        Self { peak, ..self }
    }

    pub(super) const fn dies(self, usual_slope: FromSettings) -> Self {
        Self { flat: Some(Flat { usual_slope, both_sides: false }), ..self }
    }

    pub(super) const fn saturates(self, usual_slope: FromSettings) -> Self {
        Self { flat: Some(Flat { usual_slope, both_sides: true }), ..self }
    }

    pub(super) const fn gates(self, steepest: f64) -> Self {
        Self { gated_slope: Some(steepest), ..self }
    }

    pub(super) const fn truth(self) -> Self {
        Self { gives_truth: true, ..self }
    }

    pub(super) const fn internal(self) -> Self {
        Self { internal: true, ..self }
    }

    pub(super) const fn kink(mut self, piece: Rule, distance: Rule) -> Self {
        self.kink = Some(Pieces { piece, distance });
        self
    }

    pub(super) const fn settings(mut self, settings: &'static [(&'static str, f64)]) -> Self {
        self.settings = settings;
        self
    }
}

pub(super) const fn row(name: &'static str, value: Rule, pulls: &'static [Option<Rule>]) -> Function {
    Function {
        name,
        settings: &[],
        value,
        pulls,
        kink: None,
        gain: Gain::Unknown,
        peak: Peak::Unknown,
        flat: None,
        gated_slope: None,
        gives_truth: false,
        internal: false,
    }
}

/// A function of one operand that is all kink: its value is its piece.
pub(super) const fn steps(name: &'static str, value: Rule, distance: Rule) -> Function {
    row(name, |p| p.piece, &[None]).kink(value, distance)
}

/// The same, of two operands.
pub(super) const fn comparison(name: &'static str, value: Rule) -> Function {
    row(name, |p| p.piece, &[None, None]).kink(value, |p| p.x - p.y).truth()
}

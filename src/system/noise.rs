//! Dropout's random numbers. Each is a function of the seed, the step, the node, the row and the element. So a mask
//! is the same on every device, in pieces and after a resume, and the backward pass forms it again.

use crate::base::limits::MAX_WHOLE;
use crate::program::formula::Expr;
use crate::program::{Location, Size, View, Writer};

/// A random number is a whole one below this, and so is the step.
pub(crate) const RANGE: f64 = (MAX_WHOLE + 1) as f64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Noise {
    seed: u64,
    /// The number of the step, from 0.
    pub step: Location,
    /// The number of a piece's first row within its batch.
    pub first_row: Location,
}

impl Noise {
    pub(super) fn new(w: &mut Writer, seed: u64) -> Self {
        let step = Location::start(w.program.add_shared_slot("the step of dropout".to_owned(), 1));
        Self { seed, step, first_row: Location::start(w.program.add_slot(Size::fixed(1))) }
    }

    /// Moves on by so many steps.
    pub fn advance(&self, w: &mut Writer, steps: &View) {
        let old = w.load(self.step, &[1]);
        let next = w.map(&[&old, steps], |v| (v[0] + v[1]).below(RANGE).select(v[0] + v[1], 0.0));
        w.store(&next, self.step);
    }

    /// The two numbers from which a node's mask follows, for each row if `batched`.
    pub(super) fn keys(&self, w: &mut Writer, stream: usize, batched: bool) -> Vec<View> {
        let mut views = vec![w.load(self.step, &[])];
        if batched {
            views.extend([w.load(self.first_row, &[]), w.row_numbers()]);
        }
        let [low, middle, high] = [0, 24, 48].map(|shift| (self.seed >> shift & MAX_WHOLE as u64) as f64);
        let key = |number: usize| {
            w.map(&Vec::from_iter(&views), |v| {
                let row = if batched { v[1] + v[2] } else { v[0].constant(0.0) };
                v[0].mix(low, (2 * stream + number) as f64).mix(middle, high).mix(row, v[0])
            })
        };
        (0..2).map(key).collect()
    }
}

/// `x` with the mask of these keys applied. It is its own transpose.
pub(super) fn masked(w: &mut Writer, x: &View, keys: &[View], ratio: f64) -> View {
    let operands = mask_operands(&x.dims, keys);
    w.map(&Vec::from_iter([x].into_iter().chain(&operands)), |v| v[0] * mask_factor(&v[1..], ratio))
}

/// The keys, and then what tells the elements of this shape apart.
pub(super) fn mask_operands(dims: &[usize], keys: &[View]) -> Vec<View> {
    let places = match dims.iter().product::<usize>() <= MAX_WHOLE {
        true => vec![View::counting(dims, 0, 1)],
        false => (0..dims.len()).map(|axis| View::index(dims, axis)).collect(),
    };
    [keys, &places].concat()
}

/// What the mask multiplies an element by, from the [`mask_operands`].
pub(super) fn mask_factor<'a>(operands: &[Expr<'a>], ratio: f64) -> Expr<'a> {
    let random = operands[2..].iter().fold(operands[0], |bits, &place| bits.mix(operands[1], place));
    let factor = if ratio < 1.0 { 1.0 / (1.0 - ratio) } else { 0.0 };
    random.at_least((ratio * RANGE).round()).select(factor, 0.0)
}

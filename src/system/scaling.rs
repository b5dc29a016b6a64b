//! Loss scaling, which keeps the gradients of mixed precision within the range of f16.
//!
//! ∂loss/∂output is multiplied by the power of two that brings its largest element to about [`PEAK`]. So the scale
//! needs no warming up, and the loss's own size does not matter. Where gradients grow so much on their way back
//! that they overflow, the solver or the trainer lowers the scale further.

use crate::program::{Location, SlotId, View, Writer};

/// Gradients can grow 256 times from here, and keep all their digits down to a two-millionth.
const PEAK: f64 = 128.0;
/// The most halvings of the scale. They bring the largest element to the end of f16's normal numbers.
pub(crate) const MOST_HALVINGS: f32 = 20.0;
/// The elements that one loop takes, which any device can bind.
const SPAN: usize = 1 << 22;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossScale {
    /// Holds how many times the scale is halved. A fraction counts as a whole.
    pub halvings: Location,
}

impl LossScale {
    pub fn new(w: &mut Writer) -> Self {
        Self {
            halvings: Location::start(w.program.add_shared_slot("halvings of the loss scale".to_owned(), 1)),
        }
    }

    /// Scales the seeds, and returns the factor. A model that has `units` multiplies them by those first.
    pub(super) fn apply(&self, w: &mut Writer, seeds: &mut [View], units: Option<View>) -> View {
        let inside =
            |seed: &View| units.as_ref().map_or(seed.clone(), |units| w.map(&[seed, units], |v| v[0] * v[1]));
        let inside = Vec::from_iter(seeds.iter().map(inside));
        let peak = w.peak(&inside);
        let halvings = w.load(self.halvings, &[]);
        let factor = w.map(&[&peak, &halvings], |v| {
            PEAK / v[0].max(1e-30).min(1e30).binade() * (-v[1]).floor().power_of_two()
        });
        seeds.iter_mut().for_each(|seed| *seed = w.map(&[seed, &factor], |v| v[0] * v[1]));
        factor
    }

    /// Writes a phase that divides all that these slots hold by the factor.
    pub(super) fn undo(w: &mut Writer, factor: &View, slots: impl Iterator<Item = SlotId>) {
        w.next_phase();
        w.label = "loss scale".into();
        for slot in slots {
            for (location, scaled) in w.load_parts(slot, SPAN) {
                let gradient = w.map(&[&scaled, factor], |v| v[0] / v[1]);
                w.store(&gradient, location);
            }
        }
    }
}

//! Adds a step's loss and gradients up on the device: over the pieces of a batch, and over several batches.

use super::System;
use super::loss::Loss;
use crate::program::{Location, Size, SlotId, Stage, View, Writer};

pub(crate) struct Totals {
    /// Holds the number of a piece's first row within its batch.
    pub first_row: Location,
    /// Where the sums outlast a batch: the slot with the count of their rows. A 0 there starts them afresh.
    pub rows: Option<SlotId>,
    /// Each slot of results, with that of its sums.
    sums: Vec<(SlotId, SlotId)>,
}

impl Totals {
    /// Writes [`Stage::Sum`], in loops of up to `span` elements. If it is `lasting`, a mean becomes that over all
    /// batches so far, and a loss of the caller's own is summed.
    pub fn write(w: &mut Writer, system: &System, span: usize, lasting: bool) -> Self {
        w.begin(Stage::Sum);
        w.label = "sums".into();
        let first_row = Location::start(w.program.add_slot(Size::fixed(1)));
        let rows = lasting.then(|| w.program.add_shared_slot("summed rows".to_owned(), 1));
        let is_later = w.load(first_row, &[]);
        let [kept, share] = match rows {
            Some(rows) => weigh(w, system, rows, &is_later),
            None => [w.map(&[&is_later], |v| v[0].above(0.0)), View::counting(&[], 1, 0)],
        };
        let shared_inputs = system.input_gradients.iter().filter(|(_, port)| !port.batched);
        let results = [system.loss.slot].into_iter().chain(system.gradients.iter().copied());
        let sum = |(number, result): (usize, SlotId)| {
            let size = w.program.slots[result];
            let slot = match lasting && number <= system.gradients.len() {
                true => w.program.add_shared_slot(format!("sum {number}"), size.len),
                false => w.program.add_slot(size),
            };
            for ((location, sum), (_, more)) in
                w.load_parts(slot, span).iter().zip(w.load_parts(result, span))
            {
                let sum = w.map(&[sum, &kept, &more, &share], |v| {
                    v[1].select(v[0] * v[1], 0.0) + v[3].select(v[2] * v[3], 0.0)
                });
                w.store(&sum, *location);
            }
            (result, slot)
        };
        let sums = results.chain(shared_inputs.map(|(_, port)| port.slot)).enumerate().map(sum).collect();
        Self { first_row, rows, sums }
    }

    /// The slot with the sums of this one's results, or else itself.
    pub fn slot(&self, result: SlotId) -> SlotId {
        self.sums.iter().find(|(summed, _)| *summed == result).map_or(result, |&(_, sum)| sum)
    }
}

/// Counts a batch's rows at its first piece, and starts a phase. Returns the factors of the sums and of the piece.
fn weigh(w: &mut Writer, system: &System, rows: SlotId, is_later: &View) -> [View; 2] {
    let ports = &system.ports;
    let is_mean = ports.criterion.loss != Loss::OutputGradient;
    let rows = Location::start(rows);
    let rows_before = w.load(rows, &[]);
    let all_rows = w.map(&[&rows_before, is_later], |v| v[1].select(v[0], v[0] + v[0].batch_rows()));

    // A batch's mass is what its mean has divided by. Several means have only the rows in common.
    let mass = Location::start(w.program.add_shared_slot("summed mass".to_owned(), 1));
    let per_row = if system.has_several_means() { 1 } else { ports.forms[0].terms(&ports.targets[0].dims) };
    let scale = match ports.scales {
        Some(slot) => w.load(Location::start(slot), &[]),
        None => View::counting(&[], 1, 0),
    };
    let here = w.map(&[&scale], |v| {
        let terms = v[0].batch_rows() * per_row as f64;
        v[0].finite().select(v[0].select(terms / v[0], 0.0), terms)
    });
    let stored = w.load(mass, &[]);
    let before = w.map(&[&rows_before, &stored], |v| v[0].select(v[1], 0.0));
    let all = w.map(&[&before, is_later, &here], |v| v[1].select(v[0], v[0] + v[2]));
    let mut factor = |part: &View| {
        w.map(&[part, &all], |v| if is_mean { v[0].select(v[0] / v[1], 0.0) } else { v[0].above(0.0) })
    };
    let kept = factor(&before);
    let share = factor(&here);
    w.next_phase();
    w.store(&all, mass);
    w.store(&all_rows, rows);
    [kept, share]
}

impl System {
    /// Whether the loss adds up means that each have a divisor of their own.
    pub fn has_several_means(&self) -> bool {
        self.ports.criterion.loss != Loss::OutputGradient
            && (self.ports.forms.len() > 1 || self.normals.is_some())
    }
}

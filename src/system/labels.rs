//! Counts a batch's labels on the device, where they come from an app's buffer and the host never sees them.

use super::System;
use super::loss::{Form, IGNORED};
use crate::program::{Location, Size, Stage, Writer};

/// [`Stage::Labels`] fills [`Ports::scales`](super::ports::Ports::scales). It runs on every piece of a batch before any loss does.
pub(crate) struct LabelCount {
    /// Holds the number of a piece's first row within its batch.
    pub first_row: Location,
}

impl LabelCount {
    /// Writes it, if the first target has class numbers that may be ignored or weighted.
    pub fn write(w: &mut Writer, System { graph, ports, .. }: &System) -> Option<Self> {
        let scales = ports.scales?;
        let Form::Classes { axis, .. } = ports.forms[0] else { return None };
        w.begin(Stage::Labels);
        w.label = "labels".into();
        let first_row = Location::start(w.program.add_slot(Size::fixed(1)));
        let mass = Location::start(w.program.add_slot(Size::fixed(1)));
        let labels = ports.load(w, 0);
        let classes = graph.nodes[graph.output()].shape[axis];
        let weights = ports.criterion.load_weights(w, classes);
        let here = w.total(&[&labels, &weights.along(0, 0, 1, 1)], |v| {
            let label = v[0];
            let is_class = label.at_least(0.0) * label.below(classes as f64) * label.equals(label.floor());
            let weight = v[1].lookup(1, is_class.select(label, 0.0));
            // Any other label spoils the step, as an index out of range does.
            is_class.select(weight, label.equals(f64::from(IGNORED)).select(0.0, f64::NAN))
        });
        let before = w.load(mass, &[]);
        let is_later = w.load(first_row, &[]);
        let all = w.map(&[&before, &is_later, &here], |v| v[1].select(v[0], 0.0) + v[2]);

        w.next_phase();
        w.store(&all, mass);
        let is_batched = ports.targets[0].batched;
        let scale = w.map(&[&all], |v| {
            let rows = if is_batched { v[0].batch_rows() } else { v[0].constant(1.0) };
            v[0].equals(0.0).select(0.0, rows * labels.len() as f64 / v[0])
        });
        w.store(&scale, Location::start(scales));
        Some(Self { first_row })
    }
}

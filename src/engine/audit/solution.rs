//! X* and the parameters' gradients by back-substitution, and the same again for F-symmetry.

use super::flow::Flow;
use super::scaled::{Deferred, Norms, Scaled};
use crate::program::{View, Writer};
use crate::system::System;
use crate::system::forward::Forward;

pub(super) struct Solution {
    /// For each layer, ‖X*‖ and ‖Z‖.
    pub gradients: Norms,
    pub outputs: Norms,
    /// For each layer, ‖X* − Z‖ when the output is its own seed.
    pub mismatches: Norms,
    /// For each wanted parameter. The values are left in the system's slots for gradients.
    pub parameters: Norms,
}

impl Solution {
    pub fn write(w: &mut Writer, system: &System, forward: &Forward, seeds: &[View]) -> Self {
        let layers = &system.b.layers;
        let [gradients, outputs, mismatches] = [(); 3].map(|()| Norms::new(w, layers.len()));
        let parameters = Norms::new(w, system.wanted.len());
        let mut later = Deferred::default();

        w.next_phase();
        let flow = Flow::write(w, system, forward, seeds);
        for (number, x_star) in flow.layers.iter().enumerate() {
            gradients.measure(w, &mut later, number, x_star);
        }
        for (number, (wanted, gradient)) in system.wanted.iter().zip(&flow.parameters).enumerate() {
            let (Some(location), Some(gradient)) = (wanted.gradient, gradient) else { continue };
            w.store(&gradient.values, location);
            parameters.measure(w, &mut later, number, gradient);
        }

        w.next_phase();
        let mirror = Flow::write(w, system, forward, &forward.outputs);
        for (number, (x_star, &layer)) in mirror.layers.iter().zip(layers).enumerate() {
            let output = Scaled::of(w, &forward.values[layer]);
            outputs.measure(w, &mut later, number, &output);
            let mismatch = x_star.plus(w, -1.0, &output);
            mismatches.measure(w, &mut later, number, &mismatch);
        }
        later.write(w);
        Self { gradients, outputs, mismatches, parameters }
    }
}

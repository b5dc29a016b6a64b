//! How long a run lasts where the caller does not say.

use crate::graph::Graph;

const USUAL_EPOCHS: usize = 10;
/// At the default rate, a small table takes about this many steps to learn.
const AMPLE_STEPS: f64 = 2000.0;
/// With fewer, the default rate hardly moves the weights.
const FEWEST_STEPS: f64 = 200.0;
/// The operations that may go to more steps than those: a few seconds of a processor.
const SPARE_FLOPS: f64 = 2e11;

/// The usual count, or for a small data set as many as make enough steps. It depends on no device.
pub(super) fn default_epochs(graph: &Graph, batch: usize, steps_per_epoch: usize) -> usize {
    // Each multiply-add is two operations, and comes once forwards and twice backwards.
    let for_row = 6.0 * graph.multiply_adds();
    let steps = (SPARE_FLOPS / (for_row * graph.rows_for(batch) as f64)).clamp(FEWEST_STEPS, AMPLE_STEPS);
    (steps as usize).div_ceil(steps_per_epoch.max(1)).max(USUAL_EPOCHS)
}

//! The largest eigenvalue of the loss's Hessian, by Lanczos's iteration on its products with directions.
//!
//! A vector has all the parameters, so only the last two are kept. Those lose their orthogonality once an eigenvalue
//! has been found, which brings copies of that and no wrong one.

use super::report::Curvature;
use crate::backend::reference::eigen::{dot, greatest_of_tridiagonal, subtract};
use crate::backend::store::Store;
use crate::base::{Array, Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::solver::Solver;
use crate::system::batch::Batch;

const MOST_PRODUCTS: usize = 40;
/// The estimate has settled once this many products raise it by less than that share.
const SETTLED: (usize, f64) = (3, 1e-3);

/// `None` without parameters, where the products are not finite, and where the device has no room for them.
pub(super) async fn measure(store: Store, options: &Options, batch: &Batch) -> Result<Option<Curvature>> {
    match iterate(store, options, batch).await {
        Err(Error::TooManyRows { .. } | Error::Limit(_) | Error::OutOfMemory(_)) => Ok(None),
        found => found,
    }
}

async fn iterate(store: Store, options: &Options, batch: &Batch) -> Result<Option<Curvature>> {
    let parameters = Vec::from_iter(
        options.wanted(&batch.graph)?.into_iter().map(|number| &batch.graph.parameters[number]),
    );
    let side: usize = parameters.iter().map(|parameter| parameter.values.values().len()).sum();
    if side == 0 {
        return Ok(None);
    }
    let mut moved = batch.clone();
    moved.along.directions = vec![parameters.iter().map(|parameter| parameter.name.clone()).collect()];
    let mut solver =
        Solver::for_key(store, None, &Options { batch: batch.rows, ..options.clone() }, Key::of(&moved))?;

    let mut random = fastrand::Rng::with_seed(0);
    let mut next = Vec::from_iter((0..side).map(|_| random.f64() - 0.5));
    let mut last = vec![0.0; side];
    let mut diagonal = Vec::new();
    let mut beside = Vec::new();
    let mut estimates = Vec::new();
    let is_settled = loop {
        let length = dot(&next, &next).sqrt();
        // Nothing is left once the vectors span an invariant subspace.
        if diagonal.len() == side || diagonal.last().is_some_and(|last: &f64| length <= 1e-6 * last.abs()) {
            break true;
        }
        beside.push(if diagonal.is_empty() { 0.0 } else { length });
        let v = Vec::from_iter(next.iter().map(|value| value / length));
        let mut at = 0;
        moved.targets.truncate(batch.targets.len());
        for parameter in &parameters {
            moved.targets.push(Array::from_fn(parameter.values.shape(), |index| v[at + index] as f32));
            at += parameter.values.values().len();
        }
        let product = solver.solve(&moved).await?.gradients;
        next = product.iter().flat_map(|gradient| &gradient.values).map(|&value| value.into()).collect();
        subtract(&mut next, beside[beside.len() - 1], &last);
        diagonal.push(dot(&next, &v));
        subtract(&mut next, diagonal[diagonal.len() - 1], &v);
        if !diagonal[diagonal.len() - 1].is_finite() {
            return Ok(None);
        }
        last = v;
        estimates.push(greatest_of_tridiagonal(&diagonal, &beside));
        let has_settled = estimates
            .iter()
            .nth_back(SETTLED.0)
            .is_some_and(|old| estimates[estimates.len() - 1] <= old * (1.0 + SETTLED.1));
        if has_settled || estimates.len() == MOST_PRODUCTS {
            break has_settled;
        }
    };
    let largest_eigenvalue = estimates[estimates.len() - 1];
    let scale = dot(&diagonal, &diagonal).sqrt();
    let stable_rate = (largest_eigenvalue > 1e-6 * scale).then(|| 2.0 / largest_eigenvalue);
    Ok(Some(Curvature { largest_eigenvalue, stable_rate, products: estimates.len(), is_settled }))
}

//! The check: a solver's own results against the same sweeps in `f64`.
//!
//! A value within rounding of a kink can take the other branch; the reference then follows the device there,
//! and only there. Every error is relative to the reference's own norm. Only a result that is truly about
//! zero has no such measure, and is held to the error that rounding each tensor to `f32` causes.

mod reference;

use crate::base::numbers::norm;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Encoding, Result};
use crate::engine::solver::Solver;
use crate::engine::step::StepResults;
use crate::engine::variants::Variant;
use crate::program::real::Real;
use crate::system::batch::Batch;
use crate::system::loss::Loss;
use reference::Reference;

/// The greatest relative error that passes.
const TOLERANCE: f64 = 1e-4;
/// The same in mixed precision, where each rounding to f16 is off by up to 5e-4.
const MIXED_TOLERANCE: f64 = 1e-2;
/// Rounding explains an error within this multiple of what rounding each tensor once causes. The
/// device also rounds inside its sums.
const ROUNDINGS: f64 = 32.0;
/// A gradient is about zero at this share of the largest one, and so are residuals at this share of the targets.
const ABOUT_ZERO: f64 = 1e-6;
/// What `f64`'s own rounding leaves of an exact 0, as a share of `f32`'s.
const CANCELLED: f64 = 1e-7;
/// Below this, products leave the range of `f32`.
const UNDERFLOW: f64 = 1e-30;

/// The outcome of [`Solver::check`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Whether the loss and every gradient are within the tolerance, or excused.
    pub passed: bool,
    /// The gradient that is furthest off, or `loss`.
    pub worst_tensor: String,
    /// Its ‖result − reference‖ / ‖reference‖. It is infinite where either is not finite.
    pub relative_error: f64,
    /// The greatest error that passes.
    pub tolerance: f64,
    /// In mixed precision, the error to expect: the greatest that the reference has once it is rounded likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_error: Option<f64>,
    /// The elements within rounding of a kink, at which the reference took the device's branch.
    pub kinks_followed: usize,
    /// The tensors that are about zero in the reference, and no further from it than rounding puts them.
    pub excused: Vec<String>,
    /// Where rounding itself explains a failure: the node at which it loses the digits.
    pub lost_at: Option<String>,
}

/// One tensor's norms.
struct Measure<'a> {
    name: &'a str,
    size: f64,
    error: f64,
    /// The error that rounding each tensor causes.
    noise: f64,
}

impl Measure<'_> {
    fn relative_error(&self) -> f64 {
        let error = if self.error == 0.0 { 0.0 } else { self.error / self.size };
        if error.is_nan() { f64::INFINITY } else { error }
    }

    fn is_rounding(&self) -> bool {
        self.noise.is_finite() && self.error <= ROUNDINGS * self.noise
    }
}

impl Solver {
    /// Runs a batch as [`Solver::gradients`] does, and compares the loss and every gradient with
    /// a reference in `f64` on the CPU, which uses none of the planner's work. Dropout has the masks of the
    /// last gradients.
    pub fn check(&mut self, input: &Array, target: &Array) -> Result<Check> {
        self.check_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs.
    pub fn check_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Check> {
        blocking(self.check_async(inputs, targets))
    }

    /// [`check_named`](Self::check_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn check_async(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<Check> {
        self.check_batch(self.variants.batch(inputs, targets)?).await
    }

    pub(super) async fn check_batch(&mut self, batch: Batch) -> Result<Check> {
        let got = self.solve(&batch).await?;
        self.fetch_written_weights().await?;
        let system = &self.variants.current().code.system;
        let mut reference = Reference::new(self, &batch)?;
        let is_mixed = system.scale.is_some();
        let tolerance = if is_mixed { MIXED_TOLERANCE } else { TOLERANCE };
        let mut want = reference.run(false).await?;
        let check = verdict(&measures(&got, &want.results, &want.results), tolerance, |_, _| false);
        if check.passed && !is_mixed {
            return Ok(check);
        }
        if reference.follow_branches()? {
            want = reference.run(false).await?;
        }
        let rounded = reference.run(true).await?;
        let all = measures(&got, &want.results, &rounded.results);
        let largest = all[1..].iter().map(|gradient| gradient.size).fold(0.0, f64::max);
        let fits_perfectly =
            system.directions.is_empty() && fits_perfectly(system.ports.criterion.loss, &batch, all[0].size);
        let check = verdict(&all, tolerance, |number, measure @ &Measure { size, error, noise, .. }| {
            let is_negligible = match number {
                // The loss of a caller's own is only a by-product, and a sum of either sign.
                0 => system.ports.criterion.loss == Loss::OutputGradient,
                _ => size <= ABOUT_ZERO * largest && error <= tolerance * largest,
            };
            measure.is_rounding()
                && (is_negligible || fits_perfectly || size <= UNDERFLOW.max(CANCELLED * noise))
        });
        let is_lost = !check.passed
            && all.iter().any(|measure| measure.name == check.worst_tensor && measure.is_rounding());
        let lost_at =
            is_lost.then(|| reference.place_of_loss(&want, &rounded, check.relative_error)).flatten();
        let judged = all
            .iter()
            .filter(|measure| measure.noise > 0.0 && !check.excused.iter().any(|name| name == measure.name));
        let expected_error =
            is_mixed.then(|| judged.map(|measure| measure.noise / measure.size).fold(0.0, f64::max));
        Ok(Check { kinks_followed: want.kinks_followed, expected_error, lost_at, ..check })
    }

    /// Reads the weights back, if an app may have written some from its own buffers.
    async fn fetch_written_weights(&mut self) -> Result<()> {
        if !self.variants.store.weights.is_lent() {
            return Ok(());
        }
        let weights = self.variants.store.weights.clone();
        let Variant { code, executable, .. } = self.variants.current_mut();
        let graph = &code.system.graph;
        for parameter in graph.parameters.iter().filter(|p| weights.encoding_of(&p.name) == Encoding::F32) {
            let (_, location) = code.system.weights.parameter(graph, &parameter.name)?;
            let values =
                executable.read_arrays(&[(location, parameter.values.shape())]).await?.swap_remove(0);
            if weights.get(&parameter.name).as_ref() != Some(&values) {
                weights.remember(&parameter.name, values.clone(), values);
            }
        }
        Ok(())
    }
}

/// The loss first, and then each gradient and tangent.
fn measures<'a>(
    got: &'a StepResults<f32>,
    want: &StepResults<f64>,
    rounded: &StepResults<f64>,
) -> Vec<Measure<'a>> {
    fn all<N>(results: &StepResults<N>) -> impl Iterator<Item = (&str, &[N])> {
        let tensors =
            results.gradients.iter().chain(&results.tangents).map(|tensor| (&*tensor.name, &*tensor.values));
        std::iter::once(("loss", std::slice::from_ref(&results.loss))).chain(tensors)
    }
    fn distance<N: Real>(want: &[f64], other: &[N]) -> f64 {
        norm(want.iter().zip(other).map(|(&want, &other)| want - other.into()))
    }
    let mut measures = Vec::new();
    for (((name, got), (_, want)), (_, rounded)) in all(got).zip(all(want)).zip(all(rounded)) {
        let size = norm(want.iter().copied());
        measures.push(Measure { name, size, error: distance(want, got), noise: distance(want, rounded) });
    }
    measures
}

fn verdict(all: &[Measure], tolerance: f64, is_excused: impl Fn(usize, &Measure) -> bool) -> Check {
    let mut worst = ("loss", 0.0);
    let mut excused = Vec::new();
    for (number, measure) in all.iter().enumerate() {
        match measure.relative_error() {
            error if error > tolerance && is_excused(number, measure) => {
                excused.push(measure.name.to_owned())
            }
            error if error > worst.1 => worst = (measure.name, error),
            _ => {}
        }
    }
    let worst_tensor = worst.0.to_owned();
    let relative_error = worst.1;
    Check {
        passed: relative_error <= tolerance,
        worst_tensor,
        relative_error,
        tolerance,
        expected_error: None,
        kinks_followed: 0,
        excused,
        lost_at: None,
    }
}

/// Whether the outputs are the targets but for rounding, so that every gradient is about zero.
fn fits_perfectly(loss: Loss, batch: &Batch, value: f64) -> bool {
    let sizes = batch.targets[..batch.goals.len()]
        .iter()
        .map(|target| target.norm() / (target.values().len() as f64).sqrt());
    let residual = match loss {
        Loss::Mse | Loss::Huber => value.sqrt(),
        Loss::L1 => value,
        Loss::RelativeL2 | Loss::RelativeL2Luminance => return value.sqrt() <= ABOUT_ZERO,
        Loss::RelativeL1 | Loss::Mape | Loss::Smape => return value <= ABOUT_ZERO,
        Loss::CrossEntropy | Loss::Bce | Loss::OutputGradient => return false,
    };
    residual <= ABOUT_ZERO * sizes.fold(0.0, f64::max)
}

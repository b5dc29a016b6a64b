//! The check: a solver's own results against the same sweeps in `f64`.
//!
//! Two things can part a right `f32` result from the reference. A value within rounding of a kink
//! can take the other branch; the reference then follows the device there, and only there. And a
//! gradient can be all cancellation, or below `f32`'s range; it is then measured against the
//! error that rounding alone causes, which a third run finds by rounding each tensor.

use std::collections::HashMap;

use crate::backend::cpu::Cpu;
use crate::backend::executable::Executable;
use crate::base::numbers::norm;
use crate::base::{Array, Result};
use crate::engine::solver::{Solver, Sums};
use crate::program::{Kink, Location, TensorId};
use crate::system::ports::{Batch, pieces};

/// The greatest relative error that passes.
const TOLERANCE: f64 = 1e-4;
/// A branch is followed within this share of the typical distance from the kink.
const NEAR_KINK: f64 = 1e-4;
/// An error passes if it is within this multiple of what rounding each tensor once causes. The
/// device also rounds inside its sums.
const ROUNDINGS: f64 = 32.0;

/// The outcome of [`Solver::check`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Whether the loss and every gradient are within the tolerance.
    pub passed: bool,
    /// The gradient that is furthest off, or `loss`.
    pub worst_tensor: String,
    /// Its ‖result − reference‖ / ‖reference‖. It is infinite where either is not finite.
    pub relative_error: f64,
    /// The greatest error that passes.
    pub tolerance: f64,
    /// The elements within rounding of a kink, at which the reference took the device's branch.
    pub kinks_followed: usize,
}

impl Solver {
    /// Runs a batch as [`Solver::gradients`] does, and compares the loss and every gradient with
    /// a reference in `f64` on the CPU, which uses none of the planner's work.
    pub fn check(&mut self, input: &Array, target: &Array) -> Result<Check> {
        let batch = self.system.ports.accept(&self.system.graph, input, target)?;
        let got = self.solve(&batch)?;
        let kinks = self.program.clone().pruned(&[]).kinks;
        let mut reference = Reference::new(self, &batch, kinks)?;
        let plain = reference.run(None, false)?.0;
        let check = self.compare(&batch, &got, &plain, None);
        if check.passed {
            return Ok(check);
        }
        let mut probe = reference.probe()?;
        let (want, kinks_followed) =
            if probe.is_some() { reference.run(probe.as_mut(), false)? } else { (plain, 0) };
        let rounded = reference.run(probe.as_mut(), true)?.0;
        Ok(Check { kinks_followed, ..self.compare(&batch, &got, &want, Some(&rounded)) })
    }

    fn compare(&self, batch: &Batch, got: &Sums, want: &Sums, rounded: Option<&Sums>) -> Check {
        let [got, want, rounded] = [got, want, rounded.unwrap_or(want)].map(|sums| {
            let gradients = sums
                .tensors(&self.system, batch.rows)
                .map(|(name, _, values)| (name, values.unwrap_or_default()));
            std::iter::once(("loss", std::slice::from_ref(&sums.loss))).chain(gradients)
        });
        let errors = got.zip(want).zip(rounded).map(|(((name, got), (_, want)), (_, rounded))| {
            let distance = |other: &[f64]| norm(want.iter().zip(other).map(|(a, b)| a - b));
            // Where rounding overflows, it excuses nothing.
            let noise = Some(distance(rounded)).filter(|noise| noise.is_finite()).unwrap_or(0.0);
            let size = norm(want.iter().copied()).max(ROUNDINGS * noise / TOLERANCE);
            let error = distance(got) / size.max(f64::MIN_POSITIVE);
            (name, if error.is_nan() { f64::INFINITY } else { error })
        });
        let (name, relative_error) =
            errors.fold(("loss", 0.0), |worst, next| if next.1 > worst.1 { next } else { worst });
        Check {
            passed: relative_error <= TOLERANCE,
            worst_tensor: name.to_owned(),
            relative_error,
            tolerance: TOLERANCE,
            kinks_followed: 0,
        }
    }
}

struct Reference<'a> {
    solver: &'a Solver,
    batch: &'a Batch,
    kinks: Vec<Kink>,
    cpu: Cpu<f64>,
}

/// The solver's program on the solver's device, with each kink's choice kept in a slot.
struct BranchProbe {
    executable: Executable,
    locations: HashMap<TensorId, Location>,
}

impl<'a> Reference<'a> {
    fn new(solver: &'a Solver, batch: &'a Batch, kinks: Vec<Kink>) -> Result<Self> {
        let distances: Vec<TensorId> = kinks.iter().map(|kink| kink.distance).collect();
        let cpu = Cpu::new(
            solver.program.clone().pruned(&distances),
            solver.executable.capacity().min(batch.rows),
        )?;
        Ok(Self { solver, batch, kinks, cpu })
    }

    fn probe(&self) -> Result<Option<BranchProbe>> {
        if self.kinks.is_empty() {
            return Ok(None);
        }
        let mut program = self.solver.program.clone();
        let mut locations = HashMap::new();
        for kink in &self.kinks {
            let location = Location::start(program.add_slot(program.tensors[kink.choice].size));
            locations.insert(kink.choice, *program.tensors[kink.choice].location.get_or_insert(location));
        }
        // At the solver's capacity, its sums are cut alike and so round alike.
        let mut options = self.solver.options.clone();
        options.memory_limit = Some(usize::MAX - 3);
        let executable = Executable::new(
            &self.solver.store,
            &program.pruned(&[]),
            self.solver.executable.capacity(),
            options.constraints(),
        )?;
        Ok(Some(BranchProbe { executable, locations }))
    }

    /// Returns the results, and the number of branches taken over from the probe.
    fn run(&mut self, mut probe: Option<&mut BranchProbe>, round: bool) -> Result<(Sums, usize)> {
        let Solver { system, program, executable, .. } = self.solver;
        let by_distance: HashMap<TensorId, Kink> =
            self.kinks.iter().map(|kink| (kink.distance, *kink)).collect();
        let (mut sums, mut followed) = (Sums::default(), 0);
        let capacity = probe.as_ref().map_or(executable, |probe| &probe.executable).capacity();
        for piece in pieces(self.batch.rows, capacity) {
            let rows = piece.rows.here;
            let mut theirs: HashMap<TensorId, Vec<f32>> = HashMap::new();
            for (location, values) in system.ports.feed(self.batch, &piece) {
                self.cpu.write(location, values);
                probe.iter_mut().try_for_each(|probe| probe.executable.write(location, values))?;
            }
            if let Some(BranchProbe { executable, locations }) = &mut probe {
                executable.run(system.phases(), piece.rows)?;
                for (&choice, &location) in locations.iter() {
                    theirs.insert(
                        choice,
                        executable.read(location, program.tensors[choice].size.for_rows(rows))?,
                    );
                }
            }
            // The elements of the last choice at which the two differ, with our own branch.
            let mut disputed: Vec<(usize, f64)> = Vec::new();
            self.cpu.run_watched(system.phases(), piece.rows, |cpu, tensor| {
                if let Some(theirs) = theirs.get(&tensor) {
                    let pairs = cpu.tensor_mut(tensor, rows).iter_mut().zip(theirs).enumerate();
                    let differing = pairs.filter(|(_, (own, theirs))| **own != f64::from(**theirs));
                    disputed = differing
                        .map(|(at, (own, &theirs))| (at, std::mem::replace(own, theirs.into())))
                        .collect();
                } else if let Some(kink) = by_distance.get(&tensor).filter(|_| !disputed.is_empty()) {
                    let reach = NEAR_KINK * typical_size(cpu.tensor_mut(kink.scale, rows));
                    for (at, own) in disputed.drain(..) {
                        if cpu.tensor_mut(tensor, rows)[at].abs() <= reach {
                            followed += 1;
                        } else {
                            cpu.tensor_mut(kink.choice, rows)[at] = own;
                        }
                    }
                } else if round {
                    // GPUs flush what is below the normal numbers to zero.
                    let rounded = |value: f32| if value.is_subnormal() { 0.0 } else { value.into() };
                    cpu.tensor_mut(tensor, rows).iter_mut().for_each(|value| *value = rounded(*value as f32));
                }
            });
            sums.add(system, program, &piece, |location, len| Ok(self.cpu.read(location, len).to_vec()))?;
        }
        Ok((sums, followed))
    }
}

/// The median magnitude of a sample of the values other than zero.
fn typical_size(values: &[f64]) -> f64 {
    let sample = values.iter().step_by((values.len() / 4096) | 1).map(|value| value.abs());
    let mut sizes: Vec<f64> = sample.filter(|&size| size > 0.0 && size.is_finite()).collect();
    sizes.sort_by(f64::total_cmp);
    sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
}

//! The check's reference: the solver's program in `f64`, exact or with each tensor rounded as the device stores it.

use std::collections::{BTreeMap, HashMap};

use crate::backend::executable::Executable;
use crate::backend::reference::Interpreter;
use crate::base::Result;
use crate::base::numbers::norm;
use crate::engine::solver::StepProgram;
use crate::engine::sums::Sums;
use crate::engine::variants::{Variant, Variants};
use crate::program::{Kink, Location, TensorId};
use crate::system::batch::Batch;
use crate::system::ports::pieces;

/// A branch is followed within this share of the typical distance from the kink.
const NEAR_KINK: f64 = 1e-4;
const NEAR_KINK_IN_F16: f64 = 2e-2;
/// About how many elements of each tensor are kept, to see where two runs part.
const SAMPLE: usize = 64;

pub(super) struct Outcome {
    pub sums: Sums,
    /// The number of branches taken over from the device.
    pub kinks_followed: usize,
    samples: BTreeMap<TensorId, Vec<f64>>,
}

pub(super) struct Reference<'a> {
    variants: &'a Variants<StepProgram>,
    batch: &'a Batch,
    kinks: Vec<Kink>,
    cpu: Interpreter<f64>,
    probe: Option<BranchProbe>,
}

/// The solver's program on the solver's device, with each kink's choice kept in a slot.
struct BranchProbe {
    executable: Executable,
    locations: HashMap<TensorId, Location>,
}

impl<'a> Reference<'a> {
    pub fn new(
        variants: &'a Variants<StepProgram>,
        batch: &'a Batch,
        [halvings, step]: [f32; 2],
    ) -> Result<Self> {
        let Variant { code: StepProgram { program, system, .. }, executable, .. } = variants.current();
        let kinks = program.clone().pruned(&[]).kinks;
        let distances: Vec<TensorId> = kinks.iter().map(|kink| kink.distance).collect();
        let mut cpu =
            Interpreter::new(program.clone().pruned(&distances), executable.capacity().min(batch.rows))?;
        system.scale.iter().for_each(|scale| cpu.write(scale.halvings, &[halvings]));
        system.ports.noise.iter().for_each(|noise| cpu.write(noise.step, &[step]));
        Ok(Self { variants, batch, kinks, cpu, probe: None })
    }

    /// Lets the runs from now on take the device's branch near a kink. Says whether there are any kinks.
    pub fn follow_branches(&mut self) -> Result<bool> {
        if self.kinks.is_empty() {
            return Ok(false);
        }
        let mut program = self.variants.current().code.program.clone();
        let mut locations = HashMap::new();
        for kink in &self.kinks {
            let location = Location::start(program.add_slot(program.tensors[kink.choice].size));
            locations.insert(kink.choice, *program.tensors[kink.choice].location.get_or_insert(location));
        }
        // At the solver's capacity, its sums are cut alike and so round alike.
        let mut options = self.variants.options.clone();
        options.memory_limit = Some(usize::MAX - 3);
        let executable = Executable::new(
            &self.variants.store,
            &program.pruned(&[]),
            self.variants.current().executable.capacity(),
            options.constraints(),
        )?;
        self.probe = Some(BranchProbe { executable, locations });
        Ok(true)
    }

    /// The node of the first tensor that rounding puts about as far off as the result, whose error is `error`.
    pub fn place_of_loss(&self, exact: &Outcome, rounded: &Outcome, error: f64) -> Option<String> {
        let errors = exact.samples.iter().zip(rounded.samples.values()).map(|((&tensor, exact), rounded)| {
            let pairs = || exact.iter().zip(rounded).filter(|(exact, _)| exact.is_finite());
            (tensor, norm(pairs().map(|(a, b)| a - b)) / norm(pairs().map(|(a, _)| *a)))
        });
        let errors = Vec::from_iter(errors);
        let least = errors.iter().fold(0.0, |most: f64, (_, own)| most.max(*own)).min(error).min(1.0) / 10.0;
        let (tensor, _) = errors.into_iter().find(|&(_, own)| own >= least)?;
        Some(self.variants.current().code.program.tensors[tensor].label.to_string())
    }

    pub async fn run(&mut self, round: bool) -> Result<Outcome> {
        let (Variant { code: StepProgram { system, program, .. }, executable, .. }, probe) =
            (self.variants.current(), &mut self.probe);
        let by_distance: HashMap<TensorId, Kink> =
            self.kinks.iter().map(|kink| (kink.distance, *kink)).collect();
        let (mut sums, mut followed, mut samples) = (Sums::default(), 0, BTreeMap::<_, Vec<f64>>::new());
        let capacity = probe.as_ref().map_or(executable, |probe| &probe.executable).capacity();
        for piece in pieces(self.batch.rows, capacity) {
            let rows = piece.rows.here;
            let mut theirs: HashMap<TensorId, Vec<f32>> = HashMap::new();
            for (location, values) in system.ports.feed(self.batch, &piece) {
                self.cpu.write(location, &values);
                probe.iter_mut().try_for_each(|probe| probe.executable.write(location, &values))?;
            }
            if let Some(BranchProbe { executable, locations }) = probe {
                executable.run(system.phases(), piece.rows)?;
                for (&choice, &location) in locations.iter() {
                    theirs.insert(
                        choice,
                        executable.read(location, program.tensors[choice].size.for_rows(rows)).await?,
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
                } else if let Some(kink) = by_distance.get(&tensor) {
                    if disputed.is_empty() {
                        return;
                    }
                    let near = if system.scale.is_some() { NEAR_KINK_IN_F16 } else { NEAR_KINK };
                    let reach = near * typical_size(cpu.tensor_mut(kink.scale, rows));
                    for (at, own) in disputed.drain(..) {
                        if cpu.tensor_mut(tensor, rows)[at].abs() <= reach {
                            followed += 1;
                        } else {
                            cpu.tensor_mut(kink.choice, rows)[at] = own;
                        }
                    }
                } else {
                    let values = cpu.tensor_mut(tensor, rows);
                    if round && program.tensors[tensor].half {
                        values.iter_mut().for_each(|value| *value = half::f16::from_f64(*value).into());
                    } else if round {
                        // GPUs flush what is below the normal numbers to zero.
                        let rounded = |value: f32| if value.is_subnormal() { 0.0 } else { value.into() };
                        values.iter_mut().for_each(|value| *value = rounded(*value as f32));
                    }
                    let sample = samples.entry(tensor).or_default();
                    if sample.len() < 16 * SAMPLE {
                        sample.extend(values.iter().step_by((values.len() / SAMPLE) | 1));
                    }
                }
            });
            sums.add(system, program, &piece, &mut self.cpu).await?;
        }
        Ok(Outcome { sums, kinks_followed: followed, samples })
    }
}

/// The median magnitude of a sample of the values other than zero.
fn typical_size(values: &[f64]) -> f64 {
    let sample = values.iter().step_by((values.len() / 4096) | 1).map(|value| value.abs());
    let mut sizes: Vec<f64> = sample.filter(|&size| size > 0.0 && size.is_finite()).collect();
    sizes.sort_by(f64::total_cmp);
    sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
}

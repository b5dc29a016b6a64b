//! The check's reference: the solver's program in `f64`, exact or with each tensor rounded as the device stores it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::{replace, take};

use crate::backend::executable::Executable;
use crate::backend::reference::Interpreter;
use crate::base::Result;
use crate::base::numbers::norm;
use crate::engine::runner::{self, Job, Machine, Readout};
use crate::engine::solver::Solver;
use crate::engine::step::{StepProgram, StepResults};
use crate::program::{Kink, Location, Rows, Stages, TensorId};
use crate::system::batch::Batch;

/// A branch is followed within this share of the typical distance from the kink.
const NEAR_KINK: f64 = 1e-4;
const NEAR_KINK_IN_F16: f64 = 2e-2;
/// About how many elements of each tensor are kept, to see where two runs part.
const SAMPLE: usize = 64;

pub(super) struct Outcome {
    pub results: StepResults<f64>,
    /// The number of branches taken over from the device.
    pub kinks_followed: usize,
    samples: BTreeMap<TensorId, Vec<f64>>,
}

pub(super) struct Reference<'a> {
    solver: &'a Solver,
    code: &'a StepProgram,
    batch: &'a Batch,
    /// By their distances.
    kinks: HashMap<TensorId, Kink>,
    interpreter: Interpreter<f64>,
    probe: Option<BranchProbe>,
    /// Whether the present run rounds, and what it has seen so far.
    rounds: bool,
    kinks_followed: usize,
    samples: BTreeMap<TensorId, Vec<f64>>,
}

/// The solver's program on the solver's device, with each kink's choice kept in a slot.
struct BranchProbe {
    executable: Executable,
    choices: Vec<TensorId>,
    readouts: Vec<Readout>,
}

impl<'a> Reference<'a> {
    /// For the batch that the solver has just solved.
    pub fn new(solver: &'a Solver, batch: &'a Batch) -> Result<Self> {
        let variant = solver.variants.current();
        let code = &variant.code;
        let kinks = code.program.clone().pruned(&[]).kinks;
        let kinks = HashMap::from_iter(kinks.into_iter().map(|kink| (kink.distance, kink)));
        let mut program = code.program.clone().pruned(&Vec::from_iter(kinks.keys().copied()));
        program.contents.extend(solver.variants.store.weights.contents_of(&program));
        let interpreter = Interpreter::new(program, variant.executable.capacity().min(batch.rows))?;
        Ok(Self {
            solver,
            code,
            batch,
            kinks,
            interpreter,
            probe: None,
            rounds: false,
            kinks_followed: 0,
            samples: BTreeMap::new(),
        })
    }

    /// Lets the runs from now on take the device's branch near a kink. Says whether there are any kinks.
    pub fn follow_branches(&mut self) -> Result<bool> {
        if self.kinks.is_empty() {
            return Ok(false);
        }
        let mut program = self.code.program.clone();
        let choices = BTreeSet::from_iter(self.kinks.values().map(|kink| kink.choice));
        let mut readouts = Vec::new();
        for &choice in &choices {
            let size = program.tensors[choice].size;
            let slot = program.add_slot(size);
            let location = *program.tensors[choice].location.get_or_insert(Location::start(slot));
            readouts.push(Readout { location, size, is_summed: false });
        }
        // At the solver's capacity, its sums are cut alike and so round alike.
        let variants = &self.solver.variants;
        let constraints = variants.options.constraints().with_any_memory();
        let executable =
            Executable::new(&variants.store, &program.pruned(&[]), self.capacity(), constraints)?;
        self.probe = Some(BranchProbe { executable, choices: Vec::from_iter(choices), readouts });
        Ok(true)
    }

    /// The node of the first tensor that rounding puts about as far off as the result, whose error is `error`.
    pub fn place_of_loss(&self, exact: &Outcome, rounded: &Outcome, error: f64) -> Option<String> {
        let errors = exact.samples.iter().zip(rounded.samples.values()).map(|((&tensor, exact), rounded)| {
            let pairs = || exact.iter().zip(rounded).filter(|(exact, _)| exact.is_finite());
            (tensor, norm(pairs().map(|(a, b)| a - b)) / norm(pairs().map(|(a, _)| *a)))
        });
        let errors = Vec::from_iter(errors);
        let least = errors.iter().map(|&(_, found)| found).fold(0.0, f64::max).min(error).min(1.0) / 10.0;
        let (tensor, _) = errors.into_iter().find(|&(_, found)| found >= least)?;
        Some(self.code.program.tensors[tensor].label.to_string())
    }

    pub async fn run(&mut self, rounds: bool) -> Result<Outcome> {
        self.rounds = rounds;
        let code = self.code;
        let job = code.job(self.batch, self.solver.noise_step(), self.solver.halvings);
        let results = StepResults::of(self, &job, &code.system).await?;
        Ok(Outcome {
            results,
            kinks_followed: take(&mut self.kinks_followed),
            samples: take(&mut self.samples),
        })
    }
}

impl Machine for Reference<'_> {
    type Number = f64;

    fn capacity(&self) -> usize {
        self.probe
            .as_ref()
            .map_or(&self.solver.variants.current().executable, |probe| &probe.executable)
            .capacity()
    }

    fn write(&mut self, location: Location, values: &[f32]) -> Result<()> {
        self.interpreter.write(location, values);
        self.probe.iter_mut().try_for_each(|probe| probe.executable.write(location, values))
    }

    async fn execute(&mut self, stages: Stages, rows: Rows) -> Result<()> {
        let mut on_device = HashMap::new();
        if let Some(BranchProbe { executable, choices, readouts }) = &mut self.probe {
            let job = Job { rows, ..Job::new(stages, rows.here) };
            on_device.extend(choices.iter().copied().zip(runner::results(executable, &job, readouts).await?));
        }
        let near = if self.code.system.scale.is_some() { NEAR_KINK_IN_F16 } else { NEAR_KINK };
        // The elements of the last choice at which the two differ, each with the reference's own branch.
        let mut disputed: Vec<(usize, f64)> = Vec::new();
        self.interpreter.run_watched(stages, rows, |interpreter, tensor| {
            if let Some(theirs) = on_device.get(&tensor) {
                let pairs = interpreter.tensor_mut(tensor, rows.here).iter_mut().zip(theirs).enumerate();
                let differing = pairs.filter(|(_, (ours, theirs))| **ours != f64::from(**theirs));
                disputed =
                    differing.map(|(at, (ours, &theirs))| (at, replace(ours, theirs.into()))).collect();
            } else if let Some(kink) = self.kinks.get(&tensor) {
                if disputed.is_empty() {
                    return;
                }
                let reach = near * typical_size(interpreter.tensor_mut(kink.scale, rows.here));
                for (at, ours) in disputed.drain(..) {
                    if interpreter.tensor_mut(tensor, rows.here)[at].abs() <= reach {
                        self.kinks_followed += 1;
                    } else {
                        interpreter.tensor_mut(kink.choice, rows.here)[at] = ours;
                    }
                }
            } else {
                let values = interpreter.tensor_mut(tensor, rows.here);
                if self.rounds {
                    round(values, self.code.program.tensors[tensor].half);
                }
                let sample = self.samples.entry(tensor).or_default();
                if sample.len() < 16 * SAMPLE {
                    sample.extend(values.iter().step_by((values.len() / SAMPLE) | 1));
                }
            }
        });
        Ok(())
    }

    async fn read(&mut self, places: &[(Location, usize)]) -> Result<Vec<Vec<f64>>> {
        Ok(self.interpreter.read_all(places))
    }
}

/// Rounds a tensor as the device stores it. GPUs flush what is below the normal numbers of `f32` to zero.
fn round(values: &mut [f64], is_half: bool) {
    for value in values {
        *value = match *value as f32 {
            _ if is_half => half::f16::from_f64(*value).into(),
            single if single.is_subnormal() => 0.0,
            single => single.into(),
        };
    }
}

/// The median magnitude of a sample of the values other than zero.
fn typical_size(values: &[f64]) -> f64 {
    let sample = values.iter().step_by((values.len() / 4096) | 1).map(|value| value.abs());
    let mut sizes: Vec<f64> = sample.filter(|&size| size > 0.0 && size.is_finite()).collect();
    sizes.sort_by(f64::total_cmp);
    sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
}

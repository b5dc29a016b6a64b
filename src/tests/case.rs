//! A graph with a batch, the ways to get its gradients, and how they are compared.

use std::sync::Arc;

use super::devices;
use crate::backend::executable::Executable;
use crate::backend::plan::{Plan, Target};
use crate::backend::reference::Interpreter;
use crate::backend::store::Store;
pub(crate) use crate::base::numbers::norm;
use crate::engine::key::Key;
use crate::engine::runner::{self, Job, Machine};
use crate::engine::step::{StepProgram, StepResults};
use crate::graph::Graph;
use crate::program::{Location, Program, Rows, Stages};
use crate::system::System;
use crate::system::batch::Batch;
use crate::{Array, Device, Gradients, Options, Solver};

/// The greatest ‖got − want‖ / ‖want‖ between `f32` and `f64`.
pub const SINGLE: f64 = 1e-4;
/// The same between two computations in `f64`.
pub const DOUBLE: f64 = 1e-12;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub graph: Arc<Graph>,
    pub options: Options,
    pub input: Array,
    pub target: Array,
}

/// The loss and then each gradient, by name.
#[derive(Clone, Debug)]
pub struct Results(pub Vec<(String, Vec<f64>)>);

/// Fails on a NaN, and on anything but zeros where `want` is zero.
#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], tolerance: f64, what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    let error = norm(got.iter().zip(want).map(|(a, b)| a - b));
    let size = norm(want.iter().copied());
    assert!(size.is_finite() && error <= tolerance * size, "{what} is off by {error:e}, of {size:e}");
}

/// The reference in `f64`, with room for a whole batch.
impl Machine for Interpreter<f64> {
    type Number = f64;

    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn write(&mut self, location: Location, values: &[f32]) -> crate::Result<()> {
        self.write(location, values);
        Ok(())
    }

    async fn execute(&mut self, stages: Stages, rows: Rows) -> crate::Result<()> {
        self.run(stages, rows);
        Ok(())
    }

    async fn read(&mut self, places: &[(Location, usize)]) -> crate::Result<Vec<Vec<f64>>> {
        Ok(self.read_all(places))
    }
}

/// A program in `f64`, with a batch in its slots.
pub fn loaded(system: &System, program: &Program, batch: &Batch) -> Interpreter<f64> {
    let mut cpu = Interpreter::new(program.clone(), batch.rows).unwrap();
    // A step has no stage of inference, so this only feeds.
    let job = Job::of_batch(crate::program::Stage::Inference, &system.ports, batch);
    pollster::block_on(runner::queue(&mut cpu, &job)).unwrap();
    cpu
}

pub fn step_of(cpu: &mut Interpreter<f64>, system: &System, rows: usize) -> StepResults<f64> {
    pollster::block_on(StepResults::of(cpu, &Job::new(Stages::STEP, rows), system)).unwrap()
}

impl Results {
    pub fn of(gradients: &Gradients) -> Self {
        let widen = |values: &[f32]| values.iter().copied().map(f64::from).collect();
        let tensors = gradients.iter().map(|(name, array)| (name.to_owned(), widen(array.values())));
        Self(std::iter::once(("loss".to_owned(), widen(&[gradients.loss()]))).chain(tensors).collect())
    }

    pub fn get(&self, name: &str) -> &[f64] {
        &self.0.iter().find(|(known, _)| known == name).unwrap_or_else(|| panic!("\"{name}\" is missing")).1
    }

    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| &name[..]).collect()
    }

    #[track_caller]
    pub fn assert_close(&self, want: &Self, tolerance: f64, what: &str) {
        assert_eq!(self.names(), want.names(), "{what}");
        for ((name, got), (_, want)) in self.0.iter().zip(&want.0) {
            assert_close(got, want, tolerance, &format!("{what}: \"{name}\""));
        }
    }
}

impl Case {
    pub fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut case = self.clone();
        change(&mut case.options);
        case
    }

    pub fn key(&self) -> Key {
        Key::new(self.graph.clone(), self.options.criterion().usual_goals(&self.graph).unwrap())
    }

    pub fn batch(&self) -> crate::Result<Batch> {
        self.options.accept(self.graph.clone(), vec![self.input.clone()], &(&self.target).into())
    }

    fn step(&self) -> StepProgram {
        StepProgram::new(&self.key(), &self.options, usize::MAX, &Default::default()).unwrap()
    }

    /// The system, and one step of it.
    pub fn program(&self) -> (System, Program) {
        let StepProgram { system, program, .. } = self.step();
        (system, program.pruned(&[]))
    }

    pub fn plan(&self, target: Target) -> Plan {
        crate::backend::sizing::plan(
            &self.program().1,
            self.options.batch,
            self.options.constraints(),
            target,
            &Default::default(),
        )
        .unwrap()
        .made
    }

    pub fn try_solver(&self, device: &Device) -> crate::Result<Solver> {
        Solver::for_key(Store::new(device), None, &self.options, self.key())
    }

    pub fn solver(&self, device: &Device) -> Solver {
        self.try_solver(device).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// A solver that runs `plan` in place of its own.
    pub fn solver_playing(&self, plan: Plan) -> Solver {
        let mut solver = self.solver(&Device::cpu());
        let variants = &mut solver.variants;
        let gpu = super::gpu().gpu.as_ref().unwrap();
        variants.store = Store::new(super::gpu());
        variants.current_mut().code = self.step();
        variants.current_mut().executable =
            Executable::playing(&variants.store, gpu, &variants.current().code.program, plan).unwrap();
        solver
    }

    pub fn run(&self, solver: &mut Solver) -> Results {
        Results::of(&solver.gradients(&self.input, &self.target).unwrap())
    }

    pub fn on(&self, device: &Device) -> Results {
        self.run(&mut self.solver(device))
    }

    /// The program in `f64`, with the batch in its slots.
    fn in_f64(&self) -> (System, Program, Batch, Interpreter<f64>) {
        let (system, program) = self.program();
        let batch = self.batch().unwrap();
        let cpu = loaded(&system, &program, &batch);
        (system, program, batch, cpu)
    }

    /// The results in `f64`.
    pub fn exact(&self) -> Results {
        let (system, _, batch, mut cpu) = self.in_f64();
        let results = step_of(&mut cpu, &system, batch.rows);
        let tensors = results.gradients.into_iter().map(|gradient| (gradient.name, gradient.values));
        Results(std::iter::once(("loss".to_owned(), vec![results.loss])).chain(tensors).collect())
    }

    /// Compares each `f64` gradient with central differences of the loss, along random directions.
    pub fn assert_matches_finite_differences(&self) {
        const STEP: f64 = 1e-6;
        let exact = self.exact();
        let (system, program, batch, mut cpu) = self.in_f64();
        let mut random = fastrand::Rng::with_seed(0);
        let parameters = system.wanted.iter().map(|wanted| system.weights.locations[wanted.node].unwrap());
        for (location, (name, gradient)) in
            parameters.chain([system.ports.inputs[0].location()]).zip(&exact.0[1..])
        {
            let tensor = program.tensors.iter().position(|tensor| tensor.location == Some(location)).unwrap();
            let start = cpu.tensor_mut(tensor, batch.rows).to_vec();
            for _ in 0..3 {
                let direction: Vec<f64> = start.iter().map(|_| 2.0 * random.f64() - 1.0).collect();
                let [ahead, behind] = [STEP, -STEP].map(|step| {
                    let moved = cpu.tensor_mut(tensor, batch.rows).iter_mut().zip(&start).zip(&direction);
                    moved.for_each(|((value, start), along)| *value = start + step * along);
                    cpu.run(Stages::STEP, Rows::all(batch.rows));
                    Interpreter::read(&cpu, system.loss, 1)[0]
                });
                let want = (ahead - behind) / (2.0 * STEP);
                let got: f64 = gradient.iter().zip(&direction).map(|(slope, along)| slope * along).sum();
                // The second term is the loss's own rounding, which the short step magnifies.
                let allowed =
                    1e-6 * norm(gradient.iter().copied()) + 32.0 * f64::EPSILON * ahead.abs() / STEP;
                assert!(
                    allowed.is_finite() && (got - want).abs() <= allowed,
                    "{}: \"{name}\" has slope {got:e}, but finite differences give {want:e}",
                    self.name
                );
            }
            cpu.tensor_mut(tensor, batch.rows).copy_from_slice(&start);
        }
    }

    pub fn assert_devices_match_f64(&self) {
        let exact = self.exact();
        for device in devices() {
            self.on(&device).assert_close(&exact, SINGLE, &format!("{} on {}", self.name, device.info()));
        }
    }
}

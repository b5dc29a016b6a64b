//! A graph with a batch, the ways to get its gradients, and how they are compared.

use std::sync::Arc;

use super::devices;
use crate::backend::executable::Executable;
use crate::backend::plan::{Plan, Target};
use crate::backend::reference::Interpreter;
use crate::backend::store::Store;
pub(crate) use crate::base::numbers::norm;
use crate::engine::sums::Sums;
use crate::engine::variants::Key;
use crate::graph::Graph;
use crate::program::Rows;
use crate::program::{Program, Writer};
use crate::system::System;
use crate::system::batch::Batch;
use crate::system::ports::{Piece, pieces};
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
    let (error, size) = (norm(got.iter().zip(want).map(|(a, b)| a - b)), norm(want.iter().copied()));
    assert!(size.is_finite() && error <= tolerance * size, "{what} is off by {error:e}, of {size:e}");
}

impl Results {
    pub fn of(gradients: &Gradients) -> Self {
        let widen = |values: &[f32]| values.iter().copied().map(f64::from).collect();
        let tensors = gradients.iter().map(|(name, array)| (name.to_owned(), widen(array.values())));
        Self(std::iter::once(("loss".to_owned(), widen(&[gradients.loss()]))).chain(tensors).collect())
    }

    pub fn get(&self, name: &str) -> &[f64] {
        &self.0.iter().find(|(own, _)| own == name).unwrap_or_else(|| panic!("\"{name}\" is missing")).1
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

    /// The system, and one step of it.
    pub fn program(&self) -> (System, Program) {
        let mut w = Writer::new();
        let system = self.options.system(&mut w, &self.key(), usize::MAX).unwrap();
        system.step(&mut w);
        (system, w.program.pruned(&[]))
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
    }

    pub fn solver(&self, device: &Device) -> Solver {
        Solver::for_key(device, None, &self.options, self.key())
            .unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// A solver that runs `plan` in place of its own.
    pub fn solver_playing(&self, plan: Plan) -> Solver {
        let mut solver = self.solver(&Device::cpu());
        let (variants, gpu) = (&mut solver.variants, super::gpu().gpu.as_ref().unwrap());
        variants.store = Store::new(super::gpu());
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
        let mut cpu = Interpreter::new(program.clone(), batch.rows).unwrap();
        for (location, values) in system.ports.feed(&batch, &Piece { first: 0, rows: Rows::all(batch.rows) })
        {
            cpu.write(location, &values);
        }
        (system, program, batch, cpu)
    }

    /// The results in `f64`.
    pub fn exact(&self) -> Results {
        let (system, program, batch, mut cpu) = self.in_f64();
        let (mut sums, whole) = (Sums::default(), pieces(batch.rows, batch.rows).next().unwrap());
        cpu.run(system.phases(), whole.rows);
        pollster::block_on(sums.add(&system, &program, &whole, &mut cpu)).unwrap();
        let tensors = sums.tensors(&system, batch.rows).map(|(name, shape, values)| {
            (name.to_owned(), values.map_or(vec![0.0; shape.iter().product()], <[f64]>::to_vec))
        });
        Results(std::iter::once(("loss".to_owned(), vec![sums.loss])).chain(tensors).collect())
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
                    cpu.run(system.phases(), Rows::all(batch.rows));
                    cpu.read(system.loss, 1)[0]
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

//! How the output depends on the input: attributions, and the largest gain found on the data.

use super::Attributions;
use crate::backend::executable::Executable;
use crate::base::numbers::{argmax, norm};
use crate::base::{Array, Result};
use crate::graph::Graph;
use crate::program::{Rows, Writer};
use crate::system::System;
use crate::system::b::B;
use crate::system::backward::{Backward, Plain};
use crate::system::forward::Forward;
use crate::system::ports::Port;
use crate::system::sweeps::{Schedule, Sweeps};

/// The steps of the integral are tripled, which keeps the midpoints, until the gap is this small.
const GAP: f64 = 0.01;
const STEPS: [usize; 5] = [9, 27, 81, 243, 729];
/// A change under this share of the output itself is too near `f32`'s rounding to judge a gap by.
const LEAST_CHANGE: f64 = 1e-3;
const POWER_ROUNDS: usize = 12;
/// The length of a probing step, as a share of the input's.
const STEP: f64 = 1e-3;

/// The network as a function, with its Jacobian's transpose.
pub(super) struct InputProbe {
    input: Port,
    output: Port,
    seed: Port,
    gradient: Port,
    phase: usize,
}

impl InputProbe {
    /// Stores the first output in phase 0, if the main input can be varied at all.
    pub fn keep_output(w: &mut Writer, graph: &Graph, forward: &Forward) -> Option<Port> {
        let (input, node) = (&graph.inputs[graph.main_input()], &graph.nodes[graph.output()]);
        let output = (input.whole.is_none() && node.batched).then(|| Port::of(w, node))?;
        w.store(&forward.outputs[0], output.location());
        Some(output)
    }

    /// The other inputs stay in their slots as they are.
    pub fn write(w: &mut Writer, system: &System, forward: &Forward, output: Port) -> Self {
        let (phase, graph) = (w.next_phase(), &system.graph.keeping(&[0]));
        let (input, node) =
            (system.ports.inputs[graph.main_input()].clone(), graph.inputs[graph.main_input()].node);
        let (seed, gradient) = (Port::of(w, &graph.nodes[graph.output()]), Port::of(w, &graph.nodes[node]));
        let sweeps = Sweeps::new(graph, &B::of(graph), &[node], Schedule::Substitution, None);
        let mut backward = Backward::new(graph, forward, Plain);
        backward.pending[graph.output()] = Some(w.load(seed.location(), &seed.dims));
        backward.solve(w, &sweeps);
        if let Some(arrived) = backward.take(w, node) {
            w.store(&arrived, gradient.location());
        }
        Self { input, output, seed, gradient, phase }
    }

    fn value(&self, executable: &mut Executable, x: &[f32]) -> Result<Vec<f32>> {
        let rows = x.len() / self.input.len();
        executable.write(self.input.location(), x)?;
        executable.run(0..1, Rows::all(rows))?;
        executable.read(self.output.location(), rows * self.output.len())
    }

    /// Jᵀ · `seed`, at `x`.
    fn pull(&self, executable: &mut Executable, x: &[f32], seed: &[f32]) -> Result<Vec<f32>> {
        let rows = Rows::all(x.len() / self.input.len());
        executable.write(self.input.location(), x)?;
        executable.write(self.seed.location(), seed)?;
        executable.run(0..1, rows)?;
        executable.run(self.phase..self.phase + 1, rows)?;
        executable.read(self.gradient.location(), x.len())
    }

    /// The largest ‖Jᵀu‖ / ‖u‖ that a power iteration meets at any row. A finite difference stands in
    /// for J, and only steers: each gain is one that the Jacobian really has.
    pub fn largest_gain(&self, executable: &mut Executable, input: &Array) -> Result<f64> {
        let (x, inputs, outputs) = (input.values(), self.input.len(), self.output.len());
        let y = self.value(executable, x)?;
        let mut random = fastrand::Rng::with_seed(0);
        let mut u: Vec<f32> = y.iter().map(|_| random.f32() - 0.5).collect();
        let mut largest = 0.0_f64;
        for _ in 0..POWER_ROUNDS {
            let mut moved = self.pull(executable, x, &u)?;
            for ((v, u), x) in moved.chunks_mut(inputs).zip(u.chunks(outputs)).zip(x.chunks(inputs)) {
                largest = largest.max(length(v) / length(u));
                let size = Some(length(x)).filter(|&size| size > 0.0).unwrap_or(1.0);
                let factor = STEP * size / length(v).max(f64::MIN_POSITIVE.sqrt());
                v.iter_mut().zip(x).for_each(|(v, x)| *v = x + (factor * f64::from(*v)) as f32);
            }
            let change: Vec<f32> =
                self.value(executable, &moved)?.iter().zip(&y).map(|(new, y)| new - y).collect();
            for (u, change) in u.chunks_mut(outputs).zip(change.chunks(outputs)) {
                let size = length(change);
                if size.is_normal() {
                    u.iter_mut().zip(change).for_each(|(u, &change)| *u = (f64::from(change) / size) as f32);
                }
            }
        }
        Ok(largest)
    }

    pub fn attributions(&self, executable: &mut Executable, input: &Array) -> Result<Attributions> {
        let (x, examples) = (input.values(), input.rows());
        let means = |value: &dyn Fn(usize) -> f64| {
            let mut means = vec![0.0; x.len() / examples];
            let width = means.len();
            (0..x.len()).for_each(|at| means[at % width] += value(at) / examples as f64);
            means
        };
        let mean = means(&|at| if examples > 1 { x[at].into() } else { 0.0 });
        let baseline: Vec<f32> = mean.iter().map(|&mean| mean as f32).cycle().take(x.len()).collect();
        let (y, y_base) = (self.value(executable, x)?, self.value(executable, &baseline)?);

        let width = if y.len() % examples == 0 { y.len() / examples } else { y.len() };
        let (mut seed, mut changes) = (vec![0.0; y.len()], vec![0.0; x.len() / self.input.len()]);
        let (mut all_changes, mut sizes) = (0.0, 0.0);
        for first in (0..y.len()).step_by(width) {
            let at = first + argmax(y[first..][..width].iter().copied());
            let change = f64::from(y[at]) - f64::from(y_base[at]);
            seed[at] = 1.0;
            changes[at / self.output.len()] += change;
            all_changes += change.abs();
            sizes += f64::from(y[at].abs());
        }
        let scale = all_changes.max(LEAST_CHANGE * sizes).max(f64::MIN_POSITIVE);

        let gradient = self.pull(executable, x, &seed)?;
        let product = |at: usize| f64::from(gradient[at]) * f64::from(x[at]);
        let way = |at: usize| f64::from(x[at]) - f64::from(baseline[at]);
        let (mut sums, mut steps, mut gap) = (vec![0.0; x.len()], 0, f64::INFINITY);
        for finer in STEPS {
            for step in (0..finer).filter(|step| steps == 0 || step % 3 != 1) {
                let share = (step as f64 + 0.5) / finer as f64;
                let point = (0..x.len()).map(|at| (f64::from(baseline[at]) + share * way(at)) as f32);
                let slopes = self.pull(executable, &Vec::from_iter(point), &seed)?;
                (0..x.len()).for_each(|at| sums[at] += f64::from(slopes[at]) * way(at));
            }
            steps = finer;
            let totals = sums.chunks(self.input.len()).map(|row| row.iter().sum::<f64>() / steps as f64);
            gap = totals.zip(&changes).map(|(total, change)| (total - change).abs()).sum::<f64>() / scale;
            if gap <= GAP || gap.is_nan() {
                break;
            }
        }
        let integral = |at: usize| sums[at] / steps as f64;
        Ok(Attributions {
            gradient_times_input: means(&product),
            gradient_times_input_size: means(&|at| product(at).abs()),
            integrated_gradients: means(&integral),
            integrated_gradients_size: means(&|at| integral(at).abs()),
            output_change: changes.iter().sum::<f64>() / examples as f64,
            gap,
            steps,
        })
    }
}

fn length(values: &[f32]) -> f64 {
    norm(values.iter().copied())
}

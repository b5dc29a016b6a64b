//! How the output depends on the input: attributions, and the largest gain found on the data.

use std::sync::Arc;

use super::report::{Attributions, Example};
use crate::backend::executable::Executable;
use crate::backend::sizing::Constraints;
use crate::backend::store::Store;
use crate::base::numbers::{argmax, norm};
use crate::base::{Array, Error, Result};
use crate::engine::inference::Inference;
use crate::engine::runner::{self, Job, Readout};
use crate::graph::layer::LayerKind;
use crate::graph::{Graph, Input, NodeId, Op, Output};
use crate::program::{Stage, Stages, Writer};
use crate::system::b::B;
use crate::system::backward::{Backward, Plain};
use crate::system::batch::Batch;
use crate::system::forward::Forward;
use crate::system::ports::Port;
use crate::system::sweeps::{Schedule, Sweeps};
use crate::system::weights::Weights;

/// The steps of the integral are tripled, which keeps the midpoints, until the gap is this small.
const GAP: f64 = 0.01;
const STEPS: [usize; 5] = [9, 27, 81, 243, 729];
/// A change under this share of the output itself is too near `f32`'s rounding to judge a gap by.
const LEAST_CHANGE: f64 = 1e-3;
const POWER_ROUNDS: usize = 12;
/// The length of a probing step, as a share of the input's.
const STEP: f64 = 1e-3;

/// The most rows that one run takes, as copies of a small batch. Each run reads all the weights, however few its rows.
const ROWS_AT_ONCE: usize = 64;
/// The rows whose own attributions are kept.
const EXAMPLES: usize = 8;

/// The network as a function of its main input, with its Jacobian's transpose. It runs as in inference, where no row
/// depends on another.
pub(super) struct InputProbe {
    executable: Executable,
    input: Port,
    output: Port,
    seed: Port,
    gradient: Port,
    /// The batch's values of the main input, and those that are varied: the same, or the tokens' embeddings.
    given: Array,
    varied: Array,
    /// The batches that a run has room for.
    copies: usize,
}

/// Whether the main input holds floats, and the first output has rows.
pub(super) fn can_vary(graph: &Graph) -> bool {
    graph.inputs[graph.main_input()].whole.is_none() && graph.nodes[graph.output()].batched
}

/// The graph with the embedding of its tokens as a further input, and that input's values.
async fn with_embedding_as_input(
    graph: &Graph,
    store: &Store,
    batch: &Batch,
    constraints: Constraints,
) -> Result<Option<(Graph, Array)>> {
    let tokens = graph.inputs[graph.main_input()].node;
    let len = |node: NodeId| graph.nodes[node].shape.iter().product::<usize>();
    let embeds = |&node: &NodeId| {
        graph.layer(node).is_some_and(|layer| layer.kind == LayerKind::Embedding)
            && len(graph.nodes[node].operands[1]) == len(tokens)
            && graph.ancestors(node).contains(&tokens)
    };
    let table = |&node: &NodeId| len(graph.nodes[node].operands[0]);
    let Some(node) = graph.ancestors(graph.output()).into_iter().filter(embeds).max_by_key(table) else {
        return Ok(None);
    };
    let alone = Graph { outputs: vec![Output { name: String::new(), node }], ..graph.clone() };
    let (inference, mut executable) =
        Inference::compile(store, &Arc::new(alone), batch.rows, constraints, Default::default())?;
    let values = inference.run(&mut executable, &batch.inputs, batch.rows).await?.swap_remove(0);
    let mut graph = graph.clone();
    let embedding = &mut graph.nodes[node];
    embedding.op = Op::Input(embedding.shape.clone());
    embedding.operands.clear();
    graph.inputs.push(Input { node, whole: None, has_rows: true, has_lengths: true });
    Ok(Some((graph, values)).filter(|(graph, _)| can_vary(graph)))
}

impl InputProbe {
    /// `None` if there is nothing to vary. Copies of the batch are added while it takes no more than `bytes`.
    pub async fn new(
        graph: &Graph,
        store: &Store,
        batch: &Batch,
        constraints: Constraints,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let given = batch.inputs[graph.main_input()].clone();
        let mut inputs = batch.inputs.clone();
        let graph = &match can_vary(graph) {
            true => graph.clone(),
            false => {
                let Some((graph, values)) = with_embedding_as_input(graph, store, batch, constraints).await?
                else {
                    return Ok(None);
                };
                inputs.push(values);
                graph
            }
        };
        let w = &mut Writer::new();
        let main = graph.main_input();
        let weights = Weights::new(&mut w.program, graph, &store.weights.placement());
        let ports = Port::for_inputs(w, graph);
        let forward = Forward::new(w, graph, &weights, &ports);
        let node = graph.inputs[main].node;
        let [output, seed, gradient] =
            [graph.output(), graph.output(), node].map(|node| Port::of(w, &graph.nodes[node]));
        w.store(&forward.outputs[0], output.location());
        w.begin(Stage::Sweeps(0));
        let sweeps = Sweeps::new(graph, &B::of(graph), &[node], Schedule::Substitution, None);
        let mut backward = Backward::new(graph, &forward, Plain);
        backward.pending[graph.output()] = Some(w.load(seed.location(), &seed.dims));
        backward.solve(w, &sweeps);
        if let Some(arrived) = backward.take(w, node) {
            w.store(&arrived, gradient.location());
        }

        let program = std::mem::take(&mut w.program).pruned(&[]);
        let rows = batch.rows;
        let wanted = if ports[main].batched { (ROWS_AT_ONCE / rows).min(2 * STEPS[0]) } else { 1 };
        let within = Constraints { memory_limit: Some(bytes), ..constraints };
        let room = (wanted > 1).then(|| Executable::prepare(store, &program, wanted * rows, within).ok());
        let copies = room.flatten().map_or(1, |room| (room.footprint.rows / rows).max(1));
        let mut executable = Executable::new(store, &program, copies * rows, constraints)?;
        if executable.capacity() < copies * rows {
            return Err(Error::TooManyRows { what: "an audit", most: executable.capacity() });
        }
        for (port, array) in ports.iter().zip(&inputs) {
            executable
                .write(port.location(), &array.values().repeat(if port.batched { copies } else { 1 }))?;
        }
        let input = ports[main].clone();
        let varied = inputs.swap_remove(main);
        Ok(Some(Self { executable, input, output, seed, gradient, given, varied, copies }))
    }

    async fn value(&mut self, x: &[f32]) -> Result<Vec<f32>> {
        let job =
            Job::new(Stage::Forward, x.len() / self.input.len()).setting(Some(self.input.location()), x);
        Ok(runner::results(&mut self.executable, &job, &[Readout::of(&self.output)]).await?.swap_remove(0))
    }

    /// Jᵀ · `seed`, at `x`.
    async fn pull(&mut self, x: &[f32], seed: &[f32]) -> Result<Vec<f32>> {
        let job = Job::new(Stages::STEP, x.len() / self.input.len());
        let job = job.setting(Some(self.input.location()), x).setting(Some(self.seed.location()), seed);
        Ok(runner::results(&mut self.executable, &job, &[Readout::of(&self.gradient)]).await?.swap_remove(0))
    }

    /// The largest ‖Jᵀu‖ / ‖u‖ that a power iteration meets at any row. A finite difference stands in
    /// for J, and only steers: each gain is one that the Jacobian really has.
    pub async fn largest_gain(&mut self) -> Result<f64> {
        let input = self.varied.clone();
        let x = input.values();
        let inputs = self.input.len();
        let outputs = self.output.len();
        let y = self.value(x).await?;
        let mut random = fastrand::Rng::with_seed(0);
        let mut u: Vec<f32> = y.iter().map(|_| random.f32() - 0.5).collect();
        let mut largest = 0.0_f64;
        for _ in 0..POWER_ROUNDS {
            let mut moved = self.pull(x, &u).await?;
            for ((v, u), x) in moved.chunks_mut(inputs).zip(u.chunks(outputs)).zip(x.chunks(inputs)) {
                largest = largest.max(length(v) / length(u));
                let size = Some(length(x)).filter(|&size| size > 0.0).unwrap_or(1.0);
                let factor = STEP * size / length(v).max(f64::MIN_POSITIVE.sqrt());
                v.iter_mut().zip(x).for_each(|(v, x)| *v = x + (factor * f64::from(*v)) as f32);
            }
            let change: Vec<f32> = self.value(&moved).await?.iter().zip(&y).map(|(new, y)| new - y).collect();
            for (u, change) in u.chunks_mut(outputs).zip(change.chunks(outputs)) {
                let size = length(change);
                if size.is_normal() {
                    u.iter_mut().zip(change).for_each(|(u, &change)| *u = (f64::from(change) / size) as f32);
                }
            }
        }
        Ok(largest)
    }

    pub async fn attributions(&mut self) -> Result<Attributions> {
        let input = self.varied.clone();
        let examples = self.given.rows();
        let x = input.values();
        let means = |values: &[f64], part: fn(f64) -> f64| {
            let mut means = vec![0.0; values.len() / examples];
            let width = means.len();
            values
                .iter()
                .enumerate()
                .for_each(|(at, &value)| means[at % width] += part(value) / examples as f64);
            means
        };
        let mean =
            means(&Vec::from_iter(x.iter().map(|&x| if examples > 1 { x.into() } else { 0.0 })), |x| x);
        let baseline: Vec<f32> = mean.iter().map(|&mean| mean as f32).cycle().take(x.len()).collect();
        let y = self.value(x).await?;
        let y_base = self.value(&baseline).await?;

        let width = if y.len() % examples == 0 { y.len() / examples } else { y.len() };
        let mut seed = vec![0.0; y.len()];
        let mut changes = vec![0.0; x.len() / self.input.len()];
        let mut all_changes = 0.0;
        let mut sizes = 0.0;
        for first in (0..y.len()).step_by(width) {
            let at = first + argmax(y[first..][..width].iter().copied());
            let change = f64::from(y[at]) - f64::from(y_base[at]);
            seed[at] = 1.0;
            changes[at / self.output.len()] += change;
            all_changes += change.abs();
            sizes += f64::from(y[at].abs());
        }
        let scale = all_changes.max(LEAST_CHANGE * sizes).max(f64::MIN_POSITIVE);

        let gradient = self.pull(x, &seed).await?;
        let product = |at: usize| f64::from(gradient[at]) * f64::from(x[at]);
        let way = |at: usize| f64::from(x[at]) - f64::from(baseline[at]);
        let mut sums = vec![0.0; x.len()];
        let mut steps = 0;
        let mut gap = f64::INFINITY;
        for finer in STEPS {
            let new = Vec::from_iter((0..finer).filter(|step| steps == 0 || step % 3 != 1));
            for some in new.chunks(self.copies) {
                let point = |&step: &usize| {
                    let share = (step as f64 + 0.5) / finer as f64;
                    let baseline = &baseline;
                    (0..x.len()).map(move |at| (f64::from(baseline[at]) + share * way(at)) as f32)
                };
                let slopes =
                    self.pull(&Vec::from_iter(some.iter().flat_map(point)), &seed.repeat(some.len())).await?;
                for slopes in slopes.chunks(x.len()) {
                    (0..x.len()).for_each(|at| sums[at] += f64::from(slopes[at]) * way(at));
                }
            }
            steps = finer;
            let totals = sums.chunks(self.input.len()).map(|row| row.iter().sum::<f64>() / steps as f64);
            gap = totals.zip(&changes).map(|(total, change)| (total - change).abs()).sum::<f64>() / scale;
            if gap <= GAP || gap.is_nan() {
                break;
            }
        }
        let features = x.len() / self.given.values().len();
        let by_element = |value: &dyn Fn(usize) -> f64| {
            Vec::from_iter(
                (0..x.len()).step_by(features).map(|first| (first..first + features).map(value).sum::<f64>()),
            )
        };
        let products = by_element(&product);
        let integrals = by_element(&|at| sums[at] / steps as f64);
        let width = integrals.len() / examples;
        let rows = self.given.values().chunks(width).zip(integrals.chunks(width)).take(EXAMPLES);
        Ok(Attributions {
            examples: rows
                .map(|(input, integrated)| Example { input: input.to_vec(), integrated: integrated.to_vec() })
                .collect(),
            gradient_times_input: means(&products, |x| x),
            gradient_times_input_size: means(&products, f64::abs),
            integrated_gradients: means(&integrals, |x| x),
            integrated_gradients_size: means(&integrals, f64::abs),
            output_change: changes.iter().sum::<f64>() / examples as f64,
            gap,
            steps,
        })
    }
}

fn length(values: &[f32]) -> f64 {
    norm(values.iter().copied())
}

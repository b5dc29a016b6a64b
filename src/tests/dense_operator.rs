//! B as a dense matrix, for a small graph with skips: it is nilpotent, and the sweeps solve its system.

use super::SCHEDULES;
use super::case::{Case, DOUBLE, assert_close, norm};
use super::net::Net;
use crate::backend::reference::Interpreter;
use crate::graph::Op;
use crate::program::Rows;
use crate::program::{Location, Size, Writer};
use crate::system::backward::{Backward, Plain};
use crate::{Loss, Schedule};

const WIDTH: usize = 3;
const LAYERS: usize = 5;
const DEPTH: usize = 4;
const ORDER: usize = LAYERS * WIDTH;

/// One row, through a skip, two branches side by side and a concatenation.
fn case() -> Case {
    let (mut net, x) = Net::new(5, &[1, 4]);
    let first = net.linear("fc0", x, WIDTH);
    let first = net.apply("Tanh", &[first]);
    let branches = ["fc1", "fc2"].map(|name| net.linear(name, first, WIDTH));
    let gated = net.apply("Mul", &branches);
    let skipped = net.apply("Add", &[first, gated]);
    let inner = net.linear("fc3", skipped, WIDTH);
    let inner = net.apply("Sin", &[inner]);
    let joined = net.op(Op::Concat(1), &[first, inner]);
    let last = net.linear("fc4", joined, WIDTH);
    let output = net.apply("Add", &[last, skipped]);
    net.case("skips", output, Loss::Mse, 1)
}

struct Dense {
    /// B, column by column.
    columns: Vec<Vec<f64>>,
    g: Vec<f64>,
    /// As the sweeps give it.
    x_star: Vec<f64>,
}

impl Dense {
    fn new(schedule: Schedule) -> Self {
        let case = case().with(|options| options.schedule = Some(schedule));
        let mut w = Writer::new();
        let system = case.key().system(&mut w, &case.options, usize::MAX, &Default::default()).unwrap();
        let graph = &case.graph;
        let layers = &system.b.layers;
        assert_eq!((layers.len(), system.b.depth, system.sweeps.count), (LAYERS, DEPTH, DEPTH));
        let [vector, image, g, x_star] = [(); 4]
            .map(|()| [(); LAYERS].map(|()| Location::start(w.program.add_slot(Size::per_row(WIDTH)))));
        let forward = system.forward(&mut w);

        let mut from_loss = Backward::new(graph, &forward, Plain);
        let mut from_layers = Backward::new(graph, &forward, Plain);
        let seeds = system.seeds(&mut w, &forward);
        from_loss.seed(&mut w, seeds);
        for (&layer, location) in layers.iter().zip(vector) {
            let block = w.load(location, &[1, WIDTH]);
            from_layers.cross(&mut w, layer, &block);
        }
        for (mut backward, locations) in [(from_loss, g), (from_layers, image)] {
            for node in (0..graph.nodes.len()).rev().filter(|&node| graph.nodes[node].batched) {
                if node != graph.inputs[0].node && !layers.contains(&node) {
                    backward.pull(&mut w, node, |operand| graph.nodes[operand].batched);
                }
            }
            for (&layer, location) in layers.iter().zip(locations) {
                if let Some(block) = backward.take(&mut w, layer) {
                    w.store(&block, location);
                }
            }
        }
        let solved = system.backward(&mut w, &forward);
        for (&layer, location) in layers.iter().zip(x_star) {
            w.store(solved[layer].as_ref().unwrap(), location);
        }

        let mut cpu = Interpreter::<f64>::new(w.program.pruned(&[]), 1).unwrap();
        cpu.write(system.ports.inputs[0].location(), case.input.values());
        cpu.write(system.ports.targets[0].location(), case.target.values());
        let read = |cpu: &Interpreter<f64>, locations: [Location; LAYERS]| {
            locations.map(|location| cpu.read(location, WIDTH)).concat()
        };
        let column = |column: usize| {
            let unit: Vec<f32> = (0..ORDER).map(|at| f32::from(at == column)).collect();
            vector.iter().zip(unit.chunks(WIDTH)).for_each(|(&location, block)| cpu.write(location, block));
            cpu.run(crate::program::Stages::STEP, Rows::all(1));
            read(&cpu, image)
        };
        Self { columns: (0..ORDER).map(column).collect(), g: read(&cpu, g), x_star: read(&cpu, x_star) }
    }

    fn apply(&self, vector: &[f64]) -> Vec<f64> {
        (0..ORDER)
            .map(|row| self.columns.iter().zip(vector).map(|(column, x)| column[row] * x).sum())
            .collect()
    }

    /// (I − B)⁻¹G by Gauss–Jordan elimination, which knows nothing of B's structure.
    fn solve(&self) -> Vec<f64> {
        let equation = |row: usize| {
            let left = (0..ORDER).map(|column| f64::from(row == column) - self.columns[column][row]);
            left.chain([self.g[row]]).collect()
        };
        let mut rows: Vec<Vec<f64>> = (0..ORDER).map(equation).collect();
        for at in 0..ORDER {
            rows[at..].sort_by(|a, b| b[at].abs().total_cmp(&a[at].abs()));
            let pivot: Vec<f64> = rows[at].iter().map(|value| value / rows[at][at]).collect();
            for row in &mut rows {
                let factor = row[at];
                row.iter_mut().zip(&pivot).for_each(|(value, pivot)| *value -= factor * pivot);
            }
            rows[at] = pivot;
        }
        rows.iter().map(|row| row[ORDER]).collect()
    }
}

#[test]
fn b_is_strictly_block_upper_triangular_with_a_block_for_each_weight_free_path() {
    let b = Dense::new(Schedule::Neumann);
    let entries = (0..ORDER).flat_map(|row| (0..ORDER).map(move |column| (row, column)));
    let filled = entries.filter(|&(row, column)| b.columns[column][row] != 0.0);
    let blocks: std::collections::BTreeSet<_> =
        filled.map(|(row, column)| (row / WIDTH, column / WIDTH)).collect();
    assert_eq!(blocks, [(0, 1), (0, 2), (0, 3), (0, 4), (1, 3), (2, 3), (3, 4)].into());
}

#[test]
fn the_weight_depth_is_the_first_power_at_which_b_vanishes() {
    let b = Dense::new(Schedule::Neumann);
    let size_of_power = |power: usize| {
        norm(
            b.columns.iter().flat_map(|column| (1..power).fold(column.clone(), |column, _| b.apply(&column))),
        )
    };
    assert!(size_of_power(DEPTH - 1) > 1e-3);
    assert_eq!(size_of_power(DEPTH), 0.0);
}

#[test]
fn a_direct_solve_gives_the_x_star_of_both_schedules() {
    for schedule in SCHEDULES {
        let b = Dense::new(schedule);
        assert_close(&b.x_star, &b.solve(), DOUBLE, &schedule.to_string());
    }
    case().assert_matches_finite_differences();
}

#[test]
fn terms_are_the_partial_sums_of_the_dense_series() {
    let b = Dense::new(Schedule::Neumann);
    let mut term = b.g.clone();
    let mut sum = vec![0.0; ORDER];
    for terms in 1..=DEPTH {
        sum.iter_mut().zip(&term).for_each(|(sum, value)| *sum += value);
        term = b.apply(&term);
        // For one row, a layer's bias gets its X*.
        let results = case().with(|options| options.terms = Some(terms)).exact();
        let biases: Vec<&[f64]> = (0..LAYERS).map(|layer| results.get(&format!("fc{layer}.bias"))).collect();
        assert_close(&biases.concat(), &sum, DOUBLE, &format!("{terms} terms"));
    }
}

//! Applies B again and again on the device, and measures each term.

use crate::cpu::Rows;
use crate::machine::Machine;
use crate::program::{Backward, Home, Size, View, Writer};
use crate::system::System;
use crate::{Array, Device, Error, Model, Options, Result};

/// ‖BᵏG‖ for k = 0…d. All of B is applied each time, so the last, which is 0, is measured too.
pub fn term_norms(
    device: &Device,
    model: &Model,
    options: &Options,
    input: &Array,
    target: &Array,
) -> Result<Vec<f64>> {
    let mut w = Writer::new();
    let system = System::new(&mut w, model.graph(input.rows())?, options)?;
    let (graph, layers) = (&system.graph, &system.operator.layers);
    let batch = system.ports.accept(graph, input, target)?;
    let forward = system.forward(&mut w);
    let seed = system.seed(&mut w, &forward);

    w.next_phase();
    let control = Home::start(w.program.add_slot(Size::fixed(1)));
    let squares = w.program.add_slot(Size::fixed(layers.len().max(1)));
    let first = w.load(control, &[]);
    let mut backward = Backward::new(graph, &forward);
    backward.pending[graph.output] = Some(w.map(&[&first, &seed], |v| v[0].select(v[1], 0.0)));
    let mut homes = Vec::new();
    for &layer in layers {
        let shape = &graph.nodes[layer].shape;
        homes.push(Home::start(w.program.add_slot(Size::per_row(shape.iter().product()))));
        let term = w.load(homes[homes.len() - 1], shape);
        backward.cross(&mut w, layer, &term);
    }
    for node in (0..graph.nodes.len()).rev().filter(|&node| node != graph.input) {
        if graph.nodes[node].batched && graph.crossing(node).is_none() {
            backward.pull(&mut w, node, |operand| graph.nodes[operand].batched);
        }
    }
    let arrived: Vec<Option<View>> = layers.iter().map(|&layer| backward.take(&mut w, layer)).collect();
    w.next_phase();
    for (offset, (term, home)) in arrived.iter().flatten().zip(homes).enumerate() {
        let square = w.total(&[term], |v| v[0] * v[0]);
        w.store(&square, Home { slot: squares, offset });
        w.store(term, home);
    }

    let mut machine = Machine::new(device, &w.program.pruned(&[]), batch.rows, options)?;
    if machine.capacity() < batch.rows {
        return Err(Error::Limit(format!("only {} rows fit the device at once", machine.capacity())));
    }
    machine.write(system.ports.input.home(), batch.input.values())?;
    machine.write(system.ports.target.home(), batch.target.values())?;
    machine.run(0..1, Rows::all(batch.rows))?;
    let sweep = |k: usize| {
        machine.write(control, &[f32::from(k == 0)])?;
        machine.run(1..3, Rows::all(batch.rows))?;
        Ok(machine
            .read(Home::start(squares), layers.len().max(1))?
            .into_iter()
            .map(f64::from)
            .sum::<f64>()
            .sqrt())
    };
    (0..=system.operator.depth).map(sweep).collect()
}

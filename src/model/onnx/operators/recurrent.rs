//! LSTM, GRU and RNN, unrolled. Each step has a layer for its input, and one for its state.

use crate::graph::Bounds;
use crate::graph::function::Function;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::proto::AttributeProto;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

pub(super) const ATTRIBUTES: &[&str] = &[
    "activation_alpha",
    "activation_beta",
    "activations",
    "clip",
    "direction",
    "hidden_size",
    "input_forget",
    "layout",
    "linear_before_reset",
];

#[derive(Clone, Copy, PartialEq)]
enum CellKind {
    Lstm,
    Gru,
    Rnn,
}

type Activation = (&'static Function, [f64; 2]);

/// One direction's weights, as [inputs, gates × width], and its settings.
struct Recurrence<'a> {
    call: &'a Call<'a>,
    kind: CellKind,
    width: usize,
    /// For the input and for the state: the matrix, and any bias.
    layers: [(OnnxValue, Option<OnnxValue>); 2],
    peepholes: Option<OnnxValue>,
    activations: &'a [Activation],
}

pub(super) fn recurrent(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let (kind, gates, usual): (_, _, &[&str]) = match &*call.node.op_type {
        "LSTM" => (CellKind::Lstm, 4, &["Sigmoid", "Tanh", "Tanh"]),
        "GRU" => (CellKind::Gru, 3, &["Sigmoid", "Tanh"]),
        _ => (CellKind::Rnn, 1, &["Tanh"]),
    };
    let direction = call.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let directions = if direction == "bidirectional" { 2 } else { 1 };
    let x = call.input(0)?;
    let batch_first = usize::from(call.flag("layout", false)?);
    let width = call.input(2)?.shape.last().copied().unwrap_or(0);
    require(x.rank() == 3 && width > 0, || {
        format!("it needs an input of 3 axes, not the shape {:?}", x.shape)
    })?;
    let all = gates * width;
    for (input, shape) in
        [(1, &[all, x.shape[2]][..]), (2, &[all, width]), (3, &[2 * all]), (7, &[3 * width])]
    {
        let shape = [&[directions], shape].concat();
        require(call.optional(input).is_none_or(|given| given.shape == shape), || {
            format!("its input {input} must have the shape {shape:?}")
        })?;
    }
    let activations = activations(call, &usual.repeat(directions))?;
    let steps = lowering.unstack(x, batch_first)?;
    let bounds = Bounds { least: 0.0, ..Bounds::of_axis(steps.len() + 1) };
    let lens = call.optional(4).map(|lens| lowering.checked(lens, bounds)).transpose()?;
    let lens = lens.map(|lens| lowering.new_axis(&lens, lens.rank())).transpose()?;

    let mut outputs = Vec::new();
    let mut last = [Vec::new(), Vec::new()];
    for (number, activations) in activations.chunks(usual.len()).enumerate() {
        let mut of_direction = |input: usize, axis: usize| {
            let part = |all: &OnnxValue| {
                let one = lowering.part(all, all.axis(axis as i64)?, number, 1)?;
                lowering.without_axes(&one, &[axis])
            };
            call.optional(input).map(part).transpose()
        };
        let matrices = [of_direction(1, 0)?, of_direction(2, 0)?];
        let biases = of_direction(3, 0)?;
        let peepholes = of_direction(7, 0)?;
        let mut state = [of_direction(5, batch_first)?, of_direction(6, batch_first)?];
        let mut layer = |side: usize| -> Lowered<_> {
            let matrix = matrices[side].as_ref().ok_or_else(|| "its weights are missing".to_owned())?;
            let bias = biases.as_ref().map(|both| lowering.part(both, 0, side * all, all)).transpose()?;
            Ok((lowering.transpose(matrix, &[1, 0])?, bias))
        };
        let cell = Recurrence { call, kind, width, layers: [layer(0)?, layer(1)?], peepholes, activations };
        let zero = OnnxValue::scalar(x.element_type, 0.0);
        let zeros = lowering.repeated(
            &zero,
            steps.first().ok_or_else(|| "its input is empty".to_owned())?,
            1,
            width,
        )?;
        let mut state = [0, 1].map(|part| state[part].take().unwrap_or_else(|| zeros.clone()));
        require(state.iter().all(|part| part.rank() == 2 && part.shape[1] == width), || {
            format!("its initial state must have {width} values a row")
        })?;

        let backwards = direction == "reverse" || number == 1;
        let mut results = vec![zeros; steps.len()];
        for time in (0..steps.len()).map(|time| if backwards { steps.len() - 1 - time } else { time }) {
            let name = format!("{}{}[{time}]", call.node.label(), if number == 1 { ".reverse" } else { "" });
            let mut next = cell.step(lowering, &name, &steps[time], &state)?;
            results[time] = next[0].clone();
            if let Some(lens) = &lens {
                let has_ended = lowering.with("LessOrEqual", lens, time as f64)?;
                results[time] = lowering.filled(&has_ended, 0.0, &next[0])?;
                for (next, old) in next.iter_mut().zip(&state) {
                    *next = lowering.map("Where", [&has_ended, old, next])?;
                }
            }
            state = next;
        }
        call.node.label().clone_into(&mut lowering.label);
        outputs.push(lowering.stack(&results, batch_first)?);
        last.iter_mut().zip(state).for_each(|(all, final_state)| all.push(final_state));
    }
    let mut results = vec![lowering.stack(&outputs, 1 + batch_first)?];
    for part in &last[..if kind == CellKind::Lstm { 2 } else { 1 }] {
        results.push(lowering.stack(part, batch_first)?);
    }
    Ok(results)
}

/// Each function takes the next α and β of the node's lists, as far as it has such settings.
fn activations(call: &Call, usual: &[&str]) -> Lowered<Vec<Activation>> {
    let given = call.attribute("activations", AttributeProto::STRINGS, "a list of names")?;
    let names: Vec<String> = match given {
        Some(given) => given.strings.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect(),
        None => usual.iter().map(|&name| name.to_owned()).collect(),
    };
    require(names.len() >= usual.len(), || format!("it needs {} activations", usual.len()))?;
    let list = |name| {
        let given = call.attribute(name, AttributeProto::FLOATS, "a list of floats")?;
        Lowered::Ok(given.into_iter().flat_map(|given| &given.floats))
    };
    let mut lists = [list("activation_alpha")?, list("activation_beta")?];
    let activation = |name: &String| {
        let function = Function::named(name).filter(|function| function.arity() == 1 && !function.internal);
        let function = function.ok_or_else(|| format!("its activation \"{name}\" is not supported"))?;
        let mut settings = [0.0; 2];
        for ((setting, (_, default)), list) in settings.iter_mut().zip(function.settings).zip(&mut lists) {
            *setting = list.next().map_or(*default, |&given| given.into());
        }
        Ok((function, settings))
    };
    names[..usual.len()].iter().map(activation).collect()
}

impl Recurrence<'_> {
    /// The layer for the input or for the state, as far as it leads to these gates.
    fn layer(
        &self,
        lowering: &mut Lowering,
        name: &str,
        side: usize,
        x: &OnnxValue,
        gates: [usize; 2],
    ) -> Lowered {
        let (matrix, bias) = &self.layers[side];
        let [start, len] = gates.map(|count| count * self.width);
        lowering.label = format!("{name}.{}", ["W", "R"][side]);
        let matrix = lowering.part(matrix, 1, start, len)?;
        let mut z = lowering.matmul(x, &matrix)?;
        if let Some(bias) = bias {
            let bias = lowering.part(bias, 0, start, len)?;
            z = lowering.map("Add", [&z, &bias])?;
        }
        name.clone_into(&mut lowering.label);
        Ok(z)
    }

    fn gate(&self, lowering: &mut Lowering, all: &OnnxValue, number: usize) -> Lowered {
        lowering.part(all, all.rank() - 1, number * self.width, self.width)
    }

    fn activate(&self, lowering: &mut Lowering, number: usize, z: &OnnxValue) -> Lowered {
        let (function, settings) = self.activations[number];
        let mut z = z.clone();
        let limit = self.call.float("clip", 0.0)?;
        // The third is that of an LSTM's cell, which is no gate.
        if limit > 0.0 && number < 2 {
            let [low, high] = [-limit, limit].map(|bound| OnnxValue::scalar(z.element_type, bound));
            z = lowering.map("Clip", [&z, &low, &high])?;
        }
        lowering.elementwise(function.name, settings, vec![z])
    }

    /// The next hidden state and, for an LSTM, the next cell.
    fn step(
        &self,
        l: &mut Lowering,
        name: &str,
        x: &OnnxValue,
        [h, c]: &[OnnxValue; 2],
    ) -> Lowered<[OnnxValue; 2]> {
        let gates = self.layers[0].0.shape[1] / self.width;
        let resets_first = self.kind == CellKind::Gru && !self.call.flag("linear_before_reset", false)?;
        let from_input = self.layer(l, name, 0, x, [0, gates])?;
        let from_state = self.layer(l, name, 1, h, [0, gates - usize::from(resets_first)])?;
        let one = OnnxValue::scalar(x.element_type, 1.0);
        if self.kind == CellKind::Gru {
            let mut gate = |number: usize| {
                let parts = [self.gate(l, &from_input, number)?, self.gate(l, &from_state, number)?];
                let z = l.map("Add", [&parts[0], &parts[1]])?;
                self.activate(l, 0, &z)
            };
            let update = gate(0)?;
            let reset = gate(1)?;
            let remembered = if resets_first {
                let kept = l.map("Mul", [&reset, h])?;
                self.layer(l, name, 1, &kept, [2, 1])?
            } else {
                let all = self.gate(l, &from_state, 2)?;
                l.map("Mul", [&reset, &all])?
            };
            let fresh = self.gate(l, &from_input, 2)?;
            let z = l.map("Add", [&fresh, &remembered])?;
            let candidate = self.activate(l, 1, &z)?;
            let share = l.map("Sub", [&one, &update])?;
            return Ok([blend(l, [&update, h], [&share, &candidate])?, c.clone()]);
        }
        let z = l.map("Add", [&from_input, &from_state])?;
        if self.kind == CellKind::Rnn {
            return Ok([self.activate(l, 0, &z)?, c.clone()]);
        }
        // ONNX's order is input, output, forget, cell.
        let gate = |l: &mut Lowering, number: usize, cell: &OnnxValue| {
            let mut z = self.gate(l, &z, number)?;
            if let Some(peepholes) = &self.peepholes {
                let weights = self.gate(l, peepholes, number)?;
                let seen = l.map("Mul", [cell, &weights])?;
                z = l.map("Add", [&z, &seen])?;
            }
            self.activate(l, 0, &z)
        };
        let input = gate(l, 0, c)?;
        let forget = if self.call.flag("input_forget", false)? {
            l.map("Sub", [&one, &input])?
        } else {
            gate(l, 2, c)?
        };
        let candidate = self.gate(l, &z, 3)?;
        let candidate = self.activate(l, 1, &candidate)?;
        let cell = blend(l, [&forget, c], [&input, &candidate])?;
        let output = gate(l, 1, &cell)?;
        let shown = self.activate(l, 2, &cell)?;
        Ok([l.map("Mul", [&output, &shown])?, cell])
    }
}

/// The sum of two products.
fn blend(lowering: &mut Lowering, old: [&OnnxValue; 2], new: [&OnnxValue; 2]) -> Lowered {
    let old = lowering.map("Mul", old)?;
    let new = lowering.map("Mul", new)?;
    lowering.map("Add", [&old, &new])
}

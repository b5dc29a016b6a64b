//! If, Loop and Scan, where the path is known at import. A loop is unrolled.

use super::picking::index_below;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::USES_BATCH_SIZE;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Fault, Lowered, OnnxValue, require};

pub(super) const SCAN: &[&str] = &[
    "body",
    "num_scan_inputs",
    "scan_input_axes",
    "scan_input_directions",
    "scan_output_axes",
    "scan_output_directions",
];

fn holds(condition: &OnnxValue) -> Lowered<bool> {
    match condition.known() {
        Some([truth]) if truth.follows_batch() => Err(USES_BATCH_SIZE),
        Some([truth]) => Ok(truth.value != 0.0),
        _ => Err(Fault::Invalid(
            "its condition depends on the data, and only a path that is known at import is followed; \
             compute both sides, and choose with Where"
                .to_owned(),
        )),
    }
}

pub(super) fn branch(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let taken = if holds(&lowering.setting(call, 0)?)? { "then_branch" } else { "else_branch" };
    lowering.subgraph(call.graph(taken)?, Vec::new())
}

/// What passes from one round to the next, and what each round leaves besides.
struct Rounds {
    carried: Vec<OnnxValue>,
    left: Vec<Vec<OnnxValue>>,
}

impl Rounds {
    fn add(&mut self, mut results: Vec<OnnxValue>) -> Lowered<()> {
        require(results.len() >= self.carried.len(), || "its body gives too few outputs".to_owned())?;
        let left = results.split_off(self.carried.len());
        self.left.resize(left.len(), Vec::new());
        self.left.iter_mut().zip(left).for_each(|(all, one)| all.push(one));
        self.carried = results;
        Ok(())
    }

    /// The node's outputs.
    fn finish(mut self, lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
        for (number, mut steps) in self.left.into_iter().enumerate() {
            if entry(call, "scan_output_directions", number)? != 0 {
                steps.reverse();
            }
            let axis = index_below(entry(call, "scan_output_axes", number)?, steps[0].rank() + 1)?;
            self.carried.push(lowering.stack(&steps, axis)?);
        }
        Ok(self.carried)
    }
}

fn entry(call: &Call, list: &str, number: usize) -> Lowered<i64> {
    Ok(call.ints(list)?.and_then(|all| all.get(number).copied()).unwrap_or(0))
}

pub(super) fn repeat(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let carried = (2..call.inputs.len()).map(|input| call.input(input).cloned()).collect::<Lowered<_>>()?;
    let mut rounds = Rounds { carried, left: Vec::new() };
    let mut condition = call.optional(1).cloned().unwrap_or(OnnxValue::scalar(Type::Bool, 1.0));
    for round in 0..call.integer(0)?.unwrap_or(i64::MAX) {
        if call.optional(1).is_some() && !holds(&condition)? {
            break;
        }
        let round_and_condition = [OnnxValue::scalar(Type::I64, round as f64), condition];
        let mut results =
            lowering.subgraph(call.graph("body")?, [&round_and_condition[..], &rounds.carried].concat())?;
        require(!results.is_empty(), || "its body gives no condition".to_owned())?;
        condition = results.remove(0);
        rounds.add(results)?;
    }
    rounds.finish(lowering, call)
}

pub(super) fn scan(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    require(call.opset > 8, || "Scan is read from opset 9 on; use onnx.version_converter".to_owned())?;
    let mut carried = call.operands()?;
    let count = call.required_count("num_scan_inputs")?;
    require(count <= carried.len(), || format!("it has fewer than {count} inputs to scan"))?;
    let mut scanned = Vec::new();
    for (number, x) in carried.split_off(carried.len() - count).iter().enumerate() {
        let mut steps = lowering.unstack(x, x.axis(entry(call, "scan_input_axes", number)?)?)?;
        if entry(call, "scan_input_directions", number)? != 0 {
            steps.reverse();
        }
        scanned.push(steps);
    }
    require(scanned.iter().all(|steps| steps.len() == scanned[0].len()), || {
        "its inputs differ in length".to_owned()
    })?;
    let mut rounds = Rounds { carried, left: Vec::new() };
    for round in 0..scanned[0].len() {
        let inputs =
            rounds.carried.iter().chain(scanned.iter().map(|steps| &steps[round])).cloned().collect();
        rounds.add(lowering.subgraph(call.graph("body")?, inputs)?)?;
    }
    rounds.finish(lowering, call)
}

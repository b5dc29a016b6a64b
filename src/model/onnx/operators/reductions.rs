//! Reductions, and running sums and products.

use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::value::{Lowered, OnnxValue};

pub(super) fn reduce(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let listed = call.axes()?.unwrap_or_default();
    let mut axes: Vec<usize> = listed.iter().map(|&axis| x.axis(axis)).collect::<Lowered<_>>()?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false)? {
        axes.extend(0..x.rank());
    }
    axes.sort_unstable();
    axes.dedup();
    let sum = |lowering: &mut Lowering, x: &OnnxValue| lowering.sum(x, &axes);
    let result = match &call.node.op_type["Reduce".len()..] {
        "Sum" => sum(lowering, x)?,
        "Mean" => lowering.mean(x, &axes)?,
        "Max" => lowering.largest(x, &axes)?,
        "Min" => {
            let negated = lowering.map("Neg", [x])?;
            let largest = lowering.largest(&negated, &axes)?;
            lowering.map("Neg", [&largest])?
        }
        "Prod" => axes.iter().try_fold(x.clone(), |x, &axis| product(lowering, &x, axis))?,
        "L1" => norm(lowering, x, 1, sum)?,
        "L2" => norm(lowering, x, 2, sum)?,
        "SumSquare" => {
            let squares = lowering.map("Mul", [x, x])?;
            sum(lowering, &squares)?
        }
        "LogSum" => {
            let total = sum(lowering, x)?;
            lowering.map("Log", [&total])?
        }
        _ => log_sum_exp(lowering, x, &axes)?,
    };
    if call.flag("keepdims", true)? { Ok(result) } else { lowering.without_axes(&result, &axes) }
}

/// (Σ |x|ᵖ)^(1/p), with the caller's `sum`. As in PyTorch, its gradient at 0 is 0.
pub(super) fn norm(
    lowering: &mut Lowering,
    x: &OnnxValue,
    p: usize,
    sum: impl FnOnce(&mut Lowering, &OnnxValue) -> Lowered,
) -> Lowered {
    let mut powers = if p == 2 { lowering.map("Mul", [x, x])? } else { lowering.map("Abs", [x])? };
    if p > 2 {
        powers = lowering.with("Pow", &powers, p as f64)?;
    }
    let total = sum(lowering, &powers)?;
    match p {
        1 => Ok(total),
        2 => lowering.map("NormSqrt", [&total]),
        _ => lowering.with("NormRoot", &total, p as f64),
    }
}

/// Multiplies halves, so that the gradient is right where a factor is 0.
fn product(lowering: &mut Lowering, x: &OnnxValue, axis: usize) -> Lowered {
    let mut x = across(x, &[axis])?;
    while x.shape[axis] != 1 {
        let half = x.shape[axis].div_ceil(2).max(1);
        let even = lowering.padded(&x, axis, [0, 2 * half - x.shape[axis]], 1.0)?;
        let low = lowering.part(&even, axis, 0, half)?;
        let high = lowering.part(&even, axis, half, half)?;
        x = lowering.map("Mul", [&low, &high])?;
    }
    Ok(x)
}

/// Shifts by the largest value's whole part, through which no gradient passes.
fn log_sum_exp(lowering: &mut Lowering, x: &OnnxValue, axes: &[usize]) -> Lowered {
    let peak = lowering.largest(x, axes)?;
    let whole = lowering.map("Floor", [&peak])?;
    let is_infinite = lowering.elementwise("IsInf", [1.0; 2], vec![whole.clone()])?;
    let shift = lowering.filled(&is_infinite, 0.0, &whole)?;
    let shifted = lowering.map("Sub", [x, &shift])?;
    let masses = lowering.map("Exp", [&shifted])?;
    let mass = lowering.sum(&masses, axes)?;
    let log = lowering.map("Log", [&mass])?;
    lowering.map("Add", [&log, &shift])
}

/// CumSum and CumProd. Each round joins every element with the one twice as far back as in the last round.
pub(super) fn cumulative(lowering: &mut Lowering, call: &Call) -> Lowered {
    let axis = call.input(0)?.axis(call.integer(1)?.ok_or_else(|| "its axis is missing".to_owned())?)?;
    let mut x = across(call.input(0)?, &[axis])?;
    let reverse = call.flag("reverse", false)?;
    let (function, neutral) = if call.node.op_type == "CumSum" { ("Add", 0.0) } else { ("Mul", 1.0) };
    let len = x.shape[axis];
    let shifted = |lowering: &mut Lowering, x: &OnnxValue, by: usize| {
        let padded = lowering.padded(x, axis, if reverse { [0, by] } else { [by, 0] }, neutral)?;
        lowering.part(&padded, axis, if reverse { by } else { 0 }, len)
    };
    if call.flag("exclusive", false)? {
        x = shifted(lowering, &x, 1)?;
    }
    for round in 0..len.next_power_of_two().ilog2() {
        let earlier = shifted(lowering, &x, 1 << round)?;
        x = lowering.map(function, [&x, &earlier])?;
    }
    Ok(x)
}

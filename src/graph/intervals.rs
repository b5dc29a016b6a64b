//! Bounds on a function's values, from bounds on its operands.

/// The least and the greatest value.
pub(super) type Interval = [f64; 2];
pub(super) const ANY: Interval = [f64::NEG_INFINITY, f64::INFINITY];
pub(super) const UNIT: Interval = [0.0, 1.0];

/// The least interval around some bounds. A NaN, as from 0 · ∞, bounds nothing.
pub(super) fn hull(bounds: impl IntoIterator<Item = f64>) -> Interval {
    let widen = |[least, most]: Interval, bound: f64| {
        if bound.is_nan() { ANY } else { [least.min(bound), most.max(bound)] }
    };
    bounds.into_iter().fold([f64::INFINITY, f64::NEG_INFINITY], widen)
}

pub(super) fn elementwise(function: &str, operands: &[Interval]) -> Interval {
    // These functions are monotonic in each operand, so their extremes lie at the corners.
    let corners = |rule: fn(f64, f64) -> f64, a: Interval, b: Interval| {
        hull(a.into_iter().flat_map(|x| b.map(|y| rule(x, y))))
    };
    match (function, operands) {
        ("Sigmoid" | "HardSigmoid", _) => UNIT,
        ("Tanh", _) => [-1.0, 1.0],
        ("Copy" | "Detach", &[x]) => x,
        ("Exp", &[x]) => x.map(f64::exp),
        ("Neg", &[[least, most]]) => [-most, -least],
        ("Reciprocal", &[x]) if x[0] > 0.0 => hull(x.map(f64::recip)),
        ("Add", &[a, b]) => hull([a[0] + b[0], a[1] + b[1]]),
        ("Sub", &[a, b]) => hull([a[0] - b[1], a[1] - b[0]]),
        ("Mul", &[a, b]) => corners(|x, y| x * y, a, b),
        ("Div", &[a, b]) if b[0] > 0.0 => corners(|x, y| x / y, a, b),
        ("Max", &[a, b]) => corners(f64::max, a, b),
        ("Min", &[a, b]) => corners(f64::min, a, b),
        ("Clip", &[x, low, high]) => corners(f64::min, corners(f64::max, x, low), high),
        ("Where", &[_, yes, no]) => hull(yes.into_iter().chain(no)),
        _ => ANY,
    }
}

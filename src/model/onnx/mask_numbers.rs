//! Finds where a file spells an attention's mask with scalar initializers, as PyTorch's exporter does for a causal one.
//! A scalar may be changed or trained, so only as a constant copy does it let the mask's shut scores be left out.

use std::collections::{HashMap, HashSet};

use super::proto::{NodeProto, TensorProto};
use crate::graph::masks::SHUT;

/// The operators by which a mask's condition follows from a triangle of ones. Only the second kind passes a gradient.
const LOGICAL: [&str; 4] = ["Equal", "Not", "And", "Or"];
const ARRANGING: [&str; 4] = ["Trilu", "Expand", "Cast", "Unsqueeze"];

/// Those by which a mask may come to its softmax. They keep a shift of all open scores a shift.
const TO_SOFTMAX: [&str; 7] = ["Add", "Slice", "Expand", "Unsqueeze", "Reshape", "Cast", "Identity"];

/// The inputs that are such a scalar, each as its node's number and its own: the branches of a Where that chooses between
/// a very low number and another for a softmax alone, and the zeros and ones in its condition. None of these uses has a
/// gradient.
pub(super) fn uses<'a>(
    nodes: &[(usize, &'a NodeProto)],
    outputs: &[&str],
    initializers: impl Iterator<Item = &'a TensorProto>,
) -> HashSet<(usize, usize)> {
    let scalars = initializers.filter(|tensor| tensor.is_float() && tensor.dims.is_empty());
    let value_of =
        |tensor: &'a TensorProto| Some((&*tensor.name, *tensor.elements(|value| value).ok()?.first()?));
    let values = HashMap::<&str, f64>::from_iter(scalars.filter_map(value_of));
    let is_shut = |name: &String| values.get(&**name).is_some_and(|&value| value <= SHUT);
    let is_plain = |name: &String| values.get(&**name).is_some_and(|value| [0.0, 1.0].contains(value));

    let mut uses = HashSet::new();
    let mut conditions = HashSet::new();
    // The values that anything but a softmax needs.
    let mut elsewhere = HashSet::<&str>::from_iter(outputs.iter().copied());
    // Those that are used as numbers, and not just for a condition.
    let mut numbers = elsewhere.clone();
    for &(number, node) in nodes.iter().rev() {
        let is_any = |operators: &[&str]| operators.iter().any(|name| node.is(name));
        let gives = |values: &HashSet<&str>| node.output.iter().any(|name| values.contains(&**name));
        let is_for_softmax = !gives(&elsewhere);
        let passes_on = is_for_softmax && is_any(&TO_SOFTMAX);
        let is_condition = gives(&conditions) && (is_any(&LOGICAL) || is_any(&ARRANGING) && !gives(&numbers));
        if !(passes_on || is_any(&["Softmax", "Shape"])) {
            elsewhere.extend(node.given_inputs());
        }
        if !(is_condition || is_any(&LOGICAL) || node.is("Shape")) {
            numbers.extend(node.given_inputs().skip(usize::from(node.is("Where"))));
        }
        if node.is("Where") && is_for_softmax && node.input.iter().skip(1).any(is_shut) {
            conditions.extend(node.given_inputs().take(1));
        } else if is_condition {
            conditions.extend(node.given_inputs());
        } else {
            continue;
        }
        let inputs = node.input.iter().enumerate().filter(|(_, name)| is_shut(name) || is_plain(name));
        uses.extend(inputs.map(|(input, _)| (number, input)));
    }
    uses
}

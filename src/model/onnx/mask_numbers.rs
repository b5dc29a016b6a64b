//! Finds where a file spells an attention's mask with scalar initializers, as PyTorch's exporter does for a causal one.
//! A scalar may be changed or trained, so only as a constant copy does it let the mask's shut scores be left out.

use std::collections::{HashMap, HashSet};

use super::proto::{NodeProto, TensorProto};
use crate::graph::masks::SHUT;

/// The operators by which a mask's condition follows from a triangle of ones.
const OF_CONDITIONS: [&str; 8] = ["Equal", "Not", "And", "Or", "Trilu", "Expand", "Cast", "Unsqueeze"];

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
    let mut conditions = HashSet::<&String>::new();
    // The values that anything but a softmax needs.
    let mut elsewhere = HashSet::<&str>::from_iter(outputs.iter().copied());
    for &(number, node) in nodes.iter().rev() {
        let is_for_softmax = node.output.iter().all(|name| !elsewhere.contains(&**name));
        let passes_on = is_for_softmax && TO_SOFTMAX.iter().any(|name| node.is(name));
        if !(passes_on || node.is("Softmax") || node.is("Shape")) {
            elsewhere.extend(node.given_inputs());
        }
        if node.is("Where") && is_for_softmax && node.input.iter().skip(1).any(is_shut) {
            conditions.extend(node.input.first());
        } else if OF_CONDITIONS.iter().any(|name| node.is(name))
            && node.output.iter().any(|name| conditions.contains(name))
        {
            conditions.extend(&node.input);
        } else {
            continue;
        }
        let inputs = node.input.iter().enumerate().filter(|(_, name)| is_shut(name) || is_plain(name));
        uses.extend(inputs.map(|(input, _)| (number, input)));
    }
    uses
}

//! Finds the nodes that the outputs need, and an order in which they can run.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use super::proto::NodeProto;
use crate::base::{Error, Result};

/// The numbers of the nodes that the `outputs` need, as near to the file's order as their inputs allow.
/// `given` has the names of the inputs and the initializers.
pub(crate) fn needed(
    nodes: &[Cow<NodeProto>],
    given: &HashSet<&str>,
    outputs: &[&str],
) -> Result<Vec<usize>> {
    let mut producers = HashMap::new();
    for (number, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if producers.insert(&**name, number).is_some() || given.contains(&**name) {
                return Err(Error::Model(format!("the model defines \"{name}\" twice")));
            }
        }
    }
    if let Some(output) = outputs.iter().find(|&name| !producers.contains_key(name) && !given.contains(name))
    {
        return Err(Error::Model(format!("no node makes the output \"{output}\"")));
    }

    let mut is_needed = vec![false; nodes.len()];
    let mut waits_for = vec![0_usize; nodes.len()];
    let mut users = vec![Vec::new(); nodes.len()];
    let mut pending: Vec<usize> = outputs.iter().filter_map(|name| producers.get(name).copied()).collect();
    while let Some(number) = pending.pop() {
        if std::mem::replace(&mut is_needed[number], true) {
            continue;
        }
        for name in nodes[number].given_inputs().filter(|name| !given.contains(name)) {
            let &producer = producers.get(name).ok_or_else(|| {
                let node = nodes[number].label();
                Error::Model(format!("node \"{node}\" reads \"{name}\", which nothing defines"))
            })?;
            waits_for[number] += 1;
            users[producer].push(number);
            pending.push(producer);
        }
    }

    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&number| is_needed[number] && waits_for[number] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(number)) = ready.pop() {
        order.push(number);
        for &user in &users[number] {
            waits_for[user] -= 1;
            if waits_for[user] == 0 {
                ready.push(Reverse(user));
            }
        }
    }

    let Some(mut stuck) = waits_for.iter().position(|&count| count > 0) else { return Ok(order) };
    // A stuck node may merely follow a cycle. Walking back along stuck nodes ends on it.
    let mut visited = HashSet::new();
    while visited.insert(stuck) {
        let mut earlier = nodes[stuck].given_inputs().filter_map(|name| producers.get(name).copied());
        stuck = earlier.find(|&producer| waits_for[producer] > 0).unwrap_or(stuck);
    }
    Err(Error::Model(format!("the graph has a cycle through node \"{}\"", nodes[stuck].label())))
}

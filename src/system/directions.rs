//! Derivatives of a step along some directions. With Ẇ and ẋ given, differentiating the system gives
//! (I − B) Ẋ* = Ġ + Ḃ X*: the same B, and so the same sweeps.

use super::forward::Forward;
use super::ports::{Port, Ports};
use crate::base::{Error, Result};
use crate::graph::{Graph, NodeId, Op};
use crate::program::{View, Writer};

/// The derivatives that are wanted of a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Along {
    /// For each direction in turn, the names of the parameters and inputs that move.
    pub directions: Vec<Vec<String>>,
    /// Whether those of the outputs will do, so that no loss and no sweep is needed.
    pub outputs_only: bool,
}

/// The nodes that move, each with the number of the target that has its rate.
pub(crate) struct Direction(Vec<(NodeId, usize)>);

/// The parameter or the input of floats that has this name.
pub(crate) fn movable(graph: &Graph, name: &str) -> Result<NodeId> {
    let parameters = (0..graph.nodes.len()).filter(|&node| matches!(graph.nodes[node].op, Op::Parameter(_)));
    parameters.chain(graph.float_inputs()).find(|&node| graph.nodes[node].name == name).ok_or_else(|| {
        Error::Data(format!("the direction has \"{name}\", which is no parameter and no input of floats"))
    })
}

impl Direction {
    pub(super) fn new(w: &mut Writer, graph: &Graph, ports: &mut Ports, names: &[String]) -> Result<Self> {
        let add = |name: &String| {
            let node = movable(graph, name)?;
            Ok((node, ports.add(Port::of(w, &graph.nodes[node]))))
        };
        names.iter().map(add).collect::<Result<_>>().map(Self)
    }

    /// Each moving tensor, with its rate. A parameter that has been cut moves in its parts.
    pub(super) fn load(
        &self,
        w: &mut Writer,
        graph: &Graph,
        ports: &Ports,
        forward: &Forward,
    ) -> Vec<(View, View)> {
        let mut pairs = Vec::new();
        for &(whole, number) in &self.0 {
            let parts = graph.parts.iter().filter(|(part, _)| graph.nodes[**part].operands[0] == whole);
            for (&node, &offset) in parts.chain([(&whole, &0)]) {
                let rate = w.load(ports.targets[number].location().plus(offset), &graph.nodes[node].shape);
                pairs.push((forward.values[node].clone(), rate));
            }
        }
        pairs
    }
}

//! Outputs that are probabilities, and the logits that they come from.
//!
//! Cross-entropy and bce are defined on logits. Taken of probabilities, they would apply a second softmax or sigmoid.

use super::function::Function;
use super::intervals::{ANY, Interval, UNIT, elementwise, hull};
use super::{Graph, Node, NodeId, Op};
use crate::base::Array;

/// Rounding, or an ε that guards a logarithm, moves a probability by less than this.
const SLACK: f64 = 1e-3;
/// The most nodes between an output and its softmax or sigmoid.
const MOST_STEPS: usize = 32;
/// A larger constant is not searched for its range.
const LARGEST_CONSTANT: usize = 1 << 12;

/// What turns logits into probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Squashing {
    /// Over this many classes.
    Softmax(usize),
    Sigmoid,
}

impl Graph {
    /// Whether a node's values lie from 0 to 1 for all inputs and all weights.
    pub fn holds_probabilities(&self, node: NodeId) -> bool {
        let mut known = Vec::new();
        for id in 0..=node {
            known.push(self.interval(id, &known));
        }
        self.nodes[node].varies && is_within_unit(known[node])
    }

    /// The logits that `squashing` has turned into this node, laid out as it is. It adds the nodes for that layout.
    pub fn logits_of(&mut self, node: NodeId, squashing: Squashing) -> Option<NodeId> {
        self.logits_within(node, squashing, MOST_STEPS)
    }

    fn logits_within(&mut self, id: NodeId, squashing: Squashing, steps: usize) -> Option<NodeId> {
        let steps = steps.checked_sub(1)?;
        let Node { name, op, mut operands, .. } = self.nodes[id].clone();
        let found = match squashing {
            Squashing::Softmax(classes) => self.softmax_logits(id, classes, steps),
            Squashing::Sigmoid => self.sigmoid_logits(id, steps),
        };
        if found.is_some() {
            return found;
        }
        if let Some(operand) = self.passed_on(id) {
            return self.logits_within(operand, squashing, steps);
        }
        let moved = match op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Gather(_) => 1,
            Op::Concat(_) => operands.len(),
            // A sigmoid keeps the order of its values.
            Op::Max(_) | Op::MaxPool(_) if squashing == Squashing::Sigmoid => 1,
            _ => return None,
        };
        // The parts share the steps, which bounds the whole search.
        let steps = steps / moved.min(2);
        for operand in &mut operands[..moved] {
            *operand = self.logits_within(*operand, squashing, steps)?;
        }
        self.add(&name, op, &operands).ok()
    }

    fn softmax_logits(&mut self, id: NodeId, classes: usize, steps: usize) -> Option<NodeId> {
        if let Some((logits, axis)) = self.softmax_at(id) {
            return (self.nodes[id].shape[axis] == classes).then_some(logits);
        }
        // scikit-learn writes two classes as 1 − σ(z) and σ(z), which is the softmax of −z/2 and z/2.
        let Node { name, op, operands, .. } = self.nodes[id].clone();
        let (axis, [no, yes]) = self.two_classes_at(id)?;
        if self.nodes[id].shape[axis] != classes || operands.len() != 2 {
            return None;
        }
        let no = self.logits_within(no, Squashing::Sigmoid, steps)?;
        let yes = self.logits_within(yes, Squashing::Sigmoid, steps)?;
        let both = self.add(&name, op, &[no, yes]).ok()?;
        let half = self.add(&name, Op::Constant(Array::from_fn([], |_| 0.5)), &[]).ok()?;
        self.apply(&name, "Mul", &[both, half])
    }

    fn sigmoid_logits(&mut self, id: NodeId, steps: usize) -> Option<NodeId> {
        if let Some(&[logits]) = self.operands_of(id, "Sigmoid") {
            return Some(logits);
        }
        let opposite = match self.complement_of(id) {
            Some(other) => self.logits_within(other, Squashing::Sigmoid, steps)?,
            // 1 / (1 + eᵘ) = σ(−u).
            None => {
                let power = self.beside(self.reciprocal_of(id)?, "Add", 1.0)?;
                self.operands_of(power, "Exp")?[0]
            }
        };
        self.apply(&self.nodes[id].name.clone(), "Neg", &[opposite])
    }

    /// If the node is a softmax in one of the ways that exporters write it: its logits, and its axis.
    pub(super) fn softmax_at(&self, id: NodeId) -> Option<(NodeId, usize)> {
        if let Op::Softmax(axis) = self.nodes[id].op {
            return Some((self.nodes[id].operands[0], axis));
        }
        if let Some(&[logarithm]) = self.operands_of(id, "Exp")
            && let Op::LogSoftmax(axis) = self.nodes[logarithm].op
        {
            return Some((self.nodes[logarithm].operands[0], axis));
        }
        let (powers, divisor) = match self.operands_of(id, "Div") {
            Some(quotient) => (quotient[0], quotient[1]),
            None => {
                let &[a, b] = self.operands_of(id, "Mul")? else { return None };
                [(a, b), (b, a)].into_iter().find_map(|(a, b)| Some((a, self.reciprocal_of(b)?)))?
            }
        };
        let logits = self.operands_of(powers, "Exp")?;
        let sum = &self.nodes[self.before_layout(divisor)];
        let Op::Sum(axes) = &sum.op else { return None };
        let is_aligned = [&sum.shape, &self.nodes[powers].shape].contains(&&self.nodes[divisor].shape);
        let sums_the_powers = self.operands_of(sum.operands[0], "Exp") == Some(logits);
        (axes.len() == 1 && is_aligned && sums_the_powers).then(|| (logits[0], axes[0]))
    }

    /// If the node sets a probability beside its complement: along which axis, and those two.
    fn two_classes_at(&self, id: NodeId) -> Option<(usize, [NodeId; 2])> {
        let (Op::Concat(axis), &[a, b]) = (&self.nodes[id].op, &self.nodes[id].operands[..]) else {
            return None;
        };
        let are_opposite = self.complement_of(a) == Some(b) || self.complement_of(b) == Some(a);
        (are_opposite && self.nodes[id].shape[*axis] == 2).then_some((*axis, [a, b]))
    }

    /// The operand whose probabilities a node passes on, but for rounding or a guard against log 0.
    fn passed_on(&self, id: NodeId) -> Option<NodeId> {
        let node = &self.nodes[id];
        let Op::Elementwise(function, _) = node.op else { return None };
        let is_near =
            |operand: NodeId, value: f64| self.scalar(operand).is_some_and(|x| (x - value).abs() < SLACK);
        let operand = match (function.name, &node.operands[..]) {
            ("Copy", &[x]) => x,
            ("Mul", _) => self.beside(id, "Mul", 1.0)?,
            ("Div", &[x, divisor]) if self.scalar(divisor) == Some(1.0) => x,
            ("Clip", &[x, low, high]) if self.scalar(low)? < SLACK && self.scalar(high)? > 1.0 - SLACK => x,
            ("Max", &[x, bound] | &[bound, x]) if is_near(bound, 0.0) => x,
            ("Min", &[x, bound] | &[bound, x]) if is_near(bound, 1.0) => x,
            ("Add", &[x, change] | &[change, x]) if is_near(change, 0.0) || self.rounds(change, x) => x,
            ("Where", &[condition, _, x]) if self.is_beyond_unit(condition, x) => x,
            _ => return None,
        };
        (self.nodes[operand].shape == node.shape).then_some(operand)
    }

    /// Whether `condition` holds only where `x` is no probability, as the test for overflow in a cast does.
    fn is_beyond_unit(&self, condition: NodeId, x: NodeId) -> bool {
        let bound = |comparison: &str| match self.operands_of(condition, comparison)? {
            &[compared, bound] if compared == x => self.scalar(bound),
            _ => None,
        };
        bound("Greater").is_some_and(|bound| bound >= 1.0) || bound("Less").is_some_and(|bound| bound <= 0.0)
    }

    /// Whether `change` is what a cast to a coarser type adds to `x`.
    fn rounds(&self, change: NodeId, x: NodeId) -> bool {
        self.operands_of(change, "Rounding") == Some(&[x])
    }

    /// `known` has the intervals of all earlier nodes.
    fn interval(&self, id: NodeId, known: &[Interval]) -> Interval {
        let Node { op, operands, shape, .. } = &self.nodes[id];
        let of = |number: usize| known[operands[number]];
        if self.softmax_at(id).is_some() {
            return UNIT;
        }
        if let Some(operand) = self.passed_on(id).filter(|&operand| is_within_unit(known[operand])) {
            return known[operand];
        }
        match op {
            Op::Constant(_) | Op::Parameter(_) => {
                self.fixed_values(id).map_or(ANY, |values| hull(values.iter().map(|&value| f64::from(value))))
            }
            Op::Elementwise(function, _) => {
                elementwise(function.name, &Vec::from_iter(operands.iter().map(|&operand| known[operand])))
            }
            Op::MatMul if self.is_mixture(operands, known) => UNIT,
            Op::Sum(_)
                if self.operands_of(operands[0], "Mul").is_some_and(|pair| self.is_mixture(pair, known)) =>
            {
                UNIT
            }
            Op::Sum(_) => {
                let before: usize = self.nodes[operands[0]].shape.iter().product();
                of(0).map(|bound| bound * (before / shape.iter().product::<usize>().max(1)) as f64)
            }
            Op::SumPool(windows) => {
                let taps: usize = windows.iter().map(|window| window.taps).product();
                hull(of(0).map(|bound| bound * taps as f64).into_iter().chain([0.0]))
            }
            Op::Concat(_) => hull(operands.iter().flat_map(|&operand| known[operand])),
            Op::Attention(_) => of(2),
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Slice(_)
            | Op::Expand(_)
            | Op::Gather(_)
            | Op::Resample(_)
            | Op::Max(_)
            | Op::MaxPool(_)
            | Op::Dropout { .. } => of(0),
            _ => ANY,
        }
    }

    /// Whether these factors are probabilities and the softmax that weighs them.
    fn is_mixture(&self, factors: &[NodeId], known: &[Interval]) -> bool {
        factors.len() == 2
            && factors.iter().all(|&factor| is_within_unit(known[factor]))
            && factors.iter().any(|&factor| self.softmax_at(self.before_layout(factor)).is_some())
    }

    fn before_layout(&self, mut id: NodeId) -> NodeId {
        for _ in 0..MOST_STEPS {
            if matches!(self.nodes[id].op, Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_)) {
                id = self.nodes[id].operands[0];
            }
        }
        id
    }

    /// The p of 1 − p.
    fn complement_of(&self, id: NodeId) -> Option<NodeId> {
        let operands = self.operands_of(id, "Sub")?;
        (self.scalar(operands[0])? == 1.0).then_some(operands[1])
    }

    /// The x of 1 / x.
    fn reciprocal_of(&self, id: NodeId) -> Option<NodeId> {
        match self.operands_of(id, "Div") {
            Some(quotient) => (self.scalar(quotient[0])? == 1.0).then_some(quotient[1]),
            None => Some(self.operands_of(id, "Reciprocal")?[0]),
        }
    }

    /// The other operand of a node that is the function `name` of something and `number`.
    fn beside(&self, id: NodeId, name: &str, number: f64) -> Option<NodeId> {
        let &[a, b] = self.operands_of(id, name)? else { return None };
        [(a, b), (b, a)].into_iter().find(|&(_, other)| self.scalar(other) == Some(number)).map(|(x, _)| x)
    }

    /// The one value that all elements of a constant have.
    fn scalar(&self, id: NodeId) -> Option<f64> {
        let values = self.fixed_values(self.before_layout(id))?;
        let first = *values.first()?;
        values.iter().all(|&value| value == first).then_some(first.into())
    }

    /// Exporters store plain numbers as initializers, so a parameter of rank 0 counts unless the file trains it.
    fn fixed_values(&self, id: NodeId) -> Option<&[f32]> {
        let node = &self.nodes[id];
        let array = match &node.op {
            Op::Constant(array) => array,
            Op::Parameter(number)
                if node.shape.is_empty() && self.defaults.get(&node.name) != Some(&true) =>
            {
                &self.parameters[*number].values
            }
            _ => return None,
        };
        Some(array.values()).filter(|values| values.len() <= LARGEST_CONSTANT)
    }

    fn apply(&mut self, name: &str, function: &str, operands: &[NodeId]) -> Option<NodeId> {
        self.add(name, Op::Elementwise(Function::named(function)?, [0.0; 2]), operands).ok()
    }
}

fn is_within_unit([least, most]: Interval) -> bool {
    least > -SLACK && most < 1.0 + SLACK
}

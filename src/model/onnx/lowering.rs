//! The state of one translation from ONNX to a graph, which takes a node at a time.

use std::collections::HashMap;

use super::call::Call;
use super::fold::{self, Folded};
use super::operators;
use super::proto::{NodeProto, TensorProto};
use super::rows::{BatchMode, USES_BATCH_SIZE};
use super::tensor::Type;
use super::tidy::tidy;
use super::value::{Element, Fault, Lowered, OnnxValue, Place, Source};
use crate::base::limits::{MAX_EXPANSION_BYTES, MAX_FOLDED, MAX_FOLDED_IN_ALL, MAX_NODES};
use crate::base::{Array, Error, Result};
use crate::graph::{Graph, NodeId, Op};

/// A use of a float initializer as a constant.
#[derive(Clone, Debug)]
pub(crate) struct ConstantUse {
    pub initializer: String,
    /// The type that the node sees, which a Cast on the way can have changed.
    pub element_type: Type,
    /// [`Call::number`], and the number of the input.
    pub node: usize,
    pub input: usize,
}

pub(crate) struct Lowering {
    pub batch: BatchMode,
    graph: Graph,
    values: HashMap<String, OnnxValue>,
    /// The float initializers in the file's order, each with its node once it has one.
    initializers: Vec<(TensorProto, Option<NodeId>)>,
    constant_uses: Vec<ConstantUse>,
    /// The name of the ONNX node in hand.
    label: String,
    folded_elements: usize,
    name_bytes: usize,
}

impl Lowering {
    pub fn new(batch: BatchMode) -> Self {
        Self {
            batch,
            graph: Graph::default(),
            values: HashMap::new(),
            initializers: Vec::new(),
            constant_uses: Vec::new(),
            label: String::new(),
            folded_elements: 0,
            name_bytes: 0,
        }
    }

    pub fn value(&self, name: &str) -> Option<&OnnxValue> {
        self.values.get(name)
    }

    fn define(&mut self, name: &str, value: OnnxValue) -> Result<()> {
        match self.values.insert(name.to_owned(), value) {
            Some(_) => Err(Error::Model(format!("the model defines \"{name}\" twice"))),
            None => Ok(()),
        }
    }

    /// Defines the input, from the shape of one row without the batch axis.
    pub fn input(&mut self, name: &str, element_type: Type, row: &[usize]) -> Result<()> {
        let (rows, places) = match self.batch {
            BatchMode::Whole(rows) => (rows, Vec::new()),
            _ => (1, vec![Place { axis: 0, inner: 1 }]),
        };
        let shape = [&[rows], row].concat();
        let source = Source::Node(self.graph.add(name, Op::Input(shape.clone()), &[])?);
        self.define(name, OnnxValue { source, element_type, shape, places })
    }

    pub fn initializer(&mut self, tensor: &TensorProto) -> Result<()> {
        let (element_type, shape) = (tensor.element_type()?, tensor.shape()?);
        let value = if element_type.is_float() && !shape.contains(&0) {
            self.initializers.push((tensor.clone(), None));
            let source = Source::Initializer(self.initializers.len() - 1);
            OnnxValue { source, element_type, shape, places: Vec::new() }
        } else {
            self.label.clone_from(&tensor.name);
            self.stored_constant(tensor).map_err(|fault| fault.at(&tensor.name))?
        };
        self.define(&tensor.name, value)
    }

    /// Lowers the model's node of this number, whose inputs have been defined.
    pub fn node(&mut self, number: usize, node: &NodeProto) -> Result<()> {
        node.label().clone_into(&mut self.label);
        let inputs = node.input.iter().map(|name| (!name.is_empty()).then(|| self.read(name)).transpose());
        let call = Call { node, number, inputs: inputs.collect::<Result<_>>()? };
        let results = operators::lower(self, &call).map_err(|fault| fault.at(node.label()))?;
        let mut named = node.output.iter().zip(results).filter(|(name, _)| !name.is_empty());
        named.try_for_each(|(name, value)| self.define(name, value))
    }

    fn read(&self, name: &str) -> Result<OnnxValue> {
        self.value(name).cloned().ok_or_else(|| {
            Error::Model(format!("\"{name}\" is needed, but only the first output of its node is supported"))
        })
    }

    /// The finished graph, and the uses of initializers as constants.
    pub fn finish(mut self, output: &str) -> Result<(Graph, Vec<ConstantUse>)> {
        let value = self.read(output)?;
        self.graph.output = match value.source {
            Source::Node(node) if self.graph.nodes[node].batched => node,
            _ => return Err(Error::Model(format!("the output \"{output}\" does not depend on the input"))),
        };
        if let BatchMode::Whole(rows) = self.batch {
            self.graph.fixed_batch = Some(rows);
        } else if !value.places.iter().any(|place| place.axis == 0 && place.inner == value.shape[0]) {
            return Err(Error::Model(format!("the output \"{output}\" does not have the batch first")));
        }
        let first: Vec<NodeId> = self.initializers.iter().filter_map(|(_, node)| *node).collect();
        Ok((tidy(&self.graph, &first)?, self.constant_uses))
    }

    /// Whether `value` depends on the input.
    pub fn is_batched(&self, value: &OnnxValue) -> bool {
        matches!(value.source, Source::Node(node) if self.graph.nodes[node].batched)
    }

    /// Applies `op` to one row of `operands`, now if they are known and else in the graph. The result
    /// has its batch at `places`, and the first operand's type.
    pub fn apply(&mut self, op: Op, operands: &[OnnxValue], places: Vec<Place>) -> Lowered {
        let element_type = operands[0].element_type;
        if let Some(value) = self.keep(fold::movement(&op, operands)?, element_type)? {
            return Ok(OnnxValue { places, ..value });
        }
        let operands: Vec<NodeId> = operands.iter().map(|x| self.node_of(x)).collect::<Lowered<_>>()?;
        let node = self.add(op, &operands)?;
        let shape = self.graph.nodes[node].shape.clone();
        Ok(OnnxValue { source: Source::Node(node), element_type, shape, places })
    }

    /// Counts a folded constant against the limit.
    pub fn keep(&mut self, folded: Folded, element_type: Type) -> Lowered<Option<OnnxValue>> {
        let Some((shape, elements)) = folded else { return Ok(None) };
        self.reserve(elements.len())?;
        Ok(Some(OnnxValue::constant(element_type, shape, elements)))
    }

    /// Allows for `count` more elements of constants.
    pub fn reserve(&mut self, count: usize) -> Lowered<()> {
        self.folded_elements = self.folded_elements.saturating_add(count);
        if self.folded_elements > MAX_FOLDED_IN_ALL {
            return Err(Fault::Other(Error::Limit(format!(
                "node \"{}\": the constants computed at import pass the limit of {MAX_FOLDED_IN_ALL} elements",
                self.label
            ))));
        }
        Ok(())
    }

    /// A tensor of the file as a constant.
    pub fn stored_constant(&mut self, tensor: &TensorProto) -> Lowered {
        let (element_type, shape) = (tensor.element_type()?, tensor.shape()?);
        let count = shape.iter().product();
        // Integers stay known at any size, since they may be indices.
        if count > MAX_FOLDED && (element_type.is_float() || element_type == Type::Bool) {
            let source = Source::Node(self.add(Op::Constant(tensor.to_array()?), &[])?);
            return Ok(OnnxValue { source, element_type, shape, places: Vec::new() });
        }
        self.reserve(count)?;
        Ok(OnnxValue::constant(element_type, shape, tensor.elements(Element::plain)?))
    }

    /// An input that is a setting of its operation, and gets no gradient. An initializer is copied.
    pub fn setting(&mut self, call: &Call, input: usize) -> Lowered {
        let value = call.input(input)?;
        let Source::Initializer(number) = value.source else { return Ok(value.clone()) };
        let (tensor, element_type) = (self.initializers[number].0.clone(), value.element_type);
        let (initializer, shape) = (tensor.name.clone(), value.shape.clone());
        self.reserve(shape.iter().product())?;
        let elements = tensor.elements(Element::plain)?;
        self.constant_uses.push(ConstantUse { initializer, element_type, node: call.number, input });
        Ok(OnnxValue::constant(element_type, shape, elements))
    }

    fn add(&mut self, op: Op, operands: &[NodeId]) -> Result<NodeId> {
        self.name_bytes += self.label.len();
        if self.graph.nodes.len() >= MAX_NODES || self.name_bytes > MAX_EXPANSION_BYTES {
            return Err(Error::Limit(format!(
                "the graph passes the limit of {MAX_NODES} nodes, or of {MAX_EXPANSION_BYTES} bytes of names"
            )));
        }
        self.graph.add(&self.label, op, operands)
    }

    fn node_of(&mut self, value: &OnnxValue) -> Lowered<NodeId> {
        match &value.source {
            Source::Node(node) => Ok(*node),
            Source::Initializer(number) => Ok(self.parameter(*number)?),
            Source::Sequence(_) => Err(Fault::Invalid("it cannot take a sequence".to_owned())),
            Source::Known(known) => {
                if let Some(&node) = known.node.get() {
                    return Ok(node);
                }
                if known.elements.iter().any(|element| element.from_batch) {
                    return Err(USES_BATCH_SIZE);
                }
                let array = Array::from_fn(&*value.shape, |index| narrow(known.elements[index].value));
                let node = self.add(Op::Constant(array), &[])?;
                Ok(*known.node.get_or_init(|| node))
            }
        }
    }

    fn parameter(&mut self, number: usize) -> Result<NodeId> {
        let (tensor, slot) = &mut self.initializers[number];
        if let Some(node) = *slot {
            return Ok(node);
        }
        let array = tensor.to_array()?;
        let node = if is_mask(&array) {
            self.graph.add(&tensor.name, Op::Constant(array), &[])?
        } else {
            array.require_finite(&format!("the weight \"{}\"", tensor.name))?;
            self.graph.add_parameter(&tensor.name, array)?
        };
        Ok(*slot.insert(node))
    }
}

/// Rounds to `f32`. A finite value stays finite, as the lowest `f64` is used for masking too.
fn narrow(value: f64) -> f32 {
    (if value.is_finite() { value.clamp(f32::MIN.into(), f32::MAX.into()) } else { value }) as f32
}

/// Whether an initializer is an attention mask of 0 and −∞, or the infinite scalar that fills one.
/// Exporters store these like weights.
fn is_mask(array: &Array) -> bool {
    let values = array.values();
    match array.shape().len() {
        0 => values[0].is_infinite(),
        1 => false,
        _ => values.iter().all(|&x| x == 0.0 || x == f32::NEG_INFINITY) && values.iter().any(|&x| x != 0.0),
    }
}

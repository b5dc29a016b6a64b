//! The state of one translation from ONNX to a graph, which takes a node at a time.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::call::Call;
use super::fold::fold;
use super::modes::Forms;
use super::operators;
use super::proto::{GraphProto, NodeProto, TensorProto};
use super::rows::{BatchMode, USES_BATCH_SIZE};
use super::tensor::Type;
use super::tidy::tidy;
use super::value::{Element, Fault, Lowered, OnnxValue, Place, Source, require};
use crate::base::limits::{MAX_EVALUATED, MAX_EXPANSION_BYTES, MAX_FOLDED, MAX_FOLDED_IN_ALL, MAX_NODES};
use crate::base::{Array, Error, Result};
use crate::graph::{Graph, Input, NodeId, Op, Output};

/// A use of a float initializer as a constant.
#[derive(Clone, Debug, PartialEq)]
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
    pub forms: Forms,
    /// The dropouts so far, and the statistics by their names.
    pub dropouts: usize,
    statistics: HashMap<String, NodeId>,
    opset: i64,
    graph: Graph,
    /// The named values of the model's graph, and then of each subgraph that is open.
    scopes: Vec<HashMap<String, OnnxValue>>,
    /// The float initializers in the file's order, each with its node once it has one.
    initializers: Vec<(TensorProto, Option<NodeId>)>,
    /// The parameters that an earlier lowering has read already.
    pub parameters: HashMap<String, Array>,
    /// Whether the file stores floats of 16 bits. All of it is then computed in `f32`, its casts included.
    pub stores_halves: bool,
    /// See [`Graph::is_for_framework`].
    pub is_for_framework: bool,
    /// The inputs that are to be [constant copies](super::mask_numbers), by [`Call::number`] and their own.
    pub mask_numbers: HashSet<(usize, usize)>,
    constant_uses: Vec<ConstantUse>,
    /// The initializers that a setting was computed from, each with the node that has the setting.
    frozen: BTreeSet<(String, String)>,
    /// The name of the ONNX node in hand.
    pub label: String,
    folded_elements: usize,
    name_bytes: usize,
}

impl Lowering {
    pub fn new(batch: BatchMode, opset: i64) -> Self {
        Self {
            batch,
            forms: Forms::Inference,
            dropouts: 0,
            statistics: HashMap::new(),
            opset,
            graph: Graph::default(),
            scopes: vec![HashMap::new()],
            initializers: Vec::new(),
            parameters: HashMap::new(),
            stores_halves: false,
            is_for_framework: false,
            mask_numbers: HashSet::new(),
            constant_uses: Vec::new(),
            frozen: BTreeSet::new(),
            label: String::new(),
            folded_elements: 0,
            name_bytes: 0,
        }
    }

    pub fn value(&self, name: &str) -> Option<&OnnxValue> {
        self.scopes.iter().rev().find_map(|scope| scope.get(name))
    }

    fn define(&mut self, name: &str, value: OnnxValue) -> Result<()> {
        match self.scopes.last_mut().and_then(|scope| scope.insert(name.to_owned(), value)) {
            Some(_) => Err(Error::Model(format!("the model defines \"{name}\" twice"))),
            None => Ok(()),
        }
    }

    /// Defines an input from its full shape. If it `has_rows`, axis 0 is the batch.
    pub fn input(
        &mut self,
        name: &str,
        element_type: Type,
        shape: &[usize],
        has_rows: bool,
    ) -> Result<&mut Input> {
        let mut shape = shape.to_vec();
        let mut places = Vec::new();
        let is_whole = matches!(self.batch, BatchMode::Whole(_));
        if has_rows && !is_whole {
            shape[0] = 1;
            places = vec![Place { axis: 0, inner: 1 }];
        }
        let node = self.graph.add_input(name, &shape, has_rows || is_whole, element_type.bounds())?;
        self.define(name, OnnxValue { source: Source::Node(node), element_type, shape, places })?;
        let input = self.graph.inputs.last_mut().expect("it has just been added");
        input.has_rows = has_rows;
        Ok(input)
    }

    pub fn initializer(&mut self, tensor: &TensorProto) -> Result<()> {
        let element_type = tensor.element_type()?;
        let shape = tensor.shape()?;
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

    /// Lowers a node whose inputs have been defined. `number` is [`Call::number`].
    pub fn node(&mut self, number: Option<usize>, node: &NodeProto) -> Result<()> {
        node.label().clone_into(&mut self.label);
        let inputs = node.input.iter().map(|name| (!name.is_empty()).then(|| self.read(name)).transpose());
        let mut call = Call { node, number, opset: self.opset, inputs: inputs.collect::<Result<_>>()? };
        for input in 0..call.inputs.len() {
            if number.is_some_and(|number| self.mask_numbers.contains(&(number, input))) {
                call.inputs[input] =
                    Some(self.copy_in_graph(&call, input).map_err(|fault| fault.at(node.label()))?);
            }
        }
        let results = operators::lower(self, call).map_err(|fault| fault.at(node.label()))?;
        let mut named = node.output.iter().zip(results).filter(|(name, _)| !name.is_empty());
        named.try_for_each(|(name, value)| self.define(name, value))
    }

    /// The outputs of the body of an If, a Loop or a Scan.
    pub fn subgraph(&mut self, body: &GraphProto, inputs: Vec<OnnxValue>) -> Lowered<Vec<OnnxValue>> {
        require(body.input.len() == inputs.len(), || {
            format!("its body takes {} inputs, not {}", body.input.len(), inputs.len())
        })?;
        // A body of constants makes no node, and must run into a limit too.
        self.reserve(16 * body.node.len().max(1))?;
        let label = self.label.clone();
        self.scopes.push(body.input.iter().map(|input| input.name.clone()).zip(inputs).collect());
        for tensor in &body.initializer {
            let value = self.stored_constant(tensor)?;
            self.define(&tensor.name, value)?;
        }
        body.node.iter().try_for_each(|node| self.node(None, node))?;
        let outputs = body.output.iter().map(|output| self.read(&output.name)).collect::<Result<_>>()?;
        self.scopes.pop();
        self.label = label;
        Ok(outputs)
    }

    fn read(&self, name: &str) -> Result<OnnxValue> {
        self.value(name).cloned().ok_or_else(|| {
            Error::Model(format!(
                "\"{name}\" is needed, but only the first output of its node is supported; export the model without it"
            ))
        })
    }

    /// The finished graph, and the uses of initializers as constants.
    pub fn finish(mut self, outputs: &[&str]) -> Result<(Graph, Vec<ConstantUse>)> {
        let values: Vec<OnnxValue> = outputs.iter().map(|name| self.read(name)).collect::<Result<_>>()?;
        if !values.iter().any(|value| self.varies(value)) {
            return Err(Error::Model(format!("the output \"{}\" does not depend on the input", outputs[0])));
        }
        for (&name, value) in outputs.iter().zip(&values) {
            let has_rows = value.places.iter().any(|place| place.axis == 0 && place.inner == value.shape[0]);
            match self.batch {
                BatchMode::Whole(rows) => self.graph.fixed_batch = Some(rows),
                _ if has_rows && self.is_batched(value) => {}
                _ => {
                    return Err(Error::Model(format!("the output \"{name}\" does not have the batch first")));
                }
            }
            name.clone_into(&mut self.label);
            let node = self.kept_exact(value).and_then(|value| self.node_of(&value));
            self.graph
                .outputs
                .push(Output { name: name.to_owned(), node: node.map_err(|fault| fault.at(name))? });
        }
        let first: Vec<NodeId> = self.initializers.iter().filter_map(|(_, node)| *node).collect();
        let graph = tidy(&self.graph, &first)?;
        let learns =
            |name: &String| graph.parameters.iter().any(|p| p.name == *name && !p.values.shape().is_empty());
        if let Some((name, node)) = self.frozen.iter().find(|(name, _)| learns(name)) {
            return Err(Error::Model(format!(
                "node \"{node}\": a setting is computed from \"{name}\", which is also a weight; store it twice"
            )));
        }
        Ok((graph, self.constant_uses))
    }

    /// Whether `value` exists once for each row.
    pub fn is_batched(&self, value: &OnnxValue) -> bool {
        matches!(value.source, Source::Node(node) if self.graph.nodes[node].batched)
    }

    /// Whether `value` depends on an input.
    pub fn varies(&self, value: &OnnxValue) -> bool {
        matches!(value.source, Source::Node(node) if self.graph.nodes[node].varies)
    }

    /// Whether `value` follows from constants and scalar initializers alone.
    pub fn is_fixed(&self, value: &OnnxValue) -> bool {
        let is_weight = |&node: &NodeId| {
            matches!(self.graph.nodes[node].op, Op::Parameter(_)) && !self.graph.nodes[node].shape.is_empty()
        };
        match value.source {
            Source::Node(node) => !self.varies(value) && !self.graph.ancestors(node).iter().any(is_weight),
            _ => true,
        }
    }

    /// Applies `op` to one row of `operands`, now if they are known and else in the graph. The result
    /// has its batch at `places`, and the first operand's type.
    pub fn apply(&mut self, op: Op, operands: &[OnnxValue], places: Vec<Place>) -> Lowered {
        let element_type = operands[0].element_type;
        if let Some((shape, elements)) = fold(&op, operands, MAX_FOLDED)? {
            self.reserve(elements.len())?;
            return Ok(OnnxValue { places, ..OnnxValue::constant(element_type, shape, elements) });
        }
        let operands: Vec<NodeId> = operands.iter().map(|x| self.node_of(x)).collect::<Lowered<_>>()?;
        let node = self.add(op, &operands)?;
        let shape = self.graph.nodes[node].shape.clone();
        Ok(OnnxValue { source: Source::Node(node), element_type, shape, places })
    }

    /// `x`, guarded against integers that its type or `f32` cannot hold.
    pub fn kept_exact(&mut self, x: &OnnxValue) -> Lowered {
        match x.element_type.bounds().filter(|_| x.element_type.is_integer() && x.known().is_none()) {
            Some(bounds) => self.apply(Op::Guard(bounds), std::slice::from_ref(x), x.places.clone()),
            None => Ok(x.clone()),
        }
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
        let element_type = tensor.element_type()?;
        let shape = tensor.shape()?;
        let count = shape.iter().product();
        // Integers stay known at any size, since they may be indices.
        if count > MAX_FOLDED && (element_type.is_float() || element_type == Type::Bool) {
            let source = Source::Node(self.add(Op::Constant(tensor.to_array()?), &[])?);
            return Ok(OnnxValue { source, element_type, shape, places: Vec::new() });
        }
        self.reserve(count)?;
        Ok(OnnxValue::constant(element_type, shape, tensor.elements(Element::plain)?))
    }

    /// An input that is a setting of its operation, and gets no gradient. It is known unless it depends on an
    /// input of the model, or is very large. An initializer is copied.
    pub fn setting(&mut self, call: &Call, input: usize) -> Lowered {
        let value = call.input(input)?;
        let number = match value.source {
            Source::Initializer(number) => number,
            Source::Node(node) if !self.varies(value) => return self.evaluated(node, value),
            _ => return Ok(value.clone()),
        };
        let tensor = self.initializers[number].0.clone();
        let element_type = value.element_type;
        let initializer = tensor.name.clone();
        let shape = value.shape.clone();
        self.reserve(shape.iter().product())?;
        let elements = tensor.elements(|value| Element::plain(element_type.round(value)))?;
        match call.number {
            Some(node) => self.constant_uses.push(ConstantUse { initializer, element_type, node, input }),
            None => drop(self.frozen.insert((initializer, self.label.clone()))),
        }
        Ok(OnnxValue::constant(element_type, shape, elements))
    }

    /// The same as a node, so that a mask is not worked out in full for each layer.
    fn copy_in_graph(&mut self, call: &Call, input: usize) -> Lowered {
        let copy = self.setting(call, input)?;
        Ok(OnnxValue { source: Source::Node(self.node_of(&copy)?), ..copy })
    }

    /// The stored tensor `name`, with these known values, as a statistic that training changes.
    pub fn statistic(&mut self, name: &str, value: &OnnxValue) -> Lowered {
        let elements = value.known().unwrap_or_default();
        let values = Array::from_fn(&*value.shape, |at| elements[at].value as f32);
        let node = match self.statistics.get(name) {
            Some(&node) => node,
            None => self.graph.add(name, Op::Statistic(values), &[])?,
        };
        self.statistics.insert(name.to_owned(), node);
        Ok(OnnxValue { source: Source::Node(node), ..value.clone() })
    }

    /// Computes what was left to the graph, in `f32` as a runtime does.
    fn evaluated(&mut self, last: NodeId, value: &OnnxValue) -> Lowered {
        let (mut values, mut stored) = (HashMap::<NodeId, OnnxValue>::new(), Vec::new());
        for id in self.graph.ancestors(last) {
            let node = &self.graph.nodes[id];
            if node.shape.iter().product::<usize>() > MAX_EVALUATED {
                return Ok(value.clone());
            }
            let widen = |array: &Array| Vec::from_iter(array.values().iter().map(|&value| f64::from(value)));
            let elements = match &node.op {
                Op::Constant(array) => widen(array),
                Op::Parameter(index) => {
                    stored.push((node.name.clone(), self.label.clone()));
                    widen(&self.graph.parameters[*index].values)
                }
                op => {
                    let operands =
                        Vec::from_iter(node.operands.iter().map(|operand| values[operand].clone()));
                    let Some((_, elements)) = fold(op, &operands, MAX_EVALUATED)? else {
                        return Ok(value.clone());
                    };
                    elements.iter().map(|element| Type::F32.round(element.value)).collect()
                }
            };
            values.insert(id, OnnxValue::plain(value.element_type, node.shape.clone(), elements));
        }
        self.frozen.extend(stored);
        self.reserve(value.shape.iter().product())?;
        Ok(OnnxValue { places: value.places.clone(), ..values[&last].clone() })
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
            Source::Counting(_) => Err(USES_BATCH_SIZE),
            Source::Known(known) => {
                if let Some(&node) = known.node.get() {
                    return Ok(node);
                }
                if known.elements.iter().any(Element::follows_batch) {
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
        if let Some(array) = self.parameters.get(&tensor.name) {
            return Ok(*slot.insert(self.graph.add_parameter(&tensor.name, array.clone())?));
        }
        let array = tensor.to_array()?;
        let node = if self.is_for_framework {
            self.graph.add_parameter(&tensor.name, array)?
        } else if is_mask(&array) {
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
    let has = |is_it: fn(f32) -> bool| array.find(is_it).is_some();
    match array.shape().len() {
        0 => has(f32::is_infinite),
        1 if array.count() > 1 => false,
        _ => !has(|x| x != 0.0 && x != f32::NEG_INFINITY) && has(|x| x != 0.0),
    }
}

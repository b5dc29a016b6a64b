//! Builds a model in code. It writes ONNX nodes, and lowers each at once so that shapes are known.

mod encodings;
mod grids;
mod harmonics;
mod layers;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Array, Error, Result};
use crate::model::Model;
use crate::model::onnx::attribute::Attribute;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::operators::{own, table};
use crate::model::onnx::proto::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetId, TensorProto, ValueInfo,
};
use crate::model::onnx::rows::BatchMode;
use crate::model::onnx::tensor::Type;

#[cfg(feature = "fit")]
pub(crate) use encodings::scalar;
pub use grids::{GridKind, HashGrid};

const OPSET: i64 = 20;
/// The operators that need a later opset, in which the others mean what they did.
const LATER: [(&str, i64); 6] = [
    ("RMSNormalization", 23),
    ("RotaryEmbedding", 23),
    ("Attention", 24),
    ("Swish", 24),
    ("CumProd", 26),
    ("CausalConvWithState", 27),
];

/// Builds a [`Model`] layer by layer.
///
/// Axes and shapes count the batch as axis 0, as in ONNX; only [`input`](Self::input) takes a shape
/// without it. No operation may mix the rows of a batch. The methods don't fail one by one:
/// [`finish`](Self::finish) returns the first error.
///
/// ```
/// let mut b = nilgrad::Builder::new(7);
/// let x = b.input("input", &[784]);
/// let h = b.linear("fc1", x, 256);
/// let h = b.relu(h);
/// let y = b.linear("fc2", h, 10);
/// let model = b.finish(y)?;
/// assert_eq!(model.output_shape(), [10]);
/// # Ok::<(), nilgrad::Error>(())
/// ```
pub struct Builder {
    id: u64,
    random: fastrand::Rng,
    graph: GraphProto,
    lowering: Lowering,
    /// The ONNX name of each [`Value`].
    names: Vec<String>,
    /// The parameters that layers have made, for sharing.
    layers: HashMap<String, Value>,
    /// The weights that training keeps orthogonal.
    orthogonal: BTreeSet<String>,
    error: Option<Error>,
}

/// A tensor within a [`Builder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    builder: u64,
    number: usize,
}

impl Builder {
    /// An empty model. The same `seed` gives the same initial weights.
    pub fn new(seed: u64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            random: fastrand::Rng::with_seed(seed),
            graph: GraphProto { name: "nilgrad".to_owned(), ..GraphProto::default() },
            lowering: Lowering::new(BatchMode::Dynamic, OPSET),
            names: Vec::new(),
            layers: HashMap::new(),
            orthogonal: BTreeSet::new(),
            error: None,
        }
    }

    /// An input of the model, which can have several. `row` is the shape of one row, without the batch axis.
    pub fn input(&mut self, name: &str, row: &[usize]) -> Value {
        self.typed_input(name, row, Type::F32)
    }

    /// An input of whole numbers, such as the indices for a `Gather`.
    pub fn integer_input(&mut self, name: &str, row: &[usize]) -> Value {
        self.typed_input(name, row, Type::I64)
    }

    fn typed_input(&mut self, name: &str, row: &[usize], element_type: Type) -> Value {
        self.define(name, |b| {
            b.graph.input.push(batch_first(name, element_type, "batch", row));
            b.lowering.input(name, element_type, &[&[1], row].concat(), true).map(drop)
        })
    }

    /// A tensor that gets a gradient. One of rank 0 gets it only when asked for by name.
    pub fn parameter(&mut self, name: &str, values: Array) -> Value {
        self.define(name, |b| {
            values.require_finite(&format!("the weight \"{name}\""))?;
            let mut tensor = TensorProto::from_array(name, &values);
            tensor.take_bytes(values.stored_bytes())?;
            b.lowering.initializer(&tensor)?;
            b.graph.initializer.push(tensor);
            Ok(())
        })
    }

    /// A tensor that gets no gradient.
    pub fn constant(&mut self, values: Array) -> Value {
        let value = AttributeProto::value(TensorProto::from_array("", &values));
        self.node("", "Constant", &[], vec![value])
    }

    /// A constant list of integers, for an operator that takes axes or a shape as an input.
    pub fn integers(&mut self, values: &[i64]) -> Value {
        self.op("Constant", &[], &[("value_ints", values.into())])
    }

    /// Any supported ONNX operator with one output, as opset 20 or else its first opset defines it.
    ///
    /// ```
    /// # let mut b = nilgrad::Builder::new(0);
    /// # let x = b.input("x", &[4, 8]);
    /// let h = b.op("LeakyRelu", &[x], &[("alpha", 0.2.into())]);
    /// let axes = b.integers(&[1]);
    /// let mean = b.op("ReduceMean", &[h, axes], &[("keepdims", 0.into())]);
    /// assert_eq!(b.shape(mean), [1, 8]);
    /// ```
    pub fn op(&mut self, op_type: &str, inputs: &[Value], attributes: &[(&str, Attribute)]) -> Value {
        let mut attributes = Vec::from_iter(attributes.iter().map(|(name, value)| value.named(name)));
        own::complete(op_type, &mut attributes);
        self.node("", op_type, inputs, attributes)
    }

    /// The matrix product, by NumPy's rules.
    pub fn matmul(&mut self, a: Value, b: Value) -> Value {
        self.op("MatMul", &[a, b], &[])
    }

    /// a + b, with broadcasting.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.op("Add", &[a, b], &[])
    }

    /// a − b, with broadcasting.
    pub fn sub(&mut self, a: Value, b: Value) -> Value {
        self.op("Sub", &[a, b], &[])
    }

    /// The element-wise product, with broadcasting.
    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.op("Mul", &[a, b], &[])
    }

    /// max(x, 0).
    pub fn relu(&mut self, x: Value) -> Value {
        self.op("Relu", &[x], &[])
    }

    /// The hyperbolic tangent.
    pub fn tanh(&mut self, x: Value) -> Value {
        self.op("Tanh", &[x], &[])
    }

    /// 1 / (1 + e⁻ˣ).
    pub fn sigmoid(&mut self, x: Value) -> Value {
        self.op("Sigmoid", &[x], &[])
    }

    /// x · Φ(x), the exact form of GELU.
    pub fn gelu(&mut self, x: Value) -> Value {
        self.op("Gelu", &[x], &[])
    }

    /// The softmax along `axis`; −1 is the last.
    pub fn softmax(&mut self, x: Value, axis: i64) -> Value {
        self.op("Softmax", &[x], &[("axis", axis.into())])
    }

    /// Joins `parts` along `axis`; −1 is the last.
    pub fn concat(&mut self, parts: &[Value], axis: i64) -> Value {
        self.op("Concat", parts, &[("axis", axis.into())])
    }

    /// The same elements in another shape. A 0 keeps that axis's length, and one −1 takes what is left, so
    /// both `[0, 4, 8]` and `[-1, 4, 8]` keep the batch.
    pub fn reshape(&mut self, x: Value, shape: &[i64]) -> Value {
        let shape = self.integers(shape);
        self.op("Reshape", &[x, shape], &[])
    }

    /// The shape of `value` for a batch of one row. It is empty for what was built after an error.
    pub fn shape(&self, value: Value) -> &[usize] {
        self.name(value).ok().and_then(|name| self.lowering.value(name)).map_or(&[], |value| &value.shape)
    }

    /// The model that computes `output`, or the first error in building it.
    pub fn finish(self, output: Value) -> Result<Model> {
        let is_free = self.lowering.value("output").is_none();
        let name = self.name(output).ok().filter(|_| !is_free).unwrap_or("output").to_owned();
        self.finish_named(&[(&name, output)])
    }

    /// The same with several outputs, each under its name.
    ///
    /// ```
    /// let mut b = nilgrad::Builder::new(0);
    /// let (place, view) = (b.input("place", &[3]), b.input("view", &[3]));
    /// let density = b.linear("fc1", place, 1);
    /// let both = b.concat(&[place, view], -1);
    /// let colour = b.linear("fc2", both, 3);
    /// let model = b.finish_named(&[("colour", colour), ("density", density)])?;
    /// assert_eq!(model.summary().outputs.len(), 2);
    /// # Ok::<(), nilgrad::Error>(())
    /// ```
    pub fn finish_named(mut self, outputs: &[(&str, Value)]) -> Result<Model> {
        if let Some(error) = self.error {
            return Err(error);
        }
        outputs.iter().try_for_each(|&(name, value)| self.add_output(name, value))?;
        let used = LATER.iter().filter(|(name, _)| self.graph.node.iter().any(|node| node.is(name)));
        let opset = used.map(|&(_, since)| since).fold(OPSET, i64::max);
        let mut opset_import = vec![OperatorSetId { domain: String::new(), version: opset }];
        let functions = own::declare(&self.graph.node, &mut opset_import);
        if self.graph.node.iter().any(|node| node.domain == table::ML_DOMAIN) {
            opset_import.push(OperatorSetId { domain: table::ML_DOMAIN.to_owned(), version: 1 });
        }
        let mut model = Model::from_proto(ModelProto {
            ir_version: ir_version(opset),
            producer_name: "nilgrad".to_owned(),
            producer_version: env!("CARGO_PKG_VERSION").to_owned(),
            opset_import,
            functions,
            graph: Some(self.graph),
            ..ModelProto::default()
        })?;
        if !self.orthogonal.is_empty() {
            model.set_metadata(own::ORTHOGONAL_KEY, serde_json::json!(self.orthogonal).to_string());
        }
        model.summary().batch_reason.map_or(Ok(model), |why| Err(Error::Model(why)))
    }

    fn add_output(&mut self, name: &str, value: Value) -> Result<()> {
        let own_name = self.name(value)?.to_owned();
        let is_taken = name != own_name && self.lowering.value(name).is_some();
        if name.is_empty() || is_taken || self.graph.output.iter().any(|known| known.name == name) {
            return Err(Error::Model(format!(
                "an output cannot be called \"{name}\": it needs a name of its own"
            )));
        }
        let element_type = self.lowering.value(&own_name).map_or(Type::F32, |value| value.element_type);
        let shape = self.shape(value);
        let rows = if shape.first() == Some(&1) { "batch".to_owned() } else { format!("{name}_rows") };
        self.graph.output.push(batch_first(name, element_type, &rows, shape.get(1..).unwrap_or_default()));
        if name != own_name {
            let (input, output) = (vec![own_name], vec![name.to_owned()]);
            self.graph.node.push(NodeProto {
                input,
                output,
                op_type: "Identity".to_owned(),
                ..Default::default()
            });
        }
        Ok(())
    }

    fn name(&self, value: Value) -> Result<&str> {
        let name = self.names.get(value.number).filter(|_| value.builder == self.id);
        name.map(String::as_str).ok_or_else(|| Error::Model("a value comes from another Builder".to_owned()))
    }

    /// The tensor `name` that `make` defines. After an error, nothing more is made.
    fn define(&mut self, name: &str, make: impl FnOnce(&mut Self) -> Result<()>) -> Value {
        if self.error.is_none() {
            let unnamed = || Err(Error::Model("an input or a parameter has an empty name".to_owned()));
            self.error = if name.is_empty() { unnamed() } else { make(self) }.err();
        }
        self.names.push(name.to_owned());
        Value { builder: self.id, number: self.names.len() - 1 }
    }

    /// Adds a node, which is called after its `layer` if it is the first of one.
    fn node(
        &mut self,
        layer: &str,
        op_type: &str,
        inputs: &[Value],
        attribute: Vec<AttributeProto>,
    ) -> Value {
        let number = self.graph.node.len();
        let output = match layer {
            "" => format!("{op_type}_{number}"),
            _ if self.lowering.value(layer).is_none() => layer.to_owned(),
            _ => format!("{layer}_{number}"),
        };
        self.define(&output, |b| {
            // The importer takes this form too, but it is not valid in the opset that is saved.
            if attribute.iter().any(|attribute| attribute.name == "axes") {
                return Err(Error::Model(format!(
                    "{op_type} takes its axes as an input; see Builder::integers"
                )));
            }
            let input =
                inputs.iter().map(|&value| b.name(value).map(str::to_owned)).collect::<Result<_>>()?;
            let domain = table::domain_of(op_type).to_owned();
            let output = vec![output.clone()];
            let op_type = op_type.to_owned();
            let node = NodeProto { input, output, op_type, attribute, domain, ..NodeProto::default() };
            b.lowering.node(Some(number), &node)?;
            b.graph.node.push(node);
            Ok(())
        })
    }
}

/// The version of the file format that came with an opset.
fn ir_version(opset: i64) -> i64 {
    match opset {
        ..=OPSET => 9,
        23 => 11,
        24 => 12,
        _ => 13,
    }
}

/// A tensor whose first axis has the symbolic length `rows`.
fn batch_first(name: &str, element_type: Type, rows: &str, row: &[usize]) -> ValueInfo {
    let dims = std::iter::once(Dimension::symbolic(rows)).chain(row.iter().map(|&len| Dimension::fixed(len)));
    ValueInfo::tensor(name, element_type as i32, dims.collect())
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let nodes = self.graph.node.len();
        f.debug_struct("Builder").field("nodes", &nodes).field("error", &self.error).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;

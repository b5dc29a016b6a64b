//! Writes a decoder as ONNX nodes, from which it is a [`Model`] like any other.
//!
//! Its inputs are [`TOKENS`] and [`POSITIONS`], of any length. A token attends to as many before it as its position
//! says. So a row can hold several conversations, each of which counts from 0.

use std::collections::HashMap;

use super::decoder::{Decoder, DecoderFamily, EMBEDDING, Gate, HEAD, Rotation};
use crate::base::{Array, Result};
use crate::graph::Parameter;
use crate::model::Model;
use crate::model::onnx::attribute::Attribute;
use crate::model::onnx::proto::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, OperatorSetId, TensorProto, ValueInfo,
};
use crate::model::onnx::tensor::Type;

pub(super) const TOKENS: &str = "input_ids";
pub(super) const POSITIONS: &str = "position_ids";
pub(super) const LOGITS: &str = "logits";
/// The names of the open lengths.
pub(super) const LENGTH: &str = "length";
pub(super) const PAST: &str = "past";

/// A layer's input with the keys and the values of the tokens so far, and its output with those of the new ones.
/// Both are [batch, tokens, 2, key heads, head width].
pub(super) fn cache_names(layer: usize) -> [String; 2] {
    [format!("past.{layer}"), format!("new.{layer}")]
}

/// The model for texts of up to `longest` tokens. One that `is_cached` has those inputs and outputs too, and gives only
/// the last token's logits.
pub(super) fn build(
    decoder: &Decoder,
    weights: &[Parameter],
    longest: usize,
    is_cached: bool,
) -> Result<Model> {
    let mut network =
        Network { decoder, longest, is_cached, graph: GraphProto::default(), shared: HashMap::new() };
    network.write();
    let proto = ModelProto {
        ir_version: 12,
        producer_name: "nilgrad".to_owned(),
        producer_version: env!("CARGO_PKG_VERSION").to_owned(),
        opset_import: vec![OperatorSetId { domain: String::new(), version: 24 }],
        graph: Some(network.graph),
        ..ModelProto::default()
    };
    Model::with_weights(proto, weights)
}

struct Network<'a> {
    decoder: &'a Decoder,
    longest: usize,
    is_cached: bool,
    graph: GraphProto,
    /// The values that several layers read, by what they are.
    shared: HashMap<String, String>,
}

impl Network<'_> {
    fn write(&mut self) {
        let decoder = self.decoder;
        for name in [TOKENS, POSITIONS] {
            let dims = ["batch", LENGTH].map(Dimension::symbolic).into();
            self.graph.input.push(ValueInfo::tensor(name, Type::I64 as i32, dims));
        }
        self.output(LOGITS);
        let mut x = self.named("model.embed_tokens", "Gather", &[EMBEDDING, TOKENS], &[]);
        if decoder.family == DecoderFamily::Gemma3 {
            x = self.with_number("Mul", &x, (decoder.width as f32).sqrt());
        }
        for layer in 0..decoder.windows.len() {
            x = self.layer(layer, &x);
        }
        if self.is_cached {
            x = self.slice(&x, 1, [-1, i64::MAX, 1]);
        }
        let x = self.norm("model.norm", &x);
        let head = self.op("Transpose", &[if decoder.is_tied { EMBEDDING } else { HEAD }]);
        let logits = self.named("lm_head", "MatMul", &[&x, &head], &[]);
        self.named(LOGITS, "Identity", &[&logits], &[]);
    }

    fn layer(&mut self, layer: usize, x: &str) -> String {
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let is_gemma = self.decoder.family == DecoderFamily::Gemma3;
        let normal = self.norm(&name("input_layernorm"), x);
        let mut change = self.attention(layer, &normal);
        if is_gemma {
            change = self.norm(&name("post_attention_layernorm"), &change);
        }
        let x = self.op("Add", &[x, &change]);

        let norm = if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let normal = self.norm(&name(norm), &x);
        let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|module| self.linear(&name(module), &normal));
        let gate = match self.decoder.gate {
            Gate::Silu => self.op("Swish", &[&gate]),
            Gate::Gelu => self.op("Gelu", &[&gate]),
            Gate::TanhGelu => self.named("", "Gelu", &[&gate], &[("approximate", "tanh".into())]),
        };
        let gated = self.op("Mul", &[&gate, &up]);
        let mut change = self.linear(&name("mlp.down_proj"), &gated);
        if is_gemma {
            change = self.norm(&name("post_feedforward_layernorm"), &change);
        }
        self.op("Add", &[&x, &change])
    }

    /// The heads have two axes: the heads of keys, and the heads of queries that share each.
    fn attention(&mut self, layer: usize, x: &str) -> String {
        let decoder = self.decoder;
        let name = |module: &str| format!("model.layers.{layer}.self_attn{module}");
        let [shared, width] = [decoder.key_heads, decoder.head_width].map(|len| len as i64);
        let window = decoder.windows[layer];
        let [queries, mut keys, mut values] = ["q", "k", "v"].map(|part| {
            let all = self.linear(&name(&format!(".{part}_proj")), x);
            let mut heads = self.reshape(&all, &[0, 0, shared, -1, width]);
            if part != "v" {
                if decoder.has_head_norms() {
                    heads = self.norm(&name(&format!(".{part}_norm")), &heads);
                }
                heads = self.turned(&heads, usize::from(window.is_some()));
            }
            heads
        });
        if self.is_cached {
            [keys, values] = self.after_past(layer, [keys, values]);
        }
        let queries = self.transpose(&queries, [0, 2, 3, 1, 4]);
        let keys = self.transpose(&keys, [0, 2, 3, 4, 1]);
        let values = self.transpose(&values, [0, 2, 3, 1, 4]);
        let scores = self.op("MatMul", &[&queries, &keys]);
        let scores = self.with_number("Mul", &scores, decoder.score_scale);
        let is_open = self.mask(window.map_or(self.longest, |window| window.min(self.longest)));
        let shut = self.constant(&Array::from_fn([], |_| f32::NEG_INFINITY));
        let masked = self.op("Where", &[&is_open, &scores, &shut]);
        let weights = self.named(&name(""), "Softmax", &[&masked], &[]);
        let mixed = self.op("MatMul", &[&weights, &values]);
        let by_token = self.transpose(&mixed, [0, 3, 1, 2, 4]);
        let joined = self.reshape(&by_token, &[0, 0, -1]);
        self.linear(&name(".o_proj"), &joined)
    }

    /// Gives the new keys and values out, and puts the earlier ones before them.
    fn after_past(&mut self, layer: usize, new: [String; 2]) -> [String; 2] {
        let [past_name, new_name] = cache_names(layer);
        let row = [2, self.decoder.key_heads, self.decoder.head_width].map(Dimension::fixed);
        let dims = ["batch", PAST].map(Dimension::symbolic).into_iter().chain(row).collect();
        self.graph.input.push(ValueInfo::tensor(&past_name, Type::F32 as i32, dims));
        let [keys, values] = new.each_ref().map(|part| self.transpose(part, [0, 1, 3, 2, 4]));
        self.named(&new_name, "Concat", &[&keys, &values], &[("axis", 2.into())]);
        self.output(&new_name);
        [0, 1].map(|part| {
            let past = self.slice(&past_name, 2, [part, part + 1, 1]);
            let past = self.transpose(&past, [0, 1, 3, 2, 4]);
            self.named("", "Concat", &[&past, &new[part as usize]], &[("axis", 1.into())])
        })
    }

    /// Turns each value of a head's first half with its partner in the second, by its token's position.
    fn turned(&mut self, heads: &str, kind: usize) -> String {
        let decoder = self.decoder;
        let Rotation(angles) = &decoder.rotations[kind];
        let half = angles.len();
        let [cos, sin] = ["cos", "sin"].map(|function| {
            self.once(format!("{function} {kind}"), |network| {
                let table = Array::from_fn([network.longest, 1, 1, 2, half], |at| {
                    let angle = (at / (2 * half)) as f32 * angles[at % half];
                    let sign = if at / half % 2 == 0 { -1.0 } else { 1.0 };
                    if function == "cos" { angle.cos() } else { sign * angle.sin() }
                });
                let table = network.constant(&table);
                network.op("Gather", &[&table, POSITIONS])
            })
        });
        let halves = self.reshape(heads, &[0, 0, 0, 0, 2, -1]);
        let partners = self.slice(&halves, 4, [-1, i64::MIN, -1]);
        let along = self.op("Mul", &[&halves, &cos]);
        let across = self.op("Mul", &[&partners, &sin]);
        let sum = self.op("Add", &[&along, &across]);
        self.reshape(&sum, &[0, 0, 0, 0, -1])
    }

    /// Whether a query may attend to a key. The `window` is a constant, so that whole blocks of scores are left out.
    fn mask(&mut self, window: usize) -> String {
        let distances = self.once("distances".to_owned(), |network| {
            let zero = network.constant(&Array::from_fn([], |_| 0.0));
            let one = network.constant(&Array::from_fn([], |_| 1.0));
            let length = network.length_of(TOKENS);
            let past = if network.is_cached { network.length_of(&cache_names(0)[0]) } else { zero.clone() };
            let first = network.op("Sub", &[&zero, &past]);
            let [queries, keys] = [zero, first].map(|start| network.op("Range", &[&start, &length, &one]));
            let queries = network.reshape(&queries, &[-1, 1]);
            network.op("Sub", &[&queries, &keys])
        });
        self.once(format!("mask {window}"), |network| {
            let is_before = network.with_number("GreaterOrEqual", &distances, 0.0);
            let is_near = network.with_number("Less", &distances, window as f32);
            let is_in_band = network.op("And", &[&is_before, &is_near]);
            let positions = network.as_floats(POSITIONS);
            let positions = network.reshape(&positions, &[0, 1, 1, -1, 1]);
            let is_own = network.op("LessOrEqual", &[&distances, &positions]);
            network.op("And", &[&is_in_band, &is_own])
        })
    }

    fn norm(&mut self, module: &str, x: &str) -> String {
        let mut weight = format!("{module}.weight");
        if self.decoder.norm_offset != 0.0 {
            weight = self.with_number("Add", &weight, self.decoder.norm_offset);
        }
        self.named(module, "RMSNormalization", &[x, &weight], &[("epsilon", self.decoder.epsilon.into())])
    }

    fn linear(&mut self, module: &str, x: &str) -> String {
        let weight = self.op("Transpose", &[&format!("{module}.weight")]);
        let product = self.named(module, "MatMul", &[x, &weight], &[]);
        if self.decoder.has_bias(module) {
            self.op("Add", &[&product, &format!("{module}.bias")])
        } else {
            product
        }
    }
}

/// Single nodes. Each returns the name of its result.
impl Network<'_> {
    fn output(&mut self, name: &str) {
        self.graph.output.push(ValueInfo { name: name.to_owned(), ..ValueInfo::default() });
    }

    fn once(&mut self, key: String, make: impl FnOnce(&mut Self) -> String) -> String {
        let name = self.shared.get(&key).cloned().unwrap_or_else(|| make(self));
        self.shared.insert(key, name.clone());
        name
    }

    fn named(
        &mut self,
        name: &str,
        op_type: &str,
        inputs: &[&str],
        attributes: &[(&str, Attribute)],
    ) -> String {
        let name =
            if name.is_empty() { format!("{op_type}_{}", self.graph.node.len()) } else { name.to_owned() };
        self.graph.node.push(NodeProto {
            input: inputs.iter().map(|&input| input.to_owned()).collect(),
            output: vec![name.clone()],
            op_type: op_type.to_owned(),
            attribute: attributes.iter().map(|(key, value)| value.named(key)).collect(),
            ..NodeProto::default()
        });
        name
    }

    fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.named("", op_type, inputs, &[])
    }

    fn constant(&mut self, values: &Array) -> String {
        let name = self.op("Constant", &[]);
        let node = self.graph.node.last_mut().expect("it has just been added");
        node.attribute.push(AttributeProto::value(TensorProto::from_array("", values)));
        name
    }

    fn integers(&mut self, values: &[i64]) -> String {
        self.named("", "Constant", &[], &[("value_ints", values.into())])
    }

    fn with_number(&mut self, op_type: &str, x: &str, number: f32) -> String {
        let number = self.constant(&Array::from_fn([], |_| number));
        self.op(op_type, &[x, &number])
    }

    fn as_floats(&mut self, x: &str) -> String {
        self.named("", "Cast", &[x], &[("to", (Type::F32 as i32).into())])
    }

    /// That of axis 1, as a float.
    fn length_of(&mut self, input: &str) -> String {
        let lens = self.named("", "Shape", &[input], &[("start", 1.into()), ("end", 2.into())]);
        let len = self.op("Squeeze", &[&lens]);
        self.as_floats(&len)
    }

    fn reshape(&mut self, x: &str, shape: &[i64]) -> String {
        let shape = self.integers(shape);
        self.op("Reshape", &[x, &shape])
    }

    fn transpose(&mut self, x: &str, order: [i64; 5]) -> String {
        self.named("", "Transpose", &[x], &[("perm", order.into())])
    }

    fn slice(&mut self, x: &str, axis: i64, [start, end, step]: [i64; 3]) -> String {
        let [start, end, axis, step] = [start, end, axis, step].map(|value| self.integers(&[value]));
        self.op("Slice", &[x, &start, &end, &axis, &step])
    }
}

//! One description for every family of decoders, and the weights that it has under transformers' names.

use std::collections::BTreeMap;
use std::f32::consts::TAU;

use anyhow::{Result, ensure};

use crate::base::text::quoted;
use crate::base::{Array, Encoding, Error};
use crate::graph::Parameter;

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DecoderFamily {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma3,
}

#[derive(Clone, Debug)]
pub(super) struct Decoder {
    pub family: DecoderFamily,
    pub vocabulary: usize,
    pub width: usize,
    /// The width inside a layer's perceptron.
    pub inner: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The longest text that it was made for.
    pub context: usize,
    pub epsilon: f32,
    /// What a norm adds to its weights.
    pub norm_offset: f32,
    pub score_scale: f32,
    pub gate: Gate,
    /// The modules of a layer that have a bias, such as `q_proj`.
    pub biased: Vec<&'static str>,
    pub is_tied: bool,
    /// The turns of the layers that see the whole text, and of those with a window.
    pub rotations: [Rotation; 2],
    /// For each layer, the most tokens that one attends to, if it has a limit.
    pub windows: Vec<Option<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    Silu,
    Gelu,
    TanhGelu,
}

/// For each pair of a head's values, the angle by which it turns from one position to the next.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rotation(pub Vec<f32>);

impl Rotation {
    /// It is computed in `f32`, as the models were trained.
    pub fn new(base: f32, head_width: usize) -> Self {
        let angle = |pair: usize| base.powf((2 * pair) as f32 / head_width as f32).recip();
        Self((0..head_width / 2).map(angle).collect())
    }

    /// Slows each pair by the factor for its number and its angle.
    pub fn slowed(self, factor: impl Fn(usize, f32) -> f32) -> Self {
        Self(self.0.iter().enumerate().map(|(pair, &angle)| angle / factor(pair, angle)).collect())
    }

    /// Llama 3 slows the pairs that turn fewer than `low` times in the original context by the whole factor, leaves those
    /// that turn more than `high` times, and blends the two angles between.
    pub fn stretched(self, factor: f32, [low, high]: [f32; 2], context: f32) -> Self {
        self.slowed(|_, angle| {
            let kept = ((context * angle / TAU - low) / (high - low)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip()
        })
    }
}

impl Decoder {
    /// Whether queries and keys pass a norm of their own.
    pub fn has_head_norms(&self) -> bool {
        matches!(self.family, DecoderFamily::Qwen3 | DecoderFamily::Gemma3)
    }

    /// The name and the shape of each weight.
    pub fn weights(&self) -> Vec<(String, Vec<usize>)> {
        let &Self { width, inner, head_width, .. } = self;
        let [queries, keys] = [self.heads, self.key_heads].map(|heads| heads * head_width);
        let mut modules = vec![
            ("input_layernorm", vec![width]),
            ("self_attn.q_proj", vec![queries, width]),
            ("self_attn.k_proj", vec![keys, width]),
            ("self_attn.v_proj", vec![keys, width]),
            ("self_attn.o_proj", vec![width, queries]),
            ("post_attention_layernorm", vec![width]),
            ("mlp.gate_proj", vec![inner, width]),
            ("mlp.up_proj", vec![inner, width]),
            ("mlp.down_proj", vec![width, inner]),
        ];
        if self.has_head_norms() {
            modules.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|name| (name, vec![head_width])));
        }
        if self.family == DecoderFamily::Gemma3 {
            let names = ["pre_feedforward_layernorm", "post_feedforward_layernorm"];
            modules.extend(names.map(|name| (name, vec![width])));
        }
        let mut all = vec![(EMBEDDING.to_owned(), vec![self.vocabulary, width])];
        for layer in 0..self.windows.len() {
            for (module, shape) in &modules {
                all.push((format!("model.layers.{layer}.{module}.weight"), shape.clone()));
                if self.has_bias(module) {
                    all.push((format!("model.layers.{layer}.{module}.bias"), shape[..1].to_vec()));
                }
            }
        }
        all.push(("model.norm.weight".to_owned(), vec![width]));
        all.extend((!self.is_tied).then(|| (HEAD.to_owned(), vec![self.vocabulary, width])));
        all
    }

    pub fn has_bias(&self, module: &str) -> bool {
        self.biased.iter().any(|name| module.ends_with(name))
    }

    /// Its weights, from a file's tensors. Any other tensor would stand for arithmetic that it lacks.
    pub fn take_weights(&self, mut tensors: BTreeMap<String, Array>) -> Result<Vec<Parameter>> {
        let mut weights = Vec::new();
        for (name, expected) in self.weights() {
            let what = format!("the weight \"{name}\"");
            let values = tensors.remove(&name).ok_or_else(|| Error::Model(format!("{what} is missing")))?;
            let found = values.shape().to_vec();
            ensure!(found == expected, Error::Shape { what, expected, found });
            let values = if found.len() == 1 { values.in_encoding(Encoding::F32, &name)? } else { values };
            weights.push(Parameter { name, values });
        }
        ensure!(
            tensors.is_empty(),
            "its tensors {} have no place in such a model",
            quoted(tensors.keys().map(String::as_str))
        );
        Ok(weights)
    }

    /// Weights that have only their sizes, and take no memory.
    pub fn stand_ins(&self, encoding: Encoding) -> Result<Vec<Parameter>> {
        let shapes = self.weights();
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let most = shapes.iter().map(|(_, shape)| 4 * count(shape)).max().unwrap_or(0);
        let mut zeros = bytemuck::try_zeroed_vec::<u8>(most).map_err(|()| Error::HostMemory(most))?;
        // A tied weight that is all alike would get a notice.
        zeros[1] = 1;
        let zeros = prost::bytes::Bytes::from(zeros);
        let stand_in = |(name, shape): (String, Vec<usize>)| {
            let encoding = if shape.len() > 1 { encoding } else { Encoding::F32 };
            let bytes = zeros.slice(..encoding.bytes(count(&shape)));
            Ok(Parameter { values: Array::of_stored(&shape, encoding, bytes).map_err(Error::Data)?, name })
        };
        shapes.into_iter().map(stand_in).collect()
    }
}

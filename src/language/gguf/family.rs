//! How llama.cpp's settings, names and layouts stand to those of transformers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::file::GgufFile;
use crate::base::Array;
use crate::graph::Parameter;
use crate::language::config;
use crate::language::decoder::{Decoder, DecoderFamily, EMBEDDING, HEAD};

/// Each setting after the architecture's name, with its key in `config.json`.
const SETTINGS: [(&str, &str); 11] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];
/// Those that are read apart, or that change no arithmetic.
const OTHER_SETTINGS: [&str; 7] = [
    "vocab_size",
    "attention.value_length",
    "rope.dimension_count",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
];
/// Each module of a layer, in transformers and in llama.cpp. The first that fits holds.
const GEMMA_MODULES: [(&str, &str); 3] = [
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];
const MODULES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn architecture(family: DecoderFamily) -> &'static str {
    match family {
        DecoderFamily::Llama | DecoderFamily::Mistral => "llama",
        DecoderFamily::Qwen2 => "qwen2",
        DecoderFamily::Qwen3 => "qwen3",
        DecoderFamily::Gemma3 => "gemma3",
    }
}

/// llama.cpp's name for one of a decoder's weights.
pub(super) fn name_of(weight: &str, family: DecoderFamily) -> String {
    let in_layer = || {
        let (layer, rest) = weight.strip_prefix("model.layers.")?.split_once('.')?;
        let (module, kind) = rest.rsplit_once('.')?;
        let mut names = GEMMA_MODULES.iter().filter(|_| family == DecoderFamily::Gemma3).chain(&MODULES);
        Some(format!("blk.{layer}.{}.{kind}", names.find(|(known, _)| *known == module)?.1))
    };
    let outer = match weight {
        EMBEDDING => "token_embd.weight",
        HEAD => "output.weight",
        _ => "output_norm.weight",
    };
    in_layer().unwrap_or(outer.to_owned())
}

#[derive(Clone, Copy)]
pub(super) enum Towards {
    Gguf,
    Transformers,
}

/// Reorders the rows of a weight, or of its adapter's B. In its architecture `llama`, llama.cpp turns neighbouring values
/// of a head of queries or keys, where transformers turns its halves.
pub(super) fn reordered(decoder: &Decoder, weight: &str, values: &Array, towards: Towards) -> Result<Array> {
    let is_turned = [".q_proj.", ".k_proj."].iter().any(|module| weight.contains(module));
    let width = decoder.head_width;
    if architecture(decoder.family) != "llama" || !is_turned || !values.rows().is_multiple_of(width) {
        return Ok(values.clone());
    }
    let line = values.stored().len() / values.rows().max(1);
    let mut bytes = Vec::with_capacity(values.stored().len());
    for row in 0..values.rows() {
        let at = row % width;
        let source = match towards {
            Towards::Gguf => at / 2 + at % 2 * width / 2,
            Towards::Transformers => at % (width / 2) * 2 + at / (width / 2),
        };
        bytes.extend_from_slice(&values.stored()[(row - at + source) * line..][..line]);
    }
    crate::base::mapped::let_go(values.stored());
    Ok(Array::encoded(values.shape(), values.encoding(), bytes)?)
}

/// The file's decoder, and its weights as transformers has them.
pub(in crate::language) fn network(file: &GgufFile) -> Result<(Decoder, Vec<Parameter>)> {
    let mut stored = BTreeMap::from_iter(file.tensors.iter().cloned());
    ensure!(stored.len() == file.tensors.len(), "it has two tensors of one name");
    let mut decoder = config::decoder(&config_of(file, &stored)?)?;
    // The file's norms include Gemma's 1.
    decoder.norm_offset = 0.0;
    let has_bias = |theirs: &str| stored.contains_key(&format!("blk.0.{theirs}.bias"));
    decoder.biased = MODULES.iter().filter(|(_, theirs)| has_bias(theirs)).map(|(ours, _)| *ours).collect();
    ensure!(decoder.biased.iter().all(|module| module.ends_with("_proj")), "its norms have biases");
    if let Some(factors) = stored.remove("rope_freqs.weight") {
        let factors = factors.values();
        let fits = 2 * factors.len() == decoder.head_width && factors.iter().all(|factor| factor.is_normal());
        ensure!(fits, "its tensor \"rope_freqs.weight\" is damaged");
        decoder.rotations = decoder.rotations.map(|rotation| rotation.slowed(|pair, _| factors[pair]));
    }
    let mut tensors = BTreeMap::new();
    for (name, _) in decoder.weights() {
        let Some(values) = stored.remove(&name_of(&name, decoder.family)) else { continue };
        let values = reordered(&decoder, &name, &values, Towards::Transformers)?;
        tensors.insert(name, values);
    }
    tensors.extend(stored);
    decoder.take_weights(tensors).map(|weights| (decoder, weights))
}

/// The `config.json` that says what the file's notes do.
fn config_of(file: &GgufFile, tensors: &BTreeMap<String, Array>) -> Result<Value> {
    let note = |key: &str| file.notes.get(key).unwrap_or(&Value::Null);
    ensure!(note("general.type") != "adapter", "it holds adapters, and no model");
    ensure!(
        note("split.count").as_u64().unwrap_or(1) <= 1,
        "it is one of several parts; join them with llama-gguf-split --merge"
    );
    let family = note("general.architecture").as_str().context("it names no architecture")?;
    let model_type = match family {
        "llama" | "qwen2" | "qwen3" => family,
        "gemma3" => "gemma3_text",
        _ => bail!("the family {family:?} is not supported; nilgrad has llama, qwen2, qwen3 and gemma3"),
    };
    let embedding = tensors.get("token_embd.weight").context("it has no tensor \"token_embd.weight\"")?;
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": embedding.rows(),
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
        "rope_theta": 1e4,
        "sliding_window": null,
    });
    let own = |key: &str| note(&format!("{family}.{key}"));
    let refuse = |key: &str| {
        anyhow::anyhow!("its setting {family}.{key} = {:.80} is not supported", own(key).to_string())
    };
    for key in file.notes.keys().filter_map(|key| key.strip_prefix(family)?.strip_prefix('.')) {
        let is_idle = *own(key) == 0.0 || key == "attention.causal" && *own(key) == true;
        match SETTINGS.iter().find(|(known, _)| *known == key) {
            Some((_, ours)) => config[ours] = own(key).clone(),
            None => ensure!(OTHER_SETTINGS.contains(&key) || is_idle, refuse(key)),
        }
    }
    let [width, heads] =
        ["hidden_size", "num_attention_heads"].map(|key| config[key].as_u64().unwrap_or(1).max(1));
    for (key, default) in [("head_dim", width / heads), ("num_key_value_heads", heads)] {
        config[key] = config.get(key).cloned().unwrap_or(default.into());
    }
    for key in ["attention.value_length", "rope.dimension_count"] {
        ensure!(own(key).is_null() || *own(key) == config["head_dim"], refuse(key));
    }
    match (own("rope.scaling.type").as_str(), own("rope.scaling.factor").as_f64()) {
        (Some("none"), _) | (None | Some("linear"), None | Some(0.0)) => {}
        (None | Some("linear"), factor) => {
            config["rope_scaling"] = json!({ "type": "linear", "factor": factor })
        }
        _ => bail!(refuse("rope.scaling.type")),
    }
    // The file lacks this. Only Gemma 3's largest model, which has 62 layers, scales its scores by another width.
    let is_largest = config["num_hidden_layers"] == 62;
    config["query_pre_attn_scalar"] =
        if is_largest { (width / heads).into() } else { config["head_dim"].clone() };
    Ok(config)
}

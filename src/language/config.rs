//! Reads a decoder from the `config.json` of transformers, with that library's defaults.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::decoder::{Decoder, DecoderFamily, Gate, Rotation};
use crate::base::limits::{MAX_DECODER_LAYERS, MAX_ELEMENTS, MAX_WHOLE};

/// Settings that change the arithmetic, unless they are missing, `null`, `false` or 0.
const UNSUPPORTED: [&str; 7] = [
    "quantization_config",
    "attention_dropout",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "num_local_experts",
    "num_experts",
];

/// An object of settings.
#[derive(Clone, Copy)]
struct Config<'a>(&'a Value);

impl<'a> Config<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn refuse(self, key: &str) -> anyhow::Error {
        anyhow!("its setting {key} = {} is not supported", self.0[key])
    }

    fn read<T>(self, key: &str, default: Option<T>, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        match self.get(key) {
            Some(value) => read(value).ok_or_else(|| self.refuse(key)),
            None => default.with_context(|| format!("it lacks the setting {key}")),
        }
    }

    fn count(self, key: &str, default: Option<usize>) -> Result<usize> {
        let is_within = |count: &usize| (1..=MAX_WHOLE).contains(count);
        self.read(key, default, |value| value.as_u64()?.try_into().ok().filter(is_within))
    }

    fn number(self, key: &str, default: Option<f32>) -> Result<f32> {
        let is_within = |number: &f32| number.is_normal() && *number > 0.0;
        self.read(key, default, |value| Some(value.as_f64()? as f32).filter(is_within))
    }

    fn flag(self, key: &str, default: bool) -> Result<bool> {
        self.read(key, Some(default), Value::as_bool)
    }

    fn require_whole_rotation(self) -> Result<()> {
        let key = "partial_rotary_factor";
        if self.number(key, Some(1.0))? == 1.0 { Ok(()) } else { Err(self.refuse(key)) }
    }
}

pub(super) fn decoder(config: &Value) -> Result<Decoder> {
    let config = Config(config);
    let family = family(config)?;
    let is_set = |key: &&str| config.get(key).is_some_and(|value| *value != false && *value != 0.0);
    if let Some(key) = UNSUPPORTED.into_iter().find(is_set) {
        return Err(config.refuse(key));
    }
    ensure!(config.flag("is_causal", true)?, config.refuse("is_causal"));
    config.require_whole_rotation()?;

    let is_gemma = family == DecoderFamily::Gemma3;
    let width = config.count("hidden_size", None)?;
    let heads = config.count("num_attention_heads", None)?;
    let (key_heads, head_width) = match family {
        DecoderFamily::Llama => (heads, width / heads),
        DecoderFamily::Mistral => (8, width / heads),
        DecoderFamily::Qwen2 => (32, width / heads),
        DecoderFamily::Qwen3 => (32, 128),
        DecoderFamily::Gemma3 => (4, 256),
    };
    let head_width = config.count("head_dim", Some(head_width))?;
    let scalar =
        if is_gemma { config.number("query_pre_attn_scalar", Some(256.0))? } else { head_width as f32 };
    let decoder = Decoder {
        family,
        vocabulary: config.count("vocab_size", None)?,
        width,
        inner: config.count("intermediate_size", None)?,
        heads,
        key_heads: config.count("num_key_value_heads", Some(key_heads))?,
        head_width,
        context: config.count("max_position_embeddings", Some(2048))?,
        epsilon: config.number("rms_norm_eps", Some(1e-6))?,
        norm_offset: f32::from(is_gemma),
        score_scale: scalar.sqrt().recip(),
        gate: gate(config, is_gemma)?,
        biased: biased(config, family)?,
        is_tied: config.flag("tie_word_embeddings", is_gemma)?,
        rotations: rotations(config, is_gemma, head_width)?,
        windows: windows(config, family)?,
    };
    ensure!(
        heads.is_multiple_of(decoder.key_heads) && head_width > 0 && head_width.is_multiple_of(2),
        "its {heads} heads of {head_width} values cannot share {} heads of keys, or cannot turn in pairs",
        decoder.key_heads
    );
    let longest = decoder.vocabulary.max(decoder.inner).max(heads.saturating_mul(head_width));
    ensure!(
        longest.saturating_mul(width) <= MAX_ELEMENTS,
        "a weight of {longest} × {width} has more than the limit of {MAX_ELEMENTS} elements"
    );
    Ok(decoder)
}

fn family(config: Config) -> Result<DecoderFamily> {
    let family = match config.read("model_type", None, Value::as_str)? {
        "llama" => DecoderFamily::Llama,
        "mistral" => DecoderFamily::Mistral,
        "qwen2" => DecoderFamily::Qwen2,
        "qwen3" => DecoderFamily::Qwen3,
        "gemma3_text" => DecoderFamily::Gemma3,
        "gemma3" => bail!("the family \"gemma3\" also reads images; give its text model, or its GGUF file"),
        other => bail!(
            "the family {other:?} is not supported; nilgrad has llama, mistral, qwen2, qwen3 and gemma3_text"
        ),
    };
    let class = config.0["architectures"][0].as_str();
    ensure!(class.is_none_or(|name| name.ends_with("ForCausalLM")), config.refuse("architectures"));
    Ok(family)
}

fn gate(config: Config, is_gemma: bool) -> Result<Gate> {
    let (key, usual) =
        if is_gemma { ("hidden_activation", Gate::TanhGelu) } else { ("hidden_act", Gate::Silu) };
    config.read(key, Some(usual), |value| match value.as_str()? {
        "silu" | "swish" => Some(Gate::Silu),
        "gelu" => Some(Gate::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" => Some(Gate::TanhGelu),
        _ => None,
    })
}

fn biased(config: Config, family: DecoderFamily) -> Result<Vec<&'static str>> {
    let mut modules = match family {
        DecoderFamily::Qwen2 => vec!["q_proj", "k_proj", "v_proj"],
        DecoderFamily::Llama | DecoderFamily::Qwen3 | DecoderFamily::Gemma3
            if config.flag("attention_bias", false)? =>
        {
            vec!["q_proj", "k_proj", "v_proj", "o_proj"]
        }
        _ => Vec::new(),
    };
    if family == DecoderFamily::Llama && config.flag("mlp_bias", false)? {
        modules.extend(["gate_proj", "up_proj", "down_proj"]);
    }
    Ok(modules)
}

/// Version 4 of transformers has `rope_theta` and `rope_scaling`, and version 5 has both in `rope_parameters`.
fn rotations(config: Config, is_gemma: bool, head_width: usize) -> Result<[Rotation; 2]> {
    let given = Config(config.get("rope_scaling").unwrap_or(&config.0["rope_parameters"]));
    let base = config.number("rope_theta", Some(if is_gemma { 1e6 } else { 1e4 }))?;
    let [whole, sliding] =
        ["full_attention", "sliding_attention"].map(|kind| Config(&config.0["rope_parameters"][kind]));
    if !is_gemma {
        ensure!(whole.0.is_null() && sliding.0.is_null(), config.refuse("rope_parameters"));
        let only = rotation(given, base, head_width)?;
        return Ok([only.clone(), only]);
    }
    let whole = if whole.0.is_null() { given } else { whole };
    let local_base = config.number("rope_local_base_freq", Some(1e4))?;
    Ok([rotation(whole, base, head_width)?, rotation(sliding, local_base, head_width)?])
}

fn rotation(given: Config, base: f32, head_width: usize) -> Result<Rotation> {
    given.require_whole_rotation()?;
    let plain = Rotation::new(given.number("rope_theta", Some(base))?, head_width);
    let number = |key| given.number(key, None);
    let kind = given.get("rope_type").or(given.get("type"));
    Ok(match kind.map_or(Some("default"), Value::as_str) {
        Some("default") => plain,
        Some("linear") => {
            let factor = number("factor")?;
            plain.slowed(|_, _| factor)
        }
        Some("llama3") => {
            let turns = [number("low_freq_factor")?, number("high_freq_factor")?];
            ensure!(turns[0] < turns[1], given.refuse("high_freq_factor"));
            plain.stretched(number("factor")?, turns, number("original_max_position_embeddings")?)
        }
        _ => bail!("its scaling of positions, rope_type = {}, is not supported", kind.unwrap_or(given.0)),
    })
}

fn windows(config: Config, family: DecoderFamily) -> Result<Vec<Option<usize>>> {
    let layers = config.count("num_hidden_layers", None)?;
    ensure!(layers <= MAX_DECODER_LAYERS, "it has {layers} layers; the limit is {MAX_DECODER_LAYERS}");
    let may_slide = match family {
        DecoderFamily::Llama => false,
        DecoderFamily::Qwen2 | DecoderFamily::Qwen3 => config.flag("use_sliding_window", false)?,
        DecoderFamily::Mistral | DecoderFamily::Gemma3 => true,
    };
    if !may_slide || config.0.get("sliding_window").is_some_and(Value::is_null) {
        return Ok(vec![None; layers]);
    }
    let window = config.count("sliding_window", Some(4096))?;
    let period = config.count("sliding_window_pattern", Some(6))?;
    let first = config.read("max_window_layers", Some(28), Value::as_u64)?;
    let slides = |layer: usize| match (family, config.get("layer_types")) {
        (DecoderFamily::Mistral, None) => Ok(true),
        (DecoderFamily::Gemma3, None) => Ok(!(layer + 1).is_multiple_of(period)),
        (_, None) => Ok(layer as u64 >= first),
        (_, Some(kinds)) if kinds[layer] == "sliding_attention" => Ok(true),
        (_, Some(kinds)) if kinds[layer] == "full_attention" && family != DecoderFamily::Mistral => Ok(false),
        _ => Err(config.refuse("layer_types")),
    };
    (0..layers).map(|layer| Ok(slides(layer)?.then_some(window))).collect()
}

//! Reads a folder as transformers saves it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::config;
use super::decoder::{Decoder, EMBEDDING, HEAD};
use super::model::{Contents, ModelForm};
use super::source::ModelFiles;
use super::vocabulary::TextCodec;
use crate::base::file::read_at_most;
use crate::base::limits::MAX_TABLE_BYTES;
use crate::base::{Array, Encoding};
use crate::graph::Parameter;
use crate::model::onnx::weights;

pub(super) const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The files beside the weights that make up a model.
pub(super) const COMPANIONS: [&str; 12] = [
    "config.json",
    "generation_config.json",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

fn text_of(path: &Path) -> Result<String> {
    let bytes = read_at_most(path, |_| MAX_TABLE_BYTES as u64)?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, "{} is not UTF-8", path.display());
    Ok(text.into_owned())
}

/// `null` if there is no such file.
fn json(files: &mut ModelFiles, name: &str) -> Result<Value> {
    let Some(path) = files.find(name)? else { return Ok(Value::Null) };
    serde_json::from_str(&text_of(&path)?).with_context(|| format!("its {name} is damaged"))
}

fn described(files: &mut ModelFiles) -> Result<(Value, Decoder)> {
    let holds_adapters = files.folder.join(crate::model::peft::CONFIG_FILE).exists();
    ensure!(
        files.find("config.json")?.is_some(),
        "it has no config.json{}",
        if holds_adapters {
            "; give its adapters as --adapters, beside the model that they are for"
        } else {
            ""
        }
    );
    let config = json(files, "config.json")?;
    config::decoder(&config).map(|decoder| (config, decoder))
}

/// The decoder with stand-ins for its weights, from the config alone.
pub(super) fn outline(files: &mut ModelFiles) -> Result<(Decoder, Vec<Parameter>)> {
    let (config, decoder) = described(files)?;
    let encoding = match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
        Some("bfloat16") => Encoding::Bf16,
        Some("float16") => Encoding::F16,
        _ => Encoding::F32,
    };
    decoder.stand_ins(encoding).map(|weights| (decoder, weights))
}

pub(super) fn read(files: &mut ModelFiles) -> Result<Contents> {
    let (config, mut decoder) = described(files)?;
    let codec = codec(files, &config)?;
    let shards = shards(files)?;
    let mut tensors = BTreeMap::<String, Array>::new();
    for path in &shards {
        // Older files store the angles of the positions, which follow from the config.
        for tensor in weights::read(path)?.0.iter().filter(|tensor| !tensor.name.ends_with(".inv_freq")) {
            ensure!(tensor.is_float(), "its tensor \"{}\" holds no floats", tensor.name);
            let earlier = tensors.insert(tensor.name.clone(), tensor.to_array()?);
            ensure!(earlier.is_none(), "its files have \"{}\" twice", tensor.name);
        }
    }
    // Like transformers, this unties a head that the file has with other values.
    decoder.is_tied &= tensors.get(HEAD).is_none_or(|head| Some(head) == tensors.get(EMBEDDING));
    if decoder.is_tied {
        tensors.remove(HEAD);
    }
    let weights = decoder.take_weights(tensors)?;
    Ok(Contents { decoder, weights, codec, form: ModelForm::Folder { folder: files.folder.clone(), shards } })
}

fn shards(files: &mut ModelFiles) -> Result<Vec<PathBuf>> {
    if let Some(single) = files.find(SINGLE)? {
        return Ok(vec![single]);
    }
    let index = json(files, INDEX)?;
    let places = index["weight_map"].as_object().with_context(|| {
        format!(
            "it has no {SINGLE} or {INDEX}; transformers' save_pretrained converts other weights to those"
        )
    })?;
    let names = BTreeSet::from_iter(places.values().map(|name| name.as_str().unwrap_or_default()));
    let shard = |name: &str| {
        let is_plain = Path::new(name).file_name().is_some_and(|plain| plain == name);
        ensure!(is_plain, "its {INDEX} names {name:?}, which is no file of the folder");
        files.require(name)
    };
    names.into_iter().map(shard).collect()
}

fn codec(files: &mut ModelFiles, config: &Value) -> Result<TextCodec> {
    let path = files.find("tokenizer.json")?;
    let path = path.context("it has no tokenizer.json; the tokenizer's save_pretrained writes one")?;
    let settings = json(files, "tokenizer_config.json")?;
    let mut specials = Map::new();
    for source in [&json(files, "special_tokens_map.json")?, &settings] {
        let named = source.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(Value::from);
        specials.extend(named.filter_map(|(key, token)| Some((key.clone(), text(token)?))));
    }
    let template = match files.find("chat_template.jinja")? {
        Some(path) => Some(text_of(&path)?),
        None => {
            let given = &settings["chat_template"];
            let listed = given.as_array().and_then(|all| all.iter().find(|each| each["name"] == "default"));
            listed.map_or(given, |default| &default["template"]).as_str().map(str::to_owned)
        }
    };
    let generation = json(files, "generation_config.json")?;
    let ends = [&generation, config].into_iter().flat_map(|settings| {
        let given = &settings["eos_token_id"];
        given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice)
    });
    let ends = ends.filter_map(|token| token.as_u64()?.try_into().ok()).collect();
    TextCodec::new(&text_of(&path)?, template, specials, ends)
}

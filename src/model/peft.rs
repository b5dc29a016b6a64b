//! The file of a model's adapters, in the form that Hugging Face's peft has.
//!
//! Version 2 has peft's names, and its config among the notes and, in a folder, beside the file. Version 1 has no
//! notes: its names are the parameters', and B includes its scale.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::base::file::{read_at_most, write_with};
use crate::base::safetensors::Layout;
use crate::base::{Array, Error, Result};
use crate::graph::adapters::Adapter;
use crate::model::onnx::proto::TensorProto;

pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
const MOST_CONFIG_BYTES: u64 = 1 << 24;
const PREFIX: &str = "base_model.model.";
const VERSION_NOTE: &str = "nilgrad.adapters";
const CONFIG_NOTE: &str = "adapter_config";
/// How the names of an adapter's parameters end, and how peft's do for an embedding.
const ENDINGS: [[&str; 2]; 2] =
    [[".lora_A.weight", ".lora_embedding_A"], [".lora_B.weight", ".lora_embedding_B"]];
/// Settings under which peft computes something else than W + scale · B A.
const FOREIGN: [&str; 6] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
];

/// An adapter with its A and B.
pub(super) struct SavedAdapter<'a> {
    pub adapter: &'a Adapter,
    pub factors: [&'a Array; 2],
    pub is_table: bool,
}

/// The file of weights that `path` stands for, and the config's if that goes with it. A path with no extension is a
/// folder, unless it is something else already.
pub(super) fn files_at(path: &Path) -> (PathBuf, Option<PathBuf>) {
    let is_folder = path.is_dir() || path.extension().is_none() && !path.exists();
    let weights = if is_folder { path.join(WEIGHTS_FILE) } else { path.to_owned() };
    let config = weights.ends_with(WEIGHTS_FILE).then(|| weights.with_file_name(CONFIG_FILE));
    (weights, config)
}

fn module(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

fn config(all: &[SavedAdapter]) -> Value {
    let alpha = |adapter: &Adapter| adapter.scale * adapter.rank as f64;
    let first = all[0].adapter;
    let exceptions = |value: &dyn Fn(&Adapter) -> Value| {
        let differing = all.iter().filter(|saved| value(saved.adapter) != value(first));
        Map::from_iter(
            differing.map(|saved| (module(&saved.adapter.weight).to_owned(), value(saved.adapter))),
        )
    };
    json!({
        "peft_type": "LORA",
        "r": first.rank,
        "lora_alpha": alpha(first),
        "rank_pattern": exceptions(&|adapter| adapter.rank.into()),
        "alpha_pattern": exceptions(&|adapter| alpha(adapter).into()),
        "target_modules": Vec::from_iter(all.iter().map(|saved| module(&saved.adapter.weight))),
        "fan_in_fan_out": all.iter().any(|saved| saved.adapter.transposed && !saved.is_table),
    })
}

/// Writes adapters, and other tensors of the model. `about` has more entries for the config.
pub(super) fn write(
    path: &Path,
    all: &[SavedAdapter],
    others: &BTreeMap<String, Array>,
    about: &[(&str, &str)],
) -> Result<()> {
    let mut config = config(all);
    about.iter().for_each(|&(key, value)| config[key] = value.into());
    let mut tensors = Vec::from_iter(others.iter().map(|(name, values)| (format!("{PREFIX}{name}"), values)));
    for SavedAdapter { adapter, factors, is_table } in all {
        let names = ENDINGS
            .map(|ending| format!("{PREFIX}{}{}", module(&adapter.weight), ending[usize::from(*is_table)]));
        tensors.extend(names.into_iter().zip(*factors));
    }
    let notes =
        [("format", "pt".to_owned()), (VERSION_NOTE, "2".to_owned()), (CONFIG_NOTE, config.to_string())];
    let layout = Layout::new(tensors, &notes).map_err(Error::Data)?;
    let (weights, beside) = files_at(path);
    if weights != path {
        std::fs::create_dir_all(path).map_err(Error::io(path))?;
    }
    let paths = Vec::from_iter([&*weights].into_iter().chain(beside.as_deref()));
    write_with(
        &paths,
        |number, file| if number == 0 { layout.write(file) } else { writeln!(file, "{config:#}") },
    )
}

/// What B is to be multiplied by, for each adapter of a file.
pub(super) struct Scales(Option<Value>);

impl Scales {
    /// Also gives the `tensors` of the file at `path` the names that the model has for them.
    pub fn read(path: &Path, notes: &BTreeMap<String, String>, tensors: &mut [TensorProto]) -> Result<Self> {
        let refuse = |why: String| Error::Format(format!("{}: {why}", path.display()));
        if let Some(version) = notes.get(VERSION_NOTE).filter(|version| *version != "2") {
            return Err(refuse(format!(
                "its adapters are version {version}, and this nilgrad reads versions 1 and 2"
            )));
        }
        let has_adapters = tensors.iter().any(|tensor| tensor.name.contains(".lora_"));
        if !has_adapters || !tensors.iter().all(|tensor| tensor.name.starts_with(PREFIX)) {
            return Ok(Self(None));
        }
        let text = match (files_at(path).1.filter(|file| file.exists()), notes.get(CONFIG_NOTE)) {
            (Some(file), _) => read_at_most(&file, |_| MOST_CONFIG_BYTES)?,
            (None, Some(note)) => note.clone().into_bytes(),
            (None, None) => {
                return Err(refuse(format!("peft's adapters need their {CONFIG_FILE}; give their folder")));
            }
        };
        let config: Value = serde_json::from_slice(&text)
            .map_err(|cause| refuse(format!("its {CONFIG_FILE} is damaged: {cause}")))?;
        if let Some(key) = foreign_setting(&config) {
            return Err(refuse(format!("the adapters' setting {key} = {} is not supported", config[key])));
        }
        for tensor in tensors {
            let name = tensor.name.split_off(PREFIX.len());
            tensor.name = ENDINGS.iter().fold(name, |name, [own, of_table]| name.replace(of_table, own));
        }
        Ok(Self(Some(config)))
    }

    pub fn of(&self, weight: &str, rank: usize) -> Result<f64> {
        let Some(config) = &self.0 else { return Ok(1.0) };
        let module = module(weight);
        let mut exceptions = config["alpha_pattern"].as_object().into_iter().flatten();
        let exception = exceptions.find(|(key, _)| module == *key || module.ends_with(&format!(".{key}")));
        let alpha = exception.map_or(&config["lora_alpha"], |(_, alpha)| alpha);
        let alpha = alpha.as_f64().filter(|alpha| (1e-30..1e30).contains(alpha));
        let alpha = alpha
            .ok_or_else(|| Error::Format(format!("the adapter of \"{weight}\" has no lora_alpha above 0")))?;
        Ok(alpha / if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 })
    }
}

fn foreign_setting(config: &Value) -> Option<&'static str> {
    let is_set = |key: &&str| !matches!(config[key], Value::Null | Value::Bool(false));
    // These ways to start also change the weights themselves.
    let start = config["init_lora_weights"].as_str().unwrap_or_default();
    let changes_weights = ["pissa", "olora", "corda", "loftq"].iter().any(|way| start.starts_with(way));
    let mut patterns = config["alpha_pattern"].as_object().into_iter().flat_map(Map::keys);
    let has_expression = patterns.any(|key| !key.chars().all(|c| c.is_alphanumeric() || "._".contains(c)));
    (config["peft_type"] != "LORA")
        .then_some("peft_type")
        .or(FOREIGN.into_iter().find(is_set))
        .or(changes_weights.then_some("init_lora_weights"))
        .or(has_expression.then_some("alpha_pattern"))
}

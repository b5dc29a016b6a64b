//! The JSON that models and checkpoints store of their data and their run. It is written in the latest version alone,
//! and names the rules that it goes by where those are earlier ones.

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::rules::Rules;

const LATEST: u64 = 3;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<u64>,
    #[serde(flatten)]
    fields: &'a T,
}

pub(crate) fn write(fields: &impl Serialize, rules: Rules) -> Result<String> {
    let rules = rules.are_earlier().then_some(rules as u64);
    Ok(serde_json::to_string(&Versioned { version: LATEST, rules, fields })?)
}

/// Reads any version. Unless it names others, its rules are those of that version.
pub(crate) fn read<T: DeserializeOwned>(text: &str) -> Result<(T, Rules)> {
    let json: Value = serde_json::from_str(text).context("it is damaged")?;
    let found = &json["version"];
    let version = found.as_u64().filter(|version| (1..=LATEST).contains(version));
    let version = version.with_context(|| {
        format!("its format is version {found}, and this nilgrad reads versions 1 to {LATEST}")
    })?;
    let rules = Rules::of_version(json["rules"].as_u64().unwrap_or(version));
    Ok((serde_json::from_value(json).context("it is damaged")?, rules))
}

//! JSON objects that are stored in files, each with the version of its format.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u64,
    #[serde(flatten)]
    fields: &'a T,
}

pub(crate) fn write(fields: &impl Serialize, version: u64) -> Result<String> {
    Ok(serde_json::to_string(&Versioned { version, fields })?)
}

pub(crate) fn read<T: DeserializeOwned>(text: &str, version: u64) -> Result<T> {
    let json: Value = serde_json::from_str(text).context("it is damaged")?;
    let found = &json["version"];
    ensure!(*found == version, "its format is version {found}, and this nilgrad reads version {version}");
    serde_json::from_value(json).context("it is damaged")
}

//! JSON objects that are stored in files, each with the version of its format.

use anyhow::{Context, Result};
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

/// Reads any version up to the `latest`, and says which it was.
pub(crate) fn read<T: DeserializeOwned>(text: &str, latest: u64) -> Result<(T, u64)> {
    let json: Value = serde_json::from_str(text).context("it is damaged")?;
    let found = &json["version"];
    let version = found.as_u64().filter(|version| (1..=latest).contains(version));
    let version = version.with_context(|| {
        format!("its format is version {found}, and this nilgrad reads versions 1 to {latest}")
    })?;
    Ok((serde_json::from_value(json).context("it is damaged")?, version))
}

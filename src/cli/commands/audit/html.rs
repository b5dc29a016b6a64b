//! An audit as one HTML file. The figures go in as JSON, and the page's script draws them. It sets
//! names only as text, so nothing in a model or a table can become markup.

use std::path::Path;

use anyhow::Result;
use nilgrad::Audit;
use serde_json::json;

use super::{Inputs, summary};

/// How many inputs the chart of attributions has room for.
const INPUTS: usize = 12;

pub fn write(path: &Path, model: &str, run: &[String], audit: &Audit, inputs: &Inputs) -> Result<()> {
    let leading = audit.attributions.iter().flat_map(|all| {
        Inputs::leading(audit, INPUTS).into_iter().map(|at| {
            json!({
                "name": inputs.name(at),
                "integrated": all.integrated_gradients_size[at],
                "product": all.gradient_times_input_size[at],
            })
        })
    });
    let data = json!({
        "model": model,
        "run": run,
        "facts": summary::facts(audit, inputs),
        "findings": audit.findings,
        "layers": audit.layers,
        "critical_layers": audit.critical_layers,
        "term_norms": audit.term_norms,
        "path_norms": audit.path_norms,
        "truncation_errors": audit.truncation_errors,
        "inputs": Vec::from_iter(leading),
    });
    // Within a script element, only a "<" can end the element or change how it is read.
    let page = include_str!("page.html")
        .replace("/* style */", include_str!("page.css"))
        .replace("/* script */", concat!(include_str!("charts.js"), "\n", include_str!("page.js")))
        .replace("/* data */", &data.to_string().replace('<', "\\u003c"));
    Ok(nilgrad::__private::write_atomically(path, page.as_bytes())?)
}

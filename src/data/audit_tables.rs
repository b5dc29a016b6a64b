//! An audit as tidy CSV tables: one header, one observation a row, and empty cells for what is missing.

use std::path::Path;

use anyhow::Result;

use super::messages::typed;
use super::write::{Cell, csv_text};
use crate::base;
use crate::base::file::write_together;
use crate::engine::audit::page::AuditPage;
use crate::engine::audit::{Audit, LayerAudit};

/// Without it, Excel reads UTF-8 as the system's own code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A column's name, and its cell for a row's subject.
type ColumnOf<'a, T> = (&'static str, &'a dyn Fn(&T) -> Cell);

impl AuditPage<'_> {
    /// The files that [`write_tables`](Self::write_tables) writes.
    pub const TABLES: &'static [&'static str] = &[
        "summary.csv",
        "findings.csv",
        "layers.csv",
        "parameters.csv",
        "terms.csv",
        "layer_terms.csv",
        "blocks.csv",
        "inputs.csv",
    ];

    /// Writes the figures as CSV tables into `folder`, which must exist. A failed write replaces none of them.
    pub fn write_tables(&self, folder: &Path) -> base::Result<()> {
        let audit = self.audit;
        let tables = [
            summary(audit),
            findings(audit),
            layers(audit),
            table(
                &audit.parameters,
                &[("parameter", &|p| text(&p.name)), ("gradient_norm", &|p| number(p.gradient_norm))],
            ),
            terms(audit),
            layer_terms(audit),
            blocks(audit),
            attributions(self),
        ];
        let file = |(name, table): (&&str, Result<String>)| {
            Ok((folder.join(name), format!("{BYTE_ORDER_MARK}{}", table?)))
        };
        write_together(&Self::TABLES.iter().zip(tables).map(file).collect::<Result<Vec<_>>>().map_err(typed)?)
    }
}

fn table<T>(subjects: impl IntoIterator<Item = T>, columns: &[ColumnOf<T>]) -> Result<String> {
    let header: Vec<&str> = columns.iter().map(|(name, _)| *name).collect();
    let row = |subject: T| Vec::from_iter(columns.iter().map(|(_, cell)| cell(&subject)));
    csv_text(&header, subjects.into_iter().map(row))
}

fn text(text: &str) -> Cell {
    Cell::Text(text.to_owned())
}

/// A word such as NaN would turn the whole column into text.
fn number(value: impl Into<Option<f64>>) -> Cell {
    value.into().filter(|value| value.is_finite()).map_or(text(""), Cell::Double)
}

fn count(count: Option<usize>) -> Cell {
    count.map_or(text(""), Cell::Count)
}

fn summary(audit: &Audit) -> Result<String> {
    let gain = audit.amplification.as_ref();
    let attributions = audit.attributions.as_ref();
    table(
        [audit],
        &[
            ("loss", &|a| number(f64::from(a.loss))),
            ("findings", &|a| Cell::Count(a.findings.len())),
            ("nilpotency_index", &|a| Cell::Count(a.nilpotency_index)),
            ("single_path", &|a| text(&a.single_path.to_string())),
            ("terms_for_10_percent", &|a| count(a.terms_for_10_percent)),
            ("terms_for_1_percent", &|a| count(a.terms_for_1_percent)),
            ("amplification_bound", &|_| number(gain.and_then(|gain| gain.bound))),
            ("amplification_obstacle", &|_| {
                text(gain.and_then(|gain| gain.obstacle.as_deref()).unwrap_or(""))
            }),
            ("amplification_largest_found", &|_| number(gain.and_then(|gain| gain.largest_found))),
            ("attributions_output_change", &|_| number(attributions.map(|all| all.output_change))),
            ("attributions_gap", &|_| number(attributions.map(|all| all.gap))),
            ("largest_eigenvalue", &|a| {
                number(a.curvature.as_ref().map(|curvature| curvature.largest_eigenvalue))
            }),
            ("stable_rate", &|a| number(a.curvature.as_ref().and_then(|curvature| curvature.stable_rate))),
        ],
    )
}

fn findings(audit: &Audit) -> Result<String> {
    table(
        &audit.findings,
        &[
            ("kind", &|f| text(serde_json::json!(f.kind).as_str().unwrap_or_default())),
            ("layer", &|f| text(&f.layer)),
            ("figure", &|f| number(f.figure)),
            ("message", &|f| text(&f.message)),
            ("remedy", &|f| text(&f.remedy)),
        ],
    )
}

fn layers(audit: &Audit) -> Result<String> {
    let rank = |at: usize| Some(audit.critical_layers.iter().position(|&other| other == at)? + 1);
    let parameters = |layer: &LayerAudit| {
        layer.parameters.iter().map(|parameter| parameter.gradient_norm).reduce(f64::hypot)
    };
    table(
        audit.layers.iter().enumerate(),
        &[
            ("index", &|(at, _)| Cell::Count(*at)),
            ("layer", &|(_, l)| text(&l.name)),
            ("gradient_norm", &|(_, l)| number(l.gradient_norm)),
            ("parameter_gradient_norm", &|(_, l)| number(parameters(l))),
            ("sensitivity", &|(_, l)| number(l.sensitivity)),
            ("critical_rank", &|(at, _)| count(rank(*at))),
            ("largest_singular_value", &|(_, l)| number(l.largest_singular_value)),
            ("smallest_singular_value", &|(_, l)| number(l.smallest_singular_value)),
            ("distance_from_orthogonal", &|(_, l)| number(l.distance_from_orthogonal)),
            ("f_symmetry_defect", &|(_, l)| number(l.f_symmetry_defect)),
            ("dead_share", &|(_, l)| number(l.dead_share)),
            ("saturated_share", &|(_, l)| number(l.saturated_share)),
        ],
    )
}

fn terms(audit: &Audit) -> Result<String> {
    table(
        0..=audit.nilpotency_index,
        &[
            ("k", &|&k| Cell::Count(k)),
            ("term_norm", &|&k| number(audit.term_norms[k])),
            ("path_norm", &|&k| number(audit.path_norms[k])),
            ("truncation_error", &|&k| number(audit.truncation_errors[k])),
        ],
    )
}

/// Terms that are 0 at a layer have no row.
fn layer_terms(audit: &Audit) -> Result<String> {
    let all = (0..audit.layers.len()).flat_map(|at| (0..=audit.nilpotency_index).map(move |k| (at, k)));
    table(
        all.filter(|&(at, k)| audit.layers[at].term_norms[k] != 0.0),
        &[
            ("index", &|&(at, _)| Cell::Count(at)),
            ("layer", &|&(at, _)| text(&audit.layers[at].name)),
            ("k", &|&(_, k)| Cell::Count(k)),
            ("norm", &|&(at, k)| number(audit.layers[at].term_norms[k])),
        ],
    )
}

fn blocks(audit: &Audit) -> Result<String> {
    table(
        audit.layers.iter().enumerate().flat_map(|(i, layer)| layer.blocks.iter().map(move |&j| (i, j))),
        &[
            ("to_index", &|&(i, _)| Cell::Count(i)),
            ("to_layer", &|&(i, _)| text(&audit.layers[i].name)),
            ("from_index", &|&(_, j)| Cell::Count(j)),
            ("from_layer", &|&(_, j)| text(&audit.layers[j].name)),
        ],
    )
}

fn attributions(page: &AuditPage) -> Result<String> {
    table(
        page.audit
            .attributions
            .iter()
            .flat_map(|all| (0..all.integrated_gradients.len()).map(move |at| (all, at))),
        &[
            ("index", &|&(_, at)| Cell::Count(at)),
            ("input", &|&(_, at)| text(&page.input_name(at))),
            ("gradient_times_input", &|&(all, at)| number(all.gradient_times_input[at])),
            ("gradient_times_input_size", &|&(all, at)| number(all.gradient_times_input_size[at])),
            ("integrated_gradients", &|&(all, at)| number(all.integrated_gradients[at])),
            ("integrated_gradients_size", &|&(all, at)| number(all.integrated_gradients_size[at])),
        ],
    )
}

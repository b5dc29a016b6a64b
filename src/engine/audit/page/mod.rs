//! An audit as one HTML file.

pub(crate) mod examples;
pub(crate) mod rows;
mod summary;

use serde_json::json;

use super::report::Audit;
use crate::base::page;
use crate::model::Model;
use rows::RowReport;

/// How many inputs the chart of attributions has room for.
const INPUTS: usize = 12;

/// An [`Audit`] laid out for people: in sentences, as an HTML page with charts, and as CSV tables.
#[derive(Clone, Copy, Debug)]
pub struct AuditPage<'a> {
    pub(crate) audit: &'a Audit,
    model: &'a Model,
    columns: Option<&'a [String]>,
    rows: Option<&'a RowReport>,
}

impl<'a> AuditPage<'a> {
    /// For an audit of `model`. The elements of an input row are called by `columns`, or else by their indices.
    pub fn new(audit: &'a Audit, model: &'a Model, columns: Option<&'a [String]>) -> Self {
        Self { audit, model, columns, rows: None }
    }

    /// The same, and its page also shows the rows that may be mislabelled.
    pub fn with_rows(self, rows: &'a RowReport) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// The page, which needs no network. Its heading names the model as `title`, above the lines of `run`.
    pub fn html(&self, title: &str, run: &[String]) -> String {
        let audit = self.audit;
        let leading = audit.attributions.iter().flat_map(|all| {
            self.leading_inputs(INPUTS).into_iter().map(|at| {
                json!({
                    "name": self.input_name(at),
                    "integrated": all.integrated_gradients_size[at],
                    "product": all.gradient_times_input_size[at],
                })
            })
        });
        let data = json!({
            "kind": "Gradient audit",
            "examples": self.examples(),
            "model": title,
            "run": run,
            "facts": self.facts(),
            "findings": audit.findings,
            "layers": audit.layers,
            "critical_layers": audit.critical_layers,
            "term_norms": audit.term_norms,
            "path_norms": audit.path_norms,
            "truncation_errors": audit.truncation_errors,
            "rows": self.rows.map(RowReport::for_page),
            "inputs": Vec::from_iter(leading),
        });
        let body = include_str!("page.html").replace("<!-- rows -->", rows::SECTION);
        page::html(&body, &[rows::SCRIPT, include_str!("page.js")].join("\n"), &data)
    }

    /// What the element at this place in an input row is called.
    pub(crate) fn input_name(&self, at: usize) -> String {
        self.columns.and_then(|columns| columns.get(at).cloned()).unwrap_or_else(|| {
            let shape = self.model.input_shape();
            let index = |axis: usize| at / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            format!("{}{:?}", self.model.input_name(), Vec::from_iter((0..shape.len()).map(index)))
        })
    }

    /// The places of the `count` inputs with the largest integrated gradients, the largest first.
    fn leading_inputs(&self, count: usize) -> Vec<usize> {
        let sizes = self.audit.attributions.as_ref().map_or(&[][..], |all| &all.integrated_gradients_size);
        let mut places: Vec<usize> = (0..sizes.len()).collect();
        places.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        places.truncate(count);
        places
    }
}

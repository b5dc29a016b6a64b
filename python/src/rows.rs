//! The audit of rows.

use nilgrad::{Keywords, RowAudit, RowAuditor};
use pyo3::prelude::*;

use crate::arrays::Given;
use crate::model::{Device, Model};
use crate::work::work;

/// The figures and the ranking as JSON, in which a figure that is not finite is null.
pub fn columns(audit: &RowAudit) -> String {
    let mut all = serde_json::json!(audit);
    all["ranking"] = audit.ranking().into();
    all.to_string()
}

#[pyfunction]
pub fn audit_rows(
    py: Python,
    device: Device,
    model: Model,
    options: String,
    data: (Given, Given),
    test: Option<(Given, Given)>,
) -> PyResult<String> {
    work(py, move || {
        let mut auditor = RowAuditor::new(&device.0, &model.0, &Keywords::new(&options)?.options()?)?;
        test.iter().try_for_each(|(inputs, targets)| auditor.add_test(&inputs.0, &targets.0))?;
        Ok(columns(&auditor.rows(&data.0.0, &data.1.0)?))
    })
}

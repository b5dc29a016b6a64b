//! The audit of every row of a data set, a batch at a time.

use std::path::Path;

use anyhow::Result;

use super::examples::Examples;
use super::prediction::Prediction;
use super::task::Task;
use crate::backend::device::Device;
use crate::base::file::write_atomically;
use crate::base::numbers::argmax;
use crate::base::{self, Array};
use crate::data::messages::typed;
use crate::data::write::{Cell, csv_text};
use crate::engine::audit::page::examples::picture;
use crate::engine::audit::page::rows::{RowReport, Suspect};
use crate::engine::audit::rows::{RowAudit, RowAuditor};
use crate::engine::options::Options;
use crate::model::Model;
use crate::system::loss::Loss;

/// The values of a row that its text shows.
const SHOWN: usize = 24;

/// In batches of `options.batch`. `report` gets the rows that are done and the count of all, with those of the test set.
pub(crate) fn audit(
    device: &Device,
    model: &Model,
    options: &Options,
    (data, test): (&dyn Examples, Option<&dyn Examples>),
    mut report: impl FnMut(usize, usize),
) -> Result<RowAudit> {
    let mut auditor = RowAuditor::new(device, model, options)?;
    let all = data.count() + test.map_or(0, Examples::count);
    let mut found = RowAudit::default();
    let mut done = 0;
    for (set, is_test) in test.map(|test| (test, true)).into_iter().chain([(data, false)]) {
        for rows in Vec::from_iter(0..set.count()).chunks(options.batch) {
            let (inputs, targets) = set.batch(rows)?;
            if is_test {
                auditor.add_test(&inputs, &targets)?
            } else {
                found.extend(auditor.rows(&inputs, &targets)?)
            }
            done += rows.len();
            report(done, all);
        }
    }
    Ok(found)
}

impl Task {
    /// Audits every row of the data, against any [test set](Self::read_test). It chooses its own batch. `report` gets the
    /// rows that are done, and the count of all.
    pub fn audit_rows(
        &self,
        device: &Device,
        options: &Options,
        report: impl FnMut(usize, usize),
    ) -> base::Result<RowReport> {
        let values = self.data.input.row_shape().iter().product::<usize>().max(1);
        let options = Options {
            batch: ((1 << 20) / values).clamp(8, 1024).min(self.data.rows().max(1)),
            ..options.clone()
        };
        let run = || {
            if !self.data.is_indivisible {
                self.data.require_a_target_each("audited")?;
                self.test.iter().try_for_each(|test| test.require_a_target_each("test"))?;
            }
            let sets = (&self.data as _, self.test.as_ref().map(|test| test as _));
            let found = audit(device, &self.model, &options, sets, report)?;
            RowReport::new(found, self.data.input.numbers(), |rows, suspects| {
                self.describe(device, &options, rows, suspects)
            })
        };
        run().map_err(typed)
    }

    fn describe(
        &self,
        device: &Device,
        options: &Options,
        rows: &[usize],
        suspects: &mut [Suspect],
    ) -> Result<()> {
        let data = &self.data;
        for (suspect, &row) in suspects.iter_mut().zip(rows) {
            let (inputs, _) = data.batch(&[row])?;
            let input = inputs.get(self.model.input_name()).or(inputs.iter().next().map(|(_, first)| first));
            let values = input.map_or(&[][..], Array::values);
            suspect.picture = picture(&self.model, data.input.row_shape(), values);
            suspect.text = match (data.input.images(), &suspect.picture) {
                (Some(images), _) => images.files()[row].display().to_string(),
                (None, Some(_)) => String::new(),
                (None, None) => listed(values, data.columns()),
            };
            let target = data.target.select_rows(&[row])?;
            suspect.label = match (target.values(), data.classes()) {
                (&[class], Some(names)) => names.get(class as usize).filter(|_| class >= 0.0).cloned(),
                (values, _) => (values.len() <= 4).then(|| listed(values, None)),
            };
        }
        // A row that is not finite has no answer.
        let finite = Vec::from_iter(
            (0..rows.len()).filter(|&at| suspects[at].loss.is_finite() && suspects[at].label.is_some()),
        );
        if finite.is_empty() {
            return Ok(());
        }
        let chosen = data.input.subset(&Vec::from_iter(finite.iter().map(|&at| rows[at])))?;
        let outputs = Prediction::new(device, &self.model, &chosen, options)?.outputs().clone();
        for (&at, output) in finite.iter().zip(outputs.values().chunks(outputs.values().len() / finite.len()))
        {
            let class = argmax(output.iter().copied());
            suspects[at].answer = match data.loss {
                _ if self.model.has_several_outputs() => None,
                Loss::CrossEntropy if data.target.values().len() == data.rows() => {
                    Some(data.classes().map_or(class.to_string(), |names| names[class].clone()))
                }
                loss => (!loss.classifies()).then(|| listed(output, None)),
            };
        }
        Ok(())
    }
}

/// The first values of a row. Of a table's categories it names only the one that holds.
fn listed(values: &[f32], columns: Option<&[String]>) -> String {
    let text = |(at, &value): (usize, &f32)| match columns.and_then(|names| names.get(at)) {
        Some(category) if category.contains('=') && value.fract() == 0.0 => {
            (value != 0.0).then(|| category.clone())
        }
        Some(name) => Some(format!("{name}={value}")),
        None => Some(value.to_string()),
    };
    let mut texts = Vec::from_iter(values.iter().enumerate().filter_map(text).take(SHOWN + 1));
    texts.iter_mut().skip(SHOWN).for_each(|last| *last = "…".to_owned());
    texts.join(", ")
}

impl RowReport {
    /// Writes a CSV file with a line for each row: `row`, `loss`, `gradient_norm` and, with a test set, `influence`.
    pub fn write_csv(&self, path: &Path) -> base::Result<()> {
        let RowAudit { loss, gradient_norm, influence } = &self.audit;
        let columns = Vec::from_iter([loss, gradient_norm].into_iter().chain(influence));
        let header = &["row", "loss", "gradient_norm", "influence"][..=columns.len()];
        let line = |(at, &row): (usize, &usize)| {
            [Cell::Count(row)].into_iter().chain(columns.iter().map(move |column| Cell::Single(column[at])))
        };
        write_atomically(
            path,
            csv_text(header, self.numbers.iter().enumerate().map(line)).map_err(typed)?.as_bytes(),
        )
    }
}

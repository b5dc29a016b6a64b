//! Which rows make a gradient, and which of them hurt.

use std::collections::BTreeMap;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::products::moved;
use crate::engine::runner::{self, Job};
use crate::engine::solver::Solver;
use crate::engine::variants::{Compile, Variant, Variants};
use crate::model::Model;
use crate::program::{Stage, Writer};
use crate::system::System;
use crate::system::batch::Batch;
use crate::system::ports::output_without_rows;
use crate::system::rows::RowPorts;

/// Figures for each row of some data, in its order. A row's own loss is that of a batch with this row alone.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct RowAudit {
    /// Each row's own loss.
    pub loss: Vec<f32>,
    /// The norm of that loss's gradient, over all parameters that get one.
    pub gradient_norm: Vec<f32>,
    /// With a test set: that gradient's dot product with the gradient of the test set's mean loss. Below 0, a step on
    /// the row raises the test loss.
    pub influence: Option<Vec<f32>>,
}

impl RowAudit {
    /// Adds the rows of the next batch.
    pub fn extend(&mut self, next: Self) {
        self.loss.extend(next.loss);
        self.gradient_norm.extend(next.gradient_norm);
        next.influence.into_iter().for_each(|more| self.influence.get_or_insert_default().extend(more));
    }
}

/// Gives a [`RowAudit`] for batch after batch, at about the cost of a step each.
///
/// ```
/// use nilgrad::{Array, Builder, Device, Loss, Options, RowAuditor};
///
/// let mut b = Builder::new(0);
/// let x = b.input("x", &[1]);
/// let y = b.linear("fc", x, 1);
/// let mut auditor = RowAuditor::new(&Device::auto()?, &b.finish(y)?, &Options::new(Loss::Mse, 64))?;
///
/// let x = Array::new([2, 1], [1.0, 1.0])?;
/// auditor.add_test(&(&x).into(), &Array::new([2, 1], [5.0, 5.0])?.into())?;
/// let rows = auditor.rows(&x.into(), &Array::new([2, 1], [5.0, -5.0])?.into())?;
/// assert!(matches!(rows.influence.unwrap()[..], [right, wrong] if right > 0.0 && wrong < 0.0));
/// # Ok::<(), nilgrad::Error>(())
/// ```
pub struct RowAuditor {
    device: Device,
    model: Model,
    options: Options,
    /// Each is compiled for its first batch. The solver is for the test set, and goes once that is complete.
    variants: Option<Variants<RowProgram>>,
    solver: Option<Solver>,
    /// For each output with a target: what its test loss is a mean over, and that loss's gradients times this.
    test_sums: BTreeMap<usize, (f64, BTreeMap<String, Vec<f64>>)>,
    direction: Option<Arrays>,
}

struct RowProgram {
    system: System,
    ports: RowPorts,
}

impl Compile for RowProgram {
    type Setup = ();

    fn compile(
        Variants { store, .. }: &Variants<Self>,
        options: &Options,
        key: &Key,
    ) -> Result<(Self, Executable)> {
        let mut w = Writer::new();
        let system = key.system(&mut w, options, store.device.binding_limit(), &store.weights.placement())?;
        let ports = RowPorts::write(&mut w, &system);
        let executable =
            Executable::new(store, &w.program.pruned(&[]), options.batch, options.constraints())?;
        Ok((Self { system, ports }, executable))
    }
}

impl RowAuditor {
    /// For up to `options.batch` rows at once; more run in pieces. It refuses the options that an [`Audit`](crate::Audit)
    /// does, and a model that mixes its rows.
    pub fn new(device: &Device, model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        super::require_plain(options)?;
        if options.row_weights {
            return Err(Error::Options(
                "an audit of rows takes each by itself, and so no weights for them".to_owned(),
            ));
        }
        let model = model.in_mode(options.mode)?;
        let graph = model.any_graph()?;
        let cause = match (graph.thinnest_norm(), output_without_rows(graph)) {
            _ if model.mixes_rows() => {
                model.summary().batch_reason.or(Some("it has a fixed batch".to_owned()))
            }
            _ if model.is_indivisible() => Some("one of its inputs ties them together".to_owned()),
            (Some((node, _)), _) => {
                Some(format!("\"{}\" is a batch norm in training mode; use the mode eval", node.name))
            }
            (_, output) => output.map(|output| format!("its output \"{}\" has no rows", output.name)),
        };
        if let Some(cause) = cause {
            return Err(Error::Model(format!(
                "the model mixes its rows, so none has a gradient of its own: {cause}"
            )));
        }
        let options = Options { input_gradient: false, ..options.clone() };
        let (variants, solver, test_sums, direction) = Default::default();
        Ok(Self { device: device.clone(), model, options, variants, solver, test_sums, direction })
    }

    /// Adds rows to the test set, on which later audits give each row's [influence](RowAudit::influence).
    pub fn add_test(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<()> {
        let solver = match &mut self.solver {
            Some(solver) => solver,
            none => {
                none.insert(Solver::for_batch(&self.device, &self.model, &self.options, inputs, targets)?)
            }
        };
        let batch = solver.variants.batch(inputs, targets)?;
        // Each output's mean has its own divisor.
        for (goal, target) in batch.goals.iter().zip(&batch.targets) {
            let mass = self.options.criterion().mass(goal.form, target);
            let (total, sums) = self.test_sums.entry(goal.output).or_default();
            if mass == 0.0 {
                continue;
            }
            let alone = Arrays::new().with(&batch.graph.outputs[goal.output].name, target.clone());
            let gradients =
                solver.gradients_named(inputs, if batch.goals.len() == 1 { targets } else { &alone })?;
            *total += mass;
            for (name, gradient) in gradients.iter() {
                let sum = sums.entry(name.to_owned()).or_insert_with(|| vec![0.0; gradient.values().len()]);
                sum.iter_mut()
                    .zip(gradient.values())
                    .for_each(|(sum, &value)| *sum += mass * f64::from(value));
            }
        }
        self.direction = None;
        Ok(())
    }

    /// Audits these rows.
    pub fn rows(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<RowAudit> {
        self.solver = None;
        let (bound, mut batch) = match &self.variants {
            Some(variants) => (None, variants.batch(inputs, targets)?),
            None => {
                self.options.bind(&self.model, inputs, targets).map(|(model, batch)| (Some(model), batch))?
            }
        };
        if self.direction.is_none() && !self.test_sums.is_empty() {
            self.direction = Some(self.test_gradient(&batch)?);
        }
        if let Some(direction) = &self.direction {
            batch = moved(&self.options, batch, std::slice::from_ref(direction))?;
        }
        // So one program serves batches with and without ignored labels.
        let key = Key::of(&batch).ignoring_labels();
        let variants = match &mut self.variants {
            Some(variants) => variants,
            none => {
                let store = Store::new(&self.device);
                key.hold(&store, &self.options, |_| true)?;
                none.insert(Variants::new(bound, store, &self.options, (), key.clone())?)
            }
        };
        let Variant { code, executable, .. } = variants.select(key, &batch.inputs, batch.rows)?;
        let ports = &code.system.ports;
        let scale = |(&form, target): (_, &Array)| -> Result<Array> {
            let of_row =
                |row: usize| -> Result<f32> { Ok(ports.criterion.scale(form, &target.select_rows(&[row])?)) };
            match ports.criterion.counts_labels(form) {
                true => Array::new([batch.rows], (0..batch.rows).map(of_row).collect::<Result<Vec<_>>>()?),
                false => Ok(Array::from_fn([batch.rows], |_| 1.0)),
            }
        };
        let scales = ports.forms.iter().zip(&batch.targets).map(scale).collect::<Result<Vec<_>>>()?;
        let mut job = Job::of_batch(Stage::Forward, ports, &batch).with(&code.ports.scales, &scales);
        job.rows.batch = 1;
        let results = blocking(runner::arrays(executable, &job, &code.ports.results))?;
        blocking(variants.explain_nan(&results, &batch.inputs, batch.rows))?;
        let mut columns = results.into_iter().map(Array::into_values);
        let [loss, gradient_norm] = [(); 2].map(|()| columns.next().unwrap_or_default());
        Ok(RowAudit { loss, gradient_norm, influence: columns.next() })
    }

    /// That of the test set's mean loss.
    fn test_gradient(&self, batch: &Batch) -> Result<Arrays> {
        if self.test_sums.values().any(|(total, _)| *total == 0.0) {
            return Err(Error::Data("every label of the test set is ignored, so it has no loss".to_owned()));
        }
        let gradient = |number: usize| {
            let parameter = &batch.graph.parameters[number];
            let sums =
                self.test_sums.values().filter_map(|(total, sums)| Some((total, sums.get(&parameter.name)?)));
            let sums = Vec::from_iter(sums);
            let mean = |at: usize| sums.iter().map(|(total, sum)| sum[at] / *total).sum::<f64>() as f32;
            let mean = Array::from_fn(parameter.values.shape(), mean);
            mean.require_finite("the gradient of the test set's loss").map(|()| (&parameter.name, mean))
        };
        self.options.wanted(&batch.graph)?.into_iter().map(gradient).collect()
    }
}

impl std::fmt::Debug for RowAuditor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("RowAuditor").field("model", &self.model).finish_non_exhaustive()
    }
}

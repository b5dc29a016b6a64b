//! The audit: where a network's gradient goes, and which layers matter.
//!
//! One program holds the forward pass and, as further stages, all that is measured of its gradient.
//! A second one varies the input, and a third the parameters.

mod bound;
mod curvature;
mod findings;
mod flow;
mod inputs;
pub(crate) mod page;
mod report;
pub(crate) mod rows;
mod scaled;
mod series;
mod solution;
mod structure;
mod units;
mod weights;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::numbers::norm;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::guards::Guards;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::runner::{self, Job};
use crate::model::Model;
use crate::program::precision::Precision;
use crate::program::{Stage, View, Writer};
use crate::system::System;
use crate::system::batch::Batch;
use crate::system::forward::Forward;
use crate::system::sweeps::Schedule;
use inputs::{InputProbe, can_vary};
pub use report::{
    Amplification, Attributions, Audit, Curvature, Finding, FindingKind, LayerAudit, ParameterAudit,
};
use series::{Series, Term};
use solution::Solution;
use units::Units;
use weights::Fixed;

/// How much an [`Audit`] measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuditScope {
    /// Everything.
    Full,
    /// Only the loss, the graph's depth, and the norms of the terms and paths. The rest stays empty.
    Terms,
}

impl Audit {
    /// The [`term_norms`](Self::term_norms) alone, which take far fewer kernels than a whole audit.
    pub fn measure_terms(
        device: &Device,
        model: &Model,
        options: &Options,
        input: &Array,
        target: &Array,
    ) -> Result<Vec<f64>> {
        let (_, batch) = options.bind(model, &input.into(), &target.into())?;
        Ok(blocking(Self::for_batch(device, &batch, options, AuditScope::Terms))?.term_norms)
    }

    /// Audits `model` on one batch, which must fit the device at once. It always measures the whole series
    /// in `f32`, and so refuses options that ask for anything else.
    ///
    /// ```
    /// use nilgrad::{Array, Audit, Builder, Device, Loss, Options};
    ///
    /// let mut b = Builder::new(0);
    /// let x = b.input("x", &[4]);
    /// let y = (0..16).fold(x, |x, n| {
    ///     let z = b.linear(&format!("fc{n}"), x, 4);
    ///     b.sigmoid(z)
    /// });
    /// let (model, data) = (b.finish(y)?, Array::from_fn([8, 4], |at| (at as f32).sin()));
    /// let options = Options::new(Loss::Mse, 8);
    /// let audit = Audit::new(&Device::cpu(), &model, &options, &data, &data)?;
    /// assert!(audit.findings[0].message.starts_with("The gradient vanishes"));
    /// # Ok::<(), nilgrad::Error>(())
    /// ```
    pub fn new(
        device: &Device,
        model: &Model,
        options: &Options,
        input: &Array,
        target: &Array,
    ) -> Result<Self> {
        Self::new_named(device, model, options, &input.into(), &target.into())
    }

    /// The same for several inputs or outputs. [`path_norms`](Self::path_norms) are over all inputs of floats.
    /// The attributions and the amplification go from the first of those to the first output that has a target.
    pub fn new_named(
        device: &Device,
        model: &Model,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
    ) -> Result<Self> {
        blocking(Self::new_async(device, model, options, inputs, targets))
    }

    /// [`new_named`](Self::new_named) as a future, for [a browser](crate#in-a-browser).
    pub async fn new_async(
        device: &Device,
        model: &Model,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
    ) -> Result<Self> {
        Self::for_batch(device, &options.bind(model, inputs, targets)?.1, options, AuditScope::Full).await
    }

    pub(crate) async fn for_batch(
        device: &Device,
        batch: &Batch,
        options: &Options,
        scope: AuditScope,
    ) -> Result<Self> {
        batch.require_labels()?;
        require_plain(options)?;
        let options =
            Options { schedule: Some(Schedule::Substitution), input_gradient: false, ..options.clone() };
        let mut w = Writer::new();
        let key = Key::of(batch);
        let store = Store::new(device);
        key.hold(&store, &options, |_| true)?;
        // An audit reports on the layers as they are, so it cuts none.
        let system = key.system(&mut w, &options, usize::MAX, &store.weights.placement())?;
        let forward = system.forward(&mut w);
        let seeds = system.seeds(&mut w, &forward);
        let details = (scope == AuditScope::Full).then(|| Details::write(&mut w, &system, &forward, &seeds));
        let rests = details.as_ref().map(|details| &details.solution.parameters);
        let series = Series::write(&mut w, &system, &forward, &seeds, rests);

        w.program.needs_whole_batch = true;
        let mut executable =
            Executable::new(&store, &w.program.pruned(&[]), batch.rows, options.constraints())?;
        if executable.capacity() < batch.rows {
            return Err(Error::TooManyRows { what: "an audit", most: executable.capacity() });
        }
        system.require_statistics(batch.rows, executable.capacity())?;
        runner::queue(&mut executable, &Job::of_batch(Stage::Forward, &system.ports, batch)).await?;
        let mut audit = Self {
            loss: executable.read(system.loss, 1).await?[0],
            nilpotency_index: system.b.depth,
            single_path: system.b.is_single_path(),
            device_bytes: executable.bytes(),
            ..Self::default()
        };
        if audit.loss.is_nan()
            && let Some(mut guards) = Guards::all(&batch.graph, &store, batch.rows, options.constraints())?
        {
            guards.check(&batch.inputs, batch.rows).await?;
        }
        if let Some(details) = &details {
            audit.parameters = details.solve(&mut executable, &system, batch.rows).await?;
        }
        let terms = series.run(&mut executable, batch.rows, system.b.depth, rests).await?;
        audit.term_norms = terms.iter().map(|term| norm(term.layers.iter().copied())).collect();
        audit.path_norms = terms.iter().map(|term| term.input).collect();
        if let Some(details) = &details {
            details.complete(&mut audit, (executable, &store), &system, &options, batch, &terms).await?;
            if audit.terms_for_1_percent.is_some() {
                audit.curvature = curvature::measure(store, &options, batch).await?;
            }
        }
        Ok(audit)
    }
}

fn require_plain(options: &Options) -> Result<()> {
    let objection = match options {
        Options { normal_loss: Some(_), .. } => {
            "follows first derivatives, and so takes no loss on the normals"
        }
        Options { normals: true, .. } => "gives no normals; a predictor does",
        Options { terms: Some(_), .. } => {
            "takes no count of terms: its truncation_errors have the result of each"
        }
        Options { schedule: Some(_), .. } => "takes no schedule: it runs both",
        Options { precision: Precision::Mixed, .. } => {
            "needs the precision f32; a check measures mixed precision"
        }
        _ => return Ok(()),
    };
    Err(Error::Options(format!("an audit {objection}")))
}

/// What [`Stage::Measures`] finds.
struct Details {
    units: Units,
    solution: Solution,
}

impl Details {
    /// To be called right after the forward pass.
    fn write(w: &mut Writer, system: &System, forward: &Forward, seeds: &[View]) -> Self {
        let graph = &system.graph;
        Self {
            units: Units::write(w, graph, &system.b.layers, forward),
            solution: Solution::write(w, system, forward, seeds),
        }
    }

    /// Runs the back-substitution, and reads the parameters' gradients before the series wears them down.
    async fn solve(
        &self,
        executable: &mut Executable,
        system: &System,
        rows: usize,
    ) -> Result<Vec<ParameterAudit>> {
        runner::queue(executable, &Job::new(Stage::Measures, rows)).await?;
        let names = system.wanted.iter().map(|wanted| system.graph.nodes[wanted.node].name.clone());
        let norms = self.solution.parameters.read(executable).await?;
        Ok(names.zip(norms).map(|(name, gradient_norm)| ParameterAudit { name, gradient_norm }).collect())
    }

    async fn complete(
        &self,
        audit: &mut Audit,
        (mut executable, store): (Executable, &Store),
        system: &System,
        options: &Options,
        batch: &Batch,
        terms: &[Term],
    ) -> Result<()> {
        let graph = &system.model_graph();
        let layers = &system.b.layers;
        let full: Vec<f64> = audit.parameters.iter().map(|parameter| parameter.gradient_norm).collect();
        audit.truncation_errors = series::truncation_errors(terms, &full);

        let fixed = Fixed::of(graph)?;
        let units = self.units.read(&mut executable, batch.rows).await?;
        let gradients = self.solution.gradients.read(&mut executable).await?;
        let outputs = self.solution.outputs.read(&mut executable).await?;
        let mismatches = self.solution.mismatches.read(&mut executable).await?;
        for (at, (&layer, blocks)) in layers.iter().zip(structure::blocks(graph, layers)).enumerate() {
            let sources = structure::sources(graph, layer);
            let singular = fixed.singular[layer];
            let parameters = system
                .wanted
                .iter()
                .zip(&audit.parameters)
                .filter(|(wanted, _)| sources.contains(&wanted.node));
            audit.layers.push(LayerAudit {
                name: graph.nodes[layer].name.clone(),
                blocks,
                gradient_norm: gradients[at],
                term_norms: terms.iter().map(|term| term.layers[at]).collect(),
                sensitivity: gradients[at] * outputs[at],
                parameters: parameters.map(|(_, parameter)| parameter.clone()).collect(),
                largest_singular_value: singular.map(|[_, largest]| largest),
                smallest_singular_value: singular.map(|[smallest, _]| smallest),
                distance_from_orthogonal: singular
                    .map(|[low, high]| (1.0 - low * low).max(high * high - 1.0)),
                f_symmetry_defect: (outputs[at] != 0.0).then(|| mismatches[at] / outputs[at]),
                dead_share: units[at].map(|shares| shares.dead),
                saturated_share: units[at].map(|shares| shares.saturated),
            });
        }

        let mut largest_found = None;
        if audit.loss.is_finite() && full.iter().chain(&gradients).all(|norm| norm.is_finite()) {
            let errors = &audit.truncation_errors;
            [audit.terms_for_10_percent, audit.terms_for_1_percent] =
                [0.1, 0.01].map(|limit| (1..).find(|&k| errors.get(k).is_none_or(|&error| error < limit)));
            audit.critical_layers = (0..layers.len()).collect();
            let sensitivity = |at: usize| audit.layers[at].sensitivity;
            audit.critical_layers.sort_by(|&a, &b| sensitivity(b).total_cmp(&sensitivity(a)));
            audit.findings = findings::all(audit, system, &fixed, &units);
            drop(executable);
            let first = graph.keeping(&[0]);
            let constraints = options.constraints();
            if let Some(mut probe) =
                InputProbe::new(&first, store, batch, constraints, audit.device_bytes).await?
            {
                audit.attributions = Some(probe.attributions().await?);
                if can_vary(graph) {
                    largest_found = Some(probe.largest_gain().await?);
                }
            }
        } else {
            audit.findings = vec![findings::not_finite(audit, options, batch)?];
        }
        let bound = can_vary(graph).then(|| bound::lipschitz(graph, &fixed));
        audit.amplification = bound.map(|bound| Amplification {
            bound: bound.clone().ok(),
            obstacle: bound.err(),
            largest_found,
        });
        Ok(())
    }
}

//! What a solver would do, shown without a device.

use std::collections::{BTreeMap, BTreeSet};

use crate::backend::plan::{AdapterClass, Dispatch, Plan, Target};
use crate::backend::sizing::{self, Fitted};
use crate::base::{Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::engine::step::StepProgram;
use crate::engine::storage;
use crate::engine::train::program::{Blueprint, TrainerSetup, TrainingProgram};
use crate::graph::NodeId;
use crate::model::Model;
use crate::optimizer::settings::Training;
use crate::program::{Program, SlotId, Stage, Stages};
use crate::system::System;

/// The sweeps and the GPU plan for a model, as a device with no optional features would run them.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The size of the work.
    #[serde(flatten)]
    pub statistics: Statistics,
    /// The part of the device's bytes that holds the weights and the constants.
    pub weight_bytes: usize,
    /// Likewise the parameters' gradients.
    pub gradient_bytes: usize,
    /// Likewise the optimizer's state.
    pub optimizer_bytes: usize,
    /// The rest: activations, the batch, and other temporaries.
    pub activation_bytes: usize,
    /// The part of the operations that forms activations again.
    pub repeated_flops: f64,
    /// The weight layers, in the model's order.
    pub layers: Vec<String>,
    /// Whether each layer is reached by one term of the series only, as in a chain.
    pub single_path: bool,
    /// For each sweep, the layers that it reaches.
    pub layers_by_sweep: Vec<Vec<String>>,
    /// The class of adapter planned for: the options' choice, or else `Discrete`.
    pub kernels_for: AdapterClass,
    /// A line for each dispatch: its kernel's name and what it computes.
    pub plan: Vec<String>,
    /// Each kernel's complete WGSL source, by its name.
    #[serde(skip)]
    pub kernels: BTreeMap<String, String>,
}

/// What an [`Inspection`] plans for, beside a model and its options.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InspectionSetup {
    /// Plans a trainer with these settings, and not a solver.
    pub training: Option<Training>,
    /// The most bytes that the device binds at a time. By default it is a graphics card's 2 GiB, and in a browser the
    /// 128 MiB that all promise.
    pub binding_limit: Option<usize>,
}

/// The least binding that is planned for, which every kernel can work with.
const SMALLEST_BINDING: usize = 1 << 16;

impl Inspection {
    /// Schedules and plans a solver.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Self::with_setup(model, options, &InspectionSetup::default())
    }

    /// The same for a trainer, or for another device.
    pub fn with_setup(model: &Model, options: &Options, setup: &InspectionSetup) -> Result<Self> {
        let usual: usize = if cfg!(target_family = "wasm") { 128 << 20 } else { 2 << 30 };
        let bytes = setup.binding_limit.unwrap_or(usual).min(2 << 30);
        if bytes < SMALLEST_BINDING {
            return Err(Error::Options(format!(
                "the binding limit must be at least {SMALLEST_BINDING} bytes"
            )));
        }
        let binding_limit = bytes / 4;
        let target = Target { binding_limit, ..Target::plain(AdapterClass::Discrete) };
        let fit = |program: &Program, rows, constraints| {
            sizing::plan(program, rows, constraints, target, &Default::default())
        };
        let Some(training) = &setup.training else {
            let key = Key::usual(&model.in_mode(options.mode)?, options)?;
            let held = storage::planned(&key.graph, options, true)?;
            let StepProgram { system, program, .. } = StepProgram::new(&key, options, binding_limit, &held)?;
            let program = program.pruned(&[]);
            let fitted = fit(&program, system.graph.rows_for(options.batch), options.constraints())?;
            return Ok(Self::of(&system, &program, fitted, Stages::STEP));
        };
        training.validate()?;
        let model = &options.training_form(model)?;
        let key = &Key::usual(model, options)?;
        let setup = &TrainerSetup { training: training.clone(), in_team: false };
        let held = &storage::planned(&key.graph, options, false)?;
        let blueprint = Blueprint {
            model,
            key,
            options,
            setup,
            held,
            binding_limit,
            will_record: false,
            is_on_host: false,
        };
        let (code, fitted) = TrainingProgram::fitted(&blueprint, fit)?;
        Ok(Self::of(&code.system, &code.program, fitted, Stage::Forward.to(Stage::Update)))
    }

    fn of(system: &System, program: &Program, fitted: Fitted<Plan>, stages: Stages) -> Self {
        let Fitted { made: plan, footprint } = fitted;
        let bytes_of =
            |slots: &BTreeSet<SlotId>| slots.iter().map(|&slot| 4 * program.words_of(slot, 0)).sum();
        let weights = BTreeSet::from_iter(system.weights.locations.iter().flatten().map(|at| at.slot));
        let state = program.shared.keys().copied().filter(|slot| !weights.contains(slot)).collect();
        let [weight_bytes, gradient_bytes, optimizer_bytes]: [usize; 3] =
            [&weights, &system.gradients.iter().copied().collect(), &state].map(bytes_of);
        let device_bytes = footprint.words.saturating_mul(4);
        let names =
            |layers: &[NodeId]| layers.iter().map(|&layer| system.graph.nodes[layer].name.clone()).collect();
        let line =
            |dispatch: &Dispatch| format!("{:<11} {}", plan.modules[dispatch.module].name, dispatch.label);
        let dispatches = plan.dispatches(program.stages.phases(stages));
        Self {
            statistics: Statistics::new(
                system,
                program,
                (footprint.rows, footprint.repeated_flops),
                dispatches,
                device_bytes,
            ),
            weight_bytes,
            gradient_bytes,
            optimizer_bytes,
            activation_bytes: device_bytes - weight_bytes - gradient_bytes - optimizer_bytes,
            repeated_flops: footprint.repeated_flops,
            layers: names(&system.b.layers),
            single_path: system.b.is_single_path(),
            layers_by_sweep: system
                .sweeps
                .reached(&system.graph)
                .iter()
                .map(|layers| names(layers))
                .collect(),
            kernels_for: plan.target.class,
            plan: plan.phases[program.stages.phases(stages)].iter().flatten().map(line).collect(),
            kernels: plan.modules.into_iter().map(|module| (module.name, module.source)).collect(),
        }
    }
}

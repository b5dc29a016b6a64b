//! What a solver would do, shown without a device.

use std::collections::BTreeMap;

use crate::backend::plan::{AdapterClass, Target};
use crate::backend::sizing;
use crate::base::Result;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::statistics::Statistics;
use crate::engine::step::StepProgram;
use crate::graph::NodeId;
use crate::model::Model;
use crate::program::Stages;

/// The sweeps and the GPU plan for a model, as a device with wgpu's default limits would run them.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The size of the work.
    #[serde(flatten)]
    pub statistics: Statistics,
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

impl Inspection {
    /// Schedules and plans.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let mut target = Target::plain(AdapterClass::Discrete);
        // A graphics card binds 2 GiB at a time, though a browser promises only the default.
        if !cfg!(target_family = "wasm") {
            target.binding_limit = 1 << 29;
        }
        let key = Key::usual(&model.in_mode(options.mode)?, options)?;
        let StepProgram { system, program, .. } =
            StepProgram::new(&key, options, target.binding_limit, &Default::default())?;
        let program = program.pruned(&[]);
        let rows = system.graph.rows_for(options.batch);
        let plan = sizing::plan(&program, rows, options.constraints(), target, &Default::default())?;
        let names =
            |layers: &[NodeId]| layers.iter().map(|&layer| system.graph.nodes[layer].name.clone()).collect();
        let line = |dispatch: &crate::backend::plan::Dispatch| {
            format!("{:<11} {}", plan.modules[dispatch.module].name, dispatch.label)
        };
        Ok(Self {
            statistics: Statistics::new(
                &system,
                &program,
                plan.target.capacity,
                plan.dispatches(program.stages.phases(Stages::STEP)),
                4 * plan.elements(),
            ),
            layers: names(&system.b.layers),
            single_path: system.b.is_single_path(),
            layers_by_sweep: system
                .sweeps
                .reached(&system.graph)
                .iter()
                .map(|layers| names(layers))
                .collect(),
            kernels_for: plan.target.class,
            plan: plan.phases.iter().flatten().map(line).collect(),
            kernels: plan.modules.into_iter().map(|module| (module.name, module.source)).collect(),
        })
    }
}

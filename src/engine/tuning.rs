//! Tuning: times the candidates for a model's kernels on one adapter, and keeps the fastest.
//!
//! A saved tuning is JSON: [`Saved`]. It is a cache, so one that does not fit is ignored and never migrated.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::backend::device::Device;
use crate::backend::executable::Executable;
use crate::backend::gpu::Gpu;
use crate::backend::plan::{Choices, Plan, Target, choices, tiles};
use crate::backend::sizing;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::options::Options;
use crate::engine::solver::Solver;
use crate::engine::step::StepProgram;
use crate::model::Model;

/// A candidate replaces the default only if it takes less than this share of its time.
const CLEARLY_FASTER: f64 = 0.95;
/// It changes with the meaning of the choices' numbers.
const VERSION: u32 = 2;
const LARGEST_FILE: u64 = 1 << 24;

/// What [`Device::tune`] found.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Tuning {
    /// The plans that were timed and checked.
    pub candidates: usize,
    /// Those that failed the check and were left out. Any at all is a fault of nilgrad or of the driver.
    pub rejected: usize,
    /// The kernels' time for one step, untuned.
    pub default_ms: f64,
    /// The same with the winners.
    pub tuned_ms: f64,
    /// A line for each choice that differs from the default.
    pub changes: Vec<String>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Saved {
    version: u32,
    /// nilgrad's version, the adapter and its driver.
    made_for: [String; 4],
    choices: Choices,
}

/// One plan's time in seconds: in all, and for each product with a description of its kernel.
#[derive(Default)]
struct Trial {
    total: f64,
    products: BTreeMap<String, (f64, String)>,
}

struct Bench<'a> {
    solver: Solver,
    gpu: Gpu,
    data: (&'a Arrays, &'a Arrays),
    progress: &'a mut dyn FnMut(usize, usize),
    tried: usize,
    planned: usize,
    rejected: usize,
}

impl Bench<'_> {
    fn plan(&self, target: Target, choices: &Choices) -> Result<Plan> {
        let StepProgram { system, program, .. } = &self.solver.variants.current().code;
        let options = &self.solver.variants.options;
        let rows = system.graph.rows_for(options.batch);
        Ok(sizing::plan(&program.clone().pruned(&[]), rows, options.constraints(), target, choices)?.made)
    }

    /// `None` if the plan's results are wrong.
    fn trial(&mut self, target: Target, choices: &Choices) -> Result<Option<Trial>> {
        (self.progress)(self.tried, self.planned);
        self.tried += 1;
        let plan = self.plan(target, choices)?;
        let variants = &mut self.solver.variants;
        variants.current_mut().executable =
            Executable::playing(&variants.store, &self.gpu, &variants.current().code.program, plan)?;
        if !self.solver.check_named(self.data.0, self.data.1)?.passed {
            self.rejected += 1;
            return Ok(None);
        }
        let (player, times, _) = self.solver.time_dispatches()?;
        let mut trial = Trial::default();
        for (dispatch, time) in player.plan.phases.iter().flatten().zip(times) {
            trial.total += time;
            if let Some(key) = &dispatch.product {
                trial.products.entry(key.clone()).or_insert((0.0, dispatch.label.clone())).0 += time;
            }
        }
        Ok(Some(trial))
    }
}

/// The plan with no product inside a chain or a bundle, so that each has a time of its own.
fn apart(target: Target) -> Target {
    Target { chaining: Some(false), bundling: false, ..target }
}

/// First each tile, then each way to cut a sum into chunks, and last the plans without chains and with them.
pub(crate) fn candidates(target: Target) -> Vec<Target> {
    let tiles =
        (0..tiles::tilings(&target).len()).map(|number| Target { candidate: Some(number), ..apart(target) });
    let splits =
        (0..tiles::SPLIT_FACTORS.len()).map(|number| Target { splitting: Some(number), ..apart(target) });
    let chains = [false, true].map(|chains| Target { chaining: Some(chains), ..target });
    tiles.chain(splits).chain(chains).collect()
}

impl Device {
    /// Times every candidate kernel for this model, options and batch, checks each against the CPU in
    /// `f64`, and uses the winners for what is compiled with this `Device` from now on. `progress`
    /// gets the candidates done and their number. The device needs timestamp queries.
    pub fn tune(
        &mut self,
        model: &Model,
        options: &Options,
        input: &Array,
        target: &Array,
        progress: impl FnMut(usize, usize),
    ) -> Result<Tuning> {
        self.tune_named(model, options, &input.into(), &target.into(), progress)
    }

    /// The same for several inputs or outputs.
    pub fn tune_named(
        &mut self,
        model: &Model,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Tuning> {
        let gpu = self
            .gpu
            .clone()
            .ok_or_else(|| Error::Options("the CPU path has no kernels to tune; choose a GPU".to_owned()))?;
        let usual = Target { class: options.kernels_for.unwrap_or(gpu.class), ..gpu.target() };
        let none = Choices::new();
        let solver = Solver::for_batch(self, model, options, inputs, targets)?;
        let (of_products, of_plans): (Vec<_>, Vec<_>) =
            candidates(usual).into_iter().partition(|target| target.candidate.or(target.splitting).is_some());
        let mut bench = Bench {
            solver,
            gpu,
            data: (inputs, targets),
            progress: &mut progress,
            tried: 0,
            planned: of_products.len() + of_plans.len() + 2,
            rejected: 0,
        };
        let wrong =
            || Error::Device("the untuned kernels fail the check against the CPU on this batch".to_owned());
        let default = bench.trial(usual, &none)?.ok_or_else(wrong)?;
        let apart = apart(usual);
        let mut best = bench.trial(apart, &none)?.ok_or_else(wrong)?.products;
        best.values_mut().for_each(|(time, _)| *time *= CLEARLY_FASTER);

        let mut found = Choices::new();
        for target in of_products {
            for (key, result) in bench.trial(target, &found)?.unwrap_or_default().products {
                if let Some(leader) =
                    best.get_mut(&key).filter(|leader| result.0 < leader.0 && result.1 != leader.1)
                {
                    *leader = result;
                    found.extend(target.splitting.map(|number| (choices::splitting_key(&key), number)));
                    found.extend(target.candidate.map(|number| (key, number)));
                }
            }
        }
        // The winners count only if they also win together, with chains or without.
        let mut fastest = default.total * CLEARLY_FASTER;
        let mut chaining = None;
        for target in of_plans {
            let trial = bench.trial(target, &found)?;
            if let Some(trial) = trial.filter(|trial| trial.total < fastest) {
                fastest = trial.total;
                chaining = target.chaining;
            }
        }

        let planned = bench.plan(usual, &none)?.target;
        let mut kept = Choices::clone(&bench.gpu.choices);
        let chaining_key = choices::chaining_key(&planned);
        let keys_of = |product: &String| [product.clone(), choices::splitting_key(product)];
        let outdated = Vec::from_iter(best.keys().flat_map(keys_of));
        kept.retain(|key, _| !outdated.contains(key) && *key != chaining_key);
        let mut changes = Vec::new();
        if let Some(chains) = chaining {
            let plan = bench.plan(Target { chaining, ..apart }, &found)?;
            let in_use = |key: &&String| {
                plan.phases.iter().flatten().any(|dispatch| dispatch.product.as_ref() == Some(key))
            };
            let is_new = |key: &&String| keys_of(key).iter().any(|key| found.contains_key(key));
            changes.extend(best.keys().filter(is_new).filter(in_use).map(|key| best[key].1.clone()));
            let is_chain = |plan: &Plan| plan.modules.iter().any(|module| module.name.ends_with("chain"));
            if is_chain(&plan) != is_chain(&bench.plan(usual, &none)?) {
                changes.push(format!("narrow layers run {}", if chains { "in one kernel" } else { "apart" }));
                kept.insert(chaining_key, usize::from(chains));
            }
            kept.extend(found);
        }
        bench.gpu.choices = Arc::new(kept);
        self.gpu = Some(bench.gpu);
        let default_ms = 1e3 * default.total;
        let tuned_ms = 1e3 * if changes.is_empty() { default.total } else { fastest };
        Ok(Tuning { candidates: bench.tried, rejected: bench.rejected, default_ms, tuned_ms, changes })
    }

    /// Writes what [`Device::tune`] has found and [`Device::load_tuning`] has read.
    pub fn save_tuning(&self, path: impl AsRef<Path>) -> Result<()> {
        let choices = self.gpu.as_ref().map(|gpu| Choices::clone(&gpu.choices)).unwrap_or_default();
        let text = format!(
            "{:#}\n",
            serde_json::json!(Saved { version: VERSION, made_for: self.identity(), choices })
        );
        crate::base::file::write_atomically(path.as_ref(), text.as_bytes())
    }

    /// Takes over a saved tuning, and says whether it did. A file that is missing or damaged, or is for
    /// another adapter, driver or version of nilgrad, is ignored.
    pub fn load_tuning(&mut self, path: impl AsRef<Path>) -> bool {
        let read = || {
            std::fs::metadata(&path).ok().filter(|file| file.is_file() && file.len() <= LARGEST_FILE)?;
            let saved: Saved = serde_json::from_slice(&std::fs::read(&path).ok()?).ok()?;
            (saved.version == VERSION && saved.made_for == self.identity()).then_some(saved.choices)
        };
        read().zip(self.gpu.as_mut()).map(|(choices, gpu)| gpu.choices = Arc::new(choices)).is_some()
    }

    fn identity(&self) -> [String; 4] {
        let info = self.info().clone();
        [env!("CARGO_PKG_VERSION").to_owned(), info.name, info.backend, info.driver]
    }
}

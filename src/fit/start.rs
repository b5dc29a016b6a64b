//! Starts a run: settles its rules and its plan, and compiles its trainer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::log::Log;
use super::plan::{RunOptions, RunPlan, stretch};
use super::record::{RunRecord, Settings};
use super::run::{DIVERGING, Run};
use super::subject::Subject;
use super::task::Task;
use super::{agreement, earlier, examples, settings};
use crate::backend::device::Device;
use crate::base::{self, Error};
use crate::data::messages::{Notices, typed};
use crate::data::rules::Rules;
use crate::data::schema::Schema;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::team::{Team, gather_json};
use crate::engine::train::checkpoint;
use crate::engine::train::trainer::Trainer;
use crate::graph::Mode;
use crate::model::{Model, Tables};
use crate::optimizer::settings::Training;

impl<'a> Run<'a> {
    /// Compiles the step, reads all the data once so that no fault in it waits for an epoch's end, and resumes from
    /// the checkpoint or discards it. `options.batch` is the rows in a batch. A loss that is not finite always ends the run.
    pub fn new(
        device: &Device,
        task: &'a Task,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
    ) -> base::Result<Self> {
        Self::in_team(device, task, options, training, run, notices, None)
    }

    /// The same as one of a [`Team`]'s processes, which all make the same calls. `options.batch` is the whole batch. The
    /// first process writes the checkpoint and the log, and all read the checkpoint to resume.
    pub fn in_team(
        device: &Device,
        task: &'a Task,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
        team: Option<Arc<dyn Team>>,
    ) -> base::Result<Self> {
        options.validate()?;
        if let Some(data) = task.test.iter().chain([&task.data]).find(|data| data.loss != options.loss) {
            return Err(Error::Options(format!(
                "the data is for {}, but the loss is {}",
                data.loss, options.loss
            )));
        }
        Self::start(device, task, options, training, run, notices, team).map_err(typed)
    }

    pub(crate) fn start(
        device: &Device,
        subject: &'a dyn Subject,
        options: &Options,
        training: &Training,
        run: &RunOptions,
        notices: &Notices,
        team: Option<Arc<dyn Team>>,
    ) -> Result<Self> {
        let notes = run.checkpoint.as_deref().filter(|_| run.resume).and_then(checkpoint::notes_of);
        let saved = notes.as_deref().and_then(|notes| RunRecord::from_notes(notes).ok());
        let rules = saved.as_ref().map(|saved| saved.rules).unwrap_or_default();
        let subject = subject.by_rules(rules)?;
        let mut options = options.clone();
        let run = &mut run.clone();
        if let Some(saved) = &saved {
            keep_defaults_of(saved, &mut options, run);
        }
        subject.model().mode_notices(options.mode).iter().for_each(|notice| notices.tell(notice));
        let (model, trained) = with_adapters(subject, &options, run, rules)?;
        let model = trained.training_form(&model)?;
        if options.mode == Mode::Auto {
            options.mode = model.mode();
        }
        let plan = RunPlan::new(subject, &model, options.batch, run, notices)?;
        options.batch = plan.batches.size;
        let cosine_steps = if run.cosine { Some(plan.steps()) } else { training.cosine_steps };
        let accumulate = training.accumulate || run.batches_per_step > 1;
        let training = Training { cosine_steps, stop_on_bad_loss: true, accumulate, ..training.clone() };
        let mut settings = settings::of(&plan, subject, &options, &training, run)?;
        if rules.are_earlier() {
            earlier::respell(&mut settings, &options, &training);
        }
        if let Some(team) = team.as_deref() {
            agreement::require(team, settings.clone(), &options, &training, notes.as_deref())?;
            if model.graph(options.batch)?.thinnest_norm().is_some() {
                notices.tell("batch norm uses the statistics of each process's own rows, so the result depends on their number");
            }
            options.batch =
                if plan.batches.exact { options.batch } else { plan.batches.largest_share(team.size()) };
        }

        options.parameters = trained.parameters;
        options.last_layers = trained.last_layers;
        let (inputs, targets) = plan.examples.batch(&Vec::from_iter(0..options.batch))?;
        let (model, first) = options.bind(&model, &inputs, &targets)?;
        options.units = subject.units(&model, &first.graph, &options, rules);
        let trainer = Trainer::for_key(device, &model, &options, &training, Key::of(&first), team.clone())?;
        let statistics = trainer.statistics();
        statistics.fallbacks.iter().for_each(|fallback| notices.tell(fallback));
        let stretch = match plan.examples.tokens(&[]) {
            // Each step's loss counts by its own tokens.
            Some(_) => 1,
            None => stretch(device.info(), &statistics, options.batch.saturating_mul(run.batches_per_step)),
        };
        // All must look at the loss after the same steps, whatever their devices.
        let stretch = team.map_or(Ok(stretch), |team| gather_json(&*team, &stretch).map(|all| all[0]))?;
        let mut started = Self::with_trainer(plan, trainer, settings, stretch)?;
        started.schema = subject.schema();
        started.record.rules = rules;
        let first_loss = started.loss_on(&Vec::from_iter(0..started.batch()))?;
        started.loss_limit = DIVERGING * first_loss.max(subject.untrained_loss());
        started.pick_up(run, notices)?;
        Ok(started)
    }

    pub(super) fn with_trainer(
        plan: RunPlan<'a>,
        mut trainer: Trainer,
        settings: Settings,
        stretch: usize,
    ) -> Result<Self> {
        if let Some((inputs, targets)) = plan.examples.whole().filter(|_| plan.is_loaded()) {
            trainer.load_named_data(&inputs, &targets)?;
        }
        for (name, data) in [("the validation data", plan.validation), ("the test data", plan.test)] {
            let unchecked = data.filter(|data| !data.is_checked());
            unchecked
                .map(|data| examples::score(&mut trainer, data, plan.batches))
                .transpose()
                .context(name)?;
        }
        let leads = trainer.membership.as_ref().is_none_or(|membership| membership.team.rank() == 0);
        let log = plan.log.clone().filter(|_| leads).map(|path| Log::new(path, plan.validation.is_some()));
        let record = RunRecord { settings, ..RunRecord::default() };
        Ok(Self {
            plan,
            trainer,
            record,
            schema: Schema::default(),
            stretch,
            saved: None,
            saved_at: None,
            loss_limit: f64::INFINITY,
            log,
            pace: (0, Duration::ZERO),
        })
    }
}

/// Gives a resumed run the rules that it began with, wherever the caller has left the choice to a default.
fn keep_defaults_of(saved: &RunRecord, options: &mut Options, run: &mut RunOptions) {
    if saved.rules.are_earlier() {
        earlier::keep_defaults(saved, options);
    } else if options.mode == Mode::Auto {
        options.mode = saved.setting("--mode").unwrap_or_default();
    }
    if run.epochs == RunOptions::ENOUGH_EPOCHS {
        run.epochs = saved.setting("--epochs").unwrap_or(run.epochs);
    }
}

/// The subject's model with any adapters that the run asks for, and options that choose what is then trained.
fn with_adapters(
    subject: &dyn Subject,
    options: &Options,
    run: &RunOptions,
    rules: Rules,
) -> Result<(Model, Options)> {
    let mut model = subject.model().clone();
    let mut options = options.clone();
    if let Some(rank) = run.lora_rank {
        let size = (rank, run.lora_alpha.unwrap_or(rank as f64));
        let tables = if rules.are_earlier() { Tables::Tied } else { Tables::None };
        options.adapt(&mut model, size, run.seed, tables, subject.head())?;
    }
    Ok((model, options))
}

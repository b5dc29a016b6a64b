//! What a resumed run must share with the one that it continues, and a team's processes with each other.
//!
//! Every field of the options counts, unless it is listed here as free. So a new option needs no line in this file.

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::plan::{RunOptions, RunPlan};
use super::record::Settings;
use super::subject::Subject;
use crate::engine::keywords::fields_of;
use crate::engine::options::Options;
use crate::optimizer::settings::Training;

/// The fields that may change: those that concern the device, and those that follow from others.
const FREE: [&str; 9] = [
    "kernels_for",
    "fusion",
    "specialize",
    "precision",
    "memory_limit",
    "checkpointing",
    "accumulate",
    "stop_on_bad_loss",
    "cosine",
];

/// The command's flag for a field, where that is not just its name with hyphens.
const FLAGS: [(&str, &str); 11] = [
    ("parameters", "--params"),
    ("last_layers", "--train-last"),
    ("clip_norm", "--clip"),
    ("warmup_steps", "--warmup"),
    ("groups", "--group"),
    ("average", "--ema"),
    ("lora_rank", "--lora"),
    ("batches_per_step", "--accumulate"),
    ("betas", "betas"),
    ("epsilon", "epsilon"),
    ("cosine_steps", "cosine_steps"),
];

pub(super) fn of(
    plan: &RunPlan,
    subject: &dyn Subject,
    options: &Options,
    training: &Training,
    run: &RunOptions,
) -> Result<Settings> {
    let mut settings = fingerprints(plan, subject)?;
    let follows_run = training.cosine_steps == Some(plan.steps());
    let schedule = if training.cosine_steps.is_some() { "cosine" } else { "constant" };
    // The run's own seed has that name.
    let plain_options = Options { seed: 0, ..options.clone() };
    let plain_training =
        Training { cosine_steps: training.cosine_steps.filter(|_| !follows_run), ..training.clone() };
    add_changes(&mut settings, &plain_options, &Options::new(options.loss, options.batch));
    add_changes(&mut settings, &plain_training, &Training::new(training.optimizer, training.learning_rate));
    add_changes(&mut settings, run, &RunOptions::default());
    let always = [
        ("--loss", options.loss.to_string()),
        ("--batch", plan.batches.size.to_string()),
        ("--epochs", plan.epochs.to_string()),
        ("--seed", plan.seed.to_string()),
        ("--lr", training.learning_rate.to_string()),
        ("--lr-schedule", schedule.to_owned()),
    ];
    settings.extend(always.map(|(name, value)| (name.to_owned(), value)));
    if options.mode != crate::graph::Mode::Eval && options.seed != plan.seed {
        settings.insert("the seed of dropout".to_owned(), options.seed.to_string());
    }
    Ok(settings)
}

fn fingerprints(plan: &RunPlan, subject: &dyn Subject) -> Result<Settings> {
    let mut all = subject.identity()?;
    for (name, data) in
        [("training", Some(plan.examples)), ("validation", plan.validation), ("test", plan.test)]
    {
        if let Some(data) = data {
            all.insert(format!("the {name} data"), data.fingerprint()?);
        }
    }
    Ok(all)
}

/// Adds the fields that are not as usual. One that a later nilgrad adds is then no difference.
fn add_changes<T: Serialize>(settings: &mut Settings, given: &T, usual: &T) {
    let usual = fields_of(usual);
    for (field, value) in fields_of(given) {
        if value != usual[&field] && !FREE.contains(&field.as_str()) {
            let flag = FLAGS.iter().find(|(known, _)| *known == field).map(|(_, flag)| flag.to_string());
            settings
                .insert(flag.unwrap_or_else(|| format!("--{}", field.replace('_', "-"))), text_of(&value));
        }
    }
}

fn text_of(value: &Value) -> String {
    match value {
        Value::Bool(true) => "given".to_owned(),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Array(items) => Vec::from_iter(items.iter().map(text_of)).join(" "),
        other => other.to_string(),
    }
}

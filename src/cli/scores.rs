//! A finished run in the report: its losses, and how its model does on each class.

use anyhow::{Context, Result};
use nilgrad::Evaluation;
use nilgrad::fit::Run;
use serde_json::json;

use crate::processes;
use crate::progress::loss_text;
use crate::report::Report;
use crate::text::{self, Align, counted};

/// The most lines for a table of classes.
const TABLE_LINES: usize = 24;

pub fn summarise(report: &mut Report, run: &Run, first_step: u64, seconds: f64) -> Result<()> {
    report.set("processes", processes::count())?;
    if let Some(share) = run.waiting_share() {
        report.set("waiting_share", share)?;
        report.line(format_args!(
            "{:.0}% of the steps' time went to waiting for the other processes",
            100.0 * share
        ));
    }
    report.set_all(run.statistics())?;
    report.set("first_step", first_step)?;
    let last = run.history().last().context("no epoch was run")?;
    report.set("epochs", last.epoch)?;
    report.set("steps", last.steps)?;
    report.set("skipped_steps", last.skipped_steps)?;
    report.set("seconds", seconds)?;
    let epochs = counted(last.epoch, "epoch");
    let steps = counted(last.steps as usize, "step");
    let early = if last.steps < run.planned_steps() { ", and stopped early" } else { "" };
    report.line(format_args!("Trained for {epochs} ({steps}) in {} s{early}", text::figure(seconds)));
    if last.skipped_steps > 0 {
        report.line(format_args!("Steps skipped for a gradient that was not finite: {}", last.skipped_steps));
    }
    if let Some(best) = run.best_epoch() {
        report.line(format_args!(
            "Kept the model of epoch {}, which had the least validation loss",
            best.epoch
        ));
        report.set("best_epoch", best.epoch)?;
    }
    let loss = run.best_epoch().unwrap_or(last).loss;
    report.line(format_args!("Loss: {}", loss_text(loss)));
    report.set("loss", loss)?;
    report.set("history", run.history())
}

/// Adds the figures for one set of data. Only the last set's classes are listed in the text.
pub fn add(
    report: &mut Report,
    run: &Run,
    (set, evaluation): &(&str, Evaluation),
    is_last: bool,
) -> Result<()> {
    let title = set[..1].to_uppercase() + &set[1..];
    if *set != "training" && evaluation.loss.is_finite() {
        report.line(format_args!("{title} loss: {}", loss_text(evaluation.loss)));
        report.set(&format!("{set}_loss"), evaluation.loss)?;
    }
    if let Some(share) = evaluation.accuracy {
        report.line(format_args!("{title} accuracy: {:.2}%", 100.0 * share));
        report.set(&format!("{set}_accuracy"), share)?;
    }
    if let Some(share) = evaluation.r_squared {
        report.line(format_args!("{title} R²: {share:.5}"));
        report.set(&format!("{set}_r_squared"), share)?;
    }
    let classes = evaluation.classes();
    if classes.is_empty() {
        return Ok(());
    }
    let name =
        |class: usize| run.classes().and_then(|names| names.get(class).cloned()).unwrap_or(class.to_string());
    if is_last {
        let percent =
            |share: Option<f64>| share.map_or("–".to_owned(), |share| format!("{:.1}%", 100.0 * share));
        let columns = [
            ("class", Align::Left),
            ("precision", Align::Right),
            ("recall", Align::Right),
            ("labels", Align::Right),
        ];
        let rows = classes.iter().map(|scored| {
            vec![
                name(scored.class),
                percent(scored.precision),
                percent(scored.recall),
                scored.support.to_string(),
            ]
        });
        report.lines(text::abridged(text::table(&columns, rows), TABLE_LINES));
    }
    let entries = classes.iter().map(|scored| {
        json!({
            "class": name(scored.class),
            "precision": scored.precision,
            "recall": scored.recall,
            "support": scored.support,
        })
    });
    report.set(&format!("{set}_classes"), Vec::from_iter(entries))
}

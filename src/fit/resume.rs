//! Goes back to a run's checkpoint.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::plan::RunOptions;
use super::record::RunRecord;
use super::run::Run;
use crate::data::messages::Notices;

/// The settings that `--force` may change in the middle of a run.
const ADJUSTABLE: [&str; 4] = ["--lr", "--clip", "--weight-decay", "--group"];

impl Run<'_> {
    /// Resumes from the checkpoint or discards it, as the options say.
    pub(super) fn pick_up(&mut self, run: &RunOptions, notices: &Notices) -> Result<()> {
        let Some(path) = run.checkpoint.as_ref().filter(|_| run.resume || self.leads()) else {
            return Ok(());
        };
        let name = path.display();
        match (path.exists(), run.resume) {
            (true, true) => {
                self.resume(path, run.force)?;
                notices.tell(format_args!("resuming from {name}, after step {}", self.steps()));
            }
            (true, false) if run.force => {
                std::fs::remove_file(path).with_context(|| format!("cannot remove {name}"))?;
                notices.tell(format_args!("discarded {name}"));
            }
            (true, false) => bail!(
                "{name} holds an unfinished run: add --resume to go on with it, or --force to discard it"
            ),
            (false, true) => {
                notices.tell(format_args!("there is no {name}, so the run starts from the beginning"))
            }
            (false, false) => {}
        }
        Ok(())
    }

    /// Goes back to the checkpoint, which must have this run's settings.
    pub(super) fn resume(&mut self, path: &Path, force: bool) -> Result<()> {
        const ADVICE: &str = "repeat that run's command, or start afresh with --force and no --resume";
        let notes = self.trainer.load_checkpoint(path).map_err(|error| {
            let saved = RunRecord::in_checkpoint(path);
            let changes = saved.iter().flat_map(|saved| saved.differences(&self.record.settings));
            anyhow!("{error}; {}{ADVICE}", String::from_iter(changes.map(|(_, phrase)| phrase + "; ")))
        })?;
        let saved =
            RunRecord::from_notes(&notes).with_context(|| format!("the notes in {}", path.display()))?;
        let (names, phrases): (Vec<_>, Vec<_>) = saved.differences(&self.record.settings).into_iter().unzip();
        let adjustable = names.iter().all(|name| ADJUSTABLE.contains(name));
        ensure!(
            names.is_empty() || force && adjustable,
            "{} is from another run: {}; {}",
            path.display(),
            phrases.join("; "),
            if adjustable { "add --force to go on with the new value" } else { ADVICE }
        );
        ensure!(
            saved.history.len() <= self.plan.epochs && saved.current.steps < self.plan.steps_per_epoch(),
            "{} is damaged: its place is beyond the end of the run",
            path.display()
        );
        self.record.history = saved.history;
        self.record.current = saved.current;
        let loss = self.loss_on(&Vec::from_iter(0..self.plan.batches.size))?;
        self.saved = Some((self.steps(), loss <= self.loss_limit));
        self.log.iter_mut().try_for_each(|log| log.update(&self.record.history, true))
    }
}

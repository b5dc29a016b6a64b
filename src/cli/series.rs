//! The flags that say which gradients are wanted, and how the system is solved for them.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use nilgrad::Error::Usage;
use nilgrad::{Loss, Options, Schedule};

use crate::device::PlanFlags;

#[derive(Debug, Args)]
#[command(next_help_heading = "Solving")]
pub struct SeriesFlags {
    /// Only parameters that match get gradients; takes * and ?, and can be repeated
    #[arg(long, value_name = "GLOB")]
    params: Vec<String>,
    /// Only the last N weight layers, and what follows them, get gradients
    #[arg(long, value_name = "N")]
    train_last: Option<NonZeroUsize>,
    /// neumann or substitution [default: neumann on a single-path network, else substitution]
    #[arg(long, value_parser = parse_schedule)]
    schedule: Option<Schedule>,
    /// Cut the series after K terms, keeping the paths that cross fewer than K weight layers
    #[arg(long, value_name = "K")]
    terms: Option<NonZeroUsize>,
}

impl SeriesFlags {
    /// The solver's options for batches of `batch` rows.
    pub fn options(&self, loss: Loss, batch: usize, plan: &PlanFlags) -> Result<Options> {
        ensure!(
            self.terms.is_none() || self.schedule != Some(Schedule::Substitution),
            Usage("--terms cuts the neumann series, so it cannot go with --schedule substitution".to_owned())
        );
        let mut options = plan.options(loss, batch);
        options.parameters.clone_from(&self.params);
        options.last_layers = self.train_last.map(NonZeroUsize::get);
        options.schedule = self.schedule;
        options.terms = self.terms.map(NonZeroUsize::get);
        Ok(options)
    }
}

fn parse_schedule(text: &str) -> Result<Schedule, &'static str> {
    let mut schedules = [Schedule::Neumann, Schedule::Substitution].into_iter();
    schedules
        .find(|schedule| schedule.to_string() == text)
        .ok_or("the schedules are neumann and substitution")
}

//! The flags that every command with a resumable loop over epochs has.

use std::num::NonZeroUsize;

use clap::Args;

use crate::optimizer::held_out;

#[derive(Debug, Args)]
pub struct EpochFlags {
    /// Hold out this share of the examples, of any classes alike, and keep the epoch with the least loss on them
    #[arg(long, value_name = "SHARE", value_parser = held_out, allow_negative_numbers = true)]
    pub validation: Option<f64>,
    /// Stop after N epochs with no lower validation loss
    #[arg(long, value_name = "N")]
    pub patience: Option<NonZeroUsize>,
    /// Go on from the checkpoint of the same command; with no checkpoint and no result yet, start
    #[arg(long)]
    pub resume: bool,
    /// Discard an unfinished run's checkpoint; with --resume, accept a new --lr, --clip or --weight-decay
    #[arg(long)]
    pub force: bool,
}

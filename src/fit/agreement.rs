//! What the processes of a run must have in common before its first step.

use anyhow::{Result, bail};

use super::record::{Fingerprint, Settings, differences};
use crate::engine::options::Options;
use crate::engine::team::{Team, gather_json};
use crate::optimizer::settings::Training;

/// Fails in every process, unless all have the same settings, and the same checkpoint's notes if they resume.
pub(super) fn require(
    team: &dyn Team,
    mut settings: Settings,
    options: &Options,
    training: &Training,
    notes: Option<&str>,
) -> Result<()> {
    let print = Fingerprint::default().bytes(notes.unwrap_or_default().as_bytes()).finish();
    let more = [
        ("the checkpoint", print),
        ("--optimizer", format!("{:?}", training.optimizer).to_lowercase()),
        ("--precision", options.precision.to_string()),
        ("nilgrad's version", env!("CARGO_PKG_VERSION").to_owned()),
    ];
    settings.extend(more.map(|(name, value)| (name.to_owned(), value)));
    let all = gather_json(team, &settings)?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let phrase = |(name, values): (&str, Option<[&str; 2]>)| match values {
        Some([first, other]) => format!("{name} ({first} against {other})"),
        None => name.to_owned(),
    };
    let phrases = Vec::from_iter(differences(&all[0], &all[rank]).into_iter().map(phrase));
    bail!("the processes 0 and {rank} differ in {}; all need the same files and flags", phrases.join(", "))
}

//! How a run that began with version 1 or 2 of the notes goes on, where that differs from today. How it reads its
//! data is in [`data::earlier`](crate::data::earlier). Interrupted runs depend on each of these choices, so none may change.

use anyhow::Result;

use super::examples::{self, BatchCut, Examples};
use super::record::{RunRecord, Settings};
use crate::engine::options::Options;
use crate::engine::train::trainer::Trainer;
use crate::graph::Mode;
use crate::optimizer::settings::Training;
use crate::system::classes::OutputReading;
use crate::system::normals::NormalLoss;

/// The default mode was `eval`, and the output itself was the logits.
pub(super) fn keep_defaults(saved: &RunRecord, options: &mut Options) {
    if options.mode == Mode::Auto {
        options.mode = saved.setting("--mode").unwrap_or(Mode::Eval);
    }
    options.reading = OutputReading::Literal;
}

/// Writes some settings as those notes have them, and takes out the ones that they lack.
pub(super) fn respell(settings: &mut Settings, options: &Options, training: &Training) {
    let groups = Vec::from_iter(training.groups.iter().map(|group| {
        let rate = (group.rate_factor * training.learning_rate) as f32;
        format!("{}:lr={rate},decay={}", group.pattern, group.weight_decay.unwrap_or(training.weight_decay))
    }));
    let spellings = [
        ("--mode", (options.mode != Mode::Eval).then(|| options.mode.to_string())),
        ("--momentum", Some(training.momentum.to_string())),
        ("--weight-decay", Some(training.weight_decay.to_string())),
        ("betas", settings.get("betas").map(|_| format!("{:?}", training.betas))),
        ("--class-weights", settings.get("--class-weights").map(|_| format!("{:?}", options.class_weights))),
        ("--group", settings.get("--group").map(|_| groups.join(" "))),
        ("--eikonal", options.normal_loss.map(|loss| format!("{loss:?}"))),
        ("--row-weights", None),
        ("--input-gradient", None),
        ("--normals", None),
    ];
    for (name, value) in spellings {
        match value {
            Some(value) => settings.insert(name.to_owned(), value),
            None => settings.remove(name),
        };
    }
}

/// An epoch's loss and accuracy on other data. They leave out the eikonal loss, and rows that fill no whole batch.
pub(super) fn score(
    trainer: &mut Trainer,
    data: &dyn Examples,
    batches: BatchCut,
) -> Result<(f64, Option<f64>)> {
    let score = match batches.exact {
        true => {
            let rows = Vec::from_iter(0..data.count() / batches.size * batches.size);
            examples::score_rows(trainer, data, &rows, batches)?
        }
        false => examples::score(trainer, data, batches)?,
    };
    let has_eikonal = matches!(trainer.variants.options.normal_loss, Some(NormalLoss::Eikonal(_)));
    Ok((if has_eikonal { score.loss_without_last_term() } else { score.loss }, score.accuracy))
}

//! Sizes a model's last layer for the data, and says what that changed.

use anyhow::Result;

use super::ends::Shaped;
use crate::base::text;
use crate::data::dataset::Dataset;
use crate::data::messages::Notices;
use crate::model::Model;

/// If `scales`, a regression's head works in standardised units.
pub(crate) fn replace(
    old: &Model,
    data: &Dataset,
    seed: u64,
    scales: bool,
    notices: &Notices,
) -> Result<Shaped> {
    let (mut new, mut names) = (old.clone(), Vec::new());
    new.replace_head(data.head_width(head_axis(old)?, old.output_shape().len()), seed)?;

    for (name, before) in old.parameters() {
        if let Some(after) = new.parameter(name).filter(|&after| after != before) {
            names.push(name.to_owned());
            notices.tell(format_args!(
                "{name} is new, with the shape {:?} in place of {:?}",
                after.shape(),
                before.shape()
            ));
        }
    }
    let [before, after] = [old, &new].map(|model| model.summary().operations);
    let is_removed = |name: &&String| *name != "Constant" && after.get(*name) < before.get(*name);
    let removed = Vec::from_iter(before.keys().filter(is_removed));
    if !removed.is_empty() {
        notices.tell(format_args!("removed after the last layer: {}", text::names(&removed)));
    }
    let scaling = data
        .target_scaling(true)
        .filter(|scaling| scales && (scaling.mean.values().len() == 1 || new.output_shape().len() == 1));
    if let Some(scaling) = &scaling {
        new.scale_output(&scaling.deviation, &scaling.mean)?;
    }
    Ok(Shaped { model: new, head: names, is_scaled: scaling.is_some() })
}

/// The axis of an output row that counts the head's outputs, found by trying a head of a telling size.
fn head_axis(model: &Model) -> Result<usize> {
    let row = model.output_shape();
    if row.len() < 2 {
        return Ok(0);
    }
    let mut trial = model.clone();
    let telling = row.iter().max().map_or(1, |longest| longest + 1);
    trial.replace_head(telling, 0)?;
    Ok(trial.output_shape().iter().position(|&len| len == telling).unwrap_or(0))
}

//! Sizes a model's last layer for the data, and says what that changed.

use anyhow::Result;

use crate::base::text;
use crate::data::dataset::Dataset;
use crate::data::messages::Notices;
use crate::model::Model;

/// Also returns the names of the new parameters. If `is_scaled`, a regression's head works in standardised units.
pub(crate) fn replace(
    old: &Model,
    data: &Dataset,
    seed: u64,
    is_scaled: bool,
    notices: &Notices,
) -> Result<(Model, Vec<String>)> {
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
    if let Some(scaling) = data
        .target_scaling(true)
        .filter(|own| is_scaled && (own.mean.values().len() == 1 || new.output_shape().len() == 1))
    {
        new.scale_output(&scaling.deviation, &scaling.mean)?;
    }
    Ok((new, names))
}

/// The axis of an output row that counts the head's outputs, found by trying a head of a telling size.
fn head_axis(model: &Model) -> Result<usize> {
    let row = model.output_shape();
    if row.len() < 2 {
        return Ok(0);
    }
    let (mut trial, telling) = (model.clone(), row.iter().max().map_or(1, |longest| longest + 1));
    trial.replace_head(telling, 0)?;
    Ok(trial.output_shape().iter().position(|&len| len == telling).unwrap_or(0))
}

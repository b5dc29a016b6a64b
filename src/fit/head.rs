//! Sizes a model's last layer for the data, and says what that changed.

use anyhow::Result;

use crate::base::text;
use crate::data::dataset::Dataset;
use crate::data::messages::Notices;
use crate::data::targets::classifies;
use crate::model::Model;

/// A new head's outputs start at about 1, and the default rate takes long to reach targets beyond this.
const LARGE_TARGET: f32 = 20.0;

pub(crate) fn replace(old: &Model, data: &Dataset, seed: u64, notices: &Notices) -> Result<Model> {
    let mut new = old.clone();
    new.replace_head(data.head_width(head_axis(old)?, old.output_shape().len()), seed)?;

    for (name, before) in old.parameters() {
        if let Some(after) = new.parameter(name).filter(|&after| after != before) {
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
    let largest = data.target.values().iter().fold(0.0, |largest, value| value.abs().max(largest));
    if !classifies(data.loss) && largest > LARGE_TARGET {
        notices.tell(format_args!(
            "the targets reach {largest}, and a new head is not scaled to them; standardise them, or raise --lr"
        ));
    }
    Ok(new)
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
